"""How well the map has foretold the pictures so far, which says how boldly the next one may be drawn."""

from typing import NamedTuple

import torch
from torch import Tensor

from vin.memory.learned.chunk import Chunk
from vin.memory.learned.odometry import Belief
from vin.memory.learned.sighting import Shortlist, Sighting, per_pixel
from vin.modules.unet import blur

_KEPT = 0.97  # of the record, at each commit
_LOOSE = 0.4  # the error, as a share of the contrast, at which a map is trusted by half
_LOOSE_WARP = 0.008  # of the depth; the same for the error in shape
_LEAST_CONTRAST = 0.3  # of the brightness, so that a blank wall is not judged too harshly
_SOFTENING = 0.5  # of the finest detail, which a loose map misplaces
_LEAST_EVIDENCE = 0.1  # of an automatic exposure, in squared log brightness


class Calibration(NamedTuple):
    fit: Tensor  # 1 while frames look as their cells do, and soon 0 if not, as real hand-held ones often do not
    metering: Tensor  # how far the camera makes up for a dark view: 0 for not at all, and 1 for wholly

    @classmethod
    def of(cls, record: Tensor) -> "Calibration":
        """From the sums ``[B, 4]`` that `extend_record` keeps."""
        error, contrast, dimness, response = record.unbind(-1)
        fit = 1 / (1 + (error / (_LOOSE * contrast + 1e-6)).clamp_max(10) ** 10)
        return cls(fit, (1 - fit) * (response / (dimness + _LEAST_EVIDENCE)).clamp(0, 1))


@torch.no_grad()
def extend_record(record: Tensor, cells: Shortlist, sighting: Sighting, chunk: Chunk, channels: int) -> Tensor:
    """Add how the frames of ``chunk`` differ from the cells that they show."""
    weight = sighting.agreement * sighting.seen.measured
    weight = weight / per_pixel(weight, sighting, chunk).gather(2, sighting.pixel).clamp_min(1)
    total = weight.sum(-1, keepdim=True)

    def mean(values: Tensor) -> Tensor:
        return (weight[..., None, :] @ values)[..., 0, :] / total.clamp_min(1e-6)

    stored, shown = cells.features[..., :channels], sighting.seen.features[..., :channels]
    usual = mean(shown)
    error, contrast = (mean((shown - x).abs()).mean(-1) for x in (stored, usual[..., None, :]))
    contrast = contrast.maximum(_LEAST_CONTRAST * usual.mean(-1))
    brightness = mean(stored), mean(cells.features[..., channels + 2, None]), usual
    of_cells, of_their_frames, of_this_frame = (x.mean(-1).clamp_min(1e-2).log() for x in brightness)
    dimness, gain = of_their_frames - of_cells, of_this_frame - of_cells
    found = torch.stack([error, contrast, dimness.square(), dimness * gain], -1)
    return _KEPT * record + (found * total / chunk.depth.shape[2]).sum(1)


def looseness(belief: Belief) -> Tensor:
    """``[B]``, near 1 where frames fit the map neither in colour nor in shape. Fine texture spoils the colour alone."""
    return (1 - Calibration.of(belief.record).fit) * (1 - 1 / (1 + (belief.warp / _LOOSE_WARP) ** 4))


def soften(appearance: Tensor, fit: Tensor) -> Tensor:
    """``appearance`` ``[N, C, H, W]``, with less of its finest detail the worse the ``fit`` ``[N, 1, H, W]`` is."""
    return appearance.lerp(blur(appearance, 2), _SOFTENING * (1 - fit))
