"""The table that ends a run: the trained weights beside their controls and the hand-written memories."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from vin.exams.report import Report
from vin.exams.revisit.batches import WorldBatch
from vin.exams.revisit.run import run
from vin.exams.revisit.settings import Settings
from vin.exams.revisit.task import NothingToAsk, Task
from vin.training.revisit.recordings import ClipSampler
from vin.training.revisit.worlds import WorldSampler

_log = logging.getLogger(__name__)


def closing_exam(sampler: WorldSampler | ClipSampler, memories: Sequence[str], out: Path, device: str) -> None:
    """Yards are examined as ``vin eval revisit`` does it, on the validation walk; all else on the validation tasks."""
    settings = Settings(memories, device=device)
    if isinstance(sampler, ClipSampler):
        names = [str(recording.path) + " (trained on)" * (not sampler.validation) for recording in sampler.examined]
        settings = replace(settings, data="validation" if sampler.validation else "training")
        noise = None if any(recording.has_odometry for recording in sampler.examined) else 0.0
    elif sampler.source.world == "yard":
        walk = asdict(sampler.walk)
        walk["noise"] = [walk["noise"]]
        settings = replace(settings, worlds=sampler.source.exam_worlds or settings.worlds, **walk)
        run(settings, Report(out, settings))
        return
    else:
        world, count = sampler.source.world, sampler.source.exam_worlds or 4
        names = [f"{world} {number}" for number in range(count)]
        noise = None if world == "floor-plan" else sampler.walk.noise
        settings = replace(settings, world=world, worlds=count, split="validation")

    def tasks(number: int) -> Iterator[tuple[float | None, Task]]:
        yield noise, sampler.task(number, device)

    try:
        run(settings, Report(out, settings), [WorldBatch([name], partial(tasks, i)) for i, name in enumerate(names)])
    except NothingToAsk as error:  # the training itself succeeded
        _log.warning("No exam: %s", error)
