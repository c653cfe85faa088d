"""Two commits that each make a join likely, and agree on it, make it sure.

A suspicion ``[B, 13]`` is the likeliest join that was tried and not made: the motion that it asks of the new map, and
what it adds to the logit of a later one that asks the same. All zeros stand for none.
"""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from vin.geometry import PoseTW, rigid
from vin.memory.learned.search import extent

SUSPICION = 13
_FOR_AGREEING = 2.0  # logits: wrong alignments of other frames seldom ask for the same motion
_SAME = 0.4  # metres
_FADING = 0.8  # at each commit that tries a join


@torch.no_grad()
def corroboration(suspicion: Tensor, believed: Tensor, found: Tensor) -> Tensor:
    """The logits ``[H]`` that each ``suspicion`` adds to the alignment of a ``believed`` pose at one ``found``."""
    motion, weight = suspicion.split([12, 1], 1)
    apart = extent(rigid.between(PoseTW(motion).where(weight[:, 0] > 0).matrix() @ believed, found))
    return weight[:, 0] / (1 + (apart / _SAME) ** 4)


@torch.no_grad()
def suspect(suspicion: Tensor, logits: Tensor, believed: Tensor, found: Tensor) -> Tensor:
    """After joins ``[H]`` were tried, whose ``logits`` ``[B, H]`` are minus infinity for other items."""
    logit, best = logits.max(1)
    weight, earlier = softplus(logit + _FOR_AGREEING)[:, None], suspicion[:, 12:]
    earlier = earlier.where(logit.isinf()[:, None], _FADING * earlier)
    motion = rigid.as_pose(found[best] @ rigid.invert(believed[best])).tensor()
    return torch.cat([motion.where(weight > earlier, suspicion[:, :12]), weight.maximum(earlier)], 1)
