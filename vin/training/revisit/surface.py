"""Training a learned memory's surface head alone, on single frames whose true depth is known."""

from __future__ import annotations

from torch import Tensor

from vin.memory import LearnedMemory
from vin.modules.surface import estimate_surface
from vin.modules.surface_head import surface_loss
from vin.training.revisit.data import RevisitData
from vin.training.revisit.module import RevisitExperiment, build_part
from vin.training.revisit.questions import Batch
from vin.training.revisit.settings import SurfaceSettings


class SurfaceExperiment(RevisitExperiment):
    model: LearnedMemory

    def __init__(self, data: RevisitData, settings: SurfaceSettings) -> None:
        super().__init__(data, build_part(data, "surface", surface_widths=settings.surface_widths))

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        assert self.model.surface is not None
        frames = batch.episode.frames().cleaned()
        camera = frames.depth_camera
        found = self.model.surface(estimate_surface(frames.depth, camera), frames.appearance, camera)
        return surface_loss(found, estimate_surface(batch.episode.depth.nan_to_num(0, 0), camera), camera)
