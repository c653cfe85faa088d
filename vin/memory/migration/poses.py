"""Up to format version 4 a state's places and edges had a yaw and a translation. They become whole poses."""

from typing import Any

import torch
from torch import Tensor

from vin.geometry import PoseTW, rigid
from vin.memory.learned.atlas import NO_INFORMATION
from vin.memory.learned.belief import DRIFTS, FIRST_SPREADS, HOLDS, Belief
from vin.memory.learned.encode import untracked
from vin.memory.learned.recognise import no_descriptors
from vin.memory.state import Contents
from vin.modules.cells import move
from vin.modules.table import Table

_OLD_BELIEF = ("jitter", "wobble", "exact", "pace", "swerve")
_OLD_WALK = (0.05, 0.2, 0.08, 0.08)
_TILT_NOISE = 1e-3  # radians; gravity held the tilt of those edges


def upgrade_poses(contents: Contents) -> Contents:
    """A place now has a camera's axes, and cells are in the map's frame. The odometry's noise is estimated afresh."""
    old: dict[str, Any] = dict(contents)
    places, edges, keyframes, pending, steps = (old[x] for x in ("places", "edges", "keyframes", "pending", "steps"))
    anchors, camera = _whole(places["anchor"]), PoseTW.level_camera(steps.new_zeros(()), steps.new_zeros(3))

    information = edges["information"].new_zeros(*edges.mask.shape, 6, 6)
    information[..., 2:, 2:] = edges["information"]
    is_measured = edges["information"][..., 0, 0] > 2 * NO_INFORMATION
    information[..., 0, 0] = information[..., 1, 1] = torch.where(is_measured, _TILT_NOISE**-2, NO_INFORMATION)
    carry, motion = rigid.adjoint(camera.matrix()), camera.inverse() @ _whole(edges["motion"]) @ camera
    edges = edges.update(motion=motion.tensor(), information=carry.mT @ information @ carry)
    places = Table({"anchor": (anchors @ camera).tensor(), "reach": places["reach"]}, places.mask)

    belief = Belief.empty(steps)
    drift = (steps > 1) * (1 - old.get("exact", 0 * steps))
    belief = belief._replace(
        steps=steps.clamp_max(1),
        axis=PoseTW(old["pose"]).R[:, 2],
        verdict=torch.where(drift >= 1, DRIFTS, HOLDS) * steps.clamp_max(1),
        warp=old.get("warp", belief.warp),
        log_scale_spread=old.get("wobble", belief.log_scale_spread),
    )
    columns = {name: x for name, x in pending.columns.items() if name != "scale"}
    return {name: x for name, x in old.items() if name not in _OLD_BELIEF} | {
        **belief._asdict(),
        **{name: _whole(old[name]).tensor() for name in ("home", "correction")},
        "places": places.update(doubt=belief.doubt[:, None].expand(-1, places.rows, -1).clone()),
        "edges": edges,
        "descriptors": no_descriptors(keyframes),
        "cells": move(old["cells"], anchors),
        "keyframes": keyframes.update(pose=(camera.inverse() @ PoseTW(keyframes["pose"])).tensor()),
        "pending": Table(columns | untracked(pending["pose"]), pending.mask),
    }


def upgrade_walk(constant: Tensor) -> Tensor:
    """A head's constants for yaw, forward, sideways and up, as `Tracker.log_walk` about a camera's axes."""
    yaw, forward, sideways, up = 3 * (constant / 3).tanh() + constant.new_tensor(_OLD_WALK).log()
    return torch.stack([yaw, yaw, yaw, sideways, up, forward]) - constant.new_tensor(
        FIRST_SPREADS[0]
    ).log().repeat_interleave(3)


def _whole(poses: Tensor) -> PoseTW:
    return PoseTW.from_yaw(poses[..., 0], poses[..., 1:])
