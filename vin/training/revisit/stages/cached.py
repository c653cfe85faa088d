"""Stages that keep what one module of a learned memory is given, and then train on that alone.

Building maps is most of the cost of a step. While the rest of the memory is frozen they need building only once.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from vin.errors import InputError
from vin.memory import LearnedMemory, Memory
from vin.training.revisit.questions import Batch
from vin.training.revisit.stages.base import Feed, Stage


@dataclass(kw_only=True)
class CachedStage(Stage):
    """The walks are taken at their true poses, unless ``init_args`` turns ``trust_poses`` off.

    Args:
        batches: How many batches of walks are taken, and kept on the device.
        views: Reads or frames in a step, all from one source.
    """

    needs: ClassVar = {"trust_poses": True}
    batches: int = 16
    views: int = 64

    def __post_init__(self) -> None:
        self.require_counts("steps", "batches", "views")

    def listened_to(self, memory: LearnedMemory) -> nn.Module:
        """The module whose inputs are kept."""
        raise NotImplementedError

    def kept(self, memory: LearnedMemory, batch: Batch, *inputs: Any) -> dict[str, Tensor]:
        """What to keep of one call of that module, ``[N, ...]``."""
        raise NotImplementedError

    def score(
        self, memory: LearnedMemory, feed: Feed, source: str, kept: dict[str, Tensor], index: Tensor
    ) -> dict[str, Tensor]:
        """The losses on the rows ``index`` of all that was ``kept`` from ``source``."""
        raise NotImplementedError

    def check(self, memory: Memory) -> None:
        if not isinstance(memory, LearnedMemory):
            raise InputError(f"it needs a LearnedMemory, and got a {type(memory).__name__}")
        self.listened_to(memory)

    def prepare(self, memory: Memory, feed: Feed) -> None:
        assert isinstance(memory, LearnedMemory)
        calls: dict[str, list[dict[str, Tensor]]] = {}

        def keep(_: nn.Module, inputs: tuple[Any, ...]) -> None:
            calls.setdefault(batch.source, []).append(self.kept(memory, batch, *inputs))

        with self.listened_to(memory).register_forward_pre_hook(keep):
            for drawn in feed.batches(self.batches):
                batch = drawn.at_true_poses() if memory.trust_poses else drawn
                memory(batch.episode.frames(), batch.episode.queries(batch.after, batch.target))
        if not calls:
            raise InputError(f"{type(self).__name__}: its walks are too short to reach the part that it trains")
        self.cache = {
            source: {name: torch.cat([call.pop(name) for call in rows]) for name in list(rows[0])}
            for source, rows in calls.items()
        }

    def losses(self, memory: Memory, feed: Feed, step: int) -> dict[str, Tensor]:
        assert isinstance(memory, LearnedMemory)
        source = feed.choose(list(self.cache))
        rows = len(next(iter(self.cache[source].values())))
        index = torch.randint(rows, (self.views,), device=feed.device)
        return self.score(memory, feed, source, self.cache[source], index)
