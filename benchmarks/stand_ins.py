"""What the place head and the gauge earn on a second visit, against hand-set stand-ins for each.

The score is the share of starts from which the memory finds itself within so many frames. One frame is the default,
since nearly every method succeeds given thirty. Each family of stand-ins is tuned on the very walks that are scored.
"""

import argparse
import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vin.exams.report import Report, mean_interval
from vin.exams.second_visit.run import Pair, SecondVisitSettings, generated_pairs, recorded_pair
from vin.exams.second_visit.trials import starts, visit_again, visit_first
from vin.geometry.yaw_pose import turn
from vin.memory import LearnedMemory, load_memory
from vin.modules.place_compatibility import PlaceCompatibility
from vin.modules.place_features import CHANNELS, PlaceEncoder

_WEIGHTS = ((8.0, 2.0), (4.0, 4.0), (2.0, 8.0))  # of the two channels' cosines


class Fit(NamedTuple):
    yaw: Tensor
    translation: Tensor
    valid: Tensor


class LeastSquares(nn.Module):
    """The weighted least-squares yaw and translation, with no robust start and no kernel."""

    def forward(self, world: Tensor, relay: Tensor, weights: Tensor) -> Fit:
        share = (weights / weights.sum(1, keepdim=True))[..., None]
        ours, theirs = ((share * x).sum(1) for x in (relay, world))
        products = (share * (world - theirs[:, None])).mT @ (relay - ours[:, None])
        yaw = torch.atan2(products[:, 1, 0] - products[:, 0, 1], products[:, 0, 0] + products[:, 1, 1])
        return Fit(yaw, theirs - turn(yaw, ours), yaw.isfinite())


def with_parts(memory: LearnedMemory, **parts: nn.Module | None) -> LearnedMemory:
    changed = copy.deepcopy(memory)
    for name, part in parts.items():
        setattr(changed.closer, name, part)
    return changed


def stand_ins(memory: LearnedMemory) -> dict[str, list[LearnedMemory]]:
    cosines = [PlaceCompatibility(CHANNELS, dict(zip(CHANNELS, x, strict=True)), threshold=0.3) for x in _WEIGHTS]
    torch.manual_seed(0)
    untrained = PlaceEncoder(memory.channels, memory.appearance), type(memory.closer.matcher)()
    return {
        "nothing": [memory],
        "place head: plain cosines": [with_parts(memory, compatibility=x) for x in cosines],
        "encoder and matcher: untrained": [with_parts(memory, encoder=untrained[0].eval(), matcher=untrained[1])],
        "gauge: least squares": [with_parts(memory, gauge=LeastSquares())],
        "gauge: the keyframe's pose": [with_parts(memory, gauge=None)],
    }


def found(families: dict[str, list[LearnedMemory]], pair: Pair, frames: int, count: int) -> dict[str, list[list[bool]]]:
    """For each member of each family, whether it finds itself from each start."""
    first, hits = visit_first(families["nothing"][0], pair.first), {}
    for name, family in families.items():
        visit, listed = replace(first, state=family[0].resume(first.state)), starts(pair.second, frames, count)
        trials = [[visit_again(x, visit, pair.second, start, frames, told=True) for start in listed] for x in family]
        hits[name] = [[x.found and x.joined_at is not None for x in member] for member in trials]
    return hits


def report_losses(report: Report, scores: dict[str, np.ndarray], measure: str, title: str) -> None:
    """What the best of each family ``[members, worlds]`` loses, against replacing nothing."""
    best = {name: members[members.mean(1).argmax()] for name, members in scores.items()}
    rows = [
        {"stand_in": name, measure: x.mean(), "loses": (best["nothing"] - x).mean()}
        | {"interval": mean_interval(best["nothing"] - x)}
        for name, x in best.items()
    ]
    report.finish(rows, list(rows[0]), title)


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--memory", default="learned-rgbd")
    parser.add_argument("--data", nargs=2, help="two recordings of one place; the intervals are then over the starts")
    parser.add_argument("--worlds", type=int, default=10, help="generated rooms, which the intervals are over (10)")
    parser.add_argument("--starts", type=int, default=16, help="in each second walk (16)")
    parser.add_argument("--frames", type=int, default=1, help="after each start (1)")
    parser.add_argument("--out", default="results/stand-ins")
    options = parser.parse_args(argv)
    report, memory = Report(options.out, vars(options)), load_memory(options.memory)
    assert isinstance(memory, LearnedMemory)
    pairs = [recorded_pair(SecondVisitSettings(data=options.data))] if options.data else []
    families, scores = stand_ins(memory), {}
    hits = [
        found(families, pair, options.frames, options.starts) for pair in pairs or generated_pairs(options.worlds, 0)
    ]
    for name in families:
        members = np.array([x[name] for x in hits], dtype=float)  # [worlds, members, starts]
        scores[name] = members[0] if options.data else members.mean(2).T
    report_losses(report, scores, "found", f"Share of starts found within {options.frames} frames")


if __name__ == "__main__":
    main()
