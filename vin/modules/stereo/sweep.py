"""The plane sweep: try each depth for each pixel, and keep the one at which the pictures agree."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from vin.modules.constants import constant
from vin.modules.filters import box, resize
from vin.modules.stereo.aggregation import STEP, aggregate
from vin.modules.stereo.views import Views

# Planes lie evenly in log(inverse depth + KNEE), from infinity to a fifth of the typical depth.
KNEE, _SPAN = 0.3, 2.87
_COLOURS = 3
_FAINT = 0.005  # the difference in colour that counts as half an edge
_WORST = 1.9  # the cost of a pixel in one source, which may well be hidden there
_UNSEEN, _UNSEEN_VIEWS = 0.7, 0.3
_TEMPERATURE = 0.3 * STEP
_DOUBT, _ROUGH = 11, 6  # how fast evidence falls with the spread of a belief, and of the depth around it
_FITS, _MISFIT = 0.7, 8  # and with a cost beyond this share of that against a blank picture
_VAGUE, _TURN_ERROR = 0.025, 0.15  # evidence is halved at a parallax of so many radians, and of this share of the turn


class Estimate(NamedTuple):
    inverse_depth: Tensor  # [..., H, W]
    evidence: Tensor  # [..., H, W], from 0; one sweep gives at most 1


class _Lines(NamedTuple):
    """The epipolar lines in sources ``[M, S]``: a pixel lands at ``far + shift * inverse_depth``, homogeneously."""

    far: Tensor  # [M, S, 3, H * W]
    shift: Tensor  # [M, S, 3, 1], for inverse depth in typical ones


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
    size, spacing = (views.camera.height, views.camera.width), _SPAN / (planes - 1)
    numbers = torch.arange(planes, dtype=typical.dtype, device=typical.device)
    target, sources = views[:, :1], views[:, 1:]
    # On a grid of one pixel, a source's picture spans -0.5 to 0.5.
    by_ray, by_depth = target.seen_from(sources.resized(1, 1))
    lines = _Lines(by_ray @ target.rays(), by_depth * (typical[:, None] * useful)[..., None, None])
    turn, features = sources.pose.R.mT @ target.pose.R, describe(pictures, size)
    wanted = features[index[:, :1]].flatten(3)
    wanted = turn[..., :2, :2] @ wanted if pictures.shape[1] <= _COLOURS else wanted.expand(*useful.shape, -1, -1)
    others = pad(features, (1, 1, 1, 1), value=torch.nan)[index[:, 1:]]
    others.masked_fill_(~useful[..., None, None, None], torch.nan)
    to_grid = constant(((2 * size[1] / (size[1] + 2),), (2 * size[0] / (size[0] + 2),), (1,)), turn)
    parts = wanted, others, to_grid * lines.far, to_grid * lines.shift * (KNEE * (spacing * numbers).expm1())
    # One view's volume fits a processor's cache.
    groups = zip(*(x.split(1 if x.is_cpu else len(x)) for x in parts), strict=True)
    cost = torch.cat([box(_disagreement(*group).unflatten(2, size), 3) for group in groups])
    if known is not None:
        plane = (known.inverse_depth / (KNEE * typical[:, None, None])).log1p() / spacing
        cost.lerp_((numbers[:, None, None] - plane[:, None]).abs_().clamp_max_(_WORST), known.evidence[:, None])

    plane, doubt = _likeliest(aggregate(cost, resize(pictures[index[:, 0]], size)), numbers)
    inverse_depth = KNEE * (spacing * plane).expm1()
    rough = (box(plane.square(), 5) - box(plane, 5).square()).clamp_min(0).sqrt()
    # Some plane wins even if none fits, as when the sources are blurred or dark.
    misfit = box(cost.gather(1, plane.round().long()[:, None])[:, 0] - _FITS * features[index[:, 0]].abs().sum(1), 7)
    evidence = (-spacing * (_DOUBT * box(doubt, 3) + _ROUGH * rough) - _MISFIT * misfit.clamp_min(0)).exp()
    evidence = evidence * _triangulated(lines, inverse_depth.flatten(1), sources, turn).view_as(plane)
    return Estimate(inverse_depth * typical[:, None, None], evidence)


def _likeliest(cost: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
    """Each pixel's plane, to a fraction, and the root mean square of its error. ``cost`` is used up."""
    belief = cost.sub_(cost.amin(1, keepdim=True)).mul_(-1 / _TEMPERATURE).clamp_min_(-30).exp_().flatten(2)
    total, first, second = (torch.stack([numbers**0, numbers, numbers**2]) @ belief).unbind(1)
    # The mean of the squared belief follows the highest peak, where the plain mean would fall between two.
    plane = (numbers @ belief.square_()) / belief.sum(1)
    doubt = ((second - 2 * plane * first) / total + plane.square()).clamp_min(0).sqrt()
    return plane.unflatten(1, cost.shape[2:]), doubt.unflatten(1, cost.shape[2:])


def _triangulated(lines: _Lines, inverse_depth: Tensor, sources: Views, turn: Tensor) -> Tensor:
    """From 0 to 1, how far the parallax in a source that shows each point exceeds the errors of the poses."""
    point = lines.far + lines.shift * inverse_depth[:, None, None]
    position = point[:, :, :2] / point[:, :, 2:].clamp_min(1e-6)
    shown = (25 - 50 * position.abs().amax(2)).clamp(0, 1)
    focal = sources.resized(1, 1).camera.intrinsics.diagonal(dim1=2, dim2=3)[..., :2, None]
    parallax = ((lines.shift[:, :, :2] - position.clamp(-1, 1) * lines.shift[:, :, 2:]) / focal).square().sum(2)
    # Errors of timing and of focal length grow with the turn, and pass for parallax.
    error = _VAGUE**2 + _TURN_ERROR**2 * 2 * (1 - turn[..., 2, 2:])
    clear = (shown * parallax / error).amax(1) * inverse_depth.clamp(0.5, 1.5).square()
    return clear / (1 + clear)


def _disagreement(wanted: Tensor, others: Tensor, far: Tensor, shifts: Tensor) -> Tensor:
    """``[M, D, H * W]``: the mean over the sources that show each point. A source is NaN beyond its edge."""
    far, shifts = far.flatten(0, 1)[:, :, None], shifts.flatten(0, 1)[..., None]
    grid = (far[:, :2] + shifts[:, :2]).div_((far[:, 2:] + shifts[:, 2:]).clamp_min_(1e-6))
    found = grid_sample(others.flatten(0, 1), grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=False)
    error = found.sub_(wanted.flatten(0, 1)[:, :, None]).abs_().sum(1).clamp_max_(_WORST).unflatten(0, wanted.shape[:2])
    shown = error.clamp_min(_WORST).nan_to_num_().sum(1).div_(_WORST)
    # A point that no source shows costs less than a mismatch would, and more than a match.
    unseen = _UNSEEN * _UNSEEN_VIEWS * wanted[:, :1].abs().sum(2)
    return error.nan_to_num_().sum(1).add_(unseen).div_(shown.add_(_UNSEEN_VIEWS))
