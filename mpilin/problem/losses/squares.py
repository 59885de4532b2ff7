"""Least squares regression."""

from typing import NamedTuple

import numpy as np

from mpilin.jit.compile import inline_methods
from mpilin.problem.family import Family, Likelihood


@inline_methods
class SquaredError(NamedTuple):
    """Half the squared error: l(y, z) = (y - z)^2 / 2."""

    max_curvature: float = 1.0

    def compute_derivatives(self, y: float, z: float) -> tuple[float, float, float]:
        """Return the loss and its derivatives z - y and 1."""
        return (z - y) * (z - y) / 2, z - y, 1.0

    def compute_conjugate(self, y: float, loss_derivative: float) -> float:
        """Return u y + u^2 / 2, for u = `loss_derivative`."""
        return loss_derivative * y + loss_derivative * loss_derivative / 2


def _compute_saturated(y: np.ndarray, dispersion: float) -> np.ndarray:
    return np.full(len(y), -np.log(2 * np.pi * dispersion) / 2)


FAMILY = Family(SquaredError(), is_quadratic=True, likelihood=Likelihood(_compute_saturated, estimates_dispersion=True))
