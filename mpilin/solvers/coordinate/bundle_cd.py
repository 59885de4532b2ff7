"""Bundle coordinate descent (Bian et al. 2013): Newton steps on a bundle of features, then a joint line search.

Threads partition the bundle's columns to compute the steps, and then the rows to sum the steps and run the search.
"""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from mpilin.jit.compile import inline, inline_methods, kernel
from mpilin.linalg.storage.blocks import INDEX_DTYPE, Block
from mpilin.parallel import threads
from mpilin.parallel.lockstep import (
    ThreadContext,
    allreduce_pair,
    compute_thread_range,
    run_in_lockstep,
    wait_at_barrier,
)
from mpilin.problem.penalty import EntryPenalty
from mpilin.solvers.coordinate.cd import sweep_sequentially
from mpilin.solvers.coordinate.sweeper import CoordinateSolver
from mpilin.solvers.coordinate.update import (
    COORDINATE_ARMIJO_FACTOR,
    LOSS_ROUNDING_ERROR,
    MAX_HALVINGS,
    MIN_PARALLEL_ENTRIES,
    ColumnSegment,
    RowState,
    apply_step,
    compute_coordinate_derivatives,
    compute_growth_rate,
    compute_max_curvature,
    compute_newton_target,
    compute_trial_loss,
)
from mpilin.solvers.coordinate.working_set import CoordinateGroup

_MIN_BUNDLES_PER_SWEEP = 8  # unless --bundle-size is given


@inline_methods
class BundleAccumulator(NamedTuple):
    """The sum of the bundle's columns times their steps, readable as one sparse column.

    Each thread uses a separate range of the arrays.
    """

    touched_rows: np.ndarray  # indices of the rows with a contribution
    is_touched: np.ndarray  # indexed by row
    values: np.ndarray  # indexed by row

    def get_entry(self, major_index: int, entry_index: int) -> tuple[Any, Any]:
        """Return (row, value) at `entry_index`, like `Block.get_entry`; `major_index` is ignored."""
        return self.touched_rows[entry_index], self.values[self.touched_rows[entry_index]]


@inline
def _compute_safe_target(
    coordinate: np.void, penalty: EntryPenalty, rows: RowState, w: float, gradient: float, curvature: float
) -> float:
    """Return the new w after the longer of two steps that each need no line search if applied alone.

    One uses the global curvature bound. The other is the Newton step, truncated where the curvature could have grown by
    a factor of e.
    """
    growth_rate = compute_growth_rate(coordinate, rows)
    max_curvature = compute_max_curvature(coordinate, rows)
    target = compute_newton_target(coordinate, penalty, w, gradient, curvature)
    if not (math.isfinite(growth_rate) or math.isfinite(max_curvature)):
        return target
    if growth_rate * abs(target - w) > 1:
        target = w + np.sign(target - w) / growth_rate
    conservative_target = (
        compute_newton_target(coordinate, penalty, w, gradient, max_curvature) if math.isfinite(max_curvature) else w
    )
    return conservative_target if abs(conservative_target - w) >= abs(target - w) else target


@inline
def _accumulate_bundle(
    block: Block,
    coordinates: np.ndarray,
    bundle: np.ndarray,
    accumulator: BundleAccumulator,
    thread_context: ThreadContext,
) -> ColumnSegment:
    row_start, row_stop = compute_thread_range(thread_context, 0, block.minor_size)
    touched_stop = row_start
    for coordinate_index in bundle:
        coordinate = coordinates[coordinate_index]
        column = coordinate["column"]
        centre = coordinate["centre"]
        step = coordinate["target"] - coordinate["w"]
        if step == 0:
            continue
        start, stop = block.get_span(column)
        if thread_context.thread_count > 1:
            start = block.seek_index(column, row_start)
            stop = block.seek_index(column, row_stop)
        for entry_index in range(start, stop):
            row, value = block.get_entry(column, entry_index)
            accumulator.values[row] += step * (value - centre)
            if not accumulator.is_touched[row]:
                accumulator.is_touched[row] = True
                accumulator.touched_rows[touched_stop] = row
                touched_stop += np.uint64(1)
    return ColumnSegment(0, row_start, touched_stop, 0.0)


