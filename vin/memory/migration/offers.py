"""What the keyframes offer a `Retoucher` for each pixel of a view."""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, grid_sample

from vin.geometry import Camera, PinholeCamera, PoseTW
from vin.geometry.solver import full_precision
from vin.geometry.z_buffer import find_pixels
from vin.memory.learned.grids import resize_depth
from vin.memory.learned.keyframes import cameras_of
from vin.memory.learned.retrieve import Retriever
from vin.memory.learned.scene import Questions, Scene
from vin.modules.constants import constant
from vin.modules.surface import pixel_angle
from vin.modules.table import align
from vin.modules.unet import blur

AT_ONCE, _CONSULTED = 4, 8  # keyframes; a retoucher was trained on the first number
_SPREAD = 3  # blurs of the difference in exposure and tint


@torch.no_grad()
def consult(retriever: Retriever, scene: Scene, questions: Questions, inverse_depth: Tensor) -> dict[str, Tensor]:
    """The keyframes ``[B, Q, K]`` of each view. A missing one has a pose of zeros, and so sees nothing."""
    table, size = scene.keyframes.table, scene.keyframes.size("picture")
    from_view = PoseTW(table["pose"]).inverse()[:, None] @ questions.map_from_target[:, :, None]
    known, camera = questions.knows(table), questions.camera
    found = retriever.choose(table, known, from_view, scene.camera, inverse_depth, camera, _CONSULTED)
    rows = scene.keyframes.take(found.row, "picture", "picture_depth")
    theirs = cameras_of(rows, scene.camera, size)
    assert isinstance(theirs, PinholeCamera)
    chosen = {
        "picture": torch.cat([rows["picture"], resize_depth(rows["picture_depth"], size)[:, :, :, None]], 3),
        "intrinsics": theirs.intrinsics,
        "pose": from_view.tensor().take_along_dim(found.row[..., None], 2),
    }
    return {name: x.where(align(found.mask, x), 0) for name, x in chosen.items()}


def make_offers(chosen: dict[str, Tensor], appearance: Tensor, depth: Tensor, camera: Camera) -> Tensor:
    """``[B * Q, K, ., H, W]``: three colours less the ``appearance``, and cues. ``depth`` is ``[B, Q, H, W]``."""
    pictures, decoded = chosen["picture"].flatten(0, 2), appearance.repeat_interleave(AT_ONCE, 0)
    size, shape = (pictures.shape[3], pictures.shape[2]), (len(pictures), -1, *depth.shape[2:])
    with torch.no_grad(), full_precision(depth):
        theirs, from_view = PinholeCamera(chosen["intrinsics"], *size), PoseTW(chosen["pose"])
        rays = camera.unproject(depth).flatten(2, 3)[:, :, None] @ from_view.R.mT
        points = rays + from_view.t[..., None, :]
        at = theirs.project(points)
        pixel, _, inside = find_pixels(at, theirs)
        distance, focal = at.depth.clamp_min(0.05), theirs.intrinsics[..., 0, :1].abs().clamp_min(1)
        coarser = distance / focal / (depth * pixel_angle(camera, depth)).flatten(2)[:, :, None]
        parallax = cosine_similarity(rays, points, -1).clamp(-1, 1).acos()
        inside, distance, coarser, parallax = (x.view(shape) for x in (inside, distance, coarser, parallax))

        position = torch.stack([at.column, at.row], -1)
        grid = ((2 * position + 1) / constant(size, position) - 1).clamp(-2, 2)
        smooth = grid_sample(pictures[:, :3], grid.view(len(pictures), *shape[2:], 2), "bicubic", "border", False)
        index = pixel.view(len(pictures), 1, -1).expand(-1, 4, -1)
        nearest, measured = pictures.flatten(2).gather(2, index).view(shape).split(3, 1)
        off_centre, has_depth = (4 * (position - position.round()).abs() - 1).mT.reshape(shape), measured > 0
        behind = (20 * (measured / distance - 1)).asinh() * has_depth
        cues = [behind, has_depth, off_centre, 2 * coarser.log().clamp(-2, 2), 2 * parallax, inside]
        same = inside & has_depth & (behind.abs() < 0.7)
        ours, stored = ((same * x).sum((2, 3), keepdim=True).clamp_min(0) + 3 for x in (decoded, smooth))
        heeded = same + 0.1 * inside
    spread = blur(torch.cat([heeded * (smooth - decoded), heeded], 1), _SPREAD)
    colours = [*(x * (ours / stored) - decoded for x in (smooth, nearest)), spread[:, :3] / (spread[:, 3:] + 0.2)]
    return torch.cat([*colours, *cues], 1).where(inside, 0).unflatten(0, (-1, AT_ONCE))
