"""Train the yard's memory in bf16 for a set time: how busy is the GPU, and how soon does the score reach 0.99?

Every weight learns on whole walks at exact poses, in large batches, with none of the recipe's warm-ups.
The weights are copied at even times and scored afterwards on validation yards, so scoring takes no time from training.
A step on weights that are then thrown away compiles the kernels first; its time is reported as the start-up.
Any other option goes to the config, as in `vin train`: --optimizer.lr 0.02.
"""

import argparse
import copy
import gc
import math
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch

from vin.errors import InputError
from vin.exams.report import Report, print_table
from vin.exams.revisit import YardTask, examine_yard
from vin.memory import Memory
from vin.training.config import parse_settings
from vin.training.revisit.data import RevisitData
from vin.training.revisit.module import RevisitExperiment
from vin.training.revisit.settings import RevisitSettings
from vin.training.revisit.worlds import WorldSampler
from vin.training.runs import fit

GOAL = 0.99
_WHOLE_WALKS = {
    "warm_up": "{}",
    "memory.init_args.trust_poses": "true",
    "data.yard.questions": 64,
    "data.yard.ranges": "{frames: 209, steps_per_lap: [48, 200], exact_odometry_share: 1, exact_depth_share: 1, "
    "push_share: 0, kidnap_share: 0}",
    "data.yard.validation": "{}",
    "optimizer.lr": 0.02,
}
_QUERY = "nvidia-smi", "--query-gpu=uuid,utilization.gpu", "--format=csv,noheader,nounits"


class Snapshot(NamedTuple):
    seconds: float
    step: int
    memory: Memory


class Snapshotting(RevisitExperiment):
    """Keeps a copy of the memory whenever it is due to be validated."""

    def __init__(self, settings: RevisitSettings) -> None:
        super().__init__(RevisitData(settings))
        self.snapshots: list[Snapshot] = []
        self.began = math.inf

    def on_train_start(self) -> None:
        super().on_train_start()
        self.began = time.monotonic()

    def validate(self) -> dict[str, float]:
        self.snapshots.append(Snapshot(time.monotonic() - self.began, self.global_step, copy.deepcopy(self.model)))
        return {}


def busy_percent(answer: str, uuid: str) -> float:
    """One GPU's utilisation, from the lines of ``nvidia-smi``. Raises `ValueError` if they do not give it."""
    lines = answer.strip().splitlines()
    (line,) = lines if len(lines) == 1 else [line for line in lines if uuid in line]
    return float(line.rpartition(",")[2])


@contextmanager
def sampling(uuid: str | None) -> Iterator[list[tuple[float, float]]]:
    """A list that fills with times and utilisations. It stays empty without a GPU whose driver reports them."""
    samples: list[tuple[float, float]] = []
    stop = threading.Event()

    def watch() -> None:
        while uuid is not None and not stop.wait(0.2):
            with suppress(OSError, ValueError, subprocess.SubprocessError):
                answer = subprocess.check_output(_QUERY, text=True, timeout=5)
                samples.append((time.monotonic(), busy_percent(answer, uuid)))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield samples
    finally:
        stop.set()
        watcher.join()


def prepare(options: argparse.Namespace, overrides: Sequence[str], batch: int, warming_up: bool) -> Snapshotting:
    trainer = {
        "accelerator": options.device,
        "precision": "bf16-mixed",
        "max_steps": 1 if warming_up else "null",
        "max_minutes": options.seconds / 60,
        "validations": options.points,
        "checkpoint_seconds": 2 * options.seconds,
        "enable_progress_bar": "false",
    }
    words = ["--config", options.config, "--out", options.scratch, f"--data.yard.batch_size={batch}"]
    words += [f"--{name}={value}" for name, value in _WHOLE_WALKS.items()]
    words += [f"--trainer.{name}={value}" for name, value in trainer.items()]
    return Snapshotting(parse_settings(RevisitSettings, [*words, *overrides]))


def train(experiment: Snapshotting) -> str | None:
    """Why the run ended early, if it did. What it had reached by then is still worth reporting."""
    gc.collect()
    torch.cuda.empty_cache()
    try:
        fit(experiment, experiment.data)
    except (FloatingPointError, RuntimeError) as error:
        print(f"Training stopped: {error}", file=sys.stderr)
        return type(error).__name__
    return None


def measure(options: argparse.Namespace, overrides: Sequence[str], batch: int) -> dict[str, Any]:
    on_gpu, began = options.device == "cuda", time.monotonic()
    while train(prepare(options, overrides, batch, warming_up=True)) == "OutOfMemoryError" and batch > 1:
        batch //= 2
    experiment, start_up = prepare(options, overrides, batch, warming_up=False), time.monotonic() - began
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    with sampling(str(torch.cuda.get_device_properties(0).uuid) if on_gpu else None) as samples:
        stopped = train(experiment)
    busy = [percent for at, percent in samples if 0 <= at - experiment.began <= experiment.seconds]
    row = {
        "batch": batch,
        "start-up s": start_up,
        "training s": experiment.seconds,
        "steps": experiment.global_step,
        "busy %": statistics.fmean(busy) if busy else None,
        "samples": len(busy),
        "peak GB": torch.cuda.max_memory_allocated() / 1e9 if on_gpu else None,
        "stopped by": stopped,
    }
    print_table([row])  # now, in case the scoring is cut short

    sampler = experiment.data.samplers["yard"]
    assert isinstance(sampler, WorldSampler)
    task, curve = YardTask.fresh(options.worlds, walk=sampler.walk, split="validation"), []
    for seconds, step, memory in experiment.snapshots:
        curve.append({"seconds": seconds, "step": step, "post_iou": examine_yard(memory, task).score})
        print("{seconds:6.1f} s, step {step:5}: {post_iou:.4f}".format(**curve[-1]), flush=True)
    reached = next((point["seconds"] for point in curve if point["post_iou"] >= GOAL), None)
    return row | {
        "post_iou": curve[-1]["post_iou"] if curve else None,
        f"s to {GOAL}": reached or "never",
        "curve": curve,
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--config", default="yard", help="one whose data has a source named yard (yard)")
    parser.add_argument(
        "--batch", type=int, nargs="+", default=[128], help="a run for each; halved until it fits (128)"
    )
    parser.add_argument("--seconds", type=float, default=60, help="of training (60)")
    parser.add_argument("--points", type=int, default=6, help="times at which the weights are scored (6)")
    parser.add_argument("--worlds", type=int, default=40, help="validation yards (40)")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", metavar="DIR", help="for results.json")
    options, overrides = parser.parse_known_args(argv)
    try:
        report = Report(options.out, vars(options) | {"overrides": overrides}) if options.out else None
        with tempfile.TemporaryDirectory() as options.scratch:
            rows = [measure(options, overrides, batch) for batch in options.batch]
    except InputError as error:
        parser.error(str(error))
    device = torch.cuda.get_device_name() if options.device == "cuda" else "the CPU"
    print_table(rows, title=f"{options.config} in bf16 on {device} (targets: 70 % busy; {GOAL} within 60 s)")
    if report:
        report.write(rows, device=device)


if __name__ == "__main__":
    main()
