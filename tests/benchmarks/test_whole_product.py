"""The benchmarks' own arithmetic and plumbing. No speed is asserted here."""

import importlib
import json
import sys
from pathlib import Path

import pytest
import torch

from vin.data import ReadOptions, open_recording

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


def test_peak_memory_is_that_of_the_work_alone(script):
    meter = script("measuring").Meter()
    large, small = (meter.cost(lambda count=count: torch.ones(count)) for count in (25_000_000, 10_000_000))
    assert (large.megabytes, small.megabytes) == pytest.approx((100, 40), abs=10)
    assert meter.command(["--help"]).megabytes < 100  # far below this process, which holds torch
    with pytest.raises(RuntimeError, match="invalid choice"):
        meter.command(["no-such-command"])


def test_the_gap_is_the_worse_growth_over_the_inputs(script):
    compare, cost = script("everything").compare, script("measuring").Cost
    assert compare("time", cost(1, 100), cost(30, 200), 10).gap == pytest.approx(3)
    assert compare("memory", cost(1, 100), cost(2, 4000), 10).gap == pytest.approx(4)
    assert compare("noise", cost(0, 0), cost(0.002, 8), 10).gap == pytest.approx(0.1)


def test_a_broken_job_is_reported_beside_the_others(script, tmp_path):
    jobs = "--only", "reader/g2o", "memory/map", "--weights", "map=missing", "--repeats", "1"
    assert script("everything").main([*jobs, "--out", str(tmp_path)]) == 1
    broken, done = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert (done["job"], done["failure"]) == ("reader/g2o", None)
    assert "no such memory" in broken["failure"]


def test_an_enlarged_walk_reads_back_as_it_was(script, tmp_path):
    stored = script("stored_walks")
    walk = stored.room_walk(6, 16, 12)
    read = open_recording(stored.write_frame_folder(tmp_path, walk, zoom=4), ReadOptions(max_width=16)).read()
    torch.testing.assert_close(read.depth, walk.frames().depth, atol=1e-3, rtol=0)
    torch.testing.assert_close(read.camera.intrinsics, walk.camera.intrinsics)


def test_the_match_head_is_compared_with_constants(script, capsys):
    script("match_head").main(["--worlds", "1", "--frames", "24"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "network" in line or "constant" in line]
    assert len({row[-1] for row in rows}) == 5


def test_the_long_walk_covers_the_same_ground(script):
    memory = script("memory")
    for sensor in memory.strips, memory.scans:
        short, long = (sensor(0.2, times).world_from_camera.t[0] for times in (1, 10))
        assert len(long) == 10 * len(short)
        assert torch.cdist(long, short).amin(1).max() < 1


def test_utilisation_is_that_of_the_gpu_in_use(script):
    busy_percent = script("gpu_training").busy_percent
    assert busy_percent("GPU-aa, 3\nGPU-bb, 81\n", "bb") == 81
    for answer in "GPU-bb, [N/A]", "", "GPU-aa, 3\nGPU-cc, 4":
        with pytest.raises(ValueError):
            busy_percent(answer, "bb")


def test_training_is_scored_against_time_without_a_gpu(script, tmp_path):
    options = "--device cpu --batch 1 --points 2 --worlds 1 --trainer.max_steps 2 --data.yard.questions 2"
    short = "--data.yard.ranges.frames 17 --data.yard.validation.steps_per_lap 10"
    script("gpu_training").main([*options.split(), *short.split(), "--out", str(tmp_path)])
    (row,) = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert (row["stopped by"], row["busy %"], row["s to 0.99"]) == (None, None, "never")
    assert [point["step"] for point in row["curve"]] == [1, 2]


def test_found_depth_is_scored_where_the_sensor_measured(script):
    depth, confidence = torch.tensor([[1.0, 1.05, 1.2, 1, 9]]), torch.tensor([[0.9, 0.5, 0.7, 0.1, 1]])
    shares = script("found_depth").score(depth, confidence, torch.tensor([[1.0, 1, 1, 1, 0]]))
    assert shares == pytest.approx({"sure": 3 / 4, "right_if_sure": 2 / 3, "right": 3 / 4})


def test_launches_and_waits_are_told_apart(script):
    values = torch.ones(4, 4)
    launches, waits = script("launches").count(lambda: (float((values[1:].T + 1).sum()), values.tolist()))
    assert (launches.total(), waits.total()) == (3, 2)


def test_a_tracked_pass_stays_under_its_ceilings(script):
    launches, waits = script("launches").count(script("launches").tracked_pass())
    assert launches.total() < 53_000 and waits.total() < 380
