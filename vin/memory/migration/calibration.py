"""How well the cells agree with the frames, which says how boldly an `EarlierDecoder` may draw.

Earlier releases summed this up at each commit. Here a sample of the keyframes is compared with a sample of the cells.
"""

import torch
from torch import Tensor

from vin.geometry import PoseTW
from vin.geometry.z_buffer import land
from vin.memory.learned.grids import resize_depth
from vin.memory.learned.keyframes import cameras_of
from vin.memory.learned.scene import Scene
from vin.modules.cells import measured_cells

_FRAMES, _CELLS = 24, 8192
_SAME_SURFACE = 0.04  # of the depth
_LOOSE = 0.34  # the error, as a share of the contrast, at which a map is trusted by half
_LOOSE_DEPTH = 0.008  # of the depth; the same for the error in shape
_LEAST_CONTRAST = 0.3  # of the brightness, so that a blank wall is not judged too harshly
_LEAST_EVIDENCE = 0.002  # of an automatic exposure, in squared log brightness


@torch.no_grad()
def calibrate(scene: Scene, channels: int) -> Tensor:
    """``[B, 3]``, from what is committed, and each in ``[0, 1]``.

    They are the fit of the colours, how far the camera makes up for a dark view, and the misfit of the shapes.
    """
    cells, table = measured_cells(scene.cells, channels), scene.keyframes.table
    index, exists = _evenly(cells.mask & (cells["birth"] == 0), _CELLS)
    cells = cells.take(index).keep(exists)
    index, exists = _evenly(table.mask & (table["birth"] == 0), _FRAMES)
    frames, size = scene.keyframes.take(index, "picture", "picture_depth").keep(exists), scene.keyframes.size("picture")
    cameras, poses = cameras_of(frames, scene.camera, size), PoseTW(frames["pose"]).where(frames.mask)
    pixel, depth, lands = land(cells["position"], cameras, poses, cells.mask[:, None] & frames.mask[..., None])
    points = cameras.unproject(resize_depth(frames["picture_depth"], size)).flatten(2, 3)
    points, depth = points.take_along_dim(pixel[..., None], 2), depth.clamp_min(0.05)
    shows = lands & ((points[..., 2] / depth - 1).abs() < _SAME_SURFACE)
    offset = points @ poses.R.mT + poses.t[:, :, None] - cells["position"][:, None]
    gap = (offset * cells["normal"][:, None]).sum(3).abs() / depth
    # A pixel's worth of cells counts once, however near they are.
    weight = ((cells["size"][:, None] / depth).square() * shows).where(shows, 0)
    total = weight.sum(2, keepdim=True)
    weight, share = weight / total.clamp_min(1e-9), total / total.sum(1, keepdim=True).clamp_min(1e-9)

    def mean(values: Tensor) -> Tensor:
        return (weight[:, :, None] @ values)[:, :, 0]

    stored, their_frames = cells["features"][:, None, :, :channels], cells["features"][:, None, :, channels + 2, None]
    shown = frames["picture"].flatten(3).gather(3, pixel[:, :, None].expand(-1, -1, channels, -1)).mT
    usual = mean(shown)
    error, contrast = (mean((shown - x).abs()).mean(2) for x in (stored, usual[:, :, None]))
    contrast = contrast.maximum(_LEAST_CONTRAST * usual.mean(2))
    of_cells, then, now = (x.mean(2).clamp_min(1e-2).log() for x in (mean(stored), mean(their_frames), usual))
    dimness, gain, gap = then - of_cells, now - of_cells, mean(gap.where(shows, 0)[..., None])[..., 0]
    found = torch.stack([error, contrast, dimness.square(), dimness * gain, gap], 2)
    error, contrast, dimness, response, gap = (found * share).sum(1).unbind(1)
    fit = 1 / (1 + (error / (_LOOSE * contrast + 1e-6)).clamp_max(10) ** 10)
    metering = (response / (dimness + _LEAST_EVIDENCE)).clamp(0, 1)
    return torch.stack([fit, (1 - fit) * metering, (1 - fit) * (1 - 1 / (1 + (gap / _LOOSE_DEPTH) ** 4))], 1)


def _evenly(wanted: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Indices ``[B, .]`` of up to ``most`` of the true entries of ``wanted``, and their mask."""
    total, slot = wanted.cumsum(1), torch.arange(min(most, wanted.shape[1]), device=wanted.device)
    rank = slot * total[:, -1:].clamp_min(most) // most
    return torch.searchsorted(total, rank + 1).clamp_max(wanted.shape[1] - 1), slot < total[:, -1:]
