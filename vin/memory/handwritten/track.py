"""The rival that needs no odometry: direct RGB-D tracking against keyframes, with no loop closure."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample, interpolate, max_pool2d, pad

from vin.geometry import PinholeCamera, PoseTW, rigid
from vin.memory.handwritten.base import table
from vin.memory.handwritten.image_based import picture_camera
from vin.memory.handwritten.warp import WarpMemory
from vin.memory.records import Frames
from vin.memory.state import Contents
from vin.modules.table import Table

_SIDE, _POINTS = 128, 1500  # the most pixels a side, and the most points of a level, that are tracked
_SAME_PLACE, _NEW_PLACE = 0.35, 0.25  # metres plus radians
_LEAST_FIT = 0.25


class _Level(NamedTuple):
    images: Tensor  # [1, 7, H, W]: detail and depth, their slopes across and down, and where depth is sound
    camera: PinholeCamera
    points: Tensor  # [N, 3]
    detail: Tensor  # [N]


def _pyramid(images: Tensor, intrinsics: Tensor) -> list[_Level]:
    """Four levels of brightness and depth ``[2, H, W]``, finest first."""
    (height, width), levels = images.shape[1:], []
    stacked = torch.cat([images, images[1:] > 0])[:, None]
    for halvings in range(4):
        shrink = min(2**halvings * -(-max(height, width) // _SIDE), max(min(height, width) // 2, 1))
        grey, total, share = avg_pool2d(stacked, shrink).split(1)
        whole = PinholeCamera(intrinsics, shrink * grey.shape[3], shrink * grey.shape[2])
        camera, z = whole.resized(grey.shape[3], grey.shape[2]), total / share.clamp_min(1e-6) * (share > 0.6)
        detail = grey - avg_pool2d(grey, 9, 1, 4, count_include_pad=False)  # blind to exposure
        both = torch.cat([detail, z], 1)
        down, across = torch.gradient(both, dim=(2, 3))
        sound = -max_pool2d(-(z > 0).to(z.dtype), 3, 1, 1)
        used = (z.flatten() > 0).nonzero()[:, 0]
        used = used[:: max(len(used) // _POINTS, 1)]
        points = camera.unproject(z[0, 0]).flatten(0, 1)[used]
        levels.append(_Level(torch.cat([both, across, down, sound], 1), camera, points, detail.flatten()[used]))
    return levels


def _align(frame: _Level, other: _Level, other_from_frame: Tensor, rounds: int) -> tuple[Tensor, Tensor]:
    """Refine each start ``[S, 4, 4]`` by robust Gauss-Newton on detail and depth; also how well each then fits."""
    camera, damping = other.camera, 300 * torch.eye(6).to(other_from_frame)
    focal, size = camera.intrinsics.diagonal(), damping.new_tensor([camera.width, camera.height])
    for _ in range(rounds):
        points = frame.points @ other_from_frame[:, :3, :3].mT + other_from_frame[:, None, :3, 3]
        z = points[..., 2].clamp_min(0.05)
        grid = (2 * (points @ camera.intrinsics.T)[..., :2] / z[..., None] + 1) / size - 1
        seen = grid_sample(other.images, grid[None], align_corners=False)[0]
        across, down = seen[2:4] * focal[0] / z, seen[4:6] * focal[1] / z
        along = -(across * points[..., 0] + down * points[..., 1]) / z - z.new_tensor([0, 1])[:, None, None]
        slope = torch.stack([across, down, along], -1)
        depth_noise = 0.01 * z * (_SIDE / max(camera.width, camera.height)) ** 0.5 + (seen[3].abs() + seen[5].abs()) / 2
        noise = torch.stack([torch.full_like(z, 0.02), depth_noise])
        residual = torch.cat(list((seen[:2] - torch.stack([frame.detail.expand_as(z), z])) / noise), 1)
        jacobian = torch.cat([torch.linalg.cross(points[None], slope), slope], -1) / noise[..., None]
        jacobian, inside = torch.cat(list(jacobian), 1), grid.abs().amax(-1) < 0.97
        usable = torch.cat([inside, inside & (seen[6] > 0.99)], 1)
        weight = usable / (1 + (residual / 1.5).square())
        weighted = (jacobian * weight[..., None]).mT
        step = torch.linalg.solve(weighted @ jacobian + damping, weighted @ residual[..., None])[..., 0]
        other_from_frame = rigid.to_matrix(-1.3 * step) @ other_from_frame
    return other_from_frame, weight.sum(1) / (usable.sum(1) + 0.4 * usable.shape[1]).clamp_min(1)


def _motion(frame: list[_Level], before: list[_Level], last: Tensor) -> Tensor:
    """Before-from-frame ``[4, 4]``, given the ``last`` such motion."""
    # A hand turns faster than a descent can follow, so the coarsest level starts from a grid of turns.
    turns = rigid.to_matrix(pad(torch.cartesian_prod(*[torch.linspace(-0.3, 0.3, 5)] * 2), (0, 4)).to(last))
    found, fit = _align(frame[3], before[3], torch.cat([last[None], turns]), 5)
    best = fit.argsort(descending=True, stable=True)[:3]
    found, fit = _align(frame[2], before[2], torch.cat([found[best], last[None]]), 5)
    return _align(frame[1], before[1], found[fit.argmax()][None], 5)[0][0]


def _place(frame: list[_Level], guess: Tensor, keyframes: dict[str, Tensor]) -> tuple[Tensor, bool]:
    """The pose ``[4, 4]`` refined against a keyframe, and whether the frame should become one."""
    poses = keyframes["pose"]
    apart = (poses[:, :3, 3] - guess[:3, 3]).norm(dim=1) + (poses[:, :3, 2] @ guess[:3, 2]).clamp(-1, 1).acos()
    anchor = int(apart.where(apart >= _SAME_PLACE, 0).argmin())  # the oldest nearby, which has drifted least
    other = _pyramid(keyframes["images"][anchor], keyframes["intrinsics"][anchor])
    found = (poses[anchor].inverse() @ guess)[None]
    for level in (2, 1, 0):
        found, fit = _align(frame[level], other[level], found, 4)
    pose = poses[anchor] @ found[0] if fit > _LEAST_FIT else guess
    left, _, right = torch.linalg.svd(pose[:3, :3])  # or rounding would build up in the rotation
    return rigid.homogeneous(left @ right, pose[:3, 3]), bool(apart.min() > _NEW_PLACE or fit <= _LEAST_FIT)


class TrackMemory(WarpMemory):
    """`WarpMemory` at poses that it finds itself, in the first camera's frame. It ignores any odometry."""

    needs_odometry = False

    def correct(self, contents: Contents, frames: Frames) -> tuple[Contents, PoseTW]:
        like, size = frames.odom_from_camera.t, frames.depth.shape[2:]
        camera, picture = picture_camera(frames), frames.appearance if frames.colour is None else frames.colour
        grey = interpolate(picture.mean(2).to(like), size, mode="bilinear", antialias=True)
        eye = torch.eye(4).to(like).expand(*frames.mask.shape, 4, 4)
        columns = {
            "images": torch.stack([grey, frames.depth.to(like)], 2),
            "intrinsics": camera.resized(size[1], size[0]).intrinsics.to(like),
            "pose": eye.clone(),
            "motion": eye.clone(),
        }
        # A row stays while it is a keyframe or the latest frame.
        rows = Table(columns | {"is_keyframe": torch.zeros_like(frames.mask)}, frames.mask.clone())
        rows = table(contents, "tracker").append(rows) if "tracker" in contents else rows
        first_new = rows.rows - frames.mask.shape[1]
        for item, mask in enumerate(rows.mask):
            own, previous = {name: column[item] for name, column in rows.columns.items()}, None
            for row in mask.nonzero()[:, 0].tolist():
                if previous is None:
                    own["is_keyframe"][row] = True
                elif row >= first_new:
                    before, frame = (_pyramid(own["images"][i], own["intrinsics"][i]) for i in (previous, row))
                    own["motion"][row] = motion = _motion(frame, before, own["motion"][previous])
                    keyframes = {name: column[own["is_keyframe"]] for name, column in own.items()}
                    own["pose"][row], own["is_keyframe"][row] = _place(frame, own["pose"][previous] @ motion, keyframes)
                    mask[previous] = own["is_keyframe"][previous]
                previous = row
        return {**contents, "tracker": rows.compact()}, PoseTW.from_matrix(rows["pose"][:, first_new:])
