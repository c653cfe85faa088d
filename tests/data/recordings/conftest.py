import json

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from vin.data.recordings import ReadOptions, open_recording


class Walk:
    """A camera that turns and moves in a box room, whose colour is a smooth function of position."""

    intrinsics = (30.0, 28.0, 15.0, 12.0)

    def __init__(self, frames=10, pace=1):
        step = pace * np.arange(frames)
        angles = np.stack([0.3 + 0.17 * step, 0 * step, -1.9 + 0.1 * np.sin(step)], 1)
        self.poses = np.tile(np.eye(4), (frames, 1, 1))
        self.poses[:, :3, :3] = Rotation.from_euler("ZYX", angles).as_matrix()
        self.poses[:, :3, 3] = np.stack([1.2 - 0.2 * step, 0.8 * np.cos(step / 3), 0.3 + 0.03 * step], 1)
        self.times = 1.3e9 + step / 4
        self.matrix = self.as_matrix(*self.intrinsics)
        self.rgb, self.depth = self.render(self.intrinsics, 32, 24)

    @staticmethod
    def as_matrix(fx, fy, cx, cy):
        return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])

    def render(self, intrinsics, width, height, unbend=None, poses=None):
        """``unbend`` takes a pixel's normalised coordinates ``[N, 2]`` to those of its ray."""
        fx, fy, cx, cy = intrinsics
        pixels = (np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1) - [cx, cy]) / [fx, fy]
        pixels = pixels if unbend is None else unbend(pixels.reshape(-1, 2)).reshape(pixels.shape)
        poses = self.poses if poses is None else poses
        rays = np.einsum("tij,hwj->thwi", poses[:, :3, :3], np.dstack([pixels, np.ones((height, width))]))
        origins = poses[:, None, None, :3, 3]
        depth = ((np.sign(rays) * [3, 2.5, 1.3] - origins) / rays).min(-1)
        return self.paint(origins + depth[..., None] * rays).astype(np.uint8), depth.astype(np.float32)

    @staticmethod
    def paint(points):
        return 128 + 35 * points

    def papered(self):
        """The same walk in larger pictures, between walls with a pattern."""
        self.paint = lambda points: (
            128 + 100 * np.sin(points @ [[4, 1, 3], [2, 4, -3], [3, -2, 2]] + np.sin(3 * points))
        )
        self.intrinsics = (60.0, 56.0, 30.5, 24.5)
        self.matrix, (self.rgb, self.depth) = self.as_matrix(*self.intrinsics), self.render(self.intrinsics, 64, 48)
        return self

    def arrays(self, **changes):
        arrays = {"rgb": self.rgb, "depth": self.depth, "intrinsics": self.matrix, "world_from_camera": self.poses}
        return {name: array for name, array in (arrays | changes).items() if array is not None}

    def save_npz(self, path, **changes):
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(path, **self.arrays(**changes))
        return path

    def track(self):
        return np.c_[self.times, self.poses[:, :3, 3], Rotation.from_matrix(self.poses[:, :3, :3]).as_quat()]

    def save_tum(self, folder, units=5000):
        for name, images in (("rgb", self.rgb), ("depth", (self.depth * units).round().astype(np.uint16))):
            (folder / name).mkdir(parents=True)
            for frame, image in enumerate(images):
                Image.fromarray(image).save(folder / name / f"{frame}.png")
            rows = [f"{time:.6f} {name}/{frame}.png\n" for frame, time in enumerate(self.times)]
            (folder / f"{name}.txt").write_text("".join(rows))
        np.savetxt(folder / "groundtruth.txt", self.track(), "%.6f")
        return folder

    def save_frames(self, folder, names=("frame-{:06}.color.png", "frame-{:06}.depth.png", "frame-{:06}.pose.txt")):
        for frame, pose in enumerate(self.poses):
            paths = [folder / name.format(frame * 5) for name in names]
            for path in paths:
                path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(self.rgb[frame]).save(paths[0])
            Image.fromarray((self.depth[frame] * 1000).round().astype(np.uint16)).save(paths[1])
            np.savetxt(paths[2], pose, "%.6f")
        np.savetxt(folder / "camera-intrinsics.txt", self.matrix, "%.3f")
        return folder

    def save_pictures(self, folder, names, images=None):
        folder.mkdir(parents=True, exist_ok=True)
        for name, image in zip(names, self.rgb if images is None else images, strict=True):
            Image.fromarray(image).save(folder / name)

    def transforms(self, folder, depth=False):
        """Saves the pictures, and returns what nerfstudio's transforms.json would hold."""
        names, (fx, fy, cx, cy) = [f"frame_{frame + 5}.png" for frame in range(len(self.poses))], self.intrinsics
        self.save_pictures(folder / "images", names)
        frames = [
            {"file_path": f"images/{name}", "transform_matrix": (pose * [1, -1, -1, 1]).tolist()}
            for name, pose in zip(names, self.poses, strict=True)
        ]
        if depth:
            self.save_pictures(folder / "depth", names, (self.depth * 1000).round().astype(np.uint16))
            frames = [frame | {"depth_file_path": f"depth/{name}"} for frame, name in zip(frames, names, strict=True)]
        height, width = self.rgb.shape[1:3]
        return {"fl_x": fx, "fl_y": fy, "cx": cx + 0.5, "cy": cy + 0.5, "w": width, "h": height, "frames": frames[::-1]}

    def save_transforms(self, folder, content=None):
        (folder / "transforms.json").write_text(json.dumps(content or self.transforms(folder), indent=1))
        return folder

    def save_colmap(self, folder, model="PINHOLE", distortion=()):
        """A text model, in an order of its own."""
        names, (fx, fy, cx, cy) = [f"{frame + 5}.png" for frame in range(len(self.poses))], self.intrinsics
        self.save_pictures(folder / "images", names)
        inverse, sparse = np.linalg.inv(self.poses), folder / "sparse/0"
        rows = np.c_[np.roll(Rotation.from_matrix(inverse[:, :3, :3]).as_quat(), 1, 1), inverse[:, :3, 3]]
        lines = [f"{99 - frame} {' '.join(map(str, rows[frame]))} 1 {name}\n\n" for frame, name in enumerate(names)]
        camera = [1, model, *self.rgb.shape[2:0:-1], fx, fy, cx + 0.5, cy + 0.5, *distortion]
        sparse.mkdir(parents=True)
        for name, text in (
            ("cameras", " ".join(map(str, camera)) + "\n"),
            ("images", "".join(lines)),
            ("points3D", ""),
        ):
            (sparse / f"{name}.txt").write_text(text)
        return folder

    def save_realestate(self, folder, frames="0a1b"):
        stamps, (fx, fy, cx, cy) = 45_000_000 + 33_367 * np.arange(len(self.poses)), self.intrinsics
        self.save_pictures(folder / frames, [f"{stamp}.png" for stamp in stamps])
        view = np.array([fx, fy, cx + 0.5, cy + 0.5]) / np.tile(self.rgb.shape[2:0:-1], 2)
        rows = [
            [stamp, *view, 0.0, 0.0, *np.linalg.inv(pose)[:3].ravel()]
            for stamp, pose in zip(stamps, self.poses, strict=True)
        ]
        lines = ["https://www.youtube.com/watch?v=0123456789a", *(" ".join(map(str, row)) for row in rows)]
        (folder / "0a1b.txt").write_text("\n".join(lines) + "\n")
        return folder / "0a1b.txt"

    def save_arkit(self, folder):
        times = 99 + np.arange(len(self.poses)) / 4
        names, inverse = [f"4077_{time:.3f}.png" for time in times], np.linalg.inv(self.poses)
        self.save_pictures(folder / "lowres_wide", names)
        self.save_pictures(folder / "lowres_depth", names, (self.depth * 1000).round().astype(np.uint16))
        (folder / "lowres_wide_intrinsics").mkdir()
        for time in times:
            row = [*self.rgb.shape[2:0:-1], *self.intrinsics]
            (folder / f"lowres_wide_intrinsics/4077_{time + 0.001:.3f}.pincam").write_text(" ".join(map(str, row)))
        track = np.c_[times, Rotation.from_matrix(inverse[:, :3, :3]).as_rotvec(), inverse[:, :3, 3]]
        np.savetxt(folder / "lowres_wide.traj", track, "%.8f")
        return folder

    def assert_is_undistorted(self, recording):
        """The pictures are what the recording's pinhole camera would have taken."""
        episode = recording.read()
        (fx, _, cx), (_, fy, cy), _ = episode.camera.intrinsics[0, 0].tolist()
        rgb, depth = self.render((fx, fy, cx, cy), *recording.depth_shape[::-1])
        assert np.abs(episode.appearance[0].movedim(1, -1).numpy() - rgb / 255).mean() < 0.012
        assert not recording.has_depth or np.quantile(np.abs(episode.depth[0].numpy() - depth), 0.9) < 0.01

    def open_tum(self, folder, **options):
        return open_recording(folder, ReadOptions(intrinsics=self.intrinsics, **options))

    def assert_is(self, recording, frames=slice(None), colour_error=1e-6):
        episode, poses = recording.read(), self.poses[frames].copy()
        poses[:, :3, 3] -= poses[0, :3, 3].copy()
        for found, expected, error in (
            (episode.appearance.movedim(2, -1), self.rgb[frames] / 255, colour_error),
            (episode.depth, self.depth[frames] * recording.has_depth, 6e-4),
            (episode.world_from_camera.matrix(), poses, 1e-4),
            (episode.camera.intrinsics[:, 0], self.matrix, 1e-5),
        ):
            torch.testing.assert_close(found[0], torch.tensor(expected).float(), atol=error, rtol=0)


