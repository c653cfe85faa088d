import math

import numpy as np
import pytest
import torch
from scipy.optimize import least_squares

from vin.errors import InputError
from vin.geometry.yaw_pose import turn, wrap
from vin.modules.two_view_gauge import Gauge, TwoViewGauge

LOSSES = ["tukey", "huber", "cauchy", "squared"]
widths = pytest.mark.parametrize("width", [2, 3])


def scene(batch=3, views=20, width=2, noise=0.02, yaw=None):
    """The three inputs, and the true (yaw, translation, target)."""
    truth = 2 * torch.randn(batch, 1 + 2 * width, dtype=torch.float64)
    truth[:, 0] = wrap(truth[:, 0]) if yaw is None else yaw
    world = torch.randn(batch, views, width, dtype=torch.float64)
    points = (world, truth[:, None, 1 + width :].expand_as(world))
    seen = [turn(-truth[:, :1], p - truth[:, None, 1 : 1 + width]) + noise * torch.randn_like(world) for p in points]
    return [world, *seen], truth


def covariances(like, sigma=0.02):
    roots = torch.eye(like.shape[2]) + 0.3 * torch.randn(*like.shape, like.shape[2], dtype=like.dtype)
    return sigma**2 * (roots @ roots.mT + 0.2 * torch.eye(like.shape[2]))


vector = Gauge.vector


def error(gauge, truth):
    difference = vector(gauge) - truth
    return torch.cat([wrap(difference[:, :1]), difference[:, 1:]], 1).abs().amax(1)


@widths
@pytest.mark.parametrize("iterations", [0, 100])
@pytest.mark.parametrize("views", [2, 3, 30])
def test_noiseless_recovery_at_any_yaw(width, iterations, views):
    inputs, truth = scene(25, views, width, 0, torch.linspace(-math.pi, math.pi, 25, dtype=torch.float64))
    gauge = TwoViewGauge(iterations=iterations)(*inputs)
    assert error(gauge, truth).max() < 1e-12
    assert gauge.valid.all()
    assert gauge.covariance.isfinite().all()


def test_a_noiseless_line_uses_its_ends():
    world = torch.linspace(0, 1, 50, dtype=torch.float64)[None, :, None] * torch.tensor([1.0, 2.0])
    gauge = TwoViewGauge()(world, world + 1)
    assert sorted(gauge.pair[0].tolist()) == [0, 49]
    assert gauge.target is None
    assert gauge.covariance.shape == (1, 3, 3)


@widths
def test_estimate_and_covariance_match_scipy(width):
    (world, vehicle, target), truth = scene(1, 20, width)
    spreads = [covariances(world), covariances(world)]
    roots = [torch.linalg.cholesky(spread).inverse() for spread in spreads]

    def errors(x):
        x = torch.from_numpy(x)
        pairs = zip((world, x[1 + width :]), (vehicle, target), roots, strict=True)
        return torch.cat([w @ (turn(-x[0], p - x[1 : 1 + width]) - s)[..., None] for p, s, w in pairs]).flatten()

    theirs = least_squares(errors, truth[0].numpy(), "3-point", xtol=1e-14, ftol=1e-14)
    ours = TwoViewGauge("squared")(world, vehicle, target, vehicle_covariance=spreads[0], target_covariance=spreads[1])
    information = theirs.jac.T @ theirs.jac
    assert error(ours, torch.from_numpy(theirs.x)) < 1e-7
    np.testing.assert_allclose(ours.covariance[0].diagonal(), np.linalg.inv(information).diagonal(), rtol=0.15)
    of_gauge = np.linalg.inv(information)[: 1 + width, : 1 + width]
    assert ours.condition.item() == pytest.approx(np.linalg.cond(of_gauge), rel=1e-4)


@pytest.mark.parametrize("iterations", [0, 100])
@pytest.mark.parametrize("spoilt", [0, 1, 2], ids=["world", "vehicle", "target"])
@pytest.mark.parametrize("size", [2, 1e4])
def test_outliers_at_the_farthest_views_do_no_harm(iterations, spoilt, size):
    inputs, truth = scene(30, 40, noise=0.005)
    farthest = inputs[0].norm(dim=-1).argsort(1, descending=True)[:, :8, None].expand(-1, -1, 2)
    inputs[spoilt] = inputs[spoilt].scatter_add(1, farthest, size * torch.randn(30, 8, 2).double())
    assert error(TwoViewGauge(iterations=iterations)(*inputs), truth).max() < (0.03 if iterations else 0.1)


