"""Frames as users get them wrong: each gives the right answer, or a refusal that names the cause."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from vin.data.worlds import PictureWalk, YardWalk, fresh_rooms, fresh_yards
from vin.errors import InputError
from vin.geometry import PinholeCamera, PoseTW
from vin.memory import LearnedMemory, MemoryState, Queries, RevisitLoss, checks, load_memory
from vin.memory.time_indexed import GruMemory, KeyframeAttention

SMALL = {"features": 4, "width": 8, "layers": 1, "decoder_widths": (4,), "patch": 4}
MEMORIES = {
    "learned": LearnedMemory,
    "gru": lambda: GruMemory(hidden=8, **SMALL),
    "attention": lambda: KeyframeAttention(**SMALL),
    "map": lambda: load_memory("map"),
    "warp": lambda: load_memory("warp"),
}


@pytest.fixture(scope="module")
def walk():
    return fresh_rooms(1, 0, PictureWalk(frames=12, width=16, height=12), stream="validation")


@pytest.fixture
def queries(walk):
    return walk.queries(torch.tensor([[9, 11]]), torch.tensor([[10, 6]]))


@torch.no_grad()
def answer(memory, frames, queries):
    return memory.eval()(frames, queries).view


def posed(frames, change):
    return frames.replace(odom_from_camera=change(frames.odom_from_camera.matrix()))


def filmed(frames, change):
    return frames.replace(camera=replace(frames.camera, intrinsics=change(frames.camera.intrinsics)))


def shifted(matrices, metres):
    return matrices + torch.tensor([[0, 0, 0, metres]] + [[0] * 4] * 3, dtype=matrices.dtype)


@pytest.mark.parametrize("name", MEMORIES)
def test_an_absurd_depth_is_no_depth_to_a_memory_and_to_the_loss(walk, queries, name):
    memory, hole, spoilt = MEMORIES[name](), walk.depth.clone(), walk.depth.clone()
    hole[:, :, :7] = 0
    spoilt[:, :, :7] = torch.tensor([3.4e38, 1e10, 65535, 65504, 1e-8, 1e-45, -1])[:, None]
    needed, found = (answer(memory, walk.frames().replace(depth=depth), queries) for depth in (hole, spoilt))
    assert_close(vars(found), vars(needed), rtol=0, atol=0)
    losses = (RevisitLoss()(found, walk.appearance[:, :2], depth[:, :2]).total for depth in (hole, spoilt))
    assert torch.equal(*losses)


@pytest.mark.parametrize("name", MEMORIES)
def test_a_stray_depth_that_could_be_real_harms_little(walk, queries, name):
    memory, spoilt = MEMORIES[name](), walk.depth.clone()
    spoilt[:, 3, 5, 5], spoilt[:, 9, 5, 5], spoilt[:, 8, 2, 2] = 5e4, 2e-4, 5e4
    needed, found = (answer(memory, walk.frames().replace(depth=depth), queries) for depth in (walk.depth, spoilt))
    assert (found.appearance - needed.appearance).abs().mean() < 0.01


MISTAKES = {
    "appearance: .* runs from .* scale it to": lambda x: x.replace(appearance=255 * x.appearance),
    "runs from -": lambda x: x.replace(appearance=2 * x.appearance - 1),
    "colour: .* scale it to": lambda x: x.replace(colour=255 * x.appearance),
    "if the matrices are transposed": lambda x: posed(x, lambda m: m.mT),
    "transposed, transpose them": lambda x: posed(x, lambda m: PoseTW.from_matrix(m.mT)),
    "is not a rotation": lambda x: posed(x, lambda m: m * torch.tensor([1.1, 1.1, 1.1, 1])),
    "remove any scale": lambda x: posed(x, lambda m: m[..., :3, :].flatten(-2)),
    "3 x 3 block": lambda x: posed(x, torch.zeros_like),
    "it is a reflection": lambda x: posed(x, lambda m: m * torch.tensor([1, -1, 1, 1])),
    "5e\\+06 m as float32, which rounds them to 0.5 m": lambda x: posed(x, lambda m: shifted(m, 5e6)),
    "as bfloat16": lambda x: posed(x, lambda m: shifted(m, 20).bfloat16())[:, 1:].to("cpu"),
    "saved camera-from-world": lambda x: posed(x, torch.linalg.inv),
    "OpenGL's camera axes": lambda x: posed(x, lambda m: m * torch.tensor([1, -1, -1, 1])),
    "in millimetres": lambda x: posed(x, lambda m: PoseTW.from_Rt(m[..., :3, :3], 1000 * m[..., :3, 3])),
    "positive fx and fy": lambda x: filmed(x, lambda k: k * torch.tensor([1, -1, 1])),
    "they need the form": lambda x: filmed(x, lambda k: k.mT),
    "do not fit images of 16 x 12": lambda x: filmed(x, lambda k: k * torch.tensor([[4], [4], [1]])),
    "give it in metres": lambda x: x.replace(depth=1000 * x.depth),
    "depth_confidence: .* above 1": lambda x: x.replace(depth_confidence=torch.full_like(x.depth, 2)),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_is_refused_by_its_cause_unless_it_is_masked(walk, cause):
    memory, frames = LearnedMemory(trust_poses=True), MISTAKES[cause](walk.frames())
    with pytest.raises(InputError, match=cause):
        memory(frames)
    assert not memory(frames.replace(mask=~frames.mask)).state.frames_seen.any()


def test_inverted_poses_are_refused_in_a_stream_and_in_a_memorys_later_walks():
    frames = fresh_rooms(1, 0, PictureWalk(frames=40, width=32, height=24, noise=2), stream="validation").frames()
    memory, state, inverted = load_memory("window"), None, posed(frames, torch.linalg.inv)
    memory(frames)
    with pytest.raises(InputError, match="camera-from-world"):
        for time in range(40):
            state = memory.observe(state, inverted[:, time : time + 1])
    memory(inverted.replace(check=False))


def test_a_mistake_in_a_question_is_refused(walk, queries):
    memory, motion = load_memory("map"), queries.current_from_target
    state = memory.observe(None, walk.frames())
    with pytest.raises(InputError, match=r"current_from_target: .*transposed"):
        memory.predict(state, motion.matrix().mT)
    with pytest.raises(InputError, match="positive fx"):
        memory.predict(state, motion, PinholeCamera(torch.tensor([-9.0, 9, 1]).diag(), 4, 4))


def test_what_is_unusual_but_meant_is_taken(walk, queries):
    frames = walk.frames()
    LearnedMemory(appearance="latent", trust_poses=True)(frames.replace(appearance=255 * frames.appearance))
    LearnedMemory(trust_poses=True)(frames.replace(appearance=4 * frames.appearance, check=False)[:, :2])
    blind = load_memory("sweep")
    for scale in (0.01, 100):
        blind(posed(frames, lambda m, s=scale: PoseTW.from_Rt(m[..., :3, :3], s * m[..., :3, 3])).replace(depth=None))
    needed = answer(load_memory("map", cell_size=0.0625), frames, queries)
    for scale in (1 / 32, 1024):
        poses, motion = (
            PoseTW.from_Rt(x.R, scale * x.t) for x in (frames.odom_from_camera, queries.current_from_target)
        )
        scene = frames.replace(depth=scale * frames.depth, odom_from_camera=poses)
        found = answer(load_memory("map", cell_size=0.0625 * scale), scene, Queries(queries.after, motion))
        assert (found.appearance - needed.appearance).abs().mean() < 0.01


@pytest.mark.parametrize("name", ["learned", "attention", "map", "warp"])
def test_float64_poses_far_from_the_origin_give_the_same_answers(walk, queries, name):
    memory, frames = MEMORIES[name](), walk.frames()
    far = answer(memory, posed(frames, lambda m: shifted(m.double(), 5e6)), queries).appearance
    assert (far - answer(memory, frames, queries).appearance).abs().mean() < 1e-3


def test_rotations_that_were_rounded_are_made_exact_and_keep_their_gradient(walk):
    rounded = walk.odom_from_camera.matrix().round(decimals=2).requires_grad_()
    left, _, right = torch.linalg.svd(rounded[..., :3, :3])
    seen = []

    class Watching(GruMemory):
        def run(self, frames, *rest):
            seen.append(frames.odom_from_camera.R)
            return super().run(frames, *rest)

    Watching(hidden=8, **SMALL)(walk.frames().replace(odom_from_camera=rounded))
    assert_close(seen[0], left @ right, atol=1e-4, rtol=0)
    seen[0][..., 0, 1].sum().backward()
    assert rounded.grad.isfinite().all() and rounded.grad.any()


def test_on_a_gpu_only_the_first_call_waits_and_a_later_mistake_is_refused_by_the_next(walk, queries, monkeypatch):
    arrived, memory, frames = [False], MEMORIES["attention"](), walk.frames()
    monkeypatch.setattr(checks, "_is_on_host", lambda _: False)
    monkeypatch.setattr(checks, "_send", lambda flag: (lambda: arrived[0], flag))
    with pytest.raises(InputError, match="transposed"):
        memory(posed(frames, lambda m: m.mT))
    first = answer(memory, frames, queries)
    on_no_device = Queries(queries.after, queries.current_from_target.to("meta"), queries.camera)
    checks.check_values(memory, frames.to("meta"), on_no_device, is_new=True)  # it reads nothing
    checks._awaited[memory].clear()
    assert torch.equal(answer(memory, frames, queries).appearance, first.appearance)
    assert answer(memory, posed(frames, lambda m: m.mT), queries).appearance.isnan().all()
    arrived[0] = True
    with pytest.raises(InputError, match=r"in an earlier call, odom_from_camera: .*transposed"):
        memory(frames)
    assert torch.equal(answer(memory, frames, queries).appearance, first.appearance)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", MEMORIES)
def test_a_model_in_half_precision_gets_the_same_answers_with_geometry_in_float32(walk, queries, name, dtype):
    memory, frames = MEMORIES[name]().eval(), walk.frames()
    frames = frames.replace(appearance=frames.appearance.to(dtype).float(), depth=frames.depth.half().float())
    with torch.no_grad():
        needed = memory(frames, queries)
        model = nn.ModuleList([memory, nn.Linear(16, 1)]).to(dtype).to("cpu")
        found = memory(frames.replace(appearance=frames.appearance.to(dtype), depth=frames.depth.half()), queries)
        assert model[1](found.view.appearance).dtype == dtype
        assert found.poses.dtype == found.view.depth.dtype == torch.float32
        assert (found.view.appearance - needed.view.appearance).abs().mean() < 0.01
        assert (found.poses.t - needed.poses.t).abs().max() < 0.01
        memory.predict(found.state.to(dtype), queries.current_from_target)
        assert torch.equal(model.float()[0](frames, queries).view.appearance, needed.view.appearance)


def test_a_stream_of_strips_runs_in_half_precision():
    walk = fresh_yards(1, 0, YardWalk(noise=1), stream="validation")[:, :20]
    memory, state = load_memory("learned-yard"), None
    with torch.no_grad():
        needed = memory.observe(None, walk.frames()).pose.t
        for time in range(20):
            state = memory.half().observe(state, walk[:, time : time + 1].frames())
    assert (state.pose.t - needed).abs().max() < 0.01


@pytest.mark.parametrize("maker", MEMORIES)
@pytest.mark.parametrize("taker", MEMORIES)
def test_another_memorys_state_gets_a_message(walk, maker, taker, tmp_path):
    with torch.no_grad():
        MEMORIES[maker]().observe(None, walk[:, :2].frames()).save(tmp_path / "state.pt")
    state, memory = MemoryState.load(tmp_path / "state.pt").reset([]), MEMORIES[taker]()
    if maker == taker:
        assert memory.observe(state, walk[:, 2:3].frames()).frames_seen == 3
        return
    with pytest.raises(InputError, match=r"state: a \w+ made it"):
        memory.observe(state, walk[:, 2:3].frames())


def test_a_state_of_other_settings_or_of_no_known_maker_gets_a_message(walk):
    frames = walk[:, :2].frames()
    with pytest.raises(InputError, match=r"made with cell_size=0\.1, and not 0\.05"):
        LearnedMemory().observe(LearnedMemory(cell_size=0.1).observe(None, frames), frames)
    with pytest.raises(InputError, match="so no LearnedMemory made it"):
        LearnedMemory().observe(replace(load_memory("map").observe(None, frames), made_by=None), frames)
    load_memory("map", blur=2).observe(load_memory("map").observe(None, frames), frames)


def test_the_camera_that_all_frames_share_serves_any_questions(walk, queries):
    memory, frames, motion = load_memory("map"), walk.frames(), queries.current_from_target
    state = memory.observe(None, frames)
    needed = memory.predict(state, motion, frames.camera[:, :1].resized(8, 6)).appearance
    assert torch.equal(memory.predict(state, motion, frames.camera.resized(8, 6)).appearance, needed)
    zooming = filmed(frames, lambda k: k + torch.arange(12.0)[:, None, None] * torch.tensor([1, 1, 0]).diag())
    with pytest.raises(ValueError, match="12 views that differ, for 2 questions"):
        memory.predict(state, motion, zooming.camera)
