import pickle
import shutil
import sys

import numpy as np
import pytest

from vin.data.recordings import open_recording
from vin.errors import InputError

pycolmap = pytest.importorskip("pycolmap")


@pytest.mark.parametrize("is_binary", [False, True])
def test_a_project_or_its_model_reads_in_the_order_of_its_names(walk, tmp_path, is_binary):
    model = walk.save_colmap(tmp_path) / "sparse/0"
    if is_binary:
        pycolmap.Reconstruction(model).write_binary(model)
        for path in model.glob("*.txt"):
            path.unlink()
    (tmp_path / "images/7.png").unlink()
    for path in (tmp_path, model.parent, model):
        recording = open_recording(path)
        walk.assert_is(recording, [0, 1, 3, 4, 5, 6, 7, 8, 9])
        assert recording.dropped == {"whose picture is missing": 1} and not recording.is_metric


def test_a_text_model_needs_no_points(walk, tmp_path):
    model = walk.save_colmap(tmp_path) / "sparse/0"
    text = (model / "images.txt").read_text().replace("\n\n", "\n1.5 2.5 -1 3.5 4.5 7\n", 2).replace("\n\n", "\r\n")
    (model / "images.txt").write_text(f"\ufeff# Image list\n{text.strip()}", "utf-8")
    (model / "points3D.txt").unlink()
    walk.assert_is(open_recording(tmp_path))


def test_a_model_that_colmap_wrote_as_text_keeps_its_rigs(walk, tmp_path):
    model = pycolmap.synthesize_dataset(
        pycolmap.SyntheticDatasetOptions(num_rigs=1, num_cameras_per_rig=2, num_frames_per_rig=5)
    )
    model.write_text(tmp_path)
    images = sorted(model.images.values(), key=lambda image: image.name)
    walk.save_pictures(tmp_path / "images", [image.name for image in images])
    recording = open_recording(tmp_path)
    positions = (recording.recorded_from_world @ recording.world_from_camera).t[0]
    assert np.allclose(positions, [image.projection_center() for image in images])


def test_the_largest_of_several_models_is_read(walk, tmp_path):
    sparse = walk.save_colmap(tmp_path) / "sparse"
    shutil.copytree(sparse / "0", sparse / "1")
    (sparse / "0/images.txt").write_text("".join((sparse / "1/images.txt").read_text().splitlines(True)[:6]))
    walk.assert_is(open_recording(tmp_path))


@pytest.mark.parametrize(("model", "distortion"), [("OPENCV", [0.3, -0.1, 0.01, -0.02]), ("FOV", [0.9])])
def test_any_of_colmaps_lenses_is_removed(walk, tmp_path, model, distortion):
    lens = pycolmap.Camera(model=model, width=1, height=1, params=[1, 1, 0, 0, *distortion])
    walk.rgb, _ = walk.papered().render(walk.intrinsics, 64, 48, lens.cam_from_img)
    recording = open_recording(walk.save_colmap(tmp_path, model, distortion))
    walk.assert_is_undistorted(pickle.loads(pickle.dumps(recording)))


def test_a_binary_model_of_a_rig_opens_whole_and_never_cut_short(walk, tmp_path):
    options = pycolmap.SyntheticDatasetOptions(num_rigs=1, num_cameras_per_rig=2, num_frames_per_rig=5, num_points3D=9)
    model = pycolmap.synthesize_dataset(options)
    model.write_binary(tmp_path)
    walk.save_pictures(tmp_path / "images", [image.name for image in model.images.values()])
    assert len(open_recording(tmp_path)) == 10
    for path in tmp_path.glob("*.bin"):
        whole = path.read_bytes()
        for length in (0, 9, len(whole) // 2, len(whole) - 3):
            path.write_bytes(whole[:length])
            with pytest.raises(InputError, match=f"{path.name}: it is cut short"):
                open_recording(tmp_path)
        path.write_bytes(whole)


def test_what_is_missing_is_named(walk, tmp_path, monkeypatch):
    shutil.rmtree(walk.save_colmap(tmp_path) / "images")
    with pytest.raises(InputError, match=r"such as '5\.png', are not beside it"):
        open_recording(tmp_path)
    monkeypatch.setitem(sys.modules, "pycolmap", None)
    with pytest.raises(InputError, match=r"vin-memory\[colmap\]"):
        open_recording(tmp_path)
