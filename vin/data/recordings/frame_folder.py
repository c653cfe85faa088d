"""Folders with a colour image, a depth image and a pose file per frame, as 7-Scenes and ScanNet exports have."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from vin.data.recordings.images import IMAGE_SUFFIXES, ImageFiles
from vin.data.recordings.intrinsics import as_matrix, check_layout, frame_cameras, stated_intrinsics
from vin.data.recordings.options import ReadOptions
from vin.data.recordings.poses import made_rigid
from vin.data.recordings.source import ColourCamera, Source
from vin.data.recordings.text import read_table
from vin.errors import InputError
from vin.geometry import PinholeCamera
from vin.geometry.agreement import fractions

_UNITS_PER_METRE = 1000.0
_OFF_CENTRE = 0.15  # of the colour image: the depth's axis lies nearer than this to its own
_SEVEN_SCENES = {"depth": as_matrix(585, 585, 320, 240), "colour": as_matrix(525, 525, 320, 240)}

_ROLES = {
    **dict.fromkeys(("color", "colour", "rgb", "images"), "colour"),
    **dict.fromkeys(("depth", "depths"), "depth"),
    **dict.fromkeys(("pose", "poses"), "pose"),
}
_REPLICA_ROLES = {"frame": "colour", "depth": "depth"}
# The frame's number, then perhaps its role: 12.jpg in color/, or frame-000012.color.png.
_FRAME_NAME = re.compile(r"(?P<prefix>.*?)(?P<number>\d+(?:\.\d+)?)(?:[._-](?P<role>[a-z]+))?")
_CALIBRATION_NAME = (
    r"(?:camera[_-])?(?:(?P<first>colou?r|rgb|depth)[_-])?(?:{})(?:[_-](?P<last>colou?r|rgb|depth))?\.txt"
)
_POSE_LISTS = ("poses.txt", "pose.txt", "traj.txt", "trajectory.txt")


def _frame_files(folder: Path) -> Iterator[tuple[str, float, Path]]:
    """The role, number and path of each file that belongs to a frame."""
    for entry in sorted(folder.iterdir()):
        name = entry.name.lower()
        is_part = entry.is_dir() and (name in _ROLES or name == "results")
        for path in sorted(entry.iterdir()) if is_part else [entry]:
            match = _FRAME_NAME.fullmatch(path.stem.lower())
            if match and not path.name.startswith("."):
                if match["role"]:
                    role = _ROLES.get(match["role"])
                else:  # Replica's results/ holds frame000012.jpg and depth000012.png
                    role = (_ROLES.get(name) or _REPLICA_ROLES.get(match["prefix"])) if is_part else None
                if role and path.suffix.lower() in ({".txt"} if role == "pose" else IMAGE_SUFFIXES):
                    yield role, float(match["number"]), path


def _pose_list(folder: Path) -> Path | None:
    return next((folder / name for name in _POSE_LISTS if (folder / name).is_file()), None)


def frame_roles(folder: Path) -> set[str]:
    """Which of "colour", "depth" and "pose" a folder has files for."""
    roles = {role for role, _, _ in _frame_files(folder)}
    return roles | {"pose"} if roles and _pose_list(folder) else roles


def _as_poses(rows: np.ndarray) -> np.ndarray:
    return np.c_[rows, np.tile([0, 0, 0, 1], (len(rows), 1))][:, :16].reshape(-1, 4, 4)


def _read_pose(path: Path) -> np.ndarray:
    table = read_table(path)
    if table.shape not in ((4, 4), (3, 4), (1, 16), (1, 12)):
        raise InputError(f"{path}: it has {len(table)} rows of {table.shape[1]} numbers; a pose needs 4 rows of 4")
    return _as_poses(table.reshape(1, -1))[0]


def _read_pose_list(path: Path, listed: list[float], numbers: list[float]) -> np.ndarray:
    """The poses of the frames ``numbers``, from a row for each of the ``listed`` frames or for each number from 0."""
    table = read_table(path)
    table = table.reshape(-1, 16) if table.shape[1] == 4 and len(table) % 4 == 0 else table
    is_by_number = all(number.is_integer() for number in listed) and listed[-1] < len(table)
    if table.shape[1] not in (12, 16) or not (len(table) == len(listed) or is_by_number):
        raise InputError(
            f"{path}: it has {len(table)} rows of {table.shape[1]} numbers; it needs a row of 16 for each of the "
            f"{len(listed)} frames"
        )
    return _as_poses(table)[np.searchsorted(listed, numbers) if len(table) == len(listed) else np.array(numbers, int)]


def _read_intrinsics(path: Path) -> np.ndarray:
    table = read_table(path)
    if table.shape not in ((3, 3), (3, 4), (4, 4), (1, 4)):
        raise InputError(f"{path}: it has {len(table)} rows of {table.shape[1]} numbers; intrinsics need 3 rows of 3")
    matrix = as_matrix(*table[0]) if len(table) == 1 else table[:3, :3]
    check_layout(matrix, path)
    return matrix


def _calibration(folder: Path, words: str) -> dict[str | None, Path]:
    """Files by the images that each names, if it does. The sequences of a scene may share their parent's."""
    found: dict[str | None, Path] = {}
    places = [folder / name for name in ("intrinsic", "intrinsics", "extrinsic", "extrinsics", "")]
    for place in (*places, folder.resolve().parent):
        for path in sorted(place.glob("*.txt")):
            if match := re.fullmatch(_CALIBRATION_NAME.format(words), path.name.lower()):
                found[_ROLES.get(match["first"] or match["last"])] = path
        if found:
            break
    return found


