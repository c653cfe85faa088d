"""How far a frame is from its reference, across surfaces and in appearance.

The unknowns are a small motion of the camera in its own frame, and the log of a factor on its depth. A residual is
a row of their seven slopes and then its value, so the weighted sum of the rows' outer products, ``[..., 8, 8]``, holds
the normal equations. Vectors lie along the last axis but one, where a CPU sums them quickly.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import grid_sample, pad

from vin.geometry import Camera
from vin.geometry.robust import Cauchy
from vin.memory.learned.associate import CUES, Correspondences, Shortlist, fall, per_pixel
from vin.memory.learned.chunk import Chunk
from vin.memory.learned.texture import Level
from vin.modules.constants import constant
from vin.modules.head import Head

_LEAST_ERROR = 1e-3  # metres, of any match
_RIDGE = 1e-2  # per square metre or radian; next to no information
_NEARBY = (0.01,) * 3 + (0.03,) * 3  # radians and metres
_WRONG, _RIGHT = 0.3, 0.6  # the usual scores of wrong and of right fits
_SHIFT, _TOLERANCE = 0.25, 1.5  # pixels by which detail may be misplaced; standard deviations, of its Cauchy kernel
_WORTH = 0.6  # of a match in appearance, since neighbours share their errors
_OCCLUDED = 1.2  # times the measured depth
_MISFITS = 0.008, 0.018  # of the depth: what noise alone leaves, and beyond what the pose is more likely at fault
_PER_MISFIT = (3.0,) * 3 + (1.0,) * 3  # radians and metres by which surfaces mislead, for each unit between those
_UNHELD = (30.0,) * 6 + (1e4,)  # information that keeps a direction still when nothing else does


class Sums(NamedTuple):
    products: Tensor  # [..., 8, 8]
    agreed: Tensor  # [...], the residuals that fit, less those that contradict
    compared: Tensor  # [...], those that fell in the frame

    def loosened(self, spread: Tensor) -> Sums:
        """Given that all the residuals share an error in rotation, of so many radians."""
        return self._replace(products=self.products - self._shared(spread[..., None].expand(*spread.shape, 3)))

    def beside(self, seen: Sums) -> Sums:
        """These sums of surfaces, and those of appearance. Where the two disagree, ill-fitting surfaces give way.

        A smooth error in depth looks much like a motion, and shows only in the misfit that it leaves.
        """
        misfit = (self.products[..., 7:, 7] / (self.products[..., 6:7, 6] + 1e-9)).detach().sqrt()
        misfit = misfit.nan_to_num_(0.0).clamp_(*_MISFITS).sub_(_MISFITS[0] - 1e-6)
        whole = self.plus(seen)
        loose = (whole.products - self._shared(misfit * constant(_PER_MISFIT, misfit)))[..., :7, :]
        ridge = constant(_UNHELD, misfit).diag()
        step = torch.linalg.solve_ex(loose[..., :7] + ridge, loose[..., 7:]).result
        slopes = whole.products[..., :7]
        return whole._replace(products=torch.cat([slopes, (slopes + pad(ridge, (0, 0, 0, 1))) @ step], -1))

    def _shared(self, spreads: Tensor) -> Tensor:
        """What the products lose to an error of the first few unknowns, which all the residuals have in common."""
        count = spreads.shape[-1]
        own = self.products[..., :count, :count] + spreads.pow(-2).diag_embed()
        return self.products[..., :count] @ torch.linalg.solve_ex(own, self.products[..., :count, :]).result

    def if_right(self, score: Tensor) -> Sums:
        """With no say where the ``score`` is that of a wrong fit."""
        return self.times(((score - _WRONG) / (_RIGHT - _WRONG)).clamp(0, 1).square())

    def times(self, worth: Tensor) -> Sums:
        return self._replace(products=self.products * worth[..., None, None])

    def plus(self, other: Sums) -> Sums:
        return Sums(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))


class Surface(NamedTuple):
    """Points ``[B, L, S, M]``, for each of S starts."""

    position: Tensor  # [..., 3, M]
    normal: Tensor
    variance: Tensor
    exists: Tensor


def observable(camera: Camera) -> tuple[int, ...]:
    """1 for each of the six axes of motion that frames can show. A single row shows nothing outside its plane."""
    return (1,) * 6 if camera.height > 1 else (0, 1, 0, 1, 0, 1)


def _rows(point: Tensor, direction: Tensor, *rest: Tensor) -> Tensor:
    (x, y, z), (u, v, w) = point.unbind(-2), direction.unbind(-2)
    turning = (y * w).addcmul_(z, v, value=-1), (z * u).addcmul_(x, w, value=-1), (x * v).addcmul_(y, u, value=-1)
    return torch.stack([*turning, u, v, w, *rest], -2)


def _products(rows: Tensor, weight: Tensor) -> Tensor:
    return (rows * weight[..., None, :]) @ rows.mT


def _held_products(rows: Tensor, weight: Tensor, point: Tensor, disagreement: Tensor) -> Tensor:
    """In float64, and without what only the normals' noise holds, such as the direction along a bare corridor.

    That noise shows in the ``disagreement`` of the two normals of each match.
    """
    weight = weight.double()
    products, spurious = _products(rows.double(), weight), _products(_rows(point, disagreement).double(), weight)
    spurious = pad(spurious, (0, 1, 0, 1)) + constant((_RIDGE,) * 7, weight).diag()
    equations = products[..., :7, :]
    for _ in range(3):
        equations = equations[..., :7] @ torch.linalg.solve_ex(equations[..., :7] + spurious, equations).result
    return torch.cat([equations, products[..., 7:, :]], -2)


def surface_sums(points: Surface, surfaces: Tensor, camera: Camera, judged: bool, final: bool) -> Sums:
    """Point-to-plane residuals with hand-set weights, of reference ``points`` in the camera's frame.

    Args:
        surfaces: ``[B, L, 1, 8, H * W]``, as `Chunk.surfaces` gives it.
        judged: Count the points that agree.
        final: The sums are to be kept as a measurement.
    """
    position, normal, variance, exists = points
    pixel, inside, _ = fall(position.mT, camera[:, :, None])
    seen = surfaces.expand(-1, -1, pixel.shape[2], -1, -1).gather(4, pixel[..., None, :].expand(-1, -1, -1, 8, -1))
    point, seen_normal, rest = seen.split([3, 3, 2], -2)
    noise, measured = rest.unbind(-2)
    offset, mean_normal, valid = point - position, normal.lerp(seen_normal, 0.5), measured * exists * inside
    distance, variance = (mean_normal * offset).sum(-2), variance.addcmul(noise, noise)
    # A match must be near across the surface, not far along it, and face the same way.
    room = 6 * variance
    across = room.addcmul(distance, distance)
    nearness = room / across.add(offset.square().sum(-2), alpha=0.04)
    valid_facing = mean_normal.square().sum(-2).mul_(4).sub_(2).clamp_(0, 1).mul_(valid)
    weight = nearness.square_().mul_(valid_facing).div_(variance)
    rows = _rows(position, mean_normal, (position * mean_normal).sum(-2), distance)
    products = _held_products(rows, weight, position, normal - seen_normal) if final else _products(rows, weight)
    if not judged:
        return Sums(products, *[constant((0,), weight)] * 2)
    seen_through = valid * ((position * offset.sub(position, alpha=0.1)).sum(-2) > 0.1) * (across > 2 * room)
    return Sums(products, (room / across).square_().mul_(valid_facing).sub_(seen_through).sum(-1), valid.sum(-1))


def appearance_sums(position: Tensor, detail: Tensor, weight: Tensor, level: Level) -> Sums:
    """The reference points' ``detail`` less the frame's where they fall; ``position`` is ``[B, L, S, 3, M]``."""
    across, depth = position.split([2, 1], -2)
    k, size = level.camera.intrinsics[:, :, None, :2], constant(((level.camera.width,), (level.camera.height,)), depth)
    inverse = depth.clamp_min(0.05).reciprocal_()
    tangent, focal = across * inverse, k.diagonal(dim1=3, dim2=4)[..., None]
    grid = ((2 * k[..., 2:] + 1) / size - 1).addcmul(tangent, 2 * focal / size)
    seen = grid_sample(level.images.flatten(0, 1), grid.flatten(0, 1).mT, align_corners=False)
    shown, slope, nearest = seen.unflatten(0, position.shape[:2]).transpose(2, 3).split([1, 2, 1], -2)
    # Both margins are about a pixel wide, so that a point fades out and does not flicker.
    inside = (size / 2 - max(level.margin, 1)).addcmul(grid.abs(), size, value=-0.5).amin(-2, keepdim=True)
    inside = inside.minimum(10 * (_OCCLUDED - nearest * depth)).minimum(20 * depth - 1).clamp_(0, 1)[..., 0, :] * weight
    noise = level.noise.square()[..., None, None]
    value, variance = detail - shown[..., 0, :], slope.square().sum(-2).mul_(_SHIFT**2).add_(noise)
    slope = slope * focal * inverse
    direction = torch.cat([slope, (slope * tangent).sum(-2, keepdim=True).neg_()], -2)
    agreement = inside / value.square().div_(variance).div_(_TOLERANCE**2).add_(1)
    rows = _rows(position, direction, torch.zeros_like(value), value)
    alike = inside.addcdiv(
        inside * value.square(), detail.square().addcmul(*shown.unbind(-2) * 2).add_(noise), value=-1
    )
    return Sums(_products(rows, _WORTH * agreement / variance), alike.sum(-1), inside.sum(-1))


class Matches(NamedTuple):
    """Cells against their pixels, ``[B, L, M]``, before anything learned has a say."""

    rows: Tensor  # [B, L, 8, M]
    information: Tensor
    share: Tensor  # of a measurement
    cues: Tensor  # [B, L, M, CUES]


class Matcher(nn.Module):
    """Weighs the correspondences of cells and pixels, by a learned factor and under a learned kernel."""

    def __init__(self, learned: bool) -> None:
        super().__init__()
        self.information = Head(CUES, 2, learned)

    def forward(self, cells: Shortlist, found: Correspondences, chunk: Chunk) -> Sums:
        matches = self.plain(cells, found, chunk)
        is_picture = chunk.camera.height > 1
        weight = self.weigh(matches, is_picture)
        weight = weight * found.seen.has_normal() if is_picture else weight
        disagreement = (found.normal - found.seen.normal).detach().mT
        products = _held_products(matches.rows, weight, found.position.detach().mT, disagreement)
        return Sums(products, matches.share.sum(-1), found.valid.sum(-1))

    def weigh(self, matches: Matches, relative: bool = False) -> Tensor:
        """With ``relative`` the head only ranks a frame's matches, so that surfaces cannot outweigh its appearance."""
        factors, share = self.information(matches.cues).exp(), matches.share[..., None] + 1e-9
        if relative:
            factors = factors * (share.sum(-2, keepdim=True) / (share * factors).sum(-2, keepdim=True))
        trust, tolerance = factors.unbind(-1)
        robust = Cauchy(2.5 * tolerance)(matches.rows[..., 7, :].square() * matches.information)[1]
        return trust * robust * matches.share * matches.information

    @staticmethod
    def plain(cells: Shortlist, found: Correspondences, chunk: Chunk) -> Matches:
        # A pixel is one measurement, however many cells fall in it.
        sharing = per_pixel(found.agreement, found, chunk).gather(2, found.pixel).clamp_min(1)
        variance = (found.variance + cells.variance + _LEAST_ERROR**2).addcmul(found.slack, found.slack)
        position, normal = found.position.detach().mT, found.normal.detach().mT
        rows = _rows(position, normal, (position * normal).sum(-2), found.distance)
        return Matches(rows, variance.reciprocal(), found.agreement / sharing, found.cues)


