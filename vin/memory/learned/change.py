"""Keyframes give way where the world has changed: a thing has gone, has come, or has another colour.

Frames are compared by their thumbnails. A thumbnail's channels are the depth, the least depth around each pixel, and
the colour if there is any.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from vin.geometry import Camera, PoseTW
from vin.geometry.z_buffer import find_pixels
from vin.memory.learned.exposure import exposure_gain
from vin.memory.learned.grids import Size, resize_depth, size_of
from vin.memory.learned.keyframes import Keyframes, cameras_of
from vin.modules.filters import resize
from vin.modules.table import Table

_THROUGH = 0.15  # of a point's depth, by which a ray must pass it
_RECOLOURED = 0.2  # beyond the range of the colours around a pixel
_MOST_GAIN = 1.6
_MOST_EVIDENCE = 2.0


@torch.no_grad()
def thumbnails(depth: Tensor, colour: Tensor | None, size: Size) -> Tensor:
    """``[B, T, 2 or 5, h, w]``, from ``depth`` ``[B, T, H, W]`` and any ``colour`` ``[B, T, 3, ., .]``."""
    inverse = torch.nn.functional.adaptive_max_pool2d(depth.reciprocal().where(depth > 0, 0), size)
    nearest = max_pool2d(inverse, 3, 1, 1).reciprocal().where(inverse > 0, 0)
    geometry = torch.stack([resize_depth(depth, size), nearest], 2)
    return geometry if colour is None else torch.cat([geometry, resize(colour, size).to(depth)], 2)


def freshness(stale: Tensor) -> Tensor:
    """From the evidence of change to a weight in ``(0, 1]``."""
    return (-6 * stale.square()).exp()


@torch.no_grad()
def mark_changes(keyframes: Keyframes, frame: Table, frame_from_keyframe: PoseTW, camera: Camera) -> Keyframes:
    """Add what one new ``frame`` ``[B, 1]`` says against each of the keyframes ``[B, N]``."""
    table, size = keyframes.table, size_of(frame["thumbnail"])
    old, new = table["thumbnail"].flatten(3), frame["thumbnail"].flatten(3)
    old_camera, new_camera = (cameras_of(rows, camera, size) for rows in (table, frame))
    pixel, gone, confirmed = _look_up(old, old_camera, frame_from_keyframe, new, new_camera)
    against = gone
    if old.shape[2] > 2:
        against = gone | confirmed & _recoloured(old[:, :, 2:], frame["thumbnail"][:, 0, 2:], pixel, confirmed)
    pixel, come, _ = _look_up(new, new_camera, frame_from_keyframe.inverse(), old, old_camera)
    against = against.to(old).scatter_reduce(2, pixel, come.to(old), "amax")
    # Both tests spare a pixel's width around an outline, so what they find is grown by as much.
    against = max_pool2d(against.unflatten(2, size), 3, 1, 1).flatten(2)
    stale = table["stale"].flatten(2)
    stale = (stale + against - 0.5 * confirmed * (1 - against)).clamp(0, _MOST_EVIDENCE)
    stale = stale.view_as(table["stale"]).where(frame.mask[..., None, None], table["stale"])
    return replace(keyframes, table=table.update(stale=stale))


def _look_up(
    own: Tensor, own_camera: Camera, other_from_own: PoseTW, other: Tensor, other_camera: Camera
) -> tuple[Tensor, Tensor, Tensor]:
    """Where a thumbnail's points fall in another, whether that sees through them, and whether it shows them."""
    depth = own[:, :, 0]
    points = own_camera.unproject(depth.unflatten(2, (own_camera.height, -1))).flatten(2, 3).mT
    at = other_camera.project((other_from_own.R @ points + other_from_own.t[..., None]).mT)
    pixel, distance, inside = find_pixels(at, other_camera, depth > 0)
    measured, nearest = (other[:, :, channel].expand_as(pixel).gather(2, pixel) for channel in (0, 1))
    shown = inside & ((measured - distance).abs() < _THROUGH / 2 * distance)
    return pixel, inside & (nearest > (1 + _THROUGH) * distance), shown


def _recoloured(old: Tensor, new: Tensor, pixel: Tensor, shown: Tensor) -> Tensor:
    """Whether the colours ``old`` ``[B, N, 3, P]`` are unlike all that ``new`` ``[B, 3, h, w]`` has about there."""
    around = torch.cat([new, max_pool2d(new, 3, 1, 1), -max_pool2d(-new, 3, 1, 1)], 1).flatten(2)[:, None]
    seen, most, least = (
        around.expand(-1, pixel.shape[1], -1, -1).gather(3, pixel[:, :, None].expand(-1, -1, 9, -1)).split(3, 2)
    )
    gain = exposure_gain(old.mean(2, keepdim=True), seen.mean(2, keepdim=True), shown[:, :, None])
    exposed = old * gain.clamp(1 / _MOST_GAIN, _MOST_GAIN)
    return (exposed.clamp_max(1) - most).maximum(least - exposed).amax(2) > _RECOLOURED
