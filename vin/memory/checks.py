"""What a call refuses: frames that a memory cannot take, another memory's state, and values that would mislead it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from vin.errors import InputError
from vin.geometry import Camera, PinholeCamera, PoseTW, validity
from vin.memory.records import Frames, Queries
from vin.memory.state import MemoryState

if TYPE_CHECKING:
    from vin.memory.base import Memory

_OUT_OF_RANGE = 0.05  # the mean by which a picture may leave [0, 1], as noise and predictions do
_USUAL_CELL_M = 0.05  # of a scene whose depth is within MEDIAN_DEPTH_M
_EXACT = 1e-4  # rotations nearer than this are left as they are
_UNCHECKED = "or if that is so, give Frames check=False"


class _Test(NamedTuple):
    passed: Tensor  # for each frame or question
    fault: Callable[[tuple[int, ...]], str]  # what is wrong with an entry that did not pass


class _Tests(NamedTuple):
    tests: list[_Test]
    mask: Tensor

    def sound(self) -> Tensor:
        """The entries that are masked, or pass every test."""
        return reduce(torch.logical_and, (test.passed for test in self.tests), self.mask) >= self.mask

    def refuse(self, when: str = "") -> None:
        for test in self.tests:
            if len(failed := (self.mask & ~test.passed).nonzero()):
                raise InputError(when + test.fault(tuple(failed[0].tolist())))


class _Verdict(NamedTuple):
    """On its way from a device."""

    has_arrived: Callable[[], bool]
    is_sound: Tensor
    tests: list[_Tests]


_awaited: WeakKeyDictionary[Memory, list[_Verdict]] = WeakKeyDictionary()


def check_fits(memory: Memory, frames: Frames, queries: Queries, state: MemoryState | None) -> None:
    """All that shows without a look at any tensor's values."""
    batch, length = frames.mask.shape
    name = type(memory).__name__
    if memory.needs_depth and not frames.has_depth:
        raise InputError(f"depth: the frames have none, and this {name} cannot do without it")
    if memory.needs_odometry and not frames.has_odometry:
        raise InputError(f"odom_from_camera: the frames have no poses, and this {name} cannot do without them")
    if len(queries.after) != batch:
        raise ValueError(f"queries: got a batch of {len(queries.after)}; the frames have {batch}")
    if state is None and length == 0:
        raise ValueError("frames: got none; without a state at least one is needed")
    if state is not None:
        _check_maker(maker(memory), state.made_by)
        found = len(state.frames_seen), state.channels, type(state.camera), state.camera.height, state.camera.width
        needed = batch, frames.appearance.shape[2], type(frames.camera), *frames.appearance.shape[3:]
        if found != needed:
            raise ValueError(f"state: its batch, channels, camera and size are {found}; the frames have {needed}")


def maker(memory: Memory) -> dict[str, Any]:
    """What a state keeps of the memory that made it, in plain values."""
    settings = {name: memory.settings.get(name) for name in memory.state_settings}
    plain = {name: x for name, x in settings.items() if type(x) in (bool, int, float, str)}
    return {"classes": [kind.__name__ for kind in type(memory).__mro__[:-2]], "settings": plain}


def _check_maker(ours: dict[str, Any], theirs: dict[str, Any] | None) -> None:
    if theirs is None or theirs == ours:
        return
    advice = "a state belongs to the memory that made it, so give this one the frames again"
    our_class, their_class = ours["classes"][0], theirs["classes"][0]
    if our_class not in theirs["classes"] and their_class not in ours["classes"]:
        raise InputError(f"state: a {their_class} made it, and this is a {our_class}; {advice}")
    for name, value in ours["settings"].items():
        if theirs["settings"].get(name, value) != value:
            raise InputError(f"state: it was made with {name}={theirs['settings'][name]}, and not {value}; {advice}")


