"""Commit: a tracked chunk finds its place, perhaps closes a loop, and is written."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vin.geometry import PinholeCamera, PoseTW, yaw_pose
from vin.memory.learned.chunk import Chunk, carry, level
from vin.memory.learned.committed import Committed
from vin.memory.learned.depth import commit_depth
from vin.memory.learned.depth_model import is_metric
from vin.memory.learned.edges import link_step
from vin.memory.learned.holes import sweep_holes
from vin.memory.learned.scale import to_map
from vin.memory.learned.sensors import sensor_of
from vin.memory.learned.tracking import Track
from vin.memory.learned.unwarp import LEFT_OVER, unwarp
from vin.modules.cells import measured_cells, move
from vin.modules.table import Table, take_rows

if TYPE_CHECKING:
    from vin.memory.learned.memory import LearnedMemory

_REACHABLE = 12.0  # tolerances; if a smaller misfit at a return is drift, tracking will meet it and take over


def commit(
    memory: LearnedMemory,
    before: Committed,
    chunk: Chunk,
    rows: Table,
    track: Track,
    items: Tensor,
    recognition: list[Tensor],
) -> Committed:
    """For ``items`` ``[B]``. In training, the place head's loss is added to ``recognition``."""
    if before.scale is not None:
        before, rows = commit_depth(memory.encode, before, rows.keep(items[:, None]), track.smoothed, chunk.camera)
        chunk = Chunk.of(rows, chunk.camera, memory.measured_at)
    elif memory.measured_at is not None and isinstance(chunk.camera, PinholeCamera):
        swept = sweep_holes(before, rows, track.smoothed, chunk.camera, memory.measured_at)
        rows, chunk = swept, chunk if swept is rows else Chunk.of(swept, chunk.camera, memory.measured_at)
    cells, poses = before.cells, to_map(track.smoothed, before.scale)
    metric = is_metric(track.belief)
    if not metric.all():
        factor = torch.ones_like(chunk.depth)
        factor[~metric] = unwarp(chunk[~metric, :], poses[~metric], memory.tracker.colours)
        chunk = chunk.scaled(factor).warped(LEFT_OVER * track.belief.warp * ~metric)
    # After a kidnap only the last frame is written: it starts a new stretch, which a closure will join up.
    lost = track.lost[:, -1] & items
    is_last = torch.arange(chunk.mask.shape[1], device=items.device) == chunk.mask.shape[1] - 1
    chunk = chunk.keep(items[:, None] & (is_last | ~lost[:, None]))
    last = chunk.image(-1)
    descriptor = memory.place_encoder(last.depth, last.normal, last.features)
    if memory.training and memory.recognise:
        recognition.append(memory.closer.recognition_loss(before.atlas, descriptor, level(poses[:, -1]), items))
    reusable = before.atlas.near(memory.local_radius) & ~lost[:, None]
    atlas = before.atlas.visit(level(poses[:, -1]), descriptor, items, reusable, memory.place_spacing)
    moved = items & before.atlas.places.mask.any(1) & (atlas.current != before.atlas.current)
    if moved.any():
        atlas = link_step(atlas, before.atlas.current, moved, lost, track.belief, memory.step_edge)
        atlas = atlas if memory.trust_poses else atlas.surveyed()

    if not memory.trust_poses:
        proposing = descriptor if memory.recognise else None
        is_taken = memory.tracker.takes_odometry(track.belief, sensor_of(chunk.camera))
        closed = memory.closer(
            atlas,
            measured_cells(cells, memory.measured_at),
            chunk.warped(track.belief.warp).keep(metric[:, None]),
            poses,
            proposing,
            memory.tracker.matcher,
            track.belief.warp,
            _REACHABLE * memory.tracker.tolerance * is_taken,
            memory.pose_graph,
        )
        if closed is not None:
            bent = yaw_pose.compose(closed.places["anchor"], yaw_pose.invert(atlas.places["anchor"]))
            cells, atlas = move(cells, take_rows(bent, cells["owner"])), closed
            poses = carry(take_rows(bent, atlas.current), poses)

    near = atlas.near(memory.local_radius)
    local = cells.mask & near.gather(1, cells["owner"])
    cells = memory.writer(cells, local, chunk, poses, atlas.current)
    keyframes = memory.writer.keep(before.keyframes, atlas, rows.keep(chunk.mask), poses, chunk.camera)
    correction = before.correction
    if not memory.trust_poses:
        correction = yaw_pose.compose(level(poses[:, -1]), yaw_pose.invert(level(PoseTW(rows["odometry"][:, -1]))))
    belief = track.belief._replace(covariance=track.belief.covariance * ~lost[:, None, None])
    pose = poses[:, -1] if before.scale is None else track.smoothed[:, -1]
    return Committed(cells, atlas, pose, correction, belief, keyframes, before.scale).where(items, before)
