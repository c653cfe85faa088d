"""What every experiment's Lightning module shares: seeds, the schedule and the guard against non-finite values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from fnmatch import fnmatchcase
from time import monotonic
from typing import Any, TypeVar

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor, distributed, nn

from vin.errors import InputError
from vin.memory.migration.runs import upgrade_checkpoint
from vin.training.config import RunSettings
from vin.training.muon import Muon

Item = TypeVar("Item")


def step_seed(seed: int, step: int, rank: int, stream: int = 0) -> int:
    """A seed that depends on nothing else. It is above 2**62, far from any seed that an exam is given."""
    entropy = np.random.SeedSequence([seed, step, rank, stream]).generate_state(1, np.uint64)
    return int(entropy[0]) >> 2 | 1 << 62


def gather(items: list[Item]) -> list[Item]:
    """Every rank's ``items``, in the order of the ranks. Any rank may have none."""
    if not distributed.is_initialized():
        return items
    shares: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(shares, items)
    return [item for share in shares for item in share]


class Experiment(LightningModule):
    """Trains ``model``. A subclass gives `losses`, and may give `validate`.

    Torch's global generators are seeded before each step from the run's seed, the step and the rank. So a batch that
    is drawn inside `losses` differs between ranks, and is the same in a resumed run as in an unbroken one.
    """

    checkpoint_format = "vin-run", 1

    def __init__(self, model: nn.Module, settings: RunSettings) -> None:
        super().__init__()
        self.model, self.settings = model, settings
        if settings.trainer.max_steps is None and settings.trainer.max_minutes is None:
            raise InputError("trainer: it has no limit; set trainer.max_steps or trainer.max_minutes")
        self.seconds = 0.0  # of training, over all sittings; the ranks agree on it
        self.last_loss = math.nan
        self.signalled = False  # this rank was told to save
        self.must_save = False  # some rank was, before this step ended
        self.groups = self._parameter_groups()

    def losses(self, batch: Any) -> dict[str, Tensor]:
        """Named scalars, whose sum is minimised. Without a data module, ``batch`` is the number of the step."""
        raise NotImplementedError

    def validate(self) -> dict[str, float]:
        """Named scores for TensorBoard. Every rank calls it, in eval mode and without gradients."""
        return {}

    @property
    def progress(self) -> float:
        """The share of the run that is done, by whichever limit is nearer."""
        steps, minutes = self.settings.trainer.max_steps, self.settings.trainer.max_minutes
        return min(1.0, max(self.global_step / (steps or math.inf), self.seconds / 60 / (minutes or math.inf)))

    def record(self, **values: Tensor | float) -> None:
        """Put ``values`` on TensorBoard with this step's losses."""
        if self.logger is not None and self.global_step % self.settings.trainer.log_every_n_steps == 0:
            self.logger.log_metrics(values, self.global_step)  # type: ignore[arg-type]

    def train_dataloader(self) -> Iterable[int]:
        return itertools.count(self.global_step)

    def on_train_start(self) -> None:
        self._started = monotonic() - self.seconds

    def training_step(self, batch: Any, _: int) -> Tensor:
        seed = step_seed(self.settings.seed, self.global_step, self.global_rank)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        terms = self.losses(batch)
        total = torch.stack([term.float() for term in terms.values()]).sum()
        self._terms = {name: term.detach() for name, term in terms.items()} | {"total": total.detach()}
        # A batch may reach no weight at all; DDP would then wait for this rank's gradients for ever.
        return total + self.groups[0]["params"][0].flatten()[:0].sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return Muon(self.groups) if self.settings.optimizer.muon else torch.optim.AdamW(self.groups, fused=True)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        settings = self.settings.optimizer
        parameters = [parameter for parameter in self.parameters() if parameter.grad is not None]
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters])  # type: ignore[misc]
        clock = torch.full_like(norm, monotonic() - self._started)
        signalled, self.signalled = self.signalled, False
        # The one collective and the one wait for the device in a step. All ranks stop, save and validate on its word.
        ours = torch.stack([self._terms["total"], norm, clock, torch.full_like(norm, signalled)])
        shared = self.trainer.strategy.reduce(ours, reduce_op="sum").tolist()
        self.last_loss, gradient, seconds, signals = (value / self.trainer.world_size for value in shared)
        self.must_save = signals > 0
        if not math.isfinite(self.last_loss + gradient):
            raise FloatingPointError(f"step {self.global_step + 1}: {gather(self._non_finite())[0]}")
        nn.utils.clip_grads_with_norm_(parameters, settings.clip, norm)
        before, self.seconds = self.progress, seconds
        middle = (
            before + max(self.progress, (self.global_step + 1) / (self.settings.trainer.max_steps or math.inf))
        ) / 2
        rate = settings.lr * schedule(middle, settings.warmup, settings.final)
        for group, fresh in zip(optimizer.param_groups, self.groups, strict=True):
            group.update(lr=rate * fresh["factor"], weight_decay=fresh["weight_decay"])
        self.record(**{f"loss/{name}": term for name, term in self._terms.items()})
        self.record(**{"optimizer/rate": rate, "optimizer/gradient_norm": gradient})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        kind, version = self.checkpoint_format
        checkpoint.update(format=kind, format_version=version, seconds=self.seconds)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        upgrade_checkpoint(checkpoint, self.state_dict(), self.groups)
        self.seconds = checkpoint["seconds"]

    def _non_finite(self) -> list[str]:
        """What is not finite on this rank. Gradients are shared between ranks, so they speak only if no loss does."""
        if not math.isfinite(self.last_loss):
            return [f"the loss '{name}' is {float(x)}" for name, x in self._terms.items() if not x.isfinite()] or (
                ["the loss overflowed"] if self.global_rank == self.trainer.world_size - 1 else []
            )
        named = self.model.named_parameters()
        broken = [name for name, x in named if x.grad is not None and not x.grad.isfinite().all()]
        return [f"the gradient of {broken[0]} is not finite" if broken else "the norm of the gradient overflowed"]

    def _parameter_groups(self) -> list[dict[str, Any]]:
        settings = self.settings.optimizer
        named = dict(self.model.named_parameters())
        for pattern in settings.rates:
            if not any(fnmatchcase(name, pattern) for name in named):
                parts = ", ".join(dict.fromkeys(name.split(".")[0] for name in named))
                raise InputError(f"optimizer.rates: {pattern!r} matches no parameter; their names start with {parts}")
        groups: dict[tuple[float, float], list[str]] = {}
        for name, parameter in named.items():
            factor = next((rate for pattern, rate in settings.rates.items() if fnmatchcase(name, pattern)), 1.0)
            if parameter.requires_grad_(parameter.requires_grad and factor > 0).requires_grad:
                groups.setdefault((factor, settings.weight_decay * (parameter.ndim > 1)), []).append(name)
        if not groups:
            raise InputError(f"{type(self.model).__name__}: it has no weights to train, or all of them are frozen")
        return [
            {"params": [named[name] for name in names], "names": names, "factor": factor, "weight_decay": decay}
            for (factor, decay), names in groups.items()
        ]


def schedule(progress: float, warmup: float, final: float) -> float:
    """The learning rate as a share of its peak, when ``progress`` of the run is done."""
    if progress < warmup:
        return progress / warmup
    return final + (1 - final) * (1 + math.cos(math.pi * min(1.0, (progress - warmup) / (1 - warmup)))) / 2
