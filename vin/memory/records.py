"""What a memory is given, and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from vin.geometry import Camera, PinholeCamera, PoseLike, PoseTW, as_pose
from vin.geometry.validity import is_measured
from vin.modules.table import align


def check_shape(name: str, found: Sequence[int], needed: Sequence[int | str]) -> None:
    """Raise unless ``found`` fits ``needed``, where a string stands for any size."""
    if found == needed:
        return
    if len(found) != len(needed) or any(isinstance(n, int) and f != n for f, n in zip(found, needed, strict=True)):
        raise ValueError(f"{name}: got shape {list(found)}; it needs [{', '.join(map(str, needed))}]")


def _checked_mask(mask: Tensor | None, shape: Sequence[int], device: torch.device) -> Tensor:
    if mask is None:
        return torch.ones(*shape, dtype=torch.bool, device=device)
    check_shape("mask", mask.shape, shape)
    if mask.dtype != torch.bool:
        raise TypeError(f"mask: got {mask.dtype}; it needs torch.bool")
    return mask


def at_least_single(values: Tensor) -> Tensor:
    return values if values.dtype == torch.float64 else values.float()


def _exact(camera: Camera) -> Camera:
    is_rough = isinstance(camera, PinholeCamera) and camera.intrinsics.dtype not in (torch.float32, torch.float64)
    return camera.to(torch.float32) if is_rough else camera


def _for_questions(camera: Camera, batch: int, questions: int) -> Camera:
    """A camera that is the same for all of a walk's frames serves any number of questions."""
    if isinstance(camera, PinholeCamera) and (k := camera.intrinsics).ndim == 4 and k.shape[1] not in (0, 1, questions):
        if k.stride(1) and not torch.equal(k, k[:, :1].expand_as(k)):
            raise ValueError(
                f"camera: it has {k.shape[1]} views that differ, for {questions} questions; "
                "choose one for each, as in camera.take(after)"
            )
        camera = camera[:, :1]
    return camera.expand(batch, questions)


def _check_image(name: str, image: object) -> None:
    if not isinstance(image, Tensor) or not image.is_floating_point():
        found = image.dtype if isinstance(image, Tensor) else type(image).__name__
        raise TypeError(f"{name}: got {found}; it needs a floating-point tensor (colour in [0, 1], metres)")


