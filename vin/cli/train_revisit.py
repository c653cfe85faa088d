"""``vin train`` for the revisit experiment: train a memory, save its weights and examine them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from vin.training.config import parse_settings
from vin.training.revisit.settings import Recordings, RevisitSettings, StageSettings, Worlds

if TYPE_CHECKING:
    from vin.training.revisit.module import RevisitExperiment

Settings = TypeVar("Settings", bound=RevisitSettings)


def main(argv: Sequence[str]) -> None:
    settings = parse(RevisitSettings, argv)

    from vin.training.revisit.data import RevisitData
    from vin.training.revisit.module import RevisitExperiment
    from vin.training.runs import fit

    experiment = RevisitExperiment(RevisitData(settings))
    finish(experiment, fit(experiment, experiment.data))


def parse(kind: type[Settings], argv: Sequence[str]) -> Settings:
    sections = {"warm_up.STAGE": StageSettings, "data.WORLDS": Worlds, "data.RECORDINGS": Recordings}
    settings = parse_settings(kind, argv, "Train a model from a config.", sections)
    if settings.resume and (path := settings.memory.class_path) and any(path in word for word in argv):
        from vin.memory.classes import import_named

        import_named(path.rpartition(".")[0])  # the user named it, and not only the run's folder
    return settings


def finish(experiment: RevisitExperiment, folder: Path) -> None:
    """Write the weights of a run that has ended, and examine them."""
    from vin.memory.loading import WEIGHTS_FILE, save_memory
    from vin.training.revisit.closing_exam import closing_exam
    from vin.training.runs import keep_earlier

    if not experiment.trainer.is_global_zero:
        return
    weights = keep_earlier(folder / WEIGHTS_FILE)
    save_memory(experiment.model, weights)
    print(f"Wrote {weights}", flush=True)
    if experiment.settings.exam:
        memories, device = [str(weights), *experiment.validation.rivals], str(experiment.trainer.strategy.root_device)
        for name, sampler in experiment.data.samplers.items():
            closing_exam(sampler, memories, folder / "exam" / name, device)
