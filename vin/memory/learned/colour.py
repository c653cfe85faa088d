"""Aligns a picture by its brightness, which holds the directions that a bare wall or corridor leaves free."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.geometry import PinholeCamera, PoseTW
from vin.geometry.robust import Cauchy
from vin.geometry.solver import Residuals
from vin.memory.learned.chunk import Chunk
from vin.memory.learned.sighting import Shortlist, Sighting, dot, jacobian

_NOISE, _SHIFT = 0.04, 0.4  # of a cell's brightness, and in pixels of where it was seen
_WORTH = 0.3  # of a match, since neighbours share their errors of light and blur


@torch.no_grad()
def brightness_slopes(chunk: Chunk, channels: int) -> Tensor:
    """Each pixel's change in brightness per metre that a point moves in the camera's frame, ``[B, L, H * W, 3]``."""
    assert isinstance(chunk.camera, PinholeCamera)
    seen, focal = chunk.pixels(), chunk.camera.intrinsics.diagonal(dim1=-2, dim2=-1)[:, :, None, :2]
    image = seen.features[..., :channels].mean(-1).flatten(0, 1).unflatten(1, (chunk.camera.height, -1))
    image = pad(image, (1, 1, 1, 1), "replicate")
    steps = image[:, 1:-1, 2:] - image[:, 1:-1, :-2], image[:, 2:, 1:-1] - image[:, :-2, 1:-1]
    across, depth = seen.point.split([2, 1], -1)
    slope = torch.stack(steps, -1).view_as(across) * focal / (2 * depth)
    return torch.cat([slope, -(slope * across).sum(-1, keepdim=True) / depth], -1)


def colour_residuals(
    cells: Shortlist, sighting: Sighting, slopes: Tensor, map_from_camera: PoseTW, weight: Tensor, channels: int
) -> Residuals:
    """Each cell's brightness less the frame's where it falls, given the ``weight`` ``[B * L, M]`` of its match."""
    slope = slopes.take_along_dim(sighting.pixel[..., None], 2) @ map_from_camera.R.mT
    with torch.no_grad():
        stored, shown = (x[..., :channels].mean(-1) for x in (cells.features, sighting.seen.features))
        total, usual = ((x * sighting.agreement).sum(-1, keepdim=True) + 1e-3 for x in (shown, stored))
        variance = _NOISE**2 + dot(slope, slope) * (_SHIFT * sighting.seen.footprint.maximum(cells.size)).square()
    # The slope is square to the pixel's ray, so this needs no depth.
    values = stored * total / usual - shown - dot(slope, cells.position - map_from_camera.t[:, :, None])
    by_pose = jacobian(cells._replace(normal=slope), map_from_camera.t, False).flatten(0, 1)[:, :, None]
    return Residuals(values.flatten(0, 1)[..., None], by_pose, 1 / variance.flatten(0, 1), Cauchy(2.0), _WORTH * weight)
