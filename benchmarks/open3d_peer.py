"""A memory beside Open3D on one RGB-D walk, on one thread, in processor time.

    python benchmarks/open3d_peer.py --data walk.npz --parts trusted read tracked no_odometry --out results/open3d

| Part | The memory | Open3D, at 2 cm |
|---|---|---|
| trusted | A frame at the reference poses, with trust_poses | TSDF integration |
| read | A view, after those frames | A ray cast of depth and colour |
| tracked | A frame, with odometry that drifts | A frame of dense SLAM |
| no_odometry | A frame, with no poses | The same |

Open3D runs at its default settings. On small pictures ``--block 8 --truncation 4`` makes it several times faster.
It needs ``pip install 'open3d-cpu==0.20.*'``, and on Debian ``libusb-1.0-0``.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import open3d as o3d
import torch
from torch import Tensor

from vin.data import Episode, ReadOptions, open_recording
from vin.data.drift import add_drift
from vin.data.worlds import PictureWalk, fresh_rooms
from vin.exams.report import Report
from vin.exams.revisit import path_error
from vin.exams.revisit.methods import parse_spec
from vin.exams.revisit.task import evenly_spaced
from vin.memory import Memory, MemoryState, load_memory

PARTS = ("trusted", "read", "tracked", "no_odometry")
VOXEL, NEAREST = 0.02, 0.1  # metres
VIEWS, VOXELS_RESERVED = 16, 2**24


class Timing(NamedTuple):
    ms: float
    positions: Tensor | None = None  # [1, T, 3]


def milliseconds_each(work: Callable[[Any], object], items: Sequence[Any]) -> float:
    start = time.process_time()
    for item in items:
        work(item)
    return 1e3 * (time.process_time() - start) / len(items)


class Open3d:
    """The walk in Open3D's types, made before any clock starts."""

    def __init__(self, walk: Episode, block: int, truncation: float) -> None:
        self.layout = VOXEL, block, VOXELS_RESERVED // block**3
        frames, self.device = walk.frames(), o3d.core.Device("CPU:0")
        self.height, self.width = frames.depth.shape[2:]
        self.intrinsics = [o3d.core.Tensor(x) for x in frames.depth_camera.intrinsics[0].double().numpy()]
        self.extrinsics = [o3d.core.Tensor(x) for x in walk.world_from_camera.inverse().matrix()[0].double().numpy()]
        colour = torch.nn.functional.interpolate(frames.appearance[0], (self.height, self.width), mode="bilinear")
        self.depth, self.colour = (
            [o3d.t.geometry.Image(o3d.core.Tensor(image.contiguous().numpy())) for image in images]
            for images in (frames.depth[0], colour.movedim(1, -1))
        )
        self.range = {"depth_scale": 1.0, "depth_max": float(frames.depth.max()), "trunc_voxel_multiplier": truncation}
        self.grid = o3d.t.geometry.VoxelBlockGrid(
            ("tsdf", "weight", "color"), (o3d.core.float32,) * 3, (1, 1, 3), *self.layout, self.device
        )

    def integrate(self) -> Timing:
        def one(frame: int) -> None:
            depth, camera = self.depth[frame], (self.intrinsics[frame], self.extrinsics[frame])
            blocks = self.grid.compute_unique_block_coordinates(depth, *camera, **self.range)
            self.grid.integrate(blocks, depth, self.colour[frame], *camera, **self.range)

        return Timing(milliseconds_each(one, range(len(self.depth))))

    def ray_cast(self, frames: Sequence[int]) -> Timing:
        """Through every block, as the depth of a view that is asked for is not known."""
        table = self.grid.hashmap()
        blocks = table.key_tensor()[table.active_buf_indices().to(o3d.core.int64)]

        def one(frame: int) -> None:
            view = self.intrinsics[frame], self.extrinsics[frame], self.width, self.height
            self.grid.ray_cast(blocks, *view, ["depth", "color"], depth_min=NEAREST, weight_threshold=1.0, **self.range)

        milliseconds_each(one, frames)  # the first casts enlarge a buffer, and are incomplete
        return Timing(milliseconds_each(one, frames))

    def slam(self) -> Timing:
        slam, poses = o3d.t.pipelines.slam, [np.eye(4)]
        model = slam.Model(*self.layout, o3d.core.Tensor(poses[0]), self.device)
        seen, foreseen = (slam.Frame(self.height, self.width, self.intrinsics[0], self.device) for _ in range(2))

        def one(frame: int) -> None:
            seen.set_data_from_image("depth", self.depth[frame])
            seen.set_data_from_image("color", self.colour[frame])
            if frame:
                motion = np.eye(4)
                with suppress(RuntimeError):  # it has lost track, and its system is singular
                    found = model.track_frame_to_model(seen, foreseen, 1.0, self.range["depth_max"])
                    motion = found.transformation.numpy()
                poses.append(poses[-1] @ motion)
            model.update_frame_pose(frame, o3d.core.Tensor(poses[-1]))
            model.integrate(seen, **self.range)
            model.synthesize_model_frame(foreseen, depth_min=NEAREST, **self.range)

        ms = milliseconds_each(one, range(len(self.depth)))
        return Timing(ms, torch.from_numpy(np.stack(poses)[None, :, :3, 3]))


