import math
from collections import defaultdict

import pytest
import torch
from torch.testing import assert_close

from vin.data.worlds import LaserRanges, PictureWalk, YardWalk, floor_plans, fresh_rooms, fresh_yards
from vin.errors import InputError
from vin.geometry import AngularCamera, PinholeCamera, PoseTW
from vin.memory import Frames, MemoryState, Queries, View, load_memory
from vin.memory.handwritten.cell_map import NO_KEY, accumulate
from vin.memory.handwritten.reader import close_gaps

CASES = [
    *(("strips", name) for name in ("none", "window", "keyframes", "map", "map-closure")),
    *(("pictures", name) for name in ("none", "window", "keyframes", "cloud", "map", "warp", "thin", "sweep")),
    *(("scans", name) for name in ("map", "occupancy")),
]
everywhere = pytest.mark.parametrize(("sensor", "name"), CASES)


@pytest.fixture(scope="module")
def walks():
    return {
        "strips": fresh_yards(2, walk=YardWalk(steps_per_lap=24, noise=3), dtype=torch.float64),
        "pictures": fresh_rooms(2, walk=PictureWalk(frames=24, width=12, height=9), dtype=torch.float64),
        "scans": floor_plans(2, 0, LaserRanges(frames=24, beams=30), dtype=torch.float64),
    }


def make(name):
    if name == "thin":
        return load_memory("warp", share=0.5, capacity=9)
    return load_memory(name, **{"window": {"window": 5}, "sweep": {"planes": 4}}.get(name, {}))


def ask(episode, times):
    after = torch.tensor(times).expand(len(episode.depth), -1)
    return episode.queries(after, (after + 2) % episode.length)


def assert_same(first, second):
    first.map(lambda a, b: assert_close(a, b, atol=1e-9, rtol=0), second)


@everywhere
def test_one_call_answers_as_frame_by_frame_calls_that_never_see_the_future(walks, sensor, name, tmp_path):
    episode, memory = walks[sensor], make(name)
    times = [episode.length - 1, 3, 15, 3]
    frames, queries, state = episode.frames(), ask(episode, times), None
    whole = memory(frames, queries)
    for time in range(episode.length):
        state = memory.observe(state, frames[:, time : time + 1])
        assert_close(state.pose.tensor(), whole.poses[:, time].tensor())
        if time == 10:
            state.save(tmp_path / "state.pt")
            state = MemoryState.load(tmp_path / "state.pt")
        for slot in (slot for slot, asked in enumerate(times) if asked == time):
            view = memory.predict(state, queries.current_from_target[:, slot])
            assert_same(view, whole.view.map(lambda image, slot=slot: image[:, slot, None]))
    assert state.numbers().tolist() == whole.state.numbers().tolist()


@everywhere
def test_masked_frames_and_other_items_change_nothing(walks, sensor, name):
    episode, memory = walks[sensor], make(name)
    frames, queries = episode.frames(), ask(episode, [episode.length - 1])
    mask = torch.ones_like(frames.mask)
    mask[0, [0, 4, 5, 17]] = False
    depth = frames.depth.masked_fill(~mask[..., None, None], torch.nan)
    both = memory(Frames(frames.appearance, depth, frames.camera, frames.odom_from_camera, mask), queries)
    kept = frames[:1, mask[0]]
    alone = memory(kept, Queries(torch.tensor([[kept.mask.shape[1] - 1]]), queries.current_from_target[:1]))
    assert_same(alone.view, both.view.map(lambda image: image[:1]))
    assert alone.state.numbers()[0] == both.state.numbers()[0]


@everywhere
def test_an_emptied_state_has_nothing_and_starts_afresh(walks, sensor, name):
    episode, memory = walks[sensor], make(name)
    emptied = memory.observe(None, episode.frames()).reset()
    view = memory.predict(emptied, PoseTW.identity(2, dtype=torch.float64))
    assert not view.coverage.any() and view.appearance.isfinite().all()
    queries = ask(episode, [episode.length - 1])
    assert_same(memory(episode.frames(), queries, emptied).view, memory(episode.frames(), queries).view)


@everywhere
def test_frames_without_depth_give_finite_answers_with_no_coverage(walks, sensor, name):
    if name == "sweep":
        pytest.skip("it needs no depth")
    frames = walks[sensor].frames()[:, :3]
    blind = Frames(frames.appearance, frames.depth * torch.nan, frames.camera, frames.odom_from_camera)
    view = make(name)(blind, ask(walks[sensor], [2])).view
    assert not view.coverage.any() and view.appearance.isfinite().all()
    assert name != "occupancy" or not make(name).observe(None, blind).numbers().any()


