"""Keyframes, their retrieval and their blend, in a textured room with exact poses. Nothing here is trained."""

import pytest
import torch
from torch import nn

from vin.geometry import PinholeCamera, PoseTW
from vin.memory import Frames, LearnedMemory, MemoryState, Queries, load_memory, save_memory
from vin.memory.learned.grids import resize_depth
from vin.memory.learned.light import Light
from vin.memory.learned.planes import planes
from vin.modules.surface import estimate_surface

CAMERA = PinholeCamera.from_fov(1.1, 40, 30)


def poses_at(heading, sideways=None):
    sideways = torch.zeros_like(heading) if sideways is None else sideways
    return PoseTW.level_camera(heading[None], torch.stack([torch.zeros_like(sideways), sideways], -1)[None])


def film(poses, camera=CAMERA, poster=None):
    """The inside of a box of 4 m. A red ``poster`` hangs so many metres in front of the camera at the origin."""
    rays = poses[:, :, None, None].rotate(camera.unproject(torch.ones(camera.height, camera.width)))
    origin = poses.t[:, :, None, None]
    depth = ((2 * rays.sign() - origin) / rays).nan_to_num(1e9, 1e9, 1e9).abs().amin(-1)
    waves = 2.5 * torch.randn(3, 3, 4, generator=torch.Generator().manual_seed(0))
    colour = 0.5 + 0.1 * ((origin + depth[..., None] * rays) @ waves.flatten(1)).sin().unflatten(-1, (3, 4)).sum(-1)
    if poster:
        along = (poster - origin[..., 0]) / rays[..., 0]
        hit = ((origin + along[..., None] * rays)[..., 1:].abs().amax(-1) < 0.25 * poster) & (along > 0)
        depth, colour = along.where(hit, depth), torch.tensor([1.0, 0, 0]).where(hit[..., None], colour)
    return Frames(colour.movedim(-1, 2), depth, camera, poses)


def memory_of(**settings):
    torch.manual_seed(0)
    return LearnedMemory(**{"trust_poses": True, "blender_widths": (8,)} | settings).eval()


def psnr(answer, truth):
    return float(-10 * (answer - truth).square().mean().log10())


@pytest.fixture(scope="module")
def turn():
    poses, memory = poses_at(0.15 * torch.arange(30.0), 0.01 * torch.arange(30.0)), memory_of()
    with torch.no_grad():
        return memory, poses, memory.observe(None, film(poses))


@torch.no_grad()
def test_a_view_between_two_old_frames_is_sharp(turn):
    memory, poses, state = turn
    target = poses_at(torch.tensor([0.52]), torch.tensor([0.2]))
    assert psnr(memory.predict(state, poses[:, -1:].inverse() @ target).appearance, film(target).appearance) > 36


@pytest.mark.parametrize("frame", [0, 11, 28])
@torch.no_grad()
def test_a_frame_is_its_own_best_context(turn, frame):
    memory, poses, state = turn
    context = memory.retrieve(state, poses[:, -1].inverse() @ poses[:, frame], k=3)
    assert context.frame[0, 0, 0] == frame and len(set(context.frame.flatten().tolist())) == 3
    assert (context.log_prob.diff() <= 0).all() and context.log_prob.exp().sum() <= 1 + 1e-6
    expected = poses[:, frame, None].inverse() @ poses.take(context.frame[:, 0])
    torch.testing.assert_close(context.target_from_frame[:, 0].tensor(), expected.tensor(), atol=1e-4, rtol=0)
    error = (context.warped - film(poses[:, frame, None]).appearance).abs().amax(3)
    assert error[0, 0, 0].max() < 1e-3 and error[context.visible > 0.9].mean() < 0.01


def test_the_plane_of_a_pixel_is_its_wall_except_at_the_corner():
    pose = poses_at(torch.tensor([0.6]))
    frame = film(pose)
    depth = frame.depth
    in_room = pose[:, :, None, None].rotate(planes(1 / depth, frame.camera).movedim(2, -1))
    walls = pose[:, :, None, None].transform(CAMERA.unproject(depth)).abs().gt(1.999) / 2
    assert (in_room.abs() - walls).abs().amax(-1).lt(1e-3).float().mean() > 0.9


@torch.no_grad()
def test_the_one_frame_that_shows_a_sliver_is_retrieved_before_more_of_the_rest():
    poses, memory = poses_at(torch.cat([torch.tensor([-0.95]), 0.2 + 0.02 * torch.arange(12.0)])), memory_of()
    context = memory.retrieve(memory.observe(None, film(poses)), poses[:, -1].inverse() @ poses_at(torch.zeros(1)), k=3)
    assert 0 in context.frame


