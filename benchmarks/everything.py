"""Time the modules, memories, worlds, readers, exams, training steps and commands, on a small and a larger input.

A job's gap is the growth of its time or of its peak memory, whichever is worse, over the growth of its input; for
--help it is the time over the 1 s allowed. Above 1 is a fault. Jobs that failed come first, then the worst.

A call's memory is what it adds to this process. A command is a process of its own, so its time and memory include
starting Python and importing torch, which hides some of their growth.
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from every_job import CALLS, COMMANDS, HELP, Setting
from measuring import Cost, Meter

from vin.exams.report import Report, print_table

HELP_SECONDS = 1.0
_SLOW_SECONDS = 0.1
_LEAST = Cost(0.002, 8.0)  # smaller times and sizes are mostly noise, so they count as these


@dataclass(frozen=True)
class Row:
    job: str
    gap: float | None = None
    small_s: float | None = None
    large_s: float | None = None
    time_growth: float | None = None
    small_mb: float | None = None
    large_mb: float | None = None
    memory_growth: float | None = None
    failure: str | None = None


def compare(job: str, small: Cost, large: Cost, times: int) -> Row:
    time, memory = (after / max(before, least) for before, after, least in zip(small, large, _LEAST, strict=True))
    gap = max(time, memory) / times
    return Row(job, gap, small.seconds, large.seconds, time, small.megabytes, large.megabytes, memory)


def measure(job: str, setting: Setting, meter: Meter, small: int, times: int, repeats: int) -> Row:
    if job in HELP:
        seconds = min(meter.command(HELP[job]).seconds for _ in range(repeats))
        return Row(job, seconds / HELP_SECONDS, seconds)
    costs = []
    for size in (small, small * times):
        torch.manual_seed(0)
        if job in COMMANDS:
            costs.append(meter.command(COMMANDS[job](size, setting)))
            continue
        work = CALLS[job](size, setting)
        # A first call imports, compiles and grows the heap. Only a slow job's larger input can do without one.
        if size == small or meter.device != "cpu" or costs[0].seconds < _SLOW_SECONDS:
            work()
        costs.append(min(meter.cost(work) for _ in range(repeats)))
    return compare(job, costs[0], costs[1], times)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--only", nargs="+", default=["*"], metavar="PATTERN", help="such as 'memory/*' or vin/eval-gauge")
    add("--skip", nargs="+", default=[], metavar="PATTERN", help="'vin/*' leaves out the slow commands")
    add("--list", action="store_true", help="name the jobs, and run none")
    add("--small", type=int, default=1, help="the smaller input's size; for a memory, 1 is 40 to 100 frames (1)")
    add("--times", type=int, default=10, help="how much larger the larger input is (10)")
    add("--repeats", type=int, default=3, help="of each call, of which the quickest counts (3)")
    add("--weights", nargs="+", default=[], metavar="NAME=MEMORY", help="stand-ins, as in learned-yard=runs/yard")
    add("--out", metavar="DIR", help="for results.json")
    Meter.add_options(parser)
    options = parser.parse_args(argv)

    def matches(job: str, patterns: list[str]) -> bool:
        return any(fnmatchcase(job, pattern) for pattern in patterns)

    jobs = [job for job in (*CALLS, *HELP, *COMMANDS) if matches(job, options.only) and not matches(job, options.skip)]
    if not jobs or min(options.small, options.times, options.repeats) < 1:
        parser.error("it needs a job that --list names, and --small, --times and --repeats of at least 1")
    if options.list:
        print(*jobs, sep="\n")
        return 0
    report = Report(options.out, vars(options)) if options.out else None
    meter, renamed = Meter(options.device, options.cpu_time), dict(x.partition("=")[::2] for x in options.weights)
    rows = []
    for job in jobs:
        with tempfile.TemporaryDirectory() as scratch:
            setting = Setting(options.device, Path(scratch), renamed)
            try:
                rows.append(measure(job, setting, meter, options.small, options.times, options.repeats))
            except Exception as error:  # one broken job must not cost the figures of the rest
                rows.append(Row(job, failure=f"{type(error).__name__}: {error}"[:160]))
        print(job, rows[-1].failure or f"{rows[-1].gap:.2f}", file=sys.stderr, flush=True)
    rows.sort(key=lambda row: -torch.inf if row.gap is None else -row.gap)
    print_table(rows, list(Row.__annotations__), f"Inputs {options.times} times as large; {meter}")
    if report:
        report.write(rows)
    return int(any(row.failure for row in rows))


if __name__ == "__main__":
    sys.exit(main())
