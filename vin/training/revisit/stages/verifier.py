"""The verifier learns on the returns that the memory itself proposes and aligns, judged by the true poses."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from vin.data.episode import Episode
from vin.geometry import PoseTW, rigid
from vin.memory import LearnedMemory, Memory
from vin.memory.learned.close import Closer, Tried
from vin.memory.learned.propose import OldMap, Visit
from vin.memory.learned.residuals import Matcher
from vin.modules.verifier import Evidence
from vin.training.revisit.augment import mirrored
from vin.training.revisit.stages.base import Feed, Stage
from vin.training.revisit.stages.places import closer_of, relit

_RIGHT, _WRONG = 0.2, 0.4  # metres, plus twice the radians, by which an alignment may be off, and may not
_FIRST, _SKIPPED, _MIRRORED = 0.55, 0.08, 0.12  # shares of a walk


class _Recorder(nn.Module):
    """Takes the closer's place, and closes nothing, so that every commit has the same old map to try."""

    def __init__(self, closer: Closer) -> None:
        super().__init__()
        self.closer, self.settings, self.encoder, self.tried = closer, closer.settings, closer.encoder, list[Tried]()

    def forward(self, old: OldMap, visit: Visit, matcher: Matcher) -> tuple[None, Tensor]:
        if (tried := self.closer.attempt(old, visit, matcher)) is not None:
            self.tried.append(tried)
        return None, old.suspicion


def attempts(memory: LearnedMemory, episode: Episode) -> tuple[Tensor, Tensor]:
    """The evidence ``[N, fields]`` on each return that is tried, and by how much it is off, ``[N]``.

    The first part of the walk is one visit. Its last part is another, in another light. A part of its mirror image is
    a third: a place that is like the first in all but its shape.
    """
    frames = episode.frames()
    episode = replace(
        episode, appearance=frames.appearance, depth=frames.depth, sensed_appearance=None, sensed_depth=None
    )
    cut, again, short = (int(share * episode.length) for share in (_FIRST, _FIRST + _SKIPPED, _MIRRORED))
    first, later = episode[:, :cut], (episode[:, again:], mirrored(episode[:, cut - short : cut]))
    closer, evidence, errors = memory.closer, [], []
    memory.closer = recorder = _Recorder(closer)  # type: ignore[assignment]
    try:
        state = memory.observe(None, first.frames())
        for visit, is_elsewhere in zip(later, (False, True), strict=True):
            visit = replace(visit, appearance=relit(visit.appearance)) if visit.kind == "rgb" else visit
            memory.observe(memory.resume(state), visit.frames())
            truth = PoseTW.cat([first.world_from_camera, visit.world_from_camera], 1).matrix()
            for tried in recorder.tried:
                frame, keyframe = (truth[tried.item, x] for x in (tried.frame, tried.keyframe))
                off = rigid.between(rigid.invert(keyframe) @ frame, tried.keyframe_from_frame)
                off = off[:, 3:].norm(dim=1) + 2 * off[:, :3].norm(dim=1)
                errors.append(off.masked_fill((tried.frame >= cut) & (tried.keyframe < cut) & is_elsewhere, torch.inf))
                evidence.append(torch.stack(list(tried.evidence), 1))
            recorder.tried.clear()
    finally:
        memory.closer = closer
    nothing = frames.depth.new_zeros(0, len(Evidence._fields))
    return torch.cat([nothing, *evidence]), torch.cat([nothing[:, 0], *errors])


@dataclass(kw_only=True)
class VerifierStage(Stage):
    """Most of its time goes into tracking the walks. It belongs after the stage that trains the place encoder.

    Args:
        batches: The batches of walks whose returns are kept.
    """

    trains = ("closer.verifier.*",)
    needs: ClassVar = {"trust_poses": False, "local_radius": 1.5}  # so that short walks return to old places
    batches: int = 50

    def __post_init__(self) -> None:
        self.require_counts("steps", "batches")

    def check(self, memory: Memory) -> None:
        closer_of(memory)

    def prepare(self, memory: Memory, feed: Feed) -> None:
        assert isinstance(memory, LearnedMemory)
        found = []
        for batch in feed.batches(self.batches):
            episode = batch.episode
            found.append(attempts(memory, episode if episode.mask is None else episode[:, episode.mask.all(0)]))
        evidence, errors = (torch.cat(x) for x in zip(*found, strict=True))
        judged = (errors < _RIGHT) | (errors > _WRONG)
        self.evidence, self.right = evidence[judged], (errors[judged] < _RIGHT).to(evidence)

    def losses(self, memory: Memory, feed: Feed, step: int) -> dict[str, Tensor]:
        with torch.autocast(feed.device.type, enabled=False):
            logit = closer_of(memory).verifier(Evidence._make(self.evidence.unbind(1)))
            # An alignment far outside the conditions must not pull them about, whatever its label.
            errors = binary_cross_entropy_with_logits(8 * (logit / 8).tanh(), self.right, reduction="sum")
        return {"verification": errors / max(len(logit), 1)}
