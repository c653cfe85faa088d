"""From a depth image to the surface at each pixel: its normal, its curvature, and how noisy its depth is."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from vin.geometry import AngularCamera, Camera
from vin.modules.unet import fill_holes

_REACH = 3  # pixels to each side; `_tangent` has a weight for each
_STEEPEST = 6.0  # depth steps beyond this many pixel widths are edges, unless the next step is alike
_LEAST_NOISE = 2e-4  # metres
_GUESS_NOISE = 0.1  # of the depth


class Surface(NamedTuple):
    """Images ``[B, T, H, W]``."""

    depth: Tensor
    noise: Tensor  # the standard deviation of the depth, metres
    normal: Tensor  # [..., 3], in the camera's frame and facing it
    curvature: Tensor  # along the rows, per metre, positive where convex; 0 where noise hides it


def pixel_angle(camera: Camera, like: Tensor) -> Tensor:
    """Radians per pixel of cameras ``[B, T]``, shaped to broadcast with ``like`` ``[B, T, ...]``."""
    if isinstance(camera, AngularCamera):
        return like.new_full((), 1 / camera.focal)
    return (1 / camera.intrinsics[..., 0, 0].abs()).to(like).view(*like.shape[:2], *[1] * (like.ndim - 2))


def median(values: Tensor) -> Tensor:
    """Along the last axis, of those that are not NaN; 0 if all are."""
    if values.is_cuda and torch.are_deterministic_algorithms_enabled():  # which refuse the quicker way
        return values.nanquantile(0.5, -1, interpolation="lower").nan_to_num(0.0)
    return values.nanmedian(-1).values.nan_to_num(0.0)


def relative_noise(depth: Tensor, camera: Camera) -> Tensor:
    """Each frame's depth noise over its depth, ``[B, T]``, from how far a typical pixel leaves its neighbours' line."""
    left, middle, right = depth[..., :-2], depth[..., 1:-1], depth[..., 2:]
    if middle.numel() == 0:
        return depth.new_zeros(depth.shape[:2])
    # On a plane inverse depth is linear in a pinhole's columns, and a cosine of an angular camera's.
    expected = 2 * math.cos(1 / camera.focal) if isinstance(camera, AngularCamera) else 2
    bend = (middle / left + middle / right - expected).abs().masked_fill(left * middle * right == 0, torch.nan)
    return median(bend.flatten(2)) / (0.6745 * 6**0.5)


def noisiness(noise: Tensor, pixel: Tensor) -> Tensor:
    """From 0 for depth that is clean beside the width of a ``pixel``, to 1."""
    return noise.square() / (noise.square() + (0.1 * pixel).square())


def ray_frame(points: Tensor) -> Tensor:
    """Unit vectors ``[..., 3, 3]`` across, down and along the ray to each of the camera-frame ``points``."""
    ray = normalize(points, dim=-1)
    across = normalize(torch.stack([ray[..., 2], torch.zeros_like(ray[..., 0]), -ray[..., 0]], -1), dim=-1)
    return torch.stack([across, torch.linalg.cross(ray, across), ray], -2)


def estimate_surface(depth: Tensor, camera: Camera) -> Surface:
    """From ``depth`` ``[B, T, H, W]``, with 0 for none. Gradients pass to the returned depth alone.

    Chords to the neighbouring pixels are averaged into tangents, by weights that are exact for planes and circles
    when the depth is clean, and that widen as it gets noisy.
    """
    with torch.no_grad():
        safe = depth.where(depth > 0, 1.0)
        points, pixel = camera.unproject(safe), safe * pixel_angle(camera, depth)
        noise = safe * relative_noise(depth, camera)[..., None, None] + _LEAST_NOISE
        blur = noisiness(noise, pixel)
        wraps = isinstance(camera, AngularCamera) and camera.wraps
        # A pixel with no neighbour on its surface is taken to face the camera.
        across, down, ray = ray_frame(points).unbind(-2)
        chords, joined = _chords(depth, points, pixel, noise, 3, wraps)
        across = normalize(_tangent(chords, joined, blur) * pixel[..., None] + 1e-4 * across, dim=-1)
        if camera.height > 1:
            tangent = _tangent(*_chords(depth, points, pixel, noise, 2, False), blur)
            down = normalize(tangent * pixel[..., None] + 1e-4 * down, dim=-1)
        normal = normalize(torch.linalg.cross(down, across) - 1e-4 * ray, dim=-1)
        nearest = joined[_REACH - 1 : _REACH + 1]
        bends = (chords[_REACH - 1 : _REACH + 1] * normal).sum(-1) * nearest
        curvature = -2 * bends.sum(0) / nearest.sum(0).clamp_min(1) * _clean(blur)
        # It takes three points to tell a normal and a curvature; fewer must not outweigh them.
        noise = noise.maximum(0.05 * pixel * (joined.sum(0) < 2))
    return Surface(depth, noise, normal, curvature.clamp(-0.7 / pixel, 0.7 / pixel))


def guess_missing(surface: Surface, guess: Tensor | None = None) -> Surface:
    """Give the pixels without depth a ``guess``, by default from those around them, so that their colour is kept."""
    known = surface.depth > 0
    if guess is None:
        coverage = known.flatten(0, 1)[:, None].to(surface.depth.dtype)
        inverse = fill_holes(coverage / surface.depth.detach().where(known, 1.0).view_as(coverage), coverage)
        guess = ((inverse > 1e-3) / inverse.clamp_min(1e-3)).view_as(known)
    noise = surface.noise.where(known, guess_noise(guess))
    return surface._replace(depth=surface.depth.where(known, guess), noise=noise)


def guess_noise(guess: Tensor) -> Tensor:
    return _GUESS_NOISE * guess + _LEAST_NOISE


def _clean(blur: Tensor) -> Tensor:
    """Near 1 while the noise is small enough to take second differences, and then soon 0."""
    return 1 / (1 + (8 * blur) ** 3)


def _window(values: Tensor, axis: int, wraps: bool) -> Tensor:
    """Each pixel's neighbours along ``axis``, itself in the middle, on a new first axis; zeros outside the image."""
    if wraps:
        size = values.shape[axis]
        padded = values.index_select(axis, torch.arange(-_REACH, size + _REACH, device=values.device) % size)
    else:
        padded = pad(values, (0, 0) * (values.ndim - axis - 1) + (_REACH, _REACH))
    return padded.unfold(axis, 2 * _REACH + 1, 1).movedim(-1, 0).contiguous()


