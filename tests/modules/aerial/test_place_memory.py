import numpy as np
import pytest
import torch

from vin.data.landscape import generate_landscape
from vin.data.landscape_views import ACQUISITIONS, capture, survey
from vin.modules.aerial.descriptors import describe
from vin.modules.aerial.lattice import nearest_candidate
from vin.modules.aerial.local_pose import LocalPose, LocalPoseSolver
from vin.modules.aerial.place_memory import PlaceMemory, match_memory

WORLD = generate_landscape(1, stream="validation")
SPOT = WORLD.districts[:1] + 20


@pytest.fixture(scope="module")
def solver():
    return LocalPoseSolver(survey(WORLD))


def views(*settings, spot=SPOT):
    return capture(WORLD, spot.expand(len(settings), 2), [ACQUISITIONS[s] for s in settings], np.random.default_rng(0))


@pytest.mark.parametrize("setting", ["baseline", "yaw left", "yaw right", "large footprint"])
def test_the_solver_recovers_the_pose(solver, setting):
    (submission,) = PlaceMemory(solver).submit(views(setting), SPOT + torch.tensor([7, -5]), 10.25)
    assert submission.outcome == "admitted"
    assert [submission.pose.x, submission.pose.y] == pytest.approx(SPOT[0].tolist(), abs=2)
    truth = ACQUISITIONS[setting]
    assert [submission.pose.yaw, submission.pose.footprint] == pytest.approx([truth.yaw, truth.footprint], abs=0.08)


def test_each_gate_refuses(solver):
    memory = PlaceMemory(solver)
    assert memory.submit(views("baseline"), SPOT + 18, 10.25)[0].outcome == "innovation"
    assert memory.submit(torch.full((1, 3, 48, 48), 235, dtype=torch.uint8), SPOT, 10.25)[0].outcome == "score"
    assert LocalPose(0, 0, 0, 1, score=0.9, objects=10, inliers=4, innovation=0).refusal == "geometry"
    assert memory.places is None and match_memory(describe(views("baseline")), memory.places) == {}


def test_revisits_share_a_place_and_the_same_pixels_never_count_twice(solver):
    memory, seen = PlaceMemory(solver), views("baseline", "season and sun", "yaw left")
    assert [submission.place for submission in memory.submit(seen, SPOT.expand(3, 2), 10.25)] == [0, 0, 0]
    before = memory.places
    assert before["support"].tolist() == [[3]] and before["descriptors"].any(-1).sum() > 1
    for shift, cached in ((0, True), (3, False)):
        again = memory.submit(seen, SPOT.expand(3, 2) + shift, 10.25)
        assert {(submission.outcome, submission.cached) for submission in again} == {("duplicate", cached)}
    assert memory.places is before

    nearby = SPOT + torch.tensor([28.0, 0.0])
    scores = match_memory(describe(views("sun", spot=nearby)), before)["memory geometry"]
    assert scores.argmax() == nearest_candidate(nearby)
