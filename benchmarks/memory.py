"""What a memory costs in use, beside a hand-written one in the same run.

stream: frames a second of one stream of strips, and one of laser scans 10 cm apart, both with drifting odometry.
long:   the cost of a frame, and the size of the state, when the walk over the same ground is ten times as long.
read:   the cost of a read after 5,000 frames in a maze, against after 500.
exam:   the peak memory of `vin eval revisit` for one memory, without lpips, on 2,000 frames of 640 x 480.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from measuring import Meter
from stored_walks import room_walk, write_frame_folder

from vin.data import Episode, worlds
from vin.errors import InputError
from vin.exams.report import Report, print_table
from vin.exams.revisit.methods import load_methods
from vin.memory import Frames, Memory, MemoryState

PIECE = 64  # frames in a call
LONGER = 10
Rows = Iterator[dict[str, Any]]


class Fed(NamedTuple):
    seconds: float
    state: MemoryState


def strips(scale: float, times: int = 1) -> Episode:
    """Two laps of a yard, ``times`` over."""
    walk = worlds.YardWalk(laps=2 * times, steps_per_lap=max(round(240 * scale), 8), noise=4)
    return worlds.fresh_yards(1, 0, walk, stream="validation")


def scans(scale: float, times: int = 1) -> Episode:
    """Two laps of an office floor at 0.5 to 1 m/s and 5 to 10 Hz, ``times`` over."""
    frames, laps = times * max(round(800 * scale), 16), 2.0 * times
    ranges = worlds.LaserRanges(frames, step=(0.1, 0.1), laps=(laps, laps), noise=(1, 1), exact_odometry_share=0)
    return worlds.floor_plans(1, 0, ranges, stream="validation")


def memories(names: Sequence[str], meter: Meter) -> Iterator[tuple[str, Memory]]:
    return ((one.name, one.memory) for one in load_methods(names, False, torch.device(meter.device)))


def feed(
    memory: Memory, frames: Frames, piece: int, state: MemoryState | None = None, read: bool = False, pose: bool = False
) -> MemoryState:
    """Hand over ``frames``, ``piece`` in a call, and after each perhaps ``read`` one view or ask for the ``pose``."""
    stay = frames.odom_from_camera[:, 0].inverse() @ frames.odom_from_camera[:, 0]
    for start in range(0, frames.mask.shape[1], piece):
        state = memory.observe(state, frames[:, start : start + piece])
        if read:
            memory.predict(state, stay)
        if pose:
            state.pose.tensor()
    assert state is not None
    return state


def feed_until(memory: Memory, frames: Frames, stops: Sequence[int], meter: Meter) -> list[Fed]:
    """The time taken from each of ``stops`` to the next, and the state there."""
    feed(memory, frames[:, :PIECE], PIECE, read=True)  # the first call imports and compiles
    fed: list[Fed] = []
    for start, stop in zip([0, *stops], stops, strict=False):
        state = fed[-1].state if fed else None
        fed.append(Fed(*meter.timed(partial(feed, memory, frames[:, start:stop], PIECE, state))))
    return fed


def stream(options: argparse.Namespace, meter: Meter) -> Rows:
    ways: dict[str, dict[str, Any]] = {
        f"{PIECE} a call": {"piece": PIECE},
        "one a call": {"piece": 1},
        "and its pose": {"piece": 1, "pose": True},
        "and a read": {"piece": 1, "read": True},
    }
    for sensor, names in ((strips, options.strips), (scans, options.scans)):
        frames = sensor(options.scale).frames().to(meter.device)
        for name, memory in memories(names, meter):
            feed(memory, frames[:, :PIECE], PIECE, read=True)
            works = {way: partial(feed, memory, frames, **how) for way, how in ways.items()}
            rates = {way: frames.mask.shape[1] / meter.timed(work)[0] for way, work in works.items()}
            yield {"sensor": sensor.__name__, "memory": name, "frames": frames.mask.shape[1], **rates}


def long(options: argparse.Namespace, meter: Meter) -> Rows:
    for sensor, names in ((strips, options.strips), (scans, options.scans)):
        frames = sensor(options.scale, LONGER).frames().to(meter.device)
        short = frames.mask.shape[1] // LONGER
        for name, memory in memories(names, meter):
            fed = feed_until(memory, frames, range(short, LONGER * short + 1, short), meter)
            costs = [1000 * stretch.seconds / short for stretch in fed]
            yield {
                "sensor": sensor.__name__,
                "memory": name,
                "frames": [short, LONGER * short],
                "ms a frame": [costs[0], statistics.fmean(costs)],
                "growth": statistics.fmean(costs) / costs[0],
                "in the last tenth": costs[-1] / costs[0],
                **_sizes(fed[0].state, fed[-1].state),
            }


def read(options: argparse.Namespace, meter: Meter) -> Rows:
    short, walk = (
        max(round(500 * options.scale), 10),
        partial(worlds.PictureWalk, steps_per_lap=max(round(240 * options.scale), 20)),
    )
    episode = worlds.fresh_mazes(1, 0, walk(LONGER * short), stream="validation", device=meter.device)
    poses = episode.odom_from_camera
    for name, memory in memories(options.pictures, meter):
        states = [fed.state for fed in feed_until(memory, episode.frames(), [short, LONGER * short], meter)]
        times: tuple[list[float], list[float]] = [], []
        # Both states are asked for the same views, in turn, so that a slow spell meets both.
        for target in range(0, short, max(short // 25, 1)):
            for state, last, spans in zip(states, (short - 1, -1), times, strict=True):
                motion = poses[:, last].inverse() @ poses[:, target]
                spans.append(1000 * meter.timed(partial(memory.predict, state, motion))[0])
        early, late = map(statistics.median, times)
        row = {"memory": name, "frames": [short, LONGER * short], "ms a read": [early, late], "growth": late / early}
        yield row | _sizes(*states)


def exam(options: argparse.Namespace, meter: Meter) -> Rows:
    frames = max(round(2000 * options.scale), 40)
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as out:
        write_frame_folder(Path(data), room_walk(frames, 160, 120), zoom=4)
        for name in options.pictures:
            command = "eval", "revisit", "--data", data, "--memory", name, "--device", meter.device, "--out", out
            cost = meter.command((*command, "--no_controls", "--no_rivals", "--no_lpips"))
            yield {"memory": name, "frames": frames, "seconds": cost.seconds, "peak GB": cost.megabytes / 1000}


def _sizes(early: MemoryState, late: MemoryState) -> dict[str, Any]:
    numbers = [int(early.numbers()), int(late.numbers())]
    return {"numbers": numbers, "their growth": numbers[1] / max(numbers[0], 1)}


PARTS = {
    "stream": (stream, "Frames a second (target: 100 on 2 cores)"),
    "long": (long, "A walk ten times as long (target: a frame costs at most 1.5 times as much)"),
    "read": (read, "Reads of 64 x 64 in one maze (target: at most 1.5 times as much)"),
    "exam": (exam, "Examining frames of 640 x 480 (target: 2,000 in under 8 GB)"),
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    named = {"strips": "learned-yard map-closure", "scans": "learned-laser occupancy", "pictures": "learned-rgbd map"}
    for sensor, names in named.items():
        parser.add_argument(f"--{sensor}", nargs="*", default=names.split(), metavar="MEMORY", help=f"({names})")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the length of every walk (1)")
    parser.add_argument("--out", help="a folder for results.json")
    Meter.add_options(parser)
    options = parser.parse_args(argv)
    meter = Meter(options.device, options.cpu_time)
    try:
        report, kept = options.out and Report(options.out, vars(options)), []
        for name in options.parts:
            part, title = PARTS[name]
            with torch.no_grad():
                rows = list(part(options, meter))
            print_table(rows, [column for row in rows for column in row], f"{title}; {meter}")
            kept += [{"part": name} | row for row in rows]
        if report:
            report.write(kept)
    except InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
