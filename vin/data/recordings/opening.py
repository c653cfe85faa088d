"""Recognise what a path holds, and open it."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from vin.data.episode import Episode
from vin.data.recordings.carmen import has_scans, open_carmen_log
from vin.data.recordings.episode_file import open_episode_file
from vin.data.recordings.frame_folder import frame_roles, open_frame_folder
from vin.data.recordings.intrinsics import check_field_of_view
from vin.data.recordings.options import ReadOptions
from vin.data.recordings.plausibility import check_plausible
from vin.data.recordings.recording import Recording
from vin.data.recordings.source import Source
from vin.data.recordings.tum import is_tum_folder, open_tum_folder
from vin.errors import InputError

MAX_FOLDER_DEPTH = 4

_LOG_NAME = re.compile(r".*\.(clf|log)(\.(gz|bz2|xz))?", re.IGNORECASE)
_CORRECTED = re.compile(r"[._-]?(corrected|gfs)", re.IGNORECASE)

_log = logging.getLogger(__name__)


class _Found(NamedTuple):
    path: Path
    open: Callable[[Path, ReadOptions], Source]
    reference: Path | None = None


def _run_name(log: Path) -> str:
    return re.sub(r"[._-]?raw", "", _CORRECTED.sub("", log.name.lower())).partition(".")[0]


def _paired(logs: list[Path]) -> Iterator[_Found]:
    """A log with "corrected" in its name is the reference of the log named alike, or of the only other one."""
    corrected = [log for log in logs if _CORRECTED.search(log.name)]
    raw = [log for log in logs if log not in corrected]
    references = {
        log: next((other for other in corrected if len(logs) == 2 or _run_name(other) == _run_name(log)), None)
        for log in raw
    }
    return (_Found(log, open_carmen_log, references.get(log)) for log in logs if log not in references.values())


def _search(path: Path, levels: int, seen: set[Path]) -> Iterator[_Found]:
    if path.resolve() in seen:  # links may lead in a circle
        return
    seen.add(path.resolve())
    if path.is_file():
        yield _Found(path, open_episode_file if path.suffix.lower() == ".npz" else open_carmen_log)
    elif is_tum_folder(path):
        yield _Found(path, open_tum_folder)
    elif frame_roles(path) - {"colour"}:
        yield _Found(path, open_frame_folder)
    else:
        entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith((".", "__", "lost+found")))
        files = [entry for entry in entries if not entry.is_dir()]
        yield from (_Found(file, open_episode_file) for file in files if file.suffix.lower() == ".npz")
        yield from _paired([file for file in files if _LOG_NAME.fullmatch(file.name) and has_scans(file)])
        for folder in filter(Path.is_dir, entries if levels else ()):
            yield from _search(folder, levels - 1, seen)


def _find(path: Path, options: ReadOptions) -> list[_Found]:
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{path}: there is no such file or folder; give a recording or a folder of them")
    found = sorted(_search(path, MAX_FOLDER_DEPTH, set()), key=lambda entry: entry.path)
    if not found:
        raise InputError(
            f"{path}: it holds no recording; one is an .npz episode file, a TUM folder (rgb.txt, depth.txt, "
            "groundtruth.txt), a folder of colour, depth and pose files, or a CARMEN log (.clf or .log)"
        )
    if options.reference is not None and [entry.open for entry in found] != [open_carmen_log]:
        raise InputError(f"--reference: it holds the poses of one laser log, and {path} is not one; leave it out")
    return found


def _open(found: _Found, options: ReadOptions) -> Recording:
    source = found.open(found.path, replace(options, reference=options.reference or found.reference))
    recording = Recording(found.path, source, options)
    if options.check:
        check_field_of_view(source, found.path)
        check_plausible(recording)
    _log.log(logging.WARNING if recording.dropped or recording.notes else logging.INFO, "%s", recording.summary())
    return recording


def open_recordings(path: str | Path, options: ReadOptions | None = None) -> list[Recording]:
    """Open and check the recording at ``path``, or all those in a folder, in order of name. Images stay on disk."""
    if path == "":  # as from an unset shell variable; it would search the current directory
        raise InputError("the path of the recordings is empty; give a recording or a folder of them")
    options = options or ReadOptions()
    try:
        return [_open(found, options) for found in _find(Path(os.path.expanduser(path)), options)]
    except OSError as error:
        raise InputError(f"{error.filename or path}: it cannot be read ({error.strerror}); check the path") from error


def open_recording(path: str | Path, options: ReadOptions | None = None) -> Recording:
    """Open the one recording at ``path``."""
    first, *others = open_recordings(path, options)
    if others:
        raise InputError(f"{path}: it holds {len(others) + 1} recordings; name one, such as {first.path}")
    return first


def read_episodes(
    path: str | Path, options: ReadOptions | None = None, dtype: torch.dtype = torch.float32
) -> list[Episode]:
    """Read every recording at ``path`` whole, each as an episode with a batch of one."""
    return [recording.read(dtype=dtype) for recording in open_recordings(path, options)]
