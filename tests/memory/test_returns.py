"""Closures and second visits: what is joined, what is refused, and what the look-ahead loss teaches."""

from dataclasses import replace

import pytest
import torch

from vin.data.worlds import LaserRanges, RoomRanges, YardWalk, floor_plans, fresh_yards, training_rooms
from vin.errors import InputError
from vin.geometry import PoseTW, rigid
from vin.memory import LearnedMemory, MemoryState, Queries, RevisitLoss, load_memory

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


@torch.no_grad()
def test_other_weights_describe_the_keyframes_afresh(visited):
    memory, walk, state = visited
    torch.manual_seed(1)
    other, descriptors = LearnedMemory(), state.contents["descriptors"]
    assert torch.equal(memory.resume(state).contents["descriptors"]["descriptors"], descriptors["descriptors"])
    ours, own = other.resume(state).contents["descriptors"], other.observe(None, walk[:, :3].frames())
    torch.testing.assert_close(ours["descriptors"][:, 0], own.contents["descriptors"]["descriptors"][:, 0])
    assert (ours["descriptors"] - descriptors["descriptors"])[ours.mask].norm(dim=2).min() > 0.1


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


@pytest.mark.parametrize(("logit", "is_joined"), [(1.0, True), (-1.0, False)])
@torch.no_grad()
def test_two_likely_commits_that_agree_make_a_join(visited, logit, is_joined):
    memory, walk, state = visited
    with memory.closer.verifier.register_forward_hook(lambda *call: call[-1].clamp_max(logit)):
        step = memory(anew(walk[:, 34:46]), state=memory.resume(state))
    assert step.tracked[0, 0] < 0.5 and (step.tracked[0, -1] > 0.5) == is_joined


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


def look_ahead_loss(memory, walk, frames, after, state=None, first=0):
    after = torch.tensor([after])
    target = (after + 5) % walk.length
    queries = walk.queries(after, target)
    view = memory(frames, Queries(after - first, queries.current_from_target), state).view
    return RevisitLoss(walk.kind)(view, walk.appearance[:, target[0]], walk.depth[:, target[0]]).total


def drifting(walk):
    poses = walk.world_from_camera.matrix()
    steps = rigid.retract(rigid.invert(poses[:, :-1]) @ poses[:, 1:], poses.new_tensor([0, 0.01, 0, 0.02, 0, 0.03]))
    path = torch.cat([poses[:, :1], rigid.chain(poses[:, 0], steps)], 1)
    return walk.frames().replace(odom_from_camera=rigid.as_rigid(path))


def test_the_look_ahead_loss_alone_reaches_every_parameter_and_passes_through_the_gauge():
    ranges = replace(ROOMS, frames=72, width=32, height=24, laps=(1.2, 1.2), step=(0.4, 0.4), maze_share=1)
    memory, walk, through = untrained().train(), training_rooms(1, 0, ranges, stream="validation", first=1), []

    def watch(_, __, gauge):
        gauge.translation.register_hook(through.append)

    with memory.closer.gauge.register_forward_hook(watch):
        look_ahead_loss(memory, walk, drifting(walk), [20, 62, 66, 71]).backward()
    gradients = {name: x.grad for name, x in memory.named_parameters() if x.requires_grad}
    assert any(name.startswith("closer.compatibility.heads") for name in gradients)
    assert [name for name, x in gradients.items() if x is None or not x.any() or not x.isfinite().all()] == []
    assert any(x is not None and x.any() for x in through)


def slopes(loss, weights):
    """Along one random direction, by autograd and by a central difference."""
    direction, step, values = [torch.randn_like(x) for x in weights], 1e-4, []
    analytic = sum((x * y).sum() for x, y in zip(torch.autograd.grad(loss(), weights), direction, strict=True))
    with torch.no_grad():
        for move in (step, -2 * step, step):
            for weight, along in zip(weights, direction, strict=True):
                weight += move * along
            values += [loss()] if len(values) < 2 else []
    return float(analytic), float(values[0] - values[1]) / (2 * step)


def test_a_finite_difference_agrees_through_a_tracked_walk_with_a_closure():
    memory = untrained(9, "labels", decoder_widths=(8, 8), matches=128).double()
    walk = YardWalk(steps_per_lap=48, noise=4, depth_noise=0.003)
    walk, closed = fresh_yards(1, 0, walk, stream="validation", dtype=torch.float64)[:, :60], []
    frames = walk.frames()
    with torch.no_grad(), memory.closer.register_forward_hook(lambda *call: closed.append(call[-1][0] is not None)):
        states = [memory.observe(None, frames[:, :36])]
        while not any(closed):
            states.append(memory.observe(states[-1], frames[:, 35 + len(states) : 36 + len(states)]))
    last = 34 + len(states)
    # No frame before the first closure depends on these weights, so the state of an earlier one stands for them.
    first, state = last - 2, states[-4]
    ending, closer = frames[:, first : last + 1], memory.closer

    weights = [*closer.verifier.parameters(), closer.edge.constant]
    analytic, numeric = slopes(lambda: memory(ending, None, state).poses.tensor().sum(), weights)
    assert abs(analytic) > 1e-7 and analytic == pytest.approx(numeric, rel=1e-3)
    # The write and the read hold their correspondences' weights fixed, so the loss agrees less closely.
    analytic, numeric = slopes(lambda: look_ahead_loss(memory, walk, ending, [last], state, first), weights)
    assert abs(analytic) > 1e-7 and analytic == pytest.approx(numeric, rel=0.1)
