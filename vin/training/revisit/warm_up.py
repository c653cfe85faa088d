"""A warm-up stage within a run: built from its settings, begun with the run's weights, and stepped."""

from __future__ import annotations

import zlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vin.errors import InputError
from vin.memory import Memory
from vin.memory.building import construct, load_weights
from vin.memory.classes import find_class
from vin.training.config import build, require
from vin.training.experiment import step_seed
from vin.training.phases import Phase
from vin.training.revisit.data import RevisitData
from vin.training.revisit.objective import Objective
from vin.training.revisit.stages import STAGES, Feed, Stage


class WarmUp:
    """The stage that the settings of ``data`` call ``name``. Making it checks them, and prepares nothing."""

    def __init__(self, name: str, data: RevisitData, memory: Memory) -> None:
        run, self.where = data.settings, f"warm_up.{name}"
        values = run.warm_up[name]
        kind = str(values.get("kind") or name)
        require(
            kind in STAGES or "." in kind, f"{self.where}.kind", kind, f"package.Class or one of {', '.join(STAGES)}"
        )
        self.stage = build(STAGES.get(kind) or find_class(kind, Stage, named=not run.resume), values, self.where)
        try:
            settings = run.within(self.stage)
            self.data = RevisitData(settings, data)
            self.stage.check(self._variant(memory))
        except InputError as error:
            cause = str(error).removeprefix(f"{self.where}: ")
            raise InputError(f"{self.where}: {cause}; `--{self.where} null` drops this stage") from error
        self.phase = Phase(name, self.stage.steps, settings.optimizer, self.stage.parts or self.stage.trains)
        self.seed = step_seed(run.seed, zlib.crc32(name.encode()), 0, stream=3)

    def begin(self, memory: Memory, objective: Objective, rank: int, device: torch.device) -> None:
        """Prepare the stage. ``objective`` is the run's."""
        objective = replace(objective, settings=self.data.settings.loss, sources=self.data.settings.sources())
        self.memory, self.feed = self._variant(memory).to(device), Feed(self.data, objective, self.seed, rank, device)
        torch.manual_seed(self.seed + rank)
        with torch.no_grad():
            self.stage.prepare(self.memory.eval(), self.feed)
        self.memory.train()

    def losses(self, step: int) -> dict[str, Tensor]:
        terms = self.stage.losses(self.memory, self.feed, step)
        return {f"{self.phase.name}/{name}": term for name, term in terms.items()}

    def _variant(self, memory: Memory) -> Memory:
        """``memory`` with the stage's settings, and the very same weights. The settings may leave parts out."""
        changes: dict[str, Any] = {**self.stage.needs, **self.stage.init_args}
        if not changes:
            return memory
        variant = construct(type(memory), memory.arguments() | changes, type(memory).__name__)
        wanted = variant.state_dict()
        weights = {name: x for name, x in memory.state_dict(keep_vars=True).items() if name in wanted}
        load_weights(variant, weights, type(memory).__name__, list(changes))
        for name, shared in weights.items():
            if isinstance(shared, Tensor):
                owner, _, leaf = name.rpartition(".")
                setattr(variant.get_submodule(owner), leaf, shared)
        return variant
