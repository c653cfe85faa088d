"""Where a chunk may be in the old map: about where it seems to be, or where its matches with keyframes put it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from vin.geometry import PoseTW, rigid
from vin.memory.learned.associate import associate, shortlist, support
from vin.memory.learned.atlas import UNCONNECTED, Atlas
from vin.memory.learned.belief import Belief
from vin.memory.learned.chunk import Chunk
from vin.memory.learned.gauge import moved, two_view_start
from vin.memory.learned.keyframes import Keyframes, map_from_keyframes
from vin.memory.learned.recognise import Candidates, describe, keyframes_at, navigation_prior, recognise
from vin.memory.learned.residuals import observable
from vin.memory.learned.search import extent
from vin.memory.learned.settings import ClosureSettings
from vin.memory.learned.texture import has_brightness
from vin.modules.constants import constant
from vin.modules.place_compatibility import PlaceCompatibility
from vin.modules.place_features import Described, PlaceEncoder
from vin.modules.place_store import place_distance
from vin.modules.soft_matches import Matches, SoftMatcher, consistent_sets
from vin.modules.table import Table
from vin.modules.two_view_gauge import TwoViewGauge

# A commit looks up every so many frames, in so many pairs with so many matches each, for so many consistent sets.
_EVERY, _PAIRS, _MATCHES, _SETS = 3, 10, 32, 2
_WORTH_A_TRY = 0.3  # the probability of a return, or the share of the view that old cells seem to explain
_ADRIFT_METRES = 3.0
_RIVAL = 0.5  # of the heaviest set of matches, from which another is tried too
_SAME_POSE = 0.3  # metres


class Parts(NamedTuple):
    """What recognition learns."""

    encoder: PlaceEncoder
    compatibility: PlaceCompatibility
    matcher: SoftMatcher
    gauge: TwoViewGauge | None


class Visit(NamedTuple):
    """A chunk ``[B, L]``, whose last frame is at the current place."""

    chunk: Chunk
    rows: Table
    poses: PoseTW
    belief: Belief


class OldMap(NamedTuple):
    atlas: Atlas
    cells: Table
    keyframes: Keyframes
    descriptors: Table
    suspicion: Tensor


class Hypotheses(NamedTuple):
    """``[H]``: that a frame of an item's chunk is at some pose in the old map, near a keyframe and a place."""

    item: Tensor
    frame: Tensor
    keyframe: Tensor
    keyframe_pose: Tensor  # [H, 4, 4]
    place: Tensor
    pose: Tensor
    information: Tensor  # [H, 6, 6]
    recognised: Tensor
    ours: Tensor  # with the next three, the `Matches` between that frame and the old map
    theirs: Tensor
    weight: Tensor
    spread: Tensor


def propose(parts: Parts, old: OldMap, visit: Visit, foreign: Tensor, settings: ClosureSettings) -> Hypotheses:
    """Returns to the ``foreign`` places ``[B, P]``."""
    table = old.keyframes.table
    stored = old.descriptors.pad(table.rows).update(pose=map_from_keyframes(table, old.atlas).tensor())
    eligible = table.mask & foreign.gather(1, table["owner"])
    believed = _as_believed(old, visit, foreign, Table(stored.columns, eligible), settings)
    eligible = eligible & stored.mask
    found = _as_recognised(parts, old, visit, stored, eligible) if settings.recognise and eligible.any() else None
    if found is None:
        return believed
    # Matches that leave the frames about where they seem to be say the same, and with more evidence.
    is_same = extent(rigid.between(visit.poses[found.item, found.frame].matrix(), found.pose).detach()) < _SAME_POSE
    kept = ~torch.isin(believed.item, found.item[is_same])
    return Hypotheses(*(torch.cat([ours[kept], theirs]) for ours, theirs in zip(believed, found, strict=True)))


@torch.no_grad()
def _as_believed(old: OldMap, visit: Visit, foreign: Tensor, keyframes: Table, settings: ClosureSettings) -> Hypotheses:
    """That the old cells in view of the last frame are about where they seem."""
    places, cells, last, here = old.atlas.places, old.cells, visit.chunk[:, -1:], visit.poses[:, -1:]
    listed = shortlist(cells.keep(foreign.gather(1, cells["owner"])), last, here, settings.matches)
    found = associate(listed, last, here, slack=0.15)
    votes = torch.zeros_like(places["reach"])
    votes.scatter_add_(1, cells["owner"].gather(1, listed.row[:, 0]), found.agreement[:, 0])
    apart = (PoseTW(places["anchor"]).t - here.t).norm(dim=-1)
    votes = (votes + 1e-3 / (1 + apart)) * foreign
    # With no texture to find it by, the stretch before a loss of track is worth a try even if nothing overlaps.
    adrift = (foreign & (places["reach"] >= UNCONNECTED) & (apart < _ADRIFT_METRES)).any(1)
    adrift = adrift & (not has_brightness(visit.rows, settings.is_colour))
    (item,) = (adrift | (support(found, last)[:, 0] > _WORTH_A_TRY)).nonzero(as_tuple=True)
    keyframe = place_distance(Table({"pose": here.tensor()}, last.mask), keyframes, 2.0)[:, 0].argmin(1)
    zeros, count = apart.new_zeros, _PAIRS * _MATCHES
    frame, keyframe, pose = 0 * item + visit.rows.rows - 1, keyframe[item], here[item, 0].matrix()
    where = frame, keyframe, PoseTW(keyframes["pose"][item, keyframe]).matrix(), votes.argmax(1)[item], pose
    unmatched = *zeros(2, len(item), count, 2, 3), zeros(len(item), count), 1 + zeros(len(item), count)
    return Hypotheses(item, *where, zeros(len(item), 6, 6), zeros(len(item)), *unmatched)


