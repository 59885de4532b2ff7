"""Correlations computed from the columns of X, with safe screening to skip those that cannot reach a threshold.

When a column z is read, its dot products with two orthogonal vectors are cached: that step's residual, and the part of
its direction orthogonal to the residual. A later residual x is a combination of those two plus a remainder e, so z'x is
the same combination of the cached products, within |z| |e| (Cauchy-Schwarz). A column is read again only if this bound
reaches the threshold.
"""

import numpy as np

from mpilin.jit.compile import kernel
from mpilin.linalg.products import compute_major_dots, matvec, sum_scaled_majors
from mpilin.linalg.reshape import take_major, to_dense_array
from mpilin.linalg.storage.blocks import Block, compute_subset_bounds, make_dense
from mpilin.parallel import threads
from mpilin.solvers.lars.correlations import CandidateColumns, Correlations
from mpilin.solvers.lars.design import LassoDesign

_MAX_HISTORY_STEPS = 128  # steps whose two vectors are stored
_ENTRIES_PER_HISTORY_ENTRY = 64  # a rank's entries of X per row and stored step; limits the history's memory
# A direction with a smaller fraction of its squared norm orthogonal to the residual gives no second vector.
_MIN_ORTHOGONAL_FRACTION = 1e-8
_RELATIVE_ROUNDING_ERROR = 1e-10  # of a squared norm; added to the remainder's squared norm


@kernel
def _compute_dot_pairs(
    major_indices: np.ndarray, out: np.ndarray, block: Block, first_vector: np.ndarray, second_vector: np.ndarray
) -> None:
    for out_index in range(len(major_indices)):
        block.prefetch_major(major_indices[min(out_index + 2, len(major_indices) - 1)])
        major_index = major_indices[out_index]
        first_dot = 0.0
        second_dot = 0.0
        start, stop = block.get_span(major_index)
        for entry_index in range(start, stop):
            index, value = block.get_entry(major_index, entry_index)
            first_dot += np.float64(value) * first_vector[index]
            second_dot += np.float64(value) * second_vector[index]
        out[out_index, 0] = first_dot
        out[out_index, 1] = second_dot


@kernel
def _project_onto_history(
    products: np.ndarray,
    inverse_squared_norms: np.ndarray,
    step_index: int,
    step_length: float,
    residual_squared_norm: float,
) -> np.ndarray:
    """Decompose the residual after a step of `step_length` on each stored step's two vectors.

    Row `age` of the result has the two coefficients and the remainder's norm. The last row is for older steps.
    """
    history_size = len(products)
    decompositions = np.zeros((history_size + 1, 3))
    for age in range(history_size):
        history_index = (step_index - age) % history_size
        remainder_squared_norm = residual_squared_norm
        for vector_index in range(2):
            product = products[history_index, vector_index, 0] - step_length * products[history_index, vector_index, 1]
            decompositions[age, vector_index] = product * inverse_squared_norms[history_index, vector_index]
            remainder_squared_norm -= product * decompositions[age, vector_index]
        decompositions[age, 2] = np.sqrt(max(remainder_squared_norm, 0.0))
    decompositions[history_size, 2] = np.sqrt(residual_squared_norm)
    return decompositions


@kernel
def _screen_columns(
    start: int,
    stop: int,
    cached_dots: np.ndarray,
    last_read_steps: np.ndarray,
    norms: np.ndarray,
    is_excluded: np.ndarray,
    decompositions: np.ndarray,
    step_index: int,
    threshold: float,
) -> np.ndarray:
    """Return the columns in [`start`, `stop`), unread in this step, whose correlation bound reaches `threshold`."""
    columns = np.empty(stop - start, np.int64)
    count = 0
    for column in range(np.uint64(start), np.uint64(stop)):
        age = np.uint64(min(step_index - last_read_steps[column], len(decompositions) - 1))
        upper_bound = (
            abs(decompositions[age, 0] * cached_dots[column, 0] + decompositions[age, 1] * cached_dots[column, 1])
            + decompositions[age, 2] * norms[column]
        )
        if upper_bound >= threshold and age and not is_excluded[column]:
            columns[count] = column
            count += 1
    return columns[:count].copy()


