"""Classes by their paths. Importing runs code, so only a name that the user gave may cause an import."""

from __future__ import annotations

import importlib
import os
import sys
from types import ModuleType
from typing import TypeVar

from vin.errors import InputError

Kind = TypeVar("Kind")


def class_path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def import_named(module: str) -> ModuleType:
    """Import a module that the user named, which is installed or under the current directory."""
    if not all(map(str.isidentifier, module.split("."))):
        raise InputError(f"{module}: it is not the name of a module; it needs the form package.module")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that a stray file cannot stand in for an installed package
    importlib.invalidate_caches()
    try:
        return importlib.import_module(module)
    except (ImportError, SyntaxError) as error:
        raise InputError(f"{module}: it cannot be imported ({error}); install it or run from its folder") from error


def find_class(path: str, base: type[Kind], *, named: bool) -> type[Kind]:
    """The subclass of ``base`` at ``package.Class``.

    Unless the user ``named`` it, it must be vin's own or in a module that the program has already imported.
    """
    module, _, name = path.rpartition(".")
    if not module or not all(map(str.isidentifier, path.split("."))):
        raise InputError(f"{path}: it is not the path of a class; it needs the form package.Class")
    found = _imported(path)
    if found is None and module.partition(".")[0] == "vin":  # which puts no folder of the user's on the path
        try:
            found = getattr(importlib.import_module(module), name, None)
        except ImportError as error:
            raise InputError(f"{path}: it cannot be imported ({error}); it may need a later vin") from error
    elif found is None and named:
        found = getattr(import_named(module), name, None)
    elif found is None and module not in sys.modules:
        raise InputError(
            f"{path}: a stored file names this class, and importing it would run its code; if you trust {module}, "
            f"add --import {module} to the command, or in Python import it first"
        )
    if found is None:
        raise InputError(f"{path}: it cannot be imported, since {module} has no {name}")
    if not (isinstance(found, type) and issubclass(found, base)) or found is base:
        raise InputError(f"{path}: it is not a subclass of {base.__name__}")
    return found


def is_findable(kind: type) -> bool:
    """False for a class that was defined inside a function."""
    return _imported(class_path(kind)) is not None


def _imported(path: str) -> object:
    """What ``path`` leads to without an import. It goes through `vars`, as an attribute may import when it is read."""
    words = path.split(".")
    start = next((count for count in range(len(words) - 1, 0, -1) if ".".join(words[:count]) in sys.modules), 0)
    found: object = sys.modules[".".join(words[:start])] if start else None
    for word in words[start:]:
        found = vars(found).get(word) if isinstance(found, type) or type(found) is ModuleType else None
    return found