def test_the_noise_level_survives_half_the_views_being_outliers():
    (world, vehicle, target), truth = scene(30, 80, noise=0.01)
    target[:, :42] += 2 * torch.randn(30, 42, 2)
    assert error(TwoViewGauge()(world, vehicle, target), truth).max() < 0.02


def test_a_vehicle_that_mostly_stands_still_is_aligned_by_its_few_moves():
    (world, vehicle, target), truth = scene(50, 60, noise=0)
    world[:, :55], vehicle[:, :55] = world[:, 54:55].clone(), vehicle[:, 54:55].clone()
    gauge = TwoViewGauge()(world, vehicle + 0.005 * torch.randn_like(vehicle), target)
    assert error(gauge, truth).max() < 0.05


def test_a_few_precise_views_are_not_taken_for_outliers():
    (world, vehicle, target), truth = scene(40, 40, noise=0)
    sigma = torch.where(torch.arange(40) % 8 == 0, 1e-4, 0.1).double()[:, None]
    spread = (sigma**2)[..., None] * torch.eye(2)
    noisy = [seen + sigma * torch.randn_like(seen) for seen in (vehicle, target)]
    gauge = TwoViewGauge()(world, *noisy, vehicle_covariance=spread, target_covariance=spread)
    assert error(gauge, truth).max() < 2e-3


def test_covariances_that_are_far_too_small_still_give_the_fit():
    inputs, truth = scene(20, 40)
    tiny = 1e-10 * torch.eye(2)
    assert error(TwoViewGauge()(*inputs, vehicle_covariance=tiny, target_covariance=tiny), truth).max() < 0.06


@pytest.mark.parametrize(("loss", "iterations"), [*((loss, 100) for loss in LOSSES), ("cauchy", 0)])
@pytest.mark.parametrize(("width", "calibrated"), [(2, False), (3, True)])
def test_gradients_reach_every_input(loss, iterations, width, calibrated):
    inputs, _ = scene(2, 9, width, noise=0.1)
    inputs[1][:, 4] += 1
    inputs.append(0.5 + torch.rand(2, 9, 2).double())
    inputs += [covariances(inputs[0], 0.1), covariances(inputs[0], 0.1)] if calibrated else []
    layer = TwoViewGauge(loss, iterations=iterations, tolerance=1e-13)

    def run(world, vehicle, target, weights, of_vehicle=None, of_target=None):
        gauge = layer(
            world, vehicle, target, weights=weights, vehicle_covariance=of_vehicle, target_covariance=of_target
        )
        return vector(gauge), 100 * gauge.covariance

    assert torch.autograd.gradcheck(run, [x.requires_grad_() for x in inputs], fast_mode=True)


def test_saved_tensors_do_not_grow_with_the_steps():
    inputs, _ = scene()

    def saved(iterations):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            gauge = TwoViewGauge(iterations=iterations, tolerance=0)(*(x.requires_grad_() for x in inputs))
        return sum(sizes), gauge.steps.max()

    (few, few_steps), (many, many_steps) = saved(3), saved(40)
    assert many_steps > 4 * few_steps
    assert few == many


@pytest.mark.parametrize("trouble", ["still", "masked", "one view", "nan", "no target", "bad covariance"])
@widths
def test_a_hopeless_item_is_flagged_and_harms_nothing(trouble, width):
    inputs, _ = scene(3, 20, width)
    mask, spread = torch.ones(3, 20, dtype=torch.bool), covariances(inputs[0])
    if trouble == "still":
        for points in inputs[:2]:
            points[1, :, :2] = points[1, :1, :2].clone()
    mask[1, {"masked": 0, "one view": 1}.get(trouble, 20) :] = False
    if trouble in ("nan", "no target"):
        inputs[1 if trouble == "nan" else 2][1] = torch.nan
    if trouble == "bad covariance":
        spread[1, 3] *= -1

    def run(items):
        leaves = [x[items].clone().requires_grad_() for x in (*inputs, spread, mask.double())]
        gauge = TwoViewGauge()(*leaves[:3], mask=mask[items], vehicle_covariance=leaves[3], weights=leaves[4])
        gradients = torch.autograd.grad(vector(gauge).sum() + gauge.covariance.sum(), leaves)
        return gauge, [vector(gauge), gauge.covariance, gauge.condition, *gradients]

    (gauge, together), (_, apart) = run([0, 1, 2]), run([0, 2])
    assert gauge.valid.tolist() == [True, False, True]
    for with_it, without_it in zip(together, apart, strict=True):
        assert with_it.isfinite().all()
        torch.testing.assert_close(with_it[[0, 2]], without_it)


