"""From a frame of any sensor to features for matching its points, and to descriptors of the place that it shows."""

from __future__ import annotations

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from vin.modules.filters import resize, smooth
from vin.modules.place_encoder import ImageEncoder, oriented_gradients

DESCRIPTOR = 128  # numbers in each channel
CHANNELS = ("contents", "layout")
_POOLED = 256  # points, at most
_MOST_LOOK = 16  # channels; more are projected
_DARK = 0.05
# The inverse bandwidth of each group of features: in matching, and in the two channels of the descriptor.
_WITH_TEXTURE = {"texture": (4, 1, 0.3), "learned": (1, 0.3, 0.1), "look": (0.7, 0.7, 0.4), "shape": (1, 0.5, 0.2)}
_WITHOUT = {"learned": (0.3, 0.1, 0.1), "look": (1, 0.7, 0.7), "shape": (3, 1, 0.3)}
_VIEWPOINT = {True: (1, 0.3, 1.5), False: (3, 0.7, 2.5)}


class Described(NamedTuple):
    """Frames ``[N]``, on a grid of points."""

    features: Tensor  # [N, h, w, F]; half their squared distance is the negative logit of a match
    points: Tensor  # [N, h, w, 3], in the camera's frame; zeros where there is no depth
    normals: Tensor
    descriptors: Tensor  # [N, len(CHANNELS), DESCRIPTOR]

    def at(self, index: Tensor | slice) -> Described:
        return Described(*(x[index] for x in self))


