"""The rival that needs no depth: sweep planes through the view, and keep the depth at which frames agree."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample

from vin.geometry import PinholeCamera
from vin.memory.handwritten.base import check_setting
from vin.memory.handwritten.image_based import Bank, ImageBasedMemory
from vin.memory.records import View
from vin.modules.filters import box

_FAR = 20  # times the nearest plane's depth
_TYPICAL = 2.5  # a scene's median depth, likewise
_UNSEEN = 0.03  # the cost of a point that fewer than two frames show
_PROBES, _PROBE_NEIGHBOURS, _PROBE_SIDE = 6, (0, 1, -2, 4, -8), 48


def _sweep(bank: Bank, camera: PinholeCamera, depths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The frames on each plane ``[N, C, D, H, W]``, where they hold ``[N, 1, D, H, W]``, and a cost ``[D, H, W]``."""
    size = len(depths), camera.height, camera.width
    grid, z = bank.locate(camera.unproject(depths[:, None, None].expand(size)))
    warped = grid_sample(bank.appearance, grid.flatten(1, 2), padding_mode="border", align_corners=False)
    warped, inside = warped.unflatten(2, size[:2]), ((grid.abs().amax(-1) < 1) & (z > 0)).to(z.dtype)[:, None]
    if bank.is_colour:
        detail = warped.mean(1, keepdim=True)
        detail = detail - box(detail, 9)  # so that exposure does not count as disagreement
    else:
        detail = warped * (2 * _UNSEEN / bank.appearance.std(correction=0).clamp_min(1e-12))
    weight, views = inside + 1e-4, inside.sum(0)[0]
    spread = ((detail - (detail * weight).sum(0) / weight.sum(0)).abs() * inside).sum(0).mean(0)
    cost = (spread / (views - 1).clamp_min(1)).where(views > 1, _UNSEEN)
    sides = (7, 21) if bank.is_colour else (1, 3)  # a latent already stands for a patch
    return warped, inside, box(cost, sides[0]) + box(cost, sides[1])


def median_depth(bank: Bank) -> Tensor:
    """The scene's depth in the poses' own unit, from wide, coarse sweeps through a few stored frames."""
    step = bank.target_from_frame.t.diff(dim=0).norm(dim=1).sum() / max(len(bank) - 1, 1)
    depths = torch.logspace(0, 3, 32).to(step) * step.where(step > 0, 1)
    shrink = -(-max(bank.appearance.shape[-2:]) // _PROBE_SIDE)
    votes = torch.zeros_like(depths)
    for probe in torch.linspace(0, len(bank) - 1, _PROBES).long().unique().tolist():
        near = bank[[probe + offset for offset in _PROBE_NEIGHBOURS if 0 <= probe + offset < len(bank)]]
        small = avg_pool2d(near.appearance, shrink, ceil_mode=True)
        poses, camera = near.target_from_frame, near.camera.resized(small.shape[-1], small.shape[-2])
        near = replace(near, appearance=small, camera=camera, target_from_frame=poses[0].inverse() @ poses)
        cost = _sweep(near, camera[0], depths)[2].flatten(1)
        least, plane = cost.min(0)
        # A pixel counts by how much better its best plane does than the farthest, which explains no parallax.
        votes += ((cost[-1] - least) * (plane == torch.arange(len(depths), device=plane.device)[:, None])).sum(1)
    return depths[(votes.cumsum(0) < votes.sum() / 2).sum()]


class SweepMemory(ImageBasedMemory):
    """Sweeps ``planes`` planes through the ``count`` nearest frames. It neither needs depth nor keeps any.

    Args:
        near: The nearest plane's depth; the farthest is 20 times that. By default it is 0.4 of the scene's
            median depth, found from the frames, so the poses may have any scale.
        share: It keeps at most this share of the frames that it has been given,
        capacity: and at most this many.
    """

    needs_depth = False

    def __init__(
        self,
        count: int = 4,
        planes: int = 48,
        near: float | None = None,
        share: float = 1.0,
        capacity: int | None = None,
    ) -> None:
        super().__init__(count, share, capacity)
        check_setting("planes", planes, 2, 1024, whole=True)
        if near is not None:
            check_setting("near", near, 1e-9)
        self.planes, self.near = planes, near

    def render(self, bank: Bank, camera: PinholeCamera) -> View:
        near = self.near or float(median_depth(bank)) / _TYPICAL
        apart, chosen = (0.8 / near * bank.distance + bank.turn).topk(min(self.count, len(bank)), largest=False)
        inverse = torch.linspace(1 / near, 1 / (_FAR * near), self.planes, dtype=apart.dtype, device=apart.device)
        warped, inside, cost = _sweep(bank[chosen], camera, 1 / inverse)
        belief = (-cost / (0.05 * cost.mean(0)).clamp_min(1e-12)).softmax(0)
        weight = (inside + 1e-4) * (-4 * (apart - apart[0])).exp()[:, None, None, None, None]
        appearance = ((warped * weight).sum(0) / weight.sum(0) * belief).sum(1)
        coverage = (inside.amax(0)[0] * belief).sum(0).clamp_max(1)
        return View(appearance, 1 / (inverse[:, None, None] * belief).sum(0), coverage)
