"""The surface head learns alone, on single frames whose true depth is known."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from vin.errors import InputError
from vin.memory import LearnedMemory, Memory
from vin.modules.surface import estimate_surface
from vin.modules.surface_head import surface_loss
from vin.training.revisit.stages.base import Feed, Stage


@dataclass(kw_only=True)
class SurfaceStage(Stage):
    """Its targets are the depth, normals and curvature of the true depth, so the sources must add the noise."""

    trains = ("surface.*",)

    def check(self, memory: Memory) -> None:
        if not isinstance(memory, LearnedMemory) or memory.surface is None:
            raise InputError("it needs a LearnedMemory with surface_widths")

    def losses(self, memory: Memory, feed: Feed, step: int) -> dict[str, Tensor]:
        assert isinstance(memory, LearnedMemory) and memory.surface is not None
        episode = feed.batch(step).episode
        frames = episode.frames().cleaned()
        camera = frames.depth_camera
        found = memory.surface(estimate_surface(frames.depth, camera), frames.appearance, camera)
        return surface_loss(found, estimate_surface(episode.depth.nan_to_num(0, 0), camera), camera)