class PlaceEncoder(nn.Module):
    """Gives each point hand-made and learned features, and each frame their kernel mean embedding.

    The hand-made features are the appearance and the shape around a point, where it lies in the view and, in colour
    and latents, histograms of gradient direction. The learned ones are an `ImageEncoder`'s, or without texture those
    of a small network. A descriptor is the mean of Fourier features of them all, so the product of two is about the
    mean similarity of the two frames' points. Untrained, that is already a sound method.

    Args:
        channels: Of the appearance.
        appearance: ``labels``, ``rgb``, ``latent`` or ``none``.
    """

    def __init__(self, channels: int, appearance: str) -> None:
        super().__init__()
        self.appearance, has_texture, looks = appearance, appearance in ("rgb", "latent"), min(channels, _MOST_LOOK)
        mixing = torch.eye(looks) if looks == channels else nn.init.orthogonal_(torch.empty(looks, channels))
        mixing = {"rgb": 4 * mixing - 1, "latent": mixing * (3 / max(looks, 1)) ** 0.5}.get(appearance, 2 * mixing)
        self.mixing = nn.Parameter(mixing) if channels else None
        sizes = {"texture": 72, "learned": 31 if has_texture else 16, "look": 5 * looks, "shape": 8, "viewpoint": 4}
        groups = (_WITH_TEXTURE if has_texture else _WITHOUT) | {"viewpoint": _VIEWPOINT[has_texture]}
        scales = torch.cat([torch.tensor(x).float()[:, None].expand(-1, sizes[name]) for name, x in groups.items()], 1)
        self.pictures = ImageEncoder().eval() if has_texture else None
        plain = sizes["look"] + sizes["shape"] + sizes["viewpoint"]
        self.context = None if has_texture else nn.Sequential(nn.Linear(plain, 32), nn.SiLU(), nn.Linear(32, 16))
        self.log_scale = nn.Parameter(scales.log())
        self.frequencies = nn.Parameter(torch.randn(len(CHANNELS), scales.shape[1], DESCRIPTOR // 2))
        self.salience = nn.Parameter(torch.zeros(scales.shape[1], len(CHANNELS)))

    def train(self, mode: bool = True) -> Self:
        """Batch statistics would let one frame's features depend on another's."""
        super().train(mode)
        if self.pictures is not None:
            self.pictures.eval()
        return self

    def forward(self, picture: Tensor, grey: Tensor | None, points: Tensor) -> Described:
        """From ``[N, C, H, W]``, any ``grey`` ``[N, 1, ., .]`` beside it, and ``points`` ``[N, h, w, 3]``."""
        size = points.shape[1], points.shape[2]
        normals, geometry = _geometry(points.detach().movedim(-1, 1))
        groups = [geometry]
        if self.mixing is not None:
            look = torch.einsum("lc,nchw->nlhw", self.mixing, self._even(resize(picture, size)))
            groups = [look, *_neighbours(smooth(look)), geometry]
        if self.pictures is not None:
            if grey is None:
                grey = picture.mean(1, keepdim=True) if self.appearance == "rgb" else picture.mean(1, True).sigmoid()
            grey = resize(grey, (2 * size[0], 2 * size[1])).clamp_min(0)
            groups = [_gradient_histograms(grey, size), self.pictures(grey), *groups]
        features = torch.cat([x.movedim(1, -1) for x in groups], -1)
        if self.context is not None:
            features = torch.cat([self.context(features), features], -1)
        scale = self.log_scale.exp()
        return Described(features * scale[0], points, normals.movedim(1, -1), self._pooled(features, scale[1:]))

    def _even(self, picture: Tensor) -> Tensor:
        """Without the exposure."""
        if self.appearance == "rgb":
            light = (picture.clamp_min(0) + _DARK).log()
            return light - light.mean((1, 2, 3), keepdim=True)
        if self.appearance == "latent":
            return picture * (picture.square().mean((1, 2, 3), keepdim=True) + 1e-6).rsqrt()
        return picture

    def _pooled(self, features: Tensor, scale: Tensor) -> Tensor:
        features = sparse(features, _POOLED)
        angles = features[:, None] @ (scale[..., None] * self.frequencies)
        waves = torch.cat([angles.cos(), angles.sin()], -1)
        # A point counts for less the more are like it, so that a bare wall does not drown what hangs on it.
        crowding = (waves @ waves.mean(2)[..., None])[..., 0].relu() * (2 / DESCRIPTOR) + 0.1
        weight = (features @ self.salience).mT.sigmoid() / crowding
        return normalize((weight[:, :, None] @ waves)[:, :, 0], dim=-1)


def sparse(grid: Tensor, limit: int) -> Tensor:
    """Up to about ``limit`` evenly spaced points ``[N, M, ...]`` of a ``grid`` ``[N, h, w, ...]``."""
    excess = grid.shape[1] * grid.shape[2] / limit
    stride = math.ceil(excess if grid.shape[1] == 1 else math.sqrt(excess))
    return grid[:, ::stride, ::stride].flatten(1, 2)


def _shifted(images: Tensor, offsets: list[tuple[int, int]]) -> list[Tensor]:
    (height, width), (down, across) = images.shape[2:], (max(map(abs, x)) for x in zip(*offsets, strict=True))
    padded = pad(images, (across, across, down, down), "replicate")
    return [padded[..., down + y : down + y + height, across + x : across + x + width] for y, x in offsets]


def _neighbours(images: Tensor) -> list[Tensor]:
    """Four for each pixel. A single row has them all along itself."""
    further = [(0, -8), (0, 8)] if images.shape[2] == 1 else [(-3, 0), (3, 0)]
    return _shifted(images, [(0, -3), (0, 3), *further])


@torch.no_grad()
def _geometry(points: Tensor) -> tuple[Tensor, Tensor]:
    """The normals of ``points`` ``[N, 3, h, w]``, and their features of shape and viewpoint."""

    def unit(vectors: Tensor) -> Tensor:
        return vectors * (vectors.square().sum(1, keepdim=True) + 1e-12).rsqrt()

    def chord(other: Tensor) -> Tensor:
        return (other - points) * other.abs().sum(1, keepdim=True).sign()

    known = points.abs().sum(1, keepdim=True).sign()
    left, right, above, below = map(chord, _shifted(points, [(0, -1), (0, 1), (-1, 0), (1, 0)]))
    down = below - above if points.shape[2] > 1 else points.new_tensor([0, 1, 0]).view(1, 3, 1, 1)
    normals, rays = unit(torch.linalg.cross(down, right - left, dim=1)) * known, unit(points)
    rises = [(unit(chord(x)) * normals).sum(1) for x in _neighbours(points)]
    bends = [(1 - (x * normals).sum(1)) * known[:, 0] / 2 for x in _neighbours(normals)]
    depth = (points.square().sum(1) + 4 * (1 - known[:, 0])).log() / 2
    viewpoint = [depth, rays[:, 0], rays[:, 1], (rays * normals).sum(1) / 2]
    return normals, torch.stack([*rises, *bends, *viewpoint], 1)


def _gradient_histograms(grey: Tensor, size: tuple[int, int]) -> Tensor:
    """The roots of 3 x 3 histograms of gradient direction about each point, which are short where it is bare."""
    roots = (smooth(oriented_gradients((grey + _DARK).log(), 1.0), size) + 1e-5).sqrt()
    around = torch.cat(_shifted(roots, [(y, x) for y in (-2, 0, 2) for x in (-2, 0, 2)]), 1)
    around = around - around.mean(1, keepdim=True)
    return around * (around.square().sum(1, keepdim=True) + 0.1).rsqrt()
