"""Kernels for coordinate descent on the quadratic model, one column at a time.

They maintain the accumulated change of each row's loss derivative, divided by `derivative_scale`. These changes and
the curvatures affect only the search direction, so float32 is sufficient.
"""

import numpy as np

from mpilin.jit.compile import kernel
from mpilin.jit.intrinsics import prefetch
from mpilin.linalg.products import compute_strided_dot
from mpilin.linalg.storage.blocks import Block
from mpilin.problem.penalty import EntryPenalty
from mpilin.solvers.proximal.working_set import MIN_CURVATURE

# at or below this, a margin change cannot be recovered from a derivative change
_NEGLIGIBLE_CURVATURE = np.float32(1e-30)

# Fields of a working set entry. The last two are curvature-weighted column moments, computed on first use.
GRADIENT, SCALE, SUM, CENTRED_SQUARES = range(4)


@kernel
def sweep_columns(
    block: Block,
    order: np.ndarray,
    columns: np.ndarray,
    entries: np.ndarray,
    penalty: EntryPenalty,
    w: np.ndarray,
    derivative_change: np.ndarray,
    curvature: np.ndarray,
    row_buffer: np.ndarray,
    out: np.ndarray,
    parameters: tuple[float, float, float, float],
) -> tuple[float, float]:
    """Update the entries `order` of `w` in place; return the maximum violation and the curvature along the update.

    The additional change of the loss derivatives is written to `out`. `row_buffer` is scratch space that interleaves
    each row's derivative change and curvature, so that one cache miss loads both. `parameters` is (derivative_scale,
    sigma, curvature_sum, centre): `curvature_sum` is the total curvature, or infinity without centring, and `centre` is
    the mean margin change so far.
    """
    derivative_scale, sigma, curvature_sum, centre = parameters
    for row in range(len(derivative_change)):
        row_buffer[block.get_slot(row, 0, 2)] = derivative_change[row]
        row_buffer[block.get_slot(row, 1, 2)] = curvature[row]
    shift = max_violation = 0.0
    for order_index in range(len(order)):
        prefetch_index = order[min(order_index + 4, len(order) - 1)]
        prefetch(entries, prefetch_index * entries.shape[1])
        prefetch(penalty.table, prefetch_index * penalty.table.shape[1])
        block.prefetch_span(columns[prefetch_index])
        block.prefetch_major(columns[order[min(order_index + 1, len(order) - 1)]])
        k = order[order_index]
        column = columns[k]
        start, stop = block.get_span(column)
        if entries[k, CENTRED_SQUARES] < 0:
            weighted_sum = weighted_squares = 0.0
            for entry_index in range(start, stop):
                row, value = block.get_entry(column, entry_index)
                weighted_sum += np.float64(value) * row_buffer[block.get_slot(row, 1, 2)]
                weighted_squares += np.float64(value) * value * row_buffer[block.get_slot(row, 1, 2)]
            entries[k, SUM] = weighted_sum
            entries[k, CENTRED_SQUARES] = max(
                weighted_squares - weighted_sum * weighted_sum / curvature_sum, 1e-9 * weighted_squares
            )
        gradient = entries[k, GRADIENT] + derivative_scale * compute_strided_dot(block, column, row_buffer, 2, False)
        gradient -= (centre + sigma * shift / curvature_sum) * entries[k, SUM]
        hessian_diagonal = sigma * entries[k, CENTRED_SQUARES] + MIN_CURVATURE * entries[k, SCALE] ** 2
        new_value = penalty.minimize_entry(k, w[k], gradient, hessian_diagonal)
        change = new_value - w[k]
        w[k] = new_value
        if change != 0:
            max_violation = max(
                max_violation, abs(change) * (hessian_diagonal + penalty.table[k, 1]) / entries[k, SCALE]
            )
            shift += change * entries[k, SUM]
            step = np.float32(sigma * change / derivative_scale)
            for entry_index in range(start, stop):
                row, value = block.get_entry(column, entry_index)
                row_buffer[block.get_slot(row, 0, 2)] += (
                    step * np.float32(value) * row_buffer[block.get_slot(row, 1, 2)]
                )
    squares = 0.0
    for row in range(len(derivative_change)):
        out[row] = (row_buffer[block.get_slot(row, 0, 2)] - derivative_change[row]) * np.float32(1 / sigma)
        squares += np.float64(out[row]) * (
            out[row] / curvature[row] if curvature[row] > _NEGLIGIBLE_CURVATURE else np.float32(0)
        )
    return max_violation, derivative_scale**2 * squares - shift**2 / curvature_sum


@kernel
def apply_derivative_change(
    derivative_change: np.ndarray,
    margins: np.ndarray,
    change: np.ndarray,
    curvature: np.ndarray,
    derivative_scale: float,
) -> np.ndarray:
    """Add `change` to `derivative_change`, and the margin step that it implies to `margins`, in place.

    Return the curvature-weighted sums of the step, the squared step and the squared new `margins`.
    """
    step_sum = step_squares = margin_squares = 0.0
    for row in range(len(derivative_change)):
        step = derivative_scale * (
            change[row] / curvature[row] if curvature[row] > _NEGLIGIBLE_CURVATURE else np.float32(0)
        )
        derivative_change[row] += change[row]
        margins[row] += step
        step_sum += curvature[row] * step
        step_squares += curvature[row] * step * step
        margin_squares += curvature[row] * margins[row] * margins[row]
    return np.array([step_sum, step_squares, margin_squares])
