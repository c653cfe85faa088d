"""Time and peak memory of a call or of a ``vin`` command, for the benchmarks. Peak memory needs Linux and glibc."""

import argparse
import ctypes
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

Result = TypeVar("Result")

_VIN = "import sys, vin.cli; sys.exit(vin.cli.main())"
# A child's peak memory starts at its parent's, so a small process stands between this one and the command.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, used.ru_utime + used.ru_stime, used.ru_maxrss)
sys.exit(status)
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float


@dataclass(frozen=True)
class Meter:
    device: str = "cpu"
    cpu_time: bool = False

    @staticmethod
    def add_options(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--device", default="cpu")
        parser.add_argument("--cpu_time", action="store_true", help="count processor time, for a shared machine")

    def __str__(self) -> str:
        return f"{self.device}, {torch.get_num_threads()} threads, {'processor' if self.cpu_time else 'wall'} time"

    def _now(self) -> float:
        if self.device != "cpu":
            torch.cuda.synchronize(self.device)
        return time.process_time() if self.cpu_time else time.perf_counter()

    def timed(self, work: Callable[[], Result]) -> tuple[float, Result]:
        start, result = self._now(), work()
        return self._now() - start, result

    def milliseconds(
        self,
        works: Sequence[Callable[[], object]],
        repeats: int,
        typical: Callable[[Sequence[float]], float] = statistics.median,
    ) -> list[float]:
        """The ``works`` take turns, so that a busy spell slows them alike. A first round warms them up."""
        _, *rounds = ([1e3 * self.timed(work)[0] for work in works] for _ in range(1 + repeats))
        return [typical(times) for times in zip(*rounds, strict=True)]

    def tensor_bytes(self, work: Callable[[], object]) -> int:
        """The most that ``work`` holds in tensors at once, apart from its inputs."""
        if self.device != "cpu":
            torch.cuda.reset_peak_memory_stats(self.device)
            before = torch.cuda.memory_allocated(self.device)
            work()
            return torch.cuda.max_memory_allocated(self.device) - before
        with torch.profiler.profile(profile_memory=True) as profile:
            work()
        events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))

    def cost(self, work: Callable[[], object]) -> Cost:
        """The memory is the most that ``work`` adds at once, on the host and the device together."""
        ctypes.CDLL(None).malloc_trim(0)  # or memory that earlier work freed would be reused unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        if self.device != "cpu":
            torch.cuda.reset_peak_memory_stats(self.device)
        before = self._peak_bytes()
        return Cost(self.timed(work)[0], (self._peak_bytes() - before) / 1e6)

    def _peak_bytes(self) -> int:
        host = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
        return host + (0 if self.device == "cpu" else torch.cuda.max_memory_allocated(self.device))

    def command(self, arguments: Sequence[object]) -> Cost:
        """Run ``vin ARGUMENTS``. The memory is the peak of the whole process, on the host."""
        line = [sys.executable, "-c", _LAUNCHER, sys.executable, "-c", _VIN, *map(str, arguments)]
        done = subprocess.run(line, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError((done.stderr.splitlines() or [f"it ended with status {done.returncode}"])[-1])
        wall, processor, kibibytes = map(float, done.stdout.split())
        return Cost(processor if self.cpu_time else wall, 1024 * kibibytes / 1e6)
