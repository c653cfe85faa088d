"""Where each ray may end: on the cells near it, or on what a keyframe measured.

A candidate is a range (0 for none), a prior and `CUES`. Each cell keeps a tally of where the rays through it ended.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from vin.geometry import AngularCamera, Camera, PoseTW
from vin.geometry.z_buffer import find_pixels
from vin.memory.learned.associate import dot
from vin.memory.learned.grids import resize_depth, size_of
from vin.memory.learned.retrieve import CUES as RETRIEVAL_CUES
from vin.memory.learned.warp import Sources
from vin.modules.cells import maturity, view_harmonics
from vin.modules.constants import constant
from vin.modules.directions import familiarity
from vin.modules.table import Table

CELL_CUES, _SCAN_CUES, _VOTES = 16, 4 + RETRIEVAL_CUES, 6
CUES = CELL_CUES + _SCAN_CUES + _VOTES
_CELLS = 10  # for each ray
_WINDOW, _WINDOW_SHARE = 0.08, 0.016  # metres and share of the range; answers this close count as the same
_SUBSAMPLES = 3  # across a keyframe's pixel, so that a nearer view of it has no gaps
_SAME_SURFACE = 0.1  # of the range, within one pixel
_EDGES = (-4.0, -1.0, 1.0, 4.0)  # cell sizes beyond a cell, between which a ray's end is tallied
_HALF_WORTH = 3.0  # metres, at which a ray counts half
_REACH, _BLUR = 0.9, 0.006  # cell sizes and radians by which a candidate may miss its ray
_NEAREST = 0.05  # metres


def window(ranges: Tensor) -> Tensor:
    return (_WINDOW_SHARE * ranges).clamp_min(_WINDOW)


def within(windows: Tensor) -> Tensor:
    """From a difference in windows to how far it counts as none, in ``(0, 1]``."""
    return (1 + windows.clamp(-30, 30).square().square()).reciprocal()


def tally(beyond: Tensor, depth: Tensor, facing: Tensor) -> Tensor:
    """What a ray adds ``[..., 4]``: that it ended just before a cell, on it, just behind it, or far behind.

    Args:
        beyond: Where it ended, in cell sizes.
        facing: The cosine at which it met the cell.
    """
    past = (4 * (beyond[..., None] - constant(_EDGES, beyond))).sigmoid()
    worth = facing.clamp_min(0.05) * (facing > -0.2) / (1 + depth / _HALF_WORTH)
    return (past - pad(past[..., 1:], (0, 1))) * worth[..., None]


class _Pairs(NamedTuple):
    """Of a ray and a cell near it, ``[P]``."""

    view: Tensor  # counted through the batch
    cell: Tensor  # likewise
    column: Tensor
    slot: Tensor  # among the ray's candidates
    chance: Tensor  # that the ray ends there


def cell_candidates(
    cells: Table, known: Tensor, map_from_target: PoseTW, camera: Camera, lmax: int, count: int = _CELLS
) -> Tensor:
    """``[B, Q, H, W, count, 2 + CELL_CUES]``, of the cells ``known`` ``[B, Q, N]``. Only a scan's rays get any."""
    if not isinstance(camera, AngularCamera):
        return cells["size"].new_zeros(*known.shape[:2], camera.height, camera.width, 0, 2 + CELL_CUES)
    pairs, targets = _pair(cells, known, map_from_target, camera, count), PoseTW(map_from_target.tensor().flatten(0, 1))
    near = {name: x.flatten(0, 1)[pairs.cell] for name, x in cells.columns.items()}
    rays = camera.unproject(near["size"].new_ones(1, camera.width))[0] @ targets.R.mT
    ray, size = rays[pairs.view, pairs.column], near["size"]
    arm, normal = near["position"] - targets.t[pairs.view], normalize(near["normal"], dim=-1, eps=1e-6)
    along, facing = dot(arm, ray), -dot(normal, ray)
    aside, tilt = (dot(torch.linalg.cross(x, ray), targets.R[pairs.view, :, 1]) for x in (arm, normal))
    # Where the ray meets the cell's tangent; a grazing one may do so far outside the cell.
    slide = -aside * tilt * facing / (facing.square() + 0.01) / size
    counts = near["tally"]
    usual = familiarity(pad(near["moments"], (1, 0), value=1.0), view_harmonics(-ray.detach(), lmax))
    cues = [
        aside.abs() / size,
        (100 * aside / along).abs().asinh(),
        (aside * tilt / size).tanh(),
        slide.abs().asinh(),
        facing,
        (20 * size).log(),
        near["normal"].norm(dim=-1),
        (near["curvature"][:, 0] * size).clamp(-2, 2),
        maturity(near["weight"]),
        near["free"].log1p(),
        2 * (1 - usual),
        2 * _solidity(counts),
    ]
    ranges = (along + size * slide.clamp(-1.5, 1.5)).clamp_min(_NEAREST)
    described = torch.cat([torch.stack([ranges, pairs.chance.to(ranges), *cues], -1), (2 * counts).log1p() / 2], -1)
    empty = described.new_zeros(len(rays), camera.width, count, 2 + CELL_CUES)
    return empty.index_put((pairs.view, pairs.column, pairs.slot), described).unflatten(0, (len(known), -1, 1))


