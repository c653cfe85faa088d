import json
import runpy
from pathlib import Path

import pytest
import torch

from vin.cli import main as vin
from vin.data.worlds import PictureWalk, fresh_rooms
from vin.memory import load_memory

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def predictor():
    return runpy.run_path(str(ROOT / "examples" / "next_frame_predictor.py"))


def test_the_predictor_gains_from_its_memory_and_draws_its_rollouts(predictor, tmp_path):
    tiny = "--size 12 --steps 25 --batch 1 --frames 15 --worlds 1 --rollout 20 --split validation --device cpu"
    predictor["main"]([*tiny.split(), "--out", str(tmp_path)])
    rows = {row["predictor"]: row for row in json.loads((tmp_path / "results.json").read_text())["rows"]}
    assert rows["with memory"]["psnr_revisit"] > rows["without memory"]["psnr_revisit"]
    assert rows["with memory"]["psnr_revisit"] > rows["memory of one frame"]["psnr_revisit"]
    assert {path.name for path in tmp_path.glob("*.png")} == {"rollout.png", "blind_rollout.png"}


@torch.no_grad()
def test_a_rollout_sees_no_real_frame_after_those_watched(predictor):
    model, walks = predictor["RememberingPredictor"](), fresh_rooms(1, 0, PictureWalk(14, 8, 8), stream="validation")
    before = predictor["roll_out"](model, walks, watched=3)
    for image in (walks.appearance, walks.depth, walks.frames().appearance, walks.frames().depth):
        image[:, 3:] = 0.5
    assert torch.equal(predictor["roll_out"](model, walks, watched=3), before)
    walks.frames().appearance[:, 0] = 0
    assert not torch.equal(predictor["roll_out"](model, walks, watched=3), before)


def test_a_users_memory_is_trained_and_examined_from_its_config(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    tiny = {
        "trainer.max_steps": 30,
        "trainer.validations": 0,
        "trainer.accelerator": "cpu",
        "data.rooms.ranges": "{frames: 12, width: 12, height: 12, exact_odometry_share: 1.0}",
        "data.rooms.validation": "{frames: 40, steps_per_lap: 24}",
        "data.rooms.exam_worlds": 1,
        "rivals": "[none]",
        "out": tmp_path,
    }
    assert not vin(["train", "--config", "examples/own_memory.yaml", *(f"--{key}={x}" for key, x in tiny.items())])
    assert type(load_memory(tmp_path / "own_memory")).__name__ == "PointMemory"
    (results,) = tmp_path.rglob("results.json")
    own, *controls = (row["psnr_revisit"] for row in json.loads(results.read_text())["rows"] if row["memory"] != "warp")
    assert own > max(controls) + 1
