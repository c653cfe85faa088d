"""Which snapshots show a view best, and what they offer for each of its pixels."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, grid_sample, interpolate

from vin.geometry import Camera, PinholeCamera, PoseTW
from vin.geometry.solver import full_precision
from vin.geometry.z_buffer import find_pixels
from vin.modules.constants import constant
from vin.modules.surface import pixel_angle
from vin.modules.table import Table, take_rows
from vin.modules.unet import blur

_CONSULTED = 4
_SPREAD = 3  # blurs of the difference in exposure and tint
_PROBES = 8  # across a view and down it, by which snapshots are chosen
_SAME = 0.04  # of the depth
_HALF_PARALLAX = 0.6  # radians, at which a snapshot is worth half
_UNCONFIRMED, _SATED = 0.25, 0.6  # the worth of a pixel whose depth does not agree; the share of a need that one meets


class _Seen(NamedTuple):
    """A view's pixels in some snapshots, ``[B, Q, K, H * W]``."""

    position: Tensor  # [..., 2], column and row
    pixel: Tensor
    inside: Tensor
    depth: Tensor
    coarser: Tensor  # the width of a snapshot's pixel there, over the view's
    parallax: Tensor  # radians


def _look(depth: Tensor, camera: Camera, snapshot_from_view: PoseTW, theirs: PinholeCamera, angle: Tensor) -> _Seen:
    """From the views' ``depth`` ``[B, Q, H, W]``, and the ``angle`` of their pixels."""
    rays = camera.unproject(depth).flatten(2, 3)[:, :, None] @ snapshot_from_view.R.mT
    points = rays + snapshot_from_view.t[..., None, :]
    at = theirs.project(points)
    pixel, _, inside = find_pixels(at, theirs)
    distance, focal = at.depth.clamp_min(0.05), theirs.intrinsics[..., 0, :1].abs().clamp_min(1)
    coarser = distance / focal / (depth * angle).flatten(2)[:, :, None]
    parallax = cosine_similarity(rays, points, -1).clamp(-1, 1).acos()
    return _Seen(torch.stack([at.column, at.row], -1), pixel, inside, distance, coarser, parallax)


@torch.no_grad()
def choose_snapshots(
    snapshots: Table, map_from_snapshot: PoseTW, map_from_view: PoseTW, camera: Camera, depth: Tensor, coverage: Tensor
) -> dict[str, Tensor]:
    """Those ``[B, Q, K]`` that together show most of each view, whose ``depth`` and ``coverage`` are ``[B, Q, H, W]``.

    Their ``pose`` is from the view's frame to theirs. A missing one has a pose of zeros, and so sees nothing.
    """
    pictures, size = snapshots["picture"], (min(_PROBES, camera.height), min(_PROBES, camera.width))
    probes, need = (interpolate(x, size, mode="nearest-exact") for x in (depth, coverage))
    poses = map_from_snapshot.inverse()[:, None] @ map_from_view[:, :, None]
    theirs = PinholeCamera(snapshots["intrinsics"][:, None], pictures.shape[4], pictures.shape[3])
    seen = _look(probes, camera.resized(size[1], size[0]), poses, theirs, pixel_angle(camera, depth))
    measured = pictures[:, None, :, 3].flatten(3).expand(*poses.shape, -1).gather(3, seen.pixel)
    behind = measured / seen.depth - 1
    unhidden = seen.inside & ((behind > -_SAME) | (measured == 0))
    worth = (behind.abs() < _SAME).to(depth).clamp_min(_UNCONFIRMED) * unhidden
    worth = worth / (1 + (seen.parallax / _HALF_PARALLAX).square()) / seen.coarser.clamp_min(1)
    worth, need, chosen, useful = worth.where(snapshots.mask[:, None, :, None], 0), need.flatten(2), [], []
    for _ in range(_CONSULTED):
        gain, best = (worth * need[:, :, None]).sum(3).max(2)
        need = need * (1 - _SATED * worth.take_along_dim(best[..., None, None], 2)[:, :, 0])
        worth = worth.scatter(2, best[..., None, None].expand(-1, -1, 1, worth.shape[3]), 0)
        chosen.append(best)
        useful.append(gain > 0)
    index = torch.stack(chosen, 2)
    pose = poses.tensor().take_along_dim(index[..., None], 2).where(torch.stack(useful, 2)[..., None], 0)
    return {
        "picture": take_rows(pictures, index),
        "intrinsics": take_rows(snapshots["intrinsics"], index),
        "pose": pose,
    }


def make_offers(chosen: dict[str, Tensor], appearance: Tensor, depth: Tensor, camera: Camera) -> Tensor:
    """What `Retoucher` takes, for views of an ``appearance`` ``[B * Q, 3, H, W]`` and a ``depth`` ``[B, Q, H, W]``."""
    pictures, decoded = chosen["picture"].flatten(0, 2), appearance.repeat_interleave(_CONSULTED, 0)
    size, shape = (pictures.shape[3], pictures.shape[2]), (len(pictures), -1, *depth.shape[2:])
    with torch.no_grad(), full_precision(depth):
        theirs = PinholeCamera(chosen["intrinsics"], *size)
        seen = _look(depth, camera, PoseTW(chosen["pose"]), theirs, pixel_angle(camera, depth))
        grid = ((2 * seen.position + 1) / constant(size, seen.position) - 1).clamp(-2, 2)
        smooth = grid_sample(pictures[:, :3], grid.view(len(pictures), *shape[2:], 2), "bicubic", "border", False)
        index = seen.pixel.view(len(pictures), 1, -1).expand(-1, 4, -1)
        nearest, measured = pictures.flatten(2).gather(2, index).view(shape).split(3, 1)
        off_centre = (4 * (seen.position - seen.position.round()).abs() - 1).mT.reshape(shape)
        inside, distance, coarser, parallax = (x.view(shape) for x in seen[2:])
        has_depth = measured > 0
        behind = (20 * (measured / distance - 1)).asinh() * has_depth
        cues = [behind, has_depth, off_centre, 2 * coarser.log().clamp(-2, 2), 2 * parallax, inside]
        same = inside & has_depth & (behind.abs() < 0.7)
        ours, stored = ((same * x).sum((2, 3), keepdim=True).clamp_min(0) + 3 for x in (decoded, smooth))
        heeded = same + 0.1 * inside
    spread = blur(torch.cat([heeded * (smooth - decoded), heeded], 1), _SPREAD)
    colours = [*(x * (ours / stored) - decoded for x in (smooth, nearest)), spread[:, :3] / (spread[:, 3:] + 0.2)]
    return torch.cat([*colours, *cues], 1).where(inside, 0).unflatten(0, (-1, _CONSULTED))
