"""The objective as a function of one flat vector, evaluated for L-BFGS in as few passes over X as possible."""

from typing import NamedTuple

import numpy as np

from mpilin.linalg import vectors
from mpilin.problem.loss import NO_PARAMETERS
from mpilin.problem.objective import Objective, Point
from mpilin.solvers.gradient.initial_hessian import InitialHessian
from mpilin.solvers.gradient.restriction import Restriction


class FlatIterate(NamedTuple):
    """A flat parameter vector `x`, with the objective value and gradient there."""

    x: np.ndarray  # flattened w, or its whitened change; then any intercepts for the centred columns
    gradient: np.ndarray  # of the loss plus the ridge, with respect to x
    value: float
    w: np.ndarray
    loss_gradient: np.ndarray  # with respect to w
    unpenalised: np.ndarray
    point: Point | None = None  # on the unrestricted objective, if already computed
    margins: np.ndarray | None = None  # `Objective.compute_margins(w)`, if already computed


def supports_fused_pass(objective: Objective) -> bool:
    """Return whether each row's loss derivatives depend only on its own margins, so that one pass suffices.

    In that case the intercepts are optimisation variables instead of being profiled out.
    """
    return objective.unpenalised.is_intercept_only and (
        objective.has_diagonal_curvature or objective.loss.output_count > 1
    )


