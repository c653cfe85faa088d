"""A flow-matching world model with a memory. `condition` and `roll_out` are all the code that vin adds."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, UNet2DModel
from torch import Tensor, nn
from torch.nn.functional import pad, pixel_shuffle, pixel_unshuffle, smooth_l1_loss

from vin.geometry import PoseTW
from vin.memory import Frames, Memory, Queries, Step, load_memory

CONTEXT = 3  # stored frames that the generator is shown
PATCH = 2  # pixels a side for each position of the U-Net
SPREAD = 0.2  # of an image about a good guess at it
SIGMAS = (1.0, 0.6, 0.3)  # the noise at each step of sampling


class Memories(NamedTuple):
    """Two memories that share a state."""

    for_real: Memory
    for_generated: Memory


def vin_memories(weights: str, size: int) -> Memories:
    """Real frames are tracked. A generated one is where its action put it, and overrules nothing real.

    It is written at once, and kept whole only if its view is new. Copies of copies would else crowd out real frames.
    """
    careful = {"trust_poses": True, "erase": False, "chunk": 1, "keyframe_spacing": size / 3}
    return Memories(load_memory(weights), load_memory(weights, **careful))


def to_image(colour: Tensor, depth: Tensor) -> Tensor:
    """What is generated, ``[..., 4, H, W]``: colour and log depth, at about unit variance."""
    return torch.cat([4 * colour - 2, 2 * depth.clamp(0.1, 30).log().unsqueeze(-3) - 1.5], -3)


def from_image(image: Tensor) -> tuple[Tensor, Tensor]:
    return ((image[..., :3, :, :] + 2) / 4).clamp(0, 1), ((image[..., 3, :, :] + 1.5) / 2).exp().clamp(0.1, 30)


def condition(step: Step, real_frames: int) -> Tensor:
    """The view and each stored frame as ``[B, 1 + CONTEXT, 9, H, W]``: an image, how far it holds, and its origin."""
    view, context = step.view, step.context
    colour = torch.cat([view.appearance, context.warped[:, 0]], 1)
    holds = torch.cat([view.coverage, context.visible[:, 0]], 1)[:, :, None]
    origin = torch.cat([context.target_from_frame.t.tanh(), context.frame[..., None] < real_frames], 3)[:, 0]
    origin = pad(origin, (0, 0, 1, 0))[..., None, None].expand(-1, -1, -1, *colour.shape[3:])
    return torch.cat([to_image(colour, view.depth.expand_as(holds[:, :, 0])), holds, origin], 2)


@torch.no_grad()
def roll_out(memories: Memories, real: Frames, actions: PoseTW, generate: Callable[[Tensor], Tensor]) -> Tensor:
    """The pictures ``[B, T, 3, H, W]`` after ``real``. Each of ``actions`` ``[B, T]`` is the motion to the next."""
    state, frame, pose = memories.for_real.observe(None, real), real[:, :0], real.odom_from_camera[:, -1:]
    pictures = []
    for time in range(actions.shape[1]):
        action, latest = actions[:, time, None], torch.full(pose.shape, frame.mask.shape[1] - 1)
        step = memories.for_generated(frame, Queries(latest, action, context=CONTEXT), state)
        colour, depth = from_image(generate(condition(step, real.mask.shape[1]))[:, None])
        state, pose = step.state, pose @ action
        frame = Frames(colour, depth, real.camera[:, -1:], pose, check=False)
        pictures.append(colour)
    return torch.cat(pictures, 1)


class Generator(nn.Module):
    """Predicts the clean image, as a mixture of the guesses that it is given and the noisy image, plus a correction."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.unet = UNet2DModel(
            in_channels=PATCH**2 * (9 * (1 + CONTEXT) + 4),
            out_channels=PATCH**2 * (1 + CONTEXT + 2 + 4),
            down_block_types=("DownBlock2D",) * 3,
            up_block_types=("UpBlock2D",) * 3,
            block_out_channels=(width, width, 2 * width),
            layers_per_block=1,
            norm_num_groups=4,
            add_attention=False,
        )
        nn.init.zeros_(self.unet.conv_out.weight)
        self.scheduler = FlowMatchEulerDiscreteScheduler()

    def forward(self, noisy: Tensor, sigma: Tensor, given: Tensor) -> Tensor:
        """From ``noisy`` ``[B, 4, H, W]``, which is the image moved ``sigma`` ``[B, 1, 1, 1]`` of the way to noise."""
        guesses, holds, view = given[:, :, :4], given[:, :, 4], given[:, 0, :4]
        variance = _variance(sigma)
        surprise = (noisy - (1 - sigma) * view) / variance.sqrt()
        apart = (guesses[:, 1:] - view[:, None]) * holds[:, 1:, None] / SPREAD
        inputs = torch.cat([view, surprise.asinh(), apart.asinh().flatten(1, 2), given[:, :, 4:].flatten(1, 2)], 1)
        outputs = pixel_shuffle(self.unet(pixel_unshuffle(inputs, PATCH), 100 * sigma.flatten()).sample, PATCH)
        votes, doubt, correction = outputs.split([1 + CONTEXT, 2, 4], 1)

        weight = (2 * votes + pad(holds[:, 1:] / 2 + 1e-4, (0, 0, 0, 0, 1, 0), value=1).log()).softmax(1)
        guess = (weight[:, :, None] * guesses).sum(1) + SPREAD * correction
        # The mean of a Gaussian about the guess, once the noisy image is seen. Colour and depth each have a spread.
        spread = SPREAD * doubt[:, [0, 0, 0, 1]].clamp(-4, 3).exp()
        return guess + (1 - sigma) * spread**2 / _variance(sigma, spread) * (noisy - (1 - sigma) * guess)

    def loss(self, image: Tensor, given: Tensor) -> Tensor:
        """The flow-matching loss, weighted so that each level of noise counts alike."""
        sigma = (1.5 * torch.randn_like(image[:, :1, :1, :1])).sigmoid().clamp_min(0.03)
        error = self(image.lerp(torch.randn_like(image), sigma), sigma, given) - image
        return smooth_l1_loss(error * _variance(sigma).sqrt() / (SPREAD * sigma), torch.zeros_like(error))

    @torch.no_grad()
    def sample(self, given: Tensor) -> Tensor:
        self.scheduler.set_timesteps(sigmas=list(SIGMAS), device=given.device)
        noisy = torch.randn_like(given[:, 0, :4])
        for time, sigma in zip(self.scheduler.timesteps, SIGMAS, strict=True):
            clean = self(noisy, noisy.new_full((len(noisy), 1, 1, 1), sigma), given)
            noisy = self.scheduler.step((noisy - clean) / sigma, time, noisy).prev_sample
        return noisy


def _variance(sigma: Tensor, spread: Tensor | float = SPREAD) -> Tensor:
    """Of the noisy image about a guess."""
    return ((1 - sigma) * spread) ** 2 + sigma**2
