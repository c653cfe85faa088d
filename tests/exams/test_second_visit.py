import importlib
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from vin.cli import main
from vin.data import episode_arrays, write_episode_file
from vin.data.worlds import training_rooms
from vin.exams.second_visit.run import HAND_HELD
from vin.exams.second_visit.trials import unmoved
from vin.geometry import PoseTW
from vin.modules.two_view_gauge import TwoViewGauge

SMALL = replace(HAND_HELD, frames=40, width=40, height=30, step=(0.3, 0.3), turn_degrees=(35, 35), hand_held_share=0)


def walk(number, ranges=SMALL):
    episode = training_rooms(1, 0, ranges, stream="validation", first=number)
    return replace(episode, odom_from_camera=episode.world_from_camera)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, here = tmp_path_factory.mktemp("visits"), walk(0)
    other = walk(1, replace(SMALL, frames=12, width=48, height=24))
    for name, episode in {"first": here[:, :22], "second": here[:, 27:], "other": other}.items():
        write_episode_file(folder / f"{name}.npz", episode_arrays(episode))
    return [str(folder / f"{name}.npz") for name in ("first", "second", "other")]


def test_the_odometry_goes_on_from_the_last_position_and_keeps_its_steps_and_its_tilt():
    episode, last = walk(0)[:, :5], PoseTW.level_camera(torch.tensor([2.0]), torch.tensor([[4.0, -3, 1]]))
    true, given = episode.odom_from_camera, unmoved(episode, last).odom_from_camera
    torch.testing.assert_close(given.t[:, 0], last.t)
    torch.testing.assert_close(given.R[..., 2, :], true.R[..., 2, :])
    torch.testing.assert_close(*((x[:, :1].inverse() @ x).tensor() for x in (given, true)), atol=1e-5, rtol=0)
    assert (given[:, 0] @ last.inverse()).yaw().abs() < 1e-5


def test_a_learned_memory_finds_itself_and_one_that_believes_the_odometry_does_not(files, tmp_path):
    options = ["--data", *files[:2], "--other", files[2], "--frames", "9", "--starts", "2", "--tries", "2"]
    memories = ["--memory", "learned-rgbd", "warp", "--no_controls"]
    assert main(["eval", "second-visit", *memories, *options, "--out", str(tmp_path)]) == 0
    learned, warp = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert (learned["found"], learned["false_joins"], learned["tries"]) == (2, 0, 2) and learned["median_error"] < 0.05
    assert warp["found"] < 2 and warp["false_joins"] == 2


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["--starts", "0"], "--starts"), (["--other", "x.npz"], "--data"), (["--frames", "99", "--data"], "only 22")],
)
def test_bad_options_are_named(files, tmp_path, capsys, words, cause):
    data = files[:2] if words[-1] == "--data" else []
    assert main(["eval", "second-visit", *words, *data, "--out", str(tmp_path / "out")]) == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_map_goes_on_from_a_saved_state(files, tmp_path):
    assert main(["map", "--data", files[0], "--out", str(tmp_path / "a")]) == 0
    assert main(["map", "--data", files[1], "--state", str(tmp_path / "a/state.pt"), "--out", str(tmp_path / "b")]) == 0
    first, second = (json.loads((tmp_path / x / "results.json").read_text())["rows"][0] for x in "ab")
    assert second["joined"] and second["points"] > first["points"]
    lines = [x.split() for x in (tmp_path / "b/trajectory.txt").read_text().splitlines() if not x.startswith("#")]
    path = torch.tensor([[float(x) for x in line[1:4]] for line in lines])
    torch.testing.assert_close(path, walk(0).world_from_camera.t[0, 27:], atol=0.1, rtol=0)


def test_the_benchmarks_stand_in_for_the_gauge_agrees_with_it_on_clean_points(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    relay, weights = torch.randn(2, 20, 3), torch.rand(2, 20)
    world = PoseTW.from_yaw(torch.tensor([[2.5], [-1.0]]), torch.randn(2, 1, 3)).transform(relay)
    ours = importlib.import_module("stand_ins").LeastSquares()(world, relay, weights)
    torch.testing.assert_close(ours[:2], TwoViewGauge()(world, relay, weights=weights)[:2], atol=1e-4, rtol=0)
