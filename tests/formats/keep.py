"""Add a folder that every later release must open: `python tests/formats/keep.py NAME MEMORY yard|rooms|floor-plan`.

It holds the memory, its state part of the way through a walk, and the rest of that walk with the answers to it.
"""

import sys
from pathlib import Path

import torch

from vin.data.worlds import LaserRanges, PictureWalk, YardWalk, floor_plans, fresh_rooms, fresh_yards
from vin.memory import Queries, load_memory, save_memory


@torch.no_grad()
def keep(name, memory, world):
    if world == "yard":
        walk, cut = fresh_yards(1, 0, YardWalk(steps_per_lap=30), stream="validation"), 37
    elif world == "floor-plan":
        walk, cut = floor_plans(1, 0, LaserRanges(frames=16, beams=40, step=(0.2, 0.2)), stream="validation"), 9
    else:
        walk, cut = fresh_rooms(1, 0, PictureWalk(frames=9, width=8, height=6), stream="validation"), 3
    after = torch.tensor([[-1, 1]])
    motion = walk.queries(cut + after, cut + after + 3).current_from_target
    state, rest = memory.observe(None, walk[:, :cut].frames()), walk[:, cut : cut + 2].frames()
    view = memory(rest, Queries(after, motion), state).view

    folder = Path(__file__).with_name(name)
    folder.mkdir()
    save_memory(memory, folder / "memory.pt")
    state.save(folder / "state.pt")
    tensors = {"appearance": rest.appearance, "depth": rest.depth, "poses": rest.odom_from_camera.tensor()}
    tensors |= {"after": after, "motion": motion.tensor(), "answers": view.appearance, "ranges": view.depth}
    torch.save({name: x.clone() for name, x in tensors.items()}, folder / "rest.pt")


if __name__ == "__main__":
    keep(sys.argv[1], load_memory(sys.argv[2]), sys.argv[3])
