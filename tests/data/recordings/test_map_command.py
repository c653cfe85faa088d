"""``vin map`` on the readers' recordings, whose walls and poses are known."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from vin.cli import main
from vin.memory import LearnedMemory, MemoryState

TRUSTING = "vin.memory.LearnedMemory:trust_poses=true"
HALF_ROOM = np.array([3, 2.5, 1.3])


def run_map(data, out, *options):
    assert main(["map", "--data", str(data), "--out", str(out), *options]) == 0
    header, _, body = (out / "map.ply").read_bytes().partition(b"end_header\n")
    cloud = np.frombuffer(body, [("point", "<f8", 3), ("normal", "<f4", 3), ("colour", "u1", 3)])
    assert f"element vertex {len(cloud)}\n" in header.decode()
    return cloud, np.loadtxt(out / "trajectory.txt")


def off_the_walls(points):
    return np.abs((np.abs(points) - HALF_ROOM).max(1))


def test_the_map_and_the_path_are_in_the_recordings_own_frame(walk, tmp_path):
    turn, origin = Rotation.from_rotvec([-np.pi / 2, 0, 0]), np.array([691_000.0, 520.0, -5_334_000.0])
    poses = walk.poses.copy()
    poses[:, :3] = turn.as_matrix() @ poses[:, :3] + np.outer(origin, [0, 0, 0, 1])
    path = walk.save_npz(tmp_path / "walk.npz", world_from_camera=poses, time_s=walk.times)
    cloud, track = run_map(path, tmp_path / "out", "--memory", TRUSTING)

    assert np.allclose(track[:, :4], np.c_[walk.times, poses[:, :3, 3]], 0, 1e-4)
    assert np.allclose(Rotation.from_quat(track[:, 4:]).as_matrix(), poses[:, :3, :3], 0, 1e-5)
    points = turn.inv().apply(cloud["point"] - origin)
    assert np.median(off_the_walls(points)) < 0.01 and np.median(np.abs(cloud["colour"] - walk.paint(points))) < 3
    assert ((turn.inv().apply(cloud["normal"]) * points).sum(1) < 0).mean() > 0.95
    last_seen = (
        walk.poses[-1, :3, 3] + walk.poses[-1, :3, :3] @ np.linalg.inv(walk.matrix) @ [1, 12, 1] * walk.depth[-1, 12, 1]
    )
    assert np.linalg.norm(points - last_seen, axis=1).min() < 0.2

    state = MemoryState.load(tmp_path / "out/state.pt")
    view = LearnedMemory(trust_poses=True).predict(state, state.pose.inverse() @ state.pose)
    assert np.abs(view.appearance[0, 0].movedim(0, -1).detach().numpy() - walk.rgb[-1] / 255).mean() < 0.03
    assert all(Image.open(tmp_path / f"out/{name}.png").width > 500 for name in ("map", "path"))


def test_positions_in_another_unit_come_back_in_it(walk, tmp_path):
    walk.poses[:, :3, 3] *= 40
    walk.save_transforms(tmp_path, walk.transforms(tmp_path, depth=True))
    cloud, track = run_map(tmp_path, tmp_path / "out", "--memory", TRUSTING)
    assert np.allclose(track[:, :4], np.c_[range(10), walk.poses[:, :3, 3]], 0, 0.01)
    assert np.median(off_the_walls(cloud["point"] / 40)) < 0.02


def test_a_laser_log_gives_the_lasers_own_poses(drive, tmp_path):
    cloud, track = run_map(drive.save(tmp_path / "hall.log", drive.lines(drive.true)), tmp_path / "out")
    planar = np.c_[track[:, 1:3], Rotation.from_quat(track[:, 4:]).as_rotvec()[:, 2]]
    assert np.allclose(planar, drive.true, 0, 0.03)
    assert np.median(np.abs((np.abs(cloud["point"][:, :2]) - [5, 3]).max(1))) < 0.02


def test_without_poses_both_are_in_the_first_cameras_frame(walk, tmp_path):
    walk = type(walk)(frames=10, pace=0.2)
    wide = (24, 24, 31.5, 23.5)  # with three planes in view
    walk.matrix, (walk.rgb, walk.depth) = walk.as_matrix(*wide), walk.render(wide, 64, 48)
    cloud, track = run_map(walk.save_npz(tmp_path / "walk.npz", world_from_camera=None), tmp_path / "out")
    assert np.allclose(track[:, 1:4], (np.linalg.inv(walk.poses[0]) @ walk.poses)[:, :3, 3], 0, 0.03)
    assert np.median(off_the_walls(cloud["point"] @ walk.poses[0, :3, :3].T + walk.poses[0, :3, 3])) < 0.02


def test_without_poses_a_lasers_x_points_ahead(drive, tmp_path):
    drive.true = (drive.true - drive.true[0]) / 4
    cloud, track = run_map(drive.save(tmp_path / "hall.log", drive.lines(0 * drive.true)), tmp_path / "out")
    assert np.allclose(np.c_[track[:, 1:3], Rotation.from_quat(track[:, 4:]).as_rotvec()[:, 2]], drive.true, 0, 0.05)
    assert np.median(np.abs((np.abs(cloud["point"][:, :2]) - [5, 3]).max(1))) < 0.03


def test_a_memory_without_a_map_is_refused_before_any_work(walk, tmp_path, capsys):
    options = ["--data", str(walk.save_npz(tmp_path / "walk.npz")), "--out", str(tmp_path / "out")]
    assert main(["map", *options, "--memory", "window"]) == 1
    assert "gives no map" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_the_docs_lead_from_a_phone_video_to_a_recalled_view(walk, tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs/your-data.md").read_text("utf-8")
    first, *ours = (
        shlex.split(line) for line in re.search(r"(    ns-process-data .*\n(?:    .*\n){2})", page)[1].splitlines()
    )
    monkeypatch.chdir(tmp_path)
    walk = type(walk)(frames=22, pace=0.25).papered()
    walk.poses[:, :3, 3] *= 0.01
    walk.save_transforms(Path(first[first.index("--output-dir") + 1]))
    for words in ours:
        assert words[0] == "vin" and main([*words[1:], *["--no_lpips"] * ("recall" in words)]) == 0

    mapped, recalled = (Path(words[words.index("--out") + 1]) for words in ours)
    assert np.allclose(np.loadtxt(mapped / "trajectory.txt")[:, 1:4], walk.poses[:, :3, 3], 0, 1e-5)
    assert json.loads((mapped / "results.json").read_text())["rows"][0]["points"] > 100
    answers = np.load(recalled / "answers/world_0/row_0.npz")["appearance"].transpose(0, 2, 3, 1)
    assert (
        np.abs(answers - walk.rgb[4::8] / 255).mean() < np.abs(walk.rgb[3::8] / 255 - walk.rgb[4::8] / 255).mean() / 2
    )
