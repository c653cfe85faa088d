"""Recognise: stored keyframes are scored against a chunk's frames, with "none of them" as an outcome."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.geometry import Camera, PoseTW
from vin.memory.learned.grids import at_most, resize_depth, size_of
from vin.memory.learned.keyframes import Keyframes, cameras_of
from vin.modules.place_compatibility import PlaceCompatibility
from vin.modules.place_features import CHANNELS, DESCRIPTOR, Described, PlaceEncoder
from vin.modules.place_store import place_distance
from vin.modules.table import Table, take_rows

_GRID, _AT_ONCE = 1024, 32  # the points of a frame, and the frames in a batch
_CONSIDERED = 64  # keyframes
_SAME_VIEW, _METRES_PER_RADIAN = 0.25, 1.5
_SPREAD, _SPREAD_PER_METRE = 1.0, 0.05  # metres by which a place may be off, and more for each along the graph
_SAME_WEIGHTS = 0.02  # between unit descriptors of one keyframe, which rounding does not reach
_NEGLIGIBLE = 1e-4  # of the likeliest pair's probability


class Candidates(NamedTuple):
    """Pairs ``[B, K]`` of a frame and a keyframe that may show the same place, best first."""

    frame: Tensor
    keyframe: Tensor
    log_prob: Tensor
    mask: Tensor
    recognised: Tensor  # the probability that the pair's frame shows any of the places


def describe(encoder: PlaceEncoder, rows: Table, camera: Camera) -> Described:
    """Pending frames or keyframes ``[1, N]``, given any ``camera`` on the grid of their intrinsics."""
    picture, depth = rows["picture"][0], rows["picture_depth"].detach()
    size = at_most(max(size_of(picture), size_of(depth)), _GRID)
    points = cameras_of(rows, camera, size).unproject(resize_depth(depth, size))[0]
    return encoder(picture, rows["grey"].transpose(0, 1) if "grey" in rows.columns else None, points)


def keyframes_at(keyframes: Keyframes, item: Tensor, row: Tensor) -> Table:
    """The listed keyframes ``[N]`` of any items, as one item ``[1, N]``."""
    spots = torch.stack([item, row], 1).tolist()
    images = {name: keyframes.images(name, spots)[None] for name in keyframes.pages[0]}
    return keyframes.table.map(lambda x: x[item, row][None]).update(**images)


def no_descriptors(keyframes: Table) -> Table:
    """An empty table of what `described` keeps."""
    frame = keyframes["frame"][:, :1]
    descriptors = keyframes["pose"].new_zeros(*frame.shape, len(CHANNELS), DESCRIPTOR)
    return Table({"frame": 0 * frame, "descriptors": descriptors}, torch.zeros_like(frame, dtype=torch.bool))


def described(encoder: PlaceEncoder, keyframes: Keyframes, known: Table, camera: Camera, items: Tensor) -> Table:
    """The keyframes' descriptors, row for row. Those of ``items`` that are not ``known`` yet are made now."""
    table, known = keyframes.table, known.pad(keyframes.table.rows)
    known = known.keep(table.mask & (known["frame"] == table["frame"]))
    missing = table.mask & ~known.mask & items[:, None]
    item, row = missing.nonzero(as_tuple=True)
    if len(item) == 0:
        return known
    parts = zip(item.split(_AT_ONCE), row.split(_AT_ONCE), strict=True)
    new = torch.cat([describe(encoder, keyframes_at(keyframes, *part), camera).descriptors for part in parts])
    descriptors = known["descriptors"].index_put((item, row), new.to(known["descriptors"]))
    return Table({"frame": table["frame"], "descriptors": descriptors}, known.mask | missing)


def redescribed(encoder: PlaceEncoder, keyframes: Keyframes, known: Table, camera: Camera, items: Tensor) -> Table:
    """As `described`, for a state that other weights may have made. One keyframe of each item tells."""
    known = described(encoder, keyframes, known, camera, items)
    is_probe = known.mask & (known.mask.cumsum(1) == 1)
    again = described(encoder, keyframes, known.keep(~is_probe), camera, items)
    differs = ((again["descriptors"] - known["descriptors"]).norm(dim=3) > _SAME_WEIGHTS).any((1, 2))
    return described(encoder, keyframes, known.keep(~differs[:, None]), camera, items)


def by_channel(descriptors: Tensor, stored: Table) -> Mapping[str, Tensor]:
    """``[B, N, channels, D]`` for `PlaceCompatibility`, less what the ``stored`` ones have in common."""
    exists = stored.mask[..., None, None]
    common = stored["descriptors"].where(exists, 0).sum(1, keepdim=True) / (exists.sum(1, keepdim=True) + 4)
    return dict(zip(CHANNELS, (descriptors - common).unbind(2), strict=True))


def navigation_prior(frames: PoseTW, keyframes: PoseTW, reach: Tensor) -> Tensor:
    """``[B, Q, N]``: keyframes are expected near where they seem, the more so the shorter their ``reach``."""
    apart = (frames.t[:, :, None] - keyframes.t[:, None]).detach().norm(dim=-1)
    return -0.5 * (apart / (_SPREAD + _SPREAD_PER_METRE * reach[:, None])).square()


def recognise(
    compatibility: PlaceCompatibility, frames: Table, stored: Table, eligible: Tensor, prior: Tensor, count: int
) -> Candidates:
    """The ``count`` likeliest pairs, whose keyframes are ``eligible`` ``[B, N]`` and no two of them alike.

    Args:
        frames: Their ``descriptors``.
        stored: The keyframes' ``descriptors`` and ``pose``.
    """
    queries, places = (by_channel(x["descriptors"], stored) for x in (frames, stored))
    log_prob = compatibility(queries, places, eligible, prior).log_prob
    recognised, log_prob = -log_prob[..., -1].expm1(), log_prob[..., :-1]
    best, frame = log_prob.masked_fill(~frames.mask[..., None], -torch.inf).max(1)
    best, keyframe = best.topk(min(_CONSIDERED, stored.rows))
    listed = Table({"pose": take_rows(stored["pose"], keyframe)}, best.exp() > _NEGLIGIBLE * best[:, :1].exp())
    shadowed = (place_distance(listed, listed, _METRES_PER_RADIAN) < _SAME_VIEW).triu(1)
    # Greedy suppression is the fixed point of this step, and its first few rounds settle nearly all.
    kept = listed.mask
    for _ in range(6):
        kept = listed.mask & ~(shadowed & kept[..., None]).any(1)
    order = pad(kept, (0, count)).argsort(dim=1, descending=True, stable=True)[:, :count]
    kept, order = pad(kept, (0, count)).gather(1, order), order.clamp_max(kept.shape[1] - 1)
    keyframe = keyframe.gather(1, order)
    frame = frame.gather(1, keyframe)
    return Candidates(frame, keyframe, best.gather(1, order).where(kept, -30.0), kept, recognised.gather(1, frame))
