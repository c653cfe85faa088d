"""A source's stored images, as one pinhole camera would have taken them: undistorted, registered and reduced."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from vin.data.recordings.lenses import Lens, filling_zoom, opencv_lens
from vin.data.recordings.options import DepthKind, ReadOptions
from vin.data.recordings.resample import Places, average_colour, sample_colour, sample_depth, sample_nearest
from vin.data.recordings.source import ColourCamera, Source
from vin.errors import InputError
from vin.geometry import PinholeCamera
from vin.geometry.agreement import directions, fractions, pixel_centres

Shape = tuple[int, int]  # height, width

_HIDDEN = 1.1  # a surface this many times as far as another in its colour pixel lies behind that


def as_z(depth: np.ndarray, kind: DepthKind, view: np.ndarray) -> np.ndarray:
    """``depth`` ``[T, H, W]`` of any kind as z, for the `fractions` ``view`` ``[T, 4]``."""
    if kind == "ray":
        x, y = directions(view, (depth.shape[1], depth.shape[2]))
        return (depth / np.sqrt(1 + x * x + y * y)).astype(depth.dtype)
    return np.divide(1, depth, out=np.zeros_like(depth), where=depth > 1e-30) if kind == "inverse" else depth


def colour_places(
    colour: ColourCamera, lens: Lens | None, x: np.ndarray, y: np.ndarray, depth: np.ndarray
) -> tuple[Places, np.ndarray]:
    """Where the colour camera sees the pixels of ``depth`` ``[H, W]``, and whether it does."""
    filled = np.where(depth > 0, depth, np.median(depth[depth > 0]) if depth.any() else 1e6)
    points = np.stack([x * filled, y * filled, filled], -1)
    across, down, ahead = np.moveaxis(
        points @ colour.colour_from_depth[:3, :3].T + colour.colour_from_depth[:3, 3], -1, 0
    )
    (fx, fy, cx, cy), ahead = fractions(colour.camera), ahead.clip(1e-6)
    bent = lens(across / ahead, down / ahead) if lens else (across / ahead, down / ahead)
    places = (fx * bent[0] + cx).clip(-1, 2), (fy * bent[1] + cy).clip(-1, 2)
    is_seen = (np.abs(places[0] - 0.5) < 0.51) & (np.abs(places[1] - 0.5) < 0.51)
    if colour.colour_from_depth[:3, 3].any():
        # Compare on a grid as fine as the depth's, where neighbours on one surface keep to pixels of their own.
        height, width = depth.shape
        column = ((across / ahead - x.min()) * (width - 1) / max(np.ptp(x), 1e-9)).clip(-1, width).round()
        row = ((down / ahead - y.min()) * (height - 1) / max(np.ptp(y), 1e-9)).clip(-1, height).round()
        pixel, nearest = ((row + 1) * (width + 2) + column + 1).astype(int), np.full((height + 2) * (width + 2), np.inf)
        np.minimum.at(nearest, pixel[depth > 0], ahead[depth > 0])
        is_seen &= ahead < _HIDDEN * nearest[pixel]
    return places, is_seen


@lru_cache(maxsize=8)
def _through_lens(lens: Lens, view: tuple[float, ...], zoom: float, shape: Shape) -> Places:
    x, y = lens(*(along / zoom for along in np.broadcast_arrays(*directions(np.array(view), shape))))
    return view[0] * x + view[2], view[1] * y + view[3]


def _narrowed(height: int, width: int, limit: int | None) -> Shape:
    return (height, width) if limit is None or width <= limit else (max(1, round(height * limit / width)), limit)


class Rectifier:
    """Reads images by their rows in the source.

    Attributes:
        camera: On the depth's grid, with intrinsics ``[T, 3, 3]``.
        depth_shape: Without depth, the colour's or the features'.
    """

    def __init__(self, path: Path, source: Source, options: ReadOptions) -> None:
        self._path, self._source, self._depth_kind = path, source, options.depth_kind
        self.depth_scale = options.depth_scale or source.depth_scale
        self.colour_shape, self.depth_shape = self._shapes(options.max_width)
        self.camera = source.camera.resized(*self.depth_shape[::-1])
        self._lenses = source.lenses
        if options.distortion is not None:
            self._lenses = [opencv_lens(options.distortion)] * len(source)
        if not any(self._lenses or ()):
            self._lenses = None
        if isinstance(self.camera, PinholeCamera):
            self._stored_views = fractions(self.camera)
            self._zooms = self._filling_zooms()
            intrinsics = self.camera.intrinsics.clone()
            intrinsics[:, [0, 1], [0, 1]] *= torch.from_numpy(self._zooms)[:, None]
            self.camera = PinholeCamera(intrinsics, self.camera.width, self.camera.height)
            self._views = fractions(self.camera)
        elif self._lenses or options.depth_kind != "z":
            raise InputError(f"{path}: it is a laser log; leave out --distortion and --depth_kind")

    def _shapes(self, max_width: int | None) -> tuple[Shape | None, Shape]:
        source = self._source
        colour = None if source.colour is None else _narrowed(source.colour.shape[1], source.colour.shape[2], max_width)
        if source.depth is None:
            return colour, colour or (source.camera.height, source.camera.width)
        _, height, width = source.depth.shape
        if source.kind != "rgb":  # latents and scans cannot be averaged, and their depth stays at least as fine
            max_width = max(max_width or width, width if source.features is None else source.features.shape[3])
        depth = _narrowed(height, width, max_width)
        is_finer = colour is not None and source.features is None and colour[1] >= depth[1]
        return depth if is_finer or source.colour_camera else colour, depth

    def _filling_zooms(self) -> np.ndarray:
        if self._lenses is None:
            return np.ones(len(self._source))
        if self._source.features is not None:
            raise InputError(f"{self._path}: latents cannot be undistorted; leave out --distortion")
        optics = [(lens, *view) for lens, view in zip(self._lenses, self._stored_views.tolist(), strict=True)]
        zooms = {
            (lens, *view): filling_zoom(lens, np.array(view[:2]), np.array(view[2:]), self._path) if lens else 1.0
            for lens, *view in set(optics)
        }
        return np.array([zooms[each] for each in optics])

    def _places(self, row: int, shape: Shape) -> Places:
        if self._lenses is None or (lens := self._lenses[row]) is None:
            return pixel_centres(*shape)
        return _through_lens(lens, tuple(self._stored_views[row]), self._zooms[row], shape)

    def _sampled(
        self, sample: Callable[..., np.ndarray], stored: np.ndarray, rows: np.ndarray, *settings: float
    ) -> np.ndarray:
        if self._lenses is None:
            return sample(stored, pixel_centres(*self.depth_shape), *settings)
        frames = zip(stored, rows, strict=True)
        return np.concatenate([sample(x[None], self._places(row, self.depth_shape), *settings) for x, row in frames])

    def depth(self, rows: np.ndarray) -> tuple[np.ndarray, list[Places] | None]:
        """Metres ``[T, H', W']``, and where a colour camera of its own sees each pixel."""
        source = self._source
        if source.depth is None:
            return np.zeros((len(rows), *self.depth_shape), dtype=np.float32), None
        depth = self._sampled(sample_depth, source.depth[rows], rows, self.depth_scale)
        if self._depth_kind != "z":
            depth = as_z(depth, self._depth_kind, self._views[rows])
        if source.colour_camera is None:
            return depth, None
        found = []
        for image, row in zip(depth, rows, strict=True):
            places, is_seen = colour_places(
                source.colour_camera,
                self._lenses[row] if self._lenses else None,
                *directions(self._views[row], self.depth_shape),
                image,
            )
            image *= is_seen
            found.append(places)
        return depth, found

    def colour(self, rows: np.ndarray, places: list[Places] | None = None) -> np.ndarray:
        """``[T, 3, H, W]`` in [0, 1], at the ``places`` that `depth` gave."""
        assert self._source.colour is not None and self.colour_shape is not None
        colour = np.empty((len(rows), 3, *self.colour_shape), dtype=np.float32)
        for frame, (image, row) in enumerate(zip(self._source.colour[rows], rows, strict=True)):
            if places or (self._lenses and self._lenses[row]):
                colour[frame] = sample_colour(image, places[frame] if places else self._places(row, self.colour_shape))
            else:
                colour[frame] = average_colour(image, *self.colour_shape)
        return np.divide(colour, 255, out=colour)

    def features(self, rows: np.ndarray) -> np.ndarray:
        assert self._source.features is not None
        stored = self._source.features[rows]
        features = stored.astype(np.promote_types(stored.dtype, np.float32))
        if not (is_finite := (np.abs(features) < 1e38).all((1, 2, 3))).all():
            raise InputError(
                f"{self._path}: the features of frame {rows[is_finite.argmin()]} are not finite; mend them"
            )
        return features

    def confidence(self, rows: np.ndarray) -> np.ndarray:
        assert self._source.depth_confidence is not None
        stored = self._sampled(sample_nearest, self._source.depth_confidence[rows], rows)
        confidence = np.nan_to_num(stored.astype(np.float64))
        if confidence.min() < 0 or confidence.max() > 1:
            raise InputError(
                f"{self._path}: depth_confidence runs from {confidence.min():.3g} to {confidence.max():.3g}; "
                "scale it to [0, 1]"
            )
        return confidence
