"""A network that mends the surface found in noisy depth."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize, pad

from vin.geometry import Camera
from vin.modules.surface import Surface, noisiness, pixel_angle, ray_frame
from vin.modules.unet import UNet

_STEEPEST = 8.0  # standard deviations; a larger step in depth is an edge, whatever its size
_CLEAN = 0.02  # of a pixel's width; a frame with less noise is left as it is
_TYPICAL_CURVATURE = 4.0  # per metre


class SurfaceHead(nn.Module):
    """Corrects each pixel's depth, normal and curvature from the whole frame, as far as the depth is noisy.

    A few noisy pixels cannot tell a curvature, but an outline and a width can, given which shapes are usual.
    """

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.net = UNet(channels + 11, 4, widths)

    def forward(self, surface: Surface, appearance: Tensor, camera: Camera) -> Surface:
        """``appearance`` is ``[B, T, C, h, w]``, on any grid."""
        with torch.no_grad():
            known = surface.depth > 0
            depth = surface.depth.where(known, 1.0)
            pixel = depth * pixel_angle(camera, depth)
            roughness = surface.noise / pixel
            noisy = known & (roughness.where(known, torch.inf).amin((2, 3), keepdim=True) > _CLEAN)
            if not noisy.any():
                return surface
            axes = ray_frame(camera.unproject(depth))[..., :2, :]
            # One row shows no tilt up or down, and the least made-up one would let the tracker leave its plane.
            axes[..., 1, :] *= camera.height > 1
            if appearance.shape[2] and appearance.shape[3:] != depth.shape[2:]:
                appearance = interpolate(appearance, (appearance.shape[2], *depth.shape[2:]), mode="nearest-exact")
            appearance = appearance.reshape(*appearance.shape[:3], *depth.shape[2:])
            step, change = _steps(surface.depth), _steps(appearance).square().sum(3).sqrt()
            cues = torch.stack([known, depth.log() - 1, roughness.clamp(_CLEAN, 4).log() / 2])
            tilt = (axes * surface.normal[..., None, :]).sum(-1).movedim(-1, 0)
            slopes = (step / surface.noise).clamp(-_STEEPEST, _STEEPEST) / 3, (step / pixel).asinh() / 2
            inputs = torch.cat([torch.cat([cues, tilt, *slopes, change]).movedim(0, 2), appearance], 2)
        output = self.net(inputs.flatten(0, 1)).to(depth.dtype).movedim(1, -1).unflatten(0, depth.shape[:2])
        shift, turn, bend = (output * (noisiness(surface.noise, pixel) * noisy)[..., None]).split([1, 2, 1], -1)
        mended = surface.depth * (4 * (shift[..., 0] / 2).tanh() * surface.noise / depth).exp()
        normal = normalize(surface.normal + (turn[..., None] * axes).sum(-2), dim=-1)
        return Surface(mended, surface.noise, normal, surface.curvature.add(bend[..., 0], alpha=_TYPICAL_CURVATURE))


def _steps(image: Tensor) -> Tensor:
    """Each pixel less the one on its left, and less the one above, on a new first axis; 0 where there is none."""
    return torch.stack([pad(image.diff(dim=-1), (1, 0)), pad(image.diff(dim=-2), (0, 0, 1, 0))])


def surface_loss(found: Surface, truth: Surface, camera: Camera) -> dict[str, Tensor]:
    """How far the surface ``found`` in noisy depth is from that in the true depth."""
    known = (found.depth > 0) & (truth.depth > 0)
    ray = normalize(camera.unproject(torch.ones_like(truth.depth)), dim=-1)
    facing = (ray * truth.normal).sum(-1).abs().clamp_min(0.3)
    pixel = truth.depth.where(known, 1.0) * pixel_angle(camera, truth.depth)
    squared = {
        "depth": (5 * facing * (found.depth - truth.depth) / pixel).square(),
        "normal": (5 * (found.normal - truth.normal)).square().sum(-1),
        "curvature": (found.curvature - truth.curvature).square(),
    }
    weight = known / known.sum().clamp_min(1)
    return {name: (weight * (x + 0.01).sqrt()).sum() for name, x in squared.items()}
