"""COLMAP's sparse models, text or binary, through pycolmap."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vin.data.recordings.colmap_framing import check_framing
from vin.data.recordings.images import DELETED, ImageFiles, image_size, natural_order, still_there
from vin.data.recordings.intrinsics import check_shape_of_pictures, from_fractions, stated_cameras
from vin.data.recordings.options import ReadOptions, check_limits
from vin.data.recordings.poses import inverted
from vin.data.recordings.source import Source
from vin.errors import InputError

_SPARSE_FOLDERS = ("sparse", "colmap/sparse", "colmap_sparse", "colmap_text")
_PICTURE_FOLDERS = ("images", "input", "images_2", "images_4", "images_8", "frames", "rgb", "")


def _pictures_list(folder: Path) -> Path | None:
    lists = (folder / f"images.{suffix}" for suffix in ("bin", "txt") if (folder / f"cameras.{suffix}").is_file())
    return next(filter(Path.is_file, lists), None)


def colmap_models(folder: Path) -> list[Path]:
    """The models of a project, the largest first, or the folder itself if it is one."""
    places = [folder, *(folder / name for name in _SPARSE_FOLDERS)]
    places += [part for place in places[1 - (folder.name == "sparse") :] for part in sorted(place.glob("[0-9]*"))]
    lists = [path for place in places if (path := _pictures_list(place))]
    return [path.parent for path in sorted(lists, key=lambda path: (path.suffix, -path.stat().st_size))]


@dataclass(frozen=True)
class _ColmapLens:
    model: str
    parameters: tuple[float, ...]

    def __call__(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        import pycolmap

        camera = pycolmap.Camera(model=self.model, width=1, height=1, params=self.parameters)
        pixels = camera.img_from_cam(np.stack([x, y, np.ones_like(x)], -1).reshape(-1, 3)).reshape(*x.shape, 2)
        return (
            (pixels[..., 0] - camera.principal_point_x) / camera.focal_length_x,
            (pixels[..., 1] - camera.principal_point_y) / camera.focal_length_y,
        )


def _without_points(model: Path, copy: Path) -> Path:
    """COLMAP takes every second line of images.txt for points, and silently loses a picture where one is left out."""
    for name in ("cameras.txt", "rigs.txt", "frames.txt"):
        if (model / name).is_file():
            (copy / name).write_text((model / name).read_text("utf-8-sig"), "utf-8")
    with (model / "images.txt").open(encoding="utf-8-sig") as lines:
        # A line of points ends in a point's number, and a picture's in its name.
        filled = (line for line in map(str.strip, lines) if line and not line.startswith("#"))
        pictures = [line for line in filled if not line.rsplit(maxsplit=1)[-1].lstrip("-").isdecimal()]
    (copy / "images.txt").write_text("".join(f"{line}\n\n" for line in pictures), "utf-8")
    (copy / "points3D.txt").touch()
    return copy


def _read_model(folder: Path) -> Any:
    try:
        import pycolmap
    except ImportError as error:
        raise InputError(f"{folder}: a COLMAP model is read by pycolmap; pip install 'vin-memory[colmap]'") from error
    is_binary = (folder / "images.bin").is_file() and (folder / "cameras.bin").is_file()
    if is_binary:
        check_framing(folder)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return pycolmap.Reconstruction(folder if is_binary else _without_points(folder, Path(scratch)))
    except Exception as error:  # a damaged model can raise nearly anything
        reason = " ".join(str(error).rpartition("] ")[2].split())[:150]
        raise InputError(
            f"{folder}: COLMAP cannot read it ({reason}); a model needs whole cameras, images and points3D files"
        ) from error


def _picture_folders(model: Path) -> Iterator[Path]:
    for project in (model.absolute(), *model.resolve().parents[:3]):
        yield from (project / name for name in _PICTURE_FOLDERS if (project / name).is_dir())


def _find_pictures(model: Path, names: list[str], size: tuple[int, int]) -> Path:
    """The nearest folder that holds them, at the camera's own size if any does: the others may be undistorted."""
    samples = [
        next(filter(os.path.isfile, (folder / name for name in names)), None) for folder in _picture_folders(model)
    ]
    found = [(folder, sample) for folder, sample in zip(_picture_folders(model), samples, strict=True) if sample]
    if not found:
        raise InputError(
            f"{model}: its pictures, such as {names[0]!r}, are not beside it; put them in a folder named images, "
            "next to the one named sparse"
        )
    near = [(folder, sample) for folder, sample in found if folder.parent == found[0][0].parent]
    return next((folder for folder, sample in near if image_size(sample) == size), near[0][0])


def open_colmap(folder: Path, options: ReadOptions) -> Source:
    chosen, *others = colmap_models(folder)
    model = _read_model(chosen)
    try:
        posed = [image for image in model.images.values() if image.has_pose]
        images = sorted(posed, key=lambda image: natural_order(image.name))
    except UnicodeDecodeError as error:
        raise InputError(f"{chosen}: a picture's name is not UTF-8; rename it") from error
    check_limits(chosen, [len(images)])
    names = [image.name.replace("\\", "/") for image in images]
    pictures = _find_pictures(chosen, names, (images[0].camera.width, images[0].camera.height))
    kept = still_there([pictures / name for name in names])
    paths, cameras = [pictures / names[row] for row in kept], [images[row].camera for row in kept]
    if odd := [camera for camera in cameras if not camera.is_perspective() or min(camera.width, camera.height) < 1]:
        raise InputError(
            f"{chosen}: it has a {odd[0].model_name} camera of {odd[0].width} x {odd[0].height}; "
            "vin reads perspective and fisheye pictures"
        )
    sizes = [(camera.width, camera.height) for camera in cameras]
    check_shape_of_pictures(paths, sizes)
    colour = ImageFiles(paths, "colour", stretch=True)

    # COLMAP counts pixels from the image's corner, as fractions do.
    views = np.array([camera.calibration_matrix()[[0, 1, 0, 1], [0, 1, 2, 2]] for camera in cameras]) / np.tile(
        sizes, 2
    )
    return Source(
        camera=stated_cameras(options, [colour.size], len(kept), chosen) or from_fractions(views, colour.size, chosen),
        colour=colour,
        world_from_camera=inverted(np.array([images[row].cam_from_world().matrix() for row in kept])),
        is_metric=False,
        states_size=True,
        lenses=[None if x.is_undistorted() else _ColmapLens(x.model_name, tuple(x.params)) for x in cameras],
        dropped={DELETED: len(images) - len(kept), "without a pose": model.num_images() - len(images)},
        notes=(f"of its {len(others) + 1} models, {chosen} is read",) if others else (),
    )
