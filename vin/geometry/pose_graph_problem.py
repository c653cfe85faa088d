"""A pose graph's edges as residuals for the solver."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.errors import InputError
from vin.geometry import rigid
from vin.geometry.pose import PoseTW
from vin.geometry.robust import Kernel
from vin.geometry.solver import Residuals, solve
from vin.geometry.yaw_pose import adjoint, turn, wrap

_FREEDOMS = {3: 3, 4: 4, 12: 6}  # by the numbers in a pose


class Edges(NamedTuple):
    """Measured relative poses, of W numbers with D degrees of freedom.

    Both are 3 for (yaw, x, y) and 4 for (yaw, x, y, z). A whole pose has the 12 numbers of a `PoseTW`, and its error
    has 6: a rotation vector and a translation.
    """

    pairs: Tensor
    """``[B, E, 2]``: the indices of a first and a second node."""
    first_from_second: Tensor
    """``[B, E, W]``"""
    information: Tensor
    """``[B, E, D, D]``, perhaps rank-deficient: of the error ``between(measured, actual)``, in the second's frame."""
    mask: Tensor | None = None
    """``[B, E]``. Where it is false, the other fields may hold anything."""
    weight: Tensor | None = None
    """``[B, E]``: multiplies an edge's robust cost, such as the probability that it is right."""


