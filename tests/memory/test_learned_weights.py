"""What the shipped weights do, on small validation worlds."""

from dataclasses import replace

import pytest
import torch

from vin.data.worlds import (
    LaserRanges,
    RoomRanges,
    YardWalk,
    floor_plans,
    fresh_yards,
    training_rooms,
)
from vin.exams.revisit import PictureTask, YardTask, evaluate, examine_yard
from vin.geometry import PinholeCamera, PoseTW, yaw_pose
from vin.memory import Frames, load_memory


def task(**walk):
    return YardTask.fresh(worlds=3, seed=1, walk=YardWalk(**{"steps_per_lap": 96} | walk), split="validation")


def level(poses):
    """Of upright cameras, the heading and position."""
    return torch.cat([poses.R[..., 1, 2:].atan2(poses.R[..., 0, 2:]), poses.t], -1)


def pose_error(poses, episode):
    return yaw_pose.between(level(episode.world_from_camera), level(poses))[..., 1:].norm(dim=-1)


def test_the_yard_is_remembered_and_not_guessed():
    memory, exact = load_memory("learned-yard"), task()
    assert examine_yard(memory, exact).score > 0.98
    assert examine_yard(memory, exact, emptied=True).score < 0.1
    assert examine_yard(type(memory)(**memory.settings), exact).score < 0.1


def test_many_laps_cost_nothing():
    memory, walk = load_memory("learned-yard", trust_poses=True, chunk=12), YardWalk(laps=10, depth_noise=0.01)
    assert examine_yard(memory, YardTask.fresh(worlds=3, seed=1, walk=walk, split="validation")).score > 0.98


def test_drift_is_tracked_away():
    drifting = task(noise=8)
    assert examine_yard(load_memory("learned-yard"), drifting).score > 0.97
    assert examine_yard(load_memory("learned-yard", trust_poses=True), drifting).score < 0.6


def test_rays_erase_a_ghost():
    pushed = task(scene="push", laps=3, noise=1)
    assert examine_yard(load_memory("learned-yard"), pushed).score > 0.95
    assert examine_yard(load_memory("learned-yard", erase=False), pushed).score < 0.9


@torch.no_grad()
def test_a_kidnapped_agent_finds_itself_again():
    episode = fresh_yards(4, 1, YardWalk(scene="kidnap", steps_per_lap=96, noise=1), stream="validation")
    error = pose_error(load_memory("learned-yard")(episode.frames()).poses, episode)
    assert error[:, 96].median() > 1
    assert error[:, -1].max() < 0.05


@torch.no_grad()
def test_the_state_stops_growing():
    memory = load_memory("learned-yard")
    frames = fresh_yards(
        2, 1, YardWalk(laps=6, steps_per_lap=72, noise=4, depth_noise=0.01), stream="validation"
    ).frames()
    early = memory.observe(None, frames[:, :144])
    late = memory.observe(early, frames[:, 144:])
    assert early.contents["cells"].numbers().max() <= 20_000
    assert (late.numbers() <= 1.25 * early.numbers()).all()
    assert (late.contents["cells"].numbers() <= 1.1 * early.contents["cells"].numbers()).all()


@torch.no_grad()
def test_scans_correct_wheel_odometry():
    ranges = LaserRanges(frames=150, step=(0.4, 0.5), noise=(2, 2), exact_odometry_share=0)
    episode = floor_plans(2, 1, ranges, stream="validation")
    truth = episode.world_from_camera[:, :1].inverse() @ episode.world_from_camera
    ours, odometry = (
        ((poses[:, :1].inverse() @ poses).t - truth.t).norm(dim=-1).mean()
        for poses in (load_memory("learned-laser")(episode.frames()).poses, episode.odom_from_camera)
    )
    assert ours < odometry / 5


def office(**ranges):
    return floor_plans(2, 1, LaserRanges(frames=60, step=(0.12, 0.12), people=(0, 0), **ranges), stream="validation")


@pytest.mark.parametrize("slip", ["reversed", "skid"])
@torch.no_grad()
def test_a_slip_of_the_wheels_is_tracked_through(slip):
    episode = office(exact_odometry_share=1)
    path = level(episode.world_from_camera)
    steps = yaw_pose.between(path[:, :-1], path[:, 1:])
    steps[..., 0] += 0.01  # wheels drift before they slip
    if slip == "reversed":
        steps[:, 30:38, 1:] *= -1
    else:
        steps[:, 33, 0] += 0.35
    reported = yaw_pose.compose(path[:, :1], yaw_pose.chain(steps))
    slipped = replace(episode, odom_from_camera=PoseTW.level_camera(reported[..., 0], reported[..., 1:]))
    assert pose_error(slipped.odom_from_camera, episode)[:, -1].min() > 0.3
    memory = load_memory("learned-laser")
    assert pose_error(memory(slipped.frames()).poses, episode)[:, -1].max() < 0.1


