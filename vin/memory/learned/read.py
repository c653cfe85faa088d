"""Read: the cells are splatted, the retrieved keyframes are warped, and one network blends them."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from vin.geometry import AngularCamera, Camera
from vin.memory.learned.blend import PictureBlender
from vin.memory.learned.candidates import cell_candidates, with_keyframes
from vin.memory.learned.consult import as_context, consult, warp_keyframes
from vin.memory.learned.cues import describe
from vin.memory.learned.fused import CellDecoder, Fused, facing, in_view, splat_cells
from vin.memory.learned.grids import Size, like, resize_depth, size_of, spans
from vin.memory.learned.light import Light
from vin.memory.learned.ranges import RangeBlender
from vin.memory.learned.retrieve import CUES, Retriever
from vin.memory.learned.scene import Questions, Scene
from vin.memory.learned.settings import ReadSettings
from vin.memory.learned.warp import Sight
from vin.memory.records import Context, View
from vin.modules.filters import resize
from vin.modules.table import Table


class SceneDecoder(nn.Module):
    """Answers questions in two steps, since a scene changes at each commit and a network is best run once a call."""

    tallies = False  # whether it needs the cells to tally their rays

    def over(self, reader: "Reader") -> "SceneDecoder":
        """What answers in place of the memory's ``reader``, whose parts it may draw on."""
        return self

    def render(self, scene: Scene, questions: Questions) -> dict[str, Tensor]:
        """Named tensors ``[B, Q, ...]``, whose other axes are the same for any scene."""
        raise NotImplementedError

    def forward(self, drawn: dict[str, Tensor], camera: Camera) -> View:
        """The views, from what `render` gave for all the questions of a call."""
        raise NotImplementedError


