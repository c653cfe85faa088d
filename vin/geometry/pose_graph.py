"""A robust, differentiable pose graph, over whole poses or over yaw and translation."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from vin.geometry.pose_graph_problem import Edges, Graph, as_problem
from vin.geometry.robust import FlatCauchy, Huber, Kernel
from vin.geometry.solver import Solution, solve
from vin.geometry.solver_residuals import normal_equations

__all__ = ["Edges", "PoseGraphSolution", "chordal_start", "optimise_pose_graph", "pose_covariance"]

_DEFAULT_KERNEL = FlatCauchy(4.0)
_OUTVOTING = 3  # closures that agree, against one edge


class PoseGraphSolution(NamedTuple):
    poses: Tensor
    """``[B, P, W]``: world-from-node. Yaws are not wrapped: they move continuously from the start."""
    chi2: Tensor
    """``[B, E]``: each edge's squared Mahalanobis error, rejected edges included; 0 where masked."""
    kept: Tensor
    """``[B, E]``: neither masked nor rejected."""
    steps: Tensor
    """``[B]``"""
    converged: Tensor
    """``[B]``"""


def optimise_pose_graph(
    poses: Tensor,
    edges: Edges,
    *,
    kernel: Kernel | None = _DEFAULT_KERNEL,
    reject_above: float | None = 8.0,
    fixed: Tensor | None = None,
    iterations: int = 50,
    tolerance: float = 1e-6,
    active: Tensor | None = None,
) -> PoseGraphSolution:
    """Move the nodes to agree with the edges.

    Under the default kernel a closure wins if its error is within about twice the threshold, counted in standard
    deviations of the path that it closes, however tight the closure itself is. A closure that loses would still
    pull a little, so edges left far off are rejected, and the graph is solved again without them.
    Three or more closures that agree outvote one edge, as after a kidnapping.

    Args:
        poses: ``[B, P, W]``, world-from-node, to start from. Nodes without an edge come back as they are.
        edges: odometry and closures alike.
        kernel: None is plain least squares, which rejects nothing.
        reject_above: standard deviations; None rejects nothing.
        fixed: ``[B, P]``, the nodes that stay put. By default the first.
        iterations: the most steps, before rejection and again after it.
        tolerance: metres and radians.
        active: ``[B]``; the other items come back as they are.

    Gradients reach the measurements, the information, the weights and the fixed poses.
    """
    graph = as_problem(poses, edges, kernel, fixed)
    descend = partial(solve, iterations=iterations, tolerance=tolerance)
    limit = None if kernel is None else reject_above
    found = _solved_without_outliers(descend, graph, graph.start, limit, active)
    lost = (graph.mask & ~found.kept).sum(1) >= _OUTVOTING
    doubtful = lost if active is None else lost & active
    if limit is not None and doubtful.any():
        # Under a convex kernel, closures that agree pull a wrong odometry edge apart, from however far.
        convex = copy(graph)
        convex.kernel = Huber(1.0)
        with torch.no_grad():
            start = descend(convex, graph.start, active=doubtful).parameters
        other = _solved_without_outliers(descend, graph, start, limit, doubtful)
        wins = doubtful & ((graph.weight * (other.kept.double() - found.kept.double())).sum(1) >= _OUTVOTING - 1)
        found = PoseGraphSolution(
            *(x.where(wins.view(-1, *[1] * (x.ndim - 1)), y) for x, y in zip(other, found, strict=True))
        )
    moved = graph.free if active is None else graph.free & active[:, None]
    poses = torch.where(moved[:, :: graph.width, None], found.poses.to(poses.dtype), poses)
    return found._replace(poses=poses, chi2=found.chi2.to(poses.dtype))


def _solved_without_outliers(
    descend: Callable[..., Solution], graph: Graph, start: Tensor, limit: float | None, active: Tensor | None
) -> PoseGraphSolution:
    solution = descend(graph, start, active=active)
    chi2 = graph(solution.parameters)[0].squared()
    kept, steps, converged = graph.mask, solution.steps, solution.converged
    if limit is not None:
        kept = kept & (chi2 <= limit**2)
        again = (kept != graph.mask).any(1) if active is None else (kept != graph.mask).any(1) & active
        if again.any():
            graph = copy(graph)
            graph.weight = graph.weight * kept
            solution = descend(graph, solution.parameters, active=again)
            chi2 = graph(solution.parameters)[0].squared()
            steps, converged = steps + solution.steps, torch.where(again, solution.converged, converged)
    return PoseGraphSolution(graph.poses(solution.parameters), chi2, kept, steps, converged)


@torch.no_grad()
def pose_covariance(poses: Tensor, edges: Edges, nodes: Tensor, fixed: Tensor | None = None) -> Tensor:
    """The covariances ``[B, Q, D, D]`` of ``nodes`` ``[B, Q]``, each in its own frame, given the fixed nodes.

    Fix one node alone to get the uncertainty relative to it. Mask the edges that were rejected.
    """
    graph = as_problem(poses, edges, None, fixed)
    batch, width, size = len(poses), graph.width, graph.start.shape[1]
    columns = (nodes[..., None] * width + torch.arange(width, device=nodes.device)).flatten(1)
    probes = graph.start.new_zeros(batch, size, columns.shape[1]).scatter(1, columns[:, None], 1.0)
    solved = normal_equations(graph(graph.start), size).hessian.inverse()(probes * graph.free[..., None])
    index = columns.view(batch, -1, width, 1).transpose(1, 2).expand(-1, -1, -1, width).flatten(2)
    in_world = solved.gather(1, index).unflatten(2, (-1, width)).transpose(1, 2)
    to_node = graph.to_nodes().take_along_dim(nodes[..., None, None], 1)
    return (to_node @ in_world @ to_node.mT).to(poses.dtype)


@torch.no_grad()
def chordal_start(edges: Edges, count: int) -> Tensor:
    """Poses ``[B, count, W]`` from the edges alone, for a graph whose odometry has drifted too far to start from.

    Rotations are relaxed to any matrices, which makes them a linear problem; given rotations, so are the
    positions. Every edge is believed. The first node is the origin.
    """
    batch, _, width = edges.first_from_second.shape
    turned = as_problem(edges.first_from_second.new_zeros(batch, count, width), edges, None, None).relaxed()
    graph = as_problem(turned, edges, None, None)
    graph.movable = graph.movable * (graph.columns % graph.width >= (3 if width == 12 else 1))[..., None, :]
    solution = solve(graph, graph.start, iterations=1, check_last=False)
    return graph.poses(solution.parameters).to(edges.first_from_second.dtype)
