"""The Lightning module that trains any memory on the look-ahead objective."""

from __future__ import annotations

import logging
import math
from typing import Any

import torch
from torch import Tensor

from vin.data.episode import Episode
from vin.data.worlds.walks import check_rays
from vin.errors import InputError
from vin.exams.revisit.evaluation import check_fit
from vin.memory import LearnedMemory, Memory, Step, View
from vin.memory.building import adapted, check_rebuilds, construct, from_config
from vin.memory.classes import find_class
from vin.memory.loading import FORMAT, VERSION, describe, open_memory
from vin.memory.loss import RevisitLoss, pose_loss
from vin.training.board import Board
from vin.training.config import require
from vin.training.experiment import Experiment
from vin.training.revisit.data import RevisitData
from vin.training.revisit.picture_loss import perceptual_distance, picture_terms
from vin.training.revisit.pictures import map_figure, views_figure
from vin.training.revisit.questions import Batch
from vin.training.revisit.settings import Recordings, RevisitSettings, Worlds
from vin.training.revisit.unroll import unroll
from vin.training.revisit.validation import Validation
from vin.training.revisit.warm_up import WarmUp, blender_of

_log = logging.getLogger(__name__)


class RevisitExperiment(Experiment):
    """Trains ``memory`` on ``data``; by default the one that the settings name. Its checkpoints suit `load_memory`."""

    checkpoint_format = FORMAT, VERSION
    model: Memory
    settings: RevisitSettings

    def __init__(self, data: RevisitData, memory: Memory | None = None) -> None:
        examples = {name: data.example(name).episode for name in data.samplers}
        memory = build_memory(data.settings, next(iter(examples.values()))) if memory is None else memory
        super().__init__(memory.train(), data.settings)
        describe(memory)  # what cannot be saved is refused now, and not at the first checkpoint
        check_rebuilds(memory)
        for name, episode in examples.items():
            _check_takes(memory, episode, name)
            _check_asks(data.samplers[name].source, episode, name)
        self.data, self.validation = data, Validation(data, episode.kind)
        self._auxiliary_names: set[str] = set()
        self._warm_up: WarmUp | None = None
        if data.settings.warm_up.steps:
            blender_of(memory)
        if any(sampler.source.perceptual_weight for sampler in data.samplers.values()):
            perceptual_distance(torch.device("cpu"))  # a missing extra is named now, and not after the warm-up's reads

    def on_train_start(self) -> None:
        if self.global_step < self.settings.warm_up.steps:
            first = self.model
            if self.global_step:
                example = self.data.example(next(iter(self.data.samplers))).episode
                first = build_memory(self.settings, example, resumed=False)
            assert isinstance(first, LearnedMemory)
            self._warm_up = WarmUp(first, self.data, self.global_rank, self.device)
        super().on_train_start()

    def losses(self, batch: Any) -> dict[str, Tensor]:
        """Of a `Batch`, or in the warm-up of a step's number."""
        if isinstance(batch, int):
            assert self._warm_up is not None and isinstance(self.model, LearnedMemory)
            source, view, truth, revisit = self._warm_up.answer(self.model)
            return self._look_ahead(source, self.model.appearance, view, truth, None, revisit)
        self._warm_up = None
        settings, episode, step = self.settings.loss, batch.episode, self._answer(batch)
        truths = batch.true_appearance, batch.true_depth if episode.has_depth else None, batch.revisit
        terms = self._look_ahead(batch.source, episode.kind, step.view, *truths)
        if settings.pose_weight:
            error = pose_loss(step.poses, episode.world_from_camera, batch.after, episode.mask)
            terms["pose"] = settings.pose_weight * error
        self.record(**{f"revisit_share/{batch.source}": batch.revisit.float().mean()})
        self._auxiliary_names.update(step.losses)
        return terms | {f"memory/{name}": settings.auxiliary.get(name, 1.0) * x for name, x in step.losses.items()}

    def _look_ahead(
        self, source: str, kind: str, view: View, appearance: Tensor, depth: Tensor | None, revisit: Tensor
    ) -> dict[str, Tensor]:
        terms = dict(self.loss(kind)(view, appearance, depth, revisit).terms)
        if self.settings.loss.sharp and kind == "rgb":
            weight = torch.where(revisit, self.settings.loss.revisit_weight, 1.0)
            answer, truth, weight = (x.flatten(0, 1) for x in (view.appearance, appearance, weight))
            terms |= picture_terms(answer, truth, weight, self.data.samplers[source].source.perceptual_weight)
        return terms

    def loss(self, kind: str) -> RevisitLoss:
        weights = self.settings.loss
        return RevisitLoss(
            kind, weights.revisit_weight, weights.depth_weight, uncertainty_weight=weights.uncertainty_weight
        )

    def validate(self) -> dict[str, float]:
        scores = self.validation.scores(self.model, self.device)
        if self.trainer.is_global_zero and isinstance(board := self.logger, Board):
            board.log_charts("validation", {name.rpartition("/")[0] for name in scores})
            for name in self.data.samplers:
                batch = self.data.example(name, self.device)
                step = self._answer(batch)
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
        checkpoint.update(describe(self.model))

    def _answer(self, batch: Batch) -> Step:
        queries = batch.episode.queries(batch.after, batch.target)
        return unroll(self.model, batch.episode.frames(), queries, self.settings.loss.truncate)


def build_memory(settings: RevisitSettings, example: Episode, resumed: bool = True) -> Memory:
    """The memory that ``settings`` name. A fresh one's ``channels`` and ``appearance`` default to the data's."""
    wanted, named = settings.memory, not settings.resume  # a resumed run's settings come from its folder
    torch.manual_seed(settings.seed)
    if resumed and (saved := settings.checkpoint()):
        return open_memory(saved, wanted.init_args, named=False)
    kind = find_class(wanted.class_path, Memory, named=named) if wanted.class_path else None
    if not wanted.start_from:
        assert kind is not None
        of_data = {"channels": example.appearance.shape[2], "appearance": example.kind}
        return construct(kind, from_config(wanted.init_args, named=named), kind.__name__, of_data)
    if kind is not None and not isinstance(start := open_memory(wanted.start_from, {}, named=named), kind):
        if not issubclass(kind, type(start)):
            raise InputError(f"{wanted.start_from}: it is a {type(start).__name__}, and not {wanted.class_path}")
        return adapted(start, kind, from_config(wanted.init_args, named=named), wanted.start_from)
    torch.manual_seed(settings.seed)
    return open_memory(wanted.start_from, wanted.init_args, named=named)


def build_part(data: RevisitData, part: str, **added: Any) -> LearnedMemory:
    """The memory that the settings name, frozen but for ``part``. The ``added`` settings make it, if it is missing."""
    memory = build_memory(data.settings, data.example(next(iter(data.samplers))).episode)
    if not isinstance(memory, LearnedMemory):
        raise InputError(f"memory: got a {type(memory).__name__}; only a LearnedMemory has a {part} to train alone")
    if not any(name == part for name, _ in memory.named_modules()):
        weights, memory = memory.state_dict(), type(memory)(**memory.arguments() | added)
        memory.load_state_dict(weights, strict=False)
    if not any(name == part for name, _ in memory.named_modules()):
        raise InputError(f"memory: it has no {part} to train")
    memory.requires_grad_(False).get_submodule(part).requires_grad_(True)
    return memory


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
