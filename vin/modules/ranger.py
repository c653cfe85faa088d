"""Chooses where each ray of a scan ends, among the cells that lie near it.

A splat shows the nearest surface. Among chair legs, and where poses disagree by a few centimetres, the nearest one is
often not the likeliest.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

CANDIDATES, CANDIDATE_CUES = 16, 16
_WINDOW, _WINDOW_SHARE = 0.08, 0.016  # metres and share of the range; answers this close count as the same
_MESSAGES, _RELATIONS = 4, 4


class Ranges(NamedTuple):
    """Where rays may end, ``[..., 1 + CANDIDATES]``."""

    depth: Tensor
    probability: Tensor

    def likeliest(self) -> Tensor:
        """The mean of the window that holds the most probability, ``[...]``."""
        with torch.no_grad():
            together = _within(_apart(self.depth))
            best = (together @ self.probability[..., None]).argmax(-2, keepdim=True)
        weight = together.take_along_dim(best, -2)[..., 0, :] * self.probability
        return (weight * self.depth).sum(-1) / weight.sum(-1)


class Ranger(nn.Module):
    """Each candidate is weighed by what it is, and by what lies before, beside and behind it on the same ray."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.own = nn.Sequential(nn.Linear(CANDIDATE_CUES + 4, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.message = nn.Linear(width, _MESSAGES)
        self.verdict = nn.Sequential(nn.Linear(width + _MESSAGES * _RELATIONS, width), nn.SiLU(), nn.Linear(width, 2))

    def forward(self, depth: Tensor, doubts: Tensor, candidates: Tensor) -> Ranges:
        """The decoder's own answer is one more candidate.

        Args:
            depth: That answer, ``[...]``.
            doubts: Its uncertainty and coverage, ``[..., 2]``.
            candidates: ``[..., CANDIDATES, 1 + CANDIDATE_CUES]``: a range, or 0 for none, and cues.
        """
        decoded = torch.cat([depth[..., None], torch.ones_like(depth)[..., None], 4 * doubts], -1)
        decoded = torch.cat([decoded[..., :1], pad(decoded[..., 1:], (CANDIDATE_CUES, 0))], -1)
        found = torch.cat([decoded[..., None, :], pad(candidates, (0, 3))], -2)
        exists = found[..., 0] > 0
        ranges = found[..., 0].where(exists, 1.0)
        own = self.own(torch.cat([ranges.detach().log()[..., None] - 1, found[..., 1:]], -1))
        with torch.no_grad():
            apart = _apart(ranges)
            same, before = _within(apart), (4 * apart - 4).sigmoid()
            relations = torch.stack([same, same * apart, before, before * _within(apart / 4)], -2).flatten(-3, -2)
        heard = (relations @ (softplus(self.message(own)) * exists[..., None])).asinh()
        heard = heard.unflatten(-2, (-1, _RELATIONS)).flatten(-2)
        logit, shift = self.verdict(torch.cat([own, heard.to(own)], -1)).to(ranges).unbind(-1)
        moved = ranges * (shift.tanh() * (_window(ranges.detach()) / ranges.detach()).clamp_max(0.2)).exp()
        return Ranges(moved, (2 * logit).masked_fill(~exists, -torch.inf).softmax(-1))


def range_loss(found: Ranges, truth: Tensor) -> Tensor:
    """The negative log of the probability near the ``truth`` ``[...]``, over the rays that have one."""
    known = truth.isfinite() & (truth > 0)
    truth = truth.where(known, 1.0)[..., None]
    error = (found.depth - truth) / _window(truth)
    near = (found.probability * (0.7 * _within(error) + 0.3 / (1 + (3 * error).square()))).sum(-1)
    return -((near + 0.02).log() * known).sum() / known.sum().clamp_min(1)


def _window(ranges: Tensor) -> Tensor:
    return (_WINDOW_SHARE * ranges).clamp_min(_WINDOW)


def _apart(ranges: Tensor) -> Tensor:
    """By how many windows each of ``ranges`` ``[..., K]`` lies behind each other, ``[..., K, K]``."""
    return (ranges[..., :, None] - ranges[..., None, :]) / _window(ranges)[..., :, None]


def _within(windows: Tensor) -> Tensor:
    return (1 + windows.clamp(-30, 30).square().square()).reciprocal()
