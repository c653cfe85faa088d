"""The settings of a revisit experiment. Nothing here imports torch."""

import re
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from vin.errors import InputError
from vin.training.config import OptimizerSettings, RunSettings, build, merged, require


def _check_pair(name: str, pair: tuple[float, float], least: float) -> None:
    require(least <= pair[0] <= pair[1], name, list(pair), f"[least, most], from {least} up")


@dataclass(kw_only=True)
class Source:
    """What every source of walks has.

    Args:
        share: How often a step draws from this source, against the others' shares.
        batch_size: Walks in a step, on each rank.
        questions: Questions on each walk.
        lookahead: The least and most frames that a question looks ahead. By default 1 to a quarter of the walk.
        earliest: The share of a walk that passes before the first question.
        perceptual_weight: On LPIPS, with ``loss.sharp``. It needs the extra of that name.
        fixed_exposure: The camera's never changes, so ``loss.sharp`` forgives no error in brightness.
        no_depth: Withhold the depth from the memory.
        window: A surface out of sight for this many frames counts as a revisit. By default an eighth of the walk.
    """

    share: float = 1.0
    batch_size: int = 4
    questions: int = 16
    lookahead: tuple[int, int] | None = None
    earliest: float = 0.25
    window: int | None = None
    perceptual_weight: float = 0.0
    fixed_exposure: bool = False
    no_depth: bool = False

    def __post_init__(self) -> None:
        for name in ("share", "batch_size", "questions", "window"):
            value = getattr(self, name)
            require(value is None or value > 0, name, value, "a positive number")
        require(self.perceptual_weight >= 0, "perceptual_weight", self.perceptual_weight, "0 or more")
        require(self.questions <= 10_000, "questions", self.questions, "at most 10,000")
        require(0 <= self.earliest < 1, "earliest", self.earliest, "a share of the walk, in [0, 1)")
        _check_pair("lookahead", self.lookahead or (1, 1), 1)


@dataclass(kw_only=True)
class Worlds(Source):
    """Generated worlds.

    Args:
        world: yard, rooms, maze or floor-plan.
        ranges: What the worlds are drawn from, such as frames and noise.
        validation: The walk for validation and the closing exam, such as noise and laps.
        validation_worlds: How many worlds validate; 0 for none.
        exam_worlds: How many are in the closing exam. By default 40 yards, or 4 of any other world.
        interleaved: A walk goes out on every other frame, and comes back on those between.
    """

    world: Literal["yard", "rooms", "maze", "floor-plan"]
    ranges: dict[str, Any] = field(default_factory=dict)
    validation: dict[str, Any] = field(default_factory=dict)
    validation_worlds: int = 4
    exam_worlds: int | None = None
    interleaved: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.validation_worlds >= 0, "validation_worlds", self.validation_worlds, "0 or more")
        require(self.exam_worlds is None or self.exam_worlds > 0, "exam_worlds", self.exam_worlds, "at least 1")


@dataclass
class Augment:
    """Changes to each clip of a recording. Latents get no mirror, zoom or colour.

    Args:
        reverse: The share of clips that run backwards.
        mirror: The share of clips that are mirrored.
        zoom: The most that a crop magnifies; 1 for none.
        scale: The most by which the scene's size is multiplied or divided; 1 for none.
        colour: The strength of changes to hue, saturation, gamma and gain; 0 for none.
        noise: The least and most drift added to the reference poses.
        exact_odometry_share: The share of clips with no drift added.
        depth_noise: The least and most relative noise on the depth that the memory gets.
        monocular_share: The share of clips whose depth is spoilt as a monocular network's is.
    """

    reverse: float = 0.5
    mirror: float = 0.5
    zoom: float = 1.5
    scale: float = 1.5
    colour: float = 1.0
    noise: tuple[float, float] = (0.0, 2.0)
    exact_odometry_share: float = 0.5
    depth_noise: tuple[float, float] = (0.0, 0.01)
    monocular_share: float = 0.0

    def __post_init__(self) -> None:
        for name in ("reverse", "mirror", "colour", "exact_odometry_share", "monocular_share"):
            require(0 <= getattr(self, name) <= 1, name, getattr(self, name), "a number from 0 to 1")
        for name in ("zoom", "scale"):
            require(1 <= getattr(self, name) <= 8, name, getattr(self, name), "a number from 1 to 8")
        for name in ("noise", "depth_noise"):
            _check_pair(name, getattr(self, name), 0)


@dataclass(kw_only=True)
class Recordings(Source):
    """Clips of recordings, streamed from disk.

    Args:
        path: A recording, a folder of many, or a list of either.
        optional: Without a path, leave this source out rather than refuse the config.
        read: Options for the readers, such as intrinsics and depth_scale.
        validation_path: Recordings that validate. By default they are split off from those in path.
        validation_share: The share of recordings split off. With fewer than three, none is.
        validation_recordings: The most that are examined during the run; 0 for none.
        validation_frames: A longer recording is examined on this many of its pictures, evenly spaced.
        frames: In a clip.
        stride: The least and most frames of the recording from one of a clip's to the next.
        out_and_back: The share of clips that go out on some frames and come back on those between.
        size: Width and height of the colour and depth in a clip. Latents keep their own grid.
        cache_mb: Decoded frames kept by each process.
        augment: Changes to each clip.
    """

    path: str | list[str] | None = None
    optional: bool = False
    read: dict[str, Any] = field(default_factory=dict)
    validation_path: str | list[str] | None = None
    validation_share: float = 0.1
    validation_recordings: int = 4
    validation_frames: int = 200
    frames: int = 32
    stride: tuple[int, int] = (1, 30)
    out_and_back: float = 0.5
    size: tuple[int, int] = (64, 48)
    cache_mb: int = 512
    augment: Augment = field(default_factory=Augment)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, least in (("frames", 4), ("validation_frames", 4), ("validation_recordings", 0)):
            require(getattr(self, name) >= least, name, getattr(self, name), f"at least {least}")
        require(min(self.size) >= 1, "size", list(self.size), "a width and a height in pixels")
        require(0 <= self.validation_share < 1, "validation_share", self.validation_share, "a share in [0, 1)")
        require(0 <= self.out_and_back <= 1, "out_and_back", self.out_and_back, "a share from 0 to 1")
        _check_pair("stride", self.stride, 1)


