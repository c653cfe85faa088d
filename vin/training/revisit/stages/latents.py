"""The blender of latents learns alone, on reads that are prepared once."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from vin.errors import InputError
from vin.memory import LearnedMemory, Memory, View
from vin.memory.learned.latent_blend import LatentBlender
from vin.training.revisit.stages.base import Feed, Stage


def _blender_of(memory: Memory) -> LatentBlender:
    if not isinstance(memory, LearnedMemory) or not isinstance(memory.reader.blend, LatentBlender):
        raise InputError("it needs a LearnedMemory with a blender for latents")
    return memory.reader.blend


@dataclass(kw_only=True)
class LatentsStage(Stage):
    """Reads at the true poses stay on the device. Each is as large as the latents of the keyframes that it consults.

    Args:
        batches: The batches of walks whose reads are kept.
        views: Reads in a step.
    """

    trains = ("reader.blend.*",)
    needs: ClassVar = {"trust_poses": True}
    batches: int = 100
    views: int = 4

    def __post_init__(self) -> None:
        self.require_counts("steps", "batches", "views")

    def check(self, memory: Memory) -> None:
        _blender_of(memory)

    def prepare(self, memory: Memory, feed: Feed) -> None:
        self.reads, seen = dict[str, list[dict[str, Tensor]]](), []
        with _blender_of(memory).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            for batch in feed.batches(self.batches):
                episode = replace(batch.episode, odom_from_camera=batch.episode.world_from_camera)
                memory(episode.frames(), episode.queries(batch.after, batch.target))
                truths = {"truth": batch.true_appearance.flatten(0, 1), "revisit": batch.revisit.flatten(0, 1)}
                drawn = {name: x.clone() for name, x in (seen.pop() | truths).items()}
                rows = ({name: x[row] for name, x in drawn.items()} for row in range(len(drawn["truth"])))
                self.reads.setdefault(batch.source, []).extend(rows)

    def losses(self, memory: Memory, feed: Feed, step: int) -> dict[str, Tensor]:
        source = feed.choose(list(self.reads))
        first = self.reads[source][torch.randint(len(self.reads[source]), ())]
        alike = [read for read in self.reads[source] if read["truth"].shape == first["truth"].shape]
        reads = [alike[n] for n in torch.randint(len(alike), (self.views,))]
        drawn = {name: torch.stack([read[name] for read in reads]) for name in first}
        latents, uncertainty = _blender_of(memory)(drawn, drawn["log_prob"])
        view = View(latents[:, None], uncertainty=uncertainty[:, None])
        return feed.objective.of_views(source, view, drawn["truth"][:, None], None, drawn["revisit"][:, None])
