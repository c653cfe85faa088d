"""What `LearnedMemory` takes as settings."""

import math
from typing import Any

from vin.errors import InputError
from vin.modules.directions import check_basis

HEADS = ("match", "odometry", "edge", "write", "erase", "shape")
_APPEARANCES = ("labels", "rgb", "latent", "none")
_LENGTHS = ("cell_size", "softness", "commit_motion", "place_spacing", "local_radius")
_COUNTS = ("features", "samples", "chunk", "matches")


def check_settings(settings: dict[str, Any]) -> None:
    if settings["appearance"] not in _APPEARANCES:
        raise InputError(f"appearance: got {settings['appearance']!r}; it needs one of {', '.join(_APPEARANCES)}")
    if (settings["channels"] > 0) == (settings["appearance"] == "none"):
        raise InputError(f"channels: got {settings['channels']}; it needs 0 exactly when appearance is 'none'")
    for name in (*_LENGTHS, *_COUNTS):
        if not 0 < settings[name] < math.inf:
            raise InputError(f"{name}: got {settings[name]}; it needs a positive number")
    if unknown := set(settings["constant_heads"]) - set(HEADS):
        raise InputError(f"constant_heads: got {sorted(unknown)}; the heads are {', '.join(HEADS)}")
    if not settings["decoder_widths"] or min(settings["decoder_widths"]) < 1:
        raise InputError(f"decoder_widths: got {settings['decoder_widths']}; it needs one or more positive numbers")
    for name in ("surface_widths", "sharpener_widths", "retoucher_widths"):
        if min(settings[name], default=1) < 1:
            raise InputError(f"{name}: got {settings[name]}; it needs positive numbers, or none")
    if settings["sharpener_widths"] and (settings["appearance"] not in ("rgb", "latent") or settings["samples"] != 1):
        raise InputError("sharpener_widths: a sharpener needs an appearance of rgb or latent, and samples of 1")
    for name in ("retoucher_widths", "plain_share"):
        if settings[name] and settings["samples"] != 1:
            raise InputError(f"{name}: it needs samples of 1, and not {settings['samples']}")
    for name in ("even_exposure", "track_colour", "temper", "retoucher_widths", "plain_share"):
        if settings[name] and settings["appearance"] != "rgb":
            raise InputError(f"{name}: it needs an appearance of rgb, and not {settings['appearance']}")
    if settings["ranger_width"] < 0:
        raise InputError(f"ranger_width: got {settings['ranger_width']}; it needs a positive number, or 0 for none")
    if not 0 <= settings["closure_overlap"] < 1:
        raise InputError(f"closure_overlap: got {settings['closure_overlap']}; it needs a share, in [0, 1)")
    if not 0 <= settings["plain_share"] <= 1:
        raise InputError(f"plain_share: got {settings['plain_share']}; it needs a share, in [0, 1]")
    if not 0 <= settings["pose_tolerance"] < math.inf:
        raise InputError(f"pose_tolerance: got {settings['pose_tolerance']}; it needs 0 or a positive number")
    check_basis(settings["lmax"], "component")
