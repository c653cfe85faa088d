import pytest
import torch
from torch.nn.functional import avg_pool2d

from vin.errors import InputError
from vin.geometry import AngularCamera, PinholeCamera, PoseTW, rigid
from vin.memory import Frames, LearnedMemory, MemoryState, Queries

CAMERA = PinholeCamera.from_fov(1.2, 48, 36)


def path(times, speed=0.06, turn=0.04):
    """Sideways and a little up, while turning."""
    times = torch.as_tensor(times).float()[:, None]
    position = torch.tensor([-0.5, 0, 0.4]) + speed * times * torch.tensor([1, -0.2, 0.1])
    return PoseTW.from_Rt(rigid.exp(turn * times * torch.tensor([0, 1.0, 0])), position)


def scaled(poses, factor):
    return PoseTW.from_Rt(poses.R, poses.t * factor)


def psnr(first, second):
    return -10 * (first - second).square().mean().log10()


def close(found, true):
    return (found / true - 1).abs() < 0.1


@pytest.fixture
def memory():
    with torch.no_grad():
        yield LearnedMemory().eval()


@pytest.fixture
def video(papered_room):
    return lambda poses: Frames(papered_room(CAMERA, poses)[0][None], None, CAMERA, poses[None])


def test_it_finds_depth_and_recalls_views_between_frames(memory, video, papered_room):
    poses, between = path(range(19)), path([0.5, 6.5, 17.5])
    step = memory(video(poses))
    torch.testing.assert_close(step.poses.tensor()[0], poses.tensor())
    torch.testing.assert_close(memory.trajectory(step.state).pose.tensor()[0], poses.tensor())
    found = memory.depths(step.state)
    assert found.frame.tolist() == [list(range(17))]
    sure = found.confidence[0] >= 0.5
    assert sure.float().mean() > 0.6
    assert close(found.depth[0], papered_room(CAMERA, poses[:17])[1])[sure].float().mean() > 0.95

    view = memory.predict(step.state, (poses[-1:].inverse() @ between)[None])
    pictures, depth = papered_room(CAMERA, between)
    assert psnr(view.appearance[0], pictures) > 30
    assert close(view.depth[0], depth).float().mean() > 0.85
    cloud = memory.map_points(step.state)
    on_wall = close((cloud.points[cloud.mask].abs() / torch.tensor([2, 1.5, 2.5])).amax(1), 1)
    assert on_wall.float().mean() > 0.85


def test_two_frames_are_enough(memory, video, papered_room):
    poses, target = path([0, 4]), path([2])
    view = memory.predict(memory.observe(None, video(poses)), (poses[-1:].inverse() @ target)[None])
    assert close(view.depth[0], papered_room(CAMERA, target)[1]).float().mean() > 0.7


@pytest.mark.parametrize("factor", [0.01, 100])
def test_the_unit_of_the_poses_changes_no_picture(memory, video, factor):
    poses, after = path(range(11), speed=0.02), torch.tensor([[0, 3, 9, 10]])
    frames, motion = video(poses), (poses[after[0]].inverse() @ path([1, 2.5, 4.5, 12]))[None]
    plain = memory(frames, Queries(after, motion, context=1))
    other = memory(
        frames.replace(odom_from_camera=scaled(poses, factor)[None]), Queries(after, scaled(motion, factor), context=1)
    )
    assert psnr(plain.view.appearance, other.view.appearance) > 55
    assert (other.view.depth[:, 2:] / plain.view.depth[:, 2:] / factor - 1).abs().median() < 1e-3
    true = motion.inverse() @ poses[after].inverse() @ poses[other.context.frame[..., 0]]
    torch.testing.assert_close(other.context.target_from_frame.t[:, :, 0] / factor, true.t, atol=1e-4, rtol=0)


@pytest.mark.parametrize("jitter", [0, 1e-3])
def test_a_camera_that_only_turns_gives_a_panorama(memory, video, papered_room, jitter):
    poses, between = path(range(18), 0, 0.2), path([0.5, 7.5, 16.5], 0, 0.2)
    given = PoseTW.from_Rt(poses.R, poses.t + jitter * torch.randn(18, 3))
    state = memory.observe(None, video(poses).replace(odom_from_camera=given[None]))
    view = memory.predict(state, (poses[-1:].inverse() @ between)[None])
    assert psnr(view.appearance[0], papered_room(CAMERA, between)[0]) > 32
    assert memory.depths(state).confidence.max() == 0 and view.coverage.max() < 0.01


