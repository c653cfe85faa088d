import math
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from vin.data.recordings import ReadOptions, open_recording, open_recordings
from vin.errors import InputError


def scale_positions(content, factor):
    for frame in content["frames"]:
        frame["transform_matrix"] = (
            np.array(frame["transform_matrix"]) * [[1, 1, 1, factor]] / [[1], [1], [1], [factor]]
        ).tolist()
    return content


@pytest.mark.parametrize("depth", [False, True])
def test_a_nerfstudio_folder_reads_in_the_order_of_its_names(walk, tmp_path, depth):
    folder = walk.save_transforms(tmp_path, walk.transforms(tmp_path, depth))
    for path in (folder, folder / "transforms.json"):
        recording = open_recording(path)
        walk.assert_is(recording)
        assert recording.has_depth == recording.is_metric == depth and not recording.notes


def test_a_deleted_picture_is_dropped_and_counted(walk, tmp_path):
    walk.save_transforms(tmp_path)
    for name in ("frame_5.png", "frame_9.png"):
        (tmp_path / "images" / name).unlink()
    recording = open_recording(tmp_path)
    walk.assert_is(recording, [1, 2, 3, 5, 6, 7, 8, 9])
    assert recording.dropped == {"whose picture is missing": 2}


def test_synthetic_scenes_have_splits_angles_transparency_and_no_suffixes(walk, tmp_path):
    walk.intrinsics = (30.0, 30.0, 15.5, 11.5)
    frames = walk.transforms(tmp_path)["frames"]
    for frame in frames:
        frame["file_path"] = ".\\" + frame["file_path"].removesuffix(".png").replace("/", "\\")
    alpha = np.full((24, 32), 255, dtype=np.uint8)
    alpha[:4] = 0
    Image.fromarray(np.dstack([walk.rgb[0], alpha])).save(tmp_path / "images/frame_5.png")
    for split, listed in (("test", frames[:4]), ("train", frames[4:])):
        walk.save_transforms(tmp_path, {"camera_angle_x": 2 * math.atan(16 / 30), "frames": listed})
        (tmp_path / "transforms.json").rename(tmp_path / f"transforms_{split}.json")
    walk.rgb[0, :4], walk.matrix = 255, walk.as_matrix(*walk.intrinsics)
    test, train = open_recordings(tmp_path)
    walk.assert_is(test, slice(6, 10))
    walk.assert_is(train, slice(6))


def test_each_frame_may_have_its_own_camera_and_size(walk, tmp_path):
    content = walk.transforms(tmp_path)
    content["frames"][0] |= {"fl_x": 50, "fl_y": 56, "cx": 31, "cy": 25, "w": 64, "h": 48}
    Image.fromarray(walk.render((50, 56, 30.5, 24.5), 64, 48)[0][9]).save(tmp_path / "images/frame_14.png")
    episode = open_recording(walk.save_transforms(tmp_path, content)).read()
    assert np.allclose(episode.camera.intrinsics[0, 8:], [walk.matrix, walk.as_matrix(25, 28, 15, 12)])
    assert np.allclose(
        episode.appearance[0, 9].movedim(0, -1), walk.render((25, 28, 15, 12), 32, 24)[0][9] / 255, 0, 0.02
    )


def test_smaller_copies_serve_where_the_full_pictures_are_gone(walk, tmp_path):
    content = walk.transforms(tmp_path)
    content |= {key: 4 * content[key] for key in ("fl_x", "fl_y", "cx", "cy", "w", "h")}
    (tmp_path / "images").rename(tmp_path / "images_4")
    walk.assert_is(open_recording(walk.save_transforms(tmp_path, content)))
    del content["w"], content["h"]
    walk.assert_is(open_recording(walk.save_transforms(tmp_path, content)))


@pytest.mark.parametrize("factor", [1e-4, 0.01, 1.3, 100])
def test_positions_in_any_unit_are_kept_or_brought_to_that_of_the_depth(walk, tmp_path, factor):
    content = scale_positions(walk.transforms(tmp_path, depth=True), factor)
    recording, positions = open_recording(walk.save_transforms(tmp_path, content)), walk.poses[:, :3, 3]
    assert recording.scale * factor == pytest.approx(1, rel=0.005)
    assert np.allclose(recording.world_from_camera.t[0], positions - positions[0], 0, 0.01)
    shutil.rmtree(tmp_path / "depth")
    assert np.allclose(open_recording(tmp_path).world_from_camera.t[0], factor * (positions - positions[0]))


