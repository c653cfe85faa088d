"""The interface that every memory shares."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor, nn

from vin.errors import InputError
from vin.geometry import Camera, PinholeCamera, PoseLike, PoseTW, as_pose
from vin.memory.checks import check_fits, check_values, maker
from vin.memory.pose_check import check_poses_explain_depth
from vin.memory.records import Context, Frames, Queries, View, check_shape
from vin.memory.state import Contents, MemoryState
from vin.modules.configurable import Configurable
from vin.modules.table import Table, align, take_rows


@dataclass(frozen=True, eq=False)
class Step:
    """The result of one call."""

    view: View  # one per question
    state: MemoryState  # after the last frame
    poses: PoseTW  # [B, T], where the memory believed each camera was when it arrived
    losses: dict[str, Tensor] = field(default_factory=dict)  # auxiliary scalars, added to the training loss
    tracked: Tensor | None = None  # [B, T], the probability that each pose is right; a call always fills it in
    context: Context | None = None  # if the queries ask for it


class Memory(Configurable):
    """Takes frames, and answers causal questions about the views ahead.

    A subclass implements `write` and `read`, and is then looped over the frames; or it overrides `run` to take
    many frames at once. Its constructor's arguments, kept in ``settings``, go into its checkpoints.

    Attributes:
        needs_depth: Frames without depth are refused.
        needs_odometry: Frames without poses are refused.
        state_settings: The settings that give a state's contents their meaning. A state made with others is refused.
        half_precision: Set by ``half()`` and ``bfloat16()``. The networks then run and answer in it, under autocast;
            the weights stay in float32, since geometry uses some of them.
    """

    needs_depth = True
    needs_odometry = True
    state_settings: tuple[str, ...] = ()
    half_precision: torch.dtype | None = None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every cast comes here, that of a model which holds this memory too."""
        single, half = (fn(torch.zeros(0, dtype=dtype)).dtype for dtype in (torch.float32, torch.float16))
        if single.itemsize >= 4:
            self.half_precision = self.half_precision if half.itemsize < 4 else None
            return super()._apply(fn, recurse)
        self.half_precision = single
        return super()._apply(lambda x: x.to(fn(x).device, torch.float32) if x.is_floating_point() else fn(x), recurse)

    def write(self, contents: Contents, frame: Frames) -> Contents:
        """Return new contents that include ``frame`` (``T`` is 1). At first ``contents`` is an empty mapping."""
        raise NotImplementedError

    def read(self, contents: Contents, odom_from_target: PoseTW, camera: Camera) -> View:
        """Predict the views from ``odom_from_target`` ``[B, Q]``."""
        raise NotImplementedError

    def locate(self, contents: Contents, frame: Frames) -> PoseTW:
        """Where ``frame``, just written, was taken, ``[B]``. Override it in a memory that corrects the odometry."""
        return frame.odom_from_camera[:, 0]

    def auxiliary_losses(self, contents: Contents) -> dict[str, Tensor]:
        """Named scalars to add to the training loss, given the contents after a call."""
        return {}

    def forward(self, frames: Frames, queries: Queries | None = None, state: MemoryState | None = None) -> Step:
        """Take in ``frames``, and answer each of ``queries`` from the frames up to its own."""
        return checked_call(self, self.run, frames, queries, state)

    def run(self, frames: Frames, queries: Queries, state: MemoryState) -> Step:
        """`forward` on checked, cleaned input. It updates the state's contents and pose; the queries have a camera."""
        contents, pose, poses = state.contents, state.pose, [frames.odom_from_camera[:, :0]]
        asked_at = set(queries.after.unique().tolist())
        answers = []
        for time in range(-1, frames.mask.shape[1]):
            if time >= 0:
                frame = frames[:, time : time + 1]
                contents = _where(frame.mask[:, 0], self.write(contents, frame), contents)
                pose = self.locate(contents, frame).where(frame.mask[:, 0], pose)
                poses.append(pose[:, None])
            if time in asked_at:
                slots, due = select(queries.after == time)
                assert queries.camera is not None
                target = pose[:, None] @ queries.current_from_target.take(slots)
                view = self.read(contents, target, queries.camera.take(slots))
                check_shape("the appearance that read gave", view.appearance.shape, (*slots.shape, "C", "H", "W"))
                answers.append((slots, due, view))
        view = collect(answers, queries, state)
        state = replace(state, contents=contents, pose=pose)
        return Step(view, state, PoseTW.cat(poses, 1), self.auxiliary_losses(contents))

    def observe(self, state: MemoryState | None, frames: Frames) -> MemoryState:
        """The state after ``frames``."""
        return self(frames, None, state).state

    def predict(self, state: MemoryState, current_from_target: PoseLike, camera: Camera | None = None) -> View:
        """The views ``[B, Q]`` after the motions ``current_from_target`` ``[B, Q]``; ``[B]`` counts as ``[B, 1]``."""
        return self._ask(state, current_from_target, camera).view

    def retrieve(
        self, state: MemoryState, current_from_target: PoseLike, k: int = 4, camera: Camera | None = None
    ) -> Context:
        """The ``k`` stored frames that best show each of the views that `predict` would give."""
        if not isinstance(k, int) or k < 1:
            raise ValueError(f"k: got {k!r}; it needs a number of frames, 1 or more")
        context = self._ask(state, current_from_target, camera, k).context
        assert context is not None
        return context

    def _ask(self, state: MemoryState, current_from_target: PoseLike, camera: Camera | None, context: int = 0) -> Step:
        motion = as_pose(current_from_target, "current_from_target")
        motion = motion[:, None] if len(motion.shape) == 1 else motion
        last, like = state.camera, state.pose.t
        appearance = like.new_zeros(len(like), 0, state.channels, last.height, last.width)
        nothing = Frames(appearance, appearance.sum(2), last[:, :0], state.pose[:, None][:, :0])
        after = torch.full(motion.shape, -1, device=motion.device)
        return self(nothing, Queries(after, motion, camera, context=context), state)


