"""Files as released. They are never remade: a new format version gets a new folder, from keep.py."""

import importlib
import shutil
from pathlib import Path

import pytest
import torch

from vin.cli import main
from vin.memory import Frames, MemoryState, Queries, load_memory

HERE = Path(__file__).parent


@pytest.mark.parametrize("name", [path.parent.name for path in sorted(HERE.glob("*/state.pt"))])
def test_a_released_memory_goes_on_from_its_released_state(name):
    memory, state = load_memory(HERE / name / "memory.pt"), MemoryState.load(HERE / name / "state.pt")
    rest = torch.load(HERE / name / "rest.pt")
    frames = Frames(rest["appearance"], rest["depth"], state.camera, rest["poses"])
    view = memory(frames, Queries(rest["after"], rest["motion"]), state).view
    torch.testing.assert_close(view.appearance, rest["answers"], rtol=0, atol=1e-3)
    if "ranges" in rest:  # a tie between two windows may fall either way
        assert (view.depth - rest["ranges"]).abs().quantile(0.95) < 1e-3


def test_a_released_run_loads_without_its_config_and_resumes(tmp_path, monkeypatch):
    shutil.copytree(HERE / "run-v1", tmp_path / "run")
    monkeypatch.syspath_prepend(HERE.parent / "training")
    importlib.import_module("tiny_memory")
    saved = torch.load(HERE / "run-v1" / "last.ckpt")
    assert saved["global_step"] == 2
    torch.testing.assert_close(load_memory(HERE / "run-v1" / "last.ckpt").state_dict(), saved["weights"])

    assert main(["train", "--resume", str(tmp_path / "run"), "--trainer.max_steps", "3"]) == 0
    resumed = torch.load(tmp_path / "run" / "last.ckpt")
    assert resumed["global_step"] == 3 and resumed["optimizer_states"][0]["state"][0]["step"] == 3
