"""The look-ahead objective."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vin.geometry import PoseTW
from vin.geometry.validity import is_measured
from vin.memory.records import View, check_shape
from vin.modules.table import align

# Each kind of appearance has its own scale of error; these keep depth in second place beside it.
_DEPTH_WEIGHTS = {"labels": 0.1, "rgb": 0.003, "latent": 0.01, "none": 1.0}
_LEAST_PROBABILITY = 1e-6
_LEAST_ERROR = 0.02  # below it, uncertainties are not told apart; it bounds their gradient


@dataclass(frozen=True, eq=False)
class Loss:
    """Weighted scalars: ``appearance``, ``depth`` and ``uncertainty``, as far as the view has them."""

    terms: dict[str, Tensor]

    @property
    def total(self) -> Tensor:
        return torch.stack(list(self.terms.values())).sum()


class RevisitLoss(nn.Module):
    """Scores predicted views against the frames really seen there.

    Args:
        appearance: ``labels`` (cross entropy; the view holds probabilities), ``rgb`` or ``latent`` (squared error),
            or ``none``.
        revisit_weight: How many times a revisit pixel counts.
        depth_weight: By default one that suits ``appearance``.
        depth_tolerance: The relative error at which the depth term turns from quadratic to logarithmic.
        uncertainty_weight: The uncertainty learns the RMS of the appearance error, or with no channels of the relative
            depth error (capped at 1). That term sends no gradient to the prediction.

    >>> truth = torch.rand(2, 4, 3, 8, 8)
    >>> RevisitLoss("rgb")(View(truth + 0.1), truth).total
    tensor(0.0100)
    """

    def __init__(
        self,
        appearance: str = "rgb",
        revisit_weight: float = 10.0,
        depth_weight: float | None = None,
        depth_tolerance: float = 0.02,
        uncertainty_weight: float = 0.05,
    ) -> None:
        super().__init__()
        if appearance not in _DEPTH_WEIGHTS:
            raise ValueError(f"appearance: got {appearance!r}; it needs one of {', '.join(_DEPTH_WEIGHTS)}")
        self.appearance, self.revisit_weight, self.uncertainty_weight = appearance, revisit_weight, uncertainty_weight
        self.depth_weight = _DEPTH_WEIGHTS[appearance] if depth_weight is None else depth_weight
        self.depth_tolerance = depth_tolerance

    def forward(
        self,
        view: View,
        appearance: Tensor,
        depth: Tensor | None = None,
        revisit: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Loss:
        """Each term is a weighted mean over pixels, and 0 where there are none.

        Args:
            view: The predictions, ``[B, Q]``.
            appearance: The truth, ``[B, Q, C, H, W]``; labels are one-hot.
            depth: The truth, ``[B, Q, H', W']`` on any grid; what counts as none is as in `Frames`.
            revisit: ``[B, Q, H, W]``, true where the surface was seen long ago and not since.
            mask: ``[B, Q]`` or ``[B, Q, H, W]``; what it leaves out may hold NaN.
        """
        check_shape("view.appearance", view.appearance.shape, appearance.shape)
        shape = (*appearance.shape[:2], *appearance.shape[3:])
        dtype = torch.promote_types(view.appearance.dtype, torch.float32)
        weight = torch.ones(shape, dtype=dtype, device=appearance.device)
        if revisit is not None:
            check_shape("revisit", revisit.shape, shape)
            weight = weight.masked_fill(revisit, self.revisit_weight)
        if mask is not None:
            weight = weight * align(mask, weight)

        terms, judged = {}, None
        if self.appearance != "none" and appearance.shape[2]:
            kept = (weight > 0)[:, :, None]
            predicted, truth = view.appearance.to(dtype).where(kept, 0), appearance.to(dtype).where(kept, 0)
            squared = cost = (predicted - truth).square().mean(2)
            if self.appearance == "labels":
                cost = -(truth * (predicted + _LEAST_PROBABILITY).log()).sum(2)
            terms["appearance"], judged = _mean(cost, weight), (squared, weight)
        if view.depth is not None and depth is not None:
            check_shape("view.depth", view.depth.shape, shape)
            truth = nn.functional.interpolate(depth.to(dtype), shape[2:], mode="nearest-exact") if shape[1] else weight
            weight = weight * is_measured(truth)
            squared = (view.depth.to(dtype).where(weight > 0, 1) / truth.where(weight > 0, 1) - 1).square()
            terms["depth"] = self.depth_weight * _mean(cauchy(squared, self.depth_tolerance), weight)
            judged = judged or (squared.clamp_max(1), weight)
        if judged is None:
            raise ValueError("view: there is nothing to score; without appearance it needs depth, and the true depth")
        if view.uncertainty is not None:
            check_shape("view.uncertainty", view.uncertainty.shape, shape)
            squared, weight = judged
            # The mean of (s - e)^2 / 2s is least where s^2 is the mean of e^2; a floor under both keeps that so.
            error = (squared.detach() + _LEAST_ERROR**2).sqrt()
            expected = (view.uncertainty.to(dtype).where(weight > 0, 0).square() + _LEAST_ERROR**2).sqrt()
            terms["uncertainty"] = self.uncertainty_weight * _mean((expected - error).square() / expected / 2, weight)
        return Loss(terms)


def pose_loss(
    believed: PoseTW, truth: PoseTW, after: Tensor, mask: Tensor | None = None, tolerance: float = 0.05
) -> Tensor:
    """The robust error of the motion from each asked frame back to every earlier one. Origin and yaw drop out.

    Args:
        believed: ``[B, T]``, such as ``step.poses``.
        truth: ``[B, T]``.
        after: ``[B, Q]``, the frames that were asked after.
        mask: ``[B, T]``, the frames that exist.
        tolerance: Metres. A radian counts as two metres, the distance of a typical surface.
    """
    exists = torch.ones(truth.shape, dtype=torch.bool, device=after.device) if mask is None else mask
    ours, true = (
        (poses.take(after).inverse()[:, :, None] @ poses[:, None]).tensor()
        for poses in (believed.where(exists), truth.where(exists))
    )
    difference = (ours - true).square()
    squared = difference[..., 9:].sum(-1) + 2 * difference[..., :9].sum(-1)  # the second sum is twice the angle squared
    earlier = torch.arange(truth.shape[1], device=after.device) < after[..., None]
    return _mean(cauchy(squared, tolerance), (earlier & exists[:, None] & exists.gather(1, after)[..., None]).float())


def cauchy(squared: Tensor, tolerance: float) -> Tensor:
    return (squared / tolerance**2).log1p() / 2


def _mean(values: Tensor, weight: Tensor) -> Tensor:
    return (values * weight).sum() / weight.sum().clamp_min(1e-12)
