"""Detection of the collinear columns in an unpenalised fit, whose coefficients are fixed at 0 and reported.

Of a collinear set, the last column in this order is dropped: the intercept, the categorical terms by decreasing level
count, then the numeric columns in data order.
"""

import itertools

import numpy as np

from mpilin.data.labels import Labels, format_list
from mpilin.data.shard import Features, Shard
from mpilin.data.terms import list_terms
from mpilin.errors import InputError
from mpilin.jit.random import generate_uniforms
from mpilin.linalg.lapack import load_scipy_linalg
from mpilin.linalg.matrix import Matrix
from mpilin.logger import log
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator
from mpilin.problem.hessian import compute_sampled_hessian
from mpilin.problem.loss import MarginLoss
from mpilin.problem.losses.squares import FAMILY, SquaredError
from mpilin.problem.objective import Objective, Point
from mpilin.problem.penalties.elastic_net import ElasticNet
from mpilin.problem.unpenalised import UnpenalisedParameters
from mpilin.solvers.newton.conjugate_gradients import minimise_by_cg
from mpilin.solvers.newton.preconditioner import invert_diagonal

# A pivot is the fraction of a column's sum of squares that the earlier columns do not explain.
# Below this one a column is dependent. Its square root is about the rounding error of float32.
_DEPENDENCE_TOLERANCE = 1e-13
_NEAR_COLLINEAR_THRESHOLD = 1e-5  # pivot above which any preconditioner resolves the column's independent direction
_MIN_SAMPLED_PIVOT = 1e-3  # pivot on a row sample above which the column is accepted as independent
MAX_FACTORED_COLUMNS = 3000  # with more columns, null vectors are found by conjugate gradients
_SAMPLED_ROWS_PER_COLUMN = 8  # for the initial check on a row sample
_NULL_SUPPORT_THRESHOLD = 1e-3  # a column's magnitude in a null vector, relative to the largest
_MAX_LISTED_NAMES = 40


def compute_elimination_order(features: Features) -> np.ndarray:
    """Return the feature indices in elimination order: categorical terms by decreasing size, then the rest."""
    if not features.schema:
        return np.arange(features.count)
    sorted_terms = sorted(list_terms(features), key=lambda term: -len(term.indices) if term.is_categorical else 0)
    return np.concatenate([np.zeros(0, np.int64), *(term.indices for term in sorted_terms)])


def compute_pivots(gram: np.ndarray) -> np.ndarray:
    """Return each column's fraction of its sum of squares that the earlier independent columns do not explain.

    These are the squared Cholesky pivots of `gram` scaled to a unit diagonal, with 0 for those at rounding level.
    """
    scale = np.sqrt(invert_diagonal(gram.diagonal()))
    pivots = np.zeros(len(gram))
    remaining_indices = np.flatnonzero(scale)
    gram = (gram * scale * scale[:, None])[np.ix_(remaining_indices, remaining_indices)]
    while len(remaining_indices):
        lower, lapack_info = load_scipy_linalg().lapack.dpotrf(gram, lower=True)
        leading_pivots = lower.diagonal()[: lapack_info - 1 if lapack_info else None] ** 2
        accepted_count = int(np.argmax(np.append(leading_pivots <= _DEPENDENCE_TOLERANCE, True)))
        pivots[remaining_indices[:accepted_count]] = leading_pivots[:accepted_count]
        schur_complement = gram[accepted_count + 1 :, accepted_count + 1 :]
        if accepted_count and len(schur_complement):
            panel_factor = load_scipy_linalg().lapack.dtrtrs(
                load_scipy_linalg().lapack.dpotrf(gram[:accepted_count, :accepted_count], lower=True)[0],
                gram[:accepted_count, accepted_count + 1 :],
                lower=True,
            )[0]
            schur_complement = schur_complement - panel_factor.T @ panel_factor
        independent_indices = np.flatnonzero(schur_complement.diagonal() > _DEPENDENCE_TOLERANCE)
        gram = schur_complement[np.ix_(independent_indices, independent_indices)]
        remaining_indices = remaining_indices[accepted_count + 1 :][independent_indices]
    return pivots


def _find_constant_columns(point: Point) -> np.ndarray:
    return point.objective.matrix.column_comm.allgatherv(point.compute_column_moments().curvature) == 0


def warn_of_dropped_columns(names: list[str], reason: str = "constant or a combination of other columns") -> None:
    """Log a warning that the columns `names`, if any, were dropped for `reason`."""
    if names:
        log.warning(f"dropped as not identified ({reason}): {format_list(names, _MAX_LISTED_NAMES)}")


