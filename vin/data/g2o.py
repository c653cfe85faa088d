"""Pose graphs in the g2o text format, in the plane or in space."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from vin.data.recordings.text import parse_numbers, read_lines
from vin.errors import InputError
from vin.geometry.pose_graph import Edges

_NUMBERS = {"VERTEX_SE2": 4, "EDGE_SE2": 11, "VERTEX_SE3:QUAT": 8, "EDGE_SE3:QUAT": 30}
# By the numbers in a pose: where each of our errors is among the file's, and the file's per unit of ours.
_ERRORS: dict[int, tuple[list[int], list[float]]] = {
    3: ([2, 0, 1], [1, 1, 1]),
    7: ([3, 4, 5, 0, 1, 2], [0.5, 0.5, 0.5, 1, 1, 1]),
}


class G2oGraph(NamedTuple):
    """A batch of one graph, in float64, with its nodes in the order of their ids."""

    ids: Tensor
    """``[P]``"""
    poses: Tensor | None
    """``[1, P, 3]``: yaw, x, y; in space ``[1, P, 12]``, as in a `PoseTW`. None unless the file gives every node's."""
    edges: Edges
    fixed: Tensor | None
    """``[1, P]``, if the file has FIX lines."""


def _read_rows(path: str | Path) -> tuple[dict[str, list[np.ndarray]], list[int]]:
    """The numbers of the ``VERTEX``, ``EDGE`` and ``FIX`` lines, and the edges' lines."""
    rows: dict[str, list[np.ndarray]] = {"VERTEX": [], "EDGE": [], "FIX": []}
    edge_lines, spaces = [], set()
    for line, (tag, *fields) in read_lines(path):
        if tag not in (*_NUMBERS, "FIX"):
            raise InputError(
                f"{path}, line {line}: it starts with {tag[:40]!r}; only {', '.join(_NUMBERS)}, FIX are read"
            )
        kind, _, space = tag.partition("_")
        spaces |= {space} - {""}
        if len(spaces) > 1:
            raise InputError(
                f"{path}, line {line}: {tag} follows lines of the other kind; a graph is planar or it is not"
            )
        numbers, needed = parse_numbers(fields, path, line), _NUMBERS.get(tag, len(fields))
        if len(numbers) != needed or not np.isfinite(numbers).all():
            raise InputError(
                f"{path}, line {line}: {tag} has {' '.join(fields)[:80]}; it needs {needed} finite numbers"
            )
        if space == "SE3:QUAT" and not 0.9 < np.hypot.reduce(numbers[4 + (kind == "EDGE") :][:4]) < 1.1:
            raise InputError(f"{path}, line {line}: the quaternion is not of unit length; it needs x y z qx qy qz qw")
        rows[kind].append(numbers)
        edge_lines += [line] * (kind == "EDGE")
    if not edge_lines:
        raise InputError(f"{path}: it has no EDGE_SE2 or EDGE_SE3:QUAT line; a pose graph needs edges")
    return rows, edge_lines


def _poses(numbers: np.ndarray) -> np.ndarray:
    if numbers.shape[1] == 3:
        return numbers[:, [2, 0, 1]]
    return np.c_[Rotation.from_quat(numbers[:, 3:]).as_matrix().reshape(-1, 9), numbers[:, :3]]


def read_g2o(path: str | Path) -> G2oGraph:
    """Read the vertices and edges of ``SE2`` or of ``SE3:QUAT``, and ``FIX`` lines.

    Any other line is refused: it would change the optimum. In space, g2o's error is the vector part of a quaternion;
    the information is converted to that of a rotation vector, which is twice as long while it is small.
    """
    rows, edge_lines = _read_rows(path)
    edges = np.stack(rows["EDGE"])
    width = 3 if edges.shape[1] == _NUMBERS["EDGE_SE2"] else 7
    vertices, (order, units) = np.reshape(rows["VERTEX"], (-1, 1 + width)), _ERRORS[width]
    ids = np.union1d(vertices[:, 0], edges[:, :2])
    if len(np.unique(vertices[:, 0])) < len(vertices) or np.abs(ids).max() >= 2**53 or (ids % 1).any():
        raise InputError(f"{path}: a node's id is repeated, fractional or over 2**53; number the nodes afresh")

    information = np.zeros((len(edges), len(order), len(order)))
    upper, lower = np.triu_indices(len(order))
    information[:, upper, lower] = information[:, lower, upper] = edges[:, 2 + width :]
    eigenvalues = np.linalg.eigvalsh(information)
    if (indefinite := eigenvalues[:, 0] < -1e-6 * np.abs(eigenvalues).max(1)).any():
        raise InputError(
            f"{path}, line {edge_lines[indefinite.argmax()]}: the information has a negative eigenvalue; "
            "it needs the upper triangle row by row, with the position first (xx xy xt yy yt tt)"
        )
    information = information[:, order][:, :, order] * np.outer(units, units)
    fields_of_edges = np.searchsorted(ids, edges[:, :2]), _poses(edges[:, 2 : 2 + width]), information
    poses = vertices[vertices[:, 0].argsort(), 1:]
    return G2oGraph(
        torch.from_numpy(ids).long(),
        torch.from_numpy(_poses(poses)).contiguous()[None] if len(poses) == len(ids) else None,
        Edges(*(torch.from_numpy(field).contiguous()[None] for field in fields_of_edges)),
        torch.from_numpy(np.isin(ids, np.concatenate(rows["FIX"])))[None] if rows["FIX"] else None,
    )
