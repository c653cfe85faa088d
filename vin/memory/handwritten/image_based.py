"""What the rivals that resample stored pictures share: the bank of frames, its budget, and projection."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vin.errors import InputError
from vin.geometry import Camera, PinholeCamera, PoseTW
from vin.memory.handwritten.base import HandWrittenMemory, check_setting, mean_appearance, table
from vin.memory.records import Frames, View
from vin.memory.state import Contents
from vin.modules.table import Table


@dataclass(frozen=True, eq=False)
class Bank:
    """Some of one walk's frames, placed in the camera that is asked about."""

    appearance: Tensor  # [N, C, H, W]
    depth: Tensor  # [N, H', W']; it has no pixels where the memory keeps none
    camera: PinholeCamera  # [N], at the size of the appearance
    target_from_frame: PoseTW  # [N]

    def __len__(self) -> int:
        return len(self.appearance)

    def __getitem__(self, index: Any) -> Bank:
        return Bank(self.appearance[index], self.depth[index], self.camera[index], self.target_from_frame[index])

    @property
    def is_colour(self) -> bool:
        """Otherwise it holds latents, which have no exposure."""
        return self.appearance.shape[1] == 3 and bool(self.appearance.min() >= 0)

    @property
    def distance(self) -> Tensor:
        """From the target, ``[N]``."""
        return self.target_from_frame.t.norm(dim=1)

    @property
    def turn(self) -> Tensor:
        """Radians between each frame's optical axis and the target's, ``[N]``."""
        axis = self.target_from_frame.R[:, :, 2]
        return torch.atan2(axis[:, :2].norm(dim=1), axis[:, 2])

    def locate(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Where the target's ``points`` ``[..., 3]`` lie in each frame: a sampling grid ``[N, ..., 2]`` and depths."""
        poses = self.target_from_frame
        column, row, depth = self.camera.project((points.reshape(-1, 3) - poses.t[:, None]) @ poses.R)
        grid = torch.stack([(2 * column + 1) / self.camera.width - 1, (2 * row + 1) / self.camera.height - 1], -1)
        return grid.view(len(self), *points.shape[:-1], 2), depth.view(len(self), *points.shape[:-1])


def picture_camera(frames: Frames) -> PinholeCamera:
    """The camera of the appearance; strips and scans are refused."""
    camera = frames.appearance_camera
    if not isinstance(camera, PinholeCamera) or not frames.appearance.shape[2]:
        raise InputError("it needs pictures or latents from a pinhole camera; for strips and scans use map")
    return camera


def _thinned(frames: Table, first_new: int, seen: Tensor, share: float, capacity: float) -> Table:
    """Admit the rows from ``first_new`` on in turn, and whenever the budget is passed drop the most redundant frame.

    That is the one whose two neighbours in time are nearest to it. The first and the latest stay.
    """
    poses, mask = PoseTW(frames["pose"]), frames.mask.clone()
    # Along these, distance is twice the metres between two cameras combined with the turn between them.
    places = torch.cat([2 * poses.t, poses.R[..., 2]], -1)
    for item, count in enumerate(seen.tolist()):
        kept = mask[item, :first_new].nonzero()[:, 0].tolist()
        for row in (mask[item, first_new:].nonzero()[:, 0] + first_new).tolist():
            kept.append(row)
            count += 1
            if len(kept) > max(min(share * count, capacity), 2):
                steps = places[item, kept].diff(dim=0).norm(dim=1)
                mask[item, kept.pop(1 + int((steps[1:] + steps[:-1]).argmin()))] = False
    return frames.keep(mask)


class ImageBasedMemory(HandWrittenMemory):
    """Keeps posed frames, and makes each answer out of ``count`` of them.

    Args:
        share: It keeps at most this share of the frames that it has been given,
        capacity: and at most this many.
    """

    def __init__(self, count: int, share: float, capacity: int | None) -> None:
        super().__init__()
        check_setting("count", count, 1, whole=True)
        check_setting("share", share, 0, 1)
        if capacity is not None:
            check_setting("capacity", capacity, 2, whole=True)
        self.count, self.share, self.capacity = count, share, capacity

    def render(self, bank: Bank, camera: PinholeCamera) -> View:
        """The view of ``camera`` from at least one frame, without batch or question axes."""
        raise NotImplementedError

    def write(self, contents: Contents, frame: Frames) -> Contents:
        columns = {
            "appearance": frame.appearance,
            "depth": frame.depth if self.needs_depth else frame.depth[:, :, :0, :0],
            "pose": frame.odom_from_camera.tensor(),
            "intrinsics": picture_camera(frame).intrinsics,
        }
        stored, seen = Table(columns, frame.mask), contents.get("seen", torch.zeros_like(frame.mask.sum(1)))
        assert isinstance(seen, Tensor)
        if "frames" in contents:
            stored = table(contents, "frames").append(stored)
        if self.share < 1 or stored.rows > (self.capacity or torch.inf):
            stored = _thinned(stored, stored.rows - frame.mask.shape[1], seen, self.share, self.capacity or torch.inf)
        return {**contents, "frames": stored.compact(), "seen": seen + frame.mask.sum(1)}

    def answer(self, contents: Contents, odom_from_target: PoseTW, camera: Camera, channels: int) -> View:
        assert isinstance(camera, PinholeCamera)
        stored, dtype, views = table(contents, "frames"), odom_from_target.dtype, []
        height, width = stored["appearance"].shape[-2:]
        target_from_frame = odom_from_target.inverse() @ PoseTW(stored["pose"])
        for item, count in enumerate(stored.mask.sum(1).tolist()):
            if count:
                appearance, depth, intrinsics = (
                    stored[name][item, :count].to(dtype) for name in ("appearance", "depth", "intrinsics")
                )
                bank = Bank(
                    appearance, depth, PinholeCamera(intrinsics, width, height), target_from_frame[item, :count]
                )
                views.append(self.render(bank, camera[item, 0].to(dtype)))
            else:
                nothing = odom_from_target.t.new_zeros(camera.height, camera.width)
                views.append(View(mean_appearance(contents)[item, :, None, None] + nothing, nothing, nothing))
        return views[0].map(lambda *images: torch.stack(images)[:, None], *views[1:])
