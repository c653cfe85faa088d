"""The gains that make up for a camera's changing exposure and white balance."""

import torch
from torch import Tensor

_LEAST_OVERLAP = 0.01  # of the view, from which a gain is half believed
_GAIN_PRIOR = 0.002  # of a view's total brightness; it steadies a picture that shows little


def exposure_gain(pictures: Tensor, reference: Tensor, weight: Tensor) -> Tensor:
    """The factors ``[..., C, 1, 1]`` that give ``pictures`` the brightness of ``reference``, where ``weight`` is."""
    wanted, found = ((x * weight).mean((-2, -1), keepdim=True).clamp_min(0) for x in (reference, pictures))
    return (wanted + _GAIN_PRIOR) / (found + _GAIN_PRIOR)


def equalise(pictures: Tensor, weight: Tensor, visible: Tensor) -> Tensor:
    """Gains ``[N, K, C, 1, 1]`` that make the pictures agree where they overlap, and keep their weighted mean."""
    count, shared = pictures.shape[1], visible.flatten(3)[:, :, 0]
    means = (pictures * visible).flatten(3).transpose(1, 2) @ shared.mT[:, None] / shared.shape[2]  # [N, C, K, K]
    means, share = means.clamp_min(0) + _GAIN_PRIOR / 4, weight.mean((2, 3, 4))[..., None]
    links = (shared @ shared.mT / shared.shape[2])[:, None]
    pull = (links * (means.mT / means).log()).sum(3, keepdim=True)
    system = torch.diag_embed(links.sum(3) + _LEAST_OVERLAP) - links
    log_gain = torch.linalg.solve_ex(system.expand(-1, means.shape[1], count, count), pull).result[..., 0].mT
    log_gain = log_gain - (share * log_gain).sum(1, keepdim=True) / share.sum(1, keepdim=True).clamp_min(1e-6)
    return log_gain.clamp(-1.5, 1.5).exp()[..., None, None]
