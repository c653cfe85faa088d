"""Convolutions that serve one-row images and ordinary ones alike."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


class Conv(nn.Conv2d):
    """A 3 x 3 convolution that keeps the size, and skips the padding rows of a one-row image."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, image: Tensor) -> Tensor:
        if image.shape[-2] == 1:
            return functional.conv2d(image, self.weight[:, :, 1:2], self.bias, padding=(0, 1))
        return super().forward(image)


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, normalised: bool) -> None:
        super().__init__()
        self.normalised = normalised
        self.enter, self.first, self.second = nn.Conv2d(inputs, width, 1), Conv(width, width), Conv(width, width)
        nn.init.kaiming_normal_(self.enter.weight, nonlinearity="linear")
        nn.init.kaiming_normal_(self.first.weight)

    def forward(self, image: Tensor) -> Tensor:
        image = self.enter(image)
        image = image + self.second(functional.silu(self.first(functional.silu(image))))
        return (
            functional.rms_norm(image.movedim(1, -1), image.shape[1:2], eps=1.0).movedim(-1, 1)
            if self.normalised
            else image
        )


def halve(image: Tensor) -> Tensor:
    return functional.avg_pool2d(image, (min(2, image.shape[-2]), min(2, image.shape[-1])), ceil_mode=True)


def blur(image: Tensor, times: int = 1) -> Tensor:
    """The mean of 3 x 3 pixels, so many ``times`` over."""
    image = functional.pad(image, (times,) * 4, "replicate")
    for _ in range(times):
        image = functional.avg_pool2d(image, 3, 1)
    return image


def enlarge(image: Tensor, like: Tensor) -> Tensor:
    return functional.interpolate(image, like.shape[-2:], mode="bilinear")


class UNet(nn.Module):
    """Maps images ``[N, inputs, H, W]`` of any size to ``[N, outputs, H, W]``, with one of ``widths`` per scale.

    A network that only ``corrects`` a good guess is first rewarded for falling silent, and its last activation would
    die of that. So it has none, starts near zero, and keeps its features bounded.
    """

    def __init__(self, inputs: int, outputs: int, widths: Sequence[int], corrects: bool = False) -> None:
        super().__init__()
        self.corrects = corrects
        self.down = nn.ModuleList(_Block(a, b, corrects) for a, b in zip((inputs, *widths), widths, strict=False))
        self.up = nn.ModuleList(_Block(a + b, a, corrects) for a, b in pairwise(widths))
        self.out = nn.Conv2d(widths[0], outputs, 1)
        with torch.no_grad():
            for parameter in self.out.parameters():
                parameter.mul_(0.01 if corrects else 0.1)

    def forward(self, image: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            image = block(halve(image) if skips else image.contiguous(memory_format=torch.channels_last))
            skips.append(image)
        for block, skip in zip(reversed(self.up), reversed(skips[:-1]), strict=True):
            image = block(torch.cat([skip, enlarge(image, skip).to(skip.dtype)], 1))
        return self.out(image if self.corrects else functional.silu(image))


def fill_holes(weighted: Tensor, coverage: Tensor) -> Tensor:
    """Complete an image ``[N, C, H, W]``, given times its ``coverage`` ``[N, 1, H, W]``, from ever coarser scales."""
    if weighted.shape[-2:] == (1, 1):
        return weighted / coverage.clamp_min(1e-4)
    coarse_coverage = halve(coverage)
    # A coarse pixel counts as known once a quarter of it is.
    gain = 1 / coarse_coverage.clamp_min(0.25)
    return weighted + (1 - coverage) * enlarge(fill_holes(halve(weighted) * gain, coarse_coverage * gain), weighted)
