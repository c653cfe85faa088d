"""The networks that decode a read's cells and choose its ranges learn alone, on reads that are rendered once."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from vin.errors import InputError
from vin.geometry import Camera, PinholeCamera
from vin.memory import LearnedMemory
from vin.memory.learned.answers import scene_decoder
from vin.memory.learned.ranges import RangeChooser
from vin.memory.learned.read import SceneDecoder
from vin.training.revisit.questions import Batch
from vin.training.revisit.stages.base import Feed
from vin.training.revisit.stages.cached import CachedStage

_SMALL = 256  # numbers in a read
_TRUTHS = "true_appearance", "true_depth", "revisit"


@dataclass(kw_only=True)
class DecoderStage(CachedStage):
    """The look-ahead loss, from the splatted cells onwards."""

    trains = ("reader.fused.decoder.*",)
    cameras: dict[str, Camera] = field(default_factory=dict, init=False)

    def listened_to(self, memory: LearnedMemory) -> nn.Module:
        return memory.decoder if isinstance(memory.decoder, SceneDecoder) else memory.reader

    def kept(self, memory: LearnedMemory, batch: Batch, *inputs: Any) -> dict[str, Tensor]:
        drawn, self.cameras[batch.source] = inputs
        kept = {name: _packed(x.flatten(0, 1)) for name, x in drawn.items()}
        if isinstance(camera := self.cameras[batch.source], PinholeCamera):
            kept["intrinsics"] = camera.intrinsics.flatten(0, 1)
        truths = batch.true_appearance.half(), batch.true_depth, batch.revisit
        return kept | {name: x.flatten(0, 1) for name, x in zip(_TRUTHS, truths, strict=True)}

    def score(
        self, memory: LearnedMemory, feed: Feed, source: str, kept: dict[str, Tensor], index: Tensor
    ) -> dict[str, Tensor]:
        drawn, camera = {name: _unpacked(x[index, None]) for name, x in kept.items()}, self.cameras[source]
        appearance, depth, revisit = map(drawn.pop, _TRUTHS)
        if isinstance(camera, PinholeCamera):
            camera = replace(camera, intrinsics=drawn.pop("intrinsics"))
        view = scene_decoder(memory.reader, memory.decoder)(drawn, camera)
        return feed.objective.of_views(source, view, appearance, depth, revisit)


@dataclass(kw_only=True)
class RangesStage(CachedStage):
    """The log of the probability that the blender of ranges puts near the true range.

    Args:
        columns: It learns from so many neighbouring rays of each read.
    """

    trains = ("reader.ranges.*",)
    columns: int = 32

    def __post_init__(self) -> None:
        self.require_counts("steps", "batches", "views", "columns")

    def listened_to(self, memory: LearnedMemory) -> nn.Module:
        if chooser := next((x for x in memory.modules() if isinstance(x, RangeChooser)), None):
            return chooser
        raise InputError("it needs a memory with no appearance, and with blender_widths")

    def kept(self, memory: LearnedMemory, batch: Batch, *inputs: Any) -> dict[str, Tensor]:
        return {"depth": batch.true_depth.flatten(0, 1)} | {str(n): _packed(x) for n, x in enumerate(inputs)}

    def score(
        self, memory: LearnedMemory, feed: Feed, source: str, kept: dict[str, Tensor], index: Tensor
    ) -> dict[str, Tensor]:
        depth, *inputs = kept.values()
        (height, width), columns = depth.shape[1:], min(self.columns, depth.shape[2])
        # Stretches start outside the view too, so that the rays at its ends come up about as often as the others.
        start = torch.randint_like(index, -columns // 2, width - columns // 2 + 1).clamp(0, width - columns)
        row, column = torch.randint_like(index, height), start[:, None] + torch.arange(columns, device=index.device)
        margin, rays = (inputs[0].shape[2] - width) // 2, (index[:, None, None], row[:, None, None])
        found = self.listened_to(memory)(*(_unpacked(x[*rays, margin + column[:, None]]) for x in inputs))
        return {"depth": found.loss(depth[*rays, column[:, None]])}


def _packed(values: Tensor) -> Tensor:
    """Images are kept in half precision. Poses and the like are too small to gain by it."""
    return values.half() if values.is_floating_point() and values.shape[1:].numel() > _SMALL else values.clone()


def _unpacked(values: Tensor) -> Tensor:
    return values.float() if values.is_floating_point() else values
