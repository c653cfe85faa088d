"""Joint refinement of the gauge on the shared solver, its implicit gradient, and its covariance."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from vin.geometry.robust import Cauchy, Huber, Kernel, Squared, Tukey
from vin.geometry.solver import Solution, attach, solve
from vin.geometry.solver_linear import Hessian
from vin.geometry.solver_residuals import NormalEquations
from vin.modules.two_view_forms import congruent, lifted

KERNELS: dict[str, Callable[[Tensor], Kernel]] = {
    "cauchy": Cauchy,
    "huber": Huber,
    "tukey": Tukey,
    "squared": lambda _: Squared(),
}
THRESHOLDS = {"cauchy": 3.5, "huber": 3.0, "tukey": 6.0, "squared": 1.0}


class Stream(NamedTuple):
    """The vehicle's or the target's sightings, ready for the solver."""

    forms: Tensor
    """``[B, N, T]``"""
    weight: Tensor
    """``[B, T]``"""
    screened: Tensor
    """``[B, T]``: the weight, times the robust one that the closed form gave."""
    sigma: Tensor
    """``[B, 1]``: the unit of the kernel's threshold. With covariances it is 1, unless they are far too small."""
    calibrated: bool
    """Whether covariances were given."""


def _equations(
    forms: list[Tensor], weights: list[Tensor], kernels: list[Kernel], parameters: Tensor
) -> NormalEquations:
    there, costs = lifted(forms, parameters), []

    def reweighted(squared: Tensor, weight: Tensor, kernel: Kernel) -> Tensor:
        cost, robust = kernel(squared)
        costs.append(cost.mul_(weight).sum(1))
        return robust.mul_(weight)

    # Lazily, so that a stream's forms are summed while they are still in the cache.
    gradient, hessian = there.normal(there.total(map(reweighted, there.squared(), weights, kernels)))
    return NormalEquations(sum(costs[1:], costs[0]), gradient.T, _batch_first(hessian))


def _batch_first(hessian: Tensor) -> Hessian:
    return Hessian(hessian.permute(2, 0, 1), len(hessian))


