"""Refuse poses in another convention as the file readers do, by how well they explain the first frames' depth."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from vin.errors import InputError
from vin.geometry import PinholeCamera, PoseTW
from vin.memory.records import Frames

if TYPE_CHECKING:
    from vin.memory.base import Memory

_JUDGED_AT = (8, 32, 256)  # frames; a camera may stand still at first
_GRID = 48, 64
# Odometry may drift, and a few noisy poses can suit another convention by chance; so more is asked than of a file.
_LEAST_ERROR, _LEAST_GAIN = 0.06, 0.7
_UNITS = {
    1e-3: "the positions are in millimetres; convert them to metres",
    1e-2: "the positions are in centimetres; convert them to metres",
}


@dataclass
class _Evidence:
    """The first frames of the batch's first walk, which may arrive one at a time."""

    due: list[int] = field(default_factory=lambda: list(_JUDGED_AT))
    calls: list[tuple[Tensor, ...]] = field(default_factory=list)
    frames: int = 0


_evidence: WeakKeyDictionary[Memory, _Evidence] = WeakKeyDictionary()


def check_poses_explain_depth(memory: Memory, frames: Frames, is_new: bool) -> None:
    """Take in cleaned ``frames``. Judging waits for the device, so on a GPU it is done three times at most."""
    if not (frames.check and frames.has_depth and frames.has_odometry and isinstance(frames.camera, PinholeCamera)):
        return
    if is_new:
        earlier = _evidence.get(memory) if frames.mask.is_cuda else None
        _evidence[memory] = _Evidence() if earlier is None else _Evidence(earlier.due)
    evidence = _evidence.get(memory)
    if evidence is None or not evidence.due or not frames.mask.numel():
        return
    first = 0, slice(_JUDGED_AT[-1] - evidence.frames)
    depth = interpolate(frames.depth.detach()[first][None].float(), _grid(frames), mode="nearest-exact")[0]
    intrinsics = frames.camera[first].resized(*_grid(frames)[::-1]).intrinsics
    call = depth, intrinsics.detach(), frames.odom_from_camera.tensor().detach()[first], frames.mask[first].clone()
    if any((x.shape[1:], x.device) != (depth.shape[1:], depth.device) for x, *_ in evidence.calls[:1]):
        evidence.calls, evidence.frames = [], 0  # they were another walk's
    evidence.calls.append(call)
    evidence.frames += len(depth)
    if evidence.frames < evidence.due[0]:
        return
    *columns, mask = (torch.cat(column).cpu() for column in zip(*evidence.calls, strict=True))
    try:
        is_settled = int(mask.sum()) >= _JUDGED_AT[0] and _judge(*(column[mask] for column in columns))
    except InputError:
        _evidence[memory] = _Evidence()
        raise
    evidence.due = [] if is_settled else [count for count in evidence.due if count > evidence.frames]
    evidence.calls = evidence.calls if evidence.due else []


def _grid(frames: Frames) -> tuple[int, int]:
    return min(frames.depth.shape[2], _GRID[0]), min(frames.depth.shape[3], _GRID[1])


def _judge(depth: Tensor, intrinsics: Tensor, poses: Tensor) -> bool:
    """Whether the camera has moved enough to tell."""
    from vin.geometry.agreement import Sample, choose_frames, fractions  # SciPy takes a while to import
    from vin.geometry.readings import beats, pose_mistakes, read_as

    matrices = PoseTW(poses.double()).matrix().numpy()
    chosen, pairs = choose_frames(matrices, is_metric=True)
    views = fractions(PinholeCamera(intrinsics.double(), depth.shape[2], depth.shape[1]))
    sample = Sample(depth.numpy()[chosen], views[chosen], matrices[chosen], pairs)
    stated = read_as([], sample)
    readings = []
    if stated.score.error > _LEAST_ERROR:
        readings = [read_as([x], replace(sample, poses=y)) for x, y in pose_mistakes(sample.poses, False).items()]
        readings += [read_as([x], sample, y) for y, x in _UNITS.items()]
    for reading in sorted(readings, key=lambda reading: round(reading.score.total, 2)):
        if beats(reading, stated) and reading.score.gain_over(stated.score) > _LEAST_GAIN:
            raise InputError(
                f"odom_from_camera: the depth of neighbouring frames disagrees by {stated.score.error:.1%}, but by "
                f"only {reading.score.error:.1%} if {reading.advice[0]} (Frames takes check=False)"
            )
    return beats(stated, read_as([], replace(sample, poses=sample.poses[[0] * len(chosen)])))
