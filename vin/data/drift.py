"""What real sensors do to the truth: drifting odometry, noisy depth, and depth as a monocular network gives it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation
from torch import Tensor

from vin.data.draws import Draws, upload
from vin.data.episode import Episode
from vin.errors import InputError
from vin.geometry import PoseTW

# Standard deviations for one step at a noise scale of 1.
YAW_NOISE = 0.001  # radians
SHIFT_NOISE = 0.005  # metres on each axis, for a camera
FORWARD_NOISE = 0.01  # metres, for wheels

MAX_NOISE, MAX_DEPTH_NOISE, MAX_TILT_NOISE = 1000.0, 0.5, 1.0
_EDGE = 0.1  # the relative jump in depth past which pixels fly


def check_range(name: str, values: ArrayLike, low: float, high: float) -> None:
    """Refuse a setting, or a (least, most) pair of them, that leaves ``[low, high]``."""
    if not np.all(np.greater_equal(values, low) & np.less_equal(values, high)):
        raise InputError(f"{name}: got {values!s}; it needs to be from {low:g} to {high:g}")
    if isinstance(values, tuple | list) and sorted(values) != list(values):
        raise InputError(f"{name}: got {values}; put the smaller number first")


def _draws_for(episode: Episode, seed: int | Draws, purpose: str) -> Draws:
    return (seed if isinstance(seed, Draws) else Draws(len(episode.depth), seed)).part(purpose)


def _sensed_depth(episode: Episode) -> Tensor:
    return episode.depth if episode.sensed_depth is None else episode.sensed_depth


def accumulate_errors(world_from_camera: PoseTW, shift_errors: Tensor, yaw_errors: Tensor) -> PoseTW:
    """Dead reckoning from the true first pose. Gravity is observed, so pitch and roll stay true.

    Args:
        world_from_camera: ``[B, T]``.
        shift_errors: ``[B, T - 1, 3]``, added to each true step, in world axes.
        yaw_errors: ``[B, T - 1]``, added to each true turn; half of it bends the step that it belongs to.
    """
    position = world_from_camera.t
    true_steps = position.diff(dim=1)
    yaw = F.pad(yaw_errors.cumsum(1), (1, 0))
    steps = PoseTW.from_yaw(yaw[:, 1:] - yaw_errors / 2, torch.zeros_like(true_steps)).rotate(true_steps + shift_errors)
    # Summing the errors, not the steps, leaves exact odometry exact to the last bit.
    position = position + F.pad((steps - true_steps).cumsum(1), (0, 0, 1, 0))
    turned = PoseTW.from_yaw(yaw, torch.zeros_like(position)) @ world_from_camera
    return PoseTW.from_Rt(turned.R, position)


def add_drift(episode: Episode, noise: ArrayLike, seed: int | Draws = 0) -> Episode:
    """Odometry that drifts from the reference poses by ``noise`` x (0.001 rad of yaw, 5 mm on each axis) a frame.

    ``noise`` is one number, or an array with one for each walk.
    """
    check_range("noise", np.asarray(noise), 0, MAX_NOISE)
    poses = episode.world_from_camera
    if episode.mask is not None:
        # A masked frame may hold NaN, so it stands still at the last real pose.
        frames = torch.arange(episode.length, device=poses.device)
        first_real = episode.mask.int().argmax(1, keepdim=True)
        poses = poses.take(frames.where(episode.mask, first_real).cummax(1).values)
    unit = _draws_for(episode, seed, "drift").normal(episode.length - 1, 4)
    errors = upload(unit * np.reshape(noise, (-1, 1, 1)), poses.t)
    odometry = accumulate_errors(poses, errors[..., :3] * SHIFT_NOISE, errors[..., 3] * YAW_NOISE)
    return replace(episode, odom_from_camera=odometry)


def add_tilt(odom_from_camera: PoseTW, noise: float, seed: int | Draws = 0) -> PoseTW:
    """Odometry ``[B, T]`` that also loses gravity, by ``noise`` radians a frame about both level axes.

    Each step is bent by the tilt that has built up by its end.
    """
    check_range("tilt_noise", noise, 0, MAX_TILT_NOISE)
    (batch, length), position = odom_from_camera.shape, odom_from_camera.t
    draws = (seed if isinstance(seed, Draws) else Draws(batch, seed)).part("tilt")
    tilt = np.pad(noise * draws.normal(length - 1, 2).cumsum(1), ((0, 0), (1, 0), (0, 1)))
    rotation = upload(Rotation.from_rotvec(tilt.reshape(-1, 3)).as_matrix(), position).view(batch, length, 3, 3)
    error = PoseTW.from_Rt(rotation, torch.zeros_like(position))
    steps = error.rotate(position.diff(dim=1, prepend=position[:, :1]))
    return PoseTW.from_Rt((error @ odom_from_camera).R, position[:, :1] + steps.cumsum(1))


def move_odometry_frame(episode: Episode, seed: int | Draws = 0, reach: float = 20.0) -> Episode:
    """Give the odometry frame a random yaw, and an origin up to ``reach`` metres away on each horizontal axis."""
    draws, poses = _draws_for(episode, seed, "origin"), episode.odom_from_camera
    moved = PoseTW.from_yaw(upload(draws.angle(1), poses.t), upload(draws.uniform(-reach, reach, 1, 2), poses.t))
    return replace(episode, odom_from_camera=moved @ poses)


def add_depth_noise(episode: Episode, fraction: ArrayLike, seed: int | Draws = 0) -> Episode:
    """Relative Gaussian noise on the depth that a memory gets: one ``fraction``, or an array with one for each walk."""
    check_range("depth_noise", np.asarray(fraction), 0, MAX_DEPTH_NOISE)
    if not np.any(fraction):
        return episode
    depth = _sensed_depth(episode)
    errors = _draws_for(episode, seed, "depth").normal_like(depth)
    errors *= upload(np.reshape(fraction, (-1, 1, 1, 1)), depth)
    return replace(episode, sensed_depth=errors.add_(1).clamp_min_(0).mul_(depth))


def smooth_fields(knots: Tensor, like: Tensor) -> Tensor:
    """Coarse grids ``[B, T, h, w]``, interpolated to the size of the images ``like``."""
    return F.interpolate(knots, like.shape[-2:], mode="bilinear", align_corners=True)


def _largest_nearby(images: Tensor) -> Tensor:
    # Several times as fast on a CPU as max_pool2d, which also finds the indices.
    padded = F.pad(images, (1, 1, 1, 1), mode="replicate")
    rows = padded[..., :-2].maximum(padded[..., 1:-1]).maximum(padded[..., 2:])
    return rows[..., :-2, :].maximum(rows[..., 1:-1, :]).maximum(rows[..., 2:, :])


def _edges(depth: Tensor) -> tuple[Tensor, Tensor]:
    """For each pixel of ``[B, T, H, W]``: the 3 x 3 neighbour's depth that differs most, and whether it is an edge."""
    has_depth = depth > 0
    farthest = _largest_nearby(depth.where(has_depth, 0))
    nearest = -_largest_nearby(-depth.where(has_depth, torch.inf))
    other = farthest.where(farthest - depth > depth - nearest, nearest)
    # On a slanted surface the two sides differ equally, so only the imbalance marks an edge.
    return other, has_depth & ((farthest + nearest - 2 * depth).abs() > _EDGE * depth)


