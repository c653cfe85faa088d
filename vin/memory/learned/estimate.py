"""The poses of a chunk, given each prefix of its frames.

The problem is linear but for its robust weights, and each frame adds to the equations of those before it. So one
cumulative sum solves the whole chunk at once, and yet causally.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from vin.geometry import rigid
from vin.geometry.robust import Cauchy
from vin.memory.learned.prior import SUDDEN, Momentum, Prior
from vin.modules.constants import constant

_KERNEL, _REWEIGHTINGS = Cauchy(2.5), 2  # wheels slip, and a frame may fit in the wrong place
_HELD = (0.01,) * 3 + (0.03,) * 3  # radians and metres, to which frames must fix a direction to be followed in it
_FIRM = 25.0  # times that information keeps a pose still


class Estimate(NamedTuple):
    errors: Tensor  # [B, L, K], the unknowns given each prefix
    covariances: Tensor  # [B, L, 6, 6], of each frame's pose, given its prefix
    precision: Tensor  # [B, K, K], given all the frames
    trust: Tensor  # [B, K], in the prior of each unknown
    steadiness: Tensor | None  # [B, L, 6], how far momentum was believed


def estimate(prior: Prior, to_map: Tensor, to_previous: Tensor | None, momentum: Momentum | None) -> Estimate:
    """From the equations ``[B, L, 6, 7]`` of each frame about the prior's pose, and about the prior's step."""
    rows = prior.on_poses + prior.on_fits[:, 1:]
    information, pull = (rows.mT @ to_map).split([6, 1], -1)
    matched = information @ rows
    if to_previous is not None:
        carried = rigid.adjoint(rigid.invert(prior.steps.detach())) @ prior.on_fits[:, :-1]
        rows = prior.on_steps + prior.on_fits[:, 1:] - carried
        information, more = (rows.mT @ to_previous).split([6, 1], -1)
        matched, pull = matched + information @ rows, pull + more
    matched, pull, steadiness = matched.cumsum(1), pull.cumsum(1), None
    trust = torch.ones_like(pull[..., 0])
    if momentum is not None:
        rows, reported = momentum.rows.split([trust.shape[2], 1], -1)
        steadiness = _unless_sudden(rows, reported, matched + trust.diag_embed(), pull)
        pulled = rows.mT * steadiness[:, :, None]
        matched, pull = matched + (pulled @ rows).cumsum(1), pull - (pulled @ reported).cumsum(1)
        followed = matched
    else:
        followed = matched + _left_to_odometry(prior, to_map if to_previous is None else to_map + to_previous)
    with torch.no_grad():
        for _ in range(_REWEIGHTINGS):
            trust = _KERNEL(_solve(followed + trust.diag_embed(), pull)[..., 0].square())[1]
    precision = matched + trust.diag_embed()
    errors, spread = _solve(followed + trust.diag_embed(), pull), _solve(precision, prior.on_poses.mT)
    return Estimate(errors[..., 0], prior.on_poses @ spread, precision[:, -1], trust[:, -1], steadiness)


@torch.no_grad()
def _left_to_odometry(prior: Prior, equations: Tensor) -> Tensor:
    """Information ``[B, L, K, K]`` that keeps each pose where it is, in the directions that no frame so far holds.

    Without momentum the odometry's noise cannot be learned there, and its first guess would explain away the errors
    of the other axes.
    """
    apart = rigid.invert(prior.start[:, None]) @ prior.poses
    to_first, from_first = rigid.adjoint(torch.stack([apart, rigid.invert(apart)]))
    seen = to_first.mT @ (from_first.mT @ equations[..., :6] @ from_first).cumsum(1) @ to_first
    least = constant(_HELD, seen).pow(-2).diag()
    unheld = _solve(seen + least, least @ prior.on_poses)
    return unheld.mT @ (_FIRM * least) @ unheld


def _solve(matrices: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.solve_ex(matrices, right).result


@torch.no_grad()
def _unless_sudden(rows: Tensor, reported: Tensor, precision: Tensor, pull: Tensor) -> Tensor:
    """Momentum gives way where the odometry and the frames agree on a jolt."""
    solved = rows @ _solve(precision, torch.cat([pull, rows.mT], -1))
    change, unsure = solved[..., 0] + reported[..., 0], solved[..., 1:].diagonal(dim1=2, dim2=3)
    return 1 / (1 + (change.square() - SUDDEN**2 * (unsure + 1)).relu())
