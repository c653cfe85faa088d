"""The settings and weights of a learned memory of format versions 1 to 4 become today's."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from vin.memory.base import Memory
from vin.memory.building import to_stored
from vin.memory.learned import LearnedMemory
from vin.memory.learned.retrieve import Retriever
from vin.memory.migration.closer import upgrade_closer
from vin.memory.migration.decoder import EarlierDecoder
from vin.memory.migration.poses import upgrade_walk
from vin.modules.configurable import constructor_parameters

_OF_THE_DECODER = ("sharpener_widths", "retoucher_widths", "ranger_width", "temper", "plain_share")
_RETIRED = (*_OF_THE_DECODER, "even_exposure", "pose_tolerance", "track_colour", "closure_overlap")
_MARK = "reader.decoder.net.out.bias"  # a weight that every such memory has, and none of today's
_MOVED = {  # patterns, within a memory
    r"reader\.(decoder|shape)\b": r"reader.fused.\1",
    r"reader\.(adaptation|sharpener|retoucher|ranger)\b": r"decoder.\1",
}
_EVERY_POINT = 2**24
_DENSE, _SPARSE = 3.0, 32.0  # keyframe spacings, for a decoder that consults the keyframes and for one that does not
_READS = "earlier_reads"  # the setting that `_with_earlier_reads` adds


def upgrade_memory(
    kind: type[Memory], saved: dict[str, Any], overrides: Mapping[str, Any]
) -> tuple[type[Memory], dict[str, Any], Mapping[str, Any]]:
    """What to load in place of a stored memory. Only a learned one changes, or one with a learned one inside it."""
    weights, inside = saved["weights"], learned_inside(saved)
    if not inside:
        return _with_earlier_reads(kind) if _READS in saved["settings"] else kind, saved, overrides
    given = {name: x for name, x in {**saved["settings"], **overrides}.items() if name in _OF_THE_DECODER}
    settings = upgrade_settings(kind, saved["settings"])
    reads = {prefix: _read_of(weights, prefix) | given for prefix in inside}
    if kind.__init__ is LearnedMemory.__init__:
        changes = _changes(settings, reads[""])
        settings |= {name: to_stored(x, name) for name, x in changes.items()}
    else:
        kind, settings = _with_earlier_reads(kind), settings | {_READS: reads}
    weights = {renamed(name, inside): x for name, x in weights.items()}
    for prefix in inside:
        log_walk = upgrade_walk(weights[f"{prefix}tracker.odometry.noise.constant"])
        weights = {name: x for name, x in weights.items() if not name.startswith(f"{prefix}tracker.odometry.")}
        weights |= {
            f"{prefix}tracker.log_walk": log_walk,
            **Retriever().state_dict(prefix=f"{prefix}reader.retriever."),
        }
        weights = upgrade_closer(weights, prefix, {**saved["settings"], **overrides})
    overrides = {name: x for name, x in overrides.items() if name not in given or name in constructor_parameters(kind)}
    return kind, saved | {"settings": settings, "weights": weights}, overrides


def learned_inside(saved: Mapping[str, Any]) -> list[str]:
    """The prefix of the weights of each learned memory of an earlier release in a file."""
    names = saved.get("weights", ()) if saved["format_version"] < 5 else ()
    return [name.removesuffix(_MARK) for name in names if f".{name}".endswith(f".{_MARK}")]


def upgrade_settings(kind: type[Memory], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of an earlier release's ``settings`` that are still a memory's. A subclass keeps those that it names."""
    kept = {name: x for name, x in settings.items() if name not in _RETIRED or name in constructor_parameters(kind)}
    if isinstance(heads := kept.get("constant_heads"), list | tuple):
        kept["constant_heads"] = [name for name in heads if name != "odometry"]
    return kept


def renamed(name: str, inside: Iterable[str]) -> str:
    """Today's name of a weight, given what `learned_inside` found."""
    for prefix in inside:
        for old, new in _MOVED.items():
            name = re.sub(f"^{re.escape(prefix)}{old}", prefix + new, name)
    return name


def _read_of(weights: Mapping[str, Tensor], prefix: str) -> dict[str, Any]:
    """The settings of a read that its weights show. A subclass's file need not hold them."""

    def widths(network: str) -> tuple[int, ...]:
        pattern = re.escape(f"{prefix}reader.{network}") + r"\.down\.\d+\.enter\.bias"
        return tuple(len(x) for name, x in weights.items() if re.fullmatch(pattern, name))

    return {
        "decoder_widths": widths("decoder.net"),
        "sharpener_widths": widths("sharpener.net"),
        "retoucher_widths": widths("retoucher.together"),
        "ranger_width": len(weights.get(f"{prefix}reader.ranger.own.0.bias", ())),
    }


def _changes(settings: Mapping[str, Any], read: Mapping[str, Any]) -> dict[str, Any]:
    """The settings by which today's memory writes and reads as that one did."""
    parts = {name: x for name, x in read.items() if name in _OF_THE_DECODER}
    has_parts = settings["appearance"] == "rgb" or any(parts.values())
    return {
        "decoder": EarlierDecoder(settings["channels"], settings["appearance"], **parts) if has_parts else None,
        "decoder_widths": read["decoder_widths"],
        "blender_widths": (),
        "points": _EVERY_POINT,
        "keyframe_spacing": _DENSE if parts["retoucher_widths"] else _SPARSE,
    }


def _with_earlier_reads(kind: type[Memory]) -> type[Memory]:
    """A user's class builds its learned memories as it likes, and so with today's read. This one then swaps that."""

    def construct(self: Memory, earlier_reads: Mapping[str, Mapping[str, Any]], **settings: Any) -> None:
        kind.__init__(self, **settings)
        for prefix, read in earlier_reads.items():
            memory = self.get_submodule(prefix.removesuffix("."))
            assert isinstance(memory, LearnedMemory)
            own = {name: x for name, x in memory.settings.items() if name in constructor_parameters(LearnedMemory)}
            built = LearnedMemory(**own | _changes(own, read))
            memory.encoding, memory.writer.settings = built.encoding, built.writer.settings
            memory.reader = built.reader
            memory.decoder = memory.decoder if built.decoder is None else built.decoder

    # Under the same name, so that its files name the user's class.
    members = {"__init__": construct, "__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, (kind,), members)
