"""The UTIAS MRCLAM logs: robots with wheel odometry that observe surveyed landmarks, under motion capture."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vin.data.recordings.text import find_text, read_table
from vin.data.relay import from_polar, range_bearing_covariance
from vin.errors import InputError
from vin.geometry.yaw_pose import chain, transform

RANGE_SIGMA, BEARING_SIGMA = 0.15, 0.02
"""Metres and radians: the camera's errors, with room for the odometry's over a few seconds."""


class LandmarkWindows(NamedTuple):
    """Windows of time, padded to the same number of observations, in float64. Poses are (yaw, x, y)."""

    landmarks: Tensor
    """``[B, T, 2]``: surveyed, in the world."""
    observations: Tensor
    """``[B, T, 2]``: in the robot's odometry frame."""
    covariance: Tensor
    """``[B, T, 2, 2]``: of the observations."""
    mask: Tensor
    """``[B, T]``"""
    odom_from_robot: Tensor
    """``[B, 3]``, at mid-window."""
    world_from_robot: Tensor
    """``[B, 3]``, at mid-window: the truth."""


def _read(folder: Path, name: str, columns: int) -> np.ndarray:
    if (path := find_text(folder, f"{name}.dat")) is None:
        raise InputError(f"{folder}: it has no {name}.dat; an MRCLAM data set needs one")
    table = read_table(path, columns)
    table = table[np.isfinite(table).all(1)]
    if not len(table):
        raise InputError(f"{path}: no row is finite; it needs lines of numbers")
    return table[table[:, 0].argsort(kind="stable")]


def _interpolate(times: np.ndarray, known_times: np.ndarray, poses: np.ndarray) -> Tensor:
    axes = np.unwrap(poses[:, 0]), poses[:, 1], poses[:, 2]
    return torch.from_numpy(np.stack([np.interp(times, known_times, axis) for axis in axes], -1))


def _dead_reckon(odometry: np.ndarray) -> np.ndarray:
    seconds = np.diff(odometry[:, 0])
    forward, turned = odometry[:-1, 1] * seconds, odometry[:-1, 2] * seconds
    chord = forward * np.sinc(turned / (2 * np.pi))
    return chain(
        torch.from_numpy(np.stack([turned, chord * np.cos(turned / 2), chord * np.sin(turned / 2)], 1))
    ).numpy()


def _windows_of(folder: Path, robot: str, places: dict[int, np.ndarray], seconds: float, span: float) -> list[tuple]:
    odometry, truth = _read(folder, f"{robot}_Odometry", 3), _read(folder, f"{robot}_Groundtruth", 4)
    observed = _read(folder, f"{robot}_Measurement", 4)
    observed = observed[np.isin(observed[:, 1], list(places)) & (observed[:, 2] > 0)]
    path = _dead_reckon(odometry)
    odom_from_robot = _interpolate(observed[:, 0], odometry[:, 0], path)
    distance, bearing = torch.from_numpy(observed[:, 2:]).unbind(1)
    landmarks = torch.from_numpy(np.reshape([places[code] for code in observed[:, 1]], (-1, 2)))
    observations = transform(odom_from_robot, from_polar(distance, bearing))
    covariance = range_bearing_covariance(distance, bearing + odom_from_robot[:, 0], RANGE_SIGMA, BEARING_SIGMA)

    first, last = max(odometry[0, 0], truth[0, 0]), min(odometry[-1, 0], truth[-1, 0])
    numbers = np.floor((observed[:, 0] - first) / seconds)
    whole = np.unique(numbers[(numbers >= 0) & (first + (numbers + 1) * seconds <= last)])
    middles = first + (whole + 0.5) * seconds
    poses = _interpolate(middles, odometry[:, 0], path), _interpolate(middles, truth[:, 0], truth[:, [3, 1, 2]])
    windows = []
    for number, *at_middle in zip(whole, *poses, strict=True):
        inside = torch.from_numpy(numbers == number)
        distinct = landmarks[inside].unique(dim=0)
        if torch.cdist(distinct, distinct).max() >= span:
            windows.append((landmarks[inside], observations[inside], covariance[inside], inside[inside], *at_middle))
    return windows


def read_mrclam(path: str | Path, seconds: float = 10.0, span: float = 1.0) -> LandmarkWindows:
    """Every robot's consecutive windows of ``seconds`` whose observed landmarks lie at least ``span`` metres apart.

    ``path`` is the folder of a data set, or a folder of such folders.
    """
    path = Path(os.path.expanduser(path))
    folders = sorted({file.parent for pattern in ("Barcodes.dat*", "*/Barcodes.dat*") for file in path.glob(pattern)})
    if not folders:
        raise InputError(f"{path}: it holds no Barcodes.dat; give the folder of an MRCLAM data set")
    windows = []
    for folder in folders:
        surveyed = {row[0]: row[1:3] for row in _read(folder, "Landmark_Groundtruth", 5)}
        # The logs name barcodes, whatever their header says. Those of robots have no surveyed place.
        places = {int(code): surveyed[subject] for subject, code in _read(folder, "Barcodes", 2) if subject in surveyed}
        for robot in sorted({file.name.partition("_")[0] for file in folder.glob("Robot*_Measurement.dat*")}):
            windows += _windows_of(folder, robot, places, seconds, span)
    if not windows:
        raise InputError(f"{path}: in no window of {seconds:g} s do the landmarks span {span:g} m; give a longer log")
    fields = [list(field) for field in zip(*windows, strict=True)]
    return LandmarkWindows(*(pad_sequence(field, batch_first=True) for field in fields))
