"""Track: the six degrees of freedom of each frame, from surfaces, appearance and odometry."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from vin.geometry import Camera, PoseTW, rigid
from vin.memory.learned.belief import Belief
from vin.memory.learned.chunk import Chunk
from vin.memory.learned.drift import count_commit, weigh_drift
from vin.memory.learned.estimate import Estimate, estimate
from vin.memory.learned.lost import find_jump, find_lookalike, is_right
from vin.memory.learned.measure import Expectation, Measurement, as_reference, measure_poses, measure_steps
from vin.memory.learned.noise import revise_bias, revise_depth, revise_spreads
from vin.memory.learned.prior import Momentum, Prior, constant_velocity, odometry_prior, root
from vin.memory.learned.reference import keyframe_texture
from vin.memory.learned.residuals import Matcher, observable
from vin.memory.learned.settings import TrackSettings
from vin.memory.learned.state import Committed
from vin.memory.learned.texture import has_brightness, pyramid
from vin.modules.cells import measured_cells
from vin.modules.constants import constant
from vin.modules.table import Table, take_rows

T = dict(jitter=1.0)
_AT_ONCE = 16  # frames that are aligned with their predecessors in one batch


class Track(NamedTuple):
    """Only a chunk that commits has its own ``smoothed`` and ``belief``."""

    rows: Table  # with each frame's pose from the frames up to its own
    smoothed: PoseTW  # [B, L], from the whole chunk
    lost: Tensor  # [B], at the last frame
    belief: Belief
    acquittal: PoseTW | None = None  # [B], the correction to undo, where the odometry has just passed its trial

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

    @torch.no_grad()
    def follow(
        self, arriving: Table, camera: Camera, previous: Tensor | None, odometry: PoseTW, has_odometry: bool
    ) -> tuple[Table, Tensor | None]:
        """Align each frame with the one before it. Without odometry, the chain of those steps stands in for it.

        Frames with odometry and no brightness skip this, since the cells hold all that they could be aligned with.

        Args:
            previous: What the last call returned of its last frame.
            odometry: ``[B]``, of that frame.
        """
        settings, measured, path = self.settings, [], []
        if has_odometry and not has_brightness(arriving, settings.is_colour):
            return arriving, None
        last = odometry.matrix().double()
        for start in range(0, arriving.rows, _AT_ONCE):
            rows = arriving.map(lambda x, start=start: x[:, start : start + _AT_ONCE])  # type: ignore[misc]
            chunk = Chunk.of(rows, camera, settings.measured_at)
            levels = pyramid(rows, chunk.camera, settings.is_colour)
            own = as_reference(chunk, levels)
            known = torch.cat([torch.zeros_like(own[:, :1]) if previous is None else previous[:, None], own], 1)
            latest = pad(torch.arange(1, rows.rows + 1, device=own.device) * rows.mask, (1, 0)).cummax(1).values
            known, reported = take_rows(known, latest), PoseTW(rows["odometry"]).where(rows.mask).matrix().double()
            poses = take_rows(torch.cat([last[:, None], reported], 1), latest)
            steps = rigid.invert(poses[:, :-1]) @ poses[:, 1:] if has_odometry else reported
            measured.append(measure_steps(known[:, :-1], chunk, levels, steps.to(own), has_odometry))
            if not has_odometry:
                steps = Measurement.of(measured[-1]).pose.where(rows.mask[..., None, None], reported)
                poses = rigid.chain(last, steps)
                path.append(rigid.as_rigid(poses).tensor().to(own))
            previous, last = known[:, -1], poses[:, -1]
        arriving = arriving.update(to_previous=torch.cat(measured, 1))
        return arriving if has_odometry else arriving.update(odometry=torch.cat(path, 1)), previous

    def forward(self, committed: Committed, chunk: Chunk, rows: Table, has_odometry: bool, commits: bool) -> Track:
        """Correct the poses of ``rows``, which are the odometry's, carried on from the committed frame."""
        belief, dtype = committed.belief.to(torch.float64), rows["pose"].dtype
        frames, axes = rows.mask & (belief.steps > 0)[:, None], constant(observable(chunk.camera), belief.steps)
        start, smooth = committed.pose[:, None], self.settings.momentum or not has_odometry
        path = PoseTW.cat([start, PoseTW(rows["pose"]).where(frames, start)], 1).to(torch.float64).matrix()
        usual = self.log_walk.double().exp() if has_odometry else None
        prior = odometry_prior(path, frames, belief, axes, usual, smooth and has_odometry)
        momentum = constant_velocity(prior, frames, belief, axes) if smooth else None
        is_followed = not has_odometry or has_brightness(rows, self.settings.is_colour)
        to_previous = Measurement.of(rows["to_previous"] * frames[..., None])
        of_steps = to_previous.about(prior.steps) if is_followed else None
        rows = self._measured(committed, chunk, rows, _expectation(prior, of_steps, path[:, 0], belief))
        to_map = Measurement.of(rows["to_map"] * frames[..., None])

        seeing = frames & ((chunk.nearest > 0).to(dtype).mean(-1) > 0.1)
        lost = find_jump(to_map, to_previous, prior.reported if has_odometry else None, seeing)
        if self.settings.steady_look:
            lost = lost | find_lookalike(to_map.conflict, frames, belief)
        lost = lost.cumsum(1) > 0
        kept = ~lost[..., None, None]
        of_poses = to_map.about(prior.poses) * kept
        found = estimate(prior, of_poses, of_steps, momentum)
        on_trial = belief.is_on_trial()[:, None]
        given = PoseTW(rows["odometry"]).where(on_trial & frames, PoseTW(rows["pose"]))
        if has_odometry:
            evidence = weigh_drift(to_map, given.matrix().double(), of_poses, frames & ~lost, belief, is_followed)
            belief = belief._replace(**{name: x[:, -1] for name, x in evidence._asdict().items()})
            drifts = evidence.drift >= 1
        else:
            belief, drifts = belief._replace(drift=torch.ones_like(belief.drift)), frames

        def corrected(errors: Tensor, where: Tensor) -> PoseTW:
            on_poses = prior.on_poses + T["jitter"] * prior.on_fits[:, 1:]
            poses = rigid.retract(prior.poses, (on_poses @ errors[..., None])[..., 0])
            return rigid.as_rigid(poses).to(dtype).where(where & frames, given)

        causal = corrected(found.errors, drifts | on_trial)
        unsure = found.covariances.detach()[..., 3:, 3:].diagonal(dim1=2, dim2=3).sum(-1)
        tracked = (is_right(belief.doubt[:, None] + unsure * drifts) * ~lost).to(dtype)
        rows = rows.update(pose=causal.tensor(), reported=causal.where(drifts, given).tensor(), tracked=tracked)
        if not commits:
            return Track.as_given(rows, committed.belief)
        belief = count_commit(belief, rows.mask.sum(1))
        is_held = ~(belief.drifts() | belief.is_on_trial())[:, None]
        belief = _revised(belief, prior, momentum, found, to_map, frames & ~lost, rows.mask.sum(1), has_odometry)
        smoothed = corrected(found.errors[:, -1:], frames)
        undone = (given[:, -1] @ smoothed[:, -1].inverse()) if (is_held & on_trial).any() else None
        return Track(rows, given.where(is_held, smoothed), lost[:, -1], belief.to(dtype), undone)

    def _measured(self, committed: Committed, chunk: Chunk, rows: Table, expected: Expectation) -> Table:
        """``rows``, with those that have not yet been measured against the map measured."""
        is_done = Measurement.of(rows["to_map"].detach()).made.bool() | ~rows.mask
        done, settings = int(is_done.all(0).cumprod(0).sum()), self.settings
        if done == rows.rows:
            return rows
        fresh, chunk = rows.map(lambda x: x[:, done:]), chunk[:, done:].warped(committed.belief.warp)
        expected = Expectation(*(x[:, done:].to(rows["pose"]) for x in expected))
        near, levels = committed.atlas.near(settings.local_radius), pyramid(fresh, chunk.camera, settings.is_colour)
        cells = measured_cells(committed.cells.keep(near.gather(1, committed.cells["owner"])), settings.measured_at)
        texture = keyframe_texture(committed, near, expected.pose, chunk, settings.is_colour) if levels else ()
        measured = measure_poses(self.matcher, cells, texture, chunk, levels, expected, settings.matches)
        return rows.update(to_map=torch.cat([rows["to_map"][:, :done], measured * fresh.mask[..., None]], 1))


