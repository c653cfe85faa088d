"""How often a memory tells two posts of one colour apart."""

from __future__ import annotations

import torch
from torch import Tensor

from vin.data import Episode
from vin.data.worlds.yard import POST_RADIUS
from vin.exams.revisit.task import Marks
from vin.geometry import PoseTW
from vin.memory import Memory
from vin.memory.handwritten import ClosureMemory
from vin.memory.handwritten.closure import detect_posts


def right_pairings(memory: Memory, poses: PoseTW, episode: Episode, twins: Tensor, lap: int) -> Marks:
    """How many ``pairings`` of the ``twins`` ``[B, 2, 2]`` were made, and the share of them that were right.

    For `ClosureMemory` these are its registry's. For any other memory each detection after lap 1 is placed by the
    believed ``poses``, and paired with the twin that lap 1's believed poses put nearer.
    """
    landing = episode.world_from_camera[:, :, None].transform(episode.camera.unproject(episode.depth)[:, :, 0])
    distance, twin = (landing[..., None, :2] - twins[:, None, None]).norm(dim=-1).min(-1)
    shown = twin.where(distance < POST_RADIUS + 1e-6, -1)  # [B, T, W]: the twin in each column, or -1
    if isinstance(memory, ClosureMemory):
        made, right = _by_registry(memory, episode, shown)
    else:
        made, right = _by_poses(poses, episode, twins, shown, lap)
    return {"pairings": made.sum((1, 2)), "right_pairings": (made & right).sum((1, 2)).double() / made.sum((1, 2))}


def _by_registry(memory: ClosureMemory, episode: Episode, shown: Tensor) -> tuple[Tensor, Tensor]:
    column, entry, is_closure = memory.pairings(episode.frames())
    detected = shown.gather(2, column)
    # An entry stands for the post whose detection founded it.
    rows = entry.flatten(1) + 1
    order = torch.arange(rows.shape[1]).expand_as(rows)
    founder = rows.new_zeros(len(rows), int(rows.max()) + 1).scatter_reduce_(1, rows, order, "amin", include_self=False)
    return is_closure & (detected >= 0), detected == detected.flatten(1).gather(1, founder.gather(1, rows)).view_as(
        entry
    )


def _by_poses(poses: PoseTW, episode: Episode, twins: Tensor, shown: Tensor, lap: int) -> tuple[Tensor, Tensor]:
    detections = detect_posts(episode.frames())
    detected = shown.gather(2, detections.column).where(detections.mask, -1)
    in_view = (detected[..., None] == torch.arange(2)).any(2)  # [B, T, 2]
    believed_from_world = poses @ episode.world_from_camera.inverse()
    placed = believed_from_world[:, :, None].transform(torch.nn.functional.pad(twins, (0, 1))[:, None])[..., :2]
    weight = in_view[:, :lap, :, None]
    stored = (placed[:, :lap] * weight).sum(1) / weight.sum(1)
    paired_with = (placed[:, lap:, :, None] - stored[:, None, None]).norm(dim=-1).argmin(-1)
    return in_view[:, lap:] & stored.isfinite().all((1, 2))[:, None, None], paired_with == torch.arange(2)
