"""From frames to tokens that know where they are."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from vin.geometry import Camera
from vin.memory.records import Frames
from vin.modules import filters
from vin.modules.unet import Conv, fill_holes

TYPICAL_LOG_DEPTH = 1.0


def token_camera(camera: Camera, patch: int, side: int) -> Camera:
    """``camera`` with one pixel per token, once its picture is at most ``side`` pixels each way."""
    return camera.resized(*(math.ceil(min(size, side) / patch) for size in (camera.width, camera.height)))


def resize(image: Tensor, height: int, width: int) -> Tensor:
    shrinks = image.shape[-2] >= height and image.shape[-1] >= width
    return filters.resize(image, (height, width), "area" if shrinks else "bilinear")


def waves(values: Tensor, octaves: int) -> Tensor:
    """Sines and cosines of ``values`` ``[..., D]`` with periods 1, 2, 4 and so on, ``[..., 2 * octaves * D]``."""
    angles = (values[..., None] * 2 * math.pi * 0.5 ** torch.arange(octaves, device=values.device)).flatten(-2)
    return torch.cat([angles.sin(), angles.cos()], -1)


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


class Tokeniser(nn.Module):
    """Turns each patch of appearance and depth into ``features`` numbers and a point in its camera's frame."""

    def __init__(self, channels: int, features: int, patch: int, side: int) -> None:
        super().__init__()
        self.channels, self.patch, self.side = channels, patch, side
        self.embed = nn.Conv2d(channels + 2, features, patch, patch)
        self.context = nn.Sequential(Conv(features, features), nn.GELU(), Conv(features, features))

    def forward(self, frames: Frames) -> tuple[Tensor, Tensor]:
        """Features ``[B, T, rows, columns, F]`` and points ``[B, T, rows, columns, 3]``."""
        if frames.appearance.shape[2] != self.channels:
            raise ValueError(f"appearance: got {frames.appearance.shape[2]} channels; this memory has {self.channels}")
        dtype, shape = self.embed.weight.dtype, frames.mask.shape
        camera = token_camera(frames.appearance_camera, self.patch, self.side).to(dtype)
        size = camera.height * self.patch, camera.width * self.patch
        depth = frames.depth.flatten(0, 1)[:, None].to(dtype)
        known = (depth > 0).to(dtype)
        log_depth, known = (
            resize((depth.clamp_min(1e-2).log() - TYPICAL_LOG_DEPTH) * known, *size),
            resize(known, *size),
        )
        log_depth = fill_holes(log_depth, known)
        images = [log_depth / 2, known - 0.5]
        if self.channels:
            images.append(4 * resize(frames.appearance.flatten(0, 1).to(dtype), *size) - 2)
        features = self.embed(torch.cat(images, 1))
        features = (features + self.context(features)).to(dtype)
        depth = (functional.avg_pool2d(log_depth, self.patch) + TYPICAL_LOG_DEPTH).exp()
        return features.movedim(1, -1).unflatten(0, shape), camera.unproject(depth[:, 0].unflatten(0, shape))
