"""The tallies, the candidates and the choice among them."""

import math
from dataclasses import replace

import pytest
import torch

from vin.data.worlds import LaserRanges, PictureWalk, YardWalk, floor_plans, fresh_rooms, fresh_yards
from vin.geometry import AngularCamera, PoseTW
from vin.memory import Frames, LearnedMemory, View
from vin.memory.learned.candidates import CELL_CUES, CUES, cell_candidates, tally
from vin.memory.learned.ranges import RangeBlender, Ranges
from vin.memory.learned.state import Committed


def scanner(**settings):
    settings = {"blender_widths": (8,), "decoder_widths": (8,), "trust_poses": True, "chunk": 1} | settings
    return LearnedMemory(0, "none", **settings)


def scans(depth, camera):
    poses = PoseTW.level_camera(torch.zeros(1, len(depth)), torch.zeros(1, len(depth), 2))
    return Frames(torch.zeros(1, len(depth), 0, 1, camera.width), depth[None, :, None], camera, poses)


def test_a_ray_is_tallied_by_where_it_ended():
    beyond = torch.tensor([-9.0, -2.5, 0.0, 2.5, 9.0])
    counts = tally(beyond, torch.zeros(5), torch.ones(5))
    torch.testing.assert_close(counts, torch.eye(5)[:, 1:], atol=0.04, rtol=0)
    assert not tally(beyond, torch.zeros(5), -torch.ones(5)).any()


@torch.no_grad()
def test_a_cell_counts_the_rays_that_pass_it():
    camera, depth = AngularCamera(0.5, 10), torch.tensor([2.0, 2.0, 2.0, 5.0, 5.0])[:, None].expand(-1, 10)
    cells = Committed.of(scanner(erase=False).observe(None, scans(depth, camera)).contents).cells
    counts = cells["tally"][cells.mask & (cells["position"].norm(dim=-1) < 3)].mean(0)
    assert counts[1] == pytest.approx(3 / (1 + 2 / 3), rel=0.1)
    assert counts[3] == pytest.approx(2 / (1 + 5 / 3), rel=0.1)


@pytest.mark.parametrize("fov", [2.0, math.tau])
@torch.no_grad()
def test_every_ray_is_offered_the_wall_that_it_meets(fov):
    camera = AngularCamera(fov, 120)
    state = scanner().observe(None, scans(torch.full((1, 120), 3.0), camera))
    cells, shift = Committed.of(state.contents).cells, torch.tensor([0.1, 0.0, 0.3])
    pose = PoseTW.from_Rt(torch.eye(3), shift)[None, None]
    offered = cell_candidates(cells, cells.mask[:, None], pose, camera, 1)[0, 0, 0, :, :, 0]
    along = pose[0, 0].rotate(camera.unproject(torch.ones(1, 120))[0]) @ shift
    on_the_circle = (along.square() + 9 - shift.square().sum()).sqrt() - along
    assert (offered > 0).any(1).all()
    assert (offered - on_the_circle[:, None])[offered > 0].abs().max() < 0.02
    assert not cell_candidates(cells, torch.zeros_like(cells.mask)[:, None], pose, camera, 1).any()


def test_the_fullest_window_wins_over_the_likeliest_candidate():
    found = Ranges(torch.tensor([1.0, 3.0, 3.02, 3.04]), torch.tensor([0.4, 0.2, 0.2, 0.2]))
    assert found.likeliest() == pytest.approx(3.02, abs=1e-3)


@pytest.mark.parametrize("fov", [2.0, math.tau])
@torch.no_grad()
def test_a_keyframe_offers_the_wall_that_it_saw_and_votes_for_it(fov):
    camera, memory, drawn = AngularCamera(fov, 120), scanner(), {}
    memory.reader.register_forward_pre_hook(lambda _, inputs: drawn.update(inputs[0]))
    state, ahead = memory.observe(None, scans(torch.full((1, 120), 3.0), camera)), torch.tensor([0.2, 0.0, 0.9])
    view = memory.predict(state, PoseTW.from_Rt(torch.eye(3), ahead)[None])
    along = camera.unproject(torch.ones(1, 120))[0] @ ahead
    on_the_circle = (along.square() + 9 - ahead.square().sum()).sqrt() - along
    first, *others = drawn["keyframes"][0, 0, 0].unbind(1)
    torch.testing.assert_close(first[:, 0], on_the_circle, atol=0.02, rtol=0)
    assert not torch.stack(others).any()
    ended, _, passed = first[:, -6:-3].unbind(1)
    assert ended.min() > 1.5 and passed.max() < 0.1
    torch.testing.assert_close(view.depth[0, 0, 0], on_the_circle, atol=0.03, rtol=0)


