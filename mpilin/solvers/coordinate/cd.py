"""Coordinate descent with soft-thresholded one-variable Newton steps and Armijo backtracking (CDN).

As in Zhuang, Juan, Yuan and Lin, "Naive Parallelization of Coordinate Descent Methods" (2018), threads share the loops
over a sufficiently long column, and an O(1) bound on the loss change is tested before a line search reads the column.
"""

from collections import Counter

import numpy as np

from mpilin.jit.compile import inline, kernel
from mpilin.jit.elementary import exp
from mpilin.jit.intrinsics import prefetch
from mpilin.linalg.storage.blocks import Block
from mpilin.parallel import threads
from mpilin.parallel.lockstep import (
    ThreadContext,
    allreduce_pair,
    compute_thread_range,
    run_in_lockstep,
    wait_at_barrier,
)
from mpilin.problem.penalty import EntryPenalty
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


@inline
def _compute_curvature_bound(coordinate: np.void, rows: RowState, curvature: float, step: float) -> float:
    """Return an H such that the loss changes by at most `gradient * step + H * step^2 / 2`.

    With a = growth rate * |step|, integrating exp twice gives the factor 2 (exp(a) - 1 - a) / a^2 <= (2 + exp(a)) / 3.
    """
    growth_bound = curvature * (2 + exp(compute_growth_rate(coordinate, rows) * abs(step))) / 3
    max_curvature = compute_max_curvature(coordinate, rows)
    return growth_bound if growth_bound < max_curvature else max_curvature


@kernel
def _run_sequential_sweep(
    block: Block,
    coordinates: np.ndarray,
    penalty: EntryPenalty,
    order: np.ndarray,
    rows: RowState,
    use_bound: bool,
    min_parallel_entries: int,
    thread_context: ThreadContext,
) -> tuple[int, int]:
    """Run one sweep on a thread, and return its counts of steps and line searches.

    All threads share a column with at least `min_parallel_entries` entries. Thread 0 processes shorter columns alone.
    """
    step_count = search_count = 0
    is_shared = False
    for order_index in range(len(order)):
        prefetch(coordinates, order[min(order_index + 8, len(order) - 1)])
        if thread_context.thread_index == 0:
            block.prefetch_major(coordinates[order[min(order_index + 2, len(order) - 1)]]["column"])
        coordinate = coordinates[order[order_index]]
        start, stop = block.get_span(coordinate["column"])
        was_shared = is_shared
        is_shared = thread_context.thread_count > 1 and int(stop - start) >= min_parallel_entries
        if is_shared or was_shared:
            wait_at_barrier(thread_context)
        if is_shared:
            start, stop = compute_thread_range(thread_context, start, stop)
        elif thread_context.thread_index > 0:
            continue
        segment = ColumnSegment(coordinate["column"], start, stop, coordinate["centre"])
        w = coordinate["w"]

        gradient, curvature = compute_coordinate_derivatives(block, segment, rows)
        if is_shared:
            gradient, curvature = allreduce_pair(thread_context, gradient, curvature)
        step = compute_newton_target(coordinate, penalty, w, gradient, curvature) - w
        if step == 0:
            continue
        step_count += 1
        initial_loss = 0.0
        has_searched = False
        for _ in range(MAX_HALVINGS):
            penalty_change = penalty.compute_change(coordinate["penalty_index"], w, step)
            max_loss_change = COORDINATE_ARMIJO_FACTOR * (gradient * step + penalty_change) - penalty_change
            if (
                use_bound
                and step * (gradient + _compute_curvature_bound(coordinate, rows, curvature, step) * step / 2)
                <= max_loss_change
            ):
                break
            if not has_searched:
                initial_loss = compute_trial_loss(block, segment, rows, 0.0)
                has_searched = True
                search_count += 1
            old_loss = initial_loss
            new_loss = compute_trial_loss(block, segment, rows, step)
            if is_shared:
                old_loss, new_loss = allreduce_pair(thread_context, old_loss, new_loss)
            if new_loss - old_loss <= max_loss_change + LOSS_ROUNDING_ERROR * old_loss:
                break
            step /= 2
        else:
            continue
        apply_step(block, segment, rows, step)
        if thread_context.thread_index == 0:
            coordinate["w"] = w + step
    return step_count, search_count


def sweep_sequentially(
    group: CoordinateGroup,
    order: np.ndarray,
    rows: RowState,
    use_bound: bool = True,
    min_parallel_entries: int = MIN_PARALLEL_ENTRIES,
) -> Counter[str]:
    """Update the coordinates in `order` one at a time, modifying `group` and `rows` in place.

    Return the counters "steps" and "searches". With `use_bound`, a step that the curvature bound shows to decrease the
    objective sufficiently skips the line search.
    """
    thread_count = threads.get_thread_count() > 1 and threads.choose_partition_count(
        group.lengths[group.lengths >= min_parallel_entries].sum(), threads.GRAIN_SIZE / 8
    )
    step_count, search_count = run_in_lockstep(
        lambda thread_context: _run_sequential_sweep(
            group.block, group.coordinates, group.penalty, order, rows, use_bound, min_parallel_entries, thread_context
        ),
        max(thread_count, 1),
    )[0]
    return Counter(steps=step_count, searches=search_count)


class CoordinateDescent(CoordinateSolver):
    """The `cd` solver: sequential coordinate updates, with long columns shared among threads."""

    specific_options = ("no_bound",)

    def sweep_group(self, group: CoordinateGroup, order: np.ndarray, rows: RowState) -> Counter[str]:
        """Sweep `group` one coordinate at a time, and return the counters of `sweep_sequentially`."""
        return sweep_sequentially(group, order, rows, use_bound=not self.options.no_bound)

    def collect_diagnostics(self) -> dict[str, float]:
        """Return "spared", the fraction of steps so far that needed no line search. Collective."""
        step_count, search_count = self.objective.matrix.vector_comm.allreduce_sums(
            self.counts["steps"], self.counts["searches"]
        )
        return {"spared": 1 - search_count / step_count if step_count else 0.0}
