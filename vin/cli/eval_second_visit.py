"""``vin eval second-visit``: examine whether memories find themselves in the map of an earlier walk."""

import argparse
from collections.abc import Sequence

from vin.cli.reading import READ_OPTIONS, add_read_options
from vin.errors import InputError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "vin eval second-visit",
        description="Give each memory one walk, and then short stretches of another walk through the same place, with "
        "no word of where they begin. It has found itself if it ends within 15 cm of the truth.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("--memory", nargs="+", metavar="NAME", help="as in 'vin eval revisit' (learned-rgbd)")
    add("--out", required=True, metavar="DIR", help="earlier results in it move to DIR/earlier")
    add("--data", nargs=2, metavar=("FIRST", "SECOND"), help="two recordings whose reference poses share one frame")
    add("--other", metavar="PATH", help="with --data, a recording of another building, none of which may be joined")
    add("--worlds", type=int, metavar="N", help="without --data, so many generated rooms with a hand-held camera (4)")
    add("--seed", type=int, metavar="S", help="of the worlds and the noise (0)")
    add("--frames", type=int, metavar="N", help="in a stretch (30)")
    add("--starts", type=int, metavar="N", help="evenly spaced stretches of each second walk (8)")
    add("--tries", type=int, metavar="N", help="stretches of other buildings, in all (100)")
    add("--noise", type=float, metavar="SCALE", help="of the odometry (0: the recording's own)")
    add("--odometry", choices=("given", "none"), help="with none, the memories get no poses (given)")
    add("--unaided", action="store_true", help="do not tell the memories that the odometry starts anew")
    add("--no_controls", action="store_true", help="leave out the untrained weights")
    add("--device", help="auto (the default), cpu or a CUDA device")
    add_read_options(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    given = vars(_parser().parse_args(argv))
    out = given.pop("out")
    if "data" in given and "worlds" in given:
        raise InputError("--worlds does not go with --data; leave one of them out")
    if "data" not in given and (idle := [name for name in ("other", *READ_OPTIONS) if name in given]):
        raise InputError(f"--{idle[0]}: it goes with recordings; give those as --data")

    from vin.exams.report import Report
    from vin.exams.second_visit.run import SecondVisitSettings, run

    settings = SecondVisitSettings(**given)
    run(settings, Report(out, settings))