def test_a_scene_of_no_likely_size_is_brought_to_one(walk, tmp_path):
    content = scale_positions(walk.transforms(tmp_path, depth=True), 1000) | {"integer_depth_scale": 1.0}
    recording = open_recording(walk.save_transforms(tmp_path, content))
    assert np.allclose(recording.read_depth()[0], walk.depth * 1000 * recording.scale, 1e-3)
    assert 2 < recording.read_depth().median() < 3


def test_depth_may_be_arrays_of_metres_for_some_frames_only(walk, tmp_path):
    content = walk.transforms(tmp_path)
    for frame, entries in enumerate(content["frames"][:0:-1]):
        np.save(tmp_path / f"{frame}.npy", walk.depth[frame, ..., None])
        entries["depth_path"] = f"{frame}.npy"
    walk.depth[9] = 0
    walk.assert_is(open_recording(walk.save_transforms(tmp_path, content)))


def test_a_tilted_world_is_levelled_and_leads_back(walk, tmp_path):
    upright, turn = walk.poses, np.eye(4)
    turn[:3, :3] = Rotation.from_rotvec([0.9, 0.4, 0]).as_matrix()
    walk.poses = turn @ upright
    recording = open_recording(walk.save_transforms(tmp_path))
    assert np.allclose(recording.world_from_camera.R[0, :, 2], upright[:, 2, :3], 0, 0.1)
    assert np.allclose((recording.recorded_from_world @ recording.world_from_camera).matrix()[0], walk.poses)


@pytest.mark.parametrize("width", [None, 32])
@pytest.mark.parametrize(
    ("model", "distortion"),
    [
        ("OPENCV", {"k1": 0.3, "k2": -0.1, "p1": 0.01, "p2": -0.02}),
        ("OPENCV", {"k1": -0.25, "k2": 0.05, "p1": 0, "p2": 0}),
        ("OPENCV_FISHEYE", {"k1": 0.05, "k2": -0.02, "k3": 0.01, "k4": 0.005}),
    ],
)
def test_distortion_is_removed_as_colmap_models_it(walk, tmp_path, model, distortion, width):
    pycolmap = pytest.importorskip("pycolmap")
    lens = pycolmap.Camera(model=model, width=1, height=1, params=[1, 1, 0, 0, *distortion.values()])
    walk.rgb, walk.depth = walk.papered().render(walk.intrinsics, 64, 48, lens.cam_from_img)
    content = walk.transforms(tmp_path, depth=True) | distortion | {"camera_model": model}
    walk.assert_is_undistorted(open_recording(walk.save_transforms(tmp_path, content), ReadOptions(max_width=width)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"frames": []}, "0 frames"),
        ({"frames": None}, "without a list of frames"),
        ({"fl_x": None, "fl_y": None}, "no fl_x"),
        ({"cx": "middle"}, "cx is 'middle'"),
        ({"w": 24, "h": 32}, "it is 32 x 24, but its camera is 24 x 32"),
        ({"camera_model": "EQUIRECTANGULAR"}, "EQUIRECTANGULAR"),
        ({"k1": 1e6}, "distortion leaves next to nothing"),
        ({"frames": [{"file_path": "images/frame_5.png"}]}, "frame 0: it needs a transform_matrix"),
        ({"frames": [{"file_path": "elsewhere/other.png"}]}, "no such file"),
    ],
)
def test_a_bad_entry_is_named(walk, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        open_recording(walk.save_transforms(tmp_path, walk.transforms(tmp_path) | change))


def test_poses_in_opencvs_axes_are_found_out_by_the_depth(walk, tmp_path):
    walk.poses = walk.poses * [1, -1, -1, 1]
    with pytest.raises(InputError, match="use OpenCV's camera axes, not OpenGL's"):
        open_recording(walk.save_transforms(tmp_path, walk.transforms(tmp_path, depth=True)))