class Graph(ABC):
    """The edges as a problem for the solver, in float64: a long chain's Hessian is too ill-conditioned for less."""

    start: Tensor  # [B, P * D], the parameters of the given poses

    def __init__(self, poses: Tensor, edges: Edges, kernel: Kernel | None, fixed: Tensor | None) -> None:
        _check(poses, edges, fixed)
        batch, count, self.width = *poses.shape[:2], _FREEDOMS[poses.shape[2]]
        pairs, measured, information, mask, weight = edges
        self.mask = torch.ones_like(pairs[..., 0], dtype=torch.bool) if mask is None else mask
        self.pairs = pairs = torch.where(self.mask[..., None], pairs, 0).long()
        information = torch.where(self.mask[..., None, None], information, 0.0).double()
        self.information, self.kernel = (information + information.mT) / 2, kernel
        self.weight = (self.mask if weight is None else torch.where(self.mask, weight, 0.0)).double()
        self.columns = (pairs[..., None] * self.width + torch.arange(self.width, device=pairs.device)).flatten(2)
        if fixed is None:
            fixed = (torch.arange(count, device=pairs.device) == 0).expand(batch, count)
        touches = torch.zeros_like(fixed, dtype=torch.long).scatter_add(
            1, pairs.flatten(1), self.mask.repeat_interleave(2, 1).long()
        )
        self.free = ((touches > 0) & ~fixed).repeat_interleave(self.width, 1)
        self.movable = self._at_edges(self.free)[..., None, :].double()
        # Nodes without an edge may be padding that holds NaN.
        given = torch.where(touches[..., None] > 0, poses, 0.0).double()
        self._keep(given, torch.where(self.mask[..., None], measured, 0.0).double())

    def _at_edges(self, parameters: Tensor) -> Tensor:
        return parameters.gather(1, self.columns.flatten(1)).view(self.columns.shape)

    def __call__(self, parameters: Tensor) -> list[Residuals]:
        errors, jacobian = self._linearise(torch.where(self.free, parameters, self.start))
        jacobian = jacobian * self.movable
        return [Residuals(errors, jacobian, self.information, self.kernel, self.weight, columns=self.columns)]

    @abstractmethod
    def _keep(self, given: Tensor, measured: Tensor) -> None: ...

    @abstractmethod
    def _linearise(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """The edges' errors ``[B, E, D]``, and their derivatives by both ends ``[B, E, D, 2 * D]``."""

    @abstractmethod
    def poses(self, parameters: Tensor) -> Tensor:
        """``[B, P, W]``"""

    @abstractmethod
    def to_nodes(self) -> Tensor:
        """``[B, P, D, D]``: from a change of each given node's parameters to its motion in its own frame."""

    @abstractmethod
    def relaxed(self) -> Tensor:
        """Poses ``[B, P, W]`` at the origin, with the rotations that best fit the edges when not held to be such."""


class _YawGraph(Graph):
    """The parameters are the poses themselves."""

    def _keep(self, given: Tensor, measured: Tensor) -> None:
        self.start, self.yaw = given.flatten(1), measured[..., 0]
        self.shift = turn(-self.yaw, measured[..., 1:])

    def poses(self, parameters: Tensor) -> Tensor:
        return parameters.unflatten(1, (-1, self.width))

    def to_nodes(self) -> Tensor:
        return adjoint(pad(-self.poses(self.start)[..., :1], (0, self.width - 1)))

    def relaxed(self) -> Tensor:
        cos, sin = self.yaw.cos(), self.yaw.sin()
        turning = torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))
        vectors = _relax(self, turning, self.information[..., 0, 0], 0)
        return pad(torch.atan2(vectors[..., 1:], vectors[..., :1]), (0, self.width - 1))

    def _linearise(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        first, second = self._at_edges(parameters).chunk(2, -1)
        heading = first[..., 0] + self.yaw
        cos, sin = heading.cos(), heading.sin()
        _, east, north, *height = (second - first).unbind(-1)
        x, y = cos * east + sin * north, cos * north - sin * east
        errors = torch.stack([wrap(second[..., 0] - heading), x, y, *height], -1) - pad(self.shift, (1, 0))
        zero, one, minus_cos, minus_sin = torch.zeros_like(x), torch.ones_like(x), -cos, -sin
        by_first = [[-one, zero, zero], [y, minus_cos, minus_sin], [-x, sin, minus_cos]]
        by_second = [[one, zero, zero], [zero, cos, sin], [zero, minus_sin, cos]]
        if height:
            by_first = [[*row, zero] for row in by_first] + [[zero, zero, zero, -one]]
            by_second = [[*row, zero] for row in by_second] + [[zero, zero, zero, one]]
        entries = [entry for left, right in zip(by_first, by_second, strict=True) for entry in left + right]
        return errors, torch.stack(entries, -1).unflatten(-1, (self.width, -1))


class _RigidGraph(Graph):
    """The parameters are how far each node has turned on its spot and shifted, about and along the world's axes."""

    def _keep(self, given: Tensor, measured: Tensor) -> None:
        self.given, self.measured = PoseTW(given), PoseTW(measured)
        self.start = given.new_zeros(self.free.shape)

    def poses(self, parameters: Tensor) -> Tensor:
        turns, shifts = parameters.unflatten(1, (-1, 6)).split(3, -1)
        return PoseTW.from_Rt(rigid.exp(turns) @ self.given.R, self.given.t + shifts).tensor()

    def to_nodes(self) -> Tensor:
        return rigid.adjoint(rigid.homogeneous(self.given.R.mT, torch.zeros_like(self.given.t)))

    def relaxed(self) -> Tensor:
        information = self.information[..., :3, :3].diagonal(dim1=2, dim2=3).mean(-1)
        rows = torch.stack([_relax(self, self.measured.R.mT, information, row) for row in range(3)], 2)
        left, _, right = torch.linalg.svd(rows)
        left[..., 2] *= torch.linalg.det(left @ right)[..., None]
        return pad((left @ right).flatten(2), (0, 3))

    def _linearise(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        poses, ends = PoseTW(self.poses(parameters)), self.pairs.unbind(-1)
        first, second = (poses.take(end) for end in ends)
        turning = rigid.left_jacobian(parameters.unflatten(1, (-1, 6))[..., :3])
        of_first, of_second = (turning.take_along_dim(end[..., None, None], 1) for end in ends)
        back, apart = (first.R @ self.measured.R).mT, second.t - first.t
        twist = rigid.log(back @ second.R)
        shift = (back @ apart[..., None] - self.measured.R.mT @ self.measured.t[..., None])[..., 0]
        twisting, zero = torch.linalg.solve_ex(rigid.left_jacobian(twist), back).result, torch.zeros_like(back)
        rows = (
            torch.cat([-twisting @ of_first, zero, twisting @ of_second, zero], -1),
            torch.cat([back @ rigid.cross_matrix(apart) @ of_first, -back, zero, back], -1),
        )
        return torch.cat([twist, shift], -1), torch.cat(rows, -2)


def as_problem(poses: Tensor, edges: Edges, kernel: Kernel | None, fixed: Tensor | None) -> Graph:
    return (_RigidGraph if poses.shape[-1:] == (12,) else _YawGraph)(poses, edges, kernel, fixed)


def _relax(graph: Graph, turning: Tensor, information: Tensor, axis: int) -> Tensor:
    """Vectors ``[B, P, N]`` that each edge's ``turning`` ``[B, E, N, N]`` carries on; the first lies along ``axis``."""
    size = turning.shape[-1]
    eye = torch.eye(size, dtype=turning.dtype, device=turning.device)
    jacobian = torch.cat([-turning, eye.expand_as(turning)], -1)
    columns = (graph.pairs[..., None] * size + torch.arange(size, device=eye.device)).flatten(2)

    def problem(vectors: Tensor) -> list[Residuals]:
        errors = (jacobian @ vectors.gather(1, columns.flatten(1)).view(*columns.shape, 1))[..., 0]
        movable = (columns >= size)[..., None, :]
        return [Residuals(errors, jacobian * movable, information * graph.weight, columns=columns)]

    start = eye[axis].repeat(len(turning), graph.free.shape[1] // graph.width)
    return solve(problem, start, iterations=1, check_last=False).parameters.unflatten(1, (-1, size))


def _check(poses: Tensor, edges: Edges, fixed: Tensor | None) -> None:
    if poses.ndim != 3 or poses.shape[2] not in _FREEDOMS or poses.shape[1] == 0:
        raise InputError(f"poses: got shape {list(poses.shape)}; they need [B, P, 3, 4 or 12] with at least one node")
    batch, count, width = poses.shape
    rows, freedoms = (batch, *edges.pairs.shape[1:2]), _FREEDOMS[width]
    shapes = [(*rows, 2), (*rows, width), (*rows, freedoms, freedoms), rows, rows, (batch, count)]
    for name, field, shape in zip((*edges._fields, "fixed"), (*edges, fixed), shapes, strict=True):
        if field is not None and field.shape != shape:
            raise InputError(f"{name}: got shape {list(field.shape)}; it needs {list(shape)}")
    outside = ((edges.pairs < 0) | (edges.pairs >= count)).any(-1)
    if (outside if edges.mask is None else outside & edges.mask).any():
        raise InputError(f"pairs: an edge names a node outside 0..{count - 1}; mend it or mask it")
