"""Small rigid motions in six degrees of freedom, as vectors ``[..., 6]``: a rotation vector, then a translation.

Poses here are homogeneous matrices ``[..., 4, 4]``, which compose in one operation. Every function broadcasts.

>>> motion = torch.tensor([0.1, -0.2, 0.3, 1.0, 2.0, 3.0])
>>> torch.allclose(to_vector(to_matrix(motion)), motion)
True
"""

import math
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.geometry.pose import PoseTW


@lru_cache
def _tables(dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The identity, and the linear maps from a vector to its cross matrix and from a rotation to ``4 q q' - I``."""
    with torch.inference_mode(False):
        eye = torch.eye(4, dtype=dtype, device=device)
        axes = eye[:3, :3]
        crosses = torch.linalg.cross(axes[None], axes[:, None])
        entries = torch.eye(9, dtype=dtype, device=device).view(9, 3, 3)
        trace, twist = axes.reshape(9, 1, 1), crosses.flatten(1).T[:, None]
        rows = torch.cat([trace, twist], 2), torch.cat([twist.mT, entries + entries.mT - trace * axes], 2)
        return eye, crosses.flatten(1), torch.cat(rows, 1).flatten(1)


def cross_matrix(vectors: Tensor) -> Tensor:
    """The matrices ``[..., 3, 3]`` that multiply as the cross product with ``vectors`` does."""
    return (vectors @ _tables(vectors.dtype, vectors.device)[1]).unflatten(-1, (3, 3))


def exp(turns: Tensor) -> Tensor:
    """The rotations ``[..., 3, 3]`` about the vectors ``turns`` ``[..., 3]``, by their lengths."""
    angle = torch.linalg.vector_norm(turns, dim=-1, keepdim=True) / 2
    half = cross_matrix(turns * (angle / math.pi).sinc())
    eye = _tables(turns.dtype, turns.device)[0][:3, :3]
    return eye.addcmul(half, angle.cos()[..., None]).add(half @ half, alpha=0.5)


def to_quaternion(rotations: Tensor) -> Tensor:
    """Unit quaternions ``[..., 4]``, with the real part first and not negative."""
    eye, _, to_products = _tables(rotations.dtype, rotations.device)
    products = (rotations.flatten(-2) @ to_products).unflatten(-1, (4, 4)) + eye
    # Each row is a multiple of the quaternion, and the largest keeps its digits.
    row = products.take_along_dim(products.diagonal(dim1=-2, dim2=-1).argmax(-1)[..., None, None], -2)[..., 0, :]
    return row / row.norm(dim=-1, keepdim=True).copysign(row[..., :1].detach())


def log(rotations: Tensor) -> Tensor:
    """The rotation vectors ``[..., 3]``, no longer than pi."""
    real, imaginary = to_quaternion(rotations).split([1, 3], -1)
    return 2 * imaginary / (imaginary.norm(dim=-1, keepdim=True).atan2(real) / math.pi).sinc()


def left_jacobian(turns: Tensor) -> Tensor:
    """The matrices J for which ``exp(turns + small)`` is ``exp(J @ small) @ exp(turns)``."""
    angle, cross = (turns.square().sum(-1)[..., None, None] + 1e-8).sqrt(), cross_matrix(turns)
    eye = _tables(turns.dtype, turns.device)[0][:3, :3]
    return eye + (angle / math.tau).sinc().square() / 2 * cross + (angle - angle.sin()) / angle**3 * (cross @ cross)


def homogeneous(rotations: Tensor, translations: Tensor) -> Tensor:
    last_row = _tables(rotations.dtype, rotations.device)[0][3:].expand(*rotations.shape[:-2], 1, 4)
    return torch.cat([torch.cat([rotations, translations[..., None]], -1), last_row], -2)


def to_matrix(motions: Tensor) -> Tensor:
    turns, shifts = motions.split(3, -1)
    return homogeneous(exp(turns), shifts)


def to_vector(poses: Tensor) -> Tensor:
    return torch.cat([log(poses[..., :3, :3]), poses[..., :3, 3]], -1)


def invert(poses: Tensor) -> Tensor:
    back = poses[..., :3, :3].mT
    return homogeneous(back, -(back @ poses[..., :3, 3:])[..., 0])


def between(world_from_a: Tensor, world_from_b: Tensor) -> Tensor:
    """The motion ``[..., 6]`` in frame a that leads to b."""
    return to_vector(invert(world_from_a) @ world_from_b)


def retract(poses: Tensor, motions: Tensor) -> Tensor:
    """``poses`` after ``motions`` ``[..., 6]`` in their own frames. `between` undoes it."""
    return poses @ to_matrix(motions)


def chain(start: Tensor, steps: Tensor) -> Tensor:
    """The poses ``[..., T, 4, 4]`` reached from ``start`` ``[..., 4, 4]`` by ``steps`` ``[..., T, 4, 4]`` in turn."""
    poses = [start]
    for step in steps.unbind(-3):
        poses.append(poses[-1] @ step)
    return torch.stack(poses, -3)[..., 1:, :, :]


def adjoint(a_from_b: Tensor) -> Tensor:
    """The matrices ``[..., 6, 6]`` that carry a small motion from frame b to frame a."""
    rotations = a_from_b[..., :3, :3]
    swung = cross_matrix(a_from_b[..., :3, 3]) @ rotations
    return torch.cat([pad(rotations, (0, 3)), torch.cat([swung, rotations], -1)], -2)


def as_pose(poses: Tensor) -> PoseTW:
    return PoseTW.from_Rt(poses[..., :3, :3], poses[..., :3, 3])


def as_rigid(poses: Tensor) -> PoseTW:
    """Without the rounding errors that a long product of rotations gathers, or that a text file leaves."""
    rotations = poses[..., :3, :3]
    return PoseTW.from_Rt(1.5 * rotations - 0.5 * rotations @ rotations.mT @ rotations, poses[..., :3, 3])
