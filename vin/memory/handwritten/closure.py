"""The map with loop closure on the yard's coloured posts."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.errors import InputError
from vin.geometry import PoseTW
from vin.memory.base import select
from vin.memory.handwritten.base import is_strip, table
from vin.memory.handwritten.cell_map import MapMemory
from vin.memory.records import Frames
from vin.memory.state import Contents
from vin.modules.table import Table

_POST_RADIUS, _GATE, _BASELINE = 0.25, 1.0, 1.0  # metres
_LEAST_COLUMNS = 3


class Detections(NamedTuple):
    """Posts that are wholly in view; each is ``[B, T, S]``."""

    column: Tensor  # the middle one
    colour: Tensor
    centre: Tensor  # x + iy in the odometry frame
    mask: Tensor


class Pairings(NamedTuple):
    """What the registry made of each detection; each is ``[B, T, S]``."""

    column: Tensor
    entry: Tensor  # the registry's row; -1 where there is no detection
    is_closure: Tensor  # the entry was frozen, so the pairing moved the pose


def detect_posts(frames: Frames) -> Detections:
    """Runs of at least three columns of one colour, with wall (label 0) on both sides."""
    if not is_strip(frames) or frames.depth.shape[-1] != frames.appearance.shape[-1]:
        raise InputError("its closure recognises coloured posts in strips, so it needs the yard; use map here")
    label = frames.appearance[:, :, :, 0].argmax(2).flatten(0, 1)
    edged, columns = pad(label, (1, 1), value=-1), torch.arange(label.shape[1], device=label.device)
    first = (columns * (label != edged[:, :-2])).cummax(1).values
    is_end = (label > 0) & (edged[:, 2:] == 0) & (edged.gather(1, first) == 0) & (columns - first + 1 >= _LEAST_COLUMNS)
    last, mask = select(is_end)
    first = first.gather(1, last)
    middle = (first + last + 1) // 2
    rays = frames.depth_camera.unproject(torch.ones_like(frames.depth))
    rays = torch.view_as_complex(frames.odom_from_camera[:, :, None].rotate(rays[:, :, 0])[..., :2].contiguous())
    rays = rays.flatten(0, 1)
    bearing = (rays.gather(1, middle) + rays.gather(1, (first + last) // 2)).sgn()
    depth = frames.depth.flatten(0, 2).gather(1, middle)
    origin = torch.complex(*frames.odom_from_camera.t.flatten(0, 1)[:, :2, None].unbind(1))
    found = middle, label.gather(1, middle), origin + bearing * (depth + _POST_RADIUS), mask & (depth > 0)
    return Detections(*(part.unflatten(0, frames.mask.shape) for part in found))


def _nearest(distance: Tensor, allowed: Tensor) -> tuple[Tensor, Tensor]:
    """For each detection, the nearest allowed entry, and whether it lies within the gate."""
    distance, entry = distance.where(allowed, torch.inf).min(2)
    return entry, distance < _GATE


def _fit(seen: Tensor, known: Tensor, paired: Tensor) -> tuple[Tensor, Tensor]:
    """The turn and shift ``[B, 1]`` that take ``seen`` nearest to ``known``. One place cannot fix a turn."""
    share = paired.to(seen.real.dtype) / paired.sum(1, keepdim=True).clamp_min(1)
    seen_mean, known_mean = (seen * share).sum(1, keepdim=True), (known * share).sum(1, keepdim=True)
    turn = (share * (known - known_mean) * (seen - seen_mean).conj()).sum(1, keepdim=True).sgn()
    apart = ((seen[:, None] - seen[:, :, None]).abs() >= _BASELINE) & paired[:, None] & paired[:, :, None]
    turn = turn.where(apart.any(2).any(1, keepdim=True) & (turn != 0), 1)
    return turn, known_mean - turn * seen_mean


class ClosureMemory(MapMemory):
    """The map, plus a registry of the posts seen. A post that is seen again moves the pose; the map is not mended.

    An entry averages its detections until the first frame without one, and is then frozen. A detection is paired with
    the nearest frozen entry of its colour within a metre.
    """

    def correct(self, contents: Contents, frames: Frames) -> tuple[Contents, PoseTW]:
        return self._close(contents, frames)[:2]

    def pairings(self, frames: Frames) -> Pairings:
        """What the registry does over a whole walk."""
        return self._close({}, frames.cleaned())[2]

    def _close(self, contents: Contents, frames: Frames) -> tuple[Contents, PoseTW, Pairings]:
        # Points of the plane are complex numbers here, so a turn is a product.
        detections, like = detect_posts(frames), frames.odom_from_camera.t[:, 0]
        shift = contents.get("correction", like.new_zeros(len(like), 4))
        assert isinstance(shift, Tensor)
        started = shift[:, 3:] > 0
        turn, shift = torch.exp(1j * shift[:, :1]), torch.complex(shift[:, 1:2], shift[:, 2:3])
        registry = table(contents, "registry") if "registry" in contents else _empty_registry(like)
        corrections, entries, closures = [], [], []
        for time in range(frames.mask.shape[1]):
            present = frames.mask[:, time, None]
            seen = detections.mask[:, time] & started
            started = started | present
            centre = turn * detections.centre[:, time] + shift
            registry, entry, closed, (more_turn, more_shift) = _register(
                registry, centre, detections.colour[:, time], seen, present
            )
            turn, shift = more_turn * turn, more_turn * shift + more_shift
            corrections.append(torch.cat([turn.angle(), shift.real, shift.imag], 1))
            entries.append(entry.where(seen, -1))
            closures.append(closed)
        correction = torch.stack(corrections, 1)
        poses = PoseTW.from_yaw(correction[..., 0], correction[..., 1:]) @ frames.odom_from_camera
        contents = {**contents, "registry": registry, "correction": torch.cat([correction[:, -1], started], 1)}
        return contents, poses, Pairings(detections.column, torch.stack(entries, 1), torch.stack(closures, 1))


def _empty_registry(like: Tensor) -> Table:
    absent = torch.zeros(len(like), 1, dtype=torch.bool, device=like.device)
    return Table({"colour": absent.long(), "sums": like.new_zeros(len(like), 1, 3), "frozen": absent}, absent)


def _register(
    registry: Table, centre: Tensor, colour: Tensor, seen: Tensor, present: Tensor
) -> tuple[Table, Tensor, Tensor, tuple[Tensor, Tensor]]:
    """One frame: the new registry, each detection's entry, whether that was frozen, and the correction of the pose."""
    sums = registry["sums"]
    known = torch.complex(sums[..., 0], sums[..., 1]) / sums[..., 2].clamp_min(1)
    alike = seen[:, :, None] & registry.mask[:, None] & (colour[:, :, None] == registry["colour"][:, None])
    frozen, closed = _nearest((centre[:, :, None] - known[:, None]).abs(), alike & registry["frozen"][:, None])
    turn, shift = _fit(centre, known.gather(1, frozen), closed)
    centre = turn * centre + shift
    entry, is_open = _nearest((centre[:, :, None] - known[:, None]).abs(), alike & ~registry["frozen"][:, None])
    adds = seen & ~closed
    is_new = adds & ~is_open
    entry = entry.where(~is_new, registry.mask.sum(1, keepdim=True) + is_new.cumsum(1) - 1)
    if is_new.any():
        registry = registry.pad(int(entry.max()) + 1)
    joins = adds[:, None] & (entry[:, None] == torch.arange(registry.rows, device=entry.device)[:, None])
    added = torch.stack([centre.real, centre.imag, torch.ones_like(centre.real)], 2)
    detected = joins.any(2)
    columns = {
        "colour": registry["colour"].where(registry.mask, (joins * colour[:, None]).sum(2)),
        "sums": registry["sums"] + (joins[..., None] * added[:, None]).sum(2),
        "frozen": registry["frozen"] | (registry.mask & ~detected & present),
    }
    return Table(columns, registry.mask | detected), frozen.where(closed, entry), closed, (turn, shift)
