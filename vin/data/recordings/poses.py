"""Recorded poses, as float64 matrices ``[T, 4, 4]``, brought to the conventions."""

from pathlib import Path

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from vin.errors import InputError
from vin.geometry import validity
from vin.geometry.readings import as_matrices


def inverted(poses: np.ndarray) -> np.ndarray:
    """The inverses of rigid ``poses`` ``[T, 3 or 4, 4]``."""
    rotations = poses[:, :3, :3].transpose(0, 2, 1)
    with np.errstate(all="ignore"):
        return as_matrices(rotations, -(rotations @ poses[:, :3, 3:])[..., 0])


def is_known(poses: np.ndarray) -> np.ndarray:
    """Trackers mark a lost frame with inf, NaN, a huge number or all zeros."""
    return (np.abs(poses) < validity.MAX_COORDINATE_M).all((1, 2)) & poses[:, :3, :3].any((1, 2))


def made_rigid(poses: np.ndarray, name: str | Path, frames: np.ndarray) -> np.ndarray:
    """With the nearest exact rotations. ``frames`` numbers the poses in messages."""
    matrices = torch.from_numpy(poses)
    rotations = matrices[:, :3, :3]
    faults = {
        validity.TRANSPOSED: ~validity.is_affine(matrices).numpy(),
        validity.NOT_A_ROTATION: ~(validity.rotation_error(rotations) < validity.ROTATION_TOLERANCE).numpy(),
        validity.REFLECTION: ~validity.is_right_handed(rotations).numpy(),
    }
    for fault, found in faults.items():
        if found.any():
            raise InputError(f"{name} of frame {frames[found.argmax()]}: {fault}")
    return as_matrices(validity.nearest_rotation(rotations).numpy(), poses[:, :3, 3])


def levelled(poses: np.ndarray, up: np.ndarray, name: str | Path) -> tuple[np.ndarray, np.ndarray]:
    """The poses in a z-up frame whose origin is the first camera, and that frame's pose in the recorded one."""
    if not 0 < np.abs(up).max() < np.inf:
        raise InputError(f"{name}: up is {up.tolist()}; it needs a direction, such as 0 0 1")
    turn = Rotation.align_vectors([0, 0, 1], up / np.abs(up).max())[0].as_matrix()
    origin = poses[0, :3, 3]
    level = as_matrices(turn @ poses[:, :3, :3], (poses[:, :3, 3] - origin) @ turn.T)
    return level, as_matrices(turn.T[None], origin)[0]
