"""The exams' figures of paths and curves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from vin.data import Episode
from vin.exams.report import label
from vin.exams.revisit.task import Result, Task

_LABEL_COLOURS = np.array([(0.8, 0.8, 0.8), *colormaps["tab10"](np.r_[0:7, 8:10])[:, :3]])
_NAME_LETTERS = 28


def short_label(name: str) -> str:
    return label(name if len(name) <= _NAME_LETTERS else f"...{name[3 - _NAME_LETTERS :]}")


def view_colours(appearance: Tensor, truth: Episode) -> np.ndarray:
    """``appearance`` ``[C, H, W]`` as colours ``[H, W, 3]``. Latents show their first three channels."""
    if truth.kind == "labels":
        return _LABEL_COLOURS[appearance.argmax(0).numpy() % len(_LABEL_COLOURS)]
    colours = appearance[torch.arange(3) % len(appearance)]
    if truth.kind == "latent":
        low, high = truth.appearance[0, 0, :3].aminmax()
        colours = (colours - low) / (high - low).clamp_min(1e-9)
    return colours.clamp(0, 1).permute(1, 2, 0).numpy()


def paths_figure(task: Task, results: Mapping[str, Result]) -> Figure:
    """Where each memory believed it was in the first world, over the true path, from above."""
    columns = min(len(results), 4)
    lines = -(-len(results) // columns)
    figure = Figure((3.4 * columns, 3.5 * lines), layout="constrained")
    for place, (name, result) in enumerate(results.items(), 1):
        axes = figure.add_subplot(lines, columns, place)
        axes.plot(*task.world_from_camera.t[0, :, :2].cpu().numpy().T, color="0.7", linewidth=2, label="true")
        axes.plot(*result.poses.t[0, :, :2].numpy().T, linewidth=0.9, label="believed")
        axes.set_title(f"{short_label(name)}: {result.marks['pose_error'][0]:.2f} m off", fontsize=10)
        axes.set_aspect("equal", adjustable="datalim")
        axes.set_xlabel("metres")
    figure.axes[0].legend()
    return figure


def curves_figure(rows: Sequence[Mapping[str, Any]], across: str, up: str, across_label: str, up_label: str) -> Figure:
    """A line for each memory through its rows' fields ``across`` and ``up``, which may be lists."""
    figure = Figure((6.5, 4))
    draw_curves(figure.subplots(), rows, across, up).set(xlabel=across_label, ylabel=up_label)
    figure.axes[0].legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def draw_curves(axes: Axes, rows: Sequence[Mapping[str, Any]], across: str, up: str) -> Axes:
    for name in dict.fromkeys(row["memory"] for row in rows):
        own = [row for row in rows if row["memory"] == name]
        x, y = (np.hstack([row[field] for row in own]).astype(float) for field in (across, up))
        order = np.flatnonzero(np.isfinite(x + y))
        order = order[x[order].argsort()]
        axes.plot(x[order], y[order], "o:" if own[0].get("control") else "o-", markersize=4, label=short_label(name))
    axes.grid(alpha=0.3)
    return axes
