import pytest
import torch

from vin.errors import InputError
from vin.geometry import AngularCamera, PinholeCamera, PoseTW
from vin.memory import Frames, MemoryState, Queries, RevisitLoss, load_memory, save_memory
from vin.memory.time_indexed import GruMemory, KeyframeAttention, WindowedTransformer

SMALL = {"features": 8, "width": 16, "layers": 1, "decoder_widths": (4, 8), "patch": 4}
OWN = {GruMemory: {"hidden": 64}, WindowedTransformer: {"window": 3}, KeyframeAttention: {"retrieved": 2, "every": 2}}
each_rival = pytest.mark.parametrize("kind", OWN)


def build(kind, **settings):
    torch.manual_seed(0)
    return kind(**SMALL | OWN[kind] | settings)


def walk(length=7, channels=3, camera=None, dtype=torch.float64):
    torch.manual_seed(1)
    camera = camera or PinholeCamera.from_fov(1.2, 14, 9)
    size = camera.height, camera.width
    poses = PoseTW.level_camera(0.3 * torch.randn(2, length), 0.2 * torch.randn(2, length, 3)).to(dtype)
    depth = (2 + torch.rand(2, length, *size, dtype=dtype)) * (torch.rand(2, length, *size) > 0.1)
    frames = Frames(torch.rand(2, length, channels, *size, dtype=dtype), depth, camera.to(dtype), poses)
    return frames, Queries(torch.arange(length).expand(2, -1), poses.inverse() @ poses[:, :1])


def changed(frames, **parts):
    return frames.replace(**parts)


@each_rival
def test_one_call_equals_frame_by_frame_and_so_is_causal(kind):
    memory, (frames, queries), state = build(kind).double(), walk(), None
    whole = memory(frames, queries)
    for time in range(7):
        state = memory.observe(state, frames[:, time : time + 1])
        view = memory.predict(state, queries.current_from_target[:, time])
        torch.testing.assert_close(view.appearance[:, 0], whole.view.appearance[:, time])
        torch.testing.assert_close(view.depth[:, 0], whole.view.depth[:, time])
    assert torch.equal(state.numbers(), whole.state.numbers())


@each_rival
def test_masked_frames_are_skipped_and_other_items_are_untouched(kind):
    memory, (frames, queries) = build(kind).double(), walk()
    mask = torch.ones(2, 7, dtype=torch.bool)
    mask[0, [0, 3, 6]] = False
    spoilt = changed(frames, appearance=frames.appearance.where(mask[..., None, None, None], torch.nan), mask=mask)
    motion = queries.current_from_target[:, :2]
    together = memory.predict(memory.observe(None, spoilt), motion).appearance
    for item in range(2):
        alone = memory.observe(None, frames[item : item + 1][:, mask[item]])
        torch.testing.assert_close(memory.predict(alone, motion[item : item + 1]).appearance[0], together[item])


@each_rival
def test_the_odometry_origin_means_nothing(kind):
    memory, (frames, queries) = build(kind).double(), walk()
    elsewhere = PoseTW.from_yaw(torch.tensor(2.0).double(), torch.tensor([500.0, -80.0, 3.0]).double())
    moved = changed(frames, odom_from_camera=elsewhere @ frames.odom_from_camera)
    torch.testing.assert_close(memory(moved, queries).view.appearance, memory(frames, queries).view.appearance)


@each_rival
def test_a_reset_item_starts_afresh_and_a_saved_memory_goes_on(kind, tmp_path):
    memory, (frames, queries) = build(kind), walk(dtype=torch.float32)
    memory.observe(None, frames[:, 3:]).reset([0]).save(tmp_path / "state.pt")
    save_memory(memory, tmp_path / "memory.pt")
    state, loaded = MemoryState.load(tmp_path / "state.pt"), load_memory(tmp_path / "memory.pt")
    assert loaded.predict(state, queries.current_from_target).appearance.isfinite().all()
    again, fresh = loaded(frames, queries, state).view.appearance, memory(frames, queries).view.appearance
    torch.testing.assert_close(again[0], fresh[0])
    assert not torch.equal(again[1], fresh[1])


@each_rival
@pytest.mark.parametrize(
    ("appearance", "channels", "camera"),
    [
        ("rgb", 3, PinholeCamera.from_fov(1.2, 90, 70)),
        ("latent", 5, PinholeCamera.from_fov(1.2, 7, 5)),
        ("labels", 4, AngularCamera(1.1, 30)),
        ("none", 0, AngularCamera(3.0, 45)),
    ],
)
def test_every_parameter_gets_a_gradient_from_any_sensor_under_autocast(kind, appearance, channels, camera):
    memory = build(kind, channels=channels, appearance=appearance, side=16)
    frames, queries = walk(3, channels, camera, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        view = memory(frames, queries).view
    RevisitLoss(appearance)(view, frames.appearance, frames.depth).total.backward()
    assert view.appearance.shape == frames.appearance.shape and view.depth.dtype == torch.float32
    assert [name for name, x in memory.named_parameters() if not (x.grad.isfinite().all() and x.grad.any())] == []


@each_rival
def test_it_learns_to_recall_a_colour_that_the_latest_frame_lacks(kind):
    memory = build(kind)
    frames, queries = walk(3, camera=PinholeCamera.from_fov(1.2, 4, 4), dtype=torch.float32)
    frames, queries = frames[[0] * 16], queries[[0] * 16][:, 2:]
    optimizer = torch.optim.Adam(memory.parameters(), 0.01)
    for _ in range(60):
        colour = torch.rand(16, 1, 3, 1, 1).expand(-1, -1, -1, 4, 4)
        shown = torch.cat([colour, colour, torch.full_like(colour, 0.5)], 1)
        error = (memory(changed(frames, appearance=shown), queries).view.appearance - colour).square().mean()
        optimizer.zero_grad()
        error.backward()
        optimizer.step()
    assert error < colour.var() / 4


def frames_used(memory, frames, current_from_target):
    frames.appearance.requires_grad_()
    memory.predict(memory.observe(None, frames), current_from_target).appearance.sum().backward()
    return frames.appearance.grad[0].flatten(1).any(1).nonzero()[:, 0].tolist()


def test_the_transformer_uses_its_window_and_no_more():
    frames, queries = walk()
    assert frames_used(build(WindowedTransformer).double(), frames, queries.current_from_target[:, -1]) == [4, 5, 6]


def test_keyframes_are_retrieved_to_cover_the_view_however_old():
    headings = torch.tensor([[3.0, 0.5, 0.55, -0.55, 2.0, 2.5, 3.0]])
    poses, camera = PoseTW.level_camera(headings, torch.zeros(3)), PinholeCamera.from_fov(1.2, 64, 16)
    frames = Frames(torch.rand(1, 7, 3, 16, 64), torch.full((1, 7, 16, 64), 2.0), camera, poses)
    ahead = poses[:, -1].inverse() @ PoseTW.level_camera(torch.zeros(1), torch.zeros(3))
    # Frames 1 and 2 overlap the view most, but they show the same half of it.
    assert frames_used(build(KeyframeAttention, every=1), frames, ahead) in ([1, 3], [2, 3])


@each_rival
def test_bad_settings_are_named(kind):
    with pytest.raises(InputError, match="patch: got 0"):
        build(kind, patch=0)
    with pytest.raises(ValueError, match="got 2 channels"):
        build(kind)(walk(channels=2)[0])
