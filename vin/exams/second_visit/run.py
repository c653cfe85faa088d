"""``vin eval second-visit``, from its settings to its table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from statistics import fmean, median
from typing import Any

import torch

from vin.data import Episode, Recording, open_recording
from vin.data.draws import Stream
from vin.data.drift import add_drift
from vin.data.recordings import ReadSettings
from vin.data.worlds import RoomRanges, training_rooms
from vin.errors import InputError
from vin.exams.report import Report, share_interval
from vin.exams.revisit.evaluation import check_fit
from vin.exams.revisit.methods import Method, load_methods
from vin.exams.revisit.run import choose_device, progress_bar
from vin.exams.second_visit.trials import Trial, starts, visit_again, visit_first
from vin.geometry import PinholeCamera
from vin.memory.learned.grids import resize_depth, size_of
from vin.modules.filters import resize

_LAP = 100  # frames
HAND_HELD = RoomRanges(
    frames=2 * _LAP,
    width=96,
    height=72,
    fov_degrees=(48, 65),
    laps=(2, 2.1),
    step=(0.06, 0.12),
    turn_degrees=(8, 12),
    maze_share=0,
    hand_held_share=1,
    exact_odometry_share=1,
    monocular_share=0,
)


@dataclass(frozen=True)
class SecondVisitSettings(ReadSettings):
    """``vin eval second-visit --help`` explains each."""

    memory: Sequence[str] = ("learned-rgbd",)
    data: Sequence[str] | None = None
    other: str | None = None
    worlds: int = 4
    seed: int = 0
    frames: int = 30
    starts: int = 8
    tries: int = 100
    noise: float = 0.0
    odometry: str = "given"
    unaided: bool = False
    no_controls: bool = False
    device: str = "auto"

    def __post_init__(self) -> None:
        for name, least in (("worlds", 1), ("seed", 0), ("frames", 1), ("starts", 1), ("tries", 0)):
            if getattr(self, name) < least:
                raise InputError(f"--{name}: got {getattr(self, name)}; it needs at least {least}")


@dataclass(frozen=True, eq=False)
class Pair:
    """Two walks through one place, whose reference poses share a frame, and perhaps a walk somewhere else."""

    first: Episode
    second: Episode
    other: Episode | None


def generated_pairs(count: int, seed: int, stream: Stream = "exam") -> list[Pair]:
    """The two laps of each hand-held walk, which glances about differently in each. The next world is the other."""
    walks = [training_rooms(1, seed, HAND_HELD, stream=stream, first=number) for number in range(count + 1)]
    walks = [replace(walk, odom_from_camera=walk.world_from_camera) for walk in walks]
    return [Pair(walk[:, :_LAP], walk[:, _LAP:], other) for walk, other in pairwise(walks)]


def recorded_pair(settings: SecondVisitSettings) -> Pair:
    assert settings.data is not None
    paths = [*settings.data, *filter(None, [settings.other])]
    first, second, *other = recordings = [open_recording(path, settings.read_options()) for path in paths]
    for recording in recordings:
        recording.require("the second-visit exam", depth=True)
        if (recording.kind, recording.appearance_shape[0]) != (first.kind, first.appearance_shape[0]):
            raise InputError(f"{recording.path}: it holds another kind of appearance than {first.path}")
    walk = first.read()
    return Pair(walk, _like(_in_frame_of(second, first), walk), _like(other[0].read(), walk) if other else None)


def _in_frame_of(recording: Recording, first: Recording) -> Episode:
    """Reading puts each recording's origin at its own first camera."""
    poses = first.recorded_from_world.inverse() @ recording.recorded_from_world @ recording.world_from_camera
    walk = recording.read()
    return replace(walk, world_from_camera=poses.to(walk.world_from_camera.dtype))


