"""Which way is up, from how the cameras were carried."""

import numpy as np
from scipy.optimize import minimize

_AXES = np.array([[0.0, 0, 1], [0, 1, 0], [0, -1, 0], [0, 0, -1], [1, 0, 0], [-1, 0, 0]])
_USUAL_UP = np.array([0, -np.cos(0.25), -np.sin(0.25)])  # as a camera sees it: upright, and looking a little down

# In nats: the world's z is the likeliest to be up, then its other axes, then any direction.
_AGAINST_AXES, _AGAINST_TILT = np.array([0, 0.7, 0.7, 0.8, 1.3, 1.3]), 1.9
_STEADY, _LEVEL = 0.02, 0.15  # variances that tell nothing: of up as the camera sees it, and the share of climbing


def find_up(poses: np.ndarray) -> np.ndarray:
    """The direction that cameras ``[T, 4, 4]`` turn about, travel across and stand upright along."""
    mean_rotation, positions = poses[:, :3, :3].mean(0), poses[:, :3, 3] - poses[:, :3, 3].mean(0)
    spread = positions.T @ positions
    spread = spread / spread.trace() if spread.trace() > 1e-18 else np.zeros((3, 3))

    def cost(direction: np.ndarray) -> float:
        up = direction / np.linalg.norm(direction)
        seen = up @ mean_rotation
        return np.log(1 - seen @ seen + _STEADY) + np.log(up @ spread @ up + _LEVEL) - 3 * seen @ _USUAL_UP

    costs = np.array([cost(axis) for axis in _AXES])
    fitted = minimize(cost, _AXES[costs.argmin()])
    costs += _AGAINST_AXES
    return fitted.x / np.linalg.norm(fitted.x) if fitted.fun + _AGAINST_TILT < costs.min() else _AXES[costs.argmin()]
