from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from vin.data.recordings import episode_arrays, open_recording, write_episode_file
from vin.data.visibility import NEVER, last_seen
from vin.data.worlds import PictureWalk, fresh_rooms
from vin.exams.revisit import Faults, LaserTask, NothingToAsk, PictureTask, evaluate
from vin.geometry import PoseTW
from vin.memory import View, load_memory
from vin.memory.handwritten import MapMemory


@pytest.fixture(scope="module")
def rooms():
    return fresh_rooms(2, walk=PictureWalk(frames=60, width=16, height=12, steps_per_lap=30))


def examine(task, name, **settings):
    return evaluate(load_memory(name, **task.rival_settings(name) | settings), task)[0]


def test_the_marks_agree_with_a_direct_computation(rooms):
    task = PictureTask(rooms)
    after = torch.arange(7, 54, 4).expand(2, -1)
    seen_at = last_seen(rooms, after, after + 6)
    assert_close(task.absence.long(), (after[..., None, None] - seen_at).where(seen_at != NEVER, NEVER))

    class Doubtful(MapMemory):
        def answer(self, *question):
            view = super().answer(*question)
            return replace(view, uncertainty=view.depth)

    marks = evaluate(Doubtful(), task)[0].marks
    view = Doubtful()(rooms.frames(), rooms.queries(after, after + 6)).view
    error = (view.appearance - rooms.appearance[:, after[0] + 6]).square().mean(2)
    revisit = (seen_at >= 0) & (seen_at <= after[..., None, None] - 7)
    for world, pixels in enumerate(revisit):
        expected = {
            "psnr_revisit": -10 * error[world][pixels].mean().log10(),
            "psnr_all": -10 * error[world].mean().log10(),
            "depth_error": (view.depth - rooms.depth[:, after[0] + 6])[world][pixels].abs().mean(),
            "revisit_share": pixels.float().mean(),
            "spearman_uncertainty": stats.spearmanr(view.depth[world].flatten(), error[world].flatten())[0],
        }
        for name, value in expected.items():
            assert float(marks[name][world]) == pytest.approx(float(value), abs=2e-3), name


def test_a_perfect_answer_has_a_finite_score(rooms):
    task = PictureTask(rooms)
    tallies = [task.mark(q, View(task.truth(q).appearance), task.truth(q)) for q in range(len(task.after))]
    marks = task.total({name: torch.stack([tally[name] for tally in tallies], 1) for name in tallies[0]})
    assert marks["psnr_revisit"].tolist() == [100, 100] and marks["ssim"].tolist() == pytest.approx([1, 1], abs=1e-3)


@pytest.mark.parametrize("faults", [Faults(noise=8), Faults(depth_noise=0.1), Faults(monocular=True)])
def test_faults_reach_the_memory_but_not_the_truth(rooms, faults):
    task = PictureTask(rooms[:1])
    clean = examine(task, "map")
    task.walks.set_faults(faults)
    assert examine(task, "map").marks["depth_error"] > clean.marks["depth_error"]
    assert_close(task.truth(0).depth, rooms.depth[:1, task.target[0], None])
    task.walks.set_faults(Faults(noise=0))
    assert examine(task, "map").score == clean.score


def test_streaming_and_utm_coordinates_leave_the_score_unchanged(rooms, tmp_path, monkeypatch):
    arrays = episode_arrays(rooms.to(torch.float64), 0)
    arrays.pop("odometry", None)
    write_episode_file(tmp_path / "near.npz", arrays)
    far = arrays["world_from_camera"].astype(np.float64)
    far[:, :2, 3] += [500_000, 4_000_000]
    write_episode_file(tmp_path / "far.npz", arrays | {"world_from_camera": far})
    whole = examine(PictureTask(open_recording(tmp_path / "near.npz")), "map").score
    monkeypatch.setattr("vin.exams.revisit.walks._WHOLE_NUMBERS", 0)
    assert examine(PictureTask(open_recording(tmp_path / "far.npz")), "map").score == pytest.approx(whole, abs=0.01)


def test_walks_that_are_short_or_never_return_say_so(rooms):
    with pytest.raises(NothingToAsk, match="too short"):
        PictureTask(rooms[:, :2])
    still = rooms[:, [0] * 20]
    with pytest.raises(NothingToAsk, match="no revisit"):
        PictureTask(still).prepare()
    line = PoseTW.level_camera(torch.zeros(1, 60), torch.arange(60.0)[None, :, None] * torch.tensor([1.0, 0]))
    with pytest.raises(NothingToAsk, match="no revisit"):
        LaserTask(replace(rooms[:1], world_from_camera=line))


def test_hololens_figures(recording):
    task = PictureTask(open_recording(recording("hololens/walk.npz")))
    assert examine(task, "none").score == pytest.approx(11.9, abs=0.06)
    assert examine(task, "window").score == pytest.approx(10.5, abs=0.06)
    assert examine(task, "map").score == pytest.approx(14.25, abs=0.06)


def test_intel_figures(recording):
    task = LaserTask(open_recording(recording("carmen_intel")))
    assert 60 <= len(task.after) <= 70
    assert examine(task, "map").score < 0.1
    task.walks.set_faults(Faults(noise=0))
    assert examine(task, "map").score == pytest.approx(0.68, abs=0.01)
    assert examine(task, "occupancy").score >= 0.8
