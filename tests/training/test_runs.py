import importlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from vin.cli import main
from vin.memory.loading import load_memory
from vin.training import experiment as experiments
from vin.training.config import RunSettings, TrainerSettings, parse_settings
from vin.training.experiment import Experiment
from vin.training.revisit.data import RevisitData
from vin.training.revisit.module import RevisitExperiment
from vin.training.revisit.settings import RevisitSettings
from vin.training.revisit.validation import Validation
from vin.training.runs import fit

TRAIN = ["train", "--config", "tiny.yaml"]

KILLED_WHILE_SAVING = """
import os, signal, sys, torch
from pathlib import Path
from vin.cli import main

def replace(partial, path, replace=Path.replace):
    if Path(path).name == "last.ckpt" and torch.load(partial)["global_step"] == 4:
        os.truncate(partial, 1000)
        os.kill(os.getpid(), signal.SIGKILL)
    replace(partial, path)

Path.replace = replace
main(sys.argv[1:])
"""

TWO_RANKS = """
import json, sys, torch
from vin.training.config import parse_settings
from vin.training.revisit.data import RevisitData
from vin.training.revisit.module import RevisitExperiment
from vin.training.revisit.settings import RevisitSettings
from vin.training.runs import fit

class Watched(RevisitExperiment):
    walks = []

    def losses(self, batch):
        if not self.phase.name:
            self.walks.append([batch.source, float(batch.episode.depth.sum())])
        return super().losses(batch)

    def validate(self):
        self.scores = super().validate()
        return self.scores

data = RevisitData(parse_settings(RevisitSettings, sys.argv[1:]))
watched = Watched(data)
fit(watched, data)
weights = {name: x.tolist() for name, x in watched.model.state_dict().items()}
with open(f"rank{watched.global_rank}.json", "w") as file:
    json.dump({"walks": watched.walks, "scores": watched.scores, "weights": weights}, file)
torch.distributed.barrier()
"""


def files():
    return {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}


def run_script(source, *words):
    Path("script.py").write_text(source)
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    return subprocess.run([sys.executable, "script.py", *words], env=os.environ | loopback, timeout=600).returncode


def test_a_second_run_of_one_name_overwrites_nothing_and_repeats_the_first(project):
    assert main(TRAIN) == 0
    before = files()
    assert main(TRAIN) == 0 and main([*TRAIN, "--seed", "1"]) == 0
    assert before.items() < files().items()
    first, second, third = (load_memory(f"runs/tiny{end}").decoder[1].weight for end in ("", "-2", "-3"))
    assert torch.equal(first, second) and not torch.equal(first, third)


