"""Robust kernels: functions of a residual's squared Mahalanobis length ``s`` that equal ``s`` near zero.

A ``threshold`` is in standard deviations. It may be a tensor that broadcasts with ``s``, and may be learned.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class Kernel(Protocol):
    def __call__(self, squared: Tensor) -> tuple[Tensor, Tensor]:
        """The cost, and its derivative by ``squared``, which is the residual's weight."""

    def bend(self, squared: Tensor) -> Tensor:
        """The derivative of the weight by ``squared``."""


@dataclass(frozen=True)
class Squared:
    """Plain least squares."""

    def __call__(self, squared: Tensor) -> tuple[Tensor, Tensor]:
        return squared, torch.ones_like(squared)

    def bend(self, squared: Tensor) -> Tensor:
        return torch.zeros_like(squared)


@dataclass(frozen=True)
class Huber:
    """Convex: past the threshold a residual pulls with constant force."""

    threshold: float | Tensor = 3.0

    def __call__(self, squared: Tensor) -> tuple[Tensor, Tensor]:
        weight = (squared * self.threshold**-2).clamp_(min=1).rsqrt_()
        return (2 - weight).mul_(weight).mul_(squared), weight

    def bend(self, squared: Tensor) -> Tensor:
        scale = self.threshold**-2
        return torch.threshold(squared * scale, 1.0, torch.inf).rsqrt_().pow(3).mul_(-0.5 * scale)


@dataclass(frozen=True)
class Cauchy:
    """Past the threshold the pull fades as one over the distance."""

    threshold: float | Tensor = 3.0

    def __call__(self, squared: Tensor) -> tuple[Tensor, Tensor]:
        ratio = squared * self.threshold**-2
        return ratio.log1p() * self.threshold**2, (1 + ratio).reciprocal()

    def bend(self, squared: Tensor) -> Tensor:
        return (squared + self.threshold**2).pow(-2) * -(self.threshold**2)


@dataclass(frozen=True)
class FlatCauchy:
    """Least squares up to the threshold, so that a clean problem converges at once; beyond it, Cauchy's tail."""

    threshold: float | Tensor = 4.0

    def __call__(self, squared: Tensor) -> tuple[Tensor, Tensor]:
        excess = (squared * self.threshold**-2).clamp(min=1)
        return squared / excess + excess.log() * self.threshold**2, excess.reciprocal()

    def bend(self, squared: Tensor) -> Tensor:
        weight = self(squared)[1]
        return -(weight / self.threshold).square() * (weight < 1)


@dataclass(frozen=True)
class Tukey:
    """Past the threshold a residual does not pull at all, so the start must already be near."""

    threshold: float | Tensor = 6.0

    def __call__(self, squared: Tensor) -> tuple[Tensor, Tensor]:
        ratio = (squared * self.threshold**-2).clamp(max=1)
        room = 1 - ratio
        weight = room * room
        # 1 - room**3, factored so that tiny residuals keep their digits.
        return ratio * (1 + room + weight) * (self.threshold**2 / 3), weight

    def bend(self, squared: Tensor) -> Tensor:
        return (1 - squared * self.threshold**-2).clamp(min=0) * (-2 * self.threshold**-2)
