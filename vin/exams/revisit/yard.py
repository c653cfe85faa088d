"""The revisit exam in the yard."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vin.data import Episode
from vin.data.draws import Stream
from vin.data.worlds import (
    PUBLISHED_YARD,
    YardLayouts,
    YardWalk,
    cast_yards,
    draw_layouts,
    fresh_yards,
    read_yard,
    yard_from_file,
)
from vin.errors import InputError
from vin.exams.revisit.evaluation import evaluate
from vin.exams.revisit.task import Marks, Result, Task
from vin.exams.revisit.twins import right_pairings
from vin.geometry import PoseTW
from vin.memory import Memory, View
from vin.memory.handwritten import HandWrittenMemory

_QUESTIONS, _WINDOW = 12, 64


def yard_path(name: str) -> str | Path:
    """The file that ``--yard`` names."""
    return PUBLISHED_YARD if name == "published" else name


class YardTask(Task):
    """Questions in the last lap, ``lookahead`` steps ahead (by default a fifth of a lap), marked by `post_iou`.

    Make one with `fresh` or `from_file`, and keep it to examine several memories on the same walks.
    """

    measure = "post_iou"

    def __init__(
        self, episode: Episode, walk: YardWalk, layouts: YardLayouts, lookahead: int | None, seed: int, first: int = 0
    ) -> None:
        lap = walk.steps_per_lap
        self.lookahead = max(round(lap / 5), 1) if lookahead is None else lookahead
        if not 1 <= self.lookahead < lap:
            raise InputError(f"--lookahead: got {self.lookahead}; with {lap} steps a lap it needs 1 to {lap - 1}")
        if walk.laps < 2:
            raise InputError(f"--laps: got {walk.laps}; nothing is revisited before lap 2")
        every = max((lap - self.lookahead) // _QUESTIONS, 1)
        after = range(episode.length - lap, episode.length - self.lookahead, every)
        super().__init__(episode.world_from_camera, after, [time + self.lookahead for time in after], _WINDOW)
        self.located = range(episode.length - lap, episode.length)
        self.episode, self.walk, self.layouts, self._seed, self._first = episode, walk, layouts, seed, first
        if not episode.appearance[:, self.target, 1:].flatten(1).any(1).all():
            raise InputError("no question shows a post, so there is nothing to score; use a yard with more in view")

    @classmethod
    def fresh(
        cls,
        worlds: int = 40,
        seed: int = 0,
        walk: YardWalk | None = None,
        lookahead: int | None = None,
        split: Stream = "exam",
        first: int = 0,
    ) -> YardTask:
        """Fresh yards. Tune on the ``validation`` split, which shares no world with the exam's or training's."""
        walk = walk or YardWalk()
        episode = fresh_yards(worlds, seed, walk, stream=split, first=first, dtype=torch.float64)
        return cls(episode, walk, draw_layouts(worlds, seed, stream=split, first=first), lookahead, seed, first)

    @classmethod
    def from_file(
        cls, path: str | Path, walk: YardWalk | None = None, lookahead: int | None = None, seed: int = 0
    ) -> YardTask:
        walk = walk or YardWalk()
        return cls(yard_from_file(path, walk, seed, dtype=torch.float64), walk, read_yard(path).layout, lookahead, seed)

    def clip(self, start: int, stop: int) -> Episode:
        return self.episode[:, start:stop]

    def rival_settings(self, name: str) -> dict[str, Any]:
        return {"capacity": self.window} if name == "keyframes" else super().rival_settings(name)

    @cached_property
    def _prior(self) -> Tensor:
        """Labels ``[B, Q, W]`` of a yard drawn afresh for each question: what no memory at all would answer."""
        count = len(self.target)
        layouts = draw_layouts(self.worlds * count, self._seed, stream="prior", first=self._first * count)
        poses = self.world_from_camera[:, self.target].reshape(-1, 1)
        return cast_yards(layouts, poses).labels.view(self.worlds, count, -1)

    def complete(self, question: int, view: View, memory: Memory) -> View:
        if not isinstance(memory, HandWrittenMemory):
            return view
        assert view.coverage is not None
        guess = torch.zeros_like(view.appearance).scatter_(2, self._prior[:, question, None, None, None], 1)
        return replace(view, appearance=view.appearance.where(view.coverage[:, :, None] > 0, guess))

    def mark(self, question: int, view: View, truth: Episode) -> Marks:
        answer, true = view.appearance.argmax(2).flatten(1), truth.appearance.argmax(2).flatten(1)
        return {"same": ((answer == true) & (true > 0)).sum(1), "either": ((answer > 0) | (true > 0)).sum(1)}

    def total(self, tallies: Marks) -> Marks:
        return {self.measure: tallies["same"].sum(1).double() / tallies["either"].sum(1)}

    def mark_poses(self, poses: PoseTW, memory: Memory) -> Marks:
        marks = super().mark_poses(poses, memory)
        if self.walk.scene == "twins":
            twins = torch.from_numpy(self.layouts.staged("twins").posts[:, :2])
            marks |= right_pairings(memory, poses, self.episode, twins, self.walk.steps_per_lap)
        return marks


def examine_yard(memory: Memory, task: YardTask | None = None, emptied: bool = False) -> Result:
    """Examine ``memory`` where its weights are, by default on the exam's 40 fresh yards at exact poses.

    >>> from vin.memory import load_memory
    >>> result = examine_yard(load_memory("map"), YardTask.fresh(4, walk=YardWalk(noise=1), split="validation"))
    >>> result.scores.shape
    torch.Size([4])
    """
    return evaluate(memory, task or YardTask.fresh(), (emptied,))[0]
