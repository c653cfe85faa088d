"""Training the match head alone: frames are knocked a little off their poses, and the weighted matches must undo it.

The look-ahead loss barely feels one match among hundreds, and leaves the head as good as a constant.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.errors import InputError
from vin.geometry.solver import Residuals
from vin.geometry.solver_residuals import normal_equations
from vin.memory.learned.chunk import nudge
from vin.memory.learned.sighting import LEVER, shortlist, sight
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
        listed = shortlist(measured_cells(cells.keep(local), self.model.measured_at), chunk, poses, tracker.matches)
        metres = constant((LEVER, 1, 1, float(chunk.camera.height > 1)), listed.size).expand(*poses.shape, 4)
        knock = torch.randn_like(metres) * torch.empty_like(metres[..., :1]).uniform_(*_KNOCK) * metres.sign()
        knock = knock / metres.clamp_min(1)
        poses = nudge(poses, knock)
        sighting = sight(listed, chunk, poses)
        plain = tracker.matcher.plain(listed, sighting, chunk, poses.t)
        assert plain.information is not None and plain.weight is not None
        weights = torch.stack([plain.information, plain.weight], -1)
        matches = torch.cat([plain.values, plain.jacobian[:, :, 0], weights, sighting.cues.flatten(0, 1)], -1)
        matches = pad(matches.where(weights[..., 1:] > 0, 0), (0, 0, 0, tracker.matches - matches.shape[1]))
        frames = chunk.mask.flatten() & (torch.rand_like(matches[:, 0, 0]) < _KEPT)
        return matches[frames], knock.flatten(0, 1)[frames], metres.flatten(0, 1)[frames]

    def stored(self, kept: tuple[Tensor, ...], batch: Batch) -> list[Tensor]:
        return list(kept)

    def score(self, reads: Reads, index: Tensor) -> dict[str, Tensor]:
        """The log of the metres by which one step misses the pose."""
        matches, knock, metres = (x[index] for x in reads.batches[0])
        values, jacobian, information, weight, cues = matches.split([1, 4, 1, 1, matches.shape[2] - 7], -1)
        plain = Residuals(values, jacobian[:, :, None], information[..., 0], weight=weight[..., 0])
        _, gradient, hessian = normal_equations([self.model.tracker.matcher.weigh(plain, cues)], 4)
        matched, root = hessian.dense(), metres.clamp_min(1) / _PRIOR
        pull = (matched @ knock[..., None])[..., 0] - gradient + root * torch.randn_like(root)
        missed = torch.linalg.solve_ex(matched + root.square().diag_embed(), pull).result * metres
        return {"pose": (missed.square().sum(1) + 1e-7).log().mean() / 2}
