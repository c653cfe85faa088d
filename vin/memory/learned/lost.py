"""Tells the frame from which the memory no longer knows where it is, as after a kidnap."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.memory.learned.belief import Belief
from vin.memory.learned.measure import Measurement

_FOLLOWS, _UNLIKE = 0.45, 0.3  # scores of a frame that fits the one before, and of one that clearly does not
_SUDDEN_CONFLICT, _STILL_WORLD = 0.048, 1e-3
_FITS, _LITTLE_CONFLICT = 0.7, 0.05  # shares of the view and of the cells in it
_CALM_TURN, _CALM_SHIFT = 0.25, 0.5  # radians and metres


def find_jump(to_map: Measurement, to_previous: Measurement, steps: Tensor | None, frames: Tensor) -> Tensor:
    """The ``frames`` ``[B, L]`` that fit neither the map nor the frame before, though the ``steps`` are small."""
    share, follows = to_map.support, to_previous.support > _FOLLOWS
    if steps is None:
        return frames & ~follows & (share < 0.3)
    before = pad(share.where(frames, 0.9)[:, :-1], (1, 0), value=0.9)
    calm = (steps[..., :3].norm(dim=-1) < _CALM_TURN) & (steps[..., 3:].norm(dim=-1) < _CALM_SHIFT)
    is_unlike = (to_previous.made > 0) & (to_previous.support < _UNLIKE) & (share < 0.3)
    return frames & calm & (is_unlike | ~follows & (before > 0.4) & (share < 0.3 * before))


def find_lookalike(to_map: Measurement, frames: Tensor, belief: Belief) -> Tensor:
    """The frames that fit the map and yet suddenly contradict it, in a world that stood still."""
    last = belief.conflict[:, None]
    before = torch.cat([last, to_map.conflict.where(frames, last)[:, :-1]], 1)
    still = (belief.warp < _STILL_WORLD) & (belief.steps > 8)
    return frames & still[:, None] & (before < _SUDDEN_CONFLICT / 8) & (to_map.sudden > _SUDDEN_CONFLICT)


def stays_lost(jumps: Tensor, to_map: Measurement, by_look: bool) -> Tensor:
    """From a jump on ``[B, L]``. If a later picture fits the map again, it was only a bad frame, such as a blur."""
    count = jumps.cumsum(1)
    if not by_look:
        return count > 0
    fits = ~jumps & to_map.is_made() & (to_map.support > _FITS) & (to_map.conflict < _LITTLE_CONFLICT)
    return count > (count * fits).cummax(1).values
