"""The proximal Newton subproblem solver that runs parallel coordinate descent on the working set's columns.

For each output, each thread of each rank updates separate columns against a private copy of the loss derivatives. Where
it is cheap, workers synchronise several times per sweep, and then converge about as fast as a sequential sweep.
"""

import math

import numpy as np

from mpilin.linalg.products import compute_major_dots, sum_partials, sum_scaled_majors
from mpilin.linalg.reshape import compute_starts
from mpilin.linalg.storage.blocks import Block, compute_balanced_bounds, get_major_lengths, get_major_size
from mpilin.parallel import threads
from mpilin.problem.objective import Point
from mpilin.solvers.proximal import genotype_sweep
from mpilin.solvers.proximal.column_sweep import apply_derivative_change, sweep_columns
from mpilin.solvers.proximal.dense_block import DenseBlockRefiner
from mpilin.solvers.proximal.working_set import SubproblemSolver, SubproblemUpdate, WorkingSet

_COLUMN_OVERHEAD_ENTRIES = 40  # fixed cost per column, in entries
_SYNC_ENTRIES_PER_ROW = 8  # minimum entries per row that a worker should read between two synchronisations
_MAX_SYNCS_PER_SWEEP = 8
_DENSE_SPEEDUP = 8  # dense entries processed in the time of one sparse entry