def _descend(
    start: Tensor,
    forms: list[Tensor],
    weights: list[Tensor],
    screened: list[Tensor],
    sigmas: list[Tensor],
    loss: str,
    threshold: float,
    iterations: int,
    tolerance: float,
) -> tuple[Tensor, Tensor]:
    def run(start: Tensor, items: Tensor | slice, iterations: int, convex: bool) -> Solution:
        kernels = [Huber(3 * sigma[items]) if convex else KERNELS[loss](threshold * sigma[items]) for sigma in sigmas]
        own_weights = [weight[items] for weight in (screened if convex else weights)]
        problem = partial(_equations, [form[items] for form in forms], own_weights, kernels)
        enough = max(tolerance, 1e-4) if convex else tolerance
        return solve(problem, start[items], iterations=iterations, tolerance=enough, check_last=False, foresee=True)

    def stage(start: Tensor, together: int, iterations: int, convex: bool) -> tuple[Tensor, Tensor]:
        """All items for as many steps as most need, and then the stragglers alone."""
        parameters, _, _, steps, converged = run(start, slice(None), min(together, iterations), convex)
        stragglers = (~converged).nonzero()[:, 0]
        if len(stragglers) and iterations > together:
            rest = run(parameters, stragglers, iterations - together, convex)
            parameters[stragglers], steps[stragglers] = rest.parameters, steps[stragglers] + rest.steps
        return parameters.contiguous(), steps

    if loss in ("huber", "squared") or iterations == 1:
        return stage(start, 3, iterations, False)
    # A loss that lets go of far views would never take back a precise one that the start misses by many of its own
    # standard deviations. So first comes a convex loss, over the views that the closed form found plausible.
    first = min(10, iterations // 2)
    start, early = stage(start, 2, first, True)
    parameters, steps = stage(start, 6, iterations - first, False)
    return parameters, early + steps


# As an operator, torch.compile sees one node and not a loop whose length depends on the data.
_descend_operator = torch.library.custom_op("vin::refine_gauge", _descend, mutates_args=())


@_descend_operator.register_fake
def _(start: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return start.new_empty(start.shape), start.new_empty(start.shape[0], dtype=torch.long)


def refine(
    streams: list[Stream], start: Tensor, loss: str, threshold: float, iterations: int, tolerance: float
) -> tuple[Tensor, Tensor]:
    """The parameters ``[B, K]`` at the minimum, differentiable, and the steps ``[B]`` taken to it."""
    forms, weights, screened, sigmas, _ = (list(field) for field in zip(*streams, strict=True))
    descend: Callable[..., tuple[Tensor, Tensor]] = _descend_operator if torch.compiler.is_compiling() else _descend
    detached = ([tensor.detach() for tensor in field] for field in (forms, weights, screened, sigmas))
    minimum, steps = descend(start.detach(), *detached, loss, threshold, iterations, tolerance)
    if not any(tensor.requires_grad for tensor in forms + weights):
        return minimum, steps
    kernels = [KERNELS[loss](threshold * sigma) for sigma in sigmas]
    there = lifted(forms, minimum)
    views = list(zip(there.squared(), weights, kernels, strict=True))
    total = there.total([weight * kernel(squared)[1] for squared, weight, kernel in views])
    gradient, approximate = there.normal(total)
    with torch.no_grad():
        true = approximate + there.scatter([2 * weight * kernel.bend(squared) for squared, weight, kernel in views])
        true[0, 0] += there.turning(total)
        at_a_minimum = _batch_first(true).inverse()(gradient.T[..., None]).isfinite().all(1)[:, 0]
        hessian = _batch_first(torch.where(at_a_minimum, true, approximate))
    return attach(minimum, gradient.T, hessian), steps


class Uncertainty(NamedTuple):
    covariance: Tensor
    """``[K, K, B]``"""
    inverse_hessian: Tensor
    """``[K, K, B]``"""
    gain: Tensor
    """``[B]``: how far the sightings move when the vehicle moves 1 m. Near 0 when both are only noise."""
    inliers: Tensor
    """``[B, T]``: the kernel's weight for each sighting of the vehicle."""


class _Influence(NamedTuple):
    """What each view of a stream adds to the sandwich: all ``[B, T]``."""

    inliers: Tensor
    firmness: Tensor
    """To the Hessian."""
    as_stated: Tensor
    """To the scatter, in the shape of its covariance."""
    as_found: Tensor | None
    """To the scatter, in the direction of its error."""


def uncertainty(streams: list[Stream], parameters: Tensor, loss: str, threshold: float) -> Uncertainty:
    """The sandwich covariance of a weighted fit. The vehicle's and the target's parts are independent."""
    there, width = lifted([stream.forms for stream in streams], parameters), (parameters.shape[1] - 1) // len(streams)
    parts = [
        _influence(stream, squared, KERNELS[loss](threshold * stream.sigma), width, size)
        for stream, squared, size in zip(streams, there.squared(), (1 + width, width), strict=False)
    ]
    inliers, firmness, as_stated, as_found = zip(*parts, strict=True)
    total = there.total(firmness)
    hessian, scatter = there.normal(total)[1].permute(2, 0, 1), there.normal(there.total(as_stated))[1]
    if any(weight is not None for weight in as_found):
        scatter = scatter + there.scatter(as_found)
    diagonal = hessian.detach().diagonal(dim1=1, dim2=2)
    ridged = hessian + torch.diag_embed(torch.where(diagonal > 1e-100, 1e-12 * diagonal, 1.0))
    inverse = torch.linalg.inv_ex(ridged).inverse.permute(1, 2, 0).contiguous()
    with torch.no_grad():
        gain, used = 1 + there.turning(total) * inverse[0, 0], streams[0].weight.sign()
    return Uncertainty(congruent(inverse, scatter), inverse, gain, used.mul_(inliers[0]))


def _influence(stream: Stream, squared: Tensor, kernel: Kernel, width: int, size: int) -> _Influence:
    """For a stream of points with ``width`` coordinates, that fixes ``size`` parameters."""
    inliers, bend = kernel(squared)[1], kernel.bend(squared)
    weight = inliers * stream.weight
    if stream.calibrated:
        # An error is as large as its covariance says, unless it is plainly larger.
        variance = stream.sigma.square()
        excess = torch.add(-6 * variance, squared, alpha=1 / width).relu_()
        # Such an error also holds the fit less firmly than its weight says.
        firmness = torch.addcmul(inliers, excess, bend, value=2).relu_() * stream.weight
        return _Influence(inliers, firmness, (variance + excess).mul_(inliers).mul_(weight), None)
    total, squares = weight.sum(1, True) + 1e-100, weight * weight
    count = total.square() / (squares.sum(1, True) + 1e-100)
    # Fitting shrinks the errors; a robust cost is flatter than its weights say; and a scatter that was itself
    # estimated must be widened to keep its coverage, as Student's t is wider than the normal.
    shrinkage = count / (count - size / width).clamp(min=0.25)
    curvature = total + (stream.weight * squared).mul_(bend).sum(1, True) * (2 / width)
    flatness = total / torch.maximum(curvature, total / 2)
    widening = shrinkage * flatness.square() * (1 + (size + 2) / (count + 1))
    # The errors themselves say how they lean. Few of them would say it badly, so round errors are mixed in.
    believed = widening * count / (count + 8)
    as_round = (squared + 1e-24 * width).mul_(squares).mul_((widening - believed) / width)
    return _Influence(inliers, weight, as_round, squares * believed)
