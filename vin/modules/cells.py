"""The table of cells: small patches of surface, each owned by a place.

=========  =======  ==================================================================
owner      ``[]``   the row of its place
position   ``[3]``
normal     ``[3]``  a mean of unit normals, so shorter where they disagreed
curvature  ``[1]``  per metre, positive where convex
size       ``[]``   metres between it and its neighbours
precision  ``[]``   one over the variance of its position along the normal
features   ``[F]``  a weighted mean
moments    ``[M]``  the mean harmonics, from degree 1 up, of the directions it was seen from
weight     ``[]``   of those two means
free       ``[]``   the evidence that rays have passed through it
tally      ``[4]``  where the rays towards it have ended; only in a memory that blends ranges
=========  =======  ==================================================================
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.geometry import PoseTW
from vin.modules.directions import direction_harmonics
from vin.modules.table import Table, flat_rows, take_rows

MANY_CELLS = 16384  # beyond which it pays to copy out those that a step needs
_MEANS = {
    "position": "precision",
    "normal": "precision",
    "curvature": "precision",
    "features": "weight",
    "moments": "weight",
}
_AXIS_BITS, _LEVELS = 19, 16
_GUESS_WEIGHT = 0.1
_GRID_OFFSET = 0.382  # keeps walls at round coordinates off the voxels' faces


def view_harmonics(towards_camera: Tensor, lmax: int) -> Tensor:
    """Harmonics of directions, with z as their polar axis."""
    return direction_harmonics(towards_camera.roll(-1, -1), lmax)


def moment_rotations(rotations: Tensor, lmax: int) -> Tensor:
    """The matrices ``[..., M, M]`` that multiply rows of moments when their directions make ``rotations``.

    Harmonics of one degree turn among themselves, so those of enough fixed directions settle the matrix.
    """
    turn = torch.arange(2 * (lmax + 1) ** 2, dtype=torch.float64, device=rotations.device)
    probes = torch.stack([(2.4 * turn).cos(), (2.4 * turn).sin(), (3 * (turn + 0.5) / len(turn) - 1.5).tan()], -1)
    before, after = (view_harmonics(x, lmax)[..., 1:] for x in (probes, probes @ rotations.double().mT))
    return (torch.linalg.pinv(before) @ after).to(rotations)


def maturity(weight: Tensor) -> Tensor:
    """A cue from a cell's weight that levels off, so that a slow walk looks like a quick one."""
    return (weight / (1 + weight / 8)).log() / 2


def worth(footprint: Tensor, measured: Tensor, cell_size: float) -> Tensor:
    """The weight of one observation. A pixel says little of a cell if it is much wider, or its depth is a guess."""
    return (_GUESS_WEIGHT + (1 - _GUESS_WEIGHT) * measured) / (1 + (footprint / (2 * cell_size)) ** 2)


def measured_cells(cells: Table, measured_at: int | None) -> Table:
    """Without those whose depth was guessed, as the feature ``measured_at`` tells if there is one."""
    return cells if measured_at is None else cells.keep(cells["features"][..., measured_at] > 0.5)


def move(cells: Table, motions: PoseTW) -> Table:
    """Carry each cell by the motion of its owner, ``[B, P]``."""
    own, lmax = motions.take(cells["owner"]), math.isqrt(cells["moments"].shape[2] + 1) - 1
    turning = take_rows(moment_rotations(motions.R, lmax), cells["owner"])
    return cells.update(
        position=own.transform(cells["position"]),
        normal=own.rotate(cells["normal"]),
        moments=(cells["moments"][..., None] * turning).sum(2),
    )


def add_rows(values: Tensor, index: Tensor, rows: int) -> Tensor:
    """Sum ``values`` ``[B, ..., K]`` into ``[B, rows, K]`` at ``index`` ``[B, ...]``."""
    batch, width = len(values), values.shape[-1]
    total = values.new_zeros(batch * rows, width).index_add(0, flat_rows(index, rows), values.reshape(-1, width))
    return total.view(batch, rows, width)


def merge(cells: Table, cell_size: float, may_merge: Tensor) -> Table:
    """Fuse the cells that share a voxel and face the same way, and drop masked rows.

    Voxels are ``cell_size`` times the power of two that suits each cell's size. The oldest cell gives the owner.
    """
    group, exists = _groups(cells, cell_size, may_merge)
    rows = exists.shape[1] + 1  # the last takes the masked cells
    totals = ["precision", "weight", "free", *cells.columns.keys() & {"tally"}]
    terms = [cells[name] * cells[by][..., None] for name, by in _MEANS.items()]
    terms += [cells[name].reshape(*cells.mask.shape, -1) for name in totals]
    sums = add_rows(torch.cat(terms, -1), group, rows)[:, :-1].split([term.shape[-1] for term in terms], -1)
    columns = {name: total.squeeze(2) for name, total in zip(totals, sums[len(_MEANS) :], strict=True)}
    for (name, by), total in zip(_MEANS.items(), sums, strict=False):
        columns[name] = total / columns[by].where(exists, 1.0)[..., None]
    for name in ("owner", "size"):
        least = (
            cells[name].new_zeros(len(group), rows).scatter_reduce(1, group, cells[name], "amin", include_self=False)
        )
        columns[name] = least[:, :-1]
    return Table(columns, exists)


@torch.no_grad()
def _groups(cells: Table, cell_size: float, may_merge: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell's row in the merged table, and that table's mask. Rows follow the voxels' order."""
    level = (cells["size"] / cell_size * 1.0001).log2().floor().clamp(0, _LEVELS - 1)
    voxel = (cells["position"] / (cell_size * level.exp2())[..., None] + _GRID_OFFSET).floor().long()
    x, y, z = (voxel % 2**_AXIS_BITS).unbind(-1)
    key = (((((level.long() << _AXIS_BITS) + x) << _AXIS_BITS) + y) << _AXIS_BITS) + z
    row = torch.arange(cells.rows, device=key.device)
    key, order = key.where(may_merge, row - cells.rows).masked_fill(~cells.mask, 2**62).sort(dim=1, stable=True)

    starts = pad(key.diff() != 0, (1, 0), value=True)
    normal = cells["normal"].take_along_dim(order[..., None], 1)
    oldest = normal.take_along_dim((row * starts).cummax(1).values[..., None], 1)
    # The two faces of a thin wall, or of a corner, may share a voxel.
    opposed = (normal * oldest).sum(-1) < 0.2 * normal.norm(dim=-1) * oldest.norm(dim=-1)
    slot, present = 2 * (starts.cumsum(1) - 1) + opposed, cells.mask.gather(1, order)
    used = slot.new_zeros(len(slot), 2 * cells.rows).scatter_reduce_(1, slot, present.long(), "amax").cumsum(1)
    rows = max(int(used[:, -1].max()), 1)
    group = torch.empty_like(order).scatter_(1, order, (used.gather(1, slot) - 1).where(present, rows))
    return group, torch.arange(rows, device=key.device) < used[:, -1:]
