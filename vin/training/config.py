"""Settings from a YAML file and the command line. Nothing here imports torch, so that help is quick.

LightningCLI does not serve: it needs torch for its help, and imports every class that a stored config names.
"""

import argparse
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_type_hints

import jsonargparse
import yaml

from vin.errors import InputError

SHIPPED = Path(__file__).parents[1] / "configs"  # a link to configs/ in a checkout, a copy in a wheel
CONFIG_FILE, CHECKPOINT_FILE = "config.yaml", "last.ckpt"


class _Dumper(yaml.SafeDumper):
    """Quotes text such as 1e-3, which would be read back as a number."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), list("-+0123456789.")
)


def require(holds: bool, name: str, found: object, needed: str) -> None:
    """Refuse a setting unless ``holds``."""
    if not holds:
        raise InputError(f"{name}: got {found}; it needs {needed}")


@dataclass
class TrainerSettings:
    """How long and where to train.

    Args:
        max_steps: Stop after this many steps, not counting those of any warm-up.
        max_minutes: Stop after this long, warm-ups included. With both limits, the schedule follows the nearer one.
        accelerator: auto, cpu or cuda.
        devices: Processes on each node; more than one trains under DDP.
        num_nodes: Machines.
        precision: auto is bf16-mixed on a GPU that has it, and 32-true elsewhere.
        validations: How many times in a run to validate, evenly spaced, the last at its end.
        checkpoint_seconds: Time between checkpoints.
        log_every_n_steps: Steps between points of the loss curves.
        enable_progress_bar: Show a progress bar.
    """

    max_steps: int | None = None
    max_minutes: float | None = None
    accelerator: Literal["auto", "cpu", "cuda", "gpu"] = "auto"
    devices: int = 1
    num_nodes: int = 1
    precision: Literal["auto", "32-true", "bf16-mixed"] = "auto"
    validations: int = 4
    checkpoint_seconds: float = 30.0
    log_every_n_steps: int = 10
    enable_progress_bar: bool = True

    def __post_init__(self) -> None:
        for name in ("max_minutes", "devices", "num_nodes", "log_every_n_steps"):
            value = getattr(self, name)
            require(value is None or value > 0, f"trainer.{name}", value, "a positive number")
        for name in ("max_steps", "validations"):
            require((getattr(self, name) or 0) >= 0, f"trainer.{name}", getattr(self, name), "0 or more")


@dataclass
class OptimizerSettings:
    """AdamW, with a linear warm-up and then a cosine decay.

    Args:
        lr: The peak learning rate.
        weight_decay: For matrices and kernels; biases and scalars get none.
        warmup: The share of the run spent rising to the peak.
        final: The last rate, as a share of the peak.
        clip: The largest gradient norm.
        muon: Orthogonalise each weight's step in place of AdamW. Small networks then learn in fewer steps.
        rates: Factors on the rate by parameter name, such as {"encoder.*": 0.1}. The first match counts; 0 freezes.
    """

    lr: float = 3e-3
    weight_decay: float = 0.0
    warmup: float = 0.03
    final: float = 0.01
    clip: float = 1.0
    muon: bool = False
    rates: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, value in (("lr", self.lr), ("clip", self.clip)):
            require(value > 0, f"optimizer.{name}", value, "a positive number")
        for name, value in (("weight_decay", self.weight_decay), ("final", self.final), *self.rates.items()):
            require(value >= 0, f"optimizer.{name}", value, "0 or more")
        require(0 <= self.warmup < 1, "optimizer.warmup", self.warmup, "a share of the run, in [0, 1)")


@dataclass
class RunSettings:
    """What every experiment's settings start from.

    Args:
        experiment: revisit, gauge or places.
        name: The run goes to OUT/NAME, or to OUT/NAME-2 and so on where that is taken. By default the config's name.
        out: The folder of runs.
        seed: Fixes the first weights and every batch.
        resume: A run's folder, or a checkpoint in it. It goes on from the last or that one, with its own settings.
        exam: End by printing the exam's table.
    """

    experiment: str = "revisit"
    name: str = "run"
    out: str = "runs"
    seed: int = 0
    resume: str | None = None
    exam: bool = True
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)

    def __post_init__(self) -> None:
        require(0 <= self.seed < 2**63, "seed", self.seed, "a whole number from 0 to 2**63 - 1")
        require(Path(self.name).name not in ("", ".."), "name", repr(self.name), "a name for the run's folder")
        require(bool(self.out), "out", "nothing", "a folder")

    def resumed_folder(self) -> Path | None:
        path = Path(self.resume) if self.resume else None
        return path.parent if path is not None and path.is_file() else path

    def checkpoint(self) -> Path | None:
        """The file to go on from. A run that was killed before its first checkpoint has none, and starts again."""
        files = (Path(self.resume), Path(self.resume, CHECKPOINT_FILE)) if self.resume else ()
        return next((file for file in files if file.is_file()), None)

    def to_yaml(self) -> str:
        return yaml.dump(asdict(self) | {"resume": None}, Dumper=_Dumper, sort_keys=False)


Settings = TypeVar("Settings")


def parse_settings(
    kind: type[Settings], argv: Sequence[str], description: str = "", sections: Mapping[str, type] | None = None
) -> Settings:
    """The dataclass ``kind``, filled from ``--config FILE`` and then from any ``--dotted.name VALUE``.

    ``--help`` lists its settings, and those of the dataclasses in ``sections`` under their keys.
    """
    if {"-h", "--help"} & set(argv):
        parser = jsonargparse.ArgumentParser(prog="vin train", description=description, usage=_USAGE)
        parser.add_argument("--config", help=f"A YAML file, or one that ships with vin: {_shipped_names()}.")
        parser.add_class_arguments(kind)
        for key, section in (sections or {}).items():
            parser.add_class_arguments(section, key)
        parser.parse_args(["--help"], defaults=False)
    if not argv:
        raise InputError(f"--config: none was given; it needs a YAML file or one of {_shipped_names()}")
    return build(kind, read_config(argv))


def build(kind: type[Settings], values: Any, where: str = "") -> Settings:
    """The dataclass ``kind`` from the mapping ``values``, with names and types checked. ``where`` is its dotted key."""
    require(isinstance(values, dict), where, values, "settings")
    types, checked = get_type_hints(kind), {}
    hints = {field.name: types[field.name] for field in fields(kind) if field.init}  # type: ignore[arg-type]
    for name, value in values.items():
        key = f"{where}.{name}".lstrip(".")
        if name not in hints:
            raise InputError(f"{key}: there is no such setting; {where or 'a config'} has {', '.join(hints)}")
        checked[name] = _typed(hints[name], value, key)
    try:
        return kind(**checked)
    except InputError as error:
        named = not where or str(error).startswith(where)
        raise InputError(str(error) if named else f"{where}.{str(error).removeprefix('--')}") from error


def merged(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """``values`` with ``changes`` made, at any depth."""
    both = {key for key, x in changes.items() if isinstance(x, dict) and isinstance(values.get(key), dict)}
    return {**values, **changes} | {key: merged(values[key], changes[key]) for key in both}


def _typed(hint: Any, value: Any, key: str) -> Any:
    # Sections and free mappings do not go to jsonargparse, which imports any class that they name.
    sections: list[Any] = [kind for kind in (hint, *get_args(hint)) if is_dataclass(kind)]
    if sections:
        return None if value is None and hint is not sections[0] else build(sections[0], value, key)
    if hint == dict[str, Any]:
        require(isinstance(value, dict), key, "nothing" if value is None else repr(value), "names and values")
        return value
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=hint)
    needed = hint.__name__ if isinstance(hint, type) else str(hint).replace("typing.", "")
    require(value is not None or type(None) in get_args(hint), key, "nothing", needed)
    require(not isinstance(value, float) or math.isfinite(value), key, value, "a finite number")
    try:
        return parser.parse_object({"value": value}).value
    except argparse.ArgumentError as error:
        raise InputError(f"{key}: got {value!r}; it needs {needed}") from error


def read_config(argv: Sequence[str]) -> dict[str, Any]:
    """The config that ``argv`` names, or that of the run it resumes, with the overrides applied but not checked."""
    options = _options([word for word in argv if word not in ("-h", "--help")])
    name = options.pop("config", None)
    config: dict[str, Any] = {}
    if "resume" in options:
        path = Path(os.path.expanduser(options.pop("resume")))
        folder = path.parent if path.is_file() else path
        if not (folder / CONFIG_FILE).is_file():
            raise InputError(f"{path}: it has no {CONFIG_FILE}; --resume needs the folder of a run")
        from vin.memory.migration.runs import upgrade_config  # it imports torch

        path = folder if path.name == CONFIG_FILE else path
        checkpoint = path if path.is_file() else folder / CHECKPOINT_FILE
        config = upgrade_config(_read_yaml(folder / CONFIG_FILE), checkpoint) | {"resume": str(path)}
    elif name is not None:
        path = find_config(name)
        config = {"name": path.stem} | _with_base(path)
    elif options:
        raise InputError(f"--config: none was given; it needs a YAML file or one of {_shipped_names()}")
    for key, text in options.items():
        config = _with_setting(config, key, text if key in ("name", "out") else _load(text, f"--{key}"))
    return config


def find_config(name: str) -> Path:
    """The file ``name``; failing that, the shipped config called ``NAME``, ``NAME.yaml`` or ``configs/NAME.yaml``."""
    path = Path(os.path.expanduser(name))
    if path.is_file():
        return path
    shipped = _shipped().get(path.name.removesuffix(".yaml"))
    if shipped and str(path.parent) in (".", "configs", shipped.parent.name, f"configs/{shipped.parent.name}"):
        return shipped
    raise InputError(f"{name}: there is no such config; give a YAML file or one of {_shipped_names()}")


_USAGE = "vin train --config FILE [--any.setting VALUE]...  |  vin train --resume RUN"


def _shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.rglob("*.yaml"))}


def _shipped_names() -> str:
    return ", ".join(_shipped())


def _options(words: list[str]) -> dict[str, str]:
    options = {}
    while words:
        word = words.pop(0)
        key, equals, value = word.removeprefix("--").partition("=")
        if not word.startswith("--") or not key:
            raise InputError(f"{word}: it is not an option; the usage is {_USAGE}")
        if not equals and (not words or words[0].startswith("--")):
            raise InputError(f"{word}: it needs a value")
        if key == "config" and key in options:
            raise InputError("--config: it was given twice; it needs one file")
        options[key] = value if equals else words.pop(0)
    return options


def _load(text: str | bytes, where: object) -> Any:
    try:
        return jsonargparse.get_loader("yaml")(text)  # unlike plain PyYAML, it reads 1e-3 as a number
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{where}: it is not valid YAML ({error})") from error


def _read_yaml(path: Path) -> dict[str, Any]:
    text = path.read_text("utf-8-sig", errors="replace")
    config = _load(text, path)
    if not isinstance(config, dict):
        raise InputError(f"{path}: it holds no settings; a config is a YAML mapping")
    _refuse_repeated_keys(yaml.compose(text, yaml.SafeLoader), path)
    return config


def _refuse_repeated_keys(node: yaml.Node, path: Path) -> None:
    """YAML would keep the last, and drop the settings under the first without a word."""
    seen = []
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        if key.value in seen:
            raise InputError(f"{path}, line {key.start_mark.line + 1}: {key.value} is set twice; keep one")
        seen.append(key.value)
        _refuse_repeated_keys(value, path)


def _with_base(path: Path, above: tuple[Path, ...] = ()) -> dict[str, Any]:
    """A config's entries replace those of its ``base``: a file beside it, or else a shipped config."""
    config, above = _read_yaml(path), (*above, path.resolve())
    if "base" not in config:
        return config
    name = str(config.pop("base"))
    files = (folder / file for folder in (path.parent, SHIPPED, SHIPPED / "rivals") for file in (name, f"{name}.yaml"))
    base = next((file for file in files if file.is_file() and file.resolve() not in above), None)
    if base is None:
        raise InputError(f"{path}: its base {name} is missing or leads back to it; vin ships {_shipped_names()}")
    whole = {key: value for key, value in _with_base(base, above).items() if key != "name"}
    for key, value in config.items():
        whole = _with_setting(whole, str(key), value)
    return whole


def _with_setting(config: Any, key: str, value: Any, within: str = "") -> dict[str, Any]:
    """A copy, since YAML's anchors make one mapping stand in several places."""
    if not isinstance(config, dict):
        raise InputError(f"--{within}{key}: {within[:-1]} is {config!r}, which has no settings inside it")
    first, dot, rest = key.partition(".")
    inside = {} if config.get(first) is None else config[first]
    return config | {first: _with_setting(inside, rest, value, f"{within}{first}.") if dot else value}
