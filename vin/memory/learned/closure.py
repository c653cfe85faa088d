"""Recognise and align: a return is proposed, started from two views, refined, verified, and bends the pose graph."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from vin.geometry import PoseTW, yaw_pose
from vin.geometry.pose_graph import optimise_pose_graph
from vin.geometry.solver import Residuals, solve
from vin.memory.learned.atlas import UNCONNECTED, Atlas
from vin.memory.learned.chunk import Chunk, carry, level
from vin.memory.learned.edges import edge_noise
from vin.memory.learned.odometry import extent
from vin.memory.learned.search import search
from vin.memory.learned.sighting import per_pixel, shortlist, sight, support, thin_out
from vin.memory.learned.tracking import Matcher
from vin.modules.constants import constant
from vin.modules.head import Head
from vin.modules.place_compatibility import PlaceCompatibility
from vin.modules.table import Table, take_rows
from vin.modules.two_view_gauge import TwoViewGauge

_SLACKS = (0.08, 0.02, 0.0, 0.0)
_START_ERROR = (0.05, 0.15, 0.15, 0.15)  # radians and metres
_START_POINTS, _START_CELLS, _START_ROUNDS = 96, 768, 3
_ADRIFT_METRES = 3.0
_WORTH_A_TRY = 0.32  # the share of the last frame's view that old cells seem to explain
_MOST_CONFLICT = 0.12  # of the old cells in view: seen through, or of another look
_CONFLICT_PER_WARP = 15.0  # more is usual where frames never fit the map well
_LEAST_GRIP = 0.04  # the share of matches that hold the weakest horizontal direction


class Alignment(NamedTuple):
    """Of hypotheses ``[H]``."""

    correction: Tensor  # [H, 4], old-map-from-believed-map
    information: Tensor  # [H, 4, 4], of a turn about the last camera and a shift
    place: Tensor  # whose cells matched most
    quality: Tensor  # [H, 3]: overlap, conflict and grip


class Closer(nn.Module):
    def __init__(
        self, matches: int, local_radius: float, least_overlap: float, gauge_start: bool, learn_edge: bool
    ) -> None:
        super().__init__()
        self.matches, self.local_radius, self.least_overlap = matches, local_radius, least_overlap
        self.compatibility = PlaceCompatibility(weight=8.0, threshold=0.7)
        self.gauge = TwoViewGauge("cauchy", iterations=3) if gauge_start else None
        self.edge = Head(4, 2, learn_edge)

    def recognition_loss(self, atlas: Atlas, descriptor: Tensor, pose: Tensor, items: Tensor) -> Tensor:
        """Teach the place head, from the memory's own tracking, which stored places a frame is at."""
        places = atlas.places
        apart = yaw_pose.between(places["anchor"], pose[:, None]).detach()
        apart = apart[..., 1:].norm(dim=-1) + 2 * apart[..., 0].abs()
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
        descriptor: Tensor | None,
        matcher: Matcher,
        warp: Tensor,
        negligible: Tensor,
        bend: bool,
    ) -> Atlas | None:
        """The atlas after closing a loop at the last frame of ``chunk``, or None if no item closes one.

        A closure that asks for a correction of less than ``negligible`` ``[B]`` metres joins its places as they lie.
        """
        foreign = atlas.places.mask & (atlas.places["reach"] > self.local_radius) & chunk.mask[:, -1:]
        if not foreign.any():
            return None
        with torch.no_grad():
            wanted, place, start, probability = self._propose(atlas, cells, foreign, chunk, poses, descriptor)
            item, kind = wanted.nonzero(as_tuple=True)
            if len(item) == 0:
                return None
            around = torch.stack([atlas.distances(source) for source in place.unbind(1)], 1) < self.local_radius
            eligible = (around & foreign[:, None])[item, kind]
        old = cells.map(lambda x: x[item])
        old = old.keep(eligible.gather(1, old["owner"]))
        fit = self._align(old, chunk[item, :], poses[item], start[item, kind], matcher, atlas.places.rows)

        overlap, conflict, grip = fit.quality.unbind(-1)
        verified = (
            (overlap > self.least_overlap)
            & (conflict < _MOST_CONFLICT + _CONFLICT_PER_WARP * warp[item])
            & (grip > _LEAST_GRIP)
        )
        score = overlap.new_zeros(wanted.shape).index_put((item, kind), overlap * verified)
        row = item.new_zeros(wanted.shape).index_put((item, kind), torch.arange(len(item), device=item.device))
        best, kind = score.max(1, keepdim=True)
        if not (best > 0).any():
            return None
        fit = Alignment(*(x[row.gather(1, kind)[:, 0]] for x in fit))
        pivot = poses.t[:, -1]
        asked = torch.cat([fit.correction[:, :1], yaw_pose.transform(fit.correction, pivot) - pivot], 1)
        fit = fit._replace(correction=fit.correction * (extent(asked) >= negligible)[:, None])
        return self._close(atlas, fit, probability.gather(1, kind), pivot, best[:, 0] > 0, bend)

    def _propose(
        self, atlas: Atlas, cells: Table, foreign: Tensor, chunk: Chunk, poses: PoseTW, descriptor: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Two hypotheses an item: the old cells in view are about where they seem, or this is a recognised place."""
        places, last, here = atlas.places, chunk[:, -1:], level(poses[:, -1])
        listed = shortlist(cells.keep(foreign.gather(1, cells["owner"])), last, poses[:, -1:], self.matches)
        sighting = sight(listed, last, poses[:, -1:], slack=0.15)
        overlap = support(sighting, last)[:, 0]
        votes = torch.zeros_like(places["reach"])
        votes.scatter_add_(1, cells["owner"].gather(1, listed.row[:, 0]), sighting.agreement[:, 0])

        apart = (places["anchor"][..., 1:] - here[:, None, 1:]).norm(dim=-1)
        votes = (votes + 1e-3 / (1 + apart)) * foreign
        # Just after losing track, the stretch before is worth a try even if nothing seems to overlap.
        adrift = (foreign & (places["reach"] >= UNCONNECTED) & (apart < _ADRIFT_METRES)).any(1)

        recognised, probability = atlas.current, torch.zeros_like(overlap)
        if descriptor is not None:
            spread = 1 + 0.05 * places["reach"]
            belief = self.compatibility(descriptor, places["descriptors"], foreign, -0.5 * (apart / spread).square())
            probability, recognised = belief.prob[:, :-1].max(1)
        jump = yaw_pose.compose(atlas.anchor(recognised), yaw_pose.invert(here))
        return (
            torch.stack([adrift | (overlap > min(_WORTH_A_TRY, self.least_overlap)), probability > 0.3], 1),
            torch.stack([votes.argmax(1), recognised], 1),
            torch.stack([torch.zeros_like(jump), jump], 1),
            torch.stack([overlap, probability], 1),
        )

    @torch.no_grad()
    def _two_view_start(self, old: Table, chunk: Chunk, pose: PoseTW, correction: Tensor) -> Tensor:
        """Pair the frame's points with the nearest old cells that look and face alike, and solve for the gauge."""
        assert self.gauge is not None
        pixel, known = thin_out((chunk.depth > 0) & (chunk.nearest > 0), _START_POINTS)
        seen = chunk.pixels(pixel)
        points, normals = pose[:, None].transform(seen.point[:, 0]), pose[:, None].rotate(seen.normal[:, 0])
        moved = yaw_pose.transform(correction[:, None], points)
        index, exists = thin_out(old.mask & (_nearest(old["position"], moved, known[:, 0]) < 2), _START_CELLS)
        near = old.take(index)
        targets = torch.cat([near["position"], normalize(near["normal"], dim=-1), 2 * near["features"]], -1)
        for _ in range(_START_ROUNDS):
            moved, turned = yaw_pose.transform(correction[:, None], points), yaw_pose.turn(correction[:, :1], normals)
            apart = torch.cdist(torch.cat([moved, turned, 2 * seen.features[:, 0]], -1), targets)
            distance, partner = apart.masked_fill(~exists[:, None], torch.inf).min(2)
            # A point is pinned across its surface, and free to slide along it.
            along = torch.eye(3, device=points.device) - 0.98 * normals[..., None] * normals[..., None, :]
            gauge = self.gauge(
                take_rows(near["position"], partner),
                points,
                mask=known[:, 0] & (distance < 2),
                vehicle_covariance=0.25 * along,
            )
            correction = torch.cat([gauge.yaw[:, None], gauge.translation], 1).where(gauge.valid[:, None], correction)
        return correction

    def _searched(self, old: Table, frame: Chunk, pose: PoseTW, correction: Tensor) -> Tensor:
        """``correction``, once the tracker's search has fitted the ``frame`` to the old cells."""
        moved, count = carry(correction, pose), len(correction)
        listed, position = shortlist(old, frame, moved, self.matches), moved.t[:, 0].detach()
        covariance = constant(_START_ERROR, correction).square().diag().expand(count, 1, 4, 4)
        found = search(listed, frame, moved, position, covariance, correction.new_zeros(count))
        return _after(found.fit[:, 0], position, correction)

    def _align(
        self, old: Table, chunk: Chunk, poses: PoseTW, correction: Tensor, matcher: Matcher, places: int
    ) -> Alignment:
        """Move the whole chunk, rigidly, onto the old cells."""
        if self.gauge is not None:
            correction = self._two_view_start(old, chunk[:, -1:], poses[:, -1], correction)
        correction = self._searched(old, chunk[:, -1:], poses[:, -1:], correction)
        count, length = chunk.mask.shape
        listed = shortlist(old, chunk, carry(correction, poses), self.matches)
        for round_, slack in enumerate(_SLACKS):
            with torch.set_grad_enabled(round_ == len(_SLACKS) - 1 and torch.is_grad_enabled()):
                moved = carry(correction, poses)
                pivot = moved.t[:, -1].detach()
                sighting = sight(listed, chunk, moved, slack)
                block = matcher(listed, sighting, chunk, pivot[:, None].expand(-1, length, -1))
                step, information = _rigid_step(block, count)
                correction = _after(step, pivot, correction)

        with torch.no_grad():
            agreement = sighting.agreement
            conflict = sighting.conflict().sum(1) / chunk.mask.sum(1).clamp_min(1)
            weight = agreement / per_pixel(agreement, sighting, chunk).gather(2, sighting.pixel).clamp_min(1)
            flat = listed.normal[..., :2].flatten(1, 2)
            spread = (flat * weight.flatten(1)[..., None]).mT @ flat
            grip = torch.linalg.eigvalsh(spread)[:, 0] / weight.sum((1, 2)).clamp_min(1)
            owner = old["owner"].gather(1, listed.row.flatten(1))
            place = weight.new_zeros(count, places).scatter_add(1, owner, weight.flatten(1)).argmax(1)
        return Alignment(
            correction, information, place, torch.stack([support(sighting, chunk)[:, -1], conflict, grip], 1)
        )

    def _close(
        self, atlas: Atlas, fit: Alignment, probability: Tensor, pivot: Tensor, items: Tensor, bend: bool
    ) -> Atlas:
        """Add the edges, and keep those that the graph accepts."""
        anchors, here = atlas.places["anchor"], atlas.anchor(atlas.current)
        place = fit.place.where(items, atlas.current)
        corrected = yaw_pose.compose(fit.correction, here)
        to_pivot = yaw_pose.adjoint(corrected - pad(yaw_pose.transform(fit.correction, pivot), (1, 0))).detach()
        information = to_pivot.mT @ fit.information.detach() @ to_pivot
        doubt = edge_noise(self.edge(torch.cat([fit.quality, probability], 1)))
        floor = torch.diag_embed(doubt.square() / probability.clamp_min(0.3))
        information = torch.linalg.solve(torch.eye(4, device=here.device) + information @ floor, information)
        closed = atlas.link(place, yaw_pose.between(atlas.anchor(place), corrected), information, items)

        # A stretch that began with a kidnap is carried home whole; the solver could not find its way that far.
        reach = atlas.places["reach"]
        adrift = (take_rows(reach, place) >= UNCONNECTED)[:, None] & (reach < UNCONNECTED)
        carried = adrift if bend else adrift | (reach < self.local_radius / 2) & items[:, None]
        anchors = yaw_pose.compose(fit.correction[:, None], anchors).where(carried[..., None], anchors)
        accepted = items
        if bend:
            fixed = torch.arange(anchors.shape[1], device=place.device) == place[:, None]
            solution = optimise_pose_graph(anchors, closed.graph(), fixed=fixed, iterations=10, active=items)
            anchors, accepted = solution.poses, items & (solution.kept & closed.joins(place)).any(1)
        places = atlas.places.update(anchor=anchors.where(accepted[:, None, None], atlas.places["anchor"]))
        return replace(atlas, places=places, edges=closed.edges.where(accepted, atlas.edges)).surveyed()


def _after(step: Tensor, pivot: Tensor, correction: Tensor) -> Tensor:
    """``correction``, followed by a ``step`` ``[H, 4]`` that turns about ``pivot``."""
    return yaw_pose.compose(step + pad(pivot - yaw_pose.turn(step[:, 0], pivot), (1, 0)), correction)


def _nearest(points: Tensor, others: Tensor, exists: Tensor) -> Tensor:
    return torch.cdist(points, others).masked_fill(~exists[:, None], torch.inf).amin(2)


def _rigid_step(block: Residuals, count: int) -> tuple[Tensor, Tensor]:
    """One step for all the frames of each hypothesis together, and its information."""
    values, jacobian = block.values.reshape(count, -1, 1), block.jacobian.reshape(count, -1, 1, 4)
    assert block.information is not None and block.weight is not None and block.kernel is not None
    weight = (block.information * block.weight * block.kernel(block.squared())[1]).reshape(count, -1)
    damping = torch.eye(4, dtype=values.dtype, device=values.device).expand(count, 1, 4, 4)

    def problem(step: Tensor) -> list[Residuals]:
        linear = Residuals(values + (jacobian * step[:, None, None]).sum(-1), jacobian, weight)
        return [linear, Residuals(step[:, None], damping)]

    solution = solve(problem, values.new_zeros(count, 4), iterations=1, check_last=False, exact_gradient=False)
    return solution.parameters, solution.hessian.dense()
