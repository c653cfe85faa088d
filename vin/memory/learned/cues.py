"""What the blender is told about a view's candidates. None of it depends on the blender's weights."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, softsign

from vin.memory.learned.exposure import equalise, exposure_gain
from vin.memory.learned.grids import size_of
from vin.memory.learned.light import Light
from vin.memory.learned.warp import Sight, centres
from vin.modules.filters import resize, smooth

OF_EACH, OF_ALL = 16, 19
_GUIDES = 3


class Warps(NamedTuple):
    """The keyframes of views ``[N, K]``, warped into them. Only the pictures are not on the working grid."""

    pictures: Tensor
    position: Tensor  # where each pixel falls in them
    shift: Tensor  # the part of that which registering added
    sight: Sight
    weight: Tensor  # each one's share of each pixel, by the prior
    inverse_depth: Tensor  # [N, 1, 1, h, w]


def guides(appearance: Tensor, is_colour: bool) -> Tensor:
    """The three channels ``[N, K, 3, H, W]`` that candidates are compared by: colour, or a mix of like contrast."""
    if is_colour:
        return appearance
    channel = torch.arange(1, appearance.shape[2] + 1, device=appearance.device, dtype=appearance.dtype)
    mixture = (channel.square() * torch.arange(1, _GUIDES + 1, device=appearance.device)[:, None]).sin()
    mixed = (mixture @ appearance.flatten(3)).unflatten(3, size_of(appearance))
    mixed = mixed - mixed[:, :1].mean((3, 4), keepdim=True)
    return 0.5 + 0.15 * mixed / (mixed[:, :1].square().mean((2, 3, 4), keepdim=True) + 1e-12).sqrt()


@torch.no_grad()
def describe(warps: Warps, fused: Tensor, coverage: Tensor, light: Light, is_colour: bool) -> dict[str, Tensor]:
    """The ``cues`` on each candidate, those ``shared`` by all, and the gains that make the candidates agree.

    Args:
        fused: ``[N, C, h, w]``, the cells' appearance, which is the last candidate.
        coverage: ``[N, 1, h, w]``, theirs.
        light: ``[N]``.
    """
    (visible, behind, measured, turned), weight = warps.sight, warps.weight
    size, count = size_of(fused), weight.shape[1]
    seen = guides(torch.cat([resize(warps.pictures, size), fused[:, None]], 1), is_colour)
    grey = (warps.pictures if is_colour else seen[:, :count]).mean(2, keepdim=True)
    crispness = (smooth((grey - smooth(grey)).abs(), size) + 1e-3).log()
    relit = light.lamp[:, None, None, None, None] * turned
    seen, cells = seen[:, :count] * relit.exp(), seen[:, count:]
    gain = equalise(seen, weight, warps.sight.confirmed) if is_colour else torch.ones_like(seen[..., :1, :1])
    seen, shown = seen * gain, visible.amax(1, keepdim=True)
    mosaic = (weight * seen).sum(1, keepdim=True)
    cells_gain = exposure_gain(cells, mosaic, shown * coverage[:, None]) if is_colour else gain[:, :1]
    cells, log_gain = cells * cells_gain, torch.cat([gain, cells_gain], 1).log()
    mosaic, seen = cells.lerp(mosaic, (10 * shown).clamp_max(1)), torch.cat([seen, cells], 1)
    difference = seen - mosaic
    unlike = smooth(difference.abs().mean(2, keepdim=True))
    spread = (weight * unlike[:, :count]).sum(1)

    position, pixel_centres = warps.position, centres(size, fused)
    radius = pixel_centres.square().sum(0, keepdim=True) / 2
    # The pixels of a keyframe that a step across or down the view passes; few where it is seen from afar or aslant.
    strides = torch.stack(_steps(position), 2).abs().sum(3) * (sum(size) / 4)
    own = [
        _squashed(20 * behind),
        measured,
        visible,
        (strides + 0.05).log().clamp_max(2),
        position.square().sum(2, keepdim=True) / 2 - radius,
        (4 * (1 - position.abs().amax(2, keepdim=True))).clamp(0, 1),
        (sum(size) * warps.shift.abs().sum(2, keepdim=True)).log1p(),
        2 * (crispness - (weight * crispness).sum(1, keepdim=True)).clamp(-1.5, 1.5),
        4 * relit,
    ]
    common = [_squashed(15 * difference), (30 * unlike).log1p(), 2 * (seen.amax(2, keepdim=True) - 0.75).relu()]
    is_cells = pad(torch.ones_like(unlike[:, :1]), (0, 0, 0, 0, 0, 0, count, 0))
    cues = torch.cat([pad(torch.cat(own, 2), (0, 0, 0, 0, 0, 0, 0, 1)), *common, is_cells], 2)

    # Hue is left out, or a few training scenes would be learned by heart.
    mosaic = mosaic[:, 0]
    tone = torch.cat(
        [mosaic.mean(1, keepdim=True) - 0.5, mosaic.amax(1, keepdim=True) - mosaic.amin(1, keepdim=True)], 1
    )
    of_spread, unmeasured = (30 * spread).log1p(), 2 * (weight * (1 - measured)).sum(1)
    of_walk = torch.stack([light.lamp, (50 * light.flicker).log1p(), (20 * light.misfit).log1p()], 1)
    whole = torch.cat([torch.cat([of_spread, unmeasured], 1).mean((2, 3)), of_walk], 1)
    shared = [3 * tone, _squashed(30 * (mosaic - smooth(mosaic))), of_spread, shown[:, 0], coverage]
    shared += [
        _squashed(20 * torch.cat(_steps(warps.inverse_depth[:, 0].log()), 1)),
        (weight * crispness).sum(1) / 2 + 2,
    ]
    shared += [x.expand_as(coverage) for x in (pixel_centres[1], radius, (weight * measured).sum(1))]
    shared.append(whole[..., None, None].expand(-1, -1, *size))
    of_light = {"log_gain": log_gain, "relit": relit, "lamp": light.lamp}
    return {"cues": cues, "shared": torch.cat(shared, 1), "spread": spread[:, 0]} | of_light


def _steps(images: Tensor) -> list[Tensor]:
    """To each pixel from the one on its left, and from the one above."""
    return [pad(images.diff(dim=-1), (1, 0)), pad(images.diff(dim=-2), (0, 0, 1, 0))]


def _squashed(values: Tensor) -> Tensor:
    return 3 * softsign(values / 2)
