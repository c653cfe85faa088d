"""What `LearnedMemory` takes as settings, and the part of them that each step gets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from torch import nn

from vin.errors import InputError
from vin.modules.directions import check_basis

HEADS = ("match", "edge", "write", "erase", "shape")
_APPEARANCES = ("labels", "rgb", "latent", "none")
_LENGTHS = ("cell_size", "softness", "commit_motion", "place_spacing", "local_radius", "keyframe_spacing")
_COUNTS = ("features", "samples", "chunk", "matches", "points", "views", "capacity")
_DECODER_WIDTHS, _BLENDER_WIDTHS = (32, 48, 64), (24, 32, 48)


@dataclass(frozen=True)
class _Settings:
    """Some of the memory's arguments, under the same names."""

    channels: int
    appearance: str
    features: int
    constant_heads: Sequence[str]

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        return cls(**{field.name: settings[field.name] for field in fields(cls)})

    @property
    def keeps_appearance(self) -> bool:
        """Colour and latents are stored as they are; labels only as learned features."""
        return self.appearance in ("rgb", "latent")

    @property
    def measured_at(self) -> int | None:
        """The cells' feature that tells measured depth from guessed, if there is one."""
        return self.channels if self.keeps_appearance else None

    @property
    def stored(self) -> int:
        """How many features a cell has."""
        return (self.channels + 3) * self.keeps_appearance + self.features

    def learns(self, head: str) -> bool:
        return head not in self.constant_heads


@dataclass(frozen=True)
class EncodeSettings(_Settings):
    trust_poses: bool
    points: int
    blender_widths: Sequence[int]


@dataclass(frozen=True)
class TrackSettings(_Settings):
    matches: int
    local_radius: float
    momentum: bool

    @property
    def is_colour(self) -> bool:
        return self.appearance == "rgb"

    @property
    def steady_look(self) -> bool:
        """Labels do not change with the light or the viewpoint, so a change gives a kidnap away."""
        return self.appearance == "labels"


@dataclass(frozen=True)
class ClosureSettings(TrackSettings):
    recognise: bool
    gauge_start: bool
    pose_graph: bool


@dataclass(frozen=True)
class WriteSettings(_Settings):
    cell_size: float
    lmax: int
    erase: bool
    follow_curves: bool
    tallies: bool
    blender_widths: Sequence[int]
    capacity: int
    keyframe_spacing: float


@dataclass(frozen=True)
class ReadSettings(_Settings):
    lmax: int
    samples: int
    softness: float
    follow_curves: bool
    views: int
    decoder_widths: Sequence[int]
    blender_widths: Sequence[int]


def resolved(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The checked ``settings``, with the networks that suit the appearance where none are named."""
    is_picture = settings["appearance"] in ("rgb", "latent")
    suited = {"decoder_widths": () if is_picture else _DECODER_WIDTHS, "blender_widths": _BLENDER_WIDTHS * is_picture}
    settings = {**settings, **{name: x for name, x in suited.items() if settings[name] is None}}
    if settings["appearance"] not in _APPEARANCES:
        raise InputError(f"appearance: got {settings['appearance']!r}; it needs one of {', '.join(_APPEARANCES)}")
    if (settings["channels"] > 0) == (settings["appearance"] == "none"):
        raise InputError(f"channels: got {settings['channels']}; it needs 0 exactly when appearance is 'none'")
    for name in (*_LENGTHS, *_COUNTS):
        if not 0 < settings[name] < math.inf or (name in _COUNTS and settings[name] % 1):
            raise InputError(f"{name}: got {settings[name]}; it needs a positive {'whole ' * (name in _COUNTS)}number")
    if unknown := set(settings["constant_heads"]) - set(HEADS):
        raise InputError(f"constant_heads: got {sorted(unknown)}; the heads are {', '.join(HEADS)}")
    for name in ("surface_widths", "decoder_widths", "blender_widths"):
        if min(settings[name], default=1) < 1:
            raise InputError(f"{name}: got {settings[name]}; it needs positive numbers, or none")
    if not settings["decoder_widths"] and not (is_picture and settings["blender_widths"]):
        raise InputError("decoder_widths: got none; only colour or latents with a blender can do without a decoder")
    for name in ("encoder", "decoder"):
        if not isinstance(settings[name], nn.Module | None):
            raise InputError(f"{name}: got a {type(settings[name]).__name__}; it needs a torch.nn.Module, or None")
    check_basis(settings["lmax"], "component")
    blends_ranges = settings["appearance"] == "none" and bool(settings["blender_widths"])
    return settings | {"tallies": blends_ranges or getattr(settings["decoder"], "tallies", False)}
