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
from vin.data.recordings.arkit_scenes import is_arkit_folder, open_arkit_folder
from vin.data.recordings.carmen import has_scans, open_carmen_log
from vin.data.recordings.colmap import colmap_models, open_colmap
from vin.data.recordings.episode_file import open_episode_file
from vin.data.recordings.frame_folder import frame_roles, open_frame_folder
from vin.data.recordings.options import ReadOptions
from vin.data.recordings.realestate import find_frames, is_camera_file, open_camera_file
from vin.data.recordings.recording import Recording
from vin.data.recordings.settling import settled
from vin.data.recordings.source import Source
from vin.data.recordings.transforms import open_transforms, transforms_files
from vin.data.recordings.tum import is_tum_folder, open_tum_folder
from vin.data.recordings.unreadable import FORMATS, describe_file, describe_folder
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


def _as_one_folder(folder: Path) -> list[_Found]:
    """The recording that a folder is, if it is one. Where it holds several formats, one with poses comes first."""
    if is_tum_folder(folder):
        return [_Found(folder, open_tum_folder)]
    if is_arkit_folder(folder):
        return [_Found(folder, open_arkit_folder)]
    roles = frame_roles(folder)
    if not roles >= {"colour", "pose"}:
        if files := transforms_files(folder):
            return [_Found(file, open_transforms) for file in files]
        if colmap_models(folder):
            return [_Found(folder, open_colmap)]
    return [_Found(folder, open_frame_folder)] if roles - {"colour"} else []


def _as_file(path: Path) -> _Found:
    if kind := describe_file(path):
        raise InputError(f"{path}: it is {kind}")
    if opener := {".npz": open_episode_file, ".json": open_transforms}.get(path.suffix.lower()):
        return _Found(path, opener)
    if is_camera_file(path):
        return _Found(path, open_camera_file)
    if _LOG_NAME.fullmatch(path.name) or _is_log(path):
        return _Found(path, open_carmen_log)
    if owners := _as_one_folder(path.parent):
        raise InputError(f"{path}: it is only a part of a recording; give {owners[0].path}")
    raise InputError(f"{path}: it is in no format that vin reads; {FORMATS}")


def _is_log(path: Path) -> bool:
    try:
        return has_scans(path)
    except InputError:  # it is not even text
        return False


def _search(folder: Path, levels: int, seen: set[Path]) -> Iterator[_Found]:
    if folder.resolve() in seen:  # links may lead in a circle
        return
    seen.add(folder.resolve())
    if found := _as_one_folder(folder):
        yield from found
        return
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__", "lost+found")))
    files = [entry for entry in entries if not entry.is_dir()]
    yield from (_Found(file, open_episode_file) for file in files if file.suffix.lower() == ".npz")
    yield from _paired([file for file in files if _LOG_NAME.fullmatch(file.name) and has_scans(file)])
    clips = [file for file in files if file.suffix.lower() == ".txt" and is_camera_file(file)]
    # Many of RealEstate10K's videos are gone, so most copies have camera files without frames.
    framed = [clip for clip in clips if len(clips) == 1 or find_frames(clip, is_alone=False)] or clips[:1]
    if len(framed) < len(clips):
        _log.warning("%s: %d of its %d camera files have no frames", folder, len(clips) - len(framed), len(clips))
    yield from (_Found(clip, open_camera_file) for clip in framed)
    for inner in filter(Path.is_dir, entries if levels else ()):
        yield from _search(inner, levels - 1, seen)


def _find(path: Path, options: ReadOptions) -> list[_Found]:
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{path}: there is no such file or folder; give a recording or a folder of them")
    found = [_as_file(path)] if path.is_file() else sorted(_search(path, MAX_FOLDER_DEPTH, set()), key=lambda x: x.path)
    if not found:
        raise InputError(f"{path}: it holds no recording; {describe_folder(path)}")
    if options.reference is not None and [entry.open for entry in found] != [open_carmen_log]:
        raise InputError(f"--reference: it holds the poses of one laser log, and {path} is not one; leave it out")
    return found


def _open(found: _Found, options: ReadOptions) -> Recording:
    source = found.open(found.path, replace(options, reference=options.reference or found.reference))
    recording = settled(found.path, source, options)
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