def _guessed_depth(depth: Tensor, draws: Draws, strength: float) -> Tensor:
    frames = depth.shape[1]
    scale, warp = draws.part("scale").normal(frames, 1, 1), draws.normal(frames, 4, 4)
    gain = smooth_fields(upload(strength * (0.05 * scale + 0.03 * warp), depth), depth).exp_()
    other, at_edge = _edges(depth)
    flown = depth.lerp(other, (draws.part("edges").uniform_like(depth) * (strength / 2)).to(depth))
    return flown.where(at_edge, depth) * gain


def add_monocular_depth(episode: Episode, seed: int | Draws = 0, strength: ArrayLike = 1.0) -> Episode:
    """Depth as a monocular network gives it, on a memory's inputs only.

    At a ``strength`` of 1 each frame has a scale error of 5 % and a smooth warp of 3 % at 4 x 4 knots (standard
    deviations), and each pixel at an edge flies up to half of the way to the other side.
    """
    check_range("strength", np.asarray(strength), 0, 2)
    if not np.any(strength):
        return episode
    draws, depth = _draws_for(episode, seed, "monocular"), _sensed_depth(episode)
    sensed, strengths = depth.clone(), np.broadcast_to(np.ravel(strength), len(depth))
    # One walk at a time bounds the memory, and leaves those of strength 0 alone.
    for walk in np.flatnonzero(strengths).tolist():
        own = replace(draws, count=1, first=draws.first + walk)
        sensed[walk] = _guessed_depth(depth[walk : walk + 1], own, strengths[walk])[0]
    return replace(episode, sensed_depth=sensed)
