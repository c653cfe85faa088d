"""What tracking does with good, drifting and missing odometry, in any scene and however the sensor is mounted."""

import math
import random

import pytest
import torch

from vin.data.drift import add_drift, add_monocular_depth
from vin.data.recordings import open_recording
from vin.data.worlds import PictureWalk, fresh_rooms
from vin.errors import InputError
from vin.geometry import AngularCamera, PinholeCamera, PoseTW, rigid
from vin.memory import Frames, load_memory

UPSIDE_DOWN = (0, 0, math.pi)


def cast(camera, world_from_camera, low, high, reach=40.0, texture=0.05, seed=0):
    """What a camera at ``world_from_camera`` ``[T, 4, 4]`` sees of the inside of a textured box."""
    random, size = torch.Generator().manual_seed(seed), (camera.height, camera.width)
    rays = camera.unproject(torch.ones(size)).reshape(-1, 3) @ world_from_camera[:, :3, :3].mT
    origin, walls = world_from_camera[:, None, :3, 3], torch.tensor(high).where(rays > 0, torch.tensor(low))
    depth = ((walls - origin) / rays).where(rays != 0, math.inf).amin(-1)
    depth = depth.where(depth < reach, 0)
    waves = torch.randn(3, 24, generator=random) * torch.logspace(-0.7, 0.6, 24)
    pattern = ((origin + depth[..., None] * rays) @ waves + 6 * torch.rand(24, generator=random)).sin()
    rgb = (0.5 + texture * pattern @ torch.randn(24, 3, generator=random)).clamp(0, 1).where(depth[..., None] > 0, 0.7)
    appearance = rgb.mT.unflatten(2, size)[None, :, : 3 * (camera.height > 1)]
    return Frames(appearance, depth.unflatten(1, size)[None], camera, world_from_camera[None])


def turned(*turn):
    return rigid.to_matrix(torch.tensor([*turn, 0.0, 0.0, 0.0]))


def open_ground(mount=(0, 0, 0), count=48, **more):
    """A straight walk over flat ground, seen from 1.6 m up."""
    t = torch.arange(float(count))
    poses = PoseTW.level_camera(0.05 * (t / 3).sin(), torch.stack([0.1 * t, 0.1 * (t / 5).sin(), 1.6 + 0 * t], -1))
    camera = PinholeCamera.from_fov(1.2, 64, 48)
    return cast(camera, poses.matrix() @ turned(*mount), [-1e4, -1e4, 0], [1e4] * 3, **more)


def room(mount=(0, 0, 0), count=48, camera=None, **more):
    """Round a room, forty frames to a turn. A camera nods as it goes."""
    camera, turn = camera or PinholeCamera.from_fov(1.2, 48, 36), torch.arange(float(count)) * math.tau / 40
    poses = PoseTW.level_camera(turn, 0.5 * torch.stack([turn.cos(), turn.sin(), 0 * turn], -1)).matrix()
    nods = 0.05 * (camera.height > 1) * (3 * turn).sin()[:, None] * torch.eye(6)[0]
    return cast(camera, rigid.retract(poses, nods) @ turned(*mount), [-3, -2, -1.3], [3, 2, 1.3], **more)


def scanned_room(mount=(0, 0, 0), count=48, **more):
    return room(mount, count, AngularCamera(math.pi, 180), **more)


def corridor(mount=(0, 0, 0), count=48, width=6.0, seed=0):
    """Between two bare walls, by a laser with 1 cm of noise."""
    t = torch.arange(float(count))
    poses = PoseTW.level_camera(0.05 * (t / 3).sin(), torch.stack([0.2 * t, 0 * t], -1)).matrix() @ turned(*mount)
    frames = cast(AngularCamera(math.pi, 180), poses, [-1e4, -width / 2, -1], [1e4, width / 2, 1], reach=50)
    noise = 0.01 * torch.randn(frames.depth.shape, generator=torch.Generator().manual_seed(seed))
    return frames.replace(depth=frames.depth + noise * (frames.depth > 0))


