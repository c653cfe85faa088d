"""Modules that remember how they were built, so that a file can build them again."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any, Self

from torch import nn


class Configurable(nn.Module):
    """A module that keeps its constructor's arguments.

    Attributes:
        settings: The arguments by name, defaults included, and those of its base classes' constructors. While a base
            class's constructor runs, it holds that one's alone.

    >>> class Scaled(Configurable):
    ...     def __init__(self, gain=1.0, bias=0.0):
    ...         super().__init__()
    >>> Scaled(2.0).settings
    {'gain': 2.0, 'bias': 0.0}
    """

    settings: dict[str, Any]
    _rebuilt_from: list[str]  # the settings that the class's own constructor takes

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        settings = _Call(cls.__init__, args, kwargs).settings
        vars(module).update(settings=settings, _rebuilt_from=list(settings))
        return module

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls):
            cls.__init__ = _recording(cls.__init__)  # type: ignore[method-assign]

    def arguments(self) -> dict[str, Any]:
        """What builds another like it: ``type(module)(**module.arguments())``."""
        return {name: self.settings[name] for name in self._rebuilt_from}


def constructor_parameters(kind: type[nn.Module]) -> dict[str, Parameter]:
    """What ``kind`` takes by name. A constructor with ``**settings`` is taken to pass them on to its base class."""
    found: dict[str, Parameter] = {}
    for owner in kind.__mro__[: kind.__mro__.index(nn.Module)]:
        if "__init__" in vars(owner):
            _, *own = inspect.signature(vars(owner)["__init__"]).parameters.values()
            found |= {x.name: x for x in own if x.name not in found and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}
            if all(x.kind != x.VAR_KEYWORD for x in own):
                break
    return found


class _Call:
    """A call to a constructor."""

    def __init__(self, constructor: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        signature = inspect.signature(constructor)
        bound = signature.bind_partial(None, *args, **kwargs)
        self.given = set(bound.arguments) | set(kwargs)
        bound.apply_defaults()
        self.settings: dict[str, Any] = {}
        self.spare_args: tuple[Any, ...] = ()
        self.spare_names: list[str] = []
        for name, value in list(bound.arguments.items())[1:]:
            kind = signature.parameters[name].kind
            if kind == Parameter.VAR_POSITIONAL:
                self.spare_args = value
            elif kind == Parameter.VAR_KEYWORD:
                self.settings, self.spare_names = self.settings | value, list(value)
            else:
                self.settings[name] = value

    def passed_on(self, inner: _Call, inner_names: list[str]) -> list[str]:
        """Those of a base class's settings that this call left to it: by ``*args``, or to their defaults."""
        by_place = zip(self.spare_args, inner.settings.items(), strict=False)
        placed = [name for ours, (name, theirs) in by_place if ours is theirs]
        forwards = (self.spare_names or placed) and set(self.spare_names) <= inner.given
        return placed + [name for name in inner_names if name not in inner.given] if forwards else []


def _recording(constructor: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(constructor)
    def construct(self: Configurable, /, *args: Any, **kwargs: Any) -> None:
        own, call = vars(self), _Call(constructor, args, kwargs)
        outer, outer_settings, outer_names = own.get("_call"), own["settings"], own["_rebuilt_from"]
        own.update(_call=call, settings=call.settings, _rebuilt_from=list(call.settings))
        constructor(self, *args, **kwargs)
        del own["_call"]
        if outer is not None:
            own["_call"], outer_names = outer, outer_names + outer.passed_on(call, own["_rebuilt_from"])
        elif type(self).__init__ is construct:
            return
        own.update(settings=own["settings"] | outer_settings, _rebuilt_from=list(dict.fromkeys(outer_names)))

    return construct
