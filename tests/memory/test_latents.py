from dataclasses import replace

import pytest
import torch
from torch.nn.functional import avg_pool2d

from vin.data.worlds import PictureWalk, fresh_rooms
from vin.geometry import PinholeCamera, PoseTW
from vin.memory import Frames, LearnedMemory, Queries, load_memory

CAMERA = PinholeCamera.from_fov(1.0, 8, 6)


def along_a_wall(shifts, channels):
    """Latents that sample a pattern finer than their grid, from cameras ``shifts`` latents to the right."""
    generator, step = torch.Generator().manual_seed(0), 2 / CAMERA.intrinsics[0, 0]
    rate, phase = 2.2 * torch.randn(2, channels, 8, 1, 1, generator=generator), torch.rand(channels, 8, 1, 1) * 6.3
    across, down = torch.arange(8.0) + shifts.view(-1, 1, 1, 1, 1), torch.arange(6.0)[:, None]
    latents = (rate[0] * across + rate[1] * down + phase).sin().sum(2)[None] / 2
    poses = PoseTW.from_Rt(torch.eye(3).expand(len(shifts), 3, 3), step * shifts[:, None] * torch.eye(3)[0])[None]
    return Frames(latents, torch.full((1, len(shifts), 24, 32), 2.0), CAMERA, poses)


def unexplained(memory, frames):
    """Of the last frame, from those before it."""
    poses, truth = frames.odom_from_camera, frames.appearance[:, -1:]
    view = memory.predict(memory.observe(None, frames[:, :-1]), poses[:, -2].inverse() @ poses[:, -1])
    return float((view.appearance - truth).square().mean() / truth.var())


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("channels", [4, 1024])
@torch.no_grad()
def test_untrained_it_resolves_what_a_warp_cannot(channels):
    frames = along_a_wall(torch.tensor([-2.55, -1.9, -1.3, -0.6, 0.55, 1.15, 1.8, 0.0]), channels)
    memory = LearnedMemory(channels, "latent", trust_poses=True)
    assert unexplained(memory, frames) < min(0.5 * unexplained(load_memory("warp"), frames), 0.1)


@pytest.mark.parametrize("unit", [1e-3, 1e3])
@torch.no_grad()
def test_the_latents_unit_does_not_matter(unit):
    frames = along_a_wall(torch.tensor([-1.3, -0.6, 0.55, 0.0]), 4)
    memory, scaled = LearnedMemory(4, "latent", trust_poses=True), frames.replace(appearance=unit * frames.appearance)
    assert unexplained(memory, scaled) == pytest.approx(unexplained(memory, frames), rel=0.05)


@torch.no_grad()
def test_with_trusted_poses_the_state_does_not_grow_with_the_depth_and_colour():
    frames, memory = along_a_wall(0.2 * torch.arange(12.0), 4), LearnedMemory(4, "latent", trust_poses=True)
    sizes = [
        memory.observe(
            None, frames.replace(depth=torch.full((1, 12, *size), 2.0), colour=torch.full((1, 12, 3, *size), 0.5))
        ).numbers()
        for size in ((12, 16), (96, 128))
    ]
    assert sizes[0] == sizes[1]


def test_gradients_reach_the_stored_latents_their_poses_and_the_blender():
    frames, memory = along_a_wall(torch.tensor([-1.3, -0.6, 0.55]), 4), LearnedMemory(4, "latent", trust_poses=True)
    latents, motion = frames.appearance.requires_grad_(), PoseTW.identity(1, 1).tensor().clone().requires_grad_()
    view = memory(frames, Queries(torch.tensor([[2]]), PoseTW(motion))).view
    (view.appearance.square().sum() + view.uncertainty.sum()).backward()
    assert latents.grad.flatten(2).any(2).all()
    for gradient in (motion.grad, *(x.grad for x in memory.reader.blend.parameters())):
        assert gradient.isfinite().all() and gradient.any()


@torch.no_grad()
def test_the_shipped_tracker_serves_latents_by_their_colour():
    walk = fresh_rooms(1, 0, PictureWalk(40, 64, 64, noise=8), stream="validation")
    latents = torch.einsum("cd,btdhw->btchw", 4 * torch.randn(64, 3), avg_pool2d(walk.appearance[0], 4)[None])
    shipped = load_memory("learned-rgbd")
    memory = shipped.for_latents(64)
    for ours, theirs in ((memory.tracker, shipped.tracker), (memory.reader.retriever, shipped.reader.retriever)):
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())

    poses = memory(replace(walk, kind="latent", appearance=latents, colour=walk.appearance).frames()).poses
    error, drift = ((x.t - walk.world_from_camera.t)[0, -1].norm() for x in (poses, walk.odom_from_camera))
    assert error < drift / 4
