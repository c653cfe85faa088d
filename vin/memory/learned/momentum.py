"""Momentum: a step is much like the one before it, as closely as the walk has shown so far.

That lets many noisy frames vote on one pose. On a jerky walk the estimated swerve grows, and it has no effect.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.memory.learned.depth_model import apply
from vin.memory.learned.odometry import FIRST_SWERVE, SUDDEN, Belief, Prior, root

_LEAST_SWERVE = 2e-5  # radians and metres
_CAUTION = 1.3  # swerves keep their sign for a while, so the best fit to single steps would lag
_RATE = 0.15


class Momentum(NamedTuple):
    """One more measurement for each frame, ``[B, L, 4]``: that it has not swerved."""

    effect: Tensor  # [B, L, 4, K], on the swerve, of each unknown
    wanted: Tensor
    information: Tensor  # as usual; `unless_sudden` lowers it
    last: Tensor  # [B, 4, 1 + K], the last step, and each unknown's effect on it


def with_momentum(prior: Prior, stepped: Tensor, belief: Belief) -> tuple[Prior, Momentum]:
    """The error of the committed step joins the unknowns, as the last four."""
    length, exists = stepped.shape[1], stepped[..., None, None]
    # Each quantity is a row: its value, and then the effect of each unknown on it.
    known, own = belief.pace.double().split([5, 4], -1)
    pace = torch.cat([pad(known, (0, 4 * length)), own], -1)[:, None]
    errors = pad(prior.spread.flatten(1).diag_embed(), (4, 4)).unflatten(1, (length, 4))
    steps = torch.cat([prior.unbiased[..., None], errors], -1).where(exists, pace)
    reported, effect = steps.diff(dim=1, prepend=pace).split([1, steps.shape[3] - 1], -1)
    information = stepped[..., None] / belief.swerving().double()[:, None].square()
    momentum = Momentum(effect, -reported[..., 0], information, steps[:, -1])
    return prior._replace(effect=pad(prior.effect, (0, 4))), momentum


def unless_sudden(momentum: Momentum, matched: Tensor, pull: Tensor) -> Momentum:
    """Give way where the odometry and the matches, whose equations for each prefix these are, agree on a jolt."""
    with torch.no_grad():
        precision = matched + torch.eye(matched.shape[3], dtype=matched.dtype, device=matched.device)
        solved = (
            momentum.effect
            @ torch.linalg.solve_ex(precision, torch.cat([pull[..., None], momentum.effect.mT], -1)).result
        )
        swerve, unsure = solved[..., 0] - momentum.wanted, solved[..., 1:].diagonal(dim1=2, dim2=3)
        excess = momentum.information * (swerve.square() - SUDDEN**2 * unsure) - SUDDEN**2
    return momentum._replace(information=momentum.information / (1 + excess.relu()))


@torch.no_grad()
def revise_momentum(belief: Belief, prior: Prior, momentum: Momentum, errors: Tensor, covariance: Tensor) -> Belief:
    """Learn from the ``errors`` ``[B, K]`` that were found, and their ``covariance``."""
    change, unsure = apply(momentum.effect, errors[:, None]), momentum.effect @ covariance[:, None] * momentum.effect
    found = (momentum.information * (change - momentum.wanted).square()).sum(1)
    expected = (momentum.information.sign() - momentum.information * unsure.sum(-1)).sum(1)
    ratio = (_CAUTION * found + 1e-3) / (expected + 1e-3)
    rate = (12 / belief.steps.clamp_min(12)).clamp_min(_RATE)[:, None]
    swerve = belief.swerve + (1 + rate * (ratio - 1)).clamp(1e-3, 16).log() / 2
    value, effect = momentum.last.split([1, errors.shape[1]], -1)
    both = torch.cat([prior.effect[:, -1], effect], 1)
    pace = torch.cat([value + effect @ errors[..., None], root(both @ covariance @ both.mT)[:, 4:]], -1)
    swerve = swerve.clamp(math.log(_LEAST_SWERVE / FIRST_SWERVE), 3)
    return belief._replace(pace=pace.to(belief.pace), swerve=swerve.to(belief.swerve))
