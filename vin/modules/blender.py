"""Weighs the candidates for each pixel of a view."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from vin.modules.unet import UNet

_WIDTH = 16  # of what is known of each candidate
_BRISK = 4.0  # outputs start near zero, and would be slow to leave it


class Verdict(NamedTuple):
    weight: Tensor  # [N, K, H, W], summing to 1 over the candidates
    each: Tensor  # [N, K, ., H, W], corrections to each candidate
    overall: Tensor  # [N, ., H, W], corrections to the blend


class Blender(nn.Module):
    """Judges each candidate by its own cues and by what all of them say, so their order and number do not matter.

    It sees cues and never the candidates' values, so it serves colours, latents, labels and ranges alike. Untrained, it
    follows the prior and corrects nothing.

    Args:
        cues: Channels about each candidate.
        shared: Channels about the view.
        each: Corrections to give for each candidate.
        overall: Corrections to give for the blend.
        widths: The channels at each scale of the U-Net that looks around a pixel.
    """

    def __init__(self, cues: int, shared: int, each: int, overall: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.describe = nn.Sequential(nn.Linear(cues, 2 * _WIDTH), nn.SiLU(), nn.Linear(2 * _WIDTH, _WIDTH))
        self.around = UNet(2 * _WIDTH + shared, 2 * _WIDTH, widths, corrects=True)
        self.whole = nn.Linear(2 * _WIDTH, 2 * _WIDTH)
        self.compare = nn.Linear(_WIDTH, 2 * _WIDTH)
        self.each, self.overall = nn.Linear(2 * _WIDTH, 1 + each), nn.Linear(2 * _WIDTH, overall)
        with torch.no_grad():
            self.around.out.reset_parameters()
            for parameter in (*self.each.parameters(), *self.overall.parameters()):
                parameter.mul_(0.003)

    def forward(self, cues: Tensor, shared: Tensor, log_prior: Tensor) -> Verdict:
        """From ``cues`` ``[N, K, ., H, W]``, ``shared`` ``[N, ., H, W]`` and ``log_prior`` ``[N, K, H, W]``."""
        views = cues.shape[:2]
        first, activation, second = self.describe
        described = _at_pixels(second, activation(_at_pixels(first, cues.flatten(0, 1))))
        # One mean follows the prior, and a flatter one hears the candidates that it has all but ruled out.
        shares = ((log_prior * sharpness).softmax(1)[:, :, None] for sharpness in (1, 0.25))
        means = [(share * described.unflatten(0, views)).sum(1) for share in shares]
        context = self.around(torch.cat([*means, shared], 1)).contiguous()
        context = context + self.whole(silu(context).mean((2, 3)))[..., None, None]
        judged = silu(_at_pixels(self.compare, described).unflatten(0, views) + context[:, None])
        each = _BRISK * _at_pixels(self.each, judged.flatten(0, 1)).unflatten(0, views).to(log_prior.dtype)
        overall = _BRISK * _at_pixels(self.overall, silu(context)).to(log_prior.dtype)
        return Verdict((log_prior + 2 * each[:, :, 0]).softmax(1), each[:, :, 1:], overall)


def _at_pixels(layer: nn.Module, images: Tensor) -> Tensor:
    """A linear ``layer`` on the channels of ``[N, ., H, W]``. Moving them to the last axis would double its cost."""
    assert isinstance(layer, nn.Linear)
    weight = layer.weight.expand(len(images), -1, -1)
    return torch.baddbmm(layer.bias[:, None], weight, images.flatten(2)).unflatten(2, images.shape[2:])
