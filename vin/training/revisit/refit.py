"""Training one part of a learned memory's read alone, on reads that are rendered once.

Building maps is most of the cost of a step. With the rest of the memory frozen they need building only once, and the
part in training gets many more steps in the same time.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from rich.progress import track
from torch import Tensor
from torch.utils.data import DataLoader

from vin.errors import InputError
from vin.geometry import Camera
from vin.memory import LearnedMemory
from vin.modules.ranger import range_loss
from vin.training.revisit.data import Orders, RevisitData
from vin.training.revisit.module import RevisitExperiment, build_part
from vin.training.revisit.questions import Batch
from vin.training.revisit.settings import CachedSettings, RefitSettings


@dataclass
class Reads:
    """One source's inputs to the part in training, then what it is judged by, ``[N, ...]``."""

    camera: Camera
    kind: str
    batches: list[list[Tensor]] = field(default_factory=list)


class RefitExperiment(RevisitExperiment):
    """Trains the decoder."""

    model: LearnedMemory
    settings: CachedSettings
    part, listened_to = "reader.fused.decoder", "reader"

    def __init__(self, data: RevisitData, **added: Any) -> None:
        super().__init__(data, build_part(data, self.part, **added))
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
                reads = self._reads.setdefault(batch.source, Reads(queries.camera, batch.episode.kind))
                reads.batches += [[x.clone() for x in self.stored(kept, batch)] for kept in seen]
                seen.clear()
        self.model.train()
        for reads in self._reads.values():
            reads.batches = [[torch.cat(column) for column in zip(*reads.batches, strict=True)]]
        super().on_train_start()

    def kept(self, *inputs: Any) -> tuple[Tensor, ...]:
        """What to keep of a call to the module that is listened to, ``[N, ...]``."""
        return (inputs[0]["layers"].flatten(0, 1),) if self.listened_to == "reader" else inputs

    def stored(self, kept: tuple[Tensor, ...], batch: Batch) -> list[Tensor]:
        truths = batch.true_appearance.half(), batch.true_depth, batch.revisit
        return [*(x.half() for x in kept), *(x.flatten(0, 1) for x in truths)]

    def losses(self, batch: Any) -> dict[str, Tensor]:
        sources = list(self._reads.values())
        counts = torch.tensor([len(reads.batches[0][0]) for reads in sources], dtype=torch.float)
        reads = sources[int(counts.multinomial(1))]
        return self.score(reads, torch.randint(len(reads.batches[0][0]), (self.settings.views,), device=self.device))

    def score(self, reads: Reads, index: Tensor) -> dict[str, Tensor]:
        rendered, appearance, depth, revisit = (x[index, None] for x in reads.batches[0])
        view = self.model.reader({"layers": rendered.float()}, reads.camera)
        return dict(self.loss(reads.kind)(view, appearance.float(), depth, revisit).terms)


class RangerExperiment(RefitExperiment):
    part = listened_to = "reader.fused.ranger"

    def score(self, reads: Reads, index: Tensor) -> dict[str, Tensor]:
        *inputs, _, depth, _ = reads.batches[0]
        # Rays are judged one by one, so each comes from a read of its own.
        columns = torch.randint(depth.shape[-1], index.shape, device=self.device)
        found = self.model.get_submodule(self.part)(*(x[index, 0, columns].float() for x in inputs))
        return {"depth": range_loss(found, depth[index, 0, columns])}


def refit_experiment(data: RevisitData, settings: RefitSettings) -> RefitExperiment:
    """For the part that ``settings`` name."""
    if settings.ranger_width:
        return RangerExperiment(data, ranger_width=settings.ranger_width)
    return RefitExperiment(data)
