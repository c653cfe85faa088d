import json
from pathlib import Path

from vin.cli import main as vin
from vin.memory import load_memory

ROOT = Path(__file__).parents[1]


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