@torch.no_grad()
def test_poses_that_only_jitter_are_left_as_they_are():
    episode = office(exact_odometry_share=1, pose_error=(0.01, 0.01))

    poses = load_memory("learned-laser")(episode.frames()).poses
    assert (poses.tensor() - episode.odom_from_camera.tensor()).abs().max() < 1e-4


def test_the_surface_head_earns_its_place_on_noisy_depth():
    noisy, memory = task(depth_noise=0.01, noise=4), load_memory("learned-yard")
    with_head = examine_yard(memory, noisy).score
    memory.surface = None
    assert with_head > examine_yard(memory, noisy).score + 0.02


@torch.no_grad()
def test_momentum_steadies_the_poses_of_a_smooth_walk():
    walk = fresh_yards(2, 1, YardWalk(noise=4, depth_noise=0.01), stream="validation")[:, :150]

    def roughness(**settings):
        paths = level(load_memory("learned-yard", **settings)(walk.frames()).poses), level(walk.world_from_camera)
        found, true = (yaw_pose.between(path[:, 60:-1], path[:, 61:]) for path in paths)
        return (found - true).norm(dim=-1).mean()

    assert roughness() < 0.5 * roughness(momentum=False)


@torch.no_grad()
def test_momentum_gives_way_to_a_sudden_turn():
    walk = fresh_yards(2, 1, YardWalk(noise=4), stream="validation")
    there_and_back = walk[:, torch.cat([torch.arange(90), torch.arange(88, 60, -1)])]
    assert pose_error(load_memory("learned-yard")(there_and_back.frames()).poses, there_and_back)[:, 24:].max() < 0.01


@torch.no_grad()
def test_the_blender_earns_its_place_among_chairs():
    ranges = LaserRanges(frames=120, step=(0.3, 0.3), chairs=(12, 12), pose_error=(0.02, 0.02), exact_odometry_share=1)
    walk, after = floor_plans(2, 1, ranges, stream="validation"), torch.arange(70, 110, 4).expand(2, -1)
    memory, truth = load_memory("learned-laser", trust_poses=True), walk.depth[:, after[0] + 10]

    def hits():
        error = memory(walk.frames(), walk.queries(after, after + 10)).view.depth - truth
        return (error.abs() < (0.02 * truth).clamp_min(0.1))[truth > 0].float().mean()

    blended, memory.reader.ranges = hits(), None
    assert blended > hits() + 0.01


@torch.no_grad()
def test_the_match_head_earns_its_place_among_chairs():
    ranges = LaserRanges(frames=60, step=(0.2, 0.2), chairs=(12, 12), noise=(2, 2), exact_odometry_share=0)
    walk, memory = floor_plans(3, 1, ranges, stream="validation"), load_memory("learned-laser")

    def error():
        paths = level(memory(walk.frames()).poses), level(walk.world_from_camera)
        found, true = (yaw_pose.between(path[:, 24:-10], path[:, 34:]) for path in paths)
        return (found - true)[..., 1:].norm(dim=-1).median()

    with_head, memory.tracker.matcher.information.learned = error(), False
    assert with_head < 0.8 * error()


@torch.no_grad()
def test_colour_holds_a_slide_along_a_bare_wall():
    camera, count = PinholeCamera.from_fov(1.2, 48, 36), 50
    along = torch.stack([torch.zeros(count), 0.03 * torch.arange(count)], -1)[None]
    truth = PoseTW.level_camera(torch.zeros(1, count), along)
    depth = torch.full((1, count, 36, 48), 1.5)
    _, y, z = truth[:, :, None, None].transform(camera.unproject(depth)).unbind(-1)
    wall = (0.5 + 0.2 * (9 * y).sin() + 0.2 * (7 * z).sin())[:, :, None].expand(-1, -1, 3, -1, -1)
    frames = Frames(wall, depth, camera, PoseTW.level_camera(torch.zeros(1, count), 1.15 * along))

    def error(frames):
        memory = load_memory("learned-rgbd")
        return (memory.trajectory(memory(frames).state).pose.t[0, -1] - truth.t[0, -1]).norm()

    assert error(frames.replace(appearance=torch.full_like(wall, 0.5))) > 0.2
    assert error(frames) < 0.02


def test_pictures_beat_the_mean_colour_and_from_a_hand_held_camera_the_untrained_blender():
    ranges = RoomRanges(
        frames=80, width=48, height=36, hand_held_share=1, exact_odometry_share=1, monocular_share=0, step=(0.15, 0.2)
    )
    questions = PictureTask(training_rooms(3, 1, ranges, stream="validation"))
    memory = load_memory("learned-rgbd", trust_poses=True)
    trained, untrained, mean_colour = (
        evaluate(one, questions)[0].score for one in (memory, type(memory)(**memory.settings), load_memory("none"))
    )
    assert trained > untrained + 0.2
    assert untrained > mean_colour + 3


@pytest.mark.parametrize("name", ["learned-yard", "map-aligned", "learned-laser", "learned-rgbd"])
def test_shipped_memories_track(name):
    assert not load_memory(name).trust_poses
