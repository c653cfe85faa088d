"""Settings of the gauge experiment. Nothing here imports torch."""

from dataclasses import dataclass, field
from typing import Literal

from vin.training.config import RunSettings, require


@dataclass
class GaugeSettings(RunSettings):
    """Every encoder, start, learning rate and seed is trained side by side, in one run.

    Args:
        encoders: The kinds of network.
        starts: Where refinement starts. direct is the baseline: the network regresses the target, with no gauge layer.
        rate_factors: The grid of learning rates, as factors on optimizer.lr. Each start keeps its best.
        seeds: Paired repeats. Within one, all networks of a kind share their first weights and all their batches.
        hidden: Features per view.
        views: Views in a scene.
        batch: Scenes in a step.
        refinement_steps: The solver's steps, the same for every start.
    """

    experiment: str = "gauge"
    encoders: list[Literal["mlp", "gru"]] = field(default_factory=lambda: ["mlp", "gru"])
    starts: list[Literal["direct", "random", "supervised", "two-view"]] = field(
        default_factory=lambda: ["direct", "random", "supervised", "two-view"]
    )
    rate_factors: list[float] = field(default_factory=lambda: [0.3, 1.0, 3.0])
    seeds: int = 8
    hidden: int = 24
    views: int = 40
    batch: int = 16
    refinement_steps: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("encoders", "starts", "rate_factors"):
            values = getattr(self, name)
            require(0 < len(values) == len(set(values)), name, values, "a list that is not empty and has no repeats")
        require(min(self.rate_factors) > 0, "rate_factors", self.rate_factors, "positive numbers")
        for name, least in (("seeds", 1), ("hidden", 1), ("views", 2), ("batch", 1), ("refinement_steps", 0)):
            require(getattr(self, name) >= least, name, getattr(self, name), f"{least} or more")
