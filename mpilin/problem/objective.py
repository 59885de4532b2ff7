"""The objective F(w): the loss, minimised over the unpenalised parameters, plus the penalty."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mpilin.linalg import vectors
from mpilin.linalg.matrix import Matrix
from mpilin.parallel.communicator import Communicator
from mpilin.problem.family import Family
from mpilin.problem.loss import Loss, LossDerivatives, MarginLoss
from mpilin.problem.penalty import Penalty
from mpilin.problem.unpenalised import UnpenalisedParameters

_CANCELLATION_TOLERANCE = 1e-12  # a centred sum of squares below this fraction of the uncentred one is rounding error


@dataclass
class Direction:
    """A change of w, with the resulting changes of the margins and of the unpenalised parameters."""

    w: np.ndarray
    margins: np.ndarray
    unpenalised: np.ndarray

    def add_scaled(self, scale: float, other: "Direction") -> None:
        """Add `scale * other` to this direction, in place."""
        vectors.add_scaled_inplace(self.w, scale, other.w)
        vectors.add_scaled_inplace(self.margins, scale, other.margins)
        self.unpenalised = self.unpenalised + scale * other.unpenalised


class ColumnMoments(NamedTuple):
    """Moments of each column of X, weighted by the rows' curvature averaged over the outputs."""

    centre: np.ndarray  # the weighted mean if the unpenalised parameters absorb it, otherwise 0
    curvature: np.ndarray  # weighted sum of squares about `centre`
    # weighted sum
    sums: np.ndarray
    curvature_sum: float  # total curvature of all rows


