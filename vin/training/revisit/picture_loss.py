"""A loss for colour that does not pay for blur."""

from functools import cache

import torch
from torch import Tensor

from vin.modules.lpips import Lpips

_BLOCKS, _VIEWS, _SIDE = 3, 2, 48  # LPIPS costs far more than a read, so it sees the middle of a few views
_LEAST_ERROR = 1e-5


@cache
def perceptual_distance(device: torch.device) -> Lpips:
    return Lpips(_BLOCKS).to(device)


def picture_terms(answer: Tensor, truth: Tensor, weight: Tensor, perceptual_weight: float) -> dict[str, Tensor]:
    """For pictures ``[N, 3, H, W]`` whose pixels have a ``weight`` ``[N, H, W]``.

    Each view counts by the root of its error, so that those of unseen ground do not drown the rest. Half of that error
    is taken at the true exposure, which no memory can foresee.
    """
    answer, total = answer.float(), weight.sum((1, 2)) + 1e-6
    gain = ((truth * weight[:, None]).sum((2, 3)) + 1e-3) / (
        (answer.detach() * weight[:, None]).sum((2, 3)).clamp_min(0) + 1e-3
    )
    matched = answer * gain.clamp(0.25, 4)[..., None, None]
    squared = ((answer - truth).square() + (matched - truth).square()).mean(1) / 2
    error = ((squared * weight).sum((1, 2)) / total + _LEAST_ERROR).sqrt()
    terms = {"appearance": (error * total).sum() / total.sum()}
    if perceptual_weight:
        top, left = (max(side - _SIDE, 0) // 2 for side in truth.shape[2:])
        middle = total.topk(min(_VIEWS, len(total))).indices, ..., slice(top, top + _SIDE), slice(left, left + _SIDE)
        distance = perceptual_distance(answer.device)(matched[middle], truth[middle])
        terms["perceptual"] = perceptual_weight * (distance * weight[middle]).sum() / weight[middle].sum()
    return terms
