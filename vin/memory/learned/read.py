"""Read: the cells are splatted, the retrieved keyframes are warped, and one network blends them."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vin.geometry import AngularCamera, Camera, PinholeCamera, PoseTW
from vin.memory.learned.blend import PictureBlender
from vin.memory.learned.candidates import cell_candidates, with_keyframes
from vin.memory.learned.change import freshness
from vin.memory.learned.cues import Warps, describe, guides
from vin.memory.learned.fused import CellDecoder, Fused, facing, in_view, splat_cells
from vin.memory.learned.grids import Size, like, resize_depth, size_of, working_size
from vin.memory.learned.keyframes import Keyframes, cameras_of, depth_of
from vin.memory.learned.kriging import blend_prior, krige
from vin.memory.learned.light import Light
from vin.memory.learned.proxy import proxy_depth
from vin.memory.learned.ranges import RangeBlender
from vin.memory.learned.register import register
from vin.memory.learned.retrieve import CUES, Retriever
from vin.memory.learned.settings import ReadSettings
from vin.memory.learned.warp import Sight, Sources
from vin.memory.records import Context, View
from vin.modules.filters import resize, sample
from vin.modules.table import Table, align, take_rows


class Scene(NamedTuple):
    """All that a read may draw on, in the map's frame. The pending frames follow the committed rows of both tables.

    Each row's ``birth`` is the time from which a question may use it.
    """

    cells: Table
    keyframes: Keyframes
    camera: Camera  # of the kind that took the keyframes, on the grid of their intrinsics
    light: Tensor  # see `light`


class Questions(NamedTuple):
    """Views ``[B, Q]`` of a scene."""

    map_from_target: PoseTW
    camera: Camera
    time: Tensor

    def knows(self, rows: Table) -> Tensor:
        """The rows ``[B, Q, N]`` that each may use."""
        return rows.mask[:, None] & (rows["birth"][:, None] <= self.time[..., None])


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


class _Consulted(NamedTuple):
    """The keyframes of views whose two batch axes are flattened."""

    rows: Table
    sources: Sources
    cues: Tensor
    log_prob: Tensor


class Reader(SceneDecoder):
    """Without a blender the fused candidate is the answer, and keyframes serve only as context."""

    def __init__(self, settings: ReadSettings) -> None:
        super().__init__()
        self.channels, self.is_colour, self.learned = settings.channels, settings.appearance == "rgb", settings.features
        self.measured_at, self.softness, self.views = settings.measured_at, settings.softness, settings.views
        self.is_labels = settings.appearance == "labels"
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
        shape, size = drawn["depth"].shape[:2], (camera.height, camera.width)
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
            _, found = self._warp(scene, questions, fused, max(count, self.views))
        names = "pictures", "position", "visible", "frame", "from_view", "retrieval", "retrieved"
        warped, position, visible, frame, from_view, cues, exists = (found[name][:, :count] for name in names)
        size, log_prob = _size(questions.camera), self.retriever(cues, exists)[:, :-1]
        inside = (resize(position, size, "linear").abs().amax(2, keepdim=True) <= 1) & align(exists, warped)
        warped = resize(warped, size, "bicubic").clamp(0, 1) if self.is_colour else resize(warped, size)
        poses = PoseTW(from_view).inverse().where(exists)
        context = Context(frame.where(exists, -1), poses, warped * inside, resize(visible, size), log_prob)
        order = log_prob.argsort(dim=1, descending=True, stable=True)
        return context.map(lambda x: take_rows(x, order).unflatten(0, questions.time.shape))

    def _candidates(
        self, scene: Scene, questions: Questions, fused: Fused, appearance: Tensor
    ) -> tuple[dict[str, Tensor], Sight]:
        """What the blender needs of the keyframes, given the cells' ``appearance``."""
        warps, found = self._warp(scene, questions, fused, self.views)
        appearance, coverage = (resize(x, size_of(warps.weight)) for x in (appearance, fused.coverage.flatten(0, 1)))
        light = Light.of(scene.light.repeat_interleave(questions.time.shape[1], 0))
        return found | describe(warps, appearance, coverage, light, self.is_colour), warps.sight

    def _warp(self, scene: Scene, questions: Questions, fused: Fused, count: int) -> tuple[Warps, dict[str, Tensor]]:
        """With what a blender and a context need of the warps, by name."""
        rows, sources, cues, log_prob = self._consult(scene, questions, fused, count)
        _, cells, coverage = (x.flatten(0, 1) for x in fused)
        inverse_depth = proxy_depth(sources, log_prob.detach().exp(), cells, coverage)
        landing, pictures = sources.land(inverse_depth), rows["picture"]
        sight = sources.sight(landing, inverse_depth)
        with torch.no_grad():
            kriged = krige(sources.from_view, rows.mask, inverse_depth.mean((1, 2, 3, 4)))
            weight = align(blend_prior(log_prob, kriged)[:, :-1].exp(), sight.visible) * sight.visible
            weight = weight / weight.sum(1, keepdim=True).clamp_min(1e-20)
            grey = pictures if self.is_colour else guides(pictures, False)
            grey = resize(grey.mean(2, keepdim=True), size_of(sources.depth))
            shift = register(sources, grey, weight, inverse_depth, landing.position)
        position = landing.position + shift
        fine = resize(position, like(_size(questions.camera), size_of(pictures)), "linear")
        pictures = sample(pictures, fine, "bilinear" if self.is_labels else "bicubic")
        found = {"pictures": pictures, "position": position, "visible": sight.visible[:, :, 0], "kriged": kriged}
        found |= {"retrieval": cues, "retrieved": rows.mask, "log_prob": log_prob, "frame": rows["frame"]}
        # Registering makes the pictures agree, but would take the depth further from the truth.
        found |= {"from_view": sources.from_view.tensor(), "depth": 1 / inverse_depth[:, 0, 0]}
        return Warps(pictures, position, shift, sight, weight, inverse_depth), found

    def _range_candidates(self, cells: Table, scene: Scene, questions: Questions) -> dict[str, Tensor]:
        assert self.fused is not None
        target, camera, _ = questions
        near = cell_candidates(cells, questions.knows(cells) & facing(cells, target), target, camera, self.fused.lmax)
        found = self._consult(scene, questions, self._splat(cells, scene, questions), self.views)
        sources = replace(found.sources, view_camera=found.sources.view_camera.resized(camera.width, camera.height))
        both = with_keyframes(near.flatten(0, 1), sources, found.log_prob[:, :-1], found.cues[..., :CUES])
        return {name: x.unflatten(0, target.shape) for name, x in zip(("cells", "keyframes"), both, strict=True)}

    def _splat(self, cells: Table, scene: Scene, questions: Questions) -> Fused:
        height, width = like(_size(questions.camera), _size(scene.camera))
        camera, known = questions.camera.resized(width, height), questions.knows(cells)
        return splat_cells(cells, known, self.measured_at, questions.map_from_target, camera, self.softness)

    def _consult(self, scene: Scene, questions: Questions, fused: Fused, count: int) -> _Consulted:
        table, camera = scene.keyframes.table, questions.camera
        from_view = PoseTW(table["pose"]).inverse()[:, None] @ questions.map_from_target[:, :, None]
        known, inverse_depth = questions.knows(table), fused.inverse_depth[:, :, 0]
        retrieved = self.retriever.choose(table, known, from_view, scene.camera, inverse_depth, camera, count)
        # What fills an unused slot must not depend on the frames that a question may not know.
        rows = scene.keyframes.take(retrieved.row, *(name for name in scene.keyframes.pages[0] if name != "grey")).keep(
            retrieved.mask
        )
        rows = rows.map(lambda x: x.where(align(retrieved.mask, x), x.new_zeros(())).flatten(0, 1))
        from_view = PoseTW(from_view.tensor().take_along_dim(retrieved.row[..., None], 2)).where(retrieved.mask)
        from_view, cues = from_view.reshape(-1, count), (retrieved.cues * retrieved.mask[..., None]).flatten(0, 1)
        directions = self.retriever.directions(from_view, rows.mask, inverse_depth.mean((2, 3)).flatten())
        cues = torch.cat([cues, directions], -1)

        height, width = like(_size(camera), working_size(scene.keyframes.size("picture")))
        if isinstance(camera, PinholeCamera):
            camera = PinholeCamera(camera.intrinsics.flatten(0, 1)[:, None], camera.width, camera.height)
        depth, confidence = depth_of(rows)
        sources = Sources(
            depth,
            resize(freshness(rows["stale"]), size_of(depth)) * rows.mask[..., None, None],
            cameras_of(rows, scene.camera, size_of(depth)),
            from_view,
            camera.resized(width, height),
            confidence,
        )
        return _Consulted(rows, sources, cues, self.retriever(cues, rows.mask))


def _in_view(scene: Scene, questions: Questions) -> Table:
    return scene.cells.keep(in_view(scene.cells, questions.map_from_target, questions.camera)).compact(1)


def _size(camera: Camera) -> Size:
    return camera.height, camera.width


def _wraps(camera: Camera) -> bool:
    return isinstance(camera, AngularCamera) and camera.wraps
