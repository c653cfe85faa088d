"""Place recognition in photographs: a learned descriptor for a change of season, local matches for a change of view."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, normalize, pad, unfold

from vin.modules.place_backbone import Backbone
from vin.modules.place_compatibility import PlaceBelief, PlaceCompatibility
from vin.modules.place_encoder import ImageEncoder, nudges, oriented_gradients, warp
from vin.modules.surface import median

_REACH = (2, 5)  # feature cells, of 4 pixels, that a region may move down and across
_IMAGES_AT_ONCE = 256
_NEUTRAL = 0.1  # the score that is evidence neither for a place nor against it
_NEIGHBOURS = 20
_SURE = 0.14  # with a backbone, the best cosine at which the matches count for half


class _Scored(nn.Module):
    """The head of a channel whose scores are already known, since the shortlist needed them."""

    def forward(self, scores: Tensor, references: Tensor) -> Tensor:
        return scores


class ImagePlaces(nn.Module):
    """Recognises single grey frames ``[N, 1, H, W]`` in [0, 1], whose sides are multiples of 16.

    The learned descriptor shortlists ``shortlist`` references, and regions of gradients twice as many, for which local
    matches are counted. Across seasons the descriptor decides; in a familiar light the matches outweigh it. No query
    affects another's answer.

    Args:
        cell, wide: Those of the `ImageEncoder`. `load_place_weights` sets them to the file's.
        backbone: A pretrained network, whose descriptor joins the encoder's.
    """

    def __init__(
        self, shortlist: int = 12, cell: int = 2, backbone: Backbone | None = None, wide: bool = False
    ) -> None:
        super().__init__()
        self.shortlist, self.encoder, self.backbone = shortlist, ImageEncoder(cell, wide), backbone
        weights = {"appearance": 30.0, "features": 90.0}
        self.belief = PlaceCompatibility({name: _Scored() for name in weights}, weights, _NEUTRAL)
        self.belief.requires_grad_(False)

    def describe(self, images: Tensor) -> Tensor:
        """Unit descriptors ``[N, D]`` for any `PlaceCompatibility`."""

        def descriptors(part: Tensor) -> Tensor:
            views = [part] if self.encoder.wide else [part, part.flip(-1)]  # a small encoder needs a second opinion
            return normalize(torch.cat([self.encoder(view) for view in views], 1).flatten(1))

        return _in_parts(descriptors, images)

    @torch.no_grad()
    def forward(self, queries: Tensor, references: Tensor) -> PlaceBelief:
        """The belief ``[Q, P + 1]``; references off a query's shortlist get no mass."""
        appearance = self.compare(queries, references)
        regions = match_regions(_in_parts(gradient_cells, queries), _in_parts(gradient_cells, references), 2)
        listed = torch.zeros_like(appearance, dtype=torch.bool)
        for scores, count in ((appearance, self.shortlist), (regions, 2 * self.shortlist)):
            listed.scatter_(1, scores.topk(min(count, len(references))).indices, True)
        matches = count_matches(queries, references, listed)
        excess = (matches - median(matches)[:, None]).nan_to_num().clamp(min=0)
        most, likeliest = matches.nan_to_num().max(1)
        # The more the light differs, the more matches it takes to outweigh the descriptor.
        change = (_light(queries) - _light(references)[likeliest]).square().mean(1).sqrt()
        trust = (most / (0.03 + 0.3 * change).clamp(max=0.2)).clamp(max=2)[:, None] ** 6
        if self.backbone is not None:  # two descriptors that agree on a place are seldom wrong
            trust = trust / (1 + (appearance.amax(1, keepdim=True).clamp(min=0) / _SURE) ** 4)
        channels = {"appearance": 5 * appearance * appearance.abs(), "features": _NEUTRAL + trust * excess}
        return self.belief(channels, dict.fromkeys(channels, references[None]), listed)

    @torch.no_grad()
    def compare(self, queries: Tensor, references: Tensor) -> Tensor:
        """The cosines ``[Q, P]`` of descriptors, less what the references have in common."""
        alignment = nudges(self.encoder.offset.expand(len(queries), 3), *queries.shape[2:])
        cosine = _compare(self.describe, warp(queries, alignment).clamp(0, 1), references)
        if self.backbone is None:
            return cosine
        # The backbone's cosines are two thirds of the encoder's, so this sum keeps their scale.
        return 0.5 * cosine + 0.75 * _compare(partial(_in_parts, self.backbone), queries, references)


