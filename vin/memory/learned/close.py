"""A return to an old part of the map is recognised, aligned and verified, and then bends the pose graph."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from vin.geometry import rigid
from vin.memory.learned.align import Alignment, Texture, align
from vin.memory.learned.atlas import UNCONNECTED, Atlas
from vin.memory.learned.belief import Belief
from vin.memory.learned.drift import REACHABLE
from vin.memory.learned.gauge import Start, misfit
from vin.memory.learned.graph import bend, edge_covariance
from vin.memory.learned.propose import Hypotheses, OldMap, Parts, Visit, propose
from vin.memory.learned.recognise import keyframes_at
from vin.memory.learned.residuals import Matcher
from vin.memory.learned.search import extent
from vin.memory.learned.settings import ClosureSettings
from vin.memory.learned.suspicion import corroboration, suspect
from vin.memory.learned.texture import has_brightness, pyramid, textured_points
from vin.modules.head import Head
from vin.modules.place_compatibility import PlaceCompatibility
from vin.modules.place_features import CHANNELS, DESCRIPTOR, PlaceEncoder
from vin.modules.soft_matches import Matches, SoftMatcher
from vin.modules.two_view_gauge import TwoViewGauge
from vin.modules.verifier import Evidence, Verifier

_LIKELY, _SURE = 0.5, 0.9  # for a closure, and for one that joins two maps or overrules good odometry


class Tried(NamedTuple):
    item: Tensor  # [H]
    frame: Tensor  # the number of the one that was aligned
    keyframe: Tensor  # and of the keyframe beside it
    keyframe_from_frame: Tensor  # [H, 4, 4]
    believed: Tensor  # the frame's pose before
    fit: Alignment
    evidence: Evidence

    def is_far(self) -> Tensor:
        """Whether each asks for more than good poses are ever off by."""
        return extent(rigid.between(self.believed, self.fit.pose)) >= REACHABLE


class Closer(nn.Module):
    def __init__(self, settings: ClosureSettings) -> None:
        super().__init__()
        self.settings = settings
        self.encoder, self.matcher = PlaceEncoder(settings.channels, settings.appearance), SoftMatcher()
        self.compatibility = PlaceCompatibility(dict.fromkeys(CHANNELS, DESCRIPTOR), weight=6.0, threshold=0.6)
        self.gauge = TwoViewGauge("cauchy", iterations=4, tolerance=1e-4) if settings.gauge_start else None
        # Where no texture can confirm a closure, more of the view must.
        self.verifier = Verifier({"labels": 0.8, "none": 0.6}.get(settings.appearance, 0.4))
        self.edge = Head(4, 2, settings.learns("edge"))

    def forward(self, old: OldMap, visit: Visit, matcher: Matcher) -> tuple[Atlas | None, Tensor]:
        """The atlas after closing a loop at the ``visit``, or None if no item closes one; and the new suspicion."""
        tried = self.attempt(old, visit, matcher)
        if tried is None:
            return None, old.suspicion
        logit, joins, poses = self.verifier(tried.evidence), tried.evidence.adrift > 0, (tried.believed, tried.fit.pose)
        own = tried.item == torch.arange(len(visit.rows.mask), device=logit.device)[:, None]
        suspicion = suspect(old.suspicion, logit.where(own & joins, -torch.inf), *poses)
        probability = (logit + joins * corroboration(old.suspicion[tried.item], *poses)).sigmoid()
        overrules = tried.is_far() & visit.belief.holds()[tried.item]
        accepted = own & (probability > torch.where(joins | overrules, _SURE, _LIKELY))
        if not accepted.any():
            return None, suspicion
        best, items = logit.where(accepted, -torch.inf).argmax(1), accepted.any(1)
        closed = self._close(old.atlas, visit.belief, tried, best, probability[best], items)
        return closed, suspicion * ~(items & joins[best])[:, None]

    def _close(
        self, atlas: Atlas, belief: Belief, tried: Tried, best: Tensor, probability: Tensor, items: Tensor
    ) -> Atlas:
        """For ``items`` ``[B]``, with an edge for the ``best`` of those tried."""
        fit, evidence = Alignment._make(x[best] for x in tried.fit), Evidence._make(x[best] for x in tried.evidence)
        believed = tried.believed[best]
        correction = rigid.as_pose(fit.pose @ rigid.invert(believed))
        here, place = atlas.map_from_place(atlas.current), fit.place.where(items, atlas.current)
        # Poses that have not drifted so far are joined as they lie, unless the closure asks for much.
        correction = correction.where(belief.drifts() | tried.is_far()[best] | (evidence.adrift > 0))
        to_camera = rigid.adjoint((rigid.invert(believed) @ here.matrix()).detach())
        information = to_camera.mT @ fit.information.detach() @ to_camera
        cues = torch.stack([evidence.overlap, evidence.conflict, evidence.held, probability], 1)
        loosened = torch.eye(6, device=place.device) + information @ edge_covariance(self.edge(cues))
        information = probability[:, None, None] * torch.linalg.solve_ex(loosened, information).result
        closed = atlas.link(place, atlas.map_from_place(place).inverse() @ correction @ here, information, items)
        radius = None if self.settings.pose_graph else self.settings.local_radius / 2
        return bend(atlas, closed, place, correction, items, radius)

    def attempt(self, old: OldMap, visit: Visit, matcher: Matcher) -> Tried | None:
        """Propose returns and align each, for the verifier to judge."""
        atlas, settings, chunk, table = old.atlas, self.settings, visit.chunk, old.keyframes.table
        foreign = atlas.places.mask & (atlas.places["reach"] > settings.local_radius) & chunk.mask[:, -1:]
        if not foreign.any():
            return None
        parts = Parts(self.encoder, self.compatibility, self.matcher, self.gauge)
        guess = propose(parts, old, visit, foreign, settings)
        item, length = guess.item, chunk.mask.shape[1]
        if len(item) == 0:
            return None

        cells, places, edges = (x.map(lambda x: x[item]) for x in (old.cells, atlas.places, atlas.edges))
        around = Atlas(places, edges, guess.place).distances(guess.place)
        cells = cells.keep(((around < settings.local_radius) & foreign[item]).gather(1, cells["owner"]))
        order = item[:, None], (torch.arange(length, device=item.device) + guess.frame[:, None] + 1) % length
        poses, belief = visit.poses[order].matrix(), Belief(*(x[item] for x in visit.belief))
        texture, start = _texture(old, visit, guess, settings.is_colour), Start(guess.pose, guess.information)
        fit = align(matcher, cells, chunk[order], poses, texture, start, belief, settings.matches)

        matches = Matches(*guess[-4:])
        matched = (matches.weight / (1 + (misfit(matches, fit.pose)[1] / 4).square())).sum(1)
        adrift = (atlas.places["reach"][item, guess.place] >= UNCONNECTED).to(matched)
        of_matches = matched, matches.weight.sum(1) - matched, guess.recognised
        of_setting = adrift, belief.warp.detach(), torch.full_like(matched, bool(texture.levels))
        evidence = Evidence._make([*fit.quality.unbind(1), *of_matches, *of_setting])
        numbers = visit.rows["frame"][item, guess.frame], table["frame"][item, guess.keyframe]
        relative = rigid.invert(guess.keyframe_pose) @ fit.pose
        return Tried(item, *numbers, relative, poses[:, -1], fit, evidence)


@torch.no_grad()
def _texture(old: OldMap, visit: Visit, guess: Hypotheses, is_colour: bool) -> Texture:
    camera = visit.chunk.camera
    if not has_brightness(visit.rows, is_colour):
        return Texture()
    keyframes = keyframes_at(old.keyframes, guess.item, guess.keyframe).map(lambda x: x.transpose(0, 1))
    pose = guess.keyframe_pose[:, None]
    points = tuple(textured_points(level) for level in pyramid(keyframes, camera, is_colour))
    for level in points:
        level[:, :, :3] = pose[..., :3, :3] @ level[:, :, :3] + pose[..., :3, 3:]
    return Texture(pyramid(visit.rows.map(lambda x: x[guess.item, guess.frame, None]), camera, is_colour), points)
