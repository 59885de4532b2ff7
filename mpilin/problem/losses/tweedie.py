"""Tweedie regression with a log link, for nonnegative labels whose variance is proportional to mean^power."""

from typing import NamedTuple

import numpy as np
import scipy

from mpilin.jit.compile import inline, inline_methods
from mpilin.jit.elementary import exp, log
from mpilin.problem.family import Family, Likelihood

_DEFAULT_POWER = 1.5
_MAX_NEWTON_STEPS = 50  # far more than convergence needs
_NEWTON_TOLERANCE = 1e-9  # the conjugate is stationary in the margin, so its error is the square of this


@inline
def _invert_derivative(loss_derivative: float, a: float, b: float) -> float:
    """Return the t at which exp(a t) - exp(-b t) equals `loss_derivative`, which must be nonnegative.

    Newton's method is applied to the logarithmic form of the equation, which is concave, so it cannot overshoot.
    """
    t = 0.0
    for _ in range(_MAX_NEWTON_STEPS):
        decreasing_term = exp(-b * t)
        step = (log(loss_derivative + decreasing_term) - a * t) / (
            a + b * decreasing_term / (loss_derivative + decreasing_term)
        )
        t += step
        if step < _NEWTON_TOLERANCE:
            break
    return t


@inline_methods
class Tweedie(NamedTuple):
    """Half the Tweedie deviance: l(y, z) = exp(a z) / a + y exp(-b z) / b - y^a / (a b).

    Here a = 2 - `power` and b = `power` - 1.
    """

    power: float = _DEFAULT_POWER
    max_curvature: float = np.inf
    curvature_growth: float = 1.0

    def compute_derivatives(self, y: float, z: float) -> tuple[float, float, float]:
        """Return the loss and its derivatives exp(a z) - y exp(-b z) and a exp(a z) + b y exp(-b z)."""
        a = 2 - self.power
        b = self.power - 1
        log_y = log(abs(y))
        increasing_term = exp(a * z)
        decreasing_term = exp(log_y - b * z) if y > 0 else 0.0
        saturated_term = exp(a * log_y) if y > 0 else 0.0
        return (
            (increasing_term - saturated_term) / a + (decreasing_term - saturated_term) / b,
            increasing_term - decreasing_term,
            a * increasing_term + b * decreasing_term,
        )

    def compute_conjugate(self, y: float, loss_derivative: float) -> float:
        """Return the convex conjugate at `loss_derivative`: in closed form for y = 0, otherwise by Newton's method."""
        a = 2 - self.power
        b = self.power - 1
        if y <= 0:
            return loss_derivative * (log(abs(loss_derivative)) - 1) / a
        saturated_term = exp(a * log(y))
        t = (
            _invert_derivative(loss_derivative / saturated_term, a, b)
            if loss_derivative >= 0
            else -_invert_derivative(-loss_derivative / saturated_term, b, a)
        )
        return loss_derivative * (log(y) + t) - saturated_term * ((exp(a * t) - 1) / a + (exp(-b * t) - 1) / b)


def _compute_saturated(y: np.ndarray, dispersion: float, power: float = _DEFAULT_POWER) -> np.ndarray:
    """Return each row's log density at mean `y`: a compound Poisson-gamma density, given by a Wright function."""
    a = 2 - power
    b = power - 1
    is_positive = y > 0
    poisson_mean, scaled_y = ((y**a / (dispersion * exponent))[is_positive] for exponent in (a, b))
    with np.errstate(over="ignore"):
        series = scipy.special.log_wright_bessel(a / b, 0, poisson_mean * scaled_y ** (a / b))
    log_densities = np.zeros(len(y))
    log_densities[is_positive] = series - poisson_mean - scaled_y - np.log(y[is_positive])
    return log_densities


FAMILY = Family(
    Tweedie(),
    link="log",
    min_label=0,
    has_asymptote=True,
    likelihood=Likelihood(_compute_saturated, estimates_dispersion=True),
    options=("power",),
)
