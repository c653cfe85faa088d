import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from vin.data.recordings import ReadOptions, open_recording
from vin.errors import InputError

SCANNET = "color/{}.png", "depth/{}.png", "pose/{}.txt"


def test_a_seven_scenes_folder_may_share_its_parents_intrinsics(walk, tmp_path):
    folder = walk.save_frames(tmp_path / "seq-01")
    walk.assert_is(open_recording(folder))
    shared = (folder / "camera-intrinsics.txt").rename(tmp_path / "camera-intrinsics.txt")
    walk.assert_is(open_recording(folder))
    shared.unlink()
    with pytest.raises(InputError, match="--intrinsics"):
        open_recording(folder)


def test_a_scannet_folder_is_read_in_numeric_order_without_its_lost_frames(walk, tmp_path):
    walk.save_frames(tmp_path, SCANNET)
    (tmp_path / "pose/10.txt").write_text("-inf -inf -inf -inf\n" * 4)
    (tmp_path / "depth/20.png").unlink()
    (tmp_path / "color/._5.png").write_text("left by another system")
    recording = open_recording(tmp_path)
    walk.assert_is(recording, [0, 1, 3, 5, 6, 7, 8, 9])
    assert recording.dropped == {"without a pose": 1, "without a colour, depth or pose file": 1}


def test_colour_with_its_own_intrinsics_is_registered_to_the_depth(walk, tmp_path):
    wide = (61.0, 60.0, 44.0, 31.0)
    walk.save_frames(tmp_path, SCANNET)
    for frame, image in enumerate(walk.render(wide, 80, 60)[0]):
        Image.fromarray(image).save(tmp_path / f"color/{frame * 5}.png")
    (tmp_path / "intrinsic").mkdir()
    for name, matrix in (("color", walk.as_matrix(*wide)), ("depth", walk.matrix)):
        np.savetxt(tmp_path / f"intrinsic/intrinsic_{name}.txt", np.pad(matrix, (0, 1)) + np.diag([0, 0, 0, 1]))
    walk.assert_is(open_recording(tmp_path), colour_error=0.012)


def save_with_other_colour(walk, folder, intrinsics, depth_from_colour=None):
    walk.save_frames(folder, SCANNET)
    poses = walk.poses if depth_from_colour is None else walk.poses @ depth_from_colour
    names = [f"{frame * 5}.png" for frame in range(10)]
    walk.save_pictures(folder / "color", names, walk.render(intrinsics, 64, 48, poses=poses)[0])


def colour_error(walk, recording):
    episode = recording.read()
    has_depth = episode.depth[0] > 0
    assert has_depth.float().mean() > 0.8
    return np.abs(episode.appearance[0].movedim(1, -1).numpy() - walk.rgb / 255)[has_depth].mean()


def test_a_colour_focal_length_that_no_file_states_is_found_from_the_pictures(walk, tmp_path, caplog):
    wide = (60 * 525 / 585, 56 * 525 / 585, 30.5, 24.5)
    save_with_other_colour(walk.papered(), tmp_path, wide)
    assert colour_error(walk, open_recording(tmp_path)) < 0.012 and "0.90 times" in caplog.text
    assert colour_error(walk, open_recording(tmp_path, ReadOptions(colour_intrinsics=wide))) < 0.006


def test_colour_that_is_registered_is_left_alone(walk, tmp_path):
    walk.papered().assert_is(open_recording(walk.save_frames(tmp_path)))


@pytest.mark.parametrize(("name", "power"), [("color", 1), ("depth", -1), ("color", -1)])
def test_colour_from_another_place_is_registered_whichever_way_the_extrinsics_run(walk, tmp_path, name, power):
    mount = np.eye(4)
    mount[:3] = np.c_[Rotation.from_rotvec([0.01, -0.03, 0.01]).as_matrix(), [0.12, 0.02, 0]]
    save_with_other_colour(walk.papered(), tmp_path, walk.intrinsics, mount)
    np.savetxt(tmp_path / f"extrinsic_{name}.txt", np.linalg.matrix_power(mount, power))
    assert colour_error(walk, open_recording(tmp_path)) < 0.006


def test_depth_that_the_colour_camera_cannot_see_is_left_out(walk, tmp_path):
    walk.depth[:], walk.depth[..., 12:20] = 3, 0.6
    np.savetxt(walk.save_frames(tmp_path) / "extrinsic_color.txt", np.eye(4) + np.eye(4, k=3) * 0.1)
    for path in tmp_path.glob("*.pose.txt"):
        path.unlink()
    # From 10 cm to the right the post moves 5 pixels to the left, and the wall 1.
    assert open_recording(tmp_path).read().depth[0, 0, 12].eq(0).nonzero()[:, 0].tolist() == [0, 8, 9, 10, 11]


def test_a_replica_folder_has_one_list_of_poses(walk, tmp_path):
    walk.save_pictures(tmp_path / "results", [f"frame{frame:06}.png" for frame in range(10)])
    stored = (walk.depth * 6553.5).round().astype(np.uint16)
    walk.save_pictures(tmp_path / "results", [f"depth{frame:06}.png" for frame in range(10)], stored)
    np.savetxt(tmp_path / "traj.txt", walk.poses.reshape(10, 16))
    (tmp_path / "results/frame000003.png").unlink()
    with pytest.raises(InputError, match=r"--depth_scale 6553\.5 "):
        walk.open_tum(tmp_path)
    walk.assert_is(walk.open_tum(tmp_path, depth_scale=6553.5), [0, 1, 2, 4, 5, 6, 7, 8, 9])


def test_depth_beyond_the_colours_view_is_left_out(walk, tmp_path):
    walk.save_frames(tmp_path, SCANNET)
    np.savetxt(tmp_path / "intrinsics_depth.txt", walk.matrix)
    np.savetxt(tmp_path / "intrinsics_color.txt", walk.as_matrix(30, 28, 18, 12))
    episode = open_recording(tmp_path).read()
    assert episode.depth[..., :29].all() and not episode.depth[..., 29:].any()
    assert np.allclose(episode.appearance[0, ..., :29].movedim(1, -1), walk.rgb[:, :, 3:] / 255)


def test_resized_colour_with_its_old_intrinsics_shares_the_depths_view(walk, tmp_path, caplog):
    walk.save_frames(tmp_path, SCANNET)
    np.savetxt(tmp_path / "intrinsics_depth.txt", walk.matrix)
    np.savetxt(tmp_path / "intrinsics_color.txt", walk.as_matrix(60, 56, 30.5, 24.5))
    walk.assert_is(open_recording(tmp_path))
    assert "another size" in caplog.text


def test_up_is_the_axis_that_the_cameras_were_held_to(walk, tmp_path, caplog):
    upright = walk.poses.copy()
    walk.poses = np.array([[1, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1]]) @ upright
    rotations = open_recording(walk.save_frames(tmp_path)).world_from_camera.R[0]
    assert np.allclose(rotations[:, 2], upright[:, 2, :3], 0, 1e-5) and "[0, -1, 0]" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("pose/5.txt", "1 2 3\n", "5.txt: it has 1 rows of 3"),
        ("pose/05.txt", "", "the same frame"),
        ("camera-intrinsics.txt", "1 2\n", "3 rows of 3"),
    ],
)
def test_a_bad_file_is_named(walk, tmp_path, name, text, message):
    (walk.save_frames(tmp_path, SCANNET) / name).write_text(text)
    with pytest.raises(InputError, match=message):
        open_recording(tmp_path)
