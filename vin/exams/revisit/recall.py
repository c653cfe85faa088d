"""The recall exam: after a whole walk, show the frames that were withheld from it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from vin.data import Episode
from vin.data.recordings import Recording
from vin.exams.revisit.task import NothingToAsk
from vin.exams.revisit.views import ViewTask
from vin.exams.revisit.walks import Walks
from vin.geometry import PoseTW

_FIRST, _EVERY = 4, 8


class RecallTask(ViewTask):
    """Frames 4, 12, 20, ... are withheld, and asked for after the last of the others. All pixels are marked.

    `clip`, ``after`` and ``world_from_camera`` number the frames that are given; ``target`` numbers those of the walk.

    Args:
        window: For the hand-written ``window``; by default an eighth of the walk.
        device: Where the marking is done; by default where ``source`` is.
    """

    measure = "psnr"

    def __init__(
        self, source: Episode | Recording, window: int | None = None, device: torch.device | str | None = None
    ) -> None:
        self.walks = Walks(source, device)
        length = self.walks.length
        withheld = range(_FIRST, length, _EVERY)
        if not withheld:
            raise NothingToAsk(f"{self.walks.name}: it is too short, with {length} frames; recall needs {_FIRST + 1}")
        self.given = [frame for frame in range(length) if frame not in withheld]
        poses, after = self.walks.world_from_camera[:, self.given], [len(self.given) - 1] * len(withheld)
        super().__init__(poses, after, withheld, window or max(length // 8, 1))
        self._size = self.clip(0, 1).appearance.shape[-2:]

    def clip(self, start: int, stop: int) -> Episode:
        frames = self.given[start:stop]
        return self.walks.clip(frames[0], frames[-1] + 1)[:, [frame - frames[0] for frame in frames]]

    def truth(self, question: int) -> Episode:
        return self.walks.clip(self.target[question], self.target[question] + 1)

    def target_pose(self, question: int) -> PoseTW:
        return self.walks.world_from_camera[:, self.target[question], None]

    def marked(self, question: int) -> Tensor:
        return torch.ones(self.worlds, *self._size, dtype=torch.bool, device=self.walks.device)

    def describe(self, question: int) -> str:
        return f"frame {self.target[question]}"

    def facts(self) -> dict[str, Any]:
        facts = super().facts() | {"frames": self.walks.length}
        return {name: value for name, value in facts.items() if name not in ("lookahead", "window")}
