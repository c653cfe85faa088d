"""A whole run of ``vin eval walk``."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from vin.data import Episode, Recording, open_recording, worlds
from vin.data.draws import Draws
from vin.data.drift import MAX_DEPTH_NOISE, MAX_NOISE, add_depth_noise, check_range
from vin.data.recordings import ReadSettings
from vin.data.worlds.yard import Scene
from vin.errors import InputError
from vin.exams.report import Report
from vin.exams.revisit.evaluation import check_fit
from vin.exams.revisit.methods import load_methods
from vin.exams.revisit.paths import path_error
from vin.exams.revisit.run import progress_bar
from vin.exams.revisit.walks import Faults, Walks
from vin.exams.walk.animation import walk_gif
from vin.exams.walk.figures import closure_figure, paths_figure
from vin.exams.walk.following import follow

_MOST_PICTURES = 300
_FLOOR_STEP, _SCAN_AHEAD = 0.3, 4.0  # metres: from scan to scan, and of path to the scan ahead


@dataclass(frozen=True)
class WalkSettings(ReadSettings):
    """``vin eval walk --help`` explains each."""

    memory: str
    world: str = "yard"
    data: str | None = None
    noise: float | None = None
    depth_noise: float = 0.0
    seed: int = 0
    laps: int = 2
    steps_per_lap: int = 240
    scene: Scene = "plain"
    lookahead: int | None = None
    pictures: int = 100


def _generate(settings: WalkSettings) -> Episode:
    laps, lap, seed = settings.laps, settings.steps_per_lap, settings.seed
    noise = (1.0 if settings.world == "floor-plan" else 4.0) if settings.noise is None else settings.noise
    if settings.world == "yard":
        return worlds.fresh_yards(1, seed, worlds.YardWalk(settings.scene, laps, lap, noise))
    if settings.world == "floor-plan":
        step = _FLOOR_STEP, _FLOOR_STEP
        ranges = worlds.LaserRanges(
            laps * lap, step=step, laps=(laps, laps), noise=(noise, noise), exact_odometry_share=0
        )
        return worlds.floor_plans(1, seed, ranges, stream="exam")
    fresh = worlds.fresh_rooms if settings.world == "rooms" else worlds.fresh_mazes
    return fresh(1, seed, worlds.PictureWalk(laps * lap, steps_per_lap=lap, noise=noise))


def _open(settings: WalkSettings) -> Walks:
    if settings.data is None:
        return Walks(add_depth_noise(_generate(settings), settings.depth_noise, settings.seed))
    recording = open_recording(settings.data, settings.read_options())
    recording.require("drawing a walk", depth=True)
    if recording.kind == "none" and not recording.has_odometry and settings.noise is None:
        raise InputError(
            f"{recording.path}: it has no corrected poses to draw as the true path; give --reference LOG, "
            "or --noise if its own poses are corrected"
        )
    if recording.has_odometry and settings.noise not in (None, 0, 1):
        raise InputError(
            f"--noise: {recording.path} has its own odometry; give 1 for that, or 0 for the reference poses"
        )
    walks = Walks(recording)
    walks.set_faults(Faults(settings.noise, settings.depth_noise, draws=Draws(1, settings.seed)))
    return walks


def _usual_lookahead(settings: WalkSettings, walks: Walks) -> int:
    """As in the revisit exam."""
    if walks.source.kind == "none":
        metres = float(walks.world_from_camera.t.diff(dim=1).norm(dim=-1).sum())
        return round(walks.length * _SCAN_AHEAD / max(metres, 2 * _SCAN_AHEAD))
    return walks.length // 10 if isinstance(walks.source, Recording) else settings.steps_per_lap // 5


def run(settings: WalkSettings, report: Report) -> None:
    """Follow the memory, print how far off it and the odometry were, and finish ``report``."""
    check_range("--pictures", settings.pictures, 0, _MOST_PICTURES)
    check_range("--laps", settings.laps, 1, 100)
    check_range("--steps_per_lap", settings.steps_per_lap, 20, 10_000)
    check_range("--noise", settings.noise or 0, 0, MAX_NOISE)
    check_range("--depth_noise", settings.depth_noise, 0, MAX_DEPTH_NOISE)
    (method,) = load_methods([settings.memory], controls=False, device=torch.device("cpu"))
    memory, walks = method.memory.float(), _open(settings)
    ahead = _usual_lookahead(settings, walks) if settings.lookahead is None else settings.lookahead
    check_range("--lookahead", ahead, 0, walks.length - 1)
    try:
        check_fit(memory, walks.clip(0, 1))
    except InputError as error:
        raise InputError(f"{settings.memory}: {error}") from error
    with progress_bar("Walking", walks.length) as advance:
        trace = follow(memory, walks, ahead, settings.pictures, advance)

    believed, odometry = (
        float((path.t - trace.true.t).square().sum(1).mean().sqrt()) for path in (trace.believed, trace.odometry)
    )
    row = {"memory": settings.memory, "frames": walks.length, "pose_error": believed}
    for name, path in (("path_error", trace.believed), ("odometry_error", trace.odometry)):
        row[name] = float(path_error(path.t[None], trace.true.t[None]))
    if trace.closure:
        row |= {"closure_frame": trace.closure.frame, "closure_shift": trace.closure.shift}
    report.add_figure("paths", paths_figure(trace, believed, odometry))
    if len(trace.cells):
        report.add_figure("closure", closure_figure(trace))
    if trace.moments:
        report.add_file("walk.gif", walk_gif(trace))
    report.finish([row], title="One walk; errors are in metres, as in the exams")
    if not len(trace.cells):
        print("No map is drawn: this memory gives no cells through map_points(state).")
