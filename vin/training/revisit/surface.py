"""Training a learned memory's surface head alone, on single frames whose true depth is known."""

from __future__ import annotations

from torch import Tensor

from vin.errors import InputError
from vin.memory import LearnedMemory
from vin.modules.surface import estimate_surface
from vin.modules.surface_head import surface_loss
from vin.training.revisit.data import RevisitData
from vin.training.revisit.module import RevisitExperiment, build_memory
from vin.training.revisit.questions import Batch
from vin.training.revisit.settings import SurfaceSettings


class SurfaceExperiment(RevisitExperiment):
    """A memory that has no surface head is given one."""

    model: LearnedMemory

    def __init__(self, data: RevisitData, settings: SurfaceSettings) -> None:
        source = next(iter(data.samplers))
        memory = build_memory(settings, data.example(source).episode)
        if not isinstance(memory, LearnedMemory):
            raise InputError(f"memory: got a {type(memory).__name__}; only a LearnedMemory has a surface head")
        if memory.surface is None:
            weights, memory = memory.state_dict(), type(memory)(**memory.settings | {"surface_widths": settings.widths})
            memory.load_state_dict(weights, strict=False)
        memory.requires_grad_(False).get_submodule("surface").requires_grad_(True)
        super().__init__(data, memory)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        assert self.model.surface is not None
        frames = batch.episode.frames().cleaned()
        camera = frames.depth_camera
        found = self.model.surface(estimate_surface(frames.depth, camera), frames.appearance, camera)
        return surface_loss(found, estimate_surface(batch.episode.depth.nan_to_num(0, 0), camera), camera)
