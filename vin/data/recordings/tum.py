"""Folders in the layout of the TUM RGB-D benchmark."""

import re
from pathlib import Path

import numpy as np

from vin.data.recordings.images import DELETED, ImageFiles, still_there
from vin.data.recordings.intrinsics import as_matrix, frame_cameras, stated_intrinsics
from vin.data.recordings.lenses import opencv_lens
from vin.data.recordings.options import ReadOptions, check_limits
from vin.data.recordings.source import Source
from vin.data.recordings.text import find_text, parse_numbers, read_lines, read_table
from vin.data.recordings.timing import pair, poses_at
from vin.errors import InputError

_UNITS_PER_METRE = 5000.0

# The benchmark's published fx, fy, cx, cy at 640 x 480, and k1, k2, p1, p2, k3.
_FREIBURG = {
    "1": ((517.3, 516.5, 318.6, 255.3), (0.2624, -0.9531, -0.0054, 0.0026, 1.1633)),
    "2": ((520.9, 521.0, 325.1, 249.7), (0.2312, -0.7849, -0.0033, -0.0001, 0.9172)),
    "3": ((535.4, 539.2, 320.1, 247.6), (0.0, 0.0, 0.0, 0.0, 0.0)),
}


def is_tum_folder(folder: Path) -> bool:
    return any(find_text(folder, name) for name in ("rgb.txt", "depth.txt"))


def _read_list(path: Path) -> tuple[np.ndarray, list[Path]]:
    """Timestamps in order, and their images."""
    rows = []
    for line, fields in read_lines(path):
        time_s = parse_numbers(fields[:1], path, line)[0]
        if len(fields) < 2 or not abs(time_s) < 1e20:
            raise InputError(f"{path}, line {line}: it needs a timestamp, a space and a file name")
        rows.append((time_s, path.parent / " ".join(fields[1:]).replace("\\", "/")))
    check_limits(path, [len(rows)])
    times, images = zip(*sorted(rows), strict=True)
    return np.array(times), list(images)


def _freiburg_camera(folder: Path, images: ImageFiles) -> tuple[tuple[float, ...], tuple[float, ...]]:
    names = f"{folder.absolute().name} {folder.resolve().name}".lower()
    match = re.search(r"(?:freiburg|(?<![a-z])fr)_?([123])(?!\d)", names)
    width, height = images.size
    if match is None or width * 3 != height * 4:
        cause = f"its images are {width} x {height}, not 4:3" if match else "its name has no freiburg1, 2 or 3"
        raise InputError(f"{folder}: a TUM folder holds no intrinsics, and {cause}; set --intrinsics FX FY CX CY")
    return _FREIBURG[match[1]]


def open_tum_folder(folder: Path, options: ReadOptions) -> Source:
    colour_list, depth_list, track = (find_text(folder, f"{name}.txt") for name in ("rgb", "depth", "groundtruth"))
    if colour_list is None or not (depth_list or track):
        raise InputError(
            f"{folder}: it has no {'depth.txt' if colour_list else 'rgb.txt'}; a TUM folder needs rgb.txt, "
            "and depth.txt or groundtruth.txt or both"
        )
    time_s, colour_paths = _read_list(colour_list)
    streams, dropped = [colour_paths], {}
    if depth_list:
        depth_s, depth_paths = _read_list(depth_list)
        colour_rows, depth_rows = pair(time_s, depth_s, options.time_tolerance_s)
        if not len(depth_rows):
            raise InputError(
                f"{folder}: no time in rgb.txt is within {options.time_tolerance_s} s of one in depth.txt; "
                "put both on one clock, in seconds, or raise --time_tolerance_s"
            )
        dropped = {"without depth": len(time_s) - len(colour_rows), "without colour": len(depth_s) - len(depth_rows)}
        streams = [[colour_paths[row] for row in colour_rows], [depth_paths[row] for row in depth_rows]]
        time_s = depth_s[depth_rows]
    kept = still_there(*streams)
    colour = ImageFiles([streams[0][row] for row in kept], "colour")
    depth = ImageFiles([streams[1][row] for row in kept], "depth") if depth_list else None

    intrinsics, lens, grids = stated_intrinsics(options), None, [images.size for images in (depth, colour) if images]
    if intrinsics is None:
        pinhole, distortion = _freiburg_camera(folder, depth or colour)
        intrinsics, lens, grids = as_matrix(*pinhole), opencv_lens(distortion), [(640, 480)]
    return Source(
        camera=frame_cameras(intrinsics, len(kept), grids, folder),
        colour=colour,
        depth=depth,
        depth_scale=1.0 if depth and depth.is_float else _UNITS_PER_METRE,
        world_from_camera=poses_at(read_table(track, 8), time_s[kept], options.time_tolerance_s, track)
        if track
        else None,
        time_s=time_s[kept],
        lenses=[lens] * len(kept),
        dropped=dropped | {DELETED: len(time_s) - len(kept)},
    )
