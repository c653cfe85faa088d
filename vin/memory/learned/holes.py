"""Large holes in given depth, such as all that lies beyond a sensor's range, are swept coarsely at a commit."""

import torch
from torch import Tensor

from vin.geometry import Camera, PoseTW
from vin.memory.learned.grids import size_of
from vin.memory.learned.pool import Effort, Pool
from vin.memory.learned.scale import USUAL_DEPTH
from vin.memory.learned.state import Committed
from vin.modules.filters import resize
from vin.modules.stereo import Estimate
from vin.modules.stereo.fusion import FARTHEST
from vin.modules.surface import guess_noise
from vin.modules.table import Table

_EFFORT = Effort(pixels=24 * 32, planes=24, sources=3)
_LARGE = 0.1  # of a picture
_EVERY = 4  # frames, counted back from the one that is committed
_CONVINCING = 0.12  # the evidence from which the sweep wholly replaces the guess from the surroundings


def sweep_holes(committed: Committed, rows: Table, poses: PoseTW, camera: Camera, measured_at: int) -> Table:
    """``rows`` with better guesses, or ``rows`` itself if none has large holes.

    What is found stays a guess, which hides nothing that was measured and has no say in tracking. The frames in between
    those swept leave their holes to them.
    """
    missing = rows["features"][..., measured_at] == 0
    holed = rows.mask & (missing.float().mean((2, 3)) > _LARGE)
    before_last = torch.arange(rows.rows - 1, -1, -1, device=holed.device)
    due = holed & (before_last % _EVERY == 0)
    item, slot = due.nonzero().unbind(1)
    if not len(item):
        return rows
    pool, found = Pool.of(committed, rows, poses, camera, _EFFORT), rows["depth"].new_zeros(2, *rows["depth"].shape)
    found[:, item, slot] = _swept(pool, item, slot, rows["picture_depth"][item, slot], rows["depth"][item, slot])
    guess, convincing = found
    rows = rows.update(swept=convincing * missing) if "swept" in rows.columns else rows
    replaced = missing & (holed & due.any(1, keepdim=True))[..., None, None]
    return rows.update(
        depth=guess.where(replaced, rows["depth"]), noise=guess_noise(guess).where(replaced, rows["noise"])
    )


@torch.no_grad()
def _swept(pool: Pool, item: Tensor, slot: Tensor, given: Tensor, guess: Tensor) -> Tensor:
    """``[2, M, ., .]``: a better ``guess``, which continues the ``given`` depth, and what is convincing of it."""
    weighted, share = resize(torch.stack([given.sign() / given.where(given > 0, 1), given.sign()]), pool.size)
    typical = (weighted.mean((1, 2)) + 0.01 / USUAL_DEPTH) / (share.mean((1, 2)) + 0.01)
    found = pool.sweep(item, pool.kept + slot, typical, known=Estimate(weighted / share.clamp_min(1e-6), share))
    inverse_depth, evidence = resize(torch.stack(found), size_of(guess))
    inverse_depth = inverse_depth.maximum(typical[:, None, None] / FARTHEST)
    blended = 1 / (1 / guess).lerp(inverse_depth, (evidence / _CONVINCING).clamp_max(1))
    convincing = (evidence > _CONVINCING) / inverse_depth
    return torch.stack([blended.where(guess > 0, convincing), convincing])
