"""The depth of a view, through which its keyframes are warped.

Points drawn from another viewpoint leave cracks, and splats spill over their outlines. So each pixel has a few
hypotheses, and takes the nearest that the keyframes confirm and do not see through.
"""

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from vin.geometry.z_buffer import find_pixels
from vin.memory.learned.warp import Sources
from vin.modules.filters import resize, smooth
from vin.modules.unet import fill_holes

_SAME_SURFACE, _CONFIRMING = 0.12, 0.05  # of the depth
_VETO = 1.5  # a keyframe that sees through a point, against one that confirms it
_TRUST_IN_KEYFRAMES, _TRUST_IN_CELLS = 0.3, 0.5  # before either is tested
_STEP = 0.7  # of the way to the confirmed depth; on a slanted surface all of it would overshoot


def proxy_depth(sources: Sources, prior: Tensor, cells: Tensor, coverage: Tensor) -> Tensor:
    """The inverse depth ``[N, 1, 1, h, w]``.

    Args:
        prior: ``[N, K + 1]``, the weight of each keyframe and then of the cells.
        cells: ``[N, 1, h', w']``, their inverse depth.
        coverage: Likewise, their coverage.
    """
    size = sources.view_camera.height, sources.view_camera.width
    depth, cells = sources.depth * (sources.fresh > 0.5), resize(cells, size)
    drawn = _draw(sources, depth).unflatten(2, size)
    usual = _consensus(drawn, prior[:, :-1].sqrt())
    is_drawn = usual.detach().sign()
    usual, nearest = fill_holes(usual, is_drawn), max_pool2d(drawn.amax(1, keepdim=True), 3, 1, 1)
    usual = usual.where(usual > 0, cells)
    hypotheses = torch.cat([usual, cells, nearest.where(nearest > 0, cells), -max_pool2d(-usual, 3, 1, 1)], 1)
    with torch.no_grad():
        weight = (prior[:, :-1] / prior.amax(1, keepdim=True)) ** 0.2
        score, error = _test(sources, depth, weight, hypotheses)
        score[:, :1] += _TRUST_IN_KEYFRAMES * is_drawn
        score[:, 1:2] += _TRUST_IN_CELLS * resize(coverage, size)
        score = smooth(score.clamp(-1, 1))
        score = score.addcmul(score.relu(), (hypotheses / usual).log().clamp(-0.5, 0.5))
        best = score.movedim(1, -1).contiguous().argmax(-1)[:, None]
    return (hypotheses.gather(1, best) / (1 + _STEP * error.gather(1, best)))[:, None]


def _draw(sources: Sources, depth: Tensor) -> Tensor:
    """Each keyframe's z-buffer in the view, as inverse depth ``[N, K, h * w]``; 0 where it shows nothing."""
    view_from, camera = sources.from_view.inverse(), sources.view_camera
    points = view_from.R @ sources.cameras.unproject(depth).flatten(2, 3).mT + view_from.t[..., None]
    pixel, distance, lands = find_pixels(camera.project(points.mT), camera, depth.flatten(2) > 0)
    empty = distance.new_zeros(*distance.shape[:2], camera.height * camera.width)
    return empty.scatter_reduce(2, pixel, lands / distance.clamp_min(1e-3), "amax")


def _consensus(drawn: Tensor, weight: Tensor) -> Tensor:
    """The mean of the largest group of keyframes that agree at each pixel."""
    with torch.no_grad():
        log = drawn.clamp_min(1e-6).log_().div_(_SAME_SURFACE).flatten(2)
        weight = drawn.flatten(2).sign() * weight[..., None]
        agreeing = (log[:, :, None] - log[:, None]).square_().neg_().add_(1).clamp_min_(0).mul_(weight[:, None])
        best = agreeing.sum(2).mT.contiguous().argmax(-1)[:, None, None]
        weight = agreeing.gather(1, best.expand_as(agreeing[:, :1])).view_as(drawn)
    return (weight * drawn).sum(1, keepdim=True) / weight.sum(1, keepdim=True).clamp_min(1e-12)


def _test(sources: Sources, depth: Tensor, weight: Tensor, hypotheses: Tensor) -> tuple[Tensor, Tensor]:
    """How far the keyframes bear each hypothesis out, from 1 down, and by what share they would deepen it."""
    inverse = hypotheses.flatten(2)[:, None]
    points = sources.rays[:, :, :, None].addcmul(sources.from_view.t[..., None, None], inverse[:, :, None]).flatten(3)
    pixel, ratio, inside = find_pixels(sources.cameras.project(points.mT), sources.cameras)
    measured = depth.flatten(2).gather(2, pixel).mul_(inside)
    weight = measured.sign().mul_(weight[..., None])
    gap = measured.mul_(inverse.flatten(2)).div_(ratio.clamp_min(1e-3)).sub_(1).div_(_CONFIRMING)
    confirming = weight / gap.square().square_().add_(1)
    sums = confirming, (gap - 1).clamp_(0, 2).mul_(weight).div_(2), gap.mul_(confirming)
    confirmed, seen_through, error = (x.sum(1).view_as(hypotheses) for x in sums)
    score = (confirmed - _VETO * seen_through) / (confirmed + seen_through + 0.1)
    return score, _CONFIRMING * error / (confirmed + 0.05)
