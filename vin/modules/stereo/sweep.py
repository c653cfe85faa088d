"""The plane sweep: try each depth for each pixel, and keep the one at which the pictures agree."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from vin.modules.constants import constant
from vin.modules.stereo.aggregation import STEP, aggregate
from vin.modules.stereo.filters import box, resize
from vin.modules.stereo.views import Views

# Planes lie evenly in log(inverse depth + KNEE), from infinity to a fifth of the typical depth.
KNEE, _SPAN = 0.3, 2.87
_COLOURS = 3
_FAINT = 0.005  # the difference in colour that counts as half an edge
_WORST, _UNSEEN, _UNSEEN_VIEWS = 1.9, 0.7, 0.3
_VAGUE, _TURN_ERROR = 0.025, 0.15  # evidence is halved at a parallax of so many radians, and of this share of the turn


class Estimate(NamedTuple):
    inverse_depth: Tensor  # [..., H, W]
    evidence: Tensor  # [..., H, W], from 0; one sweep gives at most 1


def describe(pictures: Tensor, size: tuple[int, int]) -> Tensor:
    """What is compared, ``[N, F, *size]``: the direction of the brightness gradient, which exposure leaves alone.

    It is found before the last halving, so that faint fine texture counts as much as a strong edge beside it. Latents
    have no brightness, and are compared by how they differ from their surroundings.
    """
    if pictures.shape[1] > _COLOURS:
        detail = resize(pictures - box(pictures, 7), size)
        length = detail.abs().sum(1, keepdim=True)
        return 1.5 * detail / (length + 0.3 * length.mean((2, 3), keepdim=True) + 1e-6)
    grey = pictures.mean(1, keepdim=True)
    grey = resize(grey, (min(2 * size[0], grey.shape[2]), min(2 * size[1], grey.shape[3])))
    grey = pad(grey, (1, 1, 1, 1), "replicate")
    across, down = grey[..., 1:-1, 2:] - grey[..., 1:-1, :-2], grey[..., 2:, 1:-1] - grey[..., :-2, 1:-1]
    return resize(torch.cat([across, down], 1) / (across.square() + down.square()).sqrt_().add_(_FAINT), size)


@torch.no_grad()
def sweep(
    pictures: Tensor,
    index: Tensor,
    views: Views,
    useful: Tensor,
    typical: Tensor,
    planes: int = 32,
    known: Estimate | None = None,
) -> Estimate:
    """The depth of ``M`` views, each from ``S`` others, on the grid of their camera.

    Args:
        pictures: ``[N, C, H, W]``, of any size.
        index: ``[M, 1 + S]``, the picture of each view and then those of its sources.
        views: ``[M, 1 + S]``, likewise.
        useful: ``[M, S]``, the sources that count.
        typical: ``[M]``, the scene's inverse depth, within a factor of about 3.
        known: ``[M, H, W]``, depth that was measured, and which the rest should continue.
    """
    size = views.camera.height, views.camera.width
    features, spacing = describe(pictures, size), _SPAN / (planes - 1)
    numbers = torch.arange(planes, dtype=typical.dtype, device=typical.device)
    target, sources = views[:, :1], views[:, 1:]
    by_ray, by_depth = target.seen_from(sources)
    far, shift = by_ray @ target.rays(), by_depth * (typical[:, None] * useful)[..., None, None]
    turn, wanted = sources.pose.R.mT @ target.pose.R, features[index[:, :1]].flatten(3)
    wanted = turn[..., :2, :2] @ wanted if pictures.shape[1] <= _COLOURS else wanted.expand(*useful.shape, -1, -1)
    offered = pad(features, (1, 1, 1, 1), value=torch.nan)[index[:, 1:]]
    offered.masked_fill_(~useful[..., None, None, None], torch.nan)
    height, width = (n + 2 for n in size)
    to_grid = constant(((2 / width, 0, 3 / width - 1), (0, 2 / height, 3 / height - 1), (0, 0, 1)), far)
    parts = wanted, offered, to_grid @ far, to_grid @ shift * (KNEE * (spacing * numbers).expm1())
    # One view's volume fits a processor's cache.
    groups = zip(*(x.split(1 if x.is_cpu else len(x)) for x in parts), strict=True)
    cost = torch.cat([box(_disagreement(*group).unflatten(2, size), 3) for group in groups])
    if known is not None:
        plane = (known.inverse_depth / (KNEE * typical[:, None, None])).log1p() / spacing
        cost.lerp_((numbers[:, None, None] - plane[:, None]).abs_().clamp_max_(_WORST), known.evidence[:, None])

    cost = aggregate(cost, resize(pictures[index[:, 0]], size)).flatten(2)
    belief = cost.sub_(cost.amin(1, keepdim=True)).mul_(-1 / (0.3 * STEP)).clamp_min_(-30).exp_()
    total, first, second = (torch.stack([numbers**0, numbers, numbers**2]) @ belief).unbind(1)
    # The mean of the squared belief follows the highest peak, where the plain mean would fall between two.
    peak = (numbers @ belief.square_()) / belief.sum(1)
    doubt = ((second - 2 * peak * first) / total + peak.square()).clamp_min(0).sqrt()
    inverse_depth = KNEE * (spacing * peak).expm1()
    peak, doubt = peak.unflatten(1, size), doubt.unflatten(1, size)
    rough = (box(peak.square(), 5) - box(peak, 5).square()).clamp_min(0).sqrt()

    # Errors of timing and of focal length grow with the turn, and pass for parallax.
    slide = (shift[:, :, :2] - far[:, :, :2] / far[:, :, 2:].clamp_min(0.1) * shift[:, :, 2:]).square().sum(2)
    turned = (1 - turn[..., 2, 2:]) * 2
    error = (_VAGUE**2 + _TURN_ERROR**2 * turned) * sources.camera.intrinsics[..., 0, :1].square()
    clear = ((slide / error).amax(1) * inverse_depth.clamp(0.5, 1.5).square()).view_as(peak)
    evidence = (-spacing * (11 * box(doubt, 3) + 6 * rough)).exp() * clear / (1 + clear)
    return Estimate((inverse_depth * typical[:, None]).view_as(peak), evidence)


def _disagreement(wanted: Tensor, offered: Tensor, far: Tensor, shifts: Tensor) -> Tensor:
    """``[M, D, H * W]``: the mean over the sources that show each point. A source is NaN beyond its edge."""
    far, shifts = far.flatten(0, 1)[:, :, None], shifts.flatten(0, 1)[..., None]
    grid = (far[:, :2] + shifts[:, :2]).div_((far[:, 2:] + shifts[:, 2:]).clamp_min_(1e-6))
    found = grid_sample(offered.flatten(0, 1), grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=False)
    error = found.sub_(wanted.flatten(0, 1)[:, :, None]).abs_().sum(1).clamp_max_(_WORST).unflatten(0, wanted.shape[:2])
    shown = error.clamp_min(_WORST).nan_to_num_().sum(1).div_(_WORST)
    # A point that no source shows costs less than a mismatch would, and more than a match.
    unseen = _UNSEEN * _UNSEEN_VIEWS * wanted[:, :1].abs().sum(2)
    return error.nan_to_num_().sum(1).add_(unseen).div_(shown.add_(_UNSEEN_VIEWS))
