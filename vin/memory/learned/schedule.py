"""Lays a call's frames out in chunks, so that commits fall on the same frames however the calls are split."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.modules.table import Table


class Schedule:
    """An episode's first frame is committed alone. Later a frame is committed, with those pending before it, when
    it is the ``length``-th since the last commit or lies more than ``motion`` (metres plus radians) from it.

    Items may be out of step, so each chunk is padded on the left. A moment is a chunk and a time in it: 0 before
    its first slot, and ``s + 1`` after slot ``s``. The moment after a commit is time 0 of the next chunk.

    Args:
        anchor: ``[B, 12]``, the odometry's pose at the last commit.
        started: ``[B]``, whether there was one.
        resumed_at: ``[B]``, the number of a frame that begins a new visit. It too is committed alone.
        ramp: Commit frames 1, 2, 4 and so on too, until they are ``length`` apart.
    """

    def __init__(
        self,
        pending: Table,
        arriving: Table,
        anchor: Tensor,
        started: Tensor,
        length: int,
        motion: float,
        resumed_at: Tensor,
        ramp: bool = False,
    ) -> None:
        self._frames = frames = pending.append(arriving)
        exists, device = frames.mask.cpu().numpy(), anchor.device
        path = frames["odometry"].detach().cpu().numpy()
        lengths = np.minimum(length, frames["frame"].cpu().numpy() / 2) if ramp else np.full(exists.shape, length)
        ahead = (resumed_at[:, None] - frames["frame"]).cpu().numpy()
        lengths = np.where((ahead == 0) | (ahead == 1) & arriving.mask.any(1, keepdim=True).cpu().numpy(), 0, lengths)
        commits = _find_commits(path, exists, anchor.detach().cpu().numpy(), started.cpu().numpy(), lengths, motion)
        chunk = commits.cumsum(1) - commits
        self.chunks = int(commits.sum(1).max()) + 1
        item, row = exists.nonzero()
        counts = np.zeros((len(exists), self.chunks), dtype=np.int64)
        np.add.at(counts, (item, chunk[item, row]), 1)
        self._widths = counts.max(0)
        slot = exists.cumsum(1) - 1 - np.take_along_axis(counts.cumsum(1) - self._widths, chunk, 1)
        rows = np.full((*counts.shape, self._widths.max()), -1)
        rows[item, chunk[item, row], slot[item, row]] = row
        self._rows = torch.from_numpy(rows).to(device)

        # A masked frame leaves the moment as it was; moments only ever advance.
        self._starts = np.r_[0, (self._widths + 1).cumsum()]
        moments = np.where(commits, self._starts[chunk + 1], self._starts[chunk] + slot + 1) * exists
        moments = pad(torch.from_numpy(moments), (1, 0)).cummax(1).values[:, pending.rows :]
        self.moments = moments.to(device)  # [B, 1 + T]: before the call, and after each frame, counted across chunks
        self.last_chunk = torch.from_numpy(commits.sum(1)).to(device)  # the one that stays pending
        self.last_chunks = set(commits.sum(1).tolist())

    def locate(self, moments: Tensor) -> tuple[Tensor, Tensor]:
        """The chunks and times of ``moments``."""
        starts = torch.from_numpy(self._starts).to(moments.device)
        chunk = torch.searchsorted(starts, moments.contiguous(), right=True) - 1
        return chunk, moments - starts[chunk]

    def chunk(self, index: int) -> Table:
        rows = self._rows[:, index, : self._widths[index]]
        return Table(self._frames.take(rows.clamp_min(0)).columns, rows >= 0)


def _find_commits(
    path: np.ndarray, exists: np.ndarray, anchor: np.ndarray, started: np.ndarray, lengths: np.ndarray, motion: float
) -> np.ndarray:
    commits, waiting = np.zeros_like(exists), np.where(started, 0, lengths.max())
    for row in range(exists.shape[1]):
        chord, shift = np.sqrt(np.add.reduceat(np.square(path[:, row] - anchor), [0, 9], 1)).T
        moved = 2 * np.arcsin(np.minimum(chord / 8**0.5, 1)) + shift
        waiting = waiting + exists[:, row]
        commits[:, row] = due = exists[:, row] & ((waiting >= lengths[:, row]) | (moved > motion))
        anchor, waiting = np.where(due[:, None], path[:, row], anchor), waiting * ~due
    return commits
