"""Properties that hold for any weights."""

import copy
import itertools
import math

import pytest
import torch

from vin.data.worlds import LaserRanges, PictureWalk, YardWalk, floor_plans, fresh_rooms, fresh_yards
from vin.errors import InputError
from vin.geometry import AngularCamera, PinholeCamera, PoseTW, rigid
from vin.memory import Frames, LearnedMemory, MemoryState, Queries, RevisitLoss
from vin.memory.learned.spheres import pool, weigh
from vin.modules.table import Table


def strips(**settings):
    parts = {"decoder_widths": (8, 8), "surface_widths": (8,), "momentum": True, "follow_curves": True}
    return LearnedMemory(9, "labels", samples=2, matches=128, **parts, **settings).double().eval()


def pictures(**settings):
    return LearnedMemory(3, "rgb", matches=128, blender_widths=(8, 8), **settings).double().eval()


@pytest.fixture(scope="module")
def yard():
    walk = YardWalk(steps_per_lap=48, noise=4, depth_noise=0.003)
    return fresh_yards(2, 0, walk, stream="validation", dtype=torch.float64)[:, :64]


@pytest.fixture(scope="module")
def room():
    walk = PictureWalk(frames=20, width=20, height=14, noise=2)
    return fresh_rooms(2, 0, walk, stream="validation", dtype=torch.float64)


@pytest.fixture(params=["strips", "pictures", "trusted", "scans", "monocular"])
def case(request, yard, room):
    where = {"stream": "validation", "dtype": torch.float64}
    if request.param == "scans":
        memory = LearnedMemory(0, "none", decoder_widths=(8,), matches=64, chunk=4, blender_widths=(8,)).double().eval()
        return memory, floor_plans(2, 0, LaserRanges(frames=20, beams=48, step=(0.1, 0.2)), **where)
    if request.param == "monocular":
        return pictures(), fresh_rooms(2, 0, PictureWalk(frames=20, width=20, height=14, monocular=True), **where)
    return (strips(), yard) if request.param == "strips" else (pictures(trust_poses=request.param == "trusted"), room)


def ask_everywhere(episode):
    after = torch.arange(episode.length).expand(len(episode.depth), -1)
    return episode.queries(after, (after + 5) % episode.length)


def assert_same_view(first, second):
    for name in ("appearance", "depth", "coverage", "uncertainty", "features"):
        torch.testing.assert_close(getattr(first, name), getattr(second, name), atol=1e-6, rtol=0)


@torch.no_grad()
def test_later_frames_change_no_answer(case):
    memory, episode = case
    frames, queries, now = episode.frames(), ask_everywhere(episode), 13
    changed = copy.deepcopy(frames)
    changed.depth[:, now + 1 :] *= 0.7
    changed.appearance[:, now + 1 :] = changed.appearance[:, now + 1 :].roll(1, 2)
    changed.odom_from_camera.t[:, now + 1 :] += 0.3
    first, second = memory(frames, queries).view, memory(changed, queries).view
    assert_same_view(first.map(lambda x: x[:, : now + 1]), second.map(lambda x: x[:, : now + 1]))
    assert (first.features - second.features)[:, now + 1].abs().max() > 1e-3


@torch.no_grad()
def test_any_split_gives_the_same_answers(case, tmp_path):
    memory, episode = case
    frames, queries = episode.frames(), ask_everywhere(episode)
    whole, state = memory(frames, queries), None
    cuts = [0, 1, 2, 7, 9, 10, 17, episode.length]
    for start, stop in itertools.pairwise(cuts):
        asked = queries[:, start:stop]
        step = memory(frames[:, start:stop], Queries(asked.after - start, asked.current_from_target), state)
        assert_same_view(step.view, whole.view.map(lambda x, part=slice(start, stop): x[:, part]))
        torch.testing.assert_close(step.poses.tensor(), whole.poses[:, start:stop].tensor(), atol=1e-6, rtol=0)
        step.state.save(tmp_path / "state.pt")
        state = MemoryState.load(tmp_path / "state.pt")
        last = memory.predict(state, asked.current_from_target[:, -1])
        assert_same_view(last, step.view.map(lambda x: x[:, -1:]))
    assert state.numbers().tolist() == whole.state.numbers().tolist()