@dataclass
class MemorySettings:
    """The memory to train.

    Args:
        class_path: A Memory subclass, installed or under the current directory.
        init_args: Its constructor's arguments. With start_from, those that change.
        start_from: Shipped weights, a checkpoint or a run, which gives the class, the arguments and the first weights.
        encoder_from: A memory whose encoder is taken and frozen, if it fits, so that its states stay readable.
    """

    class_path: str | None = None
    init_args: dict[str, Any] = field(default_factory=dict)
    start_from: str | None = None
    encoder_from: str | None = None


@dataclass
class LossSettings:
    """The weights of the terms, beside 1 for appearance.

    Args:
        revisit_weight: How many times a revisit pixel counts.
        sharp: For colour, count each view by the root of its error, and take half of that at the true exposure.
        depth_weight: By default one that suits the kind of appearance.
        uncertainty_weight: On the expected size of the error.
        pose_weight: On the motion that the memory believes, from each asked frame back to the earlier ones.
        auxiliary: Factors on the memory's own losses, by name; 1 for those not named.
        truncate: Gradients go back at most this many frames.
    """

    revisit_weight: float = 10.0
    sharp: bool = False
    depth_weight: float | None = None
    uncertainty_weight: float = 0.05
    pose_weight: float = 0.0
    auxiliary: dict[str, float] = field(default_factory=dict)
    truncate: int = 512

    def __post_init__(self) -> None:
        for name in ("revisit_weight", "depth_weight", "uncertainty_weight", "pose_weight"):
            require((getattr(self, name) or 0) >= 0, f"loss.{name}", getattr(self, name), "0 or more")
        require(self.truncate >= 1, "loss.truncate", self.truncate, "at least 1 frame")


@dataclass(kw_only=True)
class StageSettings:
    """A warm-up stage. Its kind may take more settings, such as batches and views.

    Args:
        kind: One of vin.training.revisit.stages, or package.Class. By default the stage's name.
        steps: How many it takes.
        parts: The weights that learn, such as ["reader.*"]. By default those that its kind is for.
        init_args: Changes to the memory's settings, such as trust_poses.
        data: Its sources, each as changes to the run's source of that name, if any. By default the run's.
        loss: Changes to the run's.
        optimizer: Changes to the run's. The schedule spans the stage.
    """

    kind: str | None = None
    steps: int = 100
    parts: list[str] = field(default_factory=list)
    init_args: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    loss: dict[str, Any] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.require_counts("steps")

    def require_counts(self, *names: str) -> None:
        for name in names:
            require(getattr(self, name) >= 1, name, getattr(self, name), "at least 1")


def _check_name(name: object, where: str) -> None:
    require(bool(re.fullmatch(r"\w[\w-]*", str(name))), where, f"the name {name!r}", "letters, digits, _ and -")


@dataclass
class RevisitSettings(RunSettings):
    """Train a memory to predict the view ahead.

    Args:
        warm_up: Stages by name, which come in this order before the joint training; null drops one.
        data: Sources by name, each with a world or a path; null drops one.
        workers: Processes on each rank that read recordings ahead; 0 reads them between steps.
        rivals: The memories that TensorBoard and the exam show beside this one. By default the hand-written ones.
    """

    memory: MemorySettings = field(default_factory=MemorySettings)
    loss: LossSettings = field(default_factory=LossSettings)
    warm_up: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    workers: int = 0
    rivals: list[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.workers >= 0, "workers", self.workers, "0 or more")
        if not (self.memory.class_path or self.memory.start_from):
            raise InputError("memory: none is named; set memory.class_path or memory.start_from")
        if not self.sources():
            raise InputError("data: it has no source; add one, such as --data.yard.world yard")
        for name, source in self.sources().items():
            weight = source.perceptual_weight
            require(self.loss.sharp or not weight, f"data.{name}.perceptual_weight", weight, "0, or loss.sharp")
        for name, values in self.warm_up.items():
            _check_name(name, "warm_up")
            require(isinstance(values, dict | None), f"warm_up.{name}", values, "the settings of a stage")

    def within(self, stage: StageSettings) -> "RevisitSettings":
        """These settings as ``stage`` changes them."""
        data = merged(self.data, {name: changes for name, changes in stage.data.items() if changes != {}})
        return replace(
            self,
            data={name: data.get(name, {}) for name in stage.data or self.data},
            loss=build(LossSettings, asdict(self.loss) | stage.loss, "loss"),
            optimizer=build(OptimizerSettings, asdict(self.optimizer) | stage.optimizer, "optimizer"),
        )

    def sources(self) -> dict[str, Worlds | Recordings]:
        sources: dict[str, Worlds | Recordings] = {}
        for name, values in self.data.items():
            if values is None:
                continue
            _check_name(name, "data")
            require(isinstance(values, dict), f"data.{name}", values, "settings, among them a world or a path")
            if "world" in values:
                sources[name] = build(Worlds, values, f"data.{name}")
            elif values.get("path"):
                sources[name] = build(Recordings, values, f"data.{name}")
            elif not values.get("optional"):
                raise InputError(f"data.{name}: it has no world or path; give recordings with --data.{name}.path DIR")
        return sources
