"""The learned local features of photographs, which are trained to outlast a change of season."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from vin.errors import InputError

# Channels, kernel size and stride of the hidden layers, by the side of a cell in pixels.
_LAYERS = {2: ((16, 3, 1), (32, 4, 2)), 4: ((24, 6, 2), (48, 4, 2), (48, 3, 1))}


class ImageEncoder(nn.Module):
    """Grey images ``[N, 1, H, W]`` in [0, 1] to local features ``[N, C, H / cell, W / cell]``.

    Cells of 2 pixels see little around them, so they cannot learn the training route by heart, and their length is a
    learned confidence. Cells of 4 have unit length; they are less accurate and take a quarter of the memory.
    """

    def __init__(self, cell: int = 2) -> None:
        super().__init__()
        if cell not in _LAYERS:
            raise InputError(f"cell: got {cell}; it needs one of {list(_LAYERS)}")
        self.cell, self.layers, before = cell, nn.Sequential(), 2
        for after, size, stride in _LAYERS[cell]:
            convolution = nn.Conv2d(before, after, size, stride, (size - 1) // 2, bias=False)
            self.layers.extend([convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True)])
            before = after
        self.layers.extend([nn.Conv2d(before, 32, 3, 1, 1, bias=False), nn.BatchNorm2d(32, affine=False)])

    def forward(self, images: Tensor) -> Tensor:
        spread, mean = torch.std_mean(images, (2, 3), keepdim=True)
        inputs = torch.cat([local_contrast(images), (images - mean) / (spread + 0.02)], 1)
        features = self.layers(inputs.contiguous(memory_format=torch.channels_last))
        if self.cell == 4:
            return normalize(features, dim=1)
        confidence, direction = features.split([1, 31], 1)
        return direction * ((confidence + 1).sigmoid() * (direction.square().sum(1, keepdim=True) + 1e-12).rsqrt())


def local_contrast(images: Tensor) -> Tensor:
    """The detail of ``[..., H, W]``, whatever the light on each part."""
    detail = (images + 0.02).log()
    detail = detail - local_mean(detail, 5)
    return detail / (local_mean(detail.square(), 7).sqrt() + 0.02)


def local_mean(images: Tensor, size: int) -> Tensor:
    """The mean of the pixels in a square about each one. For thumbnails, two products are quicker than pooling."""
    down, across = (images.new_ones(side, side).triu(-(size // 2)).tril(size // 2) for side in images.shape[-2:])
    return normalize(down, p=1) @ images @ normalize(across, p=1).T
