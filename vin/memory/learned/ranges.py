"""The blender chooses where each ray ends, among the decoder's range, the cells near it and the keyframes' ranges.

A splat shows the nearest surface. Among chair legs, and where poses disagree by a few centimetres, the nearest one is
often not the likeliest. A mean of ranges that disagree is no surface at all, so only those in one window are blended.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from vin.memory.learned.candidates import CUES, window, within
from vin.memory.records import View
from vin.modules.blender import Blender

_KINDS = 3  # the decoder, the cells and the keyframes
_RELATIONS = 16
_DECODED = 0.1  # its prior, beside at most 1 for the cells and 1 for the keyframes
_IMPOSSIBLE = -1e3  # a log-probability


class Ranges(NamedTuple):
    """Where rays may end, ``[..., K]``."""

    depth: Tensor
    probability: Tensor

    def likeliest(self) -> Tensor:
        """The mean of the window that holds the most probability, ``[...]``."""
        with torch.no_grad():
            together = within(apart(self.depth))
            best = (together @ self.probability[..., None]).argmax(-2, keepdim=True)
        weight = together.take_along_dim(best, -2)[..., 0, :] * self.probability
        return (weight * self.depth).sum(-1) / weight.sum(-1)

    def loss(self, truth: Tensor) -> Tensor:
        """The negative log of the probability near the ``truth`` ``[...]``, over the rays that have one."""
        known = truth.isfinite() & (truth > 0)
        truth = truth.where(known, 1.0)[..., None]
        error = (self.depth - truth) / window(truth)
        near = (self.probability * (0.7 * within(error) + 0.3 / (1 + (3 * error).square()))).sum(-1)
        return -((near + 0.02).log() * known).sum() / known.sum().clamp_min(1)


class RangeChooser(nn.Module):
    """Gives `Ranges` from inputs that all start with the axes ``[N, H, W]``, so it can learn on any stretch of rays."""


class RangeBlender(RangeChooser):
    """Has a `Blender` weigh each ray's candidates, and move each by up to a window."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.blender, self.margin = Blender(CUES + _RELATIONS, 5, 1, 1, widths), 4 * 2 ** len(widths)

    def blend(self, view: View, drawn: dict[str, Tensor], wraps: bool) -> View:
        """The decoder's ``view``, with the likeliest of its ranges and those of the ``cells`` and ``keyframes``."""
        assert view.depth is not None and view.coverage is not None
        inputs = [x.flatten(0, 1) for x in (view.depth, view.coverage, drawn["cells"], drawn["keyframes"])]
        margin, width = self.margin * wraps, view.depth.shape[-1]
        if wraps:
            inputs = [x[:, :, torch.arange(-margin, width + margin, device=x.device) % width] for x in inputs]
        return replace(view, depth=self._choose(*inputs)[..., margin : margin + width].view_as(view.depth))

    def _choose(self, depth: Tensor, coverage: Tensor, cells: Tensor, scans: Tensor) -> Tensor:
        decoded = pad(torch.stack([depth, torch.full_like(depth, _DECODED)], -1), (0, CUES))[..., None, :]
        found, sizes = torch.cat([decoded, cells, scans], -2), [1, cells.shape[3], scans.shape[3]]
        exists = found[..., 0] > 0
        ranges, prior = found[..., 0].where(exists, 1.0), found[..., 1] * exists
        log_prior = (prior + 1e-3).log().masked_fill(~exists, _IMPOSSIBLE)
        with torch.no_grad():
            relations, shared = _relate(ranges, prior, exists, sizes, coverage)
        return self(ranges, log_prior, torch.cat([found[..., 2:], relations], -1), shared).likeliest()

    def forward(self, ranges: Tensor, log_prior: Tensor, cues: Tensor, shared: Tensor) -> Ranges:
        """The first two are ``[N, H, W, K]``, and the others have channels last."""
        verdict = self.blender(cues.permute(0, 3, 4, 1, 2), shared.movedim(3, 1), log_prior.movedim(3, 1))
        shift = (verdict.each[:, :, 0] + verdict.overall).movedim(1, 3).tanh()
        moved = ranges * (shift * (window(ranges.detach()) / ranges.detach()).clamp_max(0.2)).exp()
        return Ranges(moved, verdict.weight.movedim(1, 3))


def apart(ranges: Tensor) -> Tensor:
    """By how many windows each of ``ranges`` ``[..., K]`` lies behind each other, ``[..., K, K]``."""
    return (ranges[..., :, None] - ranges[..., None, :]) / window(ranges)[..., :, None]


def _relate(ranges: Tensor, prior: Tensor, exists: Tensor, sizes: list[int], coverage: Tensor) -> tuple[Tensor, Tensor]:
    """Cues on what lies beside and before each candidate, on its ray and on the next ones; and cues on the ray."""
    kinds = torch.block_diag(*(ranges.new_ones(size, 1) for size in sizes))
    weights = torch.cat([kinds * prior[..., None], exists[..., None] / 4], -1)
    windows = apart(ranges)
    same, before = within(windows), (4 * windows - 4).sigmoid()
    support, offset, hidden = (x @ weights for x in (same, same * windows, before))
    offset = offset / (support + 0.02)
    agreed = ranges.take_along_dim((support[..., :_KINDS].sum(-1) * exists).argmax(-1, keepdim=True), -1)
    beside = pad(agreed[..., 0], (1, 1), "replicate").unfold(2, 3, 1)[..., None, :]
    steps = (ranges[..., None] - beside).div(window(ranges)[..., None]).asinh() / 2
    own = torch.stack([ranges.log() - 1, (prior + 1e-3).log() / 3 + 1], -1)
    sideways = steps[..., ::2].abs().amin(-1, keepdim=True)
    cues = [(4 * support).asinh(), 2 * offset[..., :_KINDS], (4 * hidden[..., 1:]).asinh()]
    cues += [steps[..., 1:2], sideways, steps[..., ::2].sum(-1, keepdim=True), own, kinds[:, :1].expand_as(sideways)]
    slopes = (20 * beside[..., 0, :].log().diff()).asinh().abs()
    shared = [agreed.log() - 1, coverage[..., None], slopes, support[..., :_KINDS].sum(-1).amax(-1, keepdim=True)]
    return torch.cat(cues, -1) * exists[..., None], torch.cat(shared, -1)
