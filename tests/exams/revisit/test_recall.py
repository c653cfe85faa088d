from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from vin.data.drift import add_tilt
from vin.data.recordings import open_recording
from vin.data.worlds import PictureWalk, fresh_rooms
from vin.exams.revisit import Faults, NothingToAsk, PictureTask, RecallTask, evaluate, path_error
from vin.geometry import PoseTW, rigid
from vin.memory import Memory, View, load_memory


@pytest.fixture(scope="module")
def rooms():
    return fresh_rooms(2, walk=PictureWalk(frames=45, width=16, height=16, steps_per_lap=24))


class Spy(Memory):
    """Keeps what it is given and asked, and answers in grey."""

    needs_depth = needs_odometry = False

    def __init__(self):
        super().__init__()
        self.frames, self.targets = [], []

    def write(self, contents, frame):
        self.frames.append(frame)
        return contents

    def read(self, contents, odom_from_target, camera):
        self.targets.append((len(self.frames), odom_from_target))
        grey = torch.full((*odom_from_target.shape, 3, camera.height, camera.width), 0.5)
        return View(grey, 4 * grey[:, :, 0])


def marks_of(task, answer):
    """The marks when each true frame is turned into an answer by ``answer``."""
    truths = [task.truth(question) for question in range(len(task.after))]
    tallies = [task.mark(question, View(answer(truth.appearance)), truth) for question, truth in enumerate(truths)]
    return task.total({name: torch.stack([tally[name] for tally in tallies], 1) for name in tallies[0]})


def test_withheld_frames_are_never_given_and_are_asked_for_at_the_end(rooms):
    spy, withheld = Spy(), [4, 12, 20, 28, 36, 44]
    (result,) = evaluate(spy, RecallTask(rooms))
    given = [frame for frame in range(45) if frame not in withheld]
    assert_close(torch.cat([frame.appearance for frame in spy.frames], 1), rooms.frames().appearance[:, given])
    counts, targets = zip(*spy.targets, strict=True)
    assert set(counts) == {len(given)}
    assert_close(PoseTW.cat(targets, 1).tensor(), rooms.world_from_camera[:, withheld].tensor(), atol=1e-4, rtol=0)
    expected = -10 * (rooms.appearance[:, withheld] - 0.5).square().mean((1, 2, 3, 4)).log10()
    assert_close(result.scores.float(), expected)
    with pytest.raises(NothingToAsk, match="too short"):
        RecallTask(rooms[:, :4])


def test_withheld_sensors_do_not_reach_the_memory_and_the_true_depth_still_marks(rooms):
    task = RecallTask(rooms[:1])
    task.walks.set_faults(Faults(no_depth=True))
    marks = evaluate(spy := Spy(), task)[0].marks
    assert not any(frame.has_depth or frame.depth.any() for frame in spy.frames)
    true = rooms.depth[0, 4::8][rooms.depth[0, 4::8] > 0]
    assert float(marks["depth_error"]) == pytest.approx(float((true - 2).abs().mean()))
    assert float(marks["depth_hit"]) == pytest.approx(float(((true - 2).abs() <= 0.1 * true).float().mean()))
    task.walks.set_faults(Faults(no_odometry=True))
    marks = evaluate(spy := Spy(), task)[0].marks
    assert not any(frame.has_odometry or frame.odom_from_camera.t.any() for frame in spy.frames)
    spread = task.world_from_camera.t.var(1, correction=0).sum().sqrt()  # as it believes that it never moved
    assert "odometry_error" not in marks and float(marks["path_error"]) == pytest.approx(float(spread))


def test_tilt_walks_at_random_about_the_level_axes_and_bends_the_steps():
    along = torch.arange(101.0).double()[None, :, None].expand(400, -1, 1) * torch.tensor([0.1, 0, 0])
    true = PoseTW.level_camera(along[..., 1], along)
    tilted = add_tilt(true, 0.004)
    assert_close(
        rigid.log((tilted @ true.inverse()).R[:, -1]).std(0), along.new_tensor([0.04, 0.04, 0]), atol=5e-3, rtol=0
    )
    ahead = [poses[:, 1:].inverse().rotate(poses.t.diff(dim=1)) for poses in (tilted, true)]
    assert_close(*ahead)


