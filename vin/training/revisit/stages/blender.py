"""The blender and the retrieval learn alone, on reads that are prepared once.

Building maps is most of the cost of a step, so this gives the blender many more steps in the same time.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from vin.errors import InputError
from vin.memory import LearnedMemory, Memory, View
from vin.memory.learned.blend import PictureBlender
from vin.memory.learned.grids import size_of, strided
from vin.memory.learned.register import flow_step, with_slopes, without_shading
from vin.memory.learned.warp import centres
from vin.modules.filters import resize, sample
from vin.training.revisit.stages.base import Feed, Stage

_SPOT = 8  # pixels of the working grid, to within which a window is centred
_ON_GRID = ("cues", "shared", "visible", "fused", "learned", "relit", "spread")
_OF_VIEW = ("log_gain", "lamp", "retrieval", "retrieved", "kriged")
_ALIGNED, _WINDOW, _DAMPING = 0.75, 48, 2e-5  # the share of a view's misalignment that is undone, over so many pixels


@dataclass(frozen=True)
class Reads:
    """What the blender was given for some views ``[N, ...]``, and what it should have made of that."""

    drawn: dict[str, Tensor]
    truth: Tensor
    revisit: Tensor

    def window(self, longest: int, weight_of_revisit: float) -> Reads:
        """A random part of one of the views, which is likelier the more its pixels weigh."""
        grid, picture = size_of(self.drawn["visible"]), size_of(self.truth)
        stride = picture[0] // grid[0]
        is_aligned = picture == (stride * grid[0], stride * grid[1])
        sides = [min(n, longest) if is_aligned else n for n in grid]
        coarse = resize(self.revisit[:, ::stride, ::stride].float(), strided(grid, _SPOT), "area")
        spot = (1 + (weight_of_revisit - 1) * coarse).flatten().multinomial(1)
        row, *centre = map(int, torch.unravel_index(spot, coarse.shape))
        corner = (
            _SPOT * at - side // 2 + int(torch.randint(_SPOT, ())) for at, side in zip(centre, sides, strict=True)
        )
        top, left = (min(max(at, 0), n - side) for at, n, side in zip(corner, grid, sides, strict=True))

        def cut(x: Tensor, scale: int = 1) -> Tensor:
            rows, columns = slice(scale * top, scale * (top + sides[0])), slice(scale * left, scale * (left + sides[1]))
            return x[row, ..., rows, columns] if is_aligned else x[row]

        drawn = {name: self.drawn[name][row] for name in _OF_VIEW} | {name: cut(self.drawn[name]) for name in _ON_GRID}
        drawn["pictures"] = cut(self.drawn["pictures"], stride)
        return Reads(drawn, cut(self.truth, stride), cut(self.revisit, stride))


def blender_of(memory: Memory) -> PictureBlender:
    if not isinstance(memory, LearnedMemory) or not isinstance(memory.reader.blend, PictureBlender):
        raise InputError("it needs a LearnedMemory with a blender for pictures; latents have a stage of their own")
    return memory.reader.blend


@dataclass(kw_only=True)
class BlenderStage(Stage):
    """Reads at the true poses stay on the device, at about 1 MB for one of 64 x 64.

    Args:
        batches: The batches of walks whose reads are kept.
        views: Windows of those reads in a step.
        side: Of a window, in pixels of the working grid. At first, many small ones teach more than a few whole views.
        aligned: The sources whose poses are off by a pixel or so. No read can foresee that, and a blur would pay, so
            their true pictures are moved onto the untrained blender's.
    """

    trains = ("reader.blend.*", "reader.retriever.*")
    needs: ClassVar = {"trust_poses": True}
    batches: int = 100
    views: int = 8
    side: int = 32
    aligned: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self.require_counts("steps", "batches", "views", "side")

    def check(self, memory: Memory) -> None:
        blender_of(memory)

    def prepare(self, memory: Memory, feed: Feed) -> None:
        self.reads, seen = dict[str, list[Reads]](), []
        with blender_of(memory).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            for batch in feed.batches(self.batches):
                episode = replace(batch.episode, odom_from_camera=batch.episode.world_from_camera)
                view, given = memory(episode.frames(), episode.queries(batch.after, batch.target)).view, seen.pop()
                drawn = {name: _stored(given[name]) for name in ("pictures", *_ON_GRID, *_OF_VIEW)}
                truth, revisit = batch.true_appearance.flatten(0, 1), batch.revisit.flatten(0, 1)
                truth = _moved_onto(truth, view.appearance.flatten(0, 1)) if batch.source in self.aligned else truth
                self.reads.setdefault(batch.source, []).append(Reads(drawn, _stored(truth), revisit))

    def losses(self, memory: Memory, feed: Feed, step: int) -> dict[str, Tensor]:
        assert isinstance(memory, LearnedMemory)
        source = feed.choose(list(self.reads))
        batches = (self.reads[source][n] for n in torch.randint(len(self.reads[source]), (self.views,)))
        windows = [reads.window(self.side, feed.objective.settings.revisit_weight) for reads in batches]
        drawn = {name: torch.stack([x.drawn[name] for x in windows]) for name in windows[0].drawn}
        drawn = {name: x.float() if x.is_floating_point() else x for name, x in drawn.items()}
        truth, revisit = torch.stack([x.truth for x in windows]).float(), torch.stack([x.revisit for x in windows])
        log_prob = memory.reader.retriever(drawn["retrieval"], drawn["retrieved"])
        appearance, uncertainty = blender_of(memory)(drawn, log_prob)
        view = View(appearance[:, None], uncertainty=uncertainty[:, None])
        return feed.objective.of_views(source, view, truth[:, None], None, revisit[:, None])


def _moved_onto(truth: Tensor, answer: Tensor) -> Tensor:
    """``truth`` ``[N, C, H, W]``, shifted smoothly towards where ``answer`` has the same things."""
    size, wanted = size_of(truth), answer.mean(1, keepdim=True)[:, None]
    images, pixel = with_slopes(truth.mean(1, keepdim=True)[:, None]), truth.new_tensor(size).flip(0)[:, None, None] / 2
    flow = torch.zeros_like(images[:, :, 1:])
    for _ in range(3):
        seen, slope = sample(images, centres(size, truth) + flow).split([1, 2], 2)
        misfit = without_shading(wanted - seen)
        flow = flow + flow_step(misfit, slope, 1 / (1 + (20 * misfit).square()), _WINDOW, _DAMPING) / pixel
    return sample(truth, centres(size, truth) + _ALIGNED * flow[:, 0], "bicubic").clamp(0, 1)


def _stored(values: Tensor) -> Tensor:
    return values.half() if values.is_floating_point() else values.clone()
