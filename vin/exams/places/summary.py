"""The tables of the places exam. Intervals treat each landscape as one sample."""

from __future__ import annotations

import hashlib
from collections import Counter
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vin.exams.places.accounting import Account, acceptance, calibration_error
from vin.exams.places.protocol import CHECKPOINTS, CONDITIONS
from vin.exams.report import Interval, mean_interval

Row = dict[str, Any]
Accounts = dict[tuple[str, int, bool], list[Account]]
THRESHOLDS = torch.tensor([0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99], dtype=torch.float64)
_RIVALS = ("combined", "combined-memory", "reweighted")
_LAST = CHECKPOINTS[-1]


def pooled(accounts: list[Account], name: str) -> Tensor:
    return torch.cat([getattr(result, name) for result in accounts])


def row(method: str, passes: int, prior: bool, accounts: list[Account], hashes: list[str]) -> Row:
    success, confidence = pooled(accounts, "success"), pooled(accounts, "confidence")
    availability, false_acceptance = acceptance(confidence, success, THRESHOLDS)
    each = [float(result.success.double().mean()) for result in accounts]
    return {
        "method": method,
        "passes": passes,
        "prior": prior,
        **_means(accounts),
        "interval": _share_interval(each),
        "calibration_error": calibration_error(confidence, success),
        "cell_calibration_error": calibration_error(pooled(accounts, "top_mass"), pooled(accounts, "exact")),
        "acceptance": {"threshold": THRESHOLDS, "availability": availability, "false_acceptance": false_acceptance},
        "each_landscape": each,
        "belief_sha256": hashlib.sha256("".join(hashes).encode()).hexdigest(),
    }


def error_ratios(accounts: Accounts) -> list[Row]:
    """The learned heads' errors over each rival's, with a paired bootstrap interval."""
    rows = []
    for prior in (False, True):
        for rival in _RIVALS:
            results = accounts["learned", _LAST, prior], accounts[rival, _LAST, prior]
            errors = np.array([[int((~result.success).sum()) for result in each] for each in results])
            (ours, theirs), count = errors.sum(1).tolist(), errors.shape[1]
            draws = errors[:, np.random.default_rng(0).integers(count, size=(2000, count))].sum(-1)
            ratios = draws[0] / draws[1] if count > 1 and draws[1].all() else None
            rows.append(
                {"rival": rival, "prior": prior, "learned_errors": ours, "rival_errors": theirs}
                | {"ratio": ours / theirs if theirs else None}
                | {"interval": None if ratios is None else Interval(*np.percentile(ratios, [2.5, 97.5]))}
            )
    return rows


def same_classes(observations: list[Row]) -> list[Row]:
    """How often a channel prefers the true cell to the far cell whose classes are most like the view's. Ties halve."""
    rows = []
    for key in (key for key in observations[0] if key.startswith("margin_")):
        wins = np.sign([view[key] for view in observations]).reshape(observations[-1]["landscape"] + 1, -1) / 2 + 0.5
        rows.append({"channel": key[7:], "prefers_truth": wins.mean(), "interval": _share_interval(wins.mean(1))})
    return rows


def admissions(submissions: list[Row]) -> Row:
    """Refusals are counted once for each distinct view."""
    fresh = Counter(submission["outcome"] for submission in submissions if not submission["cached"])
    errors = [submission["error"] for submission in submissions if submission["outcome"] == "admitted"]
    return {
        "offered": len(submissions),
        "cache_hits": len(submissions) - fresh.total(),
        "admitted": fresh["admitted"],
        **{f"refused_{gate}": fresh[gate] for gate in ("score", "geometry", "innovation")},
        "wrong": sum(submission["wrong"] for submission in submissions),
        "median_error": float(np.median(errors)) if errors else None,
    }


def growth(sizes: list[Row], submissions: list[Row]) -> list[Row]:
    """After each pass: the mean size of the memory, and how well that pass's revisits agreed with their places."""
    rows = []
    for passes in (*range(11), _LAST):
        now = [size for size in sizes if size["passes"] == passes]
        revisits = [
            submission
            for submission in submissions
            if submission["pass"] == passes and submission["geometry_agreement"] is not None
        ]
        agreement = ("geometry_agreement", "appearance_agreement")
        rows.append(
            {"passes": passes}
            | {key: fmean(size[key] for size in now) for key in ("places", "variants", "support")}
            | {key: fmean(submission[key] for submission in revisits) if revisits else None for key in agreement}
        )
    return rows


def stages(accounts: dict[tuple[str, str, bool], list[Account]]) -> list[Row]:
    return [dict(zip(("method", "stage", "prior"), key, strict=True)) | _means(x) for key, x in accounts.items()]


def conditions(accounts: Accounts, observations: list[Row]) -> list[Row]:
    """Without the prior: success under each condition, and how the filter and "none of them" behave."""
    rows = []
    for condition in CONDITIONS:
        chosen = torch.tensor([view["condition"] == condition for view in observations])
        views = [view for view in observations if view["condition"] == condition]
        results = {name: accounts[name, _LAST, False] for name in (*_RIVALS, "learned")}
        rows.append(
            {"condition": condition}
            | {name: float(pooled(result, "success")[chosen].double().mean()) for name, result in results.items()}
            | {"no_verified_candidate": fmean(view["passed_verification"] == 0 for view in views)}
            | {"none_if_stored": float((pooled(results["learned"], "none")[chosen] > 0.5).double().mean())}
            | {"none_if_removed": fmean(view["none_if_removed"] > 0.5 for view in views)}
        )
    return rows


def _means(accounts: list[Account]) -> Row:
    return {name: float(pooled(accounts, name).double().mean()) for name in vars(accounts[0]) if name != "top"}


def _share_interval(shares: Any) -> Interval | None:
    interval = mean_interval(shares)
    return interval and Interval(max(interval.low, 0.0), min(interval.high, 1.0))
