"""Draw the README's figure from `vin eval recall --save_answers`: each memory's answers, under the true views."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from vin.exams.report import label

_INCHES = 1.5  # the width of a view


def draw(answers: Path) -> Figure:
    truth, *_ = rows = [np.load(path) for path in (answers / "truth.npz", *sorted(answers.glob("row_*.npz")))]
    views, _, height, width = truth["appearance"].shape
    figure = Figure((_INCHES * views, _INCHES * height / width * len(rows)))
    spacing = {"left": 0, "right": 1, "bottom": 0, "top": 1, "wspace": 0.02, "hspace": 0.03}
    grid = figure.subplots(len(rows), views, subplot_kw={"xticks": [], "yticks": []}, gridspec_kw=spacing)
    for line, row in zip(grid, rows, strict=True):
        line[0].set_ylabel("true" if row is truth else label(str(row["memory"])), fontsize=9)
        for axes, picture in zip(line, row["appearance"], strict=True):
            axes.imshow(np.moveaxis(picture, 0, -1).clip(0, 1), interpolation="nearest")
    for axes, frame in zip(grid[0], truth["target"], strict=True):
        axes.set_title(f"frame {frame}", fontsize=9, pad=3)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the exam's folder, which gets drift.png")
    out = parser.parse_args(argv).out
    draw(out / "answers" / "world_0").savefig(out / "drift.png", dpi=100, bbox_inches="tight")


if __name__ == "__main__":
    main()