def checked_call(
    memory: Memory,
    run: Callable[[Frames, Queries, MemoryState], Step],
    frames: Frames,
    queries: Queries | None,
    state: MemoryState | None,
) -> Step:
    """Check and clean a call's input for ``run``, which does the work of ``memory``, and complete its result."""
    queries = Queries.none(frames.odom_from_camera) if queries is None else queries
    check_fits(memory, frames, queries, state)
    frames, queries, is_sound = check_values(memory, frames, queries, is_new=state is None)
    frames = _suited(frames.cleaned(), memory)
    check_poses_explain_depth(memory, frames, is_new=state is None)
    state = _empty_state(frames) if state is None else state
    frames_before, cameras = _history(frames, state)
    asked = _cleaned(queries, frames_before, cameras)
    half = memory.half_precision
    try:
        with torch.autocast(frames.mask.device.type, half) if half else nullcontext():
            step = run(frames, asked, state)
    except KeyError as error:
        if state.made_by == maker(memory) or not state.contents:
            raise
        # The state of a related class, or one from before states named their makers.
        name = type(memory).__name__
        raise InputError(f"state: it has no {error}, so no {name} made it; give this one the frames again") from error
    if queries.context and step.context is None:
        raise ValueError(f"context: got {queries.context}; {type(memory).__name__} retrieves no frames, so it needs 0")
    view = step.view.map(lambda x: x.where(align(queries.mask, x), 0)) if queries.mask.numel() else step.view
    if is_sound is not None:  # no answer to a faulty call may pass for a true one while its refusal is on the way
        view = view.map(lambda x: x.where(is_sound, torch.nan))
    if half:
        view = replace(view.map(lambda x: x.to(half)), depth=None if view.depth is None else view.depth.float())
    seen = state.frames_seen + frames.mask.sum(1)
    return replace(
        step,
        view=view,
        state=replace(step.state, camera=cameras.take(frames_before[:, -1:]), frames_seen=seen, made_by=maker(memory)),
        tracked=frames.mask.to(step.poses.dtype) if step.tracked is None else step.tracked.where(frames.mask, 0),
        context=None if step.context is None else step.context.where(queries.mask),
    )


