"""The marks that both picture exams give: each question is tallied, and the tallies are pooled over a walk."""

from __future__ import annotations

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import cosine_similarity

from vin.data import Episode
from vin.data.visibility import resample
from vin.exams.revisit.task import Marks
from vin.memory import View
from vin.modules.lpips import Lpips

_COVERAGE_BLURS = (1.0, 2.0, 4.0)  # pixels; the best of them is reported
_SSIM_SIDE = 11
_DEPTH_TOLERANCE = 0.1  # of the true depth
_LEAST_ERROR = 1e-10  # so that a perfect answer has a finite score


def psnr(squared_error: Tensor, pixels: Tensor) -> Tensor:
    return -10 * (squared_error / pixels).clamp_min(_LEAST_ERROR).log10()


def squared_error(view: View, truth: Episode) -> Tensor:
    """Of the answers ``[B, 1]``, ``[B, H, W]``. Colour is first clipped to ``[0, 1]``."""
    answer = view.appearance.clamp(0, 1) if truth.kind == "rgb" else view.appearance
    return (answer - truth.appearance)[:, 0].square().mean(1)


def _sum(images: Tensor, marked: Tensor) -> Tensor:
    """Of ``images`` ``[B, ..., H, W]`` over the ``marked`` pixels ``[B, H, W]``."""
    return images.movedim(0, -3).where(marked, 0).sum((-2, -1), dtype=torch.float64).movedim(-1, 0)


def match_exposure(answer: Tensor, true: Tensor, marked: Tensor) -> Tensor:
    """``answer`` ``[B, 3, H, W]`` with each channel scaled so that its mean over the ``marked`` pixels is true."""
    gain = _sum(true, marked) / _sum(answer, marked).clamp_min(_LEAST_ERROR)
    return (answer * gain.to(answer)[..., None, None]).clamp(0, 1)


def _tally_colour(answer: Tensor, true: Tensor, marked: Tensor, lpips: Lpips | None) -> Marks:
    from torchmetrics.functional.image import structural_similarity_index_measure  # slow to import

    matched, side = match_exposure(answer, true, marked), min(true.shape[-2:])
    tallies = {"matched_error": _sum((matched - true).square().mean(1), marked)}
    if lpips is not None and side >= lpips.least_side:
        tallies["lpips"] = _sum(lpips(matched, true) if marked.any() else marked, marked)
    if side >= _SSIM_SIDE:
        ssim = structural_similarity_index_measure(answer, true, data_range=1.0, reduction="none")
        assert isinstance(ssim, Tensor)
        tallies["ssim"] = ssim.view(-1)
    return tallies


def tally(view: View, truth: Episode, marked: Tensor, lpips: Lpips | None) -> Marks:
    """Sums over the ``marked`` pixels ``[B, H, W]`` of the answers ``[B, 1]`` to one question."""
    answer = view.appearance[:, 0]
    true = truth.appearance[:, 0].to(answer)
    tallies = {"pixels": marked.sum((1, 2)).double(), "error": _sum(squared_error(view, truth), marked)}
    if truth.kind == "rgb":
        tallies |= _tally_colour(answer.clamp(0, 1), true, marked, lpips)
    else:
        tallies["cosine"] = _sum(cosine_similarity(answer, true), marked)
        tallies |= {"sums": _sum(true, marked), "squares": _sum(true.double().square(), marked)}
    if view.depth is not None:
        true_depth = resample(truth.depth[:, 0], *true.shape[-2:])
        measured, error = marked & (true_depth > 0), (view.depth[:, 0].nan_to_num(posinf=0) - true_depth).abs()
        tallies |= {"depth_pixels": measured.sum((1, 2)).double(), "depth_error": _sum(error, measured)}
        tallies["depth_hit"] = _sum(error <= _DEPTH_TOLERANCE * true_depth, measured)
    return tallies


def sample_doubts(view: View, error: Tensor, count: int, seed: int) -> Marks:
    """The ``error`` at ``count`` pixels, beside what should rank it: uncertainty, and the blurred lack of coverage."""
    pixels = torch.from_numpy(np.random.default_rng(seed).permutation(error[0].numel())[:count].copy())
    samples = {"sampled_error": error.flatten(1).cpu()[:, pixels]}
    if view.uncertainty is not None:
        samples["uncertainty"] = view.uncertainty.flatten(1).cpu()[:, pixels]
    if view.coverage is not None:
        gaps = 1 - view.coverage[:, 0].cpu().numpy()
        blurred = np.stack([ndimage.gaussian_filter(gaps, blur, axes=(1, 2)) for blur in _COVERAGE_BLURS], 1)
        samples["gaps"] = torch.from_numpy(blurred).flatten(2)[:, :, pixels]
    return samples


def _spearman(first: Tensor, second: Tensor) -> Tensor:
    """Rank correlations along the last axis, which broadcast; NaN where either is constant."""
    from scipy.stats import rankdata  # slow to import

    a, b = (torch.from_numpy(rankdata(x.cpu().numpy(), axis=-1)) for x in (first, second))
    a, b = a - a.mean(-1, keepdim=True), b - b.mean(-1, keepdim=True)
    return (a * b).sum(-1) / (a.norm(dim=-1) * b.norm(dim=-1))


def pool(tallies: Marks, psnr_name: str) -> Marks:
    """The marks ``[B]``, from what `tally` and `sample_doubts` gave for all questions, stacked as ``[B, Q, ...]``."""
    total = {name: values.sum(1) for name, values in tallies.items()}
    pixels = total["pixels"]
    marks = {psnr_name: psnr(total["error"], pixels)}
    marks |= {name: total[name] / pixels for name in ("lpips", "cosine") if name in total}
    marks |= {name: total[name] / total["depth_pixels"] for name in ("depth_error", "depth_hit") if name in total}
    if "matched_error" in total:
        marks["psnr_matched"] = psnr(total["matched_error"], pixels)
    if "squares" in total:
        marks["unexplained"] = total["error"] / (total["squares"] - total["sums"].square() / pixels[:, None]).mean(1)
    if "ssim" in total:
        marks["ssim"] = tallies["ssim"].mean(1)
    sampled = tallies["sampled_error"].flatten(1)
    if "uncertainty" in tallies:
        marks["spearman_uncertainty"] = _spearman(tallies["uncertainty"].flatten(1), sampled)
    if "gaps" in tallies:
        marks["spearman_coverage"] = _spearman(tallies["gaps"].movedim(1, 2).flatten(2), sampled[:, None]).amax(1)
    return marks
