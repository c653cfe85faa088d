import importlib
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from vin.data.worlds import PictureWalk, fresh_rooms

pytest.importorskip("diffusers")

LAP = 30
NAMES = ["no memory", "field of view", "cloud", "vin"]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    names = "__main__", "model", "rivals", "training"
    return SimpleNamespace(**{x.strip("_"): importlib.import_module(f"examples.world_model.{x}") for x in names})


@pytest.fixture(scope="module")
def walks():
    return fresh_rooms(2, 0, PictureWalk(LAP + 4, 16, 16), stream="validation")


def memories_of(example, name):
    return example.model.vin_memories("learned-rgbd", 16) if name == "vin" else example.rivals.rival_memories()[name]


def test_a_short_run_scores_and_animates_every_memory(example, tmp_path):
    tiny = "--size 16 --lap 50 --frames 16 --walks 1 --walk_frames 3 --steps 3 --width 4 --worlds 2 --no_lpips"
    example.main.main([*tiny.split(), "--split", "validation", "--device", "cpu", "--out", str(tmp_path)])
    rows = {(row["noise"], row["memory"]): row for row in json.loads((tmp_path / "results.json").read_text())["rows"]}
    assert list(rows) == [(noise, name) for noise in (0, 4) for name in NAMES]
    for noise in (0, 4):
        ours, none = rows[noise, "vin"], rows[noise, "no memory"]
        assert ours["psnr_last"] > none["psnr_last"] + 3
        assert sum(none["psnr_less_vin_interval"]) / 2 == pytest.approx(none["psnr"] - ours["psnr"], abs=1e-3)
    assert Image.open(tmp_path / "rollouts.gif").n_frames > 1


@pytest.mark.parametrize("name", NAMES)
def test_each_memory_shows_the_next_frame_and_is_given_the_generated_ones(example, walks, name):
    model, given = example.model, []
    grey = model.to_image(torch.full((2, 3, 16, 16), 0.5), walks.depth[:, LAP])

    def roll_out(generate):
        actions = example.training.actions_after(walks, LAP)[:, :2]
        return model.roll_out(memories_of(example, name), walks.frames()[:, :LAP], actions, generate)

    views = roll_out(lambda condition: given.append(condition) or condition[:, 0, :4])
    error, of_standing_still = (
        (x - walks.appearance[:, LAP]).abs() for x in (views[:, 0], walks.appearance[:, LAP - 1])
    )
    assert error.mean() < of_standing_still.mean()
    roll_out(lambda condition: given.append(condition) or grey)
    assert torch.equal(given[0], given[2]) and not torch.equal(given[1], given[3])


def test_training_shows_the_generator_no_real_frame_after_the_lap(example, walks):
    def given(walks):
        torch.manual_seed(0)
        examples = example.training.examples_of(example.model.Generator(4), memories_of(example, "cloud"), walks, LAP)
        return torch.stack([condition for _, condition in examples])

    def dimmed(first):
        gain = torch.where(torch.arange(walks.length) < first, 1, 0.5)[:, None, None]
        images = {name: getattr(walks, name) * gain for name in ("depth", "sensed_depth")}
        return replace(walks, appearance=walks.appearance * gain[..., None], **images)

    assert torch.equal(given(dimmed(LAP)), given(walks))
    assert not torch.equal(given(dimmed(LAP - 1)), given(walks))


def test_the_generator_learns_what_its_memory_gets_wrong(example):
    torch.manual_seed(0)
    generator, images = example.model.Generator(4), torch.randn(4, 4, 8, 8)
    given = torch.zeros(4, 1 + example.model.CONTEXT, 9, 8, 8)
    given[:, :, :4] = images[:, None] - 0.3
    optimizer, before = torch.optim.Adam(generator.parameters(), 0.03), (generator.sample(given) - images).abs().mean()
    for _ in range(30):
        optimizer.zero_grad()
        generator.loss(images, given).backward()
        optimizer.step()
    assert (generator.sample(given) - images).abs().mean() < before / 2


def test_a_size_that_the_network_cannot_take_is_refused(example, tmp_path, capsys):
    with pytest.raises(SystemExit):
        example.main.main(["--size", "20", "--out", str(tmp_path)])
    assert "--size: got 20; it needs at least 16, and a multiple of 8" in capsys.readouterr().err
