"""What the read's place head and its directional history earn, against hand-set stand-ins for each.

The score is `psnr_revisit` in generated rooms, at trusted poses. Each family of stand-ins is tuned on the very walks
that are scored.
"""

import argparse
import copy
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from stand_ins import report_losses
from torch import Tensor
from torch.nn.functional import normalize, pad

from vin.data.worlds import PictureWalk, fresh_rooms
from vin.exams.report import Report
from vin.exams.revisit import PictureTask, evaluate
from vin.geometry import PoseTW
from vin.memory import LearnedMemory, load_memory

_WEIGHTS = ((0.5, 2.5, 1.0, 1.0), (1.0, 1.0, 1.0, 1.0), (0.5, 4.0, 0.0, 0.0))  # overlap, closeness, direction, distance
_GAINS = (0.0, 0.5, 1.0)  # of the angles; 0 leaves no history at all


def nearest_angles(gain: float, keyframe_from_view: PoseTW, mask: Tensor, inverse_depth: Tensor) -> Tensor:
    """In place of `Retriever.directions`: each keyframe's and the view's angle to the nearest earlier keyframe."""
    spot = torch.eye(3)[2] / inverse_depth[:, None, None]
    rays, count = normalize(keyframe_from_view.inverse().t - spot, dim=-1), mask.shape[1]
    earlier = mask[:, None] & torch.ones(count, count, dtype=torch.bool).tril(-1)
    cosines = torch.stack([rays @ rays.mT, -rays[:, None, :, 2].expand(-1, count, -1)], -1)
    novelty = (1 - cosines.where(earlier[..., None], -1).amax(2)) / 2
    return pad(gain * (novelty + 1e-4).log() / 2, (0, 1)) * mask[..., None]


def with_angles(memory: LearnedMemory, gain: float) -> LearnedMemory:
    changed = copy.deepcopy(memory)
    changed.reader.retriever.directions = partial(nearest_angles, gain)
    return changed


def with_weighted_sum(memory: LearnedMemory, weights: tuple[float, ...]) -> LearnedMemory:
    changed = copy.deepcopy(memory)
    head = changed.reader.retriever.compatibility.heads[0]
    head.weights.copy_(torch.tensor(weights))
    head.out.weight.zero_()
    return changed


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--memory", default="learned-rgbd")
    parser.add_argument("--worlds", type=int, default=10, help="generated rooms, which the intervals are over (10)")
    parser.add_argument("--frames", type=int, default=300, help="of each walk (300)")
    parser.add_argument("--out", default="results/read-stand-ins")
    options = parser.parse_args(argv)
    report, memory = Report(options.out, vars(options)), load_memory(options.memory, trust_poses=True)
    assert isinstance(memory, LearnedMemory)
    task = PictureTask(fresh_rooms(options.worlds, 0, PictureWalk(options.frames, steps_per_lap=options.frames // 2)))
    task.limit_questions(12)
    families = {
        "nothing": [memory],
        "place head: a weighted sum": [with_weighted_sum(memory, x) for x in _WEIGHTS],
        "directional history: the nearest angle": [with_angles(memory, x) for x in _GAINS],
    }
    scores = {name: np.array([evaluate(x, task)[0].scores for x in family]) for name, family in families.items()}
    report_losses(report, scores, "psnr_revisit", "dB on revisited pixels")


if __name__ == "__main__":
    main()
