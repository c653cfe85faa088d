"""``vin train`` for the gauge experiment: train the grid of encoders, keep the best of each kind and examine them."""

from collections.abc import Sequence

from vin.training.config import parse_settings
from vin.training.gauge_settings import GaugeSettings


def main(argv: Sequence[str]) -> None:
    settings = parse_settings(GaugeSettings, argv, "Train encoders through the two-view gauge, beside their rivals.")

    import torch

    from vin.exams.gauge.findings import COLUMNS, Findings
    from vin.exams.gauge.learned import Study, learned
    from vin.exams.report import Report
    from vin.training.gauge import GaugeExperiment
    from vin.training.runs import fit, keep_earlier

    experiment = GaugeExperiment(settings)
    folder = fit(experiment)
    if not experiment.trainer.is_global_zero:
        return
    weights = folder / "weights.pt"
    experiment.tuned().save(keep_earlier(weights), experiment.recipe())
    print(f"Wrote {weights}")
    if settings.exam:
        report, found = Report(folder / "exam", settings), Findings()
        learned(found, Study.load(weights), 250, torch.Generator().manual_seed(0))
        report.add_figure("learned", found.figures["learned"])
        report.finish(found.rows, COLUMNS)
