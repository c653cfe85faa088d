"""Trained gauge encoders, seed by seed, against their controls and rivals."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import permutation_test
from torch import Generator
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from vin.data.relay import random_scenes, sense
from vin.exams.gauge.findings import Findings, target_error_mm
from vin.modules.gauge_encoder import Encoded, GaugeEncoder, localise
from vin.storage import load_versioned, save_versioned

SHIPPED = Path(__file__).parents[2] / "weights" / "gauge-encoders.pt"
_FORMAT = "vin-gauge-encoders", 1


def new_encoder(kind: str, start: str, hidden: int) -> GaugeEncoder:
    return GaugeEncoder(kind, hidden, guesses=start in ("direct", "supervised"))


@dataclass
class Arm:
    """One way to train, at one learning rate, with an encoder for each seed."""

    kind: str
    start: str
    rate: float
    encoders: list[GaugeEncoder]


@dataclass
class Study:
    arms: list[Arm]
    views: int
    steps: int
    """Of refinement: the same for every start."""

    def save(self, path: Path, recipe: dict[str, Any] | None = None) -> None:
        arms = [
            vars(arm)
            | {"hidden": arm.encoders[0].per_view.in_features}
            | {
                "encoders": torch.stack(
                    [parameters_to_vector(e.parameters()).detach().cpu() for e in arm.encoders]
                ).half()
            }
            for arm in self.arms
        ]
        save_versioned(path, *_FORMAT, vars(self) | {"arms": arms, "recipe": recipe})

    @classmethod
    def load(cls, path: str | Path = SHIPPED) -> Study:
        saved, arms = load_versioned(path, *_FORMAT), []
        for arm in saved["arms"]:
            encoders = [new_encoder(arm["kind"], arm["start"], arm["hidden"]) for _ in arm["encoders"]]
            for encoder, vector in zip(encoders, arm["encoders"], strict=True):
                vector_to_parameters(vector.float(), encoder.parameters())
            arms.append(Arm(arm["kind"], arm["start"], arm["rate"], encoders))
        return cls(arms, saved["views"], saved["steps"])


def paired_p_value(ours: list[float], theirs: list[float]) -> float:
    """Two-sided, from swapping within pairs: exact up to 14 seeds."""
    if len(ours) < 2:
        return 1.0
    differences = (np.subtract(theirs, ours),)
    return float(permutation_test(differences, np.mean, permutation_type="samples", n_resamples=20_000).pvalue)


def _errors_by_seed(study: Study, trials: int, generator: Generator) -> dict[tuple[str, str], list[float]]:
    errors: dict[tuple[str, str], list[float]] = {}
    for seed in range(len(study.arms[0].encoders)):
        scene = random_scenes(trials, study.views, generator)
        readings = sense(scene, generator)
        raw = GaugeEncoder("mlp")(readings)
        runs: dict[tuple[str, str], tuple[Encoded, str, int]] = {
            ("untrained", "closed form alone"): (raw, "two-view", 0),
            ("untrained", "two-view"): (raw, "two-view", study.steps),
        }
        for arm in study.arms:
            encoded = arm.encoders[seed](readings)
            runs[arm.kind, arm.start] = encoded, arm.start, study.steps
            if arm.start != "direct":
                runs[arm.kind, f"{arm.start}, 30 steps"] = encoded, arm.start, 30
            if arm.start == "two-view":
                runs[arm.kind, "closed form alone"] = encoded, arm.start, 0
                runs[arm.kind, "two-view, equal weights"] = (
                    encoded._replace(weights=raw.weights),
                    arm.start,
                    study.steps,
                )
        for name, run in runs.items():
            errors.setdefault(name, []).append(target_error_mm(localise(*run, generator), scene.truth))
    return errors


@torch.no_grad()
def learned(found: Findings, study: Study, trials: int, generator: Generator) -> None:
    """Each seed's encoders meet the same fresh scenes, whose noise varies from view to view."""
    errors = _errors_by_seed(study, trials, generator)
    rates = {(arm.kind, arm.start): arm.rate for arm in study.arms}
    for key, values in errors.items():
        found.add("learned", "target error (mm), " + ", ".join(key), np.mean(values), seeds=values, rate=rates.get(key))
    for kind in (kind for kind, start in rates if start == "two-view"):
        ours = errors[kind, "two-view"]
        # The tuned baseline is direct. The supervised start runs the same layer, so its ratio has no goal.
        goals = {(kind, "direct"): 10, (kind, "random"): 10, (kind, "supervised"): -math.inf}
        goals |= {("untrained", "closed form alone"): 1, (kind, "closed form alone"): 1, ("untrained", "two-view"): 1}
        for rival in (rival for rival in goals if rival in errors):
            p_value, wins = paired_p_value(ours, errors[rival]), int(np.less(ours, errors[rival]).sum())
            measure = f"{' '.join(rival)} over {kind} two-view ({wins}/{len(ours)} seeds, p = {p_value:.2g})"
            ratio = np.mean(errors[rival]) / np.mean(ours)
            found.add("learned", measure, ratio, low=goals[rival], p_value=p_value, wins=wins)
    axes = found.plot("learned", "target error, rms (mm); a dot for each seed", "")
    axes.figure.set_figheight(5)  # type: ignore[union-attr]
    axes.set_xscale("log")
    for key, values in reversed(errors.items()):
        axes.plot(values, [", ".join(key)] * len(values), ".", color="C1" if key[1] == "two-view" else "C0")
