"""Tells the frame from which the odometry no longer accounts for what is seen, as after a kidnap."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.memory.learned.chunk import Chunk
from vin.memory.learned.odometry import Belief
from vin.memory.learned.sensors import sensor_of
from vin.memory.learned.sighting import Sighting, support

_SUDDEN_CONFLICT, _STILL_WORLD = 0.048, 1e-3


def find_jump(sighting: Sighting, chunk: Chunk, steps: Tensor, stepped: Tensor) -> Tensor:
    """True ``[B, L]`` from the first frame whose support collapses although the odometry reports little motion."""
    share, has_depth = support(sighting, chunk), (chunk.nearest > 0).float().mean(-1) > 0.1
    before = pad(share.where(stepped, 0.9)[:, :-1], (1, 0), value=0.9)
    calm = stepped & (steps[..., 0].abs() < 0.25) & (steps[..., 1:].norm(dim=-1) < 0.5)
    suspect = has_depth & calm & (sighting.seen_through() >= sensor_of(chunk.camera).least_seen_through)
    return (suspect & (before > 0.4) & (share < 0.3 * before)).cumsum(1) > 0


def find_lookalike(conflict: Tensor, stepped: Tensor, belief: Belief) -> Tensor:
    """True from the first frame that fits the map and yet suddenly contradicts it, in a world that stood still."""
    before = torch.cat([belief.conflict[:, None], conflict.where(stepped, belief.conflict[:, None])[:, :-1]], 1)
    still = (belief.warp < _STILL_WORLD) & (belief.steps > 8)
    return (stepped & still[:, None] & (before < _SUDDEN_CONFLICT / 8) & (conflict > _SUDDEN_CONFLICT)).cumsum(1) > 0
