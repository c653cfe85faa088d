"""Depth networks and time-of-flight sensors leave pixels hanging between the two surfaces at an edge.

A camera that later passes by them would see nothing else.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.geometry import Camera
from vin.modules.surface import relative_noise

_FLYING, _EDGE, _SLOPE = 0.02, 0.1, 0.15  # of the depth
_FLYING_SHARE = 0.12  # of the pixels at edges
_DIRECTIONS = [(down, across) for down in (-1, 0, 1) for across in (-1, 0, 1) if down or across]


def land_flying_pixels(depth: Tensor, camera: Camera) -> Tensor:
    """Put each flying pixel of ``[B, T, H, W]`` on the nearest surface that it touches; with none, it gets no depth."""
    with torch.no_grad():
        inverse = depth.reciprocal().where(depth > 0, torch.nan)
        flying = _find(inverse, relative_noise(depth, camera))
        if not flying.any():
            return depth
        sound, (height, width) = pad(inverse.masked_fill(flying, torch.nan), (2,) * 4, value=torch.nan), depth.shape[2:]
        near, far = (
            torch.stack(
                [sound.narrow(2, 2 + k * y, height).narrow(3, 2 + k * x, width)[flying] for y, x in _DIRECTIONS]
            )
            for k in (1, 2)
        )
        candidates = (near + (near - far).where((near - far).abs() < _SLOPE * near, 0)).reciprocal()
        apart, best = (candidates / depth[flying] - 1).abs().nan_to_num(1.0).min(0, keepdim=True)
    return depth.masked_scatter(flying, candidates.gather(0, best).where(apart < 1, 0))


def _find(inverse: Tensor, noise: Tensor) -> Tensor:
    """The flying pixels of the frames where they are common. In clean depth the few that look alike are thin faces."""
    tolerance = inverse * (_FLYING + 4 * noise[..., None, None])
    loose, at_edge = [], torch.zeros_like(inverse, dtype=torch.bool)
    for axis, margins in ((3, (2, 2)), (2, (0, 0, 2, 2))):
        # Inverse depth is linear along a plane, so a pixel on a surface lines up with two of its neighbours.
        bend = pad(inverse, margins, value=torch.nan).diff(n=2, dim=axis).abs_()
        before, across, after = (bend.narrow(axis, start, inverse.shape[axis]) for start in range(3))
        loose.append(before.fmin(across).fmin(after) > tolerance)
        at_edge |= across > _EDGE * inverse
    adrift, edges = ((x & at_edge).sum((2, 3), keepdim=True) for x in (loose[0] & loose[1], at_edge))
    return (loose[0] | loose[1]) & (adrift > _FLYING_SHARE * edges)
