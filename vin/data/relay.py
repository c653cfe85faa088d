"""A simulated relay at an unknown pose, which measures a moving vehicle and a fixed target by range and bearing."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from vin.geometry.yaw_pose import turn

RANGE_SIGMA, BEARING_SIGMA = 0.03, 0.006
OUTLIER_RANGE_SIGMA, OUTLIER_BEARING_SIGMA = 0.75, 0.35


class RelayScene(NamedTuple):
    vehicle_world: Tensor
    """``[B, T, 2]``"""
    truth: Tensor
    """``[B, 5]``: the relay's yaw and position, then the target's."""

    def in_relay(self) -> tuple[Tensor, Tensor]:
        """The vehicle and the target ``[B, T, 2]``, without noise."""
        yaw, relay, target = self.truth[:, None, 0], self.truth[:, None, 1:3], self.truth[:, None, 3:]
        return turn(-yaw, self.vehicle_world - relay), turn(-yaw, target - relay).expand_as(self.vehicle_world)


class RelayViews(NamedTuple):
    """What an estimator is given. The field names are `TwoViewGauge`'s arguments."""

    vehicle_world: Tensor
    vehicle_relay: Tensor
    target_relay: Tensor
    vehicle_covariance: Tensor
    target_covariance: Tensor


def from_polar(distance: Tensor, bearing: Tensor) -> Tensor:
    return torch.stack([distance * bearing.cos(), distance * bearing.sin()], -1)


def range_bearing_covariance(
    distance: Tensor, bearing: Tensor, range_sigma: float | Tensor, bearing_sigma: float | Tensor
) -> Tensor:
    """``[..., 2, 2]``: of a measured point, to first order."""
    along = from_polar(range_sigma * torch.ones_like(distance), bearing)
    across = from_polar(bearing_sigma * distance, bearing + math.pi / 2)
    return along[..., :, None] * along[..., None, :] + across[..., :, None] * across[..., None, :]


def circle_scene(count: int, views: int = 80, radius: float | Tensor = 1.5) -> RelayScene:
    """The standard scene, in float64: a circle about (0.5, 0). ``radius`` may be ``[B, 1]``."""
    angles = (torch.arange(views, dtype=torch.float64) * (math.tau / views)).expand(count, -1)
    path = from_polar(radius * torch.ones_like(angles), angles) + angles.new_tensor([0.5, 0.0])
    return RelayScene(path, angles.new_tensor([0.75, -2.2, -1.4, 1.2, -0.75]).repeat(count, 1))


def random_scenes(count: int, views: int, generator: torch.Generator | None = None) -> RelayScene:
    """Arcs of any size, with the relay 3 to 4.5 m from the origin at any yaw, and the target anywhere near."""

    def uniform(low: float, high: float, size: int = 1) -> Tensor:
        return low + (high - low) * torch.rand(count, size, generator=generator, dtype=torch.float64)

    angles = uniform(0, math.tau) + uniform(math.pi, math.tau) * torch.arange(views) / views
    path = uniform(-0.5, 0.5, 2)[:, None] + from_polar(uniform(0.75, 1.75), angles)
    relay = from_polar(uniform(3, 4.5), uniform(0, math.tau))[:, 0]
    return RelayScene(path, torch.cat([uniform(-math.pi, math.pi), relay, uniform(-1.5, 1.5, 2)], 1))


def measure(
    points: Tensor, outliers: float, noise: float | Tensor, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    """Ranges and bearings ``[B, T]``, with ``noise`` times the standard errors, and gross ones in a share of them."""
    draws = torch.randn(4, *points.shape[:2], generator=generator, dtype=points.dtype)
    spoilt = torch.rand(points.shape[:2], generator=generator, dtype=points.dtype) < outliers
    distance = points.norm(dim=-1) + noise * RANGE_SIGMA * draws[0] + spoilt * OUTLIER_RANGE_SIGMA * draws[1]
    bearing = torch.atan2(points[..., 1], points[..., 0]) + noise * BEARING_SIGMA * draws[2]
    return distance, bearing + spoilt * OUTLIER_BEARING_SIGMA * draws[3]


def observe(scene: RelayScene, outliers: float = 0.0, generator: torch.Generator | None = None) -> RelayViews:
    """Noisy measurements, with the covariances that their measured ranges and bearings imply."""
    polar = [measure(points, outliers, 1.0, generator) for points in scene.in_relay()]
    vehicle, target = (from_polar(*measurement) for measurement in polar)
    # Nothing comes within a metre of the relay, and a gross range near zero would claim boundless precision.
    covariances = (range_bearing_covariance(far.clamp(min=1), way, RANGE_SIGMA, BEARING_SIGMA) for far, way in polar)
    return RelayViews(scene.vehicle_world, vehicle, target, *covariances)


def sense(scene: RelayScene, generator: torch.Generator | None = None) -> Tensor:
    """Raw readings ``[B, T, 8]`` of a sensor with no data sheet, for an encoder to learn.

    They are the vehicle's position fix, then the range and bearing of the vehicle and of the target, then the strength
    of each of those two signals. The noise swells and fades over about ten views, by a factor of e either way, and the
    strength is a rough guide to it. Ranges read 1 % long, and 5 % of measurements are outliers.
    """
    batch, views, _ = scene.vehicle_world.shape
    levels, static, jitter = torch.randn(3, batch, views, 2, generator=generator, dtype=torch.float64)
    for view in range(1, views):
        levels[:, view] = 0.9 * levels[:, view - 1] + math.sqrt(1 - 0.9**2) * levels[:, view]
    streams = zip(scene.in_relay(), levels.exp().unbind(2), strict=True)
    polar = [torch.stack(measure(1.01 * points, 0.05, noise, generator), -1) for points, noise in streams]
    return torch.cat([scene.vehicle_world + 0.005 * jitter, *polar, 0.7 * static - levels], -1).float()
