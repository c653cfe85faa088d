"""Office floors scanned by a laser on a wheeled robot."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vin.data.draws import Draws, Stream, upload
from vin.data.drift import check_range, move_odometry_frame
from vin.data.episode import Episode
from vin.data.worlds.buildings import draw_office_floor
from vin.data.worlds.furniture import chair_legs, door_leaves, furnish
from vin.data.worlds.ray_caster import Solids, cast
from vin.data.worlds.routes import Pace, draw_circuit, walk_circuits
from vin.data.worlds.walks import (
    check_noise_and_shares,
    check_rays,
    dead_reckon,
    draw_level,
    level_poses,
    path_steps,
    stack_padded,
)
from vin.data.worlds.yard import post_rows
from vin.geometry import AngularCamera

_LASER_HEIGHT = 0.3  # metres; it decides which furniture is seen, and the poses have z = 0
_LONGEST_CIRCUIT = 250.0  # metres
_STAY = 0.25  # the share of the drive for which a person is about
_PERSONAL_SPACE = 0.5  # metres; a person nearer to the robot has stepped out of its plane of view


@dataclass(frozen=True)
class LaserRanges:
    """What is drawn from. A pair is (least, most); a ``_share`` is the share of worlds."""

    frames: int = 400
    beams: int = 180
    fov_degrees: float = 180.0
    step: tuple[float, float] = (0.05, 1.0)  # metres a frame, at most; its root is uniform
    laps: tuple[float, float] = (1.2, 2.2)
    clutter: tuple[float, float] = (1.0, 8.0)  # pieces of furniture tried for each room
    chairs: tuple[float, float] = (0.0, 0.0)  # tried for each room; a laser sees their thin legs
    people: tuple[int, int] = (0, 6)
    reach: tuple[float, float] = (20.0, 80.0)  # metres; there is no return beyond
    range_noise: tuple[float, float] = (0.003, 0.025)  # metres
    no_return: tuple[float, float] = (0.0, 0.03)  # the share of beams, and of solids, that give none
    pose_error: tuple[float, float] = (0.0, 0.0)  # metres, and thirds of a radian, by which the reference poses are off
    noise: tuple[float, float] = (0.0, 2.0)  # the scale of the odometry's errors
    exact_odometry_share: float = 0.25

    def __post_init__(self) -> None:
        check_range("frames", self.frames, 2, 10**6)
        check_range("beams", self.beams, 1, 4096)
        check_range("fov_degrees", self.fov_degrees, 1, 360)
        check_range("step", self.step, 0.01, 2)
        check_range("laps", self.laps, 0.1, 100)
        check_range("clutter", self.clutter, 0, 10)
        check_range("chairs", self.chairs, 0, 20)
        check_range("pose_error", self.pose_error, 0, 0.05)
        check_range("people", self.people, 0, 32)
        check_range("reach", self.reach, 1, 1000)
        check_range("range_noise", self.range_noise, 0, 1)
        check_range("no_return", self.no_return, 0, 1)
        check_noise_and_shares(self)


def _in_laser_plane(rows: np.ndarray) -> np.ndarray:
    return rows[np.abs(rows[:, 2] - _LASER_HEIGHT) < rows[:, 5], :7]


def wheel_odometry(path: np.ndarray, noise: np.ndarray, draws: Draws) -> np.ndarray:
    """The path ``[B, T, 3]`` as wheels report it, with errors that are ``noise`` ``[B]`` times those written here."""
    steps = path_steps(path)
    forward, _, turn = np.moveaxis(steps, -1, 0)
    # Worn wheels, a wrong wheelbase, unequal wheels, and a laser that is not quite over the axle.
    worn, wheelbase, unequal, lever = draws.normal(4, 1).swapaxes(0, 1)
    bias = np.stack(
        [0.015 * worn * forward, 0.04 * lever * turn, 0.02 * wheelbase * turn + 0.025 * unequal * forward], -1
    )
    # Variance grows with the motion, so the error over a metre does not depend on the length of a step.
    motion = np.abs(forward) + np.abs(turn)
    slips = draws.part("slips").chance(0.01 * motion, motion.shape[1])
    spread = (np.sqrt(motion) + 4 * slips)[..., None] * (0.02, 0.01, 0.02)
    return dead_reckon(path, steps + noise[:, None, None] * (bias + spread * draws.normal(*steps.shape[1:])))


def _people(
    draws: Draws, ranges: LaserRanges, circuits: list[np.ndarray], path: np.ndarray, step: np.ndarray
) -> np.ndarray:
    """The legs ``[B, T, 2 P, 7]`` of people who walk the robot's circuit, either way and faster than it."""
    slots, time = ranges.people[1], np.arange(path.shape[1])[:, None]
    metres = step[:, None, None] * draws.sign(1, slots) * draws.uniform(1.2, 3, 1, slots) * time
    places = []
    for circuit, gone, start in zip(circuits, metres, draws.uniform(0, 1, slots), strict=True):
        spacing = np.abs(np.diff(circuit)).mean()
        places.append(circuit[(start * len(circuit) + gone / spacing).astype(int) % len(circuit)])
    bodies = np.stack(places) + 0.3 * np.exp(1j * draws.angle(1, slots))
    is_passing = np.abs(time / len(time) - draws.uniform(0, 1, 1, slots)) < _STAY / 2
    is_present = is_passing & (np.arange(slots) < draws.integers(*ranges.people, 1, 1))
    is_present = is_present & (np.abs(bodies - (path[..., :1] + 1j * path[..., 1:2])) > _PERSONAL_SPACE)
    stride = 0.13 * np.exp(4j * metres)
    legs = np.concatenate([bodies + stride, bodies - stride], -1)
    return np.where(np.tile(is_present, 2)[..., None], post_rows(np.stack([legs.real, legs.imag], -1), 0.07), np.nan)


