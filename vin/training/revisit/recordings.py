"""Batches of clips from recordings whose images stay on disk."""

from __future__ import annotations

import math
import zlib
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vin.data.episode import Episode
from vin.data.recordings import ReadOptions, Recording, open_recording, open_recordings
from vin.errors import InputError
from vin.exams.revisit.laser import LaserTask
from vin.exams.revisit.pictures import PictureTask
from vin.exams.revisit.task import Task
from vin.geometry import PinholeCamera, PoseTW
from vin.training.config import build
from vin.training.revisit.augment import reshape_clip
from vin.training.revisit.clips import choose_clip
from vin.training.revisit.settings import Recordings

_LEAST_FRAMES = 4
_IMAGES = "appearance", "depth", "depth_confidence", "colour"
_WIDEST = 16 / 9  # frames are decoded wide enough for a crop of the full height, up to this aspect


class ClipSampler:
    """Splits the recordings of ``source`` and draws clips from those that train. A batch depends on its seed alone.

    Attributes:
        training: The recordings that clips come from.
        validation: Those held out. Fewer than three recordings all train, and then this is empty.
    """

    def __init__(self, name: str, source: Recordings) -> None:
        self.source = source
        width = math.ceil(max(source.size[0], source.size[1] * _WIDEST) * source.augment.zoom)
        self.options = build(ReadOptions, {"max_width": width} | source.read, f"data.{name}.read")
        self.exam_options = replace(self.options, max_width=source.size[0])
        found = self._open(source.path)
        self.validation = self._open(source.validation_path) or _held_out(found, source.validation_share)
        held = {recording.path.resolve() for recording in self.validation}
        self.training = [recording for recording in found if recording.path.resolve() not in held]
        if not self.training:
            raise InputError(f"data.{name}: every recording is in validation_path, so none is left to train on")
        for recording in self.training:
            if len(recording) < _LEAST_FRAMES:
                raise InputError(f"{recording.path}: it has {len(recording)} frames; training needs {_LEAST_FRAMES}")
        for recording in (*self.training, *self.validation):
            recording.require("training", depth=True)
            if _contents(recording) != _contents(found[0]):
                raise InputError(
                    f"{recording.path}: it holds {_contents(recording)}, and {found[0].path} holds "
                    f"{_contents(found[0])}; one memory takes one kind, so keep them in separate folders"
                )
        self._cache: OrderedDict[tuple[int, int], dict[str, Tensor]] = OrderedDict()
        self._cached_bytes = 0

    def draw(self, count: int, seed: int) -> tuple[Episode, Tensor]:
        """``count`` clips, padded at the end, and ``[count]`` whether each has odometry of its own."""
        rng = np.random.default_rng(seed)
        lengths = np.array([len(recording) for recording in self.training], dtype=float)
        first = self.training[rng.choice(len(lengths), p=lengths / lengths.sum())]
        lengths *= [_grid(recording) == _grid(first) for recording in self.training]  # a batch has one grid
        chosen = rng.choice(len(lengths), count, p=lengths / lengths.sum()).tolist()
        poses = [self.training[which].world_from_camera[0].matrix().numpy() for which in chosen]
        frames = [choose_clip(pose, self.source, rng) for pose in poses]
        longest = max(map(len, frames))
        clips = [
            reshape_clip(self._clip(which, index, longest), self.source.size, self.source.augment, rng)
            for which, index in zip(chosen, frames, strict=True)
        ]
        return _joined(clips), torch.tensor([self.training[which].has_odometry for which in chosen])

    @property
    def examined(self) -> list[Recording]:
        return self.validation or self.training

    def open_examined(self, number: int) -> Recording:
        """One of the `examined` recordings, as ``vin eval`` reads it at the width of a clip."""
        return open_recording(self.examined[number].path, self.exam_options)

    def task(self, number: int, device: torch.device | str) -> Task:
        """The exam on one of the `examined` recordings, with the odometry as recorded."""
        recording = self.open_examined(number)
        if recording.kind == "none":
            return LaserTask(recording)
        every = math.ceil(len(recording) / self.source.validation_frames)
        task = PictureTask(recording.read(slice(None, None, every)), device=device)
        task.walks.name = str(recording.path)
        task.prepare()
        return task

    def _open(self, paths: str | list[str] | None) -> list[Recording]:
        listed = [paths] if isinstance(paths, str) else paths or []
        opened = (recording for path in listed for recording in open_recordings(path, self.options))
        return list({recording.path.resolve(): recording for recording in opened}.values())

    def _clip(self, which: int, frames: np.ndarray, length: int) -> Episode:
        recording, index = self.training[which], torch.from_numpy(np.pad(frames, (0, length - len(frames)), "edge"))
        read = self._images(which, index)
        images: dict[str, Any] = {name: torch.stack([frame[name] for frame in read])[None] for name in read[0]}
        time_s = recording.time_s
        if time_s is not None:  # time runs forward, whichever way the clip does
            time_s = time_s[:, index].diff(prepend=time_s[:, index[:1]]).abs().cumsum(1)
        return Episode(
            recording.kind,
            camera=recording.camera[:, index].to(torch.float32),
            world_from_camera=_from_origin(recording.world_from_camera[:, index]),
            odom_from_camera=_from_origin(recording.odom_from_camera[:, index]),
            mask=(torch.arange(length) < len(frames))[None],
            time_s=time_s,
            **images,
        )

    def _images(self, which: int, frames: Tensor) -> list[dict[str, Any]]:
        """Each frame's images by name, through a cache that drops the least recently used."""
        keys = [(which, frame) for frame in frames.tolist()]
        missing = sorted({key for key in keys if key not in self._cache})
        if missing:
            read = self.training[which].read([frame for _, frame in missing])
            parts = {name: part[0] for name in _IMAGES if (part := getattr(read, name)) is not None}
            for place, key in enumerate(missing):
                self._cache[key] = {name: part[place].clone() for name, part in parts.items()}
                self._cached_bytes += sum(image.nbytes for image in self._cache[key].values())
        images = [self._cache[key] for key in keys]
        for key in keys:
            self._cache.move_to_end(key)
        while self._cache and self._cached_bytes > self.source.cache_mb * 2**20:
            self._cached_bytes -= sum(image.nbytes for image in self._cache.popitem(last=False)[1].values())
        return images


