"""An optional pretrained DINOv2, and the projection of its tokens that outlasts a change of season."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, layer_norm, normalize

from vin.errors import InputError
from vin.modules.place_encoder import local_mean

_CELL = 4  # pixels of a thumbnail along a token
_DEPTH = 8  # of the layers that run; every second one gives tokens
_DIRECTIONS = 256
_RIDGE = 0.1


class Backbone(nn.Module):
    """Grey images ``[N, 1, H, W]`` in [0, 1] to descriptors ``[N, D]``, by a frozen DINOv2.

    The ``projection`` of its tokens is random until `fit` or `load_place_weights` sets it.

    Args:
        name: A model on the Hugging Face Hub, such as ``facebook/dinov2-small``, or a folder that holds one.
    """

    projection: Tensor

    def __init__(self, name: str | Path) -> None:
        super().__init__()
        self.name, self.network = str(name), _pretrained(name)
        width = self.network.config.hidden_size * (len(self.network.encoder.layer) // 2)
        start = torch.randn(width, min(width, _DIRECTIONS), generator=torch.Generator().manual_seed(0))
        self.register_buffer("projection", start)

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([(self.tokens(x) @ self.projection).flatten(1) for x in _parts(images)])

    def tokens(self, images: Tensor) -> Tensor:
        """``[N, H W / 16, C]``: several layers' tokens, less their neighbours' mean, which mostly tells the season."""
        rows, columns = (side // _CELL for side in images.shape[2:])
        patch = self.network.config.patch_size
        spread, mean = torch.std_mean(images, (2, 3), keepdim=True)
        pixels = interpolate((images - mean) / (spread + 0.03), (rows * patch, columns * patch), mode="bicubic")
        layers = self.network(pixels.expand(-1, 3, -1, -1), output_hidden_states=True).hidden_states[2::2]
        tokens = torch.cat([layer_norm(x[:, -rows * columns :], x.shape[2:]) for x in layers], 2)
        maps = tokens.mT.unflatten(2, (rows, columns))
        return (maps - local_mean(maps, 5).to(maps.dtype)).flatten(2).mT

    @torch.no_grad()
    def fit(self, references: Tensor, queries: Tensor, weights: Tensor) -> None:
        """Keep the directions that vary most between places, for how much they vary between two visits to one.

        This is linear discriminant analysis of aligned pairs of images, each with one of ``weights`` ``[N]``.
        """
        width, directions = self.projection.shape
        within, between = self.projection.new_zeros(2, width, width)
        usual = within.new_zeros(references.shape[2:].numel() // _CELL**2, width)
        for first, second, weight in zip(_parts(references), _parts(queries), _parts(weights), strict=True):
            scale = weight.to(within).sqrt()[:, None, None]
            ours, theirs = (scale * self.tokens(x.to(within)) for x in (first, second))
            for scatter, values in ((within, ours - theirs), (between, ours + theirs)):
                scatter.addmm_(values.flatten(0, 1).T, values.flatten(0, 1))
            usual += (scale * (ours + theirs)).sum(0)
        between -= usual.T @ usual / weights.sum().item()  # a token's position alone says nothing of the place
        change, axes = torch.linalg.eigh(within.double())
        # The ridge keeps directions that never change from counting without bound.
        whitening = axes / (change / (change.mean() + 1e-9) + _RIDGE).sqrt()
        _, axes = torch.linalg.eigh(whitening.T @ between.double() @ whitening)
        self.projection.copy_(whitening @ axes[:, -directions:])

    def signature(self) -> Tensor:
        """A unit vector that tells this network from others, whatever its name, device or precision."""
        probe = torch.arange(256.0).square().remainder(17).view(1, 1, 16, 16) / 17
        return normalize(self.tokens(probe.to(self.projection))[0, 0], dim=0).cpu()


def _parts(items: Tensor) -> tuple[Tensor, ...]:
    return items.split(64 if items.is_cuda else 8)


def _pretrained(name: str | Path) -> Any:
    try:
        from transformers import AutoConfig, AutoModel
    except ImportError as error:
        raise InputError(
            f"backbone: it needs transformers ({error}); install the extra with pip install 'vin-memory[backbone]'"
        ) from error
    source = os.path.expanduser(name)
    try:
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        if config.model_type not in ("dinov2", "dinov2_with_registers") or config.num_hidden_layers < 2:
            raise ValueError(f"it is a {config.model_type} model, and not a DINOv2 of two layers or more")
        network, loaded = AutoModel.from_pretrained(
            source, config=config, dtype=torch.float32, use_safetensors=True, output_loading_info=True
        )
        if loaded["missing_keys"]:
            raise ValueError(f"it lacks the weights {min(loaded['missing_keys'])}")
    except Exception as error:  # the network, the hub and a damaged file each raise their own
        cause = " ".join(str(error).split())
        raise InputError(
            f"backbone: {name} cannot be loaded ({cause}); give a name such as facebook/dinov2-small, "
            "or a folder with its config.json and model.safetensors"
        ) from error
    network.encoder.layer = network.encoder.layer[:_DEPTH]
    return network.eval().requires_grad_(False)
