"""How well the depth of a few frames agrees, under its own poses and intrinsics or under others."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy.optimize import minimize_scalar
from torch.nn.functional import grid_sample

from vin.geometry.cameras import PinholeCamera

_EARLY = 600  # frames: a compressed file is quick to read this far
_BURST = 4  # frames that are compared with each other
_TURN = 0.17  # radians between them: enough to tell conventions apart, little enough to overlap
_SHIFTS = (0.15, 0.15, 0.3, 0.5)  # or metres, for each burst; the longer ones serve scenes that lie far off
_POINTS_ACROSS = 16
_FLOOR, _CAP = 0.002, 0.2  # relative errors: the least and the most that are told apart
_UNKNOWN = 0.1  # the error charged to a pair that does not overlap
_LEAST_OVERLAP = 0.1
_LEAST_PAIRS = 8  # counted both ways round


def fractions(camera: PinholeCamera) -> np.ndarray:
    """``fx, fy, cx, cy`` ``[..., 4]`` as fractions of the image's width and height, from its corner."""
    return camera.resized(1, 1).intrinsics.numpy()[..., [0, 1, 0, 1], [0, 1, 2, 2]] + [0, 0, 0.5, 0.5]


def pixel_centres(height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    return (np.arange(width) + 0.5) / width, (np.arange(height)[:, None] + 0.5) / height


def directions(view: np.ndarray, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """``x / z`` and ``y / z`` of the pixels of a grid of ``shape``, for `fractions` ``view`` ``[..., 4]``."""
    (x, y), (fx, fy, cx, cy) = pixel_centres(*shape), np.moveaxis(view[..., None, None], -3, 0)
    return (x - cx) / fx, (y - cy) / fy


def _spaced(poses: np.ndarray, shift: float) -> list[int]:
    steps = np.c_[poses[:, :3, 3] / shift, poses[:, :3, :3].reshape(-1, 9) / (2**0.5 * _TURN)]
    chosen = [0]
    while (is_apart := np.linalg.norm(steps[chosen[-1] :] - steps[chosen[-1]], axis=1) > 1).any():
        chosen.append(chosen[-1] + int(is_apart.argmax()))
    return chosen if len(chosen) >= _BURST else np.unique(np.linspace(0, len(poses) - 1, 7).astype(int)).tolist()


def choose_frames(poses: np.ndarray, is_metric: bool) -> tuple[np.ndarray, np.ndarray]:
    """A few frames, and pairs ``[2, P]`` of places among them. Each pair is followed by its reverse.

    They come in bursts from successive stretches of the walk, each where the camera travels most.
    """
    poses, pairs = poses[:_EARLY], set()
    path = np.linalg.norm(np.diff(poses[:, :3, 3], axis=0), axis=1).sum()
    metre = 1.0 if is_metric or path < 1e-20 else path / len(poses) / 0.05  # as if it moved 5 cm a frame
    for stretch, shift in enumerate(_SHIFTS):
        spaced = _spaced(poses, shift * metre)
        bursts = sliding_window_view(spaced, min(_BURST, len(spaced)))
        bursts = bursts[
            np.linspace(stretch, stretch + 1, 20, endpoint=False).dot(len(bursts) / len(_SHIFTS)).astype(int)
        ]
        travel = np.linalg.norm(poses[bursts[:, -1], :3, 3] - poses[bursts[:, 0], :3, 3], axis=1)
        pairs |= set(combinations(bursts[travel.argmax()].tolist(), 2))
    both_ways = np.array([way for pair in sorted(pairs) for way in (pair, pair[::-1])], dtype=int).reshape(-1, 2).T
    frames = np.union1d(both_ways, [0])
    return frames, np.searchsorted(frames, both_ways)


def look_up(images: np.ndarray, views: np.ndarray, points: np.ndarray) -> np.ndarray:
    """``images`` ``[P, H, W]`` where ``views`` ``[P, 4]`` see ``points`` ``[P, 3, N]``; NaN where they do not."""
    places = points[:, :2] / points[:, 2:].clip(1e-20) * views[:, :2, None] + views[:, 2:, None]
    grid = np.nan_to_num(places * 2 - 1, nan=2).clip(-2, 2).astype(np.float32)
    found = grid_sample(
        torch.from_numpy(images)[:, None], torch.from_numpy(grid).mT[:, None], "bilinear", "border", False
    )
    return np.where(np.abs(grid).max(1) < 1, found[:, 0, 0].numpy(), np.nan)


def _log_mean(errors: np.ndarray, axis: int | None = None) -> np.ndarray:
    """The log of a typical error. Unlike a median it heeds the few pixels that a motion along a corridor changes."""
    logs = np.log(np.abs(errors).clip(max=_CAP) + _FLOOR)
    return np.nansum(logs, axis) / np.isfinite(logs).sum(axis).clip(1)


class Score(NamedTuple):
    """For each pair of frames, the log of the typical relative error; NaN where the two do not overlap."""

    pairs: np.ndarray

    @property
    def total(self) -> float:
        return float(np.nan_to_num(self.pairs, nan=np.log(_UNKNOWN)).sum()) / max(len(self.pairs), 1)

    @property
    def error(self) -> float:
        known = self.pairs[np.isfinite(self.pairs)]
        return float(np.exp(np.median(known))) - _FLOOR if len(known) else _CAP

    def gain_over(self, other: Score) -> float:
        """The log of the factor by which this surely beats ``other``; 0 unless it does in all.

        Pairs that overlap under both decide, where there are any: frames far apart overlap under any small scale.
        """
        counted = np.isfinite(self.pairs + other.pairs)
        counted = counted if counted.sum() >= _LEAST_PAIRS else np.isfinite(self.pairs)
        gains = (np.nan_to_num(other.pairs, nan=np.log(_CAP)) - self.pairs)[counted]
        if len(gains) < _LEAST_PAIRS or self.total >= other.total:
            return 0.0
        return float(gains.mean() - gains.std() / np.sqrt(len(gains) / 2))


@dataclass(frozen=True, eq=False)
class Sample:
    """A few frames. `replace` gives the same frames under another reading."""

    depth: np.ndarray  # float32 [K, H, W]; 0 for none
    views: np.ndarray  # [K, 4]: fx, fy, cx, cy as fractions of the image
    poses: np.ndarray  # [K, 4, 4]
    pairs: np.ndarray  # [2, P], from `choose_frames`

    def scaled(self, factor: float) -> Sample:
        """With the positions multiplied by ``factor``."""
        poses = self.poses.copy()
        poses[:, :3, 3] *= factor
        return replace(self, poses=poses)

    def zoomed(self, factor: float) -> Sample:
        return replace(self, views=self.views * [factor, factor, 1, 1])

    @property
    def baseline(self) -> float:
        """The mean distance between the two cameras of a pair."""
        first, second = self.poses[self.pairs, :3, 3]
        return float(np.linalg.norm(first - second, axis=1).sum() / max(len(first), 1))

    @property
    def median_depth(self) -> float:
        return float(np.median(self.depth[self.depth > 0])) if self.depth.any() else np.nan

    def _inverse_depth(self) -> np.ndarray:
        return 1 / np.where(self.depth > 1e-12, self.depth, np.nan)

    def match(self, across: int = _POINTS_ACROSS) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Points ``[P, 3, N]`` of each pair's first frame, the same in its second, and the log ``[P, N]`` of their
        depth there over the one measured."""
        (first, second), step = self.pairs, max(max(self.depth.shape[1:]) // across, 1)
        x, y = np.broadcast_arrays(*directions(self.views, (self.depth.shape[1], self.depth.shape[2])))
        x, y, z = (image[:, step // 2 :: step, step // 2 :: step] for image in (x, y, self.depth))
        points = (np.stack([x, y, np.ones_like(x)], 1) * np.where(z > 0, z, np.nan)[:, None]).reshape(len(z), 3, -1)
        turn_back = self.poses[second, :3, :3].transpose(0, 2, 1)
        shift = self.poses[first, :3, 3:] - self.poses[second, :3, 3:]
        moved = turn_back @ self.poses[first, :3, :3] @ points[first] + turn_back @ shift
        with np.errstate(all="ignore"):
            # Inverse depth is linear across a plane, so interpolating it is exact.
            errors = np.log(moved[:, 2] * look_up(self._inverse_depth()[second], self.views[second], moved))
        return points[first], moved, errors

    def _errors(self) -> tuple[np.ndarray, np.ndarray]:
        points, _, errors = self.match()
        return errors, np.isfinite(errors).sum(1) > np.maximum(_LEAST_OVERLAP * np.isfinite(points[:, 2]).sum(1), 8)

    def score(self) -> Score:
        errors, overlaps = self._errors()
        return Score(np.where(overlaps, _log_mean(errors, 1), np.nan))

    def refined_scale(self) -> float:
        """The factor near 1 on the positions that best suits the surfaces that already agree roughly."""
        shared = np.abs(self.match(2 * _POINTS_ACROSS)[2]) < _CAP / 3

        def cost(factor: float) -> float:
            errors = self.scaled(factor).match(2 * _POINTS_ACROSS)[2][shared]
            return float(np.log(np.nan_to_num(errors) ** 2 + 0.01**2).sum())

        return fit_factor(cost, 0.06, 0.06)

    def contradiction(self) -> float:
        """The usual share of a frame's surfaces that its neighbour sees straight through. Occlusion adds none."""
        errors, overlaps = self._errors()
        shares = (errors < -_CAP).sum(1) / np.isfinite(errors).sum(1).clip(1)
        worst = (shares * overlaps).reshape(-1, 2).max(1)
        return float(np.median(worst)) if len(worst) > 2 else 0.0

    def bend(self) -> float:
        """The log of how far surfaces typically are from flat. It needs no poses."""
        inverse, bends = self._inverse_depth(), []
        for image in (inverse, inverse.transpose(0, 2, 1)):
            step = max(image.shape[2] // 8, 1)
            bends.append((image[..., : -2 * step] + image[..., 2 * step :]) / image[..., step:-step] - 2)
        return float(_log_mean(np.concatenate([bend.ravel() for bend in bends])))


def fit_factor(cost: Callable[[float], float], octaves: float, step: float = 1.0) -> float:
    """The factor within ``octaves`` of 1 that costs least, from a grid of ``step`` octaves and a finer search."""
    grid = np.arange(-octaves, octaves + step / 2, step)
    costs = np.array([cost(2**power) for power in grid])
    start = grid[(costs + 1e-9 * np.abs(grid)).argmin()]
    bounds = start - step, start + step
    found = minimize_scalar(lambda power: cost(2**power), bounds=bounds, options={"xatol": 0.003})
    return float(2 ** (found.x if found.fun < costs.min() else start))
