import json

import pytest
import torch

from vin.cli import main
from vin.exams.gauge.learned import Study
from vin.training.config import TrainerSettings
from vin.training.gauge import GaugeExperiment
from vin.training.gauge_settings import GaugeSettings

SMALL = "--seeds 2 --views 8 --batch 4 --hidden 4 --rate_factors [1.0,2.0] --trainer.validations 1"


def test_the_config_trains_logs_and_examines(tmp_path):
    options = f"{SMALL} --encoders [gru] --starts [direct,two-view] --trainer.max_steps 2".split()
    assert main(["train", "--config", "gauge", "--out", str(tmp_path), *options]) == 0
    run = tmp_path / "gauge"
    assert b"gru/two-view/lr=0.04" in next(run.glob("events.out.*")).read_bytes()
    direct, ours = Study.load(run / "weights.pt").arms
    assert (direct.start, ours.start, len(ours.encoders)) == ("direct", "two-view", 2)
    assert ours.encoders[0].per_view.weight.any()  # it starts at zero
    assert any("p_value" in row for row in json.loads((run / "exam" / "results.json").read_text())["rows"])


def test_arms_are_paired_and_the_loss_reaches_every_output_through_the_layer():
    settings = GaugeSettings(seeds=2, views=8, batch=4, rate_factors=[1.0], trainer=TrainerSettings(max_steps=1))
    experiment = GaugeExperiment(settings)
    sum(experiment.losses(0).values()).backward()
    first = experiment.arms[0].encoders
    assert not torch.equal(first[0].embed[0].weight, first[1].embed[0].weight)
    for arm in experiment.arms:
        assert torch.equal(arm.encoders[1].embed[0].weight, first[1].embed[0].weight)
        if arm.start != "direct":
            assert arm.encoders[0].per_view.weight.grad.abs().sum(1).min() > 0
        else:  # the baseline spends nothing on yaw and translation
            assert arm.encoders[0].head[-1].bias.grad.bool().tolist() == [False] * 4 + [True] * 2


@pytest.mark.parametrize("option", [["--starts", "[best]"], ["--rate_factors", "[]"], ["--views", "1"]])
def test_bad_settings_are_named(tmp_path, capsys, option):
    assert main(["train", "--config", "gauge", "--out", str(tmp_path), *option]) == 1
    assert option[0][2:] in capsys.readouterr().err
