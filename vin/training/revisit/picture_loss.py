"""A loss for colour that does not pay for blur."""

from functools import cache

import torch
from torch import Tensor

from vin.memory.learned.exposure import exposure_gain
from vin.modules.lpips import Lpips
from vin.training.revisit.settings import Source

_BLOCKS, _VIEWS, _SIDE = 3, 2, 48  # LPIPS costs far more than a read, so it sees the middle of a few views
_MATCHED = 0.8
_LEAST_ERROR, _POOLED = 1e-5, 0.5  # added under each root: a constant, and a share of the batch's error


@cache
def perceptual_distance(device: torch.device) -> Lpips:
    return Lpips(_BLOCKS).to(device)


def picture_terms(answer: Tensor, truth: Tensor, weight: Tensor, source: Source) -> dict[str, Tensor]:
    """For pictures ``[N, 3, H, W]`` whose pixels have a ``weight`` ``[N, H, W]``.

    A view's heavier pixels and its others each count by the root of their error, so that unseen ground does not drown
    the rest. Most of that error is taken at the true exposure, which no memory can foresee, and whose noise would
    swamp the gradient.
    """
    answer, total = answer.float(), weight.sum((1, 2)) + 1e-6
    gain = exposure_gain(answer.detach(), truth, weight[:, None]).clamp(0.25, 4)
    matched = answer if source.fixed_exposure else answer * gain
    squared = (answer - truth).square().lerp((matched - truth).square(), _MATCHED).mean(1)
    parts = torch.stack([weight * (weight > 1), weight * (weight <= 1)])
    sums, totals = (squared * parts).sum((2, 3)), parts.sum((2, 3))
    usual = sums.detach().sum(1, keepdim=True) / (totals.sum(1, keepdim=True) + 1e-6)
    error = (sums / (totals + 1e-6) + _POOLED * usual + _LEAST_ERROR).sqrt()
    terms = {"appearance": (error * totals).sum() / total.sum()}
    if source.perceptual_weight:
        top, left = (max(side - _SIDE, 0) // 2 for side in truth.shape[2:])
        middle = total.topk(min(_VIEWS, len(total))).indices, ..., slice(top, top + _SIDE), slice(left, left + _SIDE)
        distance = perceptual_distance(answer.device)(matched[middle], truth[middle])
        terms["perceptual"] = source.perceptual_weight * (distance * weight[middle]).sum() / weight[middle].sum()
    return terms
