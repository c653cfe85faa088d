"""Changes to a clip that leave it a true picture of some scene: the images, cameras and poses change together."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from vin.data.draws import Draws, upload
from vin.data.drift import add_depth_noise, add_drift, add_monocular_depth, move_odometry_frame
from vin.data.episode import Episode
from vin.data.visibility import resample
from vin.data.worlds.walks import draw_level
from vin.geometry import PinholeCamera, PoseTW
from vin.training.revisit.settings import Augment

_MIRROR = (1, -1, -1, -1, 1, 1, -1, 1, 1, -1, 1, 1)  # x negated on both sides of a pose, which stays a rotation


def _each_depth(episode: Episode, change: Callable[[Tensor], Tensor]) -> Episode:
    confidence = None if episode.depth_confidence is None else change(episode.depth_confidence)
    return replace(episode, depth=change(episode.depth), depth_confidence=confidence)


def _each_pose(episode: Episode, factors: tuple[float, ...]) -> Episode:
    poses = episode.world_from_camera.tensor(), episode.odom_from_camera.tensor()
    world, odom = (PoseTW(pose * pose.new_tensor(factors)) for pose in poses)
    return replace(episode, world_from_camera=world, odom_from_camera=odom)


def mirrored(episode: Episode) -> Episode:
    """The same walk through the scene's mirror image."""
    camera = episode.camera
    if isinstance(camera, PinholeCamera):
        intrinsics = camera.intrinsics.clone()
        intrinsics[..., 0, 2] = camera.width - 1 - intrinsics[..., 0, 2]
        camera = replace(camera, intrinsics=intrinsics)
    else:
        camera = replace(camera, centre=-camera.centre)
    episode = replace(episode, appearance=episode.appearance.flip(-1), camera=camera)
    return _each_pose(_each_depth(episode, lambda image: image.flip(-1)), _MIRROR)


def scaled(episode: Episode, factor: float) -> Episode:
    """The same pictures of a scene ``factor`` times the size."""
    return _each_pose(replace(episode, depth=episode.depth * factor), (1,) * 9 + (factor,) * 3)


def cropped(episode: Episode, left: int, top: int, width: int, height: int) -> Episode:
    """A window on a clip whose colour and depth share a grid."""
    camera = episode.camera.resized(episode.depth.shape[-1], episode.depth.shape[-2])
    assert isinstance(camera, PinholeCamera)
    intrinsics = camera.intrinsics - camera.intrinsics.new_tensor([[0, 0, left], [0, 0, top], [0, 0, 0]])
    window = ..., slice(top, top + height), slice(left, left + width)
    episode = replace(episode, appearance=episode.appearance[window], camera=PinholeCamera(intrinsics, width, height))
    return _each_depth(episode, lambda image: image[window])


def resized(episode: Episode, width: int, height: int) -> Episode:
    """With depth and colour on a grid of that size. Latents keep theirs."""
    name = "appearance" if episode.kind == "rgb" else "colour"
    if (rgb := getattr(episode, name)) is not None:
        small = torch.nn.functional.interpolate(rgb.flatten(0, 1), (height, width), mode="bilinear", antialias=True)
        episode = replace(episode, **{name: small.unflatten(0, rgb.shape[:2])})
    episode = replace(episode, camera=episode.camera.resized(width, height))
    return _each_depth(episode, lambda image: resample(image, height, width))


def reshape_clip(clip: Episode, size: tuple[int, int], augment: Augment, rng: np.random.Generator) -> Episode:
    """Crop, resize, mirror and scale one clip."""
    if isinstance(clip.camera, PinholeCamera):
        if clip.kind == "rgb":
            height, width = clip.depth.shape[-2:]
            zoom = min(width / size[0], height / size[1]) / augment.zoom ** rng.random()
            across, down = max(round(size[0] * zoom), 1), max(round(size[1] * zoom), 1)
            left, top = int(rng.integers(width - across + 1)), int(rng.integers(height - down + 1))
            clip = cropped(clip, left, top, across, down)
        clip = resized(clip, *size)
    if clip.kind != "latent" and rng.random() < augment.mirror:
        clip = mirrored(clip)
    return scaled(clip, augment.scale ** rng.uniform(-1, 1))


def recoloured(rgb: Tensor, strength: float, draws: Draws) -> Tensor:
    """Each walk of ``rgb`` ``[B, T, 3, H, W]`` in other colours, the same in all of its frames."""
    shuffled = np.eye(3)[draws.uniform(0, 1, 3).argsort(1)]
    hue = np.where(draws.chance(strength, 1, 1), shuffled, np.eye(3))
    saturation = np.exp(strength * draws.uniform(-0.7, 0.7, 1, 1))
    gain = np.exp(strength * (draws.uniform(-0.4, 0.2, 1, 1) + draws.uniform(-0.12, 0.12, 3, 1)))
    mix = upload(gain * (saturation * hue + (1 - saturation) / 3), rgb)
    gamma = upload(np.exp(strength * draws.uniform(-0.4, 0.4, 1, 1, 1, 1)), rgb)
    return torch.einsum("bij,btjhw->btihw", mix, rgb).clamp(0, 1) ** gamma


def disturb(episode: Episode, augment: Augment, draws: Draws, has_odometry: Tensor) -> Episode:
    """Recolour a batch of clips and spoil its sensors. Clips with ``has_odometry`` ``[B]`` drift as they really did."""
    draws = draws.part("augment")
    if episode.kind == "rgb" and augment.colour:
        episode = replace(episode, appearance=recoloured(episode.appearance, augment.colour, draws))
    drifting = add_drift(episode, draw_level(draws, augment.noise, augment.exact_odometry_share), draws)
    odometry = episode.odom_from_camera.where(has_odometry[:, None], drifting.odom_from_camera)
    episode = add_depth_noise(replace(episode, odom_from_camera=odometry), draws.uniform(*augment.depth_noise), draws)
    if augment.monocular_share:
        episode = add_monocular_depth(episode, draws, 1.0 * draws.chance(augment.monocular_share))
    return move_odometry_frame(episode, draws)
