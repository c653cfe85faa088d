"""Recognise: a return is proposed, aligned and verified, and then bends the pose graph."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from vin.geometry import PoseTW, rigid
from vin.memory.learned.align import Alignment, align, two_view_start
from vin.memory.learned.associate import associate, shortlist, support
from vin.memory.learned.atlas import UNCONNECTED, Atlas
from vin.memory.learned.belief import Belief
from vin.memory.learned.chunk import Chunk
from vin.memory.learned.drift import REACHABLE
from vin.memory.learned.graph import bend, edge_covariance
from vin.memory.learned.residuals import Matcher
from vin.memory.learned.search import extent
from vin.memory.learned.settings import ClosureSettings
from vin.modules.head import Head
from vin.modules.place_compatibility import PlaceCompatibility
from vin.modules.table import Table
from vin.modules.two_view_gauge import TwoViewGauge

_ADRIFT_METRES = 3.0
_WORTH_A_TRY = 0.32  # the share of the last frame's view that old cells seem to explain
_MOST_CONFLICT = 0.12  # of the old cells in view: seen through, or of another look
_CONFLICT_PER_WARP = 15.0  # more is usual where frames never fit the map well
_LEAST_OBSERVABILITY = 0.04  # the share of matches that hold the weakest direction


class _Proposals(NamedTuple):
    """Two for each item, ``[B, 2]``: the old cells in view are about where they seem, or this is a recognised place."""

    wanted: Tensor
    place: Tensor
    start: Tensor  # [B, 2, 4, 4], for the last frame
    probability: Tensor


class Closer(nn.Module):
    def __init__(self, settings: ClosureSettings) -> None:
        super().__init__()
        self.settings = settings
        self.compatibility = PlaceCompatibility(weight=8.0, threshold=0.7)
        self.gauge = TwoViewGauge("cauchy", iterations=3) if settings.gauge_start else None
        self.edge = Head(4, 2, settings.learns("edge"))

    def recognition_loss(self, atlas: Atlas, descriptor: Tensor, pose: PoseTW, items: Tensor) -> Tensor:
        """Teach the place head, from the memory's own tracking, which stored places a frame is at."""
        places = atlas.places
        apart = rigid.between(PoseTW(places["anchor"]).matrix(), pose[:, None].matrix()).detach()
        apart = apart[..., 3:].norm(dim=-1) + 2 * apart[..., :3].norm(dim=-1)
        near = places.mask & (apart < 1.3) & (places["reach"] < UNCONNECTED)
        judged = near | places.mask & (apart > 2.2) & (places["reach"] < UNCONNECTED)
        log_prob = self.compatibility(descriptor, places["descriptors"], judged).log_prob
        right = torch.cat([near, ~near.any(1, keepdim=True)], 1)
        return -(log_prob.masked_fill(~right, -torch.inf).logsumexp(1) * items).mean()

    def forward(
        self,
        atlas: Atlas,
        cells: Table,
        chunk: Chunk,
        poses: PoseTW,
        descriptor: Tensor,
        matcher: Matcher,
        belief: Belief,
    ) -> Atlas | None:
        """The atlas after closing a loop at the last frame of ``chunk``, or None if no item closes one."""
        settings = self.settings
        foreign = atlas.places.mask & (atlas.places["reach"] > settings.local_radius) & chunk.mask[:, -1:]
        if not foreign.any():
            return None
        with torch.no_grad():
            proposed = self._propose(atlas, cells, foreign, chunk, poses, descriptor)
            item, kind = proposed.wanted.nonzero(as_tuple=True)
            if len(item) == 0:
                return None
            around = torch.stack([atlas.distances(x) for x in proposed.place.unbind(1)], 1) < settings.local_radius
            eligible = (around & foreign[:, None])[item, kind]
        old, believed = cells.map(lambda x: x[item]), Belief(*(x[item] for x in belief))
        old, frames, start = old.keep(eligible.gather(1, old["owner"])), chunk[item, :], proposed.start[item, kind]
        if self.gauge is not None:
            start = two_view_start(self.gauge, old, frames[:, -1:], start, believed.axis)
        fit = align(matcher, old, frames, poses[item].matrix(), start, believed, settings.matches, atlas.places.rows)

        overlap, conflict, observability = fit.quality.unbind(-1)
        verified = (
            (overlap > settings.closure_overlap)
            & (conflict < _MOST_CONFLICT + _CONFLICT_PER_WARP * believed.warp)
            & (observability > _LEAST_OBSERVABILITY)
        )
        score = overlap.new_zeros(proposed.wanted.shape).index_put((item, kind), overlap * verified)
        row = item.new_zeros(score.shape).index_put((item, kind), torch.arange(len(item), device=item.device))
        best, kind = score.max(1, keepdim=True)
        if not (best > 0).any():
            return None
        fit = Alignment(*(x[row.gather(1, kind)[:, 0]] for x in fit))
        return self._close(atlas, fit, proposed.probability.gather(1, kind), poses[:, -1], best[:, 0] > 0, belief)

    def _propose(
        self, atlas: Atlas, cells: Table, foreign: Tensor, chunk: Chunk, poses: PoseTW, descriptor: Tensor
    ) -> _Proposals:
        places, last, here = atlas.places, chunk[:, -1:], poses[:, -1:]
        listed = shortlist(cells.keep(foreign.gather(1, cells["owner"])), last, here, self.settings.matches)
        found = associate(listed, last, here, slack=0.15)
        overlap = support(found, last)[:, 0]
        votes = torch.zeros_like(places["reach"])
        votes.scatter_add_(1, cells["owner"].gather(1, listed.row[:, 0]), found.agreement[:, 0])

        apart = (PoseTW(places["anchor"]).t - here.t).norm(dim=-1)
        votes = (votes + 1e-3 / (1 + apart)) * foreign
        # Just after losing track, the stretch before is worth a try even if nothing seems to overlap.
        adrift = (foreign & (places["reach"] >= UNCONNECTED) & (apart < _ADRIFT_METRES)).any(1)

        recognised, probability = atlas.current, torch.zeros_like(overlap)
        if self.settings.recognise:
            spread = 1 + 0.05 * places["reach"]
            scored = self.compatibility(descriptor, places["descriptors"], foreign, -0.5 * (apart / spread).square())
            probability, recognised = scored.prob[:, :-1].max(1)
        return _Proposals(
            torch.stack([adrift | (overlap > min(_WORTH_A_TRY, self.settings.closure_overlap)), probability > 0.3], 1),
            torch.stack([votes.argmax(1), recognised], 1),
            PoseTW.cat([here, atlas.map_from_place(recognised)[:, None]], 1).matrix(),
            torch.stack([overlap, probability], 1),
        )

    def _close(
        self, atlas: Atlas, fit: Alignment, probability: Tensor, pose: PoseTW, items: Tensor, belief: Belief
    ) -> Atlas:
        """Poses that have not drifted so far are joined as they lie, unless the closure asks for much."""
        here, place = atlas.map_from_place(atlas.current), fit.place.where(items, atlas.current)
        asked = extent(rigid.between(pose.matrix(), fit.correction @ pose.matrix()))
        correction = rigid.as_pose(fit.correction).where(belief.drifts() | (asked >= REACHABLE))
        to_camera = rigid.adjoint((pose.inverse() @ here).matrix().detach())
        information = to_camera.mT @ fit.information.detach() @ to_camera
        floor = edge_covariance(self.edge(torch.cat([fit.quality, probability], 1))) / probability[..., None].clamp_min(
            0.3
        )
        information = torch.linalg.solve_ex(torch.eye(6, device=place.device) + information @ floor, information).result
        closed = atlas.link(place, atlas.map_from_place(place).inverse() @ correction @ here, information, items)
        radius = None if self.settings.pose_graph else self.settings.local_radius / 2
        return bend(atlas, closed, place, correction, items, radius)
