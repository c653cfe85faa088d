"""The gauge in closed form: a robustly chosen pair of views, and robust averages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vin.modules.two_view_sightings import Sightings, dot, weighted_mean

# Candidate pairs, as quantiles of the views in order of their distance from the outermost one. The first is the
# farthest pair and the next are nested in it; the last eight slide along, in case one end of the path is spoilt.
_NEAR = (0.0, 0.021, 0.046, 0.081, 0.121, 0.171, 0.231, 0.291, 0.033, 0.099, 0.151, 0.211, 0.271, 0.331, 0.391, 0.451)
_FAR = (*(1 - 1e-12 - near for near in _NEAR[:8]), *(near + 0.51 for near in _NEAR[8:]))
# The views that judge the candidates: evenly spread, and the two ends, which may be all that moved.
_JURY = (*((juror + 0.43) / 28 for juror in range(28)), _NEAR[0], _FAR[0])
_SHARES = torch.tensor(_NEAR + _FAR + _JURY, dtype=torch.float64, device="cpu")


class Choice(NamedTuple):
    pair: Tensor
    """``[B, 2]``: the two views that give the yaw."""
    moved: Tensor
    """``[B]``: whether any pair was displaced in both frames."""
    order: Tensor
    """``[B, T]``: the views by their distance from the outermost."""


def two_view_yaw(step_world: Tensor, step_relay: Tensor) -> Tensor:
    """The yaw ``[...]`` with ``step_world = R(yaw) step_relay``, for displacements ``[..., 2 or 3]`` that are not 0."""
    along, across = _dot_and_cross(step_world.unbind(-1), step_relay.unbind(-1))
    return torch.atan2(across, along)


def _dot_and_cross(world: Sequence[Tensor], relay: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """In the plane: the cosine and sine of the turn from ``relay`` to ``world``, times both their lengths."""
    return dot(world[:2], relay), (relay[0] * world[1]).addcmul_(relay[1], world[0], value=-1)


def pick(points: Tensor, views: Tensor) -> Tensor:
    """From ``points`` ``[D, B, T]``, the ``views`` ``[B, N]``, as ``[D, B, N]``."""
    return points.gather(2, views.expand(len(points), -1, -1))


def turned(cos: Tensor, sin: Tensor, points: Sequence[Tensor]) -> list[Tensor]:
    """Turn the planes of ``points`` about z, by angles whose cosines and sines broadcast with them."""
    x, y, *height = points
    return [(cos * x).addcmul_(sin, y, value=-1), (sin * x).addcmul_(cos, y), *height]


def at_quantiles(order: Tensor, weight: Tensor, shares: Tensor) -> Tensor:
    """The views at which the weight, summed along ``order``, first exceeds ``shares`` ``[B or 1, N]`` of it all."""
    batch, views = order.shape
    if _on_host(weight) and batch and weight.amin().item() == weight.amax().item() == 1:  # no search is needed
        return order.gather(1, (shares * views).long().expand(batch, -1))
    passed = weight.gather(1, order).cumsum_(1)
    ranks = torch.searchsorted(passed, shares * passed[:, -1:], right=True)
    return order.gather(1, ranks.clamp_(max=views - 1))


def _on_host(tensor: Tensor) -> bool:
    """Whether its values can be read without stalling a GPU or breaking a compiled graph."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def _argsort(squares: Tensor) -> Tensor:
    """Of float64 ``[B, T]`` that are not negative, and so have the order of their bits."""
    if not _on_host(squares):
        return squares.argsort(dim=1, stable=True)
    # NumPy's sort is vectorised, and thrice as fast as its argsort. So each value's last bits give way to its index.
    views = squares.shape[1]
    index_bits = (1 << views.bit_length()) - 1
    keys = (squares.detach().view(torch.int64) & ~index_bits).bitwise_or_(torch.arange(views, device="cpu"))
    keys.numpy().sort(1)
    return keys.bitwise_and_(index_bits)


def _misfit(of_candidates: list[Tensor], of_jury: list[Tensor]) -> Tensor:
    """``[B, C]``: the sum of logs of squared errors. A log needs no noise level and shrugs off outliers.

    An error is the inner product of the candidate's and the juror's factors. The juror's first is its squared size.
    """
    size, *others = of_jury
    typical = size.mean(1, True).add_(1e-18)
    # One log serves the whole jury, in a unit that keeps the product of their errors in range.
    jury = torch.stack([size + 2e-11 * typical, *others], 1).mul_(1e4 / typical[..., None])
    return torch.stack(of_candidates, 1).mT.bmm(jury).prod(2).abs_().log_()


