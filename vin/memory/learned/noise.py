"""The memory is not told how good its sensors are. At each commit it estimates that from the errors that it found."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.memory.learned.associate import Correspondences, Shortlist
from vin.memory.learned.belief import FIRST_SCALE_SPREAD, FIRST_SPREADS, Belief
from vin.modules.constants import constant
from vin.modules.surface import median

_MOST_WARP = 0.04  # of the depth
_LEAST_SPREADS = ((2e-4, 2e-4), (0.05, 0.15), (2e-5, 2e-5))  # like `FIRST_SPREADS`
_MOST_SPREADS = ((0.6, 0.6), (5.0, 15.0), (2.0, 2.0))
_LEAST_SCALE_SPREAD, _MOST_SCALE_SPREAD = 3e-4, 0.07
_REMEMBERED_STEPS, _RECENT = 30, 0.25  # at first only that share of the steps, so that the first guess soon goes
_CAUTION = 1.3  # an acceleration keeps its sign for a while, so the best fit to single steps would lag
_ACCELERATION_RATE, _DEPTH_RATE = 0.15, 0.4  # shares of the way that an estimate moves at each commit
_BIAS_KEPT = 0.995  # of its evidence, at each commit
_QUARTILE = 0.6745  # of a standard normal


def revise_spreads(belief: Belief, found: Tensor, expected: Tensor, frames: Tensor) -> Belief:
    """Move each covariance by how large its errors came out, as far as ``frames`` ``[B]`` could measure them.

    Args:
        found: ``[B, 3, 2, 3, 3]``, the sums of the errors' outer products, in standard deviations.
        expected: What those sums would be, were the covariances right.
    """
    count, steps = (x.clamp_min(1)[:, None, None, None] for x in (frames, belief.steps))
    measured, axes = torch.linalg.eigh(expected)
    measured = measured.clamp_min(0)
    rate = (4 * measured).clamp(0.3 * count, count) / ((_RECENT * steps).clamp_max(_REMEMBERED_STEPS) + count)
    rate[:, 2] = (12 / steps[:, 0]).clamp(_ACCELERATION_RATE, 1)
    floor, caution = constant(((0.01, 0.01, 0.001), (1, 1, _CAUTION)), found)[..., None, None]
    weigh = axes * (rate / (measured + floor)).sqrt()[..., None, :] @ axes.mT
    growth, axes = torch.linalg.eigh(weigh @ (caution[..., None] * found - expected) @ weigh)
    roots = (
        belief.spreads()
        @ axes
        * (1 + growth).clamp_min(1e-3).minimum(constant((4, 4, 16), found)[:, None, None]).sqrt()[..., None, :]
    )
    variances, axes = torch.linalg.eigh(roots @ roots.mT)
    least, first, most = constant((_LEAST_SPREADS, FIRST_SPREADS, _MOST_SPREADS), found)[..., None]
    roots = axes * (variances.clamp(least.square(), most.square()).sqrt() / first)[..., None, :]
    return belief._replace(roots=roots - torch.eye(3, dtype=roots.dtype, device=roots.device))


def revise_bias(belief: Belief, causes: Tensor, mistakes: Tensor) -> Belief:
    """Learn from the ``mistakes`` ``[B, L, 6]`` of the odometry's steps."""
    bias = _BIAS_KEPT * belief.bias + causes.mT @ torch.cat([causes, mistakes], -1)
    # Before the first turn, the axis is the picture's own upright.
    axis = torch.linalg.eigh(bias[:, :3, :3] + constant((0, 1e-4, 0), bias).diag()).eigenvectors[..., 2]
    return belief._replace(bias=bias, axis=axis)


@torch.no_grad()
def depth_errors(cells: Shortlist, found: Correspondences) -> tuple[Tensor, Tensor]:
    """Each frame's relative depth noise, and its squared relative misfit beyond that, ``[B, L]``."""
    seen = found.seen
    near = found.valid & (seen.measured > 0) & (found.distance.abs() < 0.08 * seen.depth)
    squares = torch.stack([seen.noise.square(), found.distance.square(), found.variance + cells.variance])
    grain, misfit, expected = median((squares / seen.depth.square()).masked_fill_(~near, torch.nan))
    return grain.sqrt(), misfit / _QUARTILE**2 - expected


def revise_depth(belief: Belief, scale: Tensor, grain: Tensor, excess: Tensor, frames: Tensor) -> Belief:
    """Learn from the ``frames`` ``[B, L]`` of a tracked chunk how far their depth was off."""
    # A network's scale changes from frame to frame; a scale that only makes up for a bent map does not.
    jumps = scale.diff().square().masked_fill(~(frames[:, 1:] & frames[:, :-1]), torch.nan)
    jumps = pad(jumps, (0, 1), value=torch.nan)
    variance = median(jumps) / (2 * _QUARTILE**2)
    rate = _DEPTH_RATE * (jumps.isfinite().sum(1) >= 3).to(scale)
    spread = belief.scale_spread().square().lerp(variance, rate).sqrt().clamp(_LEAST_SCALE_SPREAD, _MOST_SCALE_SPREAD)

    grain, excess = median(torch.stack([grain, excess]).masked_fill(~frames, torch.nan))
    rate = (frames.sum(1) / belief.steps.clamp_min(1)).clamp(_DEPTH_RATE, 1) * frames.any(1)
    return belief._replace(
        log_scale_spread=spread.log() - math.log(FIRST_SCALE_SPREAD),
        grain=belief.grain.lerp((grain.square() - belief.warp.square()).relu().sqrt(), rate),
        warp=(belief.warp.square() + rate * excess).clamp(0, _MOST_WARP**2).sqrt(),
    )
