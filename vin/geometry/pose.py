"""Rigid transforms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from vin.geometry.validity import is_affine


class _WrapsTensor(Protocol):
    def tensor(self) -> Tensor: ...


def _apply(rotation: Tensor, vectors: Tensor) -> Tensor:
    # Not a matmul: autocast and TF32 would round positions to centimetres.
    turned = rotation[..., 0] * vectors[..., 0:1]
    turned = torch.addcmul(turned, rotation[..., 1], vectors[..., 1:2])
    return torch.addcmul(turned, rotation[..., 2], vectors[..., 2:3])


class PoseTW:
    """A batch of rigid transforms, stored as ``[..., 12]``: the rotation row by row, then the translation.

    Indexing and shapes refer to the batch axes alone, and every operation broadcasts over them.

    >>> world_from_robot = PoseTW.from_yaw(torch.tensor(0.0), torch.tensor([1.0, 2.0, 0.0]))
    >>> (world_from_robot @ world_from_robot).t
    tensor([2., 4., 0.])
    """

    __slots__ = ("_data",)

    def __init__(self, data: Tensor) -> None:
        if data.ndim == 0 or data.shape[-1] != 12:
            raise ValueError(f"PoseTW: got shape {list(data.shape)}; it needs [..., 12]")
        self._data = data if data.dtype in (torch.float32, torch.float64) else data.float()

    @classmethod
    def from_Rt(cls, rotation: Tensor, translation: Tensor) -> PoseTW:
        """From rotations ``[..., 3, 3]`` and translations ``[..., 3]``."""
        rows, _ = torch.broadcast_tensors(rotation.flatten(-2), translation[..., :1])
        return cls(torch.cat([rows, translation.expand(*rows.shape[:-1], 3)], -1))

    @classmethod
    def from_matrix(cls, matrix: Tensor) -> PoseTW:
        """From matrices ``[..., 4, 4]``. A transposed one gets a position of NaN, which a memory refuses."""
        position = matrix[..., :3, 3] * 1.0  # whole numbers have no NaN
        is_transposed = ~is_affine(matrix) & (position.abs() < 1e-6).all(-1)
        return cls.from_Rt(matrix[..., :3, :3], position.masked_fill(is_transposed[..., None], torch.nan))

    @classmethod
    def from_yaw(cls, yaw: Tensor, translation: Tensor) -> PoseTW:
        """A turn about z by ``yaw`` ``[...]``, then a shift by ``translation`` ``[..., 2 or 3]``."""
        cos, sin, zero = yaw.cos(), yaw.sin(), torch.zeros_like(yaw)
        rotation = torch.stack([cos, -sin, zero, sin, cos, zero, zero, zero, zero + 1], -1).unflatten(-1, (3, 3))
        return cls.from_Rt(rotation, torch.nn.functional.pad(translation, (0, 3 - translation.shape[-1])))

    @classmethod
    def level_camera(cls, heading: Tensor, position: Tensor) -> PoseTW:
        """World-from-camera of an upright camera at ``position`` that looks ``heading`` anticlockwise from +x."""
        body_from_camera = heading.new_tensor([0, 0, 1, -1, 0, 0, 0, -1, 0, 0, 0, 0])
        return cls.from_yaw(heading, position).compose(cls(body_from_camera))

    @classmethod
    def identity(
        cls, *shape: int, dtype: torch.dtype | None = None, device: torch.device | str | None = None
    ) -> PoseTW:
        return cls(torch.eye(4, 3, dtype=dtype, device=device).flatten().repeat(*shape, 1).view(*shape, 12))

    @classmethod
    def cat(cls, poses: Sequence[PoseTW], dim: int = 0) -> PoseTW:
        return cls(torch.cat([pose._data for pose in poses], dim - (dim < 0)))

    @classmethod
    def stack(cls, poses: Sequence[PoseTW], dim: int = 0) -> PoseTW:
        return cls(torch.stack([pose._data for pose in poses], dim - (dim < 0)))

    def tensor(self) -> Tensor:
        """The wrapped ``[..., 12]`` tensor."""
        return self._data

    def matrix(self) -> Tensor:
        """Homogeneous matrices ``[..., 4, 4]``."""
        last_row = torch.eye(4, dtype=self.dtype, device=self.device)[3:].expand(*self.shape, 1, 4)
        return torch.cat([torch.cat([self.R, self.t[..., None]], -1), last_row], -2)

    @property
    def R(self) -> Tensor:
        """Rotations ``[..., 3, 3]``."""
        return self._data[..., :9].unflatten(-1, (3, 3))

    @property
    def t(self) -> Tensor:
        """Translations ``[..., 3]``."""
        return self._data[..., 9:]

    @property
    def shape(self) -> torch.Size:
        return self._data.shape[:-1]

    @property
    def dtype(self) -> torch.dtype:
        return self._data.dtype

    @property
    def device(self) -> torch.device:
        return self._data.device

    def yaw(self) -> Tensor:
        """The angle of the turn about z that is nearest to the rotation."""
        return torch.atan2(self._data[..., 3] - self._data[..., 1], self._data[..., 0] + self._data[..., 4])

    def rotate(self, vectors: Tensor) -> Tensor:
        """Turn ``vectors`` ``[..., 3]``, whose batch axes broadcast with the pose's."""
        return _apply(self.R, vectors)

    def transform(self, points: Tensor) -> Tensor:
        """Move ``points`` ``[..., 3]``, whose batch axes broadcast with the pose's."""
        return _apply(self.R, points) + self.t

    def inverse(self) -> PoseTW:
        back = self.R.mT
        return PoseTW.from_Rt(back, -_apply(back, self.t))

    def compose(self, other: PoseLike) -> PoseTW:
        """``a_from_b.compose(b_from_c)`` is ``a_from_c``. So is ``@``, which torch.compile traces for tensors alone."""
        other = as_pose(other, "the pose to compose with")
        return PoseTW.from_Rt(_apply(self.R[..., None, :, :], other.R.mT).mT, self.transform(other.t))

    __matmul__ = compose

    def where(self, keep: Tensor, other: PoseTW | None = None) -> PoseTW:
        """This pose where ``keep`` holds; elsewhere ``other``, by default the identity."""
        other = PoseTW.identity(dtype=self.dtype, device=self.device) if other is None else other
        return PoseTW(torch.where(keep[..., None], self._data, other._data))

    def take(self, index: Tensor) -> PoseTW:
        """From poses ``[B, T]``, those at ``index`` ``[B, Q]``."""
        return PoseTW(self._data.gather(1, index[..., None].expand(-1, -1, 12)))

    def __getitem__(self, index: Any) -> PoseTW:
        index = index if isinstance(index, tuple) else (index,)
        return PoseTW(self._data[(*index, slice(None))])

    def expand(self, *shape: int) -> PoseTW:
        return PoseTW(self._data.expand(*shape, 12))

    def reshape(self, *shape: int) -> PoseTW:
        return PoseTW(self._data.reshape(*shape, 12))

    def to(self, *args: Any, **kwargs: Any) -> PoseTW:
        return PoseTW(self._data.to(*args, **kwargs))

    def detach(self) -> PoseTW:
        return PoseTW(self._data.detach())

    def __repr__(self) -> str:
        return f"PoseTW(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"


PoseLike: TypeAlias = PoseTW | Tensor | _WrapsTensor


def as_pose(pose: PoseLike, name: str = "pose") -> PoseTW:
    """Accept a `PoseTW`, a ``[..., 12]`` or ``[..., 4, 4]`` tensor, or an object with ``.tensor()``."""
    if isinstance(pose, PoseTW):
        return pose
    if not isinstance(pose, Tensor) and not hasattr(pose, "tensor"):
        raise TypeError(f"{name}: got {type(pose).__name__}; it needs a PoseTW or a tensor")
    data = pose if isinstance(pose, Tensor) else pose.tensor()
    if data.shape[-2:] == (4, 4):
        return PoseTW.from_matrix(data)
    if data.shape[-1:] != (12,):
        raise ValueError(f"{name}: got shape {list(data.shape)}; it needs [..., 12] or [..., 4, 4]")
    return PoseTW(data)
