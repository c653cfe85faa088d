"""The keyframes' latents become one view.

A latent changes with where a surface falls within its patch, so warping a frame's latents, as one would its pixels,
gives a poor likeness. The candidates for each latent of a view are therefore the four nearest in every keyframe, as
they were stored.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, pad, silu

from vin.geometry.solver import full_precision
from vin.memory.learned.grids import size_of
from vin.memory.learned.retrieve import CUES as RETRIEVAL_CUES
from vin.memory.learned.warp import centres
from vin.modules.blender import Blender
from vin.modules.constants import constant
from vin.modules.gaussian_process import SCALES, GaussianProcess, Samples
from vin.modules.unet import Conv

_CORNERS = ((0, 0), (1, 0), (0, 1), (1, 1))
_CUES = 11
_COMPARED = 16  # the most channels by which latents are compared
_CLOSE = 2.5  # the retrieval's closeness at which the next two hold
_FIRST_LIKENESS, _FIRST_PRECISION = (1.0, 2.0, 4.0), 40.0  # the first are logits, at each scale
_FIRST_HEED = 0.05  # of the encoder's features, which mean nothing until it has been trained
_REFINEMENTS = 3


def describe_latents(pictures: Tensor, position: Tensor, weight: Tensor, geometry: Tensor) -> dict[str, Tensor]:
    """What `LatentBlender` is told of the candidates, none of which depends on its weights.

    Args:
        pictures: ``[N, K, C, H, W]``.
        position: ``[N, K, 2, h, w]``, where the view's latents fall in them.
        weight: ``[N, K, 1, h, w]``, a first guess at how far each holds there.
        geometry: ``[N, K, 4, h, w]``, cues on that.
    """
    sides = _sides(pictures)
    travel = (position - centres(size_of(position), position)) * sides / 2
    with torch.no_grad():
        index, offset = _nearest(pictures, position)
        away = offset.square().sum(3, keepdim=True).clamp_max(9)
        share = (-3 * away).exp() * weight[:, :, None] + 1e-20
        share = share / share.sum((1, 2), keepdim=True)
        few = pictures[:, :, :: -(-pictures.shape[2] // _COMPARED)]
        values = few.movedim(2, -1).flatten(0, 3)[index[:, :, :, 0]].movedim(-1, 3)
        unlike = (values - (share * values).sum((1, 2), keepdim=True)).square().mean(3, keepdim=True)
        unlike = unlike / (few[:, 0].var((2, 3), correction=0).mean(1).view(-1, 1, 1, 1, 1, 1) + 1e-20)
        unlike, of_frame, spread = (
            (x.clamp_max(10) + 0.02).log() + 1
            for x in (unlike, unlike.mean(2, keepdim=True), (share * unlike).sum((1, 2)))
        )
        is_border = ((2 * offset + position[:, :, None] * sides).abs() + 2 > sides).any(3, keepdim=True)
        cues = [away.sqrt(), (-4 * away).exp(), 5 * share, is_border.to(away), unlike, of_frame]
        cues += [(travel.norm(dim=2, keepdim=True)[:, :, None] + 0.3).log(), *geometry[:, :, None].split(1, 3)]
        described = {"cues": torch.cat(torch.broadcast_tensors(*cues), 3), "share": share, "spread": spread}
    return described | {"pictures": pictures, "position": position, "travel": travel}


class LatentBlender(nn.Module):
    """A `Blender` judges how far each candidate holds, and a `GaussianProcess` turns that into their weights.

    A last network sees the values, and learns how one encoder's latents change with a shift. Untrained, neither network
    changes anything.

    Args:
        features: The cells' learned features, which the blender sees too.
    """

    def __init__(self, channels: int, features: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.blender = Blender(_CUES + RETRIEVAL_CUES + 1, 2 + features, SCALES, 2, widths)
        self.process, width = GaussianProcess(len(_CORNERS)), widths[-1]
        self.embed, self.correct = nn.Conv2d(4 * channels + 4, width, 1), nn.Conv2d(width, channels, 1)
        self.refinements = nn.ModuleList(
            nn.Sequential(nn.SiLU(), Conv(width, width), nn.SiLU(), nn.Conv2d(width, width, 1))
            for _ in range(_REFINEMENTS)
        )
        with torch.no_grad():
            for parameter in self.correct.parameters():
                parameter.mul_(0.003)

    def forward(self, drawn: dict[str, Tensor], log_prob: Tensor) -> tuple[Tensor, Tensor]:
        """The latents ``[N, C, H, W]`` and their uncertainty, from what was ``drawn`` and the retrieval's belief."""
        pictures, fused, coverage = drawn["pictures"], drawn["fused"], drawn["coverage"][:, None]
        index, offset = _nearest(pictures, drawn["position"])
        samples, (doubt, shrink) = self._judge(drawn, log_prob, offset)
        weights, left = self.process(samples)
        left, (mean, scale) = left.view_as(coverage), _moments(pictures[:, 0], fused)

        # The estimate, and how the latents that it is made of slope about it.
        weights = weights * pad(samples.offset, (1, 0), value=1.0).movedim(2, 0)
        estimate, *slopes = _weighted_sums(pictures, index, weights)
        total, *leaning = (x.view_as(coverage) for x in weights.sum(2))
        guess = mean.lerp(fused, 0.5 * coverage.to(fused))
        estimate = estimate + (1 - total) * guess
        slopes = [3 * (x - lean * estimate) for x, lean in zip(slopes, leaning, strict=True)]

        values = torch.cat([estimate, *slopes, fused - estimate], 1) / scale
        hidden = self.embed(torch.cat([values, 1 - total, (left + 0.01).log() / 2, coverage, drawn["spread"]], 1))
        for refinement in self.refinements:
            hidden = hidden + refinement(hidden)
        latents = estimate + 0.25 * shrink * (guess - estimate) + scale * self.correct(silu(hidden))
        return latents, (scale * left.sqrt() * doubt.clamp(-4, 4).exp())[:, 0]

    def _judge(self, drawn: dict[str, Tensor], log_prob: Tensor, offset: Tensor) -> tuple[Samples, Sequence[Tensor]]:
        """The candidates, and what the blender says of each whole latent."""

        def each(values: Tensor) -> Tensor:
            """From the keyframes ``[N, K, ., ., .]`` to their candidates ``[N, K * 4, ., h, w]``."""
            return values[:, :, None].expand(*offset.shape[:3], -1, *size_of(offset)).flatten(1, 2)

        retrieval = drawn["retrieval"][:, :, :RETRIEVAL_CUES, None, None]
        of_frame = each(torch.cat([retrieval / 3, log_prob[:, :-1, None, None, None].clamp_min(-12) / 4], 2))
        shared = torch.cat([drawn["spread"], drawn["coverage"][:, None], _FIRST_HEED * drawn["learned"]], 1)
        prior = drawn["share"].flatten(1, 3).clamp_min(1e-8)
        verdict = self.blender(torch.cat([drawn["cues"].flatten(1, 2), of_frame], 2), shared, prior.log())
        closer = each(retrieval[:, :, 1:2]) - _CLOSE
        favour = (verdict.weight / prior).clamp_max(100)[:, :, None] * closer.exp()
        likeness = (verdict.each + closer + constant(_FIRST_LIKENESS, closer)[:, None, None]).sigmoid()
        parts = offset.flatten(1, 2), each(drawn["travel"]), likeness, favour * each(drawn["visible"])
        offset, travel, likeness, precision = map(_by_pixel, parts)
        return Samples(offset, travel, likeness, _FIRST_PRECISION * precision[..., 0]), verdict.overall.split(1, 1)


