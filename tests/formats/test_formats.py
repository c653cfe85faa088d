"""Files as released. They are never remade: a new format version gets a new folder, from keep.py."""

import importlib
import shutil
from pathlib import Path

import pytest
import torch

from vin.cli import main
from vin.geometry import PinholeCamera, PoseTW
from vin.memory import Frames, MemoryState, Queries, load_memory, save_memory
from vin.memory.migration.memories import renamed
from vin.memory.migration.runs import upgrade_config

HERE = Path(__file__).parent
KEPT = [path.parent.name for path in sorted(HERE.glob("*/memory.pt"))]
EARLIER_PICTURES = [f"learned-pictures-v{version}" for version in (2, 3, 4)]


def go_on(memory, name, state=None):
    state, rest = state or MemoryState.load(HERE / name / "state.pt"), torch.load(HERE / name / "rest.pt")
    frames = Frames(rest["appearance"], rest["depth"], state.camera, rest["poses"])
    return memory(frames, Queries(rest["after"], rest["motion"]), state), rest


@pytest.mark.parametrize("name", KEPT)
def test_a_released_memory_goes_on_from_its_released_state(name):
    memory = load_memory(HERE / name / "memory.pt")
    step, rest = go_on(memory, name)
    error, off = (step.view.appearance - rest["answers"]).abs(), step.view.depth - rest.get("ranges", step.view.depth)
    if name in EARLIER_PICTURES:  # the calibration is worked out anew, and new frames have their holes swept
        assert error.mean() < 0.1 * rest["answers"].std((3, 4)).mean()
        assert off[:, 0].abs().max() < 1e-3 and (off / step.view.depth).abs().mean() < 0.02
    else:  # a tie between two windows may fall either way
        assert (error[:, 0] < 1e-3).all() and off[:, 0].abs().quantile(0.95) < 1e-3
        # New frames meet a tracker that has to estimate the odometry's noise afresh.
        assert (error < 0.03).all() and off.abs().quantile(0.95) < 0.02


