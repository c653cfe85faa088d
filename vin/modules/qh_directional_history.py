"""From which directions, and from how far, a target has been viewed so far."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor, nn

from vin.geometry import PoseLike, PoseTW, TargetCurrentFrame, as_pose
from vin.geometry.solver import full_precision
from vin.modules.causal_history import checked_step_mask
from vin.modules.directions import Normalization, check_basis, direction_harmonics, familiarity

__all__ = [
    "QhDirectionalHistory",
    "QhDirectionalHistoryConfig",
    "QhDirectionalHistoryFeatures",
    "QhDirectionalHistorySpec",
    "QhDirectionalWeighting",
]

QhDirectionalWeighting: TypeAlias = Literal["uniform", "exponential_recency"]

# States are taken in blocks, each with only the slots before its end. Small blocks stay in a CPU's cache.
_CPU_BLOCK_PAIRS = 2**16
_GPU_BLOCK_PAIRS = 2**22


@dataclass(frozen=True)
class QhDirectionalHistorySpec:
    """The columns: harmonics by degree and then order, the radius's mean and spread, and the count."""

    names: tuple[str, ...]
    units: tuple[str, ...]
    weighting: QhDirectionalWeighting

    def __post_init__(self) -> None:
        if not len(set(self.names)) == len(self.names) == len(self.units):
            raise ValueError(f"names: got {self.names} with {len(self.units)} units; each needs to be unique, with one")

    @property
    def out_dim(self) -> int:
        return len(self.names)


@dataclass(frozen=True, eq=False)
class QhDirectionalHistoryFeatures:
    """``values`` ``[B, S, F]``, which are 0 wherever ``available`` is false, and the meaning of their columns."""

    values: Tensor
    available: Tensor
    spec: QhDirectionalHistorySpec

    def __post_init__(self) -> None:
        if self.values.shape != self.available.shape or self.values.shape[-1] != self.spec.out_dim:
            raise ValueError(
                f"values and available: got shapes {list(self.values.shape)} and {list(self.available.shape)}; "
                f"both need [B, S, {self.spec.out_dim}]"
            )

    @property
    def moments(self) -> Tensor:
        """The mean harmonics, ``[B, S, (lmax + 1)^2]``."""
        return self.values[..., :-3]


@dataclass(frozen=True, kw_only=True)
class QhDirectionalHistoryConfig:
    """Settings of `QhDirectionalHistory`.

    Args:
        lmax: Every degree from 0 to this is kept.
        normalization: e3nn's scaling of the harmonics.
        weighting: Whether old views count as much as new ones.
        recency_half_life_s: The age that halves a view's weight. Give it with "exponential_recency", and only then.
        direction_epsilon_m: A camera no farther than this from the target has a radius but no direction.
    """

    lmax: int = 2
    normalization: Normalization = "component"
    weighting: QhDirectionalWeighting = "uniform"
    recency_half_life_s: float | None = None
    direction_epsilon_m: float = 1e-6

    def __post_init__(self) -> None:
        check_basis(self.lmax, self.normalization)
        if self.weighting not in get_args(QhDirectionalWeighting):
            raise ValueError(f"weighting: got {self.weighting!r}; it needs 'uniform' or 'exponential_recency'")
        half_life = self.recency_half_life_s
        if self.weighting == "uniform" and half_life is not None:
            raise ValueError(f"recency_half_life_s: got {half_life}; it needs weighting='exponential_recency'")
        if self.weighting != "uniform" and (half_life is None or not 0 < half_life < math.inf):
            raise ValueError(f"recency_half_life_s: got {half_life}; recency weighting needs a positive number")
        if not 0 <= self.direction_epsilon_m < math.inf:
            raise ValueError(f"direction_epsilon_m: got {self.direction_epsilon_m}; it needs metres from 0")

    @property
    def target_type(self) -> type[QhDirectionalHistory]:
        return QhDirectionalHistory

    @property
    def feature_names(self) -> tuple[str, ...]:
        harmonics = (
            f"sh_l{degree}_m{order}" for degree in range(self.lmax + 1) for order in range(-degree, degree + 1)
        )
        return (*harmonics, "radial_mean_m", "radial_std_m", "selected_count")

    @property
    def out_dim(self) -> int:
        return (self.lmax + 1) ** 2 + 3


