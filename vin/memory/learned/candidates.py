"""The cells on which each ray of a scan may end, and each cell's tally of where the rays through it have ended."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from vin.geometry import AngularCamera, PoseTW
from vin.memory.learned.sighting import dot
from vin.modules.cells import maturity, view_harmonics
from vin.modules.constants import constant
from vin.modules.directions import familiarity
from vin.modules.ranger import CANDIDATE_CUES, CANDIDATES
from vin.modules.table import Table

_EDGES = (-4.0, -1.0, 1.0, 4.0)  # cell sizes beyond a cell, between which a ray's end is tallied
_HALF_WORTH = 3.0  # metres, at which a ray counts half
_REACH, _BLUR = 0.9, 0.006  # cell sizes and radians by which a candidate may miss its ray
_NEAREST = 0.05  # metres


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


def find_candidates(cells: Table, known: Tensor, map_from_target: PoseTW, camera: AngularCamera, lmax: int) -> Tensor:
    """What `Ranger` chooses among, ``[B, Q, W, CANDIDATES, .]``, of the cells ``known`` ``[B, Q, N]`` to each view."""
    pairs, targets = _pair(cells, known, map_from_target, camera), PoseTW(map_from_target.tensor().flatten(0, 1))
    near = {name: x.flatten(0, 1)[pairs.cell] for name, x in cells.columns.items()}
    rays = camera.unproject(near["size"].new_ones(1, camera.width))[0] @ targets.R.mT
    ray, size = rays[pairs.view, pairs.column], near["size"]
    arm, normal = near["position"] - targets.t[pairs.view], normalize(near["normal"], dim=-1, eps=1e-6)
    along, facing = dot(arm, ray), -dot(normal, ray)
    aside, tilt = (torch.linalg.cross(ray, x)[:, 2] for x in (arm, normal))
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
    described = torch.cat([torch.stack([ranges, *cues], -1), (2 * counts).log1p() / 2], -1)
    empty = described.new_zeros(len(rays), camera.width, CANDIDATES, 1 + CANDIDATE_CUES)
    return empty.index_put((pairs.view, pairs.column, pairs.slot), described).unflatten(0, map_from_target.shape)


def _solidity(counts: Tensor) -> Tensor:
    """The share of the rays that reached a cell which ended on it."""
    return (counts[..., 1] + 0.1) / (counts[..., 1:].sum(-1) + 0.3)


@torch.no_grad()
def _pair(cells: Table, known: Tensor, map_from_target: PoseTW, camera: AngularCamera) -> _Pairs:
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
    kept = slot < CANDIDATES
    return _Pairs(ray[kept] // camera.width, cell[order][kept], ray[kept] % camera.width, slot[kept])


def _rank(groups: Tensor) -> Tensor:
    """Each entry's place among its equals, in sorted ``groups``."""
    return torch.arange(len(groups), device=groups.device) - torch.searchsorted(groups, groups)
