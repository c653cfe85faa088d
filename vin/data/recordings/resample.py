"""Images on other grids. A place in an image is ``x, y`` as fractions of its width and height, from its corner."""

from functools import lru_cache

import numpy as np
import torch
from scipy import sparse
from torch.nn.functional import avg_pool2d, grid_sample

from vin.geometry.validity import is_measured

Places = tuple[np.ndarray, np.ndarray]  # x and y, which broadcast to [height, width]

_SAME_SURFACE = 1.05  # the largest ratio between neighbouring depths that is not an edge


@lru_cache(maxsize=32)
def _area_weights(old: int, new: int) -> sparse.csr_array:
    """``[new, old]``: each old pixel's share of each new one."""
    edges, borders = np.linspace(0, old, new + 1), np.arange(old + 1)
    cuts = np.union1d(edges, borders)
    pixels = tuple(np.searchsorted(ends, cuts[:-1], "right") - 1 for ends in (edges, borders))
    return sparse.csr_array(((np.diff(cuts) * new / old).astype(np.float32), pixels), shape=(new, old))


def average_colour(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """The area means ``[3, height, width]`` of ``image`` ``[H, W, 3]``."""
    rows, columns, _ = image.shape
    if (rows, columns) == (height, width):
        return image.transpose(2, 0, 1)
    short = _area_weights(rows, height) @ image.reshape(rows, -1).astype(np.float32)
    small = _area_weights(columns, width) @ short.reshape(height, columns, 3).transpose(1, 2, 0).reshape(columns, -1)
    return small.reshape(width, 3, height).transpose(1, 2, 0).clip(0, 255)


def sample_colour(image: np.ndarray, places: Places) -> np.ndarray:
    """``[3, height, width]`` of ``image`` ``[H, W, 3]``, where a finer image is averaged over each new pixel."""
    grid = torch.from_numpy(np.stack(np.broadcast_arrays(*places), -1)).float() * 2 - 1
    height, width, _ = grid.shape
    if image.shape[1] < 1.5 * width:
        smooth = torch.tensor(image.transpose(2, 0, 1), dtype=torch.float32)
    else:  # area means at every half pixel, between which interpolation adds no blur
        fine = torch.tensor(average_colour(image, 2 * height, 2 * width), dtype=torch.float32)
        smooth = avg_pool2d(fine, 2, 1, 1, count_include_pad=False)
        grid = grid * torch.tensor([2 * width / (2 * width + 1), 2 * height / (2 * height + 1)])
    return grid_sample(smooth[None], grid[None], "bicubic", "border", align_corners=False)[0].clamp(0, 255).numpy()


def _pick(images: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    rows, columns = rows.astype(int).clip(0, images.shape[1] - 1), columns.astype(int).clip(0, images.shape[2] - 1)
    if columns.ndim == 1:  # several times as fast
        return images.take(rows[:, 0], 1).take(columns, 2)
    return images.reshape(len(images), -1).take(rows * images.shape[2] + columns, 1)


def sample_nearest(images: np.ndarray, places: Places) -> np.ndarray:
    """Of ``images`` ``[T, H, W]``, the pixel under each of ``places``."""
    return _pick(images, places[1] * images.shape[1] + 1e-9, places[0] * images.shape[2] + 1e-9)


def in_metres(stored: np.ndarray, units_per_metre: float) -> np.ndarray:
    """Depth with 0 for none, however the file spelt that."""
    with np.errstate(over="ignore", invalid="ignore"):
        depth = stored.astype(np.promote_types(stored.dtype, np.float32)) / units_per_metre
    # 65535 marks saturation in integer images, and stays behind when they are cast to floats.
    depth[~is_measured(depth) | (stored == np.uint16(65535))] = 0
    return depth


def sample_depth(stored: np.ndarray, places: Places, units_per_metre: float) -> np.ndarray:
    """Metres at each of ``places``: interpolated on a surface, and the nearest pixel's at an edge or a hole."""
    if places[0].ndim == 1 and stored.shape[1:] == (len(places[1]), len(places[0])):
        return in_metres(stored, units_per_metre)
    nearest = in_metres(sample_nearest(stored, places), units_per_metre)
    rows, columns = (places[1] * stored.shape[1] - 0.5).round(9), (places[0] * stored.shape[2] - 0.5).round(9)
    corners = [
        in_metres(_pick(stored, row(rows), column(columns)), units_per_metre)
        for row in (np.floor, np.ceil)
        for column in (np.floor, np.ceil)
    ]
    down, across = (rows % 1).astype(nearest.dtype), (columns % 1).astype(nearest.dtype)
    upper, lower = (left + across * (right - left) for left, right in (corners[:2], corners[2:]))
    is_smooth = np.maximum.reduce(corners) < _SAME_SURFACE * np.minimum.reduce(corners)
    return np.where(is_smooth, upper + down * (lower - upper), nearest)
