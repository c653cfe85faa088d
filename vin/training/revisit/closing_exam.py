"""The table that ends a run: the trained weights beside their controls and the hand-written memories."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from vin.exams.report import Report
from vin.exams.revisit.batches import WorldBatch, recording_batches, world_batches
from vin.exams.revisit.run import run
from vin.exams.revisit.settings import Settings
from vin.exams.revisit.task import NothingToAsk, Task
from vin.training.revisit.recordings import ClipSampler
from vin.training.revisit.worlds import WorldSampler

_log = logging.getLogger(__name__)


def closing_exam(sampler: WorldSampler | ClipSampler, memories: Sequence[str], out: Path, device: str) -> None:
    """``vin eval revisit`` itself, so that the same weights, data and size get the same score from both."""
    settings = Settings(memories, device=device)
    settings, parts = (
        _on_recordings(sampler, settings) if isinstance(sampler, ClipSampler) else _in_worlds(sampler, settings)
    )
    try:
        run(settings, Report(out, settings), parts)
    except NothingToAsk as error:  # the training itself succeeded
        _log.warning("No exam: %s", error)


def _on_recordings(sampler: ClipSampler, settings: Settings) -> tuple[Settings, list[WorldBatch]]:
    """Whole, at the width of a clip, with the odometry as recorded."""
    read = asdict(sampler.exam_options)
    settings = replace(settings, no_check=not read.pop("check"), **read)
    recordings = [sampler.open_examined(number) for number in range(len(sampler.examined))]
    noise = None if any(recording.has_odometry for recording in recordings) else [0.0]
    settings = replace(settings, data="validation" if sampler.validation else "training", noise=noise)
    parts, mark = recording_batches(settings, recordings, torch.device(settings.device)), " (trained on)"
    return settings, parts if sampler.validation else [x._replace(worlds=[x.worlds[0] + mark]) for x in parts]


def _in_worlds(sampler: WorldSampler, settings: Settings) -> tuple[Settings, list[WorldBatch]]:
    """On the validation walk: in the exam's yards, or in validation worlds of any other kind."""
    world, walk, device = sampler.source.world, sampler.walk, torch.device(settings.device)
    if world == "yard":
        options: dict[str, Any] = asdict(walk) | {"noise": [walk.noise]}
        settings = replace(settings, worlds=sampler.source.exam_worlds or settings.worlds, **options)
        return settings, world_batches(settings, device)
    settings = replace(settings, world=world, worlds=sampler.source.exam_worlds or 4, split="validation")
    if world == "floor-plan":

        def tasks(number: int) -> Iterator[tuple[float | None, Task]]:
            yield None, sampler.task(number, device)

        return settings, [WorldBatch([f"{world} {i}"], partial(tasks, i)) for i in range(settings.worlds)]
    shared = {name: getattr(walk, name) for name in ("frames", "path", "steps_per_lap", "depth_noise", "monocular")}
    settings = replace(settings, noise=[walk.noise], size=walk.width, **shared)
    return settings, world_batches(settings, device, replace(walk, noise=0.0, depth_noise=0.0, monocular=False))
