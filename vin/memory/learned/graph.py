"""The edges between places, and how a closure's edge moves the places."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from vin.geometry import PoseTW, rigid
from vin.geometry.pose_graph import optimise_pose_graph
from vin.memory.learned.atlas import NO_INFORMATION, UNCONNECTED, Atlas
from vin.memory.learned.belief import Belief, both_blocks
from vin.modules.constants import constant
from vin.modules.head import Head
from vin.modules.table import take_rows

_EDGE_NOISE = (0.002, 0.01)  # radians and metres that any edge is off by, beyond what its fit says
_UNTRACKED_SHARE = 0.2  # of the odometry's noise, which slips past tracking now and then


def edge_covariance(correction: Tensor) -> Tensor:
    """``[B, 6, 6]``, from a head's ``correction`` ``[B, 2]`` for turns and for shifts."""
    return (correction.exp() * constant(_EDGE_NOISE, correction)).square().repeat_interleave(3, 1).diag_embed()


def link_step(
    atlas: Atlas, previous: Tensor, items: Tensor, lost: Tensor, pose: PoseTW, belief: Belief, axes: Tensor, head: Head
) -> Atlas:
    """For ``items`` with no edge there yet, join ``previous`` to the current place; if ``lost``, in name only."""
    here, (of_turn, of_shift) = atlas.map_from_place(atlas.current), belief.walk().unbind(1)
    walk = _UNTRACKED_SHARE * both_blocks(pose.R.mT.detach() @ of_turn, of_shift) * axes[:, None]
    to_place = rigid.adjoint((here.inverse() @ pose).matrix().detach())
    spread = (
        belief.covariance.diagonal(dim1=1, dim2=2).unflatten(1, (2, 3)).sum(2)[:, [0, 1, 1]].add(1e-8).log() / 8 + 1
    )
    covariance = to_place @ (belief.covariance + walk @ walk.mT) @ to_place.mT + edge_covariance(head(spread))
    information = torch.linalg.inv_ex(covariance).inverse
    information = information.where(~lost[:, None, None], NO_INFORMATION * torch.eye(6, device=pose.device))
    motion = atlas.map_from_place(previous).inverse() @ here
    return atlas.link(previous, motion, information, items & ~atlas.joins(previous).any(1))


def bend(atlas: Atlas, closed: Atlas, place: Tensor, correction: PoseTW, items: Tensor, radius: float | None) -> Atlas:
    """For ``items``, ``closed`` has a new edge to ``place``. Keep those that the graph accepts, and move the places.

    Args:
        correction: ``[B]``, the motion of the current place that the edge asks for.
        radius: With one, the places within it make that motion, and there is no pose graph.
    """
    # A stretch that began with a kidnap is carried home whole; the solver could not find its way that far.
    reach, anchors = atlas.places["reach"], PoseTW(atlas.places["anchor"])
    adrift = (take_rows(reach, place) >= UNCONNECTED)[:, None] & (reach < UNCONNECTED)
    carried = adrift if radius is None else adrift | (reach < radius) & items[:, None]
    # The first place holds the map's frame, so where it would be carried, the other side comes to it.
    stays = correction.inverse().where(adrift[:, 0])[:, None]
    moved, accepted = (stays @ (correction[:, None] @ anchors).where(carried, anchors)).tensor(), items
    if radius is None:
        fixed = torch.arange(moved.shape[1], device=place.device) == place[:, None]
        solution = optimise_pose_graph(moved, closed.graph(), fixed=fixed, iterations=10, active=items)
        moved, accepted = solution.poses, items & (solution.kept & closed.joins(place)).any(1)
    anchors = rigid.as_rigid(PoseTW(moved).matrix()).where(accepted[:, None], anchors)
    places = atlas.places.update(anchor=anchors.tensor())
    return replace(atlas, places=places, edges=closed.edges.where(accepted, atlas.edges)).surveyed()
