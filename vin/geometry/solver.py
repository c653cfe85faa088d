"""The robust Gauss-Newton solver behind the gauge, tracking and the pose graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vin.geometry.solver_linear import Hessian, conjugate_gradients
from vin.geometry.solver_residuals import NormalEquations, Residuals, normal_equations

__all__ = ["Problem", "Residuals", "Solution", "solve"]

Problem = Callable[[Tensor], Sequence[Residuals] | NormalEquations]
"""Maps parameters ``[B, K]`` to the residuals there, or to their sums where its structure gives a shorter way."""


class Solution(NamedTuple):
    parameters: Tensor
    """``[B, K]``"""
    hessian: Hessian
    """``hessian.dense()`` is the parameters' information ``[B, K, K]``. Its gradient holds the parameters fixed."""
    cost: Tensor
    """``[B]``"""
    steps: Tensor
    """``[B]``: the steps that each item tried."""
    converged: Tensor
    """``[B]``"""


def solve(
    problem: Problem,
    start: Tensor,
    *,
    iterations: int = 50,
    tolerance: float | None = None,
    check_last: bool = True,
    exact_gradient: bool = True,
    active: Tensor | None = None,
    foresee: bool = False,
) -> Solution:
    """Minimise a sum of robust costs by reweighted Gauss-Newton steps, each item on its own.

    A step that raises an item's cost is taken back and tried at a quarter of its length. Gradients reach every
    tensor that ``problem`` uses, by the implicit function theorem, so their memory does not grow with
    ``iterations``. They do not reach ``start``, which a minimum does not depend on.

    Args:
        problem: gives the residuals and their Jacobians.
        start: ``[B, K]``.
        iterations: the most steps.
        tolerance: an item stops once no parameter moves by more. By default 1e-9 in float64, else 1e-5.
        check_last: evaluate the last step too. Without it, n steps cost n evaluations, and the Hessian and cost
            are those before the last step.
        exact_gradient: differentiate with the true Hessian. Otherwise the Gauss-Newton one stands in, which is
            cheaper, and right for small residuals.
        active: ``[B]``; the other items stay at ``start``.
        foresee: also stop once an item's steps shrink so fast that those to come add up to less than ``tolerance``,
            and add them to its last one.

    >>> points = torch.tensor([[[1.0], [2.0], [6.0]]])
    >>> solve(lambda mean: [Residuals(mean[:, None] - points, torch.ones(1, 3, 1, 1))], torch.zeros(1, 1)).parameters
    tensor([[3.]])
    """
    size, start = start.shape[1], start.detach()
    if tolerance is None:
        tolerance = 1e-9 if start.dtype == torch.float64 else 1e-5
    with full_precision(start):
        equations = _evaluate(problem, start)
        with torch.no_grad():
            solution = _descend(problem, start, equations, iterations, tolerance, check_last, active, foresee)
        if not equations.gradient.requires_grad:
            return solution
        probe = solution.parameters.detach().requires_grad_(exact_gradient)
        cost, gradient, hessian = _evaluate(problem, probe)
        parameters = _Implicit.apply(gradient, probe, Hessian(hessian.values.detach(), size, hessian.positions))
    return Solution(parameters, hessian, cost, solution.steps, solution.converged)


def full_precision(tensor: Tensor) -> AbstractContextManager[Any]:
    """Turns off autocast on the tensor's device, and TF32."""
    device = tensor.device.type
    plain = torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()
    if torch.compiler.is_compiling():
        return plain
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    return _without_tf32(plain, backends) if any(x.fp32_precision in ("tf32", "bf16") for x in backends) else plain


@contextmanager
def _without_tf32(plain: AbstractContextManager[Any], backends: tuple[Any, ...]) -> Iterator[None]:
    """Torch has one switch for all backends and one for each, and refuses to run while the two disagree."""
    own = [backend.fp32_precision for backend in backends]
    try:
        shared = torch.get_float32_matmul_precision()
    except RuntimeError:  # only the backends' own were set
        shared = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        with plain:
            yield
    finally:
        torch.set_float32_matmul_precision(shared)
        for backend, precision in zip(backends, own, strict=True):
            backend.fp32_precision = precision


def attach(minimum: Tensor, gradient: Tensor, true_hessian: Hessian) -> Tensor:
    """Give a ``minimum`` its implicit gradient, where the true Hessian is at hand. `torch.compile` can trace this."""
    change = true_hessian.inverse()((gradient - gradient.detach())[..., None])[..., 0]
    return minimum - change.nan_to_num(0.0, 0.0, 0.0)


