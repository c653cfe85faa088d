"""Each frame is measured once, on arrival: against the frame before it, and against the committed map."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.geometry import Camera, rigid
from vin.memory.learned.associate import associate, shortlist, support, thin_out
from vin.memory.learned.chunk import Chunk
from vin.memory.learned.noise import depth_errors
from vin.memory.learned.residuals import Matcher, Sums, appearance_sums, pose_equations, whitened
from vin.memory.learned.search import Fit, Reference, Stage, moved_into, search
from vin.memory.learned.texture import Level, point_counts, textured_points
from vin.modules.constants import constant
from vin.modules.table import Table

T = dict(good=0.7, good_odo=0.55)
_SURFACE_POINTS = 400
_DEPTH_ERROR, _SCALE_SPREAD = 0.004, 0.02  # of the depth, between two frames of which nothing more is known
_STEP_SPREAD = 0.1  # radians and metres

_BY_SHAPE = (Stage(0.15, 0, 1, 192), Stage(0.05, 0, 1, 192), Stage(0.015, 0, 1, 192))
_BY_LOOK = (Stage(0.05, 2, 4, 256), Stage(0.015, 1, 4, 512), Stage(0.005, 0, 3, 512))
_STEP = (Stage(0.1, 3, 5, 200), Stage(0.05, 2, 5, 200), Stage(0.015, 1, 4, 400))
_WIDE_STEP = (Stage(0.2, 3, 5, 100, keep=4), Stage(0.05, 2, 5, 200, keep=1), Stage(0.015, 1, 4, 400))

# A turn about the axis that the walk turns about, and a multiple of the travel since the last commit.
_SLIPS = ((0, 0), (0, -1), (0, -2), *((sign * turn, 0) for turn in (0.12, 0.24, 0.37) for sign in (1, -1)))
# A hand turns faster than a descent can follow. A single row can only have turned within its plane.
_TURNS = (-0.36, -0.18, 0, 0.18, 0.36)
_PICTURE_STARTS = tuple((down, across, 0, 0, 0, 0) for down, across in itertools.product(_TURNS, _TURNS))
_ROW_STARTS = tuple((0, turn / 7, 0, 0, 0, ahead) for turn, ahead in itertools.product(range(-4, 5), (0, 0.4, 0.8)))


class Measurement(NamedTuple):
    """Of frames ``[B, L]``. Packed, it is a column of the pending table; all zeros say nothing."""

    pose: Tensor  # [..., 4, 4], reference-from-camera, where the frame fits
    rows: Tensor  # [..., 6, 7], whitened slopes by a further motion of the camera, and what each asks for
    made: Tensor  # 1 once it has been made
    matches: Tensor  # how many agreed
    support: Tensor  # the share of the view that the reference accounts for
    scale: Tensor  # the log of the factor that makes the frame's depth fit
    conflict: Tensor  # the share of the cells shown that are seen through or look different
    grain: Tensor  # the depth's relative noise, from pixel to pixel
    excess: Tensor  # the squared relative misfit of the depth, beyond that

    def packed(self) -> Tensor:
        return torch.cat([self.pose.flatten(2), self.rows.flatten(2), torch.stack(self[2:], -1)], -1)

    @classmethod
    def of(cls, packed: Tensor) -> Measurement:
        pose, rows, rest = packed.double().split([16, 42, len(cls._fields) - 2], -1)
        return cls(pose.unflatten(2, (4, 4)), rows.unflatten(2, (6, 7)), *rest.unbind(-1))

    def about(self, reference_from_camera: Tensor) -> Tensor:
        """The equations, of a motion of this camera in its own frame."""
        apart = rigid.invert(reference_from_camera) @ self.pose
        turn = torch.kron(torch.eye(2, dtype=apart.dtype, device=apart.device), apart[..., :3, :3].contiguous())
        slopes, wanted = self.rows.split([6, 1], -1)
        slopes = slopes @ turn.mT
        return slopes.mT @ torch.cat([slopes, wanted + slopes @ rigid.to_vector(apart)[..., None]], -1)


MEASUREMENT = 16 + 42 + len(Measurement._fields) - 2


@torch.no_grad()
def as_reference(chunk: Chunk, levels: tuple[Level, ...]) -> Tensor:
    """Frames as the next ones are aligned with them, packed ``[B, L, .]``."""
    pixel, exists = thin_out(chunk.nearest > 0, _SURFACE_POINTS)
    seen = chunk.pixels(pixel)
    variance = seen.noise.square() + (_DEPTH_ERROR * seen.depth).square()
    surface = torch.cat([seen.point.mT, seen.normal.mT, torch.stack([variance, exists], -2)], -2) * exists[:, :, None]
    surface = pad(surface, (0, min(chunk.depth.shape[2], _SURFACE_POINTS) - surface.shape[3]))
    return torch.cat([x.flatten(2) for x in (surface, *map(textured_points, levels))], -1)


def _unpacked(packed: Tensor, levels: tuple[Level, ...]) -> Reference:
    counts = [5 * count for count in point_counts(levels)]
    surface, *texture = packed.split([packed.shape[2] - sum(counts), *counts], -1)
    return Reference(surface.unflatten(2, (8, -1)), tuple(x.unflatten(2, (5, -1)) for x in texture))


@torch.no_grad()
def measure_steps(previous: Tensor, chunk: Chunk, levels: tuple[Level, ...], steps: Tensor, reported: bool) -> Tensor:
    """Align each frame with the ``previous`` one, from ``steps`` ``[B, L, 4, 4]`` that may be ``reported``."""
    spread = constant((_STEP_SPREAD,) * 6 + (_SCALE_SPREAD / 2,), steps)
    covariance = spread.square().diag().expand(*steps.shape[:2], 7, 7)
    fit = search(_unpacked(previous, levels), chunk, levels, steps[:, :, None], covariance, _STEP, False, True)
    measured = _of_step(fit, chunk.camera)
    poor = chunk.mask & previous.any(2) & (fit.score < (T["good_odo"] if reported else T["good"]))
    if not poor.any():
        return measured
    item, frame = poor.nonzero()[:, :, None].unbind(1)
    levels = tuple(Level(level.images[item, frame], level.camera[item, frame]) for level in levels)
    turns = constant(_PICTURE_STARTS if chunk.camera.height > 1 else _ROW_STARTS, steps)
    starts, chunk = rigid.retract(steps[item, frame, None], turns), chunk[item, frame]
    again = search(
        _unpacked(previous[item, frame], levels),
        chunk,
        levels,
        starts,
        covariance[item, frame],
        _WIDE_STEP,
        False,
        True,
    )
    is_better = again.score > fit.score[item, frame] + (0.1 if reported else 0.0)
    return measured.index_put(
        (item, frame), _of_step(again, chunk.camera).where(is_better[..., None], measured[item, frame])
    )


def _of_step(fit: Fit, camera: Camera) -> Tensor:
    equations, _ = pose_equations(fit.sums, camera, fit.scale, constant((_SCALE_SPREAD,), fit.scale))
    zero = torch.zeros_like(fit.scale)
    return Measurement(
        fit.pose, whitened(equations).to(zero), zero + 1, fit.sums.agreed, fit.score, fit.scale, zero, zero, zero
    ).packed()


class Expectation(NamedTuple):
    """Where frames ``[B, L]`` are looked for."""

    pose: Tensor  # [B, L, 4, 4], map-from-camera
    covariance: Tensor  # [B, L, 6, 6]
    scale_spread: Tensor  # [B, L]
    slips: Tensor  # [B, L, 2, 6], a unit turn about the walk's usual axis, and the travel since the last commit


def search_map(reference: Reference, chunk: Chunk, levels: tuple[Level, ...], expected: Expectation) -> Fit:
    """Wheels slip. Pictures have been aligned with the frame before them, and other frames try a few starts."""
    covariance = pad(expected.covariance, (0, 1, 0, 1))
    covariance[..., 6, 6] = expected.scale_spread.square()
    starts = expected.pose[:, :, None]
    if not levels:
        starts = rigid.retract(starts, constant(_SLIPS, starts) @ expected.slips)
    return search(reference, chunk, levels, starts, covariance, _BY_LOOK if levels else _BY_SHAPE)


def measure_poses(
    matcher: Matcher,
    cells: Table,
    texture: tuple[Tensor, ...],
    chunk: Chunk,
    levels: tuple[Level, ...],
    expected: Expectation,
    limit: int,
) -> Tensor:
    """Align each frame with up to ``limit`` of the ``cells``, and with the ``texture`` of a keyframe."""
    listed = shortlist(cells, chunk, rigid.as_pose(expected.pose), limit)
    fit = search_map(Reference.of_cells(listed)._replace(texture=texture), chunk, levels, expected)
    found = associate(listed, chunk, rigid.as_pose(fit.pose), scale=fit.scale.exp())
    sums = matcher(listed, found, chunk)
    if levels:
        position, detail, weight = texture[0][:, :, None].split([3, 1, 1], -2)
        seen = appearance_sums(
            moved_into(fit.pose[:, :, None], position), detail[..., 0, :], weight[..., 0, :], levels[0]
        )
        sums = sums.plus(Sums(*(x[:, :, 0] for x in seen[:3])))
    equations, rescale = pose_equations(sums, chunk.camera, fit.scale, expected.scale_spread)
    scale, conflict = (fit.scale + rescale.detach()).clamp(-0.3, 0.3), found.conflict().to(fit.scale)
    judged = sums.agreed.detach(), support(found, chunk), scale, conflict, *depth_errors(listed, found)
    return Measurement(fit.pose, whitened(equations).to(scale), torch.ones_like(scale), *judged).packed()