def pose_equations(sums: Sums, camera: Camera, scale: Tensor, scale_spread: Tensor) -> tuple[Tensor, Tensor]:
    """What the residuals truly say of the pose, in float64, and the step of the log ``scale`` at that pose.

    The equations ``[..., 6, 7]`` are an information matrix, and its product with the motion that it asks for.
    """
    products, prior = sums.products.double(), scale_spread.double() ** -2
    by_scale, own = products[..., 6, :], products[..., 6, 6] + prior
    by_scale = torch.cat([by_scale[..., :7], (by_scale[..., 7] + prior * scale)[..., None]], -1) / own[..., None]
    products = products[..., :6, :] - products[..., :6, 6:7] * by_scale[..., None, :]
    axes = constant(observable(camera), products)
    information, pull = products[..., :6] * axes * axes[:, None], -products[..., 7:] * axes[:, None]
    # The residuals are linear only nearby, so a direction that is barely held asks for no more than a short way.
    wanted = torch.linalg.solve_ex(information + constant(_NEARBY, axes).pow(-2).diag(), pull).result
    return torch.cat([information, information @ wanted], -1), -by_scale[..., 7].to(scale)


def whitened(equations: Tensor) -> Tensor:
    """Six residuals ``[..., 6, 7]`` with the same ``equations``. Rounded, they still hold no direction negatively."""
    information, pull = equations.split([6, 1], -1)
    ridge = (1e-6 * information.diagonal(dim1=-2, dim2=-1) + _RIDGE).diag_embed()
    root = torch.linalg.cholesky_ex(information + ridge).L
    return torch.cat([root.mT, torch.linalg.solve_triangular(root, pull, upper=False)], -1).nan_to_num(0.0, 0.0, 0.0)
