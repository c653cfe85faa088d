import numpy as np
import pytest
import torch

from vin.data.mrclam import read_mrclam
from vin.errors import InputError
from vin.geometry.yaw_pose import between, compose, invert, transform


@pytest.fixture
def folder(tmp_path):
    """A robot on a circle of 2 m for 35 s, with exact observations of two landmarks, a robot and an unknown barcode."""
    times = np.arange(0, 35, 0.25)
    heading = 1 + 0.2 * times
    place = 2 * np.stack([np.sin(heading), -np.cos(heading)], 1)
    landmarks, sighted = {63: (4.0, 1.0), 81: (-3.0, 2.0), 5: (0.0, 0.0), 99: (1.0, 1.0)}, []
    for code, landmark in landmarks.items():
        east, north = (landmark - place).T
        sighted += zip(
            1e9 + times, 0 * times + code, np.hypot(east, north), np.arctan2(north, east) - heading, strict=True
        )
    tables = {
        "Barcodes": [(1, 5), (6, 63), (7, 81)],
        "Landmark_Groundtruth": [(6, 4, 1, 0, 0), (7, -3, 2, 0, 0)],
        "Robot1_Odometry": [(1e9 + time, 0.4, 0.2) for time in times],
        "Robot1_Groundtruth": np.column_stack([1e9 + times, place, (heading + np.pi) % (2 * np.pi) - np.pi]),
        "Robot1_Measurement": sighted,
    }
    for name, table in tables.items():
        np.savetxt(tmp_path / f"{name}.dat{'.gz' * name.startswith('Robot')}", table, header="a comment")
    return tmp_path


def test_exact_logs_carry_observations_onto_their_landmarks(folder):
    windows = read_mrclam(folder)
    assert windows.mask.sum(1).tolist() == [80, 80, 80]
    world_from_odom = compose(windows.world_from_robot, invert(windows.odom_from_robot))
    torch.testing.assert_close(transform(world_from_odom[:, None], windows.observations), windows.landmarks)
    assert between(world_from_odom[0], world_from_odom).abs().max() < 1e-9


def test_what_is_missing_is_named(folder):
    with pytest.raises(InputError, match="span 9 m"):
        read_mrclam(folder, span=9)
    with pytest.raises(InputError, match="no Barcodes"):
        read_mrclam(folder / "absent")
    (folder / "Robot1_Odometry.dat.gz").unlink()
    with pytest.raises(InputError, match="no Robot1_Odometry"):
        read_mrclam(folder)
