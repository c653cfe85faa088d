"""The networks that followed the cells' decoder in releases up to 0.4.0."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d, pad, silu, softplus

from vin.memory.learned.candidates import CELL_CUES, window, within
from vin.memory.learned.ranges import RangeChooser, Ranges, apart
from vin.modules.unet import Conv, UNet, blur

SUBSAMPLES = 3  # across a pixel, and down it
_COLOURS, _OFFER_CUES, _OWN_CUES, _PER_OFFER = 3, 7, 9, 16
_MESSAGES, _RELATIONS = 4, 4


class Sharpener(nn.Module):
    """Moves each pixel towards some of the finer samples within it, and away from its neighbours."""

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.net = UNet(SUBSAMPLES**2 * (channels + 2) + channels + 3, SUBSAMPLES**2 + 1, widths, corrects=True)

    def forward(self, appearance: Tensor, depth: Tensor, doubts: Tensor, fine: Tensor) -> Tensor:
        """All are ``[N, ., H, W]``. ``fine`` has each sample's appearance and depth times its coverage, and that."""
        colours, depths, coverage = fine.unflatten(1, (-1, SUBSAMPLES**2)).split([appearance.shape[1], 1, 1], 1)
        offers = colours - coverage * appearance[:, :, None]
        behind = torch.asinh(20 * (depths[:, 0] / depth - coverage[:, 0]))
        detail = appearance - blur(appearance)
        cues = [4 * offers.flatten(1, 2), behind, coverage[:, 0], 8 * detail, 5 * doubts[:, :1], doubts[:, 1:]]
        mixture, contrast = self.net(torch.cat([*cues, depth.log() - 1], 1)).to(depth.dtype).split(SUBSAMPLES**2, 1)
        return appearance + 0.5 * (offers * mixture[:, None]).sum(2) + 2 * contrast * detail


class Retoucher(nn.Module):
    """Moves each pixel towards what stored pictures show of the same spot."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        inputs = 3 * _COLOURS + _OFFER_CUES + _OWN_CUES
        self.alone = nn.Sequential(nn.Conv2d(inputs, _PER_OFFER, 1), nn.SiLU(), Conv(_PER_OFFER, _PER_OFFER), nn.SiLU())
        self.together = UNet(_PER_OFFER + _OWN_CUES, _PER_OFFER + 1, widths, corrects=True)
        self.join, self.share = nn.Conv2d(_PER_OFFER, _PER_OFFER, 1), nn.Conv2d(_PER_OFFER, _COLOURS, 1)

    def forward(self, appearance: Tensor, depth: Tensor, doubts: Tensor, offers: Tensor) -> Tensor:
        """The first three are ``[N, ., H, W]``, and the last is what `make_offers` gives."""
        detail, log_depth, views = appearance - blur(appearance), depth.log(), offers.shape[:2]
        steps = torch.cat([log_depth + max_pool2d(-log_depth, 3, 1, 1), max_pool2d(log_depth, 3, 1, 1) - log_depth], 1)
        own = torch.cat([8 * detail, 5 * doubts[:, :1], doubts[:, 1:], log_depth - 1, (10 * steps).asinh()], 1)
        colours, cues = offers.split([3 * _COLOURS, _OFFER_CUES], 2)
        inputs = torch.cat([6 * colours, cues, own[:, None].expand(*views, -1, -1, -1)], 2).flatten(0, 1)
        alone = self.alone(inputs.contiguous(memory_format=torch.channels_last))
        heard = (alone.unflatten(0, views) * cues[:, :, -1:]).sum(1) / 2
        context, contrast = (5 * self.together(torch.cat([heard, own], 1))).split(_PER_OFFER, 1)
        joined = silu(self.join(alone).unflatten(0, views) + context[:, None]).flatten(0, 1)
        shares = self.share(joined).to(depth.dtype).unflatten(0, views)[:, :, :, None]
        moved = (shares * colours.unflatten(2, (_COLOURS, 3))).sum((1, 2))
        return appearance + moved / 4 + contrast.to(depth.dtype) * detail / 2


class Ranger(RangeChooser):
    """Weighs each cell near a ray by what it is, and by what lies before, beside and behind it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.own = nn.Sequential(nn.Linear(CELL_CUES + 4, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.message = nn.Linear(width, _MESSAGES)
        self.verdict = nn.Sequential(nn.Linear(width + _MESSAGES * _RELATIONS, width), nn.SiLU(), nn.Linear(width, 2))

    def forward(self, depth: Tensor, doubts: Tensor, cells: Tensor) -> Ranges:
        """From the decoder's ``depth``, its uncertainty and coverage ``[..., 2]``, and the `cell_candidates`."""
        decoded = pad(pad(4 * doubts, (1, 0), value=1.0), (CELL_CUES, 0))
        cues = torch.cat([decoded[..., None, :], pad(cells[..., 2:], (0, 3))], -2)
        ranges = torch.cat([depth[..., None], cells[..., 0]], -1)
        ranges, exists = ranges.where(ranges > 0, 1.0), ranges > 0
        own = self.own(torch.cat([ranges.detach().log()[..., None] - 1, cues], -1))
        with torch.no_grad():
            windows = apart(ranges)
            same, before = within(windows), (4 * windows - 4).sigmoid()
            relations = torch.stack([same, same * windows, before, before * within(windows / 4)], -2).flatten(-3, -2)
        heard = (relations @ (softplus(self.message(own)) * exists[..., None])).asinh()
        heard = heard.unflatten(-2, (-1, _RELATIONS)).flatten(-2)
        logit, shift = self.verdict(torch.cat([own, heard.to(own)], -1)).to(ranges).unbind(-1)
        moved = ranges * (shift.tanh() * (window(ranges.detach()) / ranges.detach()).clamp_max(0.2)).exp()
        return Ranges(moved, (2 * logit).masked_fill(~exists, -torch.inf).softmax(-1))
