"""Up to format version 4 places were recognised by a small network of their own, and verified by thresholds."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vin.memory.learned.close import Closer
from vin.memory.learned.settings import ClosureSettings

_OVERLAP = 0.4  # the default of the setting ``closure_overlap``


def upgrade_closer(weights: Mapping[str, Tensor], prefix: str, settings: Mapping[str, Any]) -> dict[str, Tensor]:
    """The ``weights``, with an untrained closer whose verifier asks for the overlap that the ``settings`` did.

    A subclass's file need not hold the settings, so the kind of appearance is read from the encoder's weights.
    """
    if (first := weights.get(f"{prefix}encoder.net.weight")) is not None:
        channels = first.shape[1] - 1
        appearance = "labels" if channels else "none"
    else:
        channels = weights[f"{prefix}encoder.net.0.weight"].shape[1] - 4
        appearance = "rgb" if channels == 3 and settings.get("appearance") != "latent" else "latent"
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        closer = Closer(ClosureSettings(channels, appearance, 1, (), 1, 1.0, False, True, True, True))
    first_weights = closer.state_dict(prefix=f"{prefix}closer.")
    overlap = torch.tensor(float(settings.get("closure_overlap", _OVERLAP)))
    first_weights[f"{prefix}closer.verifier.levels"][0] = overlap.logit(1e-3)
    retired = f"{prefix}place_encoder.", f"{prefix}closer.compatibility."
    return first_weights | {name: x for name, x in weights.items() if not name.startswith(retired)}
