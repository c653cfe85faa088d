import numpy as np
import pytest
import torch
from scipy.optimize import least_squares

from vin.geometry.robust import Cauchy, FlatCauchy, Huber, Squared, Tukey
from vin.geometry.solver import Residuals, solve

KERNELS = [Squared(), Huber(1.5), Cauchy(1.5), FlatCauchy(1.5), Tukey(5.0)]


def decay_samples(batch=3, count=20, dtype=torch.float64):
    times = torch.linspace(0, 2, count, dtype=dtype)
    samples = 2 * torch.exp(-1.5 * times) + 0.05 * torch.randn(batch, count, dtype=dtype)
    samples[:, 3] += 1
    return times, samples


def decay(times, samples, **fields):
    def problem(parameters):
        curve = torch.exp(-parameters[:, 1:] * times)
        jacobian = torch.stack([curve, -parameters[:, :1] * times * curve], -1)
        return [Residuals((parameters[:, :1] * curve - samples)[..., None], jacobian[:, :, None], **fields)]

    return problem


def near(batch=3, dtype=torch.float64):
    return torch.tensor([1.9, 1.4], dtype=dtype).repeat(batch, 1)


@pytest.mark.parametrize("kernel", KERNELS)
def test_weight_and_bend_are_the_derivatives_of_the_cost(kernel):
    squared = torch.tensor([0.0, 1e-9, 0.5, 2.0, 10.0, 1e4], dtype=torch.float64, requires_grad=True)
    cost, weight = kernel(squared)
    torch.testing.assert_close(torch.autograd.grad(cost.sum(), squared, retain_graph=True)[0], weight)
    torch.testing.assert_close(torch.autograd.grad((weight + 0 * squared).sum(), squared)[0], kernel.bend(squared))
    assert cost[1].item() == pytest.approx(1e-9, rel=1e-8, abs=0)


@pytest.mark.parametrize(("kernel", "loss"), [(None, "linear"), (Huber(1.5), "huber"), (Cauchy(1.5), "cauchy")])
def test_matches_scipy_from_a_far_start(kernel, loss):
    times, samples = decay_samples(1)
    problem = decay(times, samples, kernel=kernel, information=torch.full_like(samples, 400.0))
    ours = solve(problem, torch.tensor([[0.3, 6.0]], dtype=torch.float64), iterations=100)

    def errors(x):
        return 20 * (x[0] * np.exp(-x[1] * times.numpy()) - samples[0].numpy())

    theirs = least_squares(errors, [2, 1.5], loss=loss, f_scale=1.5, xtol=1e-14, ftol=1e-14, gtol=1e-14)
    assert ours.converged.all()
    np.testing.assert_allclose(ours.parameters[0], theirs.x, atol=1e-6)
    assert ours.cost.item() == pytest.approx(2 * theirs.cost)


@pytest.mark.parametrize("make_kernel", [Huber, Cauchy, FlatCauchy, Tukey])
def test_implicit_gradients_are_exact(make_kernel):
    times, samples = decay_samples(2, 10)

    def fit(samples, information, weight, threshold):
        problem = decay(times, samples, kernel=make_kernel(threshold), information=information, weight=weight)
        return solve(problem, near(2), tolerance=1e-13).parameters

    inputs = [samples, 300 + 100 * torch.rand_like(samples), 1 + torch.rand_like(samples), samples.new_tensor(5.0)]
    assert torch.autograd.gradcheck(fit, [x.requires_grad_() for x in inputs], fast_mode=True)


def test_the_cheap_gradient_is_exact_where_residuals_vanish():
    times = torch.linspace(0, 2, 8, dtype=torch.float64)
    samples = (2 * torch.exp(-1.5 * times))[None].requires_grad_()
    assert torch.autograd.gradcheck(lambda x: solve(decay(times, x), near(1), exact_gradient=False).parameters, samples)


def test_an_item_is_untouched_by_its_neighbours_and_by_padding():
    times, samples = decay_samples()
    alone = solve(decay(times[:15], samples[:1, :15], kernel=Huber(0.1)), near(1))
    samples[0, 15:] = samples[1, 0] = torch.nan
    mask = torch.ones_like(samples, dtype=torch.bool)
    mask[0, 15:] = mask[2] = False
    together = solve(decay(times, samples, kernel=Huber(0.1), mask=mask), near())
    torch.testing.assert_close(together.parameters[:1], alone.parameters, atol=1e-14, rtol=0)
    assert together.steps[0] == alone.steps[0]
    assert together.converged.tolist() == [True, False, True]
    assert torch.equal(together.parameters[1:], near(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_unobserved_direction_stays_still(dtype):
    normal = torch.tensor([0.6, 0.8], dtype=dtype)

    def corridor(position):
        information = torch.outer(normal, normal).expand(1, 1, 2, 2)
        return [Residuals(position[:, None] - 1, torch.eye(2, dtype=dtype).expand(1, 1, 2, 2), information)]

    found = solve(corridor, torch.zeros(1, 2, dtype=dtype)).parameters[0]
    assert found @ normal == pytest.approx(1.4, abs=1e-5)
    assert abs(found[0] * 0.8 - found[1] * 0.6) < 0.1


def test_one_unchecked_step_costs_one_evaluation_and_gives_the_hessian():
    design, observed, calls = torch.randn(2, 30, 1, 3), torch.randn(2, 30, 1), []

    def linear(x):
        calls.append(x)
        return [Residuals((design * x[:, None, None]).sum(-1) - observed, design)]

    with torch.autocast("cpu"):
        solution = solve(linear, torch.zeros(2, 3), iterations=1, check_last=False)
    assert len(calls) == 1
    torch.testing.assert_close(solution.parameters, torch.linalg.lstsq(design[:, :, 0], observed).solution[..., 0])
    torch.testing.assert_close(solution.hessian.dense(), design[:, :, 0].mT @ design[:, :, 0])


def test_blocks_may_cover_different_parameters():
    ones, goal = torch.ones(1, 1, 1, 1), torch.tensor([[3.0, 4.0, 5.0]])

    def problem(x):
        errors = (x - goal)[:, None]
        return [
            Residuals(errors[..., :1], ones),
            Residuals(errors[..., 1:2], ones, columns=1),
            Residuals(errors[..., 2:], ones, columns=torch.tensor([[[2]]])),
        ]

    torch.testing.assert_close(solve(problem, torch.zeros(1, 3)).parameters, goal)


def test_foresight_saves_steps_and_keeps_the_accuracy():
    points = torch.randn(50, 30, 1, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def fit(**options):
        def problem(mean):
            return [Residuals(mean[:, None] - points, torch.ones_like(points)[..., None], kernel=Cauchy(3.0))]

        return solve(problem, torch.ones(50, 1, dtype=torch.float64), **options)

    minimum, plain, foreseen = fit(tolerance=1e-14), fit(tolerance=1e-6), fit(tolerance=1e-6, foresee=True)
    assert foreseen.converged.all() and foreseen.steps.sum() < 0.95 * plain.steps.sum()
    torch.testing.assert_close(foreseen.parameters, minimum.parameters, atol=1e-8, rtol=0)
