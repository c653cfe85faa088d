"""The closed form, and the sightings' errors around it, from which the solver goes on."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from vin.modules.two_view_forms import quadratic_forms
from vin.modules.two_view_refine import Stream
from vin.modules.two_view_sightings import Sightings, dot, weighted_mean
from vin.modules.two_view_start import choose_central, choose_pair, noise_level, pick, turned, two_view_yaw

_NOISE_FLOOR = 1e-4  # metres: without covariances, no error this small is taken for an outlier


class Anchor(NamedTuple):
    """The two-view estimate. The solver's parameters are a small turn and small offsets from it."""

    yaw: Tensor
    """``[B]``"""
    in_world: Tensor
    """``[B, D]``: the pair's midpoint."""
    in_relay: Tensor
    """``[B, 1 or 2, D]``: the same midpoint, and a central sighting of the target."""
    pair: Tensor
    """``[B, 2]``"""
    moved: Tensor
    """``[B]``"""
    sound: Tensor
    """``[B]``: in every stream."""
    unseen: Tensor
    """``[B, 1 or 2]``: the streams with no view in use."""


def closed_form(sightings: list[Sightings], min_displacement: float) -> tuple[Anchor, list[Stream], Tensor]:
    """The anchor, the streams around it, and the parameters ``[B, K]`` that robustly average all the views."""
    vehicle, width = sightings[0], len(sightings[0].information)
    pair, moved, order = choose_pair(vehicle, min_displacement)
    first, second = pick(vehicle.points, pair).chunk(2, 2)
    yaw = two_view_yaw(*torch.where(moved[:, None], (second - first)[..., 0].T, 1.0).chunk(2, 1))

    middles = [first.lerp(second, 0.5)]
    world, relay = (vehicle.points - middles[0]).chunk(2)
    arms = turned((yaw.cos() * moved)[:, None], -yaw.sin()[:, None], world.unbind())
    averaged = [_average(vehicle, torch.stack(arms).sub_(relay), arms[:2])]
    for target in sightings[1:]:
        middles.append(pick(target.points, choose_central(target, order)))
        averaged.append(_average(target, middles[1] - target.points))

    streams, offsets = zip(*averaged, strict=True)
    places = torch.cat(middles)[..., 0].T.unflatten(1, (1 + len(sightings), width))
    sound = torch.cat([seen.sound for seen in sightings], 1).all(1)
    unseen = torch.cat([seen.total for seen in sightings], 1) == 0
    anchor = Anchor(yaw, places[:, 0], places[:, 1:], pair, moved, sound, unseen)
    return anchor, list(streams), torch.cat([torch.zeros_like(yaw)[None], *offsets]).T


def _average(seen: Sightings, errors: Tensor, arms: list[Tensor] | None = None) -> tuple[Stream, Tensor]:
    """The noise level around the two-view estimate, and the offset ``[D, B]`` that robustly averages all the views."""
    planes = errors.unbind()
    squared = dot(planes, planes)
    variance = noise_level(squared, seen, 1 if arms is None else 2).clamp(min=_NOISE_FLOOR**2)
    room = (squared * (-1 / 36 / variance)).add_(1).relu_()
    screened = (seen.weight * room).mul_(room)  # Tukey's weight, out to 6 deviations
    # Outliers and the pair's own error swell the estimate. Covariances stand unless errors are over twice as large.
    variance = variance * (2 / 3) if seen.variance is None else (variance / seen.variance / 4).clamp(min=1)
    offset = -weighted_mean(errors, screened)[..., 0]
    forms = quadratic_forms(seen.information, errors, arms)
    return Stream(forms, seen.weight, screened, variance.sqrt(), seen.variance is not None), offset
