"""Retrieve: keyframes are scored by how much of a view they show, and from how like a direction and distance."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from vin.geometry import Camera, PinholeCamera, PoseTW, TargetCurrentFrame
from vin.geometry.z_buffer import find_pixels
from vin.memory.learned.change import freshness
from vin.memory.learned.grids import at_most, size_of
from vin.memory.learned.keyframes import cameras_of
from vin.memory.learned.planes import planes
from vin.modules.causal_history import causal_history_mask, history_from_trajectory
from vin.modules.constants import constant
from vin.modules.filters import resize
from vin.modules.place_compatibility import PlaceCompatibility
from vin.modules.qh_directional_history import QhDirectionalHistory
from vin.modules.table import Table

_FIRST_WEIGHTS = (0.5, 2.5, 1.0, 1.0)  # of the cues: overlap, closeness, direction and distance
CUES, _HISTORY, _WIDTH = len(_FIRST_WEIGHTS), 3, 16
_PROBES = 128  # points of a view, by which keyframes are chosen
_HIDDEN = 0.15  # of the depth, at which a keyframe half sees a point behind what it measured
_SAME_VIEW = 0.004  # radians
_LEAST_DETAIL = 0.003  # of a keyframe's pixels to one of the view's, however aslant it sees a surface
_DECAY = 0.2  # the power of a point's support by which its error falls


class Retrieved(NamedTuple):
    """Keyframes ``[B, Q, K]``, in the order in which they were chosen."""

    row: Tensor
    mask: Tensor
    cues: Tensor  # [..., CUES]


class _CueHead(nn.Module):
    """Scores keyframes by their cues: a weighted sum, and a small network's correction to it."""

    def __init__(self, first_weights: tuple[float, ...]) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.tensor(first_weights))
        self.hidden, self.out = nn.Linear(len(first_weights), _WIDTH), nn.Linear(_WIDTH, 1, bias=False)
        with torch.no_grad():
            self.out.weight.mul_(0.01)

    def forward(self, query: object, cues: Tensor) -> Tensor:
        return cues @ self.weights + self.out(self.hidden(cues / 3).tanh())[..., 0]


class Retriever(nn.Module):
    """Weighs the cues by a `PlaceCompatibility`, whose "none of them" is the prior of the fused cells."""

    def __init__(self) -> None:
        super().__init__()
        heads = {"view": _CueHead(_FIRST_WEIGHTS), "history": _CueHead((0.0,) * _HISTORY)}
        self.compatibility, self.history = PlaceCompatibility(heads, 1.0, 0.0), QhDirectionalHistory()
        nn.init.constant_(self.compatibility.none_logit, -4.0)

    def forward(self, cues: Tensor, mask: Tensor) -> Tensor:
        """Log-probabilities ``[N, K + 1]``, with "none of them" last. The ``cues`` are `choose`'s and `directions`'."""
        scores = dict(zip(self.compatibility.channels, cues.split([CUES, _HISTORY], -1), strict=True))
        return self.compatibility(dict.fromkeys(scores, ()), scores, mask).log_prob

    def directions(self, keyframe_from_view: PoseTW, mask: Tensor, inverse_depth: Tensor) -> Tensor:
        """Cues ``[N, K, .]`` on what each keyframe adds to those before it, about the spot that the view looks at.

        They are how new its direction is, how new the view's still was, and how much nearer it stood than they did.
        """
        poses, origin = keyframe_from_view.inverse(), PoseTW.identity(len(mask)).to(inverse_depth)
        spot = (constant((0, 0, 1), inverse_depth) / inverse_depth[:, None])[:, None].expand_as(poses.t)
        frame = TargetCurrentFrame(PoseTW.from_Rt(origin.R[:, None].expand_as(poses.R), spot))
        history, earlier = history_from_trajectory(poses), causal_history_mask(mask)
        seen = self.history(history, earlier, mask, root_pose_world=origin, target_current_frame=frame)
        novelty = self.history.novelty(seen, torch.stack([poses.t, torch.zeros_like(spot)], 2), frame)
        radius, usual = ((poses.t - spot).square().sum(-1) + 1e-6).sqrt(), seen.values[..., -3]
        nearer = (usual - radius) / (usual + radius) * seen.available[..., -3]
        return torch.cat([(novelty + 1e-4).log() / 2, 6 * nearer[..., None]], -1)

    @torch.no_grad()
    def choose(
        self,
        keyframes: Table,
        known: Tensor,
        keyframe_from_view: PoseTW,
        keyframe_camera: Camera,
        inverse_depth: Tensor,
        camera: Camera,
        count: int,
    ) -> Retrieved:
        """Greedily, the ``count`` keyframes that together show each view best.

        Args:
            known: ``[B, Q, N]``, the keyframes that each question may use.
            inverse_depth: ``[B, Q, h, w]``, a first guess at the views'.
        """
        seen, cues = _probe(keyframes, keyframe_from_view, keyframe_camera, inverse_depth, camera)
        of_a_point = cues.flatten(0, 1) * constant((0, 1, 1, 1), cues)  # overlap is counted point by point
        logit = self.compatibility({"view": ()}, {"view": of_a_point}).evidence["view"].view_as(known)
        worth = seen * (known * logit.to(seen).exp())[..., None]
        # By the fall in error, a poor view of what nothing else shows beats one more good view of the rest.
        support, rows, gains = self.compatibility.none_logit.exp().expand_as(worth[:, :, :1]), [], []
        for _ in range(count):
            fall = (worth / support).log1p_().mul_(-_DECAY).expm1_() @ -(support**-_DECAY).mT
            gain, best = fall[..., 0].max(2, keepdim=True)
            at = best[..., None].expand_as(support)
            support = support + worth.gather(2, at)
            worth.scatter_(2, at, 0)
            rows.append(best)
            gains.append(gain)
        row = torch.cat(rows, 2)
        return Retrieved(row, torch.cat(gains, 2) > 0, cues.take_along_dim(row[..., None], 2))


