"""A run: its own folder, its Trainer, its checkpoints and its progress bar."""

from __future__ import annotations

import glob
import itertools
import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn

from vin.errors import InputError
from vin.exams.revisit.evaluation import examined
from vin.storage import check_output_folder, load_versioned, save_atomically, write_atomically
from vin.training import cluster
from vin.training.board import Board
from vin.training.config import CHECKPOINT_FILE, CONFIG_FILE, RunSettings
from vin.training.experiment import Experiment


def fit(experiment: Experiment, data: LightningDataModule | None = None) -> Path:
    """Train ``experiment`` as its settings say, or resume it, and return the run's folder.

    Every rank returns; ``experiment.trainer.is_global_zero`` tells which one should write the results.
    """
    settings = experiment.settings
    checkpoint = _own_checkpoint(experiment) or settings.checkpoint()
    folder = settings.resumed_folder() if checkpoint is None else checkpoint.parent
    if folder is not None:
        check_output_folder(folder, "--resume")
    if checkpoint is not None:
        _check_checkpoint(checkpoint, experiment)
    run = _Run(experiment, folder, checkpoint)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    trainer = _trainer(settings, run)
    with warnings.catch_warnings(), _repeatable(trainer.strategy.root_device), _heeding_sigusr1(experiment):
        warnings.simplefilter("ignore", PossibleUserWarning)  # advice on loaders; ours are functions of the step
        warnings.filterwarnings("ignore", ".*LeafSpec.*")
        try:
            trainer.fit(experiment, datamodule=data, ckpt_path=checkpoint, weights_only=True)
        except FloatingPointError as error:
            saved = run.folder / CHECKPOINT_FILE
            kept = f"the last good checkpoint is {saved}" if saved.exists() else "no checkpoint had been written"
            raise FloatingPointError(f"{error}; training stopped, and {kept}") from error
        except SIGTERMException as stop:  # it would exit with 0, as if the run were complete
            raise SystemExit(128 + signal.SIGTERM) from stop
        finally:
            run.bar.live.stop()
    return run.folder


def new_folder(root: str | Path, name: str) -> Path:
    """Make ``root/name``, or ``root/name-2`` and so on. Two processes never get the same one."""
    first = Path(os.path.expanduser(root)) / name
    check_output_folder(first.parent)
    first.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = first if number == 1 else first.with_name(f"{first.name}-{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def keep_earlier(path: Path) -> Path:
    """Make way for a new ``path``: whatever is there stays, as ``NAME.1.SUFFIX`` and so on."""
    if path.exists():
        names = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
        # A copy, so that no moment is without the file.
        write_atomically(next(name for name in names if not name.exists()), path.read_bytes())
    return path


def _own_checkpoint(experiment: Experiment) -> Path | None:
    """In a requeued job, the last checkpoint that this job wrote with these settings."""
    if not cluster.was_requeued():
        return None
    settings = experiment.settings
    first, resumed = Path(os.path.expanduser(settings.out)) / settings.name, settings.resumed_folder()
    for folder in [resumed] if resumed else sorted(first.parent.glob(f"{glob.escape(first.name)}*")):
        config, saved = folder / CONFIG_FILE, folder / CHECKPOINT_FILE
        is_alike = config.is_file() and saved.is_file() and config.read_bytes() == settings.to_yaml().encode()
        if is_alike and load_versioned(saved, *experiment.checkpoint_format).get("job") == cluster.job():
            return saved
    return None


@contextmanager
def _heeding_sigusr1(experiment: Experiment) -> Iterator[None]:
    """The handler only leaves word, since a checkpoint from the middle of a step would be of no step at all."""
    if not hasattr(signal, "SIGUSR1") or threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGUSR1, lambda *_: setattr(experiment, "signalled", True))
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)


@contextmanager
def _repeatable(device: torch.device) -> Iterator[None]:
    """Threads sum the gradient of an indexing in any order unless asked not to. On the CPU, asking costs little."""
    if device.type != "cpu" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    options: Any = torch.utils.deterministic
    filled, options.fill_uninitialized_memory = options.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        options.fill_uninitialized_memory = filled


def _check_checkpoint(path: Path, experiment: Experiment) -> None:
    saved = load_versioned(path, *experiment.checkpoint_format)
    if "optimizer_states" not in saved:
        raise InputError(f"{path}: it holds weights alone, and not the state of a run")
    experiment.go_to(saved)
    theirs, ours = (
        {name: x.shape for name, x in one.items()} for one in (saved["state_dict"], experiment.state_dict())
    )
    if theirs != ours:
        raise InputError(f"{path}: its weights do not fit these settings; resume without changing the model")
    groups = saved["optimizer_states"][0]["param_groups"]
    if [group["names"] for group in groups] != [group["names"] for group in experiment.groups]:
        raise InputError(f"{path}: its optimiser groups the weights otherwise; keep optimizer.rates and the warm-ups")


