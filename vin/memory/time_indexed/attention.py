"""Memories that keep frames as tokens, and attend to some of them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vin.geometry import PoseTW
from vin.memory.state import Contents, MemoryState
from vin.memory.time_indexed.base import OCTAVES, Question, TimeIndexedMemory, check_counts
from vin.memory.time_indexed.decoder import HEADS, Recalled
from vin.memory.time_indexed.projection import project_tokens, retrieve_by_overlap
from vin.memory.time_indexed.tokens import mlp, waves
from vin.modules.table import Table, take_rows

_EXCLUDED = 1e4  # a distance at which a token gets no attention
_OCCLUSION = 2.0  # cells of distance for each factor of e behind the nearest token


class FrameAttention(TimeIndexedMemory):
    """Cross-attention from the target's rays to the tokens of chosen frames.

    A token is told where it falls in the target's picture and how its view has changed. Each head's logits also fall
    with the distance in that picture, at a slope of its own, so that the geometry need not be learned first.
    """

    slopes: Tensor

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
        super().__init__(channels, appearance, patch, features, width, layers, side, decoder_widths)
        self.content = nn.Linear(features, width)
        self.placed = mlp(features + 11 + 4 * OCTAVES, width, width)
        self.register_buffer("slopes", -torch.logspace(2.5, -1, HEADS, base=2.0), persistent=False)

    def keeps(self, number: Tensor, frames_seen: Tensor) -> Tensor:
        """Whether the frame of that ``number`` is still stored once ``frames_seen`` have arrived."""
        raise NotImplementedError

    def choose(self, frames: Table, allowed: Tensor, question: Question) -> tuple[Tensor, Tensor]:
        """Indices and a mask ``[B, Q, K]`` of the frames to attend to, among those ``allowed`` ``[B, Q, N]``."""
        raise NotImplementedError

    def remember(self, state: MemoryState, arriving: Table | None) -> tuple[Contents, Contents]:
        if arriving is None:
            return state.contents, state.contents
        stored = state.contents.get("frames")
        frames = stored.append(arriving) if isinstance(stored, Table) else arriving
        seen = state.frames_seen + arriving.mask.sum(1)
        return {"frames": frames}, {"frames": frames.keep(self.keeps(frames["number"], seen[:, None])).compact(1)}

    def recall(self, history: Contents, question: Question) -> Recalled:
        frames, now = history["frames"], question.frames_seen[..., None]
        assert isinstance(frames, Table)
        number = frames["number"][:, None]
        index, exists = self.choose(frames, frames.mask[:, None] & (number < now) & self.keeps(number, now), question)
        poses = question.odom_from_target.inverse()[:, :, None] @ PoseTW(take_rows(frames["pose"], index))
        seen = project_tokens(take_rows(frames["points"], index).flatten(3, 4), poses, exists, question.camera)
        age = (now - take_rows(frames["number"], index)).clamp_min(1).to(seen.behind.dtype).log() / 4
        alike = (seen.ray * seen.source_ray).sum(-1)
        scalars = seen.log_depth - 1, (4 * seen.behind).tanh(), seen.log_zoom, alike, age[..., None].expand_as(alike)
        cues = [torch.stack(scalars, -1), seen.ray, seen.source_ray - seen.ray, waves(seen.pixel, OCTAVES)]
        features = take_rows(frames["features"], index).flatten(3, 4)
        tokens = self.content(features) + self.placed(torch.cat([features, *cues], -1))

        with torch.no_grad():
            column, row = seen.pixel.flatten(2, 3)[:, :, None].unbind(-1)
            distance = torch.hypot(column - question.cells[:, :1], row - question.cells[:, 1:])
            distance += (_OCCLUSION * seen.behind + 1 - alike).where(seen.usable, _EXCLUDED).flatten(2)[:, :, None]
            bias = distance.to(tokens.dtype)[:, :, None] * self.slopes.to(tokens.dtype)[:, None, None]
        return Recalled(tokens.flatten(2, 3), bias)


class WindowedTransformer(FrameAttention):
    """Attends to the latest frames, and forgets the rest.

    Args:
        window: Frames kept. The other arguments are those of `TimeIndexedMemory`.
    """

    def __init__(
        self,
        channels: int = 3,
        appearance: str = "rgb",
        window: int = 64,
        patch: int = 8,
        features: int = 96,
        width: int = 128,
        layers: int = 3,
        side: int = 64,
        decoder_widths: Sequence[int] = (32, 64, 96, 128),
    ) -> None:
        super().__init__(channels, appearance, patch, features, width, layers, side, decoder_widths)
        check_counts(window=window)
        self.window = window

    def keeps(self, number: Tensor, frames_seen: Tensor) -> Tensor:
        return number >= frames_seen - self.window

    def choose(self, frames: Table, allowed: Tensor, question: Question) -> tuple[Tensor, Tensor]:
        index = allowed.argsort(dim=2, descending=True, stable=True)[..., : self.window]
        return index, allowed.gather(2, index)


class KeyframeAttention(FrameAttention):
    """Keeps keyframes for good, and attends to those whose fields of view together cover the target's.

    Args:
        retrieved: Keyframes for each question.
        every: Frames from one keyframe to the next. The other arguments are those of `TimeIndexedMemory`.
    """

    def __init__(
        self,
        channels: int = 3,
        appearance: str = "rgb",
        retrieved: int = 8,
        every: int = 1,
        patch: int = 4,
        features: int = 48,
        width: int = 128,
        layers: int = 3,
        side: int = 64,
        decoder_widths: Sequence[int] = (32, 64, 96, 128),
    ) -> None:
        super().__init__(channels, appearance, patch, features, width, layers, side, decoder_widths)
        check_counts(retrieved=retrieved, every=every)
        self.retrieved, self.every = retrieved, every

    def keeps(self, number: Tensor, frames_seen: Tensor) -> Tensor:
        return (number % self.every == 0) | (number == frames_seen - 1)

    @torch.no_grad()
    def choose(self, frames: Table, allowed: Tensor, question: Question) -> tuple[Tensor, Tensor]:
        poses = question.odom_from_target.inverse()[:, :, None] @ PoseTW(frames["pose"])[:, None]
        seen = project_tokens(frames["points"].flatten(2, 3)[:, None], poses, allowed, question.camera)
        return retrieve_by_overlap(seen, len(question.cells), allowed, self.retrieved)
