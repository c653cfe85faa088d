"""What TensorBoard shows of a memory: its views beside the true ones, and its map from above."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from torch import Tensor

from vin.data.episode import Episode
from vin.data.visibility import resample
from vin.exams.revisit.figures import view_colours
from vin.memory import Step
from vin.training.revisit.questions import Batch

_MOST_VIEWS, _MOST_POINTS = 6, 50_000
_TILE_INCHES, _STRIP_SHAPE = 1.8, 0.2


def views_figure(step: Step, batch: Batch) -> Figure:
    """A column for each question about the first walk, and a named row for each true or predicted image."""
    view = step.view
    shown = slice(None, None, -(-batch.after.shape[1] // _MOST_VIEWS))
    height, width = view.appearance.shape[-2:]
    depth = resample(batch.true_depth[0, shown], height, width)
    colours = {"true": batch.true_appearance, "predicted": view.appearance} if batch.episode.kind != "none" else {}
    first, depths = batch.episode[:1, :1].to("cpu"), Normalize(0, float(depth.max()))
    rows: list[tuple[str, np.ndarray, dict[str, Any]]] = [
        (name, _colours(images[0, shown], first), {}) for name, images in colours.items()
    ]
    rows.append(("true\ndepth (m)", _plain(depth), {"norm": depths}))
    if view.depth is not None:
        rows.append(("predicted\ndepth (m)", _plain(view.depth[0, shown]), {"norm": depths}))
    if view.uncertainty is not None:
        spread = _plain(view.uncertainty[0, shown])
        rows.append(("uncertainty", spread, {"norm": Normalize(0, spread.max()), "cmap": "magma"}))

    tall = _TILE_INCHES * max(height / width, _STRIP_SHAPE)
    figure = Figure(figsize=(_TILE_INCHES * len(depth) + 1.6, (tall + 0.1) * len(rows) + 0.4), layout="constrained")
    grid = figure.subplots(len(rows), len(depth), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for row, (name, images, style) in zip(grid, rows, strict=True):
        row[0].set_ylabel(name, rotation=0, ha="right", va="center")
        for axes, image in zip(row, images, strict=True):
            drawn = axes.imshow(image, aspect="auto", interpolation="nearest", **style)
        if style:
            figure.colorbar(drawn, ax=row, pad=0.01, aspect=8 * tall)
    for axes, after, target in zip(grid[0], batch.after[0, shown], batch.target[0, shown], strict=True):
        axes.set_title(f"frame {int(target)}, after {int(after)}", fontsize="medium")
    return figure


def map_figure(points: Tensor, step: Step, batch: Batch) -> Figure:
    """The map's ``points`` ``[N, 3]`` for the first walk, with the path that the memory believes and the true one."""
    frames = slice(None) if batch.episode.mask is None else batch.episode.mask[0]
    believed, truth = step.poses[0][frames], batch.episode.world_from_camera[0][frames]
    truth = believed[0] @ truth[0].inverse() @ truth
    figure = Figure(figsize=(5, 5), layout="constrained")
    axes = figure.add_subplot(aspect="equal", xlabel="x (m)", ylabel="y (m)")
    x, y, z = points[:: len(points) // _MOST_POINTS + 1].float().cpu().numpy().T
    axes.scatter(x, y, c=z, s=1)
    for name, path in (("true", truth), ("believed", believed)):
        axes.plot(*path.t[:, :2].cpu().numpy().T, label=name, linewidth=1)
    axes.legend(loc="upper right")
    return figure


def _colours(images: Tensor, truth: Episode) -> np.ndarray:
    return np.stack([view_colours(image, truth) for image in images.detach().float().cpu().nan_to_num()])


def _plain(values: Tensor) -> np.ndarray:
    return values.float().nan_to_num(0, 0, 0).numpy(force=True)
