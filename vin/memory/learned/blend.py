"""The warped keyframes and the fused cells become one picture."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softsign

from vin.memory.learned.grids import Size, size_of, strided
from vin.memory.learned.register import equalise, exposure_gain, register, shares
from vin.memory.learned.retrieve import CUES as RETRIEVAL_CUES
from vin.memory.learned.warp import Sources, centres
from vin.modules.blender import Blender
from vin.modules.filters import resize, sample, smooth

_FLOWS, _GUIDES = 2, 3
_CUES, _SHARED = 21 + RETRIEVAL_CUES, 18
_FIRST_ERROR = 0.02
_FIRST_HEED = 0.05  # of the encoder's features, which mean nothing until it has been trained


def guides(appearance: Tensor, is_colour: bool) -> Tensor:
    """The three channels ``[N, K, 3, H, W]`` that candidates are compared by: colour, or a mix of like contrast."""
    if is_colour:
        return appearance
    channel = torch.arange(1, appearance.shape[2] + 1, device=appearance.device, dtype=appearance.dtype)
    mixture = (channel.square() * torch.arange(1, _GUIDES + 1, device=appearance.device)[:, None]).sin()
    mixed = (mixture @ appearance.flatten(3)).unflatten(3, size_of(appearance))
    mixed = mixed - mixed[:, :1].mean((3, 4), keepdim=True)
    return 0.5 + 0.15 * mixed / (mixed[:, :1].square().mean((2, 3, 4), keepdim=True) + 1e-12).sqrt()


def prepare(
    sources: Sources,
    pictures: Tensor,
    prior: Tensor,
    inverse_depth: Tensor,
    fused: Tensor,
    coverage: Tensor,
    is_colour: bool,
) -> dict[str, Tensor]:
    """All that `PictureBlender` needs, none of which depends on its weights.

    Args:
        pictures: ``[N, K, C, H, W]``.
        prior: ``[N, K]``.
        inverse_depth: ``[N, 1, 1, h, w]``, the proxy.
        fused: ``[N, C, ., .]``, the cells' appearance.
        coverage: ``[N, 1, ., .]``, theirs.
    """
    size, count = size_of(inverse_depth), pictures.shape[1]
    small = torch.cat([resize(x.detach(), size_of(sources.depth)) for x in (pictures, fused[:, None])], 1)
    guide = guides(small, is_colour)
    grey = guide[:, :count].mean(2, keepdim=True)
    found = register(sources, grey, prior, inverse_depth, is_colour)
    position, (visible, behind, measured) = found.landing.position, found.sight
    coverage = resize(coverage, size)
    with torch.no_grad():
        crispness = smooth((grey - smooth(grey)).abs())
        seen, crispness = sample(torch.cat([guide[:, :count], crispness], 2), position + found.flows.sum(2)).split(3, 2)
        weight, cells = shares(prior, visible), resize(guide[:, count:], size)
        gain = equalise(seen, weight, found.sight.confirmed) if is_colour else torch.ones_like(seen[..., :1, :1])
        shown = visible.amax(1, keepdim=True)
        mosaic = (weight * seen * gain).sum(1, keepdim=True)
        cells_gain = exposure_gain(cells, mosaic, shown * coverage[:, None]) if is_colour else gain[:, :1]
        gain = torch.cat([gain, cells_gain], 1)
        seen = torch.cat([seen, cells], 1) * gain
        mosaic = seen[:, count:].lerp(mosaic, (10 * shown).clamp_max(1))
        difference = seen - mosaic
        unlike = smooth(difference.abs().mean(2, keepdim=True))
        spread = (weight * unlike[:, :count]).sum(1)

        log_depth = -found.inverse_depth[:, 0].log()
        steps = torch.cat([pad(log_depth.diff(dim=axis), (1, 0) if axis == 3 else (0, 0, 1, 0)) for axis in (3, 2)], 1)
        facing = _facing(sources, found.inverse_depth)
        pixels = torch.stack([found.flows[:, :, :, axis] * (size[1 - axis] / 2) for axis in (0, 1)]).square().sum(0)
        radius = centres(size, position).square().sum(0) / 2
        crispness = (crispness + 1e-3).log()
        own = [
            _squashed(20 * behind),
            measured,
            visible,
            found.landing.ratio.log().clamp(-2, 2),
            position.square().sum(2, keepdim=True) / 2 - radius,
            (4 * (1 - position.abs().amax(2, keepdim=True))).clamp(0, 1),
            (4 * (pixels + 1e-12).sqrt()).clamp_max(4),
            2 * (crispness - (weight * crispness).sum(1, keepdim=True)).clamp(-1.5, 1.5),
            2 * (facing[:, :-1] - facing[:, -1:]),
        ]
        is_cells = pad(torch.ones_like(unlike[:, :1]), (0, 0, 0, 0, 0, 0, count, 0))
        common = [_squashed(15 * difference), (30 * unlike).log1p(), (3 * gain.log()).expand_as(seen), is_cells]
        common.append(2 * (seen.amax(2, keepdim=True) - 0.75).clamp_min(0))
        cues = torch.cat([pad(torch.cat(own, 2), (0, 0, 0, 0, 0, 0, 0, 1)), *common], 2)
        mosaic = mosaic[:, 0]
        detail = (mosaic - smooth(mosaic)).mean(1, keepdim=True)
        # Hue is left out, or a few training scenes would be learned by heart.
        tone = torch.cat(
            [mosaic.mean(1, keepdim=True) - 0.5, mosaic.amax(1, keepdim=True) - mosaic.amin(1, keepdim=True)], 1
        )
        shared = [3 * tone, _squashed(30 * detail), (30 * spread).log1p(), _squashed(20 * steps), facing[:, -1]]
        shared += [shown[:, 0], coverage, centres(size, position)[1].expand_as(coverage), radius.expand_as(coverage)]
        confirmed = found.sight.confirmed * measured
        confirmed = confirmed.sum(1) / visible.sum(1).clamp_min(0.3) if sources.is_found else confirmed.amax(1)
        unmeasured = (weight * (1 - measured)).sum(1)
        whole = torch.cat([5 * tone, (30 * spread).log1p(), 2 * unmeasured], 1).mean((2, 3))
        lamp = _headlamp(seen[:, :count], gain[:, :count], facing[:, :-1], found.sight.confirmed)
        shared.append(torch.cat([whole, lamp], 1)[..., None, None].expand(-1, -1, *size))
    return {
        "pictures": pictures,
        "fused": resize(fused, size),
        "position": position,
        "flows": found.flows,
        "visible": visible[:, :, 0],
        "log_gain": gain.log(),
        "cues": cues,
        "shared": torch.cat(shared, 1),
        "spread": spread[:, 0],
        # Registering makes the pictures agree, but takes the depth further from the truth.
        "depth": 1 / inverse_depth[:, 0, 0],
        "coverage": (confirmed if sources.is_found else coverage.maximum(confirmed))[:, 0],
    }


def _headlamp(seen: Tensor, gain: Tensor, facing: Tensor, weight: Tensor) -> Tensor:
    """``[N, 3]``: how brightness rises with ``facing``, with and without the gains, and the evidence for it."""
    share = weight / weight.sum(1, keepdim=True).clamp_min(1e-6)
    brightness = (torch.cat([seen.mean(2, keepdim=True), (seen / gain).mean(2, keepdim=True)], 2).relu() + 0.03).log()
    both = torch.cat([brightness, facing], 2)
    both = both - (share * both).sum(1, keepdim=True)
    response, evidence = (weight * both * both[:, :, 2:]).mean((1, 3, 4)).split([2, 1], 1)
    return torch.cat([(3 * response / (evidence + 1e-4)).clamp(-3, 3), (1e4 * evidence).log1p() / 3], 1)


def _squashed(values: Tensor) -> Tensor:
    return 3 * softsign(values / 2)


def _facing(sources: Sources, inverse_depth: Tensor) -> Tensor:
    """How squarely each point's surface faces each keyframe's axis, and last the view's, as a headlamp lights it."""
    points = (sources.rays().unflatten(3, size_of(inverse_depth)) / inverse_depth)[:, 0]
    padded = pad(points, (1, 1, 1, 1), "replicate")
    across, down = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2], padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    normal = across.roll(-1, 1) * down.roll(1, 1) - across.roll(1, 1) * down.roll(-1, 1)
    normal = normal * (normal.square().sum(1, keepdim=True) + 1e-24).rsqrt()
    facing = (sources.from_view.R[:, :, 2] @ normal.flatten(2)).unflatten(2, size_of(normal))
    return torch.cat([facing, normal[:, 2:]], 1)[:, :, None]