def _trainer(settings: RunSettings, run: _Run) -> Trainer:
    wanted = settings.trainer
    gpus = torch.cuda.device_count()
    on_gpu = gpus > 0 if wanted.accelerator == "auto" else wanted.accelerator != "cpu"
    if on_gpu and wanted.devices > gpus:
        raise InputError(f"trainer.devices: {wanted.devices} GPUs are asked for, and this machine has {gpus}")
    half = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    return Trainer(
        accelerator="cuda" if on_gpu else "cpu",
        devices=wanted.devices,
        num_nodes=wanted.num_nodes,
        # A rank whose walks close no loop leaves some heads without a gradient.
        strategy="ddp_find_unused_parameters_true" if wanted.devices * wanted.num_nodes > 1 else "auto",
        precision=("bf16-mixed" if half else "32-true") if wanted.precision == "auto" else wanted.precision,
        max_epochs=-1,  # the run itself stops it
        logger=False,
        callbacks=[run],
        plugins=[_AtomicFiles(), *cluster.environment(wanted)],
        default_root_dir=os.devnull,  # under SLURM, Lightning resumes from any hpc_ckpt file that it finds here
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
    )


class _AtomicFiles(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        save_atomically(path, checkpoint)


class _Run(Callback):
    """Owns the folder, and after each step validates, saves or stops. One bar follows steps and minutes alike."""

    def __init__(self, experiment: Experiment, resumed: Path | None, checkpoint: Path | None) -> None:
        self.experiment, self.settings = experiment, experiment.settings
        self.resumed, self.checkpoint = resumed, checkpoint
        self.folder = resumed or Path(self.settings.out)  # until `setup` has made the run's own
        status = TextColumn("{task.fields[status]}", markup=False)
        columns = *Progress.get_default_columns()[1:], TimeElapsedColumn(), status
        self.bar = Progress(*columns, console=Console(stderr=True, markup=False, highlight=False), refresh_per_second=2)
        self.task = self.bar.add_task("", total=1.0, status="")

    def setup(self, trainer: Trainer, _: LightningModule, stage: str) -> None:
        # Only now, when the ranks can talk and every setting has been accepted, is anything written.
        folder = self._open_folder() if trainer.is_global_zero else None
        self.folder = Path(trainer.strategy.broadcast(str(folder)))
        trainer.logger = Board(self.folder)
        trainer.logger.log_hyperparams(asdict(self.settings))

    def on_train_start(self, trainer: Trainer, _: LightningModule) -> None:
        self.saved_at, self.validated = self.experiment.seconds, self._validations_due()
        trainer.should_stop, self.reported = self.experiment.is_done, self._tenths()
        self.visible = trainer.is_global_zero and self.settings.trainer.enable_progress_bar
        if trainer.is_global_zero:
            self.bar.console.print(
                f"{self.folder}: training on {self.experiment.device}, from step {trainer.global_step}"
            )
        if self.visible and self.bar.console.is_terminal:
            self.bar.start()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        experiment = self.experiment
        trainer.should_stop = experiment.is_done
        is_due = experiment.seconds - self.saved_at >= self.settings.trainer.checkpoint_seconds
        if experiment.phase.name and experiment.progress >= 1:
            experiment.end_phase(self.folder)
            is_due = True
        is_ending = trainer.should_stop or (trainer.received_sigterm and trainer.world_size == 1)
        if is_due or is_ending or experiment.must_save:
            trainer.save_checkpoint(self.folder / CHECKPOINT_FILE, weights_only=False)  # with the optimiser
            self.saved_at = experiment.seconds
        if experiment.must_save and trainer.is_global_zero and not is_ending:
            cluster.requeue()
        status = f"step {trainer.global_step}  loss {experiment.last_loss:.4g}  {experiment.phase.name}"
        if self.bar.finished:  # a warm-up stage has ended, and the next is timed anew
            self.bar.reset(self.task)
        self.bar.update(self.task, completed=experiment.progress, status=status)
        if self.visible and not self.bar.console.is_terminal and self._tenths() > self.reported:
            self.reported = self._tenths()
            self.bar.console.print(self.bar.get_renderable())  # a log file gets the bar at every tenth
        if self._validations_due() > self.validated:
            self.validated = self._validations_due()
            self._validate(trainer)

    def on_save_checkpoint(self, trainer: Trainer, _: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["job"] = cluster.job()

    def _tenths(self) -> int:
        experiment = self.experiment
        return 10 * experiment.phases.index(experiment.phase) + int(experiment.progress * 10)

    def _validations_due(self) -> int:
        """One ends the warm-ups, and the others are spread over the rest of the run."""
        experiment, count = self.experiment, self.settings.trainer.validations
        if not experiment.phase.name:
            return bool(count) * (len(experiment.phases) > 1) + int(experiment.progress * count)
        is_last = experiment.phase is [phase for phase in experiment.phases if phase.name][-1]
        return int(count > 0 and (experiment.is_done or (is_last and experiment.progress >= 1)))

    def _validate(self, trainer: Trainer) -> None:
        with examined(self.experiment):
            scores = self.experiment.validate()
        if scores and trainer.is_global_zero and trainer.logger is not None:
            trainer.logger.log_metrics(scores, trainer.global_step)
            listed = ", ".join(f"{name} {score:.4g}" for name, score in scores.items())
            self.bar.console.print(f"step {trainer.global_step}: {listed}", soft_wrap=True)

    def _open_folder(self) -> Path:
        settings = self.settings
        folder = self.resumed or new_folder(settings.out, settings.name)
        config, text = folder / CONFIG_FILE, settings.to_yaml().encode()
        if not config.exists() or config.read_bytes() != text:
            write_atomically(keep_earlier(config), text)
        if self.checkpoint not in (None, folder / CHECKPOINT_FILE):
            keep_earlier(folder / CHECKPOINT_FILE)  # it may be of a later step than the one that the run goes on from
        for partial in folder.glob("*.partial"):  # left by a kill during a write
            partial.unlink()
        return folder