@pytest.mark.parametrize("labels", [None, slice(0, 3)])
def test_cells_agree_with_a_dictionary_written_one_point_at_a_time(labels):
    keys = torch.randint(12, (2, 90)).masked_fill(torch.rand(2, 90) < 0.2, NO_KEY)
    values = torch.cat([torch.eye(3)[torch.randint(3, (2, 90))], torch.rand(2, 90, 1)], 2)
    cells = None
    for part in zip(keys.split(25, 1), values.split(25, 1), strict=True):
        cells = accumulate(cells, *part, labels)
    for item in range(2):
        expected = defaultdict(lambda: torch.zeros(4))
        for key, value in zip(keys[item].tolist(), values[item], strict=True):
            is_overwritten = labels and expected[key][:3].argmax() != value[:3].argmax()
            expected[key] = value if is_overwritten else expected[key] + value
        del expected[NO_KEY]
        assert cells["key"][item, cells.mask[item]].tolist() == sorted(expected)
        assert_close(cells["sums"][item, cells.mask[item]], torch.stack([expected[key] for key in sorted(expected)]))


def test_leaving_out_the_cells_beside_a_view_changes_no_pixel(walks, monkeypatch):
    episode = walks["pictures"]
    frames, queries = episode.frames(), ask(episode, [2, 9, 20])
    culled = make("map")(frames, queries).view
    monkeypatch.setattr("vin.memory.handwritten.cell_map._in_view", lambda cells, *_: cells)
    assert_same(culled, make("map")(frames, queries).view)
    assert culled.coverage.any()


def test_beams_cast_in_stretches_end_where_whole_ones_do(walks, monkeypatch):
    episode, depths = walks["scans"], []
    for samples in (7, 10**6):
        monkeypatch.setattr("vin.memory.handwritten.occupancy._SAMPLES_AT_ONCE", samples)
        depths.append(make("occupancy")(episode.frames(), ask(episode, [2, 20])).view.depth)
    assert torch.equal(*depths) and depths[0].max() > 1


@pytest.mark.parametrize(
    ("before", "after", "wraps"),
    [("1.1..1...1.2", "111111...1.2", False), (".11221.", ".11221.", False), (".11221.", "1112211", True)],
)
def test_only_narrow_holes_between_equal_labels_close(before, after, wraps):
    labels = torch.tensor([int(letter) for letter in before.replace(".", "0")])
    covered = (labels > 0).double()[None, None, None]
    closed = close_gaps(View(torch.eye(3).double()[labels].T[None, None, :, None] * covered, covered, covered), wraps)
    assert "".join(map(str, closed.appearance.argmax(2).flatten().tolist())).replace("0", ".") == after
    assert closed.depth.flatten().tolist() == [float(letter != ".") for letter in after]


@pytest.mark.parametrize("name", ["window", "keyframes", "cloud", "map", "warp"])
def test_latents_coarser_than_their_depth_come_back_where_they_were(name):
    latents, camera = torch.randn(1, 1, 5, 3, 4), PinholeCamera.from_fov(1.0, 8, 6)
    memory = load_memory(name)
    state = memory.observe(None, Frames(latents, torch.full((1, 1, 6, 8), 2.0), camera, PoseTW.identity(1, 1)))
    assert_close(memory.predict(state, PoseTW.identity(1)).appearance, latents)


def test_an_occupancy_grid_forgets_what_beams_pass_through_and_a_map_does_not():
    ranges = torch.tensor([1.0] * 3 + [3.0] * 12)[None, :, None, None].expand(-1, -1, 1, 360)
    poses = PoseTW.level_camera(torch.zeros(1, 15), torch.zeros(1, 15, 3))
    frames = Frames(ranges[:, :, None][:, :, :0], ranges, AngularCamera(2 * math.pi, 360), poses)
    for name, expected in (("occupancy", 3.0), ("map", 1.0)):
        memory = load_memory(name)
        depth = memory.predict(memory.observe(None, frames), PoseTW.identity(1)).depth
        assert_close(depth, torch.full_like(depth, expected), atol=0.1, rtol=0)


@pytest.mark.parametrize(
    ("name", "setting"),
    [("map", {"cell_size": 0}), ("map", {"blend": 2}), ("window", {"window": 1.5}), ("occupancy", {"lowest": "x"})],
)
def test_bad_settings_are_named(name, setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        load_memory(name, **setting)
