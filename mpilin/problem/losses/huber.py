"""Huber regression, in which an outlier's contribution to the gradient is bounded."""

from typing import NamedTuple

from mpilin.jit.compile import inline_methods
from mpilin.problem.family import Family

# Scales an artificial curvature on the linear tails. Without it, Newton's step is unbounded if all rows are on them.
_TAIL_CURVATURE_FACTOR = 0.01


@inline_methods
class Huber(NamedTuple):
    """The Huber loss of r = z - y: r^2 / 2 for |r| <= delta, and delta (|r| - delta / 2) otherwise."""

    delta: float = 1.0
    max_curvature: float = 1.0

    def compute_derivatives(self, y: float, z: float) -> tuple[float, float, float]:
        """Return the loss, its derivative and a curvature that is small but positive on the linear tails."""
        loss_derivative = min(max(z - y, -self.delta), self.delta)
        curvature = 1.0 if abs(z - y) <= self.delta else _TAIL_CURVATURE_FACTOR * self.delta / abs(z - y)
        return loss_derivative * (z - y - loss_derivative / 2), loss_derivative, curvature

    def compute_conjugate(self, y: float, loss_derivative: float) -> float:
        """Return u y + u^2 / 2, for u = `loss_derivative` with |u| <= `delta`."""
        return loss_derivative * y + loss_derivative * loss_derivative / 2


FAMILY = Family(Huber(), options=("delta",))