def drifted(frames, turn, shift, seed=0):
    """With odometry whose every step is off by so many radians and metres, on each axis that the sensor can see."""
    true = frames.odom_from_camera.matrix()[0]
    errors = torch.randn(len(true) - 1, 6, generator=torch.Generator().manual_seed(seed))
    errors *= torch.tensor([turn] * 3 + [shift] * 3) * (torch.arange(6) % 2 if frames.camera.height == 1 else 1)
    path = rigid.chain(true[0], rigid.retract(rigid.invert(true[:-1]) @ true[1:], errors))
    return frames.replace(odom_from_camera=rigid.as_rigid(torch.cat([true[:1], path])[None]))


@torch.no_grad()
def track(frames, **settings):
    return load_memory("learned-rgbd" if frames.appearance.shape[2] else "learned-laser", **settings)(frames)


def error(poses, truth):
    """Metres at each frame, of paths that start together; a radian counts as 2 m."""
    ours, true = ((path[:, :1].inverse() @ path).matrix() for path in (poses, truth.odom_from_camera))
    apart = rigid.between(true, ours)[0]
    return apart[:, 3:].norm(dim=1) + 2 * apart[:, :3].norm(dim=1)


@pytest.mark.parametrize(
    "scene",
    [
        lambda: open_ground(),
        lambda: room(UPSIDE_DOWN, camera=PinholeCamera.from_fov(1.2, 32, 24)),
        lambda: room(texture=0),
        lambda: corridor(),
        lambda: corridor(UPSIDE_DOWN, width=2),
    ],
)
def test_exact_poses_are_left_as_they_are(scene):
    truth = scene()
    step = track(truth)
    assert error(step.poses, truth).max() < 1e-3 and step.tracked.min() > 0.9


@pytest.mark.parametrize("seed", range(12))
def test_tracking_is_never_clearly_worse_than_its_odometry(seed):
    draw = random.Random(seed)
    scene = [open_ground, room, scanned_room, corridor][seed % 4]
    is_scan = scene in (scanned_room, corridor)
    mount = (0, draw.uniform(-0.3, 0.3), math.pi * draw.randint(0, 1)) if is_scan else (0, 0, draw.uniform(-3, 3))
    more = {"width": draw.uniform(2, 6)} if scene is corridor else {"texture": draw.choice([0, 0.05])}
    truth = scene(mount, 40, seed=seed, **more)
    frames = drifted(truth, draw.choice([0, 0.002, 0.006]), draw.choice([0.002, 0.01]), seed)
    anywhere = rigid.as_pose(rigid.to_matrix(torch.tensor([draw.uniform(-2, 2) for _ in range(6)])))
    frames = frames.replace(odom_from_camera=anywhere @ frames.odom_from_camera)
    ours, theirs = (
        error(poses, truth).square().mean().sqrt() for poses in (track(frames).poses, frames.odom_from_camera)
    )
    assert ours < 1.1 * theirs + 0.01


@pytest.mark.parametrize(
    ("seed", "roll", "turn", "shift"), [(0, 0, 0.002, 0.01), (1, 1, 0.006, 0.01), (2, -2, 0.006, 0.002)]
)
def test_textured_ground_reduces_drift_at_any_roll(seed, roll, turn, shift):
    truth = open_ground((0, 0, roll), seed=seed)
    frames = drifted(truth, turn, shift, seed)
    ours, theirs = (error(poses, truth).square().mean() for poses in (track(frames).poses, frames.odom_from_camera))
    assert ours < theirs


def test_drift_in_tilt_is_corrected():
    truth = room(count=64)
    tilt = torch.linspace(0, math.radians(10), 64)[:, None] * torch.eye(3)[0]
    poses = truth.odom_from_camera
    frames = truth.replace(odom_from_camera=PoseTW.from_Rt(rigid.exp(tilt) @ poses.R, poses.t))
    assert error(frames.odom_from_camera, truth)[-1] > 0.3
    assert error(track(frames).poses, truth)[-16:].max() < 0.1


def test_drift_that_begins_after_the_trial_is_corrected():
    still = room(count=1)[:, [0] * 100]
    poses, slide = still.odom_from_camera, (0.004 * (torch.arange(100.0) - 40)).relu()[:, None] * torch.eye(3)[1]
    poses = track(still.replace(odom_from_camera=PoseTW.from_Rt(poses.R, poses.t + slide))).poses
    assert slide.max() > 0.2 and error(poses, still)[-1] < 0.08


