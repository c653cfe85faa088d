"""The priors of the blend: kriging over viewpoints, and directional history."""

import pytest
import torch

from vin.geometry import PoseTW
from vin.memory.learned.kriging import blend_prior, krige
from vin.memory.learned.retrieve import Retriever


def beside(*metres):
    """Keyframe-from-view poses ``[1, K]``, of keyframes so far to the right of the view."""
    shift = torch.tensor([[[-x, 0.0, 0.0] for x in metres]])
    return PoseTW.from_Rt(torch.eye(3).expand(1, len(metres), 3, 3), shift)


def weights(*metres, mask=None):
    mask = torch.tensor([mask or [True] * len(metres)])
    return krige(beside(*metres), mask, torch.tensor([0.5])).softmax(1)[0]


def test_kriging_interpolates_between_the_keyframes_on_either_side():
    metres = torch.tensor([-0.1, 0.3, 0.4, 0.5])
    found = weights(*metres.tolist())
    assert abs(found @ metres) < 0.015 and found[2:].sum() < 0.03


def test_copies_of_a_keyframe_count_as_one_and_missing_ones_as_none():
    assert weights(-0.2, 0.2, 0.2, 0.2)[0] == pytest.approx(0.5, abs=0.02)
    assert weights(-0.2, 0.2, 0.0, mask=[True, True, False])[:2].tolist() == pytest.approx([0.5, 0.5], abs=0.01)


def test_the_cells_keep_the_prior_that_the_retrieval_gave_them():
    log_prob = torch.tensor([[0.5, 0.2, 0.0, 0.3], [0.0, 0.0, 0.0, 1.0]]).log()
    prior = blend_prior(log_prob, torch.tensor([[0.1, 0.8, 0.1]]).log().expand(2, -1)).exp()
    torch.testing.assert_close(prior[:, 2:], log_prob[:, 2:].exp())
    torch.testing.assert_close(prior.sum(1), torch.ones(2))


def test_a_keyframe_from_a_direction_already_held_is_not_new():
    mask = torch.ones(1, 3, dtype=torch.bool)
    novelty = Retriever().directions(beside(1.0, 1.0, -1.0), mask, torch.tensor([0.5]))[0, :, 0].mul(2).exp()
    assert novelty.tolist() == pytest.approx([1, 0, 1 - 0.8**2], abs=1e-3)  # cos(angle / 2)^4, at 2 atan(1 / 2)
