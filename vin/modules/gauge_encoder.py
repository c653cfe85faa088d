"""Networks that turn a range-bearing sensor's raw readings into the gauge's three vectors and their weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vin.errors import InputError
from vin.modules.two_view_gauge import TwoViewGauge

ENCODERS = ("mlp", "gru")
STARTS = ("direct", "random", "supervised", "two-view")
_SCENE_METRES = 3.0


class Encoded(NamedTuple):
    vehicle_world: Tensor
    """``[B, T, 2]``, as are the next three."""
    vehicle_relay: Tensor
    target_relay: Tensor
    weights: Tensor
    guess: Tensor
    """``[B, 5]``: a head's own estimate of yaw, translation and target; zero if there is no head."""


class _GRU(nn.Module):
    """A gated recurrent unit from plain layers: `torch.vmap`, which runs many encoders as one, cannot take nn.GRU."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.from_input, self.from_state = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, 3 * hidden, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        states, sizes = [torch.zeros_like(features[:, 0])], [2 * features.shape[2], features.shape[2]]
        for view in features.unbind(1):
            (gates, news), (held_gates, held) = (
                self.from_input(view).split(sizes, 1),
                self.from_state(states[-1]).split(sizes, 1),
            )
            reset, update = (gates + held_gates).sigmoid().chunk(2, 1)
            states.append(states[-1] + update * ((news + reset * held).tanh() - states[-1]))
        return torch.stack(states[1:], 1)


class GaugeEncoder(nn.Module):
    """Corrects the sensor's nominal vectors, and weighs them. Untrained, it changes nothing.

    Args:
        kind: ``"mlp"`` sees each view alone; ``"gru"`` also remembers those before.
        hidden: features per view.
        guesses: add a head that regresses the gauge from the features' means and the two paths' cross-covariance.
    """

    def __init__(self, kind: str = "gru", hidden: int = 24, guesses: bool = False) -> None:
        super().__init__()
        if kind not in ENCODERS:
            raise InputError(f"encoder: got {kind!r}; choose one of {', '.join(ENCODERS)}")
        self.embed = nn.Sequential(nn.Linear(10, hidden), nn.SiLU())
        self.mix = _GRU(hidden) if kind == "gru" else nn.Sequential(nn.Linear(hidden, hidden), nn.SiLU())
        self.per_view = nn.Linear(hidden, 8)
        nn.init.zeros_(self.per_view.weight)
        nn.init.zeros_(self.per_view.bias)
        head = nn.Linear(hidden + 12, 48), nn.SiLU(), nn.Linear(48, 6)
        self.head = nn.Sequential(*head) if guesses else None

    def forward(self, readings: Tensor) -> Encoded:
        """From ``[B, T, 8]``: a position fix, range and bearing of the vehicle and the target, two signal strengths."""
        fix, distance, bearing = readings[..., :2], readings[..., 2:6:2], readings[..., 3:6:2]
        cos, sin = bearing.cos(), bearing.sin()
        metres = torch.cat([fix, distance * cos, distance * sin, distance], -1)
        features = self.mix(self.embed(torch.cat([metres / _SCENE_METRES, readings[..., 6:]], -1)))
        shift, along, across, trust = self.per_view(features).to(readings.dtype).chunk(4, -1)
        along, across = distance + 0.01 * along, 0.01 * across
        vehicle, target = torch.stack([along * cos - across * sin, along * sin + across * cos], -1).unbind(2)
        guess = readings.new_zeros(len(readings), 5)
        if self.head is not None:
            # From mean features alone the head barely learns: the yaw shows in how the two paths vary together.
            world, relay = (path - path.mean(1, keepdim=True) for path in (fix, vehicle))
            together = nn.functional.normalize((world.mT @ relay).flatten(1), dim=1)
            pooled = torch.cat([features.mean(1), metres.mean(1) / _SCENE_METRES, 2 * together], 1)
            outputs = self.head(pooled).to(readings.dtype)
            guess = torch.cat([torch.atan2(outputs[:, :1], outputs[:, 1:2]), outputs[:, 2:] * _SCENE_METRES], 1)
        return Encoded(fix + 0.01 * shift, vehicle, target, (6 * (trust / 6).tanh()).exp(), guess)


def encode_together(encoders: Sequence[GaugeEncoder], readings: Tensor) -> Encoded:
    """Run N encoders of one shape as one, each on its own ``readings`` ``[N, B, T, 8]``, into a batch of N B."""
    weights = [dict(encoder.named_parameters()) for encoder in encoders]
    stacked = {name: torch.stack([own[name] for own in weights]) for name in weights[0]}
    outputs = torch.vmap(lambda own, seen: torch.func.functional_call(encoders[0], own, seen))(stacked, readings)
    return Encoded._make(field.flatten(0, 1) for field in outputs)


def localise(encoded: Encoded, start: str, steps: int, generator: torch.Generator | None = None) -> Tensor:
    """Yaw, translation and target ``[B, 5]``, after at most ``steps`` of refinement from one of `STARTS`.

    ``"supervised"`` refines the head's guess, and ``"direct"`` is that guess alone. The direct encoders of
    ``configs/gauge.yaml`` learn only its target.
    """
    if start == "direct":
        return encoded.guess
    first = encoded.guess if start == "supervised" else None
    if start == "random":
        reach = encoded.guess.new_tensor([math.pi, _SCENE_METRES, _SCENE_METRES, 1.5, 1.5])
        first = (2 * torch.rand(encoded.guess.shape, generator=generator) - 1).to(reach) * reach
    return TwoViewGauge(iterations=steps)(*encoded[:3], weights=encoded.weights, start=first).vector()
