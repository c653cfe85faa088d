"""The kinds of warm-up stage. `Stage` says how to write one."""

from vin.training.revisit.stages.base import Feed, Stage
from vin.training.revisit.stages.blender import BlenderStage
from vin.training.revisit.stages.decoder import DecoderStage, RangesStage
from vin.training.revisit.stages.match import MatchStage
from vin.training.revisit.stages.surface import SurfaceStage

STAGES: dict[str, type[Stage]] = {
    "walks": Stage,
    "surface": SurfaceStage,
    "match": MatchStage,
    "decoder": DecoderStage,
    "ranges": RangesStage,
    "blender": BlenderStage,
}

__all__ = ["STAGES", "Feed", "Stage"]
