"""The odometry's model: its bias and noise, which are estimated on the way, and how its errors move the cameras."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from vin.geometry import yaw_pose
from vin.memory.learned.sensors import Sensor
from vin.memory.learned.sighting import LEVER
from vin.modules.constants import constant
from vin.modules.head import Head

# The noise over a metre or radian of motion, in yaw, forward, sideways and up.
_FIRST_NOISE, _LEAST_NOISE, _MOST_NOISE = (0.05, 0.2, 0.08, 0.08), 2e-4, 0.6
_REMEMBERED_STEPS = 30  # by the estimate of the noise
_SLOWEST_TRUST = 0.02  # the least share of the way that the mean misfit moves at a commit
_NEGLIGIBLE = 5.0  # tolerances, by which exact poses may be off at times
FIRST_SWERVE = 0.1  # radians and metres
SUDDEN = 4.0  # standard deviations; a larger change of step is believed
_BIAS_KEPT = 0.995  # of its evidence, at each commit


class Belief(NamedTuple):
    """What tracking carries from one commit to the next."""

    covariance: Tensor  # [B, 4, 4], of the committed pose against the map around it
    drift: Tensor  # [B, 4], the log of the odometry's noise over the first guess at it
    bias: Tensor  # [B, 2, 6], sums for regressing a step's error on its turn and its advance
    steps: Tensor  # [B], tracked so far, with the first frame
    jitter: Tensor  # [B, 4], the log of the error that a frame's matches share, over the first guess at it
    conflict: Tensor  # [B], of the committed frame with the map before it
    wobble: Tensor  # [B], the log of the spread of a frame's depth scale, over the first guess at it
    warp: Tensor  # [B], the relative error of depth beyond that and its noise
    misfit: Tensor  # [B, 4], the running mean of the turn and shift that the map asks of the odometry
    exact: Tensor  # [B], 1 until that has once passed the tolerance
    pace: Tensor  # [B, 4, 9], the last step, and its error per standard deviation of that pose's and of its own
    swerve: Tensor  # [B, 4], the log of the change from one step to the next, over the first guess at it

    @classmethod
    def empty(cls, like: Tensor) -> Belief:
        shapes = (4, 4), (4,), (2, 6), (), (4,), (), (), (), (4,), (), (4, 9), (4,)
        return cls(*(like.new_zeros(len(like), *shape) for shape in shapes))

    def primed(self, sensor: Sensor) -> Belief:
        """With the first guesses for ``sensor`` in the items that have seen nothing."""
        fresh = self.steps == 0
        return self._replace(
            drift=self.drift.masked_fill(fresh[:, None], sensor.drift),
            jitter=self.jitter.masked_fill(fresh[:, None], sensor.jitter),
            exact=self.exact.masked_fill(fresh, 1.0),
        )

    def noise(self) -> Tensor:
        """The odometry's standard deviation over a metre or radian of motion, ``[B, 4]``."""
        return self.drift.exp() * constant(_FIRST_NOISE, self.drift)

    def swerving(self) -> Tensor:
        """The standard deviation of the change from one step to the next, ``[B, 4]``."""
        return FIRST_SWERVE * self.swerve.exp()


class Prior(NamedTuple):
    """What the odometry says of a chunk, in float64."""

    steps: Tensor  # [B, L, 4], as reported; zero where there is no frame
    causes: Tensor  # [B, L, 2], the turn and advance that the bias is taken to grow with
    unbiased: Tensor  # [B, L, 4], the same without the bias
    spread: Tensor  # [B, L, 4], the standard deviation of their errors
    change: Tensor  # [B, L, 4], the turn and shift of each camera that undo the bias
    effect: Tensor  # [B, L, 4, K], further ones per standard deviation of the committed pose's and each step's error


