"""The hinge loss of the support vector machine. It is nonsmooth, so only solvers with dual variables support it."""

from typing import NamedTuple

from mpilin.jit.compile import inline_methods
from mpilin.problem.family import Family


@inline_methods
class SmoothedHinge(NamedTuple):
    """The Moreau envelope of the hinge loss, with v = 1 - y z and c = `max_curvature`.

    l(y, z) is 0 for v <= 0, c v^2 / 2 for 0 < v < 1 / c, and v - 1 / (2 c) beyond that.
    """

    max_curvature: float  # reciprocal of the width of the quadratic region

    def compute_derivatives(self, y: float, z: float) -> tuple[float, float, float]:
        """Return the loss and its two derivatives. The second is 0 outside the quadratic region."""
        violation = 1 - y * z
        dual = min(max(violation * self.max_curvature, 0.0), 1.0)
        return dual * (violation - dual / (2 * self.max_curvature)), -y * dual, self.max_curvature * (0 < dual < 1)

    def compute_conjugate(self, y: float, loss_derivative: float) -> float:
        """Return u y + u^2 / (2 `max_curvature`), for u = `loss_derivative`."""
        return loss_derivative * y + loss_derivative * loss_derivative / (2 * self.max_curvature)


@inline_methods
class Hinge(NamedTuple):
    """The hinge loss: l(y, z) = max(0, 1 - y z)."""

    max_curvature: float = float("inf")

    def compute_derivatives(self, y: float, z: float) -> tuple[float, float, float]:
        """Return the loss, a subgradient (0 at y z = 1) and a second derivative of 0."""
        return max(1 - y * z, 0.0), -y if y * z < 1 else 0.0, 0.0

    def compute_conjugate(self, y: float, loss_derivative: float) -> float:
        """Return u y, for u = `loss_derivative` with -1 <= u y <= 0."""
        return loss_derivative * y

    def solve_dual_coordinate(self, y: float, margin: float, loss_derivative: float, hessian_diagonal: float) -> float:
        """Return the s that is a subgradient of the loss at `margin - hessian_diagonal * (s - loss_derivative)`."""
        return -y * min(max((1 - y * margin) / hessian_diagonal - y * loss_derivative, 0.0), 1.0)

    def make_moreau_envelope(self, smoothing: float) -> SmoothedHinge:
        """Return the smoothed hinge whose quadratic region has width `smoothing`."""
        return SmoothedHinge(1 / smoothing)


FAMILY = Family(Hinge(), is_classifier=True, nonsmooth_loss=Hinge())
