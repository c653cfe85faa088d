"""The revisit exam on RGB-D, or on a user's latents with depth."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from vin.data import Episode
from vin.data.recordings import Recording
from vin.data.visibility import NEVER, search_last_seen
from vin.errors import InputError
from vin.exams.revisit.picture_marks import psnr, squared_error
from vin.exams.revisit.task import Marks, NothingToAsk, evenly_spaced
from vin.exams.revisit.views import ViewTask
from vin.exams.revisit.walks import Walks
from vin.memory import View

_EVERY = 4  # frames between questions
_TELLING_SHARE = 0.1  # of a view: a limited exam asks where at least so much is a revisit
_ABSENCE_BINS = 6  # after the one for the window


def against_absence(by_absence: Tensor) -> dict[str, list[float]]:
    """The mark ``by_absence`` pooled over the worlds: the pixels, mean absence and PSNR of each length of absence."""
    pixels, error, absence = by_absence.sum(0)
    pooled = {"pixels_by_absence": pixels, "absence": absence / pixels, "psnr_by_absence": psnr(error, pixels)}
    return {name: values.tolist() for name, values in pooled.items()}


class PictureTask(ViewTask):
    """A question every fourth frame once the window is full, marked by `psnr_revisit` with a peak of 1.

    Args:
        lookahead: Frames; by default a tenth of the walk.
        window: A revisit pixel was seen, but not in this many latest frames; by default an eighth of the walk.
        device: Where the marking is done; by default where ``source`` is.
    """

    measure = "psnr_revisit"

    def __init__(
        self,
        source: Episode | Recording,
        lookahead: int | None = None,
        window: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        if isinstance(source, Recording):
            source.require("the revisit exam", depth=True)
        self.walks = Walks(source, device)
        length = self.walks.length
        self.lookahead = max(length // 10, 1) if lookahead is None else lookahead
        window = max(length // 8, 1) if window is None else window
        if min(self.lookahead, window) < 1:
            raise InputError(f"--lookahead and --window: got {self.lookahead} and {window}; each needs at least 1")
        after = range(window, length - self.lookahead, _EVERY)
        if not after:
            raise NothingToAsk(
                f"{self.walks.name}: it is too short, with {length} frames; a window of {window} and a look-ahead of "
                f"{self.lookahead} need {window + self.lookahead + 1}, so lower --window or --lookahead"
            )
        super().__init__(self.walks.world_from_camera, after, [time + self.lookahead for time in after], window)
        later = torch.linspace(window, max(after[-1], window) + 1, _ABSENCE_BINS + 1)[:-1]
        self._edges = later.ceil().int().to(self.walks.device)

    def clip(self, start: int, stop: int) -> Episode:
        return self.walks.clip(start, stop)

    def marked(self, question: int) -> Tensor:
        return self.absence[:, question] >= self.window

    @cached_property
    def absence(self) -> Tensor:
        """Frames since each target pixel's surface was last seen, ``[B, Q, H, W]``; `NEVER` if it was not."""
        walks = self.walks.geometry()
        shape = self.worlds, len(self.after), *walks.appearance.shape[-2:]
        absence = torch.empty(shape, dtype=torch.int32, device=walks.depth.device)
        for world in range(self.worlds):
            walk = walks[world : world + 1]
            for question, (after, target) in enumerate(zip(self.after, self.target, strict=True)):
                seen_at = search_last_seen(walk, after, target)
                absence[world, question] = (after - seen_at).where(seen_at != NEVER, NEVER)
        return absence

    @cached_property
    def _revisit_pixels(self) -> Tensor:
        counts = torch.stack([(one >= self.window).sum((1, 2)) for one in self.absence.unbind(1)], 1)
        if not counts.any():
            raise NothingToAsk(
                f"{self.walks.name}: it has no revisit; no question shows a surface that was seen before the latest "
                f"{self.window} frames but not in them, so lower --window or use a walk that returns"
            )
        return counts

    def _choose_questions(self, count: int) -> list[int]:
        shares = self._revisit_pixels.double().mean(0).cpu() / self.absence[0, 0].numel()
        telling = (shares >= _TELLING_SHARE).nonzero()[:, 0]
        if len(telling) < count:
            telling = shares.topk(count).indices.sort().values
        return telling[evenly_spaced(count, len(telling))].tolist()

    def _keep_questions(self, kept: list[int]) -> None:
        self.absence, self._revisit_pixels = self.absence[:, kept], self._revisit_pixels[:, kept]
        super()._keep_questions(kept)

    def prepare(self) -> None:
        self._revisit_pixels  # noqa: B018

    @property
    def shown(self) -> list[int]:
        """In each stretch of the first walk, the question with the most revisit pixels."""
        counts = self._revisit_pixels[0].cpu()
        asked = counts.nonzero()[:, 0] if counts.any() else torch.arange(len(counts))
        return [int(part[counts[part].argmax()]) for part in asked.tensor_split(min(self.examples, len(asked)))]

    def mark(self, question: int, view: View, truth: Episode) -> Marks:
        error, absence = squared_error(view, truth).flatten(1).double(), self.absence[:, question].flatten(1)
        # Bin 0 is for surfaces never seen, and bin 1 for those seen within the window.
        bins = torch.bucketize(absence.contiguous(), self._edges, right=True) + (absence != NEVER)
        values = torch.stack([torch.ones_like(error), error, absence.double()], 1)
        binned = error.new_zeros(len(error), 3, _ABSENCE_BINS + 2)
        return super().mark(question, view, truth) | {
            "by_absence": binned.scatter_add_(2, bins[:, None].expand_as(values), values)
        }

    def total(self, tallies: Marks) -> Marks:
        by_absence = tallies["by_absence"].sum(1)
        pixels, error, _ = by_absence.sum(2).unbind(1)
        return super().total(tallies) | {
            "psnr_all": psnr(error, pixels),
            "revisit_share": tallies["pixels"].sum(1) / pixels,
            "by_absence": by_absence[:, :, 1:],
        }
