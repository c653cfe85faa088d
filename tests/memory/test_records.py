import numpy as np
import pytest
import torch

from vin.geometry import PinholeCamera, PoseTW
from vin.memory import Frames, Queries

FRAMES = {
    "appearance": torch.zeros(2, 3, 1, 2, 4),
    "depth": torch.ones(2, 3, 4, 8),
    "camera": PinholeCamera.from_fov(1.0, 16, 8),
    "odom_from_camera": PoseTW.identity(2, 3),
}
QUERIES = {"after": torch.zeros(2, 5, dtype=torch.int32), "current_from_target": torch.eye(4).expand(2, 5, 4, 4)}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("appearance", torch.zeros(3, 1, 2, 4), r"got shape \[3, 1, 2, 4\]; it needs \[B, T, C, H, W\]"),
        ("appearance", torch.zeros(2, 3, 1, 2, 4, dtype=torch.uint8), "got torch.uint8"),
        ("appearance", np.zeros((2, 3, 1, 2, 4)), "got ndarray"),
        ("depth", torch.ones(2, 3, 1, 4, 8), r"got shape .*; it needs \[2, 3, H, W\]"),
        ("depth", torch.ones(2, 3, 4, 8, dtype=torch.int32), "got torch.int32"),
        ("odom_from_camera", PoseTW.identity(3), r"got shape \[3\]; it needs \[2, 3\]"),
        ("mask", torch.ones(2, 3), "got torch.float32; it needs torch.bool"),
        ("mask", torch.ones(3, dtype=torch.bool), r"got shape \[3\]"),
        ("depth_confidence", torch.ones(2, 3, 2, 4), r"got shape .*; it needs \[2, 3, 4, 8\]"),
        ("time_s", torch.ones(3), r"got shape \[3\]"),
    ],
)
def test_bad_frames_are_named(name, value, message):
    with pytest.raises((ValueError, TypeError), match=f"{name}: {message}"):
        Frames(**FRAMES | {name: value})


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("after", torch.zeros(5, dtype=torch.long), r"got shape \[5\]; it needs \[B, Q\]"),
        ("after", torch.zeros(2, 5), "got torch.float32; it needs integer"),
        ("current_from_target", PoseTW.identity(2), r"got shape \[2\]; it needs \[2, 5\]"),
        ("mask", torch.ones(2, 4, dtype=torch.bool), r"got shape \[2, 4\]"),
    ],
)
def test_bad_queries_are_named(name, value, message):
    with pytest.raises((ValueError, TypeError), match=f"{name}: {message}"):
        Queries(**QUERIES | {name: value})


def test_each_image_has_a_camera_on_its_own_grid():
    frames = Frames(**FRAMES)
    for camera, size in ((frames.appearance_camera, (4, 2)), (frames.depth_camera, (8, 4))):
        torch.testing.assert_close(camera.intrinsics[1, 2], PinholeCamera.from_fov(1.0, *size).intrinsics)


def test_a_slice_keeps_every_field_in_step():
    times = torch.arange(6.0).view(2, 3)
    part = Frames(**FRAMES, mask=times > 4, time_s=times)[1:, 1:]
    assert part.time_s.tolist() == [[4, 5]] and part.mask.tolist() == [[False, True]]
    assert part.camera.intrinsics.shape == (1, 2, 3, 3) and part.depth_confidence is None
    assert Queries(**QUERIES, camera=FRAMES["camera"])[:1, 2:].camera.intrinsics.shape == (1, 3, 3, 3)


def test_every_spelling_of_no_depth_becomes_zero():
    depth, confidence = torch.ones(2, 3, 4, 8), torch.ones(2, 3, 4, 8)
    depth[..., :4], confidence[..., 4:6] = torch.tensor([0, -1, torch.nan, torch.inf]), torch.tensor([0, torch.nan])
    cleaned = Frames(**FRAMES | {"depth": depth}, depth_confidence=confidence).cleaned()
    for image in (cleaned.depth, cleaned.depth_confidence):
        assert (image == torch.tensor([0, 0, 0, 0, 0, 0, 1, 1])).all()


def test_a_camera_and_frame_indices_follow_the_data_to_its_device():
    poses = PoseTW.identity(2, 3, device="meta")
    frames = Frames(FRAMES["appearance"].to("meta"), FRAMES["depth"].to("meta"), FRAMES["camera"], poses)
    queries = Queries(torch.arange(3).expand(2, 3), poses, FRAMES["camera"])
    assert all(x.is_meta for x in (frames.camera.intrinsics, queries.camera.intrinsics, queries.after, queries.mask))


def test_a_missing_sensor_stays_missing_and_colour_stays_in_step():
    colour = torch.rand(2, 3, 3, 4, 8)
    blind = Frames(**FRAMES | {"depth": None}, colour=colour)[1:, 1:].to("cpu").cleaned()
    assert not blind.has_depth and blind.has_odometry and torch.equal(blind.depth, torch.zeros(1, 2, 2, 4))
    assert torch.equal(blind.colour, colour[1:, 1:])
    lost = Frames(**FRAMES | {"odom_from_camera": None})[1:, 1:].to("cpu").cleaned()
    assert lost.has_depth and not lost.has_odometry
    assert torch.equal(lost.odom_from_camera.matrix(), torch.eye(4).expand(1, 2, 4, 4))
    with pytest.raises(ValueError, match="both are None"):
        lost.replace(depth=None)
