"""Spoilt recordings give a sound episode or an InputError, and nothing else."""

import copy
import os

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from vin.data.recordings import ReadOptions, read_episodes
from vin.errors import InputError

fuzz = settings(
    max_examples=int(os.environ.get("VIN_FUZZ_EXAMPLES", 25)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

WORDS = [
    "",
    "nan",
    "inf",
    "-inf",
    "1e308",
    "1e-320",
    "-1",
    "0",
    "1e8",
    "x",
    "1,5",
    "\n",
    "#",
    "\0",
    "\u00b2",
    "9" * 400,
]
places = st.integers(0, 10**6)


def read_if_sound(path, options=None):
    try:
        (episode,) = read_episodes(path, options)
    except InputError as error:
        assert "\n" not in str(error) and str(path.parent) in str(error)
        return None
    episode.frames()
    points = episode.camera.unproject(episode.depth)
    assert episode.length and (episode.depth >= 0).all() and points.isfinite().all()
    assert episode.appearance.isfinite().all() and (episode.time_s is None or episode.time_s.isfinite().all())
    for poses in (episode.world_from_camera, episode.odom_from_camera):
        assert poses.t.isfinite().all() and torch.allclose(poses.R @ poses.R.mT, torch.eye(3), atol=1e-5)
    return episode


def read_spoilt(recording, file, content, options=None):
    original = file.read_bytes()
    file.write_bytes(content)
    try:
        return read_if_sound(recording, options)
    finally:
        file.write_bytes(original)


@pytest.mark.parametrize("layout", ["tum", "frames", "carmen", "transforms", "colmap", "realestate", "arkit"])
def test_changed_words_in_text_files(walk, drive, tmp_path, layout):
    options, drive.bearings = (
        ReadOptions(intrinsics=walk.intrinsics if layout == "tum" else None),
        np.radians([-90, -30, 30, 90]),
    )
    if layout == "carmen":
        drive.save(tmp_path / "raw.log", ["PARAM laser_front_laser_resolution 60", *drive.lines(drive.odometry)])
        drive.save(tmp_path / "corrected.log", drive.lines(drive.true))
    elif layout == "colmap":
        pytest.importorskip("pycolmap")
        walk.save_colmap(tmp_path, "OPENCV", [0.1, 0, 0, 0])
    else:
        getattr(walk, f"save_{layout}")(tmp_path)
    files = [path for path in tmp_path.rglob("*") if path.suffix != ".png" and path.is_file()]
    files = sorted(files, key=lambda path: (len(path.parts), path))[:3]
    assert read_if_sound(tmp_path, options) is not None

    @fuzz
    @given(st.sampled_from(files), st.lists(st.tuples(places, st.sampled_from(WORDS)), min_size=1, max_size=4))
    def check(file, changes):
        words = file.read_text().replace("\n", " \n ").split(" ")
        for place, word in changes:
            words[place % len(words)] = word
        read_spoilt(tmp_path, file, " ".join(words).encode(), options)

    check()


def test_any_value_in_a_transforms_file(walk, tmp_path):
    clean = walk.transforms(tmp_path, depth=True)
    keys = [*clean, *clean["frames"][0], "k1", "k4", "p2", "camera_model", "camera_angle_x", "x_fov", "is_fisheye"]
    keys += ["integer_depth_scale", "distortion_params"]
    leaves = st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from(WORDS)
    values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.just("w"), inner))

    @fuzz
    @given(st.sampled_from(keys), values, st.integers(-10, 9))
    def check(key, value, frame):
        content = copy.deepcopy(clean)
        (content if frame < 0 else content["frames"][frame])[key] = value
        read_if_sound(walk.save_transforms(tmp_path, content))

    check()


def test_changed_bytes_in_a_binary_colmap_model(walk, tmp_path):
    model = walk.save_colmap(tmp_path, "OPENCV", [0.1, 0, 0, 0]) / "sparse/0"
    pytest.importorskip("pycolmap").Reconstruction(model).write_binary(model)

    @fuzz
    @given(st.sampled_from(sorted(model.glob("*.bin"))), places, st.integers(0, 255))
    def check(file, place, flip):
        content = bytearray(file.read_bytes())
        content[place % len(content)] ^= flip
        read_spoilt(tmp_path, file, content if flip else content[: place % len(content)])

    check()


@pytest.mark.parametrize("name", ["stored.npz", "deflated.npz", "frame-000045.depth.png", "frame-000000.color.png"])
def test_a_damaged_binary_file_is_never_misread(walk, tmp_path, name):
    file, recording = tmp_path / name, tmp_path / name if name.endswith(".npz") else walk.save_frames(tmp_path)
    if name.endswith(".npz"):
        (np.savez if name == "stored.npz" else np.savez_compressed)(file, **walk.arrays())
    clean, original = read_if_sound(recording), file.read_bytes()

    @fuzz
    @given(st.integers(-900, len(original) - 1), st.integers(0, 255))
    def check(place, flip):
        content = bytearray(original)
        place %= len(content)
        content[place] ^= flip
        episode = read_spoilt(recording, file, content if flip else content[:place])
        if episode is not None:
            assert torch.equal(episode.depth, clean.depth) and torch.equal(episode.appearance, clean.appearance)
            assert torch.equal(episode.world_from_camera.tensor(), clean.world_from_camera.tensor())

    check()


@fuzz
@given(st.data())
def test_any_array_in_an_episode_file(walk, tmp_path, data):
    extras = {"odometry": walk.poses, "time_s": walk.times, "up": np.array([0.0, 0, 1]), "format_version": np.array(1)}
    clean = walk.arrays(depth_confidence=np.ones_like(walk.depth), features=np.ones((10, 2, 3, 4)), **extras)
    name = data.draw(st.sampled_from(sorted(clean)))
    if data.draw(st.booleans()):
        shapes = st.just(clean[name].shape) | array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=10)
        array = data.draw(arrays(st.sampled_from(["f2", "f4", ">f8", "u1", "i1", "i8", "?", "c8", "U2"]), shapes))
    else:
        array = clean[name].astype(np.float64)
        array.flat[data.draw(places) % array.size] = data.draw(st.floats())
    np.savez(tmp_path / "walk.npz", **clean | {name: array})
    read_if_sound(tmp_path / "walk.npz", ReadOptions(max_width=data.draw(st.sampled_from([None, 1, 7]))))
