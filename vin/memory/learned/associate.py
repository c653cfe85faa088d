"""Compares cells with the pixels that they fall in. Tracking, closure, fusing and erasing all start here."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize

from vin.geometry import Camera, PoseTW
from vin.geometry.cameras import Projection
from vin.geometry.z_buffer import find_pixels
from vin.memory.learned.chunk import Chunk, Pixels
from vin.modules.cells import maturity
from vin.modules.constants import constant
from vin.modules.table import Table, take_rows

CUES = 10
LEVER = 3.0  # metres; at this range an error in rotation counts as much as one in position
_HIDDEN = 0.5  # metres behind the measured surface, beyond a tenth of its depth
_LEAST_COSINE = 0.15
_UNLIKE = 0.6


def dot(first: Tensor, second: Tensor) -> Tensor:
    # Summing over a last axis of three is several times slower on a CPU.
    products = first * second
    return products @ constant((1, 1, 1), products)


def in_camera(position: Tensor, normal: Tensor, map_from_camera: PoseTW, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Points and normals ``[..., M, 3]`` as cameras ``[...]`` would measure them, whose depth needs a ``scale``."""
    rotation = map_from_camera.R
    position = (position - map_from_camera.t[..., None, :]) @ rotation
    return position if scale is None else position / scale[..., None, None], normal @ rotation


class Fall(NamedTuple):
    """Where points fall in their frames, ``[B, L, M]``."""

    pixel: Tensor  # some pixel, even where it is not inside
    inside: Tensor
    at: Projection


@torch.no_grad()
def fall(position: Tensor, camera: Camera) -> Fall:
    at = camera.project(position)
    pixel, _, inside = find_pixels(at, camera)
    return Fall(pixel, inside, at)


def thin_out(wanted: Tensor, limit: int | None) -> tuple[Tensor, Tensor]:
    """Indices ``[..., M]`` of the true entries of ``wanted``, evenly thinned to ``limit``, and their mask."""
    total = wanted.cumsum(-1)
    count = total[..., -1:]
    most = max(int(count.max()), 1) if limit is None else min(limit, wanted.shape[-1])  # a limit spares the wait
    slot = torch.arange(most, device=wanted.device)
    rank = slot.expand(*wanted.shape[:-1], -1) if limit is None else slot * count.clamp_min(limit) // limit
    return torch.searchsorted(total, rank + 1).clamp_max(wanted.shape[-1] - 1), slot < count


@torch.no_grad()
def within_reach(cells: Table, chunk: Chunk, map_from_camera: PoseTW) -> Tensor:
    """The cells ``[B, N]`` in a ball that holds all that the frames could shortlist, or put a new cell beside."""
    centre, ranges = map_from_camera.t[:, -1:], chunk.pixels().point.norm(dim=-1).amax(2)
    reach = (1.2 * ranges + 2 * _HIDDEN + (map_from_camera.t - centre).norm(dim=-1)) * chunk.mask
    return (cells["position"] - centre).norm(dim=-1) < reach.amax(1, keepdim=True) + 2 * cells["size"]


class Shortlist(NamedTuple):
    """The cells that each frame may see, ``[B, L, M]``."""

    row: Tensor  # in the table of cells
    mask: Tensor
    position: Tensor
    normal: Tensor  # of unit length
    features: Tensor
    curvature: Tensor
    size: Tensor
    variance: Tensor
    history: Tensor  # [..., 2], cues from its weight and the rays that passed through it


def shortlist(cells: Table, chunk: Chunk, map_from_camera: PoseTW, limit: int | None = None) -> Shortlist:
    """Up to ``limit`` cells per frame that are in its view and not well behind what it measured."""
    with torch.no_grad():
        local = (cells["position"][:, None] - map_from_camera.t[:, :, None]) @ map_from_camera.R
        pixel, inside, (*_, depth) = fall(local, chunk.camera)
        visible = inside & cells.mask[:, None]
        # Alignment has no use for guessed depth.
        measured = (chunk.depth if limit is None else chunk.depth * (chunk.nearest > 0)).gather(2, pixel)
        index, mask = thin_out(visible & (measured > 0) & (depth < 1.1 * measured + _HIDDEN), limit)
    weight = cells["weight"].detach().where(cells.mask, 1.0)
    scalars = [cells["size"].where(cells.mask, 1.0), 1 / cells["precision"].where(cells.mask, 1.0)]
    scalars += [maturity(weight), (cells["free"].detach() / weight.clamp_max(4)).clamp_max(2)]
    parts = [
        cells["position"],
        normalize(cells["normal"], dim=-1, eps=1e-6),
        cells["features"],
        cells["curvature"],
        torch.stack(scalars, -1),
    ]
    listed = take_rows(torch.cat(parts, -1), index)
    position, normal, features, curvature, rest = listed.split([part.shape[-1] for part in parts], -1)
    return Shortlist(index, mask, position, normal, features, curvature, rest[..., 0], rest[..., 1], rest[..., 2:])


