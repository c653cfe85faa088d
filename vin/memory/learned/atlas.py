"""The tables of places and edges: which part of the map is near by way of the graph, and how the graph moves it.

A place holds an ``anchor`` (map-from-place: the pose of the camera that founded it), and its
``reach``: the length of the shortest way to it from the current place. An edge holds its ``ends``, their relative
``motion`` and its ``information``.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
from torch import Tensor

from vin.geometry import PoseTW
from vin.geometry.pose_graph import Edges
from vin.modules.place_store import admit
from vin.modules.table import Table, take_rows

UNCONNECTED = 1e4  # metres of reach across an edge that measures nothing
NO_INFORMATION = 1e-6
_LONGEST_EDGE = 2.0  # metres; a measured edge joins its ends that closely, however far apart they are
_METRES_PER_RADIAN = 1.0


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
        places = {"anchor": zeros(*rows, 12), "reach": zeros(rows)}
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

    def graph(self) -> Edges:
        return Edges(self.edges["ends"], self.edges["motion"], self.edges["information"], self.edges.mask)

    def distances(self, source: Tensor, length: Tensor | None = None) -> Tensor:
        """The length of the shortest way from place ``source`` ``[B]`` to every place, ``[B, P]``.

        By default an edge's ``length`` ``[B, E]`` is about its metres.
        """
        (batch, count), edges = self.places.mask.shape, self.edges
        if length is None:
            length = edges["motion"][..., 9:].detach().norm(dim=-1).clamp(0.3, _LONGEST_EDGE)
        length = length.where(edges["information"].flatten(2).amax(2) > 2 * NO_INFORMATION, UNCONNECTED)
        offset, exists = np.arange(batch) * count, edges.mask.cpu().numpy()
        first, second = (edges["ends"].cpu().numpy() + offset[:, None, None])[exists].astype(np.int32).T
        graph = csr_array((length.cpu().numpy()[exists], (first, second)), shape=(batch * count,) * 2)
        reach = dijkstra(graph, directed=False, indices=source.cpu().numpy() + offset, min_only=True)
        return torch.from_numpy(reach.clip(max=100 * UNCONNECTED)).view(batch, count).to(length)

    def surveyed(self) -> Atlas:
        """With each place's reach brought up to date."""
        return replace(self, places=self.places.update(reach=self.distances(self.current)))


def _locator(pose: Tensor) -> Tensor:
    """A point whose distance from another's is their separation in position and rotation."""
    return torch.cat([pose[..., 9:], pose[..., :9] * (_METRES_PER_RADIAN / 2**0.5)], -1).detach()
