"""What a memory carries from one call to the next."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from vin.geometry import AngularCamera, Camera, PinholeCamera, PoseTW
from vin.modules.table import Table, align
from vin.storage import load_versioned, save_versioned

Contents: TypeAlias = Mapping[str, Tensor | Table]

_FORMAT, _VERSION = "vin-state", 5


@dataclass(frozen=True, eq=False)
class MemoryState:
    """An immutable batch of memories.

    ``contents`` is the memory's own: tables, or tensors ``[B, ...]``. An empty item has no rows and all zeros.
    """

    contents: Contents
    pose: PoseTW  # [B], where the memory believes the last camera was
    camera: Camera  # [B, 1], the last frame's, at the size of its appearance
    channels: int  # of the appearance
    frames_seen: Tensor  # [B]
    made_by: dict[str, Any] | None = None  # the memory's classes and state_settings; unknown in earlier files

    def numbers(self) -> Tensor:
        """How many numbers each item's contents hold, indices included, ``[B]``."""
        total = torch.zeros_like(self.frames_seen)
        for part in self.contents.values():
            total = total + (part.numbers() if isinstance(part, Table) else part.shape[1:].numel())
        return total

    def _map(self, change: Callable[[Tensor], Tensor]) -> MemoryState:
        contents = {name: x.map(change) if isinstance(x, Table) else change(x) for name, x in self.contents.items()}
        camera = self.camera
        if isinstance(camera, PinholeCamera):
            camera = replace(camera, intrinsics=change(camera.intrinsics))
        pose = PoseTW(change(self.pose.tensor()))
        return MemoryState(contents, pose, camera, self.channels, change(self.frames_seen), self.made_by)

    def detach(self) -> MemoryState:
        return self._map(Tensor.detach)

    def to(self, target: torch.device | torch.dtype | str) -> MemoryState:
        """On another device, or in another floating-point type. A state holds geometry, so that is never a half."""
        target = torch.promote_types(target, torch.float32) if isinstance(target, torch.dtype) else target
        is_dtype = isinstance(target, torch.dtype)
        return self._map(lambda x: x if is_dtype and not x.is_floating_point() else x.to(target))

    def reset(self, items: Tensor | Sequence[int] | None = None) -> MemoryState:
        """With ``items`` (indices or a ``[B]`` mask; by default all) emptied, as at the start of an episode."""
        keep = torch.ones_like(self.frames_seen, dtype=torch.bool)
        keep[slice(None) if items is None else items if isinstance(items, Tensor) else list(items)] = False
        emptied = self._map(lambda x: x.masked_fill(~align(keep, x), 0))
        return replace(emptied, pose=self.pose.where(keep), camera=self.camera)

    def save(self, path: str | Path) -> None:
        """Write a file that `load` reads, without unpickling, in this and any later release."""
        state = self.detach().to("cpu")._map(Tensor.clone)  # a view would drag its whole storage along
        contents = {name: vars(x) if isinstance(x, Table) else x for name, x in state.contents.items()}
        # A camera may have been given NumPy numbers, which only unpickling would read back.
        camera = {name: x.item() if isinstance(x, np.generic) else x for name, x in vars(state.camera).items()}
        plain = {"contents": contents, "pose": state.pose.tensor(), "camera": camera}
        save_versioned(path, _FORMAT, _VERSION, vars(state) | plain)

    @classmethod
    def load(cls, path: str | Path) -> MemoryState:
        """Read a saved state onto the CPU."""
        saved: dict[str, Any] = load_versioned(path, _FORMAT, _VERSION)
        contents = {name: Table(**x) if isinstance(x, dict) else x for name, x in saved["contents"].items()}
        camera = (PinholeCamera if "intrinsics" in saved["camera"] else AngularCamera)(**saved["camera"])
        pose = PoseTW(saved["pose"])
        return cls(contents, pose, camera, saved["channels"], saved["frames_seen"], saved.get("made_by"))
