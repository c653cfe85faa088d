"""From a rendered map to appearance, depth and uncertainty."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from vin.modules.unet import UNet, blur, enlarge, fill_holes, halve

_TYPICAL_LOG_DEPTH = 1.0
_BLURS = 4


class Layer(NamedTuple):
    """One rendering, ``[N, ., H, S * W]`` at S samples a column."""

    features: Tensor  # times the coverage
    log_depth: Tensor  # less that of a typical depth, times the coverage
    coverage: Tensor

    @classmethod
    def of(cls, features: Tensor, depth: Tensor, coverage: Tensor) -> "Layer":
        """From ``features`` times coverage, and a plain ``depth`` that may be anything where nothing is covered."""
        return cls(features, (depth.clamp_min(1e-2).log() - _TYPICAL_LOG_DEPTH) * coverage, coverage)


class Decoded(NamedTuple):
    appearance: Tensor  # [N, C, H, W]
    depth: Tensor  # [N, H, W]
    uncertainty: Tensor  # [N, H, W]


class ViewDecoder(nn.Module):
    """Decodes ``layers`` renderings of ``features`` channels, and ``cues`` further channels about the first.

    Labels come out as probabilities. Other appearance is the first layer's leading channels, with its holes filled,
    plus a learned mixture of itself, its detail at each scale and what the other layers add, plus a correction.
    Depth is chosen among the samples' depths, so that edges stay sharp.
    """

    def __init__(
        self, features: int, cues: int, layers: int, channels: int, labels: bool, samples: int, widths: Sequence[int]
    ) -> None:
        super().__init__()
        self.channels, self.labels, self.samples = channels, labels, samples
        self.carried = 0 if labels else channels
        self.sizes = [channels, layers * samples, 1, 1, 1 + (layers - 1 + _BLURS) * bool(self.carried)]
        self.net = UNet(
            samples * (layers * (features + 2) + cues + 2 * self.carried + 1),
            sum(self.sizes),
            widths,
            corrects=not labels,
        )

    def forward(self, layers: Sequence[Layer], cues: Tensor, wraps: bool = False) -> Decoded:
        """With ``wraps``, the last column is the first one's neighbour."""
        if wraps:
            margin, width = 4 * 2 ** len(self.net.down), cues.shape[-1]
            around = torch.arange(-margin * self.samples, width + margin * self.samples, device=cues.device) % width
            decoded = self([Layer(*(x[..., around] for x in layer)) for layer in layers], cues[..., around])
            return Decoded(*(x[..., margin:-margin] for x in decoded))
        first = layers[0]
        filled = fill_holes(torch.cat([first.log_depth, first.features[:, : self.carried]], 1), first.coverage)
        log_depth, colour = filled[:, :1], filled[:, 1:]
        inputs, depths = [filled, colour.mean((2, 3), keepdim=True).expand_as(colour), cues, first.coverage], []
        parts = [colour]
        for layer in layers:
            depths.append(layer.log_depth + (1 - layer.coverage) * log_depth)
            # What a layer adds to the filled image is easier to read than either alone.
            carried = layer.features[:, : self.carried] - layer.coverage * colour
            inputs += [4 * carried, layer.features[:, self.carried :]]
            if layer is not first:
                parts.append(2 * carried)
                inputs += [torch.asinh(20 * (depths[-1] - log_depth)), layer.coverage]
        inputs.append(torch.asinh(20 * functional.pad(log_depth.diff(), (1, 0))))

        output = self.net(self._fold(torch.cat(inputs, 1))).to(filled.dtype)
        appearance, choice, shift, doubt, mixture = output.split(self.sizes, 1)
        if self.labels:
            appearance = (4 * appearance).softmax(1)
        elif self.carried:
            stacked = torch.stack([*parts, *_details(colour)], 1).unflatten(-1, (-1, self.samples)).mean(-1)
            appearance = stacked[:, 0] + (0.5 * mixture[:, :, None] * stacked).sum(1) + 0.2 * appearance
        log_depth = ((4 * choice).softmax(1) * self._fold(torch.cat(depths, 1))).sum(1) + 0.1 * shift[:, 0]
        depth = (log_depth + _TYPICAL_LOG_DEPTH).clamp_max(10).exp()
        return Decoded(appearance, depth, functional.softplus(2 * doubt[:, 0] - 2))

    def _fold(self, image: Tensor) -> Tensor:
        """Turn each column's samples into channels."""
        return image.unflatten(-1, (-1, self.samples)).movedim(-1, 2).flatten(1, 2)


def _details(image: Tensor) -> list[Tensor]:
    """What ever wider blurs take away from ``image``, the last of them leaving only its mean."""
    blurred, coarse = [blur(image)], halve(image)
    for _ in range(_BLURS - 2):
        coarse = halve(coarse)
        blurred.append(enlarge(coarse, image))
    blurred.append(image.mean((2, 3), keepdim=True))
    return [2 * (finer - wider) for finer, wider in pairwise([image, *blurred])]
