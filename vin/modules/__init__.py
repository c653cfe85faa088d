"""Layers that stand alone in any PyTorch model."""

from vin.modules.causal_history import causal_history_mask, history_ages, history_from_trajectory
from vin.modules.configurable import Configurable
from vin.modules.directions import direction_harmonics, familiarity
from vin.modules.place_compatibility import ChannelScore, CosineHead, PlaceBelief, PlaceCompatibility
from vin.modules.qh_directional_history import (
    QhDirectionalHistory,
    QhDirectionalHistoryConfig,
    QhDirectionalHistoryFeatures,
    QhDirectionalHistorySpec,
    QhDirectionalWeighting,
)
from vin.modules.splat import Splat, SplatRenderer, splat
from vin.modules.two_view_gauge import Gauge, TwoViewGauge

__all__ = [
    "ChannelScore",
    "Configurable",
    "CosineHead",
    "Gauge",
    "PlaceBelief",
    "PlaceCompatibility",
    "QhDirectionalHistory",
    "QhDirectionalHistoryConfig",
    "QhDirectionalHistoryFeatures",
    "QhDirectionalHistorySpec",
    "QhDirectionalWeighting",
    "Splat",
    "SplatRenderer",
    "TwoViewGauge",
    "causal_history_mask",
    "direction_harmonics",
    "familiarity",
    "history_ages",
    "history_from_trajectory",
    "splat",
]
