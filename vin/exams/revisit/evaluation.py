"""One memory on one task. It is handed frames only up to each question, so it cannot look ahead."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain

import torch

from vin.data import Episode
from vin.errors import InputError
from vin.exams.revisit.task import Marks, Result, Task
from vin.geometry import AngularCamera, PoseTW
from vin.memory import Memory, MemoryState, View
from vin.memory.handwritten import HandWrittenMemory

_PIXELS_AT_ONCE = 2**20  # of each world, handed to a memory in one call


class _Candidate:
    """A memory on its device, with its state and the time that it has taken."""

    def __init__(self, memory: Memory, like: Episode, device: torch.device | str | None) -> None:
        weights = next((x for x in chain(memory.parameters(), memory.buffers()) if x.is_floating_point()), None)
        self.memory = memory
        self.device = torch.device(device or "cpu") if weights is None else weights.device
        is_exact = isinstance(memory, HandWrittenMemory) and isinstance(like.camera, AngularCamera)
        is_double = weights is not None and weights.dtype == torch.float64
        self.dtype = torch.float64 if is_exact or is_double else torch.float32
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.state: MemoryState | None = None

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.seconds[name] += time.perf_counter() - start

    def observe(self, clip: Episode) -> PoseTW:
        frames = clip.to(self.dtype).frames().to(self.device)
        with self._timed("write"):
            step = self.memory(frames, None, self.state)
        self.state = step.state
        return step.poses

    def predict(self, motion: PoseTW, truth: Episode, emptied: bool) -> View:
        assert self.state is not None
        state = replace(self.state.reset(), pose=self.state.pose) if emptied else self.state
        camera = truth.camera.resized(truth.appearance.shape[-1], truth.appearance.shape[-2])
        with self._timed("read emptied" if emptied else "read"):
            view = self.memory.predict(state, motion.to(self.device, self.dtype), camera.to(self.device, self.dtype))
        _check_answer(view, truth)
        return replace(view, features=None).map(lambda image: image.to(truth.depth))


def _check_answer(view: View, truth: Episode) -> None:
    for name in ("appearance", "depth", "coverage", "uncertainty"):
        image, needed = getattr(view, name), list(truth.appearance.shape)
        if name != "appearance":
            del needed[2]
        if image is not None and list(image.shape) != needed:
            raise InputError(f"its answer's {name} has shape {list(image.shape)}; the question needs {needed}")
        if image is not None and not (image.isfinite().all() if name == "appearance" else not image.isnan().any()):
            raise InputError(f"its answer's {name} is not finite")


@contextmanager
def examined(model: torch.nn.Module) -> Iterator[None]:
    """Eval mode and no gradients; afterwards each part of ``model`` is back in its own mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, was_training in modes:
            module.training = was_training


def check_fit(memory: Memory, clip: Episode, device: torch.device | str | None = None) -> None:
    """Raise `InputError` unless ``memory`` can take the one frame of ``clip`` and answer about it."""
    channels = clip.appearance.shape[2]
    data = f"{channels} channels ({clip.kind}) from {'a one-row' if clip.camera.height == 1 else 'a pinhole'} camera"
    made_for = memory.settings.get("channels", channels)
    if isinstance(made_for, int) and made_for != channels:
        raise InputError(f"it was made for {made_for} channels, and the data has {data}; choose other data or weights")
    candidate = _Candidate(memory, clip, device)
    try:
        with examined(memory):
            candidate.observe(clip)
            candidate.predict(PoseTW.identity(len(clip.depth), 1), clip, emptied=False)
    except InputError:
        raise
    except (ValueError, RuntimeError) as error:
        raise InputError(f"it cannot take this data, which has {data}: {error}") from error


def evaluate(
    memory: Memory,
    task: Task,
    emptied: tuple[bool, ...] = (False,),
    device: torch.device | str | None = None,
    advance: Callable[[int], None] | None = None,
) -> list[Result]:
    """Walk ``memory`` through ``task``, and mark its answers.

    Args:
        emptied: One result is given for each entry; where it is true, the state is emptied for each question.
        device: For a memory without weights; any other runs where its weights are.
        advance: Is told how many more frames have been taken in.
    """
    first = task.clip(0, 1)
    candidate = _Candidate(memory, first, device)
    span = max(_PIXELS_AT_ONCE // first.depth[0].numel(), 1)
    questions = {after + 1: question for question, after in enumerate(task.after)}
    tallies: list[list[Marks]] = [[] for _ in emptied]
    examples: list[list[View]] = [[] for _ in emptied]
    believed, start, truths, pictured = [], 0, task.world_from_camera, task.shown
    with examined(memory):
        for stop in sorted({*questions, *range(span, task.length, span), task.length}):
            believed.append(candidate.observe(task.clip(start, stop)).to(truths.t))
            if (question := questions.get(stop)) is not None:
                truth = task.truth(question)
                motion = truths[:, stop - 1, None].inverse() @ truths[:, task.target[question], None]
                for is_emptied, tally, shown in zip(emptied, tallies, examples, strict=True):
                    view = task.complete(question, candidate.predict(motion, truth, is_emptied), memory)
                    tally.append(task.mark(question, view, truth))
                    if question in pictured:
                        shown.append(view.map(lambda image: image[:1].to("cpu", copy=True)))
            if advance:
                advance(stop - start)
            start = stop
    assert candidate.state is not None
    poses = _anchored(PoseTW.cat(believed, 1), truths)
    of_poses, results = task.mark_poses(poses, memory), []
    for is_emptied, tally, shown in zip(emptied, tallies, examples, strict=True):
        marks = task.total({name: torch.stack([one[name] for one in tally], 1) for name in tally[0]})
        marks["numbers"] = (candidate.state.reset() if is_emptied else candidate.state).numbers()
        if not is_emptied:
            marks |= of_poses
            for name, count in (("write", task.length), ("read", len(task.after))):
                marks[f"{name}_ms"] = torch.full((task.worlds,), 1e3 * candidate.seconds[name] / count / task.worlds)
        marks = {name: values.to("cpu", torch.float64) for name, values in marks.items()}
        results.append(Result(marks[task.measure], marks, poses.to("cpu"), shown))
    return results


def _anchored(believed: PoseTW, true: PoseTW) -> PoseTW:
    """The odometry frame's origin and yaw mean nothing, so they are chosen to make the first pose right."""
    turn = PoseTW.from_yaw((true[:, :1] @ believed[:, :1].inverse()).yaw(), torch.zeros_like(true.t[:, :1]))
    return PoseTW.from_Rt(turn.R, true.t[:, :1] - turn.rotate(believed.t[:, :1])) @ believed
