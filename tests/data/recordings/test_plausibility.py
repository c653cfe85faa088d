"""A refusal names the cause, and following its advice gives the right recording."""

import re

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from vin.data import worlds
from vin.data.drift import add_monocular_depth
from vin.data.recordings import ReadOptions, episode_arrays, open_recording
from vin.errors import InputError


def advice(path, **options):
    """The options that the refusal asks for."""
    with pytest.raises(InputError) as refusal:
        open_recording(path, ReadOptions(**options))
    found = {
        name: words.split()
        for name, words in re.findall(r"set --(\w+)((?: [\d.]+| ray| inverse)+)", str(refusal.value))
    }
    values = {name: words if name == "depth_kind" else [float(word) for word in words] for name, words in found.items()}
    return {name: value if len(value) > 1 else value[0] for name, value in values.items()}


def along_rays(depth, matrix):
    columns, rows = np.meshgrid(*map(np.arange, depth.shape[:0:-1]))
    return depth * np.linalg.norm(np.dstack([columns, rows, np.ones_like(rows)]) @ np.linalg.inv(matrix).T, axis=-1)


@pytest.mark.parametrize("units", [6553.5, 10_000, 1250, 337])
def test_the_depth_scale_is_fitted_from_the_poses(walk, tmp_path, units):
    folder = walk.save_tum(tmp_path, units)
    assert advice(folder, intrinsics=walk.intrinsics) == {"depth_scale": pytest.approx(units, rel=0.01)}


@pytest.mark.parametrize("has_poses", [True, False])
def test_distances_along_the_rays_are_found_out_and_can_be_read(walk, tmp_path, has_poses):
    walk.poses = walk.poses if has_poses else np.tile(np.eye(4), (10, 1, 1))
    changes = {"depth": along_rays(walk.depth, walk.matrix), "world_from_camera": walk.poses if has_poses else None}
    path = walk.save_npz(tmp_path / "walk.npz", **changes)
    walk.assert_is(open_recording(path, ReadOptions(**advice(path))))


@pytest.mark.parametrize("kind", ["ray", "inverse"])
def test_two_mistakes_are_named_at_once(walk, tmp_path, kind):
    path = walk.save_npz(
        tmp_path / "walk.npz", depth=100 * (along_rays(walk.depth, walk.matrix) if kind == "ray" else 1 / walk.depth)
    )
    assert advice(path) == {"depth_kind": kind, "depth_scale": 100}
    walk.assert_is(open_recording(path, ReadOptions(depth_kind=kind, depth_scale=100)))


@pytest.mark.parametrize(
    ("stated", "missing"),
    [
        *(((15, 14, 7.25, 5.75), missing) for missing in (None, "depth", "world_from_camera")),
        ((45, 42, 22.75, 18.25), None),
        ((120, 112, 61.5, 49.5), None),
        ((37.5, 35, 15, 12), None),
    ],
)
def test_intrinsics_for_other_images_are_found_out(walk, tmp_path, stated, missing):
    path = walk.save_npz(tmp_path / "walk.npz", intrinsics=walk.as_matrix(*stated), **{missing or "unused": None})
    assert advice(path) == {"intrinsics": pytest.approx(walk.intrinsics, rel=0.01)}


@pytest.mark.parametrize("unit", [0.01, 100])
def test_without_depth_the_pictures_show_poses_of_the_wrong_convention(walk, tmp_path, unit):
    poses, path = walk.papered().poses, tmp_path / "walk.npz"
    poses[:, :3, 3] *= unit
    assert len(open_recording(walk.save_npz(path, depth=None))) == 10
    for wrong, cause in ((np.linalg.inv(poses), "camera-from-world; invert"), (poses * [1, -1, -1, 1], "use OpenGL")):
        with pytest.raises(InputError, match=cause):
            open_recording(walk.save_npz(path, depth=None, world_from_camera=wrong))


def test_a_crop_with_its_principal_point_far_off_centre_is_sound(walk, tmp_path):
    path = walk.save_npz(tmp_path / "walk.npz", rgb=walk.rgb[:, :18, :22], depth=walk.depth[:, :18, :22])
    assert np.allclose(open_recording(path).camera.intrinsics, walk.matrix)


def test_generated_walks_pass_even_with_few_frames_or_guessed_depth(tmp_path):
    walks = worlds.fresh_mazes(1, 0, worlds.PictureWalk(40, 24, 24, steps_per_lap=40), stream="validation")
    for episode in (walks, walks[:, ::8], walks[:, :1], add_monocular_depth(walks, strength=2)):
        np.savez(tmp_path / "walk.npz", **episode_arrays(episode))
        assert len(open_recording(tmp_path / "walk.npz")) == episode.length


@pytest.mark.parametrize("up", [(0, 1, 0), (0, -1, 0), (0, 0, -1), (1, 0, 0), (0, 0, 1)])
def test_an_unstated_up_gives_what_the_stated_one_does(walk, tmp_path, up):
    turn = np.eye(4)
    turn[:3, :3] = Rotation.align_vectors(up, [0, 0, 1])[0].as_matrix()
    found, stated = (
        open_recording(walk.save_npz(tmp_path / "walk.npz", world_from_camera=turn @ walk.poses, up=given))
        for given in (None, up)
    )
    assert np.array_equal(found.world_from_camera.tensor(), stated.world_from_camera.tensor())


@pytest.mark.parametrize("mount", [(0, 0, np.pi / 2), (-np.pi / 2, 0, 0)], ids=["on its side", "looking down"])
def test_z_stays_up_however_a_turning_camera_is_mounted(walk, tmp_path, mount):
    walk.poses[:, :3, :3] = walk.poses[:, :3, :3] @ Rotation.from_rotvec(mount).as_matrix()
    walk.rgb, walk.depth = walk.render(walk.intrinsics, 32, 24)
    walk.assert_is(open_recording(walk.save_npz(tmp_path / "walk.npz")))


@pytest.mark.parametrize("name", ["hololens/walk", "iphone_corridor/corridor", "tum_episodes/fr1_xyz"])
def test_real_recordings_give_away_their_up_and_their_scale(recording, tmp_path, name):
    arrays = dict(np.load(recording(f"{name}.npz")))
    up, path = arrays.pop("up"), tmp_path / "walk.npz"
    np.savez(path, **arrays)
    assert np.allclose(open_recording(path).recorded_from_world.R[:, 2], up)
    np.savez(path, **arrays | {"depth": arrays["depth"].astype(np.float32) * 1.31})
    assert advice(path) == {"depth_scale": pytest.approx(1.31, rel=0.02)}
