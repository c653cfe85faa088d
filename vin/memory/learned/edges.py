"""The edge that a step from one place to the next leaves in the graph."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.geometry import yaw_pose
from vin.memory.learned.atlas import NO_INFORMATION, Atlas
from vin.memory.learned.odometry import Belief
from vin.modules.constants import constant
from vin.modules.head import Head

_EDGE_NOISE = (0.002, 0.01, 0.01, 0.01)  # radians and metres that any edge is off by, beyond what its fit says
_UNTRACKED_SHARE = 0.2  # of the odometry's noise, which slips past tracking now and then


def edge_noise(correction: Tensor) -> Tensor:
    """Standard deviations ``[B, 4]``, from a head's ``correction`` ``[B, 2]`` for yaw and for position."""
    return correction[:, [0, 1, 1, 1]].exp() * constant(_EDGE_NOISE, correction)


def link_step(atlas: Atlas, previous: Tensor, items: Tensor, lost: Tensor, belief: Belief, head: Head) -> Atlas:
    """For ``items`` with no edge there yet, join ``previous`` to the current place; if ``lost``, in name only."""
    here, covariance = atlas.anchor(atlas.current), belief.covariance
    to_place = yaw_pose.adjoint(pad(-here[:, :1], (0, 3))).detach()
    spread = covariance.diagonal(dim1=1, dim2=2)[:, :3].add(1e-8).log() / 8 + 1
    doubt = edge_noise(head(spread)) + _UNTRACKED_SHARE * belief.noise()
    information = torch.linalg.inv_ex(to_place @ covariance @ to_place.mT + torch.diag_embed(doubt.square())).inverse
    information = information.where(~lost[:, None, None], NO_INFORMATION * torch.eye(4, device=here.device))
    motion = yaw_pose.between(atlas.anchor(previous), here)
    return atlas.link(previous, motion, information, items & ~atlas.joins(previous).any(1))
