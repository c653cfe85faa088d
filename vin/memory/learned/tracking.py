"""Track: each frame of a chunk is aligned with the last committed map, under the odometry as a prior.

The unknowns are the error of the committed pose and of each odometry step, in standard deviations. A frame's pose is
the solution given the frames up to it alone, so the whole chunk is tracked at once and yet causally.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from vin.geometry import PinholeCamera, PoseTW
from vin.geometry.robust import Cauchy
from vin.geometry.solver import Residuals
from vin.geometry.solver_residuals import normal_equations
from vin.memory.learned.chunk import Chunk, level, nudge
from vin.memory.learned.colour import brightness_slopes, colour_residuals
from vin.memory.learned.depth_model import (
    apply,
    eliminate_scale,
    good_odometry,
    is_metric,
    revise_depth,
    revise_jitter,
    shared_variance,
    wobble,
)
from vin.memory.learned.lost import find_jump, find_lookalike
from vin.memory.learned.momentum import Momentum, revise_momentum, unless_sudden, with_momentum
from vin.memory.learned.odometry import Belief, OdometryModel, Prior, revise, revise_trust
from vin.memory.learned.search import search
from vin.memory.learned.sensors import Sensor, sensor_of
from vin.memory.learned.sighting import CUES, Shortlist, Sighting, jacobian, per_pixel, shortlist, sight
from vin.modules.constants import constant
from vin.modules.head import Head
from vin.modules.table import Table

_LEAST_ERROR = 1e-3  # metres, of any match
_FREE_FIT = (0.02, 0.08, 0.08, 0.08)  # radians and metres
_ODOMETRY_KERNEL, _REWEIGHTINGS = Cauchy(2.5), 2  # wheels slip


class Track(NamedTuple):
    """Only a chunk that commits has its own ``smoothed``, ``lost`` and ``belief``."""

    causal: PoseTW  # [B, L], each from the frames up to its own
    smoothed: PoseTW  # [B, L], from the whole chunk
    scale: Tensor  # [B, L], the log of the factor that makes each frame's depth fit the map
    lost: Tensor  # [B, L], from the first frame that the odometry cannot account for
    belief: Belief  # after the whole chunk


class _Filtered(NamedTuple):
    errors: Tensor  # [B, L, K], the unknowns given each prefix of the frames
    precision: Tensor  # [B, K, K], given all of them
    trust: Tensor  # [B, K], in the prior of each
    momentum: Momentum | None  # as far as it was believed


class _Matched(NamedTuple):
    cells: Shortlist
    sighting: Sighting
    scale: Tensor
    jitter: Tensor  # [B, L, 4], the variance that a frame's matches share
    wanted: Tensor  # [B, L, 4], the turn and shift that they ask for
    information: Tensor  # [B, L, 4, 4], of that
    filtered: _Filtered
    change: Tensor  # [B, L, 4], the turn and shift given each prefix of the frames


class Matcher(nn.Module):
    """Turns sightings into robust residuals of a camera's yaw and position, with learned information."""

    def __init__(self, learned: bool) -> None:
        super().__init__()
        self.information = Head(CUES, 2, learned)

    def forward(
        self, cells: Shortlist, sighting: Sighting, chunk: Chunk, pivot: Tensor, by_scale: bool = False
    ) -> Residuals:
        """Residuals ``[B * L, M]``, for turns about ``pivot`` ``[B, L, 3]``, shifts, and perhaps the depth's scale."""
        return self.weigh(self.plain(cells, sighting, chunk, pivot, by_scale), sighting.cues.flatten(0, 1))

    def weigh(self, plain: Residuals, cues: Tensor) -> Residuals:
        trust, tolerance = self.information(cues).exp().unbind(-1)
        return plain._replace(kernel=Cauchy(2.5 * tolerance), weight=trust * plain.weight)

    @staticmethod
    def plain(cells: Shortlist, sighting: Sighting, chunk: Chunk, pivot: Tensor, by_scale: bool = False) -> Residuals:
        """Before anything learned has a say."""
        # A pixel is one measurement, however many cells fall in it.
        sharing = per_pixel(sighting.agreement, sighting, chunk).gather(2, sighting.pixel).clamp_min(1)
        variance = (sighting.variance + cells.variance + _LEAST_ERROR**2).addcmul(sighting.slack, sighting.slack)
        variance = variance.addcmul(cells.size, cells.size, value=sensor_of(chunk.camera).cell_error ** 2)
        return Residuals(
            sighting.distance.flatten(0, 1)[..., None],
            jacobian(cells, pivot, by_scale).flatten(0, 1)[:, :, None],
            variance.reciprocal().flatten(0, 1),
            weight=(sighting.agreement / sharing).flatten(0, 1),
        )


