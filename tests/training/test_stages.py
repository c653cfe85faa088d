import re
import weakref
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from vin.cli import main
from vin.memory import load_memory
from vin.training.experiment import Experiment
from vin.training.revisit.stages import STAGES, Stage

WARM_UP = """{
    decoder: {kind: walks, steps: 2, parts: [decoder.*], optimizer: {muon: true, lr: 0.1}},
    cached: {steps: 3, init_args: {spare_on_rank: 0}, data: {yard: {ranges: {frames: 9}}}}}"""
TRAIN = ["train", "--config", "tiny.yaml", "--trainer.max_steps", "2", "--warm_up", WARM_UP]


@dataclass(kw_only=True)
class Cached(Stage):
    trains = ("decay", "spare")
    prepared = []  # noqa: RUF012

    def prepare(self, memory, feed):
        assert memory.spare_on_rank == 0 and feed.batch(0).episode.length == 9
        self.target = memory.spare * torch.rand(2) + memory.decoder[1].bias.sum()
        self.prepared.append(weakref.ref(self.target))

    def losses(self, memory, feed, step):
        return {"off": (memory.spare - self.target).square().sum() + memory.decoder[1].bias.sum()}


@pytest.fixture(autouse=True)
def cached(monkeypatch):
    monkeypatch.setitem(STAGES, "cached", Cached)
    Cached.prepared.clear()


def weights(name):
    return load_memory(f"runs/{name}").state_dict()


def test_each_stage_trains_its_parts_on_its_own_schedule_and_leaves_its_weights(project):
    assert main([*TRAIN, "--trainer.validations", "1"]) == 0
    first, second, last = (weights(f"tiny/{name}.pt") for name in ("after-decoder", "after-cached", "weights"))
    assert first["decay"] == 1 and (first["spare"] == 1).all()
    assert {name for name in first if not torch.equal(first[name], second[name])} == {"spare"}
    assert {name for name in first if torch.equal(second[name], last[name])} == {"spare"}
    assert load_memory("runs/tiny").spare_on_rank is None
    board = EventAccumulator("runs/tiny").Reload()
    rates = [event.value for event in board.Scalars("optimizer/rate")]
    assert len(rates) == 7 and rates[0] > 0.08 and 3e-3 > rates[2] > rates[3] > rates[4] < rates[5]
    assert [event.step for event in board.Scalars("yard.post_iou/learned")] == [5, 7]


def test_the_time_left_is_estimated_for_every_stage(project, capsys):
    assert main(TRAIN) == 0
    left = re.findall(r" \d\d% (\S+)", capsys.readouterr().err)
    assert len(left) > 2 and "0:00:00" not in left


def test_what_a_stage_prepared_is_freed_when_it_ends(project, monkeypatch):
    alive, record = [], Experiment.record

    def watch(self, **values):
        if "loss/total" in values:
            alive.append(any(kept() is not None for kept in Cached.prepared))
        record(self, **values)

    monkeypatch.setattr(Experiment, "record", watch)
    assert main(TRAIN) == 0
    assert alive == [False, False, True, True, True, False, False]


@pytest.mark.parametrize("killed_at", [1, 2, 4, 5, 6])
def test_a_run_killed_in_any_stage_or_between_two_resumes_to_the_unbroken_weights(project, monkeypatch, killed_at):
    assert main(TRAIN) == 0
    step = Experiment.training_step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            Experiment, "training_step", lambda x, *rest: step(x, *rest) if x.global_step < killed_at else 1 / 0
        )
        main([*TRAIN, "--trainer.checkpoint_seconds", "0"])
    assert main(["train", "--resume", "runs/tiny-2"]) == 0
    torch.testing.assert_close(weights("tiny-2"), weights("tiny"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--warm_up.other.steps 1", "warm_up.other.kind: got other"),
        ("--warm_up.cached 3", "warm_up.cached: got 3"),
        ("--warm_up.cached.steps 0", "warm_up.cached.steps: got 0"),
        ("--warm_up.cached.views 2", "warm_up.cached.views: there is no such setting"),
        ("--warm_up.cached.parts [head]", "warm_up.cached.parts: 'head' matches no parameter"),
        ("--warm_up.cached.optimizer.lr 0", "warm_up.cached: optimizer.lr: got 0"),
        ("--warm_up.cached.data.lab {}", "warm_up.cached: data.lab: it has no world or path"),
        ("--warm_up.cached.data.lab.world rooms", "Tiny on data.lab"),
        ("--warm_up.cached.init_args.channels 4", "warm_up.cached: Tiny: its weights do not fit"),
        ("--warm_up {} --trainer.max_steps 0", "trainer.max_steps: got 0"),
    ],
)
def test_a_bad_stage_is_refused_before_the_run_starts(project, capsys, words, message):
    assert main([*TRAIN, *words.split()]) == 1
    assert message in capsys.readouterr().err and not Path("runs").exists()
