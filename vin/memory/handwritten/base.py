"""What the hand-written memories share: writing many frames at once, and reading through one z-buffer."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from vin.errors import InputError
from vin.geometry import AngularCamera, Camera, PinholeCamera, PoseTW
from vin.memory.base import Memory, Step, collect, select
from vin.memory.handwritten.reader import Cloud, close_gaps, draw, paint
from vin.memory.records import Frames, Queries, View
from vin.memory.state import Contents, MemoryState
from vin.modules.table import Table

POINTS_AT_ONCE = 2**20


def frames_at_once(depth: Tensor, points: int = POINTS_AT_ONCE) -> int:
    """How many of the frames ``[B, T, H, W]`` make about ``points`` points."""
    return max(points // (len(depth) * depth.shape[2:].numel()), 1)


def is_strip(frames: Frames) -> bool:
    """One row with channels, which are taken for one-hot labels."""
    return isinstance(frames.camera, AngularCamera) and frames.appearance.shape[2] > 0


def table(contents: Contents, name: str) -> Table:
    part = contents[name]
    assert isinstance(part, Table)
    return part


def mean_appearance(contents: Contents) -> Tensor:
    """Of all the pictures so far, ``[B, C]``."""
    totals = contents["colour_totals"]
    assert isinstance(totals, Tensor)
    return totals[:, :-1] / totals[:, -1:].clamp_min(1)


def check_setting(name: str, value: object, low: float, high: float = torch.inf, whole: bool = False) -> None:
    if not isinstance(value, int if whole else int | float) or not low <= value <= high or value == torch.inf:
        span = f"of at least {low}" if high == torch.inf else f"from {low} to {high}"
        raise InputError(f"{name}: got {value!r}; it needs a {'whole ' * whole}number {span}")


class HandWrittenMemory(Memory):
    """Keeps points, and answers with the nearest one in each pixel.

    In a strip or a scan, holes of one or two columns are closed and wider ones keep a coverage of 0. In a picture,
    holes are filled from the nearest pixel. Here `write` takes any number of frames.

    Args:
        blur: Pictures are blurred by a Gaussian of this many pixels,
        blend: and moved this share of the way to the mean colour so far. Squared error pays for both.
    """

    def __init__(self, blur: float = 0.0, blend: float = 0.0) -> None:
        super().__init__()
        check_setting("blur", blur, 0, 100)
        check_setting("blend", blend, 0, 1)
        self.blur, self.blend = blur, blend

    def correct(self, contents: Contents, frames: Frames) -> tuple[Contents, PoseTW]:
        """The poses ``[B, T]`` to write ``frames`` at, and the contents with what it took to find them."""
        return contents, frames.odom_from_camera

    def recall(self, contents: Contents, odom_from_target: PoseTW, camera: Camera) -> Iterable[Cloud]:
        """The points that answer one question ``[B, 1]``, in pieces that are small enough to draw."""
        return ()

    def answer(self, contents: Contents, odom_from_target: PoseTW, camera: Camera, channels: int) -> View:
        """The view for one question ``[B, 1]``."""
        view = draw(self.recall(contents, odom_from_target, camera), odom_from_target, camera, channels)
        if isinstance(camera, AngularCamera):
            return close_gaps(view, camera.wraps)
        return paint(view, mean_appearance(contents), self.blur, self.blend)

    @torch.no_grad()
    def run(self, frames: Frames, queries: Queries, state: MemoryState) -> Step:
        assert queries.camera is not None
        length, span = frames.mask.shape[1], frames_at_once(frames.depth)
        asked = set((queries.after + 1).unique().tolist())
        contents, poses, answers, start = state.contents, state.pose[:, None], [], 0
        for stop in sorted({*asked, *range(span, length, span), length}):
            if stop > start:
                contents, poses = self._take_in(contents, poses, frames[:, start:stop])
            start = stop
            if stop in asked:
                slots, due = select(queries.after == stop - 1)
                for slot, is_due in zip(slots.split(1, 1), due.split(1, 1), strict=True):
                    target = poses[:, -1:] @ queries.current_from_target.take(slot)
                    view = self.answer(contents, target, queries.camera.take(slot), state.channels)
                    answers.append((slot, is_due, view))
        state = replace(state, contents=contents, pose=poses[:, -1])
        return Step(collect(answers, queries, state), state, poses[:, 1:])

    def _take_in(self, contents: Contents, poses: PoseTW, frames: Frames) -> tuple[Contents, PoseTW]:
        """Write ``frames``, and extend the believed ``poses``; a masked frame repeats the pose before it."""
        contents, believed = self.correct(contents, frames)
        contents = self.write(contents, frames.replace(odom_from_camera=believed))
        if isinstance(frames.camera, PinholeCamera):
            totals = torch.cat([frames.appearance.to(poses.dtype).mean((3, 4)), frames.mask[..., None]], 2).sum(1)
            before = contents.get("colour_totals")
            contents = {**contents, "colour_totals": totals + before if isinstance(before, Tensor) else totals}
        latest = (torch.arange(1, frames.mask.shape[1] + 1, device=poses.device) * frames.mask).cummax(1).values
        return contents, PoseTW.cat([poses, PoseTW.cat([poses[:, -1:], believed], 1).take(latest)], 1)


class NoMemory(HandWrittenMemory):
    """Keeps no point: it has nothing for a strip or a scan, and the mean colour so far for a picture."""

    def write(self, contents: Contents, frame: Frames) -> Contents:
        return contents

    def answer(self, contents: Contents, odom_from_target: PoseTW, camera: Camera, channels: int) -> View:
        return replace(super().answer(contents, odom_from_target, camera, channels), depth=None)
