"""Linear filters of the last two axes. On such small pictures two matrices are faster than pooling."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import interpolate


def box(images: Tensor, side: int) -> Tensor:
    """The mean of ``side`` x ``side`` pixels, or of as many as lie inside."""
    down, across = (_band(n, side, images.dtype, images.device) for n in images.shape[-2:])
    return down @ (images @ across.mT)


def resize(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Bilinear, and without aliasing."""
    if images.shape[-2:] == size:
        return images
    down, across = (_taps(*n, images.dtype, images.device) for n in zip(images.shape[-2:], size, strict=True))
    return down @ (images @ across.mT)


@lru_cache(32)
def _band(length: int, side: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    band = torch.ones(length, length, dtype=dtype, device=device).triu(-(side // 2)).tril(side // 2)
    return band / band.sum(1, keepdim=True)


@lru_cache(32)
def _taps(before: int, after: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    identity = torch.eye(before, dtype=dtype, device=device)[None, None]
    return interpolate(identity, (after, before), mode="bilinear", antialias=True)[0, 0]
