"""What a user may tell the readers, and the readers' limits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Real
from pathlib import Path
from typing import Literal, TypeAlias, get_args

from vin.errors import InputError

MAX_FRAMES = 1_000_000
MAX_FRAME_NUMBERS = 50_000_000  # in one image: 16 megapixels of colour
MAX_READ_BYTES = 8 * 2**30

DepthKind: TypeAlias = Literal["z", "ray", "inverse"]


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


@dataclass(frozen=True)
class ReadOptions:
    """Each setting left at None takes what the recording or its format states.

    Args:
        intrinsics: ``fx, fy, cx, cy`` in pixels of the stored images.
        distortion: OpenCV's ``k1, k2, p1, p2`` and perhaps ``k3``, of the lens that took colour and depth.
        colour_intrinsics: As ``intrinsics``, for colour from a camera of its own.
        depth_scale: Stored depth units per metre.
        depth_kind: What is stored: z, the distance along the ray, or the inverse of z.
        max_width: Wider colour and depth images are reduced to this many columns.
        up: The up direction in the recording's own world frame.
        reference: The log that holds a laser log's corrected poses.
        scans: Keep the scans that a laser log shares with its reference, or all of them.
        time_tolerance_s: How far apart two timestamps may be and still match.
        check: Refuse implausible depths and intrinsics, and poses that the depth contradicts.
    """

    intrinsics: Sequence[float] | None = None
    depth_scale: float | None = None
    max_width: int | None = None
    up: Sequence[float] | None = None
    reference: str | Path | None = None
    scans: Literal["shared", "all"] = "shared"
    time_tolerance_s: float = 0.02
    check: bool = True
    distortion: Sequence[float] | None = None
    colour_intrinsics: Sequence[float] | None = None
    depth_kind: DepthKind = "z"

    def __post_init__(self) -> None:
        for name in ("depth_scale", "time_tolerance_s"):
            value = getattr(self, name)
            if value is not None and not (_is_number(value) and 1e-9 < value < 1e9):
                raise InputError(f"--{name}: got {value}; it needs a positive number")
        if self.max_width is not None and not (isinstance(self.max_width, int) and self.max_width > 0):
            raise InputError(f"--max_width: got {self.max_width}; it needs a whole number of pixels, at least 1")
        for name, counts, meaning in (
            ("intrinsics", [4], "fx fy cx cy"),
            ("colour_intrinsics", [4], "fx fy cx cy"),
            ("distortion", [4, 5], "k1 k2 p1 p2, and perhaps k3"),
            ("up", [3], "x y z"),
        ):
            values = getattr(self, name)
            if values is not None and not (
                hasattr(values, "__len__") and len(values) in counts and all(map(_is_number, values))
            ):
                raise InputError(f"--{name}: got {values}; it needs the {counts[0]} numbers {meaning}")
        if self.depth_kind not in get_args(DepthKind):
            raise InputError(f"--depth_kind: got {self.depth_kind!r}; it needs 'z', 'ray' or 'inverse'")
        if self.scans not in ("shared", "all"):
            raise InputError(f"--scans: got {self.scans!r}; it needs 'shared' or 'all'")


@dataclass(frozen=True, kw_only=True)
class ReadSettings:
    """`ReadOptions` as a command spells them. The settings of each command that opens recordings extend these."""

    reference: str | None = None
    scans: Literal["shared", "all"] = "shared"
    max_width: int = 160
    intrinsics: Sequence[float] | None = None
    colour_intrinsics: Sequence[float] | None = None
    distortion: Sequence[float] | None = None
    depth_scale: float | None = None
    depth_kind: DepthKind = "z"
    up: Sequence[float] | None = None
    time_tolerance_s: float = 0.02
    no_check: bool = False

    def read_options(self) -> ReadOptions:
        stated = {field.name: getattr(self, field.name) for field in fields(ReadSettings)}
        return ReadOptions(check=not stated.pop("no_check"), **stated)


def check_limits(name: str | Path, shape: Sequence[int]) -> None:
    """Refuse a stack of images ``[T, ...]`` that is empty or too large, before any of it is read."""
    if not 0 < shape[0] <= MAX_FRAMES:
        raise InputError(f"{name}: it has {shape[0]:,} frames; a recording needs from 1 to {MAX_FRAMES:,}")
    if min(shape) < 1 or math.prod(shape[1:]) > MAX_FRAME_NUMBERS:
        raise InputError(f"{name}: a frame has shape {list(shape[1:])}; it needs 1 to {MAX_FRAME_NUMBERS:,} numbers")
