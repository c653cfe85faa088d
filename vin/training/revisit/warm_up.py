"""The first stage of training a memory with a blender: it learns alone, on reads that are prepared once.

Building maps is most of the cost of a step, so this gives the blender many more steps in the same time.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from rich.progress import track
from torch import Tensor

from vin.errors import InputError
from vin.memory import LearnedMemory, Memory, View
from vin.memory.learned.blend import PictureBlender
from vin.memory.learned.grids import size_of
from vin.training.revisit.data import Orders, RevisitData

_SIDE = 32  # pixels of the working grid; many small windows teach more than a few whole views
_WHOLE = ("pictures", "log_gain", "retrieval", "retrieved")  # what does not lie on the view's grid


@dataclass(frozen=True)
class Reads:
    """What the blender was given for some views ``[N, ...]``, and what it should have made of that."""

    drawn: dict[str, Tensor]
    truth: Tensor
    revisit: Tensor

    def window(self, row: int) -> Reads:
        """A random part of one view, in single precision."""
        grid, picture = size_of(self.drawn["depth"]), size_of(self.truth)
        stride = picture[0] // grid[0]
        is_aligned = picture == (stride * grid[0], stride * grid[1])
        sides = [min(n, _SIDE) if is_aligned else n for n in grid]
        top, left = (int(torch.randint(n - side + 1, ())) for n, side in zip(grid, sides, strict=True))

        def cut(x: Tensor, scale: int = 1) -> Tensor:
            rows, columns = slice(scale * top, scale * (top + sides[0])), slice(scale * left, scale * (left + sides[1]))
            return x[row, ..., rows, columns] if is_aligned else x[row]

        drawn = {name: x[row] if name in _WHOLE else cut(x) for name, x in self.drawn.items()}
        return Reads(drawn, cut(self.truth, stride), cut(self.revisit, stride))


def blender_of(memory: Memory) -> PictureBlender:
    if not isinstance(memory, LearnedMemory) or memory.reader.blend is None:
        raise InputError("warm_up.steps: only a LearnedMemory with a blender for pictures has a warm-up; set it to 0")
    return memory.reader.blend


class WarmUp:
    """Prepares reads with ``memory``, whose weights must be the run's first, so that a resumed run gets the same."""

    def __init__(self, memory: LearnedMemory, data: RevisitData, rank: int, device: torch.device) -> None:
        self.settings, self.reads = data.settings.warm_up, dict[str, list[Reads]]()
        self.shares = {name: sampler.source.share for name, sampler in data.samplers.items()}
        orders, seen = Orders(data.samplers, data.settings.seed, rank), []
        arguments: dict[str, Any] = {**memory.arguments(), "trust_poses": True}
        trusting = type(memory)(**arguments)
        trusting.load_state_dict(memory.state_dict())
        trusting.to(device).eval()
        with blender_of(trusting).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])), torch.no_grad():
            for number in track(range(self.settings.batches), "Preparing reads", disable=rank > 0, transient=True):
                batch = data.batch(orders.draw(number), device)
                episode = replace(batch.episode, odom_from_camera=batch.episode.world_from_camera)
                trusting(episode.frames(), episode.queries(batch.after, batch.target))
                drawn = {name: _stored(name, x) for name, x in seen.pop().items()}
                truth, revisit = batch.true_appearance.flatten(0, 1).half(), batch.revisit.flatten(0, 1)
                self.reads.setdefault(batch.source, []).append(Reads(drawn, truth, revisit))

    def answer(self, memory: LearnedMemory) -> tuple[str, View, Tensor, Tensor]:
        """Windows of one source's reads, as views ``[N, 1]``, with their true appearance and revisit pixels."""
        source = list(self.reads)[int(torch.tensor([self.shares[name] for name in self.reads]).multinomial(1))]
        batches = (self.reads[source][n] for n in torch.randint(len(self.reads[source]), (self.settings.views,)))
        windows = [reads.window(int(torch.randint(len(reads.truth), ()))) for reads in batches]
        drawn = {name: torch.stack([x.drawn[name] for x in windows]) for name in windows[0].drawn}
        drawn = {name: x.float() if x.is_floating_point() else x for name, x in drawn.items()}
        truth, revisit = torch.stack([x.truth for x in windows]).float(), torch.stack([x.revisit for x in windows])
        log_prob = memory.reader.retriever(drawn["retrieval"], drawn["retrieved"])
        appearance, uncertainty = blender_of(memory)(drawn, log_prob, size_of(truth))
        return source, View(appearance[:, None], uncertainty=uncertainty[:, None]), truth[:, None], revisit[:, None]


def _stored(name: str, values: Tensor) -> Tensor:
    """In half precision, which is too coarse only for positions."""
    return values.half() if values.is_floating_point() and name != "position" else values.clone()
