"""A warped keyframe errs in a way that changes smoothly with where it was taken from.

So keyframes on either side of a view cancel each other's errors, and several from one spot count as one. Ordinary
kriging over their viewpoints gives the weights that make use of both.
"""

import torch
from torch import Tensor

from vin.geometry import PoseTW

_ROUGHNESS = 1.2  # the power of the distance by which the errors' variance grows
_TURN = 0.4  # what a turn counts for beside parallax, per unit of the rotation matrices' distance
_NUGGET, _LEAST = 2.5e-4, 0.005
_SHARE = 0.85  # of a keyframe's log prior; the rest is the retrieval's


@torch.no_grad()
def krige(keyframe_from_view: PoseTW, mask: Tensor, inverse_depth: Tensor) -> Tensor:
    """The log weights of keyframes ``[N, K]``, in views of a typical ``inverse_depth`` ``[N]``."""
    poses = keyframe_from_view.inverse().to(torch.float64)
    turn = poses.R - torch.eye(3, dtype=poses.dtype, device=poses.device)
    points = torch.cat([poses.t * inverse_depth[:, None, None], _TURN * turn.flatten(2)], -1)
    from_view, apart = points.norm(dim=-1) ** _ROUGHNESS, (points[:, None] - points[:, :, None]).norm(dim=-1)
    covariance = (from_view[:, None] + from_view[:, :, None] - apart**_ROUGHNESS) / 2 * mask[:, None] * mask[..., None]
    weight = torch.linalg.solve_ex(covariance + (_NUGGET + ~mask).diag_embed(), mask.to(covariance)).result
    return ((weight / weight.sum(1, keepdim=True).clamp_min(1e-12)).relu() + _LEAST).log().to(inverse_depth)


def blend_prior(log_prob: Tensor, kriged: Tensor) -> Tensor:
    """Shares out anew what the retrieval's ``log_prob`` ``[N, K + 1]`` gives to the keyframes."""
    keyframes, cells = log_prob.clamp_min(-400).split([kriged.shape[1], 1], 1)
    shares = keyframes.lerp(kriged, _SHARE).log_softmax(1)
    return torch.cat([shares + keyframes.logsumexp(1, keepdim=True), cells], 1).clamp_min(-60)
