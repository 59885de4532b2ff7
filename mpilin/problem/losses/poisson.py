"""Poisson regression with a log link."""

from typing import NamedTuple

import numpy as np
import scipy

from mpilin.jit.compile import inline_methods
from mpilin.jit.elementary import exp, log
from mpilin.problem.family import Family, Likelihood


@inline_methods
class Poisson(NamedTuple):
    """Half the Poisson deviance: l(y, z) = exp(z) - y z + y log y - y."""

    max_curvature: float = np.inf
    curvature_growth: float = 1.0

    def compute_derivatives(self, y: float, z: float) -> tuple[float, float, float]:
        """Return the loss and its derivatives exp(z) - y and exp(z)."""
        mean = exp(z)
        return (mean - y) + y * (log(abs(y)) - z), mean - y, mean

    def compute_conjugate(self, y: float, loss_derivative: float) -> float:
        """Return (y + u) log(y + u) - y log y - u, for u = `loss_derivative` >= -y."""
        mean = abs(loss_derivative + y)
        return mean * log(mean) - y * log(abs(y)) - loss_derivative


def _compute_saturated(y: np.ndarray, dispersion: float) -> np.ndarray:
    return scipy.special.xlogy(y, y) - y - scipy.special.gammaln(y + 1)


FAMILY = Family(Poisson(), link="log", min_label=0, has_asymptote=True, likelihood=Likelihood(_compute_saturated))
