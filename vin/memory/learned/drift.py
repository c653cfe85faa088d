"""Tells odometry that drifts from poses that only jitter against the frames, and are best left as they are.

No fit is exact either, so following the frames would make a good path worse. A frame's misfit is the motion that the
map asks of its odometry. Jitter gives each frame a misfit of its own, and drift gives neighbours the same one. Shared
misfit beyond what the sensor's errors explain adds to a cumulative sum, and once that reaches 1 it stays there.

A map that is built on drifting poses hides their drift. So at first the odometry is on trial: the map follows the
frames, and the misfit adds up from the first one. If the odometry passes, the map is put back on it.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from vin.memory.learned.belief import TRIAL, Belief, worth_of_depth
from vin.memory.learned.measure import Measurement
from vin.memory.learned.search import extent

REACHABLE = 0.48  # metres, by which good poses may be off at times; tracking can make up for as much
_RIDGE = 30.0  # per square metre or radian; it keeps the misfit small in directions that a frame does not hold
# Squared misfits are in units of one match's variance. These allow for the sensor's own errors.
_WHITE = 0.03  # for noise that the matches do not share
_UNIT_WARP = {False: 0.004, True: 0.014}  # of the depth, which allows 1; a picture's fit has allowed for some
_ALIASING = 0.2  # for any picture
_OF_CAMERAS, _LEARNED_IN, _ROUGH = 0.8, 16, 1e-3  # for a real camera, for so many frames; its least depth error
_PER_SCATTER, _MOST_FOR_SCATTER = 3.5, 16.0
_SCATTER_FRAMES, _TRIAL_FRAMES = 12, 12
_MOST_GAIN, _CONVICTION, _APPEAL = 3.0, 12.0, 28.0  # of a frame; in all, on trial and after it
_SINCE_COMMIT = 5.0  # times the misfit since the last commit, which is the most that counts on trial
_SLIP, _GLARING = 0.15, 30.0  # metres, and times what is allowed: two such frames convict
_SHIFT = (0.01, 0.018)  # metres, and a share of the depth: the most that good pictures stay off by
_DOUBTFUL = 0.1  # evidence that prolongs the trial


class Evidence(NamedTuple):
    """As the fields of `Belief`, after each frame ``[B, L]``."""

    misfit: Tensor
    scatter: Tensor
    drift: Tensor


@torch.no_grad()
def weigh_drift(
    to_map: Measurement, given: Tensor, recent: Tensor, frames: Tensor, belief: Belief, depth: Tensor | None
) -> Evidence:
    """From how the ``frames`` ``[B, L]`` fit the map, at the poses ``[B, L, 4, 4]`` that the odometry has ``given``.

    Args:
        recent: The frames' equations about the odometry since the last commit.
        depth: ``[B, L]``, typical of each, if they were aligned by their appearance too.
    """
    by_look = depth is not None
    information, pull = torch.stack([to_map.about(given), recent]).split([6, 1], -1)
    eye = torch.eye(6, dtype=pull.dtype, device=pull.device)
    misfit, lately = torch.linalg.solve_ex(information + _RIDGE * eye, pull).result[..., 0]
    misfit, matches = misfit.where(frames[..., None], belief.misfit[:, None]), to_map.matches.clamp_min(10)
    before = torch.cat([belief.misfit[:, None], misfit[:, :-1]], 1)
    halves = torch.stack([misfit + before, misfit - before]) / 2
    shared, own = ((halves[..., None, :] @ information[0])[..., 0, :] * halves).sum(-1) / matches

    on_trial, steps = belief.is_on_trial()[:, None], belief.steps[:, None] + frames.cumsum(1)
    most = torch.where(on_trial, 25 * _MOST_FOR_SCATTER, _MOST_FOR_SCATTER)
    rate = frames / steps.clamp(2, _SCATTER_FRAMES)
    kept = (1 - rate).cumprod(1)
    scatter = kept * (belief.scatter[:, None] + (rate * own.clamp_max(most / 2) / kept).cumsum(1))
    systematic = (belief.warp.square() - belief.grain.square() / 2).relu()[:, None] / _UNIT_WARP[by_look] ** 2
    is_rough = ((to_map.grain.square() + to_map.excess.relu()) / _ROUGH**2).clamp_max(1)
    systematic = systematic + by_look * (_ALIASING + _OF_CAMERAS * is_rough * (-steps / _LEARNED_IN).exp())
    allowed = _WHITE + systematic + (_PER_SCATTER * scatter).minimum(most)
    # On trial the misfit adds up, and one jump must not count again and again.
    lately = _SINCE_COMMIT * (lately * pull[1, ..., 0]).sum(-1) / matches
    counted = shared.minimum(lately).where(on_trial, shared)
    metres = extent(halves[0]) - extent(halves[1])
    is_far = (metres > REACHABLE) & (shared > _MOST_FOR_SCATTER) | (metres > _SLIP) & (shared > _GLARING * allowed)
    ratio = counted / allowed
    if depth is not None:
        # Uncorrected drift blurs the map, and a picture's fit to it then claims too little to show the drift.
        common, apart = halves[..., 3:].square().sum(-1)
        leeway = (_SHIFT[0] + _SHIFT[1] * depth).square() + _PER_SCATTER * apart
        ratio = ratio.maximum(common / leeway * worth_of_depth(belief.scale_spread())[:, None] * ~on_trial)
    gain = (ratio - 1).clamp_max(_MOST_GAIN) / torch.where(on_trial, _CONVICTION, _APPEAL)
    gain = gain.masked_fill(is_far, 0.5) * frames * to_map.matches.clamp(0, 20) / 20

    sums = belief.drift[:, None] + gain.cumsum(1)
    drift = sums - sums.cummin(1).values.clamp_max(0)
    has_drifted = belief.drifts()[:, None] | (drift.cummax(1).values >= 1)
    return Evidence(misfit, scatter, drift.masked_fill(has_drifted, 1.0))


def count_commit(belief: Belief, frames: Tensor) -> Belief:
    """After a commit of ``frames`` ``[B]``. The trial's last one does not count while the case is open."""
    is_open = (belief.drift > _DOUBTFUL) | (belief.steps + frames < _TRIAL_FRAMES)
    return belief._replace(commits=belief.commits + ~(is_open & (belief.commits == TRIAL - 1)))
