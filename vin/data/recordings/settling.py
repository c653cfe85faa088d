"""From a source to a checked recording. A few of its frames settle what the format leaves open."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from vin.data.recordings.intrinsics import as_matrix, frame_cameras
from vin.data.recordings.options import ReadOptions
from vin.data.recordings.parallax import check_parallax
from vin.data.recordings.plausibility import check_pictures, check_scans, find_scales, has_placeholder_poses
from vin.data.recordings.recording import Recording
from vin.data.recordings.rectifier import Rectifier
from vin.data.recordings.registration import registered
from vin.data.recordings.source import ColourCamera, Source
from vin.errors import InputError
from vin.geometry import PinholeCamera
from vin.geometry.agreement import Sample, choose_frames, fractions

_SAMPLE_WIDTH = 128


def _with_stated_colour(path: Path, source: Source, options: ReadOptions) -> Source:
    if options.colour_intrinsics is None:
        return source
    if source.colour is None or source.depth is None:
        raise InputError(f"--colour_intrinsics: {path} does not have both colour and depth; use --intrinsics")
    camera = frame_cameras(as_matrix(*options.colour_intrinsics), 1, [source.colour.shape[2:0:-1]], path)[0]
    mount = source.colour_camera.colour_from_depth if source.colour_camera else np.eye(4)
    return replace(source, colour_camera=ColourCamera(camera, mount), may_be_unregistered=False)


def _sample(recording: Recording, options: ReadOptions) -> tuple[np.ndarray, Sample]:
    """A few frames at one width, whatever the user's, with the poses as recorded; and their rows in the source."""
    poses = (recording.recorded_from_world @ recording.world_from_camera[0]).matrix().numpy()
    frames, pairs = choose_frames(poses, recording.source.is_metric)
    source, rows = replace(recording.source, colour_camera=None), recording.rows[frames]
    images = Rectifier(recording.path, source, replace(options, max_width=_SAMPLE_WIDTH))
    assert isinstance(images.camera, PinholeCamera)
    depth = np.concatenate([images.depth(row)[0] for row in rows[:, None]]).astype(np.float32)
    return rows, Sample(depth, fractions(images.camera)[rows], poses[frames], pairs)


def settled(path: Path, source: Source, options: ReadOptions) -> Recording:
    source = _with_stated_colour(path, source, options)
    recording = Recording(path, source, options)
    if not isinstance(source.camera, PinholeCamera):
        if options.check:
            check_scans(recording)
        return recording
    is_posed_depth = recording.has_depth and recording.has_poses
    is_open = is_posed_depth and (not source.is_metric or source.may_be_unregistered or source.colour_camera)
    if not (options.check or is_open):
        return recording

    rows, sample = _sample(recording, options)
    if is_posed_depth and options.check and not recording.has_odometry and has_placeholder_poses(sample):
        notes = (*source.notes, "its poses never change although its depth does, so it is read without any")
        return settled(path, replace(source, world_from_camera=None, notes=notes), options)
    if is_posed_depth and not source.is_metric:
        scale, resize = find_scales(recording, sample)
        if scale != 1 or resize != 1:
            note = f"its positions are multiplied by {scale:.4g} and its depth by {resize:.4g}, to agree in metres"
            source, sample = replace(source, notes=(*source.notes, note)), sample.scaled(scale)
            sample = replace(sample, depth=sample.depth * np.float32(resize))
            units = recording.depth_scale * resize ** (1 if options.depth_kind == "inverse" else -1)
            recording = Recording(path, replace(source, depth_scale=units), replace(options, depth_scale=None), scale)
    if options.check:
        check_pictures(recording, sample, options)
        if not recording.has_depth:
            check_parallax(recording, rows, sample)
    if is_posed_depth and source.is_metric and (found := registered(source, rows, sample)) is not source:
        recording = Recording(path, found, options)
    return recording
