"""From a frame's appearance to the features that cells store, and to a descriptor of its place."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from vin.modules.unet import Conv, pool_columns

_SECTORS = 8


class FeatureEncoder(nn.Module):
    """Gives each pixel ``learned`` features.

    Labels need no context and would only be blurred by it, so each is encoded alone. With ``keep_input`` the learned
    features follow the appearance itself and how it was seen: whether its depth was measured, how squarely it faced
    the camera's axis, and how bright the whole frame was.
    """

    def __init__(self, channels: int, learned: int, keep_input: bool, width: int = 16) -> None:
        super().__init__()
        kept = channels + 3 if keep_input else 0
        self.channels, self.keep_input, self.out_channels = channels, keep_input, kept + learned
        self.net: nn.Module = nn.Conv2d(channels + 1, learned, 1, bias=False)
        nn.init.normal_(self.net.weight, std=0.5)
        if keep_input:
            self.net = nn.Sequential(Conv(kept + 1, width), nn.SiLU(), Conv(width, learned))

    def forward(self, appearance: Tensor, depth: Tensor, normal: Tensor) -> Tensor:
        """From ``[B, T, C, h, w]`` to ``[B, T, H, W, F]``, on the grid of ``depth`` and ``normal``."""
        image, size = appearance.flatten(0, 1), depth.shape[2:]
        distance = depth.detach().flatten(0, 1)[:, None]
        measured = (distance > 0).to(image.dtype)
        if image.shape[2:] != size:
            mode = "bilinear" if self.keep_input else "nearest-exact"
            image = functional.interpolate(image, size, mode=mode) if image.shape[1] else measured[:, :0]
        image = torch.cat([image, measured], 1)
        if self.keep_input:
            brightness = image[:, :-1].mean((1, 2, 3), keepdim=True).expand_as(measured)
            image = torch.cat([image, -normal[..., 2].view_as(measured), brightness], 1)
            learned = self.net(torch.cat([image, (distance + 1 - measured).log() / 2], 1))
            features = torch.cat([image, learned.to(image.dtype)], 1)
        else:
            features = self.net(image).to(image.dtype)
        return features.movedim(1, -1).unflatten(0, depth.shape[:2])


class PlaceEncoder(nn.Module):
    """Sums up one encoded frame, sector by sector, as a descriptor of ``size`` numbers."""

    def __init__(self, features: int, size: int, width: int = 16) -> None:
        super().__init__()
        self.pixel = nn.Sequential(nn.Linear(features + 4, width), nn.SiLU())
        self.frame = nn.Sequential(nn.Linear(width * _SECTORS, 4 * width), nn.SiLU(), nn.Linear(4 * width, size))

    def forward(self, depth: Tensor, normal: Tensor, features: Tensor) -> Tensor:
        """From ``[B, H, W]``, ``[B, H, W, 3]`` and ``[B, H, W, F]`` to ``[B, size]``."""
        known = (depth > 0)[..., None]
        cues = torch.cat([depth[..., None].where(known, 1.0).log() - 1, normal, features], -1).detach()
        columns = (self.pixel(cues) * known).mean(1).mT
        return self.frame(pool_columns(columns, _SECTORS).flatten(1))