class Tracker(nn.Module):
    """Finds a chunk's poses, and at a commit revises what is believed of the sensors.

    Args:
        tolerance: Metres within which odometry that fits the map is taken as it is.
        steady_look: Features do not change with the light or the viewpoint, so a change gives a kidnap away.
        colours: How many leading features of a picture are colours to align by.
    """

    def __init__(
        self, matcher: Matcher, odometry: OdometryModel, matches: int, tolerance: float, steady_look: bool, colours: int
    ) -> None:
        super().__init__()
        self.matches, self.tolerance, self.steady_look = matches, tolerance, steady_look
        self.matcher, self.odometry, self.colours = matcher, odometry, colours

    def forward(
        self, cells: Table, chunk: Chunk, guess: PoseTW, committed: PoseTW, belief: Belief, commits: bool
    ) -> Track:
        """Correct ``guess`` ``[B, L]``, the odometry carried on from the ``committed`` pose ``[B]``."""
        sensor, stepped = sensor_of(chunk.camera), chunk.mask & (belief.steps > 0)[:, None]
        prior = self.odometry(_path(committed, guess, stepped), stepped, belief)
        prior, momentum = with_momentum(prior, stepped, belief) if self.odometry.momentum else (prior, None)
        expected = nudge(guess, prior.change.to(guess.dtype))
        found = self._match(cells, chunk, expected, committed.t, prior, momentum, belief)
        causal = guess.where(self.takes_odometry(belief, sensor)[:, None], nudge(expected, found.change))
        if not commits:
            return Track(causal, causal, found.scale, torch.zeros_like(stepped), belief)

        conflict = found.sighting.conflict().to(guess.dtype)
        lost = find_jump(found.sighting, chunk, prior.steps, stepped)
        if self.steady_look:
            lost = lost | find_lookalike(conflict, stepped, belief)
        information = found.information * ~lost[..., None, None]
        filtered = _filter(prior.effect, found.wanted, information, momentum) if lost.any() else found.filtered
        errors, covariance = filtered.errors[:, -1], torch.linalg.inv_ex(filtered.precision).inverse
        change, unsure = apply(prior.effect, errors[:, None]), prior.effect @ covariance[:, None] @ prior.effect.mT
        smoothed, frames = nudge(expected, change.to(guess.dtype)), chunk.mask.sum(1)
        # Were this a constant to autograd, the heads would gain by doubting all else beside it.
        belief = belief._replace(covariance=unsure[:, -1].to(belief.covariance), conflict=conflict[:, -1])
        with torch.no_grad():
            belief = revise_jitter(belief, found.jitter, information, found.wanted - change, unsure, frames)
            belief = revise_depth(belief, found.cells, found.sighting, found.scale, stepped & ~lost, sensor.most_warp)
            if filtered.momentum is not None:
                belief = revise_momentum(belief, prior, filtered.momentum, errors, covariance)
            path = _path(committed, smoothed, stepped)
            belief = revise(belief, prior, errors, filtered.trust, covariance, path, frames)
            belief = revise_trust(belief, (prior.change + change)[:, -1], self.tolerance)
        smoothed = guess.where(self.takes_odometry(belief, sensor)[:, None], smoothed)
        return Track(causal, smoothed, found.scale, lost, belief)

    def _match(
        self,
        cells: Table,
        chunk: Chunk,
        expected: PoseTW,
        origin: Tensor,
        prior: Prior,
        momentum: Momentum | None,
        belief: Belief,
    ) -> _Matched:
        """Fit each frame to the cells, from where it is ``expected``; ``origin`` is the committed camera's position."""
        sensor, listed = sensor_of(chunk.camera), shortlist(cells, chunk, expected, self.matches)
        unsure = (prior.effect @ prior.effect.mT).to(expected.dtype)
        fit, scale = search(listed, chunk, expected, origin, unsure, wobble(belief))
        jitter, distrust = shared_variance(chunk, belief)
        by_colour = self.colours and isinstance(chunk.camera, PinholeCamera)
        slopes = brightness_slopes(chunk, self.colours) if by_colour else None
        for slack in sensor.full_slacks:
            with torch.set_grad_enabled(slack == 0 and torch.is_grad_enabled()):
                poses = nudge(expected, fit)
                sighting = sight(listed, chunk, poses, slack, None if scale is None else scale.exp())
                blocks = [self.matcher(listed, sighting, chunk, poses.t, sensor.scales)]
                if slopes is not None:
                    blocks.append(colour_residuals(listed, sighting, slopes, poses, blocks[0].weight, self.colours))
                _, gradient, hessian = normal_equations(blocks, 4 + sensor.scales)
                matched, gradient = (x.unflatten(0, chunk.mask.shape).double() for x in (hessian.dense(), gradient))
                if scale is not None:
                    matched, gradient, rescale = eliminate_scale(matched, gradient, scale, belief)
                wanted, information = _wanted(matched, gradient, fit), _loosened(matched, distrust)
                filtered = _filter(prior.effect, wanted, information, momentum)
                change = apply(prior.effect, filtered.errors).to(fit.dtype)
                if scale is not None:
                    # Matching goes on from where the frame fits best. Were a sensor's picture held back by its
                    # odometry, the misfit would be blamed on its depth.
                    leeway = jitter + is_metric(belief)[:, None, None] * constant(_FREE_FIT, jitter).square()
                    best = change + (leeway * apply(_loosened(matched, leeway), wanted - change)).to(fit.dtype)
                    fit, scale = best, rescale(best - fit)
        scale = torch.zeros_like(fit[..., 0]) if scale is None else scale
        return _Matched(listed, sighting, scale, jitter, wanted, information, filtered, change)

    def takes_odometry(self, belief: Belief, sensor: Sensor) -> Tensor:
        """``[B]``: whether the odometry is left as it is, for it has fitted so far or is better than the depth."""
        has_fitted = belief.exact * self.tolerance > 0
        return has_fitted | ~is_metric(belief) & (good_odometry(belief) > 0.5) if sensor.scales else has_fitted


