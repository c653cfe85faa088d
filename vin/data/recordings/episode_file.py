"""Episode files: one recording as named arrays in an ``.npz``."""

import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vin.data.episode import Episode
from vin.data.recordings.intrinsics import check_layout, frame_cameras, stated_intrinsics
from vin.data.recordings.npz import ArchivedArray, reading_archive
from vin.data.recordings.options import ReadOptions, check_limits
from vin.data.recordings.poses import is_known
from vin.data.recordings.source import Source
from vin.errors import InputError
from vin.geometry import PinholeCamera, validity
from vin.storage import replacing, writing

FORMAT_VERSION = 1

_POSES = [("T", 4, 4), ("T", 3, 4)]
_SHAPES: dict[str, list[Any]] = {
    "depth": [("T", "H", "W")],
    "rgb": [("T", "h", "w", 3)],
    "features": [("T", "C", "h", "w")],
    "depth_confidence": [("T", "H", "W")],
    "intrinsics": [(3, 3), ("T", 3, 3), (1, 3, 3)],
    "world_from_camera": _POSES,
    "odometry": _POSES,
    "time_s": [("T",)],
    "up": [(3,)],
    "format_version": [()],
}
_LOOKALIKES = {"depth": "depth|disparit", "world_from_camera": "pose|extrinsic|c2w|w2c|cam.*world|world.*cam|traj"}


def _check_arrays(path: Path, arrays: Mapping[str, np.ndarray | ArchivedArray], has_intrinsics: bool = False) -> None:
    """Check names, shapes and types, which needs only the headers."""
    pictures = [name for name in ("depth", "rgb", "features") if name in arrays]
    needs = {
        "rgb or features": {"rgb", "features"} & {*arrays},
        "intrinsics": has_intrinsics or "intrinsics" in arrays,
        "depth or world_from_camera": {"depth", "world_from_camera", "odometry"} & {*arrays},
        "depth for its depth_confidence": "depth" in arrays or "depth_confidence" not in arrays,
    }
    if missing := [name for name, is_met in needs.items() if not is_met]:
        raise InputError(
            f"{path}: it has no {' and no '.join(missing)}; an episode file needs the arrays rgb (or features) and "
            "intrinsics, and depth or world_from_camera or both"
        )
    first = arrays[pictures[0]].shape
    sizes = dict(zip("THW" if "depth" in arrays else "T", first, strict=False)) if len(first) >= 3 else {}
    for name in filter(arrays.__contains__, _SHAPES):
        shape, dtype = arrays[name].shape, arrays[name].dtype
        kinds = {"features": "f", "depth_confidence": "fiub"}.get(name, "fiu")
        if dtype != np.uint8 if name == "rgb" else dtype.kind not in kinds or dtype.itemsize > 8:
            needed = "uint8, from 0 to 255" if name == "rgb" else "floats"
            raise InputError(f"{path}: {name} holds {dtype}; it needs {needed}")
        allowed = [[sizes.get(size, size) for size in option] for option in _SHAPES[name]]
        if not any(
            len(option) == len(shape) and all(isinstance(a, str) or a == b for a, b in zip(option, shape, strict=True))
            for option in allowed
        ):
            raise InputError(f"{path}: {name} has shape {list(shape)}; it needs [{', '.join(map(str, allowed[0]))}]")
        if name in pictures:
            check_limits(f"{path}: {name}", shape)


def _check_names(path: Path, names: list[str]) -> None:
    """Depth and poses may be left out, so under another name they would go unnoticed."""
    others = [name for name in names if name not in _SHAPES]
    for needed, pattern in _LOOKALIKES.items():
        found = [name for name in others if re.search(pattern, name, re.IGNORECASE)]
        if found and needed not in names:
            raise InputError(f"{path}: it has {found[0]} but no {needed}; rename that array, or leave it out")


def _poses(stored: np.ndarray, name: str) -> np.ndarray:
    poses = np.tile(np.eye(4), (len(stored), 1, 1))
    poses[:, : stored.shape[1]] = stored
    farthest = np.abs(stored[is_known(poses), :3, 3]).max(initial=0)
    dtype = {2: torch.float16, 4: torch.float32}.get(stored.itemsize * (stored.dtype.kind == "f"), torch.float64)
    if farthest >= validity.finest_reach(dtype):
        raise InputError(
            f"{name} holds {validity.coarse_positions(float(farthest), dtype)}; save the original poses as float64"
        )
    return poses


