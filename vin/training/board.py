"""A run's TensorBoard file."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import summary

from vin.storage import writing


class Board(Logger):
    """Writes each event at once. TensorBoard's own writer has a thread, which a full disk ends with a traceback."""

    name = version = ""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    @cached_property
    def path(self) -> Path:
        path = self.folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        _append(path, Event(wall_time=time.time(), file_version="brain.Event:2"))
        return path

    def log_metrics(self, metrics: Mapping[str, Tensor | float], step: int | None = None) -> None:
        self._add(Summary(value=[Summary.Value(tag=tag, simple_value=float(x)) for tag, x in metrics.items()]), step)

    def log_hyperparams(self, params: Any, *_: Any, **__: Any) -> None:
        """Nested settings, by their dotted names. TensorBoard lists every scalar of the run beside them."""
        self._add(hparams_pb(dict(_flat(params)), trial_id=str(self.folder)))

    def log_figure(self, tag: str, figure: Figure, step: int) -> None:
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        self._add(summary.image(tag, np.asarray(canvas.buffer_rgba())[..., :3], dataformats="HWC"), step)

    def log_charts(self, category: str, charts: set[str]) -> None:
        """Draw the scalars ``CHART/...`` of each chart together."""
        self._add(summary.custom_scalars({category: {chart: ["Multiline", [f"{chart}/"]] for chart in sorted(charts)}}))

    @rank_zero_only
    def _add(self, values: Summary, step: int | None = None) -> None:
        _append(self.path, Event(wall_time=time.time(), step=step, summary=values))


def _append(path: Path, event: Event) -> None:
    with writing(path), path.open("ab") as file:
        RecordWriter(file).write(event.SerializeToString())


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, bool | float | str]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value if isinstance(value, int | float | str) else str(value)
