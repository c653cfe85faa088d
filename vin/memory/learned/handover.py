"""A memory that trusts its poses takes over a state from one that tracked them, as a rollout after real frames does."""

from dataclasses import replace

from vin.geometry import PoseTW, rigid
from vin.memory.learned.state import Committed
from vin.memory.learned.trial import as_read
from vin.modules.table import Table


def take_over(committed: Committed, pending: Table) -> tuple[Committed, Table]:
    """With the odometry restated so that it gives the pending frames' tracked poses, and goes on from the last."""
    committed, pending = as_read(committed, pending)
    committed = replace(committed, belief=committed.belief.decided(committed.belief.steps > 0))
    poses, odometry = (PoseTW(pending[name]).where(pending.mask) for name in ("pose", "odometry"))
    is_tracked = (((committed.correction[:, None] @ odometry).tensor() != poses.tensor()).any(2) & pending.mask).any(1)
    if not is_tracked.any():
        return committed, pending
    last = (pending.mask.sum(1, keepdim=True) - 1).clamp_min(0)
    found, given = (x.take(last)[:, 0].matrix().double() for x in (poses, odometry))
    correction = rigid.as_rigid(found @ rigid.invert(given)).to(poses.dtype).where(is_tracked, committed.correction)
    restated = pending.update(odometry=(correction.inverse()[:, None] @ poses).tensor())
    return replace(committed, correction=correction), restated.where(is_tracked, pending)