class OdometryModel(nn.Module):
    def __init__(self, learned: bool, momentum: bool) -> None:
        super().__init__()
        self.momentum = momentum
        self.noise = Head(8, 4, learned)

    def forward(self, path: Tensor, stepped: Tensor, belief: Belief) -> Prior:
        """From the reported ``path`` ``[B, 1 + L, 4]``, which starts at the committed pose."""
        steps = yaw_pose.between(path[:, :-1], path[:, 1:]) * stepped[..., None]
        typical = _denoised(steps, belief) * stepped[..., None] if self.momentum else steps
        gram, cross = belief.bias.double().split([2, 4], -1)
        bias = torch.linalg.solve_ex(gram + torch.eye(2, device=path.device), cross).result
        likely = steps + typical[..., :2] @ bias
        unbiased = yaw_pose.compose(path[:, :1], yaw_pose.chain(likely))
        change = (unbiased - path)[:, 1:] * stepped[..., None]
        change = torch.cat([yaw_pose.wrap(change[..., :1]), change[..., 1:]], -1)

        spread = self._spread(typical, belief) * stepped[..., None]
        step_roots = yaw_pose.adjoint(pad(unbiased[:, 1:, :1], (0, 3))) * spread[:, :, None]
        roots = torch.cat([root(belief.covariance.double())[:, None], step_roots], 1)
        # An early error in yaw swings every later camera about the spot where it arose.
        carried = yaw_pose.adjoint(pad(unbiased[:, None, :, 1:] - unbiased[:, 1:, None, 1:], (1, 0)))
        earlier = torch.ones(carried.shape[1:3], dtype=torch.bool, device=path.device).tril(1)
        effect = ((carried @ roots[:, None]) * earlier[..., None, None]).transpose(2, 3).flatten(3)
        return Prior(steps, typical[..., :2], likely, spread, change, effect)

    def _spread(self, steps: Tensor, belief: Belief) -> Tensor:
        turned, walked = steps[..., 0].abs(), steps[..., 1:].norm(dim=-1)
        motion = torch.stack([(turned + 0.003).log() / 2 + 2, (walked + 0.01).log() / 2 + 1], -1).to(belief.drift)
        young = 8 / (8 + belief.steps[:, None])
        known = torch.cat([belief.drift / 2, young, belief.drift[:, :2].amax(-1, keepdim=True) / 2], -1)
        correction = self.noise(torch.cat([motion, known[:, None].expand(-1, steps.shape[1], -1)], -1))
        noise = constant(_FIRST_NOISE, steps) * (belief.drift[:, None] + correction).exp()
        return noise * (turned + walked + 0.02).sqrt()[..., None]


def _denoised(steps: Tensor, belief: Belief) -> Tensor:
    """``steps``, drawn to the committed one. Were its noise to follow a step's own report, short reports would win."""
    pace, swerve = belief.pace[:, None, :, 0].double(), belief.swerving().double()[:, None]
    noise = belief.noise()[:, None].square() * pace.abs().sum(-1, keepdim=True)
    own = swerve.square() + ((steps - pace).square() - SUDDEN**2 * noise).relu()
    return pace.lerp(steps, own / (own + noise))


def root(covariance: Tensor) -> Tensor:
    """The lower triangular root of ``covariance`` ``[B, N, N]``, which may be singular."""
    return torch.linalg.cholesky_ex(covariance + (1e-5 * covariance.diagonal(dim1=1, dim2=2) + 1e-12).diag_embed()).L


def extent(change: Tensor) -> Tensor:
    """The metres by which a turn and a shift ``[..., 4]`` move what a camera sees."""
    return LEVER * change[..., 0].abs() + change[..., 1:].norm(dim=-1)


def revise_trust(belief: Belief, misfit: Tensor, tolerance: float) -> Belief:
    """Average in the odometry's ``misfit`` ``[B, 4]``. Drift keeps its sign, and the jitter of exact poses cancels."""
    misfit = misfit.to(belief.misfit)
    bounded = misfit * (_NEGLIGIBLE * tolerance / extent(misfit).clamp_min(1e-9)).clamp_max(1)[:, None]
    rate = (6 + belief.steps[:, None] / 16).reciprocal().clamp_min(_SLOWEST_TRUST)
    misfit = belief.misfit.lerp(bounded, rate)
    return belief._replace(misfit=misfit, exact=belief.exact * (extent(misfit) < tolerance))


def rescaled(log_spread: Tensor, found: Tensor, expected: Tensor, belief: Belief, frames: Tensor) -> Tensor:
    """Move a spread ``[B, 4]`` by how large its errors came out, as far as ``frames`` ``[B]`` could measure them."""
    count = frames[:, None].clamp_min(1)
    rate = (4 * expected).clamp(0.3 * count, count) / (belief.steps.clamp(1, _REMEMBERED_STEPS)[:, None] + count)
    return log_spread + (1 + rate * ((found + 0.01) / (expected + 0.01) - 1)).clamp(1e-3, 4).log() / 2


@torch.no_grad()
def revise(
    belief: Belief, prior: Prior, errors: Tensor, trust: Tensor, covariance: Tensor, path: Tensor, frames: Tensor
) -> Belief:
    """Learn from a tracked chunk of ``frames`` ``[B]``: the ``errors`` and the ``path`` that were found."""
    found, expected = (
        x[:, 4 : 4 * path.shape[1]].unflatten(1, (-1, 4)).sum(1)
        for x in (errors.square(), 1 - trust * covariance.diagonal(dim1=1, dim2=2))
    )
    first = constant(_FIRST_NOISE, errors)
    drift = rescaled(belief.drift, found, expected, belief, frames)
    drift = drift.clamp((_LEAST_NOISE / first).log(), (_MOST_NOISE / first).log())

    causes, mistakes = prior.causes, yaw_pose.between(path[:, :-1], path[:, 1:]) - prior.steps
    mistakes = torch.cat([yaw_pose.wrap(mistakes[..., :1]), mistakes[..., 1:]], -1)
    bias = _BIAS_KEPT * belief.bias + causes.mT @ torch.cat([causes, mistakes], -1)
    revised = {"drift": drift, "bias": bias, "steps": belief.steps + frames}
    return belief._replace(**{name: value.to(belief.drift) for name, value in revised.items()})
