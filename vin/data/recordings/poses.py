"""Recorded poses, as float64 matrices ``[T, 4, 4]``, brought to the conventions."""

from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from vin.errors import InputError

OPENGL = np.diag([1.0, -1.0, -1.0, 1.0])  # a pose times this has OpenCV's camera axes in place of OpenGL's, or back

_ROTATION_TOLERANCE = 0.02  # passes matrices that were printed with two decimals
_MAX_COORDINATE_M = 1e9


def as_matrices(rotations: np.ndarray, translations: np.ndarray) -> np.ndarray:
    poses = np.tile(np.eye(4), (len(rotations), 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = rotations, translations
    return poses


def inverted(poses: np.ndarray) -> np.ndarray:
    """The inverses of rigid ``poses`` ``[T, 3 or 4, 4]``."""
    rotations = poses[:, :3, :3].transpose(0, 2, 1)
    with np.errstate(all="ignore"):
        return as_matrices(rotations, -(rotations @ poses[:, :3, 3:])[..., 0])


def is_known(poses: np.ndarray) -> np.ndarray:
    """Trackers mark a lost frame with inf, NaN, a huge number or all zeros."""
    return (np.abs(poses) < _MAX_COORDINATE_M).all((1, 2)) & poses[:, :3, :3].any((1, 2))


def made_rigid(poses: np.ndarray, name: str | Path, frames: np.ndarray) -> np.ndarray:
    """With the nearest exact rotations. ``frames`` numbers the poses in messages."""
    left, stretch, right = np.linalg.svd(poses[:, :3, :3])
    rotations = left @ right
    faults = {
        "its last row is not 0 0 0 1; if the matrices are transposed, transpose them": (
            np.abs(poses[:, 3] - [0, 0, 0, 1]).max(1) > 1e-3
        ),
        "its 3 x 3 block is not a rotation; remove any scale or intrinsics from it": (
            np.abs(stretch - 1).max(1) > _ROTATION_TOLERANCE
        ),
        "it is a reflection; convert the poses to a right-handed frame": np.linalg.det(rotations) < 0,
    }
    for fault, found in faults.items():
        if found.any():
            raise InputError(f"{name} of frame {frames[found.argmax()]}: {fault}")
    return as_matrices(rotations, poses[:, :3, 3])


def levelled(poses: np.ndarray, up: np.ndarray, name: str | Path) -> tuple[np.ndarray, np.ndarray]:
    """The poses in a z-up frame whose origin is the first camera, and that frame's pose in the recorded one."""
    if not 0 < np.abs(up).max() < np.inf:
        raise InputError(f"{name}: up is {up.tolist()}; it needs a direction, such as 0 0 1")
    turn = Rotation.align_vectors([0, 0, 1], up / np.abs(up).max())[0].as_matrix()
    origin = poses[0, :3, 3]
    level = as_matrices(turn @ poses[:, :3, :3], (poses[:, :3, 3] - origin) @ turn.T)
    return level, as_matrices(turn.T[None], origin)[0]
