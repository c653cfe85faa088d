"""Several views' depths vote on each pixel of another view, which is surer the more of them agree."""

import torch
from torch import Tensor

from vin.geometry.cameras import Projection
from vin.geometry.z_buffer import find_pixels
from vin.modules.filters import box
from vin.modules.stereo.sweep import Estimate
from vin.modules.stereo.views import Views
from vin.modules.unet import fill_holes

_AGREE = 0.12  # the relative difference at which two depths stop supporting each other
_SCANT = 0.05  # the evidence below which a pixel leans on its surroundings
_BEND = 10
FARTHEST = 40  # typical depths


@torch.no_grad()
def fuse(targets: Views, views: Views, estimates: Estimate, typical: Tensor) -> Estimate:
    """The depth of every pixel of ``targets`` ``[M]``, from the ``estimates`` ``[M, K, H, W]`` of ``views`` ``[M, K]``.

    Where they say nothing it is that of the surroundings, or else the ``typical`` inverse depth ``[M]``.
    """
    size, typical = estimates.evidence.shape[2:], typical[:, None, None]
    inverse_depth, evidence = _reproject(estimates, views, targets[:, None])
    level = (inverse_depth / typical + 0.05).log_().div_(_AGREE)
    support = torch.zeros_like(evidence)
    for other, weight in zip(level.split(1, 1), evidence.split(1, 1), strict=True):
        support.addcmul_(_agreement(level, other), weight)
    # Not an argmax, which would let rounding choose between equals.
    lead = (support / support.amax(1, keepdim=True).clamp_min(1e-12) - 0.9).clamp_min_(1e-6).square_()
    weight = _agreement(level, (lead * level).sum(1, keepdim=True) / lead.sum(1, keepdim=True)) * evidence
    agreed = weight.sum(1, keepdim=True)
    mean = (weight * inverse_depth).sum(1, keepdim=True) / agreed.clamp_min(1e-12)
    agreed = agreed.square() / evidence.sum(1, keepdim=True).clamp_min(1e-12)

    trust = (agreed / _SCANT).clamp(0, 1).unflatten(2, size)
    filled = typical + fill_holes((mean - typical).view_as(trust) * trust.square(), trust.square())[:, 0]
    filled = filled.maximum(typical / FARTHEST)
    # Inverse depth is linear on a plane. Where it bends, a near surface has often spread over what lies behind it.
    bend = box((1 - box(filled, 5) / filled).abs(), 3)
    return Estimate(filled, agreed.view_as(filled) * (-_BEND * bend).exp())


def _agreement(first: Tensor, second: Tensor) -> Tensor:
    return (first - second).square_().neg_().add_(1).clamp_min_(0)


def _reproject(estimates: Estimate, views: Views, targets: Views) -> Estimate:
    """As ``targets`` see them, ``[M, K, H * W]``, with no evidence where nothing lands."""
    inverse_depth, evidence = (x.flatten(2) for x in estimates)
    by_ray, by_depth = views.seen_from(targets)
    x, y, z = (by_ray @ views.rays()).addcmul_(by_depth, inverse_depth[:, :, None]).unbind(2)
    safe = z.clamp_min(1e-3)
    pixel, _, visible = find_pixels(Projection(x / safe, y / safe, z), targets.camera)
    evidence = evidence * visible
    total = torch.zeros_like(evidence).scatter_add_(2, pixel, evidence)
    mean = torch.zeros_like(evidence).scatter_add_(2, pixel, evidence * inverse_depth / safe) / total.clamp_min(1e-12)
    return Estimate(mean, torch.zeros_like(evidence).scatter_reduce_(2, pixel, evidence, "amax"))
