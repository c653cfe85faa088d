"""While the odometry is on trial the map follows the frames (see `drift`). This puts it back on the odometry."""

from dataclasses import replace

import torch
from torch import Tensor

from vin.geometry import PoseTW
from vin.memory.learned.keyframes import map_from_keyframes
from vin.memory.learned.state import Committed
from vin.modules.cells import move
from vin.modules.table import Table


def on_the_odometry(committed: Committed, items: Tensor) -> Committed:
    """With the correction of ``items`` ``[B]`` undone, and their keyframes just where the odometry put them."""
    places, table = committed.atlas.places, committed.keyframes.table
    # Cells go with the last keyframe of their place.
    row = torch.arange(table.rows, device=items.device).where(table.mask, -1)
    last = row.new_full(places.mask.shape, -1).scatter_reduce(1, table["owner"], row, "amax")
    undone = (PoseTW(table["odometry"]) @ map_from_keyframes(table, committed.atlas).inverse()).take(last.clamp_min(0))
    motions = undone.where(last >= 0, committed.correction.inverse()[:, None]).where(items[:, None])
    atlas = replace(committed.atlas, places=places.update(anchor=(motions @ PoseTW(places["anchor"])).tensor()))
    given = atlas.map_from_place(table["owner"]).inverse() @ PoseTW(table["odometry"])
    table = table.update(pose=given.where(items[:, None], PoseTW(table["pose"])).tensor())
    return replace(
        committed,
        cells=move(committed.cells, motions),
        atlas=atlas.at_rest(items),
        pose=committed.odometry.where(items, committed.pose),
        correction=committed.correction.where(~items),
        keyframes=replace(committed.keyframes, table=table),
    )


def as_read(committed: Committed, rows: Table) -> tuple[Committed, Table]:
    """The map and its pending ``rows`` as users get them: on the odometry, until that is found to drift."""
    belief = committed.belief
    items = belief.is_on_trial() & (belief.steps > 0)
    if not items.any():
        return committed, rows
    return on_the_odometry(committed, items), rows.update(
        pose=rows["odometry"].where(items[:, None, None], rows["pose"])
    )
