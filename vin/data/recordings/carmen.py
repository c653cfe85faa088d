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
from vin.errors import InputError
from vin.geometry import AngularCamera, PoseTW

MAX_RANGE_M = 50.0  # the lowest of the usual spellings of "no return": 50, 81.83 and 81.91

_SCAN_MESSAGES = ("FLASER", "ROBOTLASER1")


class _Scan(NamedTuple):
    ranges: np.ndarray
    pose: np.ndarray  # the laser's x, y and heading
    time_s: float
    optics: tuple[float, ...] = ()  # the first bearing, the step and the longest range, where the message has them


class _Log(NamedTuple):
    ranges: np.ndarray  # [T, N], right to left; 0 for none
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
    is_old = fields[0] == "FLASER"
    start = 2 if is_old else 9
    stop = start + _count_at(fields, start - 1)
    pose = stop if is_old else stop + 1 + _count_at(fields, stop)
    if stop == start or len(fields) - pose not in ((6, 9) if is_old else (13, 14)):
        return None
    ranges, tail = parse_numbers(fields[start:stop], path, line), fields[pose:]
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
        elif (
            fields[0] == "PARAM"
            and fields[2:]
            and fields[1] in ("laser_front_laser_resolution", "robot_front_laser_max")
        ):
            parameters[fields[1]] = parse_numbers(fields[2:3], path, line)[0]
    if not any(scans.values()):
        cause = broken or f"{path}: it has no FLASER or ROBOTLASER1 line"
        raise InputError(
            f"{cause}; a recording is a CARMEN log, an .npz episode file, a TUM folder or a folder of frames"
        )
    return scans, parameters, int(broken is not None)


def _without_spike(ranges: np.ndarray) -> np.ndarray:
    """A scanner of shorter range writes its own limit for no return, which shows as a spike on top of the ranges."""
    top = ranges.max()
    at_top, just_below = (ranges == top).sum(), ((ranges > 0.95 * top) & (ranges < top)).sum()
    is_spike = max(10, 5 * just_below) < at_top < 0.95 * np.count_nonzero(ranges)
    return np.where(ranges == top, 0, ranges) if is_spike else ranges


def _read_log(path: Path) -> _Log:
    messages, parameters, cut_short = _read_messages(path)
    every = messages["FLASER"] or messages["ROBOTLASER1"]  # a log with both holds each scan twice
    beams = Counter(len(scan.ranges) for scan in every).most_common(1)[0][0]
    scans = [scan for scan in every if len(scan.ranges) == beams]

    # FLASER states no angles. By convention it spans half a turn, and an odd count has both ends.
    step = math.pi / max(beams - beams % 2, 1)
    if beams // 2 not in (90, 180) and "laser_front_laser_resolution" in parameters:
        step = math.radians(parameters["laser_front_laser_resolution"])
    optics = -step * (beams // 2), step, parameters.get("robot_front_laser_max", math.inf)
    first, step, longest = next((scan.optics for scan in messages["ROBOTLASER1"] if len(scan.ranges) == beams), optics)
    if not (abs(first) < 7 and 1e-6 < step < 7 and step * (beams - 1) < 2 * math.pi + 0.01 and longest > 0):
        raise InputError(
            f"{path}: it states {beams} beams from {first:.3g} rad in steps of {step:.3g} rad, up to {longest:.3g} m; "
            "they need to run anticlockwise within one turn"
        )
    ranges = np.stack([scan.ranges for scan in scans])
    planar = torch.from_numpy(np.stack([scan.pose for scan in scans]))
    return _Log(
        np.where((ranges > 0) & (ranges < min(longest, MAX_RANGE_M)), ranges, 0),
        PoseTW.level_camera(planar[:, 2], planar[:, :2]).matrix().numpy(),
        np.array([scan.time_s for scan in scans]),
        float(first),
        float(step),
        {"cut short": cut_short, "with another number of beams": len(every) - len(scans)},
    )


def _join(raw: _Log, reference: _Log) -> np.ndarray:
    """For each raw scan, the reference scan with the same ranges, or -1. The logs' clocks cannot be trusted."""
    rows: dict[bytes, list[int]] = defaultdict(list)
    for row, ranges in enumerate(raw.ranges.round(3)):
        rows[ranges.tobytes()].append(row)
    partner, latest = np.full(len(raw.ranges), -1), -1
    for row in np.flatnonzero(is_known(reference.poses)).tolist():
        equal = rows.get(reference.ranges[row].round(3).tobytes(), [])
        if equal:  # a robot at rest repeats its scans, so take the next in file order
            latest = equal[min(bisect_right(equal, latest), len(equal) - 1)]
            partner[latest] = row
    return np.where(is_known(raw.poses), partner, -1)


def open_carmen_log(path: Path, options: ReadOptions) -> Source:
    log = _read_log(path)
    keep, poses, odometry, has_reference = np.ones(len(log.ranges), dtype=bool), log.poses, None, None
    dropped, notes = log.dropped, ["it has no --reference, so its own poses stand as the reference"]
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
        odometry, has_reference, notes = log.poses[keep], partner[keep] >= 0, []
        dropped = {**dropped, "without a corrected pose": int((~keep).sum())}

    beams = min(log.ranges.shape[1], round(2 * math.pi / log.step))  # a full turn may end on its first bearing
    centre = -(log.first_bearing + (beams - 1) / 2 * log.step)
    is_full_turn = beams * log.step > 2 * math.pi - log.step / 2
    depth = _without_spike(log.ranges)[keep, None, beams - 1 :: -1]
    return Source(
        depth=depth,
        camera=AngularCamera(2 * math.pi if is_full_turn else beams * log.step, beams, centre),
        world_from_camera=poses[keep],
        up=np.array([0.0, 0.0, 1.0]),
        odom_from_camera=odometry,
        has_reference=has_reference,
        time_s=log.time_s[keep] if np.isfinite(log.time_s).all() else None,
        dropped=dropped,
        notes=tuple(notes),
    )