def _cleaned(queries: Queries, frames_before: Tensor, cameras: Camera) -> Queries:
    """With a camera, and harmless values in masked questions."""
    if not queries.mask.numel():  # as in most calls of a stream
        queries = copy(queries)
        queries.camera = queries.camera or cameras[:, :0]
        return queries
    after = queries.after.where(queries.mask, frames_before.shape[1] - 2)
    camera = cameras.take(frames_before.gather(1, after + 1)) if queries.camera is None else queries.camera
    motion = queries.current_from_target.where(queries.mask)
    return Queries(after, motion, camera.where(queries.mask), queries.mask, queries.context)


def _suited(frames: Frames, memory: Memory) -> Frames:
    """With half-precision pictures in float32, for a memory whose weights are."""
    halves = {name: x for name in ("appearance", "colour") if (x := vars(frames)[name]) is not None and x.itemsize < 4}
    if halves and any(weight.itemsize >= 4 for weight in memory.parameters()):
        return frames.replace(**{name: x.float() for name, x in halves.items()})
    return frames


def select(due: Tensor) -> tuple[Tensor, Tensor]:
    """Pack the true entries of ``due`` ``[B, Q]`` to the left: their indices, and a mask for the padding."""
    slots = due.argsort(dim=1, descending=True, stable=True)[:, : int(due.sum(1).max())]
    return slots, due.gather(1, slots)


def collect(answers: Sequence[tuple[Tensor, Tensor, View]], queries: Queries, state: MemoryState) -> View:
    """Put groups of answers, each with what `select` gave for it, into the order of the questions."""
    if not answers:
        camera = queries.camera or state.camera
        return View(state.pose.t.new_zeros(*queries.after.shape, state.channels, camera.height, camera.width))
    slots, due, views = zip(*answers, strict=True)
    source = question_order(slots, due, queries)
    return views[0].map(lambda *images: take_rows(torch.cat(images, 1), source), *views[1:])


def question_order(slots: tuple[Tensor, ...], due: tuple[Tensor, ...], queries: Queries) -> Tensor:
    """Where each question's answer lies once the groups are laid end to end, ``[B, Q]``."""
    count = queries.after.shape[1]
    destination = torch.cat(slots, 1).where(torch.cat(due, 1), count)
    position = torch.arange(destination.shape[1], device=destination.device).expand_as(destination)
    return destination.new_zeros(len(destination), count + 1).scatter(1, destination, position)[:, :count]


def _empty_state(frames: Frames) -> MemoryState:
    poses = frames.odom_from_camera
    pose = PoseTW.identity(poses.shape[0], dtype=poses.dtype, device=poses.device)
    seen = torch.zeros(poses.shape[0], dtype=torch.long, device=poses.device)
    return MemoryState({}, pose, frames.appearance_camera[:, :1], frames.appearance.shape[2], seen)


def _history(frames: Frames, state: MemoryState) -> tuple[Tensor, Camera]:
    """The cameras of the state and the frames, ``[B, 1 + T]``, and for each the index of the latest unmasked one."""
    index = torch.arange(1, frames.mask.shape[1] + 1, device=frames.mask.device)
    latest = nn.functional.pad(index * frames.mask, (1, 0)).cummax(1).values
    cameras = frames.appearance_camera
    if isinstance(cameras, PinholeCamera) and isinstance(state.camera, PinholeCamera):
        cameras = replace(cameras, intrinsics=torch.cat([state.camera.intrinsics, cameras.intrinsics], 1))
    return latest, cameras


def _where(items: Tensor, new: Contents, old: Contents) -> Contents:
    """``new`` for ``items`` ``[B]``, and ``old`` for the rest."""
    if items.all():
        return new
    chosen: dict[str, Tensor | Table] = {}
    for name, part in new.items():
        before = old.get(name)
        if isinstance(part, Table):
            chosen[name] = part.where(items, before) if isinstance(before, Table) else part.keep(items[:, None])
        else:
            assert not isinstance(before, Table)
            if before is not None and before.shape != part.shape:
                shapes = f"{list(before.shape)} became {list(part.shape)}"
                raise ValueError(f"contents[{name!r}]: {shapes}; masked frames need a Table for whatever grows")
            chosen[name] = torch.where(align(items, part), part, torch.zeros_like(part) if before is None else before)
    return chosen
