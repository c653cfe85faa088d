"""Building a memory and the modules among its settings, from a config, a file or another memory."""

from __future__ import annotations

import copy
import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from vin.errors import InputError
from vin.memory.classes import class_path, find_class, is_findable
from vin.modules.configurable import Configurable, constructor_parameters

Built = TypeVar("Built", bound=nn.Module)

_STORED = "vin-module"  # marks a module in a file, where a mapping with a class_path may be a setting like any other
_ARGUMENTS = "_vin_arguments"  # on a module that was built here


def construct(
    kind: type[Built], settings: Mapping[str, Any], name: object, optional: Mapping[str, Any] | None = None
) -> Built:
    """``kind(**settings)``, with those of the ``optional`` settings that it takes. ``name`` is blamed for a failure."""
    parameters = constructor_parameters(kind)
    taken = {key: value for key, value in (optional or {}).items() if key in parameters and key not in settings}
    for key, value in settings.items():
        # A misspelt "false" is true to Python, and would switch the wrong way without a word.
        if key in parameters and isinstance(parameters[key].default, bool) and isinstance(value, str):
            raise InputError(f"{name}: {key} is {value!r}; it needs true or false")
    try:
        return kind(**taken, **settings)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        # Only the call shows which settings a subclass fixes beside the **settings that it passes on.
        fixed = re.search(r"multiple values for (?:keyword )?argument '(\w+)'", str(error))
        if fixed and fixed[1] in taken:
            return construct(kind, settings, name, {key: x for key, x in taken.items() if key != fixed[1]})
        raise InputError(f"{name}: {error}; its settings are {', '.join(parameters)}") from error


def from_config(value: Any, *, named: bool) -> Any:
    """``value`` with each ``{class_path, init_args}`` in it built. See `find_class` for ``named``."""
    if isinstance(value, dict) and "class_path" in value and value.keys() <= {"class_path", "init_args"}:
        path, arguments = str(value["class_path"]), value.get("init_args") or {}
        if not isinstance(arguments, dict):
            raise InputError(f"{path}: its init_args are {arguments!r}; they need names and values")
        return _built(find_class(path, nn.Module, named=named), from_config(arguments, named=named))
    return _each(value, lambda item: from_config(item, named=named))


def from_stored(value: Any, name: str) -> Any:
    """The setting ``name`` as it was before `to_stored`."""
    if not (isinstance(value, dict) and _STORED in value):
        return _each(value, lambda item: from_stored(item, name))
    path, arguments = str(value[_STORED]), value.get("arguments")
    if not isinstance(arguments, dict):
        raise InputError(
            f"{name}: it was a {path}, and the file does not know how that was built; "
            f"pass a new one for its weights, as in load_memory(path, {name}={path.rpartition('.')[2]}(...))"
        )
    return _built(find_class(path, nn.Module, named=False), from_stored(arguments, name))


def to_stored(value: Any, name: str) -> Any:
    """The setting ``name`` in types that load with ``weights_only``."""
    if value is None or type(value) in (bool, int, float, str, torch.Tensor, torch.dtype):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, nn.Module):
        try:
            arguments = to_stored(_arguments_of(value), name) if is_findable(type(value)) else None
        except InputError:
            arguments = None
        return {_STORED: class_path(type(value)), "arguments": arguments}
    if type(value) in (list, tuple):
        return type(value)(to_stored(item, name) for item in value)
    if isinstance(value, dict):
        return {to_stored(key, name): to_stored(item, name) for key, item in value.items()}
    raise InputError(
        f"{name} is a {type(value).__name__}; settings are saved, so they need numbers, text, lists or modules"
    )


def untrained(module: Built) -> Built:
    """Another like ``module``, with first weights and none of its parts."""
    if (arguments := _arguments_of(module)) is not None:
        return _built(type(module), _renewed(arguments))
    fresh = copy.deepcopy(module)
    for layer in fresh.modules():
        if callable(reset := getattr(layer, "reset_parameters", None)):
            reset()
    return fresh


def adapted(source: Configurable, kind: type[Built], changes: Mapping[str, Any], name: object) -> Built:
    """A ``kind`` with the settings of ``source`` but for ``changes``, and its weights wherever the parts are alike."""
    target = construct(kind, changes, name, source.arguments() if kind is type(source) else source.settings)
    new = {id(x) for part in modules_in(changes) for x in part.modules()}
    ours = {path: type(x) for path, x in target.named_modules(remove_duplicate=False) if id(x) not in new}
    unlike = tuple(f"{path}." for path, x in source.named_modules() if path and ours.get(path) is not type(x))
    weights = {key: x for key, x in source.state_dict().items() if not key.startswith(unlike)}
    load_weights(target, weights, name, list(changes), strict=False)
    return target


def load_weights(
    module: nn.Module, weights: Mapping[str, Any], name: object, changed: list[str], strict: bool = True
) -> None:
    try:
        module.load_state_dict(weights, strict)
    except RuntimeError as error:
        change = f" with {', '.join(changed)} changed" if changed else ""
        cause = str(error).splitlines()[1].strip()[:200]
        raise InputError(f"{name}: its weights do not fit {type(module).__name__}{change}: {cause}") from error


def check_rebuilds(module: Configurable) -> None:
    """Refuse a module that its settings no longer describe, such as one with a part replaced."""
    name = type(module).__name__
    with torch.random.fork_rng(devices=[]):
        fresh = untrained(module)
    ours, theirs = ({path: _identity(x) for path, x in one.named_modules() if path} for one in (module, fresh))
    advice = "a file could not rebuild it, so give parts to the constructor, or keep its state_dict yourself"
    for path in ours | theirs:
        found, built = ours.get(path), theirs.get(path)
        if found != built and not (found and built and issubclass(built[0], LazyModuleMixin)):
            raise InputError(f"{name}: {path} was changed after the memory was built; {advice}")
    try:
        load_weights(fresh, module.state_dict(), name, [])
    except InputError as error:
        raise InputError(f"{error}; {advice}") from error


def modules_in(value: Any) -> Iterator[nn.Module]:
    """The modules among settings."""
    if isinstance(value, nn.Module):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from modules_in(item)


def _identity(module: nn.Module) -> tuple[type, dict[str, Any]]:
    """Its class, and those of its constructor's plain arguments that it keeps under their own names."""
    kept = vars(module) | (module.settings if isinstance(module, Configurable) else {})
    if "Dropout" in type(module).__name__:  # schedules change its rate, which no answer depends on
        return type(module), {}
    names = constructor_parameters(type(module)).keys() & kept.keys()
    return type(module), {name: kept[name] for name in names if _is_plain(kept[name])}


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | str)


def _arguments_of(module: nn.Module) -> dict[str, Any] | None:
    """What built ``module``, where that is known."""
    if isinstance(module, Configurable):
        return module.arguments()
    _, *parameters = inspect.signature(type(module).__init__).parameters
    takes_none = not parameters or type(module).__init__ is nn.Module.__init__
    return vars(module).get(_ARGUMENTS, {} if takes_none else None)


def _built(kind: type[Built], arguments: dict[str, Any]) -> Built:
    module = construct(kind, arguments, class_path(kind))
    if not isinstance(module, Configurable):
        vars(module)[_ARGUMENTS] = arguments
    return module


def _renewed(value: Any) -> Any:
    return untrained(value) if isinstance(value, nn.Module) else _each(value, _renewed)


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    """A list, tuple or dictionary with its items changed; anything else as it is."""
    if type(value) is dict:
        return {key: change(item) for key, item in value.items()}
    return type(value)(map(change, value)) if type(value) in (list, tuple) else value
