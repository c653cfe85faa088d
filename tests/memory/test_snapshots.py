"""The pictures that the retoucher consults."""

from dataclasses import replace

import pytest
import torch

from vin.geometry import AngularCamera, PinholeCamera, PoseTW
from vin.memory import Frames, LearnedMemory
from vin.memory.learned.offers import make_offers

CAMERA = PinholeCamera.from_fov(1.0, 32, 24)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def keeper(**settings):
    return LearnedMemory(**{"trust_poses": True, "decoder_widths": (8,), "retoucher_widths": (8,)} | settings)


def at(x, y, yaw=0.0):
    x, y, yaw = torch.broadcast_tensors(*(torch.as_tensor(v, dtype=torch.float).view(1, -1) for v in (x, y, yaw)))
    return PoseTW.level_camera(yaw, torch.stack([x, y], -1))


def film(poses, camera=CAMERA):
    """A striped wall at x = 2."""
    rays = poses[:, :, None, None].rotate(camera.unproject(torch.ones(*poses.shape, camera.height, camera.width)))
    depth = (2 - poses.t[..., 0, None, None]) / rays[..., 0]
    _, y, z = (poses.t[:, :, None, None] + rays * depth[..., None]).unbind(-1)
    return Frames(0.5 + 0.3 * torch.stack([(9 * y).sin(), (7 * z).cos(), (5 * y + z).sin()], 2), depth, camera, poses)


def offered(memory, state, target, camera=None):
    """The colours ``[K, 3, H, W]`` that the retoucher is offered, and where."""
    calls = []
    with memory.reader.retoucher.register_forward_pre_hook(lambda _, inputs: calls.append(inputs)):
        memory.predict(state, state.pose[:, None].inverse() @ target, camera)
    appearance, _, _, offers = calls[0]
    return offers[0, :, :3] + appearance, offers[0, :, -1] > 0


@pytest.mark.parametrize("camera", [CAMERA, PinholeCamera.from_fov(0.7, 20, 20)])
def test_offers_show_what_the_view_will(camera):
    memory, target = keeper(chunk=2), at(0.2, 0.33, 0.1)
    state = memory.observe(None, film(at(0, torch.linspace(-1, 2, 13))))
    colours, reached = offered(memory, state, target, camera)
    error = (colours - film(target, camera).appearance[0]).abs().mean(1)
    assert reached.any(0).all() and error[reached].mean() < 0.025


def test_autocast_leaves_the_warp_exact():
    memory, target = keeper(chunk=2), at(0.2, 0.33, 0.1)
    state = memory.observe(None, film(at(0, torch.linspace(-1, 2, 13))))
    reads = []
    with memory.reader.register_forward_pre_hook(lambda _, inputs: reads.append(inputs)):
        memory.predict(state, state.pose[:, None].inverse() @ target)
    (drawn, camera), truth = reads[0], film(target)
    exact = make_offers(drawn, truth.appearance[0], truth.depth, camera)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(make_offers(drawn, truth.appearance[0], truth.depth, camera), exact)
        assert memory.predict(state, target).appearance.isfinite().all()


def test_a_far_snapshot_that_shows_the_view_beats_near_ones_that_look_away():
    frames = film(at([-1.5, 0, 0, 0, 0, 0], [0, -0.7, 0, 0.7, 0, -0.7], 0))
    frames.odom_from_camera = at([-1.5, 0, 0, 0, 0, 0], [0, -0.7, 0, 0.7, 0, -0.7], [0, 1.6, 1.6, 1.6, -1.6, -1.6])
    memory = keeper(chunk=1)
    _, reached = offered(memory, memory.observe(None, frames), at(0, 0))
    assert reached[0].all() and not reached[1:].any()


def test_a_return_renews_the_pictures_and_adds_none():
    memory, frames = keeper(chunk=4), film(at(0, torch.linspace(0, 3, 61)))
    first = memory.observe(None, frames)
    again = memory.observe(first, Frames(1 - frames.appearance, frames.depth, CAMERA, frames.odom_from_camera)[:, 1:])
    before, after = first.contents["snapshots"], again.contents["snapshots"]
    assert before.mask.sum() == after.mask.sum() == 5  # a slow walk leaves them too, 60 cm apart
    torch.testing.assert_close(after["picture"][:, :, :3], 1 - before["picture"][:, :, :3])


def test_snapshots_move_with_their_place():
    memory, target = keeper(chunk=2), at(0.2, 0.33, 0.1)
    state = memory.observe(None, film(at(0, torch.linspace(-1, 2, 13))))
    places = state.contents["places"]
    lifted = places.update(anchor=places["anchor"] + torch.tensor([0, 0, 0, 0.4]))
    above = PoseTW.from_yaw(torch.zeros(1, 1), torch.tensor([[[0, 0, 0.4]]])) @ target
    moved = offered(memory, replace(state, contents={**state.contents, "places": lifted}), above)
    torch.testing.assert_close(moved, offered(memory, state, target), atol=2e-3, rtol=0)


def test_states_pass_between_weights_with_and_without_a_retoucher():
    plain, memory, frames = keeper(retoucher_widths=()), keeper(), film(at(0, torch.linspace(0, 2, 18)))
    state = plain.observe(None, frames[:, :9])
    assert not offered(memory, state, at(0, 0))[1].any()
    state = memory.observe(state, frames[:, 9:])
    assert offered(memory, state, at(0, 1.7))[1].any(0).all()
    assert "snapshots" not in plain.observe(state, frames[:, :2]).contents


def test_either_kind_of_camera_may_film_or_ask():
    memory, row, still = keeper(), AngularCamera(1.0, 16), PoseTW.identity(1)
    state = memory.observe(None, film(at(0, 0)))
    assert memory.predict(state, still, row).appearance.isfinite().all()
    state = memory.observe(None, Frames(torch.rand(1, 1, 3, 1, 16), torch.ones(1, 1, 1, 16), row, at(0, 0)))
    assert "snapshots" not in state.contents and memory.predict(state, still).appearance.isfinite().all()
