"""One round of parallel SGD: every thread of every rank sweeps separate rows, and the results are averaged."""

import math
from itertools import pairwise

import numpy as np

from mpilin.jit.random import shuffle_in_runs
from mpilin.linalg.products import sum_partials
from mpilin.linalg.storage.blocks import compute_thread_bounds, count_entries, view_by_output
from mpilin.parallel import threads
from mpilin.problem.objective import Point
from mpilin.problem.penalties.elastic_net import apply_soft_thresholds
from mpilin.solvers.local import compute_damped_curvature, compute_full_column_means
from mpilin.solvers.sgd.sweep import (
    ANCHOR,
    CHANGE,
    DECAY,
    DRIFT,
    STEP,
    THRESHOLD,
    THRESHOLD_STEP,
    UNTHRESHOLDED,
    accumulate_curvatures,
    pack_row_records,
    sweep_sgd_rows,
)

_CACHE_LINE_BYTES = 64


def _allocate_aligned(size: int) -> np.ndarray:
    """Return `size` uninitialised floats aligned to a cache line, so that a column's fields do not span two."""
    buffer = np.empty(size + _CACHE_LINE_BYTES // 8)
    return buffer[-buffer.ctypes.data % _CACHE_LINE_BYTES // 8 :][:size]


class SgdWorkers:
    """The per-thread SGD state for one loss on one matrix. Every method is collective.

    Field arrays have shape (outputs, columns).
    """

    def __init__(self, point: Point, seed: int) -> None:
        self._matrix = matrix = point.objective.matrix
        self._block = block = matrix.get_row_major_block()
        comm = matrix.row_comm
        self._output_count = output_count = point.objective.loss.output_count
        self._thread_count = threads.choose_partition_count(
            count_entries(block) * output_count, max(threads.GRAIN_SIZE, 4 * block.minor_size * output_count)
        )
        self._worker_count = comm.allreduce_sum(self._thread_count)
        self._centres = compute_full_column_means(point.objective)
        self._column_lengths = np.maximum(matrix.column_lengths, 1)
        self._mean_row_length = max(matrix.entry_count / matrix.row_count, 1) + point.objective.is_centred
        self._order = np.arange(matrix.local_row_count)
        self._rng = np.random.default_rng([seed, comm.rank])
        self._records = _allocate_aligned(matrix.local_row_count * (2 + 2 * output_count)).reshape(
            -1, 2 + 2 * output_count
        )
        self._column_states = [
            _allocate_aligned((2 + 2 * output_count) * block.minor_size) for _ in range(self._thread_count)
        ]
        self._l1_states: list[np.ndarray] = []
        self._averaging_weights: dict[float, np.ndarray] = {}

    def compute_step_sizes(self, point: Point) -> None:
        """Set each column's step size so that one step just fits a typical row that stores it, or its heaviest."""
        block = self._block
        curvature = compute_damped_curvature(point)

        def accumulate_range(start: int, stop: int) -> np.ndarray:
            out = np.zeros(2 * block.minor_size)
            accumulate_curvatures(block, start, stop, curvature, self._centres, out)
            return out

        sums = view_by_output(
            block,
            sum_partials(threads.map_ranges(compute_thread_bounds(block, 4 * block.minor_size), accumulate_range)),
            2,
        )
        (column_sums, column_squares), curvature_sum, curvature_squares = self._matrix.row_comm.allreduce_sums(
            sums, curvature.sum(), curvature @ curvature
        )
        peak_curvature = np.divide(column_squares, column_sums, out=np.zeros(block.minor_size), where=column_sums > 0)
        self._column_curvature = self._mean_row_length * column_sums / self._column_lengths + peak_curvature
        self._intercept_step = point.objective.is_centred / (
            self._mean_row_length * curvature_sum / self._matrix.row_count + curvature_squares / curvature_sum
        )

    def _compute_averaging_weights(self, epochs: float) -> np.ndarray:
        """Return 1 / the expected number of workers that access each column within `epochs`.

        Workers that do not access a column are thus excluded from its average.
        """
        if epochs not in self._averaging_weights:
            expected_worker_count = self._worker_count * (
                1 - (1 - 1 / self._worker_count) ** (self._column_lengths * min(epochs, 1))
            )
            self._averaging_weights[epochs] = 1 / np.maximum(expected_worker_count, 1)
        return self._averaging_weights[epochs]

    def _get_field_view(self, state: np.ndarray) -> np.ndarray:
        block = self._block
        return view_by_output(block, state, len(state) // block.minor_size)

    def _prepare_round(self, anchor: Point, learning_rate: float) -> None:
        objective = anchor.objective
        output_count = self._output_count
        loss = objective.loss
        penalty = objective.penalty
        row_arrays = (
            loss.y,
            loss.weight,
            anchor.margins.reshape(-1, output_count),
            anchor.derivatives.loss_derivative.reshape(-1, output_count),
        )
        threads.map_slices(pack_row_records, (*row_arrays, self._records), cost=output_count)

        ridge = penalty.ridge.reshape(-1, output_count)[:, 0]
        hessian_diagonal = self._column_curvature * self._column_lengths + ridge
        entry_step = np.divide(learning_rate, hessian_diagonal, out=np.zeros(len(ridge)), where=hessian_diagonal > 0)
        fields = self._get_field_view(self._column_states[0])
        fields[STEP] = entry_step * self._column_lengths
        fields[DECAY] = entry_step * ridge
        fields[CHANGE::2] = 0
        fields[DRIFT::2] = entry_step * anchor.gradient.reshape(-1, output_count).T
        self._l1_states = []
        if penalty.l1:
            self._l1_states = [
                _allocate_aligned((1 + 3 * output_count) * len(ridge)) for _ in range(self._thread_count)
            ]
            fields = self._get_field_view(self._l1_states[0])
            fields[THRESHOLD_STEP] = entry_step * penalty.lasso.reshape(-1, output_count)[:, 0]
            fields[THRESHOLD::3] = 0
            fields[UNTHRESHOLDED::3] = fields[ANCHOR::3] = anchor.w.reshape(-1, output_count).T

    def _get_averaged_fields(self, thread_index: int) -> list[np.ndarray]:
        if not self._l1_states:
            return [self._get_field_view(self._column_states[thread_index])[CHANGE::2]]
        fields = self._get_field_view(self._l1_states[thread_index])
        return [fields[UNTHRESHOLDED::3], fields[THRESHOLD::3]]

    def _sweep_and_average(
        self, anchor: Point, start_time: float, stop_time: float, intercept_change: np.ndarray, learning_rate: float
    ) -> None:
        """Sweep from `start_time` to `stop_time`, in epochs, and average over all workers.

        The state of thread 0 and `intercept_change` hold the average on entry and on exit.
        """
        initial_fields = np.array(self._get_averaged_fields(0))
        for arrays in (self._column_states, self._l1_states):
            for array in arrays[1:]:
                array[:] = arrays[0]
        block = self._block
        intercept_step = learning_rate * self._intercept_step
        loss = anchor.objective.loss.make_row_loss(anchor.objective.unpenalised.get_auxiliary(anchor.unpenalised))
        thread_intercepts = [
            _allocate_aligned(len(intercept_change) + _CACHE_LINE_BYTES)[: len(intercept_change)]
            for _ in range(self._thread_count)
        ]
        for thread_intercept in thread_intercepts:
            thread_intercept[:] = intercept_change
        for start, stop in pairwise([start_time, *range(math.floor(start_time) + 1, math.ceil(stop_time)), stop_time]):
            epoch = math.floor(start)
            if start == epoch:
                self._order = shuffle_in_runs(np.arange(len(self._order)), int(self._rng.integers(1 << 62)))
            rows = self._order[round((start - epoch) * len(self._order)) : round((stop - epoch) * len(self._order))]
            row_chunks = np.array_split(rows, self._thread_count)

            def sweep_chunk(thread_index: int, row_chunks: list[np.ndarray] = row_chunks) -> None:
                l1_state = self._l1_states[thread_index] if self._l1_states else None
                sweep_sgd_rows(
                    block,
                    row_chunks[thread_index],
                    loss,
                    self._records,
                    self._centres,
                    self._column_states[thread_index],
                    l1_state,
                    thread_intercepts[thread_index],
                    intercept_step,
                )

            threads.run_partitions(sweep_chunk, self._thread_count)
        changes = sum_partials(
            [
                np.subtract(self._get_averaged_fields(thread_index), initial_fields)
                for thread_index in range(self._thread_count)
            ]
        )
        changes, intercept_sum = self._matrix.row_comm.allreduce_sums(
            changes, np.sum(np.array(thread_intercepts) - intercept_change, axis=0)
        )
        intercept_change += intercept_sum / self._worker_count
        average = initial_fields + changes * self._compute_averaging_weights(round(stop_time - start_time, 9))
        for fields, values in zip(self._get_averaged_fields(0), average, strict=True):
            fields[:] = values
        if self._l1_states:
            self._get_field_view(self._column_states[0])[CHANGE::2] = (
                apply_soft_thresholds(*average) - self._get_field_view(self._l1_states[0])[ANCHOR::3]
            )

    def run_round(
        self, anchor: Point, learning_rate: float, averaging_times: list[float]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the changes of w and the unpenalised parameters, averaging at each of `averaging_times`."""
        unpenalised = anchor.objective.unpenalised
        intercept_change = np.zeros(self._output_count)
        change = np.zeros((self._output_count, self._block.minor_size))
        if change.size:
            self._prepare_round(anchor, learning_rate)
            for start_time, stop_time in pairwise([0, *averaging_times]):
                self._sweep_and_average(anchor, start_time, stop_time, intercept_change, learning_rate)
            change = self._get_field_view(self._column_states[0])[CHANGE::2]
        if self._centres is not None:
            intercept_change -= change @ self._centres
        return change.T.copy().reshape(anchor.w.shape), unpenalised.compute_shift_step(
            self._matrix.comm.broadcast_if_heterogeneous(intercept_change)
        )
