"""The warped keyframes are brought into register with each other.

Real depth and poses are slightly off, so a plain blend shows each edge twice. The view's depth is smoothed,
Gauss-Newton steps on the pictures correct it, and a last step gives each keyframe a smooth flow towards the blend.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.memory.learned.grids import size_of, strided
from vin.memory.learned.warp import Sources
from vin.modules.constants import constant
from vin.modules.filters import resize, sample, smooth

_DEPTH_WINDOWS, _FLOW_WINDOW = (4, 2), 16  # pixels
_DEPTH_DAMPING, _FLOW_DAMPING = 3e-4, 2e-4
_JAGGED = 1.0  # pixels; smoothing that would move a point further is at an outline, and is mostly left undone
_OUTLYING = 0.05  # of the brightness


@torch.no_grad()
def register(sources: Sources, grey: Tensor, weight: Tensor, inverse_depth: Tensor, position: Tensor) -> Tensor:
    """What to add to the ``position`` at which each pixel lands in the keyframes' ``grey`` ``[N, K, 1, H, W]``."""
    images, pixel = with_slopes(grey), constant((2 / grey.shape[4], 2 / grey.shape[3]), grey)[:, None, None]
    # Pixels of a keyframe by which a point moves, for each unit of the log of its inverse depth.
    epipolar = (sources.land(1.01 * inverse_depth).position - position) * (100 / pixel)
    shift = epipolar * (smooth(smooth(inverse_depth)) / inverse_depth).log()
    shift = shift / (shift / _JAGGED).square_().sum(2, keepdim=True).add_(1)
    for window in _DEPTH_WINDOWS:
        seen, slope = sample(images, position.addcmul(shift, pixel)).split([1, 2], 2)
        misfit = without_shading(((weight * seen).sum(1, keepdim=True) - seen) * (weight > 1e-12))
        trust = 1 / (misfit / _OUTLYING).square_().add_(1)
        along = (slope * epipolar).sum(2, keepdim=True)
        along = along - (weight * along).sum(1, keepdim=True)
        sums = _windows(((weight * trust * along) * torch.cat([misfit, along], 2)).sum(1, keepdim=True), window)
        step = resize((sums[:, :, :1] / (sums[:, :, 1:] + _DEPTH_DAMPING)).clamp(-0.3, 0.3), size_of(seen))
        shift = shift.addcmul(epipolar, step)
    return (shift + flow_step(misfit - along * step, slope, trust * (weight > 1e-12), _FLOW_WINDOW)) * pixel


def with_slopes(grey: Tensor) -> Tensor:
    """``grey`` ``[N, K, 1, H, W]``, and its slopes across and down."""
    padded = pad(grey, (1, 1, 1, 1, 0, 0), "replicate")
    across, down = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2], padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    return torch.cat([grey, across / 2, down / 2], 2)


def without_shading(misfit: Tensor) -> Tensor:
    return misfit - resize(_windows(misfit, 4), size_of(misfit))


def flow_step(misfit: Tensor, slope: Tensor, trust: Tensor, window: int, damping: float = _FLOW_DAMPING) -> Tensor:
    """Lucas and Kanade's, in pixels: where a picture with that ``slope`` would be brighter by the ``misfit``."""
    pulled = trust * slope
    sums = _windows(torch.cat([pulled * misfit, pulled * slope, pulled[:, :, :1] * slope[:, :, 1:]], 2), window)
    pull, diagonal, mixed = sums.split([2, 2, 1], 2)
    diagonal = diagonal + damping
    flow = (diagonal.flip(2) * pull - mixed * pull.flip(2)) / (diagonal.prod(2, keepdim=True) - mixed.square())
    return resize(flow.clamp(-2, 2), size_of(misfit))


def _windows(images: Tensor, side: int) -> Tensor:
    """Means over overlapping windows that lie ``side`` pixels apart."""
    return smooth(images, strided(size_of(images), side))
