"""The generated worlds by name: how each is cast for training, and examined for validation."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from vin.data import worlds
from vin.data.episode import Episode
from vin.errors import InputError
from vin.exams.revisit import LaserTask, PictureTask, Task, YardTask
from vin.training.config import build
from vin.training.revisit.settings import Worlds


class _World(NamedTuple):
    ranges: type
    cast: Callable[..., Episode]  # (count, seed, ranges, stream=, device=)
    walk: type
    task: Callable[..., Task]  # (walk, the number of the validation world, a device for pictures)


def _yard_task(walk: worlds.YardWalk, number: int, _: object) -> Task:
    return YardTask.fresh(1, walk=walk, split="validation", first=number)


def _picture_task(cast: Callable[..., Episode], walk: worlds.PictureWalk, number: int, device: object) -> Task:
    task = PictureTask(cast(1, 0, walk, stream="validation", first=number, device=device))
    task.prepare()
    return task


def _laser_task(ranges: worlds.LaserRanges, number: int, _: object) -> Task:
    return LaserTask(worlds.floor_plans(1, 0, ranges, stream="validation", first=number))


_ROOMS = _World(
    worlds.RoomRanges, worlds.training_rooms, worlds.PictureWalk, partial(_picture_task, worlds.fresh_rooms)
)
_WORLDS = {
    "yard": _World(worlds.YardRanges, worlds.training_yards, worlds.YardWalk, _yard_task),
    "rooms": _ROOMS,
    "maze": _ROOMS._replace(task=partial(_picture_task, worlds.fresh_mazes)),
    "floor-plan": _World(worlds.LaserRanges, worlds.floor_plans, worlds.LaserRanges, _laser_task),
}
_SENSOR = ("width", "height", "beams")  # validation keeps these from the training ranges, unless it sets them


class WorldSampler:
    """Training and validation worlds come from streams of their own, which share nothing with the exam's."""

    def __init__(self, name: str, source: Worlds) -> None:
        self.source, self._world = source, _WORLDS[source.world]
        ranges = ({"maze_share": 1.0} if source.world == "maze" else {}) | source.ranges
        sensor = {key: value for key, value in ranges.items() if key in _SENSOR}
        self.ranges: Any = build(self._world.ranges, ranges, f"data.{name}.ranges")
        self.walk: Any = build(self._world.walk, sensor | source.validation, f"data.{name}.validation")
        if source.world == "yard":
            try:
                self.task(0, "cpu")  # a walk with too few laps is refused before the run starts
            except InputError as error:
                raise InputError(f"data.{name}.validation: {str(error).removeprefix('--')}") from error

    def cast(self, count: int, seed: int, device: torch.device) -> Episode:
        walks = self._world.cast(count, seed, self.ranges, stream="training", device=device)
        if not self.source.interleaved:
            return walks
        frames = torch.arange(walks.length, device=device)
        return walks[:, torch.cat([frames[::2], frames[1::2].flip(0)])]

    def task(self, number: int, device: torch.device | str) -> Task:
        return self._world.task(self.walk, number, device)
