"""Trains a grid of gauge encoders side by side, so that they share each call of the layer."""

from __future__ import annotations

from dataclasses import replace
from itertools import product

import torch
from torch import Tensor, nn

from vin.data.relay import random_scenes, sense
from vin.exams.gauge.findings import target_error_mm
from vin.exams.gauge.learned import Arm, Study, new_encoder
from vin.geometry.yaw_pose import wrap
from vin.modules.gauge_encoder import encode_together, localise
from vin.training.experiment import Experiment, step_seed
from vin.training.gauge_settings import GaugeSettings

_WEIGHTS, _VALIDATION = 1, 2  # streams of seeds


def _distance(estimate: Tensor, truth: Tensor) -> Tensor:
    """``[B]``: the errors of yaw, translation and target, not squared, so that rare failures do not drown the rest."""
    error = estimate - truth
    return wrap(error[:, 0]).abs() + error[:, 1:3].norm(dim=1) + error[:, 3:].norm(dim=1)


def _loss(arm: Arm, estimate: Tensor, truth: Tensor) -> Tensor:
    """The baseline regresses only what is scored, by least squares: that halves its error."""
    if arm.start == "direct":
        return (estimate - truth)[:, 3:].square().sum(1).mean()
    return _distance(estimate, truth).mean()


def _name(arm: Arm) -> str:
    return f"{arm.kind}/{arm.start}/lr={arm.rate:g}"


class GaugeExperiment(Experiment):
    """The networks share nothing but their batches: Adam treats each weight alone."""

    def __init__(self, settings: GaugeSettings) -> None:
        arms: list[Arm] = []
        rates = {}
        for kind, start, factor in product(settings.encoders, settings.starts, settings.rate_factors):
            encoders = []
            for seed in range(settings.seeds):
                torch.manual_seed(step_seed(settings.seed, seed, 0, _WEIGHTS))
                encoders.append(new_encoder(kind, start, settings.hidden))
            rates[f"{len(arms)}.*"] = factor
            arms.append(Arm(kind, start, factor * settings.optimizer.lr, encoders))
        model = nn.ModuleList(nn.ModuleList(arm.encoders) for arm in arms)
        super().__init__(model, replace(settings, optimizer=replace(settings.optimizer, rates=rates)))
        self.grid, self.arms = settings, arms

    def _run(self, count: int, generator: torch.Generator | None) -> tuple[Tensor, list[tuple[Arm, Tensor, Tensor]]]:
        """The truth of ``count`` fresh scenes for each seed, and each arm's estimates and guesses."""
        scene = random_scenes(self.grid.seeds * count, self.grid.views, generator)
        results: list[tuple[Arm, Tensor, Tensor]] = []
        readings = sense(scene, generator).to(self.device).unflatten(0, (-1, count))
        for kind, start in product(self.grid.encoders, self.grid.starts):
            arms = [arm for arm in self.arms if (arm.kind, arm.start) == (kind, start)]
            encoders = [encoder for arm in arms for encoder in arm.encoders]
            encoded = encode_together(encoders, readings.repeat(len(arms), 1, 1, 1))
            estimates = localise(encoded, start, self.grid.refinement_steps, generator)
            results += zip(arms, estimates.chunk(len(arms)), encoded.guess.chunk(len(arms)), strict=True)
        return scene.truth.float().to(self.device), results

    def losses(self, batch: int) -> dict[str, Tensor]:
        truth, results = self._run(self.grid.batch, None)
        terms = {_name(arm): _loss(arm, estimate, truth) for arm, estimate, _ in results}
        supervised = [(arm, guess) for arm, _, guess in results if arm.start == "supervised"]
        return terms | {f"{_name(arm)}/guess": _distance(guess, truth).mean() for arm, guess in supervised}

    @torch.no_grad()
    def _scores(self) -> list[tuple[Arm, float]]:
        truth, results = self._run(128, torch.Generator().manual_seed(step_seed(self.grid.seed, 0, 0, _VALIDATION)))
        return [(arm, target_error_mm(estimate, truth)) for arm, estimate, _ in results]

    def validate(self) -> dict[str, float]:
        return {f"target_mm/{_name(arm)}": score for arm, score in self._scores()}

    def tuned(self) -> Study:
        """Each encoder and start at its best rate on the validation scenes."""
        best_last = {(arm.kind, arm.start): arm for arm, _ in sorted(self._scores(), key=lambda pair: -pair[1])}
        arms = [best_last[key] for key in product(self.grid.encoders, self.grid.starts)]
        return Study(arms, self.grid.views, self.grid.refinement_steps)
