"""Restores the edges that a splat as wide as a pixel blurs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from vin.modules.unet import UNet, blur

SUBSAMPLES = 3  # across a pixel, and down it


class Sharpener(nn.Module):
    """Moves each pixel of a decoded picture towards some of the finer samples within it, and away from its neighbours.

    It sees differences alone, so it cannot learn the colours of the worlds that it was trained on.
    """

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.net = UNet(SUBSAMPLES**2 * (channels + 2) + channels + 3, SUBSAMPLES**2 + 1, widths, corrects=True)

    def forward(self, appearance: Tensor, depth: Tensor, doubts: Tensor, fine: Tensor) -> Tensor:
        """All are ``[N, ., H, W]``.

        Args:
            doubts: The uncertainty and the coverage.
            fine: Each sample's appearance and depth, both times its coverage, and that coverage, as `fold` gives them.
        """
        colours, depths, coverage = fine.unflatten(1, (-1, SUBSAMPLES**2)).split([appearance.shape[1], 1, 1], 1)
        offers = colours - coverage * appearance[:, :, None]
        behind = torch.asinh(20 * (depths[:, 0] / depth - coverage[:, 0]))
        detail = appearance - blur(appearance)
        cues = [4 * offers.flatten(1, 2), behind, coverage[:, 0], 8 * detail, 5 * doubts[:, :1], doubts[:, 1:]]
        mixture, contrast = self.net(torch.cat([*cues, depth.log() - 1], 1)).to(depth.dtype).split(SUBSAMPLES**2, 1)
        return appearance + 0.5 * (offers * mixture[:, None]).sum(2) + 2 * contrast * detail


def fold(image: Tensor, height: int) -> Tensor:
    """Turn the samples within each pixel of ``[..., C, ., 3 W]`` into channels. A single row stands for all three."""
    return functional.pixel_unshuffle(image.expand(*image.shape[:-2], SUBSAMPLES * height, -1), SUBSAMPLES)