@torch.no_grad()
def test_masked_frames_and_other_items_change_nothing(case):
    memory, episode = case
    frames, queries = copy.deepcopy(episode.frames()), ask_everywhere(episode)
    frames.mask[0, [0, 1, 4, 11, 12, -1]] = False
    hidden = ~frames.mask
    frames.depth[hidden] = frames.appearance[hidden] = frames.odom_from_camera.tensor()[hidden] = torch.nan
    together = memory(frames, queries).view
    for item in range(2):
        kept = frames.mask[item].nonzero()[:, 0]
        asked = Queries(torch.arange(len(kept))[None], queries.current_from_target[item : item + 1, kept])
        alone = memory(frames[item : item + 1, kept], asked).view
        assert_same_view(alone, together.map(lambda x, item=item, kept=kept: x[item : item + 1, kept]))


@torch.no_grad()
def test_a_reset_item_starts_afresh(case):
    memory, episode = case
    frames, motion = episode.frames(), PoseTW.identity(2, dtype=torch.float64)
    state = memory.observe(None, frames[:, :11]).reset([1])
    emptied = memory.predict(state, motion)
    assert emptied.coverage[1].max() == 0
    assert emptied.appearance.isfinite().all() and emptied.depth.isfinite().all()
    resumed = memory.predict(memory.observe(state, frames[:, 11:]), motion)
    assert_same_view(resumed.map(lambda x: x[:1]), memory.predict(memory.observe(None, frames[:1]), motion[:1]))
    assert_same_view(resumed.map(lambda x: x[1:]), memory.predict(memory.observe(None, frames[1:, 11:]), motion[1:]))


@torch.no_grad()
def test_the_odometry_frame_means_nothing(case):
    memory, episode = case
    frames, queries = episode.frames(), ask_everywhere(episode)
    elsewhere = rigid.as_pose(rigid.to_matrix(torch.tensor([0.7, -1.0, 2.5, 500.0, -70.0, 3.0]).double()))
    moved = Frames(frames.appearance, frames.depth, frames.camera, elsewhere @ frames.odom_from_camera)
    here, there = memory(frames, queries), memory(moved, queries)
    assert_same_view(here.view, there.view)
    torch.testing.assert_close((elsewhere @ here.poses).tensor(), there.poses.tensor(), atol=1e-6, rtol=0)


def test_the_look_ahead_loss_reaches_every_head(yard):
    memory = strips(local_radius=4.0, constant_heads=()).train()
    after = torch.arange(30, 56).expand(2, -1)
    step = memory(yard.frames(), yard.queries(after, after + 8))
    RevisitLoss("labels")(step.view, yard.appearance[:, 38:], yard.depth[:, 38:]).total.backward()
    trained = {name: weight.grad for name, weight in memory.named_parameters() if weight.requires_grad}
    assert [name for name, grad in trained.items() if grad is None or not grad.any() or not grad.isfinite().all()] == []


@pytest.mark.parametrize("missing", [0.0, math.nan, math.inf])
def test_frames_without_depth_leave_finite_answers_and_gradients(missing):
    memory, poses = pictures().float().train(), PoseTW.identity(1, 10)
    appearance = torch.rand(1, 10, 3, 6, 8, requires_grad=True)
    frames = Frames(appearance, torch.full((1, 10, 6, 8), missing), PinholeCamera.from_fov(1, 8, 6), poses)
    view = memory(frames, Queries(torch.tensor([[0, 9]]), poses[:, :2])).view
    assert view.coverage.max() == 0
    (view.appearance.sum() + view.depth.sum() + view.uncertainty.sum()).backward()
    assert all(x.grad.isfinite().all() for x in (appearance, *memory.parameters()) if x.grad is not None)


def test_latents_with_finer_depth_come_back_under_autocast():
    memory = LearnedMemory(channels=16, appearance="latent", cell_size=0.05, trust_poses=True)
    ramp = torch.linspace(0, 1, 8) + torch.arange(16.0)[:, None, None] + torch.zeros(6, 8)
    poses, camera = PoseTW.identity(1, 3), PinholeCamera.from_fov(1, 32, 24)
    frames = Frames(ramp.expand(1, 3, 16, 6, 8), torch.full((1, 3, 24, 32), 2.0), camera, poses)
    with torch.autocast("cpu", torch.bfloat16):
        view = memory(frames, Queries(torch.tensor([[2]]), poses[:, :1])).view
    torch.testing.assert_close(view.features[0, 0, :16] / view.coverage[0, 0], ramp, atol=0.06, rtol=0)
    assert view.appearance.shape == (1, 1, 16, 6, 8)


