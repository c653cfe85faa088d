"""Without depth, the pictures alone show whether the poses follow the format's conventions."""

from dataclasses import replace

import numpy as np

from vin.data.recordings.recording import Recording
from vin.data.recordings.resample import average_colour
from vin.errors import InputError
from vin.geometry.agreement import Sample, Score, directions, look_up
from vin.geometry.readings import pose_mistakes

_SHAPE, _PATCH = (24, 32), 8
_PARALLAXES = np.r_[0, np.geomspace(0.015, 1, 15)]  # baselines over depths, so the unit of the poses does not matter
_LEAST_CONTRAST = 3.0  # grey levels
_SOUND, _EXPLAINED = 0.03, 0.15  # errors, as (1 - correlation) / 2: of good poses, and the most that mended ones leave
_CLEAR_GAIN = 0.4  # the log of a ratio of those


def _patches(images: np.ndarray) -> np.ndarray:
    """``[..., patches, pixels]`` of images ``[..., H * W]``, less their means."""
    blocks = images.reshape(*images.shape[:-1], _SHAPE[0] // _PATCH, _PATCH, _SHAPE[1] // _PATCH, _PATCH)
    patches = blocks.swapaxes(-2, -3).reshape(*images.shape[:-1], -1, _PATCH**2)
    return patches - patches.mean(-1, keepdims=True)


def _score(grey: np.ndarray, sample: Sample) -> Score:
    """How badly the second frame of each pair matches the first one's patches, each at the depth that suits it."""
    (first, second), count = sample.pairs, sample.pairs.shape[1]
    x, y = np.broadcast_arrays(*directions(sample.views[first], _SHAPE))
    turn_back = sample.poses[second, :3, :3].transpose(0, 2, 1)
    rays = turn_back @ sample.poses[first, :3, :3] @ np.stack([x, y, np.ones_like(x)], 1).reshape(count, 3, -1)
    shift = turn_back @ (sample.poses[first, :3, 3:] - sample.poses[second, :3, 3:])
    shift = shift / np.linalg.norm(shift, axis=1, keepdims=True).clip(1e-20) * _PARALLAXES
    points = (rays[:, :, None].astype(np.float32) + shift[..., None].astype(np.float32)).reshape(count, 3, -1)
    seen = _patches(look_up(grey[second], sample.views[second], points).reshape(count, len(_PARALLAXES), -1))
    own = _patches(grey[first].reshape(count, 1, -1))
    correlation = (own * seen).mean(-1) / (own.std(-1) * seen.std(-1) + 1e-6)
    left = 1 - np.fmax.reduce(correlation, 1)
    counts = np.isfinite(left) & (own.std(-1)[:, 0] > _LEAST_CONTRAST)
    logs = np.log(left.clip(0) / 2 + 0.002, where=counts, out=np.zeros_like(left))
    return Score(np.where(counts.sum(1) > 1, logs.sum(1) / counts.sum(1).clip(1), np.nan))


def check_parallax(recording: Recording, rows: np.ndarray, sample: Sample) -> None:
    """Refuse poses that a common mistake explains far better, on the frames ``rows`` of the source."""
    colour = recording.source.colour
    if colour is None or not sample.pairs.size:
        return
    grey = np.stack([average_colour(colour[row][0], *_SHAPE).mean(0, np.float32) for row in rows[:, None]])
    stated = _score(grey, sample)
    if stated.error < _SOUND:
        return
    mistakes = pose_mistakes(sample.poses, recording.source.is_opengl)
    scores = {advice: _score(grey, replace(sample, poses=poses)) for advice, poses in mistakes.items()}
    advice, best = min(scores.items(), key=lambda item: round(item[1].total, 2))
    still = _score(grey, replace(sample, poses=sample.poses[[0] * len(rows)]))
    if best.error < _EXPLAINED and min(best.gain_over(stated), best.gain_over(still)) > _CLEAR_GAIN:
        raise InputError(
            f"{recording.path}: its pictures do not follow its poses, but they do if {advice} "
            "(--no_check reads it as it is)"
        )