class CollinearityDetector:
    """A detector of constant and collinear columns, by Cholesky factorisation or by random null vectors."""

    def __init__(self, comm: Communicator, shard: Shard, labels: Labels, options: Options) -> None:
        """Prepare to test the rows that have positive weight in `labels`. Collective."""
        self._features = shard.features
        self._options = options
        feature_count = shard.features.count
        self._row_indicator = (labels.weight > 0).astype(np.float64)
        self.is_dropped = np.zeros(feature_count, bool)
        self.dropped_names = list[str]()
        self.is_nearly_collinear = False

    def _build_probe_objective(self, matrix: Matrix) -> Objective:
        """Return an unpenalised least-squares objective, whose Hessian is the Gram matrix of `matrix`."""
        loss = MarginLoss(SquaredError(), np.zeros(matrix.local_row_count), self._row_indicator)
        ones = np.ones(matrix.local_column_count)
        is_centred = self._options.intercept != "none"
        unpenalised = UnpenalisedParameters(
            matrix.row_comm, loss, np.ones((matrix.local_row_count, int(is_centred))), is_centred
        )
        return Objective(matrix, FAMILY, loss, ElasticNet(0, 0, ones, ones), unpenalised)

    def _detect_by_cholesky(self, point: Point, order: np.ndarray) -> None:
        objective = point.objective

        def compute_sampled_pivots(row_count: float) -> np.ndarray:
            gram = compute_sampled_hessian(objective, self._row_indicator, None, row_count)
            return objective.matrix.comm.broadcast_if_heterogeneous(compute_pivots(gram[np.ix_(order, order)]))

        sample_row_count = _SAMPLED_ROWS_PER_COLUMN * (len(order) + 100)
        is_constant = _find_constant_columns(point)
        if (
            sample_row_count < objective.matrix.row_count
            and not is_constant.any()
            and (compute_sampled_pivots(sample_row_count) > _MIN_SAMPLED_PIVOT).all()
        ):
            return
        order = order[~is_constant[order]]
        pivots = compute_sampled_pivots(np.inf)
        self.is_dropped = is_constant
        self.is_dropped[order] = pivots == 0
        self.is_nearly_collinear = bool((pivots[pivots > 0] < _NEAR_COLLINEAR_THRESHOLD).any())

    def _find_null_support(
        self, point: Point, is_randomised: np.ndarray, is_adjusted: np.ndarray, seed: int
    ) -> np.ndarray:
        """Return a mask of the columns in a null vector of X, which is all false if none is found.

        The vector is random on the columns in `is_randomised`, plus the smallest change on those in `is_adjusted` that
        cancels its product with X.
        """
        objective = point.objective
        curvature = point.compute_column_moments().curvature
        local_features = objective.matrix.feature_ids
        inverse_curvature = invert_diagonal(curvature)
        random_vector = (
            (generate_uniforms(0, len(is_randomised), seed)[local_features] - 0.5)
            * np.sqrt(inverse_curvature)
            * is_randomised[local_features]
        )
        preconditioner = (inverse_curvature * is_adjusted[local_features]).__mul__
        null_vector = (
            random_vector
            + minimise_by_cg(point, point.hessian_matvec(random_vector)[0], preconditioner, 0.0).direction.w
        )
        magnitudes = objective.matrix.sync_feature_vector(np.abs(null_vector) * np.sqrt(curvature))
        squared_norm, quadratic_form = objective.compute_dots(
            (magnitudes, magnitudes), (null_vector, point.hessian_matvec(null_vector)[0])
        )
        if not (squared_norm > _DEPENDENCE_TOLERANCE and abs(quadratic_form) <= _DEPENDENCE_TOLERANCE * squared_norm):
            return np.zeros(len(is_randomised), bool)
        magnitudes = objective.matrix.column_comm.allgatherv(magnitudes)
        return magnitudes > _NULL_SUPPORT_THRESHOLD * magnitudes.max()

    def _is_in_span(self, point: Point, columns: np.ndarray, seed: int) -> bool:
        """Return whether all of `columns` are linear combinations of the other retained columns."""
        is_tested = np.isin(np.arange(len(self.is_dropped)), columns)
        return bool(self._find_null_support(point, is_tested, ~(is_tested | self.is_dropped), seed).any())

    def _detect_by_null_vectors(self, point: Point, order: np.ndarray) -> None:
        """Drop the last columns of null vectors, in batches that double while the other columns span them."""
        self.is_dropped = _find_constant_columns(point)
        batch_size = 1
        for seed in itertools.count():
            if not (is_in_support := self._find_null_support(point, ~self.is_dropped, ~self.is_dropped, seed)).any():
                return
            candidates = order[is_in_support[order]]
            while batch_size > 1 and not self._is_in_span(point, candidates[-batch_size:], seed):
                batch_size //= 2
            self.is_dropped[candidates[-batch_size:]] = True
            batch_size *= 2

    def find_non_estimable(self, matrix: Matrix) -> np.ndarray:
        """Return a mask of the columns whose coefficients the rows do not determine: all of a collinear set.

        The labels must have been given for the rows of `matrix`. Collective.
        """
        point = self._build_probe_objective(matrix).evaluate_origin()
        is_constant = _find_constant_columns(point)
        if self._options.has_bounds:  # which may determine the coefficients of collinear columns
            return is_constant
        self.is_dropped = np.zeros(matrix.feature_count, bool)
        if matrix.feature_count <= MAX_FACTORED_COLUMNS:
            self._detect_by_cholesky(point, np.arange(matrix.feature_count))
            if not (self.is_dropped & ~is_constant).any():
                return is_constant
        return is_constant | self.is_dropped | self._find_null_support(point, ~is_constant, ~is_constant, 0)

    def find_collinear_columns(self, matrix: Matrix) -> np.ndarray:
        """Return the mask of this rank's columns of `matrix`, as read, to drop, and log their names. Collective."""
        self._row_indicator = matrix.from_shard(self._row_indicator)
        if (feature_count := self._features.count) > (
            row_count := int(matrix.row_comm.allreduce_sum(self._row_indicator.sum()))
        ):
            raise InputError(
                f"with no penalty, {feature_count:,} features cannot be fitted to {row_count:,} rows; add --l2 or --l1"
            )
        point = self._build_probe_objective(matrix).evaluate_origin()
        order = compute_elimination_order(self._features)
        # Standard errors factorise the Hessian anyway.
        if len(order) > MAX_FACTORED_COLUMNS and not self._options.standard_errors:
            self._detect_by_null_vectors(point, order)
        else:
            self._detect_by_cholesky(point, order)
        self.dropped_names = [
            self._features.get_name(int(feature_index)) for feature_index in np.flatnonzero(self.is_dropped)
        ]
        warn_of_dropped_columns(self.dropped_names)
        return self.is_dropped[matrix.feature_ids]