@kernel
def _run_bundle_sweep(
    block: Block,
    coordinates: np.ndarray,
    penalty: EntryPenalty,
    order: np.ndarray,
    rows: RowState,
    bundle_size: int,
    use_line_search: bool,
    accumulator: Any,
    thread_context: ThreadContext,
) -> tuple[int, float]:
    """Run one sweep; return the number of shortened bundles and the first-order decrease predicted for full steps."""
    halved_count = 0
    predicted_decrease = 0.0
    for bundle_start in range(0, len(order), bundle_size):
        bundle = order[bundle_start : bundle_start + bundle_size]
        thread_bundle = bundle[thread_context.thread_index :: thread_context.thread_count]
        linear_change = 0.0
        penalty_change = 0.0
        for coordinate_index in thread_bundle:
            coordinate = coordinates[coordinate_index]
            (start, stop) = block.get_span(coordinate["column"])
            w = coordinate["w"]
            gradient, curvature = compute_coordinate_derivatives(
                block, ColumnSegment(coordinate["column"], start, stop, coordinate["centre"]), rows
            )
            if use_line_search:
                coordinate["target"] = compute_newton_target(coordinate, penalty, w, gradient, curvature)
            else:
                coordinate["target"] = _compute_safe_target(coordinate, penalty, rows, w, gradient, curvature)
            linear_change += gradient * (coordinate["target"] - w)
            penalty_change += penalty.compute_change(coordinate["penalty_index"], w, coordinate["target"] - w)
        linear_change, penalty_change = allreduce_pair(thread_context, linear_change, penalty_change)
        predicted_decrease -= linear_change + penalty_change
        segment = _accumulate_bundle(block, coordinates, bundle, accumulator, thread_context)

        step_length = 1.0
        if use_line_search:
            initial_loss = allreduce_pair(thread_context, compute_trial_loss(accumulator, segment, rows, 0.0), 0.0)[0]
            for _ in range(MAX_HALVINGS):
                penalty_change = 0.0
                for coordinate_index in thread_bundle:
                    coordinate = coordinates[coordinate_index]
                    step = step_length * (coordinate["target"] - coordinate["w"])
                    penalty_change += penalty.compute_change(coordinate["penalty_index"], coordinate["w"], step)
                trial_loss, penalty_change = allreduce_pair(
                    thread_context, compute_trial_loss(accumulator, segment, rows, step_length), penalty_change
                )
                if (
                    trial_loss - initial_loss + penalty_change
                    <= COORDINATE_ARMIJO_FACTOR * (step_length * linear_change + penalty_change)
                    + LOSS_ROUNDING_ERROR * initial_loss
                ):
                    break
                step_length /= 2
            else:
                step_length = 0.0
            halved_count += step_length < 1
        apply_step(accumulator, segment, rows, step_length)
        for entry_index in range(segment.start, segment.stop):
            accumulator.is_touched[accumulator.touched_rows[entry_index]] = False
            accumulator.values[accumulator.touched_rows[entry_index]] = 0.0
        wait_at_barrier(thread_context)
        for coordinate_index in thread_bundle:
            coordinates[coordinate_index]["w"] += step_length * (
                coordinates[coordinate_index]["target"] - coordinates[coordinate_index]["w"]
            )
    return halved_count, predicted_decrease


def sweep_in_bundles(
    group: CoordinateGroup, order: np.ndarray, rows: RowState, bundle_size: int, use_line_search: bool
) -> Counter[str]:
    """Update the coordinates in `order`, `bundle_size` at a time, modifying `group` and `rows` in place.

    Return the counters "bundles", "halved" (bundles with a shortened step) and "predicted_decrease".
    """
    row_count = len(rows.y)
    bundle_size = min(bundle_size, len(order))
    accumulator = BundleAccumulator(
        np.empty(row_count, INDEX_DTYPE), np.zeros(row_count, np.bool_), np.zeros(row_count)
    )
    entry_count = group.lengths.sum()
    thread_count = min(
        threads.choose_partition_count(entry_count, threads.GRAIN_SIZE / 8),
        threads.choose_partition_count(entry_count * bundle_size / len(order), MIN_PARALLEL_ENTRIES / 2),
    )
    halved_count, predicted_decrease = run_in_lockstep(
        lambda thread_context: _run_bundle_sweep(
            group.block,
            group.coordinates,
            group.penalty,
            order,
            rows,
            bundle_size,
            use_line_search,
            accumulator,
            thread_context,
        ),
        thread_count,
    )[0]
    return Counter(bundles=-(-len(order) // bundle_size), halved=halved_count, predicted_decrease=predicted_decrease)  # type: ignore[call-overload]


def choose_bundle_size(column_lengths: np.ndarray) -> int:
    """Return a bundle size that gives each thread about `MIN_PARALLEL_ENTRIES` entries.

    The size is at least 2, and otherwise small enough for `_MIN_BUNDLES_PER_SWEEP` bundles.
    """
    target_size = threads.get_thread_count() * math.ceil(
        MIN_PARALLEL_ENTRIES * len(column_lengths) / max(column_lengths.sum(), 1)
    )
    return max(2, min(target_size, len(column_lengths) // _MIN_BUNDLES_PER_SWEEP))


class BundleCd(CoordinateSolver):
    """The `bundle-cd` solver: parallel coordinate steps with one line search per bundle."""

    specific_options = ("bundle_size",)

    def sweep_group(self, group: CoordinateGroup, order: np.ndarray, rows: RowState) -> Counter[str]:
        """Sweep `group` in bundles with a line search, and return the counters of `sweep_in_bundles`."""
        counts = sweep_in_bundles(
            group, order, rows, self.options.bundle_size or choose_bundle_size(group.lengths), use_line_search=True
        )
        # A shortened step never reaches 0 exactly, so coordinates whose target is 0 are updated sequentially.
        pending_zeros = np.flatnonzero((group.coordinates["target"] == 0) & (group.coordinates["w"] != 0))
        if len(pending_zeros):
            sweep_sequentially(group, pending_zeros, rows)
        return counts

    def collect_diagnostics(self) -> dict[str, float]:
        """Return "halved", the fraction of bundles so far whose step was shortened. Collective."""
        bundle_count, halved_count = self.objective.matrix.vector_comm.allreduce_sums(
            self.counts["bundles"], self.counts["halved"]
        )
        return {"halved": halved_count / max(bundle_count, 1)}
