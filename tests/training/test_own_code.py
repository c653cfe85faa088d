"""A user's classes in a run: subclasses, parts, and what a run's folder may import."""

import shlex
import sys
from pathlib import Path

import pytest
import torch
import yaml

from vin.cli import main
from vin.memory import LearnedMemory, load_memory, save_memory

TRAIN = ["train", "--config", "tiny.yaml", "--trainer.max_steps", "1"]
OWN = """
from pathlib import Path
from torch import nn
from tiny_memory import Tiny
from vin.memory import LearnedMemory

Path("imported").touch()

class Mine(LearnedMemory):
    def __init__(self, extra=1, **settings):
        super().__init__(trust_poses=True, **settings)
        self.head = nn.Linear(extra, 1)

class Hosting(Tiny):
    def __init__(self, decoder, **settings):
        super().__init__(**settings)
        self.decoder = decoder

class Decoder(nn.Conv2d):
    def __init__(self, channels, slope=1.0):
        super().__init__(channels + 1, channels + 2, 1)
        self.slope = slope

    def forward(self, image):
        return self.slope * super().forward(image)
"""
DECODER = "{class_path: own.Decoder, init_args: {channels: 9, slope: 2}}"
HOSTING = f"{{class_path: own.Hosting, init_args: {{decoder: {DECODER}}}}}"


@pytest.fixture
def forget(project):
    """Writes own.py, and gives a function after which it is as in a new process."""

    def forget():
        sys.modules.pop("own", None)
        Path("imported").unlink(missing_ok=True)

    Path("own.py").write_text(OWN)
    yield forget
    forget()


def test_a_part_named_in_a_config_is_trained_saved_and_resumed(forget):
    assert main([*TRAIN, "--memory", HOSTING]) == 0
    first = load_memory("runs/tiny").decoder
    forget()
    assert main(["train", "--resume", "runs/tiny", "--trainer.max_steps", "2", "--import", "own"]) == 0
    second = load_memory("runs/tiny").decoder
    assert first.slope == second.slope == 2 and 0 < (first.weight - second.weight).abs().max() < 0.01


@pytest.mark.parametrize(
    "changes",
    [
        {"memory": {"class_path": "own.Mine"}},
        {"memory": {"start_from": "own.Mine"}},
        {"memory": {"class_path": "tiny_memory.Tiny", "init_args": {"spare_on_rank": {"class_path": "own.Decoder"}}}},
        {"rivals": ["own.Mine"]},
    ],
)
def test_a_resumed_run_imports_nothing_that_only_its_folder_names(forget, capsys, changes):
    __import__("tiny_memory")
    Path("theirs").mkdir()
    Path("theirs/config.yaml").write_text(yaml.safe_dump(yaml.safe_load(Path("tiny.yaml").read_text()) | changes))
    assert main(["train", "--resume", "theirs"]) == 1
    assert "--import own" in capsys.readouterr().err and not Path("imported").exists()


@pytest.mark.parametrize("images", ["own.Decoder", {"class_path": "own.Decoder"}])
def test_checking_settings_imports_nothing(forget, images):
    Path("theirs").mkdir()
    Path("theirs/config.yaml").write_text(yaml.safe_dump({"experiment": "places", "images": images}))
    assert main(["train", "--resume", "theirs"]) == 1 and not Path("imported").exists()


def test_an_exam_imports_a_runs_class_only_when_the_user_names_it(forget, capsys):
    assert main([*TRAIN, "--memory", HOSTING]) == 0
    forget()
    exam = shlex.split("eval revisit --memory runs/tiny --worlds 1 --steps_per_lap 10 --no_controls --out exam")
    assert main(exam) == 1 and "--import own" in capsys.readouterr().err and not Path("imported").exists()
    assert main([*exam, "--import=own"]) == 0
    forget()
    assert main(["train", "--resume", "runs/tiny", "--memory.class_path", "own.Hosting"]) == 0


def test_a_subclass_trains_afresh_or_from_the_weights_of_its_base(forget):
    assert main([*TRAIN, "--memory.class_path", "own.Mine"]) == 0
    assert load_memory("runs/tiny").settings["appearance"] == "labels"
    base = LearnedMemory(channels=9, appearance="labels", cell_size=0.07)
    save_memory(base, "base.pt")
    memory = "{class_path: own.Mine, start_from: base.pt, init_args: {extra: 3}}"
    assert main([*TRAIN, "--memory", memory, "--optimizer.lr", "1e-9"]) == 0
    mine = load_memory("runs/tiny-2")
    assert type(mine).__name__ == "Mine" and mine.head.in_features == 3 and mine.settings["cell_size"] == 0.07
    torch.testing.assert_close({name: mine.state_dict()[name] for name in base.state_dict()}, base.state_dict())
