"""The ``vin`` command. Each sub-command is a module with ``main(argv)``, imported only when it is asked for."""

import argparse
import importlib
import sys
from collections.abc import Mapping, Sequence

from vin import __version__
from vin.errors import InputError

COMMANDS = {
    "train": "train a model from a config",
    "eval": "examine models that are already trained",
    "map": "run a memory over a recording, and write its map and its path",
    "record": "record episodes into episode files",
}
EXAMS = {
    "revisit": "predict the view ahead, from a memory of the walk so far",
    "recall": "after a whole walk, show the frames that were withheld from it",
    "second-visit": "find the place again in the map of an earlier walk, and join no other building to it",
    "sweeps": "redraw the sweeps of the hand-written memories in the yard",
    "walk": "draw one walk: the paths, the map around a loop closure, and an animation",
    "places": "recognise places",
    "gauge": "recover yaw and translation between two frames of reference",
}
EXPERIMENTS = ("revisit", "gauge", "places")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. What a user can mend is one line, without a traceback."""
    try:
        module, rest = _route(_after_imports(sys.argv[1:] if argv is None else argv))
        return importlib.import_module(f"vin.cli.{module}").main(rest) or 0
    except (InputError, FloatingPointError) as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except KeyboardInterrupt:
        return 130
    print("vin: error:", " ".join(line.strip() for line in message.splitlines()), file=sys.stderr)
    return 1


def _after_imports(argv: Sequence[str]) -> list[str]:
    """Import each ``--import MODULE``, which any command takes, and return the other words."""
    parser = argparse.ArgumentParser("vin", add_help=False, allow_abbrev=False)
    parser.add_argument("--import", action="append", default=[], dest="modules")
    given, rest = parser.parse_known_args(argv)
    for module in given.modules:
        from vin.memory.classes import import_named

        import_named(module)
    return rest


def _route(argv: list[str]) -> tuple[str, list[str]]:
    """The module that serves ``argv``, and the arguments that are left for it."""
    command = _choose("vin", "command", COMMANDS, argv)
    if command == "eval":
        return f"eval_{_choose('vin eval', 'exam', EXAMS, argv[1:])}".replace("-", "_"), argv[2:]
    if command == "train":
        from vin.training.config import read_config

        experiment = read_config(argv[1:]).get("experiment", "revisit")
        if experiment not in EXPERIMENTS:
            raise InputError(f"experiment: got {experiment!r}; it needs one of {', '.join(EXPERIMENTS)}")
        return f"train_{experiment}", argv[1:]
    return command, argv[1:]


def _choose(program: str, what: str, choices: Mapping[str, str], argv: list[str]) -> str:
    parser = argparse.ArgumentParser(program, epilog=f"'{program} {what.upper()} --help' lists the options of each.")
    parser.add_argument("--version", action="version", version=f"vin {__version__}")
    parser.add_argument("--import", metavar="MODULE", help="trust a module of yours that a stored file or run names")
    options = parser.add_subparsers(dest=what, required=True)
    for name, summary in choices.items():
        options.add_parser(name, help=summary)
    return getattr(parser.parse_args(argv[:1]), what)
