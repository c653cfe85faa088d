"""``vin train`` for the revisit experiment: train a memory, save its weights and examine them."""

from collections.abc import Sequence

from vin.training.config import parse_settings
from vin.training.revisit.settings import Recordings, RevisitSettings, StageSettings, Worlds


def main(argv: Sequence[str]) -> None:
    sections = {"warm_up.STAGE": StageSettings, "data.WORLDS": Worlds, "data.RECORDINGS": Recordings}
    settings = parse_settings(RevisitSettings, argv, "Train a model from a config.", sections)

    from vin.memory.classes import import_named
    from vin.memory.loading import WEIGHTS_FILE, save_memory
    from vin.training.revisit.closing_exam import closing_exam
    from vin.training.revisit.data import RevisitData
    from vin.training.revisit.module import RevisitExperiment
    from vin.training.runs import fit, keep_earlier

    if settings.resume and (path := settings.memory.class_path) and any(path in word for word in argv):
        import_named(path.rpartition(".")[0])  # the user named it, and not only the run's folder
    experiment = RevisitExperiment(RevisitData(settings))
    folder = fit(experiment, experiment.data)
    if not experiment.trainer.is_global_zero:
        return
    weights = keep_earlier(folder / WEIGHTS_FILE)
    save_memory(experiment.model, weights, experiment.recipe())
    print(f"Wrote {weights}", flush=True)
    if settings.exam:
        memories, device = [str(weights), *experiment.validation.rivals], str(experiment.trainer.strategy.root_device)
        for name, sampler in experiment.data.samplers.items():
            closing_exam(sampler, memories, folder / "exam" / name, device)