class Frames:
    """What the sensors gave. It has no place for the true poses.

    Args:
        appearance: ``[B, T, C, H, W]``, floating point; ``C`` may be 0.
        depth: ``[B, T, H', W']``, metres; none where it is NaN or outside 0.1 mm to 60 km. It may be finer than
            the appearance. With None, ``has_depth`` is false and ``depth`` holds zeros at the appearance's size.
        camera: The field of view that all the images share, on any pixel grid.
        odom_from_camera: ``[B, T]``, in a frame whose origin means nothing; the rivals need z up. With None,
            ``has_odometry`` is false and it holds identities. Only one of it and ``depth`` may be None.
        mask: ``[B, T]``; a masked frame is skipped, whatever it holds.
        depth_confidence: Like ``depth``, in ``[0, 1]``.
        time_s: ``[B, T]``.
        colour: ``[B, T, 3, H'', W'']``, RGB in ``[0, 1]``, where the appearance is something else, such as latents.
        check: Let a memory refuse what is possible but far more often a mistake: colour well outside ``[0, 1]``,
            depth in another unit, intrinsics of images of another size, or poses in another convention.
    """

    def __init__(
        self,
        appearance: Tensor,
        depth: Tensor | None,
        camera: Camera,
        odom_from_camera: PoseLike | None,
        mask: Tensor | None = None,
        depth_confidence: Tensor | None = None,
        time_s: Tensor | None = None,
        colour: Tensor | None = None,
        check: bool = True,
    ) -> None:
        _check_image("appearance", appearance)
        check_shape("appearance", appearance.shape, ("B", "T", "C", "H", "W"))
        shape, device = appearance.shape[:2], appearance.device
        self.has_depth, self.has_odometry = depth is not None, odom_from_camera is not None
        if depth is None and odom_from_camera is None:
            raise ValueError("depth and odom_from_camera: both are None; frames need at least one of them")
        if depth is None:
            if depth_confidence is not None:
                raise ValueError("depth_confidence: it was given without depth")
            exact = torch.promote_types(appearance.dtype, torch.float32)
            depth = torch.zeros((), dtype=exact, device=device).expand(*shape, *appearance.shape[3:])
        _check_image("depth", depth)
        check_shape("depth", depth.shape, (*shape, "H", "W"))
        if odom_from_camera is None:
            odom_from_camera = PoseTW.identity(*shape, dtype=depth.dtype, device=device)
        self.appearance, self.depth, self.camera = appearance, depth, _exact(camera).to(device).expand(*shape)
        self.odom_from_camera = as_pose(odom_from_camera, "odom_from_camera")
        check_shape("odom_from_camera", self.odom_from_camera.shape, shape)
        self.mask = _checked_mask(mask, shape, device)
        if depth_confidence is not None:
            check_shape("depth_confidence", depth_confidence.shape, depth.shape)
        if time_s is not None:
            check_shape("time_s", time_s.shape, shape)
        if colour is not None:
            _check_image("colour", colour)
            check_shape("colour", colour.shape, (*shape, 3, "H", "W"))
        self.depth_confidence, self.time_s, self.colour = depth_confidence, time_s, colour
        self.check = check
        self.pose_dtype = self.odom_from_camera.dtype  # what rounded the poses; a PoseTW holds halves as float32
        if isinstance(odom_from_camera, Tensor) and odom_from_camera.is_floating_point():
            self.pose_dtype = odom_from_camera.dtype

    @property
    def appearance_camera(self) -> Camera:
        return self.camera.resized(self.appearance.shape[-1], self.appearance.shape[-2])

    @property
    def depth_camera(self) -> Camera:
        return self.camera.resized(self.depth.shape[-1], self.depth.shape[-2])

    def _arguments(self) -> dict[str, Any]:
        return {
            "appearance": self.appearance,
            "depth": self.depth if self.has_depth else None,
            "camera": self.camera,
            "odom_from_camera": self.odom_from_camera if self.has_odometry else None,
            "mask": self.mask,
            "depth_confidence": self.depth_confidence,
            "time_s": self.time_s,
            "colour": self.colour,
        }

    def replace(self, **changes: Any) -> Frames:
        """With some of the constructor's arguments changed: ``frames.replace(odom_from_camera=None)``."""
        changes.setdefault("check", self.check)
        frames = Frames(**self._arguments() | changes)
        if "odom_from_camera" not in changes:
            frames.pose_dtype = self.pose_dtype
        return frames

    def _map(self, change: Callable[[Any], Any]) -> Frames:
        frames = self.replace(**{name: change(x) for name, x in self._arguments().items() if x is not None})
        frames.pose_dtype = self.pose_dtype
        return frames

    def __getitem__(self, index: Any) -> Frames:
        """Slice the batch and time axes, keeping both: ``frames[:, 10:20]``."""
        return self._map(lambda value: value[index])

    def to(self, device: torch.device | str) -> Frames:
        return self._map(lambda value: value.to(device))

    def cleaned(self) -> Frames:
        """With harmless values in masked frames, a depth of 0 wherever there is none, and no half geometry."""
        keep, depth, confidence = self.mask, None, self.depth_confidence
        if self.has_depth:
            depth = at_least_single(self.depth)
            measured = align(keep, depth) & is_measured(depth)
            if confidence is not None:
                measured = measured & (confidence > 0)
                confidence = at_least_single(confidence).where(measured, 0)
            depth = depth.where(measured, 0)
        return Frames(
            self.appearance.where(align(keep, self.appearance), 0),
            depth,
            self.camera.where(keep),
            self.odom_from_camera.where(keep) if self.has_odometry else None,
            keep,
            confidence,
            None if self.time_s is None else self.time_s.where(keep, 0),
            None if self.colour is None else self.colour.where(align(keep, self.colour), 0),
            self.check,
        )


