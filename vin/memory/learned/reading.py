"""Read: the map is splatted at the look-ahead pose and decoded."""

from collections.abc import Sequence
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from vin.geometry import AngularCamera, Camera, PinholeCamera, PoseTW
from vin.memory.learned.calibration import Calibration, looseness, soften
from vin.memory.learned.candidates import find_candidates
from vin.memory.learned.committed import Committed
from vin.memory.learned.depth_model import is_metric
from vin.memory.learned.offers import choose_snapshots, make_offers
from vin.memory.learned.showing import choose, in_view
from vin.memory.learned.snapshots import map_from_snapshots
from vin.memory.learned.spheres import CUES, describe, meet, pool, weigh
from vin.memory.records import View
from vin.modules.cells import maturity, measured_cells
from vin.modules.decoder import Layer, ViewDecoder
from vin.modules.head import Head
from vin.modules.ranger import Ranger
from vin.modules.retoucher import Retoucher
from vin.modules.sharpener import SUBSAMPLES, Sharpener, fold
from vin.modules.splat import Splat, splat
from vin.modules.table import Table, align
from vin.modules.unet import blur, fill_holes

_WIDE, _FINE, _THIN = 0.7, 0.45, 0.05  # radii in cell sizes
_POOLED_COLUMNS = 2
_BRISK = 4.0  # lets a lone scalar learn as fast as the layers


