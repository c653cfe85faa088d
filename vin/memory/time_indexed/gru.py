"""A recurrent memory of fixed size."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vin.geometry import PoseTW
from vin.geometry.solver import full_precision
from vin.memory.state import Contents, MemoryState
from vin.memory.time_indexed.base import OCTAVES, Question, TimeIndexedMemory, check_counts
from vin.memory.time_indexed.decoder import Recalled
from vin.memory.time_indexed.tokens import mlp, resize, waves
from vin.modules import filters
from vin.modules.table import Table, take_rows

_POOLED = 4  # tokens along the side of a frame's summary, and of what the hidden state is read as
_POSE_CUES = 12 + 6 * OCTAVES
_LONGEST_MEMORY = 200  # frames; the update gates start with time constants up to this


def _pose_cues(pose: PoseTW, like: Tensor) -> Tensor:
    return torch.cat([pose.R.flatten(-2), pose.t.asinh(), waves(pose.t / 2, OCTAVES)], -1).to(like.dtype)


class GruMemory(TimeIndexedMemory):
    """A GRU over the frames, told each one's motion and its pose relative to the first.

    Args:
        hidden: Numbers in the state. The other arguments are those of `TimeIndexedMemory`.
    """

    def __init__(
        self,
        channels: int = 3,
        appearance: str = "rgb",
        hidden: int = 1024,
        patch: int = 8,
        features: int = 64,
        width: int = 128,
        layers: int = 3,
        side: int = 64,
        decoder_widths: Sequence[int] = (32, 64, 96, 128),
    ) -> None:
        super().__init__(channels, appearance, patch, features, width, layers, side, decoder_widths)
        check_counts(hidden=hidden)
        self.summary = nn.Linear(_POOLED**2 * features, 4 * width)
        self.motion = mlp(2 * _POSE_CUES, width, 4 * width)
        self.norm = nn.LayerNorm(4 * width)  # keeps the gates from saturating
        self.gru = nn.GRU(4 * width, hidden, batch_first=True)
        self.slots = nn.Linear(hidden, _POOLED**2 * width)
        self.target = mlp(2 * (_POSE_CUES + 6), 2 * width, width)
        with torch.no_grad():
            # At first the poses are noise, and would drown what the frames show.
            self.get_parameter("motion.2.weight").mul_(0.1)
            self.get_parameter("target.2.weight").mul_(0.1)
            self.slots.weight.mul_(3)
            update_gate = self.gru.get_parameter("bias_hh_l0")[hidden : 2 * hidden]
            update_gate.copy_(torch.logspace(-1, 1, hidden, base=_LONGEST_MEMORY).clamp_min(0.3).log())

    def remember(self, state: MemoryState, arriving: Table | None) -> tuple[Contents, Contents]:
        batch, like = len(state.frames_seen), self.slots.weight
        hidden = state.contents.get("hidden", like.new_zeros(batch, self.gru.hidden_size))
        home = state.contents.get("home", state.pose.tensor())
        assert isinstance(hidden, Tensor) and isinstance(home, Tensor)
        states = hidden[:, None]
        if arriving is not None:
            rows = arriving.take(arriving.mask.argsort(dim=1, descending=True, stable=True))
            poses, is_new = PoseTW(rows["pose"]), state.frames_seen == 0
            home = rows["pose"][:, 0].where(is_new[:, None], home)
            before = PoseTW.cat([state.pose.where(~is_new, poses[:, 0])[:, None], poses[:, :-1]], 1)
            cues = [_pose_cues(origin.inverse() @ poses, like) for origin in (before, PoseTW(home)[:, None])]
            pooled = filters.resize(rows["features"].flatten(0, 1).movedim(-1, 1), (_POOLED, _POOLED), "area")
            inputs = self.summary(pooled.reshape(batch, rows.rows, -1)) + self.motion(torch.cat(cues, -1))
            with full_precision(like):
                # It has no dropout, and cuDNN gives gradients only in training mode.
                outputs, _ = self.gru.train()(self.norm(inputs.to(like.dtype)), hidden[None].contiguous())
            states = torch.cat([states, outputs], 1)
            hidden = take_rows(states, rows.mask.sum(1))
        return {"states": states, "home": home, "first": state.frames_seen}, {"hidden": hidden, "home": home}

    def recall(self, history: Contents, question: Question) -> Recalled:
        states, home, first = history["states"], history["home"], history["first"]
        assert isinstance(states, Tensor) and isinstance(home, Tensor) and isinstance(first, Tensor)
        cues = []
        for origin in (question.odom_from_current, PoseTW(home)[:, None]):
            target = (origin.inverse() @ question.odom_from_target).to(states.dtype)[:, :, None]
            rays = target.rotate(question.rays)
            moments = torch.linalg.cross(target.t.expand_as(rays), rays).asinh()
            cues += [rays, moments, _pose_cues(target, states).expand(-1, -1, rays.shape[2], -1)]
        slots = self.slots(take_rows(states, question.frames_seen - first[:, None]))
        slots = slots.unflatten(-1, (-1, _POOLED, _POOLED))
        # As in a usual recurrent world model, the state is also decoded straight to a picture.
        laid_out = resize(slots.flatten(0, 1), question.camera.height, question.camera.width).flatten(2).mT
        return Recalled(
            slots.flatten(3).mT, rays=self.target(torch.cat(cues, -1)) + laid_out.unflatten(0, slots.shape[:2])
        )
