"""The warped keyframes are brought into register with each other, in exposure and in position.

Real depth and poses are slightly off, so a plain blend shows each edge twice. Gauss-Newton steps on the pictures first
correct the view's depth, and then give each keyframe a smooth flow towards the blend.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.memory.learned.grids import size_of, strided
from vin.memory.learned.warp import Landing, Sight, Sources
from vin.modules.constants import constant
from vin.modules.filters import resize, sample, smooth

_DEPTH_WINDOWS, _FLOW_WINDOWS = (4, 2), (16, 4)  # pixels, in each step
_DEPTH_DAMPING, _FLOW_DAMPING = 3e-4, 2e-4
_LEAST_OVERLAP = 0.01  # of the view, from which a gain is half believed
_OUTLYING = 0.05  # of the brightness
_GAIN_PRIOR = 0.002  # of a view's total brightness; it steadies a keyframe that shows little


class Registered(NamedTuple):
    inverse_depth: Tensor
    landing: Landing  # by that depth
    flows: Tensor  # [N, K, S, 2, h, w], to add to its position: one for each size of window
    sight: Sight


def exposure_gain(pictures: Tensor, reference: Tensor, weight: Tensor) -> Tensor:
    """The factors ``[..., C, 1, 1]`` that give ``pictures`` the brightness of ``reference``, where ``weight`` is."""
    wanted, found = ((x * weight).mean((-2, -1), keepdim=True).clamp_min(0) for x in (reference, pictures))
    return (wanted + _GAIN_PRIOR) / (found + _GAIN_PRIOR)


def equalise(pictures: Tensor, weight: Tensor, visible: Tensor) -> Tensor:
    """Gains ``[N, K, C, 1, 1]`` that make the pictures agree where they overlap, and keep their weighted mean."""
    count, shared = pictures.shape[1], visible.flatten(3)[:, :, 0]
    means = (pictures * visible).flatten(3).transpose(1, 2) @ shared.mT[:, None] / shared.shape[2]  # [N, C, K, K]
    means, share = means.clamp_min(0) + _GAIN_PRIOR / 4, weight.mean((2, 3, 4))
    links = (shared @ shared.mT / shared.shape[2])[:, None]
    pull = (links * (means.mT / means).log()).sum(3, keepdim=True)
    system = torch.diag_embed(links.sum(3) + _LEAST_OVERLAP) - links
    log_gain = torch.linalg.solve_ex(system.expand(-1, means.shape[1], count, count), pull).result[..., 0].mT
    log_gain = log_gain - (share[..., None] * log_gain).sum(1, keepdim=True) / share.sum(1)[:, None, None].clamp_min(
        1e-6
    )
    return log_gain.clamp(-1.5, 1.5).exp()[..., None, None]


def shares(prior: Tensor, visible: Tensor) -> Tensor:
    """Each keyframe's share of each pixel, from its ``prior`` ``[N, K]`` and how well it sees that pixel."""
    weight = prior[..., None, None, None] * visible
    return weight / weight.sum(1, keepdim=True).clamp_min(1e-12)


def register(sources: Sources, grey: Tensor, prior: Tensor, inverse_depth: Tensor, exposed: bool) -> Registered:
    """From the keyframes' ``grey`` ``[N, K, 1, H, W]``, which differ by a gain if they are ``exposed``."""
    landing = sources.land(inverse_depth)
    sight = sources.sight(landing, inverse_depth)
    with torch.no_grad():
        weight, images = shares(prior, sight.visible), _with_slopes(grey)
        if exposed:
            images = images * equalise(sample(grey, landing.position), weight, sight.confirmed)
        pixel = constant((2 / grey.shape[4], 2 / grey.shape[3]), grey)[:, None, None]
        # Pixels of a keyframe by which a point moves, for each unit of the log of its inverse depth.
        epipolar = (sources.land(1.01 * inverse_depth).position - landing.position) * (100 / pixel)
        position, change = landing.position.detach(), torch.zeros_like(inverse_depth)
        for window in _DEPTH_WINDOWS:
            step = _depth_step(sample(images, position), epipolar, weight, window)
            position, change = position.addcmul(epipolar * pixel, step), change + step
    inverse_depth = inverse_depth * (1 + change)
    landing = sources.land(inverse_depth)
    with torch.no_grad():
        flows = [torch.zeros_like(position)]
        for window in _FLOW_WINDOWS:
            seen = sample(images, landing.position + sum(flows))
            flows.append(_flow_step(seen, weight, sight.visible, window) * pixel)
    return Registered(inverse_depth, landing, torch.stack(flows[1:], 2), sight)


def _with_slopes(grey: Tensor) -> Tensor:
    padded = pad(grey, (1, 1, 1, 1, 0, 0), "replicate")
    across, down = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2], padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    return torch.cat([grey, across / 2, down / 2], 2)


def _windows(images: Tensor, side: int) -> Tensor:
    """Means over overlapping windows that lie ``side`` pixels apart."""
    return smooth(images, strided(size_of(images), side))


def _misfit(grey: Tensor, weight: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    """The blend less each keyframe, without what shading would explain, and a robust weight for that."""
    misfit = ((weight * grey).sum(1, keepdim=True) - grey) * visible.sign()
    misfit = misfit - resize(_windows(misfit, 4), size_of(misfit))
    return misfit, visible / (misfit / _OUTLYING).square_().add_(1)


def _depth_step(seen: Tensor, epipolar: Tensor, weight: Tensor, window: int) -> Tensor:
    misfit, trust = _misfit(seen[:, :, :1], weight, weight)
    slope = (seen[:, :, 1:] * epipolar).sum(2, keepdim=True)
    slope = slope - (weight * slope).sum(1, keepdim=True)
    sums = _windows(((trust * slope) * torch.cat([misfit, slope], 2)).sum(1, keepdim=True), window)
    return resize((sums[:, :, :1] / (sums[:, :, 1:] + _DEPTH_DAMPING)).clamp(-0.3, 0.3), size_of(seen))


def _flow_step(seen: Tensor, weight: Tensor, visible: Tensor, window: int) -> Tensor:
    """Lucas and Kanade's, in pixels."""
    (misfit, trust), slope = _misfit(seen[:, :, :1], weight, visible), seen[:, :, 1:]
    pulled = trust * slope
    sums = _windows(torch.cat([pulled * misfit, pulled * slope, pulled[:, :, :1] * slope[:, :, 1:]], 2), window)
    pull, diagonal, mixed = sums.split([2, 2, 1], 2)
    diagonal = diagonal + _FLOW_DAMPING
    flow = (diagonal.flip(2) * pull - mixed * pull.flip(2)) / (diagonal.prod(2, keepdim=True) - mixed.square())
    return resize(flow.clamp(-2, 2), size_of(seen))
