"""Evens out a wandering exposure, so that cells written at different times agree."""

from dataclasses import replace

import torch
from torch import Tensor

from vin.memory.learned.chunk import Chunk
from vin.memory.learned.sighting import Shortlist, Sighting

_SHARE = 0.8  # of a difference that is undone; the rest lets the map settle at the walk's mean exposure
_WANDER = 0.2  # of the log gain; a larger change is the camera's answer to the view, and will come again with it
_CLIPPED = 0.97


def even_out(cells: Shortlist, sighting: Sighting, chunk: Chunk, channels: int, fit: Tensor) -> tuple[Sighting, Chunk]:
    """With each frame's colours, its first ``channels`` features, scaled towards those of the cells that it shows."""
    seen = sighting.seen
    with torch.no_grad():
        colours = torch.stack([cells.features[..., :channels], seen.features[..., :channels]])
        weight = sighting.agreement * seen.measured * (colours.amax((0, -1)) < _CLIPPED)
        stored, measured = (weight[..., None, :] @ colours).clamp_min(0) + 2  # the 2 steadies a frame with few matches
        change = (stored / measured).log()
        share = _SHARE * fit.view(-1, 1, 1, 1)
        gain = (share * change / (1 + (change.mean(-1, keepdim=True) / _WANDER) ** 4)).exp()

    def exposed(values: Tensor, first: int) -> Tensor:
        before, colour, after = values.split([first, channels, values.shape[-1] - first - channels], -1)
        unclipped = ((1 - colour.detach()) * 20).clamp(0, 1)
        return torch.cat([before, colour.lerp(colour * gain, unclipped), after], -1)

    packed = exposed(chunk.packed, chunk.packed.shape[-1] - seen.features.shape[-1])
    return replace(sighting, seen=seen._replace(features=exposed(seen.features, 0))), replace(chunk, packed=packed)
