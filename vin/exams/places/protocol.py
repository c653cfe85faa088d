"""One landscape's run of the protocol: passes along the route fill a memory, and held-out views query it."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vin.data.landscape import Landscape
from vin.data.landscape_views import ACQUISITIONS, capture, survey
from vin.modules.aerial.descriptors import describe
from vin.modules.aerial.lattice import CANDIDATES, navigation_prior, tiles
from vin.modules.aerial.local_pose import LocalPoseSolver
from vin.modules.aerial.matching import match_graphs, match_pictures
from vin.modules.aerial.place_memory import PlaceMemory, Submission, match_memory
from vin.modules.table import Table

TRAINING_SECONDS = tuple(range(6, 121, 6))
HELD_OUT_SECONDS = (3, 19, 33, 49, 63, 79, 93, 109)
CONDITIONS = ("baseline", "vegetation", "season and sun", "strong cloud", "yaw right", "mixed")
CHECKPOINTS = (0, 1, 10, 100)
TRAINING_SIGMA, TRAINING_BOUND = 10.25, 7.0  # metres: of the navigation prior, and of its error on each axis
HELD_OUT_SIGMA, HELD_OUT_BOUND = 90.0, 90.0
POSE_TOLERANCE = 10.0  # metres; an admission further from the truth is wrong
OVERLAP = 112.0  # metres within which a candidate shares ground with a view


@dataclass(frozen=True)
class Questions:
    """``Q`` held-out ``views`` and their navigation ``fixes``. The ``truth`` and the rest are for the evaluator."""

    views: Tensor
    fixes: Tensor
    truth: Tensor
    conditions: list[str]

    def log_prior(self, used: bool) -> Tensor:
        prior = navigation_prior(self.fixes, HELD_OUT_SIGMA)
        return prior if used else torch.full_like(prior, -math.log(CANDIDATES))


@dataclass(frozen=True)
class Study:
    """All that is measured on a landscape before any weight is applied, so every method gets the same evidence.

    Attributes:
        parts: After each number of passes, the scores ``[Q, 532]`` of each part of each channel.
        passed: ``[Q, 532]``, the candidates that pass geometric verification.
        admissions: A record of every view that was submitted to the memory, with the evaluator's audit.
        growth: The memory's size after each pass.
        seconds: Processor time by kind of work.
    """

    survey: Tensor
    questions: Questions
    parts: dict[int, dict[str, Tensor]]
    passed: Tensor
    admissions: list[dict[str, Any]]
    growth: list[dict[str, Any]]
    seconds: dict[str, float]


@contextmanager
def timed(seconds: dict[str, float], work: str) -> Iterator[None]:
    start = time.process_time()
    yield
    seconds[work] = seconds.get(work, 0.0) + time.process_time() - start


def ask(landscape: Landscape, position: Tensor, conditions: list[str], rng: np.random.Generator) -> Questions:
    views = capture(landscape, position, [ACQUISITIONS[name] for name in conditions], rng)
    return Questions(views, _perturb(position, HELD_OUT_BOUND, rng), position, conditions)


def held_out_questions(landscape: Landscape) -> Questions:
    """Eight timestamps under each of six conditions."""
    position = landscape.route(np.tile(HELD_OUT_SECONDS, len(CONDITIONS)))
    conditions = [name for name in CONDITIONS for _ in HELD_OUT_SECONDS]
    return ask(landscape, position, conditions, landscape.draws.part("held out").generators[0])


@torch.no_grad()
def study(landscape: Landscape, questions: Questions, checkpoints: tuple[int, ...] = CHECKPOINTS) -> Study:
    """Fly ``max(checkpoints)`` passes, and score the ``questions`` against the memory as it was at each checkpoint."""
    seconds: dict[str, float] = {}
    mosaic = survey(landscape)
    with timed(seconds, "reference index"):
        index, memory = describe(tiles(mosaic)), PlaceMemory(LocalPoseSolver(mosaic))
    with timed(seconds, "feature extraction"):
        seen = describe(questions.views)
    with timed(seconds, "held-out query"):
        pictures = match_pictures(seen, index)
    with timed(seconds, "graph matching"):
        graphs = match_graphs(seen, index)

    # Each setting is captured once, so passes after the tenth meet exactly the same observations again.
    rng, truth = landscape.draws.part("passes").generators[0], landscape.route(np.array(TRAINING_SECONDS))
    flights = [
        (name, capture(landscape, truth, [setting] * len(truth), rng), _perturb(truth, TRAINING_BOUND, rng))
        for name, setting in ACQUISITIONS.items()
    ]
    parts, admissions, growth = {}, [], []
    for done in range(max(checkpoints) + 1):
        if done > 0:
            setting, views, fixes = flights[(done - 1) % len(flights)]
            with timed(seconds, "training update"):
                submissions = memory.submit(views, fixes, TRAINING_SIGMA)
            for submission, second, fix, true in zip(
                submissions, TRAINING_SECONDS, fixes.tolist(), truth.tolist(), strict=True
            ):
                admissions.append({"pass": done, "second": second, "setting": setting} | _audit(submission, fix, true))
        growth.append({"passes": done} | _size(memory.places))
        if done in checkpoints:
            with timed(seconds, "held-out query"):
                parts[done] = pictures | graphs.parts | match_memory(seen, memory.places)
    return Study(mosaic, questions, parts, graphs.passed, admissions, growth, seconds)


def _perturb(position: Tensor, bound: float, rng: np.random.Generator) -> Tensor:
    return position + torch.from_numpy(rng.uniform(-bound, bound, position.shape)).float()


def _audit(submission: Submission, fix: list[float], truth: list[float]) -> dict[str, Any]:
    error = math.dist((submission.pose.x, submission.pose.y), truth)
    record = asdict(submission)
    record |= record.pop("pose") | {"fix_x": fix[0], "fix_y": fix[1], "true_x": truth[0], "true_y": truth[1]}
    return record | {"error": error, "wrong": submission.outcome == "admitted" and error > POSE_TOLERANCE}


def _size(places: Table | None) -> dict[str, int]:
    if places is None:
        return {"places": 0, "variants": 0, "support": 0}
    variants = int(places["descriptors"].any(-1).sum())
    return {"places": places.rows, "variants": variants, "support": int(places["support"].sum())}
