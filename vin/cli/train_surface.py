"""``vin train`` for the surface experiment: teach a learned memory to mend noisy depth."""

from collections.abc import Sequence

from vin.cli.train_revisit import finish, parse
from vin.training.revisit.settings import SurfaceSettings


def main(argv: Sequence[str]) -> None:
    settings = parse(SurfaceSettings, argv)

    from vin.training.revisit.data import RevisitData
    from vin.training.revisit.surface import SurfaceExperiment
    from vin.training.runs import fit

    experiment = SurfaceExperiment(RevisitData(settings), settings)
    finish(experiment, fit(experiment, experiment.data))
