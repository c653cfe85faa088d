import torch
import yaml

from vin.cli import main
from vin.data.worlds import RoomRanges, YardWalk, fresh_yards, training_rooms
from vin.memory import LearnedMemory, RevisitLoss, load_memory
from vin.memory.learned.recognise import describe
from vin.modules.verifier import Evidence
from vin.training.revisit.stages.places import Walk, matching_loss, overlaps
from vin.training.revisit.stages.verifier import attempts

RANGES = {"frames": 24, "width": 24, "height": 18, "laps": [2, 2], "turn_degrees": [40, 40], "monocular_share": 0}


def walks(count):
    ranges = RoomRanges(**{name: tuple(x) if isinstance(x, list) else x for name, x in RANGES.items()})
    return training_rooms(count, 0, ranges, stream="validation")


def trained(folder, settings, source, steps=0, **config):
    config |= {
        "memory": {"class_path": "vin.memory.LearnedMemory", "init_args": settings},
        "data": {"walks": source},
        "trainer": {"max_steps": steps, "validations": 0, "accelerator": "cpu"},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(config | {"exam": False, "rivals": []}))
    assert main(["train", "--config", str(folder / "run.yaml"), "--out", str(folder), "--name", "run"]) == 0
    torch.manual_seed(0)
    return LearnedMemory(**settings).eval(), load_memory(folder / "run")


def changed(first, second):
    return {name for name, x in first.state_dict().items() if not torch.equal(x, second.state_dict()[name])}


def warmed_up(folder, **stage):
    source = {"world": "rooms", "batch_size": 2, "questions": 1, "ranges": RANGES}
    return trained(folder, {"blender_widths": [8], "matches": 128}, source, warm_up=stage, optimizer={"lr": 0.01})


def test_frames_overlap_wholly_with_themselves_and_not_with_those_that_look_away():
    walk = walks(1)
    overlap, sight = overlaps(walk), walk.world_from_camera.R[0, :, :, 2]
    assert overlap.diagonal().min() > 0.95 and overlap[sight @ sight.T < -0.5].max() < 0.01


def test_the_places_stage_improves_the_matches_in_other_rooms(tmp_path):
    @torch.no_grad()
    def error(memory):
        total = 0
        for walk in held_out:
            seen, motion = describe(memory.closer.encoder, walk.rows, walk.camera), walk.poses.inverse()
            other = (walk.overlap - torch.eye(24)).argmax(1)
            total += matching_loss(memory.closer, seen, seen.at(other), motion[other] @ walk.poses)
        return total

    held_out = [Walk.of(walks(2)[item : item + 1]) for item in range(2)]
    for walk in held_out:
        walk.rows.columns["picture"] = walk.rows["picture"].float()
    first, last = warmed_up(tmp_path, places={"steps": 40, "batches": 3, "pairs": 3})
    assert error(last) < 0.9 * error(first)
    assert {name.split(".")[1] for name in changed(first, last)} == {"encoder", "matcher", "compatibility"}


def test_the_verifier_stage_mends_a_verifier_that_accepts_too_little(tmp_path, monkeypatch):
    monkeypatch.setattr("vin.modules.verifier._LEAST_ALIKE", 0.99)
    monkeypatch.setattr("vin.modules.verifier._MOST_CONFLICT", 0.001)
    monkeypatch.setattr("vin.modules.verifier._LEAST_HELD", 0.9)
    first, last = warmed_up(tmp_path, verifier={"steps": 60, "batches": 2})
    assert changed(first, last) == set(first.closer.verifier.state_dict(prefix="closer.verifier."))
    with torch.no_grad():
        evidence, errors = attempts(first, walks(4))
        is_right, evidence = errors < 0.3, Evidence._make(evidence.unbind(1))
        before, after = (
            (x.closer.verifier(evidence).sigmoid() - 1.0 * is_right).square().mean() for x in (first, last)
        )
    assert 0 < is_right.sum() < len(errors) and after < 0.5 * before


def test_a_short_run_on_the_look_ahead_loss_improves_a_tracking_memory(tmp_path):
    source = {"world": "yard", "batch_size": 2, "questions": 12, "ranges": {"frames": 16, "steps_per_lap": [10, 12]}}
    settings = {"channels": 9, "appearance": "labels", "decoder_widths": [16], "matches": 64, "commit_motion": 4.0}
    walk, after = fresh_yards(4, 0, YardWalk(steps_per_lap=12), stream="validation"), torch.arange(12, 20).expand(4, -1)

    @torch.no_grad()
    def loss(memory):
        view = memory(walk.frames(), walk.queries(after, after + 3)).view
        return RevisitLoss("labels")(view, walk.appearance[:, 15:23], walk.depth[:, 15:23]).total

    first, last = trained(tmp_path, settings, source, 12, optimizer={"lr": 0.02})
    assert not first.trust_poses and loss(last) < 0.7 * loss(first)
