"""A whole run of the revisit or the recall exam: every memory on every world, then the table and the figures."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from vin.errors import InputError
from vin.exams.report import Report, print_table
from vin.exams.revisit.answers import save_answers, save_truth
from vin.exams.revisit.batches import WorldBatch, world_batches
from vin.exams.revisit.evaluation import check_fit, evaluate
from vin.exams.revisit.figures import curves_figure, paths_figure
from vin.exams.revisit.methods import Method, default_memory, default_rivals, load_methods, load_runs
from vin.exams.revisit.pictures import PictureTask
from vin.exams.revisit.rows import SCORE_COLUMNS, WALK_COLUMNS, Record, make_rows
from vin.exams.revisit.settings import Settings
from vin.exams.revisit.task import NothingToAsk, Result, Task
from vin.exams.revisit.views import ViewTask
from vin.exams.revisit.views_figure import views_figure
from vin.memory import Memory, View
from vin.modules.lpips import Lpips, LpipsUnavailable

_log = logging.getLogger(__name__)


def choose_device(name: str) -> torch.device:
    """``auto`` is CUDA where there is one."""
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
        torch.zeros(1, dtype=torch.float64, device=device).item()
    except Exception as error:  # each missing backend fails in its own way
        raise InputError(f"--device {name}: it cannot be used here; give auto, cpu or a CUDA device") from error
    return device


@contextmanager
def progress_bar(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """A bar on a terminal, and a function that moves it on."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal, refresh_per_second=2) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)


@contextmanager
def _blaming(method: Method) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        which = f" ({method.control}; --no_controls leaves it out)" if method.control else ""
        raise InputError(f"{method.name}{which}: {error}") from error


def load_lpips(device: torch.device) -> Lpips | None:
    try:
        return Lpips().to(device)
    except LpipsUnavailable as error:
        _log.warning("No lpips column: %s", error)
        return None


class _Examination:
    """The methods of one run, and the marks that they have had so far."""

    def __init__(self, settings: Settings, device: torch.device, answers: Path | None) -> None:
        self.settings, self.device, self.answers = settings, device, answers
        self.methods = load_methods(settings.memory, not settings.no_controls, device)
        self.methods += [run for group in settings.runs for run in load_runs(group, not settings.no_controls, device)]
        names = [method.name for method in self.methods if not method.control] + [name for name, *_ in settings.runs]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"--runs: {twice[0]} is named twice; each row needs a name of its own")
        self.records: dict[tuple[float | None, str, str | None], Record] = {}
        self.worlds: list[dict[str, Any]] = []
        self._lpips = cache(partial(load_lpips, device))

    def _add_defaults(self, task: Task) -> None:
        names = [] if self.methods else [default_memory(task)]
        names += [] if self.settings.no_rivals else default_rivals(task)
        names = [name for name in names if all(name != method.name for method in self.methods)]
        self.methods += load_methods(names, not self.settings.no_controls, self.device)

    def take(self, task: Task, noise: float | None, advance: Callable[[float], None]) -> dict[str, Result]:
        """Each row's result on ``task``. A memory that does not fit the data is refused before any slow work."""
        self._add_defaults(task)
        memories, first = [method.ready_for(task) for method in self.methods], task.clip(0, 1)[:1]
        # Strips and scans are too small to gain from a GPU, where no weights ask for one.
        device = self.device if isinstance(task, ViewTask) else torch.device("cpu")
        for method, memory in zip(self.methods, memories, strict=True):
            with _blaming(method):
                check_fit(memory, first, device)
        task.prepare()
        if isinstance(task, ViewTask) and first.kind == "rgb" and not self.settings.no_lpips:
            task.lpips = self._lpips()
        if self.answers:
            save_truth(self.answers, len(self.worlds), task)
        share = task.worlds / task.length / len(memories)
        results: dict[str, Result] = {}
        for method, memory in zip(self.methods, memories, strict=True):
            results |= self._evaluate(method, memory, task, noise, device, lambda frames: advance(frames * share))
        return results

    def _evaluate(
        self,
        method: Method,
        memory: Memory,
        task: Task,
        noise: float | None,
        device: torch.device,
        advance: Callable[[int], None],
    ) -> dict[str, Result]:
        emptied, results = (False, True) if method.with_emptied else (False,), {}
        views: dict[bool, list[View]] = {False: [], True: []}
        keep = (lambda is_emptied, view: views[is_emptied].append(view)) if self.answers else None
        with _blaming(method):
            own = evaluate(memory, task, emptied, device, advance, keep)
        for is_emptied, result in zip(emptied, own, strict=True):
            control = "emptied" if is_emptied else method.control
            key = noise, method.name, control
            record = self.records.setdefault(key, Record(method.name, control, noise, method.parameters, method.run_of))
            record.batches.append(result.marks)
            results[record.name] = result
            if self.answers:
                row = list(self.records).index(key)
                save_answers(self.answers, len(self.worlds), row, record.name, views[is_emptied], result)
        return results


