"""What a warm-up stage is, and what it is given."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from rich.progress import track
from torch import Tensor

from vin.memory import Memory
from vin.training.revisit.data import Orders, RevisitData
from vin.training.revisit.objective import Objective
from vin.training.revisit.questions import Batch
from vin.training.revisit.settings import StageSettings


@dataclass(frozen=True)
class Feed:
    """A stage's walks, on the training device, and the look-ahead ``objective`` with the stage's weights."""

    data: RevisitData
    objective: Objective
    seed: int
    rank: int
    device: torch.device

    def batch(self, number: int) -> Batch:
        """The same for one ``number`` every time. Each rank gets its own walks, from the same source."""
        with torch.autocast(self.device.type, enabled=False):
            return self.data.batch(Orders(self.data.samplers, self.seed, self.rank).draw(number), self.device)

    def batches(self, count: int) -> Iterator[Batch]:
        """The first ``count``, under a progress bar."""
        for number in track(range(count), "Preparing", disable=self.rank > 0, transient=True):
            yield self.batch(number)

    def choose(self, sources: list[str]) -> str:
        """One of ``sources`` at random, by their shares."""
        return sources[int(torch.tensor([self.objective.sources[name].share for name in sources]).multinomial(1))]


@dataclass(kw_only=True)
class Stage(StageSettings):
    """Trains ``parts`` of a memory before the joint training. This one does so on whole walks, a fresh batch a step.

    A subclass is a dataclass too, and a config sets its fields beside those of `StageSettings`. It keeps what it
    prepares on itself, and is dropped when its steps are done. The ``memory`` that it is given shares the run's
    weights, and is built with `needs` and then ``init_args`` in place of the run's settings.
    """

    trains: ClassVar[tuple[str, ...]] = ("*",)  # the parts, where the config names none
    needs: ClassVar[Mapping[str, Any]] = {}

    def check(self, memory: Memory) -> None:
        """Raise `InputError` if ``memory`` does not suit. It is called before the run starts."""

    def prepare(self, memory: Memory, feed: Feed) -> None:
        """Called once before the steps, in eval mode and without gradients.

        A resumed run calls it again, with the same weights and random numbers as the first time.
        """

    def losses(self, memory: Memory, feed: Feed, step: int) -> dict[str, Tensor]:
        """Named scalars, whose sum is minimised. ``step`` counts from 0, and torch's generators are seeded for it."""
        return feed.objective.of_walks(memory, feed.batch(step))
