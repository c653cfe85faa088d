"""Count what a tracked forward pass would cost a GPU: its kernel launches, and its waits for the device.

It is counted on the CPU. A launch is an operation that computes something, so views and empty tensors are free. A wait
is one whose result the host needs before it can go on: a number, a shape that depends on values, a copy to the host, or
a decomposition that checks for failure.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import vin
from vin.data.worlds import YardWalk, fresh_yards
from vin.exams.report import Report
from vin.memory import load_memory

_FREE = {"empty", "empty_like", "new_empty", "_unsafe_view"}
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2"}
_WAITING |= {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_pinv"}
_PACKAGE = str(Path(vin.__file__).parent)


def _caller() -> str:
    """The innermost file of the package that is running."""
    frame: Any = sys._getframe()
    while frame is not None and not frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return "" if frame is None else frame.f_code.co_filename.removeprefix(_PACKAGE + "/")


def count(work: Callable[[], object]) -> tuple[Counter[str], Counter[str]]:
    """The launches and the waits of ``work``, by the file that makes them."""
    launches: Counter[str] = Counter()
    waits: Counter[str] = Counter()

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = func.overloadpacket.__name__
            if name in _WAITING:
                waits[_caller()] += 1
            if not func.is_view and name not in _FREE:
                launches[_caller()] += 1
            return func(*args, **(kwargs or {}))

    class Copies(TorchFunctionMode):
        """A CPU has nothing to dispatch for these."""

        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func in (Tensor.cpu, Tensor.tolist):
                waits[_caller()] += 1
            return func(*args, **(kwargs or {}))

    with Operations(), Copies():
        work()
    return launches, waits


def tracked_pass(memory: str = "learned-yard", yards: int = 2, frames: int = 96) -> Callable[[], object]:
    """As in training: under drift, with gradients, and with a question after every twelfth frame."""
    walk, model = fresh_yards(yards, 0, YardWalk(noise=4), stream="validation"), load_memory(memory)
    after = torch.arange(11, frames, 12).expand(yards, -1)
    given, queries = walk[:, :frames].frames(), walk.queries(after, after + 24)
    return lambda: model(given, queries)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", default="learned-yard")
    parser.add_argument("--files", type=int, default=12, help="how many of the costliest are listed (12)")
    parser.add_argument("--out", default="results/launches")
    options = parser.parse_args(argv)
    report = Report(options.out, vars(options))
    launches, waits = count(tracked_pass(options.memory))
    files = dict.fromkeys(name for counts in (launches, waits) for name, _ in counts.most_common(options.files))
    rows = [{"file": name, "launches": launches[name], "waits": waits[name]} for name in files]
    rows.append({"file": "all", "launches": launches.total(), "waits": waits.total()})
    report.finish(rows, title="Two yards of 96 frames")


if __name__ == "__main__":
    main()
