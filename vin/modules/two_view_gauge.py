"""Yaw and translation between two frames, and a target seen from one of them."""

from __future__ import annotations

import math
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vin.errors import InputError
from vin.geometry.yaw_pose import turn, wrap
from vin.modules.two_view_anchor import Anchor, closed_form
from vin.modules.two_view_forms import congruent
from vin.modules.two_view_refine import KERNELS, THRESHOLDS, Uncertainty, refine, uncertainty
from vin.modules.two_view_sightings import Sightings, read_sightings

_UNSEEN_VARIANCE = 1e12
_WORST_CONDITION = 1e16
_VIEWS_IN_CACHE = 55_000  # for each thread; larger blocks are also mapped afresh by the allocator at every call


class Gauge(NamedTuple):
    """``world = translation + R(yaw) relay``. Everything is finite, even where ``valid`` is false."""

    yaw: Tensor
    """``[B]``, in ``[-pi, pi]``."""
    translation: Tensor
    """``[B, D]``"""
    target: Tensor | None
    """``[B, D]``, in the world; None if no target was given."""
    valid: Tensor
    """``[B]``: the vehicle moved enough to tell the yaw from noise, and the target, if any, was seen."""
    covariance: Tensor
    """``[B, K, K]``, over yaw, translation and the target if there is one."""
    condition: Tensor
    """``[B]``: of the information about yaw and translation, in radians and metres. It has no gradient."""
    inliers: Tensor
    """``[B, T]``: the robust weight of each sighting of the vehicle, from 0 to 1."""
    pair: Tensor
    """``[B, 2]``: the views that gave the closed form."""
    steps: Tensor
    """``[B]``: refinement steps."""

    def vector(self) -> Tensor:
        """``[B, K]``: yaw, translation and target, in the covariance's order."""
        return torch.cat([self.yaw[:, None], self.translation, *([] if self.target is None else [self.target])], 1)


class _Inputs(NamedTuple):
    vehicle_world: Tensor
    vehicle_relay: Tensor
    target_relay: Tensor | None
    mask: Tensor | None
    weights: Tensor | None
    vehicle_covariance: Tensor | None
    target_covariance: Tensor | None
    start: Tensor | None

    def rows(self, first: int, count: int) -> _Inputs:
        return _Inputs._make(None if field is None else field[first : first + count] for field in self)


