"""Semi-global matching, which carries depth from where there is texture to where there is none."""

import torch
from torch import Tensor

STEP = 0.15  # the cost of moving by one plane between neighbouring pixels
_JUMP, _EDGE = 1.5, 0.015  # the cost of moving further, and the contrast that halves it


def aggregate(cost: Tensor, guide: Tensor) -> Tensor:
    """The mean cost of the best paths from four sides, ``[M, D, H, W]``, given pictures ``guide`` ``[M, C, H, W]``."""
    down = _scan(cost.permute(2, 1, 0, 3), guide.diff(dim=2).abs().mean(1).permute(1, 0, 2))
    across = _scan(cost.permute(3, 1, 0, 2), guide.diff(dim=3).abs().mean(1).permute(2, 0, 1))
    return torch.add(down.permute(2, 1, 0, 3), across.permute(2, 1, 3, 0), out=torch.empty_like(cost)).div_(4)


def _scan(cost: Tensor, contrast: Tensor) -> Tensor:
    """Along the first axis of ``cost`` ``[L, D, M, N]``, both ways at once."""
    paths = cost.new_empty(*cost.shape[:2], 2, *cost.shape[2:])
    paths[:, :, 0] = cost
    paths[:, :, 1] = paths[:, :, 0].flip(0)
    jumps = STEP + _JUMP / (1 + torch.stack([contrast, contrast.flip(0)], 1) / _EDGE)
    lines = paths.flatten(2).unbind()
    # Between two rows of infinity, a plane's neighbours are plain views.
    padded = lines[0].new_full((len(lines[0]) + 2, lines[0].shape[1]), torch.inf)
    nearer, same, farther = padded[2:], padded[1:-1], padded[:-2]
    for before, line, jump in zip(lines, lines[1:], jumps.flatten(1), strict=False):
        torch.sub(before, before.amin(0), out=same)
        line.add_(nearer.minimum(farther).add_(STEP).clamp_max_(same).clamp_max_(jump))
    return paths[:, :, 0] + paths[:, :, 1].flip(0)
