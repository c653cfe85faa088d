import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from vin.errors import InputError
from vin.memory import Memory
from vin.memory.handwritten import HANDWRITTEN
from vin.memory.loading import load_memory, save_memory, shipped_names

SOURCE = """
import torch
from vin.memory import Memory

class Mine(Memory):
    def __init__(self, width=2, note=None):
        super().__init__()
        self.layer = torch.nn.Linear(width, 1)
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """A user's class, in a module that only the current directory holds."""
    (tmp_path / "my_memory.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield load_memory("my_memory.Mine", width=3)
    sys.modules.pop("my_memory", None)


def forge(**changes):
    torch.save(torch.load("mine.pt") | changes, "forged.pt")
    return "forged.pt"


@pytest.mark.parametrize("name", [*HANDWRITTEN, *shipped_names()])
def test_every_built_in_name_loads_in_eval_mode(name):
    memory = load_memory(name)
    assert isinstance(memory, Memory) and not memory.training


def test_a_file_brings_back_class_settings_and_weights(mine):
    save_memory(mine, "mine.pt")
    loaded = load_memory("mine.pt", note="changed")
    assert type(loaded).__name__ == "Mine" and loaded.settings == {"width": 3, "note": "changed"}
    torch.testing.assert_close(loaded.state_dict(), mine.state_dict(), rtol=0, atol=0)
    assert load_memory(type(mine), width=5).layer.in_features == 5


def test_a_run_folder_gives_its_newest_weights(mine):
    Path("run").mkdir()
    save_memory(mine, "run/weights.pt")
    os.utime("run/weights.pt", (0, 0))
    save_memory(type(mine)(7), "run/last.ckpt")
    assert load_memory("run").settings["width"] == 7


def test_settings_are_saved_as_plain_values_or_refused(mine):
    save_memory(type(mine)(note=[Path("a"), (1, 2.0)]), "mine.pt")
    assert torch.load("mine.pt", weights_only=True)["settings"]["note"] == ["a", (1, 2.0)]
    with pytest.raises(InputError, match="note is a set"):
        save_memory(type(mine)(note={1}), "mine.pt")
    assert load_memory("mine.pt").settings["note"] == ["a", (1, 2.0)]


@pytest.mark.parametrize("class_path", ["os.mkdir", "pathlib.Path", "vin.storage.Path", "vin.memory.Memory"])
def test_a_checkpoint_can_name_only_a_memory(mine, class_path):
    save_memory(mine, "mine.pt")
    with pytest.raises(InputError, match="subclass"):
        load_memory(forge(class_path=class_path, settings={"path": "made"}))
    assert not Path("made").exists()


@pytest.mark.parametrize(
    "changes",
    [{"class_path": "theirs.Mine"}, {"settings": {"note": [{"vin-module": "theirs.Mine", "arguments": {}}]}}],
)
def test_a_file_imports_nothing_and_says_how_to_trust_its_module(mine, changes):
    Path("theirs.py").write_text(f"{SOURCE}\nopen('ran', 'w').close()")
    save_memory(mine, "mine.pt")
    sys.path.remove(os.getcwd())
    with pytest.raises(InputError, match="--import theirs"):
        load_memory(forge(**changes))
    assert not Path("ran").exists() and os.getcwd() not in sys.path


def test_what_cannot_load_says_why(mine):
    save_memory(mine, "mine.pt")
    Path("cut.pt").write_bytes(Path("mine.pt").read_bytes()[:200])
    for source, overrides, message in [
        ("mpa", {}, "no such memory.*keyframes"),
        ("absent.pt", {}, "no such memory"),
        ("absent.Memory", {}, "cannot be imported"),
        ("cut.pt", {}, "damaged"),
        (".", {}, "no weights.pt"),
        ("mine.pt", {"width": 4}, "do not fit Mine with width changed"),
        ("mine.pt", {"depth": 4}, "depth.*its settings are width, note"),
        ("vin.memory.LearnedMemory", {"trust_poses": "flase"}, "trust_poses is 'flase'"),
        (forge(format_version=99), {}, "upgrade vin"),
    ]:
        with pytest.raises(InputError, match=message):
            load_memory(source, **overrides)


def test_loading_needs_no_lightning():
    code = "import sys; from vin.memory import load_memory; load_memory('map'); sys.exit('lightning' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
