"""Pictures as the tracker uses them: pyramids of fine detail, and the points at which that detail is strongest."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import adaptive_max_pool2d, pad

from vin.geometry import Camera, PinholeCamera
from vin.memory.learned.grids import at_most, resize_depth, size_of, strided
from vin.memory.learned.keyframes import cameras_of
from vin.modules.constants import constant
from vin.modules.filters import box, resize
from vin.modules.table import Table

_LEVELS, _POINTS = (30_000, 6000, 1500, 400), 800  # the most pixels in each, and the most that are used
_DARK = 0.25  # of full brightness; below it noise would swamp a ratio
_NOISE, _NOISE_PER_BEND = (0.003, 0.025), 6.0  # the least and most; and by the typical second difference
_FAINT = 0.6  # of the noise: the slope that it could make alone
_WINDOW = 5  # pixels, over which detail is taken
_DEPTH_EDGE = 0.015  # of the depth
_GRAZING = 0.06  # of the depth, from one pixel to the next


class Level(NamedTuple):
    images: Tensor  # [B, L, 4, h, w]: detail, its slopes across and down, and inverse depth (0 for none)
    camera: PinholeCamera
    noise: Tensor  # [B, L], of the detail

    @property
    def margin(self) -> int:
        """Pixels at the border, where detail moves with the camera. Coarse levels cannot spare them."""
        return _WINDOW // 2 * (min(self.camera.width, self.camera.height) > 20)


def has_brightness(rows: Table, is_colour: bool) -> bool:
    """Whether pending frames or keyframes are pictures to track by."""
    return (is_colour or "grey" in rows.columns) and min(size_of(rows["picture_depth"])) > 1


@torch.no_grad()
def pyramid(rows: Table, camera: Camera, is_colour: bool) -> tuple[Level, ...]:
    """Of pending frames or keyframes, finest first; empty if they have no brightness.

    Detail is a pixel's contrast with those around it, so it is blind to exposure.
    """
    if not has_brightness(rows, is_colour):
        return ()
    grey, levels = (rows["grey"] if "grey" in rows.columns else rows["picture"].mean(2)), []
    size, depth = at_most(size_of(grey), _LEVELS[0]), rows["picture_depth"].detach() * rows.mask[..., None, None]
    for pixels in _LEVELS:
        size = strided(size, 2) if size[0] * size[1] > pixels else size
        grey, near, cameras = resize(grey, size), resize_depth(depth, size), cameras_of(rows, camera, size)
        assert isinstance(cameras, PinholeCamera)
        around = box(grey, _WINDOW)
        detail = (grey - around) / (around.abs() + _DARK)
        padded = pad(detail, (1, 1, 1, 1), "replicate") / 2
        slopes = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2], padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
        noise = (_NOISE_PER_BEND * padded[..., ::2, :].diff(2).abs().sqrt().mean((2, 3)).square()).clamp(*_NOISE)
        levels.append(Level(torch.stack([detail, *slopes, near.reciprocal().nan_to_num(0, 0)], 2), cameras, noise))
    return tuple(levels)


def point_counts(levels: tuple[Level, ...]) -> list[int]:
    return [torch.Size(at_most(size_of(level.images), _POINTS)).numel() for level in levels]


@torch.no_grad()
def textured_points(level: Level) -> Tensor:
    """From each small block the pixel with the steepest detail: position, detail and weight, ``[B, L, 5, M]``."""
    detail, across, down, inverse = level.images.unbind(2)
    margin = level.margin
    inner = pad(inverse[..., margin : -margin or None, margin : -margin or None], (margin,) * 4)
    strength = across.square().addcmul_(down, down).mul_(inner > 0)
    index = adaptive_max_pool2d(strength, at_most(size_of(detail), _POINTS), return_indices=True)[1].flatten(2)
    total, known = box(torch.cat([inverse, inverse.sign()], 1), _WINDOW).chunk(2, 1)
    around = total / known.clamp_min(1e-3)
    nearby = index[:, :, None] + constant((-1, 1, -inverse.shape[3], inverse.shape[3]), index)[:, None]
    neighbours = inverse.flatten(2).gather(2, nearby.flatten(2).clamp(0, inverse.shape[2:].numel() - 1))
    detail, strength, inverse, around = (x.flatten(2).gather(2, index) for x in (detail, strength, inverse, around))
    inverse, width, k = inverse.clamp_min(1e-3), level.camera.width, level.camera.intrinsics[..., None]
    x, y = (index % width - k[:, :, 0, 2]) / k[:, :, 0, 0], (index // width - k[:, :, 1, 2]) / k[:, :, 1, 1]
    # Detail beside an outline moves with the nearer surface. On a plane, inverse depth is its own mean.
    beside, faint = (around / inverse - 1).relu() / _DEPTH_EDGE, _FAINT * level.noise[..., None]
    weight = strength / (strength + faint.square()) / (1 + beside.square())
    # A pixel that spans a long stretch of its surface aliases the pattern there, which then seems to stand still.
    slope = (neighbours.unflatten(2, (2, 2, -1)) / inverse[:, :, None, None] - 1).abs().amin(3).amax(2)
    weight = weight / (1 + (slope / _GRAZING) ** 4)
    return torch.stack([x / inverse, y / inverse, 1 / inverse, detail, weight], 2)
