import numpy as np
import pytest
import torch
from scipy.optimize import least_squares

from vin.errors import InputError
from vin.geometry.pose_graph import Edges, chordal_start, optimise_pose_graph, pose_covariance
from vin.geometry.yaw_pose import adjoint, between, chain, invert


def laps(lap=10, width=3, noise=0.01):
    """Two laps of a ring, closed at every node: the truth, the odometry's poses and the edges."""
    step = torch.tensor([2 * torch.pi / lap, 10 / lap, 0, 0][:width], dtype=torch.float64)
    truth, nodes = chain(step.repeat(1, 2 * lap - 1, 1)), torch.arange(2 * lap)
    pairs = torch.cat([torch.stack([nodes[:-1], nodes[1:]], -1), torch.stack([nodes[:lap], nodes[lap:]], -1)])[None]
    measured = between(truth[:, pairs[0, :, 0]], truth[:, pairs[0, :, 1]])
    measured = measured + noise * torch.randn_like(measured)
    information = torch.eye(width).double().repeat(1, pairs.shape[1], 1, 1) / 0.01**2
    return truth, chain(measured[:, : 2 * lap - 1]), Edges(pairs, measured, information)


def extended(edges, pair, measured, information):
    rows = (torch.tensor(pair), torch.tensor(measured).double(), information.double())
    return Edges(*(torch.cat([field, row[None, None]], 1) for field, row in zip(edges[:3], rows, strict=True)))


@pytest.mark.parametrize("width", [3, 4])
def test_matches_scipy_with_full_information(width):
    _, start, edges = laps(4, width)
    roots = 30 * torch.randn_like(edges.information)
    roots[:, -2:, 0] = 0  # rank-deficient
    edges = edges._replace(information=roots.mT @ roots)

    def errors(x):
        poses = torch.cat([start[0, :1], torch.from_numpy(x).view(-1, width)])
        error = between(edges.first_from_second[0], between(*poses[edges.pairs[0].T]))
        return (roots[0] @ error[..., None]).flatten().numpy()

    theirs = least_squares(errors, start[0, 1:].flatten().numpy(), xtol=1e-13, ftol=1e-13)
    ours = optimise_pose_graph(start, edges, kernel=None)
    np.testing.assert_allclose(ours.poses[0, 1:].flatten(), theirs.x, atol=1e-6)
    assert ours.chi2.sum().item() == pytest.approx(2 * theirs.cost)
    assert torch.equal(ours.poses[:, 0], start[:, 0])


