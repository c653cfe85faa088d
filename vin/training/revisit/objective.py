"""The look-ahead objective with a run's weights on its terms."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from vin.memory import Memory, Step, View
from vin.memory.loss import RevisitLoss, pose_loss
from vin.training.revisit.picture_loss import picture_terms
from vin.training.revisit.questions import Batch
from vin.training.revisit.settings import LossSettings, Source
from vin.training.revisit.unroll import unroll


@dataclass(frozen=True)
class Objective:
    """For the ``sources`` by name, whose appearance is of one ``kind``."""

    settings: LossSettings
    sources: Mapping[str, Source]
    kind: str

    def answer(self, memory: Memory, batch: Batch) -> Step:
        queries = batch.episode.queries(batch.after, batch.target)
        return unroll(memory, batch.episode.frames(), queries, self.settings.truncate)

    def of_walks(self, memory: Memory, batch: Batch) -> dict[str, Tensor]:
        """Every term, when ``memory`` takes the walks of ``batch`` and answers its questions."""
        settings, episode, step = self.settings, batch.episode, self.answer(memory, batch)
        truths = batch.true_appearance, batch.true_depth if episode.has_depth else None, batch.revisit
        terms = self.of_views(batch.source, step.view, *truths)
        if settings.pose_weight:
            error = pose_loss(step.poses, episode.world_from_camera, batch.after, episode.mask)
            terms["pose"] = settings.pose_weight * error
        return terms | {f"memory/{name}": settings.auxiliary.get(name, 1.0) * x for name, x in step.losses.items()}

    def of_views(
        self, source: str, view: View, appearance: Tensor, depth: Tensor | None, revisit: Tensor
    ) -> dict[str, Tensor]:
        """The terms on answers ``[B, Q]`` that are already made, against the truth as `RevisitLoss` takes it."""
        weights = self.settings
        loss = RevisitLoss(
            self.kind, weights.revisit_weight, weights.depth_weight, uncertainty_weight=weights.uncertainty_weight
        )
        terms = dict(loss(view, appearance, depth, revisit).terms)
        if weights.sharp and self.kind == "rgb":
            weight = torch.where(revisit, weights.revisit_weight, 1.0)
            answer, truth, weight = (x.flatten(0, 1) for x in (view.appearance, appearance, weight))
            terms |= picture_terms(answer, truth, weight, self.sources[source])
        return terms