def check_values(
    memory: Memory, frames: Frames, queries: Queries, is_new: bool
) -> tuple[Frames, Queries, Tensor | None]:
    """Refuse values that would mislead ``memory``, and make rotations exact. ``is_new`` says that there is no state.

    On a GPU only a memory's first call waits for the verdict, and a later one is refused by a call that follows. Until
    then its faulty entries are masked, and the third result is whether there were none.
    """
    groups = []
    if frames.mask.shape[1]:
        error = validity.rotation_error(frames.odom_from_camera.R.detach())
        groups.append(_Tests(list(_frame_tests(memory, frames, error, is_new)), frames.mask))
        if (exact := _made_exact(frames.odom_from_camera, error)) is not None:
            frames = frames.replace(odom_from_camera=exact if frames.has_odometry else None)
    if queries.mask.shape[1]:
        error = validity.rotation_error(queries.current_from_target.R.detach())
        groups.append(_Tests(list(_query_tests(queries, error, -1 + is_new, frames.mask.shape[1])), queries.mask))
        if (exact := _made_exact(queries.current_from_target, error)) is not None:
            queries = Queries(queries.after, exact, queries.camera, queries.mask, queries.context)
    sound = [group.sound() for group in groups]
    if not groups or _is_on_host(frames.mask) or memory not in _awaited:
        for group, entries in zip(groups, sound, strict=True):
            if not entries.all():
                group.refuse()
        if groups and not _is_on_host(frames.mask):
            _awaited[memory] = []
        return frames, queries, None

    _refuse_earlier_calls(_awaited[memory])
    is_sound = torch.cat(sound, 1).all()
    _awaited[memory].append(_Verdict(*_send(is_sound), groups))
    if frames.mask.shape[1]:
        frames = frames.replace(mask=frames.mask & sound[0])
    if queries.mask.shape[1]:
        asked = queries.mask & sound[-1]
        queries = Queries(queries.after, queries.current_from_target, queries.camera, asked, queries.context)
    return frames, queries, is_sound


def _is_on_host(values: Tensor) -> bool:
    return not values.is_cuda


def _send(flag: Tensor) -> tuple[Callable[[], bool], Tensor]:
    """Start a copy to the host, and give a way to ask whether it is there."""
    copy, event = flag.to("cpu", non_blocking=True), torch.cuda.Event()
    event.record(torch.cuda.current_stream(flag.device))
    return event.query, copy


def _refuse_earlier_calls(awaited: list[_Verdict]) -> None:
    while awaited and awaited[0].has_arrived():
        verdict = awaited.pop(0)
        if not verdict.is_sound:
            for group in verdict.tests:
                group.refuse("in an earlier call, ")
            raise InputError("an earlier call had faulty frames or questions, whose tensors have changed since")


def _made_exact(poses: PoseTW, error: Tensor) -> PoseTW | None:
    """None where no rotation needs it."""
    is_rough = (error > _EXACT) & (error < validity.ROTATION_TOLERANCE)
    if _is_on_host(error) and not is_rough.any():
        return None
    return PoseTW.from_Rt(validity.nearest_rotation(poses.where(is_rough).R), poses.t).where(is_rough, poses)


def _frame_tests(memory: Memory, frames: Frames, error: Tensor, is_new: bool) -> Iterator[_Test]:
    if frames.has_odometry:
        yield from _pose_tests("odom_from_camera", frames.odom_from_camera, error, frames.pose_dtype)
    yield from _camera_tests(frames.camera)
    is_bounded = frames.check and memory.settings.get("appearance") in ("rgb", "labels")
    yield from _image_tests("appearance", frames.appearance.detach(), is_bounded)
    if frames.colour is not None:
        yield from _image_tests("colour", frames.colour.detach(), frames.check)
    if (confidence := frames.depth_confidence) is not None:
        is_share = ~(confidence > 1 + 1e-3).flatten(2).any(2)
        yield _Test(is_share, lambda at: f"depth_confidence: entry {list(at)} goes above 1; scale it to [0, 1]")
    if frames.check and is_new:
        yield from _plausibility_tests(frames, memory.settings.get("cell_size"))


def _query_tests(queries: Queries, error: Tensor, first: int, length: int) -> Iterator[_Test]:
    after, motion = queries.after, queries.current_from_target
    is_there = (after >= first) & (after < length)
    yield _Test(is_there, lambda at: f"after: got {int(after[at])}; it needs {first} to {length - 1}")
    yield from _pose_tests("current_from_target", motion, error, motion.dtype)
    yield from _camera_tests(queries.camera)