def _path(committed: PoseTW, poses: PoseTW, stepped: Tensor) -> Tensor:
    """Headings and positions ``[B, 1 + L, 4]``, which rest at the committed one until the first frame."""
    start = committed[:, None]
    return level(PoseTW.cat([start, poses.where(stepped, start)], 1)).detach().double()


def _wanted(information: Tensor, gradient: Tensor, fit: Tensor) -> Tensor:
    """Where each frame's matches put it, ``[B, L, 4]``."""
    ridge = 1e-6 * information.detach().diagonal(dim1=2, dim2=3).amax(-1, keepdim=True) + 1e-6
    return fit - torch.linalg.solve_ex(information + torch.diag_embed(ridge.expand_as(gradient)), gradient).result


def _loosened(information: Tensor, shared: Tensor) -> Tensor:
    """What is left of the matches' information, given the variance ``[B, L, 4]`` of an error that they share."""
    eye = torch.eye(4, dtype=information.dtype, device=information.device)
    return torch.linalg.solve_ex(eye.addcmul(information, shared[..., None, :]), information).result


def _filter(effect: Tensor, wanted: Tensor, information: Tensor, momentum: Momentum | None) -> _Filtered:
    # Given the trust in each prior the problem is linear, and each frame adds to the equations of those before it.
    pulled = effect.mT @ information
    matched, pull = (pulled @ effect).cumsum(1), apply(pulled, wanted).cumsum(1)
    if momentum is not None:
        momentum = unless_sudden(momentum, matched, pull)
        pulled = momentum.effect.mT * momentum.information[:, :, None]
        matched, pull = matched + (pulled @ momentum.effect).cumsum(1), pull + apply(pulled, momentum.wanted).cumsum(1)
    trust = torch.ones_like(pull)
    with torch.no_grad():
        for _ in range(_REWEIGHTINGS):
            trust = _ODOMETRY_KERNEL(torch.linalg.solve_ex(matched + trust.diag_embed(), pull).result.square())[1]
    precision = matched + trust.diag_embed()
    return _Filtered(torch.linalg.solve_ex(precision, pull).result, precision[:, -1], trust[:, -1], momentum)
