"""What the two exams on pictures and latents share."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import Any

from torch import Tensor

from vin.data import Episode
from vin.exams.revisit import picture_marks
from vin.exams.revisit.task import Marks, Task
from vin.exams.revisit.walks import Walks
from vin.geometry import PinholeCamera
from vin.memory import View
from vin.modules.lpips import Lpips

_RANKED_PIXELS = 100_000  # sampled from each world for the rank correlations
_KEYFRAMES_READ = 32  # on validation rooms and mazes, 1 to 2 dB better than the yard's 6
_BANK_NUMBERS = 2**28  # the most that a rival keeps of a long walk's frames
_NEAREST_PLANE = 0.4  # metres


class ViewTask(Task):
    """A task whose answers are pictures or latents, marked on some of their pixels.

    Attributes:
        lpips: Set it, on the device of the walks, to have colour marked by ``lpips`` too.
    """

    examples = 4
    walks: Walks
    lpips: Lpips | None = None

    @abstractmethod
    def marked(self, question: int) -> Tensor:
        """The pixels that count, ``[B, H, W]``."""

    def rival_settings(self, name: str) -> dict[str, Any]:
        first = self.clip(0, 1)
        capacity = max(_BANK_NUMBERS // (first.appearance[0].numel() + first.depth[0].numel()), 2)
        near = _NEAREST_PLANE if self.walks.is_metric else None
        settings: dict[str, dict[str, Any]] = {
            "keyframes": {"nearest": _KEYFRAMES_READ},
            "warp": {"capacity": capacity},
            "track": {"capacity": capacity},
            "sweep": {"capacity": capacity, "near": near},
        }
        return settings.get(name, super().rival_settings(name))

    def facts(self) -> dict[str, Any]:
        first = self.clip(0, 1)
        (height, width), across = first.depth.shape[2:], first.camera.resized(1, 1)
        facts = super().facts()
        if isinstance(across, PinholeCamera):
            facts["fov"] = round(math.degrees(2 * math.atan(0.5 / float(across.intrinsics[0, 0, 0, 0]))))
        return facts | ({} if facts["size"] == f"{width} x {height}" else {"depth": f"{width} x {height}"})

    def mark(self, question: int, view: View, truth: Episode) -> Marks:
        error, count = picture_marks.squared_error(view, truth), max(_RANKED_PIXELS // len(self.after), 1)
        tallies = picture_marks.tally(view, truth, self.marked(question), self.lpips)
        return tallies | picture_marks.sample_doubts(view, error, count, question)

    def total(self, tallies: Marks) -> Marks:
        return picture_marks.pool(tallies, self.measure)
