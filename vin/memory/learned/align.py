"""Align: a chunk is moved, rigidly, onto the old cells that it may have returned to."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from vin.geometry import PoseTW, rigid
from vin.geometry.solver import newton_step
from vin.memory.learned.associate import Correspondences, Shortlist, associate, per_pixel, shortlist, support, thin_out
from vin.memory.learned.belief import Belief
from vin.memory.learned.chunk import Chunk
from vin.memory.learned.measure import Expectation, search_map
from vin.memory.learned.residuals import Matcher, observable, pose_equations
from vin.memory.learned.search import Reference
from vin.modules.constants import constant
from vin.modules.table import Table, take_rows
from vin.modules.two_view_gauge import TwoViewGauge

_SLACKS = (0.08, 0.02, 0.0, 0.0)
_START_ERROR = (0.05,) * 3 + (0.15,) * 3  # radians and metres
_UNSEEN = 1e6  # per square metre or radian
_START_POINTS, _START_CELLS, _START_ROUNDS = 96, 768, 3


class Alignment(NamedTuple):
    """Of hypotheses ``[H]``."""

    correction: Tensor  # [H, 4, 4], old-map-from-believed-map
    information: Tensor  # [H, 6, 6], of a motion of the last camera
    place: Tensor  # whose cells matched most
    quality: Tensor  # [H, 3]: overlap, conflict and observability


@torch.no_grad()
def two_view_start(gauge: TwoViewGauge, old: Table, frame: Chunk, pose: Tensor, axis: Tensor) -> Tensor:
    """Pair the frame's points with the nearest old cells that look and face alike, and solve for the gauge.

    Its yaw is about ``axis`` ``[H, 3]``, in the frame of the camera at ``pose`` ``[H, 4, 4]``. Returns a better pose.
    """
    pixel, known = thin_out((frame.depth > 0) & (frame.nearest > 0), _START_POINTS)
    seen, upright = frame.pixels(pixel), torch.linalg.eigh(axis[..., None] * axis[:, None]).eigenvectors
    camera_from_level = rigid.homogeneous(upright * torch.linalg.det(upright)[:, None, None], torch.zeros_like(axis))
    points, normals = (x[:, 0] @ camera_from_level[:, :3, :3] for x in (seen.point, seen.normal))
    level_from_map = rigid.as_pose(pose @ camera_from_level).inverse()[:, None]
    position = level_from_map.transform(old["position"])
    nearest = torch.cdist(position, points).masked_fill(~known, torch.inf).amin(2)
    index, exists = thin_out(old.mask & (nearest < 2), _START_CELLS)
    near, position = old.take(index), take_rows(position, index)
    targets = torch.cat([position, level_from_map.rotate(normalize(near["normal"], dim=-1)), 2 * near["features"]], -1)
    # A point is pinned across its surface, and free to slide along it.
    along = torch.eye(3, device=points.device) - 0.98 * normals[..., None] * normals[..., None, :]
    motion = PoseTW.identity(len(pose)).to(pose)
    for _ in range(_START_ROUNDS):
        moved = [motion[:, None].transform(points), motion[:, None].rotate(normals), 2 * seen.features[:, 0]]
        distance, partner = torch.cdist(torch.cat(moved, -1), targets).masked_fill(~exists[:, None], torch.inf).min(2)
        paired = known[:, 0] & (distance < 2)
        found = gauge(take_rows(position, partner), points, mask=paired, vehicle_covariance=0.25 * along)
        motion = PoseTW.from_yaw(found.yaw, found.translation).where(found.valid, motion)
    return pose @ camera_from_level @ motion.matrix() @ camera_from_level.mT


def align(
    matcher: Matcher, old: Table, chunk: Chunk, poses: Tensor, start: Tensor, belief: Belief, limit: int, places: int
) -> Alignment:
    """Move the ``poses`` ``[H, L, 4, 4]`` as one, from a ``start`` ``[H, 4, 4]`` for the last."""
    last, spread = chunk[:, -1:], belief.scale_spread()[:, None]
    listed = shortlist(old, last, rigid.as_pose(start[:, None]), limit)
    covariance = constant(_START_ERROR, start).square().diag().expand(len(start), 1, 6, 6)
    slips = pad(belief.axis[:, None, None], (0, 3, 0, 1))
    pose = search_map(Reference.of_cells(listed), last, (), Expectation(start[:, None], covariance, spread, slips)).pose
    last_from_frames = rigid.invert(poses[:, -1:]) @ poses
    to_frames, unscaled = rigid.adjoint(rigid.invert(last_from_frames.detach())).double(), 0 * chunk.depth[..., 0]
    listed = shortlist(old, chunk, rigid.as_pose(pose @ last_from_frames), limit)
    for round_, slack in enumerate(_SLACKS):
        with torch.set_grad_enabled(round_ == len(_SLACKS) - 1 and torch.is_grad_enabled()):
            found = associate(listed, chunk, rigid.as_pose(pose @ last_from_frames), slack)
            equations, _ = pose_equations(matcher(listed, found, chunk), chunk.camera, unscaled, spread)
            information, pull = (to_frames.mT @ equations).split([6, 1], -1)
            information = (information @ to_frames).sum(1)
            step = newton_step(information + torch.eye(6, device=pose.device), -pull.sum(1))
            pose = rigid.retract(pose, step.to(pose)[:, None])
    # What the sensor cannot see has not been corrected, and is as the odometry gave it.
    information = information + _UNSEEN * (1 - constant(observable(chunk.camera), information)).diag()
    place, quality = _judged(old, listed, found, chunk, places)
    return Alignment(pose[:, 0] @ rigid.invert(poses[:, -1]), information.to(pose), place, quality)


@torch.no_grad()
def _judged(old: Table, listed: Shortlist, found: Correspondences, chunk: Chunk, places: int) -> tuple[Tensor, Tensor]:
    conflict = found.conflict().sum(1) / chunk.mask.sum(1).clamp_min(1)
    weight = (found.agreement / per_pixel(found.agreement, found, chunk).gather(2, found.pixel).clamp_min(1)).flatten(1)
    # The share of the matches that hold the weakest of the directions that the sensor can see.
    normal, hidden = listed.normal.flatten(1, 2), 3 - int(sum(observable(chunk.camera)[3:]))
    held = torch.linalg.eigvalsh((normal * weight[..., None]).mT @ normal)[:, hidden] / weight.sum(1).clamp_min(1)
    owner = old["owner"].gather(1, listed.row.flatten(1))
    place = weight.new_zeros(len(weight), places).scatter_add(1, owner, weight).argmax(1)
    return place, torch.stack([support(found, chunk)[:, -1], conflict, held], 1)
