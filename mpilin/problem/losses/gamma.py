"""Gamma regression with a log link, for positive labels."""

from typing import NamedTuple

import numpy as np
import scipy

from mpilin.jit.compile import inline_methods
from mpilin.jit.elementary import exp, log
from mpilin.problem.family import Family, Likelihood


@inline_methods
class Gamma(NamedTuple):
    """Half the gamma deviance: l(y, z) = y exp(-z) + z - log y - 1."""

    max_curvature: float = np.inf
    curvature_growth: float = 1.0

    def compute_derivatives(self, y: float, z: float) -> tuple[float, float, float]:
        """Return the loss and its derivatives 1 - y exp(-z) and y exp(-z)."""
        log_ratio = log(abs(y)) - z
        ratio = exp(log_ratio)
        return (ratio - 1) - log_ratio, 1 - ratio, ratio

    def compute_conjugate(self, y: float, loss_derivative: float) -> float:
        """Return u log y + (1 - u) log(1 - u) + u, for u = `loss_derivative` <= 1."""
        ratio = abs(1 - loss_derivative)
        return loss_derivative * log(abs(y)) + ratio * log(ratio) + loss_derivative


def _compute_saturated(y: np.ndarray, dispersion: float) -> np.ndarray:
    shape = 1 / dispersion
    return shape * np.log(shape) - shape - scipy.special.gammaln(shape) - np.log(y)


FAMILY = Family(
    Gamma(),
    link="log",
    min_label=0,
    is_min_exclusive=True,
    likelihood=Likelihood(_compute_saturated, estimates_dispersion=True),
)
