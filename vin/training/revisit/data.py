"""The batch of each step, as a function of the seed, the step and the rank alone."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from vin.data.draws import Draws
from vin.data.episode import Episode
from vin.errors import InputError
from vin.training.experiment import step_seed
from vin.training.revisit.augment import disturb
from vin.training.revisit.questions import Batch, ask
from vin.training.revisit.recordings import ClipSampler
from vin.training.revisit.settings import RevisitSettings, Worlds
from vin.training.revisit.worlds import WorldSampler


@dataclass(frozen=True, eq=False)
class Order:
    """The host's part of a batch. Worlds are cast on the device, so for them it is only a seed."""

    source: str
    count: int
    seed: int
    clips: tuple[Episode, Tensor] | None


class RevisitData(LightningDataModule):
    """Mixes the sources of ``settings``. Every rank takes the same source at a step, and its own walks from it."""

    def __init__(self, settings: RevisitSettings, beside: RevisitData | None = None) -> None:
        """A source that is the same in ``beside`` is not opened again."""
        super().__init__()
        self.settings, self.samplers = settings, dict[str, WorldSampler | ClipSampler]()
        for name, source in settings.sources().items():
            if beside and name in beside.samplers and beside.samplers[name].source == source:
                self.samplers[name] = beside.samplers[name]
            else:
                self.samplers[name] = (
                    WorldSampler(name, source) if isinstance(source, Worlds) else ClipSampler(name, source)
                )
        self.first = 0  # the steps before it are a warm-up's, which draws its own walks

    def train_dataloader(self) -> DataLoader[Order | InputError | int]:
        assert self.trainer is not None
        orders = Orders(self.samplers, self.settings.seed, self.trainer.global_rank, self.first)
        reads = any(isinstance(sampler, ClipSampler) for sampler in self.samplers.values())
        steps = itertools.count(self.trainer.global_step)
        return DataLoader(orders, batch_size=None, sampler=steps, num_workers=self.settings.workers * reads)

    def transfer_batch_to_device(self, batch: Order | InputError | int, device: torch.device, _: int = 0) -> Any:
        return batch if isinstance(batch, int) else self.batch(batch, device)

    def batch(self, batch: Order | InputError, device: torch.device) -> Batch:
        if isinstance(batch, InputError):
            raise batch
        sampler, draws = self.samplers[batch.source], Draws(batch.count, batch.seed, "training")
        if isinstance(sampler, WorldSampler):
            episode = sampler.cast(batch.count, batch.seed, device)
        else:
            assert batch.clips is not None
            clips, has_odometry = batch.clips
            episode = disturb(clips.to(device), sampler.source.augment, draws, has_odometry.to(device))
        episode = replace(episode, has_depth=False) if sampler.source.no_depth else episode
        return ask(batch.source, episode, sampler.source, draws)

    def example(self, source: str, device: torch.device | str = "cpu") -> Batch:
        """One walk from ``source``, the same every time."""
        order = _order(source, self.samplers[source], 1, self.settings.seed)
        return self.batch(order, torch.device(device))


class Orders(Dataset[Order | InputError | int]):
    """Indexed by step. Those before the ``first`` need no walks, and get their own number."""

    def __init__(self, samplers: dict[str, WorldSampler | ClipSampler], seed: int, rank: int, first: int = 0) -> None:
        self.samplers, self.seed, self.rank, self.first = samplers, seed, rank, first

    def __getitem__(self, step: int) -> Order | InputError | int:
        return step if step < self.first else self.draw(step)

    def draw(self, step: int) -> Order | InputError:
        shares = np.array([sampler.source.share for sampler in self.samplers.values()])
        rng = np.random.default_rng(step_seed(self.seed, step, 0, stream=1))
        name, sampler = list(self.samplers.items())[rng.choice(len(shares), p=shares / shares.sum())]
        try:
            return _order(name, sampler, sampler.source.batch_size, step_seed(self.seed, step, self.rank, stream=2))
        except InputError as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback


def _order(name: str, sampler: WorldSampler | ClipSampler, count: int, seed: int) -> Order:
    return Order(name, count, seed, sampler.draw(count, seed) if isinstance(sampler, ClipSampler) else None)
