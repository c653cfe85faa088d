"""Sweeps of the hand-written memories in one yard, which show why a memory should be indexed by place."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from matplotlib.figure import Figure

from vin.data.draws import Draws
from vin.data.worlds import YardWalk, yard_from_file
from vin.data.worlds.walks import dead_reckon
from vin.data.worlds.yard import PATH_RADIUS, noisy_steps
from vin.exams.report import Report, print_table
from vin.exams.revisit.figures import draw_curves
from vin.exams.revisit.task import Result
from vin.exams.revisit.yard import YardTask, examine_yard
from vin.memory.loading import load_memory

Row: TypeAlias = dict[str, Any]

_LAP, _LOOKAHEAD = 240, 48
_LAPS = (60, 120, 240, 480, 960)
_WALKS = 3000


def _examine(name: str, task: YardTask, **settings: Any) -> Result:
    return examine_yard(load_memory(name, **task.rival_settings(name) | settings), task)


def against_lookahead(yard: str | Path) -> Iterator[Row]:
    """A window forgets as the question looks further ahead; a map does not."""
    for lookahead in (1, 8, 24, 48):
        task = YardTask.from_file(yard, lookahead=lookahead)
        for name in ("none", "window", "keyframes", "map"):
            yield {
                "sweep": "lookahead",
                "memory": name,
                "lookahead": lookahead,
                "post_iou": _examine(name, task).score,
            }


def against_noise(yard: str | Path) -> Iterator[Row]:
    for noise in (0, 1, 2, 4, 8):
        task = YardTask.from_file(yard, YardWalk(noise=noise))
        for name in ("map", "map-closure"):
            result = _examine(name, task)
            measured = {"post_iou": result.score, "pose_error": float(result.marks["pose_error"])}
            yield {"sweep": "noise", "memory": name, "noise": noise, **measured}


def window_needed(yard: str | Path, lap: int) -> Row:
    """The shortest window, a multiple of 8, that reaches 80 % of the map's score, and the size of each."""
    task = YardTask.from_file(yard, YardWalk(steps_per_lap=lap))
    of_map, windows = _examine("map", task), range(8, 2 * lap + 1, 8)
    place = bisect_left(windows, 0.8 * of_map.score, key=lambda size: _examine("window", task, window=size).score)
    window = windows[min(place, len(windows) - 1)]
    return {
        "sweep": "window",
        "steps_per_lap": lap,
        "window": window,
        "share_of_lap": window / lap,
        "window_numbers": int(_examine("window", task, window=window).marks["numbers"]),
        "map_numbers": int(of_map.marks["numbers"]),
    }


def drift(seed: int = 0) -> Iterator[Row]:
    """The root mean square error of dead reckoning at noise 1, over many walks."""
    angle = 2 * np.pi * np.arange(max(_LAPS) + 1) / _LAP
    path = np.stack([PATH_RADIUS * np.cos(angle), PATH_RADIUS * np.sin(angle), angle + np.pi / 2], -1)
    paths = np.broadcast_to(path, (_WALKS, *path.shape))
    errors = dead_reckon(paths, noisy_steps(paths, Draws(_WALKS, seed).normal(max(_LAPS), 2))) - paths
    for steps in _LAPS:
        x, y, heading = np.square(errors[:, steps]).mean(0)
        measured = {"position_error": float(np.sqrt(x + y)), "heading_error_degrees": float(np.degrees(heading**0.5))}
        yield {"sweep": "drift", "steps": steps, **measured, "cm_per_root_step": float(100 * np.sqrt((x + y) / steps))}


def pose_explains(yard: str | Path) -> Row:
    """Of the columns that change in 48 steps of lap 2, the share that lap 1's map predicts from the pose alone."""
    episode = yard_from_file(yard, dtype=torch.float64)
    labels, later = episode.appearance[0].argmax(1), torch.arange(_LAP + _LOOKAHEAD, 2 * _LAP)
    queries = episode.queries(torch.full_like(later, _LAP - 1)[None], later[None])
    drawn = load_memory("map")(episode.frames()[:, :_LAP], queries).view.appearance[0].argmax(1)
    changed, wrong = (float((x != labels[later]).double().mean()) for x in (labels[later - _LOOKAHEAD], drawn))
    return {"sweep": "change", "changed": changed, "unexplained": wrong, "pose_explains": 1 - wrong / changed}


def _figure(sweeps: dict[str, list[Row]]) -> Figure:
    figure = Figure((14, 7.5), layout="constrained")
    ahead, needed, size, drifted, noisy, change = figure.subplots(2, 3).flat
    draw_curves(ahead, sweeps["lookahead"], "lookahead", "post_iou").set(xlabel="look-ahead K", ylabel="post_iou")
    draw_curves(noisy, sweeps["noise"], "noise", "post_iou").set(xlabel="odometry noise", ylabel="post_iou")

    def column(sweep: str, name: str) -> np.ndarray:
        return np.array([row[name] for row in sweeps[sweep]])

    laps, steps = column("window", "steps_per_lap"), column("drift", "steps")
    needed.plot(laps, column("window", "window"), "o", label="measured")
    needed.plot(laps, 0.8 * laps, label="0.8 n")
    needed.set(xlabel="steps a lap, n", ylabel="window for 80 % of the map's score")
    for name in ("window", "map"):
        size.semilogy(laps, column("window", f"{name}_numbers"), "o-", label=name)
    size.set(xlabel="steps a lap, n", ylabel="numbers in the state")
    rate = column("drift", "cm_per_root_step").mean()
    drifted.plot(steps, 100 * column("drift", "position_error"), "o", label="measured")
    drifted.plot(np.arange(steps[-1]), rate * np.arange(steps[-1]) ** 0.5, label=f"{rate:.2f} cm x root of the steps")
    drifted.set(xlabel="steps", ylabel="drift at noise 1, cm")
    (shares,) = sweeps["change"]
    change.bar(["changed in 48 steps", "wrong given the pose"], [100 * shares["changed"], 100 * shares["unexplained"]])
    change.set(ylabel="% of the columns", title=f"The pose explains {100 * shares['pose_explains']:.1f} %")
    for axes in (ahead, needed, size, drifted, noisy):
        axes.legend()
    return figure


def run(yard: str | Path, seed: int, report: Report) -> None:
    """Measure every sweep, print a table for each, and finish ``report``."""
    rows = [*drift(seed), *against_noise(yard), *against_lookahead(yard), *(window_needed(yard, lap) for lap in _LAPS)]
    rows.append(pose_explains(yard))
    sweeps = {name: list(group) for name, group in groupby(rows, lambda row: row["sweep"])}
    report.add_figure("sweeps", _figure(sweeps))
    for group in sweeps.values():
        print_table(group)
    report.write(rows)
