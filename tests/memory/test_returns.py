"""Closures and second visits: what is joined, what is refused, and what the look-ahead loss teaches."""

from dataclasses import replace

import pytest
import torch

from vin.data.worlds import LaserRanges, RoomRanges, YardWalk, floor_plans, fresh_yards, training_rooms
from vin.errors import InputError
from vin.geometry import PoseTW, rigid
from vin.memory import LearnedMemory, MemoryState, load_memory

ELSEWHERE = rigid.as_pose(rigid.to_matrix(torch.tensor([0.7, -1.0, 2.5, 50.0, -70.0, 3.0])))
ROOMS = RoomRanges(
    frames=48,
    width=48,
    height=36,
    fov_degrees=(70, 70),
    laps=(2, 2),
    step=(0.3, 0.3),
    turn_degrees=(30, 30),
    maze_share=0,
    hand_held_share=0,
    exact_odometry_share=1,
    exact_depth_share=1,
    monocular_share=0,
)


def room(number, dtype=torch.float32):
    walk = training_rooms(1, 0, ROOMS, stream="validation", first=number, dtype=dtype)
    return replace(walk, odom_from_camera=walk.world_from_camera)


def anew(walk):
    frames = walk.frames()
    return frames.replace(odom_from_camera=ELSEWHERE.to(frames.depth.dtype) @ frames.odom_from_camera)


def untrained(*arguments, **settings):
    torch.manual_seed(0)
    return LearnedMemory(*arguments, **settings)


def metres_off(step, walk):
    return (step.poses.t - walk.world_from_camera.t).norm(dim=-1)


@pytest.fixture(scope="module")
@torch.no_grad()
def visited():
    memory, walk = untrained(), room(0)
    return memory, walk, memory.observe(None, walk[:, :27].frames())


@pytest.mark.parametrize("has_odometry", [True, False])
@torch.no_grad()
def test_a_saved_state_is_taken_up_from_an_unknown_pose(visited, has_odometry, tmp_path):
    memory, walk, state = visited
    memory.resume(state).save(tmp_path / "state.pt")
    again = walk[:, 34:42]
    frames = anew(again) if has_odometry else again.frames().replace(odom_from_camera=None)
    step = memory(frames, state=MemoryState.load(tmp_path / "state.pt"))
    joined = step.tracked > 0.5
    assert (state.pose.t - again.world_from_camera.t[:, 0]).norm() > 0.5
    assert joined[0, -1] and metres_off(step, again)[joined].max() < 0.1
    before, after = (memory.trajectory(x) for x in (state, step.state))
    assert after.frame[after.frame < 27].tolist() == before.frame[before.mask].tolist()
    torch.testing.assert_close(after.pose.t[after.frame < 27], before.pose.t[before.mask], atol=0.02, rtol=0)


@pytest.mark.parametrize("sensor", ["strips", "scans"])
@torch.no_grad()
def test_rows_are_recognised_by_the_same_means(sensor):
    if sensor == "strips":
        walk, name = fresh_yards(1, 0, YardWalk(steps_per_lap=60), stream="validation"), "learned-yard"
    else:
        walk, name = floor_plans(1, 0, LaserRanges(frames=60, step=(0.2, 0.2)), stream="validation"), "learned-laser"
    memory, walk = load_memory(name), replace(walk, odom_from_camera=walk.world_from_camera)
    again = walk[:, 80:96] if sensor == "strips" else walk[:, 11:35:2]
    first = walk[:, :60] if sensor == "strips" else walk[:, :60:2]
    step = memory(anew(again), state=memory.resume(memory.observe(None, first.frames())))
    assert step.tracked[0, -1] > 0.5 and metres_off(step, again)[0, -1] < 0.05


@torch.no_grad()
def test_another_building_is_not_joined_and_shows_nothing_of_the_first(visited):
    memory, _, state = visited
    frames, tried = anew(room(1)[:, :14]), []
    with memory.closer.verifier.register_forward_hook(lambda *call: tried.append(call[-1])):
        step = memory(frames, state=memory.resume(state))
    assert len(tried) > 2 and torch.cat(tried).max() < 0 and step.tracked.max() < 0.01
    around = rigid.as_pose(rigid.to_matrix(torch.arange(4.0)[None, :, None] * 1.57 * torch.eye(6)[1]))
    ours, alone = (memory.predict(x, around).coverage for x in (step.state, memory.observe(None, frames)))
    assert (ours - alone).abs().mean() < 0.02


@torch.no_grad()
def test_a_room_of_the_same_shape_and_another_look_is_not_joined(visited):
    memory, walk, state = visited
    frames, overlaps = anew(walk[:, 34:42]), []
    repainted = frames.replace(appearance=room(1).appearance[:, :8])
    with memory.closer.verifier.register_forward_pre_hook(lambda _, given: overlaps.append(given[0].overlap)):
        step = memory(repainted, state=memory.resume(state))
    assert overlaps and step.tracked.max() < 0.01


@torch.no_grad()
def test_a_jump_is_noticed_and_mended_unaided(visited):
    memory, walk, state = visited
    again = walk[:, 36:48]
    unmoved = walk.world_from_camera[:, 26:27] @ again.world_from_camera[:, :1].inverse() @ again.world_from_camera
    step = memory(again.frames().replace(odom_from_camera=unmoved), state=state)
    assert step.tracked[0, 0] < 0.5 < step.tracked[0, -1] and metres_off(step, again)[0, -1] < 0.1


@torch.no_grad()
def test_a_second_visit_is_the_same_in_any_split_and_leaves_other_items_alone():
    memory, walk = untrained().double(), room(0, torch.float64)
    both = walk[[0, 0]]
    state = memory.observe(None, both[:, :11].frames())
    going_on, again = both[:, 11:17].frames(), anew(both[:, 27:33])
    is_first = torch.tensor([True, False])
    frames = going_on.replace(
        appearance=again.appearance.where(is_first[:, None, None, None, None], going_on.appearance),
        depth=again.depth.where(is_first[:, None, None, None], going_on.depth),
        odom_from_camera=again.odom_from_camera.where(is_first[:, None], going_on.odom_from_camera),
    )
    whole, parts, split = memory(frames, state=memory.resume(state, [0])), [], memory.resume(state, is_first)
    memory.predict(split, PoseTW.identity(2, dtype=torch.float64))
    for part in (slice(1), slice(1, 3), slice(3, 6)):
        step = memory(frames[:, part], state=split)
        split, parts = step.state, [*parts, step.poses]
    assert whole.tracked[:, -1].min() > 0.5
    torch.testing.assert_close(PoseTW.cat(parts, 1).tensor(), whole.poses.tensor(), atol=1e-6, rtol=0)
    alone = memory(going_on[1:], state=memory.observe(None, walk[:, :11].frames()))
    torch.testing.assert_close(alone.poses.tensor(), whole.poses[1:].tensor(), atol=1e-6, rtol=0)


@torch.no_grad()
def test_a_map_made_at_trusted_poses_can_be_visited_again(visited):
    memory, walk, _ = visited
    trusting = untrained(trust_poses=True)
    state, again = trusting.observe(None, walk[:, :27].frames()), walk[:, 30:48]
    with pytest.raises(InputError, match="trust_poses"):
        trusting.resume(state)
    step = memory(anew(again), state=memory.resume(state))
    assert step.tracked[0, -1] > 0.5 and metres_off(step, again)[0, -1] < 0.1
    path = memory.trajectory(step.state)
    true = PoseTW.cat([walk.world_from_camera[:, :27], again.world_from_camera], 1).take(path.frame)
    assert (path.pose.t - true.t).norm(dim=-1).max() < 0.1
