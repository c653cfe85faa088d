"""A stored state is taken up again from an unknown pose, with an odometry that starts anew.

The state notes the number of the frame that will come next. That frame is put where the last one was, and is
committed alone, as a lost one. So it founds a new stretch of map, which a closure will join to the old.
"""

from dataclasses import replace

import torch
from torch import Tensor

from vin.geometry import PoseTW, rigid
from vin.memory.learned.belief import Belief
from vin.memory.learned.encode import home_matrix
from vin.memory.learned.state import Committed
from vin.memory.learned.track import Track
from vin.memory.records import Frames
from vin.memory.state import MemoryState
from vin.modules.table import Table, align


def resumed(state: MemoryState, items: Tensor) -> MemoryState:
    """``state``, in which the next frame of ``items`` ``[B]`` follows on from nothing."""
    contents = dict(state.contents)
    contents["resumed_at"] = state.frames_seen.where(items, resumed_at(state))
    contents.setdefault("origin", contents["home"])
    if isinstance(previous := contents.get("previous"), Tensor):
        contents["previous"] = previous * ~items[:, None]
    return replace(state, contents=contents)


def resumed_at(state: MemoryState) -> Tensor:
    """``[B]``: the number of the latest visit's first frame."""
    number = state.contents.get("resumed_at")
    return number if isinstance(number, Tensor) else torch.zeros_like(state.frames_seen)


def find_origin(frames: Frames, state: MemoryState, home: Tensor) -> Tensor:
    """Odometry-from-map ``[B, 12]``, such that a new visit's first frame has the last one's odometry."""
    if "origin" not in state.contents:
        return home
    origin, is_later = state.contents["origin"], resumed_at(state) > 0
    assert isinstance(origin, Tensor)
    origin, begins = origin.where(is_later[:, None], home), is_later & (resumed_at(state) == state.frames_seen)
    if frames.mask.shape[1] == 0 or not begins.any():
        return origin
    first = frames.odom_from_camera.take(frames.mask.byte().argmax(1, keepdim=True))[:, 0].tensor().detach()
    if frames.has_odometry:
        pending = state.contents["pending"]
        assert isinstance(pending, Table)
        last = Committed.of(state.contents).latest_odometry(pending)
        first = rigid.as_pose(home_matrix(first) @ rigid.invert(last.detach().matrix().double())).tensor()
    return first.to(origin).where(begins[:, None], origin)


def visit_contents(state: MemoryState, origin: Tensor) -> dict[str, Tensor]:
    """What a state keeps of all this: nothing, during the first visit."""
    return {"resumed_at": resumed_at(state), "origin": origin} if "origin" in state.contents else {}


def begun(track: Track, rows: Table, committed: Committed, visit: Tensor) -> Track:
    """``track``, but for items whose ``rows`` end in frame ``visit`` ``[B]``, a new visit's first, which is lost."""
    items, belief = (visit > 0) & (rows["frame"][:, -1] == visit) & rows.mask[:, -1], committed.belief
    carried = (committed.correction[:, None] @ PoseTW(rows["odometry"])).tensor()
    rows = rows.update(pose=carried, reported=carried, tracked=torch.zeros_like(rows["tracked"]))
    return track._replace(
        rows=rows.where(items, track.rows),
        smoothed=PoseTW(rows["pose"]).where(items[:, None], track.smoothed),
        lost=track.lost | items,
        belief=Belief(*(a.where(align(items, a), b) for a, b in zip(belief.decided(items), track.belief, strict=True))),
    )
