"""A task: a batch of walks, the questions about them, and how answers are marked."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from vin.data import Episode
from vin.errors import InputError
from vin.exams.revisit.paths import path_error
from vin.geometry import PoseTW
from vin.memory import Memory, View

Marks: TypeAlias = dict[str, Tensor]  # each is [B, ...], one entry for each world


def evenly_spaced(count: int, among: int) -> list[int]:
    """At most ``count`` of the numbers under ``among``, from the first to the last."""
    return torch.linspace(0, among - 1, min(count, among)).round().long().tolist()


class NothingToAsk(InputError):
    """A walk is too short for a question, or never returns to a place."""


@dataclass(frozen=True, eq=False)
class Result:
    """What one memory made of one task."""

    scores: Tensor  # [B], in the task's own measure
    marks: Marks  # the scores by name, with numbers, pose_error, write_ms, read_ms and the task's other measures
    poses: PoseTW  # [B, T], believed on arrival, moved so that the first is the true one
    examples: list[View] = field(repr=False)  # the first world's answers to the task's `shown` questions
    example_marks: list[Marks] = field(repr=False)  # of each of those questions alone

    @property
    def score(self) -> float:
        """The mean over the worlds."""
        return float(self.scores.mean())


class Task(ABC):
    """After frame ``after[i]``, every world of the batch is asked for the view of frame ``target[i]``."""

    measure: ClassVar[str]  # the name of the score
    examples: ClassVar[int] = 6  # how many answers are drawn

    def __init__(self, world_from_camera: PoseTW, after: Sequence[int], target: Sequence[int], window: int) -> None:
        self.world_from_camera, self.after, self.target = world_from_camera, list(after), list(target)
        self.worlds, self.length = world_from_camera.shape
        self.window = window
        self.located: Sequence[int] = range(self.length)  # the frames that the pose error is taken over

    @property
    def shown(self) -> list[int]:
        """The questions whose answers are kept for pictures."""
        return evenly_spaced(self.examples, len(self.after))

    def limit_questions(self, count: int | None) -> None:
        """Keep at most ``count`` questions, evenly spaced. Call it before any evaluation."""
        if count is not None and count < len(self.after):
            self._keep_questions(self._choose_questions(count))

    def _choose_questions(self, count: int) -> list[int]:
        return evenly_spaced(count, len(self.after))

    def _keep_questions(self, kept: list[int]) -> None:
        self.after, self.target = ([frames[place] for place in kept] for frames in (self.after, self.target))

    def describe(self, question: int) -> str:
        return f"frame {self.target[question]} from {self.after[question]}"

    def rival_settings(self, name: str) -> dict[str, Any]:
        """The settings with which the hand-written memory ``name`` takes this task."""
        return {"window": self.window} if name == "window" else {}

    def facts(self) -> dict[str, Any]:
        """What a reader of the results needs to know about the walks and the questions."""
        height, width = self.clip(0, 1).appearance.shape[-2:]
        ahead = {target - after for after, target in zip(self.after, self.target, strict=True)}
        facts = {"frames": self.length, "size": f"{width} x {height}", "questions": len(self.after)}
        return facts | {"lookahead": ahead.pop() if len(ahead) == 1 else "varying", "window": self.window}

    def prepare(self) -> None:
        """Do now whatever slow work the marking needs."""
        return

    @abstractmethod
    def clip(self, start: int, stop: int) -> Episode:
        """Those frames of the walks."""

    @abstractmethod
    def mark(self, question: int, view: View, truth: Episode) -> Marks:
        """Tallies for the answers ``[B, 1]`` to one question; ``truth`` is the clip of its target."""

    @abstractmethod
    def total(self, tallies: Marks) -> Marks:
        """The measures, from the tallies of all questions stacked as ``[B, Q, ...]``."""

    def complete(self, question: int, view: View, memory: Memory) -> View:
        """The answer as it is marked."""
        return view

    def mark_poses(self, poses: PoseTW, memory: Memory) -> Marks:
        """Root mean square errors of the believed ``poses``: as they stand, and after the best rigid alignment."""
        believed, true = (x.t[:, list(self.located)] for x in (poses, self.world_from_camera))
        return {
            "pose_error": (believed - true).square().sum(2).mean(1).sqrt(),
            "path_error": path_error(believed, true),
        }

    def target_pose(self, question: int) -> PoseTW:
        """``[B, 1]``."""
        return self.world_from_camera[:, self.target[question], None]

    def truth(self, question: int) -> Episode:
        return self.clip(self.target[question], self.target[question] + 1)
