import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from vin.geometry import PinholeCamera, PoseTW
from vin.memory import Context, Frames, Memory, Queries, Table, View


class Ledger(Memory):
    """Its answers show what it was given: the sum of the frames, the target's x, and the focal length."""

    def __init__(self, gain=1.0, **notes):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(gain, dtype=torch.float64))

    def write(self, contents, frame):
        new = Table({"image": self.gain * frame.appearance}, torch.ones_like(frame.mask))
        return {"log": contents["log"].append(new) if contents else new, "count": contents.get("count", 0) + new.mask}

    def read(self, contents, odom_from_target, camera):
        log, ones = contents["log"], torch.ones(*odom_from_target.shape, 1, 2)
        total = (log["image"] * log.mask[..., None, None, None]).sum(1, keepdim=True)
        depth, focal = odom_from_target.t[..., :1, None] * ones, camera.intrinsics[..., :1, :1] * ones
        return View(total * ones[:, :, None], depth, uncertainty=focal)

    def auxiliary_losses(self, contents):
        return {"frames": contents["count"].sum()}


def walk(mask=None, batch=2, length=5):
    """Frames whose masked entries are all NaN."""
    mask = torch.ones(batch, length, dtype=torch.bool) if mask is None else mask
    spoil = torch.zeros(mask.shape, dtype=torch.float64).masked_fill(~mask, torch.nan)
    images = torch.rand(*mask.shape, 3, 1, 2) + spoil[..., None, None, None]
    focal = (1 + torch.rand(mask.shape) + spoil)[..., None]
    camera = PinholeCamera(torch.cat([focal, focal, torch.ones_like(focal)], -1).diag_embed(), 2, 1)
    poses = PoseTW.from_yaw(6 * torch.rand(mask.shape) + spoil, torch.randn(*mask.shape, 3))
    return Frames(images, images[:, :, 0], camera, poses, mask)


def ask(after, mask=None):
    after = torch.tensor(after)
    return Queries(after, PoseTW.from_yaw(after.double(), torch.randn(*after.shape, 3)), mask=mask)


def test_each_answer_comes_from_the_unmasked_frames_up_to_its_own():
    frames = walk(torch.tensor([[1, 0, 1, 1, 0], [0, 1, 1, 0, 1]]).bool())
    queries = ask([[4, 0, 2, 2, 1], [1, 3, 4, 2, 3]])
    step = Ledger()(frames, queries)
    for item, question in torch.cartesian_prod(torch.arange(2), torch.arange(5)).tolist():
        used = [time for time in range(queries.after[item, question] + 1) if frames.mask[item, time]]
        target = frames.odom_from_camera[item, used[-1]].matrix() @ queries.current_from_target[item, question].matrix()
        assert_close(step.view.appearance[item, question], frames.appearance[item, used].sum(0))
        assert_close(step.view.depth[item, question, 0, 0], target[0, 3])
        assert step.view.uncertainty[item, question, 0, 0] == frames.camera.intrinsics[item, used[-1], 0, 0]
    assert torch.equal(step.poses.t[0], frames.odom_from_camera.t[0, [0, 0, 2, 3, 3]])
    assert step.state.frames_seen.tolist() == [3, 3] and step.losses["frames"] == 6
    assert step.state.numbers().tolist() == [3 * 6 + 1] * 2 and step.view.coverage is None


def test_gradients_reach_earlier_unmasked_frames_alone():
    frames, memory = walk(torch.tensor([[1, 0, 1, 1, 1], [1, 1, 1, 1, 1]]).bool()), Ledger()
    frames.appearance.requires_grad_()
    memory(frames, ask([[2], [4]])).view.appearance[0].sum().backward()
    assert frames.appearance.grad[..., 0, 0, 0].tolist() == [[1, 0, 1, 0, 0], [0] * 5]
    assert memory.gain.grad.isfinite()


def test_a_masked_question_may_hold_anything_and_is_answered_with_zeros():
    queries = ask([[1, 99], [-7, 3]], torch.tensor([[True, False], [False, True]]))
    queries.current_from_target.tensor()[~queries.mask] = torch.nan
    view = Ledger()(walk(), queries).view
    for image in (view.appearance, view.depth, view.uncertainty):
        assert (image[~queries.mask] == 0).all() and image[queries.mask].all()


@pytest.mark.parametrize("cut", [1, 3, 5])
def test_any_split_gives_the_same_answers_and_leaves_the_earlier_state_alone(cut):
    memory, frames = Ledger(), walk(torch.tensor([[1, 1, 0, 0, 1], [1, 0, 1, 1, 0]]).bool())
    queries = ask([[cut - 1, 4]] * 2)
    whole = memory(frames, queries).view
    state = memory.observe(None, frames[:, :cut])
    rest = memory(frames[:, cut:], Queries(queries.after - cut, queries.current_from_target), state).view
    assert_close(vars(rest), vars(whole))
    assert_close(vars(memory.predict(state, queries.current_from_target[:, 0])), vars(whole.map(lambda x: x[:, :1])))


@pytest.mark.parametrize("items", [[1], (-1,), torch.tensor([1]), torch.tensor([False, True])])
def test_a_reset_item_starts_afresh_and_the_others_go_on(items):
    memory, frames, queries = Ledger(), walk(), ask([[1], [1]])
    state = memory.observe(None, frames[:, :3])
    step = memory(frames[:, 3:], queries, state.reset(items))
    assert_close(step.view.appearance[0, 0], frames.appearance[0].sum(0))
    assert_close(step.view.appearance[1, 0], frames.appearance[1, 3:].sum(0))
    assert step.state.frames_seen.tolist() == step.state.contents["count"][:, 0].tolist() == [5, 2]
    assert state.frames_seen.tolist() == [3, 3] and state.reset().frames_seen.tolist() == [0, 0]


