"""Lens distortion, and the pinhole view that is left when it is removed."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.polynomial.polynomial import polyval

from vin.errors import InputError

_ZOOMS = np.geomspace(1, 4, 400)


class Lens(Protocol):
    """Takes the directions ``x / z, y / z`` to where the lens puts them."""

    def __hash__(self) -> int: ...

    def __call__(self, x: np.ndarray, y: np.ndarray, /) -> tuple[np.ndarray, np.ndarray]: ...


@dataclass(frozen=True)
class PolynomialLens:
    """Radial and tangential distortion. The radial gain is a ratio of polynomials in the squared radius."""

    radial: tuple[float, ...]
    p1: float
    p2: float
    divisor: tuple[float, ...] = ()

    def __call__(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        squared = x * x + y * y
        radial = polyval(squared, [1, *self.radial]) / polyval(squared, [1, *self.divisor])
        return (
            x * radial + 2 * self.p1 * x * y + self.p2 * (squared + 2 * x * x),
            y * radial + 2 * self.p2 * x * y + self.p1 * (squared + 2 * y * y),
        )


@dataclass(frozen=True)
class FisheyeLens:
    """OpenCV's fisheye: the radius is an odd polynomial of the angle from the axis."""

    k1: float
    k2: float
    k3: float
    k4: float

    def __call__(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        radius = np.hypot(x, y).clip(1e-12)
        angle = np.arctan(radius)
        gain = angle * polyval(angle**2, [1, self.k1, self.k2, self.k3, self.k4]) / radius
        return x * gain, y * gain


def opencv_lens(coefficients: Sequence[float]) -> Lens | None:
    """From coefficients in OpenCV's order; None if they bend nothing."""
    k1, k2, p1, p2, *others = map(float, coefficients)
    return PolynomialLens((k1, k2, *others[:1]), p1, p2, tuple(others[1:])) if any(coefficients) else None


def filling_zoom(lens: Lens, focal: np.ndarray, centre: np.ndarray, name: str | Path) -> float:
    """The least gain in focal length at which the picture fills all of the undistorted view.

    ``focal`` and ``centre`` ``[2]`` are fractions of the picture's width and height, from its corner.
    """
    along, ends = np.tile(np.linspace(0, 1, 17), 2), np.repeat([0.0, 1.0], 17)
    border = np.stack([np.r_[along, ends], np.r_[ends, along]], -1)
    with np.errstate(all="ignore"):
        bent = np.stack(lens(*np.moveaxis((border - centre) / focal / _ZOOMS[:, None, None], -1, 0)), -1)
        is_inside = (np.abs(bent * focal + centre - 0.5) < 0.5 + 1e-9).all((1, 2))
        # Far from the axis a polynomial folds back, and would show the middle of the picture a second time.
        is_unfolded = (np.diff(np.linalg.norm(bent, axis=-1), axis=0) <= 0).all(1)
    fits = np.logical_and.accumulate((is_inside[:-1] & is_unfolded)[::-1])[::-1]
    if not fits.any():
        raise InputError(f"{name}: its lens distortion leaves next to nothing of the picture; check the coefficients")
    return float(_ZOOMS[fits.argmax()])
