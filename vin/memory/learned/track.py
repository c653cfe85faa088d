"""Track: the six degrees of freedom of each frame, from surfaces, appearance and odometry."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from vin.geometry import PoseTW, rigid
from vin.memory.learned.belief import DRIFTS, Belief
from vin.memory.learned.chunk import Chunk
from vin.memory.learned.doubt import is_right
from vin.memory.learned.drift import weigh_drift
from vin.memory.learned.estimate import estimate
from vin.memory.learned.lost import find_jump, find_lookalike, stays_lost
from vin.memory.learned.measure import Expectation, Measurement, measure_poses
from vin.memory.learned.prior import Prior, constant_velocity, odometry_prior
from vin.memory.learned.reference import keyframe_texture
from vin.memory.learned.residuals import Matcher, observable
from vin.memory.learned.revise import Tracked, revise
from vin.memory.learned.settings import TrackSettings
from vin.memory.learned.state import Committed
from vin.memory.learned.steps import are_measured
from vin.memory.learned.texture import has_brightness, pyramid
from vin.modules.cells import MANY_CELLS, measured_cells
from vin.modules.constants import constant
from vin.modules.table import Table


class Track(NamedTuple):
    """Only a chunk that commits has its own ``smoothed`` and ``belief``."""

    rows: Table  # with each frame's pose from the frames up to its own
    smoothed: PoseTW  # [B, L], from the whole chunk
    lost: Tensor  # [B], at the last frame
    belief: Belief

    @property
    def causal(self) -> PoseTW:
        return PoseTW(self.rows["pose"])

    @classmethod
    def as_given(cls, rows: Table, belief: Belief) -> Track:
        return cls(rows, PoseTW(rows["pose"]), rows.mask.new_zeros(len(rows.mask)), belief)


class Tracker(nn.Module):
    """Finds a chunk's poses, and at a commit revises what is believed of the sensors."""

    def __init__(self, settings: TrackSettings) -> None:
        super().__init__()
        self.settings, self.matcher = settings, Matcher(settings.learns("match"))
        self.log_walk = nn.Parameter(torch.zeros(6))  # corrects the first guess at the odometry's noise on each axis

    def forward(
        self, committed: Committed, chunk: Chunk, rows: Table, has_odometry: bool, commits: bool, continues: bool
    ) -> Track:
        """Correct the poses of ``rows``, which are the odometry's, carried on from the committed frame.

        Args:
            continues: Some of them may have come in an earlier call.
        """
        belief, dtype = committed.belief.to(torch.float64), rows["pose"].dtype
        frames, axes = rows.mask & (belief.steps > 0)[:, None], constant(observable(chunk.camera), belief.steps)
        start, smooth = committed.pose[:, None], self.settings.momentum or not has_odometry
        path = PoseTW.cat([start, PoseTW(rows["pose"]).where(frames, start)], 1).to(torch.float64).matrix()
        usual = self.log_walk.double().exp() if has_odometry else None
        prior = odometry_prior(path, frames, belief, axes, usual, smooth and has_odometry)
        momentum = constant_velocity(prior, frames, belief, axes) if smooth else None
        is_followed = are_measured(rows, self.settings, has_odometry)
        to_previous = Measurement.of(rows["to_previous"] * frames[..., None])
        worth = belief.worth_of_fits()[:, None, None, None] if has_odometry else 1
        of_steps = to_previous.about(prior.steps) * worth if is_followed else None
        expected = _expectation(prior, of_steps, path[:, 0], belief, to_previous.grain)
        rows = self._measured(committed, chunk, rows, expected, continues)
        to_map = Measurement.of(rows["to_map"] * frames[..., None])

        seeing = frames & ((chunk.nearest > 0).to(dtype).mean(-1) > 0.1)
        lost = find_jump(to_map, to_previous, prior.reported if has_odometry else None, seeing)
        if self.settings.steady_look:
            lost = lost | find_lookalike(to_map, frames, belief)
        lost = stays_lost(lost, to_map, has_brightness(rows, self.settings.is_colour))
        kept = ~lost[..., None, None]
        of_poses = to_map.about(prior.poses) * kept
        found = estimate(prior, of_poses, of_steps, momentum)
        belief = belief if has_odometry else belief._replace(verdict=torch.full_like(belief.verdict, DRIFTS))
        raw, carried, held = PoseTW(rows["odometry"]), PoseTW(rows["pose"]), belief.holds()[:, None]

        def corrected(errors: Tensor) -> Tensor:
            return rigid.retract(prior.poses, ((prior.on_poses + prior.on_fits[:, 1:]) @ errors[..., None])[..., 0])

        causal = rigid.as_rigid(corrected(found.errors)).to(dtype).where(frames & ~held, carried)
        tracked = is_right(committed.atlas, belief, causal.t, found.covariances) * ~lost
        reported = raw.where(belief.is_on_trial()[:, None] & frames, causal)
        rows = rows.update(pose=causal.tensor(), reported=reported.tensor(), tracked=tracked)
        if not commits:
            return Track.as_given(rows, committed.belief)
        belief = revise(belief, Tracked(prior, momentum, found, to_map, frames & ~lost), rows.mask.sum(1), has_odometry)
        smoothed = corrected(found.errors[:, -1:])
        if has_odometry:
            belief = weigh_drift(
                belief,
                to_map,
                path,
                frames & ~lost,
                smoothed[:, -1],
                raw[:, -1].matrix().double(),
                committed.belief,
            )
            belief = belief.decided(lost[:, -1])
        poses, holds = rigid.as_rigid(smoothed).to(dtype).where(frames, carried), belief.holds()[:, None]
        # A pose that is left as it was given keeps its misfit.
        left = belief.misfit * holds
        belief = belief._replace(covariance=belief.covariance + left[..., None] * left[:, None])
        return Track(rows, carried.where(holds, poses), lost[:, -1], belief.to(dtype))

    def _measured(
        self, committed: Committed, chunk: Chunk, rows: Table, expected: Expectation, continues: bool
    ) -> Table:
        """``rows``, with those that have not yet been measured against the map measured."""
        done = int((rows["to_map"].any(2) | ~rows.mask).all(0).cumprod(0).sum()) if continues else 0
        settings = self.settings
        if done == rows.rows:
            return rows
        fresh, chunk = rows.map(lambda x: x[:, done:]), chunk[:, done:].warped(committed.belief.warp)
        expected = expected if settings.steady_look else expected._replace(step=None)
        expected = Expectation(*(x[:, done:].to(rows["pose"]) for x in expected if x is not None))
        near, levels = committed.atlas.near(settings.local_radius), pyramid(fresh, chunk.camera, settings.is_colour)
        cells = measured_cells(committed.cells.keep(near.gather(1, committed.cells["owner"])), settings.measured_at)
        cells = cells.compact(settings.matches) if cells.rows > MANY_CELLS else cells
        texture = keyframe_texture(committed, near, expected.pose, chunk, settings.is_colour) if levels else ()
        measured = measure_poses(self.matcher, cells, texture, chunk, levels, expected, settings.matches)
        return rows.update(to_map=torch.cat([rows["to_map"][:, :done], measured * fresh.mask[..., None]], 1))


@torch.no_grad()
def _expectation(
    prior: Prior, of_steps: Tensor | None, start: Tensor, belief: Belief, scale_spread: Tensor
) -> Expectation:
    """Where the odometry and the steps that were measured put each frame."""
    poses = prior.poses
    if of_steps is not None:
        information, pull = (prior.roots.mT @ of_steps).split([6, 1], -1)
        eye = torch.eye(6, dtype=pull.dtype, device=pull.device)
        errors = prior.roots @ torch.linalg.solve_ex(information @ prior.roots + eye, pull).result
        poses = rigid.chain(start, rigid.retract(prior.steps, errors[..., 0]))
    travel = (poses[..., None, :3, 3] - start[:, None, None, :3, 3]) @ poses[..., :3, :3]
    slips = torch.cat([pad(belief.axis[:, None, None].expand_as(travel), (0, 3)), pad(travel, (3, 0))], 2)
    spread = belief.scale_spread()[:, None].maximum(scale_spread)
    return Expectation(poses, prior.on_poses @ prior.on_poses.mT, spread, slips, prior.steps)
