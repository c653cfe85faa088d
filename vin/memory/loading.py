"""Memories by name, by class or from a file, without Lightning."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from vin.errors import InputError
from vin.memory.base import Memory
from vin.memory.building import (
    adapted,
    check_rebuilds,
    construct,
    from_config,
    from_stored,
    load_weights,
    modules_in,
    to_stored,
)
from vin.memory.classes import class_path, find_class, is_findable
from vin.memory.handwritten import HANDWRITTEN
from vin.memory.migration.memories import upgrade_memory
from vin.storage import load_versioned, save_versioned

FORMAT, VERSION = "vin-memory", 5
SHIPPED = Path(__file__).parents[1] / "weights"
WEIGHTS_FILE, CHECKPOINT_FILE = "weights.pt", "last.ckpt"  # in a run's folder


def load_memory(source: str | os.PathLike[str] | type[Memory], /, **overrides: Any) -> Memory:
    """A memory on the CPU, in eval mode.

    Args:
        source: A hand-written memory's name (``"map"``), shipped weights (``"learned-yard"``), a file of weights, a
            Lightning checkpoint, a run's folder, or a class or its path (``"package.Class"``), which is built afresh.
        overrides: Constructor arguments, which take the place of the saved ones. A module takes the weights of the
            module that was saved under its name; where there was none, it keeps its own.

    A file imports nothing outside vin: import the module of a class of your own first.
    """
    return open_memory(source, overrides, named=True)


def open_memory(source: str | os.PathLike[str] | type[Memory], overrides: Mapping[str, Any], *, named: bool) -> Memory:
    """`load_memory`, where ``named`` says that the arguments are the user's own, and not those of a stored run."""
    overrides = from_config(dict(overrides), named=named)
    if isinstance(source, type):
        if not issubclass(source, Memory) or source is Memory:
            raise InputError(f"{source.__name__}: it is not a subclass of Memory")
        return construct(source, overrides, source.__name__).eval()
    name = os.fspath(source)
    if isinstance(source, str) and name in HANDWRITTEN:
        return construct(HANDWRITTEN[name], overrides, name).eval()
    if isinstance(source, str) and name in {path.stem for path in SHIPPED.glob("*.pt")}:
        return _read(SHIPPED / f"{name}.pt", overrides)
    if name and (path := Path(os.path.expanduser(name))).exists():
        return _read(_weights_file(path), overrides)
    parts = name.split(".")
    if len(parts) > 1 and all(map(str.isidentifier, parts)) and parts[-1] not in ("pt", "pth", "ckpt"):
        return construct(find_class(name, Memory, named=named), overrides, name).eval()
    known = ", ".join([*HANDWRITTEN, *shipped_names()])
    raise InputError(f"{name}: there is no such memory; give a checkpoint, a run, package.Class or one of {known}")


def save_memory(memory: Memory, path: str | Path, recipe: Mapping[str, Any] | None = None) -> None:
    """Write the class, settings and weights of ``memory``. One that `load_memory` could not rebuild is refused.

    A ``recipe``, of plain values, says how it was trained. It is stored under that key, and loading ignores it.
    """
    if not is_findable(type(memory)):
        raise InputError(f"{class_path(type(memory))}: a file could not name it; define it at the top of a module")
    described = describe(memory)
    check_rebuilds(memory)
    save_versioned(path, FORMAT, VERSION, described | ({"recipe": dict(recipe)} if recipe else {}))


def describe(memory: Memory) -> dict[str, Any]:
    """The entries by which `load_memory` rebuilds ``memory`` from any checkpoint."""
    kind = type(memory)
    return {
        "class_path": class_path(kind),
        "settings": {name: to_stored(x, f"{kind.__name__}: {name}") for name, x in memory.arguments().items()},
        "weights": {name: x.cpu() if isinstance(x, torch.Tensor) else x for name, x in memory.state_dict().items()},
    }


def shipped_names() -> list[str]:
    """The shipped memories; the same folder holds other models' weights too."""
    files = sorted(SHIPPED.glob("*.pt"))
    return [path.stem for path in files if torch.load(path, "cpu", weights_only=True)["format"] == FORMAT]


def _weights_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    # A run that was resumed for longer has a checkpoint newer than its weights.
    found = [path / name for name in (WEIGHTS_FILE, CHECKPOINT_FILE) if (path / name).is_file()]
    if not found:
        raise InputError(f"{path}: it has no {WEIGHTS_FILE} or {CHECKPOINT_FILE}; give a run's folder or a checkpoint")
    return max(found, key=lambda file: file.stat().st_mtime)


def _read(path: Path, overrides: Mapping[str, Any]) -> Memory:
    saved = load_versioned(path, FORMAT, VERSION)
    for key, needed in (("class_path", str), ("settings", dict), ("weights", dict)):
        if not isinstance(saved.get(key), needed):
            raise InputError(f"{path}: it is damaged, and has no {key}")
    kind, saved, overrides = upgrade_memory(find_class(saved["class_path"], Memory, named=False), saved, overrides)
    stored = saved["settings"]
    # A module where the file has none brings its own weights, so it joins once the file's are in place.
    added = {name: x for name, x in overrides.items() if stored.get(name) is None and list(modules_in(x))}
    changes = {name: x for name, x in overrides.items() if name not in added}
    settings = {name: from_stored(x, name) for name, x in stored.items() if name not in changes}
    memory = construct(kind, settings | changes, path)
    load_weights(memory, saved["weights"], path, list(changes))
    return (adapted(memory, kind, added, path) if added else memory).eval()
