"""Recordings without depth, without poses, or with colour beside latents."""

import numpy as np
import pytest
import torch

from vin.cli import main
from vin.data.recordings import ReadOptions, episode_arrays, open_recording, write_episode_file
from vin.errors import InputError

LAYOUTS = ["episode", "tum", "frames"]


def save_without(walk, folder, layout, missing):
    if layout == "episode":
        return walk.save_npz(folder / "walk.npz", **{"depth" if missing == "depth" else "world_from_camera": None})
    (walk.save_tum if layout == "tum" else walk.save_frames)(folder)
    for pattern in {"depth": ("depth.txt", "*.depth.png"), "poses": ("groundtruth.txt", "*.pose.txt")}[missing]:
        for path in folder.glob(pattern):
            path.unlink()
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_colour_with_poses_gives_frames_without_depth(walk, tmp_path, layout):
    recording = walk.open_tum(save_without(walk, tmp_path, layout, "depth"))
    walk.assert_is(recording)
    frames = recording.read()[:, 2:5].to(torch.float64).frames()
    assert not frames.has_depth and frames.has_odometry and not recording.has_depth
    with pytest.raises(InputError, match="no depth, and this needs it"):
        recording.require("this", depth=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_depth_without_poses_gives_frames_without_odometry(walk, tmp_path, layout):
    recording = walk.open_tum(save_without(walk, tmp_path, layout, "poses"))
    walk.poses[:] = np.eye(4)
    walk.assert_is(recording)
    episode = recording.read()
    assert episode.frames().has_depth and not episode.frames().has_odometry and not recording.has_poses
    with pytest.raises(InputError, match="no reference poses"):
        episode.queries(torch.tensor([[0]]), torch.tensor([[1]]))


def test_poses_that_never_change_stand_for_none_unless_the_camera_stood_still(walk, tmp_path):
    still = walk.poses[[0] * 10]
    assert not open_recording(walk.save_npz(tmp_path / "a.npz", world_from_camera=still)).has_poses
    assert open_recording(
        walk.save_npz(tmp_path / "b.npz", world_from_camera=still, depth=walk.depth[[0] * 10])
    ).has_poses


@pytest.mark.parametrize("exam", ["revisit", "walk"])
def test_exams_refuse_a_recording_without_reference_poses(walk, tmp_path, capsys, exam):
    path = walk.save_npz(tmp_path / "walk.npz", world_from_camera=None, odometry=walk.poses)
    assert open_recording(path).read().frames().has_odometry
    assert main(["eval", exam, "--memory", "map", "--data", str(path), "--out", str(tmp_path / "out")]) == 1
    assert "walk.npz: it has no reference poses" in capsys.readouterr().err


@pytest.mark.parametrize("missing", ["depth", "poses"])
def test_what_is_missing_stays_missing_in_a_copy(walk, tmp_path, missing):
    arrays = episode_arrays(open_recording(save_without(walk, tmp_path, "episode", missing)).read())
    write_episode_file(tmp_path / "copy.npz", arrays)
    copy = open_recording(tmp_path / "copy.npz")
    assert (copy.has_depth, copy.has_poses) == (missing != "depth", missing != "poses")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"depth": None, "world_from_camera": None}, "no depth or world_from_camera"),
        ({"world_from_camera": None, "poses": 1}, "it has poses but no world_from_camera"),
        ({"depth": None, "depths": 1}, "it has depths but no depth"),
    ],
)
def test_a_misnamed_array_is_not_taken_for_a_missing_one(walk, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        open_recording(walk.save_npz(tmp_path / "walk.npz", **changes))


@pytest.mark.parametrize("has_depth", [True, False])
def test_colour_travels_beside_latents(walk, tmp_path, has_depth):
    features = np.random.default_rng(0).normal(size=(10, 5, 3, 4)).astype(np.float32)
    path = walk.save_npz(tmp_path / "walk.npz", features=features, depth=walk.depth if has_depth else None)
    episode = open_recording(path).read()
    frames = episode.frames()
    assert episode.kind == "latent" and np.array_equal(frames.appearance[0], features)
    assert np.allclose(frames.colour[0].movedim(1, -1), walk.rgb / 255)
    assert np.allclose(frames.camera.resized(32, 24).intrinsics, walk.matrix, atol=1e-5)
    assert np.array_equal(episode_arrays(episode)["rgb"], walk.rgb)
    assert open_recording(path, ReadOptions(max_width=16)).read().colour.shape == (1, 10, 3, 12, 16)
