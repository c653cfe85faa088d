"""The padded table that memories keep their rows in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor


def align(mask: Tensor, like: Tensor) -> Tensor:
    """``mask`` with trailing axes added, so that it broadcasts against ``like``."""
    return mask.reshape(*mask.shape, *[1] * (like.ndim - mask.ndim))


def take_rows(values: Tensor, index: Tensor) -> Tensor:
    """From ``values`` ``[B, N, ...]``, the rows at ``index`` ``[B, ...]``."""
    return _take_flat(values, flat_rows(index, values.shape[1]), index.shape)


def flat_rows(index: Tensor, rows: int) -> Tensor:
    """Where ``index`` ``[B, ...]`` points once the batch's tables of so many ``rows`` are laid end to end."""
    if len(index) > 1:
        index = index + align(torch.arange(len(index), device=index.device) * rows, index)
    return index.flatten()


def _take_flat(values: Tensor, flat: Tensor, shape: torch.Size) -> Tensor:
    return values.flatten(0, 1).index_select(0, flat).view(*shape, *values.shape[2:])


@dataclass(frozen=True, eq=False)
class Table:
    """Named columns ``[B, N, ...]`` and a ``mask`` ``[B, N]`` of the rows that exist.

    ``row_numbers`` overrides how many numbers a row counts for, where an exam fixes that by convention.
    """

    columns: dict[str, Tensor]
    mask: Tensor
    row_numbers: int | None = None

    def __getitem__(self, name: str) -> Tensor:
        return self.columns[name]

    @property
    def rows(self) -> int:
        """The padded length."""
        return self.mask.shape[1]

    def numbers(self) -> Tensor:
        """How many numbers each item holds, ``[B]``."""
        stored = sum(column.shape[2:].numel() for column in self.columns.values())
        return self.mask.sum(1) * (stored if self.row_numbers is None else self.row_numbers)

    def map(self, change: Callable[[Tensor], Tensor]) -> Table:
        """Apply ``change`` to the mask and every column."""
        return Table({name: change(x) for name, x in self.columns.items()}, change(self.mask), self.row_numbers)

    def update(self, **columns: Tensor) -> Table:
        return replace(self, columns=self.columns | columns)

    def keep(self, rows: Tensor) -> Table:
        """Mask out all but ``rows``, which broadcasts to ``[B, N]``."""
        return replace(self, mask=self.mask & rows)

    def take(self, index: Tensor) -> Table:
        """The rows at ``index`` ``[B, M]``."""
        flat = flat_rows(index, self.rows)
        return self.map(lambda x: _take_flat(x, flat, index.shape))

    def append(self, other: Table) -> Table:
        columns = {name: torch.cat([x, other[name]], 1) for name, x in self.columns.items()}
        return Table(columns, torch.cat([self.mask, other.mask], 1), self.row_numbers)

    def pad(self, rows: int) -> Table:
        """With masked rows added, up to ``rows``."""
        if rows <= self.rows:
            return self
        return self.map(lambda x: torch.cat([x, x.new_zeros(len(x), rows - x.shape[1], *x.shape[2:])], 1))

    def compact(self, least: int = 0) -> Table:
        """Existing rows first, in their order, with no more padding than the batch or ``least`` needs."""
        counts = self.mask.sum(1).tolist()
        if min(counts, default=self.rows) == self.rows:
            return self.pad(least)
        rows = max(*counts, least)
        return self.take(self.mask.argsort(dim=1, descending=True, stable=True)[:, :rows]).pad(rows)

    def where(self, items: Tensor, other: Table) -> Table:
        """This table for ``items`` ``[B]``, and ``other`` for the rest."""
        ours, theirs = self.pad(other.rows), other.pad(self.rows)
        columns = {name: torch.where(align(items, x), x, theirs[name]) for name, x in ours.columns.items()}
        return Table(columns, torch.where(items[:, None], ours.mask, theirs.mask), self.row_numbers)
