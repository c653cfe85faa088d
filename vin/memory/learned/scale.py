"""Poses without depth come in any unit, so the map has its own: the first depth that is found counts as `USUAL_DEPTH`.

A ``scale`` ``[B]`` is the map's units in one of the poses'. It is 0 until some frame shows parallax. Until then the
camera's path is shrunk to next to nothing, which makes the map a panorama. It is None where depth is given.
"""

from dataclasses import replace

import torch
from torch import Tensor

from vin.geometry import PoseTW
from vin.memory.learned.state import Committed
from vin.modules.table import align

USUAL_DEPTH = 2.0  # that of a room in metres, which the settings' defaults suit
_PANORAMA = 2.0**-30


def to_map(poses: PoseTW, scale: Tensor | None) -> PoseTW:
    return poses if scale is None else PoseTW(_stretched(poses.tensor(), path_scale(scale)))


def from_map(poses: PoseTW, scale: Tensor | None) -> PoseTW:
    return poses if scale is None else PoseTW(_stretched(poses.tensor(), 1 / path_scale(scale)))


def lengths_from_map(lengths: Tensor, scale: Tensor | None) -> Tensor:
    """Depths or points. Those of a panorama mean nothing, and stay as they are."""
    return lengths if scale is None else lengths / align(scale.where(scale > 0, 1), lengths)


def path_scale(scale: Tensor) -> Tensor:
    return scale.where(scale > 0, _PANORAMA)


def settle(committed: Committed, depth: Tensor) -> Committed:
    """Where ``depth`` ``[B]`` is not 0 it sets the scale, and the panorama's keyframes move to where they were taken.

    Its cells were at no true depth, and go.
    """
    assert committed.scale is not None
    found, atlas, keyframes = depth > 0, committed.atlas, committed.keyframes
    scale = (USUAL_DEPTH / depth).where(found, committed.scale)
    factor = path_scale(scale) / path_scale(committed.scale)
    places = atlas.places.update(anchor=_stretched(atlas.places["anchor"], factor))
    edges = atlas.edges.update(motion=_stretched(atlas.edges["motion"], factor))
    table = keyframes.table.update(pose=_stretched(keyframes.table["pose"], factor))
    return replace(
        committed,
        cells=committed.cells.keep(~found[:, None]),
        atlas=replace(atlas, places=places, edges=edges),
        keyframes=replace(keyframes, table=table),
        scale=scale,
    )


def _stretched(poses: Tensor, factor: Tensor) -> Tensor:
    return torch.cat([poses[..., :-3], poses[..., -3:] * align(factor, poses).to(poses)], -1)
