import json
import subprocess
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from vin.cli import main
from vin.data.draws import Draws
from vin.data.worlds import YardRanges, training_yards
from vin.memory.loading import load_memory
from vin.training.config import parse_settings
from vin.training.revisit.data import Orders, RevisitData
from vin.training.revisit.questions import ask
from vin.training.revisit.settings import RevisitSettings, Source
from vin.training.revisit.unroll import unroll

CLIPS = "{path: walks, frames: 8, size: [12, 9], batch_size: 2, questions: 2}"


def train(*words):
    assert main(["train", "--config", "tiny.yaml", *words]) == 0
    return EventAccumulator("runs/tiny").Reload()


def exam_rows(source):
    rows = json.loads(Path("runs/tiny/exam", source, "results.json").read_text())["rows"]
    return [row for row in rows if not row["control"]]


def test_a_run_ends_with_the_table_that_eval_gives_for_its_weights(project, capsys):
    train("--exam", "true", "--rivals", "[map]", "--data.yard.exam_worlds", "2")
    assert "post_iou" in capsys.readouterr().out
    words = "--memory runs/tiny/weights.pt map --worlds 2 --steps_per_lap 10 --no_controls --out runs/tiny/exam/again"
    assert main(["eval", "revisit", *words.split()]) == 0
    closing, again = ({row["memory"]: row["post_iou"] for row in exam_rows(name)} for name in ("yard", "again"))
    assert closing == again and len(closing) == 2


def test_a_users_memory_learns_and_tensorboard_shows_it(project):
    board = train(
        *("--trainer.max_steps", "30", "--optimizer.lr", "0.2", "--trainer.validations", "2", "--rivals", "[map]"),
        *("--memory.init_args.spare_on_rank", "0", "--loss.auxiliary.spare", "0.25", "--loss.pose_weight", "1"),
    )
    losses = [event.value for event in board.Scalars("loss/appearance")]
    assert max(losses[-5:]) < losses[0] / 2 and board.Scalars("loss/memory/spare")[0].value == 0.5
    assert {"loss/depth", "loss/uncertainty", "loss/pose", "revisit_share/yard"} <= set(board.Tags()["scalars"])
    for name in ("learned", "map"):
        assert [event.step for event in board.Scalars(f"yard.post_iou/{name}")] == [15, 30]
    assert set(board.Tags()["images"]) == {"views/yard", "map/yard"}
    Path("tiny.yaml").unlink()
    Path("runs/tiny/config.yaml").unlink()
    final, last = load_memory("runs/tiny/weights.pt"), load_memory("runs/tiny/last.ckpt")
    assert final.settings == last.settings == {"channels": 9, "appearance": "labels", "spare_on_rank": 0}
    torch.testing.assert_close(final.state_dict(), last.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("latents", "count", "label"), [(0, 3, "mine"), (5, 1, "mine.trained_on")])
def test_recordings_train_and_validate(project, write_recording, latents, count, label):
    for number in range(count):
        write_recording(f"walks/{number}.npz", 30 + number, latents=latents)
    board = train("--data", f"{{mine: {CLIPS}}}", "--trainer.validations", "1", "--rivals", "[map]", "--exam", "true")
    assert exam_rows("mine")[0]["psnr_revisit"] == pytest.approx(
        board.Scalars(f"{label}.psnr_revisit/learned")[0].value
    )
    assert board.Scalars(f"{label}.psnr_revisit/map")[0].value > board.Scalars(f"{label}.psnr_revisit/learned")[0].value
    assert load_memory("runs/tiny").settings["channels"] == (latents or 3)


def test_a_recording_without_a_revisit_is_left_out_of_validation(project, write_recording, caplog):
    write_recording("walks/a.npz", turns=0.5)
    board = train("--data", f"{{mine: {CLIPS}}}", "--trainer.validations", "1", "--exam", "true")
    assert "No exam" in caplog.text
    assert "a.npz: it has no revisit" in caplog.text and not any("psnr" in tag for tag in board.Tags()["scalars"])


def test_workers_and_half_precision_change_only_what_they_should(project, write_recording):
    write_recording("walks/a.npz")
    for words in ([], ["--workers", "1"], ["--trainer.precision", "bf16-mixed"]):
        train("--data", f"{{mine: {CLIPS}}}", *words)
    alone, helped, half = (load_memory(f"runs/tiny{end}").state_dict() for end in ("", "-2", "-3"))
    torch.testing.assert_close(helped, alone, rtol=0, atol=0)
    torch.testing.assert_close(half, alone, rtol=0, atol=0.01)


def test_a_run_starts_from_weights_with_some_frozen_and_some_slow(project):
    train()
    rates = "{'decoder.*.bias': 0, 'decoder.*': 0.01}"
    train("--memory", "{start_from: runs/tiny, init_args: {spare_on_rank: 5}}", "--optimizer.rates", rates)
    before, after = load_memory("runs/tiny"), load_memory("runs/tiny-2")
    moved = {name: (x - before.state_dict()[name]).abs().max() for name, x in after.state_dict().items()}
    assert moved["decoder.1.bias"] == 0 and 0 < moved["decoder.1.weight"] < 2e-4 < moved["decay"]
    assert after.spare_on_rank == 5


