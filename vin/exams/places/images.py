"""Recall at 1 between two folders of real images."""

from __future__ import annotations

import json
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, unfold

from vin.data.image_folders import Traversals, read_traversals
from vin.errors import InputError
from vin.exams.report import Interval, Report, share_interval
from vin.memory import LearnedMemory, load_memory
from vin.modules.place_backbone import Backbone
from vin.modules.place_encoder import ImageEncoder, local_mean
from vin.modules.place_images import ImagePlaces
from vin.modules.place_weights import load_place_weights

_NORMALISATIONS = (4, False, 1e-6), (8, False, 0.03), (9, True, 0.03)


@dataclass(frozen=True)
class Recall:
    """The share of the ``queries`` with a known truth whose best reference is right. The interval is Wilson's."""

    method: str
    queries: int
    recall_at_1: float | None
    interval: Interval | None


def examine_images(
    report: Report,
    reference: str,
    query: str,
    tolerance: int,
    last: int | None,
    weights: str,
    backbone: str | None = None,
    memory: str | None = None,
) -> None:
    """Score the model beside its controls, and write each query's answer to ``matches.jsonl``."""
    model = load_place_weights(ImagePlaces(backbone=None if backbone is None else Backbone(backbone)), weights)
    if memory is not None:
        model.encoder = _encoder_of(memory)
    images = read_traversals(reference, query, slice(-last if last else None, None))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    queries, references = images.queries.to(device), images.references.to(device)
    belief = model.to(device)(queries, references)
    scores = {"learned": belief.log_prob[:, :-1]}
    if (images.truth >= 0).any():
        if backbone is not None:
            model.backbone = None
            scores["no backbone"] = model(queries, references).log_prob[:, :-1]
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            untrained = ImagePlaces(cell=model.encoder.cell, wide=model.encoder.wide).eval().to(device)
        scores["untrained"] = untrained(queries, references).log_prob[:, :-1]
        # No one normalisation suits every route, so this rival gets its best on the very images that are scored.
        rivals = (_normalised(queries, *how) @ _normalised(references, *how).T for how in _NORMALISATIONS)
        scores["pixels"] = max(rivals, key=lambda x: recall("", x.argmax(1).cpu(), images, tolerance).recall_at_1 or 0)
    else:
        print("The folders share no file name and differ in length, so there is no recall; see matches.jsonl.")
    probability, best = scores["learned"].softmax(1).max(1)
    answers = zip(images.query_names, best.tolist(), probability.tolist(), strict=True)
    lines = [json.dumps({"query": name, "reference": images.reference_names[at], "mass": p}) for name, at, p in answers]
    report.add_file("matches.jsonl", "".join(f"{line}\n" for line in lines).encode())
    rows = [recall(method, x.argmax(1).cpu(), images, tolerance) for method, x in scores.items()]
    report.finish(rows, title=f"{len(queries):,} queries against {len(references):,} references")


def _encoder_of(name: str) -> ImageEncoder:
    memory = load_memory(name)
    encoder = memory.closer.encoder.pictures if isinstance(memory, LearnedMemory) else None
    if encoder is None:
        raise InputError(f"--memory {name}: it has no image encoder; give a learned memory for colour")
    return encoder


def recall(method: str, best: Tensor, images: Traversals, tolerance: int) -> Recall:
    right = ((best - images.truth).abs() <= tolerance)[images.truth >= 0]
    hits, count = int(right.sum()), len(right)
    return Recall(method, count, hits / count, share_interval(hits, count)) if count else Recall(method, 0, None, None)


def _normalised(images: Tensor, size: int, sliding: bool, floor: float) -> Tensor:
    """Unit vectors of pixels, each standardised within its tile or the window about it. ``floor`` damps blank ones."""
    if sliding:
        detail = images - local_mean(images, size)
        spread = local_mean(detail.square(), size).sqrt()
    else:
        tiles = unfold(images, size, stride=size)
        spread, mean = torch.std_mean(tiles, 1, correction=0, keepdim=True)
        detail = tiles - mean
    return normalize((detail / (spread + floor)).flatten(1))
