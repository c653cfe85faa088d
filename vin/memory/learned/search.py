"""Search: a few light rounds of matching bring each frame near enough to the map for its matches to be weighed."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.geometry import PoseTW
from vin.memory.learned.chunk import Chunk, nudge
from vin.memory.learned.odometry import extent
from vin.memory.learned.sensors import sensor_of
from vin.memory.learned.sighting import LEVER, Shortlist, dot, fall, in_camera, jacobian

_LEAD, _LEAD_PER_METRE = 0.03, 0.1  # shares of the cells by which another start must fit better than the odometry's
_EVERY = 2  # of so many shortlisted cells, one is used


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
    starts = pad(pivot - origin[:, None], (1, 0), value=1.0)[:, :, None] * pivot.new_tensor(sensor.starts)
    if sensor.scales:
        starts, covariance = pad(starts, (0, 1)), pad(covariance, (0, 1, 0, 1))
        covariance[..., 4, 4] = wobble[:, None].square()
    slack = pivot.new_tensor(sensor.slacks).square().view(-1, 1, 1, 1, 1)
    room = pivot.new_tensor([LEVER**-2, 1, 1, 1, LEVER**-2][: starts.shape[3]]).diag()
    priors = torch.linalg.inv_ex((4 * covariance[:, :, None]).addcmul(room, slack[..., None])).inverse
    reach = (cells.position - pivot[:, :, None]).norm(dim=-1).div_(LEVER).add_(1).square_()
    leeways = cells.variance.addcmul(cells.size, cells.size, value=0.01)[:, :, None].addcmul(slack, reach[:, :, None])
    slope, position, normal, mask = (
        x[:, :, None] for x in (jacobian(cells, pivot, sensor.scales), cells.position, cells.normal, cells.mask)
    )
    surfaces, guess, fit = chunk.surfaces(), guess[:, :, None], starts

    for leeway, prior in zip(leeways, priors, strict=True):
        scale = fit[..., 4].exp() if sensor.scales else None
        at, facing = in_camera(position, normal, nudge(guess, fit[..., :4]), scale)
        pixel, inside, _ = fall(at.flatten(2, 3), chunk.camera)
        seen = surfaces.gather(2, pixel[..., None].expand(-1, -1, -1, 8)).view(*at.shape[:4], 8)
        point, seen_normal, rest = seen.split([3, 3, 2], -1)
        noise, measured = rest.unbind(-1)
        offset, both, valid = point - at, facing + seen_normal, measured * (mask & inside.view_as(noise))
        distance, variance = dot(both, offset).div_(2), leeway.addcmul(noise, noise)
        # A match must be near across the surface, not far along it, and face the same way.
        room_left = 6 * variance
        nearness = room_left / room_left.addcmul(distance, distance).add_(dot(offset, offset), alpha=0.04)
        agreement = dot(both, both).sub_(2).clamp_(0, 1).mul_(valid).mul_(nearness.square_())
        pulled = (slope * (agreement / variance)[..., None]).mT
        gradient = (pulled @ distance[..., None]).add_(prior @ (fit - starts)[..., None])
        fit = fit - torch.linalg.solve_ex((pulled @ slope).add_(prior), gradient).result[..., 0]

    if len(sensor.starts) > 1:
        seen_through = valid * (dot(at, offset - 0.1 * at) > 0.1)
        score = (agreement - seen_through).sum(-1) / mask.sum(-1).clamp_min(30)
        score[..., 1:] -= _LEAD + _LEAD_PER_METRE * extent((fit[:, :, 1:] - fit[:, :, :1])[..., :4])
        fit = fit.take_along_dim(score.argmax(2)[..., None, None], 2)
    return Found(fit[:, :, 0, :4], fit[:, :, 0, 4] if sensor.scales else None)
