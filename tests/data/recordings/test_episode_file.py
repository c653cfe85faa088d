import pickle
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from vin.data.recordings import ReadOptions, episode_arrays, open_recording, write_episode_file
from vin.errors import InputError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "walk.npz"


@pytest.mark.parametrize("compress", [False, True])
def test_what_is_written_is_read_back_in_any_order(walk, path, compress):
    write_episode_file(path, walk.arrays(), compress=compress)
    recording = pickle.loads(pickle.dumps(open_recording(path)))
    walk.assert_is(recording)
    whole = recording.read()
    for frames in ([7, 2, 2, 3, -1], slice(8, 99), torch.tensor([4]), np.arange(3), range(9, 2, -3), []):
        part, expected = recording.read(frames), whole[:, frames if isinstance(frames, slice) else list(frames)]
        assert torch.equal(part.appearance, expected.appearance) and torch.equal(part.depth, expected.depth)
        assert torch.equal(part.world_from_camera.tensor(), expected.world_from_camera.tensor())
    assert not recording.has_odometry and whole.kind == "rgb"


def test_the_first_format_version_still_opens():
    episode = open_recording(Path(__file__).with_name("episode_v1.npz")).read()
    assert episode.depth.tolist() == [[[[1.5, 0.0]], [[2.5, 3.0]]]]
    assert (episode.appearance[0, 1, :, 0, 1] * 255).tolist() == [9, 10, 11]


def test_every_optional_array_survives_a_round_trip(walk, path):
    odometry = walk.poses.copy()
    odometry[:, 0, 3] += 40 + np.arange(10) / 8
    features = np.arange(10 * 5 * 3 * 4, dtype=np.float16).reshape(10, 5, 3, 4)
    intrinsics = np.stack([walk.as_matrix(30 + frame / 100, 28, 15, 12) for frame in range(10)])
    extras = {"odometry": odometry, "time_s": walk.times, "depth_confidence": walk.depth > 2, "intrinsics": intrinsics}
    first = open_recording(walk.save_npz(path, rgb=None, features=features, **extras)).read()
    write_episode_file(path, episode_arrays(first), overwrite=True)
    for episode in (first, open_recording(path).read()):
        assert episode.kind == "latent"
        assert np.array_equal(episode.appearance[0], features)
        assert np.array_equal(episode.depth_confidence[0], walk.depth > 2)
        assert np.array_equal(episode.time_s[0], np.arange(10) / 4)
        assert np.allclose(episode.camera.intrinsics[0], intrinsics)
        assert np.allclose((episode.odom_from_camera.t - episode.world_from_camera.t)[0, :, 0], np.arange(10) / 8)


def test_arrays_as_other_tools_save_them(walk, path):
    depth = np.asfortranarray(walk.depth.astype(">f8"))
    walk.assert_is(open_recording(walk.save_npz(path, depth=depth, world_from_camera=walk.poses[:, :3], note="any")))


@pytest.mark.parametrize("none", [0, np.nan, np.inf, -1, 65535])
def test_every_spelling_of_no_depth_is_zero(walk, path, none):
    walk.depth[:, :5], walk.depth[3] = none, none
    depth = open_recording(walk.save_npz(path)).read().depth[0]
    assert not depth[:, :5].any() and not depth[3].any() and depth[4, 5:].all()


def test_utm_coordinates_change_nothing(walk, path):
    far = walk.poses.copy()
    far[:, :3, 3] += [691_000.0, 5_334_000.0, 520.0]
    recording = open_recording(walk.save_npz(path, world_from_camera=far))
    walk.assert_is(recording)
    assert np.allclose((recording.recorded_from_world @ recording.world_from_camera).matrix()[0], far, 0, 1e-8)
    with pytest.raises(InputError, match="float64"):
        open_recording(walk.save_npz(path, world_from_camera=far.astype(np.float32)))


