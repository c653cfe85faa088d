"""Yards to train on, in which nothing but memory predicts a post: layouts, colours, paths and noise all vary."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from vin.data.draws import Draws, Stream, upload
from vin.data.drift import add_depth_noise, check_range, move_odometry_frame
from vin.data.episode import Episode
from vin.data.worlds.ray_caster import Solids
from vin.data.worlds.walks import check_noise_and_shares, check_rays, dead_reckon, draw_level, level_poses
from vin.data.worlds.yard import (
    POST_RADIUS,
    YARD_CAMERA,
    YARD_LABELS,
    cast_strips,
    noisy_steps,
    post_rows,
    strip_episode,
)

# Radii below are shares of the yard's half size, so the unit circle is the ellipse that touches its walls.
_PATH_RADII, _AMPLITUDE, _RIPPLE = (0.42, 0.66), 0.08, 0.02
_CLEARANCE = 0.5  # metres from a post's centre to the path
_CUT_WALLS = 3


@dataclass(frozen=True)
class YardRanges:
    """What training draws from. A pair is (least, most); a ``_share`` is the share of worlds."""

    frames: int = 480
    steps_per_lap: tuple[float, float] = (48.0, 320.0)  # log-uniform; within a walk the speed varies too
    size: tuple[float, float] = (9.5, 15.0)  # metres, each side drawn apart
    posts: tuple[int, int] = (4, 12)
    post_radius: tuple[float, float] = (0.18, 0.35)  # in half of the yards; 0.25 in the others
    noise: tuple[float, float] = (0.0, 10.0)
    exact_odometry_share: float = 0.25
    depth_noise: tuple[float, float] = (0.0, 0.015)
    exact_depth_share: float = 0.5
    repeated_colours_share: float = 0.3
    twins_share: float = 0.3
    push_share: float = 0.25
    kidnap_share: float = 0.15

    def __post_init__(self) -> None:
        check_range("frames", self.frames, 2, 10**6)
        check_range("steps_per_lap", self.steps_per_lap, 8, 100_000)
        check_range("size", self.size, 8, 100)
        check_range("posts", self.posts, 2, 64)
        check_range("post_radius", self.post_radius, 0.01, 0.45)
        check_noise_and_shares(self)


def _on_ellipse(half: np.ndarray, radius: np.ndarray, angle: np.ndarray) -> np.ndarray:
    return half[:, None] * radius[..., None] * np.stack([np.cos(angle), np.sin(angle)], -1)


def _walls(draws: Draws, half: np.ndarray) -> np.ndarray:
    """The yard's box, and in half of the yards walls that cut its corners without entering the ellipse."""
    box = np.stack(np.broadcast_arrays(0, 0, 0, half[:, :1], half[:, 1:], 1, 0), -1)
    facing = draws.angle(_CUT_WALLS)
    cos, sin = np.cos(facing), np.sin(facing)
    distance = np.hypot(half[:, :1] * cos, half[:, 1:] * sin) * draws.uniform(1, 1.15, _CUT_WALLS) + 1
    cuts = np.stack(np.broadcast_arrays(distance * cos, distance * sin, 0, 1, 2 * half[:, :1], 1, facing), -1)
    cuts[~(draws.chance(0.5, 1) & draws.chance(0.7, _CUT_WALLS))] = np.nan
    return np.concatenate([box, cuts], 1)


