"""When the surface in each pixel of a target view was last seen, worked out from the reference poses and depth."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.data.episode import Episode
from vin.geometry import Camera, PinholeCamera, PoseTW, land
from vin.geometry.z_buffer import clearance, view_planes
from vin.modules.table import take_rows

NEVER = -1
_SAME_SURFACE_METRES, _SAME_SURFACE_FRACTION = 0.05, 0.03
# Points times frames compared at once: within a CPU's cache, or enough to fill a GPU.
_PAIRS_ON_CPU, _PAIRS_ON_GPU = 2**18, 2**24


def resample(image: Tensor, height: int, width: int) -> Tensor:
    """``image`` ``[..., H, W]`` on another grid, by the nearest pixel: depths are never mixed across an edge."""
    for axis, size in ((-2, height), (-1, width)):
        if image.shape[axis] != size:
            centres = (2 * torch.arange(size, device=image.device) + 1) * image.shape[axis] // (2 * size)
            image = image.index_select(axis, centres)
    return image


def sees(points: Tensor, depth: Tensor, camera: Camera, world_from_camera: PoseTW) -> Tensor:
    """Whether each of the depth images ``[B, S, H, W]`` shows each of ``points`` ``[B, N, 3]``: ``[B, S, N]``."""
    pixel, expected, inside = land(points, camera.resized(depth.shape[-1], depth.shape[-2]), world_from_camera)
    measured = depth.flatten(2).gather(2, pixel)
    tolerance = (_SAME_SURFACE_FRACTION * expected).clamp_min(_SAME_SURFACE_METRES)
    return inside & (measured > 0) & ((measured - expected).abs() <= tolerance)


def _surfaces(episode: Episode, target: Tensor, size: tuple[int, int] | None) -> tuple[Tensor, Tensor]:
    """The depths ``[B, Q, H, W]`` of the frames ``target``, and their points in the world ``[B, Q, H, W, 3]``."""
    height, width = size or episode.appearance.shape[-2:]
    depth = resample(take_rows(episode.depth, target), height, width)
    local = episode.camera.take(target).resized(width, height).unproject(depth)
    return depth, episode.world_from_camera.take(target)[:, :, None, None].transform(local)


@torch.no_grad()
def last_seen(
    episode: Episode, after: Tensor, target: Tensor, stride: int = 1, size: tuple[int, int] | None = None
) -> Tensor:
    """The latest frame, up to ``after``, that showed the surface in each pixel of the frame ``target``.

    A frame shows a surface if its depth there agrees within 5 cm or 3 %. Nothing waits for the device.

    Args:
        after: ``[B, Q]``, frame indices.
        target: ``[B, Q]``, frame indices.
        stride: Look only at every ``stride``-th frame, for that fraction of the work.
        size: ``(H, W)`` of the answer; by default the appearance's. A coarser one is less work.

    Returns:
        ``[B, Q, H, W]``, frame indices; `NEVER` where the surface was not seen or the pixel has no depth.
    """
    depth, points = _surfaces(episode, target, size)
    points = points.flatten(1, 3)
    limit = after[:, :, None, None].expand_as(depth).flatten(1)[:, None].int()
    latest = torch.full_like(limit[:, 0], NEVER)
    times = torch.arange(episode.length, device=depth.device, dtype=torch.int32)
    budget = _PAIRS_ON_CPU if depth.is_cpu else _PAIRS_ON_GPU
    span = max(budget // max(latest.numel(), 1), 1) * stride
    for start in range(0, episode.length, span):
        part = slice(None), slice(start, start + span, stride)
        time = times[part[1], None]
        seen = sees(points, episode.depth[part], episode.camera[part], episode.world_from_camera[part])
        seen &= time <= limit
        if episode.mask is not None:
            seen &= episode.mask[part][..., None]
        latest = latest.maximum(torch.where(seen, time, NEVER).amax(1))
    return latest.long().view_as(depth).where(depth > 0, NEVER)


@torch.no_grad()
def search_last_seen(walk: Episode, after: int, target: int) -> Tensor:
    """`last_seen` ``[H, W]`` for one question about one long walk, with a fraction of the work.

    It goes back in time, and drops each pixel once it is found and each frame that faces away from all the rest.
    """
    depth, points = _surfaces(walk, torch.tensor([[target]], device=walk.depth.device), None)
    latest = torch.full_like(depth, NEVER, dtype=torch.long).flatten()
    pixels = (depth.flatten() > 0).nonzero()[:, 0]
    times = torch.arange(after, -1, -1, device=depth.device)
    times = times if walk.mask is None else times[walk.mask[0, times]]
    budget, culled_for = _PAIRS_ON_CPU if depth.is_cpu else _PAIRS_ON_GPU, torch.inf
    camera = walk.camera.resized(walk.depth.shape[-1], walk.depth.shape[-2])
    while len(pixels) and len(times):
        sought = points.view(-1, 3).index_select(0, pixels)
        if len(pixels) < culled_for / 2 and isinstance(camera, PinholeCamera):
            corners = pad(torch.cartesian_prod(*torch.stack(sought.aminmax(dim=0), 1)), (0, 1), value=1)
            planes = view_planes(camera[:, times], walk.world_from_camera[:, times])[0]
            times, culled_for = times[(clearance(planes, corners) > 0).any(2).all(1)], len(pixels)
            continue
        # A block's depth images are copied, so they count against the budget too.
        span = max(budget // max(len(pixels), walk.depth.shape[2:].numel() // 16), 1)
        now, times = times[:span], times[span:]
        seen = sees(sought[None], walk.depth.index_select(1, now), camera[:, now], walk.world_from_camera[:, now])[0]
        latest[pixels] = found = (seen * (now[:, None].int() - NEVER)).amax(0).long() + NEVER
        pixels = pixels[found == NEVER]
    return latest.view(depth.shape[2:])


def is_revisit(seen_at: Tensor, after: Tensor, window: int) -> Tensor:
    """From `last_seen`'s answer, the pixels that were seen, but not in the ``window`` frames up to ``after``."""
    return (seen_at != NEVER) & (seen_at <= after[..., None, None] - window)


def revisit_mask(
    episode: Episode, after: Tensor, target: Tensor, window: int, stride: int = 1, size: tuple[int, int] | None = None
) -> Tensor:
    """The revisit pixels ``[B, Q, H, W]`` of the frames ``target``; see `last_seen` and `is_revisit`."""
    return is_revisit(last_seen(episode, after, target, stride, size), after, window)
