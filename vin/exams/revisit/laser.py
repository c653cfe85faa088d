"""The revisit exam on laser scans."""

from __future__ import annotations

import numpy as np
import torch
from scipy.spatial import KDTree

from vin.data import Episode
from vin.data.recordings import Recording
from vin.exams.revisit.task import Marks, NothingToAsk, Task
from vin.exams.revisit.walks import Walks
from vin.memory import View

_AHEAD, _NEAR, _AWAY = 4.0, 1.0, 20.0  # metres: of path to the target, to an old pose, and of path since that pose
_LONGEST, _HIT_METRES, _HIT_FRACTION = 30.0, 0.1, 0.02
_QUESTIONS = 60  # at least, if the walk has as many


def _questions(position: np.ndarray, lookahead: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Evenly spaced pairs of frames of the path ``[T, 2]`` whose second frame returns to a place."""
    path = np.r_[0, np.linalg.norm(np.diff(position, axis=0), axis=1).cumsum()]
    target = np.searchsorted(path, path + _AHEAD) if lookahead is None else np.arange(len(path)) + lookahead
    after = np.flatnonzero(target < len(path))
    visited = np.unique(path.round(2), return_index=True)[1]  # a robot at rest counts once
    tree = KDTree(position[visited])
    first = [visited[min(tree.query_ball_point(position[frame], _NEAR))] for frame in target[after]]
    after = after[path[target[after]] - path[first] >= _AWAY]
    after = after[:: max(len(after) // _QUESTIONS, 1)]
    return after, target[after]


class LaserTask(Task):
    """Questions 4 m of path ahead, where that lies within 1 m of a pose at least 20 m of path before.

    `beams_hit` is the share of the returns under 30 m that are predicted within 10 cm or 2 %.

    Args:
        source: One walk.
        lookahead: A number of scans, in place of the 4 m.
        window: For the hand-written ``window``; by default an eighth of the walk.
    """

    measure = "beams_hit"

    def __init__(self, source: Episode | Recording, lookahead: int | None = None, window: int | None = None) -> None:
        self.walks = Walks(source, "cpu")
        poses = self.walks.world_from_camera
        if self.walks.worlds != 1:
            raise ValueError(f"episode: got {self.walks.worlds} walks; each has its own questions, so give one")
        known = np.flatnonzero(source.has_reference) if isinstance(source, Recording) else np.arange(poses.shape[1])
        after, target = _questions(poses.t[0, known, :2].numpy(), lookahead)
        if not len(after):
            raise NothingToAsk(
                f"{self.walks.name}: it has no revisit; a question needs a pose within {_NEAR:g} m of one visited at "
                f"least {_AWAY:g} m of path before, so use a longer log or one that returns"
            )
        super().__init__(poses, known[after].tolist(), known[target].tolist(), window or max(poses.shape[1] // 8, 1))
        self.located = known.tolist()
        if not any(self._returns(self.truth(question)).any() for question in range(len(after))):
            raise NothingToAsk(f"{self.walks.name}: no scan that is asked for has a return under {_LONGEST:g} m")

    def clip(self, start: int, stop: int) -> Episode:
        return self.walks.clip(start, stop)

    @staticmethod
    def _returns(truth: Episode) -> torch.Tensor:
        return (truth.depth > 0) & (truth.depth < _LONGEST)

    def mark(self, question: int, view: View, truth: Episode) -> Marks:
        returns, answer = self._returns(truth), torch.zeros_like(truth.depth) if view.depth is None else view.depth
        is_near = (answer - truth.depth).abs() <= (_HIT_FRACTION * truth.depth).clamp_min(_HIT_METRES)
        return {"hits": (returns & is_near & (answer > 0)).sum((1, 2, 3)), "returns": returns.sum((1, 2, 3))}

    def total(self, tallies: Marks) -> Marks:
        return {self.measure: tallies["hits"].sum(1).double() / tallies["returns"].sum(1)}