def test_sources_mix_by_share_and_ranks_take_the_same_source_with_their_own_walks(project):
    words = ["--config", "tiny.yaml", "--data.rare", "{world: yard, share: 0.25}"]
    samplers = RevisitData(parse_settings(RevisitSettings, words)).samplers
    first, second = ([Orders(samplers, 0, rank)[step] for step in range(300)] for rank in (0, 1))
    assert [order.source for order in first] == [order.source for order in second]
    assert 40 < sum(order.source == "rare" for order in first) < 80
    assert len({order.seed for order in first + second}) == 600


def test_questions_cover_their_ranges_and_favour_revisits():
    yards = training_yards(8, 0, YardRanges(frames=61, steps_per_lap=(48, 48)))
    batch = ask("yard", yards, Source(questions=8, lookahead=(3, 9), earliest=0.2), Draws(8))
    assert set((batch.target - batch.after).flatten().tolist()) == set(range(3, 10))
    assert batch.after.min() >= 12 and batch.target.max() <= 60
    assert batch.revisit.any((2, 3)).float().mean() > 0.6  # a third of the walk's frames show one


def test_truncation_keeps_the_answers_and_cuts_the_gradient(project):
    yards = training_yards(2, 0, YardRanges(frames=11))
    frames = yards.frames()
    frames.appearance = frames.appearance.clone().requires_grad_()
    after = torch.tensor([[9, 0, 5], [1, 2, 9]])
    queries, memory = yards.queries(after, after + 1), load_memory("tiny_memory.Tiny", channels=9, appearance="labels")
    whole, cut = memory(frames, queries), unroll(memory, frames, queries, 4)
    torch.testing.assert_close(vars(cut.view), vars(whole.view))
    torch.testing.assert_close(cut.poses.tensor(), whole.poses.tensor())
    cut.view.depth[0, 0].sum().backward()
    assert frames.appearance.grad[0].flatten(1).any(1).nonzero().flatten().tolist() == [7, 8, 9]


PICTURES = "ranges: {frames: 12, width: 12, height: 9}, validation: {frames: 120, steps_per_lap: 80}"
SCANS = "ranges: {frames: 12, beams: 16}, validation: {frames: 150, step: [1, 1], laps: [2, 2]}"


@pytest.mark.parametrize(
    ("world", "source", "score"),
    [("rooms", PICTURES, "psnr_revisit"), ("maze", PICTURES, "psnr_revisit"), ("floor-plan", SCANS, "beams_hit")],
    ids=["rooms", "maze", "floor-plan"],
)
def test_every_generated_world_trains_and_validates(project, world, source, score):
    data = f"{{it: {{world: {world}, {source}, batch_size: 1, validation_worlds: 1, exam_worlds: 1}}}}"
    board = train("--data", data, "--trainer.max_steps", "2", "--trainer.validations", "1", "--exam", "true")
    assert exam_rows("it")[0][score] == pytest.approx(board.Scalars(f"it.{score}/learned")[0].value)
    assert len(board.Scalars(f"it.{score}/learned")) == 1 and "views/it" in board.Tags()["images"]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("path: a.npz, frames: 8, size: [12, 12], validation_frames: 9", "--data a.npz --max_width 12"),
        (
            "world: rooms, exam_worlds: 1, ranges: {frames: 8, width: 8, height: 8}, "
            "validation: {frames: 40, steps_per_lap: 20, noise: 1, depth_noise: 0.1}",
            "--world rooms --worlds 1 --split validation --size 8 --frames 40 --steps_per_lap 20 --noise 1 "
            "--depth_noise 0.1",
        ),
    ],
    ids=["recording", "rooms"],
)
def test_the_closing_exam_on_pictures_gives_evals_scores(project, write_recording, source, words):
    write_recording("a.npz", size=(48, 36))
    train("--data", f"{{it: {{{source}}}}}", "--trainer.max_steps", "1", "--rivals", "[map]", "--exam", "true")
    again = f"eval revisit --memory runs/tiny/weights.pt map --no_controls --out runs/tiny/exam/again {words}"
    assert main(again.split()) == 0
    closing, again = ({row["memory"]: row["psnr_revisit"] for row in exam_rows(name)} for name in ("it", "again"))
    assert closing == again


def test_validation_on_colour_gives_lpips_for_each_memory(project, write_recording, lpips):
    write_recording("a.npz", 20, size=(24, 18))
    clips = "{it: {path: a.npz, frames: 8, size: [24, 18], batch_size: 1, questions: 2}}"
    board = train("--data", clips, "--trainer.validations", "1", "--rivals", "[map]", "--exam", "true")
    logged = [board.Scalars(f"it.trained_on.lpips/{name}")[0].value for name in ("learned", "map")]
    assert logged == pytest.approx([row["lpips"] for row in exam_rows("it")][:2])


def test_the_weights_record_their_recipe_and_no_folder(project, write_recording):
    write_recording("walks/monday.npz")
    train("--data", f"{{mine: {CLIPS}}}", "--data.mine.path", str(project / "walks"), "--optimizer.lr", "0.02")
    recipe = torch.load("runs/tiny/weights.pt")["recipe"]
    assert (recipe["config"]["optimizer"]["lr"], recipe["steps"], recipe["recordings"]) == (0.02, 6, ["monday.npz"])
    assert recipe["config"]["data"]["mine"]["path"] == "walks" and project.name not in str(recipe)
    root = Path(__file__).parents[2]
    if (root / ".git").exists():
        head = subprocess.check_output(["git", "-C", root, "rev-parse", "HEAD"], text=True).strip()
        assert [commit.removesuffix("-dirty") for commit in recipe["commits"]] == [head]
