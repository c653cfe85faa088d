"""Which cells a view shows."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.geometry import Camera, PinholeCamera, PoseTW
from vin.geometry.z_buffer import clearance, view_planes
from vin.memory.learned.sighting import dot
from vin.modules.cells import worth
from vin.modules.constants import constant
from vin.modules.surface import pixel_angle
from vin.modules.table import Table

_RIM, _RIM_PIXELS = 5.0, 3  # cell sizes, and pixels beyond them, from a splat's centre to its rim
_TURNED_AWAY = -0.4  # the cosine below which a cell shows its back
_STRAY_PIXELS = 2.5  # across which a cell may be drawn for each sighting of it, up to four


class Shown(NamedTuple):
    """Masks ``[B, Q, N]``."""

    measured: Tensor  # and facing the camera
    guessed: Tensor


@torch.no_grad()
def in_view(cells: Table, map_from_target: PoseTW, camera: PinholeCamera) -> Tensor:
    """The cells ``[B, N]`` whose splats may touch some view. Most of a large map lies outside."""
    shift = constant(((0, 0, _RIM_PIXELS), (0, 0, _RIM_PIXELS), (0, 0, 0)), camera.intrinsics)
    wider = PinholeCamera(camera.intrinsics + shift, camera.width + 2 * _RIM_PIXELS, camera.height + 2 * _RIM_PIXELS)
    within = clearance(view_planes(wider, map_from_target), pad(cells["position"], (0, 1), value=1.0)[:, None])
    return within.amin(2).amax(1) > -_RIM * cells["size"]


@torch.no_grad()
def choose(
    cells: Table, measured: Tensor, map_from_target: PoseTW, camera: Camera, has_strays: Tensor, cell_size: float
) -> Shown:
    """Sort the cells, of which some were ``measured`` ``[B, N]``, for each view.

    Args:
        has_strays: ``[B]``. A depth network leaves cells in mid-air, and one seen from close by would fill the view.
    """
    position, normal, weight, size = (cells[name] for name in ("position", "normal", "weight", "size"))
    above, distance = (
        map_from_target.t @ normal.mT - dot(normal, position)[:, None],
        torch.cdist(map_from_target.t, position),
    )
    faces, guessed = above > _TURNED_AWAY * distance, (cells.mask & ~measured)[:, None]
    if has_strays.any():
        footprint = size / (1.3 * (2 - measured.to(size)))  # of the pixel that gives a cell this size
        sightings = (weight / worth(footprint, measured, cell_size)).clamp(1, 4)
        widest = _STRAY_PIXELS * sightings[:, None] * pixel_angle(camera, distance) * distance
        is_kept = (size[:, None] < widest) | ~has_strays[:, None, None]
        faces, guessed = faces & is_kept, guessed & is_kept
    return Shown(faces & measured[:, None], guessed)