class Queries:
    """Look-ahead questions.

    Args:
        after: ``[B, Q]``, the last frame of this call that each may use; -1 asks the incoming state alone.
        current_from_target: ``[B, Q]``, the motion from that frame's camera to the one asked about.
        camera: By default that frame's, at the size of its appearance.
        mask: ``[B, Q]``; a masked question is answered with zeros.
        context: How many stored frames to retrieve for each, into ``step.context``.
    """

    def __init__(
        self,
        after: Tensor,
        current_from_target: PoseLike,
        camera: Camera | None = None,
        mask: Tensor | None = None,
        context: int = 0,
    ) -> None:
        if not isinstance(context, int) or context < 0:
            raise ValueError(f"context: got {context!r}; it needs a number of frames, 0 or more")
        self.context = context
        check_shape("after", after.shape, ("B", "Q"))
        if after.is_floating_point() or after.dtype == torch.bool:
            raise TypeError(f"after: got {after.dtype}; it needs integer frame indices")
        self.current_from_target = as_pose(current_from_target, "current_from_target")
        self.after = after = after.to(self.current_from_target.device, torch.long)
        check_shape("current_from_target", self.current_from_target.shape, after.shape)
        self.camera = None if camera is None else _for_questions(_exact(camera), *after.shape).to(after.device)
        self.mask = _checked_mask(mask, after.shape, after.device)

    @classmethod
    def none(cls, like: PoseTW) -> Queries:
        """No questions, for the batch of the poses ``like`` ``[B, T]``."""
        return cls(torch.zeros(like.shape[0], 0, dtype=torch.long, device=like.device), like[:, :0])

    def __getitem__(self, index: Any) -> Queries:
        """Slice the batch and question axes, keeping both."""
        camera = None if self.camera is None else self.camera[index]
        return Queries(self.after[index], self.current_from_target[index], camera, self.mask[index], self.context)


@dataclass(frozen=True, eq=False)
class View:
    """Predicted views. A memory may leave out all but the appearance."""

    appearance: Tensor  # [B, Q, C, H, W], in the input's terms; probabilities for labels
    depth: Tensor | None = None  # [B, Q, H, W], metres
    coverage: Tensor | None = None  # [B, Q, H, W], in [0, 1]: how much of the pixel the memory had something for
    uncertainty: Tensor | None = None  # [B, Q, H, W], the expected size of the error
    features: Tensor | None = None  # [B, Q, F, H, W], the read before decoding

    def map(self, change: Callable[..., Tensor], *others: View) -> View:
        """Apply ``change`` to each image that is present, with the same image of each of ``others``."""
        names = [field.name for field in fields(self) if getattr(self, field.name) is not None]
        return View(**{name: change(*(getattr(view, name) for view in (self, *others))) for name in names})


@dataclass(frozen=True, eq=False)
class Context:
    """The stored frames that show most of each question's view, best first."""

    frame: Tensor  # [B, Q, K], their numbers in the episode; -1 where there are fewer than K
    target_from_frame: PoseTW  # [B, Q, K]
    warped: Tensor  # [B, Q, K, C, H, W], each as the question's camera would see it
    visible: Tensor  # [B, Q, K, H, W], in [0, 1]: how far each warped pixel holds
    log_prob: Tensor  # [B, Q, K]

    def map(self, change: Callable[..., Tensor], *others: Context) -> Context:
        """Apply ``change`` to each tensor, with the same tensor of each of ``others``."""
        every = [(x.frame, x.target_from_frame.tensor(), x.warped, x.visible, x.log_prob) for x in (self, *others)]
        frame, pose, warped, visible, log_prob = (change(*same) for same in zip(*every, strict=True))
        return Context(frame, PoseTW(pose), warped, visible, log_prob)

    def where(self, keep: Tensor) -> Context:
        """With no frames, identity poses and zeros for the questions ``[B, Q]`` that ``keep`` leaves out."""
        zeroed = (x.where(align(keep, x), 0) for x in (self.warped, self.visible, self.log_prob))
        return Context(self.frame.where(keep[..., None], -1), self.target_from_frame.where(keep[..., None]), *zeroed)
