"""The frames that a memory keeps as they were given. Cells average detail away; these hold it.

=============  ===============  =========================================================================
owner          ``[]``           the row of its place
pose           ``[12]``         place-from-camera, so that a closure moves it with its place
odometry       ``[12]``         where the odometry put it
frame          ``[]``           its number in the episode
intrinsics     ``[3, 3]``       of a pinhole camera, on the grid of the pending frames' depth
thumbnail      ``[., h, w]``    see `change`
stale          ``[h, w]``       the evidence that the world has changed there since
picture        ``[C, H, W]``    the appearance
picture_depth  ``[H', W']``     0 for none
confidence     ``[H', W']``     in that depth, where the memory found it itself
swept          ``[., .]``       or, where it was given, the depth found in its holes; 0 for none
grey           ``[H', W']``     the brightness, where colour came beside another appearance
=============  ===============  =========================================================================

The last five are large, so they lie in pages of a few rows, and a commit copies only the pages that it writes to.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vin.geometry import Camera, PinholeCamera, PoseTW
from vin.memory.learned.atlas import Atlas
from vin.memory.learned.grids import Size, resize_depth, size_of
from vin.memory.state import Contents
from vin.modules.table import Table, align, take_rows

PAGE = 8  # rows
PAGED = ("picture", "picture_depth", "confidence", "swept", "grey")
_LISTED = ("odometry", "frame", "intrinsics", "thumbnail")


@dataclass(frozen=True, eq=False)
class Keyframes:
    """``table`` has the small columns, and row ``i`` of the large ones is in page ``i // PAGE``."""

    table: Table
    pages: tuple[Mapping[str, Tensor], ...]

    @classmethod
    def from_frames(cls, frames: Table, owner: Tensor, pose: PoseTW) -> Keyframes:
        """Rows of the pending table as keyframes, all in one page."""
        columns = {name: frames[name] for name in _LISTED if name in frames.columns}
        columns |= {"owner": owner[:, None].expand_as(frames.mask), "pose": pose.tensor()}
        columns["stale"] = torch.zeros_like(frames["thumbnail"][:, :, 0])
        page = {name: frames[name] for name in PAGED if name in frames.columns}
        return cls(Table(columns, frames.mask), (page,))

    @classmethod
    def empty(cls, frames: Table) -> Keyframes:
        """For frames like these rows of the pending table."""
        blank = frames.map(lambda x: x.new_zeros(len(x), PAGE, *x.shape[2:]))
        return cls.from_frames(blank, blank["frame"][:, 0], PoseTW(blank["pose"]))

    @classmethod
    def of(cls, contents: Contents) -> Keyframes:
        table = contents["keyframes"]
        assert isinstance(table, Table)
        pages = (contents[f"keyframes/{page}"] for page in range(table.rows // PAGE))
        return cls(table, tuple(page.columns for page in pages if isinstance(page, Table)))

    def contents(self) -> Contents:
        pages = zip(self.pages, self.table.mask.split(PAGE, 1), strict=True)
        paged = {f"keyframes/{number}": Table(dict(page), mask) for number, (page, mask) in enumerate(pages)}
        return {"keyframes": self.table, **paged}

    def size(self, column: str) -> Size:
        return size_of(self.pages[0][column])

    def followed_by(self, frames: Keyframes) -> Keyframes:
        """With one more page, of any length, for reading only."""
        return replace(self, table=self.table.append(frames.table), pages=(*self.pages, *frames.pages))

    def take(self, index: Tensor, *paged: str) -> Table:
        """The rows at ``index`` ``[B, ...]``, with the ``paged`` columns; by default with all of them."""
        spots = [(item, row) for item, listed in enumerate(index.flatten(1).tolist()) for row in listed]
        taken = self.table.take(index)
        for name in paged or self.pages[0]:
            taken.columns[name] = self.images(name, spots).unflatten(0, index.shape)
        return taken

    def images(self, name: str, spots: Sequence[tuple[int, int]]) -> Tensor:
        """A paged column at each of ``spots``: an item and a row."""
        paged = ((item, min(row // PAGE, len(self.pages) - 1), row) for item, row in spots)
        return torch.stack([self.pages[page][name][item, row - page * PAGE] for item, page, row in paged])

    def put(self, index: Tensor, rows: Table) -> Keyframes:
        """With the existing ``rows`` written at ``index`` ``[B, M]``. Columns that they lack stay as they are."""
        touched = {row // PAGE for row in index[rows.mask].tolist()}
        if not touched:
            return self
        missing = max(max(touched) + 1 - len(self.pages), 0)
        pages = [*self.pages, *[{name: torch.zeros_like(x) for name, x in self.pages[0].items()}] * missing]
        table = self.table.pad(len(pages) * PAGE)
        hits = (index[:, None] == torch.arange(table.rows, device=index.device)[:, None]) & rows.mask[:, None]
        written, source = hits.any(2), hits.byte().argmax(2)

        def overwritten(columns: Mapping[str, Tensor], part: slice) -> dict[str, Tensor]:
            new = {name: take_rows(rows[name], source[:, part]) for name in columns.keys() & rows.columns.keys()}
            return {**columns, **{name: x.where(align(written[:, part], x), columns[name]) for name, x in new.items()}}

        for page in touched:
            pages[page] = overwritten(pages[page], slice(page * PAGE, (page + 1) * PAGE))
        table = Table(overwritten(table.columns, slice(None)), table.mask | written)
        return replace(self, table=table, pages=tuple(pages))


def map_from_keyframes(keyframes: Table, atlas: Atlas) -> PoseTW:
    return (atlas.map_from_place(keyframes["owner"]) @ PoseTW(keyframes["pose"])).where(keyframes.mask)


def depth_of(rows: Table) -> tuple[Tensor, Tensor | None]:
    """All the depth that keyframes have, and its confidence unless all of it was given."""
    depth = rows["picture_depth"]
    if "swept" not in rows.columns:
        return depth, rows.columns.get("confidence")
    return depth.where(depth > 0, resize_depth(rows["swept"], size_of(depth))), depth.detach().sign()


def cameras_of(rows: Table, camera: Camera, size: Size) -> Camera:
    """The cameras of keyframes or pending frames on a grid of ``size``, given any ``camera`` on their depth's grid."""
    if isinstance(camera, PinholeCamera):
        camera = replace(camera, intrinsics=rows["intrinsics"]).where(rows.mask)
    return camera.resized(size[1], size[0])