def stream(memory: Memory, walk: Episode, at_once: int) -> tuple[Timing, MemoryState]:
    """Hand over ``at_once`` frames a call, and take their poses after each."""
    frames, positions, state = walk.frames(), [], None
    memory(frames[:, :2])  # so that no import or lazy table is timed

    def one(start: int) -> None:
        nonlocal state
        step = memory(frames[:, start : start + at_once], None, state)
        positions.append(step.poses.t)
        state = step.state

    starts = range(0, walk.length, at_once)
    ms = milliseconds_each(one, starts) * len(starts) / walk.length
    assert state is not None
    return Timing(ms, torch.cat(positions, 1)), state


def read(memory: Memory, state: MemoryState, walk: Episode, frames: Sequence[int]) -> Timing:
    motions = walk.world_from_camera[:, -1:].inverse() @ walk.world_from_camera
    return Timing(milliseconds_each(lambda frame: memory.predict(state, motions[:, frame]), frames))


@torch.no_grad()
def measure(walk: Episode, options: argparse.Namespace) -> list[dict[str, Any]]:
    spec, peer, views = (
        parse_spec(options.memory),
        Open3d(walk, options.block, options.truncation),
        evenly_spaced(VIEWS, walk.length),
    )
    load = partial(load_memory, spec.source, **spec.overrides)
    exact = replace(walk, odom_from_camera=walk.world_from_camera)
    integrate, slam = cache(peer.integrate), cache(peer.slam)
    trusted = cache(lambda at_once: stream(load(trust_poses=True), exact, at_once))

    def timings(part: str, at_once: int) -> tuple[Timing, Timing]:
        if part == "trusted":
            return Timing(trusted(at_once)[0].ms), integrate()
        if part == "read":
            integrate()
            return read(load(trust_poses=True), trusted(at_once)[1], exact, views), peer.ray_cast(views)
        given = add_drift(exact, options.noise) if part == "tracked" else replace(walk, has_odometry=False)
        return stream(load(), given, at_once)[0], slam()

    def error(timing: Timing) -> float | None:
        return None if timing.positions is None else float(path_error(timing.positions, walk.world_from_camera.t))

    rows = []
    for part in options.parts:
        for at_once in options.at_once[-1:] if part == "read" else options.at_once:
            ours, theirs = timings(part, at_once)
            row = {"part": part, "at_once": None if part == "read" else at_once, "ms": ours.ms, "open3d_ms": theirs.ms}
            rows.append(row | {"ratio": ours.ms / theirs.ms, "path_error": error(ours), "open3d_error": error(theirs)})
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="an RGB-D recording with reference poses; by default a room at 640 x 480")
    parser.add_argument("--memory", default="learned-rgbd", help="as for vin eval (learned-rgbd)")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--frames", type=int, help="use only the first so many")
    parser.add_argument("--at_once", type=int, nargs="+", default=[1, 64], help="frames a call, for the memory (1 64)")
    parser.add_argument("--noise", type=float, default=2.0, help="of the odometry that 'tracked' is given (2)")
    parser.add_argument("--block", type=int, default=16, help="voxels a side of Open3D's blocks (its default, 16)")
    parser.add_argument("--truncation", type=float, default=8.0, help="of its TSDF, in voxels (its default, 8)")
    parser.add_argument("--max_width", type=int, default=160, help="wider pictures are reduced to this (160)")
    parser.add_argument("--out", default="results/open3d")
    options = parser.parse_args(argv)
    report = Report(options.out, vars(options))
    torch.set_num_threads(1)
    o3d.utility.set_max_threads(1)
    o3d.utility.set_verbosity_level(o3d.utility.VerbosityLevel.Error)
    if options.data:
        recording = open_recording(options.data, ReadOptions(max_width=options.max_width))
        recording.require("this benchmark", depth=True)
        walk = recording.read(slice(options.frames))
    else:
        walk = fresh_rooms(1, 0, PictureWalk(options.frames or 64, 640, 480))
    size = " x ".join(map(str, walk.depth.shape[:1:-1]))
    title = f"{options.memory} beside Open3D {o3d.__version__}: {walk.length} frames of {size}; errors in metres"
    columns = "part", "at_once", "ms", "open3d_ms", "ratio", "path_error", "open3d_error"
    report.finish(measure(walk, options), columns, title)


if __name__ == "__main__":
    main()
