"""The gauge on real robots: where motion capture says they were, against where a window of observations puts them."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from vin.data.mrclam import LandmarkWindows
from vin.exams.gauge.findings import Findings
from vin.exams.gauge.rivals import scipy_fit
from vin.geometry.yaw_pose import between, compose, invert, turn
from vin.modules.two_view_gauge import TwoViewGauge


def _errors(windows: LandmarkWindows, world_from_odom: Tensor) -> Tensor:
    """``[B, 2]``: metres and degrees, at mid-window."""
    error = between(windows.world_from_robot, compose(world_from_odom, windows.odom_from_robot))
    return torch.stack([error[:, 1:].norm(dim=1), error[:, 0].abs().rad2deg()], 1)


def _aligned(windows: LandmarkWindows, angle: float) -> Tensor:
    """World-from-odometry, found after the odometry frame has been turned by ``angle``."""
    turned_from_odom = windows.observations.new_tensor([angle, 0, 0])
    rotation = turn(turned_from_odom[0], torch.eye(2, dtype=torch.float64)).T
    observations, covariance = windows.observations @ rotation.T, rotation @ windows.covariance @ rotation.T
    gauge = TwoViewGauge()(windows.landmarks, observations, mask=windows.mask, vehicle_covariance=covariance)
    return compose(gauge.vector(), turned_from_odom)


def robots(found: Findings, windows: LandmarkWindows) -> None:
    """Every window counts, valid or not. SciPy is started at the truth."""
    truth = compose(windows.world_from_robot, invert(windows.odom_from_robot))
    fits = [
        scipy_fit(start.numpy(), *(field[mask].numpy() for field in fields))
        for start, mask, *fields in zip(truth, windows.mask, *windows[:3], strict=True)
    ]
    theirs = _errors(windows, torch.from_numpy(np.stack(fits)))
    ours = torch.stack([_errors(windows, _aligned(windows, eighth * math.tau / 8)) for eighth in range(8)])
    found.add("robots", "windows", len(truth))
    for index, (name, unit) in enumerate((("position", "m"), ("yaw", "degrees"))):
        reference, worst = theirs[:, index].quantile(0.5), ours[..., index].quantile(0.5, 1).max()
        found.add("robots", f"median {name} error ({unit}), SciPy from the truth", reference)
        found.add("robots", f"median {name} error ({unit}), worst of 8 turns of the frame", worst)
        found.add("robots", f"{name}: ours over SciPy's", worst / reference, high=1.05)
    axes = found.plot("robots", "position error at mid-window (m)", "share of windows")
    axes.set_xscale("log")
    axes.ecdf(theirs[:, 0], label="SciPy's Huber fit, from the truth")
    axes.ecdf(ours[0, :, 0], label="TwoViewGauge")
    axes.legend()
