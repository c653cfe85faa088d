import json
from pathlib import Path

import pytest
import torch

from vin.cli import main
from vin.data.mrclam import read_mrclam
from vin.data.relay import circle_scene, observe
from vin.exams.gauge import simulated
from vin.exams.gauge.findings import Findings
from vin.exams.gauge.learned import Study, learned, paired_p_value
from vin.exams.gauge.rivals import kalman_filter, scipy_fit
from vin.exams.gauge.robots import robots
from vin.modules.gauge_encoder import localise
from vin.modules.two_view_gauge import TwoViewGauge


def goals(found):
    return {row["measure"]: row["met"] for row in found.rows if row["goal"]}


@pytest.mark.parametrize(
    ("part", "trials"), [(simulated.recovery, 500), (simulated.convergence, 32), (simulated.outliers, 2000)]
)
def test_the_simulated_goals_are_met(part, trials):
    found = Findings()
    part(found, trials, torch.Generator().manual_seed(0))
    assert set(goals(found).values()) == {True}, goals(found)


def test_the_shipped_encoders_beat_their_controls():
    study, found = Study.load(), Findings()
    study.arms = [arm for arm in study.arms if arm.kind == "gru" and arm.start in ("direct", "two-view")]
    learned(found, study, 64, torch.Generator().manual_seed(0))
    assert set(goals(found).values()) == {True}, goals(found)


def test_released_encoders_open_and_give_their_answers():
    folder = Path(__file__).parents[1] / "formats" / "gauge-encoders-v1"
    study, kept = Study.load(folder / "weights.pt"), torch.load(folder / "answers.pt")
    assert [(arm.kind, arm.start, arm.rate) for arm in study.arms] == [
        ("mlp", "direct", 0.06),
        ("gru", "two-view", 0.02),
    ]
    assert (study.views, study.steps) == (40, 3)
    answers = [localise(arm.encoders[0](kept["readings"]), arm.start, 100) for arm in study.arms]
    torch.testing.assert_close(torch.stack(answers), kept["answers"], atol=2e-5, rtol=0)


def test_real_robots_are_placed_as_well_as_from_the_truth(recording):
    found = Findings()
    robots(found, read_mrclam(recording("mrclam")))
    assert list(goals(found).values()) == [True, True]


def test_the_rivals_reach_the_batch_optimum_from_a_good_start():
    scene = circle_scene(4)
    views = observe(scene)
    optimum = TwoViewGauge("squared")(**views._asdict()).vector()
    filtered = kalman_filter(views, scene.truth, 0.01 * torch.eye(5).double().expand(4, -1, -1))
    torch.testing.assert_close(filtered, optimum, atol=1e-3, rtol=0)
    problem = scene.truth + 0.3, views.vehicle_world, torch.cat(views[1:3], 1), torch.cat(views[3:], 1)
    fitted = scipy_fit(*(field[0].numpy() for field in problem), threshold=1e3)
    torch.testing.assert_close(torch.from_numpy(fitted), optimum[0], atol=1e-6, rtol=0)


def test_eight_wins_of_eight_have_the_exact_p_value():
    assert paired_p_value([0.0] * 8, list(range(1, 9))) == pytest.approx(2 / 256)


def test_the_command_writes_rows_and_figures(tmp_path):
    assert main(["eval", "gauge", "--out", str(tmp_path), "--trials", "100", "--parts", "condition", "filter"]) == 0
    values = [row["value"] for row in json.loads((tmp_path / "results.json").read_text())["rows"]]
    assert values[0] == 0 and max(values[:-4]) > 0.7  # failures come with the condition number
    assert values[-4] > 3 * values[-3] and values[-2] > 30 * values[-1]  # the filter needs its start
    assert {path.name for path in tmp_path.glob("*.png")} == {"condition.png", "filter.png"}


@pytest.mark.parametrize("option", [["--trials", "0"], ["--data", "absent"], ["--weights", "absent.pt"]])
def test_a_bad_option_is_one_line_and_writes_nothing(tmp_path, capsys, option):
    assert main(["eval", "gauge", "--out", str(tmp_path / "out"), *option]) == 1
    assert option[1] in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
