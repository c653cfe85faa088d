"""Each cell's surface as ``k |x|^2 / 2 + l . x + c = 0``. Unlike a centre, ``(k, l, c)`` can be averaged.

A splat is wider than its surface, and has the depth of its nearest points. The mean of their spheres says whether the
ray really meets the surface, and where.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from vin.geometry import Camera, PoseTW
from vin.memory.learned.associate import dot
from vin.modules.cells import maturity, view_harmonics
from vin.modules.directions import familiarity
from vin.modules.surface import pixel_angle
from vin.modules.table import Table

CUES = 9
_COEFFICIENTS = 5
_POOLED_DEPTH = 0.15  # metres within which neighbouring samples are taken to show one surface


class Meeting(NamedTuple):
    """Of each pixel's ray with its mean sphere, ``[B, Q, H, W]``."""

    depth: Tensor
    hit: Tensor  # in [0, 1]
    cues: Tensor  # [B, Q, CUES, H, W], on how far to trust it


def describe(cells: Table) -> Tensor:
    """What to splat for `meet`, ``[B, N, .]``."""
    position, curvature, normal = cells["position"], cells["curvature"], normalize(cells["normal"], dim=-1, eps=1e-6)
    linear = normal - curvature * position
    rest = torch.stack([-dot(normal + linear, position) / 2, maturity(cells["weight"].where(cells.mask, 1.0))], -1)
    return torch.cat([curvature, linear, rest, cells["moments"]], -1)


def weigh(described: Tensor, cells: Table) -> Tensor:
    """What to splat for `pool`. The cells at an outline were seen least, and yet would decide where it lies."""
    trust = (cells["weight"].detach().where(cells.mask, 1.0)[..., None] / 16).square()
    return torch.cat([trust, trust * described[..., :_COEFFICIENTS], described[..., _COEFFICIENTS:]], -1)


def pool(weighed: Tensor, depth: Tensor, reach: int) -> Tensor:
    """What `meet` takes, with each sample's sphere from the well-seen cells within ``reach`` samples along its row."""
    spheres, rest = weighed.split([1 + _COEFFICIENTS, weighed.shape[-1] - 1 - _COEFFICIENTS], -1)
    depth = depth.detach()[..., None]
    around, depths = (pad(x, (0, 0, reach, reach)).unfold(-2, 2 * reach + 1, 1) for x in (spheres, depth))
    alike = ((depths - depth[..., None]) / _POOLED_DEPTH).square().clamp_max(40).neg().exp()
    trust, summed = (around * alike).sum(-1).split([1, _COEFFICIENTS], -1)
    return torch.cat([summed / trust.clamp_min(1e-9), rest], -1)


def meet(described: Tensor, depth: Tensor, map_from_target: PoseTW, camera: Camera, lmax: int) -> Meeting:
    """From each pixel's mean of what `describe` gave, ``[B, Q, H, W, .]``, and the splat's ``depth``."""
    at_pixels = map_from_target[:, :, None, None]
    curvature, linear, constant, weight, moments = described.split([1, 3, 1, 1, described.shape[-1] - 6], -1)
    ray = at_pixels.rotate(camera.unproject(torch.ones_like(depth)))
    length = ray.norm(dim=-1)
    point, ray = at_pixels.t + ray * depth[..., None], ray / length[..., None]
    normal, curvature = linear + curvature * point, curvature[..., 0]
    above, facing = dot(normal + linear, point) / 2 + constant[..., 0], -dot(normal, ray)
    squared_cosine = facing.square() - 2 * curvature * above  # of incidence; negative where the ray misses
    slope = facing + (squared_cosine.clamp_min(0) + 1e-4).sqrt()
    slide = (2 * above * slope / (slope.square() + 0.012) / (depth * length)).clamp(-0.3, 0.3)
    pixel = depth * pixel_angle(camera, depth)
    inside = squared_cosine / (2 * curvature.abs() * pixel + 1e-3)  # samples from the outline

    usual = familiarity(pad(moments, (1, 0), value=1.0), view_harmonics(-ray.detach(), lmax))
    sideways, axis = dot(torch.linalg.cross(ray, normal), at_pixels.R[..., 1]), at_pixels.R[..., 2]
    cues = [facing, sideways, -dot(normal, axis), torch.asinh(curvature) / 2, 10 * slide]
    hit = (16 * inside.detach()).sigmoid()
    cues += [4 * hit - 2, (inside / 2).tanh(), weight[..., 0], 4 * (1 - usual)]
    return Meeting(depth * (1 + slide), hit, torch.stack(cues, 2).clamp(-4, 4))
