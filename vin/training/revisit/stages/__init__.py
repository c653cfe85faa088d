"""The kinds of warm-up stage. `Stage` says how to write one."""

from vin.training.revisit.stages.base import Feed, Stage
from vin.training.revisit.stages.blender import BlenderStage

STAGES: dict[str, type[Stage]] = {
    "walks": Stage,
    "blender": BlenderStage,
}

__all__ = ["STAGES", "Feed", "Stage"]
