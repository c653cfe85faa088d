"""What stands and hangs in a building. Nothing stands in the way of the walk."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from vin.data.worlds.buildings import DOOR_HEIGHT, Building, Role, solid_rows
from vin.data.worlds.routes import SWAY

_CLEARANCE = 0.22 + 1.5 * SWAY  # metres from a circuit

_MOST_CHAIRS = 160


class Furnishing(NamedTuple):
    boxes: np.ndarray  # [S, 8]
    cylinders: np.ndarray  # [S, 8]


def _is_clear(centre: np.ndarray, size: np.ndarray, yaw: np.ndarray, circuit: np.ndarray) -> np.ndarray:
    local = (circuit[::3, None] - centre) * np.exp(-1j * yaw)
    gaps = (np.abs(local.real) - size.real / 2).clip(0) ** 2 + (np.abs(local.imag) - size.imag / 2).clip(0) ** 2
    return gaps.min(0) > _CLEARANCE**2


def _at_walls(building: Building, rng: np.random.Generator, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Centres and yaws of things of ``size`` with their backs to a wall that is long enough, where there is one."""
    walls = building.walls[building.walls[:, 2] < DOOR_HEIGHT]
    fitness = rng.random((len(size), len(walls))) + (2 * walls[:, 3] > size.real[:, None])
    x, y, _, half_length, half_depth, _, yaw, _ = walls[fitness.argmax(1)].T
    yaw = yaw + np.pi * rng.integers(2, size=len(size))
    offset = rng.uniform(-1, 1, len(size)) * (half_length - size.real / 2) + 1j * (half_depth + size.imag / 2)
    return x + 1j * y + offset * np.exp(1j * yaw), yaw


def _in_cells(building: Building, rng: np.random.Generator, count: int, corridors: float = 1.0) -> np.ndarray:
    weights = np.where(building.is_corridor, corridors, 1)
    corners = building.corners[rng.choice(len(weights), count, p=weights / weights.sum())].T
    across, up = rng.uniform(0.08, 0.92, (2, count))
    near, far = corners[0] + across * (corners[1] - corners[0]), corners[3] + across * (corners[2] - corners[3])
    return near + up * (far - near)


def _sizes(rng: np.random.Generator, count: int, length: tuple[float, float], depth: tuple[float, float]) -> np.ndarray:
    return rng.uniform(*length, count) + 1j * rng.uniform(*depth, count)


def _pieces(building: Building, rng: np.random.Generator, circuit: np.ndarray, count: int) -> list[np.ndarray]:
    """Cupboards, tables, seats and crates, with things on top of them."""
    size = _sizes(rng, count, (0.4, 1.9), (0.3, 0.9))
    centre, yaw = _at_walls(building, rng, size)
    is_free = rng.random(count) < 0.45
    centre = np.where(is_free, _in_cells(building, rng, count, 0.1), centre)
    yaw = yaw + is_free * rng.choice([0, 1], count) * rng.uniform(0, np.pi, count)
    centre, size, yaw = (values[_is_clear(centre, size, yaw, circuit)] for values in (centre, size, yaw))
    count, turn = len(centre), np.exp(1j * yaw)
    kind = rng.integers(4, size=count)
    is_cupboard, is_table, is_seat = (kind == number for number in range(3))
    top = np.array([1.7, 0.78, 0.45, 0.7])[kind] * rng.uniform(0.8, 1.25, count)
    parts = [solid_rows(centre, size, yaw, is_table * (top - 0.06), top, Role.OBJECT)]
    back = centre - 1j * turn * (size.imag / 2 - 0.09)
    parts.append(solid_rows(back, size.real + 0.16j, yaw, top, top + 0.45, Role.OBJECT)[is_seat])
    for side in (-1, 1):
        leg = centre + side * turn * (size.real / 2 - 0.06)
        leg_size = 0.06 + 1j * size.imag * rng.choice([0.12, 0.9], count)
        parts.append(solid_rows(leg, leg_size, yaw, 0, top - 0.06, Role.OBJECT)[is_table])
        spot = centre + side * turn * size.real * rng.uniform(0.05, 0.35, count)
        thing = _sizes(rng, count, (0.15, 0.55), (0.05, 0.3)), yaw + rng.normal(0, 0.4, count)
        things = solid_rows(spot, *thing, top, top + rng.uniform(0.05, 0.5, count), Role.PICTURE)
        parts.append(things[~is_cupboard & (rng.random(count) < 0.5)])
    return parts


