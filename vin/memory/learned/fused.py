"""The fused candidate: the cells, splatted at the pose asked about and, if the memory has a network for it, decoded."""

from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from vin.geometry import Camera, PinholeCamera, PoseTW
from vin.geometry.z_buffer import clearance, view_planes, z_buffer
from vin.memory.learned.settings import ReadSettings
from vin.memory.learned.spheres import CUES, describe, meet, pool, weigh
from vin.memory.records import View
from vin.modules.cells import maturity, measured_cells
from vin.modules.constants import constant
from vin.modules.decoder import Layer, ViewDecoder
from vin.modules.head import Head
from vin.modules.splat import Splat, splat
from vin.modules.surface import pixel_angle
from vin.modules.table import Table
from vin.modules.unet import fill_holes

_COARSE = 5.0  # pixels across a cell
_WIDE, _TIGHT, _THIN = 0.7, 0.4, 0.05  # radii in cell sizes
_POOLED_COLUMNS = 2
_RIM, _RIM_PIXELS = 5.0, 3  # cell sizes, and pixels beyond them, from a splat's centre to its rim
_TURNED_AWAY = -0.4  # the cosine below which a cell shows its back
_FAR = 1e-3  # the inverse depth of a view of nothing


class Fused(NamedTuple):
    """Images ``[B, Q, ., h, w]`` of the cells."""

    features: Tensor  # with the holes filled
    inverse_depth: Tensor  # likewise
    coverage: Tensor  # by cells whose depth was measured


@torch.no_grad()
def in_view(cells: Table, map_from_target: PoseTW, camera: Camera) -> Tensor:
    """The cells ``[B, N]`` whose splats may touch some view. Most of a large map lies outside."""
    if not isinstance(camera, PinholeCamera):
        return cells.mask
    shift = constant(((0, 0, _RIM_PIXELS), (0, 0, _RIM_PIXELS), (0, 0, 0)), camera.intrinsics)
    wider = PinholeCamera(camera.intrinsics + shift, camera.width + 2 * _RIM_PIXELS, camera.height + 2 * _RIM_PIXELS)
    within = clearance(view_planes(wider, map_from_target), pad(cells["position"], (0, 1), value=1.0)[:, None])
    return within.amin(2).amax(1) > -_RIM * cells["size"]


@torch.no_grad()
def facing(cells: Table, map_from_target: PoseTW) -> Tensor:
    """The cells ``[B, Q, N]`` that do not show their backs."""
    position, normal = cells["position"], cells["normal"]
    above = map_from_target.t @ normal.mT - (normal * position).sum(-1)[:, None]
    return above > _TURNED_AWAY * torch.cdist(map_from_target.t, position)


def splat_cells(
    cells: Table, known: Tensor, measured_at: int | None, map_from_target: PoseTW, camera: Camera, softness: float
) -> Fused:
    """Draw the cells ``known`` ``[B, Q, N]`` to each view.

    Those of guessed depth hide nothing that was measured, and nor do those that were only seen from much further off.
    """
    measured, views = measured_cells(cells, measured_at).mask[:, None], known.shape[1]
    with torch.no_grad():
        distance = torch.cdist(map_from_target.t, cells["position"])
        pixels = cells["size"][:, None] / (distance * pixel_angle(camera, distance))
        known, measured = known & (pixels < 2 * _COARSE), measured & (pixels < _COARSE)
        layers = torch.cat([known & measured & facing(cells, map_from_target), known & ~measured], 1)
    twice = torch.arange(2 * views, device=known.device).expand(len(known), -1) % views
    camera, map_from_target = camera.take(twice), map_from_target.take(twice)
    # A map has many cells behind each pixel, and drawing the nearest alone is several times as fast.
    nearest = z_buffer(cells["position"], camera, map_from_target, layers).index.flatten(2)
    layers = pad(torch.zeros_like(layers), (1, 0)).scatter_(2, nearest + 1, True)[..., 1:]
    drawn = splat(
        cells["position"],
        cells["features"],
        camera,
        map_from_target,
        opacity=0.8 - 0.4 * _doubt(cells),
        radius=_TIGHT * cells["size"],
        softness=softness,
        mask=layers,
    )
    coverage = drawn.coverage[:, :, None]
    front, back = torch.cat([drawn.features, coverage / _depth(drawn)[:, :, None], coverage], 2).split(views, 1)
    both = (front + (1 - front[:, :, -1:]) * back).flatten(0, 1)
    filled = fill_holes(both[:, :-1], both[:, -1:]).unflatten(0, (-1, views))
    return Fused(filled[:, :, :-1], filled[:, :, -1:].clamp_min(_FAR), front[:, :, -1:])


