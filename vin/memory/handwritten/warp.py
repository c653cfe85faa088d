"""The rival for real video: warp the few stored frames that best show the view, and blend them."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from vin.geometry import PinholeCamera
from vin.geometry.z_buffer import find_pixels
from vin.memory.handwritten.image_based import Bank, ImageBasedMemory
from vin.memory.records import View
from vin.modules.unet import fill_holes

_NEAR = 0.1  # metres


def _z_buffers(bank: Bank, camera: PinholeCamera, stride: int, shrink: int) -> Tensor:
    """Each frame's depth as the target sees it, on a grid ``shrink`` times coarser than the depth's; NaN for none."""
    height, width = bank.depth.shape[1:]
    depth, intrinsics = bank.depth[:, ::stride, ::stride], bank.camera.resized(width, height).intrinsics
    sampled = PinholeCamera(intrinsics / intrinsics.new_tensor([[stride], [stride], [1]]), *depth.shape[:0:-1])
    poses, coarse = bank.target_from_frame, camera.resized(-(-width // shrink), -(-height // shrink))
    points = sampled.unproject(depth).flatten(1, 2) @ poses.R.mT + poses.t[:, None]
    pixel, z, shown = find_pixels(coarse.project(points), coarse, depth.flatten(1) > 0, _NEAR)
    front = z.new_full((len(z), coarse.height * coarse.width), torch.inf)
    front.scatter_reduce_(1, pixel, z.where(shown, torch.inf), "amin")
    return front.where(front.isfinite(), torch.nan).view(-1, coarse.height, coarse.width)


def _choose(bank: Bank, camera: PinholeCamera, count: int) -> tuple[list[int], Tensor]:
    """A greedy cover of the view, in which a frame from nearer the target counts for more; and those weights."""
    drawn = _z_buffers(bank, camera, 4, 8)
    likeness = -2 * bank.distance - bank.turn
    worth = ((drawn < 1.15 * drawn.nanquantile(0.3, 0)) * (likeness - likeness.max()).exp()[:, None, None]).flatten(1)
    chosen: list[int] = []
    covered = torch.zeros_like(worth[0])
    for _ in range(min(count, len(bank))):
        gain = (worth - covered).clamp_min(0).sum(1) + 0.1 * worth.sum(1)
        gain[chosen] = -1
        chosen.append(int(gain.argmax()))
        covered = covered.maximum(worth[chosen[-1]])
    return chosen, (2 * (likeness[chosen] - likeness[chosen].max())).exp()


def _median_depth(bank: Bank, camera: PinholeCamera) -> Tensor:
    """The target's depth ``[H, W]``, with holes filled."""
    front = _z_buffers(bank, camera, 1, 2).nanmedian(0).values[None, None]
    inverse = fill_holes((1 / front).nan_to_num(), front.isfinite().to(front.dtype))
    inverse = interpolate(inverse, (camera.height, camera.width), mode="bilinear", antialias=True)
    return 1 / inverse[0, 0].clamp_min(1e-2)


class WarpMemory(ImageBasedMemory):
    """Warps ``count`` frames through their median depth, and blends them at the first one's exposure.

    Args:
        share: It keeps at most this share of the frames that it has been given,
        capacity: and at most this many.
    """

    def __init__(self, count: int = 6, share: float = 1.0, capacity: int | None = None) -> None:
        super().__init__(count, share, capacity)

    def render(self, bank: Bank, camera: PinholeCamera) -> View:
        chosen, likeness = _choose(bank, camera, self.count)
        bank = bank[chosen]
        depth = _median_depth(bank, camera)
        grid, z = bank.locate(camera.unproject(depth))
        pictures = grid_sample(bank.appearance, grid, "bicubic", "border", align_corners=False)
        stored = grid_sample(bank.depth[:, None], grid, "nearest", align_corners=False)[:, 0]
        unhidden = (-((z - stored).clamp_min(0) / (0.1 * z.clamp_min(_NEAR))).square()).exp().where(stored > 0, 0.3)
        shown = unhidden * (z > _NEAR) * (8 * (1 - grid.abs().amax(-1))).clamp(0, 1)
        weights, is_colour = shown * likeness[:, None, None], bank.is_colour

        mosaic, total = pictures[0], weights[0]
        for picture, seen, weight in zip(pictures[1:], shown[1:], weights[1:], strict=True):
            if is_colour:
                both = seen * (total > 1e-3)
                picture = (
                    picture * (((mosaic * both).sum((1, 2)) + 5) / ((picture * both).sum((1, 2)) + 5))[:, None, None]
                )
            total = total + weight
            mosaic = mosaic.lerp(picture, weight / total.clamp_min(1e-8))
        coverage = shown.amax(0)
        known = (coverage > 0.02).to(mosaic.dtype)[None, None]
        return View(fill_holes(known * mosaic, known)[0], depth, coverage * bank.depth.any())