@dataclass(frozen=True, eq=False)
class Correspondences:
    """Each shortlisted cell against its pixel, ``[B, L, M]``."""

    position: Tensor  # [..., 3], of the cell in the camera's frame
    normal: Tensor
    pixel: Tensor
    seen: Pixels
    valid: Tensor  # in the image, on a pixel with depth
    distance: Tensor  # from the cell to the measured surface, along the normal
    gap: Tensor  # the same along the ray
    facing: Tensor  # the cosine at which the ray meets the cell
    variance: Tensor  # of the measurement's part in that distance
    slack: Tensor  # metres allowed for an error in the pose
    agreement: Tensor  # in [0, 1]: that the pixel shows this cell's surface
    beside: Tensor  # the pixel's point lies further along the surface than this cell reaches
    passed: Tensor  # how far the nearest rays went on beyond the cell, in tolerances
    unlike: Tensor  # the distance between the two's features
    cues: Tensor  # [..., CUES]

    def conflict(self, among: Tensor | bool = True) -> Tensor:
        """Of the cells that each frame shows, the share that it sees through or that look different, ``[B, L]``."""
        through, matched = (self.passed > 1) & among, (self.agreement > 0.5) & among
        return (through | matched & (self.unlike > _UNLIKE)).sum(-1) / (through | matched).sum(-1).clamp_min(1)


def associate(
    cells: Shortlist, chunk: Chunk, map_from_camera: PoseTW, slack: float = 0.0, scale: Tensor | None = None
) -> Correspondences:
    """Look each cell up in its frame, allowing for a pose that is ``slack`` metres and a third as many radians off.

    ``scale`` ``[B, L]`` is the factor that would make each frame's depth true.
    """
    camera = chunk.camera
    position, normal = in_camera(cells.position, cells.normal, map_from_camera, scale)
    pixel, inside, (column, row, depth) = fall(position, camera)
    seen = chunk.pixels(pixel)
    offset = seen.point - position
    # With the mean of the two normals the distance is zero on any circle, and not on planes alone.
    distance = dot(normal + seen.normal, offset) / 2
    with torch.no_grad():
        valid, aside = cells.mask & inside & (seen.depth > 0), column - column.round()
        off_centre = aside.hypot(row - row.round())
        facing = dot(normal, position).mul_(dot(position, position).add_(1e-12).rsqrt_()).neg_()
        cosine, bend = facing.clamp_min(_LEAST_COSINE), dot(normal, seen.normal).mul_(-2).add_(2).clamp_min_(0)
        gap, beside_gap = seen.depth - depth, seen.to_right.where(aside > 0, seen.to_left) - depth
        stretch, squared, noise = seen.footprint / cosine, distance.square(), seen.noise.square()
        along = dot(offset, offset).sub_(squared).sub_(noise, alpha=9).maximum((off_centre * stretch).square_())
        twist = (0.04 * bend).add_(seen.detail < seen.footprint, alpha=0.003).add_(1e-4)  # worst at outlines
        across = noise * cosine.clamp_min(0.3).square_()
        variance = across.addcmul(twist, along)
        leeway = depth.clamp_min(0).mul_(slack / LEVER).add_(slack)
        slop = cells.variance.addcmul(cells.size, cells.size, value=1 / 16).addcmul_(leeway, leeway)
        margin = (noise + slop).sqrt_().mul_(3)
        allowed = margin.add(stretch, alpha=0.7).addcdiv_(leeway, cosine)
        gaps = torch.stack([gap, beside_gap], -1).div_(allowed[..., None])
        misfit = gaps[..., 0].square().addcdiv_(squared, across.add_(slop), value=1 / 9)
        agreement = (valid & (facing > -0.1) & (bend < 2)) / misfit.square_().square_().add_(1)
        passed = (seen.nearest - depth).minimum(beside_gap).minimum(dot(seen.normal, offset).abs_().mul_(2))
        passed = passed.div_(margin.add_(seen.depth, alpha=0.01)).mul_(valid)
        beside = gap.abs() > (0.4 * cells.size).add_(seen.noise, alpha=3)
        unlike = (seen.features - cells.features).norm(dim=-1).clamp_max_(3)
        sizes = (seen.noise / seen.footprint).log_().div_(2), (seen.footprint / cells.size).log_()
        cues = torch.stack([*sizes, facing, bend.sqrt_(), unlike], -1)
        packed_cues = torch.cat([cues, gaps.asinh_(), 2 * off_centre[..., None], cells.history], -1)
    geometry = position, normal, pixel, seen, valid, distance, gap, facing
    return Correspondences(*geometry, variance, leeway, agreement, beside, passed, unlike, packed_cues)


def per_pixel(values: Tensor, found: Correspondences, chunk: Chunk) -> Tensor:
    """Sum ``values`` ``[B, L, M]`` over the cells in each pixel, ``[B, L, H * W]``."""
    return values.new_zeros(chunk.depth.shape).scatter_add(2, found.pixel, values)


@torch.no_grad()
def support(found: Correspondences, chunk: Chunk) -> Tensor:
    """The share of each frame's view that the cells account for, ``[B, L]``.

    It is counted in patches, since a shortlist may hold far fewer cells than the frame has pixels.
    """
    height, width = chunk.camera.height, chunk.camera.width
    patches = (1, min(width, 32)) if height == 1 else (min(height, 6), min(width, 8))
    through = (found.passed > 1).to(found.agreement)
    images = [per_pixel(found.agreement - through, found, chunk), (chunk.nearest > 0).to(through)]
    net, known = adaptive_avg_pool2d(torch.stack(images, 2).view(-1, 2, height, width), patches).flatten(2).unbind(1)
    explained, known = net * (height * width / net.shape[1]) > 0.5, known > 0.25
    return ((explained & known).sum(1) / known.sum(1).clamp_min(1)).view(chunk.mask.shape)
