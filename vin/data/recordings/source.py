"""A recording as its format states it, before the conventions are applied."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from vin.data.episode import Appearance
from vin.data.recordings.lenses import Lens
from vin.geometry import Camera, PinholeCamera


class Stack(Protocol):
    """Images ``[T, ...]`` that may still be on disk. An array is one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, frames: np.ndarray, /) -> np.ndarray: ...


class ColourCamera(NamedTuple):
    """The camera that took the colour, where that is not the depth's."""

    camera: PinholeCamera  # one for all frames, on any grid
    colour_from_depth: np.ndarray  # [4, 4]


@dataclass(frozen=True, eq=False)
class Source:
    """It has colour, features or depth, and depth or poses."""

    camera: Camera  # the depth's, on any grid; intrinsics are float64 [T, 3, 3]
    colour: Stack | None = None  # uint8 [T, H, W, 3]
    features: Stack | None = None  # floats [T, C, h, w]
    depth: Stack | None = None  # [T, H', W']
    depth_scale: float = 1.0  # stored units per metre
    depth_confidence: Stack | None = None
    world_from_camera: np.ndarray | None = None  # [T, 4, 4]; not finite where the pose is unknown
    odom_from_camera: np.ndarray | None = None
    has_reference: np.ndarray | None = None
    up: np.ndarray | None = None  # None where the format does not say
    is_metric: bool = True  # false where the format leaves the unit of the positions open
    is_opengl: bool = False  # whether the poses were stored with OpenGL's camera axes
    states_size: bool = False  # whether the format says which size of image its intrinsics count pixels of
    time_s: np.ndarray | None = None
    lenses: Sequence[Lens | None] | None = None  # one for each frame
    colour_camera: ColourCamera | None = None
    may_be_unregistered: bool = False  # whether the colour may come from a camera that is not stated
    dropped: dict[str, int] = field(default_factory=dict)  # frames already left out, by cause
    notes: tuple[str, ...] = ()  # choices that the reader made for the user

    @property
    def kind(self) -> Appearance:
        return "latent" if self.features is not None else "none" if self.colour is None else "rgb"

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the stored depth, or else of the colour or the features."""
        images = self.depth if self.depth is not None else self.colour
        return (self.camera.width, self.camera.height) if images is None else (images.shape[2], images.shape[1])

    def __len__(self) -> int:
        return next(stack.shape[0] for stack in (self.depth, self.features, self.colour) if stack is not None)
