"""Depth for frames that bring none: some of them are swept, and those and the keyframes vote on all."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.geometry import Camera, PoseTW
from vin.memory.learned.change import thumbnails
from vin.memory.learned.encode import Encoding
from vin.memory.learned.grids import Size, resize_depth, size_of
from vin.memory.learned.keyframes import cameras_of
from vin.memory.learned.pool import Effort, Pool
from vin.memory.learned.scale import USUAL_DEPTH, lengths_from_map, path_scale, settle, to_map
from vin.memory.learned.state import Committed
from vin.modules.filters import resize
from vin.modules.stereo import Estimate, fuse, separation
from vin.modules.stereo.views import PARALLAX
from vin.modules.table import Table, align

SURE = 0.5  # the confidence from which a depth counts as measured
_EFFORT = Effort(pixels=48 * 64, planes=40, sources=4)
_SPACING, _PENDING_SPACING = 0.13, 0.4  # radians by which the view shifts from one sweep to the next
_SWEPT_VOTERS, _KEPT_VOTERS, _REVISED = 6, 2, 8
_SURE_EVIDENCE, _MOST_EVIDENCE, _CARRIED = 0.35, 3.0, 0.8
_FIRST_EVIDENCE, _FIRST_PARALLAX, _FIRST_SHARE = 0.2, 0.02, 0.1  # what sets the scale, and on how much of a picture
_MAPS = ("picture_depth", "confidence")


class Depths(NamedTuple):
    """The keyframes ``[B, N]`` in the order of their frames, at the size of their pictures."""

    frame: Tensor  # their numbers in the episode; -1 in padding
    depth: Tensor  # [B, N, H, W], in the poses' unit; 0 for none
    confidence: Tensor  # [B, N, H, W], in [0, 1]; sure from `SURE`
    mask: Tensor


def keyframe_depths(committed: Committed, size: Size) -> Depths:
    keyframes, table = committed.keyframes, committed.keyframes.table
    listed = Table({"row": torch.arange(table.rows, device=table.mask.device).expand_as(table.mask)}, table.mask)
    listed = listed.take(table["frame"].argsort(dim=1)).compact(1)
    rows = keyframes.take(listed["row"], *(name for name in _MAPS if name in keyframes.pages[0]))
    depth = resize_depth(lengths_from_map(rows["picture_depth"], committed.scale), size)
    depth = depth * align(rows.mask, depth)
    confidence = depth.sign() * (resize(rows["confidence"], size) if "confidence" in rows.columns else 1)
    return Depths(rows["frame"].where(rows.mask, -1), depth, confidence, rows.mask)


def pending_depth(encode: Encoding, committed: Committed, rows: Table, poses: PoseTW, camera: Camera) -> Table:
    """``rows`` ``[B, L]`` with depth, each from the frames up to its own. Their ``poses`` are in the user's unit."""
    pool = Pool.of(committed, rows, to_map(poses, committed.scale), camera, _EFFORT)
    return _encoded(encode, rows, _find(pool, commits=False), camera)


def commit_depth(
    encode: Encoding, committed: Committed, rows: Table, poses: PoseTW, camera: Camera
) -> tuple[Committed, Table]:
    """As `pending_depth`, but every frame helps every other, and they all revise the latest keyframes."""
    assert committed.scale is not None
    pool = Pool.of(committed, rows, to_map(poses, committed.scale), camera, _EFFORT)
    unsettled = (committed.scale == 0) & rows.mask[:, -1]
    if unsettled.any():
        committed = settle(committed, _first_depth(pool, unsettled, 1 / path_scale(committed.scale)))
        pool = Pool.of(committed, rows, to_map(poses, committed.scale), camera, _EFFORT)
    found, revised = _find(pool, commits=True).split([rows.rows, _REVISED], 2)
    latest = pool.latest(_REVISED)
    listed = committed.keyframes.table.take(latest).keep(rows.mask[:, -1:])
    keyframes = committed.keyframes.put(latest, Table(_stored(listed, revised), listed.mask))
    return replace(committed, keyframes=keyframes), _encoded(encode, rows, found, camera)


def _stored(rows: Table, found: Tensor) -> dict[str, Tensor]:
    """The columns of a keyframe that follow from its depth. Only sure depth may say that the world has changed."""
    thumbnail = rows["thumbnail"]
    geometry = thumbnails(found[0] * (found[1] >= SURE), None, size_of(thumbnail))
    return {"thumbnail": torch.cat([geometry, thumbnail[:, :, 2:]], 2), **dict(zip(_MAPS, found, strict=True))}


def _encoded(encode: Encoding, rows: Table, found: Tensor, camera: Camera) -> Table:
    depth, confidence = found
    cameras = cameras_of(rows, camera, size_of(rows["depth"]))
    points = encode.points(rows["picture"], depth * (confidence >= SURE), confidence, cameras, guess=depth)
    return rows.update(**_stored(rows, found), **points)


