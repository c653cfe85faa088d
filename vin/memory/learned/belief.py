"""The tracker's own state. All zeros stand for a walk that has not begun."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.modules.constants import constant

# First guesses for turns and for shifts: of the odometry's random walk over a metre or radian, of a frame's jitter
# for each unit of its depth's relative error, and of the change from one step to the next.
FIRST_SPREADS = ((0.05, 0.12), (0.2, 0.6), (0.1, 0.1))
FIRST_SCALE_SPREAD = 0.01
SENSOR_SCALE_SPREAD = 0.02
_OF_APPEARANCE = 0.15  # the share of a fit's worth that outlasts a network's depth
DRIFTS, HOLDS = 1, -1  # the verdicts on an odometry
DECISIVE = 10.0  # evidence, either way


class Belief(NamedTuple):
    """What tracking carries from one commit to the next."""

    steps: Tensor  # [B], tracked so far, with the first frame
    covariance: Tensor  # [B, 6, 6], of the committed pose against the map around it, in its own frame
    velocity: Tensor  # [B, 6, 13], the last step's error per standard deviation of that pose's and its own; the step
    roots: Tensor  # [B, 3, 2, 3, 3], of the covariances of `FIRST_SPREADS`, over those guesses, less the identity
    bias: Tensor  # [B, 6, 12], sums for regressing a step's error on the step
    axis: Tensor  # [B, 3], in the camera's frame, about which the walk has mostly turned
    misfit: Tensor  # [B, 6], the motion that the map asked of the committed frame's odometry
    offset: Tensor  # [B, 6], from the committed pose to that odometry
    evidence: Tensor  # [B], that the odometry drifts
    verdict: Tensor  # [B], 0 while it is on trial
    grain: Tensor  # [B], the depth's relative noise from pixel to pixel
    warp: Tensor  # [B], its relative error beyond that and its scale
    log_scale_spread: Tensor  # [B], of a frame's depth scale, over the first guess at it
    conflict: Tensor  # [B], of the committed frame with the map before it
    doubt: Tensor  # [B, 5], of the map here against the first frame; see `doubt`

    @classmethod
    def empty(cls, like: Tensor) -> Belief:
        shapes = (), (6, 6), (6, 13), (3, 2, 3, 3), (6, 12), (3,), (6,), (6,), *[()] * 6, (5,)
        return cls(*(like.new_zeros(len(like), *shape) for shape in shapes))

    def to(self, dtype: torch.dtype) -> Belief:
        return Belief(*(x.to(dtype) for x in self))

    def spreads(self) -> Tensor:
        """``[B, 3, 2, 3, 3]``, whose columns are the principal axes times their standard deviations."""
        eye = torch.eye(3, dtype=self.roots.dtype, device=self.roots.device)
        return (self.roots + eye) * constant(FIRST_SPREADS, eye)[..., None, None]

    def walk(self) -> Tensor:
        """Of the odometry, ``[B, 2, 3, 3]``: its turns in the map's frame, and its shifts in the camera's."""
        return self.spreads()[:, 0]

    def jitter(self) -> Tensor:
        """Of the white error between the odometry and where a frame fits, which no number of matches averages out."""
        return self.spreads()[:, 1] * self.grain.hypot(self.warp)[:, None, None, None]

    def acceleration(self) -> Tensor:
        return self.spreads()[:, 2]

    def bias_per_step(self) -> Tensor:
        """``[B, 6, 6]``, by which a step is multiplied."""
        gram, cross = self.bias.split(6, -1)
        return torch.linalg.solve_ex(gram + torch.eye(6, dtype=gram.dtype, device=gram.device), cross).result

    def scale_spread(self) -> Tensor:
        return FIRST_SCALE_SPREAD * self.log_scale_spread.exp()

    def is_metric(self) -> Tensor:
        """``[B]``: whether the depth is a sensor's. A network's changes its scale from frame to frame."""
        return self.scale_spread() < SENSOR_SCALE_SPREAD

    def worth_of_fits(self) -> Tensor:
        """``[B]``, beside the odometry. A network's depth leaves them only what the appearance holds."""
        return worth_of_depth(self.scale_spread()).clamp_min(_OF_APPEARANCE)

    def drifts(self) -> Tensor:
        return self.verdict == DRIFTS

    def holds(self) -> Tensor:
        return self.verdict == HOLDS

    def is_on_trial(self) -> Tensor:
        """``[B]``: it is too early to say whether the odometry drifts. See `drift`."""
        return self.verdict == 0

    def decided(self, items: Tensor) -> Belief:
        """With the trial of ``items`` ``[B]`` ended, as it must before the odometry and the map part ways."""
        ends = items & self.is_on_trial()
        verdict = torch.where(self.evidence > DECISIVE / 2, DRIFTS, HOLDS).to(self.verdict).where(ends, self.verdict)
        return self._replace(verdict=verdict, evidence=self.evidence * ~ends)


def worth_of_depth(scale_spread: Tensor) -> Tensor:
    """Near 1 for a sensor's depth. A network's errors are smooth, so its matches count for far fewer."""
    return 1 / (1 + (scale_spread / SENSOR_SCALE_SPREAD) ** 4)


def both_blocks(of_turn: Tensor, of_shift: Tensor) -> Tensor:
    """The block-diagonal matrices ``[..., 6, 6]``."""
    return pad(of_turn, (0, 3, 0, 3)) + pad(of_shift, (3, 0, 3, 0))