class FlatObjective:
    """A restricted objective in flat, optionally whitened coordinates. Every method is collective."""

    def __init__(
        self, point: Point, subproblem: Restriction, initial_hessian: InitialHessian, use_float32: bool
    ) -> None:
        """Set up the coordinates at `point`. With `use_float32`, products with X may have float32 accuracy."""
        features = slice(None) if subproblem.features is None else subproblem.features
        self.objective = subproblem.objective
        self._full_objective = point.objective
        self._initial_hessian = initial_hessian = (
            initial_hessian if subproblem.features is None else initial_hessian.select_features(subproblem.features)
        )
        self._use_float32 = use_float32
        self._origin = point.w[features]
        self._is_fused = supports_fused_pass(point.objective)
        self.intercept_count = len(point.unpenalised) if self._is_fused else 0
        self.inverse_diagonal = self._flatten_parameters(
            initial_hessian.inverse_diagonal, 1 / initial_hessian.curvature_sum
        )
        self.rank_one_term = (
            None
            if initial_hessian.rank_one_term is None
            else self._flatten_parameters(initial_hessian.rank_one_term, 0)
        )
        self.lasso = self._flatten_parameters(self.objective.penalty.lasso, 0) if self.objective.penalty.l1 else None
        self._unpenalised_guess = point.unpenalised
        self._linear_remainder = None
        x = self._origin if initial_hessian.whitening is None else np.zeros(self._origin.shape)
        x = self._flatten_parameters(
            x, point.unpenalised + self._compute_centre_margin(self._origin) if self.intercept_count else 0
        )
        intercept_gradient = np.zeros(self.intercept_count)  # the intercepts of a Point are optimal
        if subproblem.rows is not None:  # the loss of the excluded rows is linearised at `point`
            restricted_iterate = self.evaluate_iterate(x)
            remainder_gradient = (
                point.loss_gradient - restricted_iterate.loss_gradient,
                intercept_gradient - restricted_iterate.gradient[len(x) - self.intercept_count :],
            )
            self._linear_remainder = (
                x,
                self._flatten_parameters(*remainder_gradient),
                point.value - restricted_iterate.value,
            )
        self.initial_iterate = self._make_iterate(
            x, point.value, self._origin, point.loss_gradient[features], intercept_gradient, point.unpenalised
        )

    def _flatten_parameters(self, w_values: np.ndarray, intercept_values: np.ndarray | float) -> np.ndarray:
        flat_values = w_values.ravel()
        return (
            np.concatenate([flat_values, np.broadcast_to(intercept_values, self.intercept_count)])
            if self.intercept_count
            else flat_values
        )

    def _compute_centre_margin(self, w: np.ndarray) -> np.ndarray:
        centre = self._initial_hessian.centre
        local_dot = np.atleast_1d(vectors.dot(centre, w) if w.ndim == 1 else centre @ w)
        return self.objective.matrix.vector_comm.allreduce_sums(local_dot)[0]

    def _make_iterate(
        self,
        x: np.ndarray,
        value: float,
        w: np.ndarray,
        loss_gradient: np.ndarray,
        intercept_gradient: np.ndarray,
        unpenalised: np.ndarray,
    ) -> FlatIterate:
        matrix = self.objective.matrix
        whitening = self._initial_hessian.whitening
        gradient = self.objective.penalty.add_gradient(vectors.copy(loss_gradient), w)
        if whitening is not None:
            gradient = (
                matrix.reduce_features(whitening.T @ gradient)
                if matrix.vector_comm.size > 1
                else whitening.T @ gradient
            )
        return FlatIterate(
            x, self._flatten_parameters(gradient, intercept_gradient), value, w, loss_gradient, unpenalised
        )

    def evaluate_iterate(self, x: np.ndarray) -> FlatIterate:
        """Evaluate the objective and its smooth gradient at the flat vector `x`."""
        objective = self.objective
        matrix = self.objective.matrix
        size = self._origin.size
        w = matrix.sync_feature_vector(x[:size]).reshape(self._origin.shape)
        if self._initial_hessian.whitening is not None:
            w = self._origin + self._initial_hessian.whitening @ matrix.scatter_features(w)
        if not self._is_fused:
            point = objective.evaluate_point(w, self._unpenalised_guess)
            self._unpenalised_guess = (
                point.unpenalised if point.unpenalised_inverse_hessian is not None else self._unpenalised_guess
            )
            iterate = self._make_iterate(x, point.value, w, point.loss_gradient, NO_PARAMETERS, point.unpenalised)
            return iterate._replace(point=point if objective is self._full_objective else None)
        intercept = (
            matrix.comm.broadcast_if_heterogeneous(x[size:] - self._compute_centre_margin(w))
            if self.intercept_count
            else NO_PARAMETERS
        )
        has_exact_margins = matrix.row_count == self._full_objective.matrix.row_count and not self._use_float32
        exact_margins = np.empty((matrix.local_row_count, *w.shape[1:])) if has_exact_margins else None

        def compute_row_derivatives(rows: slice, margins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            if objective.offset is not None:
                margins += vectors.align_rows(objective.offset[rows], margins)
            if exact_margins is not None:
                exact_margins[rows] = margins
            if self.intercept_count:
                margins += intercept
            derivatives = objective.loss.select_rows(rows).compute_derivatives(margins, NO_PARAMETERS)
            return derivatives.loss_derivative, np.append(
                derivatives.value, derivatives.loss_derivative.sum(axis=0) if self.intercept_count else []
            )

        loss_gradient, sums = matrix.fused_matvec(w, compute_row_derivatives, self._use_float32)
        value, intercept_gradient = matrix.row_comm.allreduce_sums(sums[0], sums[1:])
        if self.intercept_count:
            vectors.add_scaled_inplace(
                loss_gradient, -1, np.outer(self._initial_hessian.centre, intercept_gradient).reshape(w.shape)
            )
        local_value = objective.penalty.compute_value(w)
        if self._linear_remainder:
            origin, remainder_gradient, constant = self._linear_remainder
            displacement = vectors.add_scaled(x, -1, origin)
            vectors.add_scaled_inplace(loss_gradient, 1, remainder_gradient[:size])
            local_value += vectors.dot(remainder_gradient[:size], displacement[:size])
            intercept_gradient = intercept_gradient + remainder_gradient[size:]
            value = value + constant + remainder_gradient[size:] @ displacement[size:]
        value += matrix.vector_comm.allreduce_sum(local_value)
        return self._make_iterate(x, value, w, loss_gradient, intercept_gradient, intercept)._replace(
            margins=exact_margins
        )

    def estimate_gap(self, iterate: FlatIterate) -> float:
        """Estimate the absolute duality gap at `iterate` without a pass over X; accurate near the optimum."""
        penalty = self.objective.penalty
        comm = self.objective.matrix.vector_comm
        gap = np.inf
        if penalty.l2:
            gap = comm.allreduce_sum(penalty.compute_fenchel_gap(iterate.w, iterate.loss_gradient))
        if penalty.l1:
            scale = penalty.l1 / max(comm.allreduce_max(penalty.compute_dual_norm(iterate.loss_gradient)), penalty.l1)
            penalty_gap = comm.allreduce_sum(
                penalty.compute_value(iterate.w) + scale * vectors.dot(iterate.w, iterate.loss_gradient)
            )
            gap = min(gap, penalty_gap + (1 - scale) ** 2 * iterate.value / 2)
        return gap