def _pose_errors(ranges: LaserRanges, draws: Draws, step: np.ndarray) -> np.ndarray:
    """How far ``[B, T, 3]`` each scan is taken from its reference pose. As after SLAM, part of it changes slowly."""
    metres = step[:, None] * np.arange(ranges.frames)
    slow = np.stack([draws.sway(metres, (1, 8)) for _ in range(3)], -1)
    return draws.uniform(*ranges.pose_error, 1, 1) * (0.7 * draws.normal(ranges.frames, 3) + 1.3 * slow) * (1, 1, 1 / 3)


def _sense(ranges: LaserRanges, draws: Draws, depth: Tensor, is_dark: Tensor, no_return: np.ndarray) -> Tensor:
    """Ranges with noise and missing returns, in whole centimetres as logs have them."""
    spread, lost = upload([draws.uniform(*ranges.range_noise), no_return], depth)[..., None, None, None]
    noisy = (depth + spread * draws.normal_like(depth)).mul_(100).round_().div_(100)
    return noisy.where((depth > 0) & (noisy > 0) & ~is_dark & (draws.uniform_like(depth) >= lost), 0)


def floor_plans(
    count: int,
    seed: int = 0,
    ranges: LaserRanges | None = None,
    *,
    stream: Stream = "training",
    first: int = 0,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
) -> Episode:
    """Drives through floors ``first`` to ``first + count - 1`` of a seed.

    The episode's depth is that of the empty building. People, noise and missing returns are in its sensed depth.
    """
    ranges = ranges or LaserRanges()
    check_rays(count, ranges.frames, ranges.beams)
    draws, like = Draws(count, seed, stream, first).part("floor plan"), torch.empty(0, dtype=dtype, device=device)
    step, no_return = draws.uniform(*np.sqrt(ranges.step)) ** 2, draws.uniform(*ranges.no_return)
    turn = (step * draws.uniform(0.8, 2)).clip(0.07, 0.6)
    lengths = (0.65 * step * ranges.frames / draws.uniform(*ranges.laps)).clip(3, _LONGEST_CIRCUIT)
    circuits, furnishings = [], []
    for rng, length, dark in zip(draws.part("building").generators, lengths, no_return, strict=True):
        building = draw_office_floor(rng)
        loop = True if length > 60 and rng.random() < 0.7 else None
        circuits.append(draw_circuit(building, rng, length, loop, rounding=rng.uniform(0.05, 0.25)))
        upright, rounded = furnish(building, rng, circuits[-1], rng.uniform(*ranges.clutter))
        upright = _in_laser_plane(np.concatenate([upright, door_leaves(building, rng, circuits[-1])]))
        is_dark_box = rng.random(len(upright)) < dark
        rounded = np.concatenate([rounded, chair_legs(building, rng, circuits[-1], rng.uniform(*ranges.chairs))])
        furnishings.append((upright, _in_laser_plane(rounded), is_dark_box))
    boxes, cylinders, dark_boxes = (upload(stack_padded(part), like) for part in zip(*furnishings, strict=True))
    paces = [Pace(*pace) for pace in zip(0.88 * step, turn, strict=True)]
    path = walk_circuits(draws, circuits, paces, ranges.frames)

    camera = AngularCamera(float(np.radians(ranges.fov_degrees)), ranges.beams)
    poses = level_poses(path + _pose_errors(ranges, draws.part("pose error"), step), like)
    depth, solid = cast(Solids(boxes[:, None], cylinders[:, None]), camera, poses)
    legs = upload(_people(draws, ranges, circuits, path, step), like)
    nearest = depth.minimum(cast(Solids(legs[:, :, :0], legs), camera, poses).depth)
    is_dark = (
        torch.nn.functional.pad(dark_boxes, (0, cylinders.shape[1])).gather(1, solid.flatten(1)).view_as(depth) > 0
    )
    reach = upload(draws.uniform(*ranges.reach, 1, 1, 1), like)
    sensed = _sense(ranges, draws, nearest.where(nearest < reach, 0), is_dark & (nearest == depth), no_return)
    noise = draw_level(draws, ranges.noise, ranges.exact_odometry_share)
    odometry = level_poses(wheel_odometry(path, noise, draws.part("odometry")), like)
    nothing = depth.new_empty(count, ranges.frames, 0, 1, ranges.beams)
    reference = level_poses(path, like)
    episode = Episode("none", nothing, depth.where(depth < reach, 0), camera, reference, odometry, sensed_depth=sensed)
    return move_odometry_frame(episode, draws)