@pytest.mark.parametrize("up", [(0, 1, 0), (0, -2, 0), (0, 0, -1), (1, 2, 3)])
def test_any_up_becomes_z(walk, path, up):
    turn = np.eye(4)
    turn[:3, :3] = Rotation.align_vectors(up, [0, 0, 1])[0].as_matrix()
    arrays = {"world_from_camera": turn @ walk.poses, "odometry": turn @ walk.poses}
    stated = open_recording(walk.save_npz(path, up=up, **arrays))
    for recording in (stated, open_recording(walk.save_npz(path, **arrays), ReadOptions(up=up))):
        for poses in (recording.world_from_camera, recording.odom_from_camera):
            assert np.allclose(poses.R[0, :, 2], walk.poses[:, 2, :3])
            assert np.allclose(poses.t[0, :, 2], walk.poses[:, 2, 3] - walk.poses[0, 2, 3])


def test_rough_rotations_are_made_exact(walk, path):
    walk.poses[:, :3, :3] += np.random.default_rng(0).uniform(-4e-4, 4e-4, (10, 3, 3))
    rotations = open_recording(walk.save_npz(path)).world_from_camera.R[0]
    assert np.allclose(rotations @ rotations.mT, np.eye(3), 0, 1e-12)
    assert np.allclose(rotations, walk.poses[:, :3, :3], 0, 1e-3)


def test_frames_without_a_pose_are_dropped_and_reported(walk, path, caplog):
    poses = walk.poses.copy()
    poses[0], poses[4, 0, 3], poses[5] = -np.inf, np.nan, 0
    recording = open_recording(walk.save_npz(path, world_from_camera=poses))
    walk.assert_is(recording, [1, 2, 3, 6, 7, 8, 9])
    assert recording.dropped == {"without a pose": 3} and "7 frames; dropped 3" in caplog.text


@pytest.mark.parametrize("describes", ["colour", "depth"])
def test_colour_and_depth_may_differ_in_size(walk, path, describes):
    double = (60, 56, 30.5, 24.5)
    large_rgb, large_depth = walk.render(double, 64, 48)
    intrinsics = [walk.as_matrix(*double), walk.matrix][:: 1 if describes == "colour" else -1]
    walk.assert_is(open_recording(walk.save_npz(path, rgb=large_rgb, intrinsics=intrinsics[0])), colour_error=0.01)
    episode = open_recording(walk.save_npz(path, depth=large_depth, intrinsics=intrinsics[1])).read()
    assert np.array_equal(episode.depth[0], large_depth) and episode.appearance.shape[-2:] == (24, 32)
    assert np.allclose(episode.frames().appearance_camera.intrinsics, walk.matrix)


@pytest.mark.parametrize("width", [16, 12, 8])
def test_a_narrower_read_is_the_view_of_the_narrower_camera(walk, path, width):
    episode = open_recording(walk.save_npz(path), ReadOptions(max_width=width)).read()
    (fx, _, cx), (_, fy, cy), _ = episode.camera.intrinsics[0, 0].tolist()
    rgb, depth = walk.render((fx, fy, cx, cy), width, width * 3 // 4)
    assert np.median(np.abs(episode.depth[0].numpy() - depth)) < 1e-3
    assert np.abs(episode.appearance[0].movedim(1, -1).numpy() - rgb / 255).mean() < 0.003
    assert np.allclose(episode.appearance[0].mean((2, 3)), walk.rgb.mean((1, 2)) / 255, 0, 1e-5)


def test_depth_is_never_averaged_across_an_edge_or_a_hole(walk, path):
    depth = np.random.default_rng(0).choice([0.0, 1.0, 4.0], walk.depth.shape)
    recording = open_recording(walk.save_npz(path, depth=depth), ReadOptions(max_width=12, check=False))
    assert recording.read().depth.unique().tolist() == [0, 1, 4]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("rgb", lambda rgb: None, "no rgb"),
        ("rgb", lambda rgb: rgb / 255, "rgb holds float64; it needs uint8"),
        ("rgb", lambda rgb: rgb.transpose(0, 3, 1, 2), r"rgb has shape \[10, 3, 24, 32\]"),
        ("depth", lambda depth: depth[:0], "0 frames"),
        ("depth", lambda depth: depth * 0, "no frame has any depth"),
        ("depth", lambda depth: (depth * 1000).astype(np.uint16), "median depth.*--depth_scale"),
        ("depth", lambda depth: depth / 1000, "median depth.*--depth_scale"),
        ("depth", lambda depth: depth.astype(object), "depth holds object"),
        ("intrinsics", lambda matrix: matrix.T, "they need the form"),
        ("intrinsics", lambda matrix: matrix * [[4], [4], [1]], "do not fit"),
        ("intrinsics", lambda matrix: matrix / [[32], [24], [1]], "do not fit"),
        ("world_from_camera", lambda poses: poses[:9], r"needs \[10, 4, 4\]"),
        ("world_from_camera", lambda poses: poses * np.nan, "finite poses"),
        ("world_from_camera", lambda poses: poses.transpose(0, 2, 1), "transposed"),
        ("world_from_camera", lambda poses: poses * [2, 2, 2, 1], "not a rotation"),
        ("world_from_camera", lambda poses: poses * [1, -1, 1, 1], "reflection"),
        ("world_from_camera", np.linalg.inv, "disagrees.*camera-from-world; invert"),
        ("world_from_camera", lambda poses: poses * [1, -1, -1, 1], "disagrees.*use OpenGL"),
        ("world_from_camera", lambda poses: np.linalg.inv(poses * [1, -1, -1, 1]), "camera-from-world, in OpenGL"),
        ("world_from_camera", lambda poses: poses + 999 * poses * np.outer([1, 1, 1, 0], [0, 0, 0, 1]), "millimetres"),
        ("up", lambda _: np.zeros(3), "needs a direction"),
        ("features", lambda _: np.full((10, 1, 2, 2), np.nan), "features of frame 0"),
        ("depth_confidence", lambda _: np.full((10, 24, 32), 2), "scale it"),
        ("format_version", lambda _: 2, "upgrade"),
    ],
)
def test_a_bad_array_is_named(walk, path, name, change, message):
    with pytest.raises(InputError, match=message):
        open_recording(walk.save_npz(path, **{name: change(walk.arrays().get(name))})).read()


