"""The plane that each pixel of a depth image lies in."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.geometry import PinholeCamera


def planes(inverse_depth: Tensor, cameras: PinholeCamera) -> Tensor:
    """Of images ``[N, K, h, w]``, the vectors ``[N, K, 3, h, w]`` whose product with a point of the plane is 1."""
    padded = pad(inverse_depth, (1, 1, 1, 1), value=-1e3)
    # Inverse depth is linear on a plane. Of a pixel's two slopes, the gentler one does not cross an outline.
    across, down = padded[..., 1:-1, :].diff(dim=3), padded[..., 1:-1].diff(dim=2)
    across, down = (
        a.where(a.abs() < b.abs(), b)
        for a, b in ((across[..., 1:], across[..., :-1]), (down[:, :, 1:], down[:, :, :-1]))
    )
    k = cameras.intrinsics[..., None, None]
    column, row = (torch.arange(n, dtype=k.dtype, device=k.device) for n in (cameras.width, cameras.height))
    ahead = inverse_depth - across * (column - k[:, :, 0, 2]) - down * (row[:, None] - k[:, :, 1, 2])
    return torch.stack([across * k[:, :, 0, 0], down * k[:, :, 1, 1], ahead], 2)