def _posts(
    draws: Draws, ranges: YardRanges, half: np.ndarray, band: tuple[np.ndarray, np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cylinders before and after the pushes, and their colours. They keep clear of the path's ``band`` of radii."""
    slots, margin = ranges.posts[1], _CLEARANCE / half.min(-1, keepdims=True)
    count = draws.integers(*ranges.posts, 1)
    scatter = draws.uniform(0.1, 0.9, 1) * draws.uniform(-1, 1, slots)
    angle = 2 * np.pi * (np.arange(slots) + scatter) / count + draws.angle(1)
    inner = draws.chance(0.3, 1) & draws.chance(0.25, slots)
    low, high = np.where(inner, 0.1, band[1] + margin), np.where(inner, band[0] - margin, 1 - margin * 0.7)
    radius = draws.uniform(low, high, slots)
    width = np.where(draws.chance(0.5, 1), POST_RADIUS, draws.uniform(*ranges.post_radius, slots))

    def beside(shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # About ``shift`` metres along the ring, which keeps a post off the path and inside the walls.
        turn = draws.sign(slots) * shift / (radius * half.mean(-1, keepdims=True))
        return np.clip(radius + draws.uniform(-0.05, 0.05, slots), low, high), angle + turn

    palette = 1 + draws.uniform(0, 1, YARD_LABELS - 1).argsort(-1)
    repeats = draws.uniform(0, draws.integers(2, YARD_LABELS - 1, 1), slots).astype(int)
    picks = np.where(draws.chance(ranges.repeated_colours_share, 1), repeats, np.arange(slots) % (YARD_LABELS - 1))
    colours = np.take_along_axis(palette, picks, 1)
    twin = draws.chance(ranges.twins_share)
    for values, copy in zip((radius, angle), beside(draws.uniform(0.7, 2, 1)), strict=True):
        values[twin, 1] = copy[twin, 0]
    for values in (colours, width, low, high):
        values[twin, 1] = values[twin, 0]

    before = post_rows(_on_ellipse(half, radius, angle), width)
    after = post_rows(_on_ellipse(half, *beside(draws.uniform(0.4, 2, slots))), width)
    chosen = (np.arange(slots) == draws.uniform(0, count, 1).astype(int)) | draws.chance(0.1, slots)
    after = np.where((draws.chance(ranges.push_share, 1) & chosen)[..., None], after, before)
    absent = np.arange(slots) >= count
    before[absent], after[absent] = np.nan, np.nan
    return before, after, colours


def training_yards(
    count: int,
    seed: int = 0,
    ranges: YardRanges | None = None,
    *,
    stream: Stream = "training",
    first: int = 0,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
) -> Episode:
    """Walks through yards ``first`` to ``first + count - 1`` of a seed; step ``first`` by ``count`` for each batch."""
    ranges = ranges or YardRanges()
    check_rays(count, ranges.frames, YARD_CAMERA.width)
    draws, frames = Draws(count, seed, stream, first).part("training yard"), np.arange(ranges.frames)[None]
    like = torch.empty(0, dtype=dtype, device=device)
    half = draws.uniform(*ranges.size, 2) / 2
    middle, amplitude = draws.uniform(*_PATH_RADII, 1), draws.uniform(0.02, _AMPLITUDE, 1)
    before, after, colours = _posts(draws, ranges, half, (middle - amplitude - _RIPPLE, middle + amplitude + _RIPPLE))

    lap, direction = draws.log_uniform(*ranges.steps_per_lap, 1), draws.sign(1)
    speed = 1 + draws.chance(0.5, 1) * draws.uniform(0, 1, 1) * draws.sway(frames / lap, (0.3, 1.5))
    # Pushes and kidnaps come after most of a lap, once there is a map to be wrong about.
    pushed_at, kidnapped_at = (np.ceil(draws.uniform(0.7, 1.3, 1) * np.minimum(lap, frames.size / 2)) for _ in range(2))
    kidnap = draws.chance(ranges.kidnap_share, 1) & (frames == kidnapped_at)
    angle = draws.angle(1) + direction * (2 * np.pi * speed / lap + kidnap * draws.angle(1)).cumsum(1)
    radius = middle + amplitude * np.sin(draws.uniform(1.1, 2.9, 1) * angle + draws.angle(1))
    radius += draws.uniform(0, _RIPPLE, 1) * draws.sway(angle, (1, 3))
    glance = draws.chance(0.5, 1) * (draws.uniform(-0.3, 0.3, 1) + draws.uniform(0, 0.5, 1) * draws.sway(angle, (1, 5)))
    path = np.concatenate([_on_ellipse(half, radius, angle), (angle + direction * np.pi / 2 + glance)[..., None]], -1)

    noise = draw_level(draws, ranges.noise, ranges.exact_odometry_share)
    reported = noisy_steps(path, noise[:, None, None] * draws.part("odometry").normal(ranges.frames - 1, 2))
    reported[kidnap[:, 1:]] = 0
    pushed = upload((frames >= pushed_at)[..., None, None], like) > 0
    posts = torch.where(pushed, upload(after[:, None], like), upload(before[:, None], like))
    poses = level_poses(path, like)
    strips = cast_strips(Solids(upload(_walls(draws, half)[:, None], like), posts), colours, poses)
    episode = strip_episode(strips, poses, level_poses(dead_reckon(path, reported), like))
    episode = add_depth_noise(episode, draw_level(draws, ranges.depth_noise, ranges.exact_depth_share), draws)
    return move_odometry_frame(episode, draws)
