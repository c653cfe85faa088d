"""Encode: frames become rows of the pending table, in the frame of the episode's first camera."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from vin.geometry import PinholeCamera, yaw_pose
from vin.geometry.solver import full_precision
from vin.memory.learned.chunk import carry, level
from vin.memory.records import Frames
from vin.memory.state import MemoryState
from vin.modules.encoder import FeatureEncoder
from vin.modules.flying_pixels import land_flying_pixels
from vin.modules.surface import estimate_surface, guess_missing
from vin.modules.surface_head import SurfaceHead
from vin.modules.table import Table


def find_home(frames: Frames, state: MemoryState) -> Tensor:
    """Odometry-from-home, ``[B, 4]``. The map starts at the first camera, wherever the odometry's origin is."""
    known, poses = state.contents.get("home"), frames.odom_from_camera
    if isinstance(known, Tensor) and (poses.shape[1] == 0 or state.frames_seen.all()):
        return known
    first = level(poses.take(frames.mask.byte().argmax(1, keepdim=True))[:, 0]).detach()
    return first if not isinstance(known, Tensor) else first.where((state.frames_seen == 0)[:, None], known)


def encode(
    encoder: FeatureEncoder, head: SurfaceHead | None, frames: Frames, home: Tensor, state: MemoryState
) -> Table:
    """The frames as rows of the pending table."""
    pending, dtype = state.contents.get("pending"), next(encoder.parameters()).dtype
    if frames.mask.shape[1] == 0:
        assert isinstance(pending, Table)
        return pending.map(lambda x: x[:, :0])
    if frames.appearance.shape[2] != encoder.channels:
        raise ValueError(f"appearance: got {frames.appearance.shape[2]} channels; this memory has {encoder.channels}")
    size = [max(sizes) for sizes in zip(frames.depth.shape[2:], frames.appearance.shape[3:], strict=True)]
    if isinstance(pending, Table) and list(pending["depth"].shape[2:]) != size:
        raise ValueError(f"depth: got a size of {size}; the state was made with {list(pending['depth'].shape[2:])}")
    depth = frames.depth.to(dtype)
    if depth.shape[2] > 1:  # before it is enlarged, since the steps that this leaves look like flying pixels
        depth = land_flying_pixels(depth, frames.depth_camera)
    depth = interpolate(depth, size, mode="nearest-exact")
    camera = frames.camera.resized(size[1], size[0]).to(dtype)
    with full_precision(depth):
        surface = estimate_surface(depth, camera)
        if frames.depth_confidence is not None:
            confidence = interpolate(frames.depth_confidence.detach().to(dtype), size, mode="nearest-exact")
            surface = surface._replace(noise=surface.noise / confidence.clamp(1e-3, 1).sqrt())
        if head is not None:
            surface = head(surface, frames.appearance.to(dtype), camera)
        if encoder.keep_input:
            surface = guess_missing(surface)
    features = encoder(frames.appearance.to(dtype), depth, surface.normal)
    odometry = carry(yaw_pose.invert(home.double()), frames.odom_from_camera.to(torch.float64)).tensor()
    odometry = odometry.where(frames.mask[..., None], 0).to(dtype)
    columns = {**surface._asdict(), "features": features}
    columns |= {"odometry": odometry, "pose": odometry, "scale": torch.zeros_like(odometry[..., 0])}
    if isinstance(camera, PinholeCamera):
        columns["intrinsics"] = camera.intrinsics
    return Table(columns, frames.mask)