@torch.no_grad()
def _expectation(prior: Prior, of_steps: Tensor | None, start: Tensor, belief: Belief) -> Expectation:
    """Where the odometry and the steps that were measured put each frame."""
    poses = prior.poses
    if of_steps is not None:
        information, pull = (prior.roots.mT @ of_steps).split([6, 1], -1)
        eye = torch.eye(6, dtype=pull.dtype, device=pull.device)
        errors = prior.roots @ torch.linalg.solve_ex(information @ prior.roots + eye, pull).result
        poses = rigid.chain(start, rigid.retract(prior.steps, errors[..., 0]))
    travel = (poses[..., None, :3, 3] - start[:, None, None, :3, 3]) @ poses[..., :3, :3]
    slips = torch.cat([pad(belief.axis[:, None, None].expand_as(travel), (0, 3)), pad(travel, (3, 0))], 2)
    spread = belief.scale_spread()[:, None].expand(poses.shape[:2])
    return Expectation(poses, prior.on_poses @ prior.on_poses.mT, spread, slips)


def _revised(
    belief: Belief,
    prior: Prior,
    momentum: Momentum | None,
    found: Estimate,
    to_map: Measurement,
    frames: Tensor,
    count: Tensor,
    has_odometry: bool,
) -> Belief:
    """What is believed after ``count`` ``[B]`` more frames, of which ``frames`` ``[B, L]`` were tracked."""
    # Were the covariance a constant to autograd, the match head would gain by doubting all else beside it.
    left = belief.misfit * ~(belief.drifts() | belief.is_on_trial())[:, None]
    unsure = found.covariances[:, -1] + left[..., None] * left[:, None]
    belief = belief._replace(covariance=unsure, conflict=to_map.conflict[:, -1].detach())
    with torch.no_grad():
        errors, covariance = found.errors[:, -1, :, None], torch.linalg.inv_ex(found.precision).inverse
        length, eye = frames.shape[1], torch.eye(3, dtype=errors.dtype, device=errors.device)
        trust = found.trust.sqrt()[..., None]
        groups = errors.unflatten(1, (-1, 2, 3))
        squares, expected = groups @ groups.mT, eye - _diagonal_blocks(trust * covariance * trust.mT)
        parts = [(x[:, 2 : 2 + length].sum(1), x[:, 2 + length :].sum(1)) for x in (squares, expected)]
        squares, expected = (torch.stack([walk * has_odometry, jitter, 0 * jitter], 1) for walk, jitter in parts)
        if momentum is not None and found.steadiness is not None:
            rows, reported = (momentum.rows * found.steadiness.sqrt()[..., None]).split([errors.shape[1], 1], -1)
            change = (rows @ errors[:, None] + reported).unflatten(2, (2, 3))
            is_measured = rows.any(-1).to(errors).diag_embed()
            squares[:, 2] = (change @ change.mT).sum(1)
            expected[:, 2] = _diagonal_blocks((is_measured - rows @ covariance[:, None] @ rows.mT).sum(1))[:, 0]
            effect, step = momentum.last.split([errors.shape[1], 1], -1)
            both = torch.cat([prior.on_poses[:, -1], effect], 1)
            velocity = torch.cat([root(both @ covariance @ both.mT)[:, 6:], step + effect @ errors], -1)
            belief = belief._replace(velocity=velocity)
        belief = revise_spreads(belief, squares, expected, count)
        # The first step also makes up for the committed pose, or a wrong bias could hide there.
        path = rigid.retract(prior.poses, (prior.on_poses @ errors[:, None])[..., 0])
        path = torch.cat([prior.start[:, None], path.where(prior.stepped[..., None, None], prior.start[:, None])], 1)
        mistakes = rigid.between(path[:, :-1], path[:, 1:]) - prior.reported
        belief = revise_bias(belief, prior.causes, mistakes * has_odometry)
        belief = revise_depth(belief, to_map.scale, to_map.grain, to_map.excess, frames & (to_map.matches > 10))
    return belief._replace(steps=belief.steps + count)


def _diagonal_blocks(matrices: Tensor) -> Tensor:
    """Of ``[B, 6 * N, 6 * N]``, those of each group's turn and shift, ``[B, N, 2, 3, 3]``."""
    blocks = matrices.unflatten(2, (-1, 3)).unflatten(1, (-1, 3)).diagonal(dim1=1, dim2=3)
    return blocks.movedim(-1, 1).unflatten(1, (-1, 2))