@pytest.mark.parametrize("size", [(13, 9), (40, 30), (203, 150)])
@torch.no_grad()
def test_any_output_size_is_covered_without_gaps(turn, size):
    memory, poses, state = turn
    target, camera = poses_at(torch.tensor([1.0]), torch.tensor([0.15])), CAMERA.resized(*size)
    motion = poses[:, -1:].inverse() @ target
    view, context = memory.predict(state, motion, camera), memory.retrieve(state, motion, 4, camera)
    assert view.coverage.min() > 0.9 and context.visible.sum(2).min() > 0.9
    assert context.warped.shape == (1, 1, 4, 3, *size[::-1])
    assert psnr(view.appearance, film(target, camera).appearance) > 28


@torch.no_grad()
def test_context_is_causal_and_padded():
    poses, memory = poses_at(0.02 * torch.arange(12.0)), memory_of()
    after = torch.tensor([[0, 2, 9]])
    step = memory(film(poses), Queries(after, poses.take(after).inverse() @ poses[:, -1:], context=4))
    assert step.context.frame[0, 0].tolist() == [0, -1, -1, -1] and step.context.visible[0, 0, 1:].max() == 0
    assert sorted(step.context.frame[0, 1].tolist()) == [-1, 0, 1, 2] and step.context.frame[0, 2, 0] == 9


def test_gradients_reach_the_stored_frames():
    poses, memory = poses_at(0.2 * torch.arange(18.0)), memory_of()
    frames = film(poses)
    frames.appearance.requires_grad_()
    step = memory(frames, Queries(torch.tensor([[17]]), poses[:, -1:].inverse() @ poses[:, 3:4], context=1))
    for answer in (step.view.appearance, step.context.warped):
        (gradient,) = torch.autograd.grad(answer.sum(), frames.appearance, retain_graph=True)
        assert gradient[0, 3].sum() == pytest.approx(answer.numel(), rel=0.05)


@torch.no_grad()
def test_a_full_memory_drops_the_most_redundant_keyframes():
    heading = torch.cat([0.03 * torch.arange(40.0), 1.2 + 0.4 * torch.arange(1.0, 10)])
    memory = memory_of(capacity=14)
    state = memory.observe(None, film(poses_at(heading)))
    path = memory.trajectory(state)
    assert state.contents["keyframes"].mask.sum() == 14 and state.contents["keyframes"].rows == 16
    assert heading[path.frame[path.mask]].diff().max() < 0.45
    torch.testing.assert_close(path.pose.tensor(), poses_at(heading).take(path.frame).tensor(), atol=1e-5, rtol=0)


@torch.no_grad()
def test_standing_still_and_further_laps_add_little():
    memory, steps = memory_of(), torch.arange(410.0)
    assert memory.observe(None, film(poses_at(torch.zeros(33)))).contents["keyframes"].mask.sum() == 1
    frames = film(poses_at(steps * 2 * torch.pi / 41, 0.01 * (steps / 17).sin()), CAMERA.resized(20, 15))
    two = memory.observe(None, frames[:, :83])
    assert memory.observe(two, frames[:, 83:]).numbers() <= 1.25 * two.numbers()


@pytest.mark.parametrize(
    ("before", "after"), [(1.0, None), (None, 1.0), (None, 1.999)], ids=["gone", "come", "painted"]
)
@torch.no_grad()
def test_keyframes_give_way_when_the_world_changes(before, after):
    first, second = poses_at(0.01 * torch.arange(9.0)), poses_at(0.01 * torch.arange(16.0), torch.full((16,), 0.12))

    def error(**settings):
        memory = memory_of(**settings)
        state = memory.observe(memory.observe(None, film(first, poster=before)), film(second, poster=after))
        view = memory.predict(state, second[:, -1].inverse() @ first[:, 4])
        return (view.appearance - film(first[:, 4:5], poster=after).appearance)[..., 11:19, 16:24].abs().mean()

    assert error() < 0.05 and error(erase=False) > 0.2


