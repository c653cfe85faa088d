import csv
import gzip
import json

import numpy as np
import pytest
from PIL import Image

from vin.cli import main


def results(folder):
    return json.loads((folder / "results.json").read_text())


def records(folder, name):
    with gzip.open(folder / f"{name}.csv.gz", "rt") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def exam(tmp_path_factory):
    out = tmp_path_factory.mktemp("exam")
    assert main(["eval", "places", "--seed", "5", "--landscapes", "2", "--out", str(out)]) == 0
    return out, {(row["method"], row["passes"], row["prior"]): row for row in results(out)["rows"]}


def test_passes_10_and_100_give_the_same_bits_and_an_empty_memory_adds_nothing(exam):
    beliefs = {key: row["belief_sha256"] for key, row in exam[1].items()}
    for method, _, prior in beliefs:
        assert beliefs[method, 10, prior] == beliefs[method, 100, prior]
        assert beliefs["combined-memory", 0, prior] == beliefs["combined", 0, prior]
        assert len({beliefs["learned", passes, prior] for passes in (0, 1, 10)}) == 3


def test_the_shipped_heads_halve_the_errors(exam):
    errors = {name: 1 - exam[1][name, 100, False]["success"] for name in ("learned", "combined", "untrained")}
    assert errors["learned"] <= errors["combined"] / 2 and errors["learned"] < errors["untrained"]


def test_the_records_are_whole_and_no_held_out_view_entered_the_memory(exam):
    out, rows = exam
    submissions, views = records(out, "admissions"), records(out, "observations")
    assert len(submissions) == 2 * 2000 and len({submission["sha256"] for submission in submissions}) == 2 * 200
    assert len({view["sha256"] for view in views} - {submission["sha256"] for submission in submissions}) == 2 * 48
    assert all(submission["outcome"] != "admitted" for submission in submissions if int(submission["pass"]) > 10)
    assert results(out)["admissions"]["cache_hits"] == 2 * 1800
    assert len(records(out, "evaluations")) == 2 * 48 * len(rows)

    traces = np.load(out / "traces.npz")
    top = np.concatenate([traces[f"{number}/log_prob/learned"][:, :-1].argmax(1) for number in (0, 1)])
    apart = np.abs(np.array(divmod(top, 28)) - divmod(np.array([int(view["true_cell"]) for view in views]), 28))
    assert (apart.sum(0) <= 1).mean() == pytest.approx(rows["learned", 100, True]["success"])


def test_training_on_landscapes_moves_every_weight(tmp_path):
    from vin.modules.aerial.heads import AerialHeads
    from vin.modules.place_weights import load_place_weights

    start = AerialHeads().state_dict()  # the run's seed is that of the tests
    small = ["--batch=4", "--landscapes.studies=1", "--trainer.max_steps=6", "--trainer.validations=0", "--exam=false"]
    assert main(["train", "--config", "places", "--out", str(tmp_path), *small]) == 0
    trained = load_place_weights(AerialHeads(), tmp_path / "places").state_dict()
    assert all((trained[name] != x).any() for name, x in start.items() if x.numel() > 1)
    assert list((tmp_path / "places").glob("events.out.tfevents*"))


def test_training_on_folders_ends_by_examining_the_unused_frames(tmp_path):
    scenes = np.random.default_rng(0).integers(256, size=(20, 8, 16), dtype=np.uint8)
    for name, divisor in (("day", 1), ("dusk", 3)):
        (tmp_path / name).mkdir()
        for number, scene in enumerate(scenes):
            Image.fromarray(scene // divisor).save(tmp_path / name / f"{number}.png")
    folders = ["--images.reference", str(tmp_path / "day"), "--images.query", str(tmp_path / "dusk")]
    assert (
        main(["train", "--config", "places-images", "--out", str(tmp_path), "--trainer.max_steps", "4", *folders]) == 0
    )
    out = tmp_path / "places-images" / "exam"
    assert results(out)["rows"][0] | {"interval": None} == {
        "method": "learned",
        "queries": 8,
        "recall_at_1": 1,
        "interval": None,
    }
    assert json.loads((out / "matches.jsonl").read_text().splitlines()[0])["reference"] == "12.png"

    folders = ["eval", "places", "--reference", folders[1], "--query", folders[3], "--out", str(tmp_path / "memory")]
    assert main([*folders, "--memory", "learned-rgbd"]) == 0
    assert results(tmp_path / "memory")["rows"][0]["recall_at_1"] == 1
    assert main([*folders, "--memory", "learned-laser"]) == 1


@pytest.mark.parametrize("setting", ["share=5", "validation=1", "cell=3", "query=null"])
def test_bad_image_settings_are_named_before_any_training(setting, tmp_path, capsys):
    given = ["--images.reference=day", "--images.query=dusk", f"--images.{setting}"]
    assert main(["train", "--config", "places-images", "--out", str(tmp_path / "out"), *given]) == 1
    assert f"images.{setting.partition('=')[0]}: got" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_the_corridor(recording, tmp_path):
    corridor = recording("vpr_corridor")
    folders = ["--reference", str(corridor / "ref"), "--query", str(corridor / "query")]
    assert main(["eval", "places", *folders, "--tolerance", "2", "--out", str(tmp_path)]) == 0
    recall = {row["method"]: row["recall_at_1"] for row in results(tmp_path)["rows"]}
    assert recall["learned"] >= 0.88 and 0.47 <= recall["pixels"] < 0.6  # documented: 0.90 and 0.48


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--landscapes", "0"], "--landscapes"),
        (["--query", "."], "--reference"),
        (["--tolerance", "2"], "--tolerance"),
        (["--weights", "learned-places-images"], "ImagePlaces"),
    ],
)
def test_bad_options_are_one_line_and_write_nothing(options, named, tmp_path, capsys):
    assert main(["eval", "places", *options, "--out", str(tmp_path / "out")]) == 1
    assert named in capsys.readouterr().err and not (tmp_path / "out").exists()
