"""What spares a stream work when no gradient is wanted."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from vin.geometry import PoseTW
from vin.memory.base import Step


def quickly(work: Callable[[], Step]) -> Step:
    """Thousands of small operations run a quarter faster without autograd's bookkeeping."""
    if torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return work()
    with torch.inference_mode():
        done = work()
    poses, context = PoseTW(_usable(done.poses.tensor())), done.context and done.context.map(_usable)
    tracked = None if done.tracked is None else _usable(done.tracked)
    return Step(done.view.map(_usable), done.state._map(_usable), poses, done.losses, tracked, context)


def _usable(values: Tensor) -> Tensor:
    """A tensor that may later take part in training."""
    return values.clone() if values.is_inference() else values
