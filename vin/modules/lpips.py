"""LPIPS with VGG-16 (Zhang et al., 2018), as a map over the pixels."""

from __future__ import annotations

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from vin.errors import InputError

BACKBONE = "timm/vgg16.tv_in1k"
_BLOCKS = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # channels and convolutions
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class LpipsUnavailable(InputError):
    """The extra is not installed, or the backbone cannot be fetched."""


class Lpips(nn.Module):
    """The perceptual distance at each pixel; its mean over a picture is the usual LPIPS.

    It is differentiable in both pictures, and its own weights are frozen. It needs the extra ``lpips``, and fetches
    the backbone from Hugging Face once.

    Args:
        blocks: How many of VGG's five blocks to sum over. The first two or three make a cheaper training loss.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, blocks: int = 5) -> None:
        super().__init__()
        if not 1 <= blocks <= len(_BLOCKS):
            raise ValueError(f"blocks: got {blocks}; it needs 1 to {len(_BLOCKS)}")
        self.least_side = 2 ** (blocks - 1)
        layers: list[nn.Module] = []
        self._taps, inputs = [], 3
        with torch.device("meta"):  # no random numbers are drawn for weights that are then loaded
            for channels, convolutions in _BLOCKS[:blocks]:
                layers += [nn.MaxPool2d(2)] if layers else []
                for _ in range(convolutions):
                    layers += [nn.Conv2d(inputs, channels, 3, padding=1), nn.ReLU(inplace=True)]
                    inputs = channels
                self._taps.append(len(layers) - 1)
        self.features = nn.Sequential(*layers)
        self.features.load_state_dict(_backbone_weights(list(self.features.state_dict())), assign=True)
        self.features.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.weights = nn.ParameterList(_linear_weights()[:blocks])
        self.register_buffer("mean", torch.tensor(_MEAN)[:, None, None], persistent=False)
        self.register_buffer("deviation", torch.tensor(_DEVIATION)[:, None, None], persistent=False)
        self.requires_grad_(False)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """Distances ``[..., H, W]`` between pictures ``[..., 3, H, W]`` in ``[0, 1]``."""
        if first.shape != second.shape or first.shape[-3:-2] != (3,) or min(first.shape[-2:]) < self.least_side:
            raise ValueError(
                f"pictures: got shapes {list(first.shape)} and {list(second.shape)}; "
                f"both need the same [..., 3, H, W], with sides of at least {self.least_side}"
            )
        size, maps = first.shape[-2:], []
        for weight, a, b in zip(self.weights, self._embed(first), self._embed(second), strict=True):
            maps.append(interpolate(((a - b).square() * weight).sum(1, keepdim=True), size, mode="bilinear"))
        return torch.stack(maps).sum(0).view(*first.shape[:-3], *size)

    def _embed(self, pictures: Tensor) -> Iterator[Tensor]:
        """Each block's features, at unit length."""
        x = (pictures.reshape(-1, *pictures.shape[-3:]).to(self.mean.dtype) - self.mean) / self.deviation
        x = x.contiguous(memory_format=torch.channels_last)
        for index, layer in enumerate(self.features):
            x = layer(x)
            if index in self._taps:
                yield x * (x.square().sum(1, keepdim=True) + 1e-8).rsqrt()


def _backbone_weights(names: list[str]) -> dict[str, Tensor]:
    try:
        from huggingface_hub import hf_hub_download
        from safetensors import safe_open
    except ImportError as error:
        raise LpipsUnavailable("lpips needs an extra; install it with pip install 'vin-memory[lpips]'") from error
    try:
        path = hf_hub_download(BACKBONE, "model.safetensors")
    except OSError as error:
        raise LpipsUnavailable(f"lpips needs {BACKBONE} from Hugging Face, and cannot fetch it: {error}") from error
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(f"features.{name}") for name in names}


def _linear_weights() -> list[Tensor]:
    # Only the file is read, because torchmetrics' own LPIPS needs torchvision.
    spec = find_spec("torchmetrics")
    assert spec is not None and spec.origin is not None
    saved = torch.load(Path(spec.origin).parent / "functional/image/lpips_models/vgg.pth", "cpu", weights_only=True)
    return [saved[f"lin{block}.model.1.weight"] for block in range(len(_BLOCKS))]
