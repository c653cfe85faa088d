"""The usual mistakes in poses, and when a sample of frames fits clearly better with one of them undone."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from vin.geometry.agreement import Sample, Score

OPENGL = np.diag([1.0, -1.0, -1.0, 1.0])  # a pose times this has OpenCV's camera axes in place of OpenGL's, or back
CLEAR_GAIN = 0.08  # the log of a ratio of errors
_EXPLAINED = 0.1  # the most relative error that a mended reading may leave


class Reading(NamedTuple):
    advice: list[str]  # one clause for each mistake that it undoes
    sample: Sample
    score: Score
    scale: float = 1.0  # what the positions were multiplied by


def as_matrices(rotations: np.ndarray, translations: np.ndarray) -> np.ndarray:
    poses = np.tile(np.eye(4), (len(rotations), 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = rotations, translations
    return poses


def pose_mistakes(poses: np.ndarray, is_opengl: bool) -> dict[str, np.ndarray]:
    (ours, other), axes = (
        ("OpenGL", "OpenCV") if is_opengl else ("OpenCV", "OpenGL"),
        OPENGL if is_opengl else np.eye(4),
    )
    stored = poses @ axes
    inverse, misread = np.linalg.inv(stored), Rotation.from_matrix(stored[:, :3, :3]).as_quat()
    mended = {
        "the poses were saved camera-from-world; invert them to world-from-camera": inverse,
        f"the poses use {other}'s camera axes, not {ours}'s; negate their columns 2 and 3": stored @ OPENGL,
        f"the poses were saved camera-from-world, in {other}'s axes; invert them, then negate columns 2 and 3": (
            inverse @ OPENGL
        ),
        "the quaternions were saved as w x y z; save them as x y z w": as_matrices(
            Rotation.from_quat(np.roll(misread, -1, 1)).as_matrix(), stored[:, :3, 3]
        ),
    }
    return {advice: poses @ axes for advice, poses in mended.items()}


def read_as(advice: list[str], sample: Sample, scale: float = 1.0) -> Reading:
    return Reading(advice, sample.scaled(scale), sample.scaled(scale).score(), scale)


def beats(reading: Reading, stated: Reading, gain: float = CLEAR_GAIN) -> bool:
    """It must also beat standing still, or depth that never changes, as down a corridor, would convict any pose."""
    if reading.score.gain_over(stated.score) < gain or reading.score.error > _EXPLAINED:
        return False
    poses = reading.sample.poses
    rivals = [replace(reading.sample, poses=poses[[0] * len(poses)])]
    rivals += [reading.sample.scaled(0)] if reading.scale != 1 else []
    return all(reading.score.gain_over(rival.score()) > gain for rival in rivals)
