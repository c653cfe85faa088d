"""ARKitScenes' low-resolution frames, as its 3dod and raw downloads lay them out."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from vin.data.recordings.images import IMAGE_SUFFIXES, ImageFiles
from vin.data.recordings.intrinsics import from_fractions, stated_cameras
from vin.data.recordings.options import ReadOptions, check_limits
from vin.data.recordings.source import Source
from vin.data.recordings.text import read_table
from vin.data.recordings.timing import nearest, pair, poses_at
from vin.errors import InputError

_UNITS_PER_METRE = 1000.0
_SAME_FRAME_S = 0.005  # the names of one frame's files may differ by a millisecond
_STAMP = re.compile(r"(?:[^.].*_)?([0-9]{1,12}\.[0-9]+)")


@dataclass(frozen=True)
class _Confidence:
    """ARKit's levels 0, 1 and 2, from 0 to 1."""

    levels: ImageFiles

    @property
    def shape(self) -> tuple[int, ...]:
        return self.levels.shape

    def __getitem__(self, frames: np.ndarray) -> np.ndarray:
        return self.levels[frames] / 2


def is_arkit_folder(folder: Path) -> bool:
    return (folder / "lowres_wide").is_dir()


def _stamped(folder: Path, suffixes: frozenset[str] = IMAGE_SUFFIXES) -> tuple[np.ndarray, list[Path]]:
    """The times in the names of a folder's files, in order, and those files."""
    files = [path for path in (folder.iterdir() if folder.is_dir() else ()) if path.suffix.lower() in suffixes]
    rows = sorted((float(match[1]), path) for path in files if (match := _STAMP.fullmatch(path.stem)))
    return np.array([time_s for time_s, _ in rows]), [path for _, path in rows]


def _views(folder: Path, time_s: np.ndarray) -> np.ndarray:
    stamps, files = _stamped(folder, frozenset([".pincam"]))
    if not files:
        raise InputError(f"{folder}: it has no .pincam files; download that asset too, or set --intrinsics FX FY CX CY")
    rows = np.stack([read_table(files[row], 6)[0] for row in nearest(stamps, time_s)])  # width height fx fy cx cy
    with np.errstate(all="ignore"):
        return (rows[:, 2:] + [0, 0, 0.5, 0.5]) / np.tile(rows[:, :2], 2)


def _read_track(path: Path) -> np.ndarray:
    """Rows of a time, a rotation vector and a translation, camera-from-world, as TUM's rows."""
    table = read_table(path, 7)
    is_known = (np.abs(table[:, 1:]) < 1e9).all(1, keepdims=True)
    motion = np.where(is_known, table[:, 1:], 0)
    turn = Rotation.from_rotvec(motion[:, :3]).inv()
    return np.c_[table[:, 0], np.where(is_known, -turn.apply(motion[:, 3:]), np.nan), turn.as_quat()]


def open_arkit_folder(folder: Path, options: ReadOptions) -> Source:
    (time_s, pictures), (depth_s, depths) = _stamped(folder / "lowres_wide"), _stamped(folder / "lowres_depth")
    check_limits(folder / "lowres_wide", [len(pictures)])
    track = next((path for path in (folder / "lowres_wide.traj", folder / "color.traj") if path.is_file()), None)
    if not (track or depths):
        raise InputError(f"{folder}: it has no lowres_wide.traj and no lowres_depth; download one of them or both")
    depth, confidence, dropped = None, None, {}
    if depths:
        colour_rows, depth_rows = pair(time_s, depth_s, _SAME_FRAME_S)
        if not len(depth_rows):
            raise InputError(f"{folder}: lowres_wide and lowres_depth share no time; take both from one video")
        dropped = {"without depth": len(time_s) - len(colour_rows), "without colour": len(depth_s) - len(depth_rows)}
        time_s, pictures = time_s[colour_rows], [pictures[row] for row in colour_rows]
        depth = ImageFiles([depths[row] for row in depth_rows], "depth")
        levels = [folder / "confidence" / depths[row].name for row in depth_rows]
        if any(map(Path.is_file, levels)):
            confidence = _Confidence(ImageFiles([path if path.is_file() else None for path in levels], "levels"))
    colour = ImageFiles(pictures, "colour")
    return Source(
        camera=stated_cameras(options, [colour.size], len(time_s), folder)
        or from_fractions(_views(folder / "lowres_wide_intrinsics", time_s), colour.size, folder),
        colour=colour,
        depth=depth,
        depth_scale=_UNITS_PER_METRE,
        depth_confidence=confidence,
        world_from_camera=poses_at(_read_track(track), time_s, options.time_tolerance_s, track) if track else None,
        up=np.array([0.0, 0.0, 1.0]),
        states_size=True,
        time_s=time_s,
        dropped=dropped,
    )
