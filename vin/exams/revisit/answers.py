"""The answers themselves, saved for other marks and other eyes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vin.exams.revisit.task import Result, Task
from vin.exams.revisit.views import ViewTask
from vin.memory import View

_IMAGES = ("appearance", "depth", "coverage", "uncertainty")


def _save(folder: Path, first: int, name: str, arrays: dict[str, Tensor], **shared: object) -> None:
    """A file for each world of the ``arrays`` ``[B, ...]``, in that world's own folder."""
    for item in range(len(arrays["appearance"])):
        path = folder / f"world_{first + item}" / f"{name}.npz"
        path.parent.mkdir(parents=True, exist_ok=True)
        own = {key: values[item].cpu().numpy() for key, values in arrays.items()} | shared
        np.savez_compressed(path, **own)  # type: ignore[arg-type]


def save_truth(folder: Path, first: int, task: Task) -> None:
    """What was asked of the worlds from number ``first`` on, and what was really there."""
    questions = range(len(task.after))
    truths = [task.truth(question) for question in questions]
    arrays = {name: torch.cat([getattr(truth, name) for truth in truths], 1) for name in ("appearance", "depth")}
    if isinstance(task, ViewTask):
        arrays["marked"] = torch.stack([task.marked(question) for question in questions], 1)
    arrays["world_from_camera"] = task.world_from_camera.matrix()
    _save(folder, first, "truth", arrays, after=task.after, target=task.target)


def save_answers(folder: Path, first: int, row: int, memory: str, views: Sequence[View], result: Result) -> None:
    """The ``views`` that make up that ``row`` of the results, and the poses that the memory believed."""
    joined = views[0].map(lambda *images: torch.cat(images, 1), *views[1:])
    arrays = {name: image for name in _IMAGES if (image := getattr(joined, name)) is not None}
    _save(folder, first, f"row_{row}", arrays | {"world_from_camera": result.poses.matrix()}, memory=memory)