def open_episode_file(path: Path, options: ReadOptions) -> Source:
    with reading_archive(path), zipfile.ZipFile(path) as archive:
        members = archive.namelist()
        _check_names(path, [member.removesuffix(".npy") for member in members])
        arrays = {name: ArchivedArray(path, archive, f"{name}.npy") for name in _SHAPES if f"{name}.npy" in members}
    version = arrays.get("format_version")
    if version and version.shape == () and version.dtype.kind in "fiu" and version.whole > FORMAT_VERSION:
        raise InputError(f"{path}: its format version is {version.whole}, after {FORMAT_VERSION}; upgrade vin")
    intrinsics = stated_intrinsics(options)
    _check_arrays(path, arrays, intrinsics is not None)
    if intrinsics is None:
        intrinsics = arrays["intrinsics"].whole.astype(np.float64)

    depth, rgb, features = (arrays.get(name) for name in ("depth", "rgb", "features"))
    grids = [depth and depth.shape[:0:-1], features and features.shape[:1:-1], rgb and rgb.shape[2:0:-1]]
    count = next(array.shape[0] for array in (depth, features, rgb) if array)
    world, odometry, time_s, up = (arrays.get(name) for name in ("world_from_camera", "odometry", "time_s", "up"))
    return Source(
        camera=frame_cameras(intrinsics, count, [grid for grid in grids if grid], path),
        colour=rgb,
        features=features,
        depth=depth,
        depth_confidence=arrays.get("depth_confidence"),
        world_from_camera=_poses(world.whole, f"{path}: world_from_camera") if world else None,
        odom_from_camera=_poses(odometry.whole, f"{path}: odometry") if odometry else None,
        up=up.whole.astype(np.float64) if up else None,
        is_metric=depth is not None,
        time_s=time_s.whole.astype(np.float64) if time_s else None,
    )


def write_episode_file(
    path: str | Path, arrays: Mapping[str, Any], *, compress: bool = False, overwrite: bool = False
) -> None:
    """Check an episode file's ``arrays`` and write them, so that a crash leaves no half of a file.

    A compressed file is smaller, but slower to draw clips from.
    """
    path = Path(path)
    if path.suffix.lower() != ".npz":
        raise InputError(f"{path}: an episode file's name needs to end in .npz")
    if path.exists() and not overwrite:
        raise InputError(f"{path}: it exists already; choose another name")
    if unknown := sorted(set(arrays) - set(_SHAPES)):
        raise InputError(f"{path}: an episode file has no array {unknown[0]}; the names are {', '.join(_SHAPES)}")
    stored: dict[str, Any] = {name: np.asarray(array, order="C") for name, array in arrays.items() if array is not None}
    stored["format_version"] = np.asarray(FORMAT_VERSION)
    _check_arrays(path, stored)
    check_layout(stored["intrinsics"], path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        (np.savez_compressed if compress else np.savez)(file, **stored)


def episode_arrays(episode: Episode, item: int = 0) -> dict[str, np.ndarray]:
    """The unmasked frames of one walk, as its sensors gave them, in the arrays of an episode file."""
    frames = episode[item : item + 1].frames()
    camera = frames.depth_camera
    if not isinstance(camera, PinholeCamera) or episode.kind == "none":
        raise InputError("episode: only walks with a PinholeCamera and an appearance fit an episode file")
    tensors = {
        "depth": frames.depth.float() if frames.has_depth else None,
        "intrinsics": camera.intrinsics,
        "world_from_camera": episode.world_from_camera[item : item + 1].matrix() if episode.has_reference else None,
        "odometry": frames.odom_from_camera.matrix() if frames.has_odometry else None,
        "depth_confidence": frames.depth_confidence,
        "time_s": frames.time_s,
    }
    if (colour := frames.appearance if episode.kind == "rgb" else frames.colour) is not None:
        tensors["rgb"] = (colour.float() * 255).round().clamp(0, 255).to(torch.uint8).movedim(2, -1)
    if episode.kind != "rgb":
        tensors["features"] = frames.appearance.float()
    arrays = {name: value[frames.mask].numpy(force=True) for name, value in tensors.items() if value is not None}
    if (arrays["intrinsics"] == arrays["intrinsics"][:1]).all() and len(arrays["intrinsics"]):
        arrays["intrinsics"] = arrays["intrinsics"][0]
    if "odometry" in arrays and np.array_equal(arrays["odometry"], arrays.get("world_from_camera", [])):
        del arrays["odometry"]
    return arrays | {"up": np.array([0.0, 0.0, 1.0])}
