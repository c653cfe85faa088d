"""Search: light rounds of association and Gauss-Newton bring a frame onto a reference, from coarse to fine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vin.geometry import rigid
from vin.geometry.solver import newton_step
from vin.memory.learned.associate import LEVER, Shortlist
from vin.memory.learned.chunk import Chunk
from vin.memory.learned.residuals import Sums, Surface, appearance_sums, observable, surface_sums
from vin.memory.learned.texture import Level
from vin.modules.constants import constant

_HASTE = 0.7  # of the last step
_LEAD, _LEAD_PER_METRE = 0.03, 0.1  # shares of the points by which another start must fit better than the first


class Reference(NamedTuple):
    """What frames ``[B, L]`` are aligned with."""

    surface: Tensor  # [B, L, 8, M]: position, normal, variance, and 1 where there is a point
    texture: tuple[Tensor, ...] = ()  # [B, L, 5, M] for each level: position, detail and weight

    @classmethod
    def of_cells(cls, cells: Shortlist) -> Reference:
        rest = torch.stack([cells.variance.addcmul(cells.size, cells.size, value=0.01), cells.mask], -2)
        return cls(torch.cat([cells.position.mT, cells.normal.mT, rest], -2).detach())

    def thinned(self, limit: int) -> Tensor:
        """Up to ``limit`` of each frame's surface points, whatever the other frames have. They come first in a row."""
        if self.surface.shape[3] <= limit:
            return self.surface
        count = self.surface[:, :, 7:].sum(3, keepdim=True).long().clamp_min(limit)
        return self.surface.take_along_dim(torch.arange(limit, device=count.device) * count // limit, 3)


class Stage(NamedTuple):
    slack: float  # metres by which a frame may still be off, and a third as many radians
    level: int  # of the pyramids
    rounds: int
    points: int  # of the surface, at most
    keep: int = 0  # of the starts, afterwards; 0 for all


class Fit(NamedTuple):
    pose: Tensor  # [B, L, 4, 4], reference-from-camera
    scale: Tensor  # [B, L], the log of the factor on the frame's depth
    sums: Sums  # of the last round, and moved on by its step
    score: Tensor  # [B, L], about the share of the points that fit


def extent(motion: Tensor) -> Tensor:
    """The metres by which a ``motion`` ``[..., 6]`` moves what a camera sees."""
    return LEVER * motion[..., :3].norm(dim=-1) + motion[..., 3:6].norm(dim=-1)


def moved_into(reference_from_camera: Tensor, points: Tensor) -> Tensor:
    """``points`` ``[..., 3, M]`` of the reference, in the camera's frame."""
    return reference_from_camera[..., :3, :3].mT @ (points - reference_from_camera[..., :3, 3:])


@torch.no_grad()
def search(
    reference: Reference,
    chunk: Chunk,
    levels: tuple[Level, ...],
    starts: Tensor,
    covariance: Tensor,
    stages: Sequence[Stage],
    of_steps: bool = False,
    worth: Tensor | None = None,
) -> Fit:
    """Fit each frame from each of its ``starts`` ``[B, L, S, 4, 4]``, and keep the best.

    Args:
        covariance: ``[B, L, 7, 7]``, of a start's error and of the log scale.
        of_steps: The starts are equals, and the last round's sums are kept as a measurement. Otherwise the first start
            is the odometry's, and yields only to one that is clearly better.
        worth: ``[B, L]``, of the surfaces beside the appearance; by default 1.
    """
    pose, surfaces = starts, chunk.surfaces().mT.contiguous()[:, :, None]
    moved = last_step = starts.new_zeros(*starts.shape[:3], 7)
    free = constant((*observable(chunk.camera), 1), pose)
    room = constant((LEVER**-2,) * 3 + (1,) * 3 + (LEVER**-2,), pose).diag()
    slacks = constant(tuple(stage.slack**2 for stage in stages), pose).view(-1, 1, 1, 1, 1, 1)
    priors = torch.linalg.inv_ex((4 * covariance[:, :, None]).addcmul(room, slacks)).inverse
    for stage, prior in zip(stages, priors, strict=True):
        position, normal, rest = reference.thinned(stage.points)[:, :, None].split([3, 3, 2], -2)
        reach = (position - starts[:, :, :1, :3, 3:]).square().sum(-2).sqrt_().div_(LEVER).add_(1)
        variance, exists = rest[..., 0, :].addcmul(reach, reach, value=stage.slack**2), rest[..., 1, :]
        listed = exists.sum(-1)
        if levels:
            textured, detail, weight = reference.texture[stage.level][:, :, None].split([3, 1, 1], -2)
            listed = listed + weight.sum((-2, -1))
        for round_ in range(stage.rounds):
            judged = round_ == stage.rounds - 1 and (stage.keep > 0 or stage is stages[-1])
            at, turned = moved_into(pose, position) / moved[..., 6:, None].exp(), pose[..., :3, :3].mT @ normal
            is_final = of_steps and judged and stage is stages[-1]
            sums = surface_sums(Surface(at, turned, variance, exists), surfaces, chunk.camera, judged, is_final)
            if levels:
                seen = appearance_sums(
                    moved_into(pose, textured), detail[..., 0, :], weight[..., 0, :], levels[stage.level]
                )
                sums = (sums if worth is None else sums.times(worth[..., None])).beside(seen)
            hessian, gradient = (sums.products[..., :7, :].to(free) * free[:, None]).split([7, 1], -1)
            step = newton_step((hessian * free).add_(prior), (prior @ moved[..., None]).add_(gradient))
            step = _hastened(step, last_step) if round_ else step
            pose, moved, last_step = rigid.retract(pose, step[..., :6]), moved + step, step
        if judged:
            score = sums.agreed / (0.7 * sums.compared + 0.3 * listed + 10 if of_steps else listed.clamp_min(30))
        if pose.shape[2] > max(stage.keep, 1) and judged:
            ranked = score
            if not of_steps:
                lead = _LEAD + _LEAD_PER_METRE * extent(rigid.between(pose[:, :, :1], pose))
                ranked = torch.cat([score[..., :1], (score - lead)[..., 1:]], -1)
            best = ranked.topk(max(stage.keep, 1)).indices
            pose, moved, step, score, *fields = (_pick(x, best) for x in (pose, moved, step, score, *sums))
            sums = Sums(*fields)
    # The gradient at the final pose, by the linear model.
    sums.products[..., :7, 7] += (sums.products[..., :7, :7] @ step[..., None].to(sums.products))[..., 0]
    return Fit(pose[:, :, 0], moved[:, :, 0, 6], Sums(*(x[:, :, 0] for x in sums)), score[:, :, 0])


def _hastened(step: Tensor, last: Tensor) -> Tensor:
    """Noise makes weak directions seem stiff, so steps along them fall short and keep their heading."""
    lengths = constant((LEVER,) * 3 + (1,) * 3 + (LEVER,), step)
    alike = torch.cosine_similarity(step * lengths, last * lengths, -1, 1e-12)
    return step.addcmul(last, alike.clamp_min_(0)[..., None], value=_HASTE)


def _pick(values: Tensor, index: Tensor) -> Tensor:
    return values.take_along_dim(index.view(*index.shape, *[1] * (values.ndim - 3)), 2)
