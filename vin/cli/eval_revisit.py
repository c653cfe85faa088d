"""``vin eval revisit``: examine memories on the views ahead."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

from vin.cli.reading import READ_OPTIONS, add_read_options
from vin.errors import InputError

_GENERATED = {"world", "worlds", "split", "batch", "steps_per_lap"}
_YARD = {"scene", "laps", "steps_per_lap"}
_OPTIONS_OF = {
    "--data": {"data", "monocular", *READ_OPTIONS},
    "--yard": {"yard", *_YARD},
    "fresh yards": _GENERATED | _YARD,
    "rooms and mazes": _GENERATED | {"laps", "frames", "size", "path", "monocular"},
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "vin eval revisit",
        description="Give each memory a walk up to a frame, and ask for the view after a stated motion.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add(
        "--memory",
        nargs="+",
        action="extend",
        required=True,
        metavar="NAME",
        help="none, window, keyframes, map, map-closure, occupancy, shipped weights, a checkpoint, a run's folder or "
        "package.Class; settings follow a colon, as in map:cell_size=0.04,blur=0",
    )
    add("--out", required=True, metavar="DIR", help="for results.json and figures; earlier ones move to DIR/earlier")
    add("--no_controls", action="store_true", help="leave out a learned memory's emptied and untrained rows")
    add("--device", help="auto (the default), cpu or a CUDA device")

    add = parser.add_argument_group("where (by default, fresh yards)").add_argument
    add("--yard", metavar="FILE", help="one yard from a JSON file; 'published' is the published one")
    add("--data", metavar="PATH", help="a recording, or a folder of them")
    add("--world", choices=("yard", "rooms", "maze"), help="the kind of fresh world")
    add("--worlds", type=int, metavar="N", help="how many fresh worlds (40)")
    add("--seed", type=int, metavar="S", help="of the worlds and the noise (0)")
    add("--split", choices=("exam", "validation"), help="tune on validation, which shares no world with exam")
    add("--batch", type=int, metavar="N", help="fresh worlds examined at once; it changes no score")

    add = parser.add_argument_group("questions and sensors").add_argument
    add("--lookahead", type=int, metavar="K", help="frames (a fifth of a lap; a tenth of a walk; 4 m of a laser log)")
    add("--window", type=int, metavar="M", help="frames (64 in the yard; an eighth of any other walk)")
    add(
        "--noise",
        type=float,
        nargs="+",
        action="extend",
        metavar="SCALE",
        help="odometry noise, one level or several; 0 is the reference poses (a recording's own odometry, or else 0)",
    )
    add("--depth_noise", type=float, metavar="FRACTION", help="relative Gaussian noise on a memory's depth (0)")
    add("--monocular", action="store_true", help="give a memory depth as a monocular network would")

    add = parser.add_argument_group("fresh worlds").add_argument
    add("--scene", choices=("plain", "push", "twins", "kidnap"), help="in the yard (plain)")
    add("--laps", type=int, metavar="L", help="in the yard, questions come in the last (2)")
    add("--steps_per_lap", type=int, metavar="N", help="(240)")
    add("--frames", type=int, metavar="T", help="of a walk through rooms or a maze, in place of --laps (500)")
    add("--size", type=int, metavar="PIXELS", help="of its square pictures (64)")
    add("--path", choices=("loop", "out-and-back", "mixed"), help="its shape (mixed)")

    add_read_options(parser)
    return parser


def _refuse_idle_options(given: dict[str, object]) -> None:
    """An option that would be ignored would leave the user believing in a result that was never measured."""
    fresh = "fresh yards" if given.get("world", "yard") == "yard" else "rooms and mazes"
    kind = next((f"--{name}" for name in ("data", "yard") if name in given), fresh)
    idle = set().union(*_OPTIONS_OF.values()) - _OPTIONS_OF[kind]
    for name, value in given.items():
        if name in idle and (name, value) != ("scene", "plain") and (kind, name, value) != ("--yard", "world", "yard"):
            raise InputError(f"--{name} does not go with {kind}; leave one of them out")
    if "laps" in given and "frames" in given:
        raise InputError("--laps and --frames both set the length of the walk; leave one of them out")


def main(argv: Sequence[str] | None = None) -> None:
    given = vars(_parser().parse_args(argv))
    out = given.pop("out")
    _refuse_idle_options(given)

    from vin.exams.report import Report
    from vin.exams.revisit.run import run
    from vin.exams.revisit.settings import Settings

    settings = Settings(**given)
    if "laps" in given:
        settings = replace(settings, frames=settings.laps * settings.steps_per_lap)
    run(settings, Report(out, settings))
