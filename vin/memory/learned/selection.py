"""Which frames become keyframes, and which keyframes go when there are too many."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.geometry import PoseTW
from vin.memory.learned.change import freshness
from vin.memory.learned.keyframes import Keyframes
from vin.modules.place_store import admit
from vin.modules.surface import median
from vin.modules.table import Table, take_rows

_UNKNOWN_PARALLAX = 0.2  # radians


def add_keyframes(
    stored: Keyframes, arriving: Keyframes, map_from_camera: PoseTW, spacing: Tensor, capacity: int
) -> Keyframes:
    """Keep the ``arriving`` frames that no keyframe already shows, and make room for them.

    Args:
        map_from_camera: Of the stored and then the arriving frames.
        spacing: ``[B]``, the radians by which a view must differ from every keyframe's.
    """
    known, both = stored.table.rows, stored.table.append(arriving.table)
    with torch.no_grad():
        views, fresh = _viewpoints(both, map_from_camera), freshness(both["stale"]).mean((2, 3))
        scaled = Table({"position": views / spacing[:, None, None]}, both.mask & (fresh > 0.95))
        admitted = admit(scaled.map(lambda x: x[:, :known]), scaled.map(lambda x: x[:, known:]), 1.0).founded
        kept = torch.cat([stored.table.mask, admitted], 1)
        excess = kept.sum(1) - capacity
        kept, admitted = _without_redundant(views, fresh, kept, excess).split([known, admitted.shape[1]], 1)
        free = pad(~kept, (0, admitted.shape[1]), value=True).cumsum(1)
        rows = torch.searchsorted(free, admitted.cumsum(1))
    new = Table({**arriving.table.columns, **arriving.pages[0]}, admitted)
    return replace(stored, table=stored.table.keep(kept)).put(rows, new)


def _viewpoints(keyframes: Table, poses: PoseTW) -> Tensor:
    """Points ``[B, N, 12]`` whose distance is about the angle by which the scene moves between two views."""
    depth = keyframes["thumbnail"][:, :, 0, ::3, ::3].flatten(2)
    typical = median(depth.where(keyframes.mask[..., None] & (depth > 0), torch.nan).flatten(1))
    # With no depth to go by, any step that is large for this path may turn out to matter.
    extent = (poses.t.norm(dim=2) * keyframes.mask).amax(1)
    typical = typical.where(typical > 0, (extent / _UNKNOWN_PARALLAX).where(extent > 0, 1))
    return torch.cat([poses.t / typical[:, None, None], poses.R.flatten(2) / 2], -1)


def _without_redundant(views: Tensor, fresh: Tensor, kept: Tensor, excess: Tensor) -> Tensor:
    """Drop ``excess`` ``[B]`` of the ``kept`` views, each time the one that leaves the smallest gap or is stalest."""
    rounds = int(excess.max())
    if rounds <= 0:
        return kept
    exact = views.double()  # distances come from products, which lose near neighbours in float32
    apart = torch.cdist(exact, exact).to(views).masked_fill_(~kept[:, None], 1e3)
    apart.diagonal(dim1=1, dim2=2).fill_(1e3)
    distance, neighbour = apart.topk(min(rounds + 2, apart.shape[2]), largest=False)
    for dropped in range(rounds):
        remains = take_rows(kept, neighbour)
        gap = (distance * (remains & (remains.cumsum(2) <= 2))).sum(2)
        worst = (gap * fresh**4).where(kept, torch.inf).argmin(1, keepdim=True)
        kept = kept.scatter(1, worst, kept.gather(1, worst) & (excess <= dropped)[:, None])
    return kept
