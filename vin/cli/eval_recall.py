"""``vin eval recall``: examine memories on views close to those that they have seen."""

from collections.abc import Sequence

from vin.cli.exam_options import run_exam


def main(argv: Sequence[str] | None = None) -> None:
    run_exam("recall", "Give each memory a walk without its frames 4, 12, 20, ..., and then ask for those.", argv)
