"""The options of the revisit and recall exams."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from vin.data.draws import Stream
from vin.data.recordings import ReadSettings
from vin.data.worlds.yard import Scene


@dataclass(frozen=True)
class Settings(ReadSettings):
    """One run of ``vin eval revisit`` or ``recall``, whose ``--help`` explains each. None takes the data's default."""

    memory: Sequence[str] = ()
    runs: Sequence[Sequence[str]] = ()  # each is a method's name, then its runs
    exam: Literal["revisit", "recall"] = "revisit"
    yard: str | None = None
    data: str | None = None
    world: str = "yard"
    worlds: int = 40
    seed: int = 0
    split: Stream = "exam"
    noise: Sequence[float] | None = None
    tilt_noise: float = 0.0
    odometry: Literal["given", "none"] = "given"
    no_depth: bool = False
    depth_noise: float = 0.0
    monocular: bool = False
    questions: int | None = None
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
    no_rivals: bool = False
    no_lpips: bool = False
    save_answers: bool = False
    device: str = "auto"