@pytest.mark.parametrize("seed", range(3))
def test_drift_that_was_out_of_sight_during_the_trial_is_corrected(seed):
    """Along a corridor, until its end comes within the laser's reach."""
    t = torch.arange(100.0)
    poses = PoseTW.level_camera(0 * t, torch.stack([0.1 * t, 0 * t], -1))
    truth = cast(AngularCamera(math.pi, 90), poses.matrix(), [-1e4, -1, -1], [11, 1, 1], reach=7)
    slide = 0.04 * torch.randn(100, 1, generator=torch.Generator().manual_seed(seed)).cumsum(0) * torch.eye(3)[0]
    found = track(truth.replace(odom_from_camera=PoseTW.from_Rt(poses.R, poses.t + slide)[None])).poses
    assert slide[75:, 0].std() > 0.04 and (found.t[0] - poses.t)[75:, 0].std() < 0.01


def test_a_first_frame_with_faulty_depth_does_not_convict_good_poses(recording):
    truth = open_recording(recording("hololens/walk.npz")).read(slice(48)).frames()
    depth = truth.depth.clone()
    depth[:, 0] *= torch.linspace(0.8, 1, depth.shape[-1])
    assert error(track(truth.replace(depth=depth)).poses, truth).max() < 1e-3


def test_poses_that_a_slip_interrupts_are_corrected_once():
    truth = scanned_room(count=60)
    poses = truth.odom_from_camera
    slipped = PoseTW.from_Rt(poses.R, poses.t + 0.2 * (torch.arange(60) >= 30)[:, None] * torch.eye(3)[0])
    errors = error(track(truth.replace(odom_from_camera=slipped)).poses, truth)
    assert errors[:30].max() < 1e-3 and errors[40:].max() < 0.03


@pytest.mark.parametrize(("noise", "moves"), [(0, False), (4, True)])
def test_a_network_s_depth_tells_drift_from_good_poses(noise, moves):
    walk = fresh_rooms(1, 0, PictureWalk(72, 48, 48, monocular=True), stream="validation")
    frames = add_drift(walk, noise).frames()
    assert (error(track(frames).poses, frames).max() > 1e-3) == moves


def test_a_network_s_depth_leaves_a_real_camera_s_good_poses_as_they_are(recording):
    frames = add_monocular_depth(open_recording(recording("rgbd_dataset_freiburg3_cabinet")).read(slice(58))).frames()
    assert error(track(frames).poses, frames).max() < 1e-3


