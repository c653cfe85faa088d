"""The frames that a plane sweep may draw on."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from vin.geometry import Camera, PinholeCamera, PoseTW
from vin.memory.learned.grids import Size
from vin.memory.learned.keyframes import Keyframes, cameras_of, map_from_keyframes
from vin.memory.learned.state import Committed
from vin.modules.stereo import Estimate, Views, choose_sources, sweep
from vin.modules.table import Table

_AGEING = 0.15  # a frame; light changes and poses drift


@dataclass(frozen=True)
class Effort:
    pixels: int
    planes: int
    sources: int


@dataclass(frozen=True, eq=False)
class Pool:
    """The ``kept`` rows of the keyframes and then those of a chunk, ``[B, N]``, with poses in the map's frame.

    Work is spent only where it is needed, so entries are listed by an ``item`` and a ``row``, both ``[M]``.
    """

    frames: Keyframes
    kept: int
    camera: Camera  # on the grid of their intrinsics
    effort: Effort

    @classmethod
    def of(cls, committed: Committed, rows: Table, map_from_camera: PoseTW, camera: Camera, effort: Effort) -> Pool:
        keyframes, atlas = committed.keyframes, committed.atlas
        table = keyframes.table.update(pose=map_from_keyframes(keyframes.table, atlas).tensor())
        frames = replace(keyframes, table=table).followed_by(
            Keyframes.from_frames(rows, atlas.current, map_from_camera)
        )
        return cls(frames, table.rows, camera, effort)

    @property
    def mask(self) -> Tensor:
        return self.frames.table.mask

    @cached_property
    def size(self) -> Size:
        """The grid on which depth is found."""
        height, width = self.frames.size("picture_depth")
        factor = min(2.0, math.sqrt(self.effort.pixels / (height * width)))
        return max(1, round(height * factor)), max(1, round(width * factor))

    @cached_property
    def views(self) -> Views:
        table = self.frames.table
        camera = cameras_of(table, self.camera, self.size)
        assert isinstance(camera, PinholeCamera)
        return Views(camera, PoseTW(table["pose"]).where(table.mask))

    def latest(self, count: int) -> Tensor:
        """The rows ``[B, count]`` of the keyframes that were taken last, or of none."""
        frame = self.frames.table["frame"].where(self.mask, -2)[:, : self.kept]
        return frame.topk(min(count, self.kept)).indices

    def images(self, item: Tensor, row: Tensor, *names: str) -> tuple[list[Tensor], Tensor]:
        """Those of the distinct entries, and where each entry is among them. ``item`` and ``row`` broadcast."""
        rows = self.mask.shape[1]
        distinct, index = (item * rows + row).unique(return_inverse=True)
        spots = [divmod(entry, rows) for entry in distinct.tolist()]
        return [self.frames.images(name, spots) for name in names], index

    def sweep(
        self, item: Tensor, row: Tensor, typical: Tensor, causal: bool = False, known: Estimate | None = None
    ) -> Estimate:
        """In scenes of ``typical`` inverse depth ``[M]``. With ``causal``, a frame uses none after it."""
        frame = self.frames.table["frame"]
        age = frame[item, row][:, None] - frame[item]
        prior = (self.mask[item] & (age > 0 if causal else age != 0)) * (0.05 + 1 / (1 + _AGEING * age.abs()))
        sources, useful = choose_sources(self.views[item, row], self.views[item], typical, prior, self.effort.sources)
        item, rows = item[:, None], torch.cat([row[:, None], sources.where(useful, row[:, None])], 1)
        has_grey = "grey" in self.frames.pages[0]
        (pictures,), index = self.images(item, rows, "grey" if has_grey else "picture")
        pictures = pictures[:, None] if has_grey else pictures
        return sweep(pictures, index, self.views[item, rows], useful, typical, self.effort.planes, known)
