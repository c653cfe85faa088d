"""The state as of the last commit, in the form that the method works on, and its stored form."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vin.geometry import PoseTW, yaw_pose
from vin.memory.learned.atlas import Atlas
from vin.memory.learned.chunk import level
from vin.memory.learned.keyframes import Keyframes
from vin.memory.learned.odometry import Belief
from vin.memory.state import Contents
from vin.modules.cells import move
from vin.modules.table import Table, align, take_rows


@dataclass(frozen=True, eq=False)
class Committed:
    """Here the cells are in the map's frame. Stored, each is in the frame of the place that owns it."""

    cells: Table
    atlas: Atlas
    pose: PoseTW  # [B], map-from-camera of the committed frame
    correction: Tensor  # [B, 4], map-from-home: the drift found so far
    belief: Belief
    keyframes: Keyframes
    scale: Tensor | None = None  # see `scale`; the pose is in the user's unit all the same

    @classmethod
    def empty(cls, cells: Table, descriptor: tuple[int, ...], keyframes: Keyframes) -> Committed:
        like = cells["size"][:, 0]
        belief = Belief.empty(like)
        atlas, pose = Atlas.empty(like, descriptor), PoseTW.identity(len(like)).to(like)
        scale = torch.zeros_like(like) if "confidence" in keyframes.pages[0] else None
        return cls(cells, atlas, pose, belief.drift, belief, keyframes, scale)

    @classmethod
    def of(cls, contents: Contents) -> Committed:
        stored: dict[str, Any] = dict(contents)
        atlas = Atlas(stored["places"], stored["edges"], stored["place"])
        cells = move(stored["cells"], atlas.anchor(stored["cells"]["owner"]))
        belief = Belief(*(stored[name] for name in Belief._fields))
        pose = PoseTW(stored["pose"]).where(atlas.places.mask.any(1))
        return cls(cells, atlas, pose, stored["correction"], belief, Keyframes.of(contents), stored.get("scale"))

    @property
    def odometry(self) -> Tensor:
        """The heading and position that the odometry gave the committed frame, ``[B, 4]``."""
        return yaw_pose.between(self.correction, level(self.pose))

    def contents(self, unchanged_cells: Tensor | Table | None = None) -> Contents:
        """What a state keeps. Cells that no commit has touched are passed through, and spared the round trip."""
        atlas, cells = self.atlas, unchanged_cells
        if cells is None:
            cells = move(self.cells, take_rows(yaw_pose.invert(atlas.places["anchor"]), self.cells["owner"]))
        tables = {"places": atlas.places, "edges": atlas.edges, "cells": cells}
        tensors = {"place": atlas.current, "pose": self.pose.tensor(), "correction": self.correction}
        tensors |= {} if self.scale is None else {"scale": self.scale}
        return {**tables, **self.keyframes.contents(), **tensors, **self.belief._asdict()}

    def where(self, items: Tensor, other: Committed) -> Committed:
        """This for ``items`` ``[B]``, and ``other`` for the rest."""
        if items.all():
            return self
        ours, theirs = self.atlas, other.atlas
        current = ours.current.where(items, theirs.current)
        return Committed(
            self.cells.where(items, other.cells),
            Atlas(ours.places.where(items, theirs.places), ours.edges.where(items, theirs.edges), current),
            self.pose.where(items, other.pose),
            self.correction.where(items[:, None], other.correction),
            Belief(*(torch.where(align(items, a), a, b) for a, b in zip(self.belief, other.belief, strict=True))),
            self.keyframes,  # which are taken for those items alone
            self.scale,  # likewise
        )
