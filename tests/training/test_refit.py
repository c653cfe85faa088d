import pytest
import torch

from vin.cli import main
from vin.data.worlds import LaserRanges, floor_plans
from vin.memory import LearnedMemory, load_memory, save_memory


def refit(folder, start, *options):
    walks = "--batches 2 --views 8 --data.yard.batch_size 1 --data.yard.questions 8 --data.yard.ranges.frames 30"
    run = "--trainer.max_steps 3 --trainer.validations 0 --exam false --rivals []"
    return main(
        [
            "train",
            "--config",
            "yard-decoder",
            "--memory.start_from",
            start,
            "--out",
            str(folder),
            *walks.split(),
            *run.split(),
            *options,
        ]
    )


def test_only_the_decoder_changes(tmp_path):
    refit(tmp_path, "learned-yard")
    before, after = load_memory("learned-yard").state_dict(), load_memory(tmp_path / "yard-decoder").state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if name.startswith("reader.fused.decoder.")}


@pytest.mark.parametrize(
    ("config", "settings", "part", "options"),
    [
        ("yard-surface", {"channels": 9, "appearance": "labels"}, "surface.", "--surface_widths [8]"),
        (
            "laser-blender",
            {"channels": 0, "appearance": "none"},
            "reader.ranges.",
            "--blender_widths [8] --views 8 --batches 1 --data.coarse.questions 4 --data.coarse.ranges.frames 12 "
            "--data.fine.questions 4 --data.fine.ranges.frames 12",
        ),
    ],
)
def test_a_missing_part_is_added_and_trained_alone(tmp_path, config, settings, part, options):
    start = LearnedMemory(decoder_widths=(8,), **settings)
    save_memory(start, tmp_path / "start.pt")

    def train(source, name):
        run = (
            f"train --config {config} --trainer.max_steps 3 --trainer.validations 0 --exam false --rivals [] {options}"
        )
        assert main([*run.split(), "--memory.start_from", str(source), "--out", str(tmp_path), "--name", name]) == 0
        return load_memory(tmp_path / name).state_dict()

    first, second = train(tmp_path / "start.pt", "first"), train(tmp_path / "first", "second")
    added = first.keys() - start.state_dict().keys()
    assert added and all(name.startswith(part) for name in added)
    assert {name for name in first if not torch.equal(first[name], second[name])} == added
    assert all(torch.equal(first[name], weight) for name, weight in start.state_dict().items())


def test_a_run_needs_batches(tmp_path, capsys):
    assert refit(tmp_path, "learned-yard", "--batches", "0") == 1
    assert "batches: got 0" in capsys.readouterr().err


def test_the_match_head_is_trained_alone_and_gets_better(tmp_path, capsys):
    start = LearnedMemory(0, "none", decoder_widths=(8,), matches=128)
    save_memory(start, tmp_path / "start.pt")
    run = (
        "train --config laser-match --trainer.max_steps 150 --trainer.validations 0 --exam false --rivals [] "
        "--batches 2 --data.coarse.ranges.frames 30 --data.fine.ranges.frames 30"
    )
    run = [*run.split(), "--memory.start_from", str(tmp_path / "start.pt"), "--out", str(tmp_path)]
    assert main(run) == 0
    trained = load_memory(tmp_path / "laser-match", trust_poses=False)
    changed = {name for name, x in start.state_dict().items() if not torch.equal(x, trained.state_dict()[name])}
    assert changed and all(name.startswith("tracker.matcher.") for name in changed)

    ranges = LaserRanges(frames=40, step=(0.2, 0.2), chairs=(12, 12), exact_odometry_share=0)
    walk = floor_plans(3, 1, ranges, stream="validation")
    with torch.no_grad():
        paths = [memory(walk.frames()).poses for memory in (start, trained)]
    *found, true = ((path[:, :-5].inverse() @ path[:, 5:]).t for path in (*paths, walk.world_from_camera))
    before, after = ((steps - true).norm(dim=-1).median() for steps in found)
    assert after < 0.9 * before

    assert main([*run, "--name", "tracked", "--memory.init_args.trust_poses", "false"]) == 1
    assert "trust_poses" in capsys.readouterr().err