@torch.no_grad()
def choose_pair(vehicle: Sightings, min_displacement: float) -> Choice:
    """Of 16 widely separated pairs, the one whose gauge fits the other views best; among equals, the longest."""
    weight, width = vehicle.weight, len(vehicle.information)
    both = vehicle.points - weighted_mean(vehicle.points, weight)

    def reach(offsets: Tensor) -> Tensor:
        # The sightings' noise settles ties, as on a circle, which rounding or the views' order would otherwise settle.
        planes = offsets.unbind()
        world, relay = planes[:2], planes[width : width + 2]
        return dot(world, world).add_(dot(relay, relay), alpha=1e-4)

    outermost = reach(both).mul_(weight.sign()).argmax(1, True)
    order = _argsort(reach(both - pick(both, outermost)))
    views = at_quantiles(order, weight, _SHARES.to(weight.device))
    near, far, jury = pick(both, views).split_with_sizes([len(_NEAR), len(_FAR), len(_JURY)], 2)
    steps, middles = (far - near).unbind(), near.lerp(far, 0.5).unbind()
    step_world, step_relay = steps[:2], steps[width : width + 2]
    lengths = dot(step_world, step_world).sqrt_(), dot(step_relay, step_relay).sqrt_()
    length, scale = torch.minimum(*lengths), lengths[0] * lengths[1]
    cos, sin = (part.div_(scale) for part in _dot_and_cross(step_world, step_relay))
    shift = [world - relay for world, relay in zip(middles, turned(cos, sin, middles[width:]), strict=False)]

    # |world - shift - R relay|^2, multiplied out into a product of one factor per pair and one per juror.
    jurors = jury.unbind()
    world, relay = jurors[:width], jurors[width:]
    flat = [*world[:2], *relay[:2], *(up - seen for up, seen in zip(world[2:], relay[2:], strict=True))]
    size = dot(flat, flat)
    of_jury = [size, torch.ones_like(size), *_dot_and_cross(world, relay), *jurors]
    against = [-2 * factor for factor in (cos, sin, *shift)]
    of_pairs = [torch.ones_like(cos), dot(shift, shift), *against, *(2 * back for back in turned(cos, -sin, shift))]
    misfit = _misfit(of_pairs, of_jury).sub_(length.log(), alpha=0.03)
    best = misfit.masked_fill_(length <= min_displacement, torch.inf).argmin(1, True)
    pair = views.gather(1, torch.cat([best, best + len(_NEAR)], 1))
    return Choice(pair, ((length.gather(1, best) > min_displacement) & (vehicle.total > 0))[:, 0], order)


@torch.no_grad()
def choose_central(target: Sightings, order: Tensor) -> Tensor:
    """``[B, 1]``: of 14 sightings spread along ``order``, the one that lies nearest to the others."""
    views = at_quantiles(order, target.weight, _SHARES[-len(_JURY) : -2].to(order.device))
    jury = pick(target.points, views)
    jurors = jury.sub_(jury.mean(2, True)).unbind()
    size = dot(jurors, jurors)
    one = torch.ones_like(size)
    of_candidates = [one[:, ::2], size[:, ::2], *(-2 * jury[..., ::2]).unbind()]
    return views.gather(1, 2 * _misfit(of_candidates, [size, one, *jurors]).argmin(1, True))


def noise_level(squared: Tensor, seen: Sightings, fitted: int) -> Tensor:
    """``[B, 1]``: the variance per axis that the lowest third of ``squared`` errors ``[B, T]`` implies.

    Not the median: where a third of views are outliers on average, now and then half are. The ``fitted`` views that
    made the estimate have errors near zero, and are not counted.
    """
    with torch.no_grad():
        one_view = (seen.weight * seen.weight).sum(1, True) / seen.total.square().clamp_(min=1e-300)
        share = one_view.mul_(2 / 3 * fitted + 0.01).add_(1 / 3).clamp_(max=0.999)
        tercile = at_quantiles(_argsort(squared), seen.weight, share)
    tercile_of_chi2 = {2: 0.811, 3: 1.568}[len(seen.information)]
    return squared.gather(1, tercile) / tercile_of_chi2