@dataclass
class Objective:
    """The function that solvers minimise: F(w) = min over b of loss(X w + offset + design b) + penalty(w).

    The minimum is over all unpenalised parameters, including the loss's auxiliary ones. Solvers therefore need not
    handle the split of X, the row weights or the intercept. w has one entry per element of `matrix.feature_ids`, or one
    row if the loss has several outputs. Treat every method as collective.

    Attributes
    ----------
    matrix : Matrix
        The distributed X.
    family : Family
        The model family of `loss`.
    loss : Loss
        The weighted loss over this rank's rows.
    penalty : Penalty
        The penalty on this rank's entries of w.
    unpenalised : UnpenalisedParameters
        The intercept, the unpenalised features (together, `design`) and the auxiliary parameters.
    offset : ndarray of shape (local rows,) or None
        A fixed term of the margins.
    cached_value_at_zero : float or None
        The cache of `value_at_zero`, which `evaluate_origin` sets.
    """

    matrix: Matrix
    family: Family
    loss: Loss
    penalty: Penalty
    unpenalised: UnpenalisedParameters
    offset: np.ndarray | None = None
    cached_value_at_zero: float | None = None

    @property
    def is_centred(self) -> bool:
        """Whether the unpenalised parameters can shift all margins equally, or the loss is invariant to that."""
        return self.unpenalised.has_intercept or len(self.loss.initial_auxiliary) > 0 or self.loss.couples_rows

    @property
    def has_diagonal_curvature(self) -> bool:
        """Whether the Hessian is `X.T @ D @ X` for a diagonal D, with X centred if there is an intercept."""
        return isinstance(self.loss, MarginLoss) and self.unpenalised.is_intercept_only

    def make_zeros(self) -> np.ndarray:
        """Return a new array of zeros with the shape of w."""
        return np.zeros(self.penalty.ridge_scale.shape)

    def compute_dots(self, *pairs: tuple[np.ndarray, np.ndarray]) -> list[float]:
        """Return the global inner product of each of `pairs` of arrays shaped like w, in one allreduce."""
        return self.matrix.vector_comm.allreduce_sums(*(vectors.dot(*pair) for pair in pairs))

    def dot(self, first: np.ndarray, second: np.ndarray) -> float:
        """Return the global inner product of two arrays shaped like w."""
        return self.compute_dots((first, second))[0]

    def with_strengths(self, l1: float, l2: float) -> "Objective":
        """Return the objective with the penalty strengths `l1` and `l2`."""
        return replace(self, penalty=self.penalty.with_strengths(l1, l2))

    def restrict_features(self, features: np.ndarray, matrix: Matrix | None = None) -> "Objective":
        """Return the objective over the entries `features` of w. `matrix` has their columns (default: a copy)."""
        restricted_matrix = matrix or self.matrix.with_columns(features)
        return replace(self, matrix=restricted_matrix, penalty=self.penalty.select_features(features))

    def expand_features(self, w: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Return a full-size coefficient array with `w` at the indices `features` and 0 elsewhere."""
        full_w = self.make_zeros()
        full_w[features] = w
        return full_w

    def compute_screening_scores(self, w: np.ndarray, loss_gradient: np.ndarray) -> np.ndarray:
        """Return, per feature, the l1 below which one of its outputs becomes nonzero; infinity if one already is."""
        entry_scores = self.penalty.compute_screening_scores(w, loss_gradient)
        return self.matrix.sync_feature_vector(entry_scores if entry_scores.ndim == 1 else entry_scores.max(axis=1))

    def add_offset(self, product: np.ndarray) -> np.ndarray:
        """Return `product` plus the offset of each row, or `product` itself if there is no offset."""
        return product if self.offset is None else product + vectors.align_rows(self.offset, product)

    def compute_margins(self, w: np.ndarray) -> np.ndarray:
        """Return `X @ w + offset`, without the unpenalised parameters. It skips the product if `w` is zero."""
        if self.matrix.vector_comm.allreduce_max(w.any()):
            return self.add_offset(self.matrix.matvec(w))
        return self.add_offset(np.zeros((len(self.loss.y), *w.shape[1:])))

    def evaluate_unprofiled(
        self, w: np.ndarray, unpenalised: np.ndarray, exact_margins: np.ndarray | None = None
    ) -> "Point":
        """Return the point at `w` and the given `unpenalised` parameters, without optimising them.

        `exact_margins` is `compute_margins(w)`, and is computed if it is omitted.
        """
        exact_margins = self.compute_margins(w) if exact_margins is None else exact_margins
        return Point(
            self,
            w,
            *self.unpenalised.evaluate_loss(self.unpenalised.add_to_margins(exact_margins, unpenalised), unpenalised),
            exact_margins,
        )

    def evaluate_point(
        self, w: np.ndarray, initial_unpenalised: np.ndarray | None = None, exact_margins: np.ndarray | None = None
    ) -> "Point":
        """Return the point at `w`, with the unpenalised parameters optimised if the loss is smooth.

        Parameters
        ----------
        w : ndarray
            The penalised coefficients.
        initial_unpenalised : ndarray of shape (unpenalised.size,), optional
            Starting values of the unpenalised parameters.
        exact_margins : ndarray, optional
            `compute_margins(w)`, which saves a pass over X.

        Returns
        -------
        Point
            The point, with `exact_margins` set.
        """
        exact_margins = self.compute_margins(w) if exact_margins is None else exact_margins
        initial_unpenalised = (
            self.unpenalised.compute_initial_values(exact_margins)
            if initial_unpenalised is None
            else initial_unpenalised
        )
        point = self.profile_point(
            w, self.unpenalised.add_to_margins(exact_margins, initial_unpenalised), initial_unpenalised
        )
        point.exact_margins = exact_margins
        return point

    def profile_point(
        self, w: np.ndarray, margins: np.ndarray, unpenalised: np.ndarray, derivatives: LossDerivatives | None = None
    ) -> "Point":
        """Return the point at `w` from known `margins`, optimising the unpenalised parameters without reading X.

        Parameters
        ----------
        w : ndarray
            The penalised coefficients.
        margins : ndarray
            The margins at `w`, including the offset and the contribution of `unpenalised`.
        unpenalised : ndarray
            Starting values of the unpenalised parameters. They are kept if the loss is not smooth.
        derivatives : LossDerivatives, optional
            The loss derivatives at `margins`, if they are known.

        Returns
        -------
        Point
            The point, without `exact_margins`.
        """
        state = self.unpenalised.evaluate_loss(margins, unpenalised, derivatives)
        if self.family.is_smooth:  # Newton's method fails on a nonsmooth loss, so its solver finds the intercept
            state = self.unpenalised.profile_out(state)
        return Point(self, self.matrix.sync_feature_vector(w), *state)

    def evaluate_origin(self) -> "Point":
        """Return the point at the feasible w nearest to 0, and cache its value as `value_at_zero`."""
        point = self.evaluate_point(self.penalty.project_feasible(self.make_zeros()))
        self.cached_value_at_zero = point.value
        return point

    @property
    def value_at_zero(self) -> float:
        """F at the feasible w nearest to 0. The first access evaluates it, and is collective."""
        return self.evaluate_origin().value if self.cached_value_at_zero is None else self.cached_value_at_zero


@dataclass
class Point:
    """The objective evaluated at one w. Quantities that need a pass over X are computed on first use and cached.

    Treat every property and method as collective.

    Attributes
    ----------
    objective : Objective
        The function that was evaluated.
    w : ndarray of shape (local features,) or (local features, outputs)
        The penalised coefficients.
    margins : ndarray of shape (local rows,) or (local rows, outputs)
        `X @ w + offset`, plus the contribution of `unpenalised`.
    unpenalised : ndarray of shape (objective.unpenalised.size,)
        The values of the unpenalised parameters.
    derivatives : LossDerivatives
        The loss derivatives at `margins`, over this rank's rows.
    loss_value : float
        The loss, summed over all ranks.
    unpenalised_inverse_hessian : ndarray or None
        The inverse Hessian of the loss in the unpenalised parameters. None unless they are optimal.
    exact_margins : ndarray or None
        `objective.compute_margins(w)`. None if `margins` were accumulated from updates.
    cached_gradient : ndarray or None
        The cache of `loss_gradient`.
    cached_moments : ColumnMoments or None
        The cache of `compute_column_moments`.
    """

    objective: Objective
    w: np.ndarray
    margins: np.ndarray
    unpenalised: np.ndarray
    derivatives: LossDerivatives
    loss_value: float
    unpenalised_inverse_hessian: np.ndarray | None
    exact_margins: np.ndarray | None = None
    cached_gradient: np.ndarray | None = None
    cached_moments: ColumnMoments | None = None

    def with_objective(self, objective: Objective) -> "Point":
        """Return this point under `objective`, which has another penalty, keeping the cached loss quantities."""
        return replace(self, objective=objective)

    @cached_property
    def value(self) -> float:
        """F(w): the loss plus the penalty, summed over all ranks."""
        objective = self.objective
        return self.loss_value + objective.matrix.vector_comm.allreduce_sum(objective.penalty.compute_value(self.w))

    @property
    def loss_gradient(self) -> np.ndarray:
        """The gradient of the loss in w, `X.T @ derivatives.loss_derivative`."""
        if self.cached_gradient is None:
            self.cached_gradient = self.objective.matrix.transpose_matvec(self.derivatives.loss_derivative)
        return self.cached_gradient

    @cached_property
    def gradient(self) -> np.ndarray:
        """The gradient in w of the smooth part of F: the loss plus the ridge term."""
        return self.objective.penalty.add_gradient(self.loss_gradient.copy(), self.w)

    @property
    def row_curvature(self) -> np.ndarray:
        """The second derivative of the loss for each local row, averaged over the outputs."""
        return self.derivatives.curvature if self.w.ndim == 1 else self.derivatives.curvature.mean(axis=1)

    def compute_column_moments(self) -> ColumnMoments:
        """Return the curvature-weighted column moments. With one output, the same pass caches `loss_gradient`."""
        if self.cached_moments is None:
            matrix = self.objective.matrix
            curvature = self.row_curvature
            is_single_output = self.w.ndim == 1
            gradient, sums, squares = matrix.compute_moments(
                self.derivatives.loss_derivative if is_single_output else curvature, curvature
            )
            if is_single_output and self.cached_gradient is None:
                self.cached_gradient = gradient
            curvature_sum = max(matrix.row_comm.allreduce_sum(curvature.sum()), np.finfo(float).tiny)
            self.cached_moments = ColumnMoments(np.broadcast_to(0.0, sums.shape), squares, sums, curvature_sum)
            if self.objective.is_centred:
                centre = sums / curvature_sum
                centred_squares = squares - centre * sums
                self.cached_moments = ColumnMoments(
                    centre,
                    np.where(centred_squares > _CANCELLATION_TOLERANCE * squares, centred_squares, 0),
                    sums,
                    curvature_sum,
                )
        return self.cached_moments

    def propagate_margin_change(self, margins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the total change of the margins and that of the unpenalised parameters, for a change `margins`.

        The unpenalised parameters move so as to stay optimal, to first order.
        """
        return self.objective.unpenalised.propagate_margin_change(
            self.derivatives, self.unpenalised_inverse_hessian, margins
        )

    def compute_derivative_change(self, direction: Direction) -> np.ndarray:
        """Return the first-order change of `derivatives.loss_derivative` along `direction`."""
        auxiliary = self.objective.unpenalised.get_auxiliary(direction.unpenalised)
        return self.objective.loss.hessian_matvec(self.derivatives, direction.margins, auxiliary)[0]

    def compute_directional_derivative(self, direction: Direction, derivatives: LossDerivatives) -> float:
        """Return this rank's part of the loss's derivative along `direction`, at the point that has `derivatives`."""
        auxiliary = self.objective.unpenalised.get_auxiliary(direction.unpenalised)
        return vectors.dot(derivatives.loss_derivative, direction.margins) + float(
            derivatives.auxiliary_gradient @ auxiliary
        )

    def make_direction(self, w: np.ndarray, use_float32: bool = False) -> Direction:
        """Return the `Direction` for the coefficient change `w`, which takes one product with X."""
        return Direction(w, *self.propagate_margin_change(self.objective.matrix.matvec(w, use_float32)))

    @property
    def vector_comm(self) -> Communicator:
        """The communicator for reductions over the entries of w."""
        return self.objective.matrix.vector_comm

    def make_zero_direction(self) -> Direction:
        """Return a new `Direction` of zeros, in which to accumulate steps."""
        return Direction(np.zeros(self.w.shape), np.zeros(self.margins.shape), np.zeros(self.unpenalised.shape))

    def hessian_matvec(self, w: np.ndarray, use_float32: bool = False) -> tuple[np.ndarray, Direction]:
        """Multiply the Hessian of the smooth part of F by a change of the coefficients.

        Parameters
        ----------
        w : ndarray
            The change, with the shape of `self.w`.
        use_float32 : bool
            Whether float32 accuracy is sufficient.

        Returns
        -------
        product : ndarray
            The Hessian of the loss plus the ridge term, with the unpenalised parameters profiled out, times `w`.
        direction : Direction
            `w`, with the resulting changes of the margins and unpenalised parameters.
        """
        objective = self.objective
        unpenalised_count = self.objective.unpenalised.size
        if objective.has_diagonal_curvature:
            shift = -objective.dot(self.compute_column_moments().centre, w) if unpenalised_count else 0.0
            margins, product = objective.matrix.gram_matvec(self.derivatives.curvature, w, shift)
            direction = Direction(w, margins, np.full(unpenalised_count, shift))
        else:
            direction = self.make_direction(w, use_float32)
            product = objective.matrix.transpose_matvec(self.compute_derivative_change(direction), use_float32)
        return objective.penalty.add_gradient(product, w), direction
