"""Commit: a tracked chunk finds its place, perhaps closes a loop, and is written."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vin.geometry import PinholeCamera, PoseTW, rigid
from vin.memory.learned.atlas import LONGEST_EDGE
from vin.memory.learned.chunk import Chunk
from vin.memory.learned.depth import commit_depth
from vin.memory.learned.doubt import add_doubt
from vin.memory.learned.graph import link_step
from vin.memory.learned.grids import size_of
from vin.memory.learned.holes import sweep_holes
from vin.memory.learned.propose import OldMap, Visit
from vin.memory.learned.recognise import described
from vin.memory.learned.residuals import observable
from vin.memory.learned.scale import to_map
from vin.memory.learned.state import Committed
from vin.memory.learned.track import Track
from vin.memory.learned.trial import on_the_odometry
from vin.memory.learned.unwarp import LEFT_OVER, unwarp
from vin.modules.cells import measured_cells, move
from vin.modules.constants import constant
from vin.modules.filters import resize

if TYPE_CHECKING:
    from vin.memory.learned.memory import LearnedMemory


def commit(memory: LearnedMemory, before: Committed, chunk: Chunk, track: Track, items: Tensor) -> Committed:
    """For ``items`` ``[B]``."""
    rows = track.rows
    if not memory.trust_poses and (passed := items & before.belief.is_on_trial() & track.belief.holds()).any():
        before = on_the_odometry(before, passed)
        track = track._replace(smoothed=PoseTW(rows["odometry"]).where(passed[:, None], track.smoothed))
    if before.scale is not None:
        before, rows = commit_depth(memory.encode, before, rows.keep(items[:, None]), track.smoothed, chunk.camera)
        chunk = Chunk.of(rows, chunk.camera, memory.measured_at)
    elif memory.measured_at is not None and isinstance(chunk.camera, PinholeCamera):
        swept = sweep_holes(before, rows, track.smoothed, chunk.camera, memory.measured_at)
        rows, chunk = swept, chunk if swept is rows else Chunk.of(swept, chunk.camera, memory.measured_at)
    cells, poses, belief, lost = before.cells, to_map(track.smoothed, before.scale), track.belief, track.lost & items
    metric = belief.is_metric()
    if not metric.all():
        factor = torch.ones_like(chunk.depth)
        factor[~metric] = unwarp(chunk[~metric, :], poses[~metric], memory.channels * memory.tracker.settings.is_colour)
        chunk, depth = chunk.scaled(factor).warped(LEFT_OVER * belief.warp * ~metric), rows["picture_depth"]
        rows = rows.update(picture_depth=depth * resize(factor.view_as(rows["depth"]), size_of(depth)))
    # After a kidnap only the last frame is written: it starts a new stretch, which a closure will join up.
    is_last = torch.arange(chunk.mask.shape[1], device=items.device) == chunk.mask.shape[1] - 1
    chunk = chunk.keep(items[:, None] & (is_last | ~lost[:, None]))
    reusable = before.atlas.near(memory.local_radius) & ~lost[:, None]
    atlas = before.atlas.visit(poses[:, -1], items, reusable, memory.place_spacing)
    moved = items & before.atlas.places.mask.any(1) & (atlas.current != before.atlas.current)
    if moved.any():
        axes = constant(observable(chunk.camera), belief.steps)
        atlas = link_step(atlas, before.atlas.current, moved, lost, poses[:, -1], belief, axes, memory.step_edge)
        atlas = atlas if memory.trust_poses else atlas.followed(before.atlas.current)

    correction, suspicion = before.correction, before.suspicion * ~lost[:, None]
    if not memory.trust_poses:
        old = OldMap(atlas, measured_cells(cells, memory.measured_at), before.keyframes, before.descriptors, suspicion)
        visit = Visit(chunk.warped(belief.warp), rows, poses, belief)
        closed, suspicion = memory.closer(old, visit, memory.tracker.matcher)
        joined = torch.zeros_like(atlas.places.mask)
        if closed is not None:
            joined = closed.near(LONGEST_EDGE + memory.place_spacing) & ~atlas.near(memory.local_radius)
            bent = PoseTW(closed.places["anchor"]) @ PoseTW(atlas.places["anchor"]).inverse()
            cells, atlas, poses = move(cells, bent), closed, bent.take(closed.current[:, None]) @ poses
        found, odometry = (x[:, -1].matrix().double() for x in (poses, PoseTW(rows["odometry"])))
        correction = rigid.as_rigid(found @ rigid.invert(odometry)).to(poses.dtype)
        belief = belief._replace(covariance=belief.covariance * ~lost[:, None, None])
        atlas, belief = add_doubt(atlas, belief, poses.t[:, -1], joined)

    near = atlas.near(memory.local_radius)
    local = cells.mask & near.gather(1, cells["owner"])
    cells, light = memory.writer(cells, local, chunk, poses, atlas.current)
    keyframes = memory.writer.keep(before.keyframes, atlas, rows.keep(chunk.mask), poses, chunk.camera)
    pose = poses[:, -1] if before.scale is None else track.smoothed[:, -1]
    wanted = items & (memory.closer.settings.recognise and not memory.trust_poses)
    descriptors = described(memory.closer.encoder, keyframes, before.descriptors, chunk.camera, wanted)
    after = Committed(
        cells, atlas, pose, correction, belief, keyframes, descriptors, suspicion, before.light + light, before.scale
    )
    return after.where(items, before)
