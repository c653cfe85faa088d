"""What every exam hands back: a printed table, ``results.json`` and figures."""

from __future__ import annotations

import io
import json
import math
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, is_dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from scipy.special import ndtri, stdtrit

from vin import __version__
from vin.errors import InputError
from vin.storage import check_output_folder

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RESULTS = "results.json"
_UPPER_QUANTILE = 0.975


class Interval(NamedTuple):
    """A 95 % confidence interval."""

    low: float
    high: float


def mean_interval(samples: ArrayLike) -> Interval | None:
    """Student's interval for the mean of independent ``samples``; None for fewer than two.

    Pass the differences between two methods on the same worlds for a paired interval.
    """
    values = np.asarray(samples, dtype=float)
    if values.size < 2:
        return None
    half = stdtrit(values.size - 1, _UPPER_QUANTILE) * values.std(ddof=1) / math.sqrt(values.size)
    return Interval(float(values.mean() - half), float(values.mean() + half))


def share_interval(successes: int, trials: int) -> Interval:
    """Wilson's interval for a share of independent trials."""
    z = float(ndtri(_UPPER_QUANTILE))
    centre = (successes + z * z / 2) / (trials + z * z)
    half = z * math.sqrt(successes * (trials - successes) / trials + z * z / 4) / (trials + z * z)
    return Interval(max(centre - half, 0.0), min(centre + half, 1.0))


def plain(value: Any) -> Any:
    """``value`` in JSON's types. Records, tensors and paths are converted; a number that is not finite becomes None."""
    if is_dataclass(value) and not isinstance(value, type):
        return plain(asdict(value))
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return str(value) if isinstance(value, Path) else value


def label(text: str) -> str:
    """A user's ``text`` as a matplotlib label: never mathtext, and never hidden from a legend."""
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, list):
        return f"[{', '.join(map(_cell, value))}]"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.2f}" if abs(value) >= 10 else f"{value:.3f}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(value))


def print_table(rows: Sequence[Any], columns: Sequence[str] | None = None, title: str | None = None) -> None:
    """Print ``rows`` (mappings or dataclasses), never cutting a cell short.

    ``columns`` are by default the fields that hold one value, and those named ``...interval``. Empty ones are left out.
    """
    rows = plain(rows)
    if columns is None:
        fields = [(name, value) for row in rows for name, value in row.items() if value is not None]
        columns = [name for name, value in fields if not isinstance(value, list | dict) or name.endswith("interval")]
    columns = [name for name in dict.fromkeys(columns) if any(row.get(name) is not None for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in columns:
        is_text = any(isinstance(row.get(name), str) for row in rows)
        table.add_column(Text(name), justify="left" if is_text else "right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(_cell(row.get(name))) for name in columns))
    console = Console(width=10_000)
    if title:
        console.print(Text(_cell(title), style="bold"))
    console.print(table)


class Report:
    """Gathers an exam's output, and writes nothing until `finish`, so a failed run leaves nothing behind.

    Make it before the work starts: it refuses at once a folder that cannot be written. Whatever an earlier run left
    in the folder is moved to ``earlier/1``, ``earlier/2`` and so on.
    """

    def __init__(self, out: str | Path, settings: Any) -> None:
        self.out, self.settings = Path(os.path.expanduser(out)), plain(settings)
        self._files: dict[str, bytes] = {}
        self._folders: dict[str, tempfile.TemporaryDirectory[str]] = {}
        if out == "":  # as from an unset shell variable
            raise InputError("--out: got nothing; it needs a folder")
        check_output_folder(self.out / "earlier")

    def add_figure(self, name: str, figure: Figure) -> None:
        """Keep ``figure`` for ``name``.png."""
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=110, bbox_inches="tight")
        self.add_file(f"{name}.png", buffer.getvalue())

    def add_file(self, name: str, content: bytes) -> None:
        self._files[name] = content

    def add_folder(self, name: str) -> Path:
        """A scratch folder, for output too large to hold in memory. It becomes ``name`` with the other files."""
        self._folders[name] = tempfile.TemporaryDirectory(prefix="vin-")
        return Path(self._folders[name].name)

    def finish(
        self, rows: Sequence[Any], columns: Sequence[str] | None = None, title: str | None = None, **extra: Any
    ) -> Path:
        """Print the table, then `write`."""
        print_table(rows, columns, title)
        return self.write(rows, **extra)

    def write(self, rows: Sequence[Any], **extra: Any) -> Path:
        """Write the figures and ``results.json``, which also gets the ``extra`` fields."""
        names = [*self._files, *self._folders]
        results = {"rows": rows, "settings": self.settings, **extra, "files": names, "version": __version__}
        files = self._files | {RESULTS: json.dumps(plain(results), indent=1).encode() + b"\n"}
        self.out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=self.out) as staging:
            for name, content in files.items():
                Path(staging, name).write_bytes(content)
            for name, folder in self._folders.items():
                with folder:
                    Path(staging, name).mkdir()
                    for entry in Path(folder.name).iterdir():
                        shutil.move(entry, Path(staging, name))
            self._set_aside([*names, RESULTS])
            # results.json comes last, so a folder that has it is whole.
            for name in (*names, RESULTS):
                Path(staging, name).replace(self.out / name)
        print(f"Wrote {self.out / RESULTS}" + (f" and {', '.join(names)}" if names else ""))
        return self.out / RESULTS

    def _set_aside(self, names: list[str]) -> None:
        """Move the earlier run's files, and anything else in the way of ``names``, into a new folder."""
        try:
            listed = list(json.loads((self.out / RESULTS).read_bytes())["files"])
        except (OSError, ValueError, KeyError, TypeError):
            listed = []
        earlier = [path for path in self.out.iterdir() if path.name in names + listed]
        if not earlier:
            return
        archive = next(path for n in count(1) if not (path := self.out / "earlier" / str(n)).exists())
        archive.mkdir(parents=True)
        for path in sorted(earlier, key=lambda path: path.name != RESULTS):
            path.rename(archive / path.name)
        print(f"Moved the earlier results to {archive}")
