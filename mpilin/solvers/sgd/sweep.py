"""Kernels for one worker's SVRG steps, relative to an anchor at which the full gradient is known.

With d_i the weighted loss derivative of row i, a step on that row updates the change of w_j for each stored entry j:

    change_j -= step_j * ((d_i - anchor d_i) * x_ij + (gradient_j + ridge_j * change_j) / count_j)

Here count_j rows store column j. The penalty and the anchor's gradient are thus applied in fractions, only when a
column is accessed, so a step costs O(non-zeros of the row). The l1 fractions accumulate in a threshold that is stored
separately from the unthresholded w_j. Workers average both, which preserves zeros.
"""

from typing import Any

import numpy as np

from mpilin.jit.compile import kernel
from mpilin.jit.intrinsics import prefetch
from mpilin.linalg.storage.blocks import Block
from mpilin.problem.penalties.elastic_net import apply_soft_threshold

# Field indices of a column in `column_state`. CHANGE and DRIFT repeat for each output.
STEP, DECAY, CHANGE, DRIFT = range(4)
# Field indices of a column in `l1_state`. All but THRESHOLD_STEP repeat for each output.
THRESHOLD_STEP, UNTHRESHOLDED, THRESHOLD, ANCHOR = range(4)
# Field indices of a row record. MARGIN and the weighted LOSS_DERIVATIVE repeat for each output.
LABEL, WEIGHT, MARGIN, LOSS_DERIVATIVE = range(4)

_PREFETCH_ROWS = 2


@kernel
def pack_row_records(
    y: np.ndarray, weight: np.ndarray, margins: np.ndarray, loss_derivatives: np.ndarray, out: np.ndarray
) -> None:
    """Interleave the per-row arrays in `out`, so that accessing a random row costs one cache miss."""
    for row in range(len(y)):
        out[row, LABEL] = y[row]
        out[row, WEIGHT] = weight[row]
        for k in range(margins.shape[1]):
            out[row, MARGIN + 2 * k] = margins[row, k]
            out[row, LOSS_DERIVATIVE + 2 * k] = loss_derivatives[row, k]


@kernel
def accumulate_curvatures(
    block: Block, row_start: int, row_stop: int, curvature: np.ndarray, centres: np.ndarray | None, out: np.ndarray
) -> None:
    """Add each column's sums of c and c^2 to `out`, where c = curvature * (x - centre)^2, over a range of rows."""
    for row in range(row_start, row_stop):
        start, stop = block.get_span(row)
        for entry_index in range(start, stop):
            index, raw_value = block.get_entry(row, entry_index)
            value = np.float64(raw_value) if centres is None else raw_value - centres[index]
            entry_curvature = curvature[row] * value * value
            out[block.get_slot(index, 0, 2)] += entry_curvature
            out[block.get_slot(index, 1, 2)] += entry_curvature * entry_curvature


@kernel
def sweep_sgd_rows(
    block: Block,
    order: np.ndarray,
    loss: Any,
    records: np.ndarray,
    centres: np.ndarray | None,
    column_state: np.ndarray,
    l1_state: np.ndarray | None,
    intercept_change: np.ndarray,
    intercept_step: float,
) -> None:
    """Take one SVRG step per row of `order`, updating `column_state`, `l1_state` and `intercept_change` in place."""
    output_count = loss.get_output_count()
    field_count = 2 + 2 * output_count
    l1_field_count = 1 + 3 * output_count
    loss_derivatives = np.empty(output_count)
    for order_index in range(len(order)):
        row = order[order_index]
        prefetch_row = order[min(order_index + _PREFETCH_ROWS, len(order) - 1)]
        block.prefetch_major(prefetch_row)
        block.prefetch_span(order[min(order_index + 3 * _PREFETCH_ROWS, len(order) - 1)])
        prefetch(records, prefetch_row * field_count)
        start, stop = block.get_span(row)

        # The margin change per unit loss derivative, and the margin's distance from its value at the anchor.
        margin_sensitivity = max_margin_change = 0.0
        for k in range(output_count):
            change = intercept_change[k]
            margin_sensitivity = intercept_step
            for entry_index in range(start, stop):
                index, raw_value = block.get_entry(row, entry_index)
                value = np.float64(raw_value) if centres is None else raw_value - centres[index]
                if l1_state is not None:
                    prefetch(l1_state, block.get_slot(index, UNTHRESHOLDED + 3 * k, l1_field_count))
                change += value * column_state[block.get_slot(index, CHANGE + 2 * k, field_count)]
                margin_sensitivity += value * value * column_state[block.get_slot(index, STEP, field_count)]
            loss_derivatives[k] = records[row, MARGIN + 2 * k] + change
            max_margin_change = max(max_margin_change, abs(change))

        loss.compute_derivatives_inplace(records[row, LABEL], loss_derivatives)
        weight = records[row, WEIGHT]
        max_derivative = 0.0
        for k in range(output_count):
            loss_derivatives[k] = (
                weight * loss_derivatives[k] - records[row, LOSS_DERIVATIVE + 2 * k] if weight > 0 else 0.0
            )
            max_derivative = max(max_derivative, abs(loss_derivatives[k]))
        # The step moves the margin towards the anchor's. Damping prevents overshoot, so that a row with a large weight
        # or norm cannot cause divergence.
        damping = (
            max_margin_change / (margin_sensitivity * max_derivative)
            if margin_sensitivity * max_derivative > max_margin_change
            else 1.0
        )

        for k in range(output_count):
            damped_derivative = damping * loss_derivatives[k]
            intercept_change[k] -= intercept_step * damped_derivative
            for entry_index in range(start, stop):
                index, raw_value = block.get_entry(row, entry_index)
                value = np.float64(raw_value) if centres is None else raw_value - centres[index]
                change_index = block.get_slot(index, CHANGE + 2 * k, field_count)
                update = (
                    column_state[block.get_slot(index, STEP, field_count)] * damped_derivative * value
                    + column_state[block.get_slot(index, DECAY, field_count)] * column_state[change_index]
                    + column_state[block.get_slot(index, DRIFT + 2 * k, field_count)]
                )
                if l1_state is None:
                    column_state[change_index] -= update
                else:
                    w_index = block.get_slot(index, UNTHRESHOLDED + 3 * k, l1_field_count)
                    threshold_index = block.get_slot(index, THRESHOLD + 3 * k, l1_field_count)
                    w = l1_state[w_index] - update
                    threshold = (
                        l1_state[threshold_index] + l1_state[block.get_slot(index, THRESHOLD_STEP, l1_field_count)]
                    )
                    l1_state[w_index] = w
                    l1_state[threshold_index] = threshold
                    column_state[change_index] = (
                        apply_soft_threshold(w, threshold)
                        - l1_state[block.get_slot(index, ANCHOR + 3 * k, l1_field_count)]
                    )
