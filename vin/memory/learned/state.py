"""The state as of the last commit, in the form that the method works on, and its stored form."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from vin.geometry import PoseTW
from vin.memory.learned.atlas import UNCONNECTED, Atlas
from vin.memory.learned.belief import Belief
from vin.memory.learned.keyframes import Keyframes
from vin.memory.learned.light import EVIDENCE
from vin.memory.learned.recognise import no_descriptors
from vin.memory.learned.suspicion import SUSPICION
from vin.memory.state import Contents
from vin.modules.table import Table, align


@dataclass(frozen=True, eq=False)
class Committed:
    cells: Table  # in the map's frame; a closure moves each with the place that owns it
    atlas: Atlas
    pose: PoseTW  # [B], map-from-camera of the committed frame
    correction: PoseTW  # [B], map-from-home: the drift found so far
    belief: Belief
    keyframes: Keyframes
    descriptors: Table  # of the keyframes; see `recognise`
    suspicion: Tensor  # see `suspicion`
    light: Tensor  # see `light`
    scale: Tensor | None = None  # see `scale`; the pose is in the user's unit all the same

    @classmethod
    def empty(cls, cells: Table, keyframes: Keyframes) -> Committed:
        like = cells["size"][:, 0]
        identity = PoseTW.identity(len(like)).to(like)
        scale = torch.zeros_like(like) if "confidence" in keyframes.pages[0] else None
        suspicion, light = like.new_zeros(len(like), SUSPICION), like.new_zeros(len(like), *EVIDENCE)
        rest = keyframes, no_descriptors(keyframes.table), suspicion, light, scale
        return cls(cells, Atlas.empty(like), identity, identity, Belief.empty(like), *rest)

    @classmethod
    def of(cls, contents: Contents) -> Committed:
        stored: dict[str, Any] = dict(contents)
        atlas = Atlas(stored["places"], stored["edges"], stored["place"])
        belief = Belief(*(stored[name] for name in Belief._fields))
        pose, correction = (PoseTW(stored[name]).where(atlas.places.mask.any(1)) for name in ("pose", "correction"))
        suspicion = stored.get("suspicion", pose.t.new_zeros(len(pose.t), SUSPICION))
        rest = Keyframes.of(contents), stored["descriptors"], suspicion, stored["light"], stored.get("scale")
        return cls(stored["cells"], atlas, pose, correction, belief, *rest)

    @cached_property
    def odometry(self) -> PoseTW:
        """Where the odometry put the committed frame, ``[B]``."""
        return self.correction.inverse() @ self.pose

    def latest_odometry(self, pending: Table) -> PoseTW:
        """That of the last frame before a call. Pending frames fill their table from the left."""
        path = PoseTW.cat([self.odometry[:, None], PoseTW(pending["odometry"])], 1)
        return path.take(pending.mask.sum(1, keepdim=True))[:, 0]

    @property
    def reported(self) -> PoseTW:
        """The committed pose as users get it. Odometry that is on trial is given back as it came."""
        return self.odometry.where(self.belief.is_on_trial(), self.pose)

    def placed(self, items: Tensor) -> Committed:
        """For reading: without those parts of the maps of ``items`` ``[B]`` that are not tied to the current place."""
        if not items.any():
            return self
        known = (self.atlas.places["reach"] < UNCONNECTED) | ~items[:, None]
        cells, table = (x.keep(known.gather(1, x["owner"])) for x in (self.cells, self.keyframes.table))
        return replace(self, cells=cells, keyframes=replace(self.keyframes, table=table))

    def contents(self) -> Contents:
        """What a state keeps."""
        atlas = self.atlas
        tables = {"places": atlas.places, "edges": atlas.edges, "cells": self.cells, "descriptors": self.descriptors}
        tensors = {"place": atlas.current, "pose": self.pose.tensor(), "correction": self.correction.tensor()}
        tensors |= {"suspicion": self.suspicion} | ({} if self.scale is None else {"scale": self.scale})
        return {"light": self.light, **tables, **self.keyframes.contents(), **tensors, **self.belief._asdict()}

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
            self.correction.where(items, other.correction),
            Belief(*(torch.where(align(items, a), a, b) for a, b in zip(self.belief, other.belief, strict=True))),
            self.keyframes,  # which are taken for those items alone
            self.descriptors,  # likewise
            self.suspicion,  # likewise
            self.light,  # likewise
            self.scale,
        )
