"""Training the match head alone: frames are knocked a little off their poses, and the weighted matches must undo it.

The look-ahead loss barely feels one match among hundreds, and leaves the head as good as a constant.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.errors import InputError
from vin.geometry import rigid
from vin.geometry.solver import full_precision
from vin.memory.learned.associate import CUES, LEVER, associate, shortlist
from vin.memory.learned.residuals import Matches, observable
from vin.modules.cells import measured_cells
from vin.modules.constants import constant
from vin.training.revisit.data import RevisitData
from vin.training.revisit.questions import Batch
from vin.training.revisit.refit import Reads, RefitExperiment

_KNOCK = (0.002, 0.014)  # metres, about what the search leaves
_PRIOR = 0.02  # metres, of an imagined odometry, which holds the directions that the matches leave free
_KEPT = 0.5  # of the frames, since neighbours are much alike


class MatchExperiment(RefitExperiment):
    part, listened_to = "tracker.matcher", "writer"

    def __init__(self, data: RevisitData) -> None:
        super().__init__(data)
        if not self.model.trust_poses:
            raise InputError("memory.init_args.trust_poses: the match head learns from maps at trusted poses; set it")

    def kept(self, *inputs: Any) -> tuple[Tensor, ...]:
        (cells, local, chunk, poses, *_), tracker = inputs, self.model.tracker
        limit = tracker.settings.matches
        listed = shortlist(measured_cells(cells.keep(local), self.model.measured_at), chunk, poses, limit)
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
        return matches[frames], knock.flatten(0, 1)[frames], metres.flatten(0, 1)[frames]

    def stored(self, kept: tuple[Tensor, ...], batch: Batch) -> list[Tensor]:
        return list(kept)

    def score(self, reads: Reads, index: Tensor) -> dict[str, Tensor]:
        """The log of the metres by which one step misses the pose."""
        matches, knock, metres = (x[index] for x in reads.batches[0])
        rows, information, share, cues = matches.split([8, 1, 1, CUES], -1)
        weight = self.model.tracker.matcher.weigh(Matches(rows.mT, information[..., 0], share[..., 0], cues))
        with full_precision(matches):
            slopes = rows[..., :6] * metres[:, None].sign()
            pulled, root = slopes.mT * weight[:, None].to(slopes), metres.clamp_min(1) / _PRIOR
            matched = pulled @ slopes
            pull = (matched @ knock[..., None] - pulled @ rows[..., 7:])[..., 0] + root * torch.randn_like(root)
            missed = torch.linalg.solve_ex(matched + root.square().diag_embed(), pull).result * metres
        return {"pose": (missed.square().sum(1) + 1e-7).log().mean() / 2}
