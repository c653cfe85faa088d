import json
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy import stats

from vin.cli import main
from vin.data.recordings import episode_arrays, write_episode_file
from vin.data.worlds import PictureWalk, fresh_rooms
from vin.modules.lpips import LpipsUnavailable

ROOMS = "--world rooms --size 12 --frames 22 --steps_per_lap 60"


@pytest.fixture(scope="module")
def arrays():
    return episode_arrays(fresh_rooms(1, walk=PictureWalk(frames=14, width=16, height=16)))


@pytest.fixture
def examine(tmp_path, monkeypatch, arrays):
    """Runs the command beside a recording of each kind, without LPIPS's extra and, unless asked, without drawing."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("vin.exams.revisit.run.Lpips", Mock(side_effect=LpipsUnavailable("install the extra")))
    features = torch.nn.functional.avg_pool2d(torch.from_numpy(arrays["rgb"] / 64 - 2).movedim(-1, 1), 4)
    write_episode_file("walk.npz", arrays)
    write_episode_file("latents.npz", arrays | {"features": features.repeat(1, 2, 1, 1).numpy()})
    write_episode_file("video.npz", arrays | {"depth": None, "depth_confidence": None})
    write_episode_file("unposed.npz", arrays | {"world_from_camera": None})

    def run(words, draw=False):
        with monkeypatch.context() as patch:
            if not draw:
                patch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
            status = main(["eval", "recall", "--out", "out", *words.split()])
        return json.loads((tmp_path / "out/results.json").read_text())["rows"] if status == 0 else None

    return run


@pytest.mark.parametrize(
    ("words", "rivals", "mark"),
    [
        ("--data walk.npz --memory none", ["none", "warp"], "psnr_matched"),
        ("--data latents.npz --memory none", ["none", "warp", "cloud"], "cosine"),
        ("--data walk.npz --no_depth --memory sweep:count=1", ["sweep:count=1", "sweep"], "psnr"),
        ("--data video.npz --memory sweep:count=1", ["sweep:count=1", "sweep"], "psnr"),
    ],
)
def test_the_rivals_suit_the_data(examine, words, rivals, mark):
    rows = examine(words)
    assert [row["memory"] for row in rows] == rivals and rows[1][mark] > rows[0][mark]


def test_saved_answers_give_the_scores_again_and_lpips_is_missed_once(examine, tmp_path, caplog):
    rows = examine(f"{ROOMS} --worlds 2 --memory map --noise 0 5 --questions 2 --save_answers", draw=True)
    assert caplog.text.count("install the extra") == 1 and "lpips" not in rows[0]
    for world in range(2):
        truth = np.load(tmp_path / f"out/answers/world_{world}/truth.npz")
        assert truth["target"].tolist() == [4, 20]
        for number, row in enumerate(rows):
            saved = np.load(tmp_path / f"out/answers/world_{world}/row_{number}.npz")
            error = np.square(saved["appearance"].clip(0, 1) - truth["appearance"]).mean()
            assert saved["memory"] == row["memory"] and -10 * np.log10(error) == pytest.approx(row["scores"][world])
    examine("--data walk.npz --memory none")
    assert (tmp_path / "out/earlier/1/answers").is_dir() and not (tmp_path / "out/answers").exists()


def test_runs_are_examined_as_seeds_of_one_method(examine):
    *runs, warp, method = examine(f"{ROOMS} --worlds 2 --runs mine map:cell_size=0.1 map:cell_size=0.2 map")
    means = [run["psnr"] for run in runs]
    assert (method["memory"], method["psnr"]) == ("mine", pytest.approx(np.mean(means)))
    assert method["seed_interval"] == pytest.approx(list(stats.ttest_1samp(means, 0).confidence_interval()))
    assert (warp["lead_over"], method["lead"]) == ("mine", pytest.approx(method["psnr"] - warp["psnr"]))
    assert not any("lead" in run for run in runs)


def test_size_is_the_share_of_the_frames_that_a_state_holds(examine):
    half, whole = examine("--data walk.npz --memory warp:share=0.5")
    assert (half["size"], whole["size"]) == pytest.approx((0.5, 1), rel=0.03)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--data walk.npz --memory warp --no_depth", "cannot do without it"),
        ("--data walk.npz --memory warp --odometry none", "cannot do without them"),
        ("--data walk.npz --odometry none --no_depth", "--no_depth does not go with --odometry none"),
        ("--data walk.npz --odometry none --noise 2", "--noise does not go with --odometry none"),
        ("--data walk.npz --memory none --tilt_noise -1", "--tilt_noise"),
        ("--data walk.npz --memory none --questions 0", "--questions"),
        ("--data walk.npz --memory warp:share=2", "share"),
        ("--data walk.npz --runs map", "two or more"),
        ("--data walk.npz --memory map --runs mine map none", "named twice"),
        ("--data video.npz --memory sweep --noise 2", "no known scale"),
        ("--data video.npz --memory sweep --odometry none", "has none"),
        ("--data unposed.npz --memory track", "no reference poses"),
    ],
)
def test_bad_input_gives_one_line_and_leaves_nothing(examine, words, message, capsys, tmp_path):
    assert examine(words) is None
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "out").exists()
