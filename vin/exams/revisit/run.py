"""A whole run of the revisit exam: every memory on every world, then the table and the figures."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from vin.errors import InputError
from vin.exams.report import Report
from vin.exams.revisit.batches import WorldBatch, world_batches
from vin.exams.revisit.evaluation import check_fit, evaluate
from vin.exams.revisit.figures import curves_figure, paths_figure, views_figure
from vin.exams.revisit.methods import Method, load_methods
from vin.exams.revisit.pictures import PictureTask
from vin.exams.revisit.rows import COLUMNS, Record, make_rows
from vin.exams.revisit.settings import Settings
from vin.exams.revisit.task import NothingToAsk, Result, Task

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


def _evaluate_all(
    methods: Sequence[Method], task: Task, device: torch.device, advance: Callable[[float], None]
) -> dict[tuple[Method, str | None], Result]:
    """Each method's results, by control. A memory that does not fit the data is refused before any slow work."""
    memories, first = [method.ready_for(task) for method in methods], task.clip(0, 1)[:1]
    # Strips and scans are too small to gain from a GPU, where no weights ask for one.
    device = device if isinstance(task, PictureTask) else torch.device("cpu")
    for method, memory in zip(methods, memories, strict=True):
        with _blaming(method):
            check_fit(memory, first, device)
    task.prepare()
    results: dict[tuple[Method, str | None], Result] = {}
    for method, memory in zip(methods, memories, strict=True):
        emptied = (False, True) if method.with_emptied else (False,)
        with _blaming(method):
            own = evaluate(memory, task, emptied, device, lambda frames: advance(frames * task.worlds / task.length))
        results |= {(method, control): x for control, x in zip((method.control, "emptied"), own, strict=False)}
    return results


def run(settings: Settings, report: Report, parts: Sequence[WorldBatch] | None = None) -> list[dict[str, Any]]:
    """Examine the memories, print the table and finish ``report``. Returns the rows of ``results.json``.

    ``parts`` take the place of the worlds that the settings name.
    """
    device = choose_device(settings.device)
    methods = load_methods(settings.memory, not settings.no_controls, device)
    parts = world_batches(settings, device) if parts is None else parts
    records: dict[tuple[float | None, str, str | None], Record] = {}
    worlds: list[dict[str, Any]] = []
    skipped: list[NothingToAsk] = []
    total = sum(len(part.worlds) for part in parts) * len(set(settings.noise or [0])) * len(methods)
    with progress_bar("Examining", total) as advance:
        for part in parts:
            try:
                for noise, task in part.tasks():
                    results = {}
                    for (method, control), result in _evaluate_all(methods, task, device, advance).items():
                        new = Record(method.name, control, noise, method.parameters)
                        record = records.setdefault((noise, method.name, control), new)
                        record.batches.append(result.marks)
                        results[record.name] = result
            except NothingToAsk as error:
                skipped.append(error)
                continue
            if not worlds:
                report.add_figure("views", views_figure(task, results))
                located = {name: result for name, result in results.items() if "pose_error" in result.marks}
                report.add_figure("paths", paths_figure(task, located))
            measure, facts = task.measure, task.facts()
            worlds += [{"name": name, **facts} for name in part.worlds]
            del task
    if not worlds:
        raise skipped[0]
    for reason in skipped:
        _log.warning("Left out %s", reason)
    rows = make_rows(list(records.values()), measure)
    _add_curves(report, rows, measure)
    columns = [name for name in COLUMNS if name != "noise" or len({row["noise"] for row in rows}) > 1]
    title = _title(settings, worlds, rows)
    report.finish(rows, columns, title, worlds=worlds, left_out=list(map(str, skipped)), device=str(device))
    return rows


def _add_curves(report: Report, rows: list[dict[str, Any]], measure: str) -> None:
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
    if len(levels := {row["noise"] for row in rows}) == 1:
        details.append("recorded odometry" if None in levels else f"noise {rows[0]['noise']:g}")
    return f"Revisit exam: {', '.join(details)}"


def _same(worlds: list[dict[str, Any]], name: str) -> bool:
    return all(world[name] == worlds[0][name] for world in worlds)
