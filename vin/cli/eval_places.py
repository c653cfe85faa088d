"""``vin eval places``: the landscape protocol, or retrieval between two folders of images."""

import argparse
from collections.abc import Sequence

from vin.errors import InputError

_LANDSCAPE_DEFAULTS = {"seed": 20260919, "landscapes": 20, "weights": "learned-places"}
_IMAGE_DEFAULTS = {
    "reference": None,
    "query": None,
    "tolerance": 0,
    "last": None,
    "backbone": None,
    "memory": None,
    "weights": "learned-places-images",
}
_LEAST = {"seed": 0, "landscapes": 1, "tolerance": 0, "last": 1}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("vin eval places", description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--out", required=True, metavar="DIR", help="where results.json, records and figures go")
    parser.add_argument("--weights", help="a run's folder or its weights.pt (default: those that ship with vin)")
    generated = parser.add_argument_group("generated landscapes")
    generated.add_argument("--seed", type=int, help="default: 20260919")
    generated.add_argument("--landscapes", type=int, metavar="N", help="each takes about 4 s (default: 20)")
    real = parser.add_argument_group("real images, in which files of the same name show the same place")
    real.add_argument("--reference", metavar="DIR", help="the images of the stored places")
    real.add_argument("--query", metavar="DIR", help="the images to recognise")
    real.add_argument("--tolerance", type=int, metavar="N", help="an answer N frames off is right (default: 0)")
    real.add_argument("--last", type=int, metavar="N", help="use only the last N references and their queries")
    real.add_argument("--memory", metavar="NAME", help="use the image encoder of this learned memory, for --weights")
    real.add_argument(
        "--backbone",
        metavar="NAME_OR_DIR",
        help="add a pretrained DINOv2: facebook/dinov2-small for the shipped weights (needs vin-memory[backbone])",
    )
    return parser


def main(argv: Sequence[str]) -> None:
    given = vars(_parser().parse_args(argv))
    out, real = given.pop("out"), "reference" in given or "query" in given
    defaults: dict = _IMAGE_DEFAULTS if real else _LANDSCAPE_DEFAULTS
    for name, value in given.items():
        if name not in defaults:
            use = "generated landscapes" if real else "--reference and --query"
            raise InputError(f"--{name}: it applies only to {use}; leave it out")
        if name in _LEAST and value < _LEAST[name]:
            raise InputError(f"--{name}: got {value}; it needs at least {_LEAST[name]}")
    if {"memory", "weights"} <= given.keys():
        raise InputError("--memory does not go with --weights; leave one of them out")
    if real and not {"reference", "query"} <= given.keys():
        raise InputError("--reference and --query: only one was given; both folders are needed")

    from vin.exams.report import Report

    settings = defaults | given
    report = Report(out, settings)
    if real:
        from vin.exams.places.images import examine_images

        examine_images(report, **settings)
    else:
        from vin.exams.places.landscapes import examine_landscapes

        examine_landscapes(report, **settings)