def test_depth_that_contradicts_itself_is_refused_unless_the_user_insists(walk, path):
    walk.depth[::2] *= 2
    with pytest.raises(InputError, match="see straight through"):
        open_recording(walk.save_npz(path))
    walk.assert_is(open_recording(path, ReadOptions(check=False)))


def test_constant_depth_convicts_no_pose(walk, path):
    walk.depth[:] = 2
    walk.assert_is(open_recording(walk.save_npz(path)))


def test_a_huge_array_is_refused_from_its_header(walk, path):
    with zipfile.ZipFile(walk.save_npz(path, depth=None), "a") as archive, archive.open("depth.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (10**6,) * 3})
    with pytest.raises(InputError, match="header"):
        open_recording(path)


def test_a_read_that_cannot_fit_is_refused(walk, path):
    with pytest.raises(InputError, match="max_width"):
        open_recording(walk.save_npz(path)).read(torch.zeros(800_000, dtype=torch.long))


def test_a_few_frames_are_read_without_the_rest(walk, path):
    long = {name: array if name == "intrinsics" else array.repeat(200, 0) for name, array in walk.arrays().items()}
    write_episode_file(path, long)
    recording = open_recording(path)
    tracemalloc.start()
    depth = recording.read([1999, 1000]).depth
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(depth[0], walk.depth[[9, 5]]) and peak < path.stat().st_size / 4


def test_a_file_that_is_replaced_is_not_mixed_with_the_old_one(walk, path):
    recording = open_recording(walk.save_npz(path))
    walk.save_npz(path, rgb=255 - walk.rgb)
    with pytest.raises(InputError, match="changed"):
        recording.read()


def test_a_failed_write_loses_nothing(walk, path, monkeypatch):
    write_episode_file(path, walk.arrays())
    for arrays, overwrite, message in (
        (walk.arrays(), False, "exists"),
        (walk.arrays(depth=walk.depth[0]), True, "depth has shape"),
        (walk.arrays(odom=walk.poses), True, "no array odom"),
    ):
        with pytest.raises(InputError, match=message):
            write_episode_file(path, arrays, overwrite=overwrite)

    def fill_the_disk(file, **arrays):
        file.write(b"PK")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(InputError, match="No space"):
        write_episode_file(path, walk.arrays(), overwrite=True)
    assert list(path.parent.iterdir()) == [path]
    walk.assert_is(open_recording(path))
