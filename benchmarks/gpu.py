"""Everything that needs a GPU, within ten minutes: ``python benchmarks/gpu.py --out results/gpu``.

| Part | Runs | Goal on an H100 |
|---|---|---|
| tests | The tests marked `cuda` | They pass |
| stream | gpu_stream.py | 640 x 480 is tracked at 100 frames a second, and read in 10 ms |
| training | gpu_training.py | The GPU is 70 % busy, and the yard reaches 0.99 within 60 s |
| renderer | splat_speed.py | 12 times gsplat in the mean, 3 times on `single`, 7 times with large radii |

Each part is a process with a share of the time, and gets what the earlier ones left over. One that fails or runs out
does not stop the others. It needs the extras `dev` and `benchmarks`. gsplat compiles itself on first use, which takes
minutes, so use it once before. `--tiny` checks the script itself, on the CPU.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from vin.exams.report import print_table

ROOT = Path(__file__).resolve().parents[1]


class Part(NamedTuple):
    share: float  # of the time
    command: str
    tiny: str


PARTS = {
    "tests": Part(
        0.4,
        "-m pytest -q -m cuda -n 8",
        "-m pytest -q -m cuda tests/test_cuda.py -k bf16-yard",
    ),
    "stream": Part(
        0.15,
        "benchmarks/gpu_stream.py --out OUT",
        "benchmarks/gpu_stream.py --out OUT --size 32 24 --frames 8 --at_once 4 --reads 1",
    ),
    "training": Part(
        0.25,
        "benchmarks/gpu_training.py --out OUT --points 4",
        "benchmarks/gpu_training.py --out OUT --batch 1 --points 1 --worlds 1 --trainer.max_steps 1 "
        "--data.yard.questions 2 --data.yard.ranges.frames 17 --data.yard.validation.steps_per_lap 10",
    ),
    # It has no way to run on a CPU, so the tiny mode only starts it.
    "renderer": Part(0.2, "benchmarks/splat_speed.py --variants plain footprints", "benchmarks/splat_speed.py --help"),
}


def run(command: list[str], log: Path, seconds: float, on_cpu: bool) -> str:
    """How it ended. What it prints goes to ``log``."""
    environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {})
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), environment.get("PYTHONPATH")]))
    with log.open("w") as file:
        line = [sys.executable, "-u", *command]
        try:
            done = subprocess.run(line, cwd=ROOT, env=environment, stdout=file, stderr=file, timeout=seconds)
        except subprocess.TimeoutExpired:
            return "out of time"
    return f"failed with status {done.returncode}" if done.returncode else "done"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seconds", type=float, default=570, help="for all of them (570)")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("results/gpu"), help="each run gets a folder in it")
    options = parser.parse_args(argv)
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("no CUDA GPU was found; --tiny checks the script on the CPU")
    options.out.mkdir(parents=True, exist_ok=True)
    out = Path(tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d-"), dir=options.out)).resolve()
    end, rows = time.monotonic() + options.seconds, []
    for place, name in enumerate(options.parts):
        part, began, log = PARTS[name], time.monotonic(), out / f"{name}.log"
        words = [str(out / name) if x == "OUT" else x for x in (part.tiny if options.tiny else part.command).split()]
        seconds = (end - began) * part.share / sum(PARTS[later].share for later in options.parts[place:])
        ended = run(words, log, seconds, options.tiny)
        rows.append({"part": name, "seconds": time.monotonic() - began, "ended": ended})
        print(f"\n== {name}: {ended}", *log.read_text(errors="replace").splitlines()[-30:], sep="\n", flush=True)
    print_table(rows, title=f"On {'the CPU' if options.tiny else torch.cuda.get_device_name()}")
    print(f"The logs and results are in {out}")
    return int(any(row["ended"] != "done" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
