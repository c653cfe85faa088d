"""Soft matches between the points of two frames, and the sets of them that one rigid motion could explain."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from vin.modules.constants import constant
from vin.modules.place_features import Described, sparse
from vin.modules.table import take_rows

QUERIES = 192  # points of a frame that are looked for
_SLACK = (0.02, 0.025)  # metres, and a share of the range, by which a matched point may be off
_SAME_SURFACE = 0.15  # of the range, between neighbours on the grid
_TWIST = 0.5  # by which the cosine between two normals may differ from that between their matches


class Matches(NamedTuple):
    """``[N, M]``. Each has a point and a normal in both frames, ``[N, M, 2, 3]``."""

    ours: Tensor
    theirs: Tensor
    weight: Tensor  # the probability of the match
    spread: Tensor  # metres

    def take(self, index: Tensor) -> Matches:
        return Matches(*(take_rows(x, index) for x in self))


def spread_at(points: Tensor) -> Tensor:
    """The metres by which the match of each of a camera's ``points`` ``[..., 3]`` may be off."""
    return _SLACK[0] + _SLACK[1] * points.detach().norm(dim=-1)


class SoftMatcher(nn.Module):
    """A point's match is a softmax over the other frame's points and "none of them", by their features' distance."""

    def __init__(self) -> None:
        super().__init__()
        self.none_logit = nn.Parameter(torch.tensor(-8.0))

    def log_prob(self, ours: Described, theirs: Described) -> Tensor:
        """``[N, M, h * w + 1]``, for the `sparse` ones of ``ours``. None is last."""
        queries, keys = sparse(ours.features, QUERIES), theirs.features.flatten(1, 2)
        lengths = (keys.square().sum(2) / 2).masked_fill(~theirs.points.flatten(1, 2).any(2), 1e4)
        logits = torch.baddbmm(-lengths[:, None], queries, keys.mT)
        return torch.cat([logits, self.none_logit + queries.square().sum(2, keepdim=True) / 2], 2).log_softmax(2)

    def forward(self, ours: Described, theirs: Described, count: int) -> Matches:
        """The ``count`` surest matches. Each is the mean of the likeliest point and its neighbours on its surface."""
        log_prob, (height, width) = self.log_prob(ours, theirs)[..., :-1], theirs.points.shape[1:3]
        best, steps = log_prob.argmax(2, keepdim=True), constant((-1, 0, 1), log_prob).long()
        row, column = (best // width + steps)[..., None], (best % width + steps)[..., None, :]
        inside = ((row >= 0) & (row < height) & (column >= 0) & (column < width)).flatten(2)
        around = (row * width + column).flatten(2).where(inside, best)
        targets = take_rows(torch.stack([theirs.points, theirs.normals], 3).flatten(1, 2), around)
        points, centre = targets[..., 0, :].detach(), targets[:, :, 4:5, 0].detach()
        near = inside & ((points - centre).norm(dim=-1) < _SAME_SURFACE * centre.norm(dim=-1))
        weights = log_prob.gather(2, around).exp() * near
        point, normal = (weights[..., None, None] * targets).sum(2).unbind(2)
        own = sparse(torch.stack([ours.points, ours.normals], 3), QUERIES)
        weight = weights.sum(2)
        found = torch.stack([point / (weight[..., None] + 1e-12), normalize(normal, dim=-1)], 2)
        matches = Matches(own, found, weight * own[:, :, 0].any(2), spread_at(own[:, :, 0]))
        return matches.take(matches.weight.topk(min(count, weight.shape[1])).indices)


@torch.no_grad()
def consistent_sets(matches: Matches, count: int) -> Tensor:
    """How far each match belongs to each of the ``count`` heaviest rigid sets, ``[N, count, M]`` in ``[0, 1]``.

    A rigid motion keeps the distance between two points and the angle between their normals. Wrong matches pass that
    test by chance, but seldom share many others that pass it too, so sets are found by that second-order count.
    """
    (ours, our_normals), (theirs, their_normals) = (x.unbind(2) for x in matches[:2])
    here, there = (torch.cdist(x - x[:, :1], x - x[:, :1]) for x in (ours, theirs))
    room = (matches.spread[:, None] + matches.spread[..., None]).square_()
    twist = (our_normals @ our_normals.mT - their_normals @ their_normals.mT).div_(_TWIST).square_()
    agree = (here - there).square_().div_(room).add_(twist.square_(), alpha=0.25).neg_().add_(1).relu_()
    # Neighbours agree with one another wherever their patch is matched.
    agree, weight, sets = agree.mul_(here.square_() / here.add(room, alpha=16)), matches.weight, []
    shared = (agree * weight[:, None]) @ agree * agree
    for _ in range(count):
        seed = ((shared @ weight[..., None])[..., 0] * weight.sqrt()).argmax(1, keepdim=True)
        member = take_rows(shared, seed)[:, 0]
        for _ in range(2):
            member = (shared @ (member * weight)[..., None])[..., 0] * (member + 1e-3 * member.amax(1, True)).sqrt()
            member = member / member.amax(1, keepdim=True).clamp_min(1e-20)
        sets.append(member)
        votes = member * weight
        explained = (agree @ votes[..., None])[..., 0] / votes.sum(1, keepdim=True).clamp_min(1e-20)
        weight = weight * (1 - 3 * explained).relu()
    return torch.stack(sets, 1)
