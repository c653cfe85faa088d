"""One memory on one task. It is handed frames only up to each question, so it cannot look ahead."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from vin.data import Episode
from vin.errors import InputError
from vin.exams.revisit.paths import anchored, mark_tracking, path_error
from vin.exams.revisit.task import Marks, Result, Task
from vin.geometry import AngularCamera, PoseTW
from vin.memory import Frames, Memory, MemoryState, Step, View
from vin.memory.handwritten import HandWrittenMemory
from vin.modules.table import take_rows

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

    def observe(self, frames: Frames) -> Step:
        frames = frames.to(self.device)
        with self._timed("write"):
            step = self.memory(frames, None, self.state)
        self.state = step.state
        return step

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
            candidate.observe(clip.to(candidate.dtype).frames())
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
    keep: Callable[[bool, View], None] | None = None,
) -> list[Result]:
    """Walk ``memory`` through ``task``, and mark its answers.

    Args:
        emptied: One result is given for each entry; where it is true, the state is emptied for each question.
        device: For a memory without weights; any other runs where its weights are.
        advance: Is told how many more frames have been taken in.
        keep: Is handed each answer in turn, after whether the state was emptied for it.
    """
    first = task.clip(0, 1)
    candidate = _Candidate(memory, first, device)
    span = max(_PIXELS_AT_ONCE // first.depth[0].numel(), 1)
    due: defaultdict[int, list[int]] = defaultdict(list)
    for question, after in enumerate(task.after):
        due[after + 1].append(question)
    tallies: list[list[Marks]] = [[] for _ in emptied]
    examples: list[list[View]] = [[] for _ in emptied]
    arrivals, start, truths, pictured = [], 0, task.world_from_camera, task.shown
    with examined(memory):
        for stop in sorted({*due, *range(span, task.length, span), task.length}):
            frames = task.clip(start, stop).to(candidate.dtype).frames()
            step = candidate.observe(frames)
            arrivals.append((step.poses.tensor(), step.tracked, frames.odom_from_camera.t))
            for question in due[stop]:
                truth, motion = task.truth(question), truths[:, stop - 1, None].inverse() @ task.target_pose(question)
                for is_emptied, tally, shown in zip(emptied, tallies, examples, strict=True):
                    view = task.complete(question, candidate.predict(motion, truth, is_emptied), memory)
                    tally.append(task.mark(question, view, truth))
                    if question in pictured:
                        shown.append(view.map(lambda image: image[:1].to("cpu", copy=True)))
                    if keep:
                        keep(is_emptied, view)
            if advance:
                advance(stop - start)
            start = stop
        believed, tracked, odometry = (torch.cat(parts, 1).to(truths.t) for parts in zip(*arrivals, strict=True))
        poses = anchored(PoseTW(believed), truths)
        of_walk = _mark_walk(task, candidate, poses, tracked, odometry if frames.has_odometry else None)
    state, results = step.state, []
    given = task.length * (frames.appearance[0, 0].numel() + frames.has_depth * frames.depth[0, 0].numel())
    for is_emptied, tally, shown in zip(emptied, tallies, examples, strict=True):
        numbers = (state.reset() if is_emptied else state).numbers()
        marks = _total(task, tally) | {"numbers": numbers, "size": numbers / given} | ({} if is_emptied else of_walk)
        marks = {name: values.to("cpu", torch.float64) for name, values in marks.items()}
        alone = [_total(task, [{name: x[:1] for name, x in tally[question].items()}]) for question in pictured]
        results.append(Result(marks[task.measure], marks, poses.to("cpu"), shown, alone))
    return results


def _total(task: Task, tallies: list[Marks]) -> Marks:
    return task.total({name: torch.stack([one[name] for one in tallies], 1) for name in tallies[0]})


def _mark_walk(task: Task, candidate: _Candidate, poses: PoseTW, tracked: Tensor, odometry: Tensor | None) -> Marks:
    """The marks that no answer enters: of the believed ``poses``, of the closed trajectory, and the times."""
    memory, true, located = candidate.memory, task.world_from_camera.t, list(task.located)
    marks = task.mark_poses(poses, memory) | mark_tracking(
        tracked[:, located], (poses.t - true).norm(dim=2)[:, located]
    )
    if odometry is not None:
        marks["odometry_error"] = path_error(odometry[:, located], true[:, located])
    if callable(trajectory := getattr(memory, "trajectory", None)):
        closed = trajectory(candidate.state)
        frame = closed.frame.to(true.device)
        counts = closed.mask.to(true.device) & torch.isin(frame, frame.new_tensor(located))
        marks["closed_error"] = path_error(closed.pose.t.to(true), take_rows(true, frame.where(counts, 0)), counts)
    for name, count in (("write", task.length), ("read", len(task.after))):
        marks[f"{name}_ms"] = torch.full((task.worlds,), 1e3 * candidate.seconds[name] / count / task.worlds)
    return marks
