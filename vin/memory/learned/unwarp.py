"""Undoes the smooth errors of a depth network, by making the frames of a chunk agree in shape and in brightness.

A frame's unknowns are the log of a factor on its depth, at a few knots between which it is interpolated, and a small
turn and shift. Those are only there so that an error in the poses is not blamed on the depth.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from vin.geometry import Camera, PinholeCamera, PoseTW
from vin.memory.learned.associate import dot, fall
from vin.memory.learned.chunk import Chunk
from vin.modules.surface import pixel_angle
from vin.modules.table import take_rows

LEFT_OVER = 0.3  # about this share of a warp stays
_KNOTS, _SAMPLES = 5, 16  # along each side of a frame
_SLACKS = (0.06, 0.025, 0.012, 0.008)  # of the depth, by which two frames may disagree in each round
_SCALE, _WARP, _SMOOTH = 0.05, 0.025, 0.6  # the prior: two spreads, and the share of the frame over which warps hold
_FIRST_MOVE, _LEAST_MOVE = 0.01, 0.001  # metres, and thirds of a radian
_WORTH = 0.2  # of a match in shape, since neighbours share their errors
_NOISE, _SHIFT = 0.03, 0.25  # of brightness, and in pixels of where it was seen


class _Pixels(NamedTuple):
    point: Tensor
    normal: Tensor
    noise: Tensor
    measured: Tensor
    slope: Tensor  # of the brightness
    brightness: Tensor
    basis: Tensor  # each knot's share

    @classmethod
    def of(cls, packed: Tensor) -> "_Pixels":
        return cls(*packed.split([3, 3, 1, 1, 3, 1, _KNOTS**2], -1))


@torch.no_grad()
def unwarp(chunk: Chunk, map_from_camera: PoseTW, colours: int) -> Tensor:
    """The factor ``[B, L, H * W]`` on each pixel's depth; ``colours`` is how many leading features are colours."""
    (batch, length), camera, seen = chunk.mask.shape, chunk.camera, chunk.pixels()
    basis = _basis(camera.height, camera.width, seen.depth)
    slopes = _brightness_slopes(chunk, colours) if colours else torch.zeros_like(seen.point)
    brightness = seen.features[..., :colours].sum(-1, keepdim=True) / max(colours, 1)
    pixels = torch.cat([chunk.surfaces(), slopes, brightness, basis.expand(batch, length, -1, -1)], -1)
    spots = (torch.arange(_SAMPLES, device=basis.device) + 0.5) / _SAMPLES
    sampled = (spots * camera.height).long()[:, None] * camera.width + (spots * camera.width).long()
    samples = _Pixels.of(pixels[:, None, :, sampled.flatten()])

    knots, moves = basis.new_zeros(batch, length, _KNOTS**2), basis.new_zeros(batch, length, 6)
    spread, smooth = moves.new_full((batch, 6), _FIRST_MOVE), pad(_prior(basis), (0, 6, 0, 6))
    for slack in _SLACKS:
        hessian, gradient = _equations(samples, pixels, camera, map_from_camera, knots, moves, slack)
        prior = smooth + pad(spread.pow(-2), (_KNOTS**2, 0)).diag_embed()
        unknowns = torch.cat([knots, moves], -1)
        hessian.diagonal(dim1=1, dim2=3).add_(prior[..., None])
        step = torch.linalg.solve_ex(hessian.flatten(3).flatten(1, 2), (gradient + unknowns @ prior).flatten(1)).result
        knots, moves = (unknowns - step.view_as(unknowns).nan_to_num(0.0)).split([_KNOTS**2, 6], -1)
        spread = (2 * moves.square().sum(1) / chunk.mask.sum(1, keepdim=True).clamp_min(1) + _LEAST_MOVE**2).sqrt()
    return (knots.clamp(-0.3, 0.3) @ basis.T).exp()


