"""A block step on the working set's columns with the most entries, using their Hessian on a sample of rows.

Coordinate descent converges slowly on such columns: the indicators of two categorical variables sum to the same
column, which creates a nearly flat direction. Their gradients are also the most sensitive to other updates, so their
violations dominate the duality gap.
"""

import numpy as np

from mpilin.linalg.vectors import mask_top_k
from mpilin.problem.hessian import compute_sampled_hessian
from mpilin.problem.objective import Point
from mpilin.solvers.proximal.quadratic import minimise_quadratic
from mpilin.solvers.proximal.working_set import MIN_CURVATURE, WorkingSet

_MAX_COLUMNS = 1024
_SAMPLE_ROWS_PER_COLUMN = 64
_MIN_SAMPLED_ENTRIES = 30  # expected entries of a column in the sample, for a reliable curvature estimate
_VIOLATION_REDUCTION = 0.01  # target violation, relative to the initial violation


class DenseBlockRefiner:
    """The block subproblem, which every rank solves redundantly before updating its local columns."""

    def __init__(self, point: Point, working_set: WorkingSet, column_lengths: np.ndarray, seed: int) -> None:
        """Select the block by the working set's `column_lengths`, and sample its Hessian. Collective."""
        self._working_set = working_set
        self._matrix = point.objective.matrix
        comm = self._matrix.vector_comm
        row_count = self._matrix.row_count
        # Limit the block so that a few factorisations cost about as much as one sweep.
        max_columns = int(
            min(_MAX_COLUMNS, 1.5 * np.cbrt(comm.allreduce_sum(column_lengths.sum()) / self._matrix.comm.size) + 1)
        )
        sample_size = _SAMPLE_ROWS_PER_COLUMN * max_columns
        min_length = _MIN_SAMPLED_ENTRIES * row_count / sample_size if row_count > sample_size else 1
        self.indices = np.flatnonzero(mask_top_k(comm, column_lengths, max_columns) & (column_lengths >= min_length))
        self._rank_counts = comm.allgather(len(self.indices))
        features = working_set.features[self.indices]
        self._hessian = compute_sampled_hessian(
            point.objective, point.derivatives.curvature, features, sample_size, seed
        )

    def refine_entries(self, w: np.ndarray, gradient_change: np.ndarray) -> np.ndarray:
        """Return `w` with the block re-optimised, given `gradient_change` at `indices`. Collective."""
        working_set = self._working_set
        indices = self.indices
        comm = self._matrix.vector_comm
        local_table = np.column_stack(
            [working_set.gradient[indices] + gradient_change, w[indices], working_set.scale[indices]]
        )
        gradient, block_w, scale = np.ascontiguousarray(comm.allgatherv(local_table, self._rank_counts).T)
        penalty = working_set.penalty._replace(
            table=comm.allgatherv(working_set.penalty.table[indices], self._rank_counts)
        )
        hessian = self._hessian + np.diag(MIN_CURVATURE * (scale**2 + self._hessian.diagonal()))
        minimise_quadratic(
            hessian, gradient, block_w, penalty, scale, working_set.violation_tolerance, _VIOLATION_REDUCTION
        )
        new_w = w.copy()
        start = sum(self._rank_counts[: comm.rank])
        new_w[indices] = self._matrix.comm.broadcast_if_heterogeneous(block_w)[start : start + len(indices)]
        return new_w
