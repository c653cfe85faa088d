"""Colour and depth images in files of their own."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from PIL import Image

from vin.data.recordings.options import check_limits
from vin.errors import InputError

IMAGE_FORMATS = {
    ".png": "PNG",
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".pgm": "PPM",
    ".ppm": "PPM",
    ".tif": "TIFF",
    ".tiff": "TIFF",
    ".webp": "WEBP",
    ".bmp": "BMP",
}
IMAGE_SUFFIXES = frozenset(IMAGE_FORMATS)
DELETED = "whose picture is missing"


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        if path.suffix.lower() == ".npy":
            stored = np.load(path, mmap_mode="r", allow_pickle=False)
            check_limits(path, [1, *stored.shape])
            yield Image.fromarray(stored.reshape(stored.shape[:2]).astype("f4" if stored.dtype.kind == "f" else "i4"))
        else:
            with Image.open(path, formats=list(IMAGE_FORMATS.values())) as image:
                yield image
    except InputError:
        raise
    except Exception as error:  # a damaged image can raise nearly anything
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: it cannot be read ({reason}); it needs a whole PNG, JPEG, PNM or TIFF") from error


def natural_order(name: str) -> list[str | tuple[int, str]]:
    """A key that sorts frame_2 before frame_10."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(part.lstrip("0")), part.lstrip("0")) if place % 2 else part for place, part in enumerate(parts)]


def pictures_in(folder: Path) -> list[Path]:
    """In natural order, without hidden files. A folder that is not there has none."""
    files = sorted(folder.iterdir()) if folder.is_dir() else ()
    pictures = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")]
    return sorted(pictures, key=lambda path: natural_order(path.stem))


def still_there(*streams: Sequence[Path | None]) -> np.ndarray:
    """The frames none of whose listed files has been deleted."""
    is_there = np.array([[path is None or os.path.isfile(path) for path in paths] for paths in streams])
    if not is_there.all(0).any():
        raise InputError(
            f"{streams[is_there[:, 0].argmin()][0]}: it is listed, but there is no such file, and no frame is left "
            "whole; put the pictures where the list says"
        )
    return np.flatnonzero(is_there.all(0))


def image_size(path: Path) -> tuple[int, int]:
    with _opened(path) as image:
        return image.size


class ImageFiles:
    """A stack of images of one size: colour as uint8 ``[T, H, W, 3]``, or depth or levels as stored ``[T, H, W]``.

    Args:
        paths: None stands for an image of zeros.
        stretch: Bring images of other sizes to the first one's, for formats that give each frame its own camera.
    """

    def __init__(
        self, paths: Sequence[Path | None], holds: Literal["colour", "depth", "levels"], stretch: bool = False
    ) -> None:
        self._paths, self._holds, self._stretch = [path and path.absolute() for path in paths], holds, stretch
        self._first = next(filter(None, paths))
        with _opened(self._first) as image:
            self.size, self.is_float = image.size, image.mode == "F"
        self.shape = (len(paths), *self.size[::-1], *((3,) if holds == "colour" else ()))
        check_limits(self._first, self.shape)

    def _decode(self, frame: int) -> np.ndarray:
        path, is_colour = self._paths[frame], self._holds == "colour"
        if path is None:
            return np.zeros(self.shape[1:], dtype=np.uint8)
        with _opened(path) as image:
            image.verify()  # decoding alone skips a PNG's checksums
        with _opened(path) as image:
            if image.size != self.size and not self._stretch:
                raise InputError(
                    f"{path}: it is {image.width} x {image.height}, but {self._first.name} is "
                    f"{self.size[0]} x {self.size[1]}; give all frames one size"
                )
            check_limits(path, [1, *image.size])
            if (self._holds == "depth") != image.mode.startswith(("I", "F")):
                needed = "one channel of 16 or 32 bits" if self._holds == "depth" else "8-bit channels"
                raise InputError(
                    f"{path}: its pixels are of type {image.mode}, but {self._holds} needs {needed}; export it again"
                )
            if is_colour and image.has_transparency_data:  # renders of objects are shown on white
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            if self._holds != "depth" and image.mode != (mode := "RGB" if is_colour else "L"):
                image = image.convert(mode)
            if image.size != self.size:
                image = image.resize(self.size, Image.Resampling.LANCZOS if is_colour else Image.Resampling.NEAREST)
            return np.asarray(image)

    def __getitem__(self, frames: np.ndarray) -> np.ndarray:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # decoders release the interpreter's lock
            return np.stack(list(pool.map(self._decode, frames)))
