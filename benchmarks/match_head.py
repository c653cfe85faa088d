"""The pose error of a laser memory on generated floor plans, with its match head and with constants in its place.

The error is that of the motion over 20 scans, with a radian counted as 3 m: the geometric mean of each walk's median.
"""

import argparse
import itertools
from collections.abc import Sequence

import torch

from vin.data import Episode
from vin.data.worlds import LaserRanges, floor_plans
from vin.exams.report import print_table
from vin.geometry import rigid
from vin.memory import Memory, load_memory
from vin.memory.learned.search import extent

_SPAN = 20
_WALKS = {"360 beams": (360, (0.1, 0.25)), "180 beams": (180, (0.3, 0.9))}
_TRUSTS, _TOLERANCES = (-0.5, 0.5), (-0.5, 0.5)  # logs of the factors on the hand-set ones


@torch.no_grad()
def millimetres(memory: Memory, walk: Episode) -> float:
    paths = memory(walk.frames()).poses, walk.world_from_camera
    found, true = ((path[:, :-_SPAN].inverse() @ path[:, _SPAN:]).matrix() for path in paths)
    return 1000 * float(extent(rigid.between(true, found)).median(1).values.log().mean().exp())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--memory", default="learned-laser")
    parser.add_argument("--worlds", type=int, default=12, help="of each kind (12)")
    parser.add_argument("--frames", type=int, default=300, help="in a walk (300)")
    options = parser.parse_args(argv)
    walks = {}
    for name, (beams, step) in _WALKS.items():
        ranges = LaserRanges(frames=options.frames, step=step, beams=beams, chairs=(0, 16), exact_odometry_share=0)
        walks[name] = floor_plans(options.worlds, 1, ranges, stream="validation")
    memories = {"network": load_memory(options.memory)}
    constant = [*memories["network"].settings["constant_heads"], "match"]
    for pair in itertools.product(_TRUSTS, _TOLERANCES):
        memories[f"constant {pair}"] = memory = load_memory(options.memory, constant_heads=constant)
        memory.get_parameter("tracker.matcher.information.constant").data = torch.tensor(pair)
    rows = [
        {"head": head} | {name: millimetres(memory, walk) for name, walk in walks.items()}
        for head, memory in memories.items()
    ]
    print_table(rows, list(rows[0]), "Pose error in millimetres")


if __name__ == "__main__":
    main()
