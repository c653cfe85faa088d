"""Keyframes are warped into a view through one depth.

All images here are ``[N, K, ., h, w]``: views, their keyframes, channels, and the view's working grid.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from vin.geometry import Camera, PoseTW
from vin.memory.learned.grids import size_of
from vin.memory.learned.light import turned_towards
from vin.modules.constants import constant
from vin.modules.filters import sample

_HIDDEN = 0.08  # of the depth, at which a keyframe half sees a point behind what it measured
_UNMEASURED = 0.3  # how well it sees one where it measured nothing
_CLOSE = 0.07  # radians of parallax, under which an error in depth moves little, and both are forgiven
_FORGIVEN = 0.4  # of the depth, with no parallax
_BORDER = 1.0  # pixels of the working grid, over which a keyframe fades out


class Landing(NamedTuple):
    """Where each pixel of a view falls in each keyframe."""

    position: Tensor  # 2 channels, from -1 to 1 across the keyframe
    ratio: Tensor  # the point's depth there, over its depth in the view


class Sight(NamedTuple):
    """What the keyframes know of a view's points."""

    visible: Tensor  # in [0, 1]
    behind: Tensor  # how far the point lies behind what the keyframe measured, as a share of its depth
    measured: Tensor  # whether it measured anything there
    turned: Tensor  # how much more squarely the point's surface faces the view than the keyframe

    @property
    def confirmed(self) -> Tensor:
        """How far each keyframe shows the point itself, and not just its direction."""
        return self.visible / (1 + (self.behind / _HIDDEN).square().square())


@dataclass(frozen=True, eq=False)
class Sources:
    """The keyframes ``[N, K]`` of views ``[N]``."""

    depth: Tensor  # [N, K, h, w], on the grid of their ``cameras``
    fresh: Tensor  # like ``depth``; 0 in keyframes that do not exist
    cameras: Camera
    from_view: PoseTW
    view_camera: Camera  # [N, 1], on the working grid
    confidence: Tensor | None = None  # like ``depth``, where that was found and not given

    @cached_property
    def rays(self) -> Tensor:
        """The view's rays at unit depth, along each keyframe's axes, ``[N, K, 3, h * w]``."""
        ones = self.depth.new_ones(len(self.depth), 1, self.view_camera.height, self.view_camera.width)
        return self.from_view.R @ self.view_camera.unproject(ones).flatten(2, 3).mT

    def land(self, inverse_depth: Tensor) -> Landing:
        """Of the view's points, at ``inverse_depth`` ``[N, 1, 1, h, w]``."""
        points = self.rays.addcmul(self.from_view.t[..., None], inverse_depth.flatten(3))
        column, row, ratio = self.cameras.project(points.mT)
        size = constant(((self.cameras.width,), (self.cameras.height,)), points)
        position = ((2 * torch.stack([column, row], 2) + 1) / size - 1).clamp(-2, 2)
        return Landing(*(x.unflatten(3, size_of(inverse_depth)) for x in (position, ratio[:, :, None].clamp_min(1e-3))))

    def sight(self, landing: Landing, inverse_depth: Tensor) -> Sight:
        is_measured = (self.depth > 0).to(self.depth) if self.confidence is None else self.confidence
        turned = turned_towards(self.depth, self.cameras, self.from_view.R[..., 2])
        stored = torch.stack([is_measured / self.depth.where(self.depth > 0, 1), is_measured, self.fresh, turned], 2)
        inverse, measured, fresh, turned = sample(stored, landing.position).split(1, 2)
        behind = (inverse * landing.ratio / (inverse_depth * measured.clamp_min(1e-3)) - 1) * measured
        baseline = self.from_view.t.square().sum(-1)[..., None, None, None] / _CLOSE**2
        close = 1 / (baseline * inverse_depth.square() + 1)
        unhidden = 1 / (1 + (behind.clamp(0, 3) / (_HIDDEN + _FORGIVEN * close)).square()).square()
        unmeasured = (1 - _UNMEASURED) * (1 - close) * (1 - measured)
        half = constant((self.cameras.width / 2, self.cameras.height / 2), behind)[:, None, None]
        margin = ((1 - landing.position.abs()) * half / _BORDER + 0.5).clamp(0, 1)
        inside = margin[:, :, :1] * margin[:, :, 1:] * (20 * landing.ratio - 1).clamp(0, 1)
        return Sight(inside * fresh * unhidden * (1 - unmeasured), behind, measured, turned.detach())


def centres(size: tuple[int, int], like: Tensor) -> Tensor:
    """The positions ``[2, h, w]`` of a grid's own pixels."""
    down, across = ((2 * torch.arange(n, dtype=like.dtype, device=like.device) + 1) / n - 1 for n in size)
    return torch.stack(torch.broadcast_tensors(across, down[:, None]))