class ScreenedCorrelations(Correlations):
    """Correlations for wide or nearly square X, stored column-major.

    A step communicates only vectors of the length of the axis that is not split.
    """

    def __init__(self, design: LassoDesign) -> None:
        super().__init__(design)
        matrix = design.matrix
        self._block = matrix.get_column_major_block()
        self._row_comm = matrix.row_comm
        self._column_comm = matrix.column_comm
        self._last_feature_id_by_rank = np.maximum.accumulate(
            self._column_comm.allgather(int(design.feature_ids.max(initial=-1)))
        )
        self._residual = design.target.copy()

        history_size = int(
            np.clip(
                matrix.entry_count / (matrix.row_count * self._column_comm.size * _ENTRIES_PER_HISTORY_ENTRY),
                2,
                _MAX_HISTORY_STEPS,
            )
        )
        # A ring buffer of each step's weighted residual and the weighted part of its direction orthogonal to that.
        self._history = np.zeros((history_size, 2, matrix.local_row_count))
        self._inverse_squared_norms = np.zeros((history_size, 2))
        self._step_index = 0
        self._last_read_steps = np.zeros(len(design.feature_ids), np.int64)
        self._cached_dots = np.column_stack([design.correlations, np.zeros(len(design.feature_ids))])
        self._history[0, 0] = design.weight * design.target
        self._inverse_squared_norms[0, 0] = design.target_norm**-2 if design.target_norm else 0

    def _combine_local_columns(self, feature_ids: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        indices, local_columns = self.design.locate_features(feature_ids)
        return sum_scaled_majors(self._block, local_columns, coefficients[indices] / self.design.scale[local_columns])

    def matvec(self, feature_ids: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """Return `Z[:, feature_ids] @ coefficients`, for this rank's rows."""
        return self.design.project_out_unpenalised(
            self._column_comm.allreduce_sum_inplace(self._combine_local_columns(feature_ids, coefficients))
        )

    def _compute_dots(
        self, local_columns: np.ndarray, first_vector: np.ndarray, second_vector: np.ndarray
    ) -> np.ndarray:
        if self._block.is_packed:
            out = np.column_stack(
                [compute_major_dots(self._block, local_columns, vector) for vector in (first_vector, second_vector)]
            )
        else:
            out = np.empty((len(local_columns), 2))
            bounds = compute_subset_bounds(self._block, local_columns, cost=2)
            threads.map_ranges(
                bounds,
                lambda start, stop: _compute_dot_pairs(
                    local_columns[start:stop], out[start:stop], self._block, first_vector, second_vector
                ),
            )
        return out / self.design.scale[local_columns, None]

    def transpose_matvec(self, feature_ids: np.ndarray, projected_vector: np.ndarray) -> np.ndarray:
        """Return `Z[:, feature_ids].T @ (weight * projected_vector)`.

        `projected_vector` must be orthogonal to the unpenalised columns.
        """
        indices, local_columns = self.design.locate_features(feature_ids)
        out = np.zeros(len(feature_ids))
        out[indices] = (
            compute_major_dots(self._block, local_columns, self.design.weight * projected_vector)
            / self.design.scale[local_columns]
        )
        return self.design.matrix.comm.allreduce_sum_inplace(out)

    def compute_gram_row(self, feature: int, feature_ids: np.ndarray) -> np.ndarray:
        """Broadcast column `feature` from its rank, and return its dot products with the columns `feature_ids`."""
        column = self._combine_local_columns(np.array([feature]), np.ones(1))
        self._column_comm.broadcast_array(column, int(self._last_feature_id_by_rank.searchsorted(feature)))
        return self.transpose_matvec(feature_ids, self.design.project_out_unpenalised(column))

    def compute_gram_rows(self, features: np.ndarray, feature_ids: np.ndarray) -> np.ndarray:
        """Allgather the columns `features`, and return their dot products with the columns `feature_ids`."""
        design = self.design
        local_columns = self.design.locate_features(features)[1]
        local_values = to_dense_array(self._block, local_columns) / design.scale[local_columns, None]
        owner_ranks = self._last_feature_id_by_rank.searchsorted(features)
        columns = np.empty((len(features), self._block.minor_size))
        counts = np.bincount(owner_ranks, minlength=self._column_comm.size).tolist()
        columns[owner_ranks.argsort(kind="stable")] = self._column_comm.allgatherv(local_values, counts)
        weighted_columns = design.weight[:, None] * design.project_out_unpenalised(columns.T)
        (indices, local_columns) = design.locate_features(feature_ids)
        out = np.zeros((len(features), len(feature_ids)))
        out[:, indices] = (
            matvec(take_major(self._block, local_columns), weighted_columns).T / design.scale[local_columns]
        )
        return design.matrix.comm.allreduce_sum_inplace(out)

    def set_direction(self, feature_ids: np.ndarray, direction: np.ndarray) -> None:
        """Compute the margin change along `direction`, and add this step's two vectors to the history."""
        self._step_index += 1
        residual = self._residual
        margin_change = self.matvec(feature_ids, direction)
        weight = self.design.weight
        history_index = self._step_index % len(self._history)
        self._margin_change, self._current_vectors = margin_change, self._history[history_index]
        np.multiply(weight, residual, out=self._current_vectors[0])
        self._inner_products = self._row_comm.allreduce_sums(
            self._current_vectors[0] @ residual,
            self._current_vectors[0] @ margin_change,
            (weight * margin_change) @ margin_change,
        )
        residual_squared_norm, residual_dot_change, change_squared_norm = self._inner_products
        self._parallel_coefficient = residual_dot_change / residual_squared_norm if residual_squared_norm else 0.0
        orthogonal_change = margin_change - self._parallel_coefficient * residual
        np.multiply(weight, orthogonal_change, out=self._current_vectors[1])
        flat_history = self._history.reshape(2 * len(self._history), len(weight))
        products = np.empty((len(flat_history), 2))
        _compute_dot_pairs(np.arange(len(flat_history)), products, make_dense(flat_history), residual, margin_change)
        products, orthogonal_squared_norm = self._row_comm.allreduce_sums(
            products, self._current_vectors[1] @ orthogonal_change
        )
        self._history_products = products.reshape(-1, 2, 2)
        self._inverse_squared_norms[history_index, 0] = 1 / residual_squared_norm if residual_squared_norm else 0
        self._inverse_squared_norms[history_index, 1] = (
            1 / orthogonal_squared_norm
            if orthogonal_squared_norm > _MIN_ORTHOGONAL_FRACTION * change_squared_norm
            else 0
        )
        self._candidates = CandidateColumns(np.zeros(0, np.int64), np.zeros(0), np.zeros(0))

    def find_candidates(self, step_length: float, threshold: float, is_excluded: np.ndarray) -> CandidateColumns:
        """Read the columns whose bound reaches `threshold`, and return all those read since `set_direction`."""
        residual_squared_norm, residual_dot_change, change_squared_norm = self._inner_products
        next_squared_norm = (1 + _RELATIVE_ROUNDING_ERROR) * (
            residual_squared_norm + step_length**2 * change_squared_norm
        ) - 2 * step_length * residual_dot_change
        decompositions = _project_onto_history(
            self._history_products,
            self._inverse_squared_norms,
            self._step_index,
            step_length,
            max(next_squared_norm, 0.0),
        )
        arguments = (
            self._cached_dots,
            self._last_read_steps,
            self.design.norms,
            is_excluded,
            decompositions,
            self._step_index,
            threshold,
        )
        local_columns = np.concatenate(
            threads.map_even_ranges(len(is_excluded), lambda start, stop: _screen_columns(start, stop, *arguments))
        )
        if self._row_comm.is_heterogeneous:
            local_columns = self._row_comm.broadcast_object(local_columns)
        dots = self._row_comm.allreduce_sum_inplace(self._compute_dots(local_columns, *self._current_vectors))
        self._cached_dots[local_columns] = dots
        self._last_read_steps[local_columns] = self._step_index
        new_candidates = local_columns, dots[:, 0], dots[:, 1] + self._parallel_coefficient * dots[:, 0]
        self._candidates = CandidateColumns(*map(np.concatenate, zip(self._candidates, new_candidates, strict=True)))
        return self._candidates

    def take_step(self, step_length: float) -> None:
        """Update the residual for a step of `step_length`."""
        self._residual -= step_length * self._margin_change

    def set_coefficients(self, feature_ids: np.ndarray, beta: np.ndarray) -> float:
        """Recompute the residual from X; return `beta` dotted with its correlations."""
        fitted_values = self.matvec(feature_ids, beta)
        self._residual = self.design.target - fitted_values
        return self._row_comm.allreduce_sum((self.design.weight * fitted_values) @ self._residual)
