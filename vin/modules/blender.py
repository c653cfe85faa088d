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
        described = self.describe(cues.movedim(2, -1))
        # One mean follows the prior, and a flatter one hears the candidates that it has all but ruled out.
        means = [((log_prior * sharpness).softmax(1)[..., None] * described).sum(1) for sharpness in (1, 0.25)]
        context = self.around(torch.cat([*means, shared.movedim(1, -1)], -1).movedim(-1, 1)).movedim(1, -1)
        context = context + self.whole(silu(context).mean((1, 2), keepdim=True))
        judged = silu(self.compare(described) + context[:, None])
        each, overall = (_BRISK * x.to(log_prior.dtype) for x in (self.each(judged), self.overall(silu(context))))
        return Verdict((log_prior + 2 * each[..., 0]).softmax(1), each[..., 1:].movedim(-1, 2), overall.movedim(-1, 1))