@torch.no_grad()
def test_a_network_s_depth_is_noticed_alike_in_any_split():
    walk = fresh_rooms(1, 0, PictureWalk(24, 48, 48, monocular=True), stream="validation")
    frames, memory = walk.frames().replace(odom_from_camera=None), load_memory("learned-rgbd").double()
    rest = memory(frames[:, 5:], state=memory.observe(memory.observe(None, frames[:, :3]), frames[:, 3:5]))
    torch.testing.assert_close(rest.poses.tensor(), memory(frames).poses[:, 5:].tensor(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("world", "closes"), [(0, True), (2, False)])
@torch.no_grad()
def test_a_network_s_depth_and_a_closure_leave_good_poses_as_they_are(world, closes):
    loop = PictureWalk(90, 48, 48, path="loop", steps_per_lap=70, monocular=True)
    walk = fresh_rooms(1, 0, loop, stream="validation", first=world)
    memory = load_memory("learned-rgbd", local_radius=3.0)
    state = memory.observe(None, walk.frames())
    assert not closes or state.contents["edges"].mask.sum() >= state.contents["places"].mask.sum()
    path = memory.trajectory(state)
    assert (path.pose.t - walk.world_from_camera.take(path.frame.clamp_min(0)).t)[path.mask].abs().max() < 1e-3


@torch.no_grad()
def test_a_walk_that_ends_before_the_verdict_is_kept_at_its_odometry():
    truth = open_ground(count=12)
    memory = load_memory("learned-rgbd")
    path = memory.trajectory(memory.observe(None, truth))
    assert (path.pose.t - truth.odom_from_camera.take(path.frame).t).abs().max() < 1e-4


@pytest.mark.parametrize("mount", [(0, 0, 0), UPSIDE_DOWN])
def test_a_laser_corrects_its_drift_either_way_up(mount):
    truth = scanned_room(mount)
    frames = drifted(truth, 0.01, 0.02)
    assert error(frames.odom_from_camera, truth)[-1] > 0.1
    assert error(track(frames).poses, truth)[16:].max() < 0.04


@pytest.mark.parametrize("name", ["learned-laser", "learned-rgbd"])
@torch.no_grad()
def test_no_odometry_is_needed_and_any_split_agrees(name):
    walk = PictureWalk(frames=24, width=48, height=48)
    truth = scanned_room(count=24) if name == "learned-laser" else fresh_rooms(1, 0, walk, stream="validation").frames()
    frames, memory = truth.replace(odom_from_camera=None), load_memory(name).double()
    whole = memory(frames)
    rest = memory(frames[:, 5:], state=memory.observe(None, frames[:, :5]))
    assert error(whole.poses.to(torch.float32), truth).max() < 0.1 and whole.tracked.min() > 0.5
    torch.testing.assert_close(rest.poses.tensor(), whole.poses[:, 5:].tensor(), atol=1e-5, rtol=0)


def test_one_bad_frame_is_no_kidnap():
    truth = room(count=28, camera=PinholeCamera.from_fov(1.2, 32, 24))
    truth = truth[:, torch.arange(28) // 4]
    is_bad = (torch.arange(28) == 11)[None, :, None, None]
    noise = torch.rand(truth.appearance.shape, generator=torch.Generator().manual_seed(0))
    frames = truth.replace(
        depth=truth.depth.where(~is_bad, 0.3), appearance=noise.where(is_bad[..., None], truth.appearance)
    )
    assert (track(frames).tracked[0] < 0.5).nonzero().flatten().tolist() == [11]


def test_doubt_grows_along_what_the_frames_do_not_hold():
    truth = corridor(count=40)
    step = track(truth.replace(odom_from_camera=None))
    is_off = error(step.poses, truth) > 0.3
    assert is_off.sum() > 20 and step.tracked[0, 0] > 0.9 and step.tracked[0, is_off].median() < 0.5


def test_trusted_poses_need_an_odometry():
    with pytest.raises(InputError, match="odom_from_camera"):
        track(scanned_room(count=2).replace(odom_from_camera=None), trust_poses=True)


@pytest.mark.parametrize("has_odometry", [True, False])
def test_a_jump_to_somewhere_else_is_flagged(has_odometry):
    here, there = room(count=28), open_ground(count=28, seed=1)
    is_here = (torch.arange(28) < 18)[None, :, None, None]
    small = there.replace(camera=here.camera)
    depth, look = (torch.nn.functional.interpolate(x, (36, 48)) for x in (small.depth, small.appearance[0]))
    frames = here.replace(
        depth=here.depth.where(is_here, depth), appearance=here.appearance.where(is_here[..., None], look)
    )
    tracked = track(frames if has_odometry else frames.replace(odom_from_camera=None)).tracked[0]
    assert tracked[:18].min() > 0.5 > tracked[18:].max()


@pytest.mark.parametrize(("noise", "metres"), [(0, 1e-3), (2, 0.03), (None, 0.02)])
def test_a_hand_held_camera(recording, noise, metres):
    episode = open_recording(recording("tum_episodes/fr1_xyz.npz")).read(slice(0, 240, 3))
    frames = add_drift(episode, noise or 0).frames()
    poses = track(frames.replace(odom_from_camera=None) if noise is None else frames).poses
    ours, true = (path.t[0, 32:] - path.t[0, 32:].mean(0) for path in (poses, episode.world_from_camera))
    left, _, right = torch.linalg.svd(ours.T @ true)
    assert (ours @ left @ right - true).square().sum(1).mean().sqrt() < metres


@pytest.mark.parametrize("name", ["hololens/walk.npz", "tum_episodes/fr1_xyz.npz"])
def test_a_tilt_in_the_first_frame_s_depth_is_not_taken_for_a_turn(recording, name):
    truth = open_recording(recording(name)).read(slice(16)).frames()
    depth = truth.depth.clone()
    depth[:, 0] *= torch.linspace(0.8, 1, depth.shape[-1])
    assert error(track(truth.replace(depth=depth, odom_from_camera=None)).poses, truth)[-1] < 0.08
