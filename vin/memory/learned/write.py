"""Write: frames refine the cells that they see, erase those that they see through, and add the missing ones."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from vin.geometry import Camera, PoseTW
from vin.memory.base import select
from vin.memory.learned.associate import (
    CUES,
    Correspondences,
    Shortlist,
    associate,
    dot,
    per_pixel,
    shortlist,
    within_reach,
)
from vin.memory.learned.atlas import Atlas
from vin.memory.learned.candidates import tally
from vin.memory.learned.change import mark_changes
from vin.memory.learned.chunk import Chunk
from vin.memory.learned.keyframes import Keyframes, map_from_keyframes
from vin.memory.learned.light import weigh_light
from vin.memory.learned.selection import add_keyframes
from vin.memory.learned.settings import WriteSettings
from vin.modules.cells import MANY_CELLS, add_rows, merge, view_harmonics, worth
from vin.modules.head import Head
from vin.modules.surface import pixel_angle
from vin.modules.table import Table, take_rows

_HEAVIEST = 64.0  # sightings; older ones fade beyond it, so that a cell can follow a change
_FEW_POINTS, _FUSED_APART = 512, 0.2  # frames with more points are fused only so many radians apart
_MOST_TO_ERASE = 4.0  # rays; so that a cell seen for long goes as readily as any


class Writer(nn.Module):
    def __init__(self, settings: WriteSettings) -> None:
        super().__init__()
        self.settings, self.cell_size, self.lmax = settings, settings.cell_size, settings.lmax
        self.measured_at = settings.measured_at
        self.gate = Head(CUES, 2, settings.learns("write"), limit=2.0)
        self.evidence = Head(CUES, 1, settings.learns("erase"))

    def keep(
        self, keyframes: Keyframes, atlas: Atlas, frames: Table, map_from_camera: PoseTW, camera: Camera
    ) -> Keyframes:
        """Let ``frames``, whose last has just found its place, overrule stale keyframes and join the others."""
        stored = map_from_keyframes(keyframes.table, atlas)
        if self.settings.erase:
            last = frames.map(lambda x: x[:, -1:])
            keyframes = mark_changes(keyframes, last, map_from_camera[:, -1:].inverse() @ stored, camera)
        within = atlas.map_from_place(atlas.current[:, None]).inverse() @ map_from_camera
        pixel = pixel_angle(camera[:, -1:], within.t[:, -1:, 0]) * camera.width / frames["picture_depth"].shape[3]
        return add_keyframes(
            keyframes,
            Keyframes.from_frames(frames, atlas.current, within),
            PoseTW.cat([stored, map_from_camera], 1),
            self.settings.keyframe_spacing * pixel.view(-1),
            self.settings.capacity,
        )

    def forward(
        self, cells: Table, local: Tensor, chunk: Chunk, map_from_camera: PoseTW, owner: Tensor
    ) -> tuple[Table, Tensor | float]:
        """The cells with ``chunk`` written into the ``local`` ones, and what it showed of the light.

        Place ``owner`` ``[B]`` gets the new cells.
        """
        # Only a blender of pictures makes up for the frames that are left out.
        if self.settings.blender_widths and self.settings.channels and chunk.depth.shape[2] > _FEW_POINTS:
            chunk, map_from_camera = _spaced(chunk, map_from_camera)
        local = local & within_reach(cells, chunk, map_from_camera)
        if cells.rows <= MANY_CELLS:
            return self._fuse(cells, local, chunk, map_from_camera, owner)
        active = cells.keep(local).compact(1)
        active, light = self._fuse(active, active.mask, chunk, map_from_camera, owner)
        return cells.keep(~local).compact().append(active), light

    def _fuse(
        self, cells: Table, local: Tensor, chunk: Chunk, map_from_camera: PoseTW, owner: Tensor
    ) -> tuple[Table, Tensor | float]:
        listed = shortlist(cells.keep(local), chunk, map_from_camera)
        found = associate(listed, chunk, map_from_camera)
        cells = self._refine(cells, listed, found, map_from_camera, chunk.camera.height == 1)
        explained = per_pixel(found.agreement * ~found.beside, found, chunk) > 0.5
        new = self.as_cells(chunk, map_from_camera, owner).keep(~explained.flatten(1))
        cells = merge(cells.append(new), self.cell_size, pad(local, (0, new.rows), value=True))
        fade = _HEAVIEST / cells["weight"].detach().clamp_min(_HEAVIEST)
        if self.settings.tallies:
            total = cells["tally"].sum(-1, keepdim=True)
            cells = cells.update(tally=cells["tally"] * (_HEAVIEST / total.clamp_min(_HEAVIEST)))
        light = weigh_light(listed, found) if self.settings.appearance == "rgb" else 0.0
        return cells.update(weight=cells["weight"] * fade, precision=cells["precision"] * fade), light

    def as_cells(self, chunk: Chunk, map_from_camera: PoseTW, owner: Tensor) -> Table:
        """One cell for each pixel that has depth, frame after frame."""
        seen = chunk.pixels()
        ray, normal = seen.point @ map_from_camera.R.mT, seen.normal @ map_from_camera.R.mT
        size = self._size(seen.detail)
        facing = (-dot(seen.normal, seen.point) / seen.point.norm(dim=-1)).detach()
        cues = torch.stack([(seen.noise / seen.footprint).log() / 2, (seen.footprint / size).log(), facing], -1)
        gate = self.gate(pad(cues, (0, CUES - 3))).exp()
        columns = {
            "owner": owner[:, None, None].expand_as(size),
            "position": ray + map_from_camera.t[:, :, None],
            "normal": normal,
            "curvature": seen.curvature[..., None],
            "size": size,
            "precision": gate[..., 1] / seen.noise.square(),
            "features": seen.features,
            "moments": view_harmonics(-ray.detach(), self.lmax)[..., 1:],
            "weight": gate[..., 0] * worth(seen.footprint, seen.measured, self.cell_size),
            "free": torch.zeros_like(size),
        }
        if self.settings.tallies:
            columns["tally"] = tally(columns["free"], seen.depth.detach(), facing)
        return Table(columns, seen.depth > 0).map(lambda x: x.flatten(1, 2))

    def adopt(self, cells: Table) -> Table:
        """``cells``, which another memory may have written, with the columns that this one keeps."""
        if self.settings.tallies == ("tally" in cells.columns):
            return cells
        if not self.settings.tallies:
            return Table({name: x for name, x in cells.columns.items() if name != "tally"}, cells.mask)
        nothing = torch.zeros_like(cells["free"])
        return cells.update(tally=0.4 * torch.stack([nothing, cells["weight"], nothing, cells["free"]], -1).detach())

    def _size(self, detail: Tensor) -> Tensor:
        return detail.detach().clamp_min(self.cell_size)

    def _refine(
        self, cells: Table, listed: Shortlist, found: Correspondences, map_from_camera: PoseTW, is_row: bool
    ) -> Table:
        seen = found.seen
        gate = self.gate(found.cues).exp() * found.agreement[..., None]
        weight, precision = gate.split(1, -1)
        weight = weight * worth(seen.footprint, seen.measured, self.cell_size)[..., None]
        if self.measured_at is not None:  # a guess leaves measured cells alone
            weight = weight * (seen.measured >= listed.features[..., self.measured_at].round())[..., None]
        precision = precision / found.variance[..., None]
        towards_camera = (map_from_camera.t[:, :, None] - listed.position).detach()
        logit = 4 * (found.passed.clamp(-1, 2) - 1.25) + self.evidence(found.cues)[..., 0]
        normal = seen.normal @ map_from_camera.R.mT
        if self.settings.follow_curves and is_row:  # the normal that the pixel's circle has where the cell is
            normal = normal - seen.curvature[..., None] * (towards_camera + seen.point @ map_from_camera.R.mT)
        terms = [
            precision,
            precision * found.distance[..., None] * listed.normal,
            precision * (normal - listed.normal),
            precision * (seen.curvature[..., None] - listed.curvature),
            weight * view_harmonics(towards_camera, self.lmax),
            weight * (seen.features - listed.features),
            torch.stack([logit.sigmoid() * found.valid * self.settings.erase, found.agreement], -1),
        ]
        sums = add_rows(torch.cat(terms, -1), listed.row, cells.rows).split([x.shape[-1] for x in terms], -1)
        precision, shift, tilt, bend, harmonics, change, rays = sums
        precision, weight = cells["precision"] + precision[..., 0], cells["weight"] + harmonics[..., 0]
        per_precision, per_weight = (1 / total.where(cells.mask, 1.0)[..., None] for total in (precision, weight))
        sizes = self._size(seen.detail).where(found.agreement > 0.5, math.inf)
        free = (cells["free"] + rays[..., 0]) * (-0.25 * rays[..., 1]).exp()
        if self.settings.tallies:
            ended = tally(found.gap / self.cell_size, seen.depth.detach(), found.facing)
            ended = add_rows(ended * found.valid[..., None], listed.row, cells.rows)
            cells = cells.update(tally=cells["tally"] + ended)
        return cells.update(
            position=cells["position"] + shift * per_precision,
            normal=cells["normal"] + tilt * per_precision,
            curvature=cells["curvature"] + bend * per_precision,
            size=cells["size"].scatter_reduce(1, listed.row.flatten(1), sizes.flatten(1), "amin"),
            precision=precision,
            features=cells["features"] + change * per_weight,
            moments=cells["moments"] + (harmonics[..., 1:] - harmonics[..., :1] * cells["moments"]) * per_weight,
            weight=weight,
            free=free,
        ).keep(free < 1 + weight.clamp_max(_MOST_TO_ERASE))


def _spaced(chunk: Chunk, map_from_camera: PoseTW) -> tuple[Chunk, PoseTW]:
    """The last frame, and the earlier ones at each of which the view has moved on. Keyframes hold those between."""
    with torch.no_grad():
        nearness = (chunk.depth.sign() / chunk.depth.clamp_min(1e-3)).mean(2)
        moved = map_from_camera.tensor().diff(dim=1)
        angle = moved[..., 9:].norm(dim=-1) * nearness[:, 1:] + moved[..., :9].norm(dim=-1) / 2
        passed = (pad(angle, (0, 1)).flip(1).cumsum(1).flip(1) / _FUSED_APART).floor()
        wanted = chunk.mask & (passed > pad(passed[:, 1:], (0, 1), value=-1))
        slots, due = select(wanted)
    spaced = Chunk(take_rows(chunk.packed, slots), chunk.camera.take(slots), due)
    return spaced.keep(due), map_from_camera.take(slots)
