"""The duality gap, which certifies that a point is near the optimal value F* of the objective F.

Any dual variables (one loss derivative per margin) that give the unpenalised parameters a zero gradient yield a lower
bound on F*. F minus that bound is the sum of the loss's and the penalty's Fenchel gaps, each of which is computed in a
form that limits cancellation.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mpilin.linalg import vectors
from mpilin.parallel.communicator import Communicator
from mpilin.problem.loss import LossDerivatives
from mpilin.problem.objective import Direction, Objective, Point

_MIN_DIVISOR_FRACTION = 1e-9  # of F at w = 0, so that an exact fit converges
_SUM_ROUNDING_ERROR = 64 * np.finfo(float).eps  # error of a long sum, relative to the sum of its terms' magnitudes
_MAX_QUADRATIC_CHANGE = 1e-4  # margin change below which every loss is treated as quadratic


def compute_gap_divisor(point: Point) -> float:
    """Return the denominator of the relative gap: F at `point`, with a lower limit that keeps it positive."""
    return max(point.value, _MIN_DIVISOR_FRACTION * point.objective.value_at_zero, np.finfo(float).tiny)


def compute_bregman_divergence(point: Point, other: Point) -> float:
    """Return the loss at `other` minus its first-order approximation from `point`. Collective."""
    objective = point.objective
    comm = point.objective.matrix.row_comm
    change = Direction(point.w, other.margins - point.margins, other.unpenalised - point.unpenalised)
    is_far = np.abs(change.margins).max(initial=0) > _MAX_QUADRATIC_CHANGE
    is_far, tangent = comm.allreduce_sums(is_far, point.compute_directional_derivative(change, point.derivatives))
    if is_far:
        return abs(other.loss_value - point.loss_value - tangent)
    auxiliary = objective.unpenalised.get_auxiliary(change.unpenalised)
    derivative_change, auxiliary_change = objective.loss.hessian_matvec(point.derivatives, change.margins, auxiliary)
    return comm.allreduce_sum(vectors.dot(derivative_change, change.margins) + auxiliary_change @ auxiliary) / 2


def estimate_gradient_error(point: Point, loss_derivative: np.ndarray) -> np.ndarray:
    """Estimate the rounding error of `X.T @ loss_derivative`, from the sum and from the margins. Collective."""
    matrix = point.objective.matrix
    magnitudes = np.abs(loss_derivative) + point.derivatives.curvature * np.abs(point.margins) / math.sqrt(
        matrix.row_count
    )
    magnitudes = magnitudes if magnitudes.ndim == 1 else magnitudes.max(axis=1)
    squares = matrix.compute_moments(magnitudes, magnitudes)[2]
    total = matrix.row_comm.allreduce_sum(magnitudes.sum())
    # By the Cauchy-Schwarz inequality.
    return vectors.align_rows(_SUM_ROUNDING_ERROR * np.sqrt(squares) * math.sqrt(total), point.w)


def combine_gap_terms(
    value: Any,
    penalty_gaps: list[tuple[Any, Any]],
    compute_loss_gap: Callable[[Any], Any],
    threshold: float | None = None,
) -> Any:
    """Return the duality gap of one model, or an array of them, at the best of several multiples of the dual variables.

    `penalty_gaps` has each multiple with the penalty's Fenchel gap there, and `compute_loss_gap` gives the loss's. For
    one model, that is skipped if the penalty's exceeds `threshold`. F is nonnegative, so the gap is at most `value`.
    """
    gap = np.fmin(value, np.inf)
    for scale, penalty_gap in penalty_gaps:
        is_skipped = threshold is not None and penalty_gap > threshold
        candidate = penalty_gap if is_skipped else penalty_gap + compute_loss_gap(scale)
        gap = np.fmin(gap, np.where(np.isfinite(candidate), candidate, np.inf))
    return np.maximum(gap, 0.0)


@dataclass(frozen=True)
class DualPoint:
    """A dual solution, which gives a lower bound on the optimal objective value F*.

    With u the dual variables, F(w) - F* <= [L(z) + L*(u) - u . z] + [P(w) + P*(-X.T u) + w . X.T u], where L is the
    loss at the margins z, P is the penalty, and a star denotes the convex conjugate. The gradient that u gives the
    unpenalised parameters must be zero. Methods are collective.

    Attributes
    ----------
    derivatives : LossDerivatives
        The dual variables u, in its field `loss_derivative`, with the shape of the margins.
    loss_gradient : ndarray
        `X.T @ derivatives.loss_derivative`, with the shape of w.
    source_point : Point or None
        The point at which `derivatives` were evaluated, if they are the derivatives of the loss.
    """

    derivatives: LossDerivatives
    loss_gradient: np.ndarray
    source_point: Point | None = None

    @classmethod
    def from_point(cls, point: Point) -> "DualPoint | None":
        """Return the dual point of the loss derivatives at `point`; None unless its unpenalised part is optimal."""
        return None if point.unpenalised_inverse_hessian is None else cls(point.derivatives, point.loss_gradient, point)

    @classmethod
    def from_derivatives(
        cls, objective: Objective, loss_derivative: np.ndarray, loss_gradient: np.ndarray | None = None
    ) -> "DualPoint":
        """Build a dual point from `loss_derivative`, which must be balanced as by `balance_derivatives`.

        `loss_gradient` is `X.T @ loss_derivative`, and is computed if it is omitted.
        """
        return cls(
            LossDerivatives(0.0, loss_derivative, loss_derivative),
            objective.matrix.transpose_matvec(loss_derivative) if loss_gradient is None else loss_gradient,
        )

    def adjust_for_rounding(self, point: Point, rounding_error: np.ndarray) -> "DualPoint":
        """Return a copy with `loss_gradient` moved toward optimality at `point` by at most `rounding_error`.

        For a column of very large values, such as nanoseconds, an unscaled penalty is far below the gradient's rounding
        error, so no floating-point w would otherwise close the gap.
        """
        optimal_gradient = point.objective.penalty.project_subdifferential(point.w, self.loss_gradient)
        return replace(
            self,
            loss_gradient=np.clip(
                optimal_gradient, self.loss_gradient - rounding_error, self.loss_gradient + rounding_error
            ),
        )

    def _compute_loss_gap(self, point: Point, scale: float) -> float:
        """Return the Fenchel gap of the loss at `point`, for `scale` times the dual variables."""
        if scale == 1 and self.source_point is not None and self.source_point.objective.loss is point.objective.loss:
            return (
                0.0
                if self.source_point.margins is point.margins
                else compute_bregman_divergence(self.source_point, point)
            )
        objective = point.objective
        direction = Direction(point.w, point.margins, point.unpenalised)
        dual_value = objective.loss.compute_dual_value(
            self.derivatives, scale
        ) + scale * point.compute_directional_derivative(direction, self.derivatives)
        return point.loss_value - objective.matrix.row_comm.allreduce_sum(dual_value)

    def compute_gap(self, point: Point, threshold: float | None = None) -> float:
        """Return an upper bound on F(point) - F*. It is at most F(point), because F is nonnegative.

        A result above `threshold` may omit the loss's term, which takes a pass over the rows, and so be too small.
        """
        penalty_gaps = point.objective.penalty.list_gap_terms(point.vector_comm, point.w, self.loss_gradient)
        return float(combine_gap_terms(point.value, penalty_gaps, partial(self._compute_loss_gap, point), threshold))

    def compute_lower_bound(self, point: Point) -> float:
        """Return F(point) minus the duality gap, which is a lower bound on F*."""
        return point.value - self.compute_gap(point)


def balance_derivatives(comm: Communicator, loss_derivative: np.ndarray) -> np.ndarray:
    """Return `loss_derivative` rescaled to sum to 0 in each column, as a free intercept requires. Collective.

    The entries of whichever sign has the larger total magnitude are scaled down.
    """
    positive_part = np.maximum(loss_derivative, 0)
    ones = np.ones(len(loss_derivative))
    tiny = np.finfo(float).tiny
    negative_part = loss_derivative - positive_part
    positive_sum, negative_sum = comm.allreduce_sums(ones @ positive_part, -(ones @ negative_part))
    positive_part *= np.minimum(positive_sum, negative_sum) / np.maximum(positive_sum, tiny)
    negative_part *= np.minimum(positive_sum, negative_sum) / np.maximum(negative_sum, tiny)
    return np.add(positive_part, negative_part, out=positive_part)


class BestDualTracker:
    """The dual point with the highest lower bound so far, for solvers whose dual objective is not monotone."""

    def __init__(self) -> None:
        self.dual: DualPoint | None = None
        self.lower_bound = 0.0

    def update(self, dual: DualPoint | None, point: Point) -> None:
        """Keep `dual` if its lower bound is at least the stored one, or that is not yet positive. Collective."""
        if dual is not None and (
            (lower_bound := dual.compute_lower_bound(point)) >= self.lower_bound or self.lower_bound <= 0
        ):
            self.dual = dual
            self.lower_bound = lower_bound