def with_keyframes(cells: Tensor, sources: Sources, log_prob: Tensor, retrieval: Tensor) -> tuple[Tensor, Tensor]:
    """The candidates ``[N, H, W, ., 2 + CUES]`` of the cells and of the keyframes, with the keyframes' votes on both.

    Args:
        cells: What `cell_candidates` gave, with its views flattened.
        log_prob: ``[N, K]``, of the keyframes.
        retrieval: ``[N, K, .]``, the cues that they were retrieved by.
    """
    prior, (ranges, *cues) = log_prob.exp(), _warp(sources)
    of_view = torch.cat([prior[..., None], retrieval / 3], -1)[:, None, None].expand(*ranges.shape, -1)
    scans = [ranges[..., None], of_view[..., :1], ranges.new_zeros(*ranges.shape, CELL_CUES), of_view[..., 1:]]
    scans.append(torch.stack([ranges.detach().sign(), *cues], -1))
    both = pad(cells, (0, _SCAN_CUES)), torch.cat(scans, -1) * (ranges > 0)[..., None]
    first, second = (torch.cat([x, _votes(sources, x[..., 0], prior)], -1) for x in both)
    return first, second


def _warp(sources: Sources) -> tuple[Tensor, ...]:
    """The nearest surface that each keyframe puts in each pixel, and cues on it, all ``[N, H, W, K]``."""
    (height, width), camera = size_of(sources.depth), sources.view_camera
    fine = height * _SUBSAMPLES if height > 1 else 1, width * _SUBSAMPLES
    depth, view_from = resize_depth(sources.depth, fine), sources.from_view.inverse()
    fresh = resize_depth(sources.fresh, fine).flatten(2)
    points = sources.cameras.resized(fine[1], fine[0]).unproject(depth).flatten(2, 3)
    at = camera.project(points @ view_from.R.mT + view_from.t[:, :, None])
    pixel, ranges, lands = find_pixels(at, camera, depth.flatten(2) > 0)
    blank = depth.new_zeros(*depth.shape[:2], camera.height * camera.width)
    with torch.no_grad():
        inverse = lands / ranges.clamp_min(_NEAREST)
        nearest = blank.scatter_reduce(2, pixel, inverse, "amax").gather(2, pixel)
        aside = at.column - at.column.round()
        weight = (inverse > (1 - _SAME_SURFACE) * nearest) * (1 - aside.abs())
        # The share of the pixel that a sample stands for.
        spread = (depth.flatten(2) * inverse).clamp_max(4) / _SUBSAMPLES
    total, *sums = (blank.scatter_add(2, pixel, weight * x) for x in (1, ranges, aside, fresh, spread.detach()))
    ranges, aside, fresh = (x / total.clamp_min(1e-6) for x in sums[:3])
    found = ranges, 4 * aside.abs(), fresh, 2 * sums[3].clamp_max(2)
    return tuple(x.mT.unflatten(1, (camera.height, camera.width)) for x in found)


@torch.no_grad()
def _votes(sources: Sources, ranges: Tensor, prior: Tensor) -> Tensor:
    """How many keyframes' rays ended on each of the points at ``ranges`` ``[N, H, W, M]``, and how many went on."""
    points = (sources.rays[..., None] * ranges.flatten(1, 2)[:, None, None]).flatten(3)
    at = sources.cameras.project((points + sources.from_view.t[..., None]).mT)
    pixel, distance, inside = find_pixels(at, sources.cameras)
    measured = sources.depth.flatten(2).gather(2, pixel) * inside
    beyond = (measured - distance) / window(distance)
    ended, passed = within(beyond) * measured.sign(), (4 * beyond - 4).sigmoid() * measured.sign()
    weights = torch.stack([prior, prior.sign() / prior.shape[1]], 1)
    ended, passed, beyond = (weights @ x for x in (ended, passed, ended * beyond))
    votes = 2 * torch.cat([ended, passed, beyond / (ended + 0.02)], 1)
    return votes.mT.reshape(*ranges.shape, _VOTES) * ranges.sign()[..., None]


def _solidity(counts: Tensor) -> Tensor:
    """The share of the rays that reached a cell which ended on it."""
    return (counts[..., 1] + 0.1) / (counts[..., 1:].sum(-1) + 0.3)


@torch.no_grad()
def _pair(cells: Table, known: Tensor, map_from_target: PoseTW, camera: AngularCamera, count: int) -> _Pairs:
    """For each ray, the cells that it is likeliest to end on by a hand-set rule."""
    at = camera.project((cells["position"][:, None] - map_from_target.t[:, :, None]) @ map_from_target.R)
    reach = camera.focal * (_BLUR + _REACH * cells["size"][:, None] / at.depth).clamp_max(0.3)
    first, last = (at.column - reach).ceil(), (at.column + reach).floor()
    if not camera.wraps:
        first, last = first.clamp_min(0), last.clamp_max(camera.width - 1)
    spans = (last - first + 1).where(known & (at.depth > _NEAREST), 0).clamp_min(0).flatten().long()
    source = torch.repeat_interleave(spans)
    column = first.flatten()[source] + _rank(source)
    view = source // cells.rows
    cell = view // known.shape[1] * cells.rows + source % cells.rows
    miss = (column - at.column.flatten()[source]) / reach.flatten()[source]
    opacity = _solidity(cells["tally"]).flatten()[cell] * (1.02 - miss.square())
    ray = view * camera.width + column.long() % camera.width

    depth = at.depth.flatten()[source].double()
    order = (ray + depth / (1 + depth)).argsort(stable=True)
    ray, cell, opacity = ray[order], cell[order], opacity[order].double()
    passed = opacity.cumsum(0) - opacity
    chance = opacity * (0.5 * (passed[torch.searchsorted(ray, ray)] - passed)).clamp_min(-12).exp()
    order = (ray - chance / 2).argsort(stable=True)
    slot = _rank(ray)
    kept = slot < count
    ray, order = ray[kept], order[kept]
    return _Pairs(ray // camera.width, cell[order], ray % camera.width, slot[kept], chance[order])


def _rank(groups: Tensor) -> Tensor:
    """Each entry's place among its equals, in sorted ``groups``."""
    return torch.arange(len(groups), device=groups.device) - torch.searchsorted(groups, groups)
