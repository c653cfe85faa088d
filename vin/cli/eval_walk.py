"""``vin eval walk``: draw what one memory makes of one walk."""

import argparse
from collections.abc import Sequence

from vin.cli.reading import READ_OPTIONS, add_read_options
from vin.errors import InputError

_GENERATED = ("world", "laps", "steps_per_lap", "scene")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "vin eval walk",
        description="Follow a memory along one walk. Draw its path beside the true one and the odometry's, its map "
        "before and after the loop closure that moved it most, and an animation of the map and the view ahead.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("--memory", required=True, metavar="NAME", help="shipped weights, a checkpoint or any other that revisit takes")
    add("--out", required=True, metavar="DIR", help="for paths.png, closure.png, walk.gif and results.json")
    add(
        "--noise",
        type=float,
        metavar="SCALE",
        help="of the odometry; 0 is the reference poses (4; on a floor plan 1; a recording's own odometry)",
    )
    add("--depth_noise", type=float, metavar="FRACTION", help="relative Gaussian noise on the memory's depth (0)")
    add("--seed", type=int, metavar="S", help="of the world and the noise (0)")
    add("--lookahead", type=int, metavar="K", help="frames (a fifth of a lap; 4 m of scans; a tenth of a recording)")
    add("--pictures", type=int, metavar="N", help="in the animation; 0 leaves it out (100)")

    add = parser.add_argument_group("a fresh world").add_argument
    add("--world", choices=("yard", "floor-plan", "rooms", "maze"), help="(yard)")
    add("--laps", type=int, metavar="L", help="(2)")
    add("--steps_per_lap", type=int, metavar="N", help="(240)")
    add("--scene", choices=("plain", "push", "twins", "kidnap"), help="in the yard (plain)")

    add = parser.add_argument_group("a recording").add_argument
    add("--data", metavar="PATH", help="a laser log, a folder with a raw and a corrected one, or an RGB-D recording")
    add_read_options(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    given = vars(_parser().parse_args(argv))
    out = given.pop("out")
    if "data" in given and (idle := [name for name in _GENERATED if name in given]):
        raise InputError(f"--{idle[0]} does not go with --data; leave one of them out")
    if "data" not in given and (idle := [name for name in READ_OPTIONS if name in given]):
        raise InputError(f"--{idle[0]}: it is about a recording; give that as --data")
    if given.get("scene", "plain") != "plain" and given.get("world", "yard") != "yard":
        raise InputError(f"--scene does not go with --world {given['world']}; only the yard has scenes")

    from vin.exams.report import Report
    from vin.exams.walk.run import WalkSettings, run

    settings = WalkSettings(**given)
    run(settings, Report(out, settings))