def _probe(
    keyframes: Table, keyframe_from_view: PoseTW, keyframe_camera: Camera, inverse_depth: Tensor, camera: Camera
) -> tuple[Tensor, Tensor]:
    """How well each keyframe sees a few points of each view, ``[B, Q, N, P]``, and its cues."""
    size = at_most(size_of(inverse_depth), _PROBES)
    inverse = resize(inverse_depth, size)
    rays = camera.resized(size[1], size[0]).unproject(torch.ones_like(inverse)).flatten(2, 3).mT[:, :, None]
    inverse, rotation, shift = inverse.flatten(2)[:, :, None], keyframe_from_view.R, keyframe_from_view.t
    theirs = cameras_of(keyframes, keyframe_camera, size_of(keyframes["stale"]))[:, None]
    # Points are divided by their depth in the view, which keeps far ones finite.
    pixel, ratio, inside = find_pixels(
        theirs.project((rotation @ rays).addcmul_(shift[..., None], inverse[:, :, None]).mT), theirs
    )
    measured, stale = (
        x.flatten(2)[:, None].expand(*pixel.shape[:3], -1).gather(3, pixel)
        for x in (keyframes["thumbnail"][:, :, 0], keyframes["stale"])
    )
    behind = (1 - measured * inverse / ratio.clamp_min(1e-3)).clamp_min_(0).mul_(measured.sign() / _HIDDEN)
    seen = freshness(stale).mul_(inside).div_(behind.square_().square_().add_(1))
    if isinstance(camera, PinholeCamera):
        # The determinant of the plane's homography: the keyframe's pixels to one of the view's, and negative behind it.
        height, width = size_of(inverse_depth)
        plane = resize(planes(inverse_depth, camera.resized(width, height)), size).flatten(3)
        detail = ((shift[..., None, :] @ rotation)[..., 0, :] @ plane).add_(1).div_(ratio.clamp_min(1e-3).pow_(3))
        seen = seen.mul_(detail.clamp_(_LEAST_DETAIL, 1).sqrt_())

    total = seen.sum(3).add_(1e-6)
    parallax = shift.norm(dim=-1) * (seen * inverse).sum(3) / total
    turn = (3 - rotation.diagonal(dim1=-2, dim2=-1).sum(-1)).clamp_min(0).sqrt()
    further = ((seen * ratio).sum(3) / total).clamp_min(1).log()
    cues = [(total / seen.shape[3]).log(), -(parallax + turn / 2 + _SAME_VIEW).log(), -parallax, -further]
    return seen, torch.stack(cues, -1).clamp(-8, 8)
