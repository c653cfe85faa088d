"""Files of trained place models."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from vin.errors import InputError
from vin.modules.place_backbone import Backbone
from vin.modules.place_encoder import ImageEncoder
from vin.modules.place_images import ImagePlaces
from vin.storage import load_versioned, save_versioned

WEIGHTS_FILE = "weights.pt"
_SHIPPED = Path(__file__).parents[1] / "weights"
_FORMAT = "vin-places", 3
Model = TypeVar("Model", bound=nn.Module)


def save_place_weights(model: nn.Module, path: str | Path, recipe: dict[str, Any] | None = None) -> None:
    """Of a backbone, only the projection and a signature of the network are saved."""
    weights = {name: x.cpu() for name, x in model.state_dict().items() if not name.startswith("backbone.")}
    settings: dict[str, Any] = {}
    if isinstance(model, ImagePlaces):
        settings = {"cell": model.encoder.cell, "wide": model.encoder.wide}
    if isinstance(model, ImagePlaces) and model.backbone is not None:
        settings["backbone"] = {"projection": model.backbone.projection.cpu(), "signature": model.backbone.signature()}
    save_versioned(path, *_FORMAT, {"model": type(model).__name__, "weights": weights, "recipe": recipe, **settings})


def load_place_weights(model: Model, name: str | Path) -> Model:
    """``model`` in eval mode, with the weights of a shipped ``name``, a file or a run's folder."""
    shipped = {path.stem: path for path in sorted(_SHIPPED.glob("learned-places*.pt"))}
    path = shipped.get(str(name), Path(os.path.expanduser(name)))
    if not path.exists():
        raise InputError(f"{name}: there are no such weights; give a file, a run's folder or one of {list(shipped)}")
    saved = load_versioned(path / WEIGHTS_FILE if path.is_dir() else path, *_FORMAT)
    if saved["model"] != type(model).__name__:
        raise InputError(f"{name}: it holds weights for {saved['model']}; this needs those of {type(model).__name__}")
    cell, wide = saved.get("cell", 4), saved.get("wide", False)  # the versions without them had no other
    if isinstance(model, ImagePlaces) and (model.encoder.cell, model.encoder.wide) != (cell, wide):
        model.encoder = ImageEncoder(cell, wide).to(model.belief.threshold)
    weights = saved["weights"]
    if isinstance(model, ImagePlaces) and model.backbone is not None:
        projection = _projection(saved.get("backbone"), model.backbone, name)
        weights |= model.backbone.state_dict(prefix="backbone.") | {"backbone.projection": projection}
    model.load_state_dict(weights)
    return model.eval()


def _projection(saved: dict[str, torch.Tensor] | None, backbone: Backbone, name: str | Path) -> torch.Tensor:
    remedy = f"train with --images.backbone {backbone.name}"
    if saved is None:
        raise InputError(f"{name}: it was trained without a backbone; leave the backbone out, or {remedy}")
    signature = backbone.signature()
    if signature.shape != saved["signature"].shape or not signature @ saved["signature"] > 0.98:
        raise InputError(
            f"{name}: it was trained with another backbone than {backbone.name}; give that one "
            f"(facebook/dinov2-small for the shipped weights), or {remedy}"
        )
    return saved["projection"]
