"""A run that trained a learned memory of format versions 1 to 4 goes on."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from torch import Tensor

from vin.errors import InputError
from vin.memory.learned import LearnedMemory
from vin.memory.loading import FORMAT, VERSION
from vin.memory.migration.memories import learned_inside, renamed, upgrade_settings
from vin.storage import load_versioned

_PARTS = {"sharpener_widths": "sharpener", "retoucher_widths": "retoucher", "ranger_width": "ranger"}


def upgrade_config(config: dict[str, Any], checkpoint: Path) -> dict[str, Any]:
    """A run's config, in today's names. Its ``checkpoint`` tells whose it is, and has the parts that it named."""
    try:
        saved = load_versioned(checkpoint, FORMAT, VERSION)
    except InputError:  # another experiment's, or none was written; if it is damaged, the run says so
        saved = {"format_version": VERSION}
    inside, memory = learned_inside(saved), config.get("memory")
    if not isinstance(memory, dict):
        return config
    if inside or str(memory.get("class_path")).endswith(".LearnedMemory"):
        config = config | {
            "memory": memory | {"init_args": upgrade_settings(LearnedMemory, memory.get("init_args", {}))}
        }
    if config.get("experiment") in ("decoder", "surface", "match"):
        config = _as_warm_up(config, saved.get("settings", {}))
    if inside and (rates := config.get("optimizer", {}).get("rates")):
        config = config | {"optimizer": config["optimizer"] | {"rates": _rates(rates, list(saved["weights"]), inside)}}
    return config


def upgrade_checkpoint(
    checkpoint: dict[str, Any], weights: Mapping[str, Tensor], groups: Sequence[Mapping[str, Any]]
) -> None:
    """Put in the ``weights`` that were loaded from it, and carry their optimiser states into today's ``groups``."""
    if not (inside := learned_inside(checkpoint)) or "optimizer_states" not in checkpoint:
        return
    optimizer = checkpoint["optimizer_states"][0]
    pairs = (pair for group in optimizer["param_groups"] for pair in zip(group["names"], group["params"], strict=True))
    kept = {renamed(name, inside): optimizer["state"][index] for name, index in pairs if index in optimizer["state"]}
    order = {name: index for index, name in enumerate(name for group in groups for name in group["names"])}
    checkpoint["state_dict"] = dict(weights)
    checkpoint["optimizer_states"][0] = {
        "state": {index: kept[name] for name, index in order.items() if name in kept},
        "param_groups": [
            {**optimizer["param_groups"][0], **group, "params": [order[name] for name in group["names"]]}
            for group in groups
        ],
    }


def _as_warm_up(config: dict[str, Any], memory: Mapping[str, Any]) -> dict[str, Any]:
    """An experiment that trained one part is now a run with one warm-up stage, and no joint training."""
    kind, trainer = config["experiment"], config["trainer"]
    stage: dict[str, Any] = {name: config[name] for name in ("batches", "views") if name in config}
    stage |= {"steps": trainer["max_steps"] or 2**31, "init_args": {"trust_poses": memory.get("trust_poses", True)}}
    stage["parts"] = [f"decoder.{part}.*" for name, part in _PARTS.items() if config.get(name)]
    if config.get("ranger_width"):
        kind, stage["columns"] = "ranges", 1
    kept = {name: x for name, x in config.items() if name not in (*_PARTS, *stage, "surface_widths")}
    return kept | {"experiment": "revisit", "warm_up": {kind: stage}, "trainer": trainer | {"max_steps": 0}}


def _rates(rates: Mapping[str, float], names: list[str], inside: list[str]) -> dict[str, float]:
    """Patterns that match the same weights under their new names; failing one, those names."""
    today = {name: re.sub(r"tracker\.odometry\..*", "tracker.log_walk", renamed(name, inside)) for name in names}
    upgraded: dict[str, float] = {}
    for pattern, rate in rates.items():
        meant, moved = {new for name, new in today.items() if fnmatchcase(name, pattern)}, renamed(pattern, inside)
        for key in [moved] if meant == {new for new in today.values() if fnmatchcase(new, moved)} else sorted(meant):
            upgraded.setdefault(key, rate)
    return upgraded
