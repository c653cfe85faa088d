"""From a frame's appearance to the features that cells store, and to a descriptor of its place."""

import torch
from torch import Tensor, nn

from vin.modules.unet import Conv, pool_columns

_SECTORS = 8


class FeatureEncoder(nn.Module):
    """Gives each pixel ``learned`` features, from ``inputs`` channels.

    Labels need no context and would only be blurred by it, so without ``context`` each pixel is encoded alone.
    """

    def __init__(self, inputs: int, learned: int, context: bool, width: int = 16) -> None:
        super().__init__()
        self.net: nn.Module = nn.Conv2d(inputs, learned, 1, bias=False)
        nn.init.normal_(self.net.weight, std=0.5)
        if context:
            self.net = nn.Sequential(Conv(inputs, width), nn.SiLU(), Conv(width, learned))

    def forward(self, image: Tensor) -> Tensor:
        return self.net(image)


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
