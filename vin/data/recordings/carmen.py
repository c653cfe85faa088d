"""CARMEN laser logs, alone or joined to a log of corrected poses."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from vin.data.recordings.options import MAX_FRAMES, ReadOptions, check_limits
from vin.data.recordings.poses import is_known
from vin.data.recordings.source import Source
from vin.data.recordings.text import parse_numbers, read_lines
from vin.data.recordings.unreadable import FORMATS
from vin.errors import InputError
from vin.geometry import AngularCamera, PoseTW

_SCAN_MESSAGES = ("FLASER", "ROBOTLASER1", "RAWLASER1")  # the last has no pose
_PARAMETERS = {
    "robot_front_laser_max": "reach",
    **{f"laser_{name}_{what}": what for name in ("front_laser", "laser1") for what in ("resolution", "fov")},
}
# SICK scanners report no return as 81.83 to 81.91 m, and CARMEN's older driver as 50 m.
_SICK_CODES, _OLD_CODE = (81.825, 81.915), 50.0


class _Scan(NamedTuple):
    ranges: np.ndarray
    pose: np.ndarray  # the laser's x, y and heading
    time_s: float
    optics: tuple[float, ...] = ()  # the first bearing, the step and the longest range, where the message has them


class _Log(NamedTuple):
    ranges: np.ndarray  # [T, N], right to left, as logged
    reach: float | None
    poses: np.ndarray  # [T, 4, 4]
    time_s: np.ndarray
    first_bearing: float
    step: float
    dropped: dict[str, int]


def has_scans(path: Path) -> bool:
    """Tell a laser log from the other files that end in .log."""
    return any(fields[0] in _SCAN_MESSAGES for _, fields in islice(read_lines(path), 10_000))


def _count_at(fields: list[str], place: int) -> int:
    """The length of the list that follows, or one that cannot fit."""
    is_count = place < len(fields) and fields[place].isdecimal() and len(fields[place]) < 8
    return int(fields[place]) if is_count else len(fields)


def _parse_scan(fields: list[str], path: Path, line: int) -> _Scan | None:
    """None if the line is not as long as its counts say."""
    is_old, is_raw = fields[0] == "FLASER", fields[0] == "RAWLASER1"
    start = 2 if is_old else 9
    stop = start + _count_at(fields, start - 1)
    pose = stop if is_old else stop + 1 + _count_at(fields, stop)
    if stop == start or len(fields) - pose not in ((6, 9) if is_old else (3,) if is_raw else (13, 14)):
        return None
    ranges, tail = parse_numbers(fields[start:stop], path, line), ["0"] * 6 * is_raw + fields[pose:]
    numbers = parse_numbers([*tail[:3], tail[-3] if len(tail) > 6 else "nan"], path, line)
    optics = () if is_old else tuple(parse_numbers(fields[2:6], path, line)[[0, 2, 3]])
    return _Scan(ranges, numbers[:3], numbers[3], optics)


def _read_messages(path: Path) -> tuple[dict[str, list[_Scan]], dict[str, float], int]:
    """The scans by message, the laser's parameters, and 1 if the logger stopped within the last scan."""
    scans: dict[str, list[_Scan]] = {message: [] for message in _SCAN_MESSAGES}
    parameters, broken = {}, None
    for line, fields in read_lines(path):
        if broken:
            raise InputError(f"{broken}; mend or remove the line")
        if fields[0] in scans:
            if scan := _parse_scan(fields, path, line):
                scans[fields[0]].append(scan)
            else:
                broken = f"{path}, line {line}: its {len(fields)} fields are not a whole {fields[0]} message"
            if len(scans[fields[0]]) > MAX_FRAMES:
                check_limits(path, [MAX_FRAMES + 1])
        elif fields[0] == "PARAM" and fields[2:] and fields[1] in _PARAMETERS:
            parameters[_PARAMETERS[fields[1]]] = parse_numbers(fields[2:3], path, line)[0]
    if not any(scans.values()):
        cause = broken or f"{path}: it has no FLASER, ROBOTLASER1 or RAWLASER1 line"
        raise InputError(f"{cause}; {FORMATS}")
    return scans, parameters, int(broken is not None)


