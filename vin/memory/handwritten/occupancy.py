"""An occupancy grid for laser scans."""

from __future__ import annotations

from operator import itemgetter

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vin.errors import InputError
from vin.geometry import AngularCamera, Camera, PoseTW
from vin.memory.handwritten.base import HandWrittenMemory, check_setting, frames_at_once, table
from vin.memory.handwritten.cell_map import NO_KEY, accumulate, cell_keys, look_up, stored_keys
from vin.memory.records import Frames, View
from vin.memory.state import Contents
from vin.modules.table import Table

_HIT, _PASS = 0.85, -0.4  # log odds of 0.7 and 0.4
_SAMPLES_AT_ONCE = 128  # along a beam; those that have met a wall go no further


def _beams(camera: Camera, world_from_camera: PoseTW) -> tuple[Tensor, Tensor]:
    """The origins and unit directions ``[B, T, W, 2]`` of the beams of scans ``[B, T]``."""
    rays = camera.unproject(world_from_camera.t.new_ones(1, camera.width))
    direction = world_from_camera[:, :, None].rotate(rays)[..., :2]
    return world_from_camera.t[:, :, None, :2].expand_as(direction), direction


def _log_odds(cells: Table, keys: Tensor) -> Tensor:
    """The values of the cells ``keys`` ``[B, N]``; 0 for those that no beam has reached."""
    cells = cells.pad(1)
    row, is_known = look_up(stored_keys(cells), keys)
    return cells["sums"][..., 0].gather(1, row.clamp_max(cells.rows - 1)).where(is_known, 0)


class OccupancyMemory(HandWrittenMemory):
    """Keeps the log odds that each cell is occupied, and casts rays to the first cell that more likely is.

    Each scan raises the cells that its beams end in, and lowers the others that they pass through.

    Args:
        cell_size: Metres.
        lowest: The log odds are clamped between this
        highest: and this, so that new scans can overrule old ones.
        max_range: Metres; nothing further away is written or read.
    """

    state_settings = ("cell_size",)

    def __init__(
        self, cell_size: float = 0.05, lowest: float = -2.0, highest: float = 3.5, max_range: float = 30.0
    ) -> None:
        super().__init__()
        check_setting("cell_size", cell_size, 0.01, 1)
        check_setting("lowest", lowest, -1e6, 0)
        check_setting("highest", highest, 0)
        check_setting("max_range", max_range, 2, 200)
        self.cell_size, self.lowest, self.highest, self.max_range = cell_size, lowest, highest, max_range

    def write(self, contents: Contents, frame: Frames) -> Contents:
        if not isinstance(frame.camera, AngularCamera) or frame.appearance.shape[2]:
            raise InputError("an occupancy grid keeps no appearance, so it needs laser scans; use map here")
        origin, direction = _beams(frame.depth_camera, frame.odom_from_camera)
        nothing = torch.full((len(origin), 1), NO_KEY, device=origin.device)
        cells = table(contents, "cells") if "cells" in contents else accumulate(None, nothing, origin[:, :1, 0, :1])
        span = frames_at_once(frame.depth, 2**14)
        for beams in zip(*(x.split(span, 1) for x in (origin, direction, frame.depth[:, :, 0])), strict=True):
            updates = [
                self._update(cells.map(itemgetter(slice(item, item + 1))), *(x[item] for x in beams))
                for item in range(len(origin))
            ]
            keys, changes = (list(part) for part in zip(*updates, strict=True))
            padded = pad_sequence(keys, True, -1)  # its padding is a float, which cannot hold NO_KEY
            if padded.shape[1]:
                cells = accumulate(cells, padded.where(padded >= 0, NO_KEY), pad_sequence(changes, True)[..., None])
        return {"cells": cells}

    def _update(self, cells: Table, origin: Tensor, direction: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
        """The cells that one item's scans ``[T, W]`` touch, and the change in each."""
        returned = (reach > 0) & (reach < self.max_range)
        # Samples go back from the return, a cell apart. The first is the hit; the next is a cell and a half away.
        samples = (reach / self.cell_size + 0.5).long().clamp_min(1) * returned
        per_scan, samples = samples.sum(1).tolist(), samples.flatten()
        beam = torch.repeat_interleave(samples)
        back = torch.arange(len(beam), device=beam.device) - (samples.cumsum(0) - samples)[beam]
        distance = reach.flatten()[beam] - (back.to(reach.dtype) + 0.5) * self.cell_size * (back > 0)
        position = origin.flatten(0, 1)[beam] + direction.flatten(0, 1)[beam] * distance[:, None]
        keys, cell = cell_keys(position, self.cell_size).unique(return_inverse=True)
        before = _log_odds(cells, keys[None])[0]
        odds = before.clone()
        for touched, is_hit in zip(cell.split(per_scan), (back == 0).split(per_scan), strict=True):
            hit = touched[is_hit]
            raised = (odds[hit] + _HIT).clamp_max(self.highest)
            odds[touched] = (odds[touched] + _PASS).clamp_min(self.lowest)
            odds[hit] = raised
        return keys, odds - before

    def answer(self, contents: Contents, odom_from_target: PoseTW, camera: Camera, channels: int) -> View:
        origin, direction = _beams(camera, odom_from_target)
        distance = torch.arange(self.cell_size, self.max_range, self.cell_size / 2).to(origin)
        cells = table(contents, "cells")
        # Sums of the two steps can cancel, which rounding must not turn into a wall.
        is_wall = cells.mask & (cells["sums"][..., 0] > 1e-3)
        items = zip(cells["key"], is_wall, origin[:, 0], direction[:, 0], strict=True)
        ranges = [self._cast(key[walls], start, along, distance) for key, walls, start, along in items]
        depth = torch.stack(ranges)[:, None, None]
        return View(depth[:, :, None][:, :, :0], depth, (depth > 0).to(depth.dtype))

    def _cast(self, walls: Tensor, origin: Tensor, direction: Tensor, distance: Tensor) -> Tensor:
        """The range ``[W]`` of one item's beams to the first of the cells ``walls``; 0 where they meet none."""
        depth, beams = origin.new_zeros(len(origin)), torch.arange(len(origin), device=origin.device)
        for stretch in distance.split(_SAMPLES_AT_ONCE):
            if not len(beams) or not len(walls):
                break
            keys = cell_keys(origin[beams, None] + direction[beams, None] * stretch[:, None], self.cell_size)
            found, first = look_up(walls[None], keys.view(1, -1))[1].view_as(keys).max(1)
            depth[beams] = (stretch[first] + self.cell_size / 2).where(found, 0)
            beams = beams[~found]
        return depth