def _sides(pictures: Tensor) -> Tensor:
    """Width and height, ``[2, 1, 1]``."""
    return constant(size_of(pictures)[::-1], pictures)[:, None, None]


def _nearest(pictures: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
    """The latents ``[N, K, 4, ., h, w]`` about each ``position``: their numbers among all, and their offsets."""
    sides, (height, width) = _sides(pictures), size_of(pictures)
    at = (((position + 1) * sides - 1) / 2)[:, :, None]
    first = at.detach().nan_to_num().floor().minimum(sides - 2).clamp_min(0)
    taps = (first + constant(_CORNERS, at)[..., None, None]).minimum(sides - 1)
    column, row = taps.long().split(1, 3)
    frame = torch.arange(pictures.shape[:2].numel(), device=at.device).view(*pictures.shape[:2], 1, 1, 1, 1)
    return (frame * height + row) * width + column, taps - at


def _by_pixel(values: Tensor) -> Tensor:
    """From ``[N, S, ., h, w]`` to ``[N * h * w, S, .]``."""
    return values.permute(0, 3, 4, 1, 2).flatten(0, 2)


def _weighted_sums(pictures: Tensor, index: Tensor, weights: Tensor) -> list[Tensor]:
    """``[N, C, h, w]`` for each set of ``weights``, without a copy of every candidate."""
    with full_precision(weights):
        table, bags = pictures.movedim(2, -1).flatten(0, 3).to(weights), _by_pixel(index.flatten(1, 2))[..., 0]
        sums = [embedding_bag(bags, table, mode="sum", per_sample_weights=x) for x in weights]
    return [x.view(len(pictures), *size_of(index), -1).movedim(3, 1) for x in sums]


def _moments(best: Tensor, fused: Tensor) -> tuple[Tensor, Tensor]:
    """The mean latent of a view's ``best`` keyframe and its cells, and their deviation. It may lack either."""
    both = torch.cat([best.flatten(2), fused.flatten(2)], 2)
    exists = both.detach().abs().amax(1, keepdim=True).sign()
    share = exists / exists.sum(2, keepdim=True).clamp_min(1)
    mean = (share * both).sum(2, keepdim=True)
    variance = (share * ((both - mean).square() + 1e-2 * mean.square())).sum(2).mean(1).detach()
    return mean[..., None], (variance + 1e-20).sqrt()[:, None, None, None]
