import pytest

from vin.data.recordings import ReadOptions, open_recording, open_recordings, read_episodes
from vin.errors import InputError


def test_a_folder_of_mixed_recordings_is_searched_once_in_order(walk, drive, tmp_path):
    walk.save_npz(tmp_path / "a/walk.npz")
    walk.save_tum(tmp_path / "b")
    walk.save_frames(tmp_path / "c/seq-01")
    for name, poses in (("x", drive.odometry), ("x-corrected", drive.true), ("y.corrected", drive.true)):
        drive.save(tmp_path / f"d/{name}.log", drive.lines(poses))
    (tmp_path / "d/train.log").write_text("loss 0.1\n")
    (tmp_path / "a/._walk.npz").write_text("left by another system")
    (tmp_path / "loop").symlink_to(tmp_path)
    options = ReadOptions(intrinsics=walk.intrinsics)
    found = {str(each.path.relative_to(tmp_path)): each.has_odometry for each in open_recordings(tmp_path, options)}
    assert found == {"a/walk.npz": False, "b": False, "c/seq-01": False, "d/x.log": True, "d/y.corrected.log": False}
    assert [episode.length for episode in read_episodes(tmp_path, options)] == [10, 10, 10, 12, 12]
    with pytest.raises(InputError, match="5 recordings"):
        open_recording(tmp_path, options)


def test_a_path_that_is_no_recording_says_so(walk, tmp_path):
    (tmp_path / "empty").mkdir()
    for name in ("notes.txt", "broken.npz"):
        (tmp_path / name).write_text("hello")
    for name, message in (
        ("absent", "no such file"),
        ("empty", "holds no recording"),
        ("notes.txt", "a recording is"),
        ("broken.npz", "not an .npz"),
        ("x" * 5000, "cannot be read"),
    ):
        with pytest.raises(InputError, match=message):
            open_recordings(tmp_path / name)
    with pytest.raises(InputError, match="--reference"):
        open_recordings(walk.save_npz(tmp_path / "walk.npz"), ReadOptions(reference="corrected.log"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("phone.mp4", "a video.*ns-process-data"),
        ("phone.MOV", "a video"),
        ("scene.tar.gz", "an archive; unpack"),
        ("run.bag", "a ROS bag"),
        ("map.ply", "a point cloud"),
        ("frame.png", "a single picture"),
        ("weights.pt", "a PyTorch"),
        ("unknown.xyz", "in no format that vin reads"),
        ("meta.json", "not valid JSON"),
    ],
)
def test_a_file_of_another_kind_is_named(tmp_path, name, message):
    (tmp_path / name).write_bytes(bytes(range(256)))
    with pytest.raises(InputError, match=f"{name}: it is {message}"):
        open_recordings(tmp_path / name)


def test_a_folder_of_another_kind_and_a_part_of_a_recording_are_named(walk, tmp_path):
    with pytest.raises(InputError, match=r"only a part of a recording; give .*desk"):
        open_recordings(walk.save_tum(tmp_path / "desk") / "groundtruth.txt")
    with pytest.raises(InputError, match="pictures without poses or depth"):
        open_recordings(tmp_path / "desk/rgb")


@pytest.mark.parametrize(
    "option", [{"depth_scale": 0}, {"max_width": 0}, {"intrinsics": (1, 2, 3)}, {"up": (0, 1)}, {"scans": "some"}]
)
def test_a_bad_option_is_named(option):
    with pytest.raises(InputError, match=f"--{next(iter(option))}"):
        ReadOptions(**option)


def test_the_hololens_walk_stands_upright(recording, caplog):
    opened = open_recording(recording("hololens/walk.npz"))
    assert len(opened) == 373 and not caplog.text
    assert opened.world_from_camera.R[..., 2, 1].mean() < -0.85 and opened.world_from_camera.t[..., 2].std() < 0.3


def test_an_empty_path_is_not_taken_for_the_current_folder():
    with pytest.raises(InputError, match="is empty"):
        open_recordings("")