@pytest.mark.parametrize("camera", [AngularCamera(1.0, 8), PinholeCamera.from_fov(1, 8, 5)])
def test_the_blender_and_the_surface_head_take_latents_from_any_camera(camera):
    memory = LearnedMemory(4, "latent", decoder_widths=(8,), surface_widths=(8, 8), blender_widths=(8, 8))
    poses, depth = PoseTW.identity(1, 2), 2 + 0.1 * torch.rand(1, 2, 2 * camera.height - 1, 16)
    frames = Frames(torch.rand(1, 2, 4, camera.height, 8), depth, camera, poses)
    view = memory(frames, Queries(torch.tensor([[1]]), poses[:, :1])).view
    assert view.appearance.shape == (1, 1, 4, camera.height, 8)
    view.appearance.square().sum().backward()
    assert memory.reader.blend.blender.each.weight.grad.any() and memory.surface.net.out.weight.grad.any()


@torch.no_grad()
def test_normals_follow_a_curved_surface():
    angle = torch.linspace(0, 1.5, 41).double()[None]
    poses = PoseTW.level_camera(angle + math.pi, 3 * torch.stack([angle.cos(), angle.sin()], -1))
    camera, bearing = AngularCamera(0.5, 25), 0.02 * (torch.arange(25).double() - 12)
    post = 3 * bearing.cos() - (0.25**2 - (3 * bearing.sin()).square()).sqrt()
    depth = post.where(post.isfinite(), 9 / bearing.cos()).expand(1, 41, 1, 25)

    def normal_error(follow):
        memory = LearnedMemory(0, "none", trust_poses=True, follow_curves=follow).double()
        state = memory.observe(None, Frames(depth[:, :, None][:, :, :0], depth, camera, poses))
        cells = memory.map_points(state)
        return (cells.normal - 4 * cells.points).norm(dim=-1)[cells.points.norm(dim=-1) < 0.3].median()

    assert normal_error(True) < 0.5 * normal_error(False)


def test_pooling_heeds_the_well_seen_cells_of_the_same_surface():
    described, depth = torch.tensor([1.0, 5, 9])[None, :, None].expand(-1, -1, 7), torch.tensor([[2.0, 2, 6]])
    cells = Table({"weight": torch.tensor([[30.0, 10, 64]])}, torch.ones(1, 3, dtype=torch.bool))
    pooled = pool(weigh(described, cells), depth, 2)
    torch.testing.assert_close(pooled[0, :, 0], torch.tensor([1.4, 1.4, 9]))
    torch.testing.assert_close(pooled[..., 5:], described[..., 5:])


@torch.no_grad()
def test_a_full_circle_has_no_seam():
    memory = LearnedMemory(0, "none", decoder_widths=(8, 8), trust_poses=True).double()
    camera, bearing = AngularCamera(math.tau, 64), torch.linspace(0, math.tau, 65).double()[:-1]
    pose = PoseTW.level_camera(torch.zeros(1, 1).double(), torch.zeros(1, 1, 2).double())
    depth = (3 + bearing.sin()).view(1, 1, 1, 64)
    state = memory.observe(None, Frames(depth[:, :, None][:, :, :0], depth, camera, pose))
    turned = PoseTW.level_camera(torch.tensor([[0, math.pi / 2]]).double(), torch.zeros(1, 2, 2).double())
    view = memory.predict(state, pose.inverse() @ turned)
    torch.testing.assert_close(view.features[0, 1], view.features[0, 0].roll(16, -1), atol=1e-6, rtol=0)
    torch.testing.assert_close(view.depth[0, 1], view.depth[0, 0].roll(16, -1), atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"appearance": "grey"},
        {"cell_size": 0},
        {"channels": 0},
        {"constant_heads": ["nose"]},
        {"decoder_widths": [], "appearance": "labels"},
        {"blender_widths": (0,)},
        {"capacity": 0},
        {"views": 1.5},
        {"encoder": "resnet"},
        {"surface_widths": [0]},
    ],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        LearnedMemory(**settings)
