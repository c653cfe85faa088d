import pytest
import torch
from torch.testing import assert_close

from vin.data.worlds import PUBLISHED_YARD, YardWalk
from vin.errors import InputError
from vin.exams.revisit import YardTask, examine_yard, sweeps
from vin.memory import Memory, View, load_memory
from vin.memory.handwritten import MapMemory


def published(name, settings=None, **walk):
    return examine_yard(load_memory(name, **settings or {}), YardTask.from_file(PUBLISHED_YARD, YardWalk(**walk)))


@pytest.mark.parametrize(
    ("name", "scores"),
    [
        ("map", {0: 0.894, 1: 0.689, 2: 0.456, 4: 0.165, 8: 0.038}),
        ("map-closure", {1: 0.814, 2: 0.725, 4: 0.580, 8: 0.390}),
    ],
)
def test_published_scores_against_noise(name, scores):
    assert {noise: round(published(name, noise=noise).score, 3) for noise in scores} == scores


@pytest.mark.parametrize(
    ("noise", "lap", "cells"),
    [(0, 240, 983), (1, 240, 3518), (0, 60, 917), (0, 120, 963), (0, 480, 995), (0, 960, 1007)],
)
def test_published_cells(noise, lap, cells):
    assert published("map", noise=noise, steps_per_lap=lap).marks["numbers"] == 3 * cells


def test_published_push_long_window_and_pose_error():
    assert round(published("map", scene="push").score, 3) == 0.646
    assert round(published("window", {"window": 256}).score, 3) == 0.887
    assert published("map", noise=4).marks["pose_error"].item() == pytest.approx(0.630, abs=5e-4)


@pytest.mark.parametrize(
    ("name", "score", "numbers"), [("keyframes", 0.908, 7860), ("window", 0.015, 8384), ("none", 0.014, 0)]
)
def test_published_figures_that_depend_on_the_prior(name, score, numbers):
    result = published(name)
    assert result.score == pytest.approx(score, abs=0.02)
    assert result.marks["numbers"] == numbers


def test_published_pairings_of_the_twins():
    marks = published("map-closure", scene="twins", noise=1, steps_per_lap=480).marks
    assert (marks["pairings"], round(marks["right_pairings"].item(), 3)) == (213, 0.296)


def test_pairing_by_poses_is_right_until_the_drift_passes_the_gap():
    exact, lost = (published("map", scene="twins", noise=noise).marks for noise in (0, 30))
    assert exact["pairings"] == lost["pairings"] > 50
    assert exact["right_pairings"] == 1 and lost["right_pairings"] < 0.7


def test_published_sweeps():
    assert round(sweeps.pose_explains(PUBLISHED_YARD)["pose_explains"], 3) == 0.933
    assert sweeps.window_needed(PUBLISHED_YARD, 120)["window"] == 96
    for row in sweeps.drift():
        assert row["position_error"] == pytest.approx(0.011 * row["steps"] ** 0.5, rel=0.08)


def test_the_map_averages_088_over_the_fresh_yards():
    assert examine_yard(load_memory("map")).score == pytest.approx(0.88, abs=0.01)


def test_a_world_scores_the_same_in_any_batch_and_validation_worlds_differ():
    walk, memory = YardWalk(steps_per_lap=60, noise=2, depth_noise=0.01), load_memory("window", window=40)
    three = examine_yard(memory, YardTask.fresh(3, 7, walk)).scores
    assert_close(examine_yard(memory, YardTask.fresh(1, 7, walk, first=2)).scores, three[2:])
    assert (examine_yard(memory, YardTask.fresh(3, 7, walk, split="validation")).scores != three).all()


class Spy(Memory):
    """Answers "wall" with no coverage, and notes what it had been handed at each question."""

    def __init__(self):
        super().__init__()
        self.weight, self.handed, self.notes = torch.nn.Parameter(torch.zeros(())), [], []

    def forward(self, frames, queries=None, state=None):
        self.handed.append(frames.odom_from_camera.t)
        return super().forward(frames, queries, state)

    def write(self, contents, frame):
        return {"last": frame.depth[:, 0]}

    def read(self, contents, odom_from_target, camera):
        self.notes.append((torch.cat(self.handed, 1).shape[1], self.training, torch.is_grad_enabled()))
        nothing = torch.zeros_like(contents["last"])[:, None]
        return View(nothing[:, :, None].expand(-1, -1, 9, -1, -1), coverage=nothing)


def test_a_learned_memory_gets_no_future_no_true_pose_and_no_prior():
    spy, task = Spy().train(), YardTask.fresh(8, walk=YardWalk(steps_per_lap=30, noise=5))
    assert examine_yard(spy, task).score == 0 < examine_yard(load_memory("none"), task).score
    assert spy.notes == [(after + 1, False, False) for after in range(30, 54, 2)]
    assert_close(torch.cat(spy.handed, 1), task.episode.odom_from_camera.t.float())
    assert spy.training


def test_the_pose_error_ignores_the_odometry_frame():
    class Elsewhere(MapMemory):
        def correct(self, contents, frames):
            poses = frames.odom_from_camera
            return contents, poses.from_yaw(poses.t.new_tensor(2.0), poses.t.new_tensor([5, -3])) @ poses

    task = YardTask.fresh(2, walk=YardWalk(steps_per_lap=30, noise=5))
    assert_close(*(examine_yard(memory, task).marks["pose_error"] for memory in (Elsewhere(), MapMemory())))


@pytest.mark.parametrize(
    ("walk", "lookahead", "message"), [(YardWalk(laps=1), None, "--laps"), (None, 240, "1 to 239")]
)
def test_walks_without_a_revisit_are_refused(walk, lookahead, message):
    with pytest.raises(InputError, match=message):
        YardTask.fresh(1, walk=walk, lookahead=lookahead)
