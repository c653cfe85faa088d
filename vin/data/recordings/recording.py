"""An opened recording: its poses are in memory, and its images stay on disk until they are read."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vin.data.episode import Episode
from vin.data.recordings.options import MAX_READ_BYTES, ReadOptions
from vin.data.recordings.poses import is_known, levelled, made_rigid
from vin.data.recordings.rectifier import Rectifier
from vin.data.recordings.source import Source
from vin.data.recordings.upright import find_up
from vin.errors import InputError
from vin.geometry import PoseTW

_BLOCK_NUMBERS = 8_000_000  # decoded at a time, which bounds a read's working memory

FrameIndex = slice | Sequence[int] | np.ndarray | Tensor


class Recording:
    """One walk, in a z-up frame whose origin is its first camera. It can be sent to a loader's workers.

    Attributes:
        kind: "rgb", "latent", or "none" for a laser log.
        appearance_shape: ``(C, H, W)`` of the frames that are read.
        colour_shape: ``(3, H'', W'')`` of the colour beside latents, else None.
        depth_shape: ``(H', W')``. Unless ``has_depth``, depth is read as zeros.
        camera: On the depth's grid, with intrinsics ``[1, T, 3, 3]``.
        world_from_camera: The reference poses ``[1, T]``, float64. Unless ``has_poses``, identities.
        odom_from_camera: The recorded odometry if ``has_odometry``, else the reference poses.
        has_reference: ``[T]``; false where a reference pose is unknown, or only dead reckoning.
        is_metric: False where lengths are in a unit that is not known, as after structure from motion.
        time_s: ``[1, T]``, float64, from ``start_time_s``; None if the recording has no clock.
        recorded_from_world: Takes points, once divided by ``scale``, back to the recording's own coordinates.
        scale: What the recorded positions were multiplied by, to suit the depth. It is 1 in metric formats.
        source: The recording as its format states it, in which the frames have the numbers ``rows`` ``[T]``.
        dropped: How many frames were left out, by cause.
    """

    def __init__(self, path: Path, source: Source, options: ReadOptions, scale: float = 1.0) -> None:
        self.path, self.kind, self.notes, self.source, self.scale = path, source.kind, source.notes, source, scale
        recorded = [poses for poses in (source.world_from_camera, source.odom_from_camera) if poses is not None]
        self.has_depth, self.has_poses = source.depth is not None, bool(recorded)
        self.has_odometry, self.is_metric = source.odom_from_camera is not None, source.is_metric or self.has_depth

        has_pose = np.all([np.ones(len(source), dtype=bool), *map(is_known, recorded)], 0)
        is_usable = has_pose if source.time_s is None else has_pose & (np.abs(source.time_s) < 1e20)
        rows = self.rows = np.flatnonzero(is_usable)
        causes = {"without a pose": int((~has_pose).sum()), "without a time": int(has_pose.sum()) - len(rows)}
        self.dropped = dict(Counter(source.dropped) + Counter(causes))
        if not len(rows):
            raise InputError(f"{self.summary()}; a recording needs frames with finite poses and times")

        self._level(recorded, source.up if options.up is None else np.array(options.up, dtype=np.float64))
        has_reference = is_usable if source.has_reference is None else source.has_reference
        self.has_reference = torch.from_numpy(has_reference[rows] & (source.world_from_camera is not None))
        self.start_time_s = 0.0 if source.time_s is None else float(source.time_s[rows[0]])
        self.time_s = None if source.time_s is None else torch.from_numpy(source.time_s[rows] - self.start_time_s)[None]

        self._check = options.check
        images = self._images = Rectifier(path, source, options)
        self.camera = images.camera[torch.from_numpy(rows)][None]
        self.depth_scale, self.depth_shape = images.depth_scale, images.depth_shape
        colour = images.colour_shape and (3, *images.colour_shape)
        self.colour_shape = colour if self.kind == "latent" else None
        self.appearance_shape = (
            (colour or (0, *self.depth_shape)) if source.features is None else source.features.shape[1:]
        )

    def _level(self, recorded: list[np.ndarray], up: np.ndarray | None) -> None:
        if not recorded:
            self.world_from_camera = self.odom_from_camera = PoseTW.identity(1, len(self), dtype=torch.float64)
            self.recorded_from_world = PoseTW.identity(dtype=torch.float64)
            return
        names = ["pose", "odometry"] if self.source.world_from_camera is not None else ["odometry"]
        rigid = [
            made_rigid(poses[self.rows], f"{self.path}: the {name}", self.rows)
            for poses, name in zip(recorded, names, strict=False)
        ]
        if up is None:
            up = find_up(rigid[0])
            if up[2] != 1:
                self.notes += (f"up is taken to be [{', '.join(f'{x:.3g}' for x in up)}], as the cameras were held",)
        (world, frame), (odometry, _) = (levelled(poses, up, self.path) for poses in (rigid[0], rigid[-1]))
        for poses in (world, odometry):
            poses[:, :3, 3] *= self.scale
        self.world_from_camera, self.odom_from_camera, self.recorded_from_world = (
            PoseTW.from_matrix(torch.from_numpy(poses)) for poses in (world[None], odometry[None], frame)
        )

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Recording({self.summary()})"

    def summary(self) -> str:
        """One line: how many frames were kept and dropped, and what the reader chose."""
        causes = ", ".join(f"{count} {cause}" for cause, count in self.dropped.items())
        dropped = [f"dropped {sum(self.dropped.values())} ({causes})"] if causes else []
        return "; ".join([f"{self.path}: {len(self)} frames", *dropped, *self.notes])

    def require(self, purpose: str, depth: bool = False) -> None:
        """Refuse a recording that lacks the reference poses, or the ``depth``, that ``purpose`` needs."""
        if not self.has_reference.any():
            raise InputError(f"{self.path}: it has no reference poses, and {purpose} needs them; 'vin map' does not")
        if depth and not self.has_depth:
            raise InputError(
                f"{self.path}: it has no depth, and {purpose} needs it; 'vin eval recall' and 'vin map' do not"
            )

    def read(self, frames: FrameIndex = slice(None), dtype: torch.dtype = torch.float32) -> Episode:
        """The given frames, by default all, as an episode with a batch of one."""
        index, geometry = self._index(frames), torch.promote_types(dtype, torch.float32)
        shapes = {"appearance": self.appearance_shape, "depth": self.depth_shape}
        shapes |= {"colour": self.colour_shape} if self.colour_shape else {}
        shapes |= {} if self.source.depth_confidence is None else {"depth_confidence": self.depth_shape}
        self._check_fits(len(index), sum(map(math.prod, shapes.values())) * dtype.itemsize)
        images = {
            name: torch.empty(1, len(index), *shape, dtype=geometry if name == "depth" else dtype)
            for name, shape in shapes.items()
        }
        for places, rows in self._blocks(index):
            for name, block in self._decode(rows):
                images[name][0, places] = torch.from_numpy(block).to(images[name].dtype)
        return Episode(
            self.kind,
            camera=self.camera[:, index].to(geometry),
            world_from_camera=self.world_from_camera[:, index].to(geometry),
            odom_from_camera=self.odom_from_camera[:, index].to(geometry),
            time_s=None if self.time_s is None else self.time_s[:, index],
            has_depth=self.has_depth,
            has_odometry=self.has_poses,
            has_reference=bool(self.has_reference.any()),
            check=self._check,
            **images,
        )

    def read_depth(self, frames: FrameIndex = slice(None), dtype: torch.dtype = torch.float32) -> Tensor:
        """The depth alone, ``[1, T, H', W']``, which is enough to find revisits."""
        index = self._index(frames)
        self._check_fits(len(index), math.prod(self.depth_shape) * dtype.itemsize)
        depth = torch.empty(len(index), *self.depth_shape, dtype=dtype)
        for places, rows in self._blocks(index):
            depth[places] = torch.from_numpy(self._images.depth(rows)[0]).to(dtype)
        return depth[None]

    def _decode(self, rows: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        depth, places = self._images.depth(rows)
        yield "depth", depth
        if self.source.colour is not None:
            yield "appearance" if self.kind == "rgb" else "colour", self._images.colour(rows, places)
        if self.source.features is not None:
            yield "appearance", self._images.features(rows)
        if self.source.depth_confidence is not None:
            yield "depth_confidence", self._images.confidence(rows)

    def _index(self, frames: FrameIndex) -> Tensor:
        if not isinstance(frames, slice):
            frames = torch.as_tensor(frames, dtype=None if len(frames) else torch.long, device="cpu")
        return torch.arange(len(self))[frames]

    def _check_fits(self, count: int, frame_bytes: int) -> None:
        if count * frame_bytes > MAX_READ_BYTES:
            raise InputError(
                f"{self.path}: {count} frames would take {count * frame_bytes / 2**30:.1f} GiB, past the limit of "
                f"{MAX_READ_BYTES // 2**30} GiB for one read; set --max_width, or read fewer frames at a time"
            )

    def _blocks(self, index: Tensor) -> Iterator[tuple[Tensor, np.ndarray]]:
        """Places in the result and their rows in the source, in file order."""
        stacks = self.source.colour, self.source.features, self.source.depth
        stored = sum(math.prod(stack.shape[1:]) for stack in stacks if stack is not None)
        for places in index.argsort().split(max(1, _BLOCK_NUMBERS // stored)) if len(index) else ():
            yield places, self.rows[index[places].numpy()]
