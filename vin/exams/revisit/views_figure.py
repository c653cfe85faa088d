"""``views.png``: the true views of the first world, above each memory's answers."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vin.data import Episode
from vin.data.visibility import resample
from vin.exams.revisit.figures import short_label, view_colours
from vin.exams.revisit.picture_marks import squared_error
from vin.exams.revisit.task import Marks, Result, Task
from vin.exams.revisit.views import ViewTask
from vin.memory import View

_BRIGHTEST_ERROR = 0.3  # root mean square, in colour; for latents, one standard deviation
_CAPTIONS = {
    "psnr": "{:.1f} dB",
    "psnr_revisit": "{:.1f} dB",
    "psnr_matched": "matched {:.1f}",
    "lpips": "lpips {:.3f}",
    "unexplained": "unexplained {:.2f}",
    "post_iou": "IoU {:.2f}",
    "beams_hit": "hit {:.2f}",
}


def _caption(marks: Marks) -> str:
    found = {name: float(marks[name][0]) for name in _CAPTIONS if name in marks}
    return ", ".join(_CAPTIONS[name].format(value) for name, value in found.items() if np.isfinite(value))


def _draw_row(axes: Axes, view: View, truth: Episode) -> None:
    """A strip's labels, or a scan from above."""
    if truth.appearance.shape[2]:
        axes.imshow(view_colours(view.appearance[0, 0], truth), interpolation="nearest", aspect="auto")
        return
    for depth, colour in ((truth.depth[:1], "0.7"), (view.depth, "tab:blue")):
        if depth is not None:
            x, _, z = truth.camera.unproject(depth)[(depth > 0) & (depth < 30)].numpy().T
            axes.plot(x, z, ".", color=colour, markersize=2)
    axes.plot(0, 0, "k^")
    axes.set_aspect("equal", adjustable="datalim")


def _draw_picture(axes: Axes, view: View, truth: Episode, last: np.ndarray) -> None:
    """The picture, its depth on the true depth's scale, and the ``last`` panel, side by side."""
    picture = view_colours(view.appearance[0, 0], truth)
    depth = torch.zeros(picture.shape[:2]) if view.depth is None else resample(view.depth[0, 0], *picture.shape[:2])
    known = truth.depth[truth.depth > 0] if truth.depth.any() else depth[depth > 0]
    shades = np.zeros_like(picture)
    if len(known):
        near, far = np.log(np.quantile(known.numpy(), [0.01, 0.99]) * [0.9, 1.1])
        shades = colormaps["viridis_r"]((depth.clamp_min(1e-9).log().numpy() - near) / (far - near))[..., :3]
    gap = np.ones_like(picture[:, : max(picture.shape[1] // 48, 1)])
    panels = picture, gap, shades * (depth > 0).numpy()[..., None], gap, last[..., :3]
    axes.imshow(np.concatenate(panels, 1), interpolation="nearest")


def _error_colours(view: View, truth: Episode) -> np.ndarray:
    scale = _BRIGHTEST_ERROR if truth.kind == "rgb" else truth.appearance.std().clamp_min(1e-9)
    return colormaps["inferno"]((squared_error(view, truth)[0].sqrt() / scale).numpy())


def views_figure(task: Task, results: Mapping[str, Result]) -> Figure:
    """Each answer has its own score. A picture stands beside its depth and error; a true one, its marked pixels."""
    shown = task.shown
    truths = [task.truth(question)[:1].to("cpu") for question in shown]
    channels, height, width = truths[0].appearance.shape[2:]
    across = 4.2 if isinstance(task, ViewTask) else 2
    down = across / 3 * min(height / width, 2) if isinstance(task, ViewTask) else 0.4 if channels else 2
    figure = Figure((across * len(shown), (down + 0.25) * (len(results) + 1)))
    spacing = {"left": 0, "right": 1, "bottom": 0, "top": 1, "wspace": 0.04, "hspace": 0.25 / down}
    grid = figure.subplots(len(results) + 1, len(shown), squeeze=False, gridspec_kw=spacing)
    for place, (question, truth) in enumerate(zip(shown, truths, strict=True)):
        views = [View(truth.appearance, truth.depth), *(result.examples[place] for result in results.values())]
        titles = [task.describe(question), *(_caption(result.example_marks[place]) for result in results.values())]
        for line, (axes, view, title) in enumerate(zip(grid[:, place], views, titles, strict=True)):
            if isinstance(task, ViewTask):
                marked = colormaps["gray"](0.8 * task.marked(question)[0].cpu().numpy())
                _draw_picture(axes, view, truth, _error_colours(view, truth) if line else marked)
            else:
                _draw_row(axes, view, truth)
            axes.set(xticks=[], yticks=[])
            axes.set_title(title, fontsize=9, pad=3)
    for axes, name in zip(grid[:, 0], ("true", *results), strict=True):
        axes.set_ylabel(short_label(name), rotation=0, ha="right", va="center")
    if isinstance(task, ViewTask):
        figure.supxlabel("view, depth, and error (beside the true view: the marked pixels)", y=0, va="top", fontsize=9)
    return figure
