"""Align: a chunk is moved, rigidly, onto the old cells and the keyframe that it may have returned to."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.geometry import rigid
from vin.geometry.solver import newton_step
from vin.memory.learned.associate import Correspondences, Shortlist, associate, per_pixel, shortlist, support
from vin.memory.learned.belief import Belief
from vin.memory.learned.chunk import Chunk
from vin.memory.learned.gauge import Start
from vin.memory.learned.measure import Expectation, search_map
from vin.memory.learned.residuals import Matcher, Sums, appearance_sums, observable, pose_equations
from vin.memory.learned.search import Reference, moved_into
from vin.memory.learned.texture import Level
from vin.modules.constants import constant
from vin.modules.table import Table

_SLACKS = {False: (0.08, 0.02, 0.0, 0.0), True: (0.02, 0.0)}  # by shape alone, and after a search by texture too
_START_ERROR = (0.05,) * 3 + (0.15,) * 3  # radians and metres
_UNSEEN = 1e6  # per square metre or radian
_OUT_OF_STEP = 0.003  # radians between colour and depth


class Texture(NamedTuple):
    """Empty without brightness."""

    levels: tuple[Level, ...] = ()  # of the last frames
    points: tuple[Tensor, ...] = ()  # of the keyframes, in the map's frame


class Alignment(NamedTuple):
    """Of hypotheses ``[H]``."""

    pose: Tensor  # [H, 4, 4], of the last frame in the old map
    information: Tensor  # [H, 6, 6], of a motion of that camera
    place: Tensor  # whose cells matched most
    quality: Tensor  # [H, 8], the first fields of `Evidence`


def align(
    matcher: Matcher,
    old: Table,
    chunk: Chunk,
    poses: Tensor,
    texture: Texture,
    start: Start,
    belief: Belief,
    limit: int,
) -> Alignment:
    """Move the ``poses`` ``[H, L, 4, 4]`` as one, from a ``start`` for the last. What that knows is a prior."""
    last, spread = chunk[:, -1:], belief.scale_spread()[:, None]
    pose = _searched(old, last, texture, start.pose.detach()[:, None], belief, limit)
    last_from_frames = rigid.invert(poses[:, -1:]) @ poses
    to_frames, unscaled = rigid.adjoint(rigid.invert(last_from_frames.detach())).double(), 0 * chunk.depth[..., 0]
    listed = shortlist(old, chunk, rigid.as_pose(pose @ last_from_frames), limit)
    slacks, alike = _SLACKS[bool(texture.levels)], pose.new_zeros(len(pose), 3)
    for round_, slack in enumerate(slacks):
        with torch.set_grad_enabled(round_ == len(slacks) - 1 and torch.is_grad_enabled()):
            found = associate(listed, chunk, rigid.as_pose(pose @ last_from_frames), slack)
            equations, _ = pose_equations(matcher(listed, found, chunk), chunk.camera, unscaled, spread)
            information, pull = (to_frames.mT @ equations).split([6, 1], -1)
            information, pull = (information @ to_frames).sum(1), pull.sum(1)
            if texture.levels:
                seen = _seen(texture, pose, 0)
                sums = seen.if_right(seen.agreed / seen.compared.clamp_min(1)).loosened(0 * spread + _OUT_OF_STEP)
                equations = pose_equations(sums, last.camera, unscaled[:, -1:], spread)[0][:, 0]
                information, pull = information + equations[..., :6], pull + equations[..., 6:]
            information = information + start.information
            pull = pull + start.information @ rigid.between(pose[:, 0], start.pose)[..., None]
            step = newton_step(information + torch.eye(6, device=pose.device), -pull)
            pose = rigid.retract(pose, step.to(pose)[:, None])
    # What the sensor cannot see has not been corrected, and is as the odometry gave it.
    information = information + _UNSEEN * (1 - constant(observable(chunk.camera), information)).diag()
    if texture.levels:
        coarse = _seen(texture, pose, 1)
        alike = torch.cat([coarse.agreed, coarse.compared, seen.agreed / (seen.compared + 10)], 1)
    place, quality = _judged(old, listed, found, chunk)
    return Alignment(pose[:, 0], information.to(pose), place, torch.cat([quality, alike], 1))


@torch.no_grad()
def _searched(old: Table, last: Chunk, texture: Texture, pose: Tensor, belief: Belief, limit: int) -> Tensor:
    """By shape, which reaches furthest, and then by any texture."""
    reference = Reference.of_cells(shortlist(old, last, rigid.as_pose(pose), limit))
    covariance = constant(_START_ERROR, pose).square().diag().expand(len(pose), 1, 6, 6)
    slips = pad(belief.axis[:, None, None], (0, 3, 0, 1))
    expected = Expectation(pose, covariance, belief.scale_spread()[:, None], slips)
    pose = search_map(reference, last, (), expected).pose
    if not texture.levels:
        return pose
    return search_map(
        reference._replace(texture=texture.points), last, texture.levels, expected._replace(pose=pose)
    ).pose


@torch.no_grad()
def _seen(texture: Texture, pose: Tensor, level: int) -> Sums:
    position, detail, weight = texture.points[level][:, :, None].split([3, 1, 1], -2)
    position = moved_into(pose[:, :, None], position)
    return Sums(
        *(x[:, :, 0] for x in appearance_sums(position, detail[..., 0, :], weight[..., 0, :], texture.levels[level]))
    )


@torch.no_grad()
def _judged(old: Table, listed: Shortlist, found: Correspondences, chunk: Chunk) -> tuple[Tensor, Tensor]:
    conflict = found.conflict().sum(1) / chunk.mask.sum(1).clamp_min(1)
    weight = (found.agreement / per_pixel(found.agreement, found, chunk).gather(2, found.pixel).clamp_min(1)).flatten(1)
    # The share of the matches that hold the weakest of the directions that the sensor can see.
    normal, hidden = listed.normal.flatten(1, 2), 3 - int(sum(observable(chunk.camera)[3:]))
    held = torch.linalg.eigvalsh((normal * weight[..., None]).mT @ normal)[:, hidden] / weight.sum(1).clamp_min(1)
    owner = old["owner"].gather(1, listed.row.flatten(1))
    place = weight.new_zeros(len(weight), int(owner.max()) + 1).scatter_add(1, owner, weight).argmax(1)
    overlap, through = support(found, chunk), found.passed > 1
    seen_through = through.sum((1, 2)) / (through | (found.agreement > 0.5)).sum((1, 2)).clamp_min(1)
    chunk_overlap = overlap.sum(1) / chunk.mask.sum(1).clamp_min(1)
    return place, torch.stack([overlap[:, -1], chunk_overlap, conflict, seen_through, held], 1).to(weight)
