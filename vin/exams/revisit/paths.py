"""Marks of a believed path against the true one."""

from __future__ import annotations

import torch
from torch import Tensor

from vin.geometry import PoseTW

_LOST = 0.3  # metres


def path_error(believed: Tensor, true: Tensor, mask: Tensor | None = None) -> Tensor:
    """The root mean square distance ``[B]`` between positions ``[B, T, 3]`` after the best rigid alignment.

    It is evo's absolute pose error, aligned without scale. Frames outside ``mask`` ``[B, T]`` do not count.
    """
    keep = torch.ones_like(true[..., :1], dtype=torch.bool) if mask is None else mask[..., None]
    count = keep.sum(1, keepdim=True)
    a, b = (x.double().where(keep, 0) for x in (believed, true))
    a, b = ((x - x.sum(1, keepdim=True) / count).where(keep, 0) for x in (a, b))
    left, _, right = torch.linalg.svd(a.mT @ b)
    left[..., 2] *= torch.linalg.det(left @ right)[:, None]  # a rotation, never a reflection
    return ((a @ left @ right - b).square().sum((1, 2)) / count.flatten()).sqrt()


def anchored(believed: PoseTW, true: PoseTW) -> PoseTW:
    """A memory's frame of reference means nothing, so it is chosen to make the first pose right."""
    return true[:, :1] @ believed[:, :1].inverse() @ believed


def mark_tracking(tracked: Tensor, distance: Tensor) -> dict[str, Tensor]:
    """How well ``tracked`` ``[B, T]`` tells the poses whose ``distance`` from the truth is over 30 cm from the rest."""
    is_lost = distance > _LOST
    lost, held = is_lost.sum(1).double(), (~is_lost).sum(1).double()
    return {
        "lost_frames": lost,
        "lost_flagged": (is_lost & (tracked < 0.5)).sum(1) / lost,
        "held_frames": held,
        "held_flagged": (~is_lost & (tracked > 0.5)).sum(1) / held,
    }
