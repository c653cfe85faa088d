"""Frames a second of each generated world, beside Memory Maze's simulator where that is installed."""

import argparse
import importlib.util
from collections.abc import Callable
from functools import partial

import torch
from measuring import Meter

from vin.data import Episode, worlds
from vin.data.memory_maze import record_memory_maze


def frames_per_second(make: Callable[[int], Episode], seeds: int, meter: Meter) -> float:
    seconds, frames = meter.timed(lambda: sum(make(seed).depth.shape[:2].numel() for seed in range(seeds)))
    return frames / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worlds", type=int, default=4, help="in one call")
    Meter.add_options(parser)
    args = parser.parse_args()
    meter = Meter(args.device, args.cpu_time)

    peer = None
    if importlib.util.find_spec("memory_maze"):
        record_memory_maze(steps=2)
        peer = frames_per_second(record_memory_maze, 1, meter)
        print(f"{'Memory Maze':16}{peer:10,.0f} frames/s")
    for name in "fresh_yards", "training_yards", "floor_plans", "fresh_mazes", "fresh_rooms", "training_rooms":
        make = partial(getattr(worlds, name), args.worlds, stream="validation", device=torch.device(args.device))
        is_picture = make(99).kind == "rgb"
        rate = frames_per_second(make, 2 if is_picture else 8, meter)
        print(f"{name:16}{rate:10,.0f} frames/s" + (f", {rate / peer:.0f}x Memory Maze" if peer and is_picture else ""))


if __name__ == "__main__":
    main()
