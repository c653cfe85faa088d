import gzip
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from vin.data.recordings import ReadOptions, open_recording
from vin.errors import InputError


@pytest.fixture
def folder(walk, tmp_path):
    return walk.save_tum(tmp_path / "desk")


def save_track(folder, track):
    np.savetxt(folder / "groundtruth.txt", track, "%.6f")


def test_a_folder_reads_as_it_was_saved(walk, folder):
    recording = walk.open_tum(folder)
    walk.assert_is(recording)
    assert recording.time_s[0].tolist() == (np.arange(10) / 4).tolist() and not recording.dropped


def test_untidy_shuffled_and_compressed_lists_change_nothing(walk, folder):
    for name in ("rgb.txt", "depth.txt", "groundtruth.txt"):
        lines = (folder / name).read_text().replace(" ", "\t").replace("/", "\\").splitlines()
        (folder / name).unlink()
        (folder / f"{name}.gz").write_bytes(gzip.compress("\r\n\r\n".join(["\ufeff# title", *lines[::-1]]).encode()))
    walk.assert_is(walk.open_tum(folder))


def test_intrinsics_come_from_a_freiburg_name_and_are_never_guessed(folder):
    with pytest.raises(InputError, match="--intrinsics"):
        open_recording(folder)
    camera = open_recording(
        folder.rename(folder.with_name("rgbd_dataset_freiburg3_desk")), ReadOptions(check=False)
    ).camera
    assert np.allclose(camera.resized(640, 480).intrinsics[0, 0], [[535.4, 0, 320.1], [0, 539.2, 247.6], [0, 0, 1]])


def test_a_deleted_picture_is_dropped_and_counted(walk, folder):
    for name in ("rgb/0.png", "depth/4.png"):
        (folder / name).unlink()
    recording = walk.open_tum(folder)
    walk.assert_is(recording, [1, 2, 3, 5, 6, 7, 8, 9])
    assert recording.dropped == {"whose picture is missing": 2}


def test_streams_are_matched_by_time_and_losses_are_counted(walk, folder):
    rows = [f"{time + 0.012:.6f} rgb/{frame}.png\n" for frame, time in enumerate(walk.times)]
    (folder / "rgb.txt").write_text("".join([*rows[1:], f"{walk.times[3] + 0.1:.6f} rgb/0.png\n", rows[2]]))
    track = walk.track()
    track[8, 1:] = np.inf
    save_track(folder, np.delete(track, 5, 0))
    recording = walk.open_tum(folder)
    walk.assert_is(recording, [1, 2, 3, 4, 6, 7, 9])
    assert recording.dropped == {"without depth": 2, "without colour": 1, "without a pose": 2}


def test_poses_are_interpolated_between_their_own_times(walk, folder):
    rows = []
    for offset, sign in ((-0.03, 1), (0.06, -1)):
        row = walk.track() + offset * np.array([1, 2, 0, 0, 0, 0, 0, 0])
        row[:, 4:] = sign * (Rotation.from_rotvec([0, 0, offset]) * Rotation.from_quat(row[:, 4:])).as_quat()
        rows.append(row)
    save_track(folder, np.concatenate(rows))
    walk.assert_is(walk.open_tum(folder))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda track: track - [1e9, *[0] * 7], "one clock"),
        (lambda track: track[:, :7], "7 fields"),
        (lambda track: track[:, [0, 4, 5, 6, 7, 1, 2, 3]], "quaternion"),
        (lambda track: track[:, [0, 1, 2, 3, 7, 4, 5, 6]], "w x y z"),
    ],
)
def test_a_bad_track_is_named(walk, folder, change, message):
    save_track(folder, change(walk.track()))
    with pytest.raises(InputError, match=message):
        walk.open_tum(folder)


def test_depth_in_millimetres_is_found_out(walk, tmp_path):
    folder = walk.save_tum(tmp_path, units=1000)
    with pytest.raises(InputError, match="--depth_scale 1000"):
        walk.open_tum(folder)
    walk.assert_is(walk.open_tum(folder, depth_scale=1000))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("rgb.txt", lambda path: path.unlink(), "no rgb.txt"),
        ("rgb", shutil.rmtree, "0.png: it is listed"),
        ("rgb/9.png", lambda path: path.write_bytes(path.read_bytes()[:99]), "9.png: it cannot be read"),
        ("rgb/9.png", lambda path: Image.new("RGB", (4, 3)).save(path), "one size"),
        ("depth/9.png", lambda path: Image.new("L", (32, 24)).save(path), "16 or 32 bits"),
    ],
)
def test_a_bad_file_is_named(walk, folder, name, spoil, message):
    spoil(folder / name)
    with pytest.raises(InputError, match=message):
        walk.open_tum(folder).read()


@pytest.mark.parametrize(("name", "frames"), [("freiburg1_rpy", 50), ("freiburg3_cabinet", 58)])
def test_the_published_folders_are_read_whole(recording, name, frames, caplog):
    opened = open_recording(recording(f"rgbd_dataset_{name}"), ReadOptions(max_width=160))
    assert len(opened) == frames and opened.depth_shape == (120, 160) and not caplog.text


@pytest.mark.parametrize("by_name", [True, False])
def test_distortion_is_removed_from_colour_and_depth(walk, tmp_path, by_name):
    distortion = (0.2624, -0.9531, -0.0054, 0.0026, 1.1633)
    lens = pytest.importorskip("pycolmap").Camera(
        model="FULL_OPENCV", width=1, height=1, params=[1, 1, 0, 0, *distortion, 0, 0, 0]
    )
    intrinsics = (51.73, 51.65, 31.41, 25.08)
    walk.rgb, walk.depth = walk.papered().render(intrinsics, 64, 48, lens.cam_from_img)
    options = ReadOptions() if by_name else ReadOptions(intrinsics=intrinsics, distortion=distortion)
    walk.assert_is_undistorted(open_recording(walk.save_tum(tmp_path / "freiburg1_desk"), options))
