"""The revisit exam on validation walks, shared out between the ranks."""

from __future__ import annotations

import logging
from functools import cache
from statistics import fmean

import torch
from torch import distributed

from vin.exams.revisit import Task, evaluate
from vin.exams.revisit.pictures import PictureTask
from vin.exams.revisit.run import load_lpips
from vin.exams.revisit.task import NothingToAsk
from vin.exams.revisit.views import ViewTask
from vin.memory import Memory
from vin.memory.loading import load_memory, open_memory
from vin.training.experiment import gather
from vin.training.revisit.data import RevisitData
from vin.training.revisit.worlds import WorldSampler

_RIVALS = {
    "labels": ("window", "keyframes", "map", "map-closure"),
    "rgb": ("map", "warp"),
    "latent": ("map", "warp"),
    "none": ("map", "occupancy"),
}

_log = logging.getLogger(__name__)


class Validation:
    """Each walk is a task of its own and goes to one rank, so the scores do not depend on the number of ranks."""

    def __init__(self, data: RevisitData, kind: str) -> None:
        self.samplers, self.kind = data.samplers, kind
        self._lpips = cache(load_lpips)
        self.rivals = list(_RIVALS[kind]) if data.settings.rivals is None else data.settings.rivals
        for name in self.rivals:
            open_memory(name, {}, named=not data.settings.resume)  # a wrong name is refused before the run starts
        self._walks: list[tuple[str, str, int]] = []  # label, source and number
        for name, sampler in data.samplers.items():
            if isinstance(sampler, WorldSampler):
                label, count = name, sampler.source.validation_worlds
            else:
                label = name if sampler.validation else f"{name}.trained_on"
                count = min(len(sampler.examined), sampler.source.validation_recordings)
            self._walks += [(label, name, number) for number in range(count)]
        self._tasks: dict[tuple[str, int], tuple[Task, dict[str, float]] | None] = {}

    def scores(self, memory: Memory, device: torch.device) -> dict[str, float]:
        """The mean over the walks, named ``SOURCE.MEASURE/MEMORY``. Every rank must call it, and gets the same."""
        rank, ranks = (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
        ours = []
        for label, source, number in self._walks[rank::ranks]:
            if (source, number) not in self._tasks:
                self._tasks[source, number] = self._set_task(source, number, device)
            if (found := self._tasks[source, number]) is not None:
                task, of_rivals = found
                scores = _marks("learned", memory, task, device) | of_rivals
                ours += [(f"{label}.{name}", score) for name, score in scores.items()]
        pooled: dict[str, list[float]] = {}
        for name, score in gather(ours):
            pooled.setdefault(name, []).append(score)
        return {name: fmean(scores) for name, scores in pooled.items()}

    def _set_task(self, source: str, number: int, device: torch.device) -> tuple[Task, dict[str, float]] | None:
        """A task and the rivals' scores on it, which never change."""
        try:
            task = self.samplers[source].task(number, device)
        except NothingToAsk as error:
            _log.warning("Left out of validation: %s", error)
            return None
        device = device if isinstance(task, PictureTask) else torch.device("cpu")  # single rows gain nothing on a GPU
        if isinstance(task, ViewTask) and self.kind == "rgb":
            task.lpips = self._lpips(device)
        scores: dict[str, float] = {}
        for name in self.rivals:
            scores |= _marks(name, load_memory(name, **task.rival_settings(name)).to(device), task, device)
        return task, scores


def _marks(name: str, memory: Memory, task: Task, device: torch.device) -> dict[str, float]:
    result = evaluate(memory, task, device=device)[0]
    sharpness = {f"lpips/{name}": float(result.marks["lpips"].mean())} if "lpips" in result.marks else {}
    return {f"{task.measure}/{name}": result.score} | sharpness
