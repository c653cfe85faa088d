"""One walk is seen whole, and stretches of another then go on from its state."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vin.data import Episode
from vin.geometry import PoseTW
from vin.memory import Frames, Memory, MemoryState

FOUND = 0.15  # metres
_FRAMES_AT_ONCE = 32


@dataclass(frozen=True)
class Trial:
    start: int  # the frame of the later walk
    error: float  # metres between the believed and the true position, after the last frame
    joined_at: int | None  # the frame of the stretch from which the memory claimed to know where it was
    seconds: float

    @property
    def found(self) -> bool:
        return self.error <= FOUND


@dataclass(frozen=True, eq=False)
class FirstVisit:
    state: MemoryState
    odometry: PoseTW  # [1], of the last frame
    world_from_map: PoseTW  # [1], by the first frame
    seconds: float  # for a frame


def _seconds(frames: Frames) -> float:
    """Processor time; on a GPU, the time at which its work is done."""
    if not frames.mask.is_cuda:
        return time.process_time()
    torch.cuda.synchronize(frames.mask.device)
    return time.perf_counter()


@torch.no_grad()
def visit_first(memory: Memory, walk: Episode) -> FirstVisit:
    frames = walk.frames()
    begun = _seconds(frames)
    step = memory(frames[:, :1])
    state, world_from_map = step.state, walk.world_from_camera[:, 0] @ step.poses[:, 0].inverse()
    for start in range(1, walk.length, _FRAMES_AT_ONCE):
        state = memory.observe(state, frames[:, start : start + _FRAMES_AT_ONCE])
    return FirstVisit(state, walk.odom_from_camera[:, -1], world_from_map, (_seconds(frames) - begun) / walk.length)


def unmoved(walk: Episode, last: PoseTW) -> Episode:
    """With an odometry that goes on from the position and heading of ``last`` ``[1]``. Gravity keeps the tilt."""
    first = walk.odom_from_camera[:, 0]
    turn = PoseTW.from_yaw((last @ first.inverse()).yaw(), torch.zeros_like(last.t))
    shift = PoseTW.from_Rt(turn.R, last.t - turn.transform(first.t))
    return replace(walk, odom_from_camera=shift[:, None] @ walk.odom_from_camera)


def starts(walk: Episode, frames: int, count: int) -> list[int]:
    """Evenly spaced; fewer than ``count`` if the walk has no more."""
    return torch.linspace(0, walk.length - frames, count).round().long().unique().tolist()


@torch.no_grad()
def visit_again(memory: Memory, first: FirstVisit, walk: Episode, start: int, frames: int, told: bool) -> Trial:
    """If ``told``, a memory that can be is told that the odometry starts anew."""
    stretch = unmoved(walk[:, start : start + frames], first.odometry)
    given = stretch.frames()
    begun = _seconds(given)
    resume = getattr(memory, "resume", None) if told else None
    step = memory(given, None, first.state if resume is None else resume(first.state))
    seconds = _seconds(given) - begun
    assert step.tracked is not None
    error = (first.world_from_map.transform(step.poses.t[:, -1]) - stretch.world_from_camera.t[:, -1]).norm()
    return Trial(start, float(error), _sure_from(step.tracked[0] > 0.5), seconds / frames)


def _sure_from(sure: Tensor) -> int | None:
    """The start of the last run of ``sure`` frames, if there is one."""
    begins = sure & sure.diff(prepend=sure.new_zeros(1))
    return int(begins.nonzero().max()) if begins.any() else None