class TwoViewGauge(nn.Module):
    r"""Align a relay's frame with the world, from a vehicle whose path is known in both.

    Two views give the gauge in closed form, whatever the yaw. From there the solver minimises

    .. math:: \sum_k w_k \rho(\|R^T (q_k - x) - v_k\|^2_{V_k^{-1}}) + w_k \rho(\|R^T (p - x) - t_k\|^2_{T_k^{-1}})

    over the yaw of R, the translation x and the target p. The work is done in float64.

    Args:
        loss: ``"cauchy"``, ``"huber"``, ``"tukey"`` or ``"squared"``.
        threshold: of the loss, in standard deviations; by default 3.5, 3 and 6. Without covariances, or with ones
            that are far too small, the standard deviation comes from the closed form's errors.
        iterations: the most refinement steps; 0 gives the closed form alone.
        tolerance: metres and radians. An item stops once its step, or the sum foreseen of those to come, is this small.
        min_displacement: metres. An item that moves less has yaw 0 and is not valid.

    >>> relay = torch.tensor([[[0.0, 0.0], [1.0, 0.0], [1.0, 1.0]]])
    >>> TwoViewGauge()(turn(torch.tensor(3.0), relay) + 5, relay).yaw
    tensor([3.])
    """

    def __init__(
        self,
        loss: str = "cauchy",
        threshold: float | None = None,
        iterations: int = 100,
        tolerance: float = 1e-6,
        min_displacement: float = 1e-6,
    ) -> None:
        super().__init__()
        if loss not in KERNELS:
            raise InputError(f"loss: got {loss!r}; choose one of {', '.join(KERNELS)}")
        threshold = THRESHOLDS[loss] if threshold is None else threshold
        if not 0 < threshold < math.inf:
            raise InputError(f"threshold: got {threshold}; it needs a positive number of standard deviations")
        if iterations < 0:
            raise InputError(f"iterations: got {iterations}; it needs 0 (the closed form) or more")
        for name, length in (("tolerance", tolerance), ("min_displacement", min_displacement)):
            if not length >= 0:
                raise InputError(f"{name}: got {length}; it needs 0 or more")
        self.loss, self.threshold, self.iterations = loss, float(threshold), iterations
        self.tolerance, self.min_displacement = tolerance, min_displacement

    def extra_repr(self) -> str:
        return f"loss={self.loss!r}, threshold={self.threshold}, iterations={self.iterations}"

    def forward(
        self,
        vehicle_world: Tensor,
        vehicle_relay: Tensor,
        target_relay: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
        vehicle_covariance: Tensor | None = None,
        target_covariance: Tensor | None = None,
        start: Tensor | None = None,
    ) -> Gauge:
        """Estimate the gauge of each item.

        Args:
            vehicle_world: ``[B, T, D]``, D being 2, or 3 with height.
            vehicle_relay: ``[B, T, D]``, the same points in the relay frame.
            target_relay: ``[B, T, D]``, one fixed point in the relay frame. A sighting that is NaN is missing.
            mask: ``[B, T]``, true for the views to use.
            weights: ``[B, T]``, or ``[B, T, 2]`` for the vehicle and the target; they multiply the robust costs.
            vehicle_covariance: in the relay frame; broadcasts to ``[B, T, D, D]``.
            target_covariance: likewise.
            start: ``[B, K]``, yaw, translation and target to refine from. A row with a NaN gets the closed form.
        """
        inputs = _checked(
            _Inputs(
                vehicle_world, vehicle_relay, target_relay, mask, weights, vehicle_covariance, target_covariance, start
            )
        )
        if torch.compiler.is_compiling():
            return self._estimate(inputs)
        batch, views, _ = vehicle_world.shape
        items = max(1, _VIEWS_IN_CACHE * torch.get_num_threads() // views if vehicle_world.is_cpu else batch)
        followed = torch.is_grad_enabled() and any(field is not None and field.requires_grad for field in inputs)
        # Small problems spend a fifth of their time on autograd's records. Joining the parts makes ordinary tensors.
        with nullcontext() if followed else torch.inference_mode():
            parts = [self._estimate(inputs.rows(first, items)) for first in range(0, max(1, batch), items)]
        return Gauge._make(None if field[0] is None else torch.cat(field) for field in zip(*parts, strict=True))

    def _estimate(self, inputs: _Inputs) -> Gauge:
        anchor, streams, parameters = closed_form(_read(inputs), self.min_displacement)
        if inputs.start is not None:
            given = _to_offsets(inputs.start.double().nan_to_num(0.0, 0.0, 0.0), anchor)
            parameters = given.where(inputs.start.isfinite().all(1, True), parameters)
        steps = torch.zeros_like(anchor.moved, dtype=torch.long)
        if self.iterations:
            parameters, steps = refine(streams, parameters, self.loss, self.threshold, self.iterations, self.tolerance)

        spread = uncertainty(streams, parameters, self.loss, self.threshold)
        positions, covariance, condition = _to_world(parameters, anchor, spread)
        # The sightings must follow the vehicle at least half-way, and by three standard deviations more than chance.
        valid = anchor.moved & anchor.sound & ((3 * spread.covariance[0, 0].sqrt()).clamp(min=0.5) < spread.gain)
        double = torch.float64 in (inputs.vehicle_world.dtype, inputs.vehicle_relay.dtype)
        dtype = torch.float64 if double else torch.float32
        return Gauge(
            wrap(anchor.yaw + parameters[:, 0]).to(dtype),
            positions[:, 0].to(dtype),
            None if inputs.target_relay is None else positions[:, 1].to(dtype),
            valid,
            covariance.to(dtype),
            condition.to(dtype),
            spread.inliers.to(dtype),
            anchor.pair,
            steps,
        )


def _read(inputs: _Inputs) -> list[Sightings]:
    """The sightings of the vehicle and of the target."""
    weights, frames = inputs.weights, [inputs.vehicle_world, inputs.vehicle_relay]
    own_weights = [weights, weights] if weights is None or weights.ndim == 2 else weights.unbind(2)
    sightings = [read_sightings(frames, inputs.mask, own_weights[0], inputs.vehicle_covariance)]
    if inputs.target_relay is not None:
        sightings.append(read_sightings([inputs.target_relay], inputs.mask, own_weights[1], inputs.target_covariance))
    return sightings


def _to_offsets(start: Tensor, anchor: Anchor) -> Tensor:
    yaw, places = start[:, :1], start[:, 1:].view_as(anchor.in_relay)
    in_world = torch.cat([anchor.in_world[:, None], places[:, 1:]], 1)
    offsets = turn(-yaw, in_world - places[:, :1]) - anchor.in_relay
    return torch.cat([yaw - anchor.yaw[:, None], offsets.flatten(1)], 1)


def _to_world(parameters: Tensor, anchor: Anchor, spread: Uncertainty) -> tuple[Tensor, Tensor, Tensor]:
    """The translation and target ``[B, 1 or 2, D]``, their covariance with the yaw, and the condition number."""
    yaw, (batch, size), width = anchor.yaw + parameters[:, 0], parameters.shape, anchor.in_world.shape[1]
    in_relay = anchor.in_relay + parameters[:, 1:].view_as(anchor.in_relay)
    centre = in_relay[:, :1]
    levers = turn(yaw[:, None], torch.cat([-centre, in_relay[:, 1:] - centre], 1))
    cos, sin, zero, one = yaw.cos(), yaw.sin(), torch.zeros_like(yaw), torch.ones_like(yaw)
    rotation = torch.stack([cos, -sin, zero, sin, cos, zero, zero, zero, one]).view(3, 3, batch)[:width, :width]
    jacobian = parameters.new_zeros(size, size, batch)
    jacobian[0, 0], jacobian[1::width, 0], jacobian[2::width, 0] = one, -levers[..., 1].T, levers[..., 0].T
    jacobian[1:, 1 : 1 + width] = -rotation.repeat(levers.shape[1], 1, 1)
    if levers.shape[1] == 2:
        jacobian[1 + width :, 1 + width :] = rotation
    unseen = anchor.unseen.repeat_interleave(width, 1) * _UNSEEN_VARIANCE
    unknown = torch.cat([~anchor.moved[:, None] * (math.pi**2 / 3), unseen], 1).double()
    covariance = congruent(jacobian, spread.covariance + torch.diag_embed(unknown, dim1=0, dim2=1))
    with torch.no_grad():
        of_gauge = congruent(*(matrix[: 1 + width, : 1 + width] for matrix in (jacobian, spread.inverse_hessian)))
        variances = torch.linalg.eigvalsh(of_gauge.nan_to_num_(0.0, 0.0, 0.0).permute(2, 0, 1))
        condition = (variances[:, -1] / variances[:, 0]).clamp(max=_WORST_CONDITION)
        condition = torch.where(anchor.moved & (variances[:, 0] > 0), condition, _WORST_CONDITION)
    symmetric = (covariance + covariance.transpose(0, 1)) / 2
    return anchor.in_world[:, None] + levers, symmetric.permute(2, 0, 1), condition


def _checked(inputs: _Inputs) -> _Inputs:
    """The same inputs, with a covariance for every view."""
    shape = list(inputs.vehicle_world.shape)
    if len(shape) != 3 or shape[2] not in (2, 3) or shape[1] == 0:
        raise InputError(f"vehicle_world: got shape {shape}; it needs [B, T, 2 or 3] with at least one view")
    batch, views, width = shape
    allowed = [
        ("vehicle_relay", inputs.vehicle_relay, [shape]),
        ("target_relay", inputs.target_relay, [shape]),
        ("mask", inputs.mask, [[batch, views]]),
        ("weights", inputs.weights, [[batch, views], [batch, views, 2]]),
        ("start", inputs.start, [[batch, 1 + width * (1 if inputs.target_relay is None else 2)]]),
    ]
    for name, tensor, shapes in allowed:
        if tensor is not None and not any(list(tensor.shape) == option for option in shapes):
            raise InputError(f"{name}: got shape {list(tensor.shape)}; it needs {' or '.join(map(str, shapes))}")
    if inputs.mask is not None and inputs.mask.dtype != torch.bool:
        raise InputError(f"mask: got {inputs.mask.dtype}; it needs torch.bool (pass soft values as weights)")
    if inputs.target_relay is None and inputs.target_covariance is not None:
        raise InputError("target_covariance: it was given without target_relay; pass both or neither")

    def expanded(name: str, covariance: Tensor | None) -> Tensor | None:
        if covariance is None:
            return None
        found = [1] * (4 - covariance.ndim) + list(covariance.shape)
        if found[2:] != [width, width] or found[0] not in (1, batch) or found[1] not in (1, views):
            raise InputError(f"{name}: got shape {list(covariance.shape)}; it must broadcast to {[*shape, width]}")
        return covariance.expand(batch, views, width, width)

    of_vehicle = expanded("vehicle_covariance", inputs.vehicle_covariance)
    return _Inputs(*inputs[:5], of_vehicle, expanded("target_covariance", inputs.target_covariance), inputs.start)
