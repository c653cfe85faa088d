"""Brings back, from a few stored pictures, the detail that averaging into cells has lost."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d, silu

from vin.modules.unet import Conv, UNet, blur

OFFER_CUES = 7
_KINDS, _OWN_CUES, _PER_OFFER = 3, 9, 16


class Retoucher(nn.Module):
    """Moves each pixel of a decoded picture towards what other pictures show of the same spot.

    Each is weighed by itself and by what they all say, so their order and number do not matter. Like the sharpener, it
    sees differences alone.
    """

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        inputs = 3 * _KINDS + OFFER_CUES + _OWN_CUES
        self.alone = nn.Sequential(nn.Conv2d(inputs, _PER_OFFER, 1), nn.SiLU(), Conv(_PER_OFFER, _PER_OFFER), nn.SiLU())
        self.together = UNet(_PER_OFFER + _OWN_CUES, _PER_OFFER + 1, widths, corrects=True)
        self.join, self.share = nn.Conv2d(_PER_OFFER, _PER_OFFER, 1), nn.Conv2d(_PER_OFFER, _KINDS, 1)
        with torch.no_grad():
            for parameter in self.share.parameters():
                parameter.mul_(0.1)

    def forward(self, appearance: Tensor, depth: Tensor, doubts: Tensor, offers: Tensor) -> Tensor:
        """The first three are ``[N, ., H, W]``.

        Args:
            doubts: The uncertainty, the coverage, and how well the map has foretold the walk.
            offers: ``[N, K, 9 + OFFER_CUES, H, W]``: three colours less ``appearance``, and cues, the last of which
                is 1. All are 0 where a picture does not reach.
        """
        detail, log_depth, views = appearance - blur(appearance), depth.log(), offers.shape[:2]
        steps = torch.cat([log_depth + max_pool2d(-log_depth, 3, 1, 1), max_pool2d(log_depth, 3, 1, 1) - log_depth], 1)
        own = torch.cat([8 * detail, 5 * doubts[:, :1], doubts[:, 1:], log_depth - 1, (10 * steps).asinh()], 1)
        colours, cues = offers.split([3 * _KINDS, OFFER_CUES], 2)
        inputs = torch.cat([6 * colours, cues, own[:, None].expand(*views, -1, -1, -1)], 2).flatten(0, 1)
        alone = self.alone(inputs.contiguous(memory_format=torch.channels_last))
        heard = (alone.unflatten(0, views) * cues[:, :, -1:]).sum(1) / 2
        context, contrast = (5 * self.together(torch.cat([heard, own], 1))).split(_PER_OFFER, 1)
        joined = silu(self.join(alone).unflatten(0, views) + context[:, None]).flatten(0, 1)
        shares = self.share(joined).to(depth.dtype).unflatten(0, views)[:, :, :, None]
        moved = (shares * colours.unflatten(2, (_KINDS, 3))).sum((1, 2))
        return appearance + moved / 4 + contrast.to(depth.dtype) * detail / 2
