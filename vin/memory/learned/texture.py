"""Pictures as the tracker uses them: pyramids of fine detail, and the points at which that detail is strongest."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import adaptive_max_pool2d, pad

from vin.geometry import Camera, PinholeCamera
from vin.memory.learned.grids import at_most, resize_depth, size_of, strided
from vin.memory.learned.keyframes import cameras_of
from vin.modules.filters import box, resize
from vin.modules.table import Table

LEVELS = 4
_FINEST, _COARSEST, _POINTS = 30_000, 100, 800  # pixels
_DARK = 0.25  # of full brightness; below it noise would swamp a ratio
_FAINT = 0.015  # detail per pixel that noise alone could make
_WINDOW = 5  # pixels, over which detail is taken
_DEPTH_EDGE = 0.015  # of the depth


class Level(NamedTuple):
    images: Tensor  # [B, L, 4, h, w]: detail, its slopes across and down, and inverse depth (0 for none)
    camera: PinholeCamera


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
    size, depth = at_most(size_of(grey), _FINEST), rows["picture_depth"].detach() * rows.mask[..., None, None]
    for _ in range(LEVELS):
        grey, near, cameras = resize(grey, size), resize_depth(depth, size), cameras_of(rows, camera, size)
        assert isinstance(cameras, PinholeCamera)
        around = box(grey, _WINDOW)
        detail = (grey - around) / (around.abs() + _DARK)
        padded = pad(detail, (1, 1, 1, 1), "replicate") / 2
        slopes = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2], padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
        levels.append(Level(torch.stack([detail, *slopes, near.reciprocal().nan_to_num(0, 0)], 2), cameras))
        size = strided(size, 2) if size[0] * size[1] >= 4 * _COARSEST else size
    return tuple(levels)


def point_counts(levels: tuple[Level, ...]) -> list[int]:
    return [torch.Size(at_most(size_of(level.images), _POINTS)).numel() for level in levels]


@torch.no_grad()
def textured_points(level: Level) -> Tensor:
    """From each small block the pixel with the steepest detail: position, detail and weight, ``[B, L, 5, M]``."""
    detail, across, down, inverse = level.images.unbind(2)
    strength = across.square().addcmul_(down, down).mul_(inverse > 0)
    index = adaptive_max_pool2d(strength, at_most(size_of(detail), _POINTS), return_indices=True)[1].flatten(2)
    total, known = box(torch.cat([inverse, inverse.sign()], 1), _WINDOW).chunk(2, 1)
    around = total / known.clamp_min(1e-3)
    detail, strength, inverse, around = (x.flatten(2).gather(2, index) for x in (detail, strength, inverse, around))
    inverse, width, k = inverse.clamp_min(1e-3), level.camera.width, level.camera.intrinsics[..., None]
    x, y = (index % width - k[:, :, 0, 2]) / k[:, :, 0, 0], (index // width - k[:, :, 1, 2]) / k[:, :, 1, 1]
    # Detail beside an outline moves with the nearer surface. On a plane, inverse depth is its own mean.
    weight = strength / (strength + _FAINT**2) / (1 + ((around / inverse - 1).relu() / _DEPTH_EDGE).square())
    return torch.stack([x / inverse, y / inverse, 1 / inverse, detail, weight], 2)