def _round_things(building: Building, rng: np.random.Generator, circuit: np.ndarray, count: int) -> np.ndarray:
    """Bins, columns, and round tables and lamps on a stem."""
    centre, size = _in_cells(building, rng, count, 0.3), rng.uniform(0.25, 0.8, count) * (1 + 1j)
    centre, size = (values[_is_clear(centre, size, np.zeros(count), circuit)] for values in (centre, size))
    kind = rng.choice(4, len(centre), p=[0.45, 0.1, 0.25, 0.2])
    top = np.array([0.75, 10, 0.75, 1.6])[kind] * rng.uniform(0.6, 1.3, len(centre))
    bottom = np.where(kind < 2, 0, top - np.where(kind == 2, 0.06, 0.3))
    heads = solid_rows(
        centre, size, 0, bottom, top.clip(max=building.height), np.where(kind == 3, Role.LAMP, Role.OBJECT)
    )
    return np.concatenate([heads, solid_rows(centre, 0.07 + 0.07j, 0, 0, bottom, Role.OBJECT)[kind >= 2]])


def furnish(building: Building, rng: np.random.Generator, circuit: np.ndarray, per_cell: float) -> Furnishing:
    """The walls, and furniture. ``per_cell`` pieces are tried, and those in the way of ``circuit`` are left out."""
    count = round(per_cell * len(building.hubs))
    boxes = np.concatenate([building.walls, *_pieces(building, rng, circuit, count)])
    return Furnishing(boxes, _round_things(building, rng, circuit, count // 3 + len(building.hubs) // 2))


def decorations(building: Building, rng: np.random.Generator, windows: float) -> np.ndarray:
    """Flat things: pictures, of which the share ``windows`` are windows, rugs, and lamps on the ceiling."""
    cells, height = len(building.hubs), building.height
    count = len(building.walls)
    size = _sizes(rng, count, (0.4, 1.8), (0.02, 0.06))
    is_window = rng.random(count) < windows
    bottom = rng.uniform(0.5, 1.3, count)
    top = (bottom + rng.uniform(0.4, 1.1, count) + 0.6 * is_window).clip(max=height - 0.1)
    centre, yaw = _at_walls(building, rng, size)
    pictures = solid_rows(centre, size, yaw, bottom, top, np.where(is_window, Role.WINDOW, Role.PICTURE))
    rugs = _in_cells(building, rng, cells), _sizes(rng, cells, (1, 3), (0.8, 2)), 0, 0, rng.uniform(0.004, 0.03, cells)
    lamps = _in_cells(building, rng, cells), _sizes(rng, cells, (0.3, 1.3), (0.15, 0.6)), 0
    lamp_rows = solid_rows(*lamps, height - rng.uniform(0.03, 0.15, cells), height, Role.LAMP)
    return np.concatenate([pictures, solid_rows(*rugs, Role.OBJECT), lamp_rows[rng.random(cells) < 0.7]])


def chair_legs(building: Building, rng: np.random.Generator, circuit: np.ndarray, per_cell: float) -> np.ndarray:
    """Thin cylinders in fours; of very many, those nearest to ``circuit``."""
    centre = _in_cells(building, rng, round(per_cell * len(building.hubs)), 0.1)
    centre = centre[_is_clear(centre, np.full(len(centre), 0.6 + 0.6j), np.zeros(len(centre)), circuit)]
    centre = centre[np.abs(circuit[::10, None] - centre).min(0).argsort()[:_MOST_CHAIRS]]
    spokes = rng.uniform(0.15, 0.3, (len(centre), 1)) * np.exp(1j * rng.uniform(0, np.pi, (len(centre), 1)))
    widths = rng.uniform(0.02, 0.06, len(centre)).repeat(4) * (1 + 1j)
    return solid_rows((centre[:, None] + spokes * 1j ** np.arange(4)).ravel(), widths, 0, 0, 0.45, Role.OBJECT)


def door_leaves(building: Building, rng: np.random.Generator, circuit: np.ndarray) -> np.ndarray:
    """Doors that stand open, ajar or shut. One that the walk passes through stands wide open or is left out."""
    x, y, _, half_width, _, _, yaw, _ = building.walls[building.walls[:, 2] > DOOR_HEIGHT].T
    hinge = x + 1j * y - half_width * np.exp(1j * yaw)
    yaw = yaw + rng.choice([-1, 0, 1], len(x)) * rng.uniform(0.5, 2.2, len(x))
    centre, size = hinge + half_width * np.exp(1j * yaw), 2 * half_width + 0.04j
    return solid_rows(centre, size, yaw, 0, DOOR_HEIGHT, Role.WALL)[_is_clear(centre, size, yaw, circuit)]
