import itertools
import math

import pytest
import torch

from vin.geometry import AngularCamera, PinholeCamera, PoseTW, land, z_buffer
from vin.geometry.z_buffer import clearance, view_planes

PINHOLE = PinholeCamera(torch.tensor([[4.0, 0, 1.7], [0, 3, 2.2], [0, 0, 1]], dtype=torch.float64), 6, 4)
CAMERAS = [PINHOLE, AngularCamera(2.0, 6), AngularCamera(2 * math.pi, 6)]


def pixel_of(camera, x, y, z):
    if camera is PINHOLE:
        return round(3 * y / z + 2.2), round(4 * x / z + 1.7), z
    step, distance = camera.fov / camera.width, math.hypot(x, z)
    return round(y / distance / step), round(math.atan2(x, z) / step + 2.5), distance


@pytest.mark.parametrize("camera", CAMERAS)
def test_it_agrees_with_a_loop_over_the_points(camera):
    points, mask = torch.randn(2, 150, 3, dtype=torch.float64), torch.rand(2, 3, 150) < 0.7
    poses = PoseTW.level_camera(6 * torch.rand(2, 3, dtype=torch.float64), 0.3 * torch.randn(2, 3, 3))
    found = z_buffer(points, camera, poses, mask, near=0.4)

    depth, index = torch.full_like(found.depth, math.inf), torch.full_like(found.index, -1)
    for item, view in itertools.product(range(2), range(3)):
        local = (points[item] - poses.t[item, view]) @ poses.R[item, view]
        for number in mask[item, view].nonzero()[:, 0]:
            row, column, distance = pixel_of(camera, *local[number].tolist())
            pixel = item, view, row, column
            if 0 <= row < camera.height and 0 <= column < camera.width and 0.4 <= distance < depth[pixel]:
                depth[pixel], index[pixel] = distance, number
    assert (index >= 0).float().mean() > 0.3
    assert torch.equal(found.index, index)
    torch.testing.assert_close(found.depth, depth)


def test_the_first_of_equals_wins_and_what_is_masked_or_not_finite_hides_nothing():
    points = torch.tensor([[[0, 0, 1.0], [math.nan] * 3, [0, 0, math.inf], [0, 0, 2], [0, 0, 2]]])
    mask = torch.tensor([[False, True, True, True, True]])
    found = z_buffer(points, PinholeCamera.from_fov(1.0, 1, 1), PoseTW.identity(1, 1), mask)
    assert (found.depth.item(), found.index.item()) == (2, 3)


@pytest.mark.parametrize("camera", CAMERAS)
def test_no_points_leave_every_pixel_empty(camera):
    found = z_buffer(torch.zeros(2, 0, 3), camera, PoseTW.identity(2, 1))
    assert found.index.shape == (2, 1, camera.height, 6) and (found.index == -1).all() and found.depth.isinf().all()


@pytest.mark.parametrize("x", [0.0, 1e-9, -1e-9])
def test_a_full_circle_has_no_seam_straight_behind(x):
    found = z_buffer(torch.tensor([[[x, 0, -2]]]), AngularCamera(2 * math.pi, 360), PoseTW.identity(1, 1))
    assert found.depth.flatten()[[0, -1]].min() == 2


@pytest.mark.parametrize("distance", [0.0, 30.0])
def test_a_views_planes_hold_all_that_lands_in_it_and_little_else(distance):
    points = 4 * torch.randn(2, 20_000, 3) + distance
    poses, camera = (
        PoseTW.level_camera(6 * torch.rand(2, 3), torch.randn(2, 3, 3) + distance),
        PINHOLE.to(torch.float32),
    )
    with torch.autocast("cpu"):
        homogeneous = torch.nn.functional.pad(points, (0, 1), value=1)[:, None]
        within = (clearance(view_planes(camera, poses), homogeneous) > 0).all(2)
    lands = land(points, camera, poses).visible
    assert within[lands].all() and within.sum() < 1.3 * lands.sum()
