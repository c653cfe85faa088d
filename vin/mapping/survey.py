"""A memory's map and path, once it has been given a whole recording."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from vin.data import Recording
from vin.geometry import PinholeCamera, PoseTW
from vin.memory import LearnedMemory, MemoryState

_FRAMES_AT_ONCE = 32
_VOXEL = 0.01  # of a typical point's distance from the path


@dataclass(frozen=True, eq=False)
class Survey:
    """In the recording's levelled frame, in float64."""

    path: PoseTW  # [T], after all closures
    tracked: Tensor  # [T], the probability that each pose is right
    points: Tensor  # [N, 3]
    normals: Tensor  # [N, 3]
    appearance: Tensor  # [N, C]
    state: MemoryState


def follow_keyframes(believed: PoseTW, frames: Tensor, keyframes: PoseTW) -> PoseTW:
    """The poses ``believed`` ``[T]`` on arrival, each moved as a keyframe next to it has been moved since.

    A closure between two keyframes made the believed path jump, so the frames change from the one's correction to the
    other's where that undoes a jump, and otherwise half way.
    """
    corrections, owner = keyframes @ believed[frames].inverse(), torch.zeros(believed.shape[0], dtype=torch.long)
    for later, (start, stop) in enumerate(pairwise(frames.tolist()), 1):
        before, after = believed[start:stop], believed[start + 1 : stop + 1]
        steps = (before.tensor() - after.tensor()).norm(dim=1)
        mended = ((corrections[later - 1] @ before).tensor() - (corrections[later] @ after).tensor()).norm(dim=1)
        has_jump = (mended < steps / 2).any()
        owner[start + 1 + (int((mended - steps).argmin()) if has_jump else (stop - start) // 2) :] = later
    return corrections[owner] @ believed


def _voxel_means(voxel: Tensor, points: Tensor, *others: Tensor) -> list[Tensor]:
    x, y, z = ((points / voxel).floor().long() % 2**20).unbind(1)
    _, group, count = (x << 40 | y << 20 | z).unique(return_inverse=True, return_counts=True)
    return [v.new_zeros(len(count), v.shape[1]).index_add_(0, group, v) / count[:, None] for v in (points, *others)]


@torch.no_grad()
def survey(
    memory: Any,
    recording: Recording,
    advance: Callable[[int], None] = lambda frames: None,
    state: MemoryState | None = None,
) -> Survey:
    """Stream ``recording`` through ``memory``, which needs ``map_points``. ``advance`` is told of the frames done."""
    device = next(memory.parameters(), torch.empty(0)).device
    earlier, poses, tracked = 0 if state is None else int(state.frames_seen[0]), [], []
    for start in range(0, len(recording), _FRAMES_AT_ONCE):
        frames = recording.read(slice(start, start + _FRAMES_AT_ONCE)).to(device).frames()
        step = memory(frames, None, state)
        state = step.state
        poses.append(step.poses[0].to("cpu", torch.float64))
        tracked.append(step.tracked[0].cpu())
        advance(frames.mask.shape[1])
    assert state is not None
    believed = path = PoseTW.cat(poses)

    # The last frames reach the map at the next commit, which a camera that stands still brings about.
    pause = getattr(memory, "chunk", 0)
    finished = memory.observe(state, frames[:, [-1] * pause]) if pause else state
    if hasattr(memory, "trajectory"):
        keyframes = memory.trajectory(finished)
        is_ours = keyframes.mask[0] & (keyframes.frame[0] >= earlier)
        numbers = (keyframes.frame[0, is_ours].cpu() - earlier).clamp_max(len(recording) - 1)
        is_new = numbers.diff(prepend=numbers[:1] - 1) > 0
        if len(numbers):
            kept = keyframes.pose[0, is_ours].to("cpu", torch.float64)
            path = follow_keyframes(believed, numbers[is_new], kept[is_new])

    # Odometry has a heading of its own, so the map is laid where the recording says that the first camera was.
    world_from_map = recording.world_from_camera[0, 0] @ path[0].inverse()
    is_dense = isinstance(memory, LearnedMemory) and isinstance(state.camera, PinholeCamera)
    cells = memory.map_points(finished, dense=True) if is_dense else memory.map_points(finished)
    points, normals, appearance = (
        x[0, cells.mask[0]].cpu().double() for x in (cells.points, cells.normal, cells.appearance)
    )
    if is_dense and len(points):
        distance = (
            torch.cdist(points[:: 1 + len(points) // 1000], path.t[:: 1 + path.shape[0] // 1000]).amin(1).median()
        )
        points, normals, appearance = _voxel_means(_VOXEL * distance, points, normals, appearance)
        normals = torch.nn.functional.normalize(normals, dim=1)
    points, normals = world_from_map.transform(points), world_from_map.rotate(normals)
    return Survey(world_from_map @ path, torch.cat(tracked), points, normals, appearance, state)
