"""The command line that ``vin eval revisit`` and ``vin eval recall`` share."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from vin.cli.reading import READ_OPTIONS, add_read_options
from vin.errors import InputError

_GENERATED = {"world", "worlds", "split", "batch", "steps_per_lap"}
_YARD = {"scene", "laps", "steps_per_lap"}
_SENSORS = {"monocular", "odometry", "tilt_noise", "no_depth", "no_lpips", "no_rivals"}
_OPTIONS_OF = {
    "--data": {"data", *_SENSORS, *READ_OPTIONS},
    "--yard": {"yard", *_YARD},
    "fresh yards": _GENERATED | _YARD,
    "rooms and mazes": _GENERATED | _SENSORS | {"laps", "frames", "size", "path"},
}
# An option that withholds a sensor, and those that then have nothing to act on.
_WITHOUT = {
    ("odometry", "none"): ("noise", "tilt_noise", "no_depth"),
    ("no_depth", True): ("depth_noise", "monocular"),
}


def _parser(exam: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"vin eval {exam}", description=description, argument_default=argparse.SUPPRESS)
    is_revisit, add = exam == "revisit", parser.add_argument
    add(
        "--memory",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="shipped weights, a checkpoint, a run's folder, package.Class, or none, window, keyframes, cloud, map, "
        "map-closure, occupancy, warp, sweep or track; settings follow a colon, as in warp:share=0.5,count=4"
        + ("" if is_revisit else " (learned-rgbd; for latents an untrained memory)"),
    )
    add(
        "--runs",
        nargs="+",
        action="append",
        metavar=("NAME", "RUN"),
        help="examine several runs as seeds of the one method NAME; repeat it for each method",
    )
    add("--out", required=True, metavar="DIR", help="for results.json and figures; earlier ones move to DIR/earlier")
    add("--no_controls", action="store_true", help="leave out a learned memory's emptied and untrained rows")
    add("--no_rivals", action="store_true", help="do not add warp, or whichever rival suits the data, to pictures")
    add("--no_lpips", action="store_true", help="leave out lpips, which is the slowest mark")
    add("--save_answers", action="store_true", help="also write every answer and the truth, into DIR/answers")
    add("--device", help="auto (the default), cpu or a CUDA device")

    add = parser.add_argument_group("where" + " (by default, fresh yards)" * is_revisit).add_argument
    if is_revisit:
        add("--yard", metavar="FILE", help="one yard from a JSON file; 'published' is the published one")
    add("--data", metavar="PATH", help="a recording, or a folder of them")
    add("--world", choices=("yard",) * is_revisit + ("rooms", "maze"), help="the kind of fresh world")
    add("--worlds", type=int, metavar="N", help="how many fresh worlds (40)")
    add("--seed", type=int, metavar="S", help="of the worlds and the noise (0)")
    add("--split", choices=("exam", "validation"), help="tune on validation, which shares no world with exam")
    add("--batch", type=int, metavar="N", help="fresh worlds examined at once; it changes no score")

    add = parser.add_argument_group("questions and sensors").add_argument
    add("--questions", type=int, metavar="N", help="ask at most so many about each walk, evenly spaced (all)")
    if is_revisit:
        add("--lookahead", type=int, metavar="K", help="frames (a fifth of a lap; a tenth of a walk; 4 m of scans)")
    add("--window", type=int, metavar="M", help="frames (64 in the yard; an eighth of any other walk)")
    add(
        "--noise",
        type=float,
        nargs="+",
        action="extend",
        metavar="SCALE",
        help="odometry noise, one level or several; 0 is the reference poses (a recording's own odometry, or else 0)",
    )
    add("--tilt_noise", type=float, metavar="RADIANS", help="a frame, about both level axes of the odometry (0)")
    add("--odometry", choices=("given", "none"), help="with none, a memory has to find its poses (given)")
    add("--no_depth", action="store_true", help="give a memory no depth; its answers' depth is still marked")
    add("--depth_noise", type=float, metavar="FRACTION", help="relative Gaussian noise on a memory's depth (0)")
    add("--monocular", action="store_true", help="give a memory depth as a monocular network would")

    add = parser.add_argument_group("fresh worlds").add_argument
    if is_revisit:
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
    for (name, value), others in _WITHOUT.items():
        if given.get(name) == value and (
            found := [other for other in others if given.get(other) not in (None, 0, [0])]
        ):
            withheld = f"--{name}" if value is True else f"--{name} {value}"
            raise InputError(f"--{found[0]} does not go with {withheld}; leave one of them out")
    if "laps" in given and "frames" in given:
        raise InputError("--laps and --frames both set the length of the walk; leave one of them out")


def run_exam(exam: Literal["revisit", "recall"], description: str, argv: Sequence[str] | None) -> None:
    parser = _parser(exam, description)
    given: dict[str, Any] = vars(parser.parse_args(argv))
    if exam == "revisit" and not {"memory", "runs"} & set(given):
        parser.error("give --memory or --runs")
    if exam == "recall" and not {"data", "world"} & set(given):
        parser.error("give --data or --world")
    out = given.pop("out")
    _refuse_idle_options(given)

    from vin.exams.report import Report
    from vin.exams.revisit.run import run
    from vin.exams.revisit.settings import Settings

    settings = Settings(exam=exam, **given)
    if "laps" in given:
        settings = replace(settings, frames=settings.laps * settings.steps_per_lap)
    run(settings, Report(out, settings))
