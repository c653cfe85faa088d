"""A batch of walks, with the truth that only exams and losses may read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from vin.errors import InputError
from vin.geometry import Camera, PoseTW
from vin.memory import Frames, Queries

Appearance: TypeAlias = Literal["labels", "rgb", "latent", "none"]


@dataclass(frozen=True, eq=False)
class Episode:
    """Walks ``[B, T]``. The ``sensed_`` images, where given, are what a memory gets in place of the true ones."""

    kind: Appearance
    appearance: Tensor  # [B, T, C, H, W]: one-hot labels, RGB in [0, 1], latents, or no channels
    depth: Tensor  # [B, T, H', W'], metres; 0 for none
    camera: Camera
    world_from_camera: PoseTW  # the reference poses
    odom_from_camera: PoseTW  # the drifting ones
    mask: Tensor | None = None
    sensed_appearance: Tensor | None = None
    sensed_depth: Tensor | None = None
    depth_confidence: Tensor | None = None
    time_s: Tensor | None = None
    colour: Tensor | None = None  # [B, T, 3, H'', W''], beside latents
    has_depth: bool = True  # if not, a memory is given none; a recording without any holds zeros
    has_odometry: bool = True  # if not, a memory is given no poses
    has_reference: bool = True  # if not, `world_from_camera` only repeats the odometry
    check: bool = True  # as in `Frames`

    def __post_init__(self) -> None:
        object.__setattr__(self, "camera", self.camera.expand(*self.depth.shape[:2]))

    @property
    def length(self) -> int:
        return self.depth.shape[1]

    def frames(self) -> Frames:
        """All that a memory may see."""
        depth = self.depth if self.sensed_depth is None else self.sensed_depth
        return Frames(
            self.appearance if self.sensed_appearance is None else self.sensed_appearance,
            depth if self.has_depth else None,
            self.camera,
            self.odom_from_camera if self.has_odometry else None,
            self.mask,
            self.depth_confidence if self.has_depth else None,
            self.time_s,
            self.colour,
            self.check,
        )

    def queries(self, after: Tensor, target: Tensor, mask: Tensor | None = None) -> Queries:
        """Ask, after frames ``after`` ``[B, Q]``, for the views of frames ``target``, by the true motion between."""
        if not self.has_reference:
            raise InputError("episode: it has no reference poses, so the motion to its frames is not known")
        motion = self.world_from_camera.take(after).inverse() @ self.world_from_camera.take(target)
        camera = self.camera.take(target).resized(self.appearance.shape[-1], self.appearance.shape[-2])
        return Queries(after, motion, camera, mask)

    def _map(self, change: Callable[[Any], Any]) -> Episode:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: change(x) for name, x in values.items() if not isinstance(x, str | bool | None)})

    def __getitem__(self, index: Any) -> Episode:
        """Slice the batch and time axes, keeping both: ``episode[:4, 10:20]``."""
        return self._map(lambda value: value[index])

    def to(self, target: torch.device | torch.dtype | str) -> Episode:
        """On another device, or in another floating-point type."""
        is_dtype = isinstance(target, torch.dtype)
        return self._map(
            lambda value: value if is_dtype and (value is self.mask or value is self.time_s) else value.to(target)
        )
