"""The pixel grids that the method works on. Only the pictures are kept at their full size."""

import math
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from vin.modules.filters import box

Size: TypeAlias = tuple[int, int]  # height and width

_WHOLE, _HALVED = 6144, 49152  # pixels, up to which geometry is worked out on the picture's grid, or on half of it
_PIXELS_AT_ONCE = 1 << 17  # on the CPU: temporaries of this size stay in the cache
_SAME_SURFACE, _FLAT = 0.05, 0.1  # of the depth, and of its slope


def size_of(images: Tensor) -> Size:
    return images.shape[-2], images.shape[-1]


def spans(images: Tensor, size: Size) -> list[slice]:
    """The parts of ``images`` ``[B, T, ...]``, along ``T``, to work on in turn on a grid of that ``size``."""
    if torch.is_grad_enabled():  # autograd would keep every part's temporaries anyway
        return [slice(None)]
    budget = _PIXELS_AT_ONCE if images.is_cpu else _PIXELS_AT_ONCE << 7
    step = max(budget // (len(images) * size[0] * size[1]), 1)
    return [slice(start, start + step) for start in range(0, max(images.shape[1], 1), step)]


def strided(size: Size, stride: int) -> Size:
    return math.ceil(size[0] / stride), math.ceil(size[1] / stride)


def at_most(size: Size, pixels: int) -> Size:
    """``size`` divided by the least whole number that leaves about so many ``pixels``."""
    excess = size[0] * size[1] / pixels
    return strided(size, math.ceil(excess if size[0] == 1 else math.sqrt(excess)))


def working_size(picture: Size) -> Size:
    """The grid of a keyframe's depth, and of the blender. Both vary more smoothly than the picture."""
    pixels = picture[0] * picture[1]
    return strided(picture, 1 if pixels <= _WHOLE else 2 if pixels <= _HALVED else 4)


def like(shape: Size, pixels: Size) -> Size:
    """A grid with the proportions of ``shape``, and about as many pixels as the grid ``pixels``."""
    if shape[0] == 1:
        return 1, pixels[1]
    scale = math.sqrt(pixels[0] * pixels[1] / (shape[0] * shape[1]))
    return max(round(shape[0] * scale), 1), max(round(shape[1] * scale), 1)


def resize_depth(depth: Tensor, size: Size) -> Tensor:
    """``depth`` ``[..., H, W]`` on another grid. It is interpolated within a surface, and never across an edge."""
    if size_of(depth) == size or depth.numel() == 0:
        return depth.reshape(*depth.shape[:-2], *size)
    planes = depth.reshape(1, -1, *size_of(depth))
    inverse = (planes > 0) / planes.where(planes > 0, 1.0)  # which is linear on a plane, however steep
    bend = (box(inverse.detach(), 3) * planes.detach() - 1).abs()
    # A window that the border cuts would take a slope for a bend.
    down, across = (int(length > 2) for length in size_of(depth))
    bend = pad(bend[..., down : -down or None, across : -across or None], (across, across, down, down), "replicate")
    nearest, bend = (interpolate(x, size, mode="nearest-exact") for x in (planes, bend))
    smooth = interpolate(inverse, size, mode="bilinear")
    apart = (smooth * nearest - 1).abs()
    is_smooth = (apart < _SAME_SURFACE) | (bend < _FLAT * apart)
    return smooth.where(is_smooth, 1.0).reciprocal().where(is_smooth, nearest).reshape(*depth.shape[:-2], *size)
