"""What a read draws on, and what it is asked."""

from typing import NamedTuple

from torch import Tensor

from vin.geometry import Camera, PoseTW
from vin.memory.learned.grids import Size
from vin.memory.learned.keyframes import Keyframes
from vin.modules.table import Table


class Scene(NamedTuple):
    """All that a read may draw on, in the map's frame. The pending frames follow the committed rows of both tables.

    Each row's ``birth`` is the time from which a question may use it.
    """

    cells: Table
    keyframes: Keyframes
    camera: Camera  # of the kind that took the keyframes, on the grid of their intrinsics
    light: Tensor  # see `light`


class Questions(NamedTuple):
    """Views ``[B, Q]`` of a scene."""

    map_from_target: PoseTW
    camera: Camera
    time: Tensor

    @property
    def size(self) -> Size:
        return self.camera.height, self.camera.width

    def knows(self, rows: Table) -> Tensor:
        """The rows ``[B, Q, N]`` that each may use."""
        return rows.mask[:, None] & (rows["birth"][:, None] <= self.time[..., None])
