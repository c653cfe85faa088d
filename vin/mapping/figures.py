"""Pictures of a survey's map and path."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from vin.data import Recording
from vin.data.recordings.upright import find_up
from vin.exams.walk.figures import BELIEVED, INK, ODOMETRY, TRUE
from vin.mapping.files import point_colours
from vin.mapping.survey import Survey

_PANEL_INCHES = 6.0
_MOST_POINTS = 300_000
_ELEVATIONS = {"From above": 90, "From the side, without the walls in front": 35}  # degrees
_FACING = -0.2  # the cosine below which a surface turns its back, so that ceilings and near walls hide nothing


def _level(survey: Survey, recording: Recording) -> np.ndarray:
    """The turn that brings up to z. A walk without poses starts in its first camera's frame."""
    up = [0, 0, 1] if recording.has_poses else find_up(survey.path.matrix().numpy())
    return Rotation.align_vectors([0, 0, 1], up)[0].as_matrix()


def _frame_on(axes: Axes, *clouds: np.ndarray) -> float:
    """Show a square that holds all of each of ``clouds`` ``[N, 2 or 3]`` but a few strays, and return its side."""
    ends = np.concatenate([np.quantile(cloud[:, :2], [0.005, 0.995], axis=0) for cloud in clouds if len(cloud)])
    (x, y), side = (ends.min(0) + ends.max(0)) / 2, 1.1 * np.ptp(ends, axis=0).max() or 1.0
    axes.set(xlim=(x - side / 2, x + side / 2), ylim=(y - side / 2, y + side / 2), aspect="equal")
    axes.spines[["top", "right"]].set_visible(False)
    return side


def _unit(recording: Recording) -> str:
    return "metres" if recording.is_metric else "the recording's units"


def map_figure(survey: Survey, recording: Recording) -> Figure:
    """The map's points in their colours, with the path."""
    level, some = _level(survey, recording), slice(None, None, len(survey.points) // _MOST_POINTS + 1)
    points, normals, path = (x.numpy() @ level.T for x in (survey.points[some], survey.normals[some], survey.path.t))
    colours = point_colours(survey, recording)[some]
    spacing = KDTree(points).query(points, [4])[0][:, 0] if len(points) > 4 else np.zeros(len(points))
    ahead = level @ survey.path.R[:, :, 2].mean(0).numpy()
    views = list(_ELEVATIONS.items())[: 1 if recording.kind == "none" else 2]
    figure = Figure((_PANEL_INCHES * len(views) + 0.6, _PANEL_INCHES + 0.8), layout="constrained")
    for place, (title, elevation) in enumerate(views):
        heading = 0 if elevation == 90 else np.degrees(np.arctan2(ahead[0], ahead[1]))
        view = Rotation.from_euler("zx", [heading, elevation - 90], degrees=True).as_matrix()
        seen, track, axes = points @ view.T, path @ view.T, figure.add_subplot(1, len(views), place + 1, title=title)
        order = seen[:, 2].argsort()
        order = order[normals[order] @ view[2] > _FACING]
        dots = (
            1.2 * spacing[order].clip(max=1.4 * np.median(spacing) if len(points) else 0) / _frame_on(axes, seen, track)
        )
        sizes = (72 * _PANEL_INCHES * dots).clip(1) ** 2
        axes.scatter(seen[order, 0], seen[order, 1], s=sizes, c=colours[order], linewidths=0)
        axes.plot(*track[:, :2].T, color=BELIEVED, linewidth=1)
        axes.set_xlabel(_unit(recording))
    return figure


def path_figure(survey: Survey, recording: Recording) -> Figure:
    """The path from above, beside the poses that the recording holds."""
    figure = Figure((_PANEL_INCHES, _PANEL_INCHES + 0.6), layout="constrained")
    axes, path = figure.subplots(), survey.path.t.numpy() @ _level(survey, recording).T
    lines = {"the memory's path": (path, BELIEVED, 1.2)}
    if recording.has_odometry:
        odometry = recording.odom_from_camera[0]
        lines["odometry"] = (survey.path[0] @ odometry[0].inverse() @ odometry).t.numpy(), ODOMETRY, 0.8
    if recording.has_reference.any():
        lines["recorded poses"] = recording.world_from_camera.t[0].numpy(), TRUE, 4
    for name, (line, colour, width) in reversed(lines.items()):
        axes.plot(*line[:, :2].T, color=colour, linewidth=width, label=name)
    axes.plot(*path[0, :2], "o", color=INK, label="start")
    if (is_lost := survey.tracked.numpy() < 0.5).any():
        axes.plot(*path[is_lost, :2].T, "x", color=INK, markersize=3, label="lost")
    _frame_on(axes, *(line for line, _, _ in lines.values()))
    axes.set_xlabel(_unit(recording))
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure
