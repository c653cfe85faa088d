"""Recorded intrinsics, checked and put on the depth's grid."""

from pathlib import Path

import numpy as np
import torch

from vin.data.recordings.options import ReadOptions
from vin.data.recordings.source import Source
from vin.errors import InputError
from vin.geometry import PinholeCamera

Size = tuple[int, ...]  # width, height


def as_matrix(fx: float, fy: float, cx: float, cy: float) -> np.ndarray:
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], dtype=np.float64)


def check_layout(matrices: np.ndarray, name: str | Path) -> None:
    """Refuse all but finite pinhole matrices ``[..., 3, 3]`` without skew."""
    rows = matrices.reshape(-1, 9)
    is_right = (np.abs(rows) < 1e9).all(1) & (rows[:, [0, 4]] > 1e-9).all(1)
    is_right &= (np.abs(rows[:, [1, 3, 6, 7, 8]] - [0, 0, 0, 0, 1]) < 1e-6).all(1)
    if not is_right.all():
        raise InputError(
            f"{name}: the intrinsics are {rows[is_right.argmin()].reshape(3, 3).tolist()}; "
            "they need the form [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] with positive fx and fy"
        )


def frame_cameras(matrices: np.ndarray, count: int, grids: list[Size], name: str | Path) -> PinholeCamera:
    """``count`` cameras on the first of ``grids``, from intrinsics that were stated for one of them.

    Formats do not say whether their intrinsics count colour or depth pixels; the principal point does.
    """
    check_layout(matrices, name)
    centre = np.median(matrices.reshape(-1, 3, 3)[:, :2, 2], 0) + 0.5
    grid = min(grids, key=lambda size: float(np.abs(centre / size - 0.5).sum()))
    return PinholeCamera(torch.from_numpy(matrices).expand(count, 3, 3), grid[0], grid[1]).resized(*grids[0])


def fractions(camera: PinholeCamera) -> np.ndarray:
    """``fx, fy, cx, cy`` ``[..., 4]`` as fractions of the image's width and height, from its corner."""
    return camera.resized(1, 1).intrinsics.numpy()[..., [0, 1, 0, 1], [0, 1, 2, 2]] + [0, 0, 0.5, 0.5]


def from_fractions(views: np.ndarray, size: Size, name: str | Path) -> PinholeCamera:
    """From ``fx, fy, cx, cy`` ``[T, 4]`` as fractions of the image's width and height, counted from its corner."""
    with np.errstate(all="ignore"):
        matrices = np.stack([as_matrix(*view) for view in views * [*size, *size] - [0, 0, 0.5, 0.5]])
    check_layout(matrices, name)
    return PinholeCamera(torch.from_numpy(matrices), *size)


def stated_intrinsics(options: ReadOptions) -> np.ndarray | None:
    return None if options.intrinsics is None else as_matrix(*options.intrinsics)


def check_field_of_view(source: Source, name: str | Path) -> None:
    """Refuse intrinsics that belong to images of another size."""
    camera = source.camera
    if isinstance(camera, PinholeCamera):
        (fx, _, cx), (_, fy, cy), _ = np.median(camera.intrinsics.numpy(), 0)
        if not (-1 <= cx <= camera.width and -1 <= cy <= camera.height) or fx < camera.width / 20:
            raise InputError(
                f"{name}: fx {fx:.4g}, fy {fy:.4g}, cx {cx:.4g}, cy {cy:.4g} do not fit images of "
                f"{camera.width} x {camera.height}; set --intrinsics FX FY CX CY in pixels of the stored images"
            )
