"""The read of a memory of format versions 1 to 4, where today's has no counterpart to its trained parts."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import pixel_unshuffle

from vin.geometry import AngularCamera, Camera, PinholeCamera
from vin.memory.learned.candidates import cell_candidates
from vin.memory.learned.fused import facing, in_view
from vin.memory.learned.read import Reader, SceneDecoder
from vin.memory.learned.scene import Questions, Scene
from vin.memory.migration.calibration import calibrate
from vin.memory.migration.networks import SUBSAMPLES, Ranger, Retoucher, Sharpener
from vin.memory.migration.offers import AT_ONCE, consult, make_offers
from vin.memory.records import View
from vin.modules.cells import measured_cells
from vin.modules.configurable import Configurable
from vin.modules.decoder import Layer
from vin.modules.splat import splat
from vin.modules.table import Table
from vin.modules.unet import blur, fill_holes

_RANGED = 16  # cells for each ray
_FINE = 0.45  # the radius of the sharpener's splats, in cell sizes
_NEXT_BEST = 1 / 3  # their share of a retouched picture
_SOFTENING = 0.5  # of the finest detail, which a loose map misplaces
_BRISK = 4.0  # lets a lone scalar learn as fast as the layers


class EarlierDecoder(SceneDecoder, Configurable):
    """Runs the memory's decoder of cells, and then the parts that followed it. The arguments were the memory's."""

    reader: Reader

    def __init__(
        self,
        channels: int,
        appearance: str,
        sharpener_widths: Sequence[int] = (),
        retoucher_widths: Sequence[int] = (),
        ranger_width: int = 0,
        temper: bool = False,
        plain_share: float = 0.0,
    ) -> None:
        super().__init__()
        self.channels, self.temper, self.plain_share, self.tallies = channels, temper, plain_share, ranger_width > 0
        self.calibrates = bool(sharpener_widths or retoucher_widths or temper or plain_share)
        self.adaptation = nn.Parameter(torch.zeros(())) if appearance == "rgb" else None
        self.sharpener = Sharpener(channels, sharpener_widths) if sharpener_widths else None
        self.retoucher = Retoucher(retoucher_widths) if retoucher_widths else None
        self.ranger = Ranger(ranger_width) if ranger_width else None

    def over(self, reader: Reader) -> EarlierDecoder:
        bound = copy.copy(self)
        vars(bound)["reader"] = reader  # not as a part, since the memory owns it
        return bound

    def render(self, scene: Scene, questions: Questions) -> dict[str, Tensor]:
        fused, (target, camera, time) = self.reader.fused, questions
        assert fused is not None
        cells = scene.cells.keep(in_view(scene.cells, target, camera)).compact(1)
        drawn = fused.render(cells, questions.knows(cells), target, camera)
        shown = questions.knows(measured_cells(cells, fused.measured_at)) & facing(cells, target)
        if self.calibrates:
            drawn["calibration"] = calibrate(scene, self.channels)[:, None].expand(*time.shape, -1)
        if self.sharpener is not None:
            drawn["fine"] = self._splat_finely(cells, shown, questions, fused.softness)
        if self.retoucher is not None and isinstance(scene.camera, PinholeCamera):
            wide = fused.unpack(drawn)[0][0]
            inverse_depth = fill_holes(wide.log_depth.detach(), wide.coverage.detach()).add(1).neg().exp()
            drawn |= consult(self.reader.retriever, scene, questions, inverse_depth.view(*time.shape, -1, camera.width))
        if self.ranger is not None and isinstance(camera, AngularCamera):
            drawn["cells"] = cell_candidates(cells, shown, target, camera, fused.lmax, _RANGED)
        return drawn

    def forward(self, drawn: dict[str, Tensor], camera: Camera) -> View:
        fused, shape = self.reader.fused, drawn["layers"].shape[:2]
        assert fused is not None
        view = fused(drawn, isinstance(camera, AngularCamera) and camera.wraps).map(lambda x: x.flatten(0, 1))
        assert not (view.depth is None or view.uncertainty is None or view.coverage is None)
        layers, appearance, depth = fused.unpack(drawn)[0], view.appearance, view.depth
        doubts = torch.stack([view.uncertainty.detach(), view.coverage], 1)
        calibration = drawn["calibration"] if self.calibrates else depth.new_zeros(*shape, 3)
        fit, metering, looseness = calibration.reshape(-1, 3, 1, 1).split(1, 1)
        if self.ranger is not None and "cells" in drawn:
            depth = self.ranger(depth, doubts.movedim(1, -1), drawn["cells"].flatten(0, 1)).likeliest()
        if self.sharpener is not None:
            sharp = self.sharpener(appearance, view.depth.detach()[:, None], doubts, drawn["fine"].flatten(0, 1))
            appearance = appearance.lerp(sharp, fit)
        if self.retoucher is not None and "picture" in drawn:
            doubts = torch.cat([doubts, fit.expand_as(doubts[:, :1])], 1)
            appearance = self._retouch(appearance, depth.unflatten(0, shape), doubts, drawn, camera)
        if self.temper:
            appearance = appearance.lerp(blur(appearance, 2), _SOFTENING * (1 - fit))
        if self.plain_share:
            plain = blur(fill_holes(layers[0].features[:, : self.channels], layers[0].coverage), 2)
            appearance = appearance.lerp(plain, self.plain_share * looseness)
        if self.adaptation is not None:
            exponent = _BRISK * self.adaptation + self.temper * metering
            appearance = appearance * _dimness(layers[0], layers[2], self.channels) ** exponent
        return replace(view, appearance=appearance, depth=depth).map(lambda x: x.unflatten(0, shape))

    def _retouch(
        self, appearance: Tensor, depth: Tensor, doubts: Tensor, drawn: dict[str, Tensor], camera: Camera
    ) -> Tensor:
        """From the best keyframes and, as far as there are any, from the next best."""
        assert self.retoucher is not None
        retouched, distance = [], depth.detach().flatten(0, 1)[:, None]
        for part in (slice(AT_ONCE), slice(AT_ONCE, None)):
            chosen = {name: drawn[name][:, :, part] for name in ("picture", "intrinsics", "pose")}
            retouched.append(
                self.retoucher(appearance, distance, doubts, make_offers(chosen, appearance, depth, camera))
            )
        exists = chosen["pose"].any(3).to(appearance).mean(2)
        return retouched[0].lerp(retouched[1], _NEXT_BEST * exists.view(-1, 1, 1, 1))

    def _splat_finely(self, cells: Table, shown: Tensor, questions: Questions, softness: float) -> Tensor:
        """The samples within each pixel, as channels. A single row stands for all three."""
        target, camera, _ = questions
        height, size = camera.height * SUBSAMPLES, cells["size"].where(cells.mask, 1.0)
        finer = camera.resized(camera.width * SUBSAMPLES, height if isinstance(camera, PinholeCamera) else 1)
        points, colours = cells["position"], cells["features"][..., : self.channels]
        drawn = splat(points, colours, finer, target, opacity=0.6, radius=_FINE * size, softness=softness, mask=shown)
        samples = torch.cat([drawn.features, drawn.depth[:, :, None], drawn.coverage[:, :, None]], 2)
        return pixel_unshuffle(samples.expand(-1, -1, -1, height, -1), SUBSAMPLES)


@torch.no_grad()
def _dimness(measured: Layer, guessed: Layer, channels: int) -> Tensor:
    """How much darker a view is than the frames that its cells came from: what an automatic exposure would make up."""
    features = measured.features + (1 - measured.coverage) * guessed.features
    coverage = (measured.coverage + (1 - measured.coverage) * guessed.coverage).mean((1, 2, 3), keepdim=True)
    now, then = (x.mean((1, 2, 3), keepdim=True) for x in (features[:, :channels], features[:, channels + 2, None]))
    usual = then / coverage.clamp_min(1e-3) + 1e-3
    return usual / (usual + now - then).clamp_min(usual / 4)
