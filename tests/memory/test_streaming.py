"""One frame a call."""

import copy
from dataclasses import replace

import pytest
import torch

from vin.data.worlds import PictureWalk, YardWalk, fresh_rooms, fresh_yards
from vin.geometry import PoseTW
from vin.memory import LearnedMemory, MemoryState, load_memory


@pytest.fixture
def memory():
    return load_memory("learned-yard").double()


@pytest.fixture(scope="module")
def frames():
    walk = YardWalk(steps_per_lap=120, noise=4, depth_noise=0.005)
    return fresh_yards(2, 0, walk, stream="validation", dtype=torch.float64)[:, :16].frames()


def stream(memory, frames):
    states = [None]
    with torch.no_grad():
        for time in range(frames.mask.shape[1]):
            states.append(memory.observe(states[-1], frames[:, time : time + 1]))
    return states[1:]


@pytest.mark.parametrize("missing", [[], [0, 1, 4, 9, 15]])
@torch.no_grad()
def test_every_state_is_that_of_one_long_call(memory, frames, missing):
    frames = copy.deepcopy(frames)
    frames.mask[0, missing] = False
    ahead = PoseTW.identity(2, dtype=torch.float64)
    for time, state in enumerate(stream(memory, frames)):
        whole = memory(frames[:, : time + 1]).state
        torch.testing.assert_close(state.pose.tensor(), whole.pose.tensor(), atol=1e-6, rtol=0)
        torch.testing.assert_close(*(vars(memory.predict(x, ahead)) for x in (state, whole)), atol=1e-5, rtol=0)


def test_each_frame_is_matched_with_the_map_once(memory, frames):
    matched = []
    memory.tracker.matcher.register_forward_hook(lambda _, inputs, __: matched.append(inputs[2].mask.shape[1]))
    state = stream(memory, frames[:1])[-1]
    memory.predict(state, PoseTW.identity(1, dtype=torch.float64))
    assert matched == [1] * 16


def test_hooks_and_subclasses_see_every_call(memory, frames):
    calls = []

    class Counting(LearnedMemory):
        def run(self, frames, queries, state):
            calls.append(None)
            return super().run(frames, queries, state)

    memory.register_forward_hook(lambda *_: calls.append(None))
    for watched in (memory, Counting(**memory.settings).double()):
        stream(watched, frames[:, :3])
    assert len(calls) == 6


def test_it_is_a_state_like_any_other(memory, frames, tmp_path):
    def saved(state):
        state.save(tmp_path / "state.pt")
        return MemoryState.load(tmp_path / "state.pt")

    expected = memory(frames[:, :4]).state.pose.tensor().detach()
    copies = saved, copy.deepcopy, replace, lambda x: copy.deepcopy(replace(x))
    for change in (*copies, MemoryState.detach, lambda x: x.to("cpu"), lambda x: x.reset([])):
        torch.testing.assert_close(change(stream(memory, frames[:, :4])[-1]).pose.tensor(), expected, atol=1e-6, rtol=0)

    view = memory.predict(stream(memory, frames[:, :4])[-1], PoseTW.identity(2, dtype=torch.float64))
    view.depth.sum().backward()
    assert memory.reader.fused.decoder.net.out.weight.grad.any()


@pytest.mark.parametrize("has_depth", [True, False])
@torch.no_grad()
def test_a_long_call_is_worked_through_in_parts_with_the_same_answers(monkeypatch, has_depth):
    walk = fresh_rooms(2, 0, PictureWalk(60, 24, 24), stream="validation", dtype=torch.float64)[:, :12]
    after = torch.arange(2, 9).expand(2, -1)
    inputs = walk.frames() if has_depth else walk.frames().replace(depth=None), walk.queries(after, after + 1)
    memory, views = load_memory("learned-rgbd", trust_poses=True).double(), []
    memory.reader.blend.register_forward_hook(lambda _, __, blended: views.append(len(blended[0])))
    whole = memory(*inputs).view
    monkeypatch.setattr("vin.memory.learned.grids._PIXELS_AT_ONCE", 3 * 2 * 24 * 24)
    torch.testing.assert_close(vars(memory(*inputs).view), vars(whole))
    assert views == [14, 6, 6, 2]
