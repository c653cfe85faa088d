"""Each view's squared error as a quadratic form, so that a step of the solver is two products with constant tables.

After a turn and an offset, a view's error is ``error + offset + (R(-turn) - I) arm``. That is linear in the lifted
parameters (1, cos turn - 1, sin turn, offsets). Small matrices have the batch last, where they vectorise.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vin.modules.two_view_sightings import Matrices, dot


def _upper_triangle(indices: Sequence[int]) -> list[tuple[int, int]]:
    return [(i, j) for i in indices for j in indices if i <= j]


def quadratic_forms(information: Matrices, errors: Tensor, arms: Sequence[Tensor] | None = None) -> Tensor:
    """The upper triangles ``[B, N, T]`` of the forms, from ``errors`` ``[D, B, T]`` and the ``arms``' x and y.

    Expanding about the closed form's small errors keeps them from cancelling. A fixed target has no arms.
    """
    vectors = [errors.unbind()] if arms is None else [errors.unbind(), arms, (arms[1], -arms[0])]
    count, width = len(vectors), len(information)
    # Entries are written straight into the table, unless autograd must follow them there.
    followed = errors.requires_grad or information[0][0].requires_grad or torch.compiler.is_compiling()
    entries = _upper_triangle(range(count + width))
    table = None if followed else errors.new_empty(len(entries), *errors.shape[1:])
    planes = {} if table is None else dict(zip(entries, table.unbind(), strict=True))
    for i, vector in enumerate(vectors):
        for j, row in enumerate(information, count):
            planes[i, j] = dot(row, vector, planes.get((i, j)))
        for j in range(i, count):
            planes[i, j] = dot([planes[i, count + axis] for axis in range(width)], vectors[j], planes.get((i, j)))
    for i, j in _upper_triangle(range(count, count + width)):
        entry = information[i - count][j - count]
        planes[i, j] = entry if table is None else planes[i, j].copy_(entry)
    return (torch.stack([planes[entry] for entry in entries]) if table is None else table).transpose(0, 1)


class _Packing(NamedTuple):
    """Between the streams' N entries, end to end, and one symmetric matrix over all F lifted parameters."""

    entries: Tensor
    """``[F * F]``: the entry at each place of the matrix; N where there is none."""
    ends: Tensor
    """``[2 N]``: each entry's row, then each one's column."""
    counts: Tensor
    """``[N, 1]``: how many places each entry stands for."""


def _packing(width: int, streams: int) -> _Packing:
    size = 3 + width * streams
    owned = [range(3 + width), (0, *range(3 + width, size))][:streams]
    pairs = [pair for own in owned for pair in _upper_triangle(own)]
    # Both streams have a constant term. No derivative reads it, so either may take its place.
    entry_at = {place: entry for entry, (i, j) in enumerate(pairs) for place in (i * size + j, j * size + i)}
    entries = torch.tensor([entry_at.get(place, len(pairs)) for place in range(size**2)], device="cpu")
    ends = torch.tensor(pairs, device="cpu").T
    return _Packing(entries, ends.flatten(), 1 + (ends[0] != ends[1]).double()[:, None])


_PACKINGS = {(width * streams, streams): _packing(width, streams) for width in (2, 3) for streams in (1, 2)}


class Lifted(NamedTuple):
    """The vehicle's and perhaps the target's quadratic forms, at some parameters."""

    forms: list[Tensor]
    """``[B, N, T]`` each."""
    point: Tensor
    """``[F, B]``: the lifted parameters."""
    cos: Tensor
    """``[B]``, of the turn, as is the next."""
    sin: Tensor
    packing: _Packing

    def squared(self) -> Iterator[Tensor]:
        """``[B, T]`` for each stream: squared Mahalanobis errors, made as they are asked for."""
        row, column = self.point.index_select(0, self.packing.ends).chunk(2)
        for own, form in zip(self._factors((row * column)[None]), self.forms, strict=True):
            yield own.bmm(form).abs_().squeeze(1)

    def total(self, weights: Iterable[Tensor]) -> Tensor:
        """``[F, F, B]``: the sum of the forms, with ``weights`` ``[B, T]`` for each stream."""
        sums = [weight[:, None].bmm(form.mT).squeeze(1).T for weight, form in zip(weights, self.forms, strict=True)]
        entries = torch.cat([*sums, torch.zeros_like(self.cos)[None]])
        return entries.index_select(0, self.packing.entries).view(len(self.point), *self.point.shape)

    def normal(self, total: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient ``[K, B]`` and Gauss-Newton Hessian ``[K, K, B]`` of half a `total`."""
        rows = self._chain(total)
        return (rows * self.point).sum(1), self._chain(rows.transpose(0, 1))

    def turning(self, total: Tensor) -> Tensor:
        """``[B]``: what the errors' second derivative by yaw adds to that Hessian."""
        return -dot((total[1:3] * self.point).sum(1).unbind(), (self.cos, self.sin))

    def scatter(self, weights: Sequence[Tensor | None]) -> Tensor:
        """``[K, K, B]``: the weighted outer products of the gradients of half of each view's squared error."""
        size, batch = self.point.shape
        row, column = self.point.index_select(0, self.packing.ends).chunk(2)
        identity = torch.eye(size, dtype=row.dtype, device=row.device)
        in_row, in_column = identity.index_select(1, self.packing.ends)[..., None].chunk(2, 1)
        factors = self._factors(self._chain((in_row * column).addcmul_(in_column, row)) / 2)
        scatter = self.point.new_zeros(batch, size - 2, size - 2)
        edge = 1 + (size - 3) // len(self.forms)
        blocks = slice(edge), slice(edge, None)
        for own, factor, form, weight in zip(blocks, factors, self.forms, weights, strict=False):
            if weight is not None:
                pulls = factor[:, own].contiguous().bmm(form)
                scatter[:, own, own] = (pulls * weight[:, None]).bmm(pulls.mT)
        return scatter.permute(1, 2, 0)

    def _factors(self, products: Tensor) -> Sequence[Tensor]:
        """``[B, C, N]`` for each stream, from the ``products`` ``[C, N, B]`` that go with the entries."""
        factors = (products * self.packing.counts).permute(2, 0, 1).contiguous()
        return factors.split_with_sizes([form.shape[1] for form in self.forms], 2)

    def _chain(self, rows: Tensor) -> Tensor:
        """From derivatives ``[F, ..., B]`` by the lifted parameters to those ``[K, ..., B]`` by the parameters."""
        _, by_cos, by_sin, by_offsets = rows.split_with_sizes([1, 1, 1, len(rows) - 3])
        return torch.cat([torch.addcmul(by_sin * self.cos, by_cos, self.sin, value=-1), by_offsets])


def lifted(forms: list[Tensor], parameters: Tensor) -> Lifted:
    """The ``forms`` at ``parameters`` ``[B, K]``: a turn, then an offset for each stream."""
    turn, *offsets = parameters.unbind(1)
    cos, sin = turn.cos(), turn.sin()
    sag = (turn / 2).sin().square() * -2  # cos - 1, with all its digits
    point = torch.stack([torch.ones_like(turn), sag, sin, *offsets])
    tables = (table.to(point.device, non_blocking=True) for table in _PACKINGS[len(offsets), len(forms)])
    return Lifted(forms, point, cos, sin, _Packing._make(tables))


def congruent(outer: Tensor, inner: Tensor) -> Tensor:
    """``outer @ inner @ outer.T``, for matrices ``[K, K, B]``."""
    return ((outer[:, :, None] * inner).sum(1)[:, None] * outer).sum(2)