def _compare(describe: Callable[[Tensor], Tensor], queries: Tensor, references: Tensor) -> Tensor:
    """A reference that resembles many others would attract queries that show none of them, so it is marked down."""
    stored = describe(references)
    common = stored.sum(0) / (len(stored) + 8)  # a handful of references says little about what is common
    stored = normalize(stored.sub_(common), out=stored)
    # The nearest two are the reference itself and, often, the same place again.
    nearest = _in_parts(lambda x: (x @ stored.T).topk(min(_NEIGHBOURS + 2, len(stored))).values[:, 2:], stored)
    cosine = _in_parts(lambda x: normalize(describe(x) - common) @ stored.T, queries)
    return cosine - 0.25 * nearest.sum(1) / _NEIGHBOURS


def _light(images: Tensor) -> Tensor:
    """The log brightness ``[N, 8]`` of horizontal bands, which neither exposure nor a step sideways changes much."""
    bands = (images.reshape(len(images), 8, -1).mean(2) + 0.02).log()
    return bands - bands.mean(1, keepdim=True)


def _in_parts(function: Callable[[Tensor], Tensor], items: Tensor) -> Tensor:
    """``function(items)``, with the working memory of a few items and no second copy of the result."""
    first = function(items[:_IMAGES_AT_ONCE])
    result = first.new_empty(len(items), *first.shape[1:])
    for start in range(0, len(items), _IMAGES_AT_ONCE):
        part = slice(start, start + _IMAGES_AT_ONCE)
        result[part] = function(items[part]) if start else first
    return result


def match_regions(queries: Tensor, references: Tensor, size: int) -> Tensor:
    """Mean similarity ``[Q, P]`` of feature maps ``[N, C, h, w]``, with each square of ``size`` at its best shift."""

    def squares(features: Tensor) -> Tensor:
        split = features.unflatten(2, (-1, size)).unflatten(4, (-1, size))
        return split.permute(2, 4, 0, 3, 5, 1).flatten(0, 1).flatten(2)

    (height, width), (down, across) = queries.shape[2:], _REACH
    padded, scores = pad(references, (across, across, down, down)), []
    for chunk in squares(queries).split(_IMAGES_AT_ONCE, 1):
        best = chunk.new_full((*chunk.shape[:2], len(references)), -torch.inf)
        for y in range(2 * down + 1):
            for x in range(2 * across + 1):
                best = best.maximum(chunk @ squares(padded[..., y : y + height, x : x + width]).mT)
        scores.append(best.mean(0) / size**2)
    return torch.cat(scores)


def count_matches(queries: Tensor, references: Tensor, listed: Tensor) -> Tensor:
    """The weighted share ``[Q, P]`` of local descriptors that match mutually where ``listed``, and NaN elsewhere."""
    stored = _in_parts(local_descriptors, references)
    share = queries.new_full(listed.shape, torch.nan)
    for q, query in enumerate(queries):
        ours = local_descriptors(query[None])[0]
        # A few at a time keep the table of similarities in a processor's cache.
        parts = stored[listed[q]].split(4 if query.is_cpu else _IMAGES_AT_ONCE)
        share[q, listed[q]] = torch.cat([match_mutually(ours, theirs) for theirs in parts]).to(share.dtype)
    return share


def match_mutually(query: Tensor, references: Tensor) -> Tensor:
    """The weighted share ``[P]`` of descriptors ``[h, w, D]`` with a mutual nearest one in ``[P, h, w, D]``."""
    height, width = query.shape[:2]
    similarity = query.flatten(0, 1) @ references.flatten(1, 2).mT
    best, match = similarity.max(2)
    mutual = best >= similarity.amax(1).gather(1, match)
    # A step sideways moves a point far across the image but little up or down; a step ahead does both.
    rise = (match // width - torch.arange(height * width, device=match.device) // width) / (0.12 * height)
    return (mutual * best.clamp(min=0) ** 4 * (-0.5 * rise.square().clamp(max=60)).exp()).mean(1)


def gradient_cells(images: Tensor) -> Tensor:
    """Histograms of gradient direction, ``[N, 8, H / 4, W / 4]``."""
    cells = avg_pool2d(oriented_gradients(images, 0.5), 6, 4, 1, count_include_pad=False)
    return normalize(cells - cells.mean(1, keepdim=True), dim=1, eps=0.02)


def local_descriptors(images: Tensor) -> Tensor:
    """At every second pixel, the roots of 3 x 3 histograms of gradient direction: ``[N, h, w, 72]``."""
    cells = avg_pool2d(avg_pool2d(oriented_gradients(images, 1.0), 3, 1, 1), 3, 1)
    roots = unfold(cells, 3, dilation=3, stride=2).mT.sqrt()
    descriptors = normalize(roots - roots.mean(-1, keepdim=True), dim=-1, eps=0.1)
    return descriptors.unflatten(1, ((cells.shape[2] - 7) // 2 + 1, -1))
