"""Running a memory over a long walk with gradients cut at a set length."""

from __future__ import annotations

import torch
from torch import Tensor

from vin.geometry import PoseTW
from vin.memory import Frames, Memory, Queries, Step
from vin.memory.base import collect, select


def unroll(memory: Memory, frames: Frames, queries: Queries, truncate: int | None) -> Step:
    """The answers of ``memory(frames, queries)``, with the state detached every ``truncate`` frames.

    Each auxiliary loss is the mean over the spans that report it.
    """
    length = frames.mask.shape[1]
    if truncate is None or length <= truncate:
        return memory(frames, queries)
    state, answers, poses, tracked = None, [], [], []
    losses: dict[str, list[Tensor]] = {}
    # The spans are counted from the end, where the questions are, so that the short one comes first.
    for end in range((length - 1) % truncate + 1, length + 1, truncate):
        start = max(end - truncate, 0)
        slots, due = select(queries.mask & (queries.after >= start) & (queries.after < end))
        camera = None if queries.camera is None else queries.camera.take(slots)
        asked = Queries(queries.after.gather(1, slots) - start, queries.current_from_target.take(slots), camera, due)
        step = memory(frames[:, start:end], asked, state)
        state = step.state.detach()
        poses.append(step.poses)
        assert step.tracked is not None
        tracked.append(step.tracked)
        if slots.shape[1]:
            answers.append((slots, due, step.view))
        for name, value in step.losses.items():
            losses.setdefault(name, []).append(value)
    means = {name: torch.stack(values).mean() for name, values in losses.items()}
    return Step(collect(answers, queries, step.state), step.state, PoseTW.cat(poses, 1), means, torch.cat(tracked, 1))
