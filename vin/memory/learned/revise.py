"""At a commit, the tracker's belief takes in what the chunk has shown."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from vin.geometry import rigid
from vin.memory.learned.belief import Belief
from vin.memory.learned.estimate import Estimate
from vin.memory.learned.measure import Measurement
from vin.memory.learned.noise import revise_bias, revise_depth, revise_spreads
from vin.memory.learned.prior import Momentum, Prior, root


class Tracked(NamedTuple):
    prior: Prior
    momentum: Momentum | None
    found: Estimate
    to_map: Measurement
    frames: Tensor  # [B, L], those that were not lost


def revise(belief: Belief, chunk: Tracked, count: Tensor, has_odometry: bool) -> Belief:
    """What is believed after ``count`` ``[B]`` more frames."""
    prior, momentum, found, to_map, frames = chunk
    # Were the covariance a constant to autograd, the match head would gain by doubting all else beside it.
    unsure = found.covariances[:, -1]
    with torch.no_grad():
        errors, covariance = found.errors[:, -1, :, None], torch.linalg.inv_ex(found.precision).inverse
        squares, expected = _of_the_unknowns(errors, covariance, found.trust, has_odometry)
        if momentum is not None and found.steadiness is not None:
            squares[:, 2], expected[:, 2] = _of_the_changes(momentum, found.steadiness, errors, covariance)
            effect, step = momentum.last.split([errors.shape[1], 1], -1)
            both = torch.cat([prior.on_poses[:, -1], effect], 1)
            velocity = torch.cat([root(both @ covariance @ both.mT)[:, 6:], step + effect @ errors], -1)
            belief = belief._replace(velocity=velocity)
        belief = revise_spreads(belief, squares, expected, count)
        belief = revise_bias(belief, prior.causes, _mistakes(prior, errors) * has_odometry)
        belief = revise_depth(belief, to_map.scale, to_map.grain, to_map.excess, frames & to_map.is_made())
    return belief._replace(steps=belief.steps + count, covariance=unsure, conflict=to_map.conflict[:, -1].detach())


def _of_the_unknowns(errors: Tensor, covariance: Tensor, trust: Tensor, has_odometry: bool) -> tuple[Tensor, Tensor]:
    """For `revise_spreads`, of the random walk and of the jitter."""
    groups, trust = errors.unflatten(1, (-1, 2, 3)), trust.sqrt()[..., None]
    eye = torch.eye(3, dtype=errors.dtype, device=errors.device)
    both = torch.stack([groups @ groups.mT, eye - _diagonal_blocks(trust * covariance * trust.mT)])[:, :, 2:]
    walk, jitter = (x.sum(2) for x in both.tensor_split([both.shape[2] // 2], 2))
    squares, expected = torch.stack([walk * has_odometry, jitter, torch.zeros_like(walk)], 2)
    return squares, expected


def _of_the_changes(
    momentum: Momentum, steadiness: Tensor, errors: Tensor, covariance: Tensor
) -> tuple[Tensor, Tensor]:
    """The same of the changes from one step to the next."""
    rows, reported = (momentum.rows * steadiness.sqrt()[..., None]).split([errors.shape[1], 1], -1)
    change, is_measured = (rows @ errors[:, None] + reported).unflatten(2, (2, 3)), rows.any(-1).to(errors)
    expected = (is_measured.diag_embed() - rows @ covariance[:, None] @ rows.mT).sum(1)
    return (change @ change.mT).sum(1), _diagonal_blocks(expected)[:, 0]


def _mistakes(prior: Prior, errors: Tensor) -> Tensor:
    """Of the reported steps. The first also makes up for the committed pose, or a wrong bias could hide there."""
    path, start = rigid.retract(prior.poses, (prior.on_poses @ errors[:, None])[..., 0]), prior.start[:, None]
    path = torch.cat([start, path.where(prior.stepped[..., None, None], start)], 1)
    return rigid.between(path[:, :-1], path[:, 1:]) - prior.reported


def _diagonal_blocks(matrices: Tensor) -> Tensor:
    """Of ``[B, 6 * N, 6 * N]``, those of each group's turn and shift, ``[B, N, 2, 3, 3]``."""
    blocks = matrices.unflatten(2, (-1, 3)).unflatten(1, (-1, 3)).diagonal(dim1=1, dim2=3)
    return blocks.movedim(-1, 1).unflatten(1, (-1, 2))