class Reader(nn.Module):
    """Splats a wide layer that closes surfaces and a thin one that keeps their outlines.

    Cells whose depth was guessed, as feature ``measured_at`` tells, get a third, so that they hide nothing measured.
    """

    def __init__(
        self,
        features: int,
        channels: int,
        appearance: str,
        measured_at: int | None,
        cell_size: float,
        lmax: int,
        samples: int,
        softness: float,
        widths: Sequence[int],
        sharpener_widths: Sequence[int],
        retoucher_widths: Sequence[int],
        ranger_width: int,
        temper: bool,
        plain_share: float,
        follow_curves: bool,
        learned: bool,
    ) -> None:
        super().__init__()
        self.features, self.measured_at, self.lmax, self.samples = features, measured_at, lmax, samples
        self.cell_size, self.softness, self.temper, self.follow_curves = cell_size, softness, temper, follow_curves
        self.plain_share = plain_share
        self.layers = 2 if measured_at is None else 3
        self.shape = Head(5, 3, learned)
        self.decoder = ViewDecoder(features, CUES, self.layers, channels, appearance == "labels", samples, widths)
        self.adaptation = nn.Parameter(torch.zeros(())) if appearance == "rgb" else None
        self.sharpener = Sharpener(channels, sharpener_widths) if sharpener_widths else None
        self.retoucher = Retoucher(retoucher_widths) if retoucher_widths else None
        self.ranger = Ranger(ranger_width) if ranger_width else None

    def render(
        self, cells: Table, birth: Tensor, time: Tensor, map_from_target: PoseTW, camera: Camera, committed: Committed
    ) -> dict[str, Tensor]:
        """What `forward` decodes: an ``image`` ``[B, Q, ., H, S * W]``, and whatever the optional parts need.

        A question sees the cells born by its ``time``.
        """
        belief = committed.belief
        if isinstance(camera, PinholeCamera):
            cells = cells.update(birth=birth).keep(in_view(cells, map_from_target, camera)).compact(1)
            birth = cells["birth"]
        sampled, features = camera.resized(camera.width * self.samples, camera.height), cells["features"]
        size, measured = cells["size"].where(cells.mask, 1.0), measured_cells(cells, self.measured_at).mask
        opacity, radius = self._shape(cells, camera.height == 1)
        shown = choose(cells, measured, map_from_target, camera, ~is_metric(belief), self.cell_size)
        lifetime = torch.stack([birth, torch.full_like(birth, torch.inf)], -1)
        draw = partial(splat, cells["position"], camera=sampled, world_from_camera=map_from_target, time=time)
        draw = partial(draw, lifetime=lifetime, softness=self.softness, opacity=opacity[..., 0], radius=radius)

        spheres, pools = describe(cells), self.follow_curves and camera.height == 1
        wide = draw(torch.cat([features, weigh(spheres, cells) if pools else spheres], -1), mask=shown.measured)
        others, fine = [draw(features, opacity=opacity[..., 1], radius=size * _THIN, mask=measured)], []
        if self.measured_at is not None:
            others.append(draw(features, mask=shown.guessed))
        if self.sharpener is not None:
            rows = SUBSAMPLES if isinstance(camera, PinholeCamera) else 1
            draw = partial(draw, camera=camera.resized(camera.width * SUBSAMPLES, camera.height * rows))
            colours, solid = features[..., : self.measured_at], torch.full_like(size, 0.6)
            finer = draw(colours, opacity=solid, radius=size * _FINE, mask=shown.measured)
            samples = torch.cat([finer.features, finer.depth[:, :, None], finer.coverage[:, :, None]], 2)
            fine = [fold(samples, camera.height)]

        coverage = wide.coverage[:, :, None]
        described = (wide.features[:, :, self.features :] / coverage.clamp_min(1e-6)).movedim(2, -1)
        described = pool(described, _depth(wide), _POOLED_COLUMNS * self.samples) if pools else described
        depth, hit, cues = meet(described, _depth(wide), map_from_target, sampled, self.lmax)
        kept = hit[:, :, None] if camera.height == 1 else 1.0
        layers = [Layer.of(wide.features[:, :, : self.features] * kept, depth[:, :, None], coverage)]
        layers += [Layer.of(x.features, _depth(x)[:, :, None], x.coverage[:, :, None]) for x in others]
        calibration = (align(x, coverage).expand_as(coverage) for x in Calibration.of(belief.record))
        drawn = {"image": torch.cat([*chain(*layers), cues * coverage, *calibration, *fine], 2)}
        if self.plain_share:
            drawn["looseness"] = looseness(belief)[:, None].expand_as(time)
        if self.ranger is not None and isinstance(camera, AngularCamera):
            known = shown.measured & (birth[:, None] <= time[..., None])
            drawn["candidates"] = find_candidates(cells, known, map_from_target, camera, self.lmax)
        if committed.snapshots is not None:
            poses, rough = map_from_snapshots(committed.snapshots, committed.atlas), others[1]
            distance = depth.where(wide.coverage > 0.1, _depth(rough))
            weight = wide.coverage.maximum(rough.coverage / 2)
            drawn |= choose_snapshots(committed.snapshots, poses, map_from_target, camera, distance, weight)
        return drawn

    def _shape(self, cells: Table, one_row: bool) -> tuple[Tensor, Tensor]:
        """Each cell's opacity in the wide and the thin layer, and its radius in the wide one."""
        weight, size, precision = (cells[name].where(cells.mask, 1.0) for name in ("weight", "size", "precision"))
        doubt, sharpness = cells["free"] / weight.clamp_max(4).add(1), (precision / weight * size**2).log() / 6
        cues = [maturity(weight), doubt, (size * 10).log(), sharpness, cells["normal"].norm(dim=-1)]
        shape = self.shape(torch.stack(cues, -1))
        radius = size * _WIDE * (shape[..., 2] / 4).exp()
        if one_row:  # a row's curvature is all there is, so a rounded surface can be drawn wide and trimmed
            radius = radius * (1 + (4 * size * cells["curvature"][..., 0].detach()).clamp(0, 0.8))
        return torch.sigmoid(2 + shape[..., :2] - 5 * doubt[..., None]), radius

    def forward(self, drawn: dict[str, Tensor], camera: Camera) -> View:
        rendered, sizes = drawn["image"], [self.features, 1, 1] * self.layers + [CUES, 1, 1]
        *parts, cues, fit, metering, fine = rendered.flatten(0, 1).split([*sizes, rendered.shape[2] - sum(sizes)], 1)
        layers = [Layer(*parts[first : first + 3]) for first in range(0, len(parts), 3)]
        decoded = self.decoder(layers, cues, isinstance(camera, AngularCamera) and camera.wraps)
        features, coverage = (x.unflatten(-1, (-1, self.samples)).mean(-1) for x in (parts[0], parts[2][:, 0]))
        appearance, depth = decoded.appearance, decoded.depth
        doubts = torch.stack([decoded.uncertainty.detach(), coverage], 1)
        if self.ranger is not None and "candidates" in drawn:
            depth = self.ranger(depth, doubts.movedim(1, -1), drawn["candidates"].flatten(0, 1)[:, None]).likeliest()
        if self.sharpener is not None:
            sharp = self.sharpener(appearance, decoded.depth.detach()[:, None], doubts, fine)
            appearance = appearance.lerp(sharp, fit)
        if self.retoucher is not None and "picture" in drawn:
            offers = make_offers(drawn, appearance, depth.unflatten(0, rendered.shape[:2]), camera)
            appearance = self.retoucher(appearance, depth.detach()[:, None], torch.cat([doubts, fit], 1), offers)
        if self.temper:
            appearance = soften(appearance, fit[..., :: self.samples])
        if "looseness" in drawn:
            plain = blur(fill_holes(layers[0].features[:, : appearance.shape[1]], layers[0].coverage), 2)
            appearance = appearance.lerp(plain, self.plain_share * drawn["looseness"].view(-1, 1, 1, 1))
        if self.adaptation is not None:
            exponent = _BRISK * self.adaptation + self.temper * metering[..., :1, :1]
            appearance = appearance * _dimness(layers[0], layers[2], appearance.shape[1]) ** exponent
        view = View(appearance, depth, coverage, decoded.uncertainty, features)
        return view.map(lambda x: x.unflatten(0, rendered.shape[:2]))


def _depth(layer: Splat) -> Tensor:
    return (layer.depth / layer.coverage.clamp_min(1e-6)).clamp_min(1e-2)


@torch.no_grad()
def _dimness(measured: Layer, guessed: Layer, channels: int) -> Tensor:
    """How much darker a view is than the frames that its cells came from: what an automatic exposure would make up."""
    features = measured.features + (1 - measured.coverage) * guessed.features
    coverage = (measured.coverage + (1 - measured.coverage) * guessed.coverage).mean((1, 2, 3), keepdim=True)
    now, then = (x.mean((1, 2, 3), keepdim=True) for x in (features[:, :channels], features[:, channels + 2, None]))
    usual = then / coverage.clamp_min(1e-3) + 1e-3
    return usual / (usual + now - then).clamp_min(usual / 4)