def test_no_questions_give_an_empty_view():
    assert Ledger()(walk()).view.appearance.shape == (2, 0, 3, 1, 2)


def test_a_memory_that_corrects_the_odometry_is_asked_from_its_own_pose():
    class Homebound(Ledger):
        def locate(self, contents, frame):
            return PoseTW.identity(2, dtype=torch.float64)

    queries = ask([[2], [4]])
    step = Homebound()(walk(), queries)
    assert not step.poses.t.any() and torch.equal(step.view.depth[..., 0, 0], queries.current_from_target.t[..., 0])


def test_a_memory_that_stores_nothing_can_predict():
    class Blank(Memory):
        def write(self, contents, frame):
            return {}

        def read(self, contents, odom_from_target, camera):
            return View(torch.ones(*odom_from_target.shape, 3, camera.height, camera.width))

    state = Blank().observe(None, walk())
    view = Blank().predict(state, PoseTW.identity(2, 4), PinholeCamera.from_fov(1.0, 7, 6))
    assert view.appearance.shape == (2, 4, 3, 6, 7) and state.numbers().tolist() == [0, 0]


def test_settings_are_the_constructors_arguments_and_survive_a_copy():
    assert Ledger().settings == {"gain": 1.0}
    assert copy.deepcopy(Ledger(2.0, colour="red")).settings == {"gain": 2.0, "colour": "red"}


def test_a_bad_call_is_named():
    memory, frames = Ledger(), walk()
    state = memory.observe(None, frames)
    for arguments, message in [
        ((frames, ask([[5], [0]])), "after: got 5; it needs 0 to 4"),
        ((frames, ask([[-1], [0]])), "after: got -1; it needs 0 to 4"),
        ((frames, ask([[-2], [0]]), state), "after: got -2; it needs -1 to 4"),
        ((frames, ask([[0]])), "queries: got a batch of 1"),
        ((frames[:, :0],), "frames: got none"),
        ((frames[:1], None, state), "state: its batch"),
    ]:
        with pytest.raises(ValueError, match=message):
            memory(*arguments)


@pytest.mark.parametrize("name", ["appearance", "odom_from_camera", "intrinsics", "current_from_target"])
def test_an_unmasked_nan_is_refused_with_its_place(name):
    frames, queries = walk(), ask([[0, 1, 2]] * 2)
    inputs = {
        "appearance": frames.appearance,
        "odom_from_camera": frames.odom_from_camera.tensor(),
        "intrinsics": frames.camera.intrinsics,
        "current_from_target": queries.current_from_target.tensor(),
    }
    inputs[name][1, 2, 0] = torch.nan
    with pytest.raises(ValueError, match=rf"{name}: entry \[1, 2\] is not finite"):
        Ledger()(frames, queries)


def test_a_subclass_that_would_be_misread_is_told_why():
    class Growing(Ledger):
        def write(self, contents, frame):
            return {"all": torch.cat([contents.get("all", frame.depth[:, :0]), frame.depth], 1)}

    class Flat(Ledger):
        def read(self, *arguments):
            view = super().read(*arguments)
            return replace(view, appearance=view.appearance[:, 0])

    with pytest.raises(ValueError, match="need a Table for whatever grows"):
        Growing()(walk(torch.tensor([[True, True], [True, False]])))
    with pytest.raises(ValueError, match=r"read gave: got shape \[2, 3, 1, 2\]; it needs \[2, 1, C, H, W\]"):
        Flat()(walk(), ask([[0], [0]]))


@pytest.mark.parametrize(("name", "need"), [("depth", "needs_depth"), ("odom_from_camera", "needs_odometry")])
def test_a_sensor_may_be_left_out_only_for_a_memory_that_can_do_without(name, need):
    memory, frames = Ledger(), walk().replace(**{name: None})
    with pytest.raises(ValueError, match=f"{name}: the frames have no.*Ledger cannot do without"):
        memory(frames)
    setattr(memory, need, False)
    view = memory.predict(memory.observe(None, frames), PoseTW.identity(2))
    assert_close(view.appearance[:, 0], frames.appearance.sum(1))


def test_context_and_tracking_follow_the_masks():
    class Retriever(Ledger):
        def run(self, frames, queries, state):
            ones = torch.ones(*queries.after.shape, queries.context)
            pictures = ones[..., None, None, None]
            context = Context(ones.long(), PoseTW.from_yaw(ones, ones[..., None]), pictures, pictures[..., 0], -ones)
            return replace(super().run(frames, queries, state), context=context, tracked=torch.full((2, 2), 0.5))

    frames = walk(torch.tensor([[True, False], [True, True]]))
    queries = Queries(torch.zeros(2, 1).long(), PoseTW.identity(2, 1), mask=torch.tensor([[False], [True]]), context=2)
    step = Retriever()(frames, queries[:, :])
    assert step.context.frame.tolist() == [[[-1, -1]], [[1, 1]]] and step.tracked.tolist() == [[0.5, 0], [0.5, 0.5]]
    assert step.context.warped.flatten().tolist() == [0, 0, 1, 1]
    assert Ledger()(frames).tracked.tolist() == [[1, 0], [1, 1]]
    with pytest.raises(ValueError, match="context: got 2; Ledger retrieves no frames"):
        Ledger()(frames, queries)
