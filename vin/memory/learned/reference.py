"""Chooses the keyframe whose pixels a frame is aligned with."""

from __future__ import annotations

import torch
from torch import Tensor

from vin.memory.learned.chunk import Chunk
from vin.memory.learned.keyframes import map_from_keyframes
from vin.memory.learned.state import Committed
from vin.memory.learned.texture import pyramid, textured_points
from vin.modules.table import take_rows

_ALIKE, _ROLL = 0.5, 0.3  # radians; and what a turn about the line of sight counts for


@torch.no_grad()
def keyframe_texture(
    committed: Committed, places: Tensor, map_from_camera: Tensor, chunk: Chunk, is_colour: bool
) -> tuple[Tensor, ...]:
    """For each frame, the textured points of a keyframe of the ``places`` ``[B, P]``, in the map's frame.

    The oldest keyframe with a like view has drifted least. Failing that, the one with the likest view is taken.
    """
    keyframes = committed.keyframes
    table, poses = keyframes.table, map_from_keyframes(keyframes.table, committed.atlas).matrix()
    depth = chunk.typical_depth()
    offset = poses[:, None, :, :3] - map_from_camera[:, :, None, :3]
    # About the angle by which the scene moves between the two.
    apart = offset[..., 3].norm(dim=-1) / depth.where(depth > 0, 2.0)[..., None] + offset[..., 2].norm(dim=-1)
    apart = apart + _ROLL * offset[..., 0].norm(dim=-1)
    apart = apart.where((table.mask & places.gather(1, table["owner"]))[:, None], torch.inf)
    age = table["frame"][:, None].double() - 1e9
    index = (age + apart).where(apart < _ALIKE, apart).argmin(2)
    chosen = keyframes.take(index, "picture_depth", "grey" if "grey" in keyframes.pages[0] else "picture")
    chosen, pose = chosen.keep(apart.amin(2).isfinite()), take_rows(poses, index)
    texture = tuple(textured_points(level) for level in pyramid(chosen, chunk.camera, is_colour))
    for points in texture:
        points[:, :, :3] = pose[..., :3, :3] @ points[:, :, :3] + pose[..., :3, 3:]
    return texture
