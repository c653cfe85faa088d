"""Streams on clocks of their own, matched by time."""

from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from vin.errors import InputError
from vin.geometry.readings import as_matrices

_LONGEST_POSE_GAP_S = 0.15  # a hand-held camera's motion is not smooth across more


def nearest(times: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return np.searchsorted((times[1:] + times[:-1]) / 2, wanted)


def pair(colour_s: np.ndarray, depth_s: np.ndarray, tolerance_s: float) -> tuple[np.ndarray, np.ndarray]:
    """Each depth image goes to the closest of the colour images that it is nearest to."""
    partner = nearest(depth_s, colour_s)
    gap = np.abs(depth_s[partner] - colour_s)
    closest_first = np.argsort(gap, kind="stable")[: (gap <= tolerance_s).sum()]
    depth, first = np.unique(partner[closest_first], return_index=True)
    return closest_first[first], depth


def poses_at(table: np.ndarray, wanted_s: np.ndarray, tolerance_s: float, path: Path) -> np.ndarray:
    """Poses interpolated from rows of ``time tx ty tz qx qy qz qw``, and NaN where those have none."""
    table = table[np.abs(table[:, 0]) < 1e20]
    if not len(table):
        raise InputError(f"{path}: no row has a time; rows need to read: time tx ty tz qx qy qz qw")
    table = table[np.argsort(table[:, 0], kind="stable")]
    known = (np.abs(table) < 1e20).all(1) & table[:, 4:].any(1)
    table[~known, 1:] = [0, 0, 0, 0, 0, 0, 1]
    times, positions, lengths = table[:, 0], table[:, 1:4], np.linalg.norm(table[:, 4:], axis=1)
    if (is_wrong := np.abs(lengths - 1) > 0.02).any():
        raise InputError(
            f"{path}: the quaternion at time {times[is_wrong][0]} has length {lengths[is_wrong][0]:.3g}; "
            "rows need to read: time tx ty tz qx qy qz qw"
        )
    near = nearest(times, wanted_s)
    if not (wanted_s[0] - tolerance_s <= times[-1] and times[0] <= wanted_s[-1] + tolerance_s):
        raise InputError(
            f"{path}: its times run from {times[0]:.3f} to {times[-1]:.3f}, the images' from {wanted_s[0]:.3f} to "
            f"{wanted_s[-1]:.3f}; put both on one clock, in seconds"
        )
    far = (near + np.sign(wanted_s - times[near]).astype(int)).clip(0, len(times) - 1)
    span = np.abs(times[far] - times[near])
    is_bridged = known[far] & (span > 0) & (span <= _LONGEST_POSE_GAP_S)
    gap = np.abs(wanted_s - times[near])
    share = np.divide(gap, span, out=np.zeros_like(gap), where=is_bridged)[:, None]
    start, end = Rotation.from_quat(table[near, 4:]), Rotation.from_quat(table[far, 4:])
    rotations = start * Rotation.from_rotvec((start.inv() * end).as_rotvec() * share)
    poses = as_matrices(rotations.as_matrix(), positions[near] + share * (positions[far] - positions[near]))
    poses[~(known[near] & (is_bridged | (gap <= tolerance_s)))] = np.nan
    return poses
