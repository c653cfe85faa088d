"""The kinds of warm-up stage. `Stage` says how to write one."""

from vin.training.revisit.stages.base import Feed, Stage
from vin.training.revisit.stages.blender import BlenderStage
from vin.training.revisit.stages.decoder import DecoderStage, RangesStage
from vin.training.revisit.stages.latents import LatentsStage
from vin.training.revisit.stages.match import MatchStage
from vin.training.revisit.stages.places import PlacesStage
from vin.training.revisit.stages.surface import SurfaceStage
from vin.training.revisit.stages.verifier import VerifierStage

STAGES: dict[str, type[Stage]] = {
    "walks": Stage,
    "surface": SurfaceStage,
    "match": MatchStage,
    "decoder": DecoderStage,
    "ranges": RangesStage,
    "blender": BlenderStage,
    "places": PlacesStage,
    "verifier": VerifierStage,
    "latents": LatentsStage,
}

__all__ = ["STAGES", "Feed", "Stage"]
