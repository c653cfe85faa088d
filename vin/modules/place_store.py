"""The store of places that retrieval and loop closure share: functions on a `Table`.

A row holds a ``"pose"`` ``[B, N, 12]`` or a ``"position"`` ``[B, N, K]``, and ``"descriptors"`` ``[B, N, V, D]``, in
which an all-zero variant is a free slot. `PlaceCompatibility` reads that column and the table's mask as they are.
Other columns keep what the place's first visit gave them. Rows keep their index for ever. `admit` also files
visits that have no descriptors.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from vin.geometry import PoseTW
from vin.modules.table import Table, align, take_rows


@dataclass(frozen=True)
class Admission:
    """The new store, and for each visit ``[B, M]``: its row (-1 if masked) and whether it ``founded`` that row."""

    places: Table
    index: Tensor
    founded: Tensor


def empty_places(visits: Table, variants: int = 1) -> Table:
    """A store with no rows, for visits with these columns; their ``"descriptors"`` are ``[B, M, D]``."""
    return _as_places(visits.map(lambda x: x[:, :0]), variants)


def place_distance(visits: Table, places: Table, metres_per_radian: float = 0.0) -> Tensor:
    """``[B, M, N]``: metres apart plus, for poses, the angle between them. It is infinite for masked rows."""
    if "pose" in places.columns:
        ours, theirs = PoseTW(visits["pose"].detach()[:, :, None]), PoseTW(places["pose"].detach()[:, None])
        distance = (ours.t - theirs.t).norm(dim=-1)
        if metres_per_radian:
            chord = (ours.R - theirs.R).norm(dim=(-2, -1)) / 8**0.5
            distance = distance + 2 * metres_per_radian * chord.clamp(max=1).asin()
    else:
        distance = (visits["position"].detach()[:, :, None] - places["position"].detach()[:, None]).norm(dim=-1)
    return torch.where(visits.mask[:, :, None] & places.mask[:, None], distance, torch.inf)


def admit(
    places: Table, visits: Table, radius: float, metres_per_radian: float = 0.0, novelty: float = 0.02
) -> Admission:
    """File ``visits`` ``[B, M]`` in order: each joins the oldest place within ``radius``, or founds one.

    The oldest, unlike the nearest, stays the same as the store grows, so a repeated visit changes nothing. Nor does
    the split of visits into calls.

    Args:
        novelty: A descriptor becomes a variant if its cosine distance from the place's others exceeds this.
    """
    known, count, described = places.rows, visits.rows, "descriptors" in places.columns
    joined = places.append(_as_places(visits, places["descriptors"].shape[2]) if described else visits)
    near = place_distance(visits, joined, metres_per_radian) <= radius
    # A visit may join a place that an earlier visit of the same call founded.
    founded = visits.mask & ~near[:, :, :known].any(-1)
    for m in range(1, count):
        founded[:, m] &= ~(near[:, m, known : known + m] & founded[:, :m]).any(-1)
    exists = torch.cat([places.mask, founded], 1)
    if count == 0:
        return Admission(places, founded.long(), founded)
    row = (near & exists[:, None]).byte().argmax(-1)

    # New places go straight after each item's last row, so an item's indices do not depend on the others' padding.
    slot = torch.arange(known + count, device=row.device)
    used = pad(places.mask * (slot[:known] + 1), (1, 0)).amax(1, keepdim=True)
    kept = torch.cat([slot[:known] < used, founded], 1)
    order = kept.argsort(dim=1, descending=True, stable=True)[:, : max(known, int(kept.sum(1).max()))]
    grown = Table(joined.columns, exists, places.row_numbers).take(order)
    index = torch.where(visits.mask, (kept.cumsum(1) - 1).gather(1, row), -1)
    if described:
        grown = add_variants(grown, torch.where(founded, -1, index), visits["descriptors"], novelty)
    return Admission(grown, index, founded)


def add_variants(places: Table, index: Tensor, descriptors: Tensor, novelty: float = 0.02) -> Table:
    """Give the places at ``index`` ``[B, M]`` (-1 for none) those ``descriptors`` ``[B, M, D]`` that are new to them.

    A full place takes no more: were variants evicted, replaying old visits would change the store.
    """
    stored = places["descriptors"]
    if places.rows == 0:
        return places
    rows = torch.arange(places.rows, device=index.device)
    for at, descriptor in zip(index.unbind(1), descriptors.unbind(1), strict=True):
        variants = take_rows(stored.detach(), at.clamp(min=0))
        free = (variants == 0).all(-1)
        gap = normalize(variants.float(), dim=-1) - normalize(descriptor.detach().float(), dim=-1)[:, None]
        novel = (free | (gap.square().sum(-1) / 2 > novelty)).all(-1, keepdim=True)
        slot = free & (free.cumsum(-1) == 1) & novel
        write = (rows == at[:, None])[..., None] & slot[:, None]
        stored = torch.where(write[..., None], descriptor[:, None, None], stored)
    return places.update(descriptors=stored)


def _as_places(visits: Table, variants: int) -> Table:
    clean = {name: torch.where(align(visits.mask, x), x, x.new_zeros(())) for name, x in visits.columns.items()}
    return visits.update(**clean | {"descriptors": pad(clean["descriptors"][:, :, None], (0, 0, 0, variants - 1))})
