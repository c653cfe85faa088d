"""Follow a memory along one walk, through its public calls alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree

from vin.data import Episode
from vin.exams.revisit.walks import Walks
from vin.geometry import PoseTW
from vin.memory import Memory, MemoryState, View

LEAST_SHIFT = 0.01  # metres; fusing clean depth moves a map by less
_PROBES = 512  # cells whose move is measured
_MOST_DRAWN = 20_000  # cells
_FRAMES_AT_ONCE = 4


class Moment(NamedTuple):
    """After a frame: the map, and the view ahead. Places are in the true world's frame."""

    frame: int
    cells: np.ndarray  # [N, 3]
    target: PoseTW  # where the memory believes that the view ahead is from
    view: View  # [1, 1]
    truth: Episode  # [1, 1]


class Closure(NamedTuple):
    """The map on either side of the few frames that moved it most: a loop closure, where there is one."""

    frame: int  # the last of them
    shift: float  # metres: the mean distance from an old cell to the nearest one afterwards
    before: np.ndarray  # [N, 3]
    after: np.ndarray


@dataclass(frozen=True, eq=False)
class Trace:
    """Poses are ``[T]``, and all three paths start from the true first pose."""

    true: PoseTW
    believed: PoseTW  # as each frame arrived
    odometry: PoseTW
    moments: list[Moment]
    cells: np.ndarray  # [N, 3], at the end; empty for a memory without ``map_points``
    closure: Closure | None


def map_shift(before: np.ndarray, after: np.ndarray) -> float:
    """How far the cells ``before`` lie from the nearest of those ``after``, on average. New cells add nothing."""
    if not len(before) or not len(after):
        return 0.0
    return float(KDTree(after, balanced_tree=False).query(_thinned(before, _PROBES))[0].mean())


def _thinned(points: np.ndarray, most: int) -> np.ndarray:
    return points[:: len(points) // most + 1].copy()


def _cells(memory: Memory, state: MemoryState, world_from_map: PoseTW) -> np.ndarray:
    if not callable(map_points := getattr(memory, "map_points", None)):
        return np.empty((0, 3))
    points, mask, *_ = map_points(state)
    return world_from_map.transform(points[mask].double()).numpy()


@torch.no_grad()
def follow(
    memory: Memory, walks: Walks, ahead: int, pictures: int, advance: Callable[[int], None] = lambda _: None
) -> Trace:
    """Take ``memory`` along the first of ``walks``, on the CPU.

    Up to ``pictures`` evenly spaced moments are kept, each with the view ``ahead`` frames later.
    """
    true = walks.world_from_camera[0]
    pictured = set(np.linspace(0, walks.length - 1 - ahead, pictures).round().astype(int).tolist())
    stops = {*range(1, walks.length, _FRAMES_AT_ONCE), *(frame + 1 for frame in pictured), walks.length}
    believed, odometry, moments = [], [], []
    state, start, cells, closure = None, 0, np.empty((0, 3)), None
    for stop in sorted(stops):
        clip = walks.clip(start, stop)[:1]
        step = memory(clip.to(torch.float32).frames(), None, state)
        believed.append(step.poses[0].to(torch.float64))
        odometry.append(clip.odom_from_camera[0].to(torch.float64))
        state, world_from_map = step.state, true[0] @ believed[0][0].inverse()

        before, cells = cells, _cells(memory, state, world_from_map)
        if not np.array_equal(before, cells):
            shift = map_shift(before, cells)
            if shift > (closure.shift if closure else LEAST_SHIFT):
                closure = Closure(stop - 1, shift, _thinned(before, _MOST_DRAWN), _thinned(cells, _MOST_DRAWN))
        if (frame := stop - 1) in pictured:
            motion, truth = true[frame].inverse() @ true[frame + ahead], walks.clip(frame + ahead, stop + ahead)[:1]
            truth = truth.to(torch.float32)
            view = memory.predict(state, motion[None].to(torch.float32), truth.frames().appearance_camera)
            target = world_from_map @ state.pose[0].to(torch.float64) @ motion
            moments.append(
                Moment(frame, _thinned(cells, _MOST_DRAWN), target, View(view.appearance, view.depth), truth)
            )
        advance(stop - start)
        start = stop
    paths = (true[0] @ path[0].inverse() @ path for path in (PoseTW.cat(believed), PoseTW.cat(odometry)))
    return Trace(true, next(paths), next(paths), moments, _thinned(cells, _MOST_DRAWN), closure)
