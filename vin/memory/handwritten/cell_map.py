"""A map of cells: each is written once, however many rays land in it."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from vin.geometry import Camera, PinholeCamera, PoseTW
from vin.geometry.z_buffer import clearance, view_planes
from vin.memory.handwritten.base import HandWrittenMemory, check_setting, is_strip, table
from vin.memory.handwritten.reader import Cloud, lift
from vin.memory.records import Frames
from vin.memory.state import Contents
from vin.modules.table import Table, take_rows

_BITS = 21  # per axis, so cells alias only when they are two million apart
NO_KEY = torch.iinfo(torch.int64).max


def cell_keys(position: Tensor, cell_size: float) -> Tensor:
    """One integer for the cell of each of ``position`` ``[..., 2 or 3]``. Centres are multiples of the size."""
    index = ((position / cell_size + 0.5).floor().long() + 2 ** (_BITS - 1)) & (2**_BITS - 1)
    keys = index[..., 0]
    for axis in range(1, index.shape[-1]):
        keys = keys << _BITS | index[..., axis]
    return keys


def stored_keys(cells: Table) -> Tensor:
    """The keys of ``cells`` in order, with `NO_KEY` in the padding."""
    return cells["key"].contiguous() if cells.mask.all() else cells["key"].where(cells.mask, NO_KEY)


def look_up(stored: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Where each of ``keys`` ``[B, M]`` belongs among the ``stored`` ones ``[B, N]``, and whether it is there."""
    row = torch.searchsorted(stored, keys)
    return row, stored.gather(1, row.clamp_max(stored.shape[1] - 1)) == keys


def accumulate(cells: Table | None, keys: Tensor, values: Tensor, labels: slice | None = None) -> Table:
    """Add ``values`` ``[B, M, V]`` to the ``sums`` of the ``cells`` with those ``keys``; `NO_KEY` is skipped.

    The table stays in the order of its ``key``. If ``labels`` names one-hot channels, a value with another label
    than its cell's writes over the cell. The old rows are copied once; all other work is on the new ones.
    """
    if cells is None:
        cells = Table({"key": keys[:, :0], "sums": values[:, :0]}, keys[:, :0].bool())
    cells = cells.pad(1)
    keys, order = keys.sort(dim=1, stable=True)
    values, stored = take_rows(values, order), stored_keys(cells)
    place, is_old = look_up(stored, keys)
    counts, is_first = keys != NO_KEY, pad(keys.diff(dim=1) != 0, (1, 0), value=True)
    opens = counts & is_first & ~is_old
    sizes = cells.mask.count_nonzero(1) + opens.sum(1)
    rows = int(sizes.max())
    # One more row takes whatever is skipped.
    row = (place + opens.cumsum(1) - (~is_old).long()).where(counts, rows)
    opened = row.where(opens, rows)
    # Each row comes from the latest old row at or before it; those just opened are then overwritten.
    source = torch.ones(len(keys), rows + 1, dtype=torch.int32, device=keys.device).scatter_(1, opened, 0)
    source = source.cumsum_(1).sub_(1).clamp_(0, cells.rows - 1)
    key, sums = take_rows(stored, source).scatter_(1, opened, keys), take_rows(cells["sums"], source)
    emptied, added = opened, row
    if labels is not None:
        label = values[..., labels].argmax(2)
        before = take_rows(sums, row)[..., labels].argmax(2).where(is_first, label.roll(1, 1))
        changes = opens | (label != before)
        run = changes.cumsum(1)
        last_run = torch.zeros_like(key).scatter_reduce_(1, row, run, "amax").gather(1, row)
        emptied, added = row.where(changes, rows), row.where(run == last_run, rows)
    sums.scatter_(1, emptied[..., None].expand_as(values), 0)
    sums.scatter_add_(1, added[..., None].expand_as(values), values)
    return Table({"key": key[:, :rows], "sums": sums[:, :rows]}, torch.arange(rows, device=key.device) < sizes[:, None])


def _in_view(cells: Table, camera: PinholeCamera, world_from_camera: PoseTW) -> Table:
    """Without most of the cells that one view ``[B, 1]`` cannot show; this costs far less than drawing them."""
    sums, planes = cells["sums"], view_planes(camera, world_from_camera)[:, 0]
    # The last of a cell's sums is its count, so they are its position in homogeneous form.
    weights = torch.cat([pad(planes[..., :3], (0, sums.shape[2] - 4)), planes[..., 3:]], 2)
    inside = (clearance(weights, sums).amin(1) > 0) & cells.mask
    rows = pad_sequence([item.nonzero()[:, 0] for item in inside], True, -1)
    return Table({"sums": take_rows(sums, rows.clamp_min(0))}, rows >= 0)


class MapMemory(HandWrittenMemory):
    """Keeps the mean position and appearance of the points in each cell. In a strip, a new label writes over a cell.

    Args:
        cell_size: Metres; by default 0.05 for strips, 0.01 for scans and 0.02 for pictures.
    """

    state_settings = ("cell_size",)

    def __init__(self, cell_size: float | None = None, blur: float = 0.0, blend: float = 0.0) -> None:
        super().__init__(blur, blend)
        if cell_size is not None:
            check_setting("cell_size", cell_size, 0.001)
        self.cell_size = cell_size

    def write(self, contents: Contents, frame: Frames) -> Contents:
        cloud = lift(frame.appearance, frame.depth, frame.camera, frame.odom_from_camera)
        cell_size = self.cell_size or (0.05 if is_strip(frame) else 0.01 if frame.camera.height == 1 else 0.02)
        keys = cell_keys(cloud.position, cell_size).where(cloud.mask, NO_KEY)
        values = pad(torch.cat([cloud.position, cloud.appearance], 2), (0, 1), value=1)
        before = table(contents, "cells") if "cells" in contents else None
        cells = accumulate(before, keys, values, slice(3, -1) if is_strip(frame) else None)
        # A strip's cell counts as two coordinates and a label.
        return {**contents, "cells": Table(cells.columns, cells.mask, 3 if is_strip(frame) else None)}

    def recall(self, contents: Contents, odom_from_target: PoseTW, camera: Camera) -> Iterator[Cloud]:
        cells = table(contents, "cells")
        if isinstance(camera, PinholeCamera):
            cells = _in_view(cells, camera, odom_from_target)
        span = max(2**17 // len(cells.mask), 1)
        for sums, mask in zip(cells["sums"].split(span, 1), cells.mask.split(span, 1), strict=True):
            columns = sums.mT.contiguous()  # arithmetic along short rows is several times slower on a CPU
            means = (columns / columns[:, -1:].clamp_min(1)).mT
            yield Cloud(means[..., :3], means[..., 3:-1], mask)
