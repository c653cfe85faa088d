import numpy as np
import pytest
import torch

from vin.data.recordings import ReadOptions, open_recording
from vin.errors import InputError


@pytest.fixture
def raw(drive, tmp_path):
    return drive.save(tmp_path / "raw.clf", drive.lines(drive.odometry))


@pytest.mark.parametrize("drive", [180, 181, 360, 361], indirect=True)
def test_scans_land_on_the_walls_and_run_left_to_right_in_file_order(drive, tmp_path):
    recording = open_recording(drive.save(tmp_path / "hall.log", drive.lines(drive.true)))
    drive.assert_on_the_walls(recording)
    episode = recording.read(dtype=torch.float64)
    assert episode.kind == "none" and episode.appearance.shape == (1, 12, 0, 1, len(drive.bearings))
    assert np.array_equal(episode.depth[0, :, 0], drive.ranges()[:, ::-1])


@pytest.mark.parametrize(("first", "step", "beams"), [(-2.0, 0.02, 190), (-np.pi, np.pi / 45, 91)])
def test_newer_messages_state_their_own_angles(drive, tmp_path, first, step, beams):
    drive.bearings = first + step * np.arange(beams)
    lines = [
        " ".join(
            map(str, ["ROBOTLASER1", 0, first, 0, step, 30, 0.01, 0, beams, *scan, 2, 7, 7, *pose, *[0] * 9, "h", 0])
        )
        for scan, pose in zip(drive.ranges(), drive.true, strict=True)
    ]
    recording = open_recording(drive.save(tmp_path / "hall.log", lines))
    drive.assert_on_the_walls(recording)
    assert recording.camera.wraps == (beams == 91)


@pytest.mark.parametrize("miss", [50.0, 81.83, 81.91, 0.0, np.inf, np.nan, 16.383])
def test_no_return_leaves_no_wall(drive, tmp_path, miss):
    ranges = drive.ranges()
    ranges[:, :3] = miss
    depth = open_recording(drive.save(tmp_path / "hall.log", drive.lines(drive.true, ranges))).read().depth
    assert not depth[..., -3:].any() and depth[..., :-3].all()


@pytest.mark.parametrize(
    ("beams", "degrees", "stated"),
    [
        (360, 1, "laser_front_laser_resolution 1.0"),
        (181, 0.5, "laser_front_laser_resolution 0.5"),
        (541, 0.5, "laser_laser1_fov 270"),
        (401, 0.25, None),
        (400, 0.25, None),
        (361, 0.5, "laser_front_laser_resolution 1.0"),  # a setting that the scanner did not follow
    ],
)
def test_a_scan_spans_the_stated_or_the_conventional_field(drive, tmp_path, beams, degrees, stated):
    drive.bearings = np.radians(degrees * (np.arange(beams) - beams // 2))
    lines = [f"PARAM {stated} 0 host 0"] * bool(stated) + drive.lines(drive.true)
    drive.assert_on_the_walls(open_recording(drive.save(tmp_path / "hall.log", lines)))


@pytest.mark.parametrize(("stated", "size", "miss"), [(80, 10, 80), (None, 10, 81.83), (150, 18, 81.91)])
def test_returns_are_kept_as_far_as_the_scanner_reaches(drive, tmp_path, stated, size, miss):
    ranges = (drive.ranges() * size).round(1)
    ranges[:, :2] = miss
    lines = [f"PARAM robot_front_laser_max {stated}"] * bool(stated) + drive.lines(drive.true * [size, size, 1], ranges)
    depth = open_recording(drive.save(tmp_path / "hall.log", lines)).read_depth(dtype=torch.float64)[0, :, 0].flip(1)
    returns = np.where((ranges == miss) | (np.abs(ranges - 81.9) < 0.01), 0, ranges)
    assert np.array_equal(depth, returns) and depth.max() > 7 * size


@pytest.mark.parametrize("message", ["FLASER", "RAWLASER1"])
def test_scans_without_an_odometer_have_no_poses(drive, tmp_path, message):
    lines = drive.lines(0 * drive.true)
    if message == "RAWLASER1":
        head = [message, 0, -np.pi / 2, np.pi, np.pi / 180, 30, 0.01, 0, 180]
        lines = [" ".join(map(str, [*head, *scan, 0, row, "host", row])) for row, scan in enumerate(drive.ranges())]
    episode = open_recording(drive.save(tmp_path / "hall.log", lines)).read(dtype=torch.float64)
    assert not episode.frames().has_odometry and np.array_equal(episode.depth[0, :, 0], drive.ranges()[:, ::-1])


def test_logs_are_joined_on_their_ranges(drive, raw):
    shared = [1, 4, 5, 9]
    drive.save(raw.with_name("corrected.log"), drive.lines(drive.true[shared], drive.ranges()[shared]))
    recording = open_recording(raw, ReadOptions(reference=raw.with_name("corrected.log")))
    drive.assert_on_the_walls(recording)
    assert recording.has_odometry and recording.dropped == {"without a corrected pose": 8}
    assert np.allclose(recording.odom_from_camera.t[0, :, :2], drive.odometry[shared, :2] - drive.odometry[1, :2])

    whole = open_recording(raw.parent, ReadOptions(scans="all"))
    assert whole.has_reference.nonzero()[:, 0].tolist() == shared and not whole.dropped
    positions = (whole.recorded_from_world @ whole.world_from_camera).t[0, :, :2]
    assert np.allclose(positions[shared], drive.true[shared, :2]) and np.allclose(positions, drive.true[:, :2], 0, 0.15)


def test_repeated_scans_are_joined_in_order(drive, tmp_path):
    ranges = drive.ranges()[[0, 1, 1, 1, 2, 1]]
    drive.save(tmp_path / "raw.log", drive.lines(drive.odometry[:6], ranges))
    drive.save(tmp_path / "corrected.log", drive.lines(drive.true[:4], ranges[[1, 2, 4, 5]]))
    assert open_recording(tmp_path, ReadOptions(scans="all")).has_reference.int().tolist() == [0, 1, 1, 0, 1, 1]


def test_a_wrong_reference_is_refused(drive, raw):
    other = drive.save(raw.with_name("other.log"), drive.lines(drive.true, drive.ranges() + 0.01))
    with pytest.raises(InputError, match="only 0 of its 12"):
        open_recording(raw, ReadOptions(reference=other))
    with pytest.raises(InputError, match="absent"):
        open_recording(raw, ReadOptions(reference=raw.with_name("absent.log")))


def test_only_the_last_line_may_be_cut_short(drive, tmp_path):
    lines = drive.lines(drive.true)
    recording = open_recording(drive.save(tmp_path / "hall.log", [*lines, lines[0][:99]]))
    assert len(recording) == 12 and recording.dropped == {"cut short": 1}
    with pytest.raises(InputError, match="line 3: its 3 fields"):
        open_recording(drive.save(tmp_path / "hall.log", ["FLASER 180 1.0", *lines]))


def test_the_intel_log_joins_as_published(recording):
    opened = open_recording(recording("carmen_intel"), ReadOptions(scans="all"))
    assert (len(opened), opened.has_reference.sum()) == (13631, 910) and opened.read_depth().max() < 30
