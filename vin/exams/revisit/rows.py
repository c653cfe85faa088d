"""From the marks of each world to the rows of the tables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from vin.exams.report import mean_interval
from vin.exams.revisit.pictures import against_absence
from vin.exams.revisit.task import Marks

SCORE_COLUMNS = (
    *("memory", "noise", "post_iou", "psnr_revisit", "psnr", "beams_hit", "interval", "seed_interval"),
    *("lead", "lead_interval", "psnr_matched", "lpips", "cosine", "unexplained", "psnr_all", "ssim"),
    *("depth_error", "depth_hit", "spearman_uncertainty", "spearman_coverage", "right_pairings"),
)
WALK_COLUMNS = (
    *("memory", "noise", "pose_error", "path_error", "closed_error", "odometry_error", "lost_flagged", "held_flagged"),
    *("numbers", "size", "parameters", "write_ms", "read_ms"),
)
_WITH_INTERVALS = ("psnr_matched", "lpips", "cosine", "unexplained", "path_error", "closed_error")
# Shares are pooled by their counts, since a world may have few cases or none.
_COUNTS = {"right_pairings": "pairings", "lost_flagged": "lost_frames", "held_flagged": "held_frames"}


@dataclass(eq=False)
class Record:
    """The marks of one memory, or of one of its controls, at one level of noise."""

    source: str
    control: str | None
    noise: float | None
    parameters: int
    run_of: str | None = None  # the method that it is one seed of
    batches: list[Marks] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.source} ({self.control})" if self.control else self.source

    def marks(self) -> Marks:
        """The measures that every world has."""
        return {name: torch.cat(values) for name, values in _shared(self.batches).items()}


def _shared(marks: Sequence[Marks]) -> dict[str, list[Tensor]]:
    return {name: [one[name] for one in marks] for name in marks[0] if all(name in one for one in marks)}


def _means(marks: Marks, measure: str) -> dict[str, Any]:
    """Over the worlds that have a score."""
    scored = marks[measure].isfinite()
    row: dict[str, Any] = {name: x[scored].nanmean(0).tolist() for name, x in marks.items() if name != "by_absence"}
    row |= against_absence(marks["by_absence"]) if "by_absence" in marks else {}
    row |= {"numbers": round(row["numbers"]), "most_numbers": int(marks["numbers"].max())}
    for share, count in _COUNTS.items():
        if share in marks:
            cases = marks[count].sum()
            row |= {count: int(cases), share: float((marks[share] * marks[count]).nansum() / cases)}
    intervals = {name: mean_interval(marks[name][scored]) for name in _WITH_INTERVALS if name in marks}
    return row | {
        "scores": marks[measure].tolist(),
        "interval": mean_interval(marks[measure][scored]),
        "intervals": intervals,
    }


def _row(record: Record, measure: str) -> dict[str, Any]:
    names = {"memory": record.name, "control": record.control, "noise": record.noise, "run_of": record.run_of}
    return names | _means(record.marks(), measure) | {"parameters": record.parameters}


def _method_row(name: str, runs: Sequence[Record], measure: str) -> dict[str, Any]:
    """The mean of several ``runs`` on each world, with intervals over the runs' own means."""
    mean = {mark: torch.stack(values).nanmean(0) for mark, values in _shared([run.marks() for run in runs]).items()}
    own = [_means(run.marks(), measure) for run in runs]
    intervals = {
        mark: mean_interval([one[mark] for one in own]) for mark in (measure, *_WITH_INTERVALS) if mark in mean
    }
    row = _row(Record(name, None, runs[0].noise, runs[0].parameters, None, [mean]), measure)
    return row | {
        "runs": [run.name for run in runs],
        "seed_interval": intervals.pop(measure),
        "seed_intervals": intervals,
    }


def make_rows(records: Sequence[Record], measure: str) -> list[dict[str, Any]]:
    """A row for each record, then one for each method that has several runs.

    ``lead`` is the paired difference from the best other memory at the same noise. Controls and single runs of a
    method take no part in it.
    """
    runs: dict[tuple[str, float | None], list[Record]] = {}
    for record in records:
        if record.run_of is not None and record.control is None:
            runs.setdefault((record.run_of, record.noise), []).append(record)
    rows = [_row(record, measure) for record in records]
    rows += [_method_row(name, own, measure) for (name, _), own in runs.items()]
    rivals = [row for row in rows if row["control"] is None and row["run_of"] is None]
    for row in rivals:
        others = [other for other in rivals if other is not row and other["noise"] == row["noise"]]
        if others and row["interval"]:
            best = max(others, key=lambda other: other[measure])
            ours, theirs = (torch.tensor(x["scores"], dtype=torch.float64) for x in (row, best))
            lead = (ours - theirs)[ours.isfinite()]
            row |= {"lead": float(lead.mean()), "lead_interval": mean_interval(lead), "lead_over": best["memory"]}
    return rows
