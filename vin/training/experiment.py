"""What every experiment's Lightning module shares: seeds, phases and the guard against non-finite values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor, distributed, nn

from vin import __version__
from vin.errors import InputError
from vin.memory.migration.runs import upgrade_checkpoint
from vin.training.config import RunSettings, require
from vin.training.muon import Muon
from vin.training.phases import Phase
from vin.training.recipe import commit, without_folders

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
    """Trains ``model``. A subclass gives `losses`, and may give `validate`. Any ``warm_ups`` come first.

    Torch's global generators are seeded before each step from the run's seed, the step and the rank. So a batch that
    is drawn inside `losses` differs between ranks, and is the same in a resumed run as in an unbroken one.
    """

    checkpoint_format = "vin-run", 1

    def __init__(self, model: nn.Module, settings: RunSettings, warm_ups: Sequence[Phase] = ()) -> None:
        super().__init__()
        self.model, self.settings = model, settings
        steps = settings.trainer.max_steps
        if steps is None and settings.trainer.max_minutes is None:
            raise InputError("trainer: it has no limit; set trainer.max_steps or trainer.max_minutes")
        require(steps != 0 or bool(warm_ups), "trainer.max_steps", steps, "a positive number")
        self.phases = [*warm_ups, *([Phase("", steps or math.inf, settings.optimizer)] if steps != 0 else [])]
        self.seconds = 0.0  # of training, before and after any resuming; the ranks agree on it
        self.last_loss = math.nan
        self.signalled = False  # this rank was told to save
        self.must_save = False  # some rank was, before this step ended
        self._groups = [phase.parameter_groups(model) for phase in self.phases]
        self._train_only(*self._groups)  # DDP shares the gradients of those weights that need one at its start
        self._index, self._phase_began = 0, 0.0
        self._commits = [commit()]  # one for each version of the code that took steps

    def losses(self, batch: Any) -> dict[str, Tensor]:
        """Named scalars, whose sum is minimised. Without a data module, ``batch`` is the number of the step."""
        raise NotImplementedError

    def validate(self) -> dict[str, float]:
        """Named scores for TensorBoard. Every rank calls it, in eval mode and without gradients."""
        return {}

    def end_phase(self, folder: Path) -> None:
        """Called on every rank after the last step of a warm-up, with the run's ``folder``."""

    def recipe(self) -> dict[str, Any]:
        """What the file of weights records of this run."""
        config = without_folders(
            {name: x for name, x in asdict(self.settings).items() if name not in ("out", "resume")}
        )
        return {"config": config, "version": __version__, "commits": self._commits, "steps": self.global_step}

    @property
    def phase(self) -> Phase:
        """That of the step in hand, or else of the last one taken."""
        return self.phases[self._index]

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self._groups[self._index]

    @property
    def phase_step(self) -> int:
        return self.global_step - int(sum(phase.steps for phase in self.phases[: self._index]))

    @property
    def progress(self) -> float:
        """The share of the phase that is done, by whichever limit is nearer."""
        left = 60 * (self.settings.trainer.max_minutes or math.inf) - self._phase_began
        by_clock = (self.seconds - self._phase_began) / left if left > 0 else 1.0
        return min(1.0, max(self.phase_step / self.phase.steps, by_clock))

    @property
    def is_done(self) -> bool:
        is_late = self.seconds >= 60 * (self.settings.trainer.max_minutes or math.inf)
        return is_late or self.global_step >= sum(phase.steps for phase in self.phases)

    def go_to(self, checkpoint: dict[str, Any]) -> None:
        """Take up the phase and the clock of ``checkpoint``, and bring it into today's form."""
        ends = itertools.accumulate(phase.steps for phase in self.phases[:-1])
        self._index = sum(end < checkpoint["global_step"] for end in ends)
        self.seconds, self._phase_began = checkpoint["seconds"], checkpoint.get("phase_began", 0.0)
        upgrade_checkpoint(checkpoint, self.state_dict(), self.groups)

    def record(self, **values: Tensor | float) -> None:
        """Put ``values`` on TensorBoard with this step's losses."""
        if self.logger is not None and self.global_step % self.settings.trainer.log_every_n_steps == 0:
            self.logger.log_metrics(values, self.global_step)  # type: ignore[arg-type]

    def train_dataloader(self) -> Iterable[int]:
        return itertools.count(self.global_step)

    def on_train_start(self) -> None:
        self._started = monotonic() - self.seconds
        self._train_only(self.groups)

    def on_train_batch_start(self, *_: Any) -> None:
        if self.phase_step >= self.phase.steps:
            self._index, self._phase_began = self._index + 1, self.seconds
            self._train_only(self.groups)
            self.trainer.strategy.setup_optimizers(self.trainer)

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
        return Muon(self.groups) if self.phase.optimizer.muon else torch.optim.AdamW(self.groups, fused=True)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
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
        nn.utils.clip_grads_with_norm_(parameters, self.phase.optimizer.clip, norm)
        before, self.seconds = self.progress, seconds
        rate = self.phase.rate((before + max(self.progress, (self.phase_step + 1) / self.phase.steps)) / 2)
        for group, fresh in zip(optimizer.param_groups, self.groups, strict=True):
            group.update(lr=rate * fresh["factor"], weight_decay=fresh["weight_decay"])
        self.record(**{f"loss/{name}": term for name, term in self._terms.items()})
        self.record(**{"optimizer/rate": rate, "optimizer/gradient_norm": gradient})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        kind, version = self.checkpoint_format
        checkpoint.update(format=kind, format_version=version, commits=self._commits)
        checkpoint.update(seconds=self.seconds, phase_began=self._phase_began)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.go_to(checkpoint)
        self._commits = list(dict.fromkeys([*checkpoint.get("commits", [None]), *self._commits]))

    def _non_finite(self) -> list[str]:
        """What is not finite on this rank. Gradients are shared between ranks, so they speak only if no loss does."""
        if not math.isfinite(self.last_loss):
            return [f"the loss '{name}' is {float(x)}" for name, x in self._terms.items() if not x.isfinite()] or (
                ["the loss overflowed"] if self.global_rank == self.trainer.world_size - 1 else []
            )
        named = self.model.named_parameters()
        broken = [name for name, x in named if x.grad is not None and not x.grad.isfinite().all()]
        return [f"the gradient of {broken[0]} is not finite" if broken else "the norm of the gradient overflowed"]

    def _train_only(self, *phases: list[dict[str, Any]]) -> None:
        names = {name for groups in phases for group in groups for name in group["names"]}
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(name in names).grad = None
