"""Each frame is aligned with the one before it, all in one batch. Without odometry those steps stand in for it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.geometry import Camera, PoseTW, rigid
from vin.memory.learned.associate import thin_out
from vin.memory.learned.belief import SENSOR_SCALE_SPREAD, worth_of_depth
from vin.memory.learned.chunk import Chunk
from vin.memory.learned.measure import Measurement
from vin.memory.learned.residuals import pose_equations, whitened
from vin.memory.learned.search import Reference, Stage, extent, search
from vin.memory.learned.settings import TrackSettings
from vin.memory.learned.texture import Level, has_brightness, point_counts, pyramid, textured_points
from vin.modules.constants import constant
from vin.modules.surface import median
from vin.modules.table import Table, take_rows

_AT_ONCE, _SURFACE_POINTS = 16, 400  # frames in a batch, and points of each
_DEPTH_ERROR = 0.004  # of the depth, between two frames of which nothing more is known
_SPREADS = (0.1,) * 6 + (0.01,)  # of a start: radians, metres, and the log of the depth's scale
_NEAR = (Stage(0.1, 3, 4, 200), Stage(0.05, 2, 4, 200), Stage(0.015, 1, 3, 200), Stage(0.005, 0, 3, 400))
_WIDE = (Stage(0.2, 3, 5, 100, keep=4), Stage(0.05, 2, 5, 200, keep=1), *_NEAR[2:])
# The score under which more starts are tried, and the lead that they need; with odometry, and without.
_DOUBTED = {True: (0.55, 0.1), False: (0.7, 0.0)}
_POOR = 0.58  # a score, under which the turns are tried about the step before too
_SAME_START, _HABIT = 0.2, 0.01  # metres; and the score that a step like the last one may lack
_RECENT = 7  # steps, by whose scales a network's depth is told from a sensor's
_WARP = 0.5  # of the spread of such a depth's scale

# A hand turns faster than a descent can follow. A single row can only have moved within its plane.
_TURNS = (-0.36, -0.18, 0, 0.18, 0.36)
_PICTURE_STARTS = tuple((down, across, 0, 0, 0, 0) for down, across in itertools.product(_TURNS, _TURNS))
_ROW_STARTS = tuple((0, turn / 7, 0, 0, 0, ahead) for turn, ahead in itertools.product(range(-4, 5), (0, 0.45, 0.9)))


class _Pairs(NamedTuple):
    """Frames ``[B, L]``, each with the one before it."""

    before: Tensor  # as `_as_reference` packs it
    chunk: Chunk
    levels: tuple[Level, ...]
    scale_spread: Tensor  # [B, L]; 0 for a sensor's depth

    def align(self, starts: Tensor, stages: Sequence[Stage]) -> Tensor:
        """A packed `Measurement`, from ``starts`` ``[B, L, S, 4, 4]``."""
        counts = [5 * count for count in point_counts(self.levels)]
        surface, *texture = self.before.split([self.before.shape[2] - sum(counts), *counts], -1)
        reference = Reference(surface.unflatten(2, (8, -1)), tuple(x.unflatten(2, (5, -1)) for x in texture))
        spreads = constant(_SPREADS, starts).maximum(pad(self.scale_spread[..., None], (6, 0)))
        chunk, worth = self.chunk.warped(_WARP * self.scale_spread), worth_of_depth(self.scale_spread)
        fit = search(reference, chunk, self.levels, starts, spreads.square().diag_embed(), stages, True, worth)
        equations, _ = pose_equations(fit.sums.if_right(fit.score), chunk.camera, fit.scale, 2 * spreads[..., 6])
        made, zero = (reference.surface[:, :, 7].mean(-1) > 0.1).to(fit.scale), torch.zeros_like(fit.scale)
        judged = made, fit.sums.agreed, fit.score, fit.scale, zero, zero, self.scale_spread, zero
        return Measurement(fit.pose, whitened(equations).to(zero), *judged).packed()

    def retry(self, measured: Tensor, which: Tensor, starts: Tensor, stages: Sequence[Stage], lead: float) -> Tensor:
        """``measured``, but for those of ``which`` ``[B, L]`` that fit better by a ``lead`` from other ``starts``."""
        which = which & self.chunk.mask & self.before.any(2)
        if not which.any():
            return measured
        index = item, frame = which.nonzero()[:, :, None].unbind(1)
        levels = tuple(Level(x.images[index], x.camera[index], x.noise[index]) for x in self.levels)
        chosen = _Pairs(self.before[index], self.chunk[item, frame], levels, self.scale_spread[index])
        again = chosen.align(starts[index], stages)
        is_better = Measurement.of(again).support > Measurement.of(measured[index]).support + lead
        return measured.index_put(index, again.where(is_better[..., None], measured[index]))


def are_measured(rows: Table, settings: TrackSettings, has_odometry: bool) -> bool:
    """With odometry and no brightness, the cells hold all that a frame could be aligned with."""
    return not has_odometry or has_brightness(rows, settings.is_colour)


@torch.no_grad()
def measure_steps(
    arriving: Table, camera: Camera, previous: Tensor | None, last: PoseTW, settings: TrackSettings, has_odometry: bool
) -> tuple[Table, Tensor]:
    """The ``arriving`` frames with their steps, and what the next call needs as its ``previous``.

    Args:
        last: ``[B]``, the odometry of the frame before these.
    """
    measured, path, pose = [], [], last.matrix().double()
    for start in range(0, arriving.rows, _AT_ONCE):
        part = slice(start, start + _AT_ONCE)
        rows = Table({name: x[:, part] for name, x in arriving.columns.items()}, arriving.mask[:, part])
        found, poses, previous = _measure_batch(rows, camera, previous, pose, settings, has_odometry)
        measured.append(found)
        path.append(rigid.as_rigid(poses).tensor().to(found))
        pose = poses[:, -1]
    assert previous is not None
    arriving = arriving.update(to_previous=torch.cat(measured, 1))
    return arriving if has_odometry else arriving.update(odometry=torch.cat(path, 1)), previous


def _measure_batch(
    rows: Table, camera: Camera, previous: Tensor | None, last: Tensor, settings: TrackSettings, has_odometry: bool
) -> tuple[Tensor, Tensor, Tensor]:
    chunk = Chunk.of(rows, camera, settings.measured_at)
    levels = pyramid(rows, chunk.camera, settings.is_colour)
    own, reported = _as_reference(chunk, levels), PoseTW(rows["odometry"]).where(rows.mask).matrix().double()
    previous, widths = own[:, 0, :0] if previous is None else previous, [own.shape[2], 6, _RECENT - 1]
    last_frame, last_step, scales = pad(previous, (0, sum(widths) - previous.shape[1])).split(widths, 1)
    latest = pad(torch.arange(1, rows.rows + 1, device=own.device) * rows.mask, (1, 0)).cummax(1).values

    def carried(first: Tensor, rest: Tensor) -> Tensor:
        """``[B, 1 + L]``: before the batch and after each frame, across masked ones."""
        return take_rows(torch.cat([first[:, None], rest], 1), latest)

    references, poses = carried(last_frame, own), carried(last, reported)
    starts = (rigid.invert(poses[:, :-1]) @ poses[:, 1:] if has_odometry else reported).to(own)[:, :, None]
    pairs, (least, lead) = (
        _Pairs(references[:, :-1], chunk, levels, torch.zeros_like(own[..., 0])),
        _DOUBTED[has_odometry],
    )
    measured = pairs.align(starts, _NEAR)
    if levels:
        spread, scales = _scale_spreads(scales, Measurement.of(measured).scale.to(own), rows.mask)
        pairs = pairs._replace(scale_spread=spread)
        measured = pairs.retry(measured, spread > 0, starts, _NEAR, -math.inf)
    turns = constant(_PICTURE_STARTS if camera.height > 1 else _ROW_STARTS, own)
    measured = pairs.retry(
        measured, Measurement.of(measured).support < least, rigid.retract(starts, turns), _WIDE, lead
    )
    steps = carried(last_step, rigid.to_vector(Measurement.of(measured).pose).to(own))
    previous = torch.cat([references[:, -1], steps[:, -1], scales], -1)
    if has_odometry:
        return measured, poses[:, 1:], previous
    # The constant-velocity start is the step before as found so far, so that no pair waits for another.
    starts = rigid.to_matrix(steps[:, :-1, None])
    measured = pairs.retry(measured, extent(steps.diff(dim=1)) > _SAME_START, starts, _NEAR, -_HABIT)
    measured = pairs.retry(measured, Measurement.of(measured).support < _POOR, rigid.retract(starts, turns), _WIDE, 0.0)
    return (
        measured,
        rigid.chain(last, Measurement.of(measured).pose.where(rows.mask[..., None, None], reported)),
        previous,
    )


def _scale_spreads(earlier: Tensor, scales: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """For each step ``[B, L]``, the spread of the recent ``scales`` if it is a network's; and the next ``earlier``.

    A network's smooth errors mislead the surfaces, but hardly the appearance over so short a step.
    """
    sizes = torch.cat([earlier, scales.abs().take_along_dim(mask.argsort(dim=1, descending=True, stable=True), 1)], 1)
    windows, count = sizes.unfold(1, _RECENT, 1), mask.cumsum(1)
    spread = median(windows.where(windows > 0, torch.nan)).gather(1, (count - 1).clamp_min(0))
    latest = count[:, -1:] + torch.arange(_RECENT - 1, device=mask.device)
    return spread * (spread > SENSOR_SCALE_SPREAD), sizes.gather(1, latest)


def _as_reference(chunk: Chunk, levels: tuple[Level, ...]) -> Tensor:
    """Frames as the next ones are aligned with them, packed ``[B, L, .]``."""
    pixel, exists = thin_out(chunk.is_alignable(chunk.pixels()), _SURFACE_POINTS)
    seen = chunk.pixels(pixel)
    variance = seen.noise.square() + (_DEPTH_ERROR * seen.depth).square()
    surface = torch.cat([seen.point.mT, seen.normal.mT, torch.stack([variance, exists], -2)], -2) * exists[:, :, None]
    surface = pad(surface, (0, min(chunk.depth.shape[2], _SURFACE_POINTS) - surface.shape[3]))
    return torch.cat([x.flatten(2) for x in (surface, *map(textured_points, levels))], -1)
