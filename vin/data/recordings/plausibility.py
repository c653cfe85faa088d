"""Refuse depth, poses and intrinsics that do not fit together, and name the reading under which they do."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import torch

from vin.data.recordings.intrinsics import as_matrix
from vin.data.recordings.options import ReadOptions
from vin.data.recordings.recording import Recording
from vin.data.recordings.rectifier import as_z
from vin.data.recordings.source import Source
from vin.errors import InputError
from vin.geometry import PinholeCamera
from vin.geometry.agreement import Sample, fit_factor
from vin.geometry.readings import CLEAR_GAIN, Reading, beats, pose_mistakes, read_as
from vin.geometry.validity import MEDIAN_DEPTH_M, fits_its_images

USUAL_DEPTH_M = 2.5

# In logs of error ratios. Fitting the scale or the focal length of a sound recording gains 0.02 at most.
_HINT = 0.03
_TOLERANCE = 0.07  # of a scale or a focal length: odometers and factory calibrations are off by as much
_SOUND = 0.025  # the relative error that good sensors give
_PROBED_OCTAVES = (-2, -1, -0.4, -0.15, 0.15, 0.4, *range(1, 14))
_JITTER, _MOST_JITTER = 8, 0.03  # what errors in poses can mimic: so many times the error left, and a share of depth
_SEEN_THROUGH = 0.4  # the share of a frame that people walking past do not reach
_OFF_CENTRE = 0.08  # of the image, for a principal point
_SAME_FACTOR = 0.12  # between its two coordinates
_COMMON_UNITS = np.array([1e-3, 1e-2, 1, 100, 256, 500, 512, 1000, 2000, 4000, 5000, 6553.5, 10_000])
_LENGTHS = {1e-3: "millimetres", 1e-2: "centimetres", 0.0254: "inches", 0.3048: "feet"}

_RAY_ADVICE = "the depth is the distance along each ray, not z; set --depth_kind ray"
_INVERSE_ADVICE = "the depth is stored as its inverse; set --depth_kind inverse"
_OVERRULE = " (--no_check reads it as it is)"


def _intrinsics_advice(cause: str, views: np.ndarray, size: tuple[int, int]) -> str:
    pixels = np.median(views, 0) * [*size, *size] - [0, 0, 0.5, 0.5]
    return f"{cause}; set --intrinsics {' '.join(f'{number:.5g}' for number in pixels)}"


def _resized(views: np.ndarray, size: tuple[int, int]) -> tuple[str, np.ndarray]:
    """The intrinsics, if they were stated for the size that their principal point is the centre of."""
    stated = 2 * np.median(views[:, 2:], 0).clip(1e-6)
    # A true principal point is a little off centre, so prefer a round ratio between the sizes.
    ratios = np.array([1 / 8, 1 / 4, 1 / 3, 1 / 2, 2 / 3, 3 / 4, 4 / 3, 3 / 2, 2, 3, 4, 5, 8])
    if abs(np.log(stated[0] / stated[1])) < _SAME_FACTOR:
        misfits = np.abs(np.log(stated / ratios[:, None]).mean(1))
        stated = np.full(2, ratios[misfits.argmin()] if misfits.min() < 0.06 else stated[0])
    cause = "the intrinsics are for images of about {:.0f} x {:.0f}, not {} x {}".format(*stated * size, *size)
    return _intrinsics_advice(cause, views / np.tile(stated, 2), size), views / np.tile(stated, 2)


def _with_fitted_scale(reading: Reading) -> Reading:
    scale = fit_factor(lambda factor: reading.sample.scaled(factor).score().total, 14)
    return read_as(reading.advice, reading.sample, scale)


def _fitted_zoom(sample: Sample) -> float:
    return fit_factor(lambda factor: sample.zoomed(factor).score().total, 2, 0.25)


def _is_beyond_jitter(reading: Reading) -> bool:
    """Whether its scale moves the cameras by more than poses of its quality are off anyway."""
    parallax = reading.sample.baseline * abs(1 - 1 / reading.scale) / reading.sample.median_depth
    return abs(np.log(reading.scale)) > _TOLERANCE and parallax > min(_JITTER * reading.score.error, _MOST_JITTER)


def _mistakes(sample: Sample, source: Source, options: ReadOptions) -> Iterator[tuple[str, Sample]]:
    for advice, poses in pose_mistakes(sample.poses, source.is_opengl).items():
        yield advice, replace(sample, poses=poses)
    if options.depth_kind == "z":
        yield _RAY_ADVICE, replace(sample, depth=as_z(sample.depth, "ray", sample.views))
        yield _INVERSE_ADVICE, replace(sample, depth=as_z(sample.depth, "inverse", sample.views))
    if np.abs(np.median(sample.views[:, 2:], 0) - 0.5).max() > _OFF_CENTRE / 2:
        advice, views = _resized(sample.views, source.size)
        yield advice, replace(sample, views=views)
        views = np.c_[sample.views[:, :2], np.full((len(views), 2), 0.5)]
        cause = "the images were cropped about their centre, and the intrinsics were not"
        yield _intrinsics_advice(cause, views, source.size), replace(sample, views=views)


def _best_reading(stated: Reading, source: Source, options: ReadOptions) -> Reading:
    """The reading that fits best, where each further mistake has to earn its place."""
    sample = stated.sample
    single = [read_as([advice], mended) for advice, mended in _mistakes(sample, source, options)]
    if stated.score.error < _SOUND:  # positions that are far too large would not be
        probes = [*(sample.scaled(2**octaves) for octaves in _PROBED_OCTAVES), sample.zoomed(0.88), sample.zoomed(1.14)]
        scores = chain((reading.score for reading in single), map(Sample.score, probes))
        if all(score.gain_over(stated.score) < _HINT for score in scores):
            return stated

    rescaled = _with_fitted_scale(stated)
    for zoom in {_fitted_zoom(reading.sample) for reading in (stated, rescaled)}:
        cause = f"the focal length is {zoom:.2f} times the stated one"
        zoomed = read_as([_intrinsics_advice(cause, sample.zoomed(zoom).views, source.size)], sample.zoomed(zoom))
        is_beyond_jitter = abs(np.log(zoom)) > _TOLERANCE + _JITTER * zoomed.score.error
        single += [zoomed] if is_beyond_jitter and beats(zoomed, stated, 2 * CLEAR_GAIN) else []
    best = stated
    for readings in ([rescaled, *single], map(_with_fitted_scale, single)):
        ranked = sorted(readings, key=lambda reading: round(reading.score.total, 2))
        best = next((reading for reading in ranked if beats(reading, best)), best)
    return best


def _scale_advice(reading: Reading, units: float, is_inverse: bool) -> str:
    """The depth or the positions are in another unit. The one is blamed that leaves a likelier scene."""
    precision = min(0.01 + 3 * reading.score.error, 0.04)
    reading = reading._replace(scale=reading.scale * reading.sample.refined_scale())
    fitted = units / reading.scale if is_inverse else units * reading.scale
    common = _COMMON_UNITS[np.abs(np.log(_COMMON_UNITS / fitted)).argmin()]
    option = f"--depth_scale {common if abs(np.log(common / fitted)) < precision else float(f'{fitted:.4g}'):g}"
    oddness = np.abs(np.log(reading.sample.median_depth / USUAL_DEPTH_M / np.array([1, reading.scale])))
    if oddness[0] + 1 > oddness[1]:
        return f"the depth is in another unit; set {option} (or multiply the positions by {reading.scale:.3g})"
    unit = next((name for metres, name in _LENGTHS.items() if abs(np.log(metres / reading.scale)) < 0.1), None)
    return f"the positions are in {unit or f'units of {reading.scale:.3g} m'}; convert them to metres (or set {option})"


def _check_without_motion(recording: Recording, sample: Sample, options: ReadOptions) -> None:
    """What single frames give away. A mistake that the motion speaks against is not held."""
    source, findings = recording.source, []
    centre = np.median(sample.views[:, 2:], 0)
    # A crop moves the principal point too, but seldom by one factor on both axes.
    if (
        not source.states_size
        and (np.abs(centre - 0.5) > _OFF_CENTRE).all()
        and abs(centre[0] - centre[1]) < _SAME_FACTOR * centre[1]
    ):
        advice, views = _resized(sample.views, source.size)
        findings.append(("the principal point is far off centre", advice, replace(sample, views=views)))
    flattened = replace(sample, depth=as_z(sample.depth, "ray", sample.views))
    if options.depth_kind == "z" and sample.bend() - flattened.bend() > CLEAR_GAIN:
        findings.append(("flat surfaces bulge", _RAY_ADVICE, flattened))
    for finding, advice, mended in findings:
        if not recording.has_poses or sample.score().gain_over(mended.score()) < _HINT:
            raise InputError(f"{recording.path}: {finding}, as if {advice}{_OVERRULE}")


def _check_field_of_view(recording: Recording, sample: Sample) -> None:
    size, view = recording.source.size, np.median(sample.views, 0)
    fx, fy, cx, cy = view * [*size, *size] - [0, 0, 0.5, 0.5]
    if not fits_its_images(PinholeCamera(torch.from_numpy(as_matrix(fx, fy, cx, cy)), *size)):
        advice = "set --intrinsics FX FY CX CY in pixels of the stored images"
        raise InputError(
            f"{recording.path}: fx {fx:.4g}, fy {fy:.4g}, cx {cx:.4g}, cy {cy:.4g} do not fit images of {size[0]} x "
            f"{size[1]}; {'perhaps ' + _resized(sample.views, size)[0] if (view[2:] > 0.5).all() else advice}"
        )


def _median_depth(recording: Recording, found: np.ndarray) -> float:
    later = (recording.read_depth(slice(start, start + 16)).numpy() for start in range(0, len(recording), 16))
    if (depth := next((block for block in chain([found], later) if block.any()), None)) is None:
        raise InputError(
            f"{recording.path}: no frame has any depth; it needs positive distances in front of the camera"
        )
    return float(np.median(depth[depth > 0]))


def _check_median(recording: Recording, median: float) -> None:
    if not MEDIAN_DEPTH_M[0] <= median <= MEDIAN_DEPTH_M[1]:
        raise InputError(
            f"{recording.path}: the median depth is {median:.4g} m at {recording.depth_scale:g} units per metre; "
            "set --depth_scale (TUM uses 5000, millimetres 1000, metres 1)"
        )


def has_placeholder_poses(sample: Sample) -> bool:
    """Poses that never change, although the depth does."""
    return bool(
        np.allclose(sample.poses, sample.poses[0], 0, 1e-9) and sample.pairs.size and sample.score().error > _SOUND
    )


def check_scans(recording: Recording) -> None:
    _check_median(recording, _median_depth(recording, recording.read_depth(slice(16)).numpy()))


def find_scales(recording: Recording, sample: Sample) -> tuple[float, float]:
    """For positions in a unit of their own, the factors on them and on the depth that bring both to metres.

    The depth is taken at its word unless no scene is of that size.
    """
    median, stated = _median_depth(recording, sample.depth), read_as([], sample)
    # Searching from a baseline of a tenth of the depth makes the result the same in any unit.
    start = 0.1 * median / sample.baseline if sample.baseline > 1e-20 else 1.0
    fitted = _with_fitted_scale(read_as([], sample, start))
    scale = start * fitted.scale * fitted.sample.refined_scale() if beats(fitted, stated, _HINT) else 1.0
    scale = 1.0 if abs(scale - 1) < 0.02 else scale
    resize = 1.0 if MEDIAN_DEPTH_M[0] <= median <= MEDIAN_DEPTH_M[1] else USUAL_DEPTH_M / median
    return scale * resize, resize


def check_pictures(recording: Recording, sample: Sample, options: ReadOptions) -> None:
    """Refuse a recording that a common mistake explains clearly better than it stands, or that contradicts itself."""
    _check_field_of_view(recording, sample)
    if not recording.has_depth:
        return _check_without_motion(recording, sample, options)
    median = _median_depth(recording, sample.depth)
    if recording.has_poses:
        stated = read_as([], sample)
        best = _best_reading(stated, recording.source, options)
        advice = list(best.advice)
        if recording.source.is_metric and _is_beyond_jitter(best):
            is_inverse = options.depth_kind == "inverse" or _INVERSE_ADVICE in advice
            advice.append(_scale_advice(best, recording.depth_scale, is_inverse))
        if advice:
            raise InputError(
                f"{recording.path}: the median depth is {median:.3g} m, and that of neighbouring frames disagrees by "
                f"{stated.score.error:.1%}, but by only {best.score.error:.1%} if {'; and if '.join(advice)}"
            )
    _check_median(recording, median)
    _check_without_motion(recording, sample, options)
    if recording.has_poses and (share := sample.contradiction()) > _SEEN_THROUGH:
        raise InputError(
            f"{recording.path}: neighbouring frames see straight through {share:.0%} of each other's surfaces; check "
            f"that the poses, the intrinsics and the depth belong together, or leave the poses out{_OVERRULE}"
        )
