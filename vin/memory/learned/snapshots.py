"""Pictures kept along the way.

A row stands for a ``spot``, the pose at which it was founded, and holds the latest frame taken near there: a
``picture`` ``[4, H, W]`` of colour and measured depth, its ``pose`` and its ``intrinsics``. Both poses are in the frame
of the ``owner`` place, so that a closure moves them too.
"""

import torch
from torch import Tensor

from vin.geometry import PinholeCamera, PoseTW, yaw_pose
from vin.memory.learned.atlas import Atlas
from vin.memory.learned.chunk import Chunk, carry
from vin.modules.place_store import admit
from vin.modules.table import Table, take_rows

_SPACING, _METRES_PER_RADIAN = 0.6, 1.2


def no_snapshots(depth: Tensor) -> Table:
    """For frames like ``depth`` ``[B, T, H, W]``."""
    shapes = {"spot": (12,), "pose": (12,), "intrinsics": (3, 3), "picture": (4, *depth.shape[2:])}
    columns = {name: depth.new_zeros(len(depth), 1, *shape) for name, shape in shapes.items()}
    owner = depth.new_zeros(len(depth), 1, dtype=torch.long)
    return Table({"owner": owner, **columns}, owner.bool())


@torch.no_grad()
def take_snapshots(snapshots: Table, atlas: Atlas, near: Tensor, chunk: Chunk, map_from_camera: PoseTW) -> Table:
    """Each frame of ``chunk`` renews a spot of the places ``near`` ``[B, P]``, or founds one."""
    assert isinstance(chunk.camera, PinholeCamera)
    poses, owner = map_from_camera.tensor(), atlas.current[:, None].expand_as(chunk.mask)
    spots = _moved(atlas.anchor(snapshots["owner"]), snapshots["spot"])
    spots[..., 9:].masked_fill_(~near.gather(1, snapshots["owner"])[..., None], torch.inf)
    known = Table({"pose": spots, "spot": snapshots["spot"], "owner": snapshots["owner"]}, snapshots.mask)
    visits = Table({"pose": poses, "spot": _within(atlas, owner, poses), "owner": owner}, chunk.mask)
    admission = admit(known, visits, _SPACING, _METRES_PER_RADIAN)
    grown, seen = admission.places, chunk.pixels()

    pictures = torch.cat([seen.features[..., :3], (seen.depth * seen.measured)[..., None]], -1).mT
    owner = grown["owner"].gather(1, admission.index.clamp_min(0))
    arriving = {"pose": _within(atlas, owner, poses), "intrinsics": chunk.camera.intrinsics}
    arriving["picture"] = pictures.unflatten(3, snapshots["picture"].shape[3:])
    old = torch.arange(grown.rows, device=owner.device).clamp_max(snapshots.rows - 1).expand_as(grown.mask)
    new = (snapshots.rows + torch.arange(owner.shape[1], device=owner.device)) * chunk.mask
    latest = old.scatter_reduce(1, admission.index.clamp_min(0), new, "amax")
    columns = {name: take_rows(torch.cat([snapshots[name], x], 1), latest) for name, x in arriving.items()}
    return Table({"owner": grown["owner"], "spot": grown["spot"], **columns}, grown.mask)


def map_from_snapshots(snapshots: Table, atlas: Atlas) -> PoseTW:
    return PoseTW(_moved(atlas.anchor(snapshots["owner"]), snapshots["pose"]))


def _moved(motions: Tensor, poses: Tensor) -> Tensor:
    """Each of ``poses`` ``[B, N, 12]`` after its own yaw and translation."""
    return carry(motions.flatten(0, 1), PoseTW(poses.flatten(0, 1)[:, None])).tensor().view_as(poses)


def _within(atlas: Atlas, place: Tensor, poses: Tensor) -> Tensor:
    return _moved(yaw_pose.invert(atlas.anchor(place)), poses)
