"""What users take away from a state: its points and its path, in the frame of the state's pose."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from vin.geometry import Camera, PoseTW
from vin.memory.learned.change import freshness
from vin.memory.learned.depth import SURE
from vin.memory.learned.grids import size_of
from vin.memory.learned.keyframes import cameras_of, map_from_keyframes
from vin.memory.learned.scale import from_map, lengths_from_map
from vin.memory.learned.state import Committed
from vin.modules.filters import resize
from vin.modules.surface import estimate_surface
from vin.modules.table import Table

_GRAZING = 0.15  # the cosine under which a pixel is more likely to hang between two surfaces than to show one


class MapPoints(NamedTuple):
    points: Tensor  # [B, N, 3]
    mask: Tensor
    appearance: Tensor  # [B, N, C]; cells of labels have no channels, since only the decoder can read them
    normal: Tensor  # [B, N, 3]


class Trajectory(NamedTuple):
    """Keyframes ``[B, N]`` in the order of their frames, after all closures."""

    frame: Tensor
    pose: PoseTW
    mask: Tensor


def cell_points(committed: Committed, home: PoseTW, channels: int) -> MapPoints:
    cells, home = committed.cells, home[:, None]
    points = home.transform(lengths_from_map(cells["position"], committed.scale))
    normal = home.rotate(normalize(cells["normal"], dim=-1))
    return MapPoints(points, cells.mask, cells["features"][..., :channels], normal)


def keyframe_points(committed: Committed, home: PoseTW, camera: Camera) -> MapPoints:
    """The keyframes' pixels whose depth is sure and still holds. ``camera`` is on the grid of their intrinsics."""
    table = committed.keyframes.table
    rows = committed.keyframes.take(torch.arange(table.rows, device=table.mask.device).expand_as(table.mask))
    depth, size = rows["picture_depth"], size_of(rows["picture_depth"])
    cameras = cameras_of(rows, camera, size)
    points, normal = cameras.unproject(depth), estimate_surface(depth, cameras).normal
    sure = rows.columns.get("confidence", depth.sign()) * resize(freshness(rows["stale"]), size) >= SURE
    mask = rows.mask[..., None, None] & sure & ((normal * points).sum(-1) < -_GRAZING * points.norm(dim=-1))
    poses = (home[:, None] @ from_map(map_from_keyframes(rows, committed.atlas), committed.scale))[:, :, None, None]
    appearance = resize(rows["picture"], size).movedim(2, -1)
    points = poses.transform(lengths_from_map(points, committed.scale))
    return MapPoints(*(x.flatten(1, 3) for x in (points, mask, appearance, poses.rotate(normal))))


def trajectory(committed: Committed, home: PoseTW, pending: Table) -> Trajectory:
    keyframes = committed.keyframes.table
    poses = from_map(map_from_keyframes(keyframes, committed.atlas), committed.scale)
    columns = {"frame": keyframes["frame"], "pose": poses.tensor()}
    path = Table(columns, keyframes.mask & (keyframes["frame"] >= 0)).append(pending)
    path = path.take(path["frame"].argsort(dim=1)).compact()
    pose = (home[:, None] @ PoseTW(path["pose"])).where(path.mask)
    return Trajectory(path["frame"].where(path.mask, -1), pose, path.mask)