def _root(square: Tensor) -> Tensor:
    """A square root whose gradient at zero is zero."""
    is_zero = square == 0
    return square.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)


def _block_size(step_mask: Tensor) -> int:
    if torch.compiler.is_compiling() or not step_mask.numel():
        return max(1, step_mask.shape[1])
    return max(1, (_CPU_BLOCK_PAIRS if step_mask.is_cpu else _GPU_BLOCK_PAIRS) // step_mask.numel())


def _check(name: str, value: Tensor | PoseTW, shape: tuple[int, ...]) -> None:
    if value.shape != shape:
        raise ValueError(f"{name}: got shape {list(value.shape)}; it needs {list(shape)}")
    if name.endswith("mask") and value.dtype != torch.bool:
        raise ValueError(f"{name}: got {value.dtype}; it needs torch.bool")


class QhDirectionalHistory(nn.Module):
    """Summarise, for each state, where the cameras before it stood around the target. It has no parameters.

    With ``c`` a camera's centre in the state's target frame, the columns are the weighted means of the real harmonics
    ``Y(c / |c|)``, the weighted mean and standard deviation of ``|c|``, and the number of cameras.
    """

    def __init__(self, config: QhDirectionalHistoryConfig | None = None) -> None:
        from e3nn.o3 import SphericalHarmonics  # it takes a second to import

        super().__init__()
        self.config = config = config or QhDirectionalHistoryConfig()
        units = ("1",) * (config.out_dim - 3) + ("m", "m", "1")
        self.spec = QhDirectionalHistorySpec(config.feature_names, units, config.weighting)
        self.basis = SphericalHarmonics(
            list(range(config.lmax + 1)), normalize=True, normalization=config.normalization
        )

    @property
    def out_dim(self) -> int:
        return self.spec.out_dim

    def forward(
        self,
        history_pose_relative_root: PoseLike,
        history_mask: Tensor,
        step_mask: Tensor,
        *,
        root_pose_world: PoseLike,
        target_current_frame: TargetCurrentFrame,
        history_age_s: Tensor | None = None,
    ) -> QhDirectionalHistoryFeatures:
        """Summarise each state's strictly earlier cameras. What the masks leave out may hold anything.

        Args:
            history_pose_relative_root: Root-from-camera poses ``[B, S, S]``: slot ``j`` as state ``s`` knows it.
            history_mask: ``[B, S, S]``, true exactly where state ``s`` is realized and ``j < s``.
            step_mask: ``[B, S]``, true for realized states and false for padding.
            root_pose_world: World-from-root poses ``[B]``.
            target_current_frame: Each state's frame, ``[B, S]``.
            history_age_s: ``[B, S, S]``, seconds. Give it with recency weighting, and only then.
        """
        history = as_pose(history_pose_relative_root, "history_pose_relative_root")
        world_from_root = as_pose(root_pose_world, "root_pose_world")
        world_from_frame = as_pose(target_current_frame.t_world_frame, "target_current_frame")
        if step_mask.ndim != 2:
            raise ValueError(f"step_mask: got shape {list(step_mask.shape)}; it needs [B, S]")
        batch, steps = step_mask.shape
        _check("step_mask", step_mask, (batch, steps))
        _check("history_mask", history_mask, (batch, steps, steps))
        _check("history_pose_relative_root", history, (batch, steps, steps))
        _check("root_pose_world", world_from_root, (batch,))
        _check("target_current_frame", world_from_frame, (batch, steps))
        if (history_age_s is None) != (self.config.weighting == "uniform"):
            advice = "needs the ages" if history_age_s is None else "takes no ages"
            raise ValueError(f"history_age_s: the weighting is {self.config.weighting!r}, which {advice}")
        if history_age_s is not None:
            _check("history_age_s", history_age_s, (batch, steps, steps))
        step_mask = checked_step_mask(step_mask, history_mask, history_age_s)

        count = step_mask * torch.arange(steps, device=step_mask.device)
        has_history = count > 0
        # In float32 a radius of 1,000 m is known to 0.1 mm, which is too coarse for its spread.
        precise = torch.float32 if step_mask.is_mps else torch.float64
        world_from_root = world_from_root[:, None].where(has_history).to(precise)
        frame_from_world = world_from_frame.where(has_history).to(precise).inverse()
        frame_from_root = frame_from_world.compose(world_from_root)

        blocks, start = [], 0
        with full_precision(step_mask):
            for positions in history.t.split(_block_size(step_mask), 1):
                stop = start + positions.shape[1]
                mask = history_mask[:, start:stop, :stop]
                ages = None if history_age_s is None else history_age_s[:, start:stop, :stop]
                blocks.append(self._summarise(frame_from_root[:, start:stop], positions[:, :, :stop], mask, ages))
                start = stop
        values = torch.cat([torch.cat(blocks, 1), count[..., None].to(history.dtype)], -1)
        has_direction = (values[..., :1] != 0).expand(-1, -1, self.out_dim - 3)  # degree 0 is a positive constant
        available = torch.cat([has_direction, torch.stack([has_history, has_history, step_mask], -1)], -1)
        return QhDirectionalHistoryFeatures(values, available, self.spec)

    def _weights(self, support: Tensor, ages: Tensor | None, dtype: torch.dtype) -> Tensor:
        """They sum to 1 over each row's ``support``, or to 0 if it is empty."""
        weights = support.to(dtype)
        if ages is not None and self.config.recency_half_life_s is not None and ages.numel():
            ages = ages.to(torch.promote_types(ages.dtype, dtype))
            youngest = ages.detach().where(support, torch.inf).amin(-1, keepdim=True)
            weights = weights * torch.exp2(
                (youngest - ages).where(support, 0).to(dtype) / self.config.recency_half_life_s
            )
        return weights / weights.sum(-1, keepdim=True).clamp_min(1)

    def _summarise(self, frame_from_root: PoseTW, positions: Tensor, mask: Tensor, ages: Tensor | None) -> Tensor:
        """The moments ``[B, S, F - 1]`` of root-frame ``positions`` ``[B, S, J, 3]``."""
        dtype = positions.dtype
        positions = positions.mT.to(frame_from_root.dtype, memory_format=torch.contiguous_format, copy=True)
        positions = positions.masked_fill_(~mask[:, :, None], 0)
        centres = frame_from_root.R @ positions + frame_from_root.t[..., None]  # [B, S, 3, J]
        radii = _root((centres * centres).sum(2))
        weights = self._weights(mask, ages, radii.dtype)
        mean = (weights * radii).sum(-1, keepdim=True)
        spread = _root((weights * (radii - mean).square()).sum(-1, keepdim=True))

        has_direction = mask & (radii.to(dtype) > self.config.direction_epsilon_m)
        harmonics = self.basis(torch.stack(centres.to(dtype).unbind(2), -1))  # all finite, so a weight of 0 is enough
        moments = (self._weights(has_direction, ages, dtype)[:, :, None] @ harmonics).squeeze(2)
        return torch.cat([moments, mean.to(dtype), spread.to(dtype)], -1)

    def novelty(
        self, features: QhDirectionalHistoryFeatures, candidates: Tensor, target_current_frame: TargetCurrentFrame
    ) -> Tensor:
        """Score viewpoints by how new their direction is, for choosing the next view.

        Args:
            features: What `forward` gave for the same frames.
            candidates: Camera positions in the world, ``[B, S, N, 3]``; ``B`` and ``S`` may be 1.
            target_current_frame: ``[B, S]``.

        Returns:
            ``[B, S, N]``, from 0 (every view so far came from there) to 1 (opposite to them all, or no view yet).
            Padded states, and candidates with no direction, score 0.
        """
        if candidates.ndim != 4 or candidates.shape[-1] != 3:
            raise ValueError(f"candidates: got shape {list(candidates.shape)}; it needs [B, S, N, 3]")
        is_realized, config = features.available[..., -1], self.config
        world_from_frame = target_current_frame.t_world_frame.where(is_realized)[:, :, None]
        offsets = candidates - world_from_frame.t
        counts = is_realized[..., None] & (offsets.abs() < torch.inf).all(-1)
        vectors = world_from_frame.inverse().rotate(offsets.where(counts[..., None], 0))
        harmonics = direction_harmonics(
            vectors, config.lmax, normalization=config.normalization, epsilon=config.direction_epsilon_m
        )
        known = familiarity(features.moments[:, :, None], harmonics, normalization=config.normalization)
        return (1 - known) * (harmonics[..., 0] != 0)
