"""The generator learns from its own rollouts, since one that has only seen true frames trusts its own too much."""

from collections.abc import Sequence

import torch
from rich.progress import track
from torch import Tensor

from examples.world_model.model import Generator, Memories, roll_out, to_image
from vin.data import Episode
from vin.geometry import PoseTW
from vin.training.muon import Muon

RATE, BATCH = 0.01, 8


def actions_after(walks: Episode, lap: int) -> PoseTW:
    """The motion to each frame after the first ``lap``, from the one before it."""
    poses = walks.world_from_camera[:, lap - 1 :]
    return poses[:, :-1].inverse() @ poses[:, 1:]


def examples_of(generator: Generator, memories: Memories, walks: Episode, lap: int) -> list[tuple[Tensor, Tensor]]:
    """Each true image after the lap, and what the memory gave the generator for it in a rollout."""
    given = []

    def generate(condition: Tensor) -> Tensor:
        given.append(condition.half())
        return generator.sample(condition)

    roll_out(memories, walks.frames()[:, :lap], actions_after(walks, lap), generate)
    images = to_image(walks.appearance, walks.depth)[:, lap:]
    return list(zip(images.flatten(0, 1), torch.stack(given, 1).flatten(0, 1), strict=True))


def train(generator: Generator, memories: Memories, batches: Sequence[Episode], lap: int, steps: int) -> None:
    """The memory is frozen, so each batch of walks is rolled out once, as training goes, and its examples are kept."""
    matrices, others = ([x for x in generator.parameters() if (x.ndim > 1) == wanted] for wanted in (True, False))
    optimizers = Muon([{"params": matrices, "lr": RATE}]), torch.optim.Adam(others, RATE / 4, fused=True)
    rates = [torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps) for optimizer in optimizers]
    examples, done = [], 0
    for step in track(range(steps), "Training"):
        if done < len(batches) and step >= 0.7 * steps * done / len(batches):
            examples, done = examples + examples_of(generator, memories, batches[done], lap), done + 1
        chosen = (examples[index] for index in torch.randint(len(examples), (BATCH,)))
        images, given = (torch.stack(parts).float() for parts in zip(*chosen, strict=True))
        generator.zero_grad()
        generator.loss(images, given).backward()
        for stepped in (*optimizers, *rates):
            stepped.step()
