"""The Lightning module that trains any memory on the look-ahead objective."""

from __future__ import annotations

import copy
import logging
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vin.data.episode import Episode
from vin.data.worlds.walks import check_rays
from vin.errors import InputError
from vin.exams.revisit.evaluation import check_fit
from vin.memory import LearnedMemory, Memory
from vin.memory.building import adapted, check_rebuilds, construct, from_config
from vin.memory.classes import find_class
from vin.memory.loading import FORMAT, VERSION, describe, open_memory, save_memory
from vin.training.board import Board
from vin.training.config import require
from vin.training.experiment import Experiment
from vin.training.revisit.data import RevisitData
from vin.training.revisit.objective import Objective
from vin.training.revisit.picture_loss import perceptual_distance
from vin.training.revisit.pictures import map_figure, views_figure
from vin.training.revisit.recordings import ClipSampler
from vin.training.revisit.settings import Recordings, RevisitSettings, Worlds
from vin.training.revisit.validation import Validation
from vin.training.revisit.warm_up import WarmUp
from vin.training.runs import keep_earlier

_log = logging.getLogger(__name__)


class RevisitExperiment(Experiment):
    """Trains ``memory`` on ``data``; by default the one that the settings name. Its checkpoints suit `load_memory`."""

    checkpoint_format = FORMAT, VERSION
    model: Memory
    settings: RevisitSettings

    def __init__(self, data: RevisitData, memory: Memory | None = None) -> None:
        settings, example = data.settings, data.example(next(iter(data.samplers))).episode
        memory = build_memory(settings, example) if memory is None else memory
        if settings.memory.encoder_from:
            _keep_encoder(memory, settings)
        warm_ups = {name: WarmUp(name, data, memory) for name, x in settings.warm_up.items() if x is not None}
        super().__init__(memory.train(), settings, [warm_up.phase for warm_up in warm_ups.values()])
        describe(memory)  # what cannot be saved is refused now, and not at the first checkpoint
        check_rebuilds(memory)
        mixes = data, *(warm_up.data for warm_up in warm_ups.values())
        for sampler, (name, owner) in {x: (name, mix) for mix in mixes for name, x in mix.samplers.items()}.items():
            episode = owner.example(name).episode
            _check_takes(memory, episode, name)
            _check_asks(sampler.source, episode, name)
            if sampler.source.perceptual_weight:
                perceptual_distance(torch.device("cpu"))  # a missing extra is named now, and not in the midst of a run
        data.first = sum(warm_up.stage.steps for warm_up in warm_ups.values())
        self.data, self.validation = data, Validation(data, example.kind)
        self.objective = Objective(settings.loss, settings.sources(), example.kind)
        clips = (x for mix in mixes for x in mix.samplers.values() if isinstance(x, ClipSampler))
        self._recordings = sorted({recording.path.name for sampler in clips for recording in sampler.training})
        self._auxiliary_names: set[str] = set()
        self._waiting = warm_ups
        self._warm_up: WarmUp | None = None
        self._first_weights: dict[str, Any] = {}  # of the warm-up in hand

    def on_train_batch_start(self, *_: Any) -> None:
        super().on_train_batch_start()
        if self.phase.name in self._waiting:
            weights = copy.deepcopy(self.model.state_dict())
            self._first_weights = self._first_weights if self.phase_step else weights
            self._warm_up = self._waiting.pop(self.phase.name)
            self.model.load_state_dict(self._first_weights)
            self._warm_up.begin(self.model, self.objective, self.global_rank, self.device)
            self.model.load_state_dict(weights)

    def losses(self, batch: Any) -> dict[str, Tensor]:
        """Of a `Batch`, or in a warm-up of a step's number."""
        if self._warm_up is not None:
            return self._warm_up.losses(self.phase_step)
        terms = self.objective.of_walks(self.model, batch)
        self.record(**{f"revisit_share/{batch.source}": batch.revisit.float().mean()})
        self._auxiliary_names.update(name.removeprefix("memory/") for name in terms if name.startswith("memory/"))
        return terms

    def end_phase(self, folder: Path) -> None:
        self._warm_up = None  # and with it all that it prepared
        if self.trainer.is_global_zero:
            save_memory(self.model, keep_earlier(folder / f"after-{self.phase.name}.pt"), self.recipe())

    def recipe(self) -> dict[str, Any]:
        return super().recipe() | {"recordings": self._recordings}

    def validate(self) -> dict[str, float]:
        scores = self.validation.scores(self.model, self.device)
        if self.trainer.is_global_zero and isinstance(board := self.logger, Board):
            board.log_charts("validation", {name.rpartition("/")[0] for name in scores})
            for name in self.data.samplers:
                batch = self.data.example(name, self.device)
                step = self.objective.answer(self.model, batch)
                board.log_figure(f"views/{name}", views_figure(step, batch), self.global_step)
                if callable(map_points := getattr(self.model, "map_points", None)):
                    found = map_points(step.state)
                    figure = map_figure(found.points[0][found.mask[0]], step, batch)
                    board.log_figure(f"map/{name}", figure, self.global_step)
        return scores

    def on_train_end(self) -> None:
        # Only now is it known: a memory need not report each of its losses at every step.
        unused = sorted(self.settings.loss.auxiliary.keys() - self._auxiliary_names)
        if unused and self.trainer.is_global_zero and not math.isnan(self.last_loss):
            given = ", ".join(sorted(self._auxiliary_names)) or "none"
            _log.warning("loss.auxiliary: %s had no effect; the memory's losses were %s", ", ".join(unused), given)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint.update(describe(self.model), first_weights=self._first_weights if self.phase.name else {})

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._first_weights = checkpoint.get("first_weights") or copy.deepcopy(self.model.state_dict())


