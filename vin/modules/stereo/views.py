"""Posed cameras, and which of them are worth comparing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vin.geometry import PinholeCamera, PoseTW

PARALLAX = 0.1  # radians; with less the depth is vague, and with more the pictures stop looking alike
_PROBES = 4  # on each side of a picture


@dataclass(frozen=True, eq=False)
class Views:
    """Cameras and their poses, with the same batch axes."""

    camera: PinholeCamera
    pose: PoseTW

    def __getitem__(self, index: Any) -> Views:
        return Views(self.camera[index], self.pose[index])

    def resized(self, height: int, width: int) -> Views:
        return Views(self.camera.resized(width, height), self.pose)

    def rays(self) -> Tensor:
        """Each pixel's point at a depth of 1, ``[..., 3, H * W]``."""
        points = self.camera.unproject(self.pose.t.new_ones(self.camera.height, self.camera.width))
        return points.flatten(-3, -2).mT.contiguous()

    def seen_from(self, other: Views) -> tuple[Tensor, Tensor]:
        """``[..., 3, 3]`` and ``[..., 3, 1]``: a ray's point has the homogeneous pixel ``a @ ray + b / depth``."""
        back = other.camera.intrinsics @ other.pose.R.mT
        return back @ self.pose.R, back @ (self.pose.t - other.pose.t)[..., None]


def separation(first: PoseTW, second: PoseTW, typical: Tensor) -> Tensor:
    """About how many radians a view shifts between two poses, in a scene of ``typical`` inverse depth."""
    turn = (first.R[..., 2] - second.R[..., 2]).norm(dim=-1)
    return turn + typical * (first.t - second.t).norm(dim=-1)


def choose_sources(targets: Views, pool: Views, typical: Tensor, prior: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each of ``targets`` ``[M]``, views that together show all of it, from different sides and not too near.

    Args:
        pool: ``[M, N]``, the views to choose from.
        typical: ``[M]``, the scene's inverse depth.
        prior: ``[M, N]``, a factor on each one's worth; 0 rules it out.

    Returns:
        Their indices ``[M, count]``, and whether each is of any use.
    """
    rays = targets.resized(_PROBES, _PROBES).rays()
    by_ray, by_depth = targets[:, None].seen_from(pool.resized(2, 2))
    x, y, z = ((by_ray.flatten(1, 2) @ rays).unflatten(1, (-1, 3)) + by_depth * typical[:, None, None, None]).unbind(2)
    shown = (x - z / 2).abs().maximum((y - z / 2).abs()) < z
    offsets = (pool.pose.t - targets.pose.t[:, None]) @ targets.pose.R * (typical[:, None, None] / PARALLAX)
    squared = offsets.square().sum(2, keepdim=True)
    across = (squared - (offsets @ rays).square() / rays.square().sum(1, keepdim=True)).clamp_min(0)
    # Motion along a ray gives no parallax, but still makes the pictures unlike.
    spread = (squared * across).sqrt()
    worth = shown * prior[..., None] * 4 * spread / (1 + spread).square()

    each, covered, chosen = torch.arange(len(rays), device=rays.device), torch.full_like(worth[:, :1], 0.5), []
    for _ in range(count):
        best = (worth / covered).mean(2).max(1)
        chosen.append((best.indices, best.values > 1e-3))
        covered = covered + worth[each, best.indices][:, None]
        apart = (offsets - offsets[each, best.indices][:, None]).square().sum(2, keepdim=True)
        worth = worth * (apart / (0.25 + apart))
    index, useful = zip(*chosen, strict=True)
    return torch.stack(index, 1), torch.stack(useful, 1)
