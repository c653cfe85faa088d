"""Training questions, drawn afresh for every batch and on its device."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vin.data.draws import Draws, upload
from vin.data.episode import Episode
from vin.data.visibility import resample, revisit_mask
from vin.modules.table import take_rows
from vin.training.revisit.settings import Source

_CANDIDATES = 3  # drawn for each question kept
_FLOOR = 0.1  # the weight of a candidate with no revisit pixel; one that is all revisit has 1 more
_FRAMES_COMPARED = 32  # the mask only weights the loss, so a sample of the walk serves


@dataclass(frozen=True, eq=False)
class Batch:
    """Walks, and what is asked about them."""

    source: str
    episode: Episode
    after: Tensor  # [B, Q]
    target: Tensor  # [B, Q], always later than ``after``
    revisit: Tensor  # [B, Q, H, W]

    @property
    def true_appearance(self) -> Tensor:
        return take_rows(self.episode.appearance, self.target)

    @property
    def true_depth(self) -> Tensor:
        return take_rows(self.episode.depth, self.target)

    def at_true_poses(self) -> Batch:
        return replace(self, episode=replace(self.episode, odom_from_camera=self.episode.world_from_camera))


def ask(name: str, episode: Episode, source: Source, draws: Draws) -> Batch:
    """Draw times and look-aheads, favouring those whose target shows a revisit. Padding must come last in a walk."""
    draws, like = draws.part("questions"), episode.world_from_camera.t
    count = source.questions * _CANDIDATES
    when, how_far, luck = upload(draws.uniform(0, 1, 3, count), like).unbind(1)
    last = torch.full_like(when, episode.length - 1) if episode.mask is None else episode.mask.sum(1, keepdim=True) - 1
    least, most = source.lookahead or (1, max(episode.length // 4, 1))
    lookahead = (least + how_far * (most - least + 1)).floor().minimum(last)
    first = (source.earliest * last).floor().minimum(last - lookahead)
    after = (first + when * (last - lookahead - first + 1)).floor().minimum(last - lookahead).long()
    target = after + lookahead.long()

    height, width = episode.appearance.shape[-2:]
    window = source.window or max(episode.length // 8, 1)
    stride = max(min(episode.length // _FRAMES_COMPARED, window // 2), 1)

    def revisits(after: Tensor, target: Tensor, side: int) -> Tensor:
        size = min(height, side), min(width, side if height > 1 else 2 * side)
        return revisit_mask(episode, after, target, window, stride, size)

    # The largest keys are a draw without replacement, in proportion to the weights.
    weight = _FLOOR + revisits(after, target, 3).float().mean((2, 3))
    kept = (luck.log() / weight).topk(source.questions).indices
    after, order = after.gather(1, kept).sort(dim=1, stable=True)
    target = target.gather(1, kept.gather(1, order))
    return Batch(name, episode, after, target, resample(revisits(after, target, 16), height, width))