@pytest.mark.parametrize("covariance", [None, 0.02**2 * torch.eye(2)])
def test_noise_in_both_frames_is_not_taken_for_motion(covariance):
    world, relay = 0.02 * torch.randn(2, 200, 60, 2)
    assert TwoViewGauge(iterations=20)(world, relay, vehicle_covariance=covariance).valid.float().mean() < 0.02


def test_a_batch_too_large_for_the_cache_gives_the_same_answers():
    inputs, _ = scene(5, 20_000)
    layer, spread = TwoViewGauge("huber"), 4e-4 * torch.eye(2)
    whole = layer(*inputs[:2], vehicle_covariance=spread)
    last = layer(*(x[-1:] for x in inputs[:2]), vehicle_covariance=spread)
    torch.testing.assert_close(vector(whole)[-1:], vector(last), atol=1e-12, rtol=0)


def test_masked_nan_and_zero_weights_equal_leaving_views_out():
    inputs, _ = scene()
    mask = torch.arange(20) % 3 > 0
    kept = [x[:, mask].requires_grad_() for x in inputs]
    expected = TwoViewGauge()(*kept)
    holed = [x.masked_fill(~mask[:, None], torch.nan).requires_grad_() for x in inputs]
    masked = TwoViewGauge()(*holed, mask=mask.expand(3, -1))
    for gauge in (masked, TwoViewGauge()(*inputs, weights=7 * mask.expand(3, -1).double())):
        torch.testing.assert_close(vector(gauge), vector(expected), atol=1e-12, rtol=0)
        torch.testing.assert_close(gauge.covariance, expected.covariance)
    gradients = torch.autograd.grad(vector(masked).sum(), holed), torch.autograd.grad(vector(expected).sum(), kept)
    for found, wanted in zip(*gradients, strict=True):
        torch.testing.assert_close(found[:, mask], wanted)
        assert not found[:, ~mask].any()


def test_the_relay_frame_the_worlds_origin_and_the_order_of_views_mean_nothing():
    (world, vehicle, target), _ = scene()
    expected = TwoViewGauge()(world, vehicle, target)
    order, far = torch.randperm(20), torch.tensor([5e5, 4e6], dtype=torch.float64)
    moved = [turn(world.new_tensor(2.5), seen[:, order]) + 100 for seen in (vehicle, target)]
    torch.testing.assert_close(TwoViewGauge()(world[:, order] + far, *moved).target - far, expected.target)


def test_a_given_start_reaches_the_same_minimum():
    inputs, truth = scene()
    layer = TwoViewGauge("huber")
    warm, cold = layer(*inputs), layer(*inputs, start=truth + 2)
    assert error(cold, vector(warm)).max() < 1e-7
    assert (cold.steps > warm.steps).all()
    assert error(TwoViewGauge(iterations=0)(*inputs, start=truth), truth).max() < 1e-12


@pytest.mark.parametrize("iterations", [0, 100])
def test_a_start_that_is_not_finite_gives_way_to_the_closed_form(iterations):
    inputs, start = scene()
    start[0, 0], start[1, 4] = torch.nan, torch.inf
    layer = TwoViewGauge(iterations=iterations)
    torch.testing.assert_close(vector(layer(*inputs, start=start))[:2], vector(layer(*inputs))[:2])


def test_a_long_sequence_needs_no_square_table():
    inputs, truth = scene(1, 100_000)
    assert error(TwoViewGauge()(*inputs), truth) < 2e-3


def test_autocast_half_and_strided_inputs():
    inputs = [x.half() for x in scene()[0]]
    expected = TwoViewGauge()(*(x.double() for x in inputs))
    with torch.autocast("cpu"):
        gauge = TwoViewGauge()(*(x.transpose(0, 1).contiguous().transpose(0, 1) for x in inputs))
    torch.testing.assert_close(vector(gauge), vector(expected).float())


def test_an_empty_batch():
    assert vector(TwoViewGauge()(*scene(0)[0])).shape == (0, 5)