@pytest.mark.parametrize("name", EARLIER_PICTURES)
def test_with_its_own_calibration_an_earlier_decoder_reads_a_state_to_the_digit(name, monkeypatch):
    stored = MemoryState.load(HERE / name / "state.pt").contents
    error, contrast, dimness, response = stored.get("record", torch.zeros(1, 4)).unbind(1)
    fit = 1 / (1 + (error / (0.4 * contrast + 1e-6)) ** 10)
    shares = (response / (dimness + 0.1)).clamp(0, 1), 1 - 1 / (1 + (stored["warp"] / 0.008) ** 4)
    calibration = torch.stack([fit, *((1 - fit) * x for x in shares)], 1)
    monkeypatch.setattr("vin.memory.migration.decoder.calibrate", lambda *_: calibration)
    step, rest = go_on(load_memory(HERE / name / "memory.pt"), name)
    torch.testing.assert_close(step.view.appearance[:, 0], rest["answers"][:, 0], rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", KEPT)
def test_released_files_are_saved_again_with_nothing_lost(name, tmp_path):
    memory, stored = load_memory(HERE / name / "memory.pt"), torch.load(HERE / name / "memory.pt")["weights"]
    save_memory(memory, tmp_path / "memory.pt")
    MemoryState.load(HERE / name / "state.pt").save(tmp_path / "state.pt")
    again = load_memory(tmp_path / "memory.pt")
    view = go_on(again, name, MemoryState.load(tmp_path / "state.pt"))[0].view
    torch.testing.assert_close(vars(view), vars(go_on(memory, name)[0].view), rtol=0, atol=0)
    read = {renamed(key, [""]): x for key, x in stored.items() if key.startswith(("reader.", "writer.", "encoder."))}
    torch.testing.assert_close({key: again.state_dict()[key] for key in read}, read, rtol=0, atol=0)


@pytest.mark.parametrize("name", [path.parent.name for path in sorted(HERE.glob("[ls]*/state.pt"))])
@torch.no_grad()
def test_a_released_state_keeps_every_place_edge_cell_and_picture(name):
    kind, _, _ = name.removeprefix("shipped-").rpartition("-")
    memory = load_memory(f"learned-{kind}" if name.startswith("shipped") else HERE / name / "memory.pt")
    state, rest = MemoryState.load(HERE / name / "state.pt"), torch.load(HERE / name / "rest.pt")
    nothing = Frames(rest["appearance"], rest["depth"], state.camera, rest["poses"])[:, :0]
    old, new = state.contents, memory.observe(state, nothing).contents
    assert all(new[table].mask.sum() == old[table].mask.sum() for table in ("places", "edges", "cells", "pending"))
    assert torch.equal(new["cells"]["features"], old["cells"]["features"])
    if "snapshots" in old:
        pages = [table for key, table in new.items() if key.startswith("keyframes/")]
        kept = [torch.cat([x["picture"], x["picture_depth"][:, :, None]], 2)[x.mask] for x in pages]
        assert torch.equal(torch.cat(kept), old["snapshots"]["picture"][old["snapshots"].mask])


@pytest.mark.parametrize("kind", ["rgbd", "laser", "yard"])
@torch.no_grad()
def test_a_state_of_the_weights_shipped_with_0_4_0_goes_on_under_those_shipped_today(kind):
    step, rest = go_on(load_memory(f"learned-{kind}"), f"shipped-{kind}-v4")
    if kind == "laser":
        now, then = (((x - rest["true_depth"]).abs() > 0.1).float().mean() for x in (step.view.depth, rest["ranges"]))
    else:
        now, then = ((x - rest["true_appearance"]).abs().mean() for x in (step.view.appearance, rest["answers"]))
    assert now < 1.25 * then + 0.01


@torch.no_grad()
def test_the_cells_of_a_state_without_pictures_are_read_under_the_weights_shipped_today():
    state = MemoryState.load(HERE / "shipped-rgbd-v4" / "state.pt")
    contents = dict(state.contents)
    del contents["snapshots"]
    state = MemoryState(**vars(state) | {"contents": contents})
    step, rest = go_on(load_memory("learned-rgbd"), "shipped-rgbd-v4", state)
    truth = rest["true_appearance"]
    error, flat = ((x - truth).abs().mean() for x in (step.view.appearance, truth.mean((3, 4), keepdim=True)))
    assert error < 0.6 * flat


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


@pytest.mark.parametrize(
    ("name", "trained"),
    [
        ("strips", "reader.decoder.net.out.bias"),
        ("pictures", "reader.retoucher.share.bias"),
        ("ranger", "reader.ranger.message.bias"),
    ],
)
def test_a_released_run_of_a_learned_memory_resumes_with_its_optimiser(name, trained, tmp_path):
    def of_the_weight(checkpoint, key):
        optimiser = checkpoint["optimizer_states"][0]
        group = next(group for group in optimiser["param_groups"] if key in group["names"])
        state = optimiser["state"][group["params"][group["names"].index(key)]]
        return checkpoint["weights"][key], group["factor"], state

    shutil.copytree(HERE / f"run-{name}-v4", tmp_path / "run")
    weight, factor, state = of_the_weight(torch.load(tmp_path / "run" / "last.ckpt"), trained)
    for steps in (3, 4):  # the second time, from files of today's
        limit = "--warm_up.ranges.steps" if name == "ranger" else "--trainer.max_steps"
        assert main(["train", "--resume", str(tmp_path / "run"), limit, str(steps)]) == 0
        moved, new_factor, new_state = of_the_weight(torch.load(tmp_path / "run" / "last.ckpt"), renamed(trained, [""]))
        assert new_factor == factor and new_state["step"] == steps
        assert (new_state["exp_avg_sq"] >= 0.99 * state["exp_avg_sq"]).all()
        assert 0 < (moved - weight).abs().max() < 0.01
    assert load_memory(tmp_path / "run", trust_poses=False).trust_poses is False


def test_a_released_runs_rates_follow_the_weights_that_they_meant():
    rates = {"reader.sharpener.*": 2, "tracker.odometry.*": 0, "reader.a*": 3, "encoder.*": 4}
    config = upgrade_config({"memory": {}, "optimizer": {"rates": rates}}, HERE / "run-pictures-v4" / "last.ckpt")
    expected = {"decoder.sharpener.*": 2, "tracker.log_walk": 0, "decoder.adaptation": 3, "encoder.*": 4}
    assert config["optimizer"]["rates"] == expected


def test_an_earlier_memory_of_pictures_fuses_every_frame():
    memory, camera = (
        load_memory(HERE / "learned-pictures-v4" / "memory.pt", trust_poses=True),
        PinholeCamera.from_fov(1, 32, 24),
    )
    colours = torch.tensor([0.0, 0.9, 0.0]).view(1, 3, 1, 1, 1).expand(1, 3, 3, 24, 32)
    state = memory.observe(None, Frames(colours, torch.full((1, 3, 24, 32), 2.0), camera, PoseTW.identity(1, 3)))
    points = memory.map_points(state)
    assert points.appearance[points.mask].median().item() == pytest.approx(0.3, abs=0.05)
