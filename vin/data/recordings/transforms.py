"""The ``transforms.json`` of nerfstudio, instant-ngp and NeRF's synthetic scenes."""

import json
import math
import os
import re
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from vin.data.recordings.images import DELETED, IMAGE_SUFFIXES, ImageFiles, image_size, natural_order, still_there
from vin.data.recordings.intrinsics import Size, check_shape_of_pictures, from_fractions, stated_cameras
from vin.data.recordings.lenses import FisheyeLens, Lens, PolynomialLens, opencv_lens
from vin.data.recordings.options import ReadOptions, check_limits
from vin.data.recordings.source import Source
from vin.errors import InputError
from vin.geometry.readings import OPENGL

MAX_BYTES = 2**29

_NAME = re.compile(r"transforms?([_-].*)?\.json", re.IGNORECASE)
_UNITS_PER_METRE = 1000.0
_PERSPECTIVE = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "RADIAL", "SIMPLE_RADIAL", "FULL_OPENCV")
_COEFFICIENTS = ("k1", "k2", "k3", "k4", "k5", "k6", "p1", "p2")
_REDUCTIONS = (2, 4, 8)  # nerfstudio keeps smaller copies in images_2, depths_2 and so on


def transforms_files(folder: Path) -> list[Path]:
    """``transforms.json``, or else each split, such as ``transforms_train.json``."""
    files = sorted(path for path in folder.iterdir() if _NAME.fullmatch(path.name) and path.is_file())
    return [path for path in files if path.name.lower() == "transforms.json"] or files


class _Frame:
    """A frame's entries, over the file's own."""

    def __init__(self, entries: Mapping[str, Any], shared: Mapping[str, Any], name: str) -> None:
        self._own, self._entries, self.name = entries, ChainMap(dict(entries), dict(shared)), name

    def number(self, key: str) -> float | None:
        if (value := self._entries.get(key)) is None:
            return None
        try:
            if abs(number := float(value)) < 1e12:
                return number
        except (TypeError, ValueError, OverflowError):
            pass
        raise InputError(f"{self.name}: {key} is {str(value)[:40]!r}; it needs a number")

    def numbers(self, key: str, shapes: list[tuple[int, ...]]) -> np.ndarray:
        try:
            if (array := np.array(self._entries[key], dtype=np.float64)).shape in shapes:
                return array
        except (KeyError, TypeError, ValueError, OverflowError):
            pass
        raise InputError(f"{self.name}: it needs a {key} of {' x '.join(map(str, shapes[0]))} numbers")

    def listed(self, *keys: str) -> str | None:
        """The first of ``keys`` that names a file."""
        for key in filter(self._own.get, keys):
            if not isinstance(name := self._own[key], str) or not name.isprintable():
                raise InputError(f"{self.name}: {key} is {str(name)[:40]!r}; it needs the name of a file")
            return name.replace("\\", "/")
        return None

    def pose(self) -> np.ndarray:
        key = "transform_matrix_start" if "transform_matrix_start" in self._own else "transform_matrix"
        with np.errstate(all="ignore"):
            return np.r_[self.numbers(key, [(4, 4), (3, 4), (16,)]).reshape(-1, 4), [[0, 0, 0, 1]]][:4] @ OPENGL

    def size(self, picture: Path, reduction: int) -> Size:
        """That of the picture that the intrinsics were found for."""
        width, height = self.number("w"), self.number("h")
        if width is None or height is None:
            return tuple(reduction * pixels for pixels in image_size(picture))
        if min(width, height) < 1:
            raise InputError(f"{self.name}: w and h are {width:g} and {height:g}; they need to count pixels")
        return round(width), round(height)

    def _focal(self, axis: str, pixels: int) -> float | None:
        degrees = self.number(f"{axis}_fov")
        angle = math.radians(degrees) if degrees else self.number(f"camera_angle_{axis}")
        return self.number(f"fl_{axis}") or (pixels / 2 / max(math.tan(angle / 2), 1e-12) if angle else None)

    def view(self, size: Size) -> np.ndarray:
        """The format counts pixels from the image's corner, as fractions do."""
        fx, fy = self._focal("x", size[0]), self._focal("y", size[1])
        if fx is None and fy is None:
            raise InputError(f"{self.name}: it has no fl_x and no camera_angle_x; add one, or set --intrinsics")
        cx, cy = self.number("cx"), self.number("cy")
        centre = [size[0] / 2 if cx is None else cx, size[1] / 2 if cy is None else cy]
        return np.array([fx or fy, fy or fx, *centre]) / [*size, *size]

    def lens(self) -> Lens | None:
        model = str(self._entries.get("camera_model") or "OPENCV").upper()
        k1, k2, k3, k4, k5, k6, p1, p2 = (self.number(key) or 0.0 for key in _COEFFICIENTS)
        if "distortion_params" in self._entries:
            k1, k2, k3, k4, p1, p2 = np.nan_to_num(self.numbers("distortion_params", [(6,)])).tolist()
        if model == "OPENCV_FISHEYE" or self._entries.get("is_fisheye"):
            return FisheyeLens(k1, k2, k3, k4)
        other = next((key for key in ("ftheta_p0", "latlong", "equirectangular") if self._entries.get(key)), None)
        if model not in _PERSPECTIVE or other:
            raise InputError(
                f"{self.name}: its camera is {other or model[:40]!r}, which vin does not read; "
                "export perspective or OPENCV_FISHEYE pictures"
            )
        if model == "FULL_OPENCV":
            return opencv_lens([k1, k2, p1, p2, k3, k4, k5, k6])
        # Here k4 is a fourth radial term, where OpenCV's divides.
        return PolynomialLens((k1, k2, k3, k4), p1, p2) if any([k1, k2, k3, k4, p1, p2]) else None


