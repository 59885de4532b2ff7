"""The reduction of a problem to the standard lasso, |target - Z beta|^2 / 2 + l1 |beta|_1, with weighted rows.

Z is the residual of X regressed on the unpenalised columns (for an intercept, X minus its means), with each column
divided by its penalty scale. The target is the residual of y minus the offset in the same regression. Z is never
formed, so sparse data stays sparse.
"""

import numpy as np

from mpilin.problem.problem import Problem
from mpilin.problem.unpenalised import compute_pseudo_inverse

_MIN_RESIDUAL_FRACTION = 1e-12  # of a column's sum of squares; a smaller regression residual is rounding error
_RELATIVE_ROUNDING_ERROR = 1e-14
# Columns of the table that `LassoDesign.gather_feature_table` returns.
SCALE, NORM, INITIAL_CORRELATION, FIRST_UNPENALISED = range(4)


class LassoDesign:
    """The implicit matrix Z and the target vector, with per-column arrays for this rank's columns.

    The constructor is collective, and makes one pass over X.
    """

    def __init__(self, problem: Problem, weight: np.ndarray, scale: np.ndarray) -> None:
        self.matrix = matrix = problem.matrix
        self.weight = weight
        self.scale = scale
        self.has_intercept = problem.has_free_intercept
        self.feature_ids = matrix.feature_ids
        self._local_column_indices = np.full(matrix.feature_count, -1)
        self._local_column_indices[self.feature_ids] = np.arange(len(self.feature_ids))

        self._unpenalised_columns = problem.design
        self._weighted_unpenalised = weight[:, None] * problem.design
        self.unpenalised_gram, row_count = matrix.row_comm.allreduce_sums(
            self._unpenalised_columns.T @ self._weighted_unpenalised, np.count_nonzero(weight)
        )
        self.unpenalised_inverse = matrix.comm.broadcast_if_heterogeneous(compute_pseudo_inverse(self.unpenalised_gram))
        self.max_active_count = int(row_count) - round(np.sum(self.unpenalised_inverse * self.unpenalised_gram))

        y = np.where(weight > 0, problem.labels.values - (0 if problem.offset is None else problem.offset), 0)
        # The coefficients of the unpenalised columns at beta = 0.
        self.unpenalised_at_zero = self._regress_on_unpenalised(y)
        self.target = self.project_out_unpenalised(y)
        target_squares, y_squares = matrix.row_comm.allreduce_sums(weight @ self.target**2, weight @ y**2)
        if target_squares <= _RELATIVE_ROUNDING_ERROR**2 * y_squares:
            self.target = np.zeros(len(y))
            target_squares = 0.0
        self.target_norm = float(np.sqrt(target_squares))

        target_products, column_sums, column_squares = matrix.compute_moments(weight * self.target, weight)
        if len(problem.unpenalised_features):
            unpenalised_products = matrix.transpose_matvec(self._weighted_unpenalised)
        else:
            unpenalised_products = column_sums[:, None][:, : self.has_intercept]
        self.unpenalised_products = unpenalised_products / scale[:, None]
        self.unpenalised_coefficients = self.unpenalised_products @ self.unpenalised_inverse
        column_squares = column_squares / scale**2
        residual_squares = column_squares - (self.unpenalised_coefficients * self.unpenalised_products).sum(axis=1)
        self.is_varying = matrix.sync_feature_vector(residual_squares > _MIN_RESIDUAL_FRACTION * column_squares)
        # Upper bounds on the norms of Z's columns, which allow for rounding error.
        self.norms = matrix.sync_feature_vector(
            np.sqrt(np.where(self.is_varying, residual_squares + _RELATIVE_ROUNDING_ERROR * column_squares, 0))
        )
        self.correlations = np.where(self.is_varying, target_products / scale, 0)

    def _regress_on_unpenalised(self, row_values: np.ndarray) -> np.ndarray:
        return (
            self.unpenalised_inverse @ self.matrix.row_comm.allreduce_sums(self._weighted_unpenalised.T @ row_values)[0]
        )

    def project_out_unpenalised(self, row_values: np.ndarray) -> np.ndarray:
        """Return the residual of `row_values` regressed on the unpenalised columns. Collective."""
        # Project twice: the rounding error of one projection would be multiplied by each column's mean.
        projection_count = 2 if self._unpenalised_columns.shape[1] else 0
        for _ in range(projection_count):
            row_values = row_values - self._unpenalised_columns.dot(self._regress_on_unpenalised(row_values))
        return row_values

    def locate_features(self, feature_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices in `feature_ids` of the features stored on this rank, and their local column indices."""
        local_columns = self._local_column_indices[feature_ids]
        indices = np.flatnonzero(local_columns >= 0)
        return indices, local_columns[indices]

    def gather_feature_table(self, feature_ids: np.ndarray) -> np.ndarray:
        """Return a table with one row for each of `feature_ids`. Collective.

        Its columns are the penalty scale, the norm, the correlation at beta = 0, and then the regression coefficients
        on the unpenalised columns.
        """
        indices, local_columns = self.locate_features(feature_ids)
        table = np.zeros((len(feature_ids), FIRST_UNPENALISED + self._unpenalised_columns.shape[1]))
        table[indices, SCALE] = self.scale[local_columns]
        table[indices, NORM] = self.norms[local_columns]
        table[indices, INITIAL_CORRELATION] = self.correlations[local_columns]
        table[indices, FIRST_UNPENALISED:] = self.unpenalised_coefficients[local_columns]
        return self.matrix.column_comm.allreduce_sum_inplace(table)
