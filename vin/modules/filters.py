"""Linear filters of the last two axes.

On small pictures two matrices are faster than pooling or interpolation, and their gradient is deterministic on CUDA.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from vin.geometry.solver import full_precision

_LONG, _BLOCK = 200, 64  # pixels: an axis along which most products would be with zeros, and the pieces it is cut into


def box(images: Tensor, side: int) -> Tensor:
    """The mean of ``side`` x ``side`` pixels, or of as many as lie inside."""
    return _filtered(images, images.shape[-2:], _band, side)


def resize(images: Tensor, size: tuple[int, int], mode: str = "bilinear") -> Tensor:
    """On another grid over the same field of view, without aliasing.

    The ``mode`` is bilinear, bicubic, area, or linear, which goes on in a straight line beyond the outermost pixels.
    """
    return images if images.shape[-2:] == size else _filtered(images, size, _taps, mode)


def smooth(images: Tensor, size: tuple[int, int] | None = None) -> Tensor:
    """The 3 x 3 binomial blur, after averaging down to any ``size``."""
    return _filtered(images, size or images.shape[-2:], _binomial, None)


def sample(images: Tensor, position: Tensor, mode: str = "bilinear") -> Tensor:
    """``images`` ``[..., C, H, W]`` at ``position`` ``[..., 2, h, w]``, which runs from -1 to 1 across and down."""
    shape = (*images.shape[:-2], *position.shape[-2:])
    if images.numel() == 0:
        return images.new_zeros(shape)
    images, position = images.flatten(0, -4).to(position), position.flatten(0, -4)
    if torch.are_deterministic_algorithms_enabled() and torch.is_grad_enabled():
        return _gathered(images, position, mode).view(shape)
    return grid_sample(images, position.movedim(1, -1), mode, "border", False).view(shape)


def _gathered(images: Tensor, position: Tensor, mode: str) -> Tensor:
    """`grid_sample`, whose own gradient CUDA refuses in deterministic mode."""
    indices, weights, reach = [], [], 2 if mode == "bicubic" else 1
    for axis, size in enumerate(images.shape[:1:-1]):
        at = (((position[:, axis] + 1) * size - 1) / 2).flatten(1)[:, None]
        taps = at.detach().floor() + torch.arange(1 - reach, 1 + reach, device=at.device)[:, None]
        apart = (at - taps).abs()
        cubic = torch.where(apart < 1, (1.25 * apart - 2.25) * apart**2 + 1, -0.75 * (apart - 1) * (apart - 2) ** 2)
        weights.append(cubic if mode == "bicubic" else 1 - apart)
        indices.append(taps.clamp(0, size - 1).long())
    pixel = (indices[1][:, :, None] * images.shape[3] + indices[0][:, None]).flatten(1)
    values = images.flatten(2).gather(2, pixel[:, None].expand(-1, images.shape[1], -1))
    weight = (weights[1][:, :, None] * weights[0][:, None]).flatten(1, 2)[:, None]
    return (values.unflatten(2, weight.shape[2:]) * weight).sum(2)


def _filtered(images: Tensor, size: tuple[int, ...], make: Callable[[int, int, Any], Tensor], setting: Any) -> Tensor:
    lengths = zip(images.shape[-2:], size, strict=True)
    down, across = (_blocks(make, *pair, setting, images.dtype, images.device) for pair in lengths)
    with full_precision(images):
        for blocks, axis in ((down, -2), (across, -1))[:: 1 if size[0] < images.shape[-2] else -1]:
            parts = [x @ images[..., span, :] if axis == -2 else images[..., span] @ x.T for x, span in blocks]
            images = torch.cat(parts, axis) if len(parts) > 1 else parts[0]
    return images


@lru_cache(256)
def _blocks(
    make: Callable[..., Tensor], before: int, after: int, setting: Any, dtype: torch.dtype, device: torch.device
) -> list[tuple[Tensor, slice]]:
    """The matrix in groups of rows, each with the columns that it uses. A GPU is quicker with one large product."""
    blocks, groups = [], max(before, after) // _BLOCK if device.type == "cpu" and max(before, after) > _LONG else 1
    with torch.inference_mode(False):  # or they could take no part in later training
        for rows in make(before, after, setting).chunk(groups):
            first, last = rows.any(0).nonzero()[[0, -1], 0].tolist()
            blocks.append((rows[:, first : last + 1].to(device, dtype).contiguous(), slice(first, last + 1)))
    return blocks


def _band(length: int, _: int, side: int) -> Tensor:
    band = torch.ones(length, length, dtype=torch.float64).triu(-(side // 2)).tril(side // 2)
    return band / band.sum(1, keepdim=True)


def _taps(before: int, after: int, mode: str) -> Tensor:
    identity = torch.eye(before, dtype=torch.float64)
    if mode == "linear" and before > 1:
        at = (torch.arange(after, dtype=torch.float64) + 0.5) * (before / after) - 0.5
        left = at.floor().clamp(0, before - 2).long()
        return identity[left].lerp(identity[left + 1], (at - left)[:, None])
    if mode in ("area", "linear") or before % after == 0:
        return interpolate(identity[None], after, mode="area")[0].T
    return interpolate(identity[None, None], (after, before), mode=mode, antialias=after < before)[0, 0]


def _binomial(before: int, after: int, _: None) -> Tensor:
    taps = _taps(before, after, "area")
    return (torch.cat([taps[:1], taps[:-1]]) + 2 * taps + torch.cat([taps[1:], taps[-1:]])) / 4
