"""Checks that the depth is in metres and that the poses explain it. They read a few frames only."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from vin.data.recordings.poses import as_matrices
from vin.data.recordings.recording import Recording
from vin.data.recordings.resample import pixel_centres, sample_nearest
from vin.errors import InputError
from vin.geometry import PinholeCamera, PoseTW, land

MEDIAN_DEPTH_M = (0.05, 100.0)

_PAIRS = 8
_PAIR_MOTION = 0.15  # metres plus radians: enough to tell conventions apart, little enough to overlap
_AGREES = 0.015  # the relative error of good depth under good poses
_DISAGREES = 0.25
_OPENGL = np.diag([1.0, -1.0, -1.0, 1.0])

_log = logging.getLogger(__name__)


def _scaled(factor: float) -> Callable[[np.ndarray], np.ndarray]:
    return lambda poses: as_matrices(poses[:, :3, :3], poses[:, :3, 3] * factor)


def _scalar_first(poses: np.ndarray) -> np.ndarray:
    misread = Rotation.from_matrix(poses[:, :3, :3]).as_quat()
    return as_matrices(Rotation.from_quat(np.roll(misread, -1, 1)).as_matrix(), poses[:, :3, 3])


_MISTAKES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "the poses were saved camera-from-world; invert them to world-from-camera": np.linalg.inv,
    "the poses use OpenGL's camera axes; negate their columns 2 and 3": lambda poses: poses @ _OPENGL,
    "the poses were saved camera-from-world, in OpenGL's axes; invert them, then negate columns 2 and 3": (
        lambda poses: np.linalg.inv(poses) @ _OPENGL
    ),
    "the quaternions were saved as w x y z; save them as x y z w": _scalar_first,
    "the positions are in millimetres; convert them to metres": _scaled(0.001),
    "the positions are in centimetres; convert them to metres": _scaled(0.01),
    "the depth was read 5 times too small; set --depth_scale {fifth:g}": _scaled(1 / 5),
    "the depth was read 5 times too large; set --depth_scale {fivefold:g}": _scaled(5),
}


def _pairs(poses: PoseTW) -> Tensor:
    """``[P, 2]`` frames a short motion apart, from early on, where a compressed file is quick to read."""
    rows = poses.tensor().numpy()
    keys = [0]
    for frame in range(1, len(rows)):
        change = rows[frame] - rows[keys[-1]]
        if np.linalg.norm(change[9:]) + np.linalg.norm(change[:9]) / 2**0.5 > _PAIR_MOTION:
            keys.append(frame)
            if len(keys) > 4 * _PAIRS:
                break
    keys = keys if len(keys) > 1 else [0, len(rows) - 1]
    return torch.tensor(keys).unfold(0, 2, 1)[:: max(1, (len(keys) - 1) // _PAIRS)][:_PAIRS]


def _check_median_depth(recording: Recording, depth: Tensor) -> None:
    later = (recording.read_depth(slice(start, start + 16)) for start in range(0, len(recording), 16))
    found = depth if depth.any() else next((block for block in later if block.any()), None)
    if found is None:
        raise InputError(
            f"{recording.path}: no frame has any depth; it needs positive distances in front of the camera"
        )
    median = float(found[found > 0].median())
    if not MEDIAN_DEPTH_M[0] <= median <= MEDIAN_DEPTH_M[1]:
        raise InputError(
            f"{recording.path}: the median depth is {median:.4g} m at {recording.depth_scale:g} units per metre; "
            "set --depth_scale (TUM uses 5000, millimetres 1000, metres 1)"
        )


def _disagreement(depth: Tensor, camera: PinholeCamera, poses: np.ndarray) -> list[float]:
    """For each set of ``poses`` ``[M, P, 2, 4, 4]``, the typical relative error of one depth moved onto the next."""
    height, width = min(camera.height, 24), min(camera.width, 32)
    coarse = torch.from_numpy(sample_nearest(depth[:, 0].numpy(), pixel_centres(height, width)))
    points = camera[:, 0].resized(width, height).unproject(coarse).flatten(1, 2)
    first_from_second = PoseTW.from_matrix(
        torch.from_numpy(np.linalg.inv(poses[:, :, 0]) @ poses[:, :, 1]).transpose(0, 1)
    )
    pixel, expected, visible = land(points, camera[:, 1:], first_from_second.to(depth.dtype), coarse.flatten(1) > 0)
    seen = depth[:, 1].flatten(1).gather(1, pixel.flatten(1)).view_as(pixel)
    counts = visible & (seen > 0)
    errors = ((expected - seen).abs() / torch.maximum(expected, seen)).where(counts, torch.nan).nanmedian(-1).values
    overlaps = counts.sum(-1) > 0.1 * (coarse > 0).sum((1, 2))[:, None]
    # The upper quartile, since a wrong convention can suit some motions by chance.
    return errors.where(overlaps, 1.0).quantile(0.7, 0).tolist()


def check_plausible(recording: Recording) -> None:
    """Refuse a wrong depth scale, and poses that a common mistake explains far better than they stand."""
    if not recording.has_depth:
        return
    pairs = _pairs(recording.world_from_camera[0])
    depth = recording.read_depth(pairs.flatten())[0].unflatten(0, (-1, 2))
    _check_median_depth(recording, depth)
    has_depth = (depth > 0).float().mean((2, 3)).amin(1) > 0.01
    if not isinstance(recording.camera, PinholeCamera) or not has_depth.any() or not recording.has_poses:
        return
    pairs, depth = pairs[has_depth], depth[has_depth]
    poses = (recording.recorded_from_world @ recording.world_from_camera[0, pairs.flatten()]).matrix().numpy()
    guesses = [poses, poses[[0] * len(poses)], _scaled(0)(poses), *(undo(poses) for undo in _MISTAKES.values())]
    error, still, turning, *mended = _disagreement(
        depth, recording.camera[0, pairs], np.stack(guesses).reshape(len(guesses), -1, 2, 4, 4)
    )
    finding = f"{recording.path}: the depth of neighbouring frames disagrees by {error:.1%}"
    best, cause = min(zip(mended, _MISTAKES, strict=True), key=lambda guess: round(guess[0], 4))
    # A mistake must also beat standing still, or depth that never changes would convict any pose.
    rival = min(error, still, turning if "metres" in cause or "depth" in cause else 1)
    if error > _AGREES and best < min(rival / 2, _DISAGREES / 2):
        advice = cause.format(fifth=recording.depth_scale / 5, fivefold=recording.depth_scale * 5)
        raise InputError(f"{finding}, but by only {best:.1%} if {advice}")
    if error > _DISAGREES:
        _log.warning("%s; check the poses, the intrinsics and the depth scale", finding)
