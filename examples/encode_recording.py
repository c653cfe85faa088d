"""Encode a recording with a Hugging Face model, into an episode file that keeps the colour beside the latents.

    pip install 'vin-memory[latents]'
    python examples/encode_recording.py walk.npz walk_vae.npz
    python examples/encode_recording.py walk.npz walk_dino.npz --model facebook/dinov2-small
    vin eval recall --data walk_vae.npz --out results/latents

A latent must describe the patch of the picture that it lies over. So each frame is resized to a whole number of
patches, and never cropped: the latents then share the field of view of the depth, and the intrinsics still hold.
"""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from rich.progress import track
from torch import Tensor
from torch.nn.functional import interpolate

from vin.data import ReadOptions, open_recording
from vin.data.recordings import episode_arrays, write_episode_file
from vin.errors import InputError

IMAGENET_MEAN, IMAGENET_DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


class Encoder(NamedTuple):
    patch: int  # pixels a side for each latent
    encode: Callable[[Tensor], Tensor]  # RGB [N, 3, H, W] in [0, 1] to [N, C, H / patch, W / patch]


def autoencoder(name: str, device: str) -> Encoder:
    """The mean of a diffusion model's latents, at the scale at which that model takes them."""
    from diffusers import AutoencoderKL

    model = AutoencoderKL.from_pretrained(name).to(device).eval()
    return Encoder(
        2 ** (len(model.config.block_out_channels) - 1),
        lambda rgb: model.encode(2 * rgb.to(device) - 1).latent_dist.mean * model.config.scaling_factor,
    )


def transformer(name: str, device: str) -> Encoder:
    """The patch tokens of a vision transformer that takes any size, as DINOv2 does."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained(name).to(device).eval()
    patch = model.config.patch_size

    def encode(rgb: Tensor) -> Tensor:
        rows, columns = (side // patch for side in rgb.shape[2:])
        tokens = model(((rgb - IMAGENET_MEAN) / IMAGENET_DEVIATION).to(device)).last_hidden_state
        return tokens[:, -rows * columns :].mT.unflatten(2, (rows, columns))  # class and register tokens come first

    return Encoder(patch, encode)


def load_encoder(name: str, device: str) -> Encoder:
    from huggingface_hub import hf_hub_download

    config = Path(name, "config.json") if Path(name).is_dir() else Path(hf_hub_download(name, "config.json"))
    return (autoencoder if "_diffusers_version" in json.loads(config.read_bytes()) else transformer)(name, device)


@torch.no_grad()
def encode_frames(encoder: Encoder, rgb: Tensor, zoom: float, batch: int) -> np.ndarray:
    size = [max(round(zoom * side / encoder.patch), 1) * encoder.patch for side in rgb.shape[2:]]
    resized = (interpolate(part, size, mode="bilinear", antialias=True) for part in track(rgb.split(batch), "Encoding"))
    return torch.cat([encoder.encode(part).cpu() for part in resized]).numpy()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a recording with colour")
    parser.add_argument("out", type=Path, help="the .npz to write")
    parser.add_argument("--model", default="stabilityai/sd-vae-ft-mse", help="a name on Hugging Face, or a folder")
    parser.add_argument("--frames", type=int, help="encode only the first so many")
    parser.add_argument("--max_width", type=int, default=160, help="wider pictures are reduced to this (160)")
    parser.add_argument("--zoom", type=float, default=1.0, help="enlarge the pictures for the model, for more latents")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)
    if options.out.exists() or options.out.suffix != ".npz":
        parser.error(f"{options.out}: it needs to be a new file whose name ends in .npz")

    walk = open_recording(options.data, ReadOptions(max_width=options.max_width)).read(slice(options.frames))
    rgb = walk.appearance if walk.kind == "rgb" else walk.colour
    if rgb is None:
        parser.error(f"{options.data}: it has no colour to encode")
    features = encode_frames(load_encoder(options.model, options.device), rgb[0], options.zoom, options.batch)
    write_episode_file(options.out, episode_arrays(walk) | {"features": features})
    print(f"Wrote {options.out}: {len(features)} frames of {' x '.join(map(str, features.shape[1:]))} latents")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(str(error))
