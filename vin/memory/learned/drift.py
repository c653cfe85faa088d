"""Tells odometry that drifts from poses that only jitter against the frames, and are best left as they are.

No fit is exact either, so following the frames would make a good path worse. A frame's misfit is the motion that the
map asks of its odometry. Jitter keeps the misfit about as large as its change from one frame to the next, and a random
walk makes it grow beyond that. So each frame scores

    |misfit| / sqrt(|change|^2 + 1) - 1,

in units of what good poses may be off by, and a sequential test adds the scores up until the sum is decisive.

A map that is built on drifting poses hides their drift. So until then the odometry is on trial: the map follows the
frames. If the odometry passes, the map is put back on it, and the test starts again from zero.
"""

from __future__ import annotations

import torch
from torch import Tensor

from vin.geometry import rigid
from vin.memory.learned.belief import DECISIVE, DRIFTS, HOLDS, Belief, worth_of_depth
from vin.memory.learned.measure import Measurement
from vin.memory.learned.search import extent
from vin.modules.constants import constant
from vin.modules.table import take_rows

REACHABLE = 0.48  # metres, by which good poses may be off at times; tracking can make up for as much
# Radians and metres by which good poses may be off: against an ideal sensor, and against one whose errors are smooth.
_IDEAL, _REAL = (0.0013,) * 3 + (0.004,) * 3, (0.08,) * 3 + (0.028,) * 3
_SMOOTH = 0.003  # the warp that is half way between the two
_OF_FITS = 0.5, 8.0  # likewise, times the variance that a fit claims
_FORGIVEN = 0.4  # of the correction, at each commit on trial; else the tracker's own drift would add up to a verdict
_ONCE_PASSED = 2.0  # times the tolerance, since nothing is forgiven then
_STRIDE = 0.2  # metres; a longer step counts as several
_MOST_SCORE = 5.0


@torch.no_grad()
def weigh_drift(
    belief: Belief, to_map: Measurement, path: Tensor, frames: Tensor, found: Tensor, raw: Tensor, before: Belief
) -> Belief:
    """The verdict after the ``frames`` ``[B, L]`` of a chunk.

    Args:
        path: ``[B, 1 + L, 4, 4]``, where the odometry leads from the committed pose.
        found: ``[B, 4, 4]``, where tracking puts the last frame.
        raw: Where the odometry puts it, with no correction at all.
        before: What was believed at the last commit.
    """
    travel = rigid.invert(path[:, :1]) @ path
    frames = frames & to_map.is_made()
    start = rigid.retract(path[:, :1], belief.offset[:, None])
    if (is_first := before.steps == 1).any():
        # A map of one frame shares that frame's error with every misfit, so the test starts where the next one fits.
        fitted = rigid.retract(path[:, 1:], to_map.solved(path[:, 1:])[0]) @ rigid.invert(travel[:, 1:])
        second = take_rows(fitted, frames.byte().argmax(1, keepdim=True))
        start = second.where((is_first & frames.any(1))[:, None, None, None], start)
    given = start @ travel[:, 1:]
    misfit, covariance = to_map.solved(given)
    misfit = misfit.where(frames[..., None], belief.misfit[:, None])
    earlier = torch.cat([belief.misfit[:, None], misfit[:, :-1]], 1)[..., None]
    back = rigid.invert(travel[:, 1:]) @ travel[:, :-1]
    change = misfit - (rigid.adjoint(back) @ earlier)[..., 0]

    held, strides = belief.holds(), (back[..., :3, 3].norm(dim=-1) / _STRIDE).clamp_min(1)
    # On trial the map was written where the tracker thought best, however unsure it was.
    covariance = covariance + (before.covariance.double() * ~held[:, None, None])[:, None]
    tolerance = _tolerance(belief, covariance, strides * torch.where(held, _ONCE_PASSED, 1)[:, None])
    motions = torch.stack([misfit, change, rigid.to_vector(travel[:, 1:])], -1)
    size, jitter, moved = (motions * torch.linalg.solve_ex(tolerance, motions).result).sum(-2).unbind(-1)
    scores = ((size / (jitter + 1)).sqrt() - 1).clamp_max(_MOST_SCORE)
    # At rest, any odometry looks good.
    worth = moved / (1 + moved) * strides
    sums = belief.evidence[:, None] + (scores.where(scores > 0, scores * worth) * frames).cumsum(1)
    evidence = sums[:, -1] - sums.amin(1).clamp_max(0) * held

    offset, corrected = rigid.between(found, torch.stack([given[:, -1], raw]))
    # As after a closure. A network's depth misleads the tracker by more, and `_tolerance` grows alike.
    is_far = (extent(corrected) * worth_of_depth(belief.scale_spread()) ** 0.25 > 2 * REACHABLE) & ~held
    passes = (evidence < -DECISIVE) & ~is_far
    verdict = belief.verdict.masked_fill((evidence > DECISIVE) | is_far, DRIFTS).masked_fill(passes, HOLDS)
    forgiven = offset * (verdict == HOLDS).to(offset).add(verdict == 0, alpha=_FORGIVEN)[:, None]
    misfit = misfit[:, -1].addcmul(forgiven, ~held[:, None]) * ~passes[:, None]
    return belief._replace(verdict=verdict, evidence=evidence * ~passes, offset=offset - forgiven, misfit=misfit)


def _tolerance(belief: Belief, covariance: Tensor, leeway: Tensor) -> Tensor:
    """The covariance ``[B, L, 6, 6]`` of good poses' misfit, with ``leeway`` ``[B, L]`` times a real sensor's part.

    That part levels off as the warp grows, so that a blurred map cannot excuse the drift that blurred it.
    """
    warp = belief.warp.square()
    share = warp / (warp + _SMOOTH**2)
    share, (ideal, real) = (share[:, None] * leeway.square())[..., None], constant((_IDEAL, _REAL), warp).square()
    # A fit to a network's depth claims little already.
    understated = (share * belief.worth_of_fits()[:, None, None])[..., None]
    return covariance * (_OF_FITS[0] + _OF_FITS[1] * understated) + ideal.addcmul(real, share).diag_embed()
