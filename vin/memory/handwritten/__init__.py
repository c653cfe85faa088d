"""Memories with nothing learned: the baselines of the exams."""

from vin.memory.handwritten.base import HandWrittenMemory, NoMemory
from vin.memory.handwritten.cell_map import MapMemory
from vin.memory.handwritten.closure import ClosureMemory
from vin.memory.handwritten.frame_stores import CloudMemory, KeyframeMemory, WindowMemory
from vin.memory.handwritten.occupancy import OccupancyMemory
from vin.memory.handwritten.sweep import SweepMemory
from vin.memory.handwritten.track import TrackMemory
from vin.memory.handwritten.warp import WarpMemory

HANDWRITTEN: dict[str, type[HandWrittenMemory]] = {
    "none": NoMemory,
    "window": WindowMemory,
    "keyframes": KeyframeMemory,
    "cloud": CloudMemory,
    "map": MapMemory,
    "map-closure": ClosureMemory,
    "occupancy": OccupancyMemory,
    "warp": WarpMemory,
    "sweep": SweepMemory,
    "track": TrackMemory,
}

__all__ = [
    "HANDWRITTEN",
    "ClosureMemory",
    "CloudMemory",
    "HandWrittenMemory",
    "KeyframeMemory",
    "MapMemory",
    "NoMemory",
    "OccupancyMemory",
    "SweepMemory",
    "TrackMemory",
    "WarpMemory",
    "WindowMemory",
]
