"""How far the map may have drifted from the first frame, and so the probability that a pose is right.

Each commit adds the error of its pose to the map: a shift, and a turn that swings all later positions about the spot
where it arose. The variance of a position ``p`` is therefore a quadratic, whose coefficients ``[..., 5]`` multiply
``(1, p, |p|^2)``. They add up along the walk. Each place keeps the least that it was visited with, and a return to
it takes those over.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.memory.learned.atlas import UNCONNECTED, Atlas
from vin.memory.learned.belief import Belief
from vin.modules.table import take_rows

_RIGHT = 0.3  # metres, within which a pose counts as right
_UNDERSTATED = 2.0  # times the variance that tracking claims; successive commits share their errors


def variance_at(doubt: Tensor, position: Tensor) -> Tensor:
    """Summed over the axes of ``position`` ``[..., 3]``."""
    return doubt[..., 0] + (doubt[..., 1:4].addcmul(doubt[..., 4:], position) * position).sum(-1)


@torch.no_grad()
def is_right(atlas: Atlas, belief: Belief, position: Tensor, covariance: Tensor | None = None) -> Tensor:
    """The probability ``[B, L]``, for frames at ``position`` whose poses have a ``covariance`` against the map.

    Odometry that has not been found to drift is believed. Nothing is, where no measured edge leads to the first place.
    """
    variance = variance_at(belief.doubt[:, None], position)
    if covariance is not None:
        variance = variance + _UNDERSTATED * covariance.diagonal(dim1=2, dim2=3)[..., 3:].sum(-1)
    variance = (variance * belief.drifts()[:, None]).clamp_min(1e-6)
    return (-(_RIGHT**2) / variance).expm1().neg().where(atlas.places["reach"][:, :1] < UNCONNECTED, 0).to(position)


@torch.no_grad()
def add_doubt(atlas: Atlas, belief: Belief, position: Tensor, joined: Tensor) -> tuple[Atlas, Belief]:
    """After a commit at ``position`` ``[B, 3]``, by which the places ``joined`` ``[B, P]`` were found again."""
    stored = atlas.places["doubt"]
    is_current = torch.arange(atlas.places.rows, device=stored.device) == atlas.current[:, None]
    known = torch.cat([belief.doubt[:, None], stored], 1)
    variance = variance_at(known, position[:, None]).where(pad(is_current | joined, (1, 0), value=True), torch.inf)
    surest = take_rows(known, variance.argmin(1))

    turn, shift = (_UNDERSTATED * belief.covariance.diagonal(dim1=1, dim2=2)).unflatten(1, (2, 3)).sum(2).split(1, 1)
    # A smooth error in depth bends the map by about as much. A turn about the lever itself moves nothing.
    swing = 2 / 3 * turn + belief.warp.square()[:, None]
    added = torch.cat([shift + swing * position.square().sum(1, keepdim=True), -2 * swing * position, swing], 1)
    doubt = surest.addcmul(added, ~belief.holds()[:, None])
    is_surer = is_current & (variance_at(doubt, position)[:, None] < variance[:, 1:])
    places = atlas.places.update(doubt=doubt[:, None].where(is_surer[..., None], stored))
    return replace(atlas, places=places), belief._replace(doubt=doubt)
