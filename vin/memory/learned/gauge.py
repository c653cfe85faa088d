"""The first half of Align: soft matches give the motion between a frame and a keyframe, from no guess at all."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from vin.geometry import PoseTW, rigid
from vin.geometry.solver import newton_step
from vin.modules.soft_matches import Matches
from vin.modules.two_view_gauge import TwoViewGauge

_ROOM = (9.0, 2.0)  # in each round of refinement, the squared spreads by which a match may be off and count for half
_NORMALS = 0.3  # metres that a normal counts for
_RIDGE = 1.0  # per square metre or radian


class Start(NamedTuple):
    pose: Tensor  # [H, 4, 4], theirs-from-ours
    information: Tensor  # [H, 6, 6], of a motion in our frame


def moved(matches: Matches, ours: Tensor, theirs: Tensor) -> Matches:
    """``matches`` ``[N, M]`` after the motions ``[N, 4, 4]`` of each side."""

    def carry(pairs: Tensor, motion: Tensor) -> Tensor:
        turned = (pairs.flatten(1, 2) @ motion[:, :3, :3].mT).view_as(pairs)
        return torch.stack([turned[:, :, 0] + motion[:, None, :3, 3], turned[:, :, 1]], 2)

    return matches._replace(ours=carry(matches.ours, ours), theirs=carry(matches.theirs, theirs))


def misfit(matches: Matches, pose: Tensor) -> tuple[Tensor, Tensor]:
    """The matches' errors ``[H, M, 3]`` at a ``pose``, in our frame and in spreads, and their squared lengths."""
    theirs = (matches.theirs[:, :, 0] - pose[:, None, :3, 3]) @ pose[:, :3, :3]
    errors = (matches.ours[:, :, 0] - theirs) / matches.spread[..., None]
    return errors, errors.square().sum(2)


def two_view_start(gauge: TwoViewGauge | None, matches: Matches, member: Tensor, axes: Tensor) -> Start:
    """The gauge gives a yaw and a translation, and the solver then frees all the ``axes`` ``[6]`` that a sensor sees.

    Args:
        member: ``[H, M]``, how far each match belongs to a consistent set.
    """
    weight = matches.weight * member
    pose = torch.eye(4, dtype=weight.dtype, device=weight.device).expand(len(weight), 4, 4)
    if gauge is not None:
        level = _level_frame(matches, weight, axes)
        found = gauge(*(x[:, :, 0] @ level[:, :3, :3] for x in (matches.theirs, matches.ours)), weights=weight)
        pose = level @ PoseTW.from_yaw(found.yaw, found.translation).where(found.valid).matrix() @ level.mT
    points, eye = matches.ours[:, :, 0], torch.eye(6, dtype=weight.dtype, device=weight.device)
    slopes = torch.cat([-rigid.cross_matrix(points), eye[:3, :3].expand(*weight.shape, 3, 3)], -1) * axes
    slopes = (slopes / matches.spread[..., None, None]).flatten(1, 2)
    for room in _ROOM:
        errors, squared = misfit(matches, pose)
        weighted = slopes.mT * (weight / (1 + squared / room)).repeat_interleave(3, 1)[:, None]
        information = weighted @ slopes
        pose = rigid.retract(pose, newton_step(information + _RIDGE * eye, weighted @ errors.flatten(1)[..., None]))
    return Start(pose, information)


@torch.no_grad()
def _level_frame(matches: Matches, weight: Tensor, axes: Tensor) -> Tensor:
    """A rotation ``[H, 4, 4]`` whose z is the axis of the motion: that along which all points move alike."""
    share = weight[..., None] / weight.sum(1)[:, None, None].clamp_min(1e-12)
    shift, turn = (matches.theirs - matches.ours).unbind(2)
    shift = shift - (share * shift).sum(1, keepdim=True)
    scatter = (share * shift).mT @ shift + _NORMALS**2 * (share * turn).mT @ turn
    basis = torch.linalg.eigh(scatter + 1e3 * (1 - axes[:3]).diag()).eigenvectors.flip(2)
    return rigid.homogeneous(basis * torch.linalg.det(basis)[:, None, None], torch.zeros_like(basis[:, 0]))
