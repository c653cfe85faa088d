"""``vin map``: run a memory over a recording, and write its map and its path."""

import argparse
from collections.abc import Sequence

from vin.cli.reading import add_read_options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "vin map",
        description="Run a memory over a recording. Write its map as map.ply and its path as trajectory.txt, both in "
        "the recording's own frame, with its state and pictures of both.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("--data", required=True, metavar="PATH", help="a recording; it may lack depth or poses")
    add("--out", required=True, metavar="DIR", help="earlier results in it move to DIR/earlier")
    add(
        "--memory",
        metavar="NAME",
        help="shipped weights, a checkpoint or a run's folder; settings follow a colon, as in "
        "learned-rgbd:trust_poses=true (learned-rgbd, or learned-laser for scans)",
    )
    add(
        "--state",
        metavar="FILE",
        help="the state.pt of an earlier visit to the same place, whose map is joined once it is recognised",
    )
    add("--device", help="auto (the default), cpu or a CUDA device")
    add_read_options(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    given = vars(_parser().parse_args(argv))
    out = given.pop("out")

    from vin.exams.report import Report
    from vin.mapping.run import MapSettings, run

    settings = MapSettings(**given)
    run(settings, Report(out, settings))
