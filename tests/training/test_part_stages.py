import json

import pytest
import torch

from vin.cli import main
from vin.data.worlds import LaserRanges, floor_plans
from vin.memory import LearnedMemory, load_memory, save_memory
from vin.training.config import read_config

YARD = {"world": "yard", "batch_size": 1, "questions": 8, "ranges": {"frames": 30, "exact_depth_share": 0.0}}
PLANS = {"world": "floor-plan", "batch_size": 4, "questions": 2, "ranges": {"frames": 12, "chairs": [0, 16]}}
STRIPS, SCANS = {"channels": 9, "appearance": "labels"}, {"channels": 0, "appearance": "none"}


def train(folder, start, source, warm_up, **added):
    save_memory(start, folder / "start.pt")
    config = {
        "memory": {"start_from": str(folder / "start.pt"), "init_args": added},
        "warm_up": warm_up,
        "data": {"walks": source},
        "trainer": {"max_steps": 0, "validations": 0},
    }
    (folder / "run.yaml").write_text(json.dumps(config | {"exam": False, "rivals": []}))
    return main(["train", "--config", str(folder / "run.yaml"), "--out", str(folder)])


def changed(start, trained):
    return {name for name, x in start.state_dict().items() if not torch.equal(x, trained.state_dict()[name])}


@pytest.mark.parametrize(
    ("kind", "settings", "source", "part"),
    [
        ("decoder", STRIPS, YARD, "reader.fused.decoder."),
        ("surface", STRIPS | {"surface_widths": [8]}, YARD, "surface."),
        ("ranges", SCANS | {"blender_widths": [8]}, PLANS, "reader.ranges."),
    ],
)
def test_a_stage_changes_every_weight_of_its_part_and_no_other(tmp_path, kind, settings, source, part):
    start = LearnedMemory(decoder_widths=(8,), **settings)
    stage = {"steps": 3} | ({} if kind == "surface" else {"batches": 1, "views": 8})
    assert train(tmp_path, start, source, {kind: stage}) == 0
    assert changed(start, load_memory(tmp_path / "run")) == {x for x in start.state_dict() if x.startswith(part)}


def test_a_stored_memory_is_given_a_network_that_it_lacks(tmp_path):
    start = LearnedMemory(decoder_widths=(8,), **STRIPS)
    assert train(tmp_path, start, YARD, {"surface": {"steps": 1}}, surface_widths=[8]) == 0
    trained = load_memory(tmp_path / "run")
    assert trained.surface is not None and not changed(start, trained)


@pytest.mark.parametrize(
    ("warm_up", "message"),
    [
        ({"decoder": {"batches": 0}}, "warm_up.decoder.batches: got 0"),
        ({"surface": {}}, "warm_up.surface: it needs a LearnedMemory with surface_widths"),
        ({"ranges": {}}, "warm_up.ranges: it needs a memory with no appearance"),
    ],
)
def test_a_stage_that_cannot_work_is_refused(tmp_path, capsys, warm_up, message):
    assert train(tmp_path, LearnedMemory(decoder_widths=(8,), **STRIPS), YARD, warm_up) == 1
    assert message in capsys.readouterr().err


def test_the_match_head_is_trained_alone_and_gets_better(tmp_path):
    start = LearnedMemory(decoder_widths=(8,), matches=128, chunk=4, **SCANS)
    save_memory(start, tmp_path / "start.pt")
    stage = read_config(["--config", "laser"])["warm_up"]["match"] | {"steps": 150, "batches": 2, "data": {}}
    run = (
        "train --config laser --trainer.max_steps 0 --trainer.validations 0 --exam false --rivals [] "
        "--data.coarse.ranges.frames 30 --data.fine.ranges.frames 30 "
        "--data.coarse.batch_size 4 --data.fine.batch_size 4"
    )
    memory, warm_up = json.dumps({"start_from": str(tmp_path / "start.pt")}), json.dumps({"match": stage})
    assert main([*run.split(), "--memory", memory, "--warm_up", warm_up, "--out", str(tmp_path)]) == 0
    trained = load_memory(tmp_path / "laser")
    assert {name.partition(".matcher.")[0] for name in changed(start, trained)} == {"tracker"}

    ranges = LaserRanges(frames=60, step=(0.2, 0.2), chairs=(12, 12), exact_odometry_share=0)
    walk = floor_plans(3, 1, ranges, stream="validation")
    with torch.no_grad():
        paths = [memory(walk.frames()).poses for memory in (start, trained)]
    # The first frames follow the odometry, until that is found to drift.
    *found, true = ((path[:, 20:-5].inverse() @ path[:, 25:]).t for path in (*paths, walk.world_from_camera))
    before, after = ((steps - true).norm(dim=-1).median() for steps in found)
    assert after < 0.9 * before


@pytest.mark.parametrize("features", [4, 3])
def test_an_earlier_encoder_is_kept_where_it_fits(project, features):
    memory = {"class_path": "vin.memory.LearnedMemory", "encoder_from": "learned-yard"}
    memory["init_args"] = {"features": features, "decoder_widths": [8], "trust_poses": True}
    assert main(["train", "--config", "tiny.yaml", "--memory", json.dumps(memory), "--trainer.max_steps", "1"]) == 0
    first = load_memory("runs/tiny").encoder.net.weight
    assert main(["train", "--resume", "runs/tiny", "--trainer.max_steps", "2"]) == 0
    second = load_memory("runs/tiny").encoder.net.weight
    assert (
        torch.equal(first, second)
        == torch.equal(second, load_memory("learned-yard").encoder.net.weight)
        == (features == 4)
    )
