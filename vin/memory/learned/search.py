"""Search: a few light rounds of matching bring each frame near enough to the map for its matches to be weighed."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.geometry import PoseTW
from vin.memory.learned.chunk import Chunk
from vin.memory.learned.odometry import extent
from vin.memory.learned.sensors import sensor_of
from vin.memory.learned.sighting import LEVER, Shortlist, fall, jacobian
from vin.modules.constants import constant

_LEAD, _LEAD_PER_METRE = 0.03, 0.1  # shares of the cells by which another start must fit better than the odometry's
_EVERY = 2  # of so many shortlisted cells, one is used
# The inverse of a turn about z is the sum of these, times 1, its cosine and its sine.
_TURNED_BACK = (
    ((0, 0, 0), (0, 0, 0), (0, 0, 1)),
    ((1, 0, 0), (0, 1, 0), (0, 0, 0)),
    ((0, 1, 0), (-1, 0, 0), (0, 0, 0)),
)


class Found(NamedTuple):
    fit: Tensor  # [B, L, 4], the turn and shift of each camera
    scale: Tensor | None  # [B, L], the log of the factor on its depth


@torch.no_grad()
def search(cells: Shortlist, chunk: Chunk, guess: PoseTW, origin: Tensor, covariance: Tensor, wobble: Tensor) -> Found:
    """Fit each frame from each of its sensor's starts, and keep the odometry's unless another is clearly better.

    Args:
        origin: ``[B, 3]``, the committed camera's position.
        covariance: ``[B, L, 4, 4]``, of the error of ``guess``.
        wobble: ``[B]``, the spread of the log of a frame's depth scale.
    """
    sensor, cells, pivot = sensor_of(chunk.camera), Shortlist(*(x[:, :, ::_EVERY] for x in cells)), guess.t
    starts = pad(pivot - origin[:, None], (1, 0), value=1.0)[:, :, None] * constant(sensor.starts, pivot)
    if sensor.scales:
        starts, covariance = pad(starts, (0, 1)), pad(covariance, (0, 1, 0, 1))
        covariance[..., 4, 4] = wobble[:, None].square()
    slack = constant(sensor.slacks, pivot).square().view(-1, 1, 1, 1, 1)
    room = constant((LEVER**-2, 1, 1, 1, LEVER**-2)[: starts.shape[3]], pivot).diag()
    priors = torch.linalg.inv_ex((4 * covariance[:, :, None]).addcmul(room, slack[..., None])).inverse
    reach = (cells.position - pivot[:, :, None]).norm(dim=-1).div_(LEVER).add_(1).square_()
    leeways = cells.variance.addcmul(cells.size, cells.size, value=0.01)[:, :, None].addcmul(slack, reach[:, :, None])
    # Vectors lie along the last axis but one, ``[B, L, starts, 3, M]``, where a CPU sums them quickly.
    slope = jacobian(cells, pivot, sensor.scales)
    arm, normal, surfaces, by_row = (
        x.mT.contiguous()[:, :, None]
        for x in (cells.position - pivot[:, :, None], cells.normal, chunk.surfaces(), slope)
    )
    surfaces, mask, fit = surfaces.expand(-1, -1, starts.shape[2], -1, -1), cells.mask[:, :, None], starts
    rotations = (guess.R.mT[:, :, None] @ constant(_TURNED_BACK, pivot)).flatten(3)
    rates, phases = constant(((0, 1, 1), (math.pi / 2, math.pi / 2, 0)), pivot)

    for leeway, prior in zip(leeways, priors, strict=True):
        yaw, shift, scale = fit[..., None].split([1, 3, sensor.scales], -2)
        rotation = (phases.addcmul(yaw[..., 0], rates).sin_() @ rotations).unflatten(-1, (3, 3))
        at = rotation @ (arm - shift)
        at = at / scale.exp() if sensor.scales else at
        pixel, inside, _ = fall(at.transpose(2, 3).flatten(3).mT, chunk.camera)
        seen = surfaces.gather(4, pixel.view(*at.shape[:3], 1, -1).expand(-1, -1, -1, 8, -1))
        point, seen_normal, rest = seen.split([3, 3, 2], -2)
        noise, measured = rest.unbind(-2)
        offset, both = point - at, (rotation @ normal).add_(seen_normal)
        valid = measured * (mask & inside.view_as(noise))
        distance, variance = (both * offset).sum(-2).div_(2), leeway.addcmul(noise, noise)
        # A match must be near across the surface, not far along it, and face the same way.
        room_left = 6 * variance
        nearness = room_left / room_left.addcmul(distance, distance).add_(offset.square().sum(-2), alpha=0.04)
        agreement = both.square_().sum(-2).sub_(2).clamp_(0, 1).mul_(valid).mul_(nearness.square_())
        pulled = by_row * (agreement / variance)[..., None, :]
        gradient = (pulled * distance[..., None, :]).sum(-1) + (prior * (fit - starts)[..., None, :]).sum(-1)
        hessian = (pulled.flatten(2, 3) @ slope).unflatten(2, fit.shape[2:]).add_(prior)
        fit = fit - torch.linalg.solve_ex(hessian, gradient).result

    if len(sensor.starts) > 1:
        seen_through = valid * ((at * offset.sub(at, alpha=0.1)).sum(-2) > 0.1)
        score = (agreement - seen_through).sum(-1) / mask.sum(-1).clamp_min(30)
        score[..., 1:] -= _LEAD + _LEAD_PER_METRE * extent((fit[:, :, 1:] - fit[:, :, :1])[..., :4])
        fit = fit.take_along_dim(score.argmax(2)[..., None, None], 2)
    return Found(fit[:, :, 0, :4], fit[:, :, 0, 4] if sensor.scales else None)
