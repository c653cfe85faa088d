"""Training one part of a learned memory's read alone, on reads that are rendered once.

Building maps is most of the cost of a step. With the rest of the memory frozen they need building only once, and the
part in training gets many more steps in the same time.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from rich.progress import track
from torch import Tensor
from torch.utils.data import DataLoader

from vin.errors import InputError
from vin.geometry import Camera, PinholeCamera
from vin.memory import LearnedMemory
from vin.memory.learned.answers import scene_decoder
from vin.memory.learned.ranges import RangeChooser
from vin.memory.learned.read import SceneDecoder
from vin.training.revisit.data import Orders, RevisitData
from vin.training.revisit.module import RevisitExperiment, build_part
from vin.training.revisit.questions import Batch
from vin.training.revisit.settings import CachedSettings, RefitSettings

_SMALL = 256  # numbers in a read


@dataclass
class Reads:
    """One source's inputs to the part in training, then what it is judged by, ``[N, ...]``."""

    camera: Camera
    kind: str
    names: list[str]  # of the inputs, where they have any
    batches: list[list[Tensor]] = field(default_factory=list)


class RefitExperiment(RevisitExperiment):
    """Trains a ``part`` of the read, on what the module that is ``listened_to`` was given."""

    model: LearnedMemory
    settings: CachedSettings
    part, listened_to = "reader.fused.decoder", "reader"

    def __init__(self, data: RevisitData, memory: LearnedMemory | None = None) -> None:
        super().__init__(data, build_part(data, self.part) if memory is None else memory)
        self._drawn: list[str] = []
        self._reads: dict[str, Reads] = {}

    def on_train_start(self) -> None:
        orders = Orders(self.data.samplers, self.settings.seed, self.global_rank)
        batches = DataLoader(orders, None, sampler=range(self.settings.batches), num_workers=self.settings.workers)
        seen: list[tuple[Tensor, ...]] = []
        listener = self.model.get_submodule(self.listened_to)
        with listener.register_forward_pre_hook(lambda _, inputs: seen.append(self.kept(*inputs))), torch.no_grad():
            self.model.eval()
            for order in track(batches, "Rendering", disable=not self.trainer.is_global_zero, transient=True):
                batch = self.data.transfer_batch_to_device(order, self.device)
                queries = batch.episode.queries(batch.after, batch.target)
                self.model(batch.episode.frames(), queries)
                if not seen:
                    raise InputError(f"data.{batch.source}: its camera makes no use of {self.part}")
                assert queries.camera is not None
                reads = self._reads.setdefault(batch.source, Reads(queries.camera, batch.episode.kind, self._drawn))
                reads.batches += [[x.clone() for x in self.stored(kept, batch)] for kept in seen]
                seen.clear()
        self.model.train()
        for reads in self._reads.values():
            reads.batches = [[torch.cat(column) for column in zip(*reads.batches, strict=True)]]
        super().on_train_start()

    def kept(self, *inputs: Any) -> tuple[Tensor, ...]:
        """What to keep of a call to the module that is listened to, ``[N, ...]``."""
        drawn, camera = inputs
        self._drawn = list(drawn)
        intrinsics = [camera.intrinsics] if isinstance(camera, PinholeCamera) else []
        return tuple(x.flatten(0, 1) for x in (*drawn.values(), *intrinsics))

    def stored(self, kept: tuple[Tensor, ...], batch: Batch) -> list[Tensor]:
        truths = batch.true_appearance.half(), batch.true_depth, batch.revisit
        return [*map(_packed, kept), *(x.flatten(0, 1) for x in truths)]

    def losses(self, batch: Any) -> dict[str, Tensor]:
        sources = list(self._reads.values())
        counts = torch.tensor([len(reads.batches[0][0]) for reads in sources], dtype=torch.float)
        reads = sources[int(counts.multinomial(1))]
        terms = self.score(reads, torch.randint(len(reads.batches[0][0]), (self.settings.views,), device=self.device))
        if not any(term.requires_grad for term in terms.values()):
            raise InputError(f"part: {self.part} has done its work once the reads are rendered; train the whole memory")
        return terms

    def score(self, reads: Reads, index: Tensor) -> dict[str, Tensor]:
        *drawn, appearance, depth, revisit = (_unpacked(x[index, None]) for x in reads.batches[0])
        camera = (
            replace(reads.camera, intrinsics=drawn.pop()) if isinstance(reads.camera, PinholeCamera) else reads.camera
        )
        view = scene_decoder(self.model.reader, self.model.decoder)(dict(zip(reads.names, drawn, strict=True)), camera)
        return self.objective.of_views(next(iter(self._reads)), view, appearance, depth, revisit)


class RangeExperiment(RefitExperiment):
    """Trains a `RangeChooser`, on a short stretch of rays from each of many reads."""

    settings: RefitSettings

    def kept(self, *inputs: Any) -> tuple[Tensor, ...]:
        return inputs

    def score(self, reads: Reads, index: Tensor) -> dict[str, Tensor]:
        *inputs, _, depth, _ = reads.batches[0]
        (height, width), columns = depth.shape[1:], min(self.settings.columns, depth.shape[2])
        # Stretches start outside the view too, so that the rays at its ends come up about as often as the others.
        start = torch.randint_like(index, -columns // 2, width - columns // 2 + 1).clamp(0, width - columns)
        row, column = torch.randint_like(index, height), start[:, None] + torch.arange(columns, device=self.device)
        margin, rays = (inputs[0].shape[2] - width) // 2, (index[:, None, None], row[:, None, None])
        found = self.model.get_submodule(self.part)(*(_unpacked(x[*rays, margin + column[:, None]]) for x in inputs))
        return {"depth": found.loss(depth[*rays, column[:, None]])}


def refit_experiment(data: RevisitData, settings: RefitSettings) -> RefitExperiment:
    """For the part that ``settings`` name."""
    blender = "reader.ranges" if data.example(next(iter(data.samplers))).episode.kind == "none" else "reader.blend"
    part = settings.part or (blender if settings.blender_widths else RefitExperiment.part)
    memory = build_part(data, part, **({"blender_widths": settings.blender_widths} if settings.blender_widths else {}))
    chooses_ranges = isinstance(memory.get_submodule(part), RangeChooser)
    experiment = (RangeExperiment if chooses_ranges else RefitExperiment)(data, memory)
    answering = "decoder" if isinstance(memory.decoder, SceneDecoder) else "reader"
    experiment.part, experiment.listened_to = part, part if chooses_ranges else answering
    return experiment


def _packed(values: Tensor) -> Tensor:
    """Images are kept in half precision. Poses and the like are too small to gain by it."""
    return values.half() if values.is_floating_point() and values.shape[1:].numel() > _SMALL else values


def _unpacked(values: Tensor) -> Tensor:
    return values.float() if values.is_floating_point() else values
