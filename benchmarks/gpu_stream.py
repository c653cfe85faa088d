"""Track a stream of generated RGB-D frames whose odometry drifts, and then read views from its map.

The frames are on the device before the clock starts, and each call's poses are fetched. A first pass, which is not
timed, compiles the kernels.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from statistics import median

import torch
from measuring import Meter

from vin.data.worlds import PictureWalk, fresh_rooms
from vin.exams.report import Report, print_table
from vin.exams.revisit import path_error
from vin.memory import Frames, Memory, MemoryState, load_memory


def stream(memory: Memory, frames: Frames, at_once: int) -> tuple[torch.Tensor, MemoryState]:
    state, positions = None, []
    for start in range(0, frames.mask.shape[1], at_once):
        step = memory(frames[:, start : start + at_once], None, state)
        state = step.state
        positions.append(step.poses.t.cpu())
    return torch.cat(positions, 1), step.state


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", default="learned-rgbd")
    parser.add_argument("--size", type=int, nargs=2, default=[640, 480], metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--frames", type=int, default=96)
    parser.add_argument("--at_once", type=int, nargs="+", default=[32, 1], help="frames a call (32 1)")
    parser.add_argument("--reads", type=int, default=16)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", metavar="DIR", help="for results.json")
    options = parser.parse_args(argv)
    report, meter = Report(options.out, vars(options)) if options.out else None, Meter(options.device)
    walk = PictureWalk(options.frames, *options.size, noise=1)
    episode = fresh_rooms(1, 0, walk, stream="validation", device=options.device)
    memory, frames, truth = load_memory(options.memory).to(options.device), episode.frames(), episode.world_from_camera
    asked = torch.linspace(0, options.frames - 1, options.reads + 1).long().tolist()
    motions, rows = [truth[:, -1:].inverse() @ truth[:, frame, None] for frame in asked], []
    for at_once in options.at_once:
        stream(memory, frames[:, : max(at_once, options.frames // 4)], at_once)
        seconds, (positions, state) = meter.timed(partial(stream, memory, frames, at_once))
        _, *reads = (meter.timed(partial(memory.predict, state, motion))[0] for motion in motions)
        error = float(path_error(positions, truth.t.cpu()))
        speeds = {"frames a second": options.frames / seconds, "read ms": 1e3 * median(reads)}
        rows.append({"frames a call": at_once, **speeds, "path error cm": 100 * error})
    size = "{} x {}".format(*options.size)
    print_table(rows, title=f"{size} on {meter} (goals on an H100 at 640 x 480: 100 frames a second, and 10 ms)")
    if report:
        report.write(rows, device=str(meter))


if __name__ == "__main__":
    main()