def test_compiles_as_one_graph():
    inputs = [x.requires_grad_() for x in scene()[0][:2]]
    compiled = torch.compile(TwoViewGauge(), fullgraph=True, backend="eager")
    found, expected = compiled(*inputs).translation, TwoViewGauge()(*inputs).translation
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found.sum(), inputs), torch.autograd.grad(expected.sum(), inputs))


@pytest.mark.parametrize(
    "keywords",
    [{"mask": torch.ones(3, 20)}, {"weights": torch.ones(20)}, {"vehicle_covariance": torch.ones(3, 2, 2)}],
)
def test_bad_arguments_are_named(keywords):
    with pytest.raises(InputError, match=next(iter(keywords))):
        TwoViewGauge()(*scene()[0], **keywords)


@pytest.mark.parametrize(
    "setting", [{"loss": "l1"}, {"threshold": 0}, {"iterations": -1}, {"tolerance": math.nan}, {"min_displacement": -1}]
)
def test_bad_settings_are_named(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        TwoViewGauge(**setting)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("learned", range(6))
def test_each_input_alone_gets_its_gradient_and_none_is_changed(loss, learned):
    inputs, _ = scene(2, 9, noise=0.1)
    inputs = [x.permute(2, 0, 1).contiguous().permute(1, 2, 0) for x in inputs]  # the layout that needs no copy
    inputs += [0.5 + torch.rand(2, 9).double(), covariances(inputs[0], 0.1), covariances(inputs[0], 0.1)]
    inputs[2][0, 3] = torch.nan
    before = [x.clone() for x in inputs]

    def run(*given):
        names = "vehicle_world", "vehicle_relay", "target_relay", "weights", "vehicle_covariance", "target_covariance"
        gauge = TwoViewGauge(loss)(**dict(zip(names, given, strict=True)))
        return vector(gauge).sum() + gauge.covariance.sum() + gauge.inliers.sum()

    leaves = [x.clone().requires_grad_() for x in inputs]
    expected = run(*leaves)
    torch.testing.assert_close(run(*inputs), expected)
    inputs[learned].requires_grad_()
    found = torch.autograd.grad(run(*inputs), inputs[learned])
    torch.testing.assert_close(found, torch.autograd.grad(expected, leaves[learned]))
    torch.testing.assert_close(inputs, before, rtol=0, atol=0, equal_nan=True)


def test_results_without_gradients_are_ordinary_tensors():
    gauge, scale = TwoViewGauge()(*scene()[0]), torch.ones((), requires_grad=True)
    assert not any(field.is_inference() for field in gauge)
    (scale * gauge.yaw).sum().backward()
    torch.testing.assert_close(scale.grad, gauge.yaw.sum().float())


@pytest.mark.parametrize("loss", LOSSES)
def test_stopping_early_keeps_to_the_tolerance(loss):
    inputs, _ = scene(100, 40)
    inputs[1][:, :4] += torch.randn(100, 4, 2)
    minimum = TwoViewGauge(loss, tolerance=1e-13)(*inputs)
    assert error(TwoViewGauge(loss)(*inputs), vector(minimum)).quantile(0.95) < 1e-6


@pytest.mark.parametrize("unit", [1e-3, 1e6])
def test_the_same_pair_is_chosen_in_any_unit(unit):
    inputs, _ = scene(20, 40)
    inputs[1][:, :8] += 3
    layer = TwoViewGauge(iterations=0)
    assert torch.equal(layer(*(unit * x for x in inputs)).pair, layer(*inputs).pair)


@widths
@pytest.mark.parametrize("junk", [math.nan, math.inf, -math.inf])
def test_a_covariance_with_one_bad_entry_counts_only_where_its_view_does(width, junk):
    inputs, _ = scene(2, 20, width)
    spread, mask = covariances(inputs[0]), torch.ones(2, 20, dtype=torch.bool)
    mask[0, 3] = False
    expected = TwoViewGauge()(*inputs, mask=mask, vehicle_covariance=spread)
    spread[:, 3, 0, 1] = junk
    gauge = TwoViewGauge()(*inputs, mask=mask, vehicle_covariance=spread.requires_grad_())
    assert gauge.valid.tolist() == [True, False]
    torch.testing.assert_close(vector(gauge)[0], vector(expected)[0])
    assert torch.autograd.grad(vector(gauge).sum(), spread)[0].isfinite().all()