def test_frames_from_before_the_first_parallax_are_kept_where_they_were_taken(memory, video):
    poses = path(range(9), turn=0)
    frames = video(poses)
    frames.appearance[:, :4] = 0.5
    state = memory.observe(None, frames[:, :5])
    assert state.contents["scale"] == 0
    state = memory.observe(state, frames[:, 5:])
    assert state.contents["scale"] > 0
    torch.testing.assert_close(memory.trajectory(state).pose.tensor()[0], poses.tensor())


def test_answers_are_causal_and_the_same_however_calls_and_batches_are_split(memory, video, tmp_path):
    poses = PoseTW.stack([path(range(12), 0.1, 0.1), scaled(path(range(12), -0.02, 0.01), 7)])
    pictures = torch.cat([video(poses[0]).appearance, video(scaled(poses[1], 1 / 7)).appearance])
    mask = torch.ones(2, 12, dtype=torch.bool)
    mask[1, [0, 5, 6]] = False
    frames = Frames(pictures.where(mask[..., None, None, None], torch.nan), None, CAMERA, poses, mask)
    after, motion = torch.tensor([3, 7, 8, 11]), (poses[:, :1].inverse() @ poses[:, 2:3])
    whole = memory(frames, Queries(after.expand(2, -1), motion.expand(2, 4))).view
    for item in range(2):
        state = None
        for time in range(12):
            if mask[item, time]:
                state = memory.observe(state, frames[item : item + 1, time : time + 1])
            if time in after:
                state.save(tmp_path / "state.pt")
                state = MemoryState.load(tmp_path / "state.pt")
                view, slot = memory.predict(state, motion[item : item + 1]), after.tolist().index(time)
                assert psnr(view.appearance[0, 0], whole.appearance[item, slot]) > 60
                assert (view.depth[0, 0] / whole.depth[item, slot] - 1).abs().median() < 1e-4


def test_a_reset_item_finds_its_unit_again(memory, video):
    poses = path(range(5))
    frames = video(poses)
    state = memory.observe(None, frames)
    again = memory.observe(state.reset(), frames.replace(odom_from_camera=scaled(poses, 50)[None]))
    assert (memory.depths(again).depth / memory.depths(state).depth).median() == pytest.approx(50, rel=1e-3)


@pytest.mark.parametrize("with_colour", [False, True])
def test_latents_get_depth_too(papered_room, with_colour):
    poses = path(range(9), 0.1)
    colour, depth = papered_room(CAMERA.resized(96, 72), poses)
    latents = (avg_pool2d(colour, 4).movedim(1, -1) @ torch.randn(3, 4)).movedim(-1, 1)
    memory = LearnedMemory(4, "latent")
    frames = Frames(latents[None], None, CAMERA, poses[None], colour=colour[None] if with_colour else None)
    with torch.no_grad():
        found = memory.depths(memory.observe(None, frames))
    assert close(found.depth[0], avg_pool2d(depth, 4)).float().mean() > 0.7


def test_the_loss_reaches_the_weights(video):
    memory, poses = LearnedMemory(), path(range(4))
    view = memory(video(poses), Queries(torch.tensor([[0, 3]]), (poses[:1].inverse() @ poses[:2])[None])).view
    view.appearance.square().mean().backward()
    gradients = [x.grad for x in memory.parameters() if x.grad is not None]
    assert all(x.isfinite().all() for x in gradients) and any(x.any() for x in gradients)


def test_it_says_where_depth_cannot_be_left_out_or_added(memory, video):
    frames = video(path(range(2)))
    with pytest.raises(InputError, match="began without it"):
        memory.observe(memory.observe(None, frames), frames.replace(depth=torch.ones(1, 2, 36, 48)))
    with pytest.raises(InputError, match="PinholeCamera"):
        memory.observe(None, Frames(torch.rand(1, 2, 3, 1, 64), None, AngularCamera(1, 64), frames.odom_from_camera))


def test_what_lies_beyond_a_sensors_range_is_swept(video, papered_room):
    memory, poses = LearnedMemory(trust_poses=True), path(range(17), 0.08, 0.01)
    poses = PoseTW.from_Rt(poses.R, poses.t - torch.tensor([0, 0, 2.0]))
    depth = papered_room(CAMERA, poses)[1]
    frames = video(poses).replace(depth=(depth * (depth < 3))[None])
    with torch.no_grad():
        view = memory.predict(memory.observe(None, frames), (poses[-1:].inverse() @ poses[12:13])[None])
    assert close(view.depth[0, 0], depth[12])[depth[12] > 3].float().mean() > 0.8
