"""The hard z-buffer: each point lands in one pixel, and the nearest wins."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from vin.geometry.cameras import AngularCamera, Camera, PinholeCamera, Projection
from vin.geometry.pose import PoseTW
from vin.geometry.solver import full_precision

_SLACK = 0.004  # of the image and of the distance from the origin: more than a TF32 matmul rounds by


class Landing(NamedTuple):
    """Where points fall; each is ``[B, Q, N]``."""

    pixel: Tensor  # row * width + column; 0 where not visible
    depth: Tensor
    visible: Tensor  # inside the image and beyond the near limit, though perhaps occluded


class ZBuffer(NamedTuple):
    """Each is ``[B, Q, H, W]``."""

    depth: Tensor  # inf where no point lands
    # Of the nearest point (the first, on a tie); -1 where none lands.
    index: Tensor  # type: ignore[assignment]


def land(
    points: Tensor, camera: Camera, world_from_camera: PoseTW, mask: Tensor | None = None, near: float = 0.05
) -> Landing:
    """The pixel of each of ``points`` ``[B, N, 3]`` in views ``[B, Q]``; ``mask`` is ``[B, N]`` or ``[B, Q, N]``."""
    # `PoseTW.transform` with the points along the last axis, which is several times faster on a CPU.
    back, (x, y, z) = world_from_camera.inverse(), points.mT.contiguous()[:, None].split(1, 2)
    by_x, by_y, by_z = back.R.split(1, 3)
    local = (by_x * x).addcmul_(by_y, y).addcmul_(by_z, z).add_(back.t[..., None]).mT
    at = camera.expand(*world_from_camera.shape).project(local)
    return find_pixels(at, camera, None if mask is None else mask[:, None] if mask.ndim == 2 else mask, near)


def find_pixels(at: Projection, camera: Camera, mask: Tensor | None = None, near: float = 0.05) -> Landing:
    """The pixel that each projected point falls in, or 0 if there is none."""
    column, row, depth = at
    column, row = (column + 0.5).floor_(), (row + 0.5).floor_()
    if isinstance(camera, AngularCamera) and camera.wraps:
        column = column % camera.width  # a point straight behind lies on the edge of the last column
    # Comparisons cost several times as much as arithmetic, so there is one: on the least of the margins.
    margin = (depth - near).minimum(column).minimum(camera.width - 1 - column)
    visible = margin.minimum(row).minimum(camera.height - 1 - row) >= 0
    visible = visible if mask is None else visible & mask
    return Landing(torch.where(visible, column.add(row, alpha=camera.width), 0).long(), depth, visible)


def view_planes(camera: PinholeCamera, world_from_camera: PoseTW) -> Tensor:
    """The four sides ``[B, Q, 4, 4]`` of each view, set a little outside it, for `clearance`."""
    across, down, ahead = camera.expand(*world_from_camera.shape).intrinsics.unbind(-2)
    margin = 0.5 + _SLACK * max(camera.width, camera.height)
    right, bottom = (size - 1 + margin for size in (camera.width, camera.height))
    sides = across + margin * ahead, right * ahead - across, down + margin * ahead, bottom * ahead - down
    poses = world_from_camera[:, :, None]
    normal = poses.rotate(normalize(torch.stack(sides, 2), dim=-1))
    offset = _SLACK * poses.t.norm(dim=-1) - (normal * poses.t).sum(-1)
    return torch.cat([normal, offset[..., None]], -1)


def clearance(planes: Tensor, points: Tensor) -> Tensor:
    """``[..., P, N]``, positive where homogeneous ``points`` ``[..., N, K]`` lie within ``planes`` ``[..., P, K]``."""
    with full_precision(points):
        return planes.to(points) @ points.mT


@torch.no_grad()
def z_buffer(
    points: Tensor, camera: Camera, world_from_camera: PoseTW, mask: Tensor | None = None, near: float = 0.05
) -> ZBuffer:
    """Render the nearest of ``points`` per pixel. The arguments are those of `land`."""
    pixel, depth, visible = land(points, camera, world_from_camera, mask, near)
    count, shape = points.shape[1], (*pixel.shape[:2], camera.height * camera.width)
    depth = depth.masked_fill(~visible, torch.inf)
    front = depth.new_full(shape, torch.inf).scatter_reduce_(2, pixel, depth, "amin")
    winner = torch.where(visible & (depth == front.gather(2, pixel)), torch.arange(count, device=pixel.device), count)
    index = pixel.new_full(shape, count).scatter_reduce_(2, pixel, winner, "amin")
    size = camera.height, camera.width
    return ZBuffer(front.unflatten(2, size), index.masked_fill_(index == count, -1).unflatten(2, size))
