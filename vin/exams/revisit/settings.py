"""The options of the revisit exam."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from vin.data.draws import Stream
from vin.data.recordings import ReadSettings
from vin.data.worlds.yard import Scene


@dataclass(frozen=True)
class Settings(ReadSettings):
    """One run of ``vin eval revisit``; its ``--help`` explains each. None takes the default of the kind of data."""

    memory: Sequence[str]
    yard: str | None = None
    data: str | None = None
    world: str = "yard"
    worlds: int = 40
    seed: int = 0
    split: Stream = "exam"
    noise: Sequence[float] | None = None
    depth_noise: float = 0.0
    monocular: bool = False
    lookahead: int | None = None
    window: int | None = None
    scene: Scene = "plain"
    laps: int = 2
    steps_per_lap: int = 240
    frames: int = 500
    size: int = 64
    path: str = "mixed"
    batch: int | None = None
    no_controls: bool = False
    device: str = "auto"
