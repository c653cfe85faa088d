"""A run is one or more phases. Each trains some of the weights, with an optimiser and a schedule of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from vin.errors import InputError
from vin.training.config import OptimizerSettings


@dataclass(frozen=True)
class Phase:
    """``parts`` are patterns on the names of the weights that learn. Only a warm-up has a ``name``."""

    name: str
    steps: float
    optimizer: OptimizerSettings
    parts: Sequence[str] = ("*",)

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        """For the optimiser. A weight that does not require gradients stays out."""
        named, rates = dict(model.named_parameters()), self.optimizer.rates
        where = f"warm_up.{self.name}." if self.name else ""
        for key, patterns in (("optimizer.rates", rates), ("parts", self.parts)):
            for pattern in patterns:
                if named and not any(fnmatchcase(name, pattern) for name in named):
                    known = ", ".join(dict.fromkeys(name.split(".")[0] for name in named))
                    raise InputError(f"{where}{key}: {pattern!r} matches no parameter; their names start with {known}")
        groups: dict[tuple[float, float], list[str]] = {}
        for name, parameter in named.items():
            factor = next((rate for pattern, rate in rates.items() if fnmatchcase(name, pattern)), 1.0)
            if parameter.requires_grad and factor > 0 and any(fnmatchcase(name, part) for part in self.parts):
                groups.setdefault((factor, self.optimizer.weight_decay * (parameter.ndim > 1)), []).append(name)
        if not groups:
            raise InputError(f"{where[:-1] or type(model).__name__}: it has no weights to train, or all are frozen")
        return [
            {"params": [named[name] for name in names], "names": names, "factor": factor, "weight_decay": decay}
            for (factor, decay), names in groups.items()
        ]

    def rate(self, progress: float) -> float:
        """The learning rate when ``progress`` of the phase is done.

        Torch's schedulers count steps, and so cannot end with a run that is limited by minutes.
        """
        peak, warmup, final = self.optimizer.lr, self.optimizer.warmup, self.optimizer.final
        if progress < warmup:
            return peak * progress / warmup
        decayed = min(1.0, (progress - warmup) / (1 - warmup))
        return peak * (final + (1 - final) * (1 + math.cos(math.pi * decayed)) / 2)