def _returns(ranges: np.ndarray, reach: float | None) -> np.ndarray:
    """With 0 for no return, however the scanner spelt that."""
    is_code = (ranges > _SICK_CODES[0]) & (ranges < _SICK_CODES[1])
    ranges = np.where((ranges > 0) & (ranges < (reach or _SICK_CODES[0])) & ~is_code, ranges, 0)
    # Other scanners write their own limit, which shows as a spike on top of the ranges.
    top = ranges.max()
    at_top, just_below = (ranges == top).sum(), ((ranges > 0.95 * top) & (ranges < top)).sum()
    is_spike = max(10, 5 * just_below) < at_top < 0.95 * np.count_nonzero(ranges)
    return np.where(ranges == top, 0, ranges) if is_spike or top == _OLD_CODE else ranges


def _field(beams: int, parameters: dict[str, float]) -> tuple[float, float]:
    """The first bearing and the step of a FLASER scan, which states neither. Of an even count the last is left out."""
    steps = max(beams - beams % 2, 1)
    if "resolution" in parameters:
        step = math.radians(parameters["resolution"])
    elif "fov" in parameters:  # CARMEN takes either unit
        step = (math.radians(parameters["fov"]) if parameters["fov"] > 6.3 else parameters["fov"]) / steps
    else:  # as CARMEN guesses: a SICK scanner covers 100 degrees in its finest mode
        step = math.radians(100 if steps == 400 else 180) / steps
    return -step * (beams // 2), step


def _misfit(ranges: np.ndarray, planar: np.ndarray, first: float, step: float) -> float:
    """The usual relative error of a scan's ranges, once it is moved onto a later scan."""
    scans = np.unique(np.linspace(0, len(ranges) - 1, 200).astype(int))
    later = np.minimum(scans + max(min(len(ranges) // 200, 5), 1), len(ranges) - 1)
    bearings, place = first + step * np.arange(ranges.shape[1]), planar[:, :1] + 1j * planar[:, 1:2]
    with np.errstate(all="ignore"):
        points = place[scans] + ranges[scans] * np.exp(1j * (bearings + planar[scans, 2:]))
        moved = (points - place[later]) * np.exp(-1j * planar[later, 2:])
        beam = np.nan_to_num((np.angle(moved) - first) % (2 * math.pi) / step).round().astype(int)
        seen = np.take_along_axis(ranges[later], beam.clip(0, len(bearings) - 1), 1)
        errors = np.abs(np.abs(moved) / seen - 1)[(beam < len(bearings)) & (ranges[scans] > 0) & (seen > 0)]
    return float(np.nan_to_num(errors, nan=0.1).clip(max=0.1).mean()) if len(errors) else 0.1


def _read_log(path: Path) -> _Log:
    messages, parameters, cut_short = _read_messages(path)
    every = next(filter(None, messages.values()))  # a log with several kinds holds each scan in each
    beams = Counter(len(scan.ranges) for scan in every).most_common(1)[0][0]
    scans = [scan for scan in every if len(scan.ranges) == beams]

    stated = (scan.optics for scan in messages["ROBOTLASER1"] + messages["RAWLASER1"] if len(scan.ranges) == beams)
    ranges, planar = np.stack([scan.ranges for scan in scans]), np.stack([scan.pose for scan in scans])
    field, usual = _field(beams, parameters), _field(beams, {})
    # A log repeats the settings file, which the scanner need not have followed.
    if field != usual and field[1] > 0 and 2 * _misfit(ranges, planar, *usual) < _misfit(ranges, planar, *field):
        field = usual
    first, step, reach = next(stated, (*field, parameters.get("reach")))
    longest = math.inf if reach is None else reach
    if not (abs(first) < 7 and 1e-6 < step < 7 and step * (beams - 1) < 2 * math.pi + 0.01 and longest > 0):
        raise InputError(
            f"{path}: it states {beams} beams from {first:.3g} rad in steps of {step:.3g} rad, up to {longest:.3g} m; "
            "they need to run anticlockwise within one turn"
        )
    return _Log(
        ranges,
        reach,
        PoseTW.level_camera(torch.from_numpy(planar[:, 2]), torch.from_numpy(planar[:, :2])).matrix().numpy(),
        np.array([scan.time_s for scan in scans]),
        float(first),
        float(step),
        {"cut short": cut_short, "with another number of beams": len(every) - len(scans)},
    )


def _join(raw: _Log, reference: _Log) -> np.ndarray:
    """For each raw scan, the reference scan with the same ranges, or -1. The logs' clocks cannot be trusted."""
    rows: dict[bytes, list[int]] = defaultdict(list)
    # One log may spell no return otherwise than the other, or state no reach.
    keys, reference_keys = (
        _returns(log.ranges, min(raw.reach or _OLD_CODE, _OLD_CODE)).round(3) for log in (raw, reference)
    )
    for row, ranges in enumerate(keys):
        rows[ranges.tobytes()].append(row)
    partner, latest = np.full(len(raw.ranges), -1), -1
    for row in np.flatnonzero(is_known(reference.poses)).tolist():
        equal = rows.get(reference_keys[row].tobytes(), [])
        if equal:  # a robot at rest repeats its scans, so take the next in file order
            latest = equal[min(bisect_right(equal, latest), len(equal) - 1)]
            partner[latest] = row
    return np.where(is_known(raw.poses), partner, -1)


def open_carmen_log(path: Path, options: ReadOptions) -> Source:
    log = _read_log(path)
    keep, poses, odometry, has_reference = np.ones(len(log.ranges), dtype=bool), log.poses, None, None
    dropped, notes = log.dropped, ["it has no --reference, so its own poses stand as the reference"]
    # A scanner that is logged without an odometer stays at the origin.
    has_poses = len(poses) == 1 or not (poses == poses[0]).all()
    if options.reference is not None:
        reference = _read_log(Path(options.reference))
        partner = _join(log, reference)
        shared = np.flatnonzero(partner >= 0)
        if 2 * len(shared) < min(len(reference.ranges), len(log.ranges)):
            raise InputError(
                f"{options.reference}: only {len(shared)} of its {len(reference.ranges)} scans are in {path}; "
                "set --reference to the corrected log of the same run"
            )
        # Between corrected scans, follow the odometry from the latest one.
        anchor = (np.searchsorted(shared, np.arange(len(partner)), "right") - 1).clip(0)
        with np.errstate(invalid="ignore", over="ignore"):
            poses = (reference.poses[partner[shared]] @ np.linalg.inv(log.poses[shared]))[anchor] @ log.poses
        if options.scans == "shared":
            keep = partner >= 0
        odometry, has_reference, notes = log.poses[keep] if has_poses else None, partner[keep] >= 0, []
        dropped = {**dropped, "without a corrected pose": int((~keep).sum())}
    elif not has_poses:
        notes = ["its poses never change, so it is read without any"]

    beams = min(log.ranges.shape[1], round(2 * math.pi / log.step))  # a full turn may end on its first bearing
    centre = -(log.first_bearing + (beams - 1) / 2 * log.step)
    is_full_turn = beams * log.step > 2 * math.pi - log.step / 2
    depth = _returns(log.ranges, log.reach)[keep, None, beams - 1 :: -1]
    return Source(
        depth=depth,
        camera=AngularCamera(2 * math.pi if is_full_turn else beams * log.step, beams, centre),
        world_from_camera=poses[keep] if has_poses or options.reference else None,
        up=np.array([0.0, 0.0, 1.0]),
        odom_from_camera=odometry,
        has_reference=has_reference,
        time_s=log.time_s[keep] if np.isfinite(log.time_s).all() else None,
        dropped=dropped,
        notes=tuple(notes),
    )
