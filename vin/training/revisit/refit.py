"""Training a learned memory's decoder or its sharpener alone, on reads that are rendered once.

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

from vin.geometry import Camera
from vin.memory import LearnedMemory, View
from vin.training.revisit.data import Orders, RevisitData
from vin.training.revisit.module import RevisitExperiment, build_part
from vin.training.revisit.settings import RefitSettings

_PATCH = 32  # pixels; the sharpener looks at a few, and learns more from many small patches than from one picture


@dataclass
class _Reads:
    """One source's inputs to the part in training, then true appearances, depths and revisit masks, ``[N, ...]``."""

    camera: Camera
    kind: str
    batches: list[list[Tensor]] = field(default_factory=list)


class RefitExperiment(RevisitExperiment):
    model: LearnedMemory
    settings: RefitSettings

    def __init__(self, data: RevisitData, settings: RefitSettings) -> None:
        self.sharpens = bool(settings.sharpener_widths)
        added = {"sharpener_widths": settings.sharpener_widths} if self.sharpens else {}
        super().__init__(data, build_part(data, "reader.sharpener" if self.sharpens else "reader.decoder", **added))
        self._reads: dict[str, _Reads] = {}

    def on_train_start(self) -> None:
        orders = Orders(self.data.samplers, self.settings.seed, self.global_rank)
        batches = DataLoader(orders, None, sampler=range(self.settings.batches), num_workers=self.settings.workers)
        part = self.model.get_submodule("reader.sharpener" if self.sharpens else "reader")
        seen: list[Any] = []
        with part.register_forward_pre_hook(lambda _, inputs: seen.append(inputs)), torch.no_grad():
            self.model.eval()
            for order in track(batches, "Rendering", disable=not self.trainer.is_global_zero, transient=True):
                batch = self.data.transfer_batch_to_device(order, self.device)
                queries = batch.episode.queries(batch.after, batch.target)
                self.model(batch.episode.frames(), queries)
                inputs = seen.pop() if self.sharpens else [seen.pop()[0].flatten(0, 1)]
                truths = [x.flatten(0, 1) for x in (batch.true_appearance.half(), batch.true_depth, batch.revisit)]
                assert queries.camera is not None
                reads = self._reads.setdefault(batch.source, _Reads(queries.camera, batch.episode.kind))
                reads.batches.append([x.clone() for x in (*(x.half() for x in inputs), *truths)])
        self.model.train()
        for reads in self._reads.values():
            reads.batches = [[torch.cat(column) for column in zip(*reads.batches, strict=True)]]
        super().on_train_start()

    def losses(self, batch: Any) -> dict[str, Tensor]:
        sources = list(self._reads.values())
        counts = torch.tensor([len(reads.batches[0][0]) for reads in sources], dtype=torch.float)
        reads = sources[int(counts.multinomial(1))]
        index = torch.randint(len(reads.batches[0][0]), (self.settings.views,), device=self.device)
        *inputs, appearance, depth, revisit = reads.batches[0]
        loss, sharpener = self.loss(reads.kind), self.model.reader.sharpener
        if not self.sharpens:
            view = self.model.reader(inputs[0][index, None].float(), reads.camera)
            return dict(loss(view, appearance[index, None].float(), depth[index, None], revisit[index, None]).terms)
        assert sharpener is not None
        top, left = (int(torch.randint(max(size - _PATCH, 0) + 1, ())) for size in revisit.shape[1:])
        patches = (x[..., top : top + _PATCH, left : left + _PATCH][index] for x in (*inputs, appearance, revisit))
        *inputs, appearance, revisit = patches
        view = View(sharpener(*(x.float() for x in inputs))[:, None])
        return dict(loss(view, appearance[:, None].float(), revisit=revisit[:, None]).terms)
