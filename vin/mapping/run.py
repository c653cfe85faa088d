"""``vin map``, from its settings to its files."""

import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from vin.data import Recording, open_recording
from vin.data.recordings import ReadSettings
from vin.errors import InputError
from vin.exams.report import Report
from vin.exams.revisit.evaluation import check_fit
from vin.exams.revisit.methods import load_methods
from vin.exams.revisit.run import choose_device
from vin.mapping.figures import map_figure, path_figure
from vin.mapping.files import ply, tum_trajectory
from vin.mapping.survey import survey
from vin.memory import Memory, MemoryState


@dataclass(frozen=True)
class MapSettings(ReadSettings):
    """``vin map --help`` explains each."""

    data: str
    memory: str | None = None
    state: str | None = None
    device: str = "auto"


def _default_memory(recording: Recording) -> str:
    untrained = f"vin.memory.LearnedMemory:channels={recording.appearance_shape[0]},appearance=latent"
    return {"rgb": "learned-rgbd", "none": "learned-laser"}.get(recording.kind, untrained)


def _load(name: str, recording: Recording, device: torch.device) -> Memory:
    memory = load_methods([name], False, device)[0].memory.eval()
    try:
        if not hasattr(memory, "map_points"):
            raise InputError("it has no map_points, so it gives no map; choose a learned memory")
        check_fit(memory, recording.read([0]), device)
    except InputError as error:
        raise InputError(f"--memory {name}: {error}") from error
    return memory


def _resumed(memory: Memory, path: str, recording: Recording, device: str) -> MemoryState:
    state = MemoryState.load(path).to(choose_device(device))
    if not hasattr(memory, "resume"):
        raise InputError(f"--state: a {type(memory).__name__} has no resume, so it cannot go on from an unknown pose")
    try:
        memory.observe(state, recording.read([0]).to(state.pose.device).frames()[:, :0])
        resumed: MemoryState = memory.resume(state)  # type: ignore[operator]
    except ValueError as error:
        raise InputError(f"--state {path}: {error}") from error
    return resumed


def run(settings: MapSettings, report: Report) -> None:
    recording = open_recording(settings.data, settings.read_options())
    name = settings.memory or _default_memory(recording)
    memory = _load(name, recording, choose_device(settings.device))
    earlier = None if settings.state is None else _resumed(memory, settings.state, recording, settings.device)
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as progress:
        advance = partial(progress.advance, progress.add_task("Mapping", total=len(recording)))
        found = survey(memory, recording, advance, earlier)

    report.add_file("map.ply", ply(found, recording))
    report.add_file("trajectory.txt", tum_trajectory(found, recording))
    with tempfile.TemporaryDirectory() as folder:
        found.state.save(saved := Path(folder, "state.pt"))
        report.add_file(saved.name, saved.read_bytes())
    report.add_figure("map", map_figure(found, recording))
    report.add_figure("path", path_figure(found, recording))
    row = {
        "memory": name,
        "frames": len(recording),
        "dropped": sum(recording.dropped.values()),
        "lost": int((found.tracked < 0.5).sum()),
        "joined": None if earlier is None else bool(found.tracked[-1] > 0.5),
        "points": len(found.points),
        "path_length": float(found.path.t.diff(dim=0).norm(dim=1).sum()) / recording.scale,
    }
    report.finish([row], title=str(recording.path))
