"""Each frame is measured against the committed map once, on arrival: by its cells, and by a keyframe's pixels."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.geometry import rigid
from vin.memory.learned.associate import Correspondences, associate, fall, shortlist, support
from vin.memory.learned.belief import worth_of_depth
from vin.memory.learned.chunk import Chunk
from vin.memory.learned.noise import depth_errors
from vin.memory.learned.residuals import Matcher, Sums, appearance_sums, pose_equations, whitened
from vin.memory.learned.search import Fit, Reference, Stage, moved_into, search
from vin.memory.learned.texture import Level
from vin.modules.constants import constant
from vin.modules.table import Table

_FEW = 60  # matches, which can agree by chance
_NO_FIT = 10  # matches
_RIDGE = 30.0  # per square metre or radian; it keeps the misfit small in directions that a frame does not hold
_OUT_OF_STEP = (1e-4, 0.005)  # radians; the least and the most
_BY_SHAPE = (Stage(0.15, 0, 1, 192), Stage(0.05, 0, 1, 192), Stage(0.015, 0, 1, 192))
_BY_LOOK = (Stage(0.05, 2, 4, 256), Stage(0.015, 1, 4, 512), Stage(0.005, 0, 3, 512))

# A turn about the axis that the walk turns about, and a multiple of the travel since the last commit.
_SLIPS = ((0, 0), (0, -1), (0, -2), *((sign * turn, 0) for turn in (0.12, 0.24, 0.37) for sign in (1, -1)))


class Measurement(NamedTuple):
    """Of frames ``[B, L]``. Packed, it is a column of the pending table; all zeros say nothing."""

    pose: Tensor  # [..., 4, 4], reference-from-camera, where the frame fits
    rows: Tensor  # [..., 6, 7], whitened slopes by a further motion of the camera, and what each asks for
    made: Tensor  # 1 if there was a reference; for a step, a frame before it with depth
    matches: Tensor  # how many agreed
    support: Tensor  # the share of the view that the reference accounts for
    scale: Tensor  # the log of the factor that makes the frame's depth fit
    conflict: Tensor  # the share of the cells shown that are seen through or look different
    sudden: Tensor  # the same, of those that were in view a frame before
    grain: Tensor  # the depth's relative error, as it was believed to be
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

    def solved(self, reference_from_camera: Tensor) -> tuple[Tensor, Tensor]:
        """The motion ``[B, L, 6]`` that the frames ask of this camera, and its covariance."""
        information, pull = self.about(reference_from_camera).split([6, 1], -1)
        covariance = torch.linalg.inv_ex(information + constant((_RIDGE,) * 6, pull).diag()).inverse
        return (covariance @ pull)[..., 0], covariance

    def is_made(self) -> Tensor:
        """``[B, L]``: whether enough points agreed to call it a fit."""
        return self.matches > _NO_FIT


MEASUREMENT = 16 + 42 + len(Measurement._fields) - 2


class Expectation(NamedTuple):
    """Where frames ``[B, L]`` are looked for."""

    pose: Tensor  # [B, L, 4, 4], map-from-camera
    covariance: Tensor  # [B, L, 6, 6]
    scale_spread: Tensor  # [B, L]
    slips: Tensor  # [B, L, 2, 6], a unit turn about the walk's usual axis, and the travel since the last commit
    step: Tensor | None = None  # [B, L, 4, 4], from the frame before; only to tell what is `sudden`


def search_map(reference: Reference, chunk: Chunk, levels: tuple[Level, ...], expected: Expectation) -> Fit:
    """Wheels slip. Pictures have been aligned with the frame before them, and other frames try a few starts."""
    covariance = pad(expected.covariance, (0, 1, 0, 1))
    covariance[..., 6, 6] = expected.scale_spread.square()
    starts = expected.pose[:, :, None]
    if not levels:
        starts = rigid.retract(starts, constant(_SLIPS, starts) @ expected.slips)
    stages = _BY_LOOK if levels else _BY_SHAPE
    return search(reference, chunk, levels, starts, covariance, stages, worth=worth_of_depth(expected.scale_spread))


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
    sums, (grain, excess) = matcher(listed, found, chunk), depth_errors(listed, found)
    if levels:
        position, detail, weight = texture[0][:, :, None].split([3, 1, 1], -2)
        seen = appearance_sums(
            moved_into(fit.pose[:, :, None], position), detail[..., 0, :], weight[..., 0, :], levels[0]
        )
        seen = Sums(*(x[:, :, 0] for x in seen))
        # Real colour and depth are not taken at quite the same instant, or through the same lens.
        spread, seen = grain.clamp(*_OUT_OF_STEP), seen.if_right(seen.agreed / seen.compared.clamp_min(1))
        sums = sums.times(worth_of_depth(expected.scale_spread)).loosened(spread).beside(seen.loosened(spread))
        sums = sums.if_right(fit.sums.agreed / (fit.sums.compared + _FEW))
    equations, rescale = pose_equations(sums, chunk.camera, fit.scale, expected.scale_spread)
    scale, conflict = (fit.scale + rescale.detach()).clamp(-0.3, 0.3), found.conflict().to(fit.scale)
    judged = (
        sums.agreed.detach(),
        support(found, chunk),
        scale,
        conflict,
        _sudden(found, chunk, expected).to(scale),
        grain,
        excess,
    )
    return Measurement(fit.pose, whitened(equations).to(scale), torch.ones_like(scale), *judged).packed()


@torch.no_grad()
def _sudden(found: Correspondences, chunk: Chunk, expected: Expectation) -> Tensor:
    """The conflict with cells that were in view a frame before. What comes into view may have changed long ago."""
    if expected.step is None:
        return torch.zeros_like(expected.scale_spread)
    before = found.position @ expected.step[..., :3, :3].mT + expected.step[..., None, :3, 3]
    return found.conflict(fall(before, chunk.camera).inside)
