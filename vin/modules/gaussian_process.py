"""The best linear estimate of a field at a point, from a few samples of it that several frames took nearby."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vin.geometry.solver import full_precision

SCALES = 3
_VARIANCES, _LENGTHS = (0.35, 0.35, 1.6), (0.25, 0.5, 3.5)  # at each scale; lengths are in steps of the grid
_TRAVEL, _SHARED_NOISE, _NUGGET = 0.015, 0.05, 0.003
_AT_ONCE = 2**22  # entries of the covariances


class Samples(NamedTuple):
    """``[N, S, ...]``: those of each point, frame by frame, with as many from each."""

    offset: Tensor  # [..., 2], from the point
    travel: Tensor  # [..., 2], how far the point lies in the sample's frame from where it lies in its own
    likeness: Tensor  # [..., SCALES], in (0, 1): the correlation of that frame's field with the point's own
    precision: Tensor  # 0 for a sample that says nothing


class GaussianProcess(nn.Module):
    """Regression with learned kernels at three scales. Every channel gets the same weights.

    A field that is finer than its grid cannot be interpolated from one frame. But each frame samples it at another
    phase, so together they resolve it, and the detail that none of them holds is left out.
    """

    def __init__(self, each: int) -> None:
        """``each`` is the number of samples from one frame."""
        super().__init__()
        self.each = each
        self.log_variance, self.log_length, self.log_noise = (
            nn.Parameter(torch.tensor(x).log()) for x in (_VARIANCES, _LENGTHS, (_TRAVEL, _SHARED_NOISE))
        )

    def forward(self, samples: Samples) -> tuple[Tensor, Tensor]:
        """The weights ``[N, S]`` of the samples' departures from the mean, and the share ``[N]`` of variance left."""
        rows = max(_AT_ONCE // samples.precision.shape[1] ** 2, 1)
        if len(samples.precision) <= rows:
            return self._solve(*samples)
        parts = zip(*(x.split(rows) for x in samples), strict=True)
        weights, left = zip(*(checkpoint(self._solve, *part, use_reentrant=False) for part in parts), strict=True)
        return torch.cat(weights), torch.cat(left)

    def _solve(self, offset: Tensor, travel: Tensor, likeness: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
        with full_precision(offset):
            frame = torch.arange(offset.shape[1], device=offset.device) // self.each
            same, eye = (frame[:, None] == frame).to(offset), torch.eye(len(frame)).to(offset)
            variances, (of_travel, shared) = self.log_variance.exp(), self.log_noise.exp()
            apart = sum((x[:, :, None] - x[:, None]).square() for x in offset.unbind(2))
            away = offset.square().sum(2)
            among, with_point = of_travel * travel @ travel.mT + _NUGGET * eye, torch.zeros_like(away)
            for variance, log_length, like in zip(variances, self.log_length, likeness.unbind(2), strict=True):
                rate = -0.5 * (-2 * log_length).exp()
                related = (like[:, :, None] * like[:, None]).lerp(torch.ones_like(same), same)
                among = among + variance * _decay(rate * apart) * related
                with_point = with_point + variance * _decay(rate * away) * like
            # Scaled by the roots of the precisions, the system stays regular where those are 0.
            root = precision.clamp_min(1e-20).sqrt()
            system = root[:, :, None] * among * root[:, None] + eye + shared * same
            weights = root * torch.linalg.solve_ex(system, (root * with_point)[..., None]).result[..., 0]
            return weights, (1 - (weights * with_point).sum(1) / variances.sum()).clamp_min(1e-6)


def _decay(exponent: Tensor) -> Tensor:
    """Subnormal numbers are slow."""
    return exponent.clamp_min(-20).exp()