def _evaluate(problem: Problem, parameters: Tensor) -> NormalEquations:
    there = problem(parameters)
    return there if isinstance(there, NormalEquations) else normal_equations(there, parameters.shape[1])


def newton_step(hessian: Tensor, gradient: Tensor) -> Tensor:
    """One step ``[..., K]`` from dense normal equations ``[..., K, K]`` and ``[..., K, 1]``; 0 where they fail.

    This is for loops that choose their residuals afresh at each step, so that no two costs can be compared.
    """
    return -torch.linalg.solve_ex(hessian, gradient).result[..., 0].nan_to_num(0.0, 0.0, 0.0)


def _descent(equations: NormalEquations, wanted: Tensor | None) -> Tensor:
    return -equations.hessian.inverse(wanted)(equations.gradient[..., None])[..., 0]


def _to_come(previous: Tensor, length: Tensor) -> Tensor:
    """The later steps' sum as a share of this one, if they keep shrinking as it did. At most 1."""
    return length / torch.maximum(previous - length, length).clamp(min=torch.finfo(length.dtype).tiny)


def _descend(
    problem: Problem,
    parameters: Tensor,
    equations: NormalEquations,
    iterations: int,
    tolerance: float,
    check_last: bool,
    active: Tensor | None,
    foresee: bool,
) -> Solution:
    cost, hessian, size = equations.cost, equations.hessian, parameters.shape[1]
    steps = torch.zeros_like(cost, dtype=torch.long)
    converged = torch.zeros_like(cost, dtype=torch.bool)
    running = ~converged if active is None else active
    # Near a minimum, costs differ by rounding error alone, which must not veto a step.
    slack = 1 + (1e-11 if cost.dtype == torch.float64 else 1e-5)
    step, previous = _descent(equations, running), None
    for iteration in range(iterations):
        length = step.abs().amax(1)
        running = running & (length < torch.inf)
        steps = steps + running
        if foresee and previous is not None:
            to_come = _to_come(previous, length)
            # The first steps may shrink faster than the rest, so no more than tenfold is believed.
            arrived = running & (length * to_come.clamp(min=0.1) <= tolerance)
            step = torch.addcmul(step, step, (to_come * arrived)[:, None])
        else:
            arrived = running & (length <= tolerance)
        trial, previous = torch.where(running[:, None], parameters + step, parameters), length
        converged, running = converged | arrived, running ^ arrived
        last = iteration == iterations - 1
        # Asking whether any item still runs stalls a GPU, so the shortest solves do not ask.
        remaining = int(running.sum()) if iterations > 2 else len(running)
        if remaining == 0 or (last and not check_last):
            return Solution(trial, hessian, cost, steps, converged)
        parameters = torch.where(arrived[:, None], trial, parameters)
        equations = _evaluate(problem, trial)
        better = running & (equations.cost <= cost * slack)
        parameters, cost = torch.where(better[:, None], trial, parameters), torch.where(better, equations.cost, cost)
        values = torch.where(
            better.view(-1, *[1] * (hessian.values.ndim - 1)), equations.hessian.values, hessian.values
        )
        hessian = Hessian(values, size, hessian.positions)
        if last:
            break
        step = torch.where(better[:, None], _descent(equations, better), step / 4)
    return Solution(parameters, hessian, cost, steps, converged)


class _Implicit(torch.autograd.Function):
    """At a minimum the cost's gradient g stays zero, so a change of the data moves it by ``-inverse(H) dg``."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, probe: Tensor, hessian: Hessian) -> Tensor:
        ctx.save_for_backward(gradient, probe)
        ctx.hessian = hessian
        return probe.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        gradient, probe = ctx.saved_tensors
        inverse = ctx.hessian.inverse()
        upstream = upstream.masked_fill(ctx.hessian.diagonal() == 0, 0.0)
        if not probe.requires_grad:
            return -inverse(upstream[..., None])[..., 0].nan_to_num(0.0, 0.0, 0.0), None, None

        def true_hessian_times(vector: Tensor) -> Tensor:
            return torch.autograd.grad(gradient, probe, vector, retain_graph=True)[0]

        return -conjugate_gradients(true_hessian_times, inverse, upstream), None, None