@torch.no_grad()
def _find(pool: Pool, commits: bool) -> Tensor:
    """Depth and confidence ``[2, B, ., h, w]``: of the chunk's rows and then, at a commit, of the latest keyframes."""
    kept, latest, wanted = pool.kept, pool.latest(_REVISED), pool.mask[:, pool.kept :]
    rows = torch.arange(kept, pool.mask.shape[1], device=wanted.device).expand_as(wanted)
    typical = _typical(pool, latest)
    due = _due(pool, rows.where(wanted, latest[:, :1]), latest, typical, _SPACING if commits else _PENDING_SPACING)
    due[:, -1] |= commits
    due &= wanted
    swept = typical.new_zeros(2, *wanted.shape, *pool.size)
    item, slot = due.nonzero().unbind(1)
    if len(item):
        swept[:, item, slot] = torch.stack(pool.sweep(item, kept + slot, typical[item], not commits))

    if commits:
        wanted, rows = (
            torch.cat([wanted, pool.mask.gather(1, latest) & wanted[:, -1:]], 1),
            torch.cat([rows, latest], 1),
        )
    found = typical.new_zeros(2, *wanted.shape, *pool.frames.size("picture_depth"))
    item, slot = wanted.nonzero().unbind(1)
    if len(item):
        row = rows[item, slot]
        allowed = due[item] & ((rows[item, : due.shape[1]] <= row[:, None]) | commits)
        inverse_depth, evidence = _vote(pool, item, row, typical[item], swept, allowed)
        maps = resize(torch.stack([inverse_depth, evidence / (evidence + _SURE_EVIDENCE)]), size_of(found))
        found[0, item, slot], found[1, item, slot] = 1 / maps[0], maps[1]
    return found


def _vote(pool: Pool, item: Tensor, row: Tensor, typical: Tensor, swept: Tensor, allowed: Tensor) -> Estimate:
    """Among the nearest keyframes, and the nearest of the ``swept`` rows that each entry is ``allowed`` ``[M, L]``."""
    targets, kept = pool.views[item, row], pool.kept
    apart = separation(targets.pose[:, None], pool.views.pose[item], typical[:, None])
    fresh, is_fresh = _nearest(apart[:, kept:], allowed, _SWEPT_VOTERS)
    old, is_old = _nearest(apart[:, :kept], pool.mask[item, :kept], _KEPT_VOTERS)
    (depth, confidence), index = pool.images(item[:, None], old, *_MAPS)
    inverse_depth, confidence = resize(torch.stack([1 / depth.where(depth > 0, 1), confidence]), pool.size)
    evidence = (_SURE_EVIDENCE * confidence / (1 - confidence)).clamp_max(_MOST_EVIDENCE)
    carried = torch.stack([inverse_depth, evidence])[:, index]
    inverse_depth, evidence = torch.cat([swept[:, item[:, None], fresh], carried], 2)
    # Keyframes already hold each other's evidence, so together they count once.
    shares = torch.cat([is_fresh, is_old * (_CARRIED / is_old.sum(1, keepdim=True).clamp_min(1))], 1)
    voters = pool.views[item[:, None], torch.cat([kept + fresh, old], 1)]
    return fuse(targets, voters, Estimate(inverse_depth, evidence * align(shares, evidence)), typical)


@torch.no_grad()
def _first_depth(pool: Pool, items: Tensor, unit: Tensor) -> Tensor:
    """For ``items`` ``[B]``, the last row's mean depth, times ``unit``; 0 where it shows too little parallax."""
    position = pool.views.pose.t * unit[:, None, None]
    baseline = ((position - position[:, -1:]).norm(dim=2) * pool.mask).amax(1)
    item = (items & (baseline > 0)).nonzero()[:, 0]
    if not len(item):
        return torch.zeros_like(baseline)
    # The farthest frame may show something else altogether, so shorter baselines are tried too.
    typical = (PARALLAX * unit / baseline)[item, None] * baseline.new_tensor([1, 4, 16])
    each = item.repeat_interleave(typical.shape[1])
    found = pool.sweep(each, torch.full_like(each, pool.mask.shape[1] - 1), typical.flatten())
    inverse_depth, evidence = (x.flatten(1).unflatten(0, typical.shape) for x in found)
    clear = evidence * (evidence > _FIRST_EVIDENCE) * (PARALLAX * inverse_depth > _FIRST_PARALLAX * typical[..., None])
    mean = (clear * inverse_depth.clamp_min(1e-30).log()).sum((1, 2)) / clear.sum((1, 2)).clamp_min(1e-6)
    depth = (unit[item] * (-mean).exp()).where(clear.sign().mean(2).amax(1) > _FIRST_SHARE, 0)
    return torch.zeros_like(baseline).index_put_((item,), depth)


def _typical(pool: Pool, latest: Tensor) -> Tensor:
    """The inverse depth ``[B]`` that the ``latest`` keyframes saw, in steps, so that rounding does not move planes."""
    keyframes = pool.frames.take(latest, *_MAPS)
    depth, weight = (keyframes[name][..., ::4, ::4] for name in _MAPS)
    weight = weight * align(keyframes.mask, weight)
    octaves = (weight * (USUAL_DEPTH / depth.where(depth > 0, 1)).log2()).mean((2, 3)).sum(1)
    return ((2 * octaves / (weight.mean((2, 3)).sum(1) + 0.02)).round() / 2).exp2() / USUAL_DEPTH


def _due(pool: Pool, rows: Tensor, latest: Tensor, typical: Tensor, spacing: float) -> Tensor:
    """The ``rows`` ``[B, L]`` at which the view has shifted by another ``spacing`` since the latest keyframe."""
    path = pool.views.pose.take(torch.cat([latest[:, :1], rows], 1))
    shifted = separation(path[:, 1:], path[:, :-1], typical[:, None]).cumsum(1)
    return pad(shifted // spacing, (1, 0)).diff() > 0


def _nearest(apart: Tensor, allowed: Tensor, count: int) -> tuple[Tensor, Tensor]:
    index = apart.where(allowed, torch.inf).argsort(dim=1, stable=True)[:, :count]
    return index, allowed.gather(1, index)