def _chords(
    depth: Tensor, points: Tensor, pixel: Tensor, noise: Tensor, axis: int, wraps: bool
) -> tuple[Tensor, Tensor]:
    """The chords to the neighbours along ``axis``, over their squared lengths, and which stay on the surface."""
    depths = _window(depth, axis, wraps)
    steps, known = depths.diff(dim=0), (depths[1:] > 0) & (depths[:-1] > 0)
    # Towards the horizon each step along a plane is longer than the last, but its inverse depth stays even.
    even = depths.reciprocal().diff(dim=0)
    alike = (even.diff(dim=0).abs() < 0.3 * even[1:].abs()) & known[1:] & known[:-1]
    joined = known & (steps.abs() < _STEEPEST * pixel + 4 * noise)
    joined[1:] |= alike
    joined[:-1] |= alike
    for step in range(1, _REACH):
        joined[_REACH + step] &= joined[_REACH + step - 1]
        joined[_REACH - step - 1] &= joined[_REACH - step]
    around = _window(points, axis, wraps)
    chords = torch.cat([around[:_REACH], around[_REACH + 1 :]]) - points
    x, y, z = chords.square().unbind(-1)
    return chords / (x + y + z + (6 * noise).square())[..., None], joined.to(depth.dtype)


def _tangent(chords: Tensor, joined: Tensor, blur: Tensor) -> Tensor:
    """Any two such chords of a circle differ by its tangent, also two on the same side."""
    clean, (*_, on_left, on_right, _, _) = _clean(blur), joined.unbind()
    far, near, before, after = blur.square(), -torch.ones_like(blur), clean * (1 - on_right), clean * (1 - on_left)
    weights = torch.stack([-far, before - blur, near, -near, blur - after, far]).mul_(joined)
    return (chords * weights[..., None]).sum(0)