def _read_frames(path: Path) -> tuple[_Frame, list[tuple[str, _Frame]]]:
    """The file's own entries, and the frames by the names of their pictures, in the order of those."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: it is past the limit of {MAX_BYTES // 2**20} MiB; split the recording")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: it is not valid JSON ({str(error)[:100]}); mend it or export it again") from error
    listed = content.pop("frames", None) if isinstance(content, dict) else None
    if not isinstance(listed, list) or not all(isinstance(entries, dict) for entries in listed):
        raise InputError(f"{path}: it is JSON without a list of frames; give nerfstudio's or instant-ngp's transforms")
    check_limits(path, [len(listed)])
    frames = [_Frame(entries, content, f"{path}, frame {number}") for number, entries in enumerate(listed)]
    named = [(frame.listed("file_path") or "", frame) for frame in frames]
    if nameless := [frame for name, frame in named if not name]:
        raise InputError(f"{nameless[0].name}: it has no file_path; each frame needs the name of its picture")
    return _Frame({}, content, str(path)), sorted(named, key=lambda entry: natural_order(entry[0]))


def _locate(folder: Path, names: list[str | None], parts: tuple[str, ...]) -> tuple[list[Path | None], int]:
    """The listed files, and by how much they are reduced. A data set may have moved, or kept only smaller copies."""

    def with_suffix(path: Path) -> Path:
        tried = (f"{path}{suffix}" for suffix in ("", ".png", *sorted(IMAGE_SUFFIXES), ".JPG", ".PNG"))
        return Path(next(filter(os.path.isfile, tried), path))

    elsewhere = [(part, 1) for part in parts] + [(f"{part}_{n}", n) for n in _REDUCTIONS for part in parts]
    as_listed = [with_suffix(folder / name) if name else None for name in names]
    if not any(path and os.path.isfile(path) for path in as_listed):
        for part, reduction in ((part, n) for part, n in elsewhere if (folder / part).is_dir()):
            paths = [with_suffix(folder / part / Path(name).name) if name else None for name in names]
            if any(path and os.path.isfile(path) for path in paths):
                return paths, reduction
    return as_listed, 1


def open_transforms(path: Path, options: ReadOptions) -> Source:
    shared, named = _read_frames(path)
    colour_paths, reduction = _locate(path.parent, [name for name, _ in named], ("images",))
    depth_names = [frame.listed("depth_file_path", "depth_path") for _, frame in named]
    depth_paths, notes = _locate(path.parent, depth_names, ("depths", "depth"))[0], []
    if any(depth_paths) and not any(each and os.path.isfile(each) for each in depth_paths):
        depth_paths, notes = [None] * len(named), ["none of the listed depth images is there, so it has no depth"]
    kept = still_there(colour_paths, depth_paths)
    frames, pictures = [named[row][1] for row in kept], [Path(colour_paths[row] or "") for row in kept]
    depth_paths = [depth_paths[row] for row in kept]
    colour = ImageFiles(pictures, "colour", stretch=True)
    depth = ImageFiles(depth_paths, "depth", stretch=True) if any(depth_paths) else None

    def views() -> np.ndarray:
        sizes = [frame.size(picture, reduction) for frame, picture in zip(frames, pictures, strict=True)]
        check_shape_of_pictures(pictures, sizes)
        return np.stack([frame.view(size) for frame, size in zip(frames, sizes, strict=True)])

    metres = shared.number("integer_depth_scale") or shared.number("depth_unit_scale_factor")
    if metres is not None and metres < 1e-9:
        raise InputError(f"{path}: its depth's unit is {metres:g} m; it needs a positive number")
    return Source(
        camera=stated_cameras(options, [images.size for images in (depth, colour) if images], len(kept), path)
        or from_fractions(views(), colour.size, path),
        colour=colour,
        depth=depth,
        depth_scale=1 / metres if metres else 1.0 if depth and depth.is_float else _UNITS_PER_METRE,
        world_from_camera=np.stack([frame.pose() for frame in frames]),
        is_metric=False,
        is_opengl=True,
        states_size=all(frame.number("w") for frame in frames),
        lenses=[frame.lens() for frame in frames],
        dropped={DELETED: len(named) - len(kept)},
        notes=tuple(notes),
    )
