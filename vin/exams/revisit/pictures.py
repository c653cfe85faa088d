"""The revisit exam on RGB-D, or on a user's latents with depth."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from vin.data import Episode
from vin.data.recordings import Recording
from vin.data.visibility import NEVER, resample, search_last_seen
from vin.errors import InputError
from vin.exams.revisit.task import EXAMPLES, Marks, NothingToAsk, Task
from vin.exams.revisit.walks import Walks
from vin.memory import View

_EVERY = 4  # frames between questions
_ABSENCE_BINS = 6  # after the one for the window
_RANKED_PIXELS = 100_000  # sampled from each world for the rank correlations
_COVERAGE_BLURS = (1.0, 2.0, 4.0)  # pixels; the best of them is reported
_KEYFRAMES_READ = 32  # on validation rooms and mazes, 1 to 2 dB better than the yard's 6
_SSIM_SIDE = 11
_LEAST_ERROR = 1e-10  # so that a perfect answer has a finite score


def _psnr(squared_error: Tensor, pixels: Tensor) -> Tensor:
    return -10 * (squared_error / pixels).clamp_min(_LEAST_ERROR).log10()


def against_absence(by_absence: Tensor) -> dict[str, list[float]]:
    """The mark ``by_absence`` pooled over the worlds: the pixels, mean absence and PSNR of each length of absence."""
    pixels, error, absence = by_absence.sum(0)
    pooled = {"pixels_by_absence": pixels, "absence": absence / pixels, "psnr_by_absence": _psnr(error, pixels)}
    return {name: values.tolist() for name, values in pooled.items()}


def _ssim(answer: Tensor, true: Tensor) -> Tensor:
    from torchmetrics.functional.image import structural_similarity_index_measure  # slow to import

    ssim = structural_similarity_index_measure(answer, true.to(answer), data_range=1.0, reduction="none")
    assert isinstance(ssim, Tensor)
    return ssim.view(-1)


def _spearman(first: Tensor, second: Tensor) -> Tensor:
    """Rank correlations along the last axis, which broadcast; NaN where either is constant."""
    from scipy.stats import rankdata  # slow to import

    a, b = (torch.from_numpy(rankdata(x.cpu().numpy(), axis=-1)) for x in (first, second))
    a, b = a - a.mean(-1, keepdim=True), b - b.mean(-1, keepdim=True)
    return (a * b).sum(-1) / (a.norm(dim=-1) * b.norm(dim=-1))


class PictureTask(Task):
    """A question every fourth frame once the window is full, marked by `psnr_revisit` with a peak of 1.

    Args:
        lookahead: Frames; by default a tenth of the walk.
        window: A revisit pixel was seen, but not in this many latest frames; by default an eighth of the walk.
        device: Where the marking is done; by default where ``source`` is.
    """

    measure = "psnr_revisit"

    def __init__(
        self,
        source: Episode | Recording,
        lookahead: int | None = None,
        window: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self.walks = Walks(source, device)
        length = self.walks.length
        self.lookahead = max(length // 10, 1) if lookahead is None else lookahead
        window = max(length // 8, 1) if window is None else window
        if min(self.lookahead, window) < 1:
            raise InputError(f"--lookahead and --window: got {self.lookahead} and {window}; each needs at least 1")
        after = range(window, length - self.lookahead, _EVERY)
        if not after:
            raise NothingToAsk(
                f"{self.walks.name}: it is too short, with {length} frames; a window of {window} and a look-ahead of "
                f"{self.lookahead} need {window + self.lookahead + 1}, so lower --window or --lookahead"
            )
        super().__init__(self.walks.world_from_camera, after, [time + self.lookahead for time in after], window)
        self.tuning: dict[str, dict[str, Any]] = {}  # settings that suit these walks better, by hand-written memory
        later = torch.linspace(window, max(after[-1], window) + 1, _ABSENCE_BINS + 1)[:-1]
        self._edges = later.ceil().int().to(self.walks.device)

    def clip(self, start: int, stop: int) -> Episode:
        return self.walks.clip(start, stop)

    def rival_settings(self, name: str) -> dict[str, Any]:
        general = {"nearest": _KEYFRAMES_READ} if name == "keyframes" else super().rival_settings(name)
        return general | self.tuning.get(name, {})

    @cached_property
    def absence(self) -> Tensor:
        """Frames since each target pixel's surface was last seen, ``[B, Q, H, W]``; `NEVER` if it was not."""
        walks = self.walks.geometry()
        shape = self.worlds, len(self.after), *walks.appearance.shape[-2:]
        absence = torch.empty(shape, dtype=torch.int32, device=walks.depth.device)
        for world in range(self.worlds):
            walk = walks[world : world + 1]
            for question, (after, target) in enumerate(zip(self.after, self.target, strict=True)):
                seen_at = search_last_seen(walk, after, target)
                absence[world, question] = (after - seen_at).where(seen_at != NEVER, NEVER)
        return absence

    @cached_property
    def _revisit_pixels(self) -> Tensor:
        counts = torch.stack([(one >= self.window).sum((1, 2)) for one in self.absence.unbind(1)], 1)
        if not counts.any():
            raise NothingToAsk(
                f"{self.walks.name}: it has no revisit; no question shows a surface that was seen before the latest "
                f"{self.window} frames but not in them, so lower --window or use a walk that returns"
            )
        return counts

    def prepare(self) -> None:
        self._revisit_pixels  # noqa: B018

    @property
    def shown(self) -> list[int]:
        """In each stretch of the first walk, the question with the most revisit pixels."""
        counts = self._revisit_pixels[0].cpu()
        asked = counts.nonzero()[:, 0] if counts.any() else torch.arange(len(counts))
        return [int(part[counts[part].argmax()]) for part in asked.tensor_split(min(EXAMPLES, len(asked)))]

    def mark(self, question: int, view: View, truth: Episode) -> Marks:
        answer, true = view.appearance[:, 0], truth.appearance[:, 0]
        answer = answer.clamp(0, 1) if truth.kind == "rgb" else answer
        error, absence = (answer - true).square().mean(1).flatten(1).double(), self.absence[:, question].flatten(1)
        # Bin 0 is for surfaces never seen, and bin 1 for those seen within the window.
        bins = torch.bucketize(absence.contiguous(), self._edges, right=True) + (absence != NEVER)

        def binned(values: Tensor) -> Tensor:
            return error.new_zeros(len(error), _ABSENCE_BINS + 2).scatter_add_(1, bins, values.double())

        tallies = {"error": binned(error), "pixels": binned(torch.ones_like(error)), "absence": binned(absence)}
        if truth.kind == "rgb" and min(true.shape[-2:]) >= _SSIM_SIDE:
            tallies["ssim"] = _ssim(answer, true)
        if view.depth is not None:
            true_depth = resample(truth.depth, *true.shape[-2:])
            tallies["depth_error"] = binned((view.depth.nan_to_num(posinf=0) - true_depth).abs().flatten(1))
        return tallies | self._sample_doubts(question, view, error)

    def _sample_doubts(self, question: int, view: View, error: Tensor) -> Marks:
        """The error at some pixels, beside what should rank it: the uncertainty, and the blurred lack of coverage."""
        order = np.random.default_rng(question).permutation(error.shape[1])
        pixels = torch.from_numpy(order[: max(_RANKED_PIXELS // len(self.after), 1)].copy())
        samples = {"sampled_error": error.cpu()[:, pixels]}
        if view.uncertainty is not None:
            samples["uncertainty"] = view.uncertainty.flatten(1).cpu()[:, pixels]
        if view.coverage is not None:
            gaps = 1 - view.coverage[:, 0].cpu().numpy()
            blurred = np.stack([ndimage.gaussian_filter(gaps, blur, axes=(1, 2)) for blur in _COVERAGE_BLURS], 1)
            samples["gaps"] = torch.from_numpy(blurred).flatten(2)[:, :, pixels]
        return samples

    def total(self, tallies: Marks) -> Marks:
        error, pixels = tallies["error"].sum(1), tallies["pixels"].sum(1)
        revisits = pixels[:, 2:].sum(1)
        marks = {
            self.measure: _psnr(error[:, 2:].sum(1), revisits),
            "psnr_all": _psnr(error.sum(1), pixels.sum(1)),
            "revisit_share": revisits / pixels.sum(1),
            "by_absence": torch.stack([pixels, error, tallies["absence"].sum(1)], 1)[:, :, 1:],
        }
        if "ssim" in tallies:
            marks["ssim"] = tallies["ssim"].mean(1)
        if "depth_error" in tallies:
            marks["depth_error"] = tallies["depth_error"][:, :, 2:].sum((1, 2)) / revisits
        sampled = tallies["sampled_error"].flatten(1)
        if "uncertainty" in tallies:
            marks["spearman_uncertainty"] = _spearman(tallies["uncertainty"].flatten(1), sampled)
        if "gaps" in tallies:
            marks["spearman_coverage"] = _spearman(tallies["gaps"].movedim(1, 2).flatten(2), sampled[:, None]).amax(1)
        return marks
