"""A matrix-free solver for the active system, which stores no k x k matrix for k active features.

The method is conjugate gradients, preconditioned by a forward and a backward coordinate sweep over each rank's active
columns in random order. The sweeps alone would converge slowly when the active columns are nearly dependent.
"""

import numpy as np

from mpilin.jit.compile import kernel
from mpilin.linalg.products import compute_major_dot
from mpilin.linalg.storage.blocks import Block
from mpilin.solvers.lars.screening import ScreenedCorrelations
from mpilin.solvers.lars.systems import DEPENDENCE_TOLERANCE, ActiveSystem, SystemAccuracyError

RESIDUAL_TOLERANCE = 1e-11  # on |G d - s| / (|d| + |s|), with the columns scaled to unit norm
_MAX_PERMUTATIONS = 20  # sweep orders tried before raising SystemAccuracyError


@kernel
def _sweep_coordinates(
    block: Block,
    local_columns: np.ndarray,
    scales: np.ndarray,
    weight: np.ndarray,
    unpenalised_products: np.ndarray,
    unpenalised_coefficients: np.ndarray,
    rhs: np.ndarray,
    order: np.ndarray,
) -> np.ndarray:
    """Take one exact step along each coordinate in `order`, from 0. `scales` normalise the columns to unit norm."""
    steps = np.empty(len(local_columns))
    fitted_values = np.zeros(block.minor_size)
    unpenalised_dots = np.zeros(unpenalised_products.shape[1])
    for active_index in order:
        column = local_columns[active_index]
        step = rhs[active_index] - scales[active_index] * compute_major_dot(block, column, fitted_values)
        for unpenalised_index in range(len(unpenalised_dots)):
            step += unpenalised_coefficients[active_index, unpenalised_index] * unpenalised_dots[unpenalised_index]
        for unpenalised_index in range(len(unpenalised_dots)):
            unpenalised_dots[unpenalised_index] += step * unpenalised_products[active_index, unpenalised_index]
        start, stop = block.get_span(column)
        for entry_index in range(start, stop):
            index, value = block.get_entry(column, entry_index)
            fitted_values[index] += step * scales[active_index] * weight[index] * value
        steps[active_index] = step
    return steps


class StochasticSystem(ActiveSystem):
    """The iterative active system (`--lar-system sgd`), which reads the active columns for each product."""

    name = "sgd"
    relative_error = 10 * RESIDUAL_TOLERANCE

    def __init__(self, correlations: ScreenedCorrelations, seed: int) -> None:
        self._correlations = correlations
        self._design = correlations.design
        self._rng = np.random.default_rng([seed, self._design.matrix.comm.rank])
        self._active_ids = np.zeros(0, np.int64)
        self._norms = np.zeros(0)
        self._warm_start = np.zeros(0)
        # (Gram row, regression coefficients, pivot) of a feature added since the last solve, for block elimination.
        self._pending_update: tuple[np.ndarray, np.ndarray, float] | None = None

    @staticmethod
    def estimate_bytes(size: int, rank_count: int) -> float:
        """Return 0, because no matrix is stored."""
        return 0

    def _gram_matvec(self, vector: np.ndarray) -> np.ndarray:
        correlations = self._correlations
        return (
            correlations.transpose_matvec(self._active_ids, correlations.matvec(self._active_ids, vector / self._norms))
            / self._norms
        )

    def _solve_cg(self, rhs: np.ndarray, initial_solution: np.ndarray) -> np.ndarray:
        from scipy.sparse.linalg import LinearOperator, cg  # slow to import, and only this system needs it

        if not rhs.any():
            return np.zeros(self.size)
        design = self._design
        matrix = self._design.matrix
        indices, local_columns = design.locate_features(self._active_ids)
        norms = self._norms[indices]
        local_row_fraction = matrix.local_row_count / matrix.row_count  # each rank sweeps over only its local rows
        unpenalised_arrays = (
            local_row_fraction * design.unpenalised_products[local_columns] / norms[:, None],
            design.unpenalised_coefficients[local_columns] / norms[:, None],
        )
        arguments = (
            matrix.get_column_major_block(),
            local_columns,
            1 / (norms * design.scale[local_columns]),
            design.weight,
            *unpenalised_arrays,
        )

        def apply_symmetric_sweep(vector: np.ndarray) -> np.ndarray:
            steps = np.zeros(self.size)
            steps[indices] = _sweep_coordinates(
                *arguments, _sweep_coordinates(*arguments, vector[indices], order), order[::-1].copy()
            )
            return matrix.comm.allreduce_sum_inplace(steps)

        system, preconditioner = (
            LinearOperator((self.size,) * 2, matvec, dtype=float)
            for matvec in (self._gram_matvec, apply_symmetric_sweep)
        )
        rhs = rhs / self._norms
        solution = initial_solution * self._norms
        for _ in range(_MAX_PERMUTATIONS):
            order = self._rng.permutation(len(local_columns))
            solution, _ = cg(
                system, rhs, solution, rtol=RESIDUAL_TOLERANCE, maxiter=5 * self.size + 20, M=preconditioner
            )
            error, *vector_norms = np.linalg.norm([self._gram_matvec(solution) - rhs, solution, rhs], axis=1).tolist()
            self.residual = error / sum(vector_norms)
            if self.residual <= RESIDUAL_TOLERANCE:
                return solution / self._norms
        raise SystemAccuracyError(
            f"--lar-system sgd did not converge on {self.size:,} active features: "
            f"relative residual {self.residual:.2g} exceeds {RESIDUAL_TOLERANCE:g}; "
            "try --lar-system distributed, or give a larger --l1 to stop earlier"
        )

    def add_feature(self, feature: int, gram_row: np.ndarray) -> bool:
        """Regress `feature` on the active columns iteratively, and add it; return False if it is dependent."""
        coefficients = self._solve_cg(gram_row[:-1], np.zeros(self.size))
        pivot = gram_row[-1] - coefficients @ gram_row[:-1]
        if not pivot > max(DEPENDENCE_TOLERANCE, self.relative_error) * gram_row[-1]:
            return False
        self.set_active_features(
            np.append(self._active_ids, feature), np.append(self._norms, np.sqrt(gram_row[-1])), self._warm_start
        )
        self._pending_update = gram_row[:-1], coefficients, pivot
        return True

    def set_active_features(self, feature_ids: np.ndarray, norms: np.ndarray, initial_solution: np.ndarray) -> None:
        """Set the active features, which must be linearly independent. A short `initial_solution` is zero-padded."""
        self._active_ids = feature_ids
        self._norms = norms
        self.size = len(feature_ids)
        self._pending_update = None
        self._warm_start = np.append(initial_solution, np.zeros(len(feature_ids) - len(initial_solution)))

    def remove_feature(self, active_index: int) -> None:
        """Delete the feature at `active_index` from the active set and from the warm start."""
        self.set_active_features(
            *(np.delete(array, active_index) for array in (self._active_ids, self._norms, self._warm_start))
        )

    def solve(self, signs: np.ndarray) -> np.ndarray:
        """Solve G d = `signs` from the previous solution; raise `SystemAccuracyError` if it does not converge."""
        if self._pending_update:  # update the previous solution for the new feature by block elimination
            gram_row, coefficients, pivot = self._pending_update
            last_entry = (signs[-1] - gram_row @ self._warm_start[:-1]) / pivot
            self._warm_start = np.append(self._warm_start[:-1] - last_entry * coefficients, last_entry)
            self._pending_update = None
        self._warm_start = self._solve_cg(signs, self._warm_start)
        return self._warm_start
