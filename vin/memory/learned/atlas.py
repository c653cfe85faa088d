"""The tables of places and edges: which part of the map is near by way of the graph, and how the graph moves it.

A place holds an ``anchor`` (map-from-place: the pose of the camera that founded it), its ``doubt``, and its
``reach``: the length of the shortest way to it from the current place. An edge holds its ``ends``, their relative
``motion`` and its ``information``.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vin.geometry import PoseTW
from vin.geometry.pose_graph import Edges
from vin.modules.constants import constant
from vin.modules.place_store import admit
from vin.modules.table import Table, take_rows

UNCONNECTED = 1e4  # metres of reach across an edge that measures nothing
NO_INFORMATION = 1e-6
LONGEST_EDGE = 2.0  # metres; a measured edge joins its ends that closely, however far apart they are
_METRES_PER_RADIAN = 1.0
_ROUNDS = 16
_UNVISITED = (1e6, 0, 0, 0, 0)  # a place's doubt


@dataclass(frozen=True, eq=False)
class Atlas:
    places: Table
    edges: Table
    current: Tensor  # [B]

    @classmethod
    def empty(cls, like: Tensor) -> Atlas:
        """For the batch of ``like`` ``[B, ...]``, with one masked row in each table so that any index 0 is safe."""
        zeros, nothing = like.new_zeros, like.new_zeros(len(like), 1, dtype=torch.bool)
        rows = nothing.shape
        places = {"anchor": zeros(*rows, 12), "reach": zeros(rows), "doubt": zeros(*rows, len(_UNVISITED))}
        edges = {"ends": zeros(*rows, 2).long(), "motion": zeros(*rows, 12), "information": zeros(*rows, 6, 6)}
        return cls(Table(places, nothing), Table(edges, nothing), zeros(len(like)).long())

    def map_from_place(self, index: Tensor) -> PoseTW:
        return PoseTW(take_rows(self.places["anchor"], index))

    def near(self, radius: float) -> Tensor:
        """The places ``[B, P]`` that are known to line up with the current one."""
        return self.places.mask & (self.places["reach"] <= radius)

    def visit(self, pose: PoseTW, items: Tensor, reusable: Tensor, spacing: float) -> Atlas:
        """Make current, for ``items``, a ``reusable`` place within ``spacing`` of ``pose`` ``[B]``, or a new one."""
        places = self.places.update(position=_locator(self.places["anchor"]).where(reusable[..., None], torch.inf))
        columns = {"anchor": pose.tensor(), "reach": torch.zeros_like(pose.t[:, 0])}
        columns["doubt"] = constant(_UNVISITED, pose.t).expand(len(items), -1)
        columns["position"] = _locator(pose.tensor())
        admission = admit(places, Table(columns, items).map(lambda x: x[:, None]), spacing)
        stored = Table({name: admission.places[name] for name in self.places.columns}, admission.places.mask)
        return Atlas(stored, self.edges, admission.index[:, 0].where(items, self.current))

    def joins(self, other: Tensor) -> Tensor:
        """Which edges ``[B, E]`` lie between the current place and ``other`` ``[B]``."""
        pair = torch.stack([other, self.current], -1)[:, None]
        return self.edges.mask & (self.edges["ends"].sort().values == pair.sort().values).all(-1)

    def link(self, other: Tensor, motion: PoseTW, information: Tensor, items: Tensor) -> Atlas:
        """For ``items``, make this the one edge from ``other`` to the current place."""
        columns = {
            "ends": torch.stack([other, self.current], -1),
            "motion": motion.tensor(),
            "information": information,
        }
        edges = self.edges.keep(~(self.joins(other) & items[:, None]))
        return replace(self, edges=edges.append(Table(columns, items).map(lambda x: x[:, None])).compact(1))

    def at_rest(self, items: Tensor) -> Atlas:
        """With the edges of ``items`` ``[B]`` as their places lie, so that the next closure does not undo a move."""
        first, second = (self.map_from_place(end) for end in self.edges["ends"].unbind(-1))
        motion = (first.inverse() @ second).tensor().where(items[:, None, None], self.edges["motion"])
        return replace(self, edges=self.edges.update(motion=motion))

    def graph(self) -> Edges:
        return Edges(self.edges["ends"], self.edges["motion"], self.edges["information"], self.edges.mask)

    def distances(self, source: Tensor) -> Tensor:
        """About the metres of the shortest way from place ``source`` ``[B]`` to every place, ``[B, P]``."""
        reach = torch.full_like(self.places["reach"], 100 * UNCONNECTED).scatter_(1, source[:, None], 0.0)
        lengths = self._lengths()
        while not torch.equal(shorter := self._relaxed(reach, lengths), reach):
            reach = shorter
        return reach

    def surveyed(self) -> Atlas:
        """With each place's reach brought up to date."""
        return replace(self, places=self.places.update(reach=self.distances(self.current)))

    def followed(self, previous: Tensor) -> Atlas:
        """Much the same after one move from the place ``previous`` ``[B]``, at a fixed cost and without waiting.

        Ways that lead back through that place are shortened only within `_ROUNDS` edges, and further at each later
        move. So a distant reach may be an eighth too long, and none is too short.
        """
        reach, lengths, here = self.places["reach"], self._lengths(), self.current[:, None]
        known, step = reach.gather(1, here), lengths.where(self.joins(previous), torch.inf).amin(1, keepdim=True)
        step = step.minimum(known.where(known > 0, torch.inf)).where(here != previous[:, None], 0)
        return replace(
            self, places=self.places.update(reach=self._relaxed((reach + step).scatter(1, here, 0.0), lengths))
        )

    def _lengths(self) -> Tensor:
        edges = self.edges
        lengths = edges["motion"][..., 9:].detach().norm(dim=-1).clamp(0.3, LONGEST_EDGE)
        lengths = lengths.where(edges["information"].flatten(2).amax(2) > 2 * NO_INFORMATION, UNCONNECTED)
        return lengths.where(edges.mask, torch.inf)

    def _relaxed(self, reach: Tensor, lengths: Tensor) -> Tensor:
        """Rounds of Bellman and Ford's method. No way has more edges than there are places."""
        ends = self.edges["ends"].where(self.edges.mask[..., None], 0)
        start, end, lengths = ends.flatten(1), ends.flip(2).flatten(1), lengths.repeat_interleave(2, 1)
        for _ in range(min(_ROUNDS, self.places.rows)):
            reach = reach.scatter_reduce(1, end, reach.gather(1, start).add_(lengths), "amin")
        return reach


def _locator(pose: Tensor) -> Tensor:
    """A point whose distance from another's is their separation in position and rotation."""
    return torch.cat([pose[..., 9:], pose[..., :9] * (_METRES_PER_RADIAN / 2**0.5)], -1).detach()