def run(settings: Settings, report: Report, parts: Sequence[WorldBatch] | None = None) -> list[dict[str, Any]]:
    """Examine the memories, print the tables and finish ``report``. Returns the rows of ``results.json``.

    ``parts`` take the place of the worlds that the settings name.
    """
    device = choose_device(settings.device)
    exam = _Examination(settings, device, report.add_folder("answers") if settings.save_answers else None)
    parts = world_batches(settings, device) if parts is None else parts
    skipped: list[NothingToAsk] = []
    total = sum(len(part.worlds) for part in parts) * len(set(settings.noise or [0]))
    with progress_bar("Examining", total) as advance:
        for part in parts:
            try:
                for noise, task in part.tasks():
                    results = exam.take(task, noise, advance)
            except NothingToAsk as error:
                skipped.append(error)
                continue
            if not exam.worlds:
                report.add_figure("views", views_figure(task, results))
                located = {name: result for name, result in results.items() if "pose_error" in result.marks}
                report.add_figure("paths", paths_figure(task, located))
            measure, facts = task.measure, task.facts()
            exam.worlds += [{"name": name, **facts} for name in part.worlds]
            del task
    if not exam.worlds:
        raise skipped[0]
    for reason in skipped:
        _log.warning("Left out %s", reason)
    rows = make_rows(list(exam.records.values()), measure)
    _add_curves(report, rows, measure)
    hidden = ["noise"] * (len({row["noise"] for row in rows}) == 1)
    print_table(rows, [name for name in SCORE_COLUMNS if name not in hidden], _title(settings, exam.worlds, rows))
    print_table([row for row in rows if not row["control"]], [name for name in WALK_COLUMNS if name not in hidden])
    report.write(rows, worlds=exam.worlds, left_out=list(map(str, skipped)), device=str(device))
    return rows


def _add_curves(report: Report, rows: list[dict[str, Any]], measure: str) -> None:
    rows = [row for row in rows if not row["run_of"] or row["control"]]
    last = [row for row in rows if row["noise"] == rows[-1]["noise"]]
    if len(last) < len(rows):
        report.add_figure("noise", curves_figure(rows, "noise", measure, "odometry noise", measure))
    if measure == PictureTask.measure:
        figure = curves_figure(last, "absence", "psnr_by_absence", "frames since the surface was last seen", "PSNR, dB")
        report.add_figure("absence", figure)
    # Settings of one memory, such as map:cell_size=0.04, share a line.
    sized = [row | {"memory": row["memory"].partition(":")[0]} for row in last if not row["control"]]
    figure = curves_figure(sized, "numbers", measure, "numbers in the state", measure)
    figure.axes[0].set_xscale("symlog")
    report.add_figure("state_size", figure)


def _title(settings: Settings, worlds: list[dict[str, Any]], rows: list[dict[str, Any]]) -> str:
    scored = int(torch.tensor(rows[0]["scores"]).isfinite().sum())
    if settings.data is None and settings.yard is None:
        where = f"{scored} fresh {settings.world} world{'s' * (scored > 1)} ({settings.split}, seed {settings.seed})"
    else:
        where = worlds[0]["name"] if len(worlds) == 1 else f"{scored} recordings in {settings.data}"
    details = [
        where,
        *(f"{name} {value}" for name, value in worlds[0].items() if name != "name" and _same(worlds, name)),
    ]
    if settings.odometry == "none":
        details.append("no odometry")
    elif len(levels := {row["noise"] for row in rows}) == 1:
        details.append("recorded odometry" if None in levels else f"noise {rows[0]['noise']:g}")
    if settings.data is None and settings.world in ("rooms", "maze"):
        details.append(f"{settings.path} paths, {settings.steps_per_lap} steps a lap")
    faults = {
        f"tilt noise {settings.tilt_noise:g}": settings.tilt_noise,
        f"depth noise {settings.depth_noise:g}": settings.depth_noise,
        "monocular depth": settings.monocular,
        "no depth": settings.no_depth,
    }
    return f"{settings.exam.title()} exam: {', '.join(details + [name for name, is_on in faults.items() if is_on])}"


def _same(worlds: list[dict[str, Any]], name: str) -> bool:
    return all(world[name] == worlds[0][name] for world in worlds)
