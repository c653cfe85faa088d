"""Whitespace-separated text files, plain or compressed."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vin.errors import InputError

MAX_LINE_CHARACTERS = 1_000_000
MAX_LINES = 10_000_000

OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def find_text(folder: Path, name: str) -> Path | None:
    """The file of that ``name``, plain or compressed."""
    return next((path for suffix in ("", *OPENERS) if (path := folder / f"{name}{suffix}").is_file()), None)


def read_lines(path: str | Path) -> Iterator[tuple[int, list[str]]]:
    """Yield each line's number (from 1) and fields, leaving out blank lines and ``#`` comments."""
    opener = OPENERS.get(Path(path).suffix.lower(), open)
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_LINE_CHARACTERS or number > MAX_LINES:
                    raise InputError(
                        f"{path}, line {number}: past the limit of {MAX_LINES:,} lines of "
                        f"{MAX_LINE_CHARACTERS:,} characters; split the file"
                    )
                if "\0" in line:
                    raise InputError(f"{path}, line {number}: it is not UTF-8 text; save the file as UTF-8")
                if fields := line.partition("#")[0].split():
                    yield number, fields
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: it cannot be read ({reason}); check the path and that the file is whole") from error


def parse_numbers(fields: Sequence[str], path: str | Path, line: int) -> np.ndarray:
    """``fields`` as float64, where ``inf`` and ``nan`` count as numbers."""
    try:
        return np.array(fields, dtype=np.float64)
    except ValueError as error:
        advice = "it needs numbers such as -1.25, and a # before a header"
        raise InputError(f"{path}, line {line}: {str(error)[:80]}; {advice}") from error


def _split_at_commas(fields: list[str], path: str | Path, line: int) -> list[str]:
    text = " ".join(fields)
    cells = [cell.strip() for cell in text.strip(",").split(",")] if "," in text else fields
    if any(" " in cell for cell in cells):
        raise InputError(f"{path}, line {line}: it mixes commas and spaces; write decimals with a point, as in 1.25")
    return cells


def read_table(path: str | Path, columns: int | None = None, after_line: int = 0) -> np.ndarray:
    """A file of numbers as float64 ``[rows, columns]``. By default the first row sets the number of columns."""
    rows = []
    for line, fields in read_lines(path):
        if line <= after_line:
            continue
        fields = _split_at_commas(fields, path, line)
        columns = columns or len(fields)
        if len(fields) != columns:
            raise InputError(
                f"{path}, line {line}: it has {len(fields)} fields; it needs {columns}, separated by spaces or commas"
            )
        rows.append(parse_numbers(fields, path, line))
    if not rows:
        raise InputError(f"{path}: it has no rows; it needs lines of numbers")
    return np.stack(rows)