def _colour_from_depth(folder: Path) -> np.ndarray:
    """An extrinsics file takes its camera's points into a frame that both share."""
    files, poses = _calibration(folder, "extrinsics?"), {"colour": np.eye(4), "depth": np.eye(4)}
    for role in poses.keys() & files.keys():
        if not (np.abs(pose := _read_pose(files[role])) < 10).all():
            raise InputError(f"{files[role]}: it needs the camera's pose on its rig, in metres")
        poses[role] = made_rigid(pose[None], f"{files[role]}: the pose", np.zeros(1, int))[0]
    return np.linalg.inv(poses["colour"]) @ poses["depth"]


def _own_colour_camera(
    folder: Path, stated: np.ndarray | None, camera: PinholeCamera, grids: list[tuple[int, int]]
) -> tuple[PinholeCamera | None, tuple[str, ...]]:
    """The colour's intrinsics where they are known, and a note on any choice."""
    if stated is None:
        if grids == [(640, 480)] * 2 and np.allclose(camera.intrinsics, _SEVEN_SCENES["depth"]):
            note = "the colour is taken to have 7-Scenes' focal length of 525"
            return PinholeCamera(torch.from_numpy(_SEVEN_SCENES["colour"]), 640, 480), (note,)
        return None, ()
    own = frame_cameras(stated, 1, grids[::-1], folder)[0]
    if np.abs(fractions(own)[2:] - fractions(camera)[2:]).max() > _OFF_CENTRE:
        # Exports are often resized afterwards, and keep their intrinsics files.
        return None, ("the colour's intrinsics are for another size, and are not used",)
    return own, ()


def open_frame_folder(folder: Path, options: ReadOptions) -> Source:
    files: dict[str, dict[float, Path]] = {"colour": {}, "depth": {}, "pose": {}}
    for role, number, path in _frame_files(folder):
        if files[role].setdefault(number, path) != path:
            raise InputError(f"{path}: {files[role][number].name} is the {role} of the same frame; remove one of them")
    listed = sorted(set().union(*files.values()))
    numbers = sorted(set(files["colour"]).intersection(*filter(None, files.values())))
    if not numbers:
        counts = ", ".join(f"{len(found)} {role}" for role, found in files.items())
        raise InputError(
            f"{folder}: no frame has all of its files ({counts}); name them frame-N.color.png, frame-N.depth.png "
            "and frame-N.pose.txt, or color/N.jpg, depth/N.png and pose/N.txt"
        )
    colour = ImageFiles([files["colour"][number] for number in numbers], "colour")
    depth = ImageFiles([files["depth"][number] for number in numbers], "depth") if files["depth"] else None
    poses = np.stack([_read_pose(files["pose"][number]) for number in numbers]) if files["pose"] else None
    if poses is None and (pose_list := _pose_list(folder)):
        poses = _read_pose_list(pose_list, listed, numbers)

    if (stated := stated_intrinsics(options)) is not None:
        found: dict[str | None, np.ndarray] = {None: stated}
    elif not (found := {role: _read_intrinsics(path) for role, path in _calibration(folder, "intrinsics?|k").items()}):
        raise InputError(
            f"{folder}: it has no intrinsics.txt; add one with 3 rows of 3, or set --intrinsics FX FY CX CY"
        )
    intrinsics = next(found[role] for role in ("depth" if depth else "colour", None, *found) if role in found)
    grids = [images.size for images in (depth, colour) if images]
    camera = frame_cameras(intrinsics, len(numbers), grids, folder)

    own, notes = _own_colour_camera(folder, found.get("colour"), camera[0], grids) if depth else (None, ())
    colour_from_depth, colour_camera = _colour_from_depth(folder), None
    if depth and (own or not np.allclose(colour_from_depth, np.eye(4))):
        colour_camera = ColourCamera(own or camera[0], colour_from_depth)
    return Source(
        camera=camera,
        colour=colour,
        depth=depth,
        depth_scale=1.0 if depth and depth.is_float else _UNITS_PER_METRE,
        world_from_camera=poses,
        is_metric=depth is not None,
        colour_camera=colour_camera,
        dropped={"without a colour, depth or pose file": len(listed) - len(numbers)},
        may_be_unregistered=own is None or "colour" not in found,
        notes=notes,
    )