class PictureBlender(nn.Module):
    """Has a `Blender` judge the candidates on the working grid, and carries out its verdict on the full pictures.

    Args:
        features: The cells' learned features, which it sees too.
        appearance: Colours also get an exposure, and labels stay a mixture of the candidates'.
    """

    def __init__(self, channels: int, features: int, appearance: str, widths: Sequence[int]) -> None:
        super().__init__()
        self.appearance = appearance
        self.corrections = [1, 3, 1, channels * (appearance != "labels")]  # doubt, sharpness, gain, offset
        self.blender = Blender(_CUES, _SHARED + features, _FLOWS + 3, sum(self.corrections), widths)

    def forward(self, drawn: dict[str, Tensor], log_prob: Tensor, size: Size) -> tuple[Tensor, Tensor]:
        """The appearance ``[N, C, H, W]`` and its uncertainty, from what `prepare` gave and the retrieval's belief."""
        visible, count = drawn["visible"], drawn["visible"].shape[1]
        log_visible = pad((visible + 1e-20).log(), (0, 0, 0, 0, 0, 1))
        log_prior = (log_prob.clamp_min(-60)[..., None, None] + log_visible).log_softmax(1)
        of_view = torch.cat([pad(drawn["retrieval"], (0, 0, 0, 1)) / 3, log_prob.clamp_min(-12)[..., None] / 4], -1)
        of_view = of_view[..., None, None].expand(-1, -1, -1, *size_of(visible))
        cues = torch.cat([drawn["cues"], of_view, log_prior.clamp_min(-12)[:, :, None] / 4], 2)
        verdict = self.blender(cues, torch.cat([drawn["shared"], _FIRST_HEED * drawn["learned"]], 1), log_prior)
        stretch, brightness, undone, vote = verdict.each.split([_FLOWS, 1, 1, 1], 2)
        doubt, sharpness, gain, offset = verdict.overall.split(self.corrections, 1)

        position = drawn["position"] + ((1 + stretch[:, :count, :, None]) * drawn["flows"]).sum(2)
        warped = sample(
            drawn["pictures"],
            resize(position, size, "linear"),
            "bilinear" if self.appearance == "labels" else "bicubic",
        )
        weight, log_gain = verdict.weight[:, :, None], drawn["log_gain"]
        if self.appearance == "rgb":
            # The view takes the exposure of the candidates that the blender votes for.
            share = weight.detach().mean((3, 4), keepdim=True)
            vote = ((share + 1e-4).log() + 4 * vote.mean((3, 4), keepdim=True)).softmax(1)
            exposure = log_gain - (vote * log_gain).sum(1, keepdim=True)
            weight = weight * (exposure * (1 - undone) + 0.4 * (brightness + gain[:, None])).clamp(-2, 2).exp()
        blend = (resize(weight[:, :count], size) * warped).sum(1) + resize(weight[:, count] * drawn["fused"], size)
        if self.appearance != "labels":
            blend = blend + (resize(sharpness, size)[:, :, None] * _bands(blend)).sum(1) + 0.05 * resize(offset, size)
        unseen = verdict.weight[:, count].detach()
        uncertainty = (_FIRST_ERROR + drawn["spread"] + 0.1 * unseen) * doubt[:, 0].clamp(-4, 4).exp()
        return blend, resize(uncertainty, size)


def _bands(picture: Tensor) -> Tensor:
    """What ever wider blurs take away from ``picture`` ``[N, C, H, W]``, as ``[N, 3, C, H, W]``."""
    size, blurred = size_of(picture), [picture, smooth(picture)]
    blurred += [resize(smooth(blurred[1], strided(size, stride)), size) for stride in (2, 8)]
    return -torch.stack(blurred, 1).diff(dim=1)
