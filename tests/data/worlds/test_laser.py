import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

from vin.data.draws import Draws
from vin.data.worlds import LaserRanges, floor_plans
from vin.data.worlds.laser import wheel_odometry

QUIET = {"people": (0, 0), "no_return": (0, 0), "range_noise": (0, 0)}


@pytest.mark.parametrize(("beams", "fov"), [(180, 180), (360, 180), (90, 360)])
def test_scans_of_one_floor_lie_on_the_same_walls(beams, fov):
    episode = floor_plans(1, 0, LaserRanges(60, beams, fov, step=(0.1, 0.1)))
    assert episode.kind == "none" and episode.appearance.shape == (1, 60, 0, 1, beams)
    assert episode.camera.wraps == (fov == 360)
    points = episode.world_from_camera[0, :, None, None].transform(episode.camera.unproject(episode.depth[0]))
    assert np.median(KDTree(points[::2].flatten(0, 2)).query(points[1::2].flatten(0, 2))[0]) < 0.02


def test_drives_revisit_and_turn_on_the_spot():
    poses = floor_plans(6, 0, LaserRanges(beams=4, step=(0.5, 0.5))).world_from_camera
    steps = poses[:, :-1].inverse() @ poses[:, 1:]
    metres, turn = steps.t.norm(dim=-1), steps.R[..., 0, 2].abs()
    assert metres.max() <= 0.5 and ((metres < 0.05) & (turn > 0.25)).any(1).sum() >= 4
    travelled = metres.cumsum(1)
    long_ago = travelled[:, :, None] - travelled[:, None] > 20
    revisits = (long_ago & (torch.cdist(poses.t[:, 1:], poses.t[:, 1:]) < 1)).any(-1)
    assert revisits.float().mean(1).min() > 0.15


def test_each_fault_reaches_the_sensed_ranges_alone():
    def scans(**fault):
        episode = floor_plans(2, 0, LaserRanges(100, **QUIET | fault))
        return episode.depth, episode.frames().depth

    truth, clean = scans()
    assert (clean - truth).abs().max() < 0.00501
    same, noisy = scans(range_noise=(0.02, 0.02))
    assert torch.equal(same, truth) and (noisy - truth).std().item() == pytest.approx(0.02, rel=0.05)
    assert 0.05 < (scans(no_return=(0.05, 0.05))[1] == 0).float().mean() < 0.3
    nearer = (truth - scans(people=(4, 4))[1])[truth > 0]
    assert nearer.min() > -0.00501 and 0.001 < (nearer > 0.05).float().mean() < 0.1
    assert scans(reach=(3, 3))[1].max() <= 3


def test_wheel_odometry_has_bias_and_random_error_whatever_the_step():
    def heading_errors(frames):
        path = np.zeros((400, frames + 1, 3))
        path[..., 0] = np.linspace(0, 10, frames + 1)
        assert (wheel_odometry(path[:1], np.zeros(1), Draws()) == path[:1]).all()
        return wheel_odometry(path, np.ones(400), Draws(400))[:, :: frames // 2, 2]

    for _, halfway, end in (heading_errors(10).T, heading_errors(200).T):
        assert end.std() == pytest.approx(0.26, rel=0.15)
        # The bias is the same in both halves, and cancels here.
        assert 0.05 < (end - 2 * halfway).std() < 0.085


def test_chairs_stand_in_the_way_of_beams_and_pose_errors_move_the_scans_alone():
    def drive(**ranges):
        return floor_plans(1, 0, LaserRanges(60, clutter=(0, 0), exact_odometry_share=1, **QUIET, **ranges))

    plain, seated, shaken = drive(), drive(chairs=(20, 20)), drive(pose_error=(0.02, 0.02))
    assert ((seated.depth <= plain.depth) | (plain.depth == 0)).all() and (seated.depth < plain.depth).any()
    assert torch.equal(shaken.world_from_camera.tensor(), plain.world_from_camera.tensor())
    assert 0.005 < (shaken.depth - plain.depth).abs().median() < 0.1
