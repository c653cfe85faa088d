"""The memory interface, its loss, and the memories."""

from vin.memory.base import Memory, Step
from vin.memory.learned import LearnedMemory
from vin.memory.loading import load_memory, save_memory
from vin.memory.loss import RevisitLoss
from vin.memory.records import Context, Frames, Queries, View
from vin.memory.state import Contents, MemoryState
from vin.modules.table import Table

__all__ = [
    "Contents",
    "Context",
    "Frames",
    "LearnedMemory",
    "Memory",
    "MemoryState",
    "Queries",
    "RevisitLoss",
    "Step",
    "Table",
    "View",
    "load_memory",
    "save_memory",
]
