"""Learned states of format versions 1 to 4 become today's."""

from dataclasses import replace

import torch
from torch import Tensor

from vin.memory.learned.change import thumbnails
from vin.memory.learned.grids import at_most, size_of
from vin.memory.learned.keyframes import Keyframes
from vin.memory.learned.light import EVIDENCE
from vin.memory.learned.settings import EncodeSettings
from vin.memory.migration.poses import upgrade_poses
from vin.memory.state import MemoryState
from vin.modules.filters import resize
from vin.modules.table import Table

UNNUMBERED = -2  # the frame of a picture that was stored without its number


def upgrade_state(state: MemoryState, settings: EncodeSettings) -> MemoryState:
    """``state`` itself, unless an earlier release made it."""
    if not state.contents or "keyframes" in state.contents:
        return state
    old = dict(state.contents)
    pending, steps, snapshots = old["pending"], old["steps"], old.pop("snapshots", None)
    assert isinstance(pending, Table) and isinstance(steps, Tensor)
    old.pop("record", None)
    size, features, depth = (state.camera.height, state.camera.width), pending["features"], pending["depth"]
    if settings.keeps_appearance:
        picture, depth = (
            resize(features[..., : state.channels].movedim(-1, 2), size),
            depth * features[..., state.channels],
        )
    else:
        picture = depth.new_zeros(*pending.mask.shape, state.channels, *size)
    frame = state.frames_seen[:, None] - pending.mask.sum(1, keepdim=True) + pending.mask.cumsum(1) - 1
    pending = pending.update(frame=frame * pending.mask, **_pictures(picture, depth, settings))
    keyframes = Keyframes.empty(pending)
    if isinstance(snapshots, Table):
        colour, depth = snapshots["picture"][:, :, :3], snapshots["picture"][:, :, 3]
        columns = {name: snapshots[name] for name in ("owner", "pose", "intrinsics")}
        columns |= _pictures(resize(colour, size), depth, settings)
        columns["frame"] = torch.full_like(snapshots["owner"], UNNUMBERED)
        keyframes = keyframes.put(snapshots.mask.cumsum(1) - 1, Table(columns, snapshots.mask))
    old["light"] = steps.new_zeros(len(steps), *EVIDENCE).to(depth)
    return replace(state, contents=upgrade_poses({**old, "pending": pending, **keyframes.contents()}))


def _pictures(picture: Tensor, depth: Tensor, settings: EncodeSettings) -> dict[str, Tensor]:
    thumbnail = thumbnails(depth, picture if settings.appearance == "rgb" else None, at_most(size_of(depth), 192))
    return {"picture": picture, "picture_depth": depth, "thumbnail": thumbnail}