def test_training_teaches_the_blender_which_cue_to_follow():
    torch.manual_seed(0)
    blender, cells, right = RangeBlender((8,)), torch.zeros(256, 3, 2 + CUES), torch.randint(3, (256,))
    cells[..., 0], cells[..., 1] = 1 + torch.arange(3.0) + 0.5 * torch.rand(256, 3), 0.3
    cells[torch.arange(256), right, CELL_CUES] = 1
    truth, inputs = cells[torch.arange(256), right, 0], []
    drawn = {"cells": cells[None, None, None], "keyframes": cells[None, None, None, :, :0]}
    view = View(torch.zeros(1, 1, 0, 1, 256), torch.full((1, 1, 1, 256), 6.0), torch.zeros(1, 1, 1, 256))
    blender.register_forward_pre_hook(lambda _, given: inputs.append(given))

    def hits():
        return ((blender.blend(view, drawn, False).depth - truth).abs() < 0.1).float().mean()

    assert hits() < 0.6
    optimiser = torch.optim.Adam(blender.parameters(), 0.02)
    for _ in range(40):
        optimiser.zero_grad()
        blender(*inputs[0]).loss(truth[None, None]).backward()
        optimiser.step()
    assert hits() > 0.98


@pytest.mark.parametrize("sensor", ["scans", "depth images", "labels"])
def test_an_untrained_blender_recalls_what_it_was_shown_and_learns(sensor):
    torch.manual_seed(0)
    memory = scanner(chunk=4)
    if sensor == "scans":
        walk = floor_plans(1, 0, LaserRanges(frames=8, beams=90, exact_odometry_share=1), stream="validation")
    elif sensor == "depth images":
        walk = fresh_rooms(1, 0, PictureWalk(frames=8, width=16, height=12), stream="validation")
        walk = replace(walk, appearance=walk.appearance[:, :, :0], kind="none")
    else:
        walk = fresh_yards(1, 0, YardWalk(steps_per_lap=60), stream="validation")[:, :8]
        memory = LearnedMemory(9, "labels", trust_poses=True, decoder_widths=(8,), blender_widths=(8,))
    view = memory(walk.frames(), walk.queries(torch.tensor([[7]]), torch.tensor([[2]]))).view
    truth = walk.depth[:, 2:3]
    error = (view.depth / truth.clamp_min(0.1) - 1).abs()[truth > 0]
    assert (error < 0.03).float().mean() > 0.85
    if sensor == "labels":
        torch.testing.assert_close(view.appearance.sum(2), torch.ones_like(view.depth), atol=1e-3, rtol=0)
        assert (view.appearance.argmax(2) == walk.appearance[:, 2:3].argmax(2)).float().mean() > 0.9
    (error.sum() + view.appearance.square().sum()).backward()
    blender = (memory.reader.ranges or memory.reader.blend).blender
    assert blender.each.weight.grad.any() and memory.reader.retriever.compatibility.log_weight.grad.any()


@pytest.mark.parametrize(("before", "after"), [((), (8,)), ((8,), ())])
@torch.no_grad()
def test_a_state_goes_on_under_weights_with_or_without_a_blender(before, after):
    walk = floor_plans(1, 0, LaserRanges(frames=6, beams=40), stream="validation")
    memory, state = scanner(blender_widths=after), scanner(blender_widths=before).observe(None, walk.frames()[:, :3])
    assert memory.predict(state, PoseTW.identity(1)).depth.isfinite().all()
    cells = memory.observe(state, walk.frames()[:, 3:]).contents["cells"]
    assert ("tally" in cells.columns) == bool(after)
    assert cells.mask.sum() >= state.contents["cells"].mask.sum()
