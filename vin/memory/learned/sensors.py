"""What tracking assumes of each kind of sensor, until the walk has told them better."""

from typing import NamedTuple

from vin.geometry import Camera, PinholeCamera

_SPINS = ((0, -1, -1, -1), (0, -2, -2, -2))  # the wheels turned on the spot, or the other way
_SKIDS = tuple((sign * yaw, 0, 0, 0) for yaw in (0.12, 0.24, 0.37) for sign in (1, -1))


class Sensor(NamedTuple):
    drift: float  # the first `Belief.drift`
    jitter: float  # the first `Belief.jitter`
    starts: tuple[tuple[float, ...], ...]  # of the search: a turn, and a multiple of the travel since the last commit
    slacks: tuple[float, ...]  # metres by which a frame may be off, in each round of the search
    full_slacks: tuple[float, ...]  # the same for the rounds with learned weights; 0 in the last alone
    scales: bool  # whether each frame's depth may be off by a factor, as a network's is
    cell_error: float  # of a cell's size, since in a picture a coarse cell may straddle an edge
    most_warp: float  # of the depth
    least_seen_through: float  # by a lost frame; a picture's support also collapses on turning a corner


_SCANNER = Sensor(
    drift=0.0,
    jitter=-3.0,
    starts=((0, 0, 0, 0), *_SPINS, *_SKIDS),
    slacks=(0.15, 0.05, 0.015),
    full_slacks=(0.0,),
    scales=False,
    cell_error=0.0,
    most_warp=0.006,
    least_seen_through=0.0,
)
_CAMERA = Sensor(
    drift=-2.5,
    jitter=0.0,
    starts=((0, 0, 0, 0),),
    slacks=(0.1, 0.04),
    full_slacks=(0.02, 0.005, 0.0),
    scales=True,
    cell_error=0.2,
    most_warp=0.04,
    least_seen_through=0.7,
)


def sensor_of(camera: Camera) -> Sensor:
    """A row of ranges is taken to come on wheels, and a picture with odometry that never slips."""
    return _CAMERA if isinstance(camera, PinholeCamera) else _SCANNER
