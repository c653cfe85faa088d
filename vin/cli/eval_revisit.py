"""``vin eval revisit``: examine memories on the views ahead."""

from collections.abc import Sequence

from vin.cli.exam_options import run_exam


def main(argv: Sequence[str] | None = None) -> None:
    run_exam("revisit", "Give each memory a walk up to a frame, and ask for the view after a stated motion.", argv)