@pytest.mark.parametrize("kind", [RecallTask, PictureTask])
def test_matched_marks_forgive_exposure_but_not_blur(rooms, lpips, kind):
    task = kind(rooms[:1])
    task.limit_questions(2)
    task.lpips = lpips
    dim = marks_of(task, lambda true: true * torch.tensor([0.5, 0.6, 0.7])[:, None, None])
    assert dim[task.measure] < 20 and dim["psnr_matched"] > 60 and dim["lpips"] < 1e-4
    flat = marks_of(task, lambda true: true.mean((3, 4), keepdim=True).expand_as(true))
    assert flat["psnr_matched"] < 30 and flat["lpips"] > 0.1


def test_a_limited_revisit_exam_asks_where_there_is_a_revisit(rooms):
    whole, limited = PictureTask(rooms[:1]), PictureTask(rooms[:1])
    limited.limit_questions(3)
    assert len(limited.after) == 3 and whole.marked(0).float().mean() < 0.1
    for question, after in enumerate(limited.after):
        assert torch.equal(limited.marked(question), whole.marked(whole.after.index(after)))
        assert limited.marked(question).float().mean() >= 0.1


def test_latents_are_marked_against_their_own_variance(rooms):
    latents = torch.randn(1, 45, 6, 4, 4) * torch.arange(1.0, 7)[:, None, None] + torch.arange(6.0)[:, None, None]
    task = RecallTask(replace(rooms[:1], kind="latent", appearance=latents, sensed_appearance=None))
    mean = latents[:, 4::8].mean((1, 3, 4), keepdim=True)
    assert float(marks_of(task, mean.expand_as)["unexplained"]) == pytest.approx(1)
    assert float(marks_of(task, lambda true: (true + mean) / 2)["unexplained"]) == pytest.approx(0.25)
    assert float(marks_of(task, lambda true: -3 * true)["cosine"]) == pytest.approx(-1)


@pytest.mark.parametrize("mirror", [1, -1])
def test_path_error_is_evos(mirror):
    metrics, trajectory = (pytest.importorskip(f"evo.core.{name}") for name in ("metrics", "trajectory"))
    true = torch.randn(40, 3, dtype=torch.float64).cumsum(0)
    moved = PoseTW.from_matrix(rigid.to_matrix(torch.randn(6, dtype=torch.float64)))
    believed = moved.transform(true * torch.tensor([1.1, 1, mirror]) + 0.1 * torch.randn_like(true))
    reference, estimate = (
        trajectory.PosePath3D(x[:30].numpy(), np.tile([1.0, 0, 0, 0], (30, 1))) for x in (true, believed)
    )
    estimate.align(reference)
    ape = metrics.APE(metrics.PoseRelation.translation_part)
    ape.process_data((reference, estimate))
    ours = path_error(believed[None], true[None], torch.arange(40)[None] < 30)
    assert float(ours) == pytest.approx(ape.get_statistic(metrics.StatisticsType.rmse))


def test_the_closed_trajectory_and_the_lost_flag_are_marked(rooms):
    task = RecallTask(rooms[:1])
    true = task.world_from_camera

    class Slipping(Spy):
        """Is a metre off from frame 29 on, admits it from 31, has one early doubt, and closes to the truth."""

        def run(self, frames, queries, state):
            step, time = super().run(frames, queries, state), torch.arange(frames.mask.shape[1])[None]
            poses = PoseTW.from_Rt(step.poses.R, step.poses.t + (time >= 29)[..., None] * torch.tensor([1.0, 0, 0]))
            return replace(step, poses=poses, tracked=((time < 31) & (time != 3)).float())

        def trajectory(self, state):
            frame = torch.tensor([[0, 9, 20, 38, -1]])
            return SimpleNamespace(frame=frame, pose=true.take(torch.tensor([[0, 9, 20, 38, 5]])), mask=frame >= 0)

    marks = evaluate(Slipping(), task)[0].marks
    assert (marks["lost_frames"], marks["lost_flagged"], marks["held_flagged"]) == (10, 0.8, 28 / 29)
    assert marks["closed_error"] < 1e-6 and marks["odometry_error"] < 1e-6 and marks["path_error"] > 0.2


def test_hololens_figures(recording, lpips):
    task = RecallTask(open_recording(recording("hololens/walk.npz")))
    task.limit_questions(16)
    task.lpips = lpips
    marks = evaluate(load_memory("warp"), task)[0].marks
    assert float(marks["psnr"]) == pytest.approx(25.8, abs=0.1)
    assert float(marks["lpips"]) == pytest.approx(0.064, abs=0.002)