def _as_recognised(parts: Parts, old: OldMap, visit: Visit, stored: Table, eligible: Tensor) -> Hypotheses | None:
    """That frames are where their matches with like keyframes agree to put them."""
    rows, camera, length = visit.rows, visit.chunk.camera, visit.rows.rows
    slots = torch.arange((length - 1) % _EVERY, length, _EVERY, device=eligible.device)
    asked = visit.chunk.mask[:, slots] & eligible.any(1, keepdim=True)
    seen = describe(parts.encoder, rows.map(lambda x: x[:, slots][asked][None]), camera)
    index = (asked.flatten().cumsum(0) - 1).view_as(asked).clamp_min(0)
    reach = old.atlas.places["reach"].gather(1, old.keyframes.table["owner"])
    prior = navigation_prior(visit.poses[:, slots], PoseTW(stored["pose"]), reach)
    frames = Table({"descriptors": seen.descriptors[index]}, asked)
    found = recognise(parts.compatibility, frames, stored, eligible, prior, _PAIRS)
    adrift = (eligible & (reach >= UNCONNECTED)).any(1)
    (item,) = (found.mask[:, 0] & (adrift | (found.recognised[:, 0] > _WORTH_A_TRY))).nonzero(as_tuple=True)
    if len(item) == 0:
        return None
    found = Candidates(*(x[item] for x in found))
    ours, found = seen.at(index[item].gather(1, found.frame)[found.mask]), found._replace(frame=slots[found.frame])
    cameras = (
        visit.poses[item].take(found.frame).matrix(),
        PoseTW(stored["pose"][item]).take(found.keyframe).matrix(),
    )
    matches = _matches(parts, old, visit, item, found, ours, cameras)

    member = consistent_sets(matches, _SETS)
    votes, pair = (member * matches.weight.detach()[:, None]).unflatten(2, (_PAIRS, -1)).sum(3).max(2)
    which, rank = (votes > _RIVAL * votes[:, :1]).nonzero(as_tuple=True)
    pair, member, item = pair[which, rank], member[which, rank], item[which]
    believed, keyframe = (x[which, pair] for x in cameras)
    matches = moved(Matches(*(x[which] for x in matches)), rigid.invert(believed), rigid.invert(keyframe))
    start = two_view_start(parts.gauge, matches, member, constant(observable(camera), member))
    matches = moved(matches, torch.eye(4).to(keyframe).expand_as(keyframe), keyframe)
    frame, row, recognised = (x[which, pair] for x in (found.frame, found.keyframe, found.recognised))
    place = old.keyframes.table["owner"][item, row]
    return Hypotheses(item, frame, row, keyframe, place, keyframe @ start.pose, start.information, recognised, *matches)


def _matches(
    parts: Parts,
    old: OldMap,
    visit: Visit,
    item: Tensor,
    found: Candidates,
    ours: Described,
    cameras: tuple[Tensor, Tensor],
) -> Matches:
    """Those of all an item's pairs, ``[I, M]``, in the map's frame as each side has it."""
    pairs = found.mask.nonzero(as_tuple=True)
    keyframes = keyframes_at(old.keyframes, item[pairs[0]], found.keyframe[pairs])
    matches = parts.matcher(ours, describe(parts.encoder, keyframes, visit.chunk.camera), _MATCHES)
    matches = moved(matches, *(x[pairs] for x in cameras))
    odds = (found.log_prob - found.log_prob[:, :1])[pairs]
    matches = matches._replace(weight=matches.weight * (odds[:, None] / 8).exp())
    padded = []
    for values, blank in zip(matches, (0, 0, 0, 1), strict=True):
        table = values.new_full((*found.mask.shape, _MATCHES, *values.shape[2:]), blank)
        table[pairs[0], pairs[1], : values.shape[1]] = values
        padded.append(table.flatten(1, 2))
    return Matches(*padded)
