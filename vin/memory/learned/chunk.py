"""A few encoded frames, ready to be compared with the map."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.geometry import AngularCamera, Camera, PinholeCamera
from vin.modules.constants import constant
from vin.modules.surface import median, pixel_angle
from vin.modules.table import Table, align, take_rows

_SCALARS = 9
_STEEP = 3.0  # pixel widths of depth, from one pixel to the next
_IS_LENGTH = (1, 1, 1, 1, 0, 1, 1, 1, 0, 1, 1, 1)  # of the first numbers of a packed pixel


class Pixels(NamedTuple):
    depth: Tensor  # 0 for none
    noise: Tensor
    footprint: Tensor  # metres across the ray
    detail: Tensor  # metres along the surface: the finest that this pixel resolves
    curvature: Tensor
    nearest: Tensor  # the least measured depth of the pixel and those above and below
    to_left: Tensor  # that of the pixel on its left
    to_right: Tensor
    measured: Tensor  # 0 where the depth is a guess
    point: Tensor  # [..., 3], in the camera's frame
    normal: Tensor  # [..., 3]
    features: Tensor  # [..., F]

    @classmethod
    def of(cls, packed: Tensor) -> Pixels:
        scalars, *vectors = packed.split([_SCALARS, 3, 3, packed.shape[-1] - _SCALARS - 6], -1)
        return cls(*scalars.unbind(-1), *vectors)

    @torch.no_grad()
    def has_normal(self) -> Tensor:
        """Whether the depth was measured, and no neighbour's differs much.

        At an outline and at the horizon the normal may be made up. It then moves with the camera, and holds it still.
        """
        around = torch.stack([self.to_left, self.nearest, self.to_right])
        step = (self.depth - around).masked_fill_(around == 0, 0).abs_().amax(0).sub_(self.noise, alpha=4)
        return (self.nearest > 0) & (step < _STEEP * self.footprint)


@dataclass(frozen=True, eq=False)
class Chunk:
    """Frames ``[B, L]``. Each pixel's numbers are packed side by side, so that one gather fetches them all."""

    packed: Tensor  # [B, L, H * W, K]
    camera: Camera
    mask: Tensor

    @classmethod
    def of(cls, frames: Table, camera: Camera, measured_at: int | None) -> Chunk:
        """From rows of the pending table, and a camera of their kind.

        Args:
            measured_at: The feature that tells measured depth from guessed, if there is one.
        """
        depth, normal, features = frames["depth"] * frames.mask[..., None, None], frames["normal"], frames["features"]
        camera = camera.resized(depth.shape[3], depth.shape[2])
        if isinstance(camera, PinholeCamera):
            camera = replace(camera, intrinsics=frames["intrinsics"]).where(frames.mask)
        safe = depth.where(depth > 0, 1.0)
        points = camera.unproject(safe)
        with torch.no_grad():
            measured = torch.ones_like(depth) if measured_at is None else features[..., measured_at]
            noise = frames["noise"].where(depth > 0, 1.0)
            footprint, sure = safe * pixel_angle(camera, depth), depth * measured
            facing = ((normal * points).sum(-1) / points.norm(dim=-1)).abs().clamp_min(0.15)
            # An outline shifts by less than a pixel from frame to frame, so many frames locate it more finely.
            outline = pad(sure, (2, 2)).unfold(-1, 5, 1).amax(-1) - depth > 8 * footprint + 4 * noise
            detail = footprint * (1.3 * facing.rsqrt()).masked_fill(outline, 0.65) * (2 - measured)
            around = pad(sure.where(sure > 0, torch.inf), (0, 0, 1, 1), value=torch.inf).unfold(-2, 3, 1).amin(-1)
            nearest, wraps = around.where(sure > 0, 0), isinstance(camera, AngularCamera) and camera.wraps
            first, last = nearest[..., :1], nearest[..., -1:]
            sides = torch.cat([last, nearest, first] if wraps else [first, nearest, last], -1)
        scalars = [
            depth,
            noise,
            footprint,
            detail,
            frames["curvature"],
            nearest,
            sides[..., :-2],
            sides[..., 2:],
            measured,
        ]
        packed = torch.cat([torch.stack(scalars, -1), points, normal, features], -1)
        return cls(packed.flatten(2, 3), camera, frames.mask)

    def pixels(self, index: Tensor | None = None) -> Pixels:
        """All pixels ``[B, L, H * W]``, or those at ``index`` ``[B, L, M]``."""
        if index is None:
            return Pixels.of(self.packed)
        return Pixels.of(take_rows(self.packed.flatten(0, 1), index.flatten(0, 1)).view(*index.shape, -1))

    def surfaces(self) -> Tensor:
        """Each pixel's point, normal, noise and whether it can be aligned, ``[B, L, H * W, 8]``."""
        seen = self.pixels()
        return torch.cat([seen.point, seen.normal, torch.stack([seen.noise, self.is_alignable(seen)], -1)], -1)

    def is_alignable(self, seen: Pixels) -> Tensor:
        """Of some of these frames' pixels. A single row has too few to spare any that were measured."""
        return seen.has_normal() if self.camera.height > 1 else seen.nearest > 0

    def image(self, frame: int) -> Pixels:
        """One frame's pixels, ``[B, H, W]``."""
        return Pixels.of(self.packed[:, frame].unflatten(1, (self.camera.height, self.camera.width)))

    @property
    def depth(self) -> Tensor:
        return self.packed[..., 0].detach()

    @property
    def nearest(self) -> Tensor:
        """As in `Pixels`; 0 where no depth was measured."""
        return self.packed[..., 5].detach()

    def typical_depth(self) -> Tensor:
        """The median of what each frame measured, ``[B, L]``; 0 if nothing."""
        return median(self.nearest.where(self.nearest > 0, torch.nan))

    def warped(self, warp: Tensor) -> Chunk:
        """With the relative error ``warp`` ``[B]`` or ``[B, L]``, which no single frame shows, added to the noise."""
        depth, noise, rest = self.packed.split([1, 1, self.packed.shape[3] - 2], -1)
        return replace(self, packed=torch.cat([depth, noise.hypot(align(warp, depth) * depth.detach()), rest], -1))

    def scaled(self, factor: Tensor) -> Chunk:
        """With the depth multiplied by a ``factor`` for each frame, ``[B, L, 1]``, or for each pixel."""
        lengths = constant(_IS_LENGTH + (0,) * (self.packed.shape[3] - len(_IS_LENGTH)), self.mask)
        return replace(self, packed=self.packed * factor[..., None].where(lengths, 1.0))

    def keep(self, frames: Tensor) -> Chunk:
        """With no depth in all but ``frames`` ``[B, L]``."""
        depth = self.packed[..., :1] * frames[..., None, None]
        return Chunk(torch.cat([depth, self.packed[..., 1:]], -1), self.camera, self.mask & frames)

    def __getitem__(self, index: tuple[slice | Tensor, slice | Tensor]) -> Chunk:
        return Chunk(self.packed[index], self.camera[index], self.mask[index])
