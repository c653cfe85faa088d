"""``vin train`` for the decoder experiment: refit one part of a memory's read on reads that are rendered once."""

from collections.abc import Sequence

from vin.cli.train_revisit import finish, parse
from vin.training.revisit.settings import RefitSettings


def main(argv: Sequence[str]) -> None:
    settings = parse(RefitSettings, argv)

    from vin.training.revisit.data import RevisitData
    from vin.training.revisit.refit import refit_experiment
    from vin.training.runs import fit

    experiment = refit_experiment(RevisitData(settings), settings)
    finish(experiment, fit(experiment))
