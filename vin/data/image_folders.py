"""Two traversals of a route, each a folder of photographs."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from vin.data.recordings.images import IMAGE_FORMATS, pictures_in
from vin.errors import InputError

MOST_IMAGES = 10_000  # in a folder, since every pair is scored
_WIDTH = 64


@dataclass(frozen=True)
class Traversals:
    """Grey thumbnails ``[N, 1, H, 64]`` in [0, 1], their file names, and each query's ``truth``: a reference, or -1."""

    references: Tensor
    queries: Tensor
    reference_names: list[str]
    query_names: list[str]
    truth: Tensor


def read_traversals(reference: str | Path, query: str | Path, frames: slice = slice(None)) -> Traversals:
    """Read the references in ``frames``, counted in the natural order of names, and the queries that go with them.

    A query's truth is the reference with its name, whatever the suffix. Folders that share no name are paired in
    order if they are equally long.
    """
    references, queries = list_images(reference), list_images(query)
    numbers = {path.stem: number for number, path in enumerate(references)}
    if len(numbers) < len(references):
        twin = next(path for number, path in enumerate(references) if numbers[path.stem] != number)
        raise InputError(f"{twin}: {references[numbers[twin.stem]].name} has the same name; keep one of them")
    truth = [numbers.get(path.stem, -1) for path in queries]
    if max(truth) < 0 and len(queries) == len(references):
        truth = list(range(len(queries)))
    kept = range(len(references))[frames]
    asked = [
        (path, kept.index(at) if at >= 0 else -1)
        for path, at in zip(queries, truth, strict=True)
        if at < 0 or at in kept
    ]
    references = references[frames]
    if not references or not asked:
        raise InputError(f"{query}: no query goes with the {len(references)} chosen references; choose more frames")
    for folder, count in ((reference, len(references)), (query, len(asked))):
        if count > MOST_IMAGES:
            raise InputError(f"{folder}: it gives {count:,} images, over the limit of {MOST_IMAGES:,}; thin it out")
    height = _thumbnail(references[0]).shape[0]
    paths = references, [path for path, _ in asked]
    stored, shown = (torch.from_numpy(np.stack([_thumbnail(path, height) for path in x]))[:, None] for x in paths)
    stored_names, shown_names = ([path.name for path in x] for x in paths)
    return Traversals(stored, shown, stored_names, shown_names, torch.tensor([at for _, at in asked]))


def list_images(folder: str | Path) -> list[Path]:
    """In natural order, so that 9.png comes before 10.png. Hidden files are left out."""
    folder = Path(os.path.expanduser(folder))
    if not folder.is_dir():
        raise InputError(f"{folder}: it is not a folder; give a folder of images, unpacking any archive first")
    paths = pictures_in(folder)
    if not paths:
        raise InputError(f"{folder}: it holds no images; they need one of the suffixes {', '.join(IMAGE_FORMATS)}")
    return paths


def _thumbnail(path: Path, height: int | None = None) -> np.ndarray:
    try:
        with Image.open(path, formats=list(IMAGE_FORMATS.values())) as stored:
            image = ImageOps.exif_transpose(stored)
            white = 65535 if image.mode.startswith("I") else 1 if image.mode == "F" else 255
            grey = (image.convert("L") if white == 255 else image).convert("F")
    except Exception as error:  # a damaged image can raise nearly anything
        raise InputError(f"{path}: it cannot be read as an image ({error}); replace or remove it") from error
    if not (peak := np.asarray(grey).max()) <= white:
        raise InputError(f"{path}: its pixels reach {peak:g}, where white is {white}; save it with 8 or 16 bits")
    height = height or 16 * min(max(round(_WIDTH * grey.height / grey.width / 16), 1), 8)
    return (np.asarray(grey.resize((_WIDTH, height), Image.Resampling.LANCZOS)) / white).clip(0, 1)
