"""Transforms that odometry can drift by, as vectors ``[..., 3 or 4]``: yaw, x, y and perhaps z.

Every function broadcasts, and vectors are named ``a_from_b`` like any transform.
"""

import math

import torch
from torch import Tensor


def wrap(angle: Tensor) -> Tensor:
    """The same angle in ``[-pi, pi]``; one that is there already keeps every digit."""
    return angle - math.tau * torch.round(angle / math.tau)


def turn(yaw: Tensor, vectors: Tensor) -> Tensor:
    """Turn ``vectors`` ``[..., 2 or 3]`` anticlockwise about z by ``yaw`` ``[...]``."""
    x, y, *height = vectors.unbind(-1)
    x, y = turn_plane(yaw.cos(), yaw.sin(), x, y)
    return torch.stack([x, y, *(z.expand_as(x) for z in height)], -1)


def turn_plane(cos: Tensor, sin: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The same for coordinates that are kept apart."""
    return (cos * x).addcmul(sin, y, value=-1), (sin * x).addcmul(cos, y)


def transform(a_from_b: Tensor, points: Tensor) -> Tensor:
    """Move ``points`` ``[..., 2 or 3]`` from frame b to frame a."""
    return turn(a_from_b[..., 0], points) + a_from_b[..., 1:]


def compose(a_from_b: Tensor, b_from_c: Tensor) -> Tensor:
    """``a_from_c``, with its yaw wrapped."""
    return torch.cat([wrap(a_from_b[..., :1] + b_from_c[..., :1]), transform(a_from_b, b_from_c[..., 1:])], -1)


def invert(a_from_b: Tensor) -> Tensor:
    """``b_from_a``"""
    return -torch.cat([a_from_b[..., :1], turn(-a_from_b[..., 0], a_from_b[..., 1:])], -1)


def between(world_from_a: Tensor, world_from_b: Tensor) -> Tensor:
    """``a_from_b``, with its yaw wrapped."""
    difference = world_from_b - world_from_a
    return torch.cat([wrap(difference[..., :1]), turn(-world_from_a[..., 0], difference[..., 1:])], -1)


def chain(steps: Tensor) -> Tensor:
    """The poses ``[..., T + 1, D]`` reached from the origin by composing ``steps`` ``[..., T, D]`` in turn."""
    steps = torch.nn.functional.pad(steps, (0, 0, 1, 0))
    yaws = steps[..., 0].cumsum(-1)
    return torch.cat([wrap(yaws)[..., None], turn(yaws - steps[..., 0], steps[..., 1:]).cumsum(-2)], -1)


def adjoint(a_from_b: Tensor) -> Tensor:
    """The matrix A ``[..., D, D]`` that carries a small motion from frame b to frame a.

    To first order ``compose(a_from_b, motion)`` is ``compose(A @ motion, a_from_b)``. So a covariance C in frame b
    is ``A @ C @ A.mT`` in frame a, and an information I in frame a is ``A.mT @ I @ A`` in frame b.
    """
    yaw, x, y, *height = a_from_b.unbind(-1)
    cos, sin, zero = yaw.cos(), yaw.sin(), torch.zeros_like(yaw)
    rows = [[zero + 1, zero, zero], [y, cos, -sin], [-x, sin, cos]]
    if height:
        rows = [[*row, zero] for row in rows] + [[zero, zero, zero, zero + 1]]
    return torch.stack([entry for row in rows for entry in row], -1).unflatten(-1, (len(rows), len(rows)))
