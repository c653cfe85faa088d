"""The tasks that a run's settings ask for, made one batch of worlds at a time."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from vin.data import Episode
from vin.data.draws import Draws
from vin.data.drift import MAX_DEPTH_NOISE, MAX_NOISE, MAX_TILT_NOISE, check_range
from vin.data.recordings import Recording, open_recordings
from vin.data.worlds import PictureWalk, YardWalk, fresh_mazes, fresh_rooms
from vin.errors import InputError
from vin.exams.revisit.laser import LaserTask
from vin.exams.revisit.pictures import PictureTask
from vin.exams.revisit.recall import RecallTask
from vin.exams.revisit.settings import Settings
from vin.exams.revisit.task import Task
from vin.exams.revisit.views import ViewTask
from vin.exams.revisit.walks import Faults
from vin.exams.revisit.yard import YardTask, yard_path

MAX_WORLDS = 10_000
_YARD_FRAMES_AT_ONCE, _PICTURE_PIXELS_AT_ONCE = 2**16, 2**24

_log = logging.getLogger(__name__)


class WorldBatch(NamedTuple):
    """Some worlds, and a function that gives their task at each level of noise in turn."""

    worlds: list[str]
    tasks: Callable[[], Iterator[tuple[float | None, Task]]]


def world_batches(settings: Settings, device: torch.device, walk: PictureWalk | None = None) -> list[WorldBatch]:
    """Check the settings and open any recordings; no world is made and no image is kept until a task is asked for.

    A ``walk`` through rooms or mazes takes the place of the one that the settings describe.
    """
    for noise in settings.noise or ():
        check_range("--noise", noise, 0, MAX_NOISE)
    check_range("--depth_noise", settings.depth_noise, 0, MAX_DEPTH_NOISE)
    check_range("--tilt_noise", settings.tilt_noise, 0, MAX_TILT_NOISE)
    check_range("--worlds", settings.worlds, 1, MAX_WORLDS)
    for name in ("lookahead", "window", "batch", "questions"):
        if getattr(settings, name) is not None:
            check_range(f"--{name}", getattr(settings, name), 1, 10**6)
    if settings.data is not None:
        return recording_batches(settings, open_recordings(settings.data, settings.read_options()), device)
    if settings.yard is not None:
        return [WorldBatch([settings.yard], partial(_yard_tasks, settings, 0, 1))]
    tasks: Callable[..., Iterator[tuple[float | None, Task]]]
    if settings.world == "yard":
        tasks, batch = _yard_tasks, _YARD_FRAMES_AT_ONCE // _yard_walk(settings, 0).frames
    else:
        walk = walk or _picture_walk(settings)
        tasks, batch = (
            partial(_generated_tasks, device, walk),
            _PICTURE_PIXELS_AT_ONCE // walk.frames // (walk.width * walk.height),
        )
        batch = batch if device.type == "cuda" else 1  # a CPU gains nothing from padding maps to the largest
    numbers, batch = range(settings.worlds), settings.batch or max(batch, 1)
    if settings.questions and settings.exam == "revisit" and settings.world != "yard":
        batch = 1  # each world then has questions of its own
    groups = (numbers[first : first + batch] for first in numbers[::batch])
    return [
        WorldBatch([f"{settings.world} {number}" for number in group], partial(tasks, settings, group[0], len(group)))
        for group in groups
    ]


def _levels(settings: Settings) -> list[float]:
    return list(dict.fromkeys(settings.noise or [0.0]))


def _yard_walk(settings: Settings, noise: float) -> YardWalk:
    return YardWalk(settings.scene, settings.laps, settings.steps_per_lap, noise, settings.depth_noise)


def _picture_walk(settings: Settings) -> PictureWalk:
    options: dict[str, Any] = {"path": settings.path, "steps_per_lap": settings.steps_per_lap}
    return PictureWalk(settings.frames, settings.size, settings.size, **options)


def _yard_tasks(settings: Settings, first: int, count: int) -> Iterator[tuple[float | None, Task]]:
    for noise in _levels(settings):
        walk = _yard_walk(settings, noise)
        if settings.yard is None:
            task = YardTask.fresh(count, settings.seed, walk, settings.lookahead, settings.split, first)
        else:
            task = YardTask.from_file(yard_path(settings.yard), walk, settings.lookahead, settings.seed)
        task.window = settings.window or task.window
        task.limit_questions(settings.questions)
        yield noise, task


def _view_task(settings: Settings, source: Episode | Recording, device: torch.device) -> ViewTask:
    if settings.exam == "recall":
        return RecallTask(source, settings.window, device)
    return PictureTask(source, settings.lookahead, settings.window, device)


def _with_faults(
    task: LaserTask | ViewTask, settings: Settings, levels: Sequence[float | None], draws: Draws
) -> Iterator[tuple[float | None, Task]]:
    task.limit_questions(settings.questions)
    withheld = settings.odometry == "none", settings.no_depth
    for noise in levels:
        task.walks.set_faults(
            Faults(noise, settings.depth_noise, settings.monocular, draws, settings.tilt_noise, *withheld)
        )
        yield noise, task


def _generated_tasks(
    device: torch.device, walk: PictureWalk, settings: Settings, first: int, count: int
) -> Iterator[tuple[float | None, Task]]:
    fresh = {"rooms": fresh_rooms, "maze": fresh_mazes}[settings.world]
    episode = fresh(count, settings.seed, walk, stream=settings.split, first=first, device=device)
    task = _view_task(settings, episode, device)
    task.walks.name = f"{settings.world} {first}"
    return _with_faults(task, settings, _levels(settings), Draws(count, settings.seed, settings.split, first))


def recording_batches(settings: Settings, recordings: Sequence[Recording], device: torch.device) -> list[WorldBatch]:
    """A batch for each of ``recordings``, which are refused unless they suit the settings and each other."""
    if len(kinds := {_describe(recording) for recording in recordings}) > 1:
        mixed = ", ".join(sorted(kinds))
        raise InputError(f"{settings.data}: it mixes {mixed}, whose scores cannot be averaged; give one kind at a time")
    drifts = [noise for noise in _levels(settings) if noise]
    for recording in recordings:
        _check_sensors(settings, recording)
        if recording.kind == "none" and not recording.has_odometry and (drifts or settings.noise is None):
            raise InputError(
                f"{recording.path}: it has no corrected poses to mark against; give --reference LOG, "
                "or --noise 0 if its own poses are corrected"
            )
        if recording.kind == "none" and settings.monocular:
            raise InputError(f"--monocular: {recording.path} is a laser log; use --depth_noise")
        if recording.has_odometry and len(drifts) > 1:
            raise InputError(
                f"--noise: {recording.path} has its own odometry, which cannot be scaled; "
                "give 0 for the reference poses, 1 for that odometry, or both"
            )
        if recording.has_odometry and drifts not in ([], [1]):
            _log.warning("%s: its own odometry is used, in place of drift at --noise %g", recording.path, drifts[0])
    has_odometry = any(recording.has_odometry for recording in recordings)
    levels: Sequence[float | None] = [None] if settings.noise is None and has_odometry else _levels(settings)
    return [
        WorldBatch([str(recording.path)], partial(_recording_tasks, settings, recording, number, levels, device))
        for number, recording in enumerate(recordings)
    ]


def _check_sensors(settings: Settings, recording: Recording) -> None:
    recording.require(f"the {settings.exam} exam", depth=settings.exam == "revisit")
    if recording.kind == "none" and (settings.exam == "recall" or settings.no_depth):
        what = "--no_depth" if settings.no_depth else "recall"
        raise InputError(f"{recording.path}: it is a laser log, and {what} needs pictures or latents")
    on_depth = {
        "--odometry none": settings.odometry == "none",
        "--depth_noise": settings.depth_noise,
        "--monocular": settings.monocular,
    }
    for option, is_given in on_depth.items():
        if is_given and not recording.has_depth:
            raise InputError(f"{option}: it needs depth, and {recording.path} has none")
    if any(_levels(settings)) and not (recording.is_metric or recording.has_odometry):
        raise InputError(f"--noise: its drift is in metres, and the poses of {recording.path} have no known scale")


def _describe(recording: Recording) -> str:
    kinds = {"none": "laser logs", "rgb": "colour", "latent": f"{recording.appearance_shape[0]}-channel latents"}
    return kinds[recording.kind] + " without depth" * (not recording.has_depth)


def _recording_tasks(
    settings: Settings, recording: Recording, number: int, levels: Sequence[float | None], device: torch.device
) -> Iterator[tuple[float | None, Task]]:
    task: LaserTask | ViewTask
    if recording.kind == "none":
        task = LaserTask(recording, settings.lookahead, settings.window)
    else:
        task = _view_task(settings, recording, device)
    return _with_faults(task, settings, levels, Draws(1, settings.seed, settings.split, number))
