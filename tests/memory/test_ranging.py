"""The tallies, the candidates and the choice among them."""

import math

import pytest
import torch

from vin.data.worlds import LaserRanges, floor_plans
from vin.geometry import AngularCamera, PoseTW
from vin.memory import Frames, LearnedMemory
from vin.memory.learned.candidates import find_candidates, tally
from vin.memory.learned.committed import Committed
from vin.modules.ranger import CANDIDATE_CUES, CANDIDATES, Ranger, Ranges, range_loss


def scanner(**settings):
    return LearnedMemory(0, "none", decoder_widths=(8,), trust_poses=True, chunk=1, **{"ranger_width": 8} | settings)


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
    cells, shift = Committed.of(state.contents).cells, torch.tensor([0.3, 0.1, 0.0])
    pose = PoseTW.level_camera(torch.zeros(1, 1), shift.view(1, 1, 3))
    offered = find_candidates(cells, cells.mask[:, None], pose, camera, 1)[0, 0, :, :, 0]
    along = pose[0, 0].rotate(camera.unproject(torch.ones(1, 120))[0]) @ shift
    on_the_circle = (along.square() + 9 - shift.square().sum()).sqrt() - along
    assert (offered > 0).any(1).all()
    assert (offered - on_the_circle[:, None])[offered > 0].abs().max() < 0.02
    assert not find_candidates(cells, torch.zeros_like(cells.mask)[:, None], pose, camera, 1).any()


def test_the_fullest_window_wins_over_the_likeliest_candidate():
    found = Ranges(torch.tensor([1.0, 3.0, 3.02, 3.04]), torch.tensor([0.4, 0.2, 0.2, 0.2]))
    assert found.likeliest() == pytest.approx(3.02, abs=1e-3)


def test_training_teaches_the_ranger_which_cue_to_follow():
    torch.manual_seed(0)
    ranger, candidates = Ranger(16), torch.zeros(256, CANDIDATES, 1 + CANDIDATE_CUES)
    candidates[:, :3, 0], right = 1 + torch.arange(3.0) + 0.5 * torch.rand(256, 3), torch.randint(3, (256,))
    candidates[torch.arange(256), right, 5] = 1
    truth, inputs = candidates[torch.arange(256), right, 0], (torch.full((256,), 6.0), torch.zeros(256, 2), candidates)

    def hits():
        return ((ranger(*inputs).likeliest() - truth).abs() < 0.1).float().mean()

    assert hits() < 0.6
    optimiser = torch.optim.Adam(ranger.parameters(), 0.02)
    for _ in range(40):
        optimiser.zero_grad()
        range_loss(ranger(*inputs), truth).backward()
        optimiser.step()
    assert hits() > 0.98


@pytest.mark.parametrize(("before", "after"), [(0, 8), (8, 0)])
@torch.no_grad()
def test_a_state_goes_on_under_weights_with_or_without_a_ranger(before, after):
    walk = floor_plans(1, 0, LaserRanges(frames=6, beams=40), stream="validation")
    memory, state = scanner(ranger_width=after), scanner(ranger_width=before).observe(None, walk.frames()[:, :3])
    assert memory.predict(state, PoseTW.identity(1)).depth.isfinite().all()
    cells = memory.observe(state, walk.frames()[:, 3:]).contents["cells"]
    assert ("tally" in cells.columns) == bool(after)
    assert cells.mask.sum() >= state.contents["cells"].mask.sum()
