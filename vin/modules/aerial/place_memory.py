"""A memory of verified places: one stable geometry and several appearance variants for each."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, pad

from vin.modules.aerial.descriptors import STRUCTURE_PIXEL, Description, describe
from vin.modules.aerial.lattice import metres_to_candidates, pixel_offsets
from vin.modules.aerial.local_pose import LocalPose, LocalPoseSolver, rectify
from vin.modules.aerial.matching import correlate
from vin.modules.place_compatibility import CosineHead
from vin.modules.place_store import admit, empty_places
from vin.modules.table import Table

_RADIUS = 16.0  # metres within which a view revisits a place
_VARIANTS, _NOVELTY = 8, 0.1
_KERNEL = 24.0  # metres
_SEARCH = 11  # structure pixels each way


@dataclass(frozen=True)
class Submission:
    """What became of one view.

    Attributes:
        outcome: "admitted", "duplicate", or the gate that refused it: "score", "geometry" or "innovation".
        cached: The same pixels and fix had been solved before.
        geometry_agreement: On a revisit, the cosine with the place's geometry before this view joined it.
        appearance_agreement: Likewise, with the place's first appearance.
    """

    sha256: str
    outcome: str
    cached: bool
    pose: LocalPose
    place: int | None = None
    geometry_agreement: float | None = None
    appearance_agreement: float | None = None


def pixel_hash(view: Tensor) -> str:
    return hashlib.sha256(view.cpu().numpy().tobytes()).hexdigest()


class PlaceMemory:
    """Admits views that pass the solver's gates. Pixels that were admitted once never count again.

    ``places`` is a place store, None until the first admission, with two more columns: the ``geometry`` summed over
    its views, and their number, the ``support``. Each admission replaces it, so a reference to it is a snapshot.
    """

    def __init__(self, solver: LocalPoseSolver) -> None:
        self.solver = solver
        self.places: Table | None = None
        self._solved: dict[tuple, LocalPose] = {}
        self._admitted: set[str] = set()

    def submit(self, views: Tensor, fixes: Tensor, sigma: float) -> list[Submission]:
        """Submit uint8 ``views`` ``[N, 3, 48, 48]`` in order, with their navigation ``fixes`` ``[N, 2]``."""
        submissions, seen = [], None
        for n, (view, fix) in enumerate(zip(views, fixes.tolist(), strict=True)):
            pixels = pixel_hash(view)
            key = (pixels, *fix, sigma)
            if key in self._solved:
                pose = self._solved[key]
                submissions.append(Submission(pixels, pose.refusal or "duplicate", True, pose))
                continue
            seen = seen or describe(views)
            objects = seen.objects.map(lambda x, n=n: x[n : n + 1])  # type: ignore[misc]
            pose = self._solved[key] = self.solver.solve(seen.structure[n], objects, fixes[n], sigma)
            if pose.refusal or pixels in self._admitted:
                submissions.append(Submission(pixels, pose.refusal or "duplicate", False, pose))
            else:
                self._admitted.add(pixels)
                submissions.append(Submission(pixels, "admitted", False, pose, *self._store(seen, n, pose)))
        return submissions

    def _store(self, seen: Description, n: int, pose: LocalPose) -> tuple[int, float | None, float | None]:
        structure, appearance = seen.structure[n], seen.appearance[n]
        position, yaw, footprint = structure.new_tensor([pose.x, pose.y, pose.yaw, pose.footprint]).split([2, 1, 1])
        row = {"position": position, "descriptors": appearance, "geometry": 0 * structure, "support": 0 * yaw[0]}
        visit = Table({name: x[None, None] for name, x in row.items()}, yaw.new_ones(1, 1, dtype=torch.bool))
        admission = admit(self.places or empty_places(visit, _VARIANTS), visit, _RADIUS, novelty=_NOVELTY)
        places, at = admission.places, admission.index[0]
        geometry = rectify(structure, yaw, footprint, places["position"][0, at] - position)
        self.places = places.update(
            geometry=places["geometry"].index_add(1, at, geometry[None]),
            support=places["support"].index_add(1, at, yaw.new_ones(1, 1)),
        )
        if admission.founded:
            return int(at), None, None
        stable = cosine_similarity(mean_geometry(places)[at, :-1].flatten(1), geometry[:, :-1].flatten(1))
        return int(at), float(stable), float(places["descriptors"][0, at, 0] @ appearance)


def mean_geometry(places: Table) -> Tensor:
    """Structure maps ``[N, 5, 24, 24]``: each pixel is averaged over the views that saw it clearly."""
    total = places["geometry"][0]
    return total / total[:, -1:].clamp(min=1)


def match_memory(views: Description, places: Table | None) -> dict[str, Tensor]:
    """Scores ``[Q, 532]``: agreement with a place times a kernel about it. An empty memory gives no part at all."""
    if places is None:
        return {}

    def spread(agreement: Tensor, position: Tensor) -> Tensor:
        kernel = (-0.5 * (metres_to_candidates(position) / _KERNEL).square().clamp(max=60)).exp()
        return (agreement.clamp(min=0)[..., None] * kernel).amax(1)

    position = places["position"][0]
    appearance = CosineHead()(views.appearance, places["descriptors"]).value
    geometry, at = correlate(views.structure, pad(mean_geometry(places), [_SEARCH] * 4)).flatten(2).max(-1)
    # The best shift says where the view lies from the place, so the kernel moves there.
    shifts = pixel_offsets(2 * _SEARCH + 1, 2 * _SEARCH + 1, STRUCTURE_PIXEL, at.device).flatten(0, 1)
    return {
        "memory appearance": spread(appearance, position),
        "memory geometry": spread(geometry.T, position + shifts[at.T]),
    }