def _equations(
    own: _Pixels, pixels: Tensor, camera: Camera, poses: PoseTW, knots: Tensor, moves: Tensor, slack: float
) -> tuple[Tensor, Tensor]:
    """Normal equations ``[B, L, K, L, K]`` and ``[B, L, K]``, from the samples of each frame in each other one.

    Matches are ``[B, L, L, M]``: by the frame that they are seen in, then the frame that they come from.
    """
    turn, shift = moves.split(3, -1)
    eye = torch.eye(3, dtype=turn.dtype, device=turn.device)
    moved = poses @ PoseTW.from_Rt(eye + torch.linalg.cross(eye[None, None], turn[:, :, None] / 3), shift)
    motion = moved.inverse()[:, :, None] @ moved[:, None]
    point = own.point * (own.basis @ knots[:, None, :, :, None]).exp()
    at = point @ motion.R.mT + motion.t[..., None, :]
    pixel, inside, _ = fall(at.flatten(2, 3), camera)
    met = _Pixels.of(take_rows(pixels.flatten(0, 1), pixel.flatten(0, 1)).view(*at.shape[:4], -1))
    factor = (met.basis @ knots[:, :, None, :, None]).exp()
    there, slope, depth = met.point * factor, met.slope / factor, at[..., 2].clamp_min(0.05)

    others = ~torch.eye(at.shape[1], dtype=torch.bool, device=at.device)[..., None]
    valid = inside.view_as(depth) * others * (own.measured * met.measured)[..., 0]
    valid = valid / (1 + ((there[..., 2] / depth - 1) / (3 * slack + 0.03)).square().square())
    shown, stored = met.brightness[..., 0], own.brightness[..., 0]
    totals = [(x * valid).sum(-1, keepdim=True) + 1e-3 for x in (shown, stored)]
    distance = dot(met.normal, at - there)
    blur = (_SHIFT * pixel_angle(camera, depth)).square() + (slack / 3) ** 2
    in_shape = slack**2 * (0.2 * depth.square() + dot(met.normal, at).square())
    in_brightness = _NOISE**2 + blur * dot(slope, slope) * depth.square()
    difference = shown + dot(slope, at) - stored * totals[0] / totals[1]

    def rows(value: Tensor, direction: Tensor, variance: Tensor, worth: float, share: Tensor | float) -> Tensor:
        """The whitened slopes by both frames' unknowns, the second negated, and then the value."""
        back = direction @ motion.R
        by_own = (dot(back, point) - share)[..., None] * own.basis, torch.linalg.cross(point, back) / 3, back
        by_met = (dot(direction, there) + share)[..., None] * met.basis, torch.linalg.cross(at, direction) / 3
        weight = (worth * valid / (variance + value.square() / 2)).sqrt()
        return torch.cat([*by_own, *by_met, direction, value[..., None]], -1) * weight[..., None]

    # A distance counts as a share of the depth, or shrinking the scene would seem to mend it.
    kinds = rows(distance, met.normal, in_shape, _WORTH, distance / 2), rows(difference, slope, in_brightness, 1, 0)
    stacked = torch.cat(kinds, 3)
    size, products = stacked.shape[4] // 2, stacked.mT @ stacked
    first, second = slice(size), slice(size, -1)
    between = -products[..., second, first].transpose(2, 3)
    hessian = between + between.permute(0, 3, 4, 1, 2)
    within = products[..., first, first].sum(1) + products[..., second, second].sum(2)
    hessian.diagonal(dim1=1, dim2=3).add_(within.movedim(1, -1))
    return hessian, products[..., first, -1].sum(1) - products[..., second, -1].sum(2)


def _brightness_slopes(chunk: Chunk, channels: int) -> Tensor:
    """Each pixel's change in brightness per metre that a point moves in the camera's frame, ``[B, L, H * W, 3]``."""
    assert isinstance(chunk.camera, PinholeCamera)
    seen, focal = chunk.pixels(), chunk.camera.intrinsics.diagonal(dim1=-2, dim2=-1)[:, :, None, :2]
    image = seen.features[..., :channels].mean(-1).flatten(0, 1).unflatten(1, (chunk.camera.height, -1))
    image = pad(image, (1, 1, 1, 1), "replicate")
    steps = image[:, 1:-1, 2:] - image[:, 1:-1, :-2], image[:, 2:, 1:-1] - image[:, :-2, 1:-1]
    across, depth = seen.point.split([2, 1], -1)
    slope = torch.stack(steps, -1).view_as(across) * focal / (2 * depth)
    return torch.cat([slope, -(slope * across).sum(-1, keepdim=True) / depth], -1)


def _basis(height: int, width: int, like: Tensor) -> Tensor:
    """Each knot's share in each pixel, ``[H * W, K]``."""
    knots = torch.eye(_KNOTS**2, dtype=like.dtype, device=like.device).view(1, -1, _KNOTS, _KNOTS)
    return interpolate(knots, (height, width), mode="bilinear", align_corners=True).flatten(2)[0].T


def _prior(like: Tensor) -> Tensor:
    """The information ``[K, K]`` of one frame's knots."""
    side = torch.linspace(0, 1, _KNOTS, dtype=like.dtype, device=like.device)
    places = torch.cartesian_prod(side, side)
    return torch.linalg.inv_ex(_SCALE**2 + _WARP**2 * (-torch.cdist(places, places) / _SMOOTH).exp()).inverse