@pytest.mark.parametrize("lap", [10, 60])
def test_a_wrong_closure_does_not_bend_the_map(lap):
    _, start, edges = laps(lap)
    clean = optimise_pose_graph(start, edges)
    spoilt = optimise_pose_graph(start, extended(edges, [1, lap + lap // 2], [0, 0, 0], 1e6 * torch.eye(3)))
    torch.testing.assert_close(spoilt.poses, clean.poses, atol=1e-6, rtol=0)
    assert spoilt.kept[0].tolist() == [True] * edges.pairs.shape[1] + [False]


def test_one_tight_closure_wins_after_long_drift_in_a_few_steps():
    _, start, edges = laps(100)
    odometry = Edges(*(field[:, :199] for field in edges[:3]))
    assert between(start[0, 0], start[0, 100]).norm() > 0.05
    closed = optimise_pose_graph(start, extended(odometry, [0, 100], [0, 0, 0], 1e8 * torch.eye(3)), iterations=4)
    assert closed.kept.all()
    assert between(closed.poses[0, 0], closed.poses[0, 100]).norm() < 1e-4


@pytest.mark.parametrize("tracked", [True, False])
def test_closures_overrule_a_broken_odometry_edge(tracked):
    truth, start, edges = laps()
    edges.first_from_second[0, 9] += torch.tensor([0.5, 1.0, -1.0])
    if not tracked:
        start = chain(edges.first_from_second[:, :19])
    solution = optimise_pose_graph(start, edges)
    assert (~solution.kept[0]).nonzero().flatten().tolist() == [9]
    assert between(truth, solution.poses).abs().max() < 0.2


@pytest.mark.parametrize(("lap", "width"), [(4, 3), (4, 4), (40, 3)])
def test_gradients_reach_edges_and_the_fixed_pose(lap, width):
    _, start, edges = laps(lap, width)

    def run(start, measured, information, weight):
        graph = Edges(edges.pairs, measured, 1e4 * information, None, weight)
        return optimise_pose_graph(start, graph, tolerance=1e-12)[:2]

    inputs = [start, edges.first_from_second, edges.information / 1e4, 1 + torch.rand(edges.pairs.shape[:2]).double()]
    assert torch.autograd.gradcheck(run, [x.requires_grad_() for x in inputs], fast_mode=True)


@pytest.mark.parametrize("spare", [2, 100], ids=["dense", "sparse"])
def test_padding_and_other_items_change_no_value_and_no_gradient(spare):
    _, start, edges = laps()
    measured = edges.first_from_second.requires_grad_()
    alone = optimise_pose_graph(start, edges).poses

    def padded(field, value):
        filler = field.new_full((1, spare, *field.shape[2:]), value)
        return torch.cat([field, filler], 1).repeat_interleave(2, 0)

    mask = padded(torch.ones(1, 29, dtype=torch.bool), False)
    batch = Edges(padded(edges.pairs, -7), padded(measured, torch.nan), padded(edges.information, torch.nan), mask)
    mask[1] = False
    together = optimise_pose_graph(padded(start, torch.nan), batch).poses
    torch.testing.assert_close(together[:1, :20], alone, atol=1e-9, rtol=0)
    assert torch.equal(together[1:, :20], start)
    gradients = [torch.autograd.grad(poses[:, :20].square().sum(), measured)[0] for poses in (alone, together)]
    torch.testing.assert_close(*gradients)


def test_float32_comes_back_as_float32_and_no_edges_is_fine():
    _, start, edges = laps()
    single = Edges(edges.pairs, edges.first_from_second.float(), edges.information.float())
    torch.testing.assert_close(
        optimise_pose_graph(start.float(), single).poses, optimise_pose_graph(start, edges).poses.float()
    )
    assert torch.equal(optimise_pose_graph(start, Edges(*(field[:, :0] for field in edges[:3]))).poses, start)


@pytest.mark.parametrize("lap", [5, 40])
def test_covariance_of_a_chain_is_the_propagated_one(lap):
    _, start, edges = laps(lap, 4)
    odometry = Edges(*(field[:, : 2 * lap - 1] for field in edges[:3]))
    expected = [torch.zeros(4, 4).double()]
    for step, information in zip(odometry.first_from_second[0], odometry.information[0], strict=True):
        carry = adjoint(invert(step))
        expected.append(carry @ expected[-1] @ carry.T + information.inverse())
    found = pose_covariance(start, odometry, torch.tensor([[0, 3, 2 * lap - 1]]))
    torch.testing.assert_close(found[0], torch.stack([expected[0], expected[3], expected[-1]]))


@pytest.mark.parametrize("width", [3, 4])
def test_chordal_start_recovers_a_noiseless_graph(width):
    truth, _, edges = laps(width=width, noise=0)
    assert between(truth, chordal_start(edges, 20)).abs().max() < 1e-8


def test_bad_edges_are_named():
    _, start, edges = laps()
    with pytest.raises(InputError, match=r"outside 0\.\.4"):
        optimise_pose_graph(start[:, :5], edges)
    with pytest.raises(InputError, match="information: got shape"):
        optimise_pose_graph(start, edges._replace(information=edges.information[0]))


def test_wrong_closures_that_agree_lose_to_the_right_ones_that_they_cross():
    _, start, edges = laps()
    clean = optimise_pose_graph(start, edges)
    for node in range(4):
        edges = extended(edges, [node, node + 14], [0, 0, 0], 1e4 * torch.eye(3))
    spoilt = optimise_pose_graph(start, edges)
    assert spoilt.kept[0].tolist() == [True] * 29 + [False] * 4
    torch.testing.assert_close(spoilt.poses, clean.poses, atol=1e-6, rtol=0)
