"""The colour camera that a recording's own pictures speak for, where its format leaves that in doubt."""

from dataclasses import replace

import numpy as np
import torch

from vin.data.recordings.resample import average_colour
from vin.data.recordings.source import ColourCamera, Source
from vin.geometry import PinholeCamera
from vin.geometry.agreement import Sample, fit_factor, fractions, look_up

_WIDEST = 160
_SAME_SURFACE = 0.03  # of the depth
_CLEAR_GAIN = 0.15  # in logs of the variance that is left unexplained
_SAME_FOCAL = 0.06  # a rolling shutter that turns fast mimics this much


def _zoomed(colour: ColourCamera, factor: float) -> ColourCamera:
    camera = colour.camera
    intrinsics = camera.intrinsics * torch.tensor([factor, factor, 1], dtype=torch.float64)
    return colour._replace(camera=PinholeCamera(intrinsics, camera.width, camera.height))


class _Pictures:
    """Points that two frames both see, and those frames' brightness."""

    def __init__(self, source: Source, rows: np.ndarray, sample: Sample) -> None:
        assert source.colour is not None
        _, height, width, _ = source.colour.shape
        size = max(round(height * min(_WIDEST / width, 1)), 1), min(width, _WIDEST)
        grey = np.stack([average_colour(source.colour[row][0], *size).mean(0, np.float32) for row in rows[:, None]])
        first, second, errors = sample.match(32)
        shared = np.where(np.abs(errors) < _SAME_SURFACE, 1, np.nan)[:, None]
        self._sides = [(grey[frames], x * shared) for frames, x in zip(sample.pairs, (first, second), strict=True)]

    def misfit(self, colour: ColourCamera) -> float:
        """The mean log of the share of one frame's variance that the other leaves, whatever their exposures."""
        view, move = fractions(colour.camera)[None], colour.colour_from_depth
        seen = np.stack([look_up(grey, view, move[:3, :3] @ points + move[:3, 3:]) for grey, points in self._sides])
        both = np.isfinite(seen).all(0)
        counts, seen = both.sum(1), np.where(both, seen, 0)
        seen = (seen - seen.sum(2, keepdims=True) / counts[:, None].clip(1)) * both
        explained = (seen[0] * seen[1]).sum(1) ** 2 / np.square(seen).sum(2).prod(0).clip(1e-9)
        return float(np.log(1.001 - explained[counts > 50]).mean()) if (counts > 50).any() else 0.0


def registered(source: Source, rows: np.ndarray, sample: Sample) -> Source:
    """With the colour's focal length, and the direction of its extrinsics, as the frames ``rows`` bear them out."""
    assert isinstance(source.camera, PinholeCamera)
    shared = ColourCamera(source.camera[0], np.eye(4))
    stated = source.colour_camera or shared
    is_moved = not np.allclose(stated.colour_from_depth, np.eye(4))
    if not (is_moved or source.may_be_unregistered) or not sample.pairs.size:
        return source
    pictures, found, notes = _Pictures(source, rows, sample), stated, list(source.notes)
    reverse = stated._replace(colour_from_depth=np.linalg.inv(stated.colour_from_depth))
    if is_moved and pictures.misfit(reverse) < pictures.misfit(stated) - _CLEAR_GAIN:
        found = reverse
        notes.append("the extrinsics are read the other way round, as the pictures bear out")
    if source.may_be_unregistered:
        fitted = _zoomed(found, fit_factor(lambda factor: pictures.misfit(_zoomed(found, factor)), 0.75, 0.125))
        ratio, change = (fractions(fitted.camera)[0] / fractions(other.camera)[0] for other in (shared, found))
        if abs(change - 1) > _SAME_FOCAL and pictures.misfit(fitted) < pictures.misfit(found) - _CLEAR_GAIN:
            found = found._replace(camera=shared.camera) if abs(ratio - 1) < _SAME_FOCAL else fitted
            notes.append(f"the pictures show that the colour's focal length is {ratio:.2f} times the depth's")
    return source if found is stated else replace(source, colour_camera=found, notes=tuple(notes))
