"""Memories that keep whole frames: the latest ones, all of them, or one for each place."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from vin.geometry import Camera, PinholeCamera, PoseTW
from vin.memory.handwritten.base import HandWrittenMemory, check_setting, frames_at_once, is_strip, table
from vin.memory.handwritten.reader import Cloud, lift
from vin.memory.records import Frames
from vin.memory.state import Contents
from vin.modules.table import Table, align


def _as_table(frames: Frames) -> Table:
    columns = {"appearance": frames.appearance, "depth": frames.depth, "pose": frames.odom_from_camera.tensor()}
    camera = frames.depth_camera
    if isinstance(camera, PinholeCamera):
        return Table(columns | {"intrinsics": camera.intrinsics}, frames.mask)
    lens = frames.odom_from_camera.t.new_tensor([camera.fov, camera.centre]).expand(*frames.mask.shape, 2)
    # A strip counts as a label and a range per column, and a planar pose.
    counted = frames.appearance.shape[-1] + camera.width + 3 if is_strip(frames) else None
    return Table(columns | {"lens": lens}, frames.mask, counted)


def _clouds(stored: Table, like: Camera) -> Iterator[Cloud]:
    """The points of the stored frames, a few frames at a time."""
    if not stored.mask.any():
        return
    height, width = stored["depth"].shape[2:]
    span = frames_at_once(stored["depth"], 2**17)
    for start in range(0, stored.rows, span):
        part = stored.map(lambda column: column[:, start : start + span])  # noqa: B023
        camera: Camera
        if isinstance(like, PinholeCamera):
            camera = PinholeCamera(part["intrinsics"], width, height)
        else:
            fov, centre = stored["lens"][stored.mask][0].tolist()
            camera = replace(like, fov=fov, width=width, centre=centre)
        depth = part["depth"].where(align(part.mask, part["depth"]), 0)
        yield lift(part["appearance"], depth, camera, PoseTW(part["pose"]))


def _separation(a: Tensor, b: Tensor) -> Tensor:
    """Metres plus radians between the poses ``[B, N, 12]`` and ``[B, M, 12]``: ``[B, N, M]``."""
    exact = "donot_use_mm_for_euclid_dist"
    # The distance between two rotation matrices is sqrt(8) sin(angle / 2).
    angle = 2 * (torch.cdist(a[..., :9], b[..., :9], compute_mode=exact) / 8**0.5).clamp_max(1).asin()
    return torch.cdist(a[..., 9:], b[..., 9:], compute_mode=exact) + angle


class WindowMemory(HandWrittenMemory):
    """Keeps the last ``window`` frames, each with its pose."""

    def __init__(self, window: int = 64, blur: float = 0.0, blend: float = 0.0) -> None:
        super().__init__(blur, blend)
        check_setting("window", window, 1, whole=True)
        self.window = window

    def write(self, contents: Contents, frame: Frames) -> Contents:
        stored = _as_table(frame)
        if "frames" in contents:
            stored = table(contents, "frames").append(stored)
        age = stored.mask.sum(1, keepdim=True) - stored.mask.cumsum(1)
        return {**contents, "frames": stored.keep(age < self.window).compact()}

    def recall(self, contents: Contents, odom_from_target: PoseTW, camera: Camera) -> Iterator[Cloud]:
        return _clouds(table(contents, "frames"), camera)


class CloudMemory(HandWrittenMemory):
    """Keeps one point for each pixel of every frame's appearance: for latents, the usual z-buffered latent cloud."""

    def write(self, contents: Contents, frame: Frames) -> Contents:
        depth = interpolate(frame.depth, frame.appearance.shape[-2:], mode="nearest-exact")
        stored = _as_table(frame.replace(depth=depth, depth_confidence=None))
        if "frames" in contents:
            stored = table(contents, "frames").append(stored)
        return {**contents, "frames": stored.compact()}

    def recall(self, contents: Contents, odom_from_target: PoseTW, camera: Camera) -> Iterator[Cloud]:
        return _clouds(table(contents, "frames"), camera)


class KeyframeMemory(HandWrittenMemory):
    """Keeps a frame unless it has one from nearly the same pose.

    Args:
        spacing: How near that is, in metres plus radians.
        nearest: A question is answered from this many keyframes, those nearest to the pose asked about.
        capacity: A full store refuses new frames; by default it is never full.
    """

    def __init__(
        self,
        spacing: float = 0.43,
        nearest: int = 6,
        capacity: int | None = None,
        blur: float = 0.0,
        blend: float = 0.0,
    ) -> None:
        super().__init__(blur, blend)
        check_setting("spacing", spacing, 0)
        check_setting("nearest", nearest, 1, whole=True)
        if capacity is not None:
            check_setting("capacity", capacity, 1, whole=True)
        self.spacing, self.nearest, self.capacity = spacing, nearest, capacity

    def write(self, contents: Contents, frame: Frames) -> Contents:
        new = _as_table(frame)
        stored = table(contents, "frames") if "frames" in contents else new.map(lambda column: column[:, :0])
        poses = torch.cat([stored["pose"], new["pose"]], 1)
        kept = torch.cat([stored.mask, torch.zeros_like(new.mask)], 1)
        for time in range(new.rows):
            is_known = (kept & (_separation(new["pose"][:, time, None], poses)[:, 0] < self.spacing)).any(1)
            has_room = kept.sum(1) < (self.capacity or torch.inf)
            kept[:, stored.rows + time] = new.mask[:, time] & ~is_known & has_room
        new = new.keep(kept[:, stored.rows :]).compact()
        return {**contents, "frames": stored.append(new).compact() if new.rows else stored}

    def recall(self, contents: Contents, odom_from_target: PoseTW, camera: Camera) -> Iterator[Cloud]:
        stored = table(contents, "frames")
        separation = _separation(odom_from_target.tensor(), stored["pose"])[:, 0].where(stored.mask, torch.inf)
        return _clouds(stored.take(separation.argsort(dim=1, stable=True)[:, : self.nearest]), camera)
