"""Stored tokens as a target camera would see them, and the frames that cover its view."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from vin.geometry import Camera, PoseTW

_NEAR = 0.05  # metres
_HIDDEN = 0.3  # the log of how much further than the nearest token a visible one may be
_STILL_WANTED = 0.2  # of a cell that a retrieved frame covers in full, so that second views of it count a little


class Projected(NamedTuple):
    """Each field is ``[B, Q, frames, tokens]``, with a last axis where one is given."""

    pixel: Tensor  # [..., 2], the column and row on the target's grid of tokens
    cell: Tensor  # the index of the nearest cell of that grid; one past the last if it is out of view
    usable: Tensor  # it exists, and is ahead of the camera
    log_depth: Tensor
    behind: Tensor  # the log of its depth over that of the nearest token in its cell
    ray: Tensor  # [..., 3], the direction from the target
    source_ray: Tensor  # [..., 3], the direction from the camera that saw it, in the target's frame
    log_zoom: Tensor  # the log of how much larger it looks now


def project_tokens(points: Tensor, target_from_source: PoseTW, mask: Tensor, camera: Camera) -> Projected:
    """Project ``points`` ``[B, Q or 1, frames, tokens, 3]``, given their frames' poses and mask ``[B, Q, frames]``."""
    pose, cells = target_from_source.to(points.dtype)[..., None], camera.width * camera.height
    from_source = pose.rotate(points)
    moved = from_source + pose.t
    column, row, depth = (x.view(moved.shape[:-1]) for x in camera.project(moved.flatten(2, 3)))
    column, row = column.clamp(-camera.width, 2 * camera.width), row.clamp(-camera.height, 2 * camera.height)
    usable, across, down = mask[..., None] & (depth > _NEAR), column.round().long(), row.round().long()
    inside = usable & (across >= 0) & (across < camera.width) & (down >= 0) & (down < camera.height)
    cell, log_depth = (down * camera.width + across).where(inside, cells), depth.clamp_min(_NEAR).log()
    nearest = log_depth.new_full((*cell.shape[:2], cells + 1), torch.inf)
    nearest = nearest.scatter_reduce(2, cell.flatten(2), log_depth.flatten(2), "amin")
    behind = (log_depth - nearest.gather(2, cell.flatten(2)).view_as(cell)).where(inside, 0)
    then, now = (x.norm(dim=-1).clamp_min(_NEAR) for x in (from_source, moved))
    ray, source_ray = (functional.normalize(x, dim=-1) for x in (moved, from_source))
    pixel = torch.stack([column, row], -1)
    return Projected(pixel, cell, usable, log_depth, behind, ray, source_ray, (then / now).log())


def retrieve_by_overlap(seen: Projected, cells: int, allowed: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Indices and a mask ``[B, Q, count]`` of frames, each adding most to the view that those before it cover.

    A frame covers a cell as far as it has unoccluded tokens there that it saw from a similar direction.
    """
    alike = ((1 + (seen.ray * seen.source_ray).sum(-1)) / 2).square() * (seen.behind < _HIDDEN)
    # Crowded tokens, from a frame that was closer, count as one.
    worth = alike * (2 * seen.log_zoom).exp().clamp_max(1)
    cover = worth.new_zeros(*allowed.shape, cells + 1).scatter_add(3, seen.cell, worth)[..., :cells].clamp_max(1)
    wanted = torch.ones_like(cover[:, :, :1])
    recency = 1e-3 * allowed.cumsum(2) / allowed.sum(2, keepdim=True).clamp_min(1)  # settles ties
    chosen, exists = [], []
    for _ in range(count):
        best = ((cover * wanted).sum(3) + recency).where(allowed, -1).argmax(2, keepdim=True)
        chosen.append(best)
        exists.append(allowed.gather(2, best))
        allowed = allowed.scatter(2, best, False)
        wanted = wanted * (1 - (1 - _STILL_WANTED) * cover.take_along_dim(best[..., None], 2))
    return torch.cat(chosen, 2), torch.cat(exists, 2)
