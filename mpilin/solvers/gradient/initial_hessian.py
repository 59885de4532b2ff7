"""The initial Hessian approximation of L-BFGS: diagonal plus rank one, or a sampled Cholesky factor."""

from typing import NamedTuple

import numpy as np

from mpilin.linalg import vectors
from mpilin.linalg.cholesky import Cholesky
from mpilin.parallel import threads
from mpilin.problem.hessian import compute_sampled_hessian
from mpilin.problem.objective import Point
from mpilin.solvers.method import MAX_CHOLESKY_FEATURES
from mpilin.solvers.newton.preconditioner import compute_diagonal_weight, invert_diagonal

_SAMPLE_ROWS_PER_FEATURE = 32  # sample size for the Cholesky factor
_MIN_VARIANCE_FRACTION = 0.01  # minimum fraction of a column's curvature that is not attributed to its mean
_JITTER = 1e-6


class InitialHessian(NamedTuple):
    """An approximation of the Hessian at one point.

    Vectors have the shape of w, except `centre`. If `whitening` is set, w changes by `whitening @ x` for variables x.
    """

    inverse_diagonal: np.ndarray
    # Scaled column means, whose outer product is added to the Hessian if no intercept absorbs them.
    rank_one_term: np.ndarray | None
    whitening: np.ndarray | None  # shape (local features, all features)
    centre: np.ndarray  # per feature; the intercept changes with w so that the mean margin is constant
    curvature_sum: float  # second derivative with respect to the intercept

    def select_features(self, feature_indices: np.ndarray) -> "InitialHessian":
        """Return the approximation restricted to `feature_indices`; `whitening` is not restricted."""
        rank_one_term = None if self.rank_one_term is None else self.rank_one_term[feature_indices]
        return self._replace(
            inverse_diagonal=self.inverse_diagonal[feature_indices],
            rank_one_term=rank_one_term,
            centre=self.centre[feature_indices],
        )


def _compute_whitening_matrix(point: Point, seed: int) -> np.ndarray:
    """Return this rank's rows of T such that T' H T = I, where H is the sampled Hessian averaged over outputs."""
    objective = point.objective
    matrix = point.objective.matrix
    hessian = compute_sampled_hessian(
        objective, point.row_curvature, None, _SAMPLE_ROWS_PER_FEATURE * matrix.local_column_count, seed
    )
    ridge = objective.penalty.ridge.reshape(len(point.w), objective.loss.output_count)[:, 0]
    exact_diagonal = matrix.scatter_features(point.compute_column_moments().curvature)
    # The sample can miss a rare feature, so bound its diagonal below by half the exact value.
    diagonal = np.where(exact_diagonal > 0, np.maximum(hessian.diagonal(), exact_diagonal / 2), 0)
    np.fill_diagonal(hessian, diagonal + matrix.scatter_features(ridge))
    return matrix.comm.broadcast_if_heterogeneous(Cholesky(hessian, _JITTER).compute_inverse_factor())[
        matrix.local_entries
    ]


def _split_rank_one_term(
    squares: np.ndarray, sums: np.ndarray, centred_squares: np.ndarray, rank_one_term: np.ndarray, curvature_sum: float
) -> None:
    np.divide(sums, np.sqrt(curvature_sum), out=rank_one_term)
    np.maximum(squares - rank_one_term**2, _MIN_VARIANCE_FRACTION * squares, out=centred_squares)


def build_initial_hessian(point: Point, seed: int) -> InitialHessian:
    """Return the Hessian approximation at `point`. Collective.

    It is a whitening matrix from sampled rows if X is dense, has few features, is not split by columns and there is no
    l1 penalty. Otherwise it is a diagonal, with a rank-one term for uncentred single-output problems.
    """
    objective = point.objective
    matrix = point.objective.matrix
    moments = point.compute_column_moments()
    can_factorize = (
        matrix.is_dense
        and matrix.column_comm.size == 1
        and matrix.feature_count <= min(MAX_CHOLESKY_FEATURES, matrix.row_count)
    )
    if can_factorize and not objective.penalty.l1:
        return InitialHessian(
            np.ones(point.w.shape), None, _compute_whitening_matrix(point, seed), moments.centre, moments.curvature_sum
        )
    curvature = moments.curvature
    rank_one_term = None
    diagonal_weight = compute_diagonal_weight(point)
    if not objective.is_centred and point.w.ndim == 1:
        curvature, rank_one_term = np.empty((2, len(point.w)))
        threads.map_slices(
            _split_rank_one_term,
            (moments.curvature, moments.sums, curvature, rank_one_term),
            moments.curvature_sum,
            cost=2,
        )
    ridge = objective.penalty.ridge
    entry_curvature = curvature if ridge.ndim == 1 else np.repeat(curvature, ridge.shape[1])
    inverse_diagonal = invert_diagonal(vectors.add_scaled(ridge, diagonal_weight, entry_curvature))
    return InitialHessian(inverse_diagonal, rank_one_term, None, moments.centre, moments.curvature_sum)
