"""What spares a stream work when no gradient is wanted."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields
from functools import cached_property
from typing import TypeVar, cast

import torch
from torch import Tensor

from vin.geometry import PoseTW
from vin.memory.base import Step
from vin.memory.state import Contents, MemoryState

Result = TypeVar("Result", bound=Step | MemoryState)


class PostponedState(MemoryState):
    """A state whose pending frames are tracked when its pose or contents are first asked for.

    The next frame has them all tracked afresh, so it goes on from the ``draft``.
    """

    draft: MemoryState  # in which the poses of the state and its pending frames are out of date
    _finish: Callable[[MemoryState], MemoryState]

    @classmethod
    def of(cls, draft: MemoryState, finish: Callable[[MemoryState], MemoryState]) -> PostponedState:
        state = object.__new__(cls)
        known = {name: x for name, x in vars(draft).items() if name not in ("contents", "pose")}
        vars(state).update(known, draft=draft, _finish=finish)
        return state

    def __reduce__(self) -> tuple[type[MemoryState], tuple[object, ...]]:
        """A copy is a plain state, and does not take the memory along."""
        return MemoryState, tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def _finished(self) -> MemoryState:
        return self._finish(self.draft)

    @cached_property
    def contents(self) -> Contents:  # type: ignore[override]
        return self._finished.contents

    @cached_property
    def pose(self) -> PoseTW:  # type: ignore[override]
        return self._finished.pose


def draft_of(state: MemoryState | None) -> MemoryState | None:
    return getattr(state, "draft", state)


def quickly(work: Callable[[], Result]) -> Result:
    """Thousands of small operations run a quarter faster without autograd's bookkeeping."""
    if torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return work()
    with torch.inference_mode():
        done = work()
    return cast(Result, _released(done))


def _released(done: Step | MemoryState) -> Step | MemoryState:
    if isinstance(done, MemoryState):
        return done._map(_usable)
    view, state, poses = done.view.map(_usable), done.state._map(_usable), PoseTW(_usable(done.poses.tensor()))
    tracked = None if done.tracked is None else _usable(done.tracked)
    return Step(view, state, poses, done.losses, tracked, done.context and done.context.map(_usable))


def _usable(values: Tensor) -> Tensor:
    """A tensor that may later take part in training."""
    return values.clone() if values.is_inference() else values
