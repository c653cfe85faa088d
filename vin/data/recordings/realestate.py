"""RealEstate10K's camera files, beside the frames that were taken from each video."""

import re
from itertools import islice
from pathlib import Path

import numpy as np

from vin.data.recordings.images import DELETED, ImageFiles, pictures_in
from vin.data.recordings.intrinsics import from_fractions, stated_cameras
from vin.data.recordings.options import ReadOptions, check_limits
from vin.data.recordings.poses import inverted
from vin.data.recordings.source import Source
from vin.data.recordings.text import read_lines, read_table
from vin.errors import InputError

_COLUMNS = 19  # microseconds; fx, fy, cx, cy as fractions of the image; two unused; camera-from-world, 3 x 4
_FRAME_FOLDERS = ("", "frames", "images")


def is_camera_file(path: Path) -> bool:
    """Its first line is the video's address, which some copies leave out."""
    try:
        lines = [fields for _, fields in islice(read_lines(path), 2)]
    except InputError:
        return False
    return any(len(fields) == _COLUMNS and fields[0].isdecimal() for fields in lines)


def find_frames(path: Path, is_alone: bool = True) -> list[Path]:
    """The pictures in a folder named like the camera file, or else, if it ``is_alone``, in its own."""
    here = path.absolute().parent
    places = [here / name / path.stem for name in _FRAME_FOLDERS]
    places += [here.parent / name / split / path.stem for name in _FRAME_FOLDERS for split in (here.name, "")]
    places += [here / name for name in _FRAME_FOLDERS if is_alone]
    return next(filter(None, map(pictures_in, places)), [])


def open_camera_file(path: Path, options: ReadOptions) -> Source:
    first_line, first = next(read_lines(path))
    table = read_table(path, _COLUMNS, after_line=0 if len(first) == _COLUMNS else first_line)
    check_limits(path, [len(table)])
    table, pictures = table[np.argsort(table[:, 0], kind="stable")], find_frames(path)
    by_time = {float(match[1]): each for each in pictures if (match := re.search(r"([0-9]+)$", each.stem))}
    paths: list[Path | None] = [by_time.get(time) for time in table[:, 0].tolist()]
    if sum(map(bool, paths)) < min(2, len(table)):  # frame 0 may share its number with a time by chance
        if len(pictures) != len(table):
            raise InputError(
                f"{path}: it has {len(table)} cameras, and {len(pictures)} pictures were found, none named by a "
                f"timestamp; save the video's frames beside it as {path.stem}/{table[0, 0]:.0f}.jpg and so on"
            )
        paths = list(pictures)
    kept, colour = table[[each is not None for each in paths]], ImageFiles(list(filter(None, paths)), "colour")
    return Source(
        camera=stated_cameras(options, [colour.size], len(kept), path)
        or from_fractions(kept[:, 1:5], colour.size, path),
        colour=colour,
        world_from_camera=inverted(kept[:, 7:].reshape(-1, 3, 4)),
        is_metric=False,
        states_size=True,
        time_s=kept[:, 0] / 1e6,
        dropped={DELETED: len(table) - len(kept)},
    )
