"""Small fixed tensors, made once. Each upload to a GPU would wait for all the work before it."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor


def constant(values: tuple[Any, ...], like: Tensor) -> Tensor:
    """``values`` with the type and device of ``like``. The tensor is shared, so it must not be changed."""
    return _made(values, like.dtype, like.device)


@lru_cache(256)
def _made(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # or it could take no part in later training
        return torch.tensor(values, dtype=dtype, device=device)
