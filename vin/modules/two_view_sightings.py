"""Sightings in the relay frame: read, cleaned and given their information.

Each coordinate is one ``[B, T]`` plane, which vectorises best. Masks are floats that multiply, because `torch.where`
and boolean tensors are ten times slower on a CPU, and temporaries are reused in place, to stay in its cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Matrices = list[list[Tensor]]
"""A small matrix for each view, as ``[B, T]`` entries: LAPACK takes a hundred times as long over so many."""

_NOT_A_COVARIANCE = -1e50  # in any entry, this makes a matrix indefinite and overflows nothing


class Sightings(NamedTuple):
    """One stream of points, in float64, with zeros for the views that are missing."""

    points: Tensor
    """``[N, B, T]``: the D coordinates in the relay frame, after the D in the world if those are known."""
    weight: Tensor
    """``[B, T]``"""
    total: Tensor
    """``[B, 1]``: of the weights."""
    information: Matrices
    variance: Tensor | None
    """``[B, 1]``: the covariances' geometric mean variance per axis, if any were given."""
    sound: Tensor
    """``[B, 1]``: some view is in use, and none that is has a covariance that is not positive definite."""


def read_sightings(
    frames: list[Tensor], mask: Tensor | None, weight: Tensor | None, covariance: Tensor | None
) -> Sightings:
    """From points ``[B, T, D]`` in one or two ``frames``, ``mask`` and ``weight`` ``[B, T]``, and ``[B, T, D, D]``."""
    width = frames[0].shape[2]
    points = torch.cat([frame.double().permute(2, 0, 1) for frame in frames]).contiguous()
    seen = points.detach().sum(0).mul_(0).add_(1 if mask is None else mask).nan_to_num_(0.0)
    points = points.nan_to_num_(0.0, 0.0, 0.0).mul_(seen)
    weight = seen if weight is None else weight.double().nan_to_num(0.0, 0.0, 0.0).clamp(min=0) * seen
    if covariance is None:
        entries, total = (seen.new_zeros(()).expand_as(seen), seen.new_ones(()).expand_as(seen)), weight.sum(1, True)
        identity = [[entries[i == j] for j in range(width)] for i in range(width)]
        return Sightings(points, weight, total, identity, None, total > 0)

    given = covariance.double().nan_to_num(*[_NOT_A_COVARIANCE] * 3).flatten(2).unbind(2)
    lower = [
        [*(given[i * width + j].lerp(given[j * width + i], 0.5).mul_(seen) for j in range(i)), diagonal * seen]
        for i, diagonal in enumerate(given[:: width + 1])
    ]
    information, definite = _invert(lower)
    used = weight * definite
    total = used.sum(1, True)
    trace = sum((row[-1] for row in lower[1:]), lower[0][0])
    variance = weighted_mean(torch.threshold(trace, 0.0, 1.0).log_()[None], used)[0].exp() / width
    return Sightings(points, used, total, information, variance, (total > 0) & ((weight - used).sum(1, True) == 0))


def _invert(lower: Matrices) -> tuple[Matrices, Tensor]:
    """The inverses of symmetric matrices, grown a row at a time, and 1 where they are positive definite."""
    inverse: Matrices = []
    least = None
    for k, (*column, pivot) in enumerate(lower):
        gain = [dot(row, column) for row in inverse]
        for one, other in zip(gain, column, strict=True):
            pivot = torch.addcmul(pivot, one, other, value=-1)
        corner = torch.threshold(pivot, 0.0, torch.inf).reciprocal_()
        least = corner.detach() if least is None else torch.minimum(least, corner.detach())
        border = [(corner * entry).neg_() for entry in gain]
        for i in range(k):
            for j in range(i + 1):
                inverse[i][j] = inverse[j][i] = torch.addcmul(inverse[i][j], border[i], gain[j], value=-1)
            inverse[i].append(border[i])
        inverse.append([*border, corner])
    assert least is not None
    return inverse, least.sign()


def dot(first: Sequence[Tensor], second: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
    """Of vectors given as planes, over the axes that both have."""
    total = torch.mul(first[0], second[0], out=out)
    for one, other in zip(first[1:], second[1:], strict=False):
        total.addcmul_(one, other)
    return total


def weighted_mean(points: Tensor, weight: Tensor) -> Tensor:
    """``[N, B, 1]`` from ``[N, B, T]``; zero where there is no weight."""
    return (points * weight).sum(2, True) / torch.threshold(weight.sum(1, True), 0.0, 1.0)