def test_a_run_killed_during_a_checkpoint_resumes_to_the_unbroken_weights(project):
    words = [*TRAIN, "--trainer.checkpoint_seconds", "0"]
    assert run_script(KILLED_WHILE_SAVING, *words) == -signal.SIGKILL
    assert torch.load("runs/tiny/last.ckpt")["global_step"] == 3
    assert main(["train", "--resume", "runs/tiny"]) == 0
    assert main([*words, "--trainer.validations", "3"]) == 0  # validating draws nothing that training needs
    resumed, unbroken = (load_memory(f"runs/{name}/weights.pt").state_dict() for name in ("tiny", "tiny-2"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert not list(Path("runs/tiny").glob("*.partial"))


@pytest.mark.parametrize("lost", [["weights.pt"], ["weights.pt", "last.ckpt"], []])
def test_a_run_killed_before_its_first_checkpoint_or_after_its_last_resumes(project, lost):
    assert main(TRAIN) == 0
    unbroken = load_memory("runs/tiny").state_dict()
    for name in lost:
        Path("runs/tiny", name).unlink()
    assert main([*TRAIN, "--resume", "runs/tiny"]) == 0
    torch.testing.assert_close(load_memory("runs/tiny/weights.pt").state_dict(), unbroken, rtol=0, atol=0)


def test_a_run_that_is_made_longer_keeps_its_earlier_results(project):
    assert main(TRAIN) == 0
    before = files()
    assert main(["train", "--resume", "runs/tiny/last.ckpt", "--trainer.max_steps", "8"]) == 0
    assert torch.load("runs/tiny/last.ckpt")["global_step"] == 8
    for name, kept in (("weights.pt", "weights.1.pt"), ("config.yaml", "config.1.yaml")):
        assert files()[Path("runs/tiny", kept)] == before[Path("runs/tiny", name)] != files()[Path("runs/tiny", name)]


class Line(Experiment):
    def __init__(self, spoil=lambda step, loss: loss, resume=None, **trainer):
        trainer = TrainerSettings(accelerator="cpu", checkpoint_seconds=0, log_every_n_steps=1, **trainer)
        super().__init__(torch.nn.Linear(2, 1), RunSettings(trainer=trainer, resume=resume))
        self.spoil = spoil

    def losses(self, step):
        return {"fit": self.spoil(step, self.model(torch.randn(2)).square().sum())}


@pytest.mark.parametrize(
    ("spoilt", "cause"),
    [
        (lambda loss: loss + torch.inf, "the loss 'fit' is inf"),
        (lambda loss: loss * torch.nan, "the loss 'fit' is nan"),
        (lambda loss: (loss * 0).sqrt(), "the gradient of weight is not finite"),
    ],
)
def test_a_non_finite_step_stops_the_run_and_keeps_the_last_good_checkpoint(project, spoilt, cause):
    with pytest.raises(FloatingPointError, match=f"step 4: {cause}; .* runs/run/last.ckpt"):
        fit(Line(lambda step, loss: spoilt(loss) if step == 3 else loss, max_steps=9))
    saved = torch.load("runs/run/last.ckpt")
    assert saved["global_step"] == 3 and all(x.isfinite().all() for x in saved["state_dict"].values())


def test_steps_on_the_cpu_are_deterministic_and_the_setting_is_put_back(project):
    seen = []
    fit(Line(lambda step, loss: seen.append(torch.are_deterministic_algorithms_enabled()) or loss, max_steps=1))
    assert seen == [True] and not torch.are_deterministic_algorithms_enabled()


def test_a_run_told_to_terminate_does_not_exit_as_if_complete(project):
    with pytest.raises(SystemExit, match="143"):
        fit(Line(lambda step, loss: signal.raise_signal(signal.SIGTERM) or loss, max_steps=5))


def test_the_learned_memory_resumes_to_the_unbroken_weights(project, monkeypatch):
    words = [*TRAIN, "--memory.class_path", "vin.memory.LearnedMemory", "--trainer.max_steps", "3"]
    assert main(words) == 0
    losses = RevisitExperiment.losses
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RevisitExperiment, "losses", lambda self, x: losses(self, x) if self.global_step < 2 else 1 / 0)
        main([*words, "--trainer.checkpoint_seconds", "0"])
    assert main(["train", "--resume", "runs/tiny-2"]) == 0
    unbroken, resumed = (load_memory(f"runs/{name}").state_dict() for name in ("tiny", "tiny-2"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_a_step_that_reaches_no_weight_is_harmless(project):
    line = Line(lambda step, loss: loss.detach(), max_steps=2)
    before = line.model.weight.clone()
    fit(line)
    assert line.global_step == 2 and torch.equal(line.model.weight, before)


def test_a_limit_in_minutes_ends_the_run_and_its_schedule_and_outlives_a_resume(project, monkeypatch):
    line = Line(max_minutes=1, max_steps=1000)
    monkeypatch.setattr(experiments, "monotonic", lambda: 3.0 * line.global_step)
    folder = fit(line)
    rates = [event.value / 3e-3 for event in EventAccumulator(str(folder)).Reload().Scalars("optimizer/rate")]
    assert line.global_step == 21 and 0 < rates[0] < 0.1 and max(rates) > 0.99 and rates[-1] < 0.02
    line = Line(resume=str(folder), max_minutes=1, max_steps=1000)
    fit(line)
    assert torch.load(folder / "last.ckpt")["global_step"] == 21


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--memory.class_path", "tiny_memory.Absent"], "cannot be imported"),
        (["--memory.init_args.width", "3"], "its settings are channels"),
        (["--memory.init_args.channels", "4"], "Tiny on data.yard: it was made for 4 channels"),
        (["--memory", "{start_from: map}"], "no weights to train"),
        (["--memory.start_from", "absent.pt"], "no such memory"),
        (["--optimizer.rates", "{encoder: 0}"], "matches no parameter"),
        (["--data.yard.ranges.frames", "1"], "data.yard.ranges.frames: got 1"),
        (["--data.yard.validation.laps", "1", "--trainer.validations", "1"], "data.yard.validation: laps: got 1"),
        (["--data.mine.path", "absent"], "no such file or folder"),
        (["--trainer.max_steps", "null"], "no limit"),
        (["--trainer.accelerator", "cuda", "--trainer.devices", "99"], "99 GPUs"),
        (["--rivals", "[mpa]"], "no such memory"),
        (["--out", "tiny.yaml"], "tiny.yaml is not a folder"),
        (["--out", ""], "out: got nothing"),
        (["--name", "."], "name: got '.'"),
        (["--data.yard.lookahead", "[12, 20]"], "less than a walk's 12 frames"),
        (["--data.yard.batch_size", "100000000"], "one call casts at most"),
        (["--data.yard.questions", "100000000"], "at most 10,000"),
    ],
)
def test_bad_input_gives_one_line_and_writes_nothing(project, capsys, words, message):
    assert main([*TRAIN, *words]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line and not Path("runs").exists()


def test_a_tilde_that_no_shell_expanded_is_the_home_folder(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project / "home"))
    assert main([*TRAIN, "--out=~/runs"]) == 0 and main(["train", "--resume=~/runs/tiny"]) == 0
    assert main(["train", "--config=~/runs/tiny/config.yaml", "--memory", "{start_from: ~/runs/tiny}"]) == 0
    assert (project / "home/runs/tiny-2/weights.pt").exists() and not Path("~").exists()
    assert main(["train", "--config", "~no-such-user"]) == 1


def test_a_factor_on_a_loss_that_the_memory_never_gave_is_reported(project, caplog):
    assert main([*TRAIN, "--memory.init_args.spare_on_rank", "0", "--loss.auxiliary", "{spare: 2, sparse: 2}"]) == 0
    assert "loss.auxiliary: sparse had no effect; the memory's losses were spare" in caplog.messages


def test_a_resume_that_cannot_work_changes_nothing(project, capsys):
    assert main(TRAIN) == 0
    before = files()
    assert main(["train", "--resume", "runs/tiny", "--optimizer.rates", "{decay: 0}"]) == 1
    assert "optimizer.rates" in capsys.readouterr().err.splitlines()[-1] and files() == before
    Path("runs/tiny/last.ckpt").write_bytes(b"damaged")
    before = files()
    assert main(["train", "--resume", "runs/tiny"]) == 1
    assert "damaged" in capsys.readouterr().err and files() == before


def test_two_ranks_draw_their_own_walks_and_agree_with_each_other_and_with_one_process(
    project, write_recording, monkeypatch
):
    monkeypatch.setenv("SLURM_NTASKS", "1")  # under which Lightning, left alone, starts one process
    write_recording("one/a.npz", 30)  # fewer recordings than ranks
    for number, frames in enumerate((9, 24, 31, 40)):
        write_recording(f"many/{number}.npz", frames)
    clips = "frames: 12, size: [12, 9], batch_size: 1, questions: 2"
    data = f"{{one: {{path: one, {clips}}}, many: {{path: many, validation_share: 0.7, {clips}}}}}"
    words = [*TRAIN[1:], "--data", data, "--memory.init_args.spare_on_rank", "1", "--trainer.validations", "2"]
    warm_up = "{walks: {steps: 2, parts: [decoder.*], init_args: {spare_on_rank: 0}}}"
    assert run_script(TWO_RANKS, *words, "--trainer.devices", "2", "--warm_up", warm_up) == 0
    first, second = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert all(a[0] == b[0] and a[1] != b[1] for a, b in zip(first["walks"], second["walks"], strict=True))
    assert first["weights"] == second["weights"] and first["weights"]["spare"][0] < 1  # only rank 1 used it
    assert os.listdir("runs") == ["tiny"]
    importlib.import_module("tiny_memory")
    alone = Validation(RevisitData(parse_settings(RevisitSettings, words)), "rgb")
    scores = alone.scores(load_memory("runs/tiny"), torch.device("cpu"))
    assert len(scores) == 2 and first["scores"] == second["scores"] == pytest.approx(scores, abs=1e-6)


def test_a_run_resumes_from_the_checkpoint_that_is_named_and_keeps_the_later_one(project, capsys):
    assert main([*TRAIN, "--trainer.max_steps", "2"]) == 0
    Path("runs/tiny/backup.ckpt").write_bytes(Path("runs/tiny/last.ckpt").read_bytes())
    assert main(["train", "--resume", "runs/tiny", "--trainer.max_steps", "5"]) == 0
    capsys.readouterr()
    assert main(["train", "--resume", "runs/tiny/backup.ckpt", "--trainer.max_steps", "3"]) == 0
    assert "from step 2" in capsys.readouterr().err
    assert [torch.load(f"runs/tiny/{name}.ckpt")["global_step"] for name in ("backup", "last", "last.1")] == [2, 3, 5]


def test_tensorboard_gets_the_settings_by_their_dotted_names(project):
    assert main([*TRAIN, "--optimizer.lr", "0.02"]) == 0
    [content] = EventAccumulator("runs/tiny").Reload().PluginTagToContent("hparams").values()
    settings = parse_session_start_info_plugin_data(content).hparams
    assert settings["optimizer.lr"].number_value == 0.02 and settings["data.yard.world"].string_value == "yard"
