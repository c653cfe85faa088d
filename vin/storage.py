"""Versioned files of tensors, written atomically and read without unpickling."""

import io
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch

from vin.errors import InputError


def check_output_folder(folder: Path, option: str = "--out") -> None:
    """Refuse, before any work, a ``folder`` that could not be made or written to."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"{option}: {nearest} is not a folder; choose another")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"{option}: {nearest} cannot be written to; choose another")


@contextmanager
def writing(path: str | Path) -> Iterator[None]:
    """Name ``path`` in the error of a full or read-only disk."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: it cannot be written ({error.strerror})") from error


@contextmanager
def replacing(path: str | Path) -> Iterator[BinaryIO]:
    """A file that becomes ``path`` once it is whole, so that a crash or a full disk leaves the old one."""
    partial = Path(f"{path}.{os.getpid()}.partial")
    if Path(path).is_dir() or not partial.parent.is_dir():
        raise InputError(f"{path}: it cannot be written; give the name of a file in a folder that exists")
    try:
        with writing(path):
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        if partial.exists():
            partial.unlink()


def write_atomically(path: str | Path, data: bytes | memoryview) -> None:
    with replacing(path) as file:
        file.write(data)


def save_atomically(path: str | Path, payload: Mapping[str, Any]) -> None:
    archive = io.BytesIO()  # writing to a file, torch reports a full disk as an internal error
    torch.save(payload, archive)
    write_atomically(path, archive.getbuffer())


def save_versioned(path: str | Path, kind: str, version: int, payload: Mapping[str, Any]) -> None:
    save_atomically(path, {"format": kind, "format_version": version, **payload})


def load_versioned(path: str | Path, kind: str, newest: int) -> dict[str, Any]:
    """Read a file of the given ``kind`` onto the CPU, refusing versions after ``newest``."""
    if not Path(path).is_file():
        raise InputError(f"{path}: there is no such file")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(damaged)
        payload = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # a damaged archive can raise nearly anything
        raise InputError(f"{path}: not a {kind} file, or a damaged one ({type(error).__name__})") from error
    found = payload.get("format") if isinstance(payload, dict) else None
    if found != kind:
        raise InputError(f"{path}: it holds {found or 'no vin format'}; a {kind} file is needed")
    if not isinstance(payload.get("format_version"), int):
        raise InputError(f"{path}: it is damaged, and has no format version")
    if payload["format_version"] > newest:
        raise InputError(f"{path}: its format version is {payload['format_version']}, after {newest}; upgrade vin")
    return payload
