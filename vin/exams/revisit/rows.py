"""From the marks of each world to the rows of the table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from vin.exams.report import mean_interval
from vin.exams.revisit.pictures import against_absence
from vin.exams.revisit.task import Marks

COLUMNS = (
    *("memory", "noise", "post_iou", "psnr_revisit", "beams_hit", "interval", "lead", "lead_interval"),
    *("psnr_all", "ssim", "depth_error", "spearman_uncertainty", "spearman_coverage", "right_pairings"),
    *("pose_error", "numbers", "parameters", "write_ms", "read_ms"),
)


@dataclass(eq=False)
class Record:
    """The marks of one memory, or of one of its controls, at one level of noise."""

    source: str
    control: str | None
    noise: float | None
    parameters: int
    batches: list[Marks] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.source} ({self.control})" if self.control else self.source

    def marks(self) -> dict[str, Tensor]:
        """The measures that every world has."""
        shared = [name for name in self.batches[0] if all(name in batch for batch in self.batches)]
        return {name: torch.cat([batch[name] for batch in self.batches]) for name in shared}


def make_rows(records: Sequence[Record], measure: str) -> list[dict[str, Any]]:
    """A row for each record: means over the worlds that have a score, with intervals if there are several.

    ``lead`` is the paired difference from the best other memory at the same noise; controls take no part in it.
    """
    rows, scores = [], {}
    for record in records:
        marks = record.marks()
        scored = marks[measure].isfinite()
        row: dict[str, Any] = {"memory": record.name, "control": record.control, "noise": record.noise}
        if "by_absence" in marks:
            row |= against_absence(marks.pop("by_absence"))
        row |= {name: values[scored].nanmean(0).tolist() for name, values in marks.items()}
        row |= {"numbers": round(row["numbers"]), "most_numbers": int(marks["numbers"].max())}
        if "pairings" in marks:
            pairings = marks["pairings"].sum()
            right = (marks["right_pairings"] * marks["pairings"]).nansum() / pairings
            row |= {"pairings": int(pairings), "right_pairings": float(right)}
        scores[record] = marks[measure][scored]
        row |= {"parameters": record.parameters, "scores": marks[measure].tolist()}
        rows.append(row | {"interval": mean_interval(scores[record])})
    for record, row in zip(records, rows, strict=True):
        others = [x for x in records if x is not record and x.control is None and x.noise == record.noise]
        if record.control is None and others and len(scores[record]) > 1:
            best = max(others, key=lambda other: float(scores[other].mean()))
            lead = scores[record] - scores[best]
            row |= {"lead": float(lead.mean()), "lead_interval": mean_interval(lead), "lead_over": best.name}
    return rows