class Reader(SceneDecoder):
    """Without a blender the fused candidate is the answer, and keyframes serve only as context."""

    def __init__(self, settings: ReadSettings) -> None:
        super().__init__()
        self.channels, self.is_colour, self.learned = settings.channels, settings.appearance == "rgb", settings.features
        self.measured_at, self.softness, self.views = settings.measured_at, settings.softness, settings.views
        self.appearance = settings.appearance
        self.fused = CellDecoder(settings) if settings.decoder_widths else None
        self.retriever, self.blend = Retriever().requires_grad_(bool(settings.blender_widths)), None
        self.ranges = RangeBlender(settings.blender_widths) if settings.blender_widths and not self.channels else None
        if settings.blender_widths and self.channels:
            self.blend = self._blender(settings)

    def _blender(self, settings: ReadSettings) -> nn.Module:
        return PictureBlender(self.channels, self.learned, settings.appearance, settings.blender_widths)

    def render(self, scene: Scene, questions: Questions) -> dict[str, Tensor]:
        drawn: dict[str, Tensor] = {}
        cells = _in_view(scene, questions)
        if self.fused is not None:
            drawn = self.fused.render(cells, questions.knows(cells), questions.map_from_target, questions.camera)
        if self.blend is None:
            return drawn if self.ranges is None else drawn | self._range_candidates(cells, scene, questions)
        fused = self._splat(cells, scene, questions)
        features, _, coverage = (x.flatten(0, 1) for x in fused)
        appearance = features[:, : self.channels]
        if self.fused is not None:
            appearance = self.fused(drawn, _wraps(questions.camera)).appearance.flatten(0, 1)
        drawn, sight = self._candidates(scene, questions, fused, appearance)
        learned, grid = features[:, -self.learned :] * coverage, size_of(sight.visible)
        appearance, coverage, learned = (resize(x, grid) for x in (appearance, coverage, learned))
        confirmed = sight.confirmed * sight.measured
        if "confidence" in scene.keyframes.pages[0]:  # found depth is sure only if the keyframes are on average
            coverage = confirmed.sum(1) / sight.visible.sum(1).clamp_min(0.3)
        else:
            coverage = coverage.maximum(confirmed.amax(1))
        drawn |= {"fused": appearance, "features": features, "learned": learned, "coverage": coverage[:, 0]}
        return {name: x.unflatten(0, questions.time.shape) for name, x in drawn.items()}

    def forward(self, drawn: dict[str, Tensor], camera: Camera) -> View:
        if self.blend is None:
            assert self.fused is not None
            view = self.fused(drawn, _wraps(camera))
            return view if self.ranges is None else self.ranges.blend(view, drawn, _wraps(camera))
        size, parts = (camera.height, camera.width), spans(drawn["depth"], size_of(drawn["visible"]))
        views = [self._blended({name: x[:, span] for name, x in drawn.items()}, size) for span in parts]
        return views[0] if len(views) == 1 else views[0].map(lambda *x: torch.cat(x, 1), *views[1:])

    def _blended(self, drawn: dict[str, Tensor], size: Size) -> View:
        assert self.blend is not None
        shape = drawn["depth"].shape[:2]
        drawn = {name: x.flatten(0, 1) for name, x in drawn.items()}
        features = drawn.pop("features")
        appearance, uncertainty = self.blend(drawn, drawn["log_prob"])
        appearance = resize(appearance, size, "bicubic" if self.is_colour else "bilinear")
        coverage = resize(drawn["coverage"], size)
        view = View(
            appearance.clamp(0, 1) if self.is_colour and not self.training else appearance,
            resize_depth(drawn["depth"], size),
            coverage,
            resize(uncertainty, size),
            resize(features, size) * coverage[:, None],
        )
        return view.map(lambda x: x.unflatten(0, shape))

    def context(self, scene: Scene, questions: Questions, count: int, drawn: dict[str, Tensor]) -> Context:
        """The ``count`` keyframes that show each view best, warped into it. `render` may have ``drawn`` enough."""
        if count <= self.views and "kriged" in drawn:
            found = {name: x.flatten(0, 1) for name, x in drawn.items()}
        else:
            fused = self._splat(_in_view(scene, questions), scene, questions)
            consulted = consult(self.retriever, scene, questions, fused, max(count, self.views))
            _, found = warp_keyframes(consulted, fused, questions.size, self.appearance)
        return as_context(self.retriever, found, questions, count, self.is_colour)

    def _candidates(
        self, scene: Scene, questions: Questions, fused: Fused, appearance: Tensor
    ) -> tuple[dict[str, Tensor], Sight]:
        """What the blender needs of the keyframes, given the cells' ``appearance``."""
        consulted = consult(self.retriever, scene, questions, fused, self.views)
        warps, found = warp_keyframes(consulted, fused, questions.size, self.appearance)
        appearance, coverage = (resize(x, size_of(warps.weight)) for x in (appearance, fused.coverage.flatten(0, 1)))
        light = Light.of(scene.light.repeat_interleave(questions.time.shape[1], 0))
        return found | describe(warps, appearance, coverage, light, self.is_colour), warps.sight

    def _range_candidates(self, cells: Table, scene: Scene, questions: Questions) -> dict[str, Tensor]:
        assert self.fused is not None
        target, camera, _ = questions
        near = cell_candidates(cells, questions.knows(cells) & facing(cells, target), target, camera, self.fused.lmax)
        found = consult(self.retriever, scene, questions, self._splat(cells, scene, questions), self.views)
        sources = replace(found.sources, view_camera=found.sources.view_camera.resized(camera.width, camera.height))
        both = with_keyframes(near.flatten(0, 1), sources, found.log_prob[:, :-1], found.cues[..., :CUES])
        return {name: x.unflatten(0, target.shape) for name, x in zip(("cells", "keyframes"), both, strict=True)}

    def _splat(self, cells: Table, scene: Scene, questions: Questions) -> Fused:
        height, width = like(questions.size, (scene.camera.height, scene.camera.width))
        camera, known = questions.camera.resized(width, height), questions.knows(cells)
        return splat_cells(cells, known, self.measured_at, questions.map_from_target, camera, self.softness)


def _in_view(scene: Scene, questions: Questions) -> Table:
    return scene.cells.keep(in_view(scene.cells, questions.map_from_target, questions.camera)).compact(1)


def _wraps(camera: Camera) -> bool:
    return isinstance(camera, AngularCamera) and camera.wraps
