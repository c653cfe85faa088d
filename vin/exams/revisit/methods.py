"""The memories under examination, as the command line names them, with the controls of the learned ones."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml

from vin.errors import InputError
from vin.exams.revisit.task import Task
from vin.exams.revisit.views import ViewTask
from vin.memory import Memory
from vin.memory.building import untrained
from vin.memory.handwritten import HANDWRITTEN
from vin.memory.loading import load_memory


class Spec(NamedTuple):
    source: str
    overrides: dict[str, Any]


def _value(name: str, text: str) -> Any:
    if text.lower() == "none" and name != "appearance":  # which has a kind of that name
        return None
    for convert in (int, float, yaml.safe_load):
        with suppress(ValueError, yaml.YAMLError):
            return convert(text)
    return text


def parse_spec(spec: str) -> Spec:
    """Split ``source:name=value,name=value``, unless the whole of it is a path.

    >>> parse_spec("warp:share=5e-1,count=4")
    Spec(source='warp', overrides={'share': 0.5, 'count': 4})
    >>> parse_spec("my.Memory:capacity=none,appearance=none").overrides
    {'capacity': None, 'appearance': 'none'}
    """
    match = re.fullmatch(r"(.+?):(\w+=.*)", spec)
    if not match or Path(spec).exists():
        return Spec(spec, {})
    pairs = (pair.partition("=") for pair in re.split(r",\s*(?=\w+=)", match[2]))
    return Spec(match[1], {name: _value(name, text) for name, _, text in pairs})


@dataclass(frozen=True, eq=False)
class Method:
    """One memory. It gives a row, and a second with its state emptied if ``with_emptied``."""

    name: str
    spec: Spec
    memory: Memory
    control: str | None = None
    with_emptied: bool = False
    run_of: str | None = None  # the method that it is one seed of

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.memory.parameters())

    def ready_for(self, task: Task) -> Memory:
        """A hand-written memory takes the settings that suit the task, where the user has not set them."""
        if self.spec.source not in HANDWRITTEN:
            return self.memory
        return load_memory(self.spec.source, **task.rival_settings(self.spec.source) | self.spec.overrides)


def load_methods(specs: Sequence[str], controls: bool, device: torch.device, seed: int = 0) -> list[Method]:
    """Load the memories. Each one that has weights is followed by its controls, if ``controls``."""
    methods = []
    for name in dict.fromkeys(specs):
        spec = parse_spec(name)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            memory = load_memory(spec.source, **spec.overrides).to(device)
            has_controls = controls and next(memory.parameters(), None) is not None
            methods.append(Method(name, spec, memory, with_emptied=has_controls))
            if has_controls:
                methods.append(Method(name, spec, untrained(memory).to(device), "untrained"))
    return methods


def load_runs(group: Sequence[str], controls: bool, device: torch.device) -> list[Method]:
    """The runs that follow a method's name in ``group``. Only the first has controls."""
    name, *runs = group
    if len(set(runs)) < max(len(runs), 2):
        raise InputError(f"--runs {name}: it needs a name and then two or more different runs")
    methods = load_methods(runs[:1], controls, device) + load_methods(runs[1:], False, device)
    return [replace(method, run_of=name) for method in methods]


def default_memory(task: Task) -> str:
    """What is examined when nothing is named: the shipped weights for colour, and an untrained memory for latents."""
    clip = task.clip(0, 1)
    if clip.kind == "latent":
        return f"vin.memory.LearnedMemory:channels={clip.appearance.shape[2]},appearance=latent"
    return "learned-rgbd"


def default_rivals(task: Task) -> list[str]:
    """The strongest hand-written memories that can do with what a task on pictures gives."""
    if not isinstance(task, ViewTask):
        return []
    clip = task.clip(0, 1)
    if not clip.has_depth:
        return ["sweep"]
    if not clip.has_odometry:
        return ["track"]
    return ["warp", "cloud"] if clip.kind == "latent" else ["warp"]
