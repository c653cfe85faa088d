"""The odometry and the constant-velocity prior, as a linear model of a chunk's poses.

The unknowns ``[K]`` are in standard deviations, six to a group: the error of the committed pose, that of the step
before it, that of each step of the odometry, and the jitter of the committed frame and of each later one.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.geometry import rigid
from vin.memory.learned.belief import Belief, both_blocks

SUDDEN = 4.0  # standard deviations; a larger change of step is believed
_UNREPORTED = 0.2  # radians and metres, of a step that no odometry reports


class Prior(NamedTuple):
    """In float64. Motions and effects are in each camera's own frame."""

    start: Tensor  # [B, 4, 4], the committed pose
    stepped: Tensor  # [B, L]
    reported: Tensor  # [B, L, 6], the steps; zero where there is no frame
    causes: Tensor  # [B, L, 6], what their bias is taken to grow with
    steps: Tensor  # [B, L, 4, 4], without the bias
    roots: Tensor  # [B, L, 6, 6], of the covariance of their errors
    poses: Tensor  # [B, L, 4, 4], map-from-camera, by those steps
    on_steps: Tensor  # [B, L, 6, K], the effect of each unknown on each step
    on_poses: Tensor  # [B, L, 6, K]
    on_fits: Tensor  # [B, 1 + L, 6, K], on where each frame fits, beyond that


class Momentum(NamedTuple):
    """One more measurement for each frame, in standard deviations: that its step is like the one before."""

    rows: Tensor  # [B, L, 6, K + 1], the effect of each unknown on the change of step, and then the reported change
    last: Tensor  # [B, 6, K + 1], the same for the last step itself


def odometry_prior(
    path: Tensor, stepped: Tensor, belief: Belief, axes: Tensor, usual: Tensor | None, smooth: bool
) -> Prior:
    """From the odometry's ``path`` ``[B, 1 + L, 4, 4]``, which starts at the committed pose.

    Args:
        axes: ``[6]``, 1 for those that frames can show. The others are left to the odometry.
        usual: ``[6]``, learned factors on its random walk. With None there is no odometry, and the path only says
            where to look.
        smooth: Steps are expected to be alike.
    """
    exists, length = stepped[..., None], stepped.shape[1]
    reported = rigid.between(path[:, :-1], path[:, 1:]) * exists
    causes = _denoised(reported, belief) * exists if smooth else reported
    steps = rigid.to_matrix(reported + causes @ belief.bias_per_step() * axes)
    poses = rigid.chain(path[:, 0], steps)
    if usual is not None:
        travelled = causes.unflatten(2, (2, 3)).norm(dim=-1).sum(-1, keepdim=True)
        of_turn, of_shift = (belief.walk() * usual.view(2, 3, 1))[:, None].unbind(2)
        # Gravity is fixed in the map, and wheels in the body.
        roots = both_blocks(poses[..., :3, :3].mT.detach() @ of_turn, of_shift) * (travelled + 0.02).sqrt()[..., None]
    else:
        roots = _UNREPORTED * axes.diag()
    roots = roots * (axes * exists)[..., None]

    slots = torch.eye(length + 1, dtype=path.dtype, device=path.device)[:, None, :, None]
    on_steps = pad((roots[..., None, :] * slots[1:, :, 1:]).flatten(3), (12, 6 * length + 6))
    jitter = both_blocks(*belief.jitter().unbind(1)) * axes[:, None]
    on_fits = pad((jitter[:, None, :, None] * slots).flatten(3), (12 + 6 * length, 0))
    # An early turn swings every later camera about the spot where it arose.
    apart = rigid.invert(path[:, :1]) @ poses
    to_first, from_first = rigid.adjoint(torch.stack([apart, rigid.invert(apart)]).detach())
    committed = pad(root(belief.covariance) * axes[:, None], (0, on_steps.shape[3] - 6))
    on_poses = from_first @ ((to_first @ on_steps).cumsum(1) + committed[:, None])
    return Prior(path[:, 0], stepped, reported, causes, steps, roots, poses, on_steps, on_poses, on_fits)


def constant_velocity(prior: Prior, stepped: Tensor, belief: Belief, axes: Tensor) -> Momentum:
    """That lets many noisy frames vote on one pose. On a jerky walk the estimated change grows, and it has no say."""
    effect, step = belief.velocity.split([12, 1], -1)
    before = torch.cat([pad(effect, (0, prior.on_steps.shape[3] - 12)), step], -1)[:, None]
    steps = torch.cat([prior.on_steps, rigid.to_vector(prior.steps)[..., None]], -1)
    steps = steps.where(stepped[..., None, None], before)
    whiten = both_blocks(*torch.linalg.inv_ex(belief.acceleration()).inverse.unbind(1)) * axes
    return Momentum(whiten[:, None] @ steps.diff(dim=1, prepend=before), steps[:, -1])


def _denoised(steps: Tensor, belief: Belief) -> Tensor:
    """``steps``, drawn to the committed one. Were its noise to follow a step's own report, short reports would win."""
    last = belief.velocity[:, None, :, -1].detach()
    noise, change = (x.square().sum(-1).flatten(1)[:, None] for x in (belief.walk(), belief.acceleration()))
    noise = noise * last.unflatten(2, (2, 3)).norm(dim=-1).sum(-1, keepdim=True)
    own = change + ((steps - last).square() - SUDDEN**2 * noise).relu()
    return last.lerp(steps, own / (own + noise))


def root(covariance: Tensor) -> Tensor:
    """The lower triangular root of ``covariance`` ``[B, N, N]``, which may be singular."""
    return torch.linalg.cholesky_ex(covariance + (1e-5 * covariance.diagonal(dim1=1, dim2=2) + 1e-14).diag_embed()).L
