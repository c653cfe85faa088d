import json

import numpy as np
import pytest
import torch
from scipy import stats

from vin.cli import main
from vin.data.recordings import episode_arrays, write_episode_file
from vin.data.worlds import PictureWalk, fresh_rooms
from vin.exams.revisit.methods import parse_spec
from vin.memory.loading import load_memory, save_memory

SMALL = ["--worlds", "3", "--steps_per_lap", "30"]
PLUGIN = """
import torch
from vin.memory import Memory, View
from vin.memory.handwritten import MapMemory

class Gated(Memory):
    def __init__(self, channels=9, remember=True, broken=False):
        super().__init__()
        self.gain, self.map = torch.nn.Parameter(torch.zeros(())), MapMemory()
        self.channels, self.remember, self.broken = channels, remember, broken

    def write(self, contents, frame):
        return self.map.write(contents, frame)

    def read(self, contents, odom_from_target, camera):
        view = self.map.answer(contents, odom_from_target, camera, self.channels)
        return View(view.appearance * self.gain * self.remember / (not self.broken))
"""


@pytest.fixture
def examine(tmp_path, monkeypatch):
    """Runs the command in a scratch folder. Drawing takes most of the time, so only one test does it."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, draw=False):
        with monkeypatch.context() as patch:
            if not draw:
                patch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
            status = main(["eval", "revisit", "--out", "out", *arguments])
        return json.loads((tmp_path / "out/results.json").read_text()) if status == 0 else None

    return run


@pytest.fixture
def trained(tmp_path, monkeypatch):
    (tmp_path / "gated_plugin.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    memory = load_memory("gated_plugin.Gated")
    torch.nn.init.ones_(memory.gain)
    save_memory(memory, tmp_path / "gated.pt")
    return "gated.pt"


@pytest.fixture
def folder(tmp_path):
    """A walk that returns, and one that stands still."""
    walk = fresh_rooms(1, walk=PictureWalk(frames=48, width=16, height=12, steps_per_lap=24))
    (tmp_path / "walks").mkdir()
    for name, episode in (("loop", walk), ("still", walk[:, [0] * 20])):
        arrays = {key: value for key, value in episode_arrays(episode, 0).items() if key != "odometry"}
        write_episode_file(tmp_path / f"walks/{name}.npz", arrays)
    return "walks"


def test_the_published_yard_gives_the_published_row(examine, capsys):
    (row,) = examine("--memory", "map", "--yard", "published")["rows"]
    assert (row["memory"], round(row["post_iou"], 3), row["numbers"], row["interval"]) == ("map", 0.894, 2949, None)
    assert "0.894" in capsys.readouterr().out


def test_intervals_and_leads_are_paired_within_each_noise(examine):
    rows = examine("--memory", "map", "window", "none", *SMALL, "--batch", "2", "--window", "8", "--noise", "0", "9")[
        "rows"
    ]
    assert [row["noise"] for row in rows] == [0, 0, 0, 9, 9, 9]
    assert rows[1]["numbers"] == 8 * 131
    of_map, _, of_none = rows[3:]
    assert of_map["post_iou"] == pytest.approx(np.mean(of_map["scores"])) and len(of_map["scores"]) == 3
    assert of_map["interval"] == pytest.approx(list(stats.ttest_1samp(of_map["scores"], 0).confidence_interval()))
    paired = stats.ttest_rel(of_none["scores"], of_map["scores"]).confidence_interval()
    assert (of_none["lead_over"], of_none["lead_interval"]) == ("map", pytest.approx(list(paired)))


def test_a_learned_memory_is_followed_by_its_controls_and_takes_overrides(examine, trained):
    rows = examine("--memory", trained, "none", *SMALL)["rows"]
    assert [row["memory"] for row in rows] == [trained, f"{trained} (emptied)", f"{trained} (untrained)", "none"]
    assert rows[0]["post_iou"] > 0.5 and rows[1]["post_iou"] == rows[2]["post_iou"] == 0
    assert [row["parameters"] for row in rows] == [1, 1, 1, 0]
    (row,) = examine("--memory", f"{trained}:remember=False", "--no_controls", *SMALL)["rows"]
    assert row["post_iou"] == 0


def test_a_folder_is_scored_with_pictures_and_names_what_it_left_out(examine, folder, tmp_path):
    results = examine("--memory", "map", "--data", folder, "--noise", "0", "20", draw=True)
    assert [row["memory"] for row in results["rows"]] == ["map", "warp"] * 2
    exact, drifting = results["rows"][::2]
    assert exact["psnr_revisit"] > drifting["psnr_revisit"] and exact["pose_error"] < 1e-5 < drifting["pose_error"]
    assert len(results["left_out"]) == 1 and "still.npz" in results["left_out"][0]
    assert {path.stem for path in tmp_path.glob("out/*.png")} == {"views", "paths", "noise", "absence", "state_size"}


def test_generated_pictures_score_the_same_in_any_batch(examine):
    options = "--world maze --worlds 2 --laps 2 --size 12 --steps_per_lap 24 --noise 2 --monocular --batch"
    one, two = (examine("--memory", "map", *options.split(), batch)["rows"][0]["scores"] for batch in "12")
    assert one == pytest.approx(two, abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--memory nonesuch", "no such memory"),
        ("--memory map:cells=1", "cell_size"),
        ("--memory gated.pt:remember=flase", "true or false"),
        ("--memory gated.pt:broken=true --worlds 1", "not finite"),
        ("--memory gated.pt --data walks", "made for 9 channels"),
        ("--memory map-closure --data walks", "needs the yard"),
        ("--memory occupancy --worlds 1", "needs laser scans"),
        ("--memory map --data walks/still.npz", "no revisit"),
        ("--memory map --data walks/loop.npz --window 48", "too short"),
        ("--memory map --data nowhere", "no such file"),
        ("--memory map --data walks --scene push", "--scene does not go with --data"),
        ("--memory map --monocular", "--monocular does not go with fresh yards"),
        ("--memory map --noise nan", "--noise"),
        ("--memory map --worlds 0", "--worlds"),
        ("--memory map --window 0", "--window"),
        ("--memory map --device abacus", "--device"),
        ("--memory map --yard published --noise 1 --laps 5", "960 frames"),
    ],
)
def test_bad_input_gives_one_line_and_leaves_nothing(examine, trained, folder, arguments, message, capsys, tmp_path):
    assert examine(*arguments.split()) is None
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


def test_a_laser_log_is_not_marked_against_its_own_odometry_unasked(examine, tmp_path, capsys):
    lines = (f"FLASER 180 {f'{2 + x / 100} ' * 180}{x} 0 0 {x} 0 0 {x} robot {x}\n" for x in range(9))
    (tmp_path / "raw.clf").write_text("".join(lines))
    assert examine("--memory", "map", "--data", "raw.clf") is None
    assert "give --reference" in capsys.readouterr().err


def test_a_path_with_a_colon_stays_a_path(tmp_path):
    (tmp_path / "run:lr=1").mkdir()
    assert parse_spec(str(tmp_path / "run:lr=1")).overrides == {}
    assert parse_spec("a.pt:sizes=[1, 2],rate=1e-3,cap=None") == ("a.pt", {"sizes": [1, 2], "rate": 1e-3, "cap": None})
