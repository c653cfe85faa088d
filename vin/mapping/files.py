"""A survey in the recording's own coordinates, as other tools read them."""

import io

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from vin.data import Recording
from vin.geometry import PoseTW
from vin.mapping.survey import Survey

_PLAIN = 0.3  # the grey of points that have no appearance
_PLY_COLUMNS = [
    *((name, "double", "<f8") for name in ("x", "y", "z")),
    *((name, "float", "<f4") for name in ("nx", "ny", "nz")),
    *((name, "uchar", "u1") for name in ("red", "green", "blue")),
]
_LASER_FROM_CAMERA = PoseTW.level_camera(torch.zeros((), dtype=torch.float64), torch.zeros(2, dtype=torch.float64))


def point_colours(survey: Survey, recording: Recording) -> np.ndarray:
    """RGB ``[N, 3]`` in [0, 1]. Latents are shown by their three principal components."""
    appearance = survey.appearance.numpy()
    if recording.kind == "rgb" and appearance.shape[1] == 3:
        return appearance.clip(0, 1)
    if not appearance.size:
        return np.full((len(appearance), 3), _PLAIN)
    centred = appearance - appearance.mean(0)
    components = centred @ np.linalg.eigh(centred.T @ centred)[1][:, ::-1][:, np.arange(3) % centred.shape[1]]
    return (0.5 + components / (4 * components.std(0) + 1e-12)).clip(0, 1)


def _recorded_from_world(recording: Recording) -> PoseTW:
    """Without poses it is the first sensor's frame, where a laser's x points ahead."""
    return _LASER_FROM_CAMERA if recording.kind == "none" and not recording.has_poses else recording.recorded_from_world


def ply(survey: Survey, recording: Recording) -> bytes:
    """Binary PLY. Positions are doubles, which UTM coordinates need."""
    back = _recorded_from_world(recording)
    parts = back.transform(survey.points / recording.scale), back.rotate(survey.normals)
    columns = np.concatenate([*parts, (point_colours(survey, recording) * 255).round()], 1)
    vertices = np.rec.fromarrays(columns.T, [(name, code) for name, _, code in _PLY_COLUMNS])
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(vertices)}"]
    header += [*(f"property {kind} {name}" for name, kind, _ in _PLY_COLUMNS), "end_header", ""]
    return "\n".join(header).encode() + vertices.tobytes()


def tum_trajectory(survey: Survey, recording: Recording) -> bytes:
    """A line for each frame, at its recorded time, or at its number if the recording has no clock."""
    poses = _recorded_from_world(recording) @ PoseTW.from_Rt(survey.path.R, survey.path.t / recording.scale)
    poses = poses @ _LASER_FROM_CAMERA.inverse() if recording.kind == "none" else poses
    time_s = recording.rows if recording.time_s is None else recording.time_s[0].numpy() + recording.start_time_s
    rows, text = np.c_[time_s, poses.t, Rotation.from_matrix(poses.R.numpy()).as_quat()], io.BytesIO()
    np.savetxt(text, rows, ["%.6f", *["%.12g"] * 3, *["%.9f"] * 4], header="timestamp tx ty tz qx qy qz qw")
    return text.getvalue()
