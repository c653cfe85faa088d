"""``vin train`` for the match experiment: teach a learned memory which matches to trust."""

from collections.abc import Sequence

from vin.cli.train_revisit import finish, parse
from vin.training.revisit.settings import CachedSettings


def main(argv: Sequence[str]) -> None:
    settings = parse(CachedSettings, argv)

    from vin.training.revisit.data import RevisitData
    from vin.training.revisit.matching import MatchExperiment
    from vin.training.runs import fit

    experiment = MatchExperiment(RevisitData(settings))
    finish(experiment, fit(experiment))
