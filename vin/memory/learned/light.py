"""A light that moves with the camera, such as a torch or a headlamp, brightens the surfaces that face it.

Each write regresses the log brightness of what a frame shows, against its cells', on how much more squarely the frame
faces them. Where the light is fixed the slope stays at zero, and a read corrects nothing.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vin.geometry import Camera, PinholeCamera
from vin.memory.learned.associate import Correspondences, Shortlist, dot
from vin.memory.learned.planes import planes

EVIDENCE = (2, 3, 3)  # second moments of (facing, log brightness, 1): within frames, and of the frames' means
_DARK = 0.02
_SCANT = 1.0  # the evidence at which a slope is half believed


class Light(NamedTuple):
    """What a walk has shown of its light, ``[...]``."""

    lamp: Tensor  # the log of the brightness gained by facing a surface squarely
    flicker: Tensor  # the spread of the log of the frames' exposure
    misfit: Tensor  # that of what neither explains

    @classmethod
    def of(cls, evidence: Tensor) -> "Light":
        within = evidence[..., 0, :, :]
        lamp = (within[..., 0, 1] / (within[..., 0, 0] + _SCANT)).clamp(0, 2)
        slope = torch.stack([-lamp, torch.ones_like(lamp)], -1)[..., None, None, :]
        left = ((slope @ evidence[..., :2, :2]) * slope).sum((-2, -1)) / (evidence[..., 1, 2, 2:] + 1)
        misfit, flicker = left.clamp_min(0).sqrt().unbind(-1)
        return cls(lamp, flicker, misfit)


@torch.no_grad()
def weigh_light(cells: Shortlist, found: Correspondences) -> Tensor:
    """The `EVIDENCE` ``[B, ...]`` of frames in colour."""
    now, then = found.seen.features, cells.features
    ratio = (now[..., :3].mean(-1).relu() + _DARK) / (then[..., :3].mean(-1).relu() + _DARK)
    weight = found.agreement * now[..., 3] * then[..., 3] * dot(found.normal, found.seen.normal).relu() ** 16
    changes = torch.stack([now[..., 4] - then[..., 4], ratio.log().clamp(-1, 1), torch.ones_like(ratio)], -2)
    moments = (changes * weight[:, :, None]) @ changes.mT
    of_means = moments[..., 2:] * moments[..., 2:, :] / moments[..., 2:, 2:].clamp_min(1e-6)
    return torch.stack([moments - of_means, of_means], 2).sum(1)


@torch.no_grad()
def turned_towards(depth: Tensor, cameras: Camera, axis: Tensor) -> Tensor:
    """How much more squarely the surfaces of ``depth`` ``[N, K, h, w]`` face ``axis`` ``[N, K, 3]`` than their own."""
    if not isinstance(cameras, PinholeCamera):
        return torch.zeros_like(depth)
    normal = planes(depth.sign() / depth.where(depth > 0, 1), cameras)
    facing = (axis[:, :, None] @ normal.flatten(3)).view_as(depth).relu() - normal[:, :, 2].relu()
    return facing * depth.sign() * (normal.square().sum(2) + 1e-12).rsqrt()
