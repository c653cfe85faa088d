"""The probability that an alignment with an old part of the map is right."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

_MOST_CONFLICT, _LEAST_HELD, _LEAST_ALIKE = 0.12, 0.04, 0.6
_CONFLICT_PER_WARP = 15.0  # more is usual where frames never fit the map well
_SHARPNESS = (30.0, 50.0, 4.0, 20.0)  # logits for a unit of each margin
_FEW = 40.0  # textured points, which can agree by chance


class Evidence(NamedTuple):
    """For and against each of some alignments."""

    overlap: Tensor  # the share of the frame's view that the old cells explain
    chunk_overlap: Tensor  # its mean over the chunk
    conflict: Tensor  # the share of the cells shown that are seen through or look different
    seen_through: Tensor  # the first of those alone
    held: Tensor  # the share of the surface matches that hold the weakest direction
    alike: Tensor  # the keyframe's textured points that agree with the frame
    compared: Tensor  # those that fall in it
    finely_alike: Tensor  # the share that agree at the finest scale
    matched: Tensor  # the weight of the feature matches that the alignment explains
    unmatched: Tensor  # that of the others
    recognised: Tensor  # the probability that the frame shows an old place near this one
    adrift: Tensor  # 1 if nothing else ties the two parts of the map together
    warp: Tensor  # the relative error of the depth
    has_texture: Tensor


class Verifier(nn.Module):
    """A soft conjunction of four conditions, whose levels and sharpness are learned, plus a network's correction.

    The old map must explain the view and not contradict it. The surfaces or the texture must hold every direction,
    which a bare corridor does not, and the texture must agree.

    Args:
        least_overlap: The first value of the first level.
    """

    def __init__(self, least_overlap: float, width: int = 16) -> None:
        super().__init__()
        self.levels = nn.Parameter(torch.tensor([least_overlap, _MOST_CONFLICT, _LEAST_HELD, _LEAST_ALIKE]).logit())
        self.log_sharpness = nn.Parameter(torch.tensor(_SHARPNESS).log())
        self.hidden, self.out = nn.Linear(len(Evidence._fields), width), nn.Linear(width, 1)
        with torch.no_grad():
            self.out.weight.mul_(0.05), self.out.bias.zero_()

    def forward(self, evidence: Evidence) -> Tensor:
        """The logits."""
        e, (overlap, conflict, held, alike) = evidence, self.levels.sigmoid()
        # Where the odometry vouches for the place, texture is heard only as far as there is any.
        agreement = (e.alike + _FEW * (1 - e.adrift)) / (e.compared + _FEW)
        confirmed = e.has_texture * e.matched / (e.matched + e.unmatched / 4 + _FEW)
        margins = [
            e.overlap - overlap,
            conflict + _CONFLICT_PER_WARP * e.warp + 0.2 * confirmed - e.conflict,
            (e.held + (e.alike.relu() / (e.compared + 4 * _FEW)).square()) / held - 1,
            (agreement + 0.5 * confirmed - alike).where(e.has_texture > 0, 1.0),
        ]
        conjunction = -(-torch.stack(margins, -1) * self.log_sharpness.exp()).logsumexp(-1)
        cues = e._replace(
            conflict=(10 * e.conflict).asinh(),
            seen_through=(20 * e.seen_through).asinh(),
            held=(30 * e.held).asinh(),
            alike=4 * agreement - 2,
            compared=(e.compared / _FEW).asinh(),
            finely_alike=4 * e.finely_alike - 1,
            matched=(e.matched / 4).asinh() - 2,
            unmatched=(e.unmatched / _FEW).asinh(),
            warp=(100 * e.warp).asinh(),
        )
        return conjunction + self.out(self.hidden(torch.stack(list(cues), -1)).tanh())[..., 0]