def build_memory(settings: RevisitSettings, example: Episode) -> Memory:
    """The memory that ``settings`` name. A fresh one's ``channels`` and ``appearance`` default to the data's."""
    wanted, named = settings.memory, not settings.resume  # a resumed run's settings come from its folder
    torch.manual_seed(settings.seed)
    if saved := settings.checkpoint():
        return open_memory(saved, wanted.init_args, named=False)
    kind = find_class(wanted.class_path, Memory, named=named) if wanted.class_path else None
    if not wanted.start_from:
        assert kind is not None
        of_data = {"channels": example.appearance.shape[2], "appearance": example.kind}
        return construct(kind, from_config(wanted.init_args, named=named), kind.__name__, of_data)
    start = open_memory(wanted.start_from, {}, named=named)
    kind = type(start) if kind is None or isinstance(start, kind) else kind
    if not issubclass(kind, type(start)):
        raise InputError(f"{wanted.start_from}: it is a {type(start).__name__}, and not {wanted.class_path}")
    adds_network = any(name.endswith("_widths") and not start.settings.get(name) for name in wanted.init_args)
    if adds_network or kind is not type(start):
        return adapted(start, kind, from_config(wanted.init_args, named=named), wanted.start_from)
    torch.manual_seed(settings.seed)
    return open_memory(wanted.start_from, wanted.init_args, named=named)


def _keep_encoder(memory: Memory, settings: RevisitSettings) -> None:
    """A state's cells hold the features of the encoder that wrote them, which a decoder must know."""
    earlier = open_memory(str(settings.memory.encoder_from), {}, named=not settings.resume)
    if not isinstance(earlier, LearnedMemory):
        raise InputError(f"memory.encoder_from: got a {type(earlier).__name__}; it needs a LearnedMemory")
    if isinstance(memory, LearnedMemory):
        ours, theirs = ({name: x.shape for name, x in one.encoder.state_dict().items()} for one in (memory, earlier))
        if ours == theirs:
            if not (settings.memory.start_from or settings.checkpoint()):
                memory.encoder.load_state_dict(earlier.encoder.state_dict())
            memory.encoder.requires_grad_(False)


def _check_asks(source: Worlds | Recordings, episode: Episode, name: str) -> None:
    least, frames = (source.lookahead or (1, 1))[0], episode.length if isinstance(source, Worlds) else source.frames
    require(least < frames, f"data.{name}.lookahead", f"at least {least}", f"less than a walk's {frames} frames")
    if isinstance(source, Worlds):
        check_rays(source.batch_size, frames, episode.depth.shape[2:].numel())


def _check_takes(memory: Memory, episode: Episode, source: str) -> None:
    try:
        made_for = memory.settings.get("appearance", episode.kind)
        if isinstance(made_for, str) and made_for != episode.kind:
            raise InputError(f"it was made for {made_for} appearance, and the data has {episode.kind}")
        check_fit(memory, episode[:, :1])
    except InputError as error:
        raise InputError(f"{type(memory).__name__} on data.{source}: {error}") from error