class CellDecoder(nn.Module):
    """Splats a wide layer that closes surfaces and a thin one that keeps their outlines, and decodes them.

    Cells whose depth was guessed, as feature ``measured_at`` tells, get a third, so that they hide nothing measured.
    """

    def __init__(self, settings: ReadSettings) -> None:
        super().__init__()
        self.features, self.measured_at, self.lmax = settings.stored, settings.measured_at, settings.lmax
        self.samples, self.softness, self.follow_curves = settings.samples, settings.softness, settings.follow_curves
        self.layers, labels = 2 if self.measured_at is None else 3, settings.appearance == "labels"
        self.shape = Head(5, 3, settings.learns("shape"))
        self.decoder = ViewDecoder(
            self.features, CUES, self.layers, settings.channels, labels, self.samples, settings.decoder_widths
        )

    def render(self, cells: Table, known: Tensor, map_from_target: PoseTW, camera: Camera) -> dict[str, Tensor]:
        """What `forward` decodes, of the cells ``known`` ``[B, Q, N]`` to each view."""
        sampled, features = camera.resized(camera.width * self.samples, camera.height), cells["features"]
        size, measured = cells["size"].where(cells.mask, 1.0), measured_cells(cells, self.measured_at).mask[:, None]
        opacity, radius = self._shape(cells, camera.height == 1)
        shown = known & measured & facing(cells, map_from_target)
        draw = partial(splat, cells["position"], camera=sampled, world_from_camera=map_from_target)
        draw = partial(draw, softness=self.softness, opacity=opacity[..., 0], radius=radius)

        spheres, pools = describe(cells), self.follow_curves and camera.height == 1
        wide = draw(torch.cat([features, weigh(spheres, cells) if pools else spheres], -1), mask=shown)
        others = [draw(features, opacity=opacity[..., 1], radius=size * _THIN, mask=known & measured)]
        if self.measured_at is not None:
            others.append(draw(features, mask=known & ~measured))

        coverage = wide.coverage[:, :, None]
        described = (wide.features[:, :, self.features :] / coverage.clamp_min(1e-6)).movedim(2, -1)
        described = pool(described, _depth(wide), _POOLED_COLUMNS * self.samples) if pools else described
        depth, hit, cues = meet(described, _depth(wide), map_from_target, sampled, self.lmax)
        kept = hit[:, :, None] if camera.height == 1 else 1.0
        layers = [Layer.of(wide.features[:, :, : self.features] * kept, depth[:, :, None], coverage)]
        layers += [Layer.of(x.features, _depth(x)[:, :, None], x.coverage[:, :, None]) for x in others]
        return {"layers": torch.cat([*chain(*layers), cues * coverage], 2)}

    def _shape(self, cells: Table, one_row: bool) -> tuple[Tensor, Tensor]:
        """Each cell's opacity in the wide and the thin layer, and its radius in the wide one."""
        weight, size, precision = (cells[name].where(cells.mask, 1.0) for name in ("weight", "size", "precision"))
        doubt, sharpness = _doubt(cells), (precision / weight * size**2).log() / 6
        cues = [maturity(weight), doubt, (size * 10).log(), sharpness, cells["normal"].norm(dim=-1)]
        shape = self.shape(torch.stack(cues, -1))
        radius = size * _WIDE * (shape[..., 2] / 4).exp()
        if one_row:  # a row's curvature is all there is, so a rounded surface can be drawn wide and trimmed
            radius = radius * (1 + (4 * size * cells["curvature"][..., 0].detach()).clamp(0, 0.8))
        return torch.sigmoid(2 + shape[..., :2] - 5 * doubt[..., None]), radius

    def forward(self, drawn: dict[str, Tensor], wraps: bool) -> View:
        """With ``wraps``, the last column is the first one's neighbour."""
        layers, cues = self.unpack(drawn)
        decoded, wide = self.decoder(layers, cues, wraps), layers[0]
        features, coverage = (x.unflatten(-1, (-1, self.samples)).mean(-1) for x in (wide.features, wide.coverage))
        view = View(decoded.appearance, decoded.depth, coverage[:, 0], decoded.uncertainty, features)
        return view.map(lambda x: x.unflatten(0, drawn["layers"].shape[:2]))

    def unpack(self, drawn: dict[str, Tensor]) -> tuple[list[Layer], Tensor]:
        """The layers and the cues of what `render` gave, with the views flattened."""
        *parts, cues = drawn["layers"].flatten(0, 1).split([self.features, 1, 1] * self.layers + [CUES], 1)
        return [Layer(*parts[first : first + 3]) for first in range(0, len(parts), 3)], cues


def _doubt(cells: Table) -> Tensor:
    """``[B, N]``, which nears 1 as rays pass through a cell, until it is erased."""
    return cells["free"].where(cells.mask, 0) / cells["weight"].where(cells.mask, 1.0).clamp_max(4).add(1)


def _depth(layer: Splat) -> Tensor:
    return (layer.depth / layer.coverage.clamp_min(1e-6)).clamp_min(1e-2)
