"""Generated walks, written in the formats that the readers take."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from vin.data import Episode, episode_arrays, write_episode_file
from vin.data.worlds import PictureWalk, fresh_rooms


def room_walk(frames: int, width: int, height: int) -> Episode:
    """About two laps, however long."""
    return fresh_rooms(
        1, 0, PictureWalk(frames, width, height, steps_per_lap=max(frames // 2, 20)), stream="validation"
    )


def write_npz(folder: Path, episode: Episode) -> Path:
    write_episode_file(folder / "walk.npz", episode_arrays(episode))
    return folder / "walk.npz"


def write_frame_folder(folder: Path, episode: Episode, zoom: int = 1) -> Path:
    """As 7-Scenes stores it, with each pixel repeated ``zoom`` times each way."""
    arrays, width, height = episode_arrays(episode), zoom * episode.camera.width, zoom * episode.camera.height
    for frame, pose in enumerate(arrays["world_from_camera"]):
        images = {"color": arrays["rgb"][frame], "depth": (1000 * arrays["depth"][frame]).round().astype(np.uint16)}
        for name, image in images.items():
            enlarged = Image.fromarray(image.repeat(zoom, 0).repeat(zoom, 1))
            enlarged.save(folder / f"frame-{frame:06}.{name}.png", compress_level=1)
        np.savetxt(folder / f"frame-{frame:06}.pose.txt", pose)
    np.savetxt(folder / "camera-intrinsics.txt", episode.frames().camera.resized(width, height).intrinsics[0, 0])
    return folder


def write_tum(folder: Path, episode: Episode) -> Path:
    """The format has no intrinsics, so the reader has to be told them."""
    arrays, times = episode_arrays(episode), np.arange(episode.length) / 10
    for name, images in (("rgb", arrays["rgb"]), ("depth", (5000 * arrays["depth"]).round().astype(np.uint16))):
        (folder / name).mkdir()
        for frame, image in enumerate(images):
            Image.fromarray(image).save(folder / name / f"{frame}.png", compress_level=1)
        (folder / f"{name}.txt").write_text("".join(f"{time} {name}/{frame}.png\n" for frame, time in enumerate(times)))
    poses = arrays["world_from_camera"]
    np.savetxt(
        folder / "groundtruth.txt", np.c_[times, poses[:, :3, 3], Rotation.from_matrix(poses[:, :3, :3]).as_quat()]
    )
    return folder


def write_carmen(folder: Path, episode: Episode) -> Path:
    """The raw log and the corrected one. A log's beams run from the right, and a camera's columns from the left."""
    scans = episode.frames().depth[0, :, 0].flip(-1).numpy().astype(float).round(2)
    for name, poses in (("raw.clf", episode.odom_from_camera), ("corrected.log", episode.world_from_camera)):
        with (folder / name).open("w") as file:
            planar = torch.cat([poses.t[0, :, :2], poses.R[0, :, 1, 2:].atan2(poses.R[0, :, 0, 2:])], 1)
            for time, (scan, pose) in enumerate(zip(scans, planar.tolist(), strict=True)):
                print("FLASER", len(scan), *scan, *pose, *pose, time, "robot", time, file=file)
    return folder
