"""The jobs of everything.py. Each is a function of a size, 1 being small, and of the `Setting`.

A call makes its inputs and returns the work to time. A command returns the arguments of `vin`.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import stored_walks
import torch
from directional_history import Problem
from pose_graph import city_walk
from splat_scenes import Shape, room, vin_job

from vin.data import Episode, ReadOptions, read_episodes, worlds
from vin.data.g2o import read_g2o
from vin.data.relay import circle_scene, observe
from vin.exams.revisit import LaserTask, PictureTask, YardTask, evaluate
from vin.exams.revisit.methods import load_methods
from vin.geometry import Edges, optimise_pose_graph
from vin.geometry.pose_graph import chordal_start
from vin.memory import Memory, MemoryState, RevisitLoss, View
from vin.modules import PlaceCompatibility, TwoViewGauge, direction_harmonics
from vin.training.config import parse_settings
from vin.training.gauge import GaugeExperiment
from vin.training.gauge_settings import GaugeSettings
from vin.training.revisit.data import Orders, RevisitData
from vin.training.revisit.module import RevisitExperiment
from vin.training.revisit.settings import RevisitSettings

Work = Callable[[], object]


class Setting(NamedTuple):
    device: str
    scratch: Path
    renamed: dict[str, str]  # other weights in place of shipped ones

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def name(self, memory: str) -> str:
        return self.renamed.get(memory, memory)

    def load(self, memory: str) -> Memory:
        return load_methods([self.name(memory)], False, torch.device(self.device))[0].memory


def _strips(size: int, count: int = 1) -> Episode:
    return worlds.fresh_yards(count, 0, worlds.YardWalk(laps=size, steps_per_lap=48, noise=1), stream="validation")


def _scans(size: int) -> Episode:
    ranges = worlds.LaserRanges(100 * size, step=(0.6, 0.6), laps=(2.5, 2.5), noise=(1, 1), exact_odometry_share=0)
    return worlds.floor_plans(1, 0, ranges, stream="validation")


def _pictures(size: int) -> Episode:
    return stored_walks.room_walk(40 * size, 32, 24)


def _splat(size: int, setting: Setting) -> Work:
    return vin_job(room(Shape(1, 2, 16384 * size, 8, 64, 64), setting.device)).with_backward()


def _directional_history(size: int, setting: Setting) -> Work:
    problem = Problem(2 * size, 128, 3, True, setting.device)
    return partial(problem.run, problem.vin, backward=True)


def _harmonics(size: int, setting: Setting) -> Work:
    return partial(direction_harmonics, torch.randn(50_000 * size, 3, device=setting.device), 3)


def _compatibility(size: int, setting: Setting) -> Work:
    query, places = (torch.randn(4, *rows, 128, device=setting.device) for rows in ((), (4000 * size,)))
    return partial(PlaceCompatibility(128).to(setting.device), query, places)


def _gauge(size: int, setting: Setting) -> Work:
    seen = observe(circle_scene(64 * size), 0.1, torch.Generator().manual_seed(0))
    return partial(TwoViewGauge(), **{name: x.to(setting.device) for name, x in seen._asdict().items()})


def _pose_graph(size: int, setting: Setting) -> Work:
    edges = city_walk(400 * size)
    start = chordal_start(edges, 400 * size).to(setting.device)
    return partial(optimise_pose_graph, start, Edges(*(x.to(setting.device) for x in edges[:3])))


def _loss(size: int, setting: Setting) -> Work:
    answer, truth = torch.rand(2, 2 * size, 16, 4, 64, 64, device=setting.device)
    view = View(answer.requires_grad_()[:, :, :3], answer[:, :, 3], None, answer[:, :, 3])
    return lambda: RevisitLoss()(view, truth[:, :, :3], truth[:, :, 3], truth[:, :, 3] > 0.5).total.backward()


def _memory(name: str, walk: Callable[[int], Episode], size: int, setting: Setting) -> Work:
    """A longer walk, with a question every eighth frame."""
    memory, episode = setting.load(name), walk(size).to(setting.device)
    after = torch.arange(0, episode.length - 4, 8, device=setting.device)[None]
    return torch.no_grad()(partial(memory, episode.frames(), episode.queries(after, after + 4)))


def _state_file(size: int, setting: Setting) -> Work:
    state, path = setting.load("window").observe(None, _strips(1, 16 * size).frames()), setting.folder() / "state.pt"
    return lambda: (state.save(path), MemoryState.load(path))


def _world(name: str, count: int, size: int, setting: Setting) -> Work:
    short = [worlds.PictureWalk(60, 32, 32)] if name in ("fresh_rooms", "fresh_mazes") else []
    return partial(getattr(worlds, name), count * size, 0, *short, stream="validation", device=setting.device)


def _reader(write: Callable[..., Path], walk: Callable[[int], Episode], size: int, setting: Setting) -> Work:
    episode, stated = walk(size), None
    if write is stored_walks.write_tum:
        stated = tuple(episode.camera.intrinsics[0, 0].flatten()[[0, 4, 2, 5]].tolist())
    return partial(read_episodes, write(setting.folder(), episode), ReadOptions(intrinsics=stated))


def _g2o(size: int, setting: Setting) -> Work:
    path = setting.folder() / "graph.g2o"
    path.write_text("".join(f"EDGE_SE2 {node} {node + 1} 1 0 0.1 1 0 0 1 0 1\n" for node in range(1000 * size)))
    return partial(read_g2o, path)


def _yard_exam(size: int, setting: Setting) -> Work:
    walk = worlds.YardWalk(steps_per_lap=48)
    return lambda: evaluate(setting.load("map"), YardTask.fresh(4 * size, walk=walk, split="validation"))


def _walk_exam(task: Callable[..., Any], walk: Callable[[int], Episode], size: int, setting: Setting) -> Work:
    """The task is set afresh each time, since it keeps what it has worked out."""
    episode = walk(size)
    return lambda: evaluate(setting.load("map"), task(episode), device=setting.device)


_SOURCES = {"yard": ("yard", 48), "laser": ("coarse", 48), "rgbd": ("rooms", 16)}
_SOURCES |= dict.fromkeys(("gru", "transformer", "keyframe-attention"), _SOURCES["rgbd"])


def _training_options(config: str, size: int) -> list[str]:
    """The shipped config, on short walks from one source, with a batch that grows."""
    if config not in _SOURCES:
        return ["--config", config, f"--batch={2 * size}", *["--seeds=1"] * (config == "gauge")]
    source, frames = _SOURCES[config]
    data = {"batch_size": size, "questions": 4, "ranges.frames": frames}
    data |= {"ranges.width": 32, "ranges.height": 32} if source == "rooms" else {}
    others = ["--data.fine=null"] * (config == "laser")
    return [
        "--config",
        config,
        "--warm_up={}",
        *others,
        *(f"--data.{source}.{name}={value}" for name, value in data.items()),
    ]


def _revisit_step(config: str, size: int, setting: Setting) -> Work:
    """Making the batch, and the forward and backward passes."""
    data, device = RevisitData(parse_settings(RevisitSettings, _training_options(config, size))), setting.device
    experiment, order = RevisitExperiment(data).to(device), Orders(data.samplers, 0, 0)[0]
    return lambda: _backward(experiment.losses(data.transfer_batch_to_device(order, torch.device(device))))


def _gauge_step(size: int, setting: Setting) -> Work:
    experiment = GaugeExperiment(parse_settings(GaugeSettings, _training_options("gauge", size))).to(setting.device)
    return lambda: _backward(experiment.losses(0))


def _backward(losses: dict[str, torch.Tensor]) -> None:
    torch.stack(list(losses.values())).sum().backward()


def _train(config: str, size: int, setting: Setting) -> list[object]:
    short = "--trainer.max_steps=2", "--trainer.validations=0", "--exam=false"
    where = f"--trainer.accelerator={torch.device(setting.device).type}", f"--out={setting.folder()}"
    return [
        "train",
        *_training_options(config, size),
        *short,
        *where,
        *["--landscapes.studies=1"] * (config == "places"),
    ]


def _examine(exam: str, options: Callable[[int, Setting], list[object]], size: int, setting: Setting) -> list[object]:
    device = ["--device", setting.device] * (exam == "revisit")
    return ["eval", exam, *options(size, setting), *device, "--out", setting.folder()]


_EXAM_OPTIONS: dict[str, Callable[[int, Setting], list[object]]] = {
    "revisit-yard": lambda n, s: ["--memory", s.name("learned-yard"), "--steps_per_lap=48", f"--worlds={2 * n}"],
    "revisit-rooms": lambda n, s: [
        "--memory=map",
        "--world=rooms",
        "--frames=60",
        "--steps_per_lap=30",
        "--size=32",
        f"--worlds={n}",
    ],
    "revisit-recording": lambda n, s: ["--memory=map", "--data", stored_walks.write_npz(s.folder(), _pictures(n))],
    "revisit-laser": lambda n, s: ["--memory=occupancy", "--data", stored_walks.write_carmen(s.folder(), _scans(n))],
    "walk": lambda n, s: ["--memory", s.name("learned-yard"), f"--steps_per_lap={24 * n}", f"--pictures={4 * n}"],
    "gauge": lambda n, s: [f"--trials={16 * n}"],
    "places": lambda n, s: [f"--landscapes={n}"],
}
_MEMORIES = {
    **dict.fromkeys(("none", "window", "keyframes", "map", "map-closure", "map-aligned", "learned-yard"), _strips),
    **dict.fromkeys(("occupancy", "learned-laser"), _scans),
    "learned-rgbd": _pictures,
    **{f"vin.memory.time_indexed.{x}": _pictures for x in ("GruMemory", "WindowedTransformer", "KeyframeAttention")},
}
_WORLDS = {"fresh_yards": 4, "training_yards": 4, "floor_plans": 1, "fresh_rooms": 1, "fresh_mazes": 1}

CALLS: dict[str, Callable[[int, Setting], Work]] = {
    "module/splat": _splat,
    "module/directional-history": _directional_history,
    "module/harmonics": _harmonics,
    "module/place-compatibility": _compatibility,
    "module/gauge": _gauge,
    "module/pose-graph": _pose_graph,
    "module/loss": _loss,
    **{f"memory/{name.rpartition('.')[2]}": partial(_memory, name, walk) for name, walk in _MEMORIES.items()},
    "memory/map-pictures": partial(_memory, "map", _pictures),
    "memory/state-file": _state_file,
    **{f"world/{name}": partial(_world, name, count) for name, count in _WORLDS.items()},
    "reader/npz": partial(_reader, stored_walks.write_npz, _pictures),
    "reader/frame-folder": partial(_reader, stored_walks.write_frame_folder, _pictures),
    "reader/tum": partial(_reader, stored_walks.write_tum, _pictures),
    "reader/carmen": partial(_reader, stored_walks.write_carmen, _scans),
    "reader/g2o": _g2o,
    "exam/yard": _yard_exam,
    "exam/pictures": partial(_walk_exam, PictureTask, _pictures),
    "exam/laser": partial(_walk_exam, LaserTask, _scans),
    **{f"step/{config}": partial(_revisit_step, config) for config in _SOURCES},
    "step/gauge": _gauge_step,
}
COMMANDS: dict[str, Callable[[int, Setting], list[object]]] = {
    **{f"vin/eval-{name}": partial(_examine, name.split("-")[0], x) for name, x in _EXAM_OPTIONS.items()},
    **{f"vin/train-{config}": partial(_train, config) for config in ("yard", "laser", "rgbd", "gauge", "places")},
}
_EXAMS = "revisit", "recall", "second-visit", "sweeps", "walk", "places", "gauge"
HELP = {
    f"help/{'-'.join(words) or 'vin'}": [*words, "--help"]
    for words in ([], ["train"], ["map"], ["record"], *(["eval", exam] for exam in _EXAMS))
}
