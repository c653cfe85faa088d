"""What the time-indexed memories share: frames become tokens, and recalled tokens become a view."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from vin.errors import InputError
from vin.geometry import Camera, PoseTW
from vin.memory.base import Memory, Step, collect
from vin.memory.records import Frames, Queries, View
from vin.memory.state import Contents, MemoryState
from vin.memory.time_indexed.decoder import HEADS, Recalled, TokenDecoder
from vin.memory.time_indexed.tokens import Tokeniser, mlp, token_camera, waves
from vin.modules.table import Table

OCTAVES = 5
_APPEARANCES = ("labels", "rgb", "latent", "none")
_VIEWS_AT_ONCE = 64  # bounds the attention maps of a call with many questions


def check_counts(**counts: int) -> None:
    for name, value in counts.items():
        if value < 1 or value != int(value):
            raise InputError(f"{name}: got {value}; it needs a whole number, at least 1")


class Question(NamedTuple):
    frames_seen: Tensor  # [B, Q], since the start of the episode
    odom_from_current: PoseTW  # [B, Q]
    odom_from_target: PoseTW  # [B, Q]
    camera: Camera  # the target's, with one pixel per token
    rays: Tensor  # [B, Q, rows * columns, 3], unit vectors in the target's frame
    cells: Tensor  # [rows * columns, 2], the column and row of each ray


class TimeIndexedMemory(Memory):
    """Takes all the frames of a call at once. A subclass implements `remember` and `recall`.

    Args:
        channels: Of the appearance.
        appearance: ``labels`` (one-hot), ``rgb``, ``latent`` or ``none``.
        patch: Pixels along the side of a token.
        features: Numbers in a frame's token.
        width: Of the transformer that reads.
        layers: Of the transformer that reads.
        side: Larger pictures are shrunk to this many pixels each way, and the answers enlarged.
        decoder_widths: The U-Net's channels at each of its scales.
    """

    state_settings = ("appearance", "patch", "features", "width", "side", "hidden")

    def __init__(
        self,
        channels: int,
        appearance: str,
        patch: int,
        features: int,
        width: int,
        layers: int,
        side: int,
        decoder_widths: Sequence[int],
    ) -> None:
        super().__init__()
        if appearance not in _APPEARANCES:
            raise InputError(f"appearance: got {appearance!r}; it needs one of {', '.join(_APPEARANCES)}")
        check_counts(patch=patch, features=features, width=width, layers=layers, side=side)
        if width % HEADS:
            raise InputError(f"width: got {width}; it needs a multiple of {HEADS}")
        self.patch, self.side = patch, side
        self.tokeniser = Tokeniser(channels, features, patch, side)
        self.ray = mlp(7 + 4 * OCTAVES, width, width)
        self.decoder = TokenDecoder(channels, appearance == "labels", width, layers, patch, decoder_widths)

    def remember(self, state: MemoryState, arriving: Table | None) -> tuple[Contents, Contents]:
        """All that this call's questions may draw on, and the contents to carry on with.

        ``arriving`` has a row per frame: its ``features``, ``points``, ``pose``, and ``number`` in the episode.
        """
        raise NotImplementedError

    def recall(self, history: Contents, question: Question) -> Recalled:
        """The tokens for each question, from the first ``question.frames_seen`` frames alone."""
        raise NotImplementedError

    def run(self, frames: Frames, queries: Queries, state: MemoryState) -> Step:
        batch, length = frames.mask.shape
        seen = state.frames_seen[:, None] + functional.pad(frames.mask.cumsum(1), (1, 0))
        # A masked frame leaves the memory at the pose of the last real one.
        latest = torch.searchsorted(seen, seen)
        poses = PoseTW.cat([state.pose[:, None], frames.odom_from_camera], 1).take(latest)
        arriving = None
        if length:
            features, points = self.tokeniser(frames)
            pose = frames.odom_from_camera.tensor()
            arriving = Table(
                {"features": features, "points": points, "pose": pose, "number": seen[:, :-1]}, frames.mask
            )
        history, contents = self.remember(state, arriving)

        at_once = max(_VIEWS_AT_ONCE // batch, 1)
        groups = (queries[:, first : first + at_once] for first in range(0, queries.after.shape[1], at_once))
        views = [self._answer(history, group, seen, poses) for group in groups]
        view = views[0].map(lambda *parts: torch.cat(parts, 1), *views[1:]) if views else collect([], queries, state)
        return Step(view, replace(state, contents=contents, pose=poses[:, -1]), poses[:, 1:])

    def _answer(self, history: Contents, queries: Queries, seen: Tensor, poses: PoseTW) -> View:
        assert queries.camera is not None
        like, current = self.decoder.registers, poses.take(queries.after + 1)
        target = current @ queries.current_from_target.to(current.dtype)
        camera = token_camera(queries.camera, self.patch, self.side).to(like.dtype)
        grid = camera.height, camera.width
        rays = functional.normalize(camera.unproject(like.new_ones(*target.shape, *grid)), dim=-1).flatten(2, 3)
        cells = torch.cartesian_prod(*(torch.arange(size, device=like.device) for size in grid)).flip(1).to(like.dtype)
        up = target.R[:, :, None, 2].to(like.dtype).expand_as(rays)
        cues = [rays, up, (rays * up).sum(-1, keepdim=True), waves(cells, OCTAVES).expand(*target.shape, -1, -1)]
        question = Question(seen.gather(1, queries.after + 1), current, target, camera, rays, cells)
        asked = self.ray(torch.cat(cues, -1)).unflatten(2, grid)
        return self.decoder(asked, self.recall(history, question), queries.camera.height, queries.camera.width)
