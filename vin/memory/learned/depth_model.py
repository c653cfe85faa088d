"""The errors of depth that no single frame shows, estimated on the way: a scale per frame, a smooth warp,
and the error in pose that all of a frame's matches share.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.memory.learned.chunk import Chunk
from vin.memory.learned.odometry import Belief, rescaled
from vin.memory.learned.sensors import sensor_of
from vin.memory.learned.sighting import Shortlist, Sighting
from vin.modules.constants import constant
from vin.modules.surface import median

_LEAST_WOBBLE, _FIRST_WOBBLE, _SENSOR_WOBBLE, _MOST_WOBBLE = 3e-4, 0.01, 0.02, 0.07
_FIRST_JITTER = (1.0, 3.0, 3.0, 3.0)  # radians and metres, per unit of relative depth noise
_HARMLESS_WARP, _DISTRUST_PER_WARP = 0.004, 3.0
_GOOD_ODOMETRY = 0.025  # metres over a metre
_RATE = 0.4  # the share of the way that an estimate moves at each commit


def apply(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices @ vectors[..., None])[..., 0]


@torch.no_grad()
def shared_variance(chunk: Chunk, belief: Belief) -> tuple[Tensor, Tensor]:
    """The variance ``[B, L, 4]`` in yaw and position that no number of matches in one frame averages out.

    First comes the frame's own part, and then the whole: depth that warps or wobbles bends the map as well, so that
    fitting it says little about the true pose.
    """
    seen, measured = chunk.pixels(), chunk.nearest > 0
    noise = median((seen.noise / seen.depth).where(measured & (seen.depth > 0), torch.nan))
    own = bent = noise[..., None] * belief.jitter.exp()[:, None]
    if sensor_of(chunk.camera).scales:
        # Under poor odometry it is more likely the map that is off, and distrust would only make that worse.
        bent = own + (_DISTRUST_PER_WARP * good_odometry(belief) * (belief.warp - _HARMLESS_WARP).relu())[:, None, None]
        bent = bent + _SENSOR_WOBBLE * (wobble(belief)[:, None, None] / _SENSOR_WOBBLE) ** 5
    lengths = constant(_FIRST_JITTER, noise).double()
    return (own * lengths).square(), (bent * lengths).square()


def is_metric(belief: Belief) -> Tensor:
    """``[B]``: whether the depth is a sensor's, and good enough to close loops with."""
    return wobble(belief) < _SENSOR_WOBBLE


def good_odometry(belief: Belief) -> Tensor:
    """``[B]``, in (0, 1): that the odometry is better than warped depth could make it."""
    return 1 / (1 + (belief.noise()[:, 1:].mean(1) / _GOOD_ODOMETRY) ** 6)


def wobble(belief: Belief) -> Tensor:
    """``[B]``: the spread of the log of a frame's depth scale."""
    return _FIRST_WOBBLE * belief.wobble.exp()


def revise_jitter(
    belief: Belief, variance: Tensor, information: Tensor, misfit: Tensor, unsure: Tensor, frames: Tensor
) -> Belief:
    """Learn from each frame's ``misfit`` to the path found, whose own covariance there is ``unsure``."""
    found = (variance * apply(information, misfit).square()).sum(1)
    expected = (variance * (information - information @ unsure @ information).diagonal(dim1=2, dim2=3)).sum(1)
    return belief._replace(
        jitter=rescaled(belief.jitter, found, expected, belief, frames).clamp(-3, 2).to(belief.jitter)
    )


def eliminate_scale(
    information: Tensor, gradient: Tensor, scale: Tensor, belief: Belief
) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
    """Normal equations of each frame's pose alone, and the function from a step of that pose to the new log scale."""
    prior = wobble(belief)[:, None] ** -2
    own, shared, pull = information[..., 4, 4] + prior, information[..., :4, 4], gradient[..., 4] + prior * scale
    ratio = shared / own[..., None]

    def rescale(step: Tensor) -> Tensor:
        return (scale - pull / own - (ratio * step).sum(-1)).clamp(-0.3, 0.3).to(scale.dtype)

    reduced = information[..., :4, :4] - ratio[..., None] * shared[..., None, :]
    return reduced, gradient[..., :4] - ratio * pull[..., None], rescale


@torch.no_grad()
def revise_depth(
    belief: Belief, cells: Shortlist, sighting: Sighting, scale: Tensor, frames: Tensor, most_warp: float
) -> Belief:
    """Learn from the ``frames`` ``[B, L]`` of a tracked chunk how far their depth was off."""
    # A network's scale changes from frame to frame; a scale that only makes up for a bent map does not.
    jumps = pad(
        scale.diff().square().masked_fill(~(frames[:, 1:] & frames[:, :-1]), torch.nan), (0, 1), value=torch.nan
    )
    seen, tracked = sighting.seen, jumps.isfinite().sum(1) >= 3
    variance = median(jumps) / (2 * 0.6745**2)
    variance = torch.lerp((2 * belief.wobble).exp(), variance / _FIRST_WOBBLE**2, _RATE * tracked.to(scale))
    spread = (variance.log() / 2).clamp(*(math.log(x / _FIRST_WOBBLE) for x in (_LEAST_WOBBLE, _MOST_WOBBLE)))

    near = frames[..., None] & sighting.valid & (seen.measured > 0) & (sighting.distance.abs() < 0.08 * seen.depth)

    def typical(values: Tensor) -> Tensor:
        return median(values.masked_fill(~near, torch.nan).flatten(1))

    expected, squared_depth = sighting.variance + cells.variance, seen.depth.square()
    excess = typical(sighting.distance.square() / squared_depth) / 0.6745**2 - typical(expected / squared_depth)
    rate = (frames.sum(1) / belief.steps.clamp_min(1)).clamp(_RATE, 1)
    warp = (belief.warp.square() + rate * excess).clamp(0, most_warp**2).sqrt()
    return belief._replace(wobble=spread, warp=warp)
