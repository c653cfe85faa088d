import math

import numpy as np
import pytest
import torch
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from vin.geometry import PoseTW, rigid
from vin.geometry.pose_graph import Edges, chordal_start, optimise_pose_graph, pose_covariance


@pytest.mark.parametrize("angle", [0, 1e-9, 0.3, 3.0, math.pi])
def test_exp_and_log_agree_with_scipy(angle):
    axes = torch.cat([torch.eye(3), torch.randn(20, 3)]).double()
    turns = angle * axes / axes.norm(dim=1, keepdim=True)
    rotations = torch.from_numpy(Rotation.from_rotvec(turns).as_matrix())
    torch.testing.assert_close(rigid.exp(turns), rotations)
    torch.testing.assert_close(rigid.exp(rigid.log(rotations)), rotations)
    torch.testing.assert_close(rigid.log(rotations).norm(dim=1), turns.norm(dim=1))


@pytest.mark.parametrize("size", [0.0, 0.7])
def test_gradients_are_right_also_at_rest(size):
    motion = (size * torch.randn(2, 6).double()).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: rigid.to_vector(rigid.to_matrix(x)), motion)


def test_the_adjoint_carries_a_small_motion():
    pose, small = rigid.to_matrix(torch.randn(6).double()), 1e-6 * torch.randn(6).double()
    carried = rigid.to_matrix(rigid.adjoint(pose) @ small) @ pose
    torch.testing.assert_close(rigid.retract(pose, small), carried, atol=1e-10, rtol=0)


def numbers(matrices):
    return PoseTW.from_matrix(matrices).tensor()


def tumble(count=6, noise=0.05):
    """A walk that turns about every axis, with a closure over every three steps."""
    origin, nodes = torch.eye(4).double()[None], torch.arange(count)
    truth = torch.cat([origin, rigid.chain(origin[0], rigid.to_matrix(torch.randn(count - 1, 6).double()))])
    pairs = torch.cat([torch.stack([nodes[:-gap], nodes[gap:]], -1) for gap in (1, 3)])
    errors = noise * torch.randn(len(pairs), 6).double()
    measured = rigid.retract(rigid.invert(truth[pairs[:, 0]]) @ truth[pairs[:, 1]], errors)
    roots = 3 * torch.randn(len(pairs), 6, 6).double() + 15 * torch.eye(6)
    return truth, measured, roots, Edges(pairs[None], numbers(measured)[None], (roots.mT @ roots)[None])


def test_the_graph_matches_scipy():
    truth, measured, roots, edges = tumble()

    def errors(x):
        poses = rigid.retract(truth, torch.from_numpy(np.r_[np.zeros(6), x]).view(-1, 6))
        first, second = poses[edges.pairs[0].T]
        error = (first @ measured).inverse() @ second
        error = torch.cat([torch.from_numpy(Rotation.from_matrix(error[:, :3, :3]).as_rotvec()), error[:, :3, 3]], 1)
        return (roots @ error[..., None]).flatten().numpy()

    theirs = least_squares(errors, np.zeros(30), xtol=1e-13, ftol=1e-13)
    ours = optimise_pose_graph(chordal_start(edges, 6), edges, kernel=None, tolerance=1e-9)
    best = rigid.retract(truth[1:], torch.from_numpy(theirs.x).view(-1, 6))
    torch.testing.assert_close(ours.poses[0, 1:], numbers(best), atol=1e-5, rtol=0)
    assert ours.chi2.sum().item() == pytest.approx(2 * theirs.cost)


def test_the_chordal_start_is_exact_without_noise():
    truth, _, _, edges = tumble(40, noise=0)
    torch.testing.assert_close(chordal_start(edges, 40)[0], numbers(truth), atol=1e-5, rtol=0)


def test_gradients_reach_measurements_weights_and_fixed_poses():
    truth, measured, _, edges = tumble(4)

    def solved(errors, weight, shift):
        changed = edges._replace(first_from_second=numbers(rigid.retract(measured, errors))[None], weight=weight)
        return optimise_pose_graph(numbers(rigid.retract(truth, shift))[None], changed, tolerance=1e-12).poses

    inputs = [x.double().requires_grad_() for x in (torch.zeros(4, 6), torch.ones(1, 4), torch.zeros(6))]
    assert torch.autograd.gradcheck(solved, inputs, atol=1e-4, fast_mode=True)


def test_a_closure_that_is_off_by_half_a_turn_is_rejected():
    truth, measured, _, edges = tumble(12, noise=0)
    measured[-4] = rigid.retract(measured[-4], torch.tensor([0, math.pi, 0, 0, 0, 0]).double())
    solution = optimise_pose_graph(numbers(truth)[None], edges._replace(first_from_second=numbers(measured)[None]))
    assert solution.kept[0].logical_not().nonzero().tolist() == [[len(measured) - 4]]
    torch.testing.assert_close(solution.poses[0], numbers(truth), atol=1e-5, rtol=0)


def test_the_covariance_of_a_leaf_is_that_of_its_edge():
    truth, _, _, edges = tumble(noise=0)
    first = Edges(*(field[:, :1] for field in edges[:3]))
    covariance = pose_covariance(numbers(truth)[None], first, torch.tensor([[1]]))
    torch.testing.assert_close(covariance, first.information.inverse())