def _like(walk: Episode, first: Episode) -> Episode:
    """On the grids of ``first``, since a state takes pictures of one size. The middle of a wider view is kept."""
    size, grid = size_of(first.appearance), size_of(first.depth)
    if (size_of(walk.appearance), size_of(walk.depth)) == (size, grid):
        return walk
    if walk.kind != "rgb" or not isinstance(camera := walk.camera, PinholeCamera):
        raise InputError(f"the recordings' frames differ in size, {size_of(walk.depth)} and {grid}; only colour may")
    zoom = max(grid[0] / camera.height, grid[1] / camera.width)
    whole = round(zoom * camera.height), round(zoom * camera.width)
    top, left = (whole[0] - grid[0]) // 2, (whole[1] - grid[1]) // 2
    window = ..., slice(top, top + grid[0]), slice(left, left + grid[1])
    intrinsics = camera.resized(whole[1], whole[0]).intrinsics - walk.depth.new_tensor(
        [[0, 0, left], [0, 0, top], [0] * 3]
    )
    return replace(
        walk,
        appearance=resize(resize(walk.appearance, whole)[window], size),
        depth=resize_depth(walk.depth.nan_to_num(), whole)[window],
        camera=PinholeCamera(intrinsics, grid[1], grid[0]),
        depth_confidence=None,
    )


def _sensed(walk: Episode, settings: SecondVisitSettings, device: torch.device) -> Episode:
    if walk.length < settings.frames:
        raise InputError(f"--frames: got {settings.frames}, and a walk has only {walk.length}")
    walk = add_drift(walk, settings.noise, settings.seed) if settings.noise else walk
    return replace(walk, has_odometry=settings.odometry != "none").to(device)


def _row(method: Method, returns: list[Trial], strays: list[Trial], tracked_seconds: float) -> dict[str, Any]:
    found, waits = sum(x.found for x in returns), [x.joined_at for x in returns if x.found and x.joined_at is not None]
    return {
        "memory": method.name,
        "control": method.control,
        "found": found,
        "starts": len(returns),
        "interval": share_interval(found, len(returns)),
        "median_error": median(x.error for x in returns),
        "joined_after": median(waits) if waits else None,
        "false_joins": sum(x.joined_at is not None for x in strays) if strays else None,
        "tries": len(strays) or None,
        "tracked_ms": 1e3 * tracked_seconds,
        "cost": fmean(x.seconds for x in returns) / tracked_seconds,
        "cost_elsewhere": fmean(x.seconds for x in strays) / tracked_seconds if strays else None,
        "errors": [x.error for x in returns],
        "joined_at": [x.joined_at for x in returns],
        "false_starts": [x.start for x in strays if x.joined_at is not None],
    }


def run(settings: SecondVisitSettings, report: Report) -> None:
    device, frames, told = choose_device(settings.device), settings.frames, not settings.unaided
    methods = load_methods(settings.memory, not settings.no_controls, device, settings.seed)
    pairs = [recorded_pair(settings)] if settings.data else generated_pairs(settings.worlds, settings.seed)
    sensed = partial(_sensed, settings=settings, device=device)
    pairs = [Pair(sensed(x.first), sensed(x.second), None if x.other is None else sensed(x.other)) for x in pairs]
    for method in methods:
        try:
            check_fit(method.memory, pairs[0].first[:, :1], device)
        except InputError as error:
            raise InputError(f"--memory {method.name}: {error}") from error

    rows, tries = [], -(-settings.tries // len(pairs))
    with progress_bar("Visiting", len(methods) * len(pairs)) as advance:
        for method in methods:
            memory, returns, strays, seconds = method.memory, list[Trial](), list[Trial](), []
            for pair in pairs:
                first = visit_first(memory, pair.first)
                seconds.append(first.seconds)
                again = partial(visit_again, memory, first, frames=frames, told=told)
                returns += [again(pair.second, start) for start in starts(pair.second, frames, settings.starts)]
                if pair.other is not None:
                    strays += [again(pair.other, start) for start in starts(pair.other, frames, tries)]
                advance(1)
            rows.append(_row(method, returns, strays, fmean(seconds)))
    report.finish(rows, title=" and then ".join(settings.data) if settings.data else f"{len(pairs)} generated rooms")