class Drive:
    """A laser on a robot in a 10 m by 6 m hall. Beams run anticlockwise from the right."""

    def __init__(self, beams=180, scans=12):
        step = np.arange(scans)
        self.true = np.stack([-2 + 0.3 * step, np.sin(step / 3), 0.2 * step], 1)
        self.odometry = self.true + 0.01 * step[:, None] + [5, 7, 0]
        self.bearings = np.radians(np.arange(beams) * 180 / (beams - beams % 2) - 90)

    def ranges(self):
        angle = self.true[:, 2:] + self.bearings + 1e-9
        rays = np.stack([np.cos(angle), np.sin(angle)], -1)
        return ((np.sign(rays) * [5, 3] - self.true[:, None, :2]) / rays).min(-1).round(3)

    def lines(self, poses, ranges=None):
        return [
            " ".join(map(str, ["FLASER", len(scan), *scan, *pose, *pose, 100.0 - row, "host", row]))
            for row, (scan, pose) in enumerate(zip(self.ranges() if ranges is None else ranges, poses, strict=True))
        ]

    @staticmethod
    def save(path, lines):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("# CARMEN\nODOM 0 0 0 0 0 0 1 host 1\n" + "\n".join(lines) + "\n")
        return path

    def assert_on_the_walls(self, recording):
        episode = recording.read(dtype=torch.float64)
        world_from_camera = recording.recorded_from_world @ episode.world_from_camera
        points = world_from_camera[:, :, None, None].transform(episode.camera.unproject(episode.depth))
        assert ((points[..., :2].abs() - torch.tensor([5, 3])).amax(-1).abs() < 2e-3).all()


@pytest.fixture
def walk():
    return Walk()


@pytest.fixture
def drive(request):
    return Drive(getattr(request, "param", 180))