@pytest.mark.parametrize("channels", [4, 300])
@torch.no_grad()
def test_latents_come_back_from_a_state_smaller_than_they_are(channels):
    poses = poses_at(0.02 * torch.arange(121.0), 0.002 * torch.arange(121.0))
    coarse, mix = film(poses, CAMERA.resized(16, 12)).appearance - 0.5, 10 * torch.randn(channels, 3)
    frames = film(poses).replace(appearance=torch.einsum("cd,btdhw->btchw", mix, coarse))
    memory = memory_of(channels=channels, appearance="latent")
    state = memory.observe(None, frames)
    view = memory.predict(state, poses[:, -1].inverse() @ poses[:, 45])
    assert (view.appearance - frames.appearance[:, 45:46]).square().mean() < 0.05 * frames.appearance.var()
    assert state.numbers() < frames.appearance.numel() + frames.depth.numel()


def test_own_modules_are_trained_saved_and_loaded(tmp_path):
    def parts():
        return {"encoder": nn.Conv2d(3, 5, 4, stride=4), "decoder": nn.Conv2d(3 + 5 + 3, 3, 1)}

    poses, memory = poses_at(0.1 * torch.arange(10.0)), memory_of(features=5, **parts())
    queries = Queries(torch.tensor([[9]]), poses[:, -1:].inverse() @ poses[:, 2:3])
    step = memory(film(poses), queries)
    step.view.appearance.square().sum().backward()
    assert memory.encoder.weight.grad.any() and memory.decoder.weight.grad.any()
    save_memory(memory, tmp_path / "memory.pt")
    step.state.save(tmp_path / "state.pt")
    again = load_memory(tmp_path / "memory.pt", **parts())
    view = again.predict(MemoryState.load(tmp_path / "state.pt"), queries.current_from_target)
    torch.testing.assert_close(view.appearance, step.view.appearance)


@pytest.mark.parametrize("part", ["encoder", "decoder"])
def test_a_module_that_breaks_its_contract_is_named(part):
    memory = memory_of(**{part: nn.Identity()})
    with pytest.raises(ValueError, match=f"what the {part} gave"):
        memory(film(poses_at(torch.zeros(1))), Queries(torch.tensor([[0]]), PoseTW.identity(1, 1)))


def test_the_look_ahead_loss_reaches_the_poses_through_the_directional_history():
    memory, poses = memory_of().train(), poses_at(0.1 * torch.arange(6.0), 0.2 * torch.arange(6.0))
    given, reached = PoseTW(poses.tensor().clone().requires_grad_()), []
    memory.reader.retriever.history.register_forward_hook(
        lambda _, __, features: features.values.register_hook(reached.append) and None
    )
    state, target = memory.observe(None, film(poses).replace(odom_from_camera=given)), poses_at(torch.tensor([0.25]))
    view = memory.predict(state, poses[:, -1:].inverse() @ target)
    (view.appearance - film(target).appearance).square().mean().backward()
    assert reached[0].any() and given.tensor().grad.isfinite().all()
    assert all(x.grad.any() for x in memory.reader.retriever.parameters())


def lit(poses, lamp, exposure=None):
    frames = film(poses)
    facing = -estimate_surface(frames.depth, frames.depth_camera).normal[..., 2]
    gain = torch.zeros(poses.shape) if exposure is None else exposure
    return frames.replace(
        appearance=frames.appearance * (lamp * (facing - 1) + gain[..., None, None]).exp()[:, :, None]
    )


@pytest.mark.parametrize("lamp", [0.0, 0.8])
@torch.no_grad()
def test_a_headlamp_is_told_from_a_changing_exposure_and_made_up_for(lamp):
    memory, poses = memory_of(), poses_at(0.25 * torch.arange(50.0), 0.01 * torch.arange(50.0))
    exposure = -0.1 * (1 + (0.7 * torch.arange(50.0)[None]).sin())
    light = Light.of(memory.observe(None, lit(poses, lamp, exposure)).contents["light"])
    assert float(light.lamp) == pytest.approx(lamp, abs=0.1) and float(light.flicker) > 0.03

    poses, target = poses_at(torch.arange(25.0) * 0.8), poses_at(torch.tensor([0.35]))
    state = memory.observe(None, lit(poses, lamp))
    view = memory.predict(state, poses[:, -1:].inverse() @ target)
    assert psnr(view.appearance, lit(target, lamp).appearance) > 35


def test_a_steep_plane_keeps_its_depth_on_a_coarser_grid_up_to_the_border():
    def floor(height, width):
        down, across = ((torch.arange(size) + 0.5) / size for size in (height, width))
        return 1 / (0.02 + down[:, None] + 0.3 * across)

    torch.testing.assert_close(resize_depth(floor(16, 24), (8, 12)), floor(8, 12))