class SweepSubsolver(SubproblemSolver):
    """A subsolver in which each round is one randomised parallel sweep over the working set."""

    def __init__(
        self, point: Point, working_set: WorkingSet, columns: tuple[Block, int], seed: int, step_index: int
    ) -> None:
        """Partition the work; `columns` is the result of `Matrix.gather_full_columns`. Collective."""
        objective = point.objective
        (block, first_column) = columns
        self._point = point
        self._working_set = working_set
        self._block = block
        self._seed = seed
        self._sweep_kernel = genotype_sweep.sweep_columns if genotype_sweep.supports_block(block) else sweep_columns
        self._matrix = matrix = objective.matrix
        self._rng = np.random.default_rng([seed, step_index, matrix.comm.rank])
        curvature = self._gather_by_output(point.derivatives.curvature)
        self._curvature_sums = (
            curvature.sum(axis=1) + 1e-300 if objective.is_centred else np.full(len(curvature), np.inf)
        )
        self._curvature = curvature.astype(np.float32)
        # Dividing by this scale keeps the derivative changes within the range of float32.
        self._derivative_scale = matrix.row_comm.allreduce_max(
            np.abs(point.derivatives.loss_derivative).max(initial=1e-100)
        )
        placeholder = np.full(len(working_set.w), -1.0)
        self._entries = np.column_stack([working_set.gradient, working_set.scale, placeholder, placeholder])
        self._block_columns = working_set.features - first_column
        self._is_local = (self._block_columns >= 0) & (self._block_columns < get_major_size(block))
        local_indices = np.flatnonzero(self._is_local)
        self._indices_by_output = np.split(
            local_indices, np.searchsorted(local_indices, working_set.output_bounds[1:-1])
        )
        self._column_lengths = np.zeros(len(self._is_local), np.int64)
        self._column_lengths[local_indices] = get_major_lengths(block, self._block_columns[local_indices])
        self._column_costs = (
            self._column_lengths // (_DENSE_SPEEDUP if matrix.is_dense else 1) + _COLUMN_OVERHEAD_ENTRIES
        )
        self._refiner: DenseBlockRefiner | None = None
        self._divide_work(self._column_costs[local_indices].sum())

    def _divide_work(self, local_work: int) -> None:
        comm = self._matrix.comm
        row_count = self._matrix.row_count
        output_count = len(self._indices_by_output)
        # Partitions per output.
        self._partition_count = math.ceil(
            threads.choose_partition_count(local_work, 2 * max(threads.GRAIN_SIZE, row_count)) / output_count
        )
        local_worker_count = self._partition_count * output_count if local_work else 0
        global_work, worker_count, self.entries_per_round = comm.allreduce_sums(
            local_work, local_worker_count, self._column_lengths.sum()
        )
        is_sync_cheap = worker_count > output_count and len({placement.host for placement in comm.placements}) == 1
        work_per_sync = max(worker_count, 1) * max(_SYNC_ENTRIES_PER_ROW * row_count, threads.GRAIN_SIZE)
        self._sync_count = int(np.clip(global_work / work_per_sync, 1, _MAX_SYNCS_PER_SWEEP)) if is_sync_cheap else 1
        self.is_exact = worker_count <= 1 and self._point.objective.has_diagonal_curvature

    def _gather_by_output(self, local_values: np.ndarray) -> np.ndarray:
        """Allgather the per-row `local_values` into an array of shape (outputs, global rows)."""
        matrix = self._matrix
        return np.ascontiguousarray(np.atleast_2d(matrix.row_comm.allgatherv(local_values, matrix.row_counts).T))

    def _slice_local_rows(self, global_values: np.ndarray) -> np.ndarray:
        first_row = self._matrix.first_row
        return np.ascontiguousarray(global_values[:, first_row : first_row + self._matrix.local_row_count].T).reshape(
            self._point.margins.shape
        )

    def _merge_local_entries(self, w: np.ndarray) -> np.ndarray:
        """Combine the entries of `w` that each rank updated, since a row split replicates w.

        The other ranks contribute zeros, so the sum is exact.
        """
        return self._matrix.row_comm.allreduce_sum_inplace(np.where(self._is_local, w, 0))

    def _shuffle_into_chunks(self, indices: np.ndarray) -> list[np.ndarray]:
        """Shuffle `indices` into chunks of similar cost, ordered by synchronisation and then by thread."""
        order = self._rng.permutation(indices)
        chunk_count = self._sync_count * self._partition_count
        return (
            np.split(order, compute_balanced_bounds(compute_starts(self._column_costs[order]), chunk_count)[1:-1])
            if chunk_count > 1
            else [order]
        )

    def compute_update(self, w: np.ndarray, derivative_change: np.ndarray | None, sigma: float) -> SubproblemUpdate:
        """Sweep the working set once from `w`, with the curvature scaled by `sigma`. Collective."""
        comm = self._matrix.comm
        curvature = self._curvature
        derivative_scale = self._derivative_scale
        partition_count = self._partition_count
        new_w = w.copy()
        derivative_changes = np.zeros(curvature.shape, np.float32)
        margins = np.zeros(curvature.shape)
        if derivative_change is not None:
            threads.map_slices(
                np.divide,
                (
                    self._gather_by_output(derivative_change).ravel(),
                    np.broadcast_to(derivative_scale, derivative_changes.size),
                    derivative_changes.ravel(),
                ),
            )
        chunks = [self._shuffle_into_chunks(indices) for indices in self._indices_by_output]
        changes = np.empty((partition_count, *curvature.shape), np.float32)
        shifts = np.zeros(len(curvature))
        results = []
        joint_curvature = 0.0
        for sync_index in range(self._sync_count):

            def sweep_chunk(task_index: int, chunk_start: int = sync_index * partition_count) -> tuple[float, float]:
                output, partition = divmod(task_index, partition_count)
                curvature_sum = self._curvature_sums[output]
                row_buffer = np.empty(2 * self._block.minor_size, np.float32)
                column_arguments = (
                    chunks[output][chunk_start + partition],
                    self._block_columns,
                    self._entries,
                    self._working_set.penalty,
                    new_w,
                )
                row_arguments = derivative_changes[output], curvature[output], row_buffer, changes[partition, output]
                return self._sweep_kernel(
                    self._block,
                    *column_arguments,
                    *row_arguments,
                    (derivative_scale, sigma, curvature_sum, shifts[output] / curvature_sum),
                )

            results += threads.run_partitions(sweep_chunk, partition_count * len(chunks))
            comm.allreduce_sum_inplace(sum_partials([change.ravel() for change in changes]))
            output_arrays = zip(derivative_changes, margins, changes[0], curvature, strict=True)
            step_sums, step_squares, margin_squares = np.array(
                [sum(threads.map_slices(apply_derivative_change, arrays, derivative_scale)) for arrays in output_arrays]
            ).T
            shifts[:] += step_sums
            joint_curvature += np.sum(step_squares - step_sums**2 / self._curvature_sums)
        violations, block_curvatures = np.transpose(results)
        # The curvature along the total update, divided by the measured interference between the workers' updates.
        separable_curvature = comm.allreduce_sum(block_curvatures.sum()) * (
            np.sum(margin_squares - shifts**2 / self._curvature_sums) / joint_curvature if joint_curvature > 0 else 0
        )
        return SubproblemUpdate(
            self._merge_local_entries(new_w),
            self._slice_local_rows(margins),
            separable_curvature,
            comm.allreduce_max(violations.max()),
        )

    def compute_margins(self, change: np.ndarray) -> np.ndarray:
        """Return X times the working set's `change`, reading only the columns that changed. Collective."""
        changed_indices = [indices[change[indices] != 0] for indices in self._indices_by_output]
        sums = [
            sum_scaled_majors(self._block, self._block_columns[indices], change[indices]) for indices in changed_indices
        ]
        return self._slice_local_rows(
            self._matrix.comm.allreduce_sum_inplace(sums[0][None] if len(sums) == 1 else np.array(sums))
        )

    def compute_exact_margins(self, change: np.ndarray, accumulated_margins: np.ndarray) -> np.ndarray:
        """Recompute the margins of `change`, since `accumulated_margins` has float32 accuracy. Collective."""
        return self.compute_margins(change)

    def refine_solution(self, w: np.ndarray, derivative_change: np.ndarray) -> np.ndarray | None:
        """Return `w` after a `DenseBlockRefiner` step, or None for dense X or several outputs. Collective."""
        if self._point.w.ndim > 1 or self._matrix.is_dense:
            return None
        column_lengths = self._matrix.row_comm.allreduce_sum_inplace(self._column_lengths.copy())
        self._refiner = refiner = self._refiner or DenseBlockRefiner(
            self._point, self._working_set, column_lengths, self._seed
        )
        is_local = self._is_local[refiner.indices]
        dots = np.zeros(len(refiner.indices))
        dots[is_local] = compute_major_dots(
            self._block, self._block_columns[refiner.indices[is_local]], self._gather_by_output(derivative_change)[0]
        )
        return refiner.refine_entries(w, self._matrix.row_comm.allreduce_sum_inplace(dots))
