"""Memories by name, by class or from a file, without Lightning."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from vin.errors import InputError
from vin.memory.base import Memory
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
        overrides: Constructor arguments, which take the place of the saved ones.
    """
    if isinstance(source, type):
        return _construct(_checked(source, source.__name__), overrides, source.__name__).eval()
    name = os.fspath(source)
    if isinstance(source, str) and name in HANDWRITTEN:
        return _construct(HANDWRITTEN[name], overrides, name).eval()
    if isinstance(source, str) and name in {path.stem for path in SHIPPED.glob("*.pt")}:
        return _read(SHIPPED / f"{name}.pt", overrides)
    if name and (path := Path(os.path.expanduser(name))).exists():
        return _read(_weights_file(path), overrides)
    parts = name.split(".")
    if len(parts) > 1 and all(map(str.isidentifier, parts)) and parts[-1] not in ("pt", "pth", "ckpt"):
        return _construct(memory_class(name), overrides, name).eval()
    known = ", ".join([*HANDWRITTEN, *shipped_names()])
    raise InputError(f"{name}: there is no such memory; give a checkpoint, a run, package.Class or one of {known}")


def save_memory(memory: Memory, path: str | Path) -> None:
    """Write the class, settings and weights of ``memory``, which is all that `load_memory` needs."""
    save_versioned(path, FORMAT, VERSION, describe(memory))


def describe(memory: Memory) -> dict[str, Any]:
    """The entries by which `load_memory` rebuilds ``memory`` from any checkpoint."""
    kind = type(memory)
    return {
        "class_path": f"{kind.__module__}.{kind.__qualname__}",
        "settings": {name: _plain(value, f"{kind.__name__}: {name}") for name, value in memory.settings.items()},
        "weights": {name: x.cpu() if isinstance(x, torch.Tensor) else x for name, x in memory.state_dict().items()},
    }


def shipped_names() -> list[str]:
    """The shipped memories; the same folder holds other models' weights too."""
    files = sorted(SHIPPED.glob("*.pt"))
    return [path.stem for path in files if torch.load(path, "cpu", weights_only=True)["format"] == FORMAT]


def memory_class(class_path: str, *, trusted: bool = True) -> type[Memory]:
    """The `Memory` subclass ``package.Class``, installed or under the current directory.

    Importing runs code, so unless the name is ``trusted`` the module's source must first be seen to define the class.
    """
    module, _, name = class_path.rpartition(".")
    if not module or not all(map(str.isidentifier, class_path.split("."))):
        raise InputError(f"{class_path}: it is not the path of a class; it needs the form package.Class")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that a stray file cannot stand in for an installed package
    importlib.invalidate_caches()
    try:
        if not trusted and module not in sys.modules and not _defines_subclass(module, name):
            raise ImportError(f"{module} defines no such subclass")
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise InputError(f"{class_path}: it cannot be imported ({error}); install it or run from its folder") from error
    return _checked(found, class_path)


def _defines_subclass(module: str, name: str) -> bool:
    top, *rest = module.split(".")
    spec = importlib.util.find_spec(top)  # a dotted name would import its parents
    if spec is None:
        raise ImportError(f"No module named {top!r}")
    stems = [Path(folder, *rest) for folder in spec.submodule_search_locations or ()]
    files = [file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py")]
    sources = (
        file.read_bytes() for file in files or [Path(spec.origin or "")] if file.suffix == ".py" and file.is_file()
    )
    nodes = (node for source in sources for node in ast.walk(ast.parse(source)))
    return any(isinstance(node, ast.ClassDef) and node.name == name and node.bases for node in nodes)


def _checked(found: object, name: str) -> type[Memory]:
    if not (isinstance(found, type) and issubclass(found, Memory)) or found is Memory:
        raise InputError(f"{name}: it is not a subclass of vin.memory.Memory")
    return found


def _construct(make: type[Memory], settings: Mapping[str, Any], name: object) -> Memory:
    _, *parameters = inspect.signature(make.__init__).parameters.values()
    for parameter in parameters:
        # A misspelt "false" is true to Python, and would switch the wrong way without a word.
        if isinstance(parameter.default, bool) and isinstance(settings.get(parameter.name), str):
            raise InputError(f"{name}: {parameter.name} is {settings[parameter.name]!r}; it needs true or false")
    try:
        return make(**settings)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        accepted = ", ".join(parameter.name for parameter in parameters)
        raise InputError(f"{name}: {error}; its settings are {accepted}") from error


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
    for key, kind in (("class_path", str), ("settings", dict), ("weights", dict)):
        if not isinstance(saved.get(key), kind):
            raise InputError(f"{path}: it is damaged, and has no {key}")
    saved = upgrade_memory(saved)
    memory = _construct(memory_class(saved["class_path"], trusted=False), saved["settings"] | overrides, path)
    try:
        memory.load_state_dict(saved["weights"])
    except RuntimeError as error:
        changed = f" with {', '.join(overrides)} changed" if overrides else ""
        cause = str(error).splitlines()[1].strip()[:200]
        raise InputError(f"{path}: its weights do not fit {type(memory).__name__}{changed}: {cause}") from error
    return memory.eval()


def _plain(value: Any, name: str) -> Any:
    """``value`` in types that load with ``weights_only``."""
    if value is None or type(value) in (bool, int, float, str, torch.Tensor, torch.dtype):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value) in (list, tuple):
        return type(value)(_plain(item, name) for item in value)
    if isinstance(value, dict):
        return {_plain(key, name): _plain(item, name) for key, item in value.items()}
    raise InputError(f"{name} is a {type(value).__name__}; settings are saved, so they need numbers, text or lists")
