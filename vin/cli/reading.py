"""The options of every command that opens a recording. `ReadSettings` holds them."""

import argparse
from typing import Any

_PINHOLE = {"type": float, "nargs": 4, "metavar": ("FX", "FY", "CX", "CY")}

READ_OPTIONS: dict[str, dict[str, Any]] = {
    "reference": {"metavar": "LOG", "help": "a laser log's corrected poses"},
    "scans": {"choices": ("shared", "all"), "help": "the scans that both logs hold (the default), or every raw one"},
    "max_width": {"type": int, "metavar": "PIXELS", "help": "wider pictures are reduced to this width (160)"},
    "intrinsics": {**_PINHOLE, "help": "in pixels of the stored images"},
    "colour_intrinsics": {**_PINHOLE, "help": "where the colour comes from another camera than the depth"},
    "distortion": {"type": float, "nargs": "+", "metavar": "K", "help": "OpenCV's k1 k2 p1 p2, and perhaps k3"},
    "depth_scale": {"type": float, "metavar": "UNITS", "help": "stored depth units per metre (the format's own)"},
    "depth_kind": {"choices": ("z", "ray", "inverse"), "help": "z (the default), distance along the ray, or 1 / z"},
    "up": {"type": float, "nargs": 3, "metavar": ("X", "Y", "Z"), "help": "in the recording's world frame"},
    "time_tolerance_s": {"type": float, "metavar": "SECONDS", "help": "between timestamps that match (0.02)"},
    "no_check": {"action": "store_true", "help": "accept depths, intrinsics and poses that look wrong"},
}


def add_read_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("how to read a recording")
    for name, declaration in READ_OPTIONS.items():
        group.add_argument(f"--{name}", **declaration)
