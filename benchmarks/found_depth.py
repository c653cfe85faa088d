"""The depth that a memory finds from colour and poses, against the sensor's, which it is not given.

    python benchmarks/found_depth.py --data walk.npz --out results/found-depth

Frames are withheld as in the recall exam. ``keyframes`` scores `LearnedMemory.depths`, and ``views`` the depth and
coverage of the answers for the withheld frames. Shares are of the pixels that the sensor measured.
"""

import argparse
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vin.data import Episode, ReadOptions, open_recordings
from vin.exams.report import Report
from vin.geometry import PoseTW
from vin.memory import LearnedMemory, load_memory
from vin.memory.learned.depth import SURE
from vin.memory.learned.grids import resize_depth, size_of

TOLERANCE = 0.1


def score(depth: Tensor, confidence: Tensor, measured: Tensor) -> dict[str, float]:
    measured = resize_depth(measured, size_of(depth))
    right, sure = ((depth - measured).abs() < TOLERANCE * measured)[measured > 0], confidence[measured > 0] >= SURE
    shares = {"sure": sure, "right_if_sure": right[sure], "right": right}
    return {name: float(x.float().mean()) for name, x in shares.items()}


@torch.no_grad()
def measure(memory: LearnedMemory, walk: Episode) -> list[dict[str, Any]]:
    poses, withheld = walk.world_from_camera, torch.arange(walk.length) % 8 == 4
    frames = replace(walk, odom_from_camera=poses, has_depth=False).frames()[:, ~withheld]
    start, state = time.process_time(), memory.observe(None, frames)
    ms = 1e3 * (time.process_time() - start) / frames.mask.shape[1]
    found = memory.depths(state)
    motions = (state.pose[:, None].inverse() @ poses[:, withheld]).tensor().split(8, 1)
    first, *others = (memory.predict(state, PoseTW(motion)) for motion in motions)
    views = first.map(lambda *parts: torch.cat(parts, 1)[0], *others)
    assert views.depth is not None and views.coverage is not None
    kept = score(found.depth[0], found.confidence[0], walk.depth[0, ~withheld][found.frame[0]])
    asked = score(views.depth, views.coverage, walk.depth[0, withheld])
    return [{"of": "keyframes", **kept, "ms_a_frame": ms}, {"of": "views", **asked, "ms_a_frame": None}]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, nargs="+", help="RGB-D recordings with reference poses")
    parser.add_argument("--memory", default="learned-rgbd")
    parser.add_argument("--max_width", type=int, default=128, help="wider pictures are reduced to this (128)")
    parser.add_argument("--out", default="results/found-depth")
    options = parser.parse_args(argv)
    report, memory, rows = Report(options.out, vars(options)), load_memory(options.memory), []
    if not isinstance(memory, LearnedMemory):
        parser.error(f"--memory: {options.memory} is no LearnedMemory")
    torch.set_num_threads(1)
    for path in options.data:
        for recording in open_recordings(path, ReadOptions(max_width=options.max_width)):
            recording.require("this benchmark", depth=True)
            rows += [{"recording": recording.path.name, **row} for row in measure(memory, recording.read())]
    report.finish(rows, title=f"Found depth; right means within {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
