"""The support vector machine with a squared hinge loss."""

from typing import NamedTuple

from mpilin.jit.compile import inline_methods
from mpilin.problem.family import Family


@inline_methods
class SquaredHinge(NamedTuple):
    """The squared hinge loss: l(y, z) = max(0, 1 - y z)^2."""

    max_curvature: float = 2.0

    def compute_derivatives(self, y: float, z: float) -> tuple[float, float, float]:
        """Return the loss and its two derivatives. The second is 2 where y z < 1, and 0 elsewhere."""
        violation = max(1 - y * z, 0.0)
        return violation * violation, -2 * y * violation, 2.0 if violation > 0 else 0.0

    def compute_conjugate(self, y: float, loss_derivative: float) -> float:
        """Return u y + u^2 / 4, for u = `loss_derivative` with u y <= 0."""
        return loss_derivative * y + loss_derivative * loss_derivative / 4


FAMILY = Family(SquaredHinge(), is_classifier=True)
