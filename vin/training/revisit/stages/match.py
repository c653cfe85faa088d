"""The match head learns alone: frames are knocked a little off their poses, and the weighted matches must undo it.

The look-ahead loss barely feels one match among hundreds, and leaves the head as good as a constant.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from vin.geometry import rigid
from vin.geometry.solver import full_precision
from vin.memory import LearnedMemory
from vin.memory.learned.associate import CUES, LEVER, associate, shortlist
from vin.memory.learned.residuals import Matches, observable
from vin.modules.cells import measured_cells
from vin.modules.constants import constant
from vin.training.revisit.questions import Batch
from vin.training.revisit.stages.base import Feed
from vin.training.revisit.stages.cached import CachedStage

_KNOCK = (0.002, 0.014)  # metres, about what the search leaves
_PRIOR = 0.02  # metres, of an imagined odometry, which holds the directions that the matches leave free
_KEPT = 0.5  # of the frames, since neighbours are much alike


@dataclass(kw_only=True)
class MatchStage(CachedStage):
    """The log of the metres by which one weighted step misses the pose."""

    trains = ("tracker.matcher.*",)

    def listened_to(self, memory: LearnedMemory) -> nn.Module:
        return memory.writer

    def kept(self, memory: LearnedMemory, batch: Batch, *inputs: Any) -> dict[str, Tensor]:
        (cells, local, chunk, poses, *_), tracker = inputs, memory.tracker
        limit = tracker.settings.matches
        listed = shortlist(measured_cells(cells.keep(local), memory.measured_at), chunk, poses, limit)
        metres = constant((LEVER,) * 3 + (1,) * 3, listed.size) * constant(observable(chunk.camera), listed.size)
        metres = metres.expand(*poses.shape, 6)
        knock = torch.randn_like(metres) * torch.empty_like(metres[..., :1]).uniform_(*_KNOCK) * metres.sign()
        knock = knock / metres.clamp_min(1)
        found = associate(listed, chunk, rigid.as_pose(rigid.retract(poses.matrix(), knock)))
        rows, information, share, cues = tracker.matcher.plain(listed, found, chunk)
        matches = torch.cat([rows.mT, information[..., None], share[..., None], cues], -1)
        matches = matches.where(share[..., None] > 0, 0).flatten(0, 1)
        matches = pad(matches, (0, 0, 0, limit - matches.shape[1]))
        frames = chunk.mask.flatten() & (torch.rand_like(matches[:, 0, 0]) < _KEPT)
        return {
            "matches": matches[frames],
            "knock": knock.flatten(0, 1)[frames],
            "metres": metres.flatten(0, 1)[frames],
        }

    def score(
        self, memory: LearnedMemory, feed: Feed, source: str, kept: dict[str, Tensor], index: Tensor
    ) -> dict[str, Tensor]:
        matches, knock, metres = (x[index] for x in kept.values())
        rows, information, share, cues = matches.split([8, 1, 1, CUES], -1)
        weight = memory.tracker.matcher.weigh(Matches(rows.mT, information[..., 0], share[..., 0], cues))
        with full_precision(matches):
            slopes = rows[..., :6] * metres[:, None].sign()
            pulled, root = slopes.mT * weight[:, None].to(slopes), metres.clamp_min(1) / _PRIOR
            matched = pulled @ slopes
            pull = (matched @ knock[..., None] - pulled @ rows[..., 7:])[..., 0] + root * torch.randn_like(root)
            missed = torch.linalg.solve_ex(matched + root.square().diag_embed(), pull).result * metres
        return {"pose": (missed.square().sum(1) + 1e-7).log().mean() / 2}