def _held_out(recordings: list[Recording], share: float) -> list[Recording]:
    """Chosen by name and not by seed, so that runs on one folder can be compared."""
    if len(recordings) < 3 or not share:
        return []
    count = min(max(round(share * len(recordings)), 1), len(recordings) - 1)
    return sorted(recordings, key=lambda recording: zlib.crc32(recording.path.name.encode(errors="replace")))[:count]


def _contents(recording: Recording) -> str:
    return f"{recording.appearance_shape[0]} channels ({recording.kind})"


def _grid(recording: Recording) -> object:
    """What resizing cannot make equal."""
    if isinstance(recording.camera, PinholeCamera):
        return recording.appearance_shape if recording.kind == "latent" else None
    return recording.camera


def _from_origin(poses: PoseTW) -> PoseTW:
    """In single precision, about the clip's first camera: a long recording strays too far for that."""
    return PoseTW.from_Rt(poses.R, poses.t - poses.t[:, :1]).to(torch.float32)


def _joined(clips: Sequence[Episode]) -> Episode:
    camera = clips[0].camera
    if isinstance(camera, PinholeCamera):
        camera = replace(camera, intrinsics=torch.cat([vars(clip.camera)["intrinsics"] for clip in clips]))
    confidence = [torch.ones_like(c.depth) if c.depth_confidence is None else c.depth_confidence for c in clips]
    clocks = [clip.time_s for clip in clips if clip.time_s is not None]
    colours = [clip.colour for clip in clips if clip.colour is not None]
    return Episode(
        clips[0].kind,
        torch.cat([clip.appearance for clip in clips]),
        torch.cat([clip.depth for clip in clips]),
        camera,
        PoseTW.cat([clip.world_from_camera for clip in clips]),
        PoseTW.cat([clip.odom_from_camera for clip in clips]),
        mask=torch.cat([clip.mask for clip in clips if clip.mask is not None]),
        depth_confidence=torch.cat(confidence) if any(clip.depth_confidence is not None for clip in clips) else None,
        time_s=torch.cat(clocks) if len(clocks) == len(clips) else None,
        colour=torch.cat(colours) if len(colours) == len(clips) else None,
        check=False,  # the readers have looked, and a crop may leave out the principal point
    )
