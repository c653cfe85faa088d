"""What counts as a depth, a rigid pose and a pinhole camera, for files and for tensors alike.

Each test gives a mask that is true where all is well, so that nothing here waits for a device. NaN passes none.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from vin.geometry.cameras import PinholeCamera

Values = TypeVar("Values", Tensor, np.ndarray)

DEPTH_M = (1e-4, 6e4)  # beyond these lie only the numbers that stand for none: 1e-8, 65504, 65535, 1e10, 3.4e38
MEDIAN_DEPTH_M = (0.05, 100.0)  # of most scenes; another is more likely in another unit
MAX_COORDINATE_M = 1e9
COARSEST_POSITION_M = 0.01
ROTATION_TOLERANCE = 0.04  # of R^T R; it passes matrices that were printed with two decimals

TRANSPOSED = "its last row is not 0 0 0 1; if the matrices are transposed, transpose them"
NOT_A_ROTATION = "its 3 x 3 block is not a rotation; remove any scale or intrinsics from it"
REFLECTION = "it is a reflection; convert the poses to a right-handed frame"
PINHOLE_FORM = "they need the form [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] with positive fx and fy"

_LEAST = ((1e-9, -1e-6, -1e9), (-1e-6, 1e-9, -1e9), (-1e-6, -1e-6, 1 - 1e-6))
_MOST = ((1e9, 1e-6, 1e9), (1e-6, 1e9, 1e9), (1e-6, 1e-6, 1 + 1e-6))


def is_measured(depth: Values) -> Values:
    """Where ``depth``, in metres, is a distance at all."""
    return (depth > DEPTH_M[0]) & (depth < DEPTH_M[1])


def is_affine(matrices: Tensor) -> Tensor:
    """Of ``[..., 4, 4]`` or ``[..., 3, 4]``. A transposed pose has its position in the last row."""
    last = matrices.detach()[..., 3:, :]
    # The corner may be 0, as it is where a pose was copied into zeros.
    corner = torch.minimum(last[..., 3:].abs(), (last[..., 3:] - 1).abs())
    return (torch.cat([last[..., :3].abs(), corner], -1) < 1e-3).flatten(-2).all(-1)


def rotation_error(rotations: Tensor) -> Tensor:
    """The largest entry of ``R^T R - I``, for ``[..., 3, 3]``."""
    return (_gram(rotations) - _bounds(rotations.dtype, rotations.device)[2]).abs().amax((-2, -1))


def is_right_handed(rotations: Tensor) -> Tensor:
    first, second, third = rotations.unbind(-1)
    return (torch.linalg.cross(first, second) * third).sum(-1) > 0


def nearest_rotation(rotations: Tensor) -> Tensor:
    """For matrices within `ROTATION_TOLERANCE` of one. Unlike an SVD, this iteration has a gradient there."""
    for _ in range(4):
        rotations = 1.5 * rotations - 0.5 * (rotations[..., None] * _gram(rotations)[..., None, :, :]).sum(-2)
    return rotations


@lru_cache
def finest_reach(dtype: torch.dtype) -> float:
    """The metres from the origin within which ``dtype`` holds a position to `COARSEST_POSITION_M`."""
    return 2.0 ** (math.floor(math.log2(COARSEST_POSITION_M / torch.finfo(dtype).eps)) + 1)


def coarse_positions(reach: float, dtype: torch.dtype) -> str:
    spacing = torch.finfo(dtype).eps * 2.0 ** math.floor(math.log2(reach))
    return f"positions of {reach:.3g} m as {str(dtype).removeprefix('torch.')}, which rounds them to {spacing:.2g} m"


def is_pinhole(intrinsics: Tensor) -> Tensor:
    """Of ``[..., 3, 3]``: finite, with positive focal lengths and no skew."""
    least, most, _ = _bounds(intrinsics.dtype, intrinsics.device)
    return (intrinsics.clamp(least, most) == intrinsics).flatten(-2).all(-1)


def fits_its_images(camera: PinholeCamera) -> Tensor:
    """False for intrinsics that belong to images of another size, or to none."""
    k = camera.intrinsics
    fx, cx, cy = k[..., 0, 0], k[..., 0, 2], k[..., 1, 2]
    return (cx >= -1) & (cx <= camera.width) & (cy >= -1) & (cy <= camera.height) & (fx >= camera.width / 20)


def _gram(rotations: Tensor) -> Tensor:
    return (rotations[..., None] * rotations[..., None, :]).sum(-3)  # not a matmul, which autocast and TF32 round


@lru_cache(16)
def _bounds(dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    with torch.inference_mode(False):
        return torch.tensor([_LEAST, _MOST, np.eye(3).tolist()], dtype=dtype, device=device).unbind()