def _pose_tests(name: str, poses: PoseTW, error: Tensor, dtype: torch.dtype) -> Iterator[_Test]:
    poses = poses.detach()
    reach = poses.tensor().abs().amax(-1)

    def too_far(at: tuple[int, ...]) -> str:
        if not reach[at] < validity.MAX_COORDINATE_M:
            return f"is not finite, or it came from a 4 x 4 matrix and {validity.TRANSPOSED}; mend it or mask it"
        coarse = validity.coarse_positions(float(reach[at]), dtype)
        return f"holds {coarse}; give the original poses as float64, or subtract an origin before they are rounded"

    is_near = reach < min(validity.finest_reach(dtype), validity.MAX_COORDINATE_M)
    yield _Test(is_near, lambda at: f"{name}: entry {list(at)} {too_far(at)}")
    yield _Test(error < validity.ROTATION_TOLERANCE, lambda at: f"{name}: entry {list(at)}: {validity.NOT_A_ROTATION}")
    yield _Test(validity.is_right_handed(poses.R), lambda at: f"{name}: entry {list(at)}: {validity.REFLECTION}")


def _camera_tests(camera: Camera | None) -> Iterator[_Test]:
    if isinstance(camera, PinholeCamera):
        k = camera.intrinsics.detach()

        def fault(at: tuple[int, ...]) -> str:
            if not k[at].isfinite().all():
                return f"intrinsics: entry {list(at)} is not finite; mend it or mask it"
            return f"intrinsics: entry {list(at)} is {k[at].tolist()}; {validity.PINHOLE_FORM}"

        yield _Test(validity.is_pinhole(k), fault)


def _image_tests(name: str, images: Tensor, is_bounded: bool) -> Iterator[_Test]:
    def fault(at: tuple[int, ...]) -> str:
        if not images[at].isfinite().all():
            return f"{name}: entry {list(at)} is not finite; mend it or mask it"
        least, most = images[at].aminmax()
        return f"{name}: entry {list(at)} runs from {float(least):.3g} to {float(most):.3g}; scale it to [0, 1]"

    if images.numel() and is_bounded:
        yield _Test((images - images.clamp(0, 1)).abs().mean((2, 3, 4)) < _OUT_OF_RANGE, fault)
    elif images.numel():
        yield _Test(images.abs().amax((2, 3, 4)) < torch.inf, fault)


def _plausibility_tests(frames: Frames, cell_size: object) -> Iterator[_Test]:
    """Units do not change along a walk, so these are for its first call. A frame that faces a wall may come later."""
    if isinstance(camera := frames.camera, PinholeCamera):
        advice = f"give the width and height of the images that they were stated for, {_UNCHECKED}"
        size = f"do not fit images of {camera.width} x {camera.height}"
        yield _Test(validity.fits_its_images(camera), lambda at: f"intrinsics: those at {list(at)} {size}; {advice}")
    if not frames.has_depth:
        return
    depth = frames.depth.detach().float()
    measured = validity.is_measured(depth) & frames.mask[..., None, None]
    least, most = validity.MEDIAN_DEPTH_M
    if isinstance(cell_size, int | float):
        scale = cell_size / _USUAL_CELL_M
        is_odd = (depth < least * min(scale, 1)) | (depth > most * max(scale, 1))
    else:  # nothing states the scene's size, but a sensor's own units are whole numbers
        is_odd = (depth > most) & (depth == depth.round())
    is_usual = (is_odd & measured).sum((1, 2, 3)) <= 0.99 * measured.sum((1, 2, 3))

    def fault(at: tuple[int, ...]) -> str:
        median, cells = float(depth[at[0]][measured[at[0]]].median()), " with a cell_size to suit" * bool(cell_size)
        return f"depth: its median is {median:.4g} m; give it in metres{cells}, {_UNCHECKED}"

    yield _Test(is_usual[:, None].expand_as(frames.mask), fault)
