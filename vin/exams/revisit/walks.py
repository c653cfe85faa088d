"""Walks as a memory gets them: read a few frames at a time, with the exam's sensor faults added."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from vin.data import Episode
from vin.data.draws import Draws
from vin.data.drift import add_depth_noise, add_drift, add_monocular_depth, add_tilt
from vin.data.recordings import Recording

_WHOLE_NUMBERS = 2**27  # a recording with no more than these is decoded once, and kept


@dataclass(frozen=True)
class Faults:
    """What is done to a memory's inputs. The truth that it is marked against never changes.

    Args:
        noise: 0 gives the reference poses. Otherwise a recording's own odometry is used if it has any, and drift of
            this scale if not. None leaves the odometry as it is.
        depth_noise: Relative Gaussian noise.
        monocular: Depth as a monocular network gives it.
        draws: The random numbers, one stream for each walk.
        tilt_noise: Radians a frame about both level axes, added to whichever odometry ``noise`` gives.
        no_odometry: Give no poses at all.
        no_depth: Give no depth.
    """

    noise: float | None = None
    depth_noise: float = 0.0
    monocular: bool = False
    draws: Draws | None = None
    tilt_noise: float = 0.0
    no_odometry: bool = False
    no_depth: bool = False


class Walks:
    """An episode in memory, or a recording on disk, behind one interface."""

    def __init__(self, source: Episode | Recording, device: torch.device | str | None = None) -> None:
        self.source, self.faults = source, Faults()
        self._whole: Episode | None = None
        if isinstance(source, Episode):
            if source.mask is not None and not source.mask.all():
                raise ValueError("episode: it has masked frames; examine walks of different lengths one at a time")
            self.device = torch.device(device or source.depth.device)
            self.name, self.has_odometry, self._whole = "the walk", False, source.to(self.device)
        else:
            source.require("an exam")
            self.device = torch.device(device or "cpu")
            self.name, self.has_odometry = str(source.path), source.has_odometry
            numbers = torch.Size(source.appearance_shape).numel() + torch.Size(source.depth_shape).numel()
            numbers += torch.Size(source.colour_shape or (0,)).numel()
            if len(source) * numbers <= _WHOLE_NUMBERS:
                self._whole = source.read().to(self.device)
        self.is_metric = isinstance(source, Episode) or source.is_metric
        self.world_from_camera = source.world_from_camera.to(self.device, torch.float64)
        self._odometry = source.odom_from_camera.to(self.device, torch.float64)
        self.worlds, self.length = self.world_from_camera.shape

    def set_faults(self, faults: Faults) -> None:
        self.faults = replace(faults, draws=faults.draws or Draws(self.worlds))
        self._odometry = self.source.odom_from_camera.to(self.device, torch.float64)
        if faults.noise == 0 or (faults.noise is not None and not self.has_odometry):
            nothing, poses = self._odometry.t.new_zeros(self.worlds, self.length, 0, 0, 0), self.world_from_camera
            bare = Episode("none", nothing, nothing[:, :, :, 0:0].sum(2), self.source.camera, poses, poses)
            self._odometry = add_drift(bare, faults.noise, self.faults.draws or 0).odom_from_camera
        if faults.tilt_noise:
            self._odometry = add_tilt(self._odometry, faults.tilt_noise, self.faults.draws or 0)

    def clip(self, start: int, stop: int) -> Episode:
        if self._whole is None:
            assert isinstance(self.source, Recording)
            clip = self.source.read(slice(start, stop)).to(self.device)
        else:
            clip = self._whole[:, start:stop]
        clip = replace(
            clip,
            odom_from_camera=self._odometry[:, start:stop],
            has_odometry=clip.has_odometry and not self.faults.no_odometry,
            has_depth=clip.has_depth and not self.faults.no_depth,
        )
        if self.faults.draws is None:
            return clip
        draws = self.faults.draws.part(f"from frame {start}")
        clip = add_monocular_depth(clip, draws) if self.faults.monocular else clip
        return add_depth_noise(clip, self.faults.depth_noise, draws)

    def geometry(self) -> Episode:
        """The whole of the walks, perhaps without the channels of their appearance."""
        if self._whole is not None:
            return self._whole
        assert isinstance(self.source, Recording)
        depth, poses = self.source.read_depth(), self.source.world_from_camera.to(torch.float32)
        nothing = depth.new_zeros(1, self.length, 0, *self.source.appearance_shape[1:])
        return Episode("none", nothing, depth, self.source.camera.to(torch.float32), poses, poses).to(self.device)
