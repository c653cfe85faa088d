"""The learned local features of photographs, which are trained to outlast a change of season."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import affine_grid, grid_sample, normalize, pad

from vin.errors import InputError
from vin.geometry.solver import full_precision

# Channels, kernel size and stride of the layers, by the side of a cell in pixels and whether the encoder is wide.
_LAYERS = {
    (2, True): ((24, 3, 1), (48, 4, 2), (96, 3, 1), (48, 1, 1)),
    (2, False): ((16, 3, 1), (32, 4, 2), (32, 3, 1)),
    (4, False): ((24, 6, 2), (48, 4, 2), (48, 3, 1), (32, 3, 1)),
}


class ImageEncoder(nn.Module):
    """Grey images ``[N, 1, H, W]`` in [0, 1] to local features ``[N, C, H / cell, W / cell]``.

    Cells of 2 pixels see little around them, so they cannot learn the training route by heart, and their length is a
    learned confidence. Cells of 4 have unit length; they are less accurate and take a quarter of the memory. A
    ``wide`` encoder is the most accurate: it also sees the finest detail, and takes four times the arithmetic.
    Its ``offset`` is the step of `nudges` that laid the training queries on their references.
    """

    offset: Tensor

    def __init__(self, cell: int = 2, wide: bool = False) -> None:
        super().__init__()
        if (cell, wide) not in _LAYERS:
            raise InputError(f"cell: got {cell}; it needs 2, or 4 for an encoder that is not wide")
        self.cell, self.wide, self.layers, before = cell, wide, nn.Sequential(), 4 if wide else 2
        for after, size, stride in _LAYERS[cell, wide]:
            if self.layers:
                self.layers.extend([nn.BatchNorm2d(before), nn.ReLU(inplace=True)])
            self.layers.append(nn.Conv2d(before, after, size, stride, (size - 1) // 2, bias=False))
            before = after
        self.layers.append(nn.BatchNorm2d(before, affine=False))
        self.register_buffer("offset", torch.zeros(3), persistent=wide)

    def forward(self, images: Tensor) -> Tensor:
        spread, mean = torch.std_mean(images, (2, 3), keepdim=True)
        inputs = [local_contrast(images), (images - mean) / (spread + 0.02)]
        if self.wide:
            fine = (images + 0.02).log()
            fine = fine - local_mean(fine, 3)
            inputs += [fine / (local_mean(fine.square(), 3).sqrt() + 0.006), (8 * fine).tanh()]
        features = self.layers(torch.cat(inputs, 1).to(images.dtype).contiguous(memory_format=torch.channels_last))
        if self.cell == 4:
            return normalize(features, dim=1)
        confidence, direction = features.split([1, features.shape[1] - 1], 1)
        return direction * ((confidence + 1).sigmoid() * (direction.square().sum(1, keepdim=True) + 1e-12).rsqrt())


def nudges(steps: Tensor, height: int, width: int) -> Tensor:
    """Matrices ``[N, 3, 3]`` for `warp`, from pixels ``[N, 3]``: across, down, and of zoom at the sides."""
    across, down, zoom = (2 * steps / steps.new_tensor([width, height, width])).unbind(1)
    zero = torch.zeros_like(zoom)
    return torch.stack([1 + zoom, zero, across, zero, 1 + zoom, down, zero, zero, 1 + zero], 1).view(-1, 3, 3)


def warp(images: Tensor, matrices: Tensor) -> Tensor:
    """``[N, C, H, W]`` as seen through affine ``matrices`` ``[N, 3, 3]``, in which the frame spans -1 to 1."""
    grid = affine_grid(matrices[:, :2], list(images.shape), align_corners=False)
    return grid_sample(images, grid, "bicubic", padding_mode="reflection", align_corners=False)


def local_contrast(images: Tensor) -> Tensor:
    """The detail of ``[..., H, W]``, whatever the light on each part."""
    detail = (images.to(torch.promote_types(images.dtype, torch.float32)) + 0.02).log()
    detail = detail - local_mean(detail, 5)
    return detail / (local_mean(detail.square(), 7).sqrt() + 0.02)


def local_mean(images: Tensor, size: int) -> Tensor:
    """The mean of the pixels in a square about each one. For thumbnails, two products are quicker than pooling."""
    images = images.to(torch.promote_types(images.dtype, torch.float32))  # what is left without the mean is small
    down, across = (images.new_ones(side, side).triu(-(size // 2)).tril(size // 2) for side in images.shape[-2:])
    with full_precision(images):
        return normalize(down, p=1) @ images @ normalize(across, p=1).T


def oriented_gradients(images: Tensor, power: float) -> Tensor:
    """Each pixel's gradient, to a ``power``, spread over eight directions: ``[N, 8, H, W]``."""
    padded = pad(images, (1, 1, 1, 1), mode="replicate")
    dx, dy = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2], padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    angle = torch.arange(8, dtype=images.dtype, device=images.device)[:, None, None] * (math.pi / 4)
    length = (dx.square() + dy.square() + 1e-12).sqrt()
    return ((dx * angle.cos() + dy * angle.sin()) / length).clamp(min=0).square().square() * length**power
