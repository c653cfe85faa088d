"""Recorded intrinsics, checked and put on the depth's grid."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from vin.data.recordings.images import image_size
from vin.data.recordings.options import ReadOptions
from vin.errors import InputError
from vin.geometry import PinholeCamera, validity

Size = tuple[int, ...]  # width, height


def as_matrix(fx: float, fy: float, cx: float, cy: float) -> np.ndarray:
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], dtype=np.float64)


def check_layout(matrices: np.ndarray, name: str | Path) -> None:
    """Refuse all but finite pinhole matrices ``[..., 3, 3]`` without skew."""
    every = torch.tensor(matrices, dtype=torch.float64).reshape(-1, 3, 3)
    if len(wrong := every[~validity.is_pinhole(every)]):
        raise InputError(f"{name}: the intrinsics are {wrong[0].tolist()}; {validity.PINHOLE_FORM}")


def frame_cameras(matrices: np.ndarray, count: int, grids: Sequence[Size], name: str | Path) -> PinholeCamera:
    """``count`` cameras on the first of ``grids``, from intrinsics that were stated for one of them.

    Formats do not say whether their intrinsics count colour or depth pixels; the principal point does.
    """
    check_layout(matrices, name)
    centre = np.median(matrices.reshape(-1, 3, 3)[:, :2, 2], 0) + 0.5
    grid = min(grids, key=lambda size: float(np.abs(centre / size - 0.5).sum()))
    return PinholeCamera(torch.from_numpy(matrices).expand(count, 3, 3), grid[0], grid[1]).resized(*grids[0])


def from_fractions(views: np.ndarray, size: Size, name: str | Path) -> PinholeCamera:
    """From ``fx, fy, cx, cy`` ``[T, 4]`` as fractions of the image's width and height, counted from its corner."""
    with np.errstate(all="ignore"):
        matrices = np.stack([as_matrix(*view) for view in views * [*size, *size] - [0, 0, 0.5, 0.5]])
    check_layout(matrices, name)
    return PinholeCamera(torch.from_numpy(matrices), *size)


def stated_intrinsics(options: ReadOptions) -> np.ndarray | None:
    return None if options.intrinsics is None else as_matrix(*options.intrinsics)


def stated_cameras(options: ReadOptions, grids: list[Size], count: int, name: str | Path) -> PinholeCamera | None:
    """The cameras that ``--intrinsics`` puts in place of a format's own."""
    return None if options.intrinsics is None else frame_cameras(as_matrix(*options.intrinsics), count, grids, name)


def check_shape_of_pictures(paths: Sequence[Path], sizes: Sequence[Size]) -> None:
    """Pictures may have been reduced since their cameras were found for ``sizes``, but not turned or cropped."""
    for (width, height), path in dict(zip(sizes, paths, strict=True)).items():
        across, down = image_size(path)
        if abs(across * height - down * width) > 1.5 * max(width, height):
            raise InputError(
                f"{path}: it is {across} x {down}, but its camera is {width} x {height}; "
                "give the pictures that the poses were found from, neither turned nor cropped"
            )
