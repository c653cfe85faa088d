"""Read: the map is splatted at the look-ahead pose and decoded."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from vin.geometry import AngularCamera, Camera, PinholeCamera, PoseTW
from vin.memory.learned.candidates import find_candidates
from vin.memory.learned.sighting import dot
from vin.memory.records import View
from vin.modules.cells import maturity, measured_cells, view_harmonics
from vin.modules.decoder import Layer, ViewDecoder
from vin.modules.directions import familiarity
from vin.modules.head import Head
from vin.modules.ranger import Ranger
from vin.modules.sharpener import SUBSAMPLES, Sharpener, fold
from vin.modules.splat import Splat, splat
from vin.modules.surface import pixel_angle
from vin.modules.table import Table, align

_CUES = 9
_WIDE, _FINE, _THIN = 0.7, 0.45, 0.05  # radii in cell sizes
_BRISK = 4.0  # lets a lone scalar learn as fast as the layers
_TURNED_AWAY = -0.4  # the cosine below which a cell shows its back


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
        lmax: int,
        samples: int,
        softness: float,
        widths: Sequence[int],
        sharpener_widths: Sequence[int],
        ranger_width: int,
        learned: bool,
    ) -> None:
        super().__init__()
        self.features, self.measured_at, self.lmax, self.samples = features, measured_at, lmax, samples
        self.softness = softness
        self.layers = 2 if measured_at is None else 3
        self.shape = Head(5, 3, learned)
        self.decoder = ViewDecoder(features, _CUES, self.layers, channels, appearance == "labels", samples, widths)
        self.adaptation = nn.Parameter(torch.zeros(())) if appearance == "rgb" else None
        self.sharpener = Sharpener(channels, sharpener_widths) if sharpener_widths else None
        self.ranger = Ranger(ranger_width) if ranger_width else None

    def render(
        self, cells: Table, birth: Tensor, time: Tensor, map_from_target: PoseTW, camera: Camera, fit: Tensor
    ) -> View:
        """What `forward` decodes: an image ``[B, Q, ., H, S * W]``, and as features any candidates for the ranger.

        A question sees the cells born by its ``time``.
        ``fit`` ``[B]`` is the share of the sharpening to use; on a loose map, fine detail is misplaced.
        """
        asked, camera = camera, camera.resized(camera.width * self.samples, camera.height)
        position, normal, features = cells["position"], cells["normal"], cells["features"]
        weight, size, precision = (cells[name].where(cells.mask, 1.0) for name in ("weight", "size", "precision"))
        doubt, sharpness = cells["free"] / weight.clamp_max(4).add(1), (precision / weight * size**2).log() / 6
        shape = self.shape(
            torch.stack([maturity(weight), doubt, (size * 10).log(), sharpness, normal.norm(dim=-1)], -1)
        )
        opacity = torch.sigmoid(2 + shape[..., :2] - 5 * doubt[..., None])
        radius = size * _WIDE * (shape[..., 2] / 4).exp()
        if camera.height == 1:  # a row's curvature is all there is, so a rounded surface can be drawn wide and trimmed
            radius = radius * (1 + (4 * size * cells["curvature"][..., 0].detach()).clamp(0, 0.8))

        measured = measured_cells(cells, self.measured_at).mask
        with torch.no_grad():
            above = map_from_target.t @ normal.mT - dot(normal, position)[:, None]
            faces = above > _TURNED_AWAY * torch.cdist(map_from_target.t, position)
        lifetime = torch.stack([birth, torch.full_like(birth, torch.inf)], -1)
        draw = partial(splat, position, camera=camera, world_from_camera=map_from_target, softness=self.softness)
        draw = partial(draw, lifetime=lifetime, time=time)
        described = torch.cat([features, _spheres(cells), maturity(weight)[..., None], cells["moments"]], -1)
        wide = draw(described, opacity=opacity[..., 0], radius=radius, mask=faces & measured[:, None])
        others = [draw(features, opacity=opacity[..., 1], radius=size * _THIN, mask=measured)]
        if self.measured_at is not None:
            others.append(draw(features, opacity=opacity[..., 0], radius=radius, mask=cells.mask & ~measured))

        depth, hit, cues = self._interpret(wide, map_from_target, camera)
        kept = hit[:, :, None] if camera.height == 1 else 1.0
        layers = [Layer.of(wide.features[:, :, : self.features] * kept, depth[:, :, None], wide.coverage[:, :, None])]
        layers += [Layer.of(x.features, _depth(x)[:, :, None], x.coverage[:, :, None]) for x in others]
        parts = [*(part for layer in layers for part in layer), cues]
        if self.sharpener is not None:
            rows = SUBSAMPLES if isinstance(camera, PinholeCamera) else 1
            finer = asked.resized(asked.width * SUBSAMPLES, asked.height * rows)
            colours, solid = features[..., : self.measured_at], torch.full_like(size, 0.6)
            fine = draw(colours, camera=finer, opacity=solid, radius=size * _FINE, mask=faces & measured[:, None])
            samples = torch.cat([fine.features, fine.depth[:, :, None], fine.coverage[:, :, None]], 2)
            parts += [fold(samples, camera.height), align(fit, cues).expand_as(cues[:, :, :1])]
        candidates = None
        if self.ranger is not None and isinstance(asked, AngularCamera):
            known = faces & measured[:, None] & (birth[:, None] <= time[..., None])
            candidates = find_candidates(cells, known, map_from_target, asked, self.lmax)
        return View(torch.cat(parts, 2), features=candidates)

    def _interpret(self, wide: Splat, map_from_target: PoseTW, camera: Camera) -> tuple[Tensor, Tensor, Tensor]:
        """Each pixel's depth, whether it is a hit, and cues on how far to trust it.

        A splat is wider than its surface, and has the depth of its nearest points. The mean of their spheres says
        whether the ray really meets the surface, and where.
        """
        depth, at_pixels = _depth(wide), map_from_target[:, :, None, None]
        geometry = wide.features[:, :, self.features :].movedim(2, -1) / wide.coverage.clamp_min(1e-6)[..., None]
        curvature, linear, constant, weight, moments = geometry.split([1, 3, 1, 1, geometry.shape[-1] - 6], -1)
        ray = at_pixels.rotate(camera.unproject(torch.ones_like(depth)))
        length = ray.norm(dim=-1)
        point, ray = at_pixels.t + ray * depth[..., None], ray / length[..., None]
        normal, curvature = linear + curvature * point, curvature[..., 0]
        above, facing = dot(normal + linear, point) / 2 + constant[..., 0], -dot(normal, ray)
        squared_cosine = facing.square() - 2 * curvature * above  # of incidence; negative where the ray misses
        slope = facing + (squared_cosine.clamp_min(0) + 1e-4).sqrt()
        slide = (2 * above * slope / (slope.square() + 0.012) / (depth * length)).clamp(-0.3, 0.3)
        pixel = depth * pixel_angle(camera, depth)
        inside = squared_cosine / (2 * curvature.abs() * pixel + 1e-3)  # samples from the outline

        usual = familiarity(pad(moments, (1, 0), value=1.0), view_harmonics(-ray.detach(), self.lmax))
        sideways, axis = normal[..., 0] * ray[..., 1] - normal[..., 1] * ray[..., 0], at_pixels.R[..., 2]
        cues = [facing, sideways, -dot(normal, axis), torch.asinh(curvature) / 2, 10 * slide]
        hit = (16 * inside.detach()).sigmoid()
        cues += [4 * hit - 2, (inside / 2).tanh(), weight[..., 0], 4 * (1 - usual)]
        return depth * (1 + slide), hit, torch.stack(cues, 2).clamp(-4, 4) * wide.coverage[:, :, None]

    def forward(self, rendered: Tensor, camera: Camera, candidates: Tensor | None = None) -> View:
        sizes = [self.features, 1, 1] * self.layers + [_CUES]
        *parts, cues, fine = rendered.flatten(0, 1).split([*sizes, rendered.shape[2] - sum(sizes)], 1)
        layers = [Layer(*parts[first : first + 3]) for first in range(0, len(parts), 3)]
        decoded = self.decoder(layers, cues, isinstance(camera, AngularCamera) and camera.wraps)
        features, coverage = (x.unflatten(-1, (-1, self.samples)).mean(-1) for x in (parts[0], parts[2][:, 0]))
        appearance, depth = decoded.appearance, decoded.depth
        doubts = torch.stack([decoded.uncertainty.detach(), coverage], 1)
        if self.ranger is not None and candidates is not None:
            depth = self.ranger(depth, doubts.movedim(1, -1), candidates.flatten(0, 1)[:, None]).likeliest()
        if self.sharpener is not None:
            sharp = self.sharpener(appearance, decoded.depth.detach()[:, None], doubts, fine[:, :-1])
            appearance = appearance.lerp(sharp, fine[:, -1:])
        if self.adaptation is not None:
            appearance = appearance * _dimness(layers[0], layers[2], appearance.shape[1]) ** (_BRISK * self.adaptation)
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


def _spheres(cells: Table) -> Tensor:
    """Each cell's surface as ``k |x|^2 / 2 + l . x + c = 0``. Unlike a centre, ``(k, l, c)`` can be averaged."""
    position, curvature = cells["position"], cells["curvature"]
    normal = nn.functional.normalize(cells["normal"], dim=-1, eps=1e-6)
    linear = normal - curvature * position
    return torch.cat([curvature, linear, -dot(normal + linear, position)[..., None] / 2], -1)
