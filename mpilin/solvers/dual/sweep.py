"""Compiled kernels of dual coordinate descent."""

from typing import Any, NamedTuple

import numpy as np

from mpilin.jit.compile import inline_methods, kernel
from mpilin.jit.intrinsics import prefetch
from mpilin.linalg.products import compute_major_dot
from mpilin.linalg.storage.blocks import CACHE_RESIDENT_SIZE, Block
from mpilin.problem.loss import PointwiseLoss

# Scales a row's Hessian diagonal. Over-relaxation saves epochs, and any factor above 1/2 still improves the dual.
_HESSIAN_DIAGONAL_SCALE = 0.7


class DualRows(NamedTuple):
    """The per-row arrays that a dual sweep reads and writes."""

    y: np.ndarray
    weight: np.ndarray
    offset: np.ndarray
    duals: np.ndarray  # weighted loss derivatives
    squared_norms: np.ndarray  # weighted by the inverse ridge scale; negative until computed
    margins: np.ndarray  # as of each row's last update


class DualSweepParameters(NamedTuple):
    """The scalars that are constant during one dual sweep."""

    scale: float  # sigma / l2, which converts a change of the duals to a change of w
    intercept: float
    intercept_step_size: float


@inline_methods
class NewtonDualUpdate(NamedTuple):
    """The dual coordinate update rule for a smooth loss."""

    pointwise_loss: PointwiseLoss
    trust_radius: float  # margin change within which the loss is treated as quadratic

    def solve_dual_coordinate(self, y: float, margin: float, loss_derivative: float, hessian_diagonal: float) -> float:
        """Return an approximate root s of `s = loss'(margin - hessian_diagonal * (s - loss_derivative))`.

        It uses Newton's method, safeguarded by bisection.
        """
        _, new_derivative, curvature = self.pointwise_loss.compute_derivatives(y, margin)
        residual = hessian_diagonal * (new_derivative - loss_derivative)
        change = 0.0
        low = min(-residual, 0.0)
        high = max(-residual, 0.0)
        for iteration in range(100):
            step = residual / (1 + hessian_diagonal * curvature)
            if abs(residual) <= 0.1 * abs(change) or abs(step) <= self.trust_radius:
                return new_derivative - curvature * step * (abs(step) <= self.trust_radius)
            change -= step
            if not low <= change <= high or (iteration > 4 and iteration % 2):
                change = (low + high) / 2
            _, new_derivative, curvature = self.pointwise_loss.compute_derivatives(y, margin + change)
            residual = change + hessian_diagonal * (new_derivative - loss_derivative)
            low, high = (low, change) if residual > 0 else (change, high)
            if high - low <= 1e-15 * (abs(margin) + abs(change)):
                return new_derivative
        return loss_derivative


@kernel
def sweep_dual_rows(
    block: Block,
    update_rule: Any,
    order: np.ndarray,
    rows: DualRows,
    w: np.ndarray,
    inverse_ridge_scale: np.ndarray | None,
    parameters: DualSweepParameters,
) -> float:
    """Update the dual of each row in `order`, and `w` with it, in place; return the sum of the dual changes."""
    total_change = 0.0
    scale = parameters.scale
    for order_index in range(len(order)):
        near_row = order[min(order_index + 2, len(order) - 1)]
        far_row = order[min(order_index + 8, len(order) - 1)]
        if len(w) > CACHE_RESIDENT_SIZE:
            prefetch_start, prefetch_stop = block.get_span(near_row)
            for entry_index in range(prefetch_start, prefetch_stop):
                prefetch(w, block.get_entry(near_row, entry_index)[0])
            near_row = order[min(order_index + 4, len(order) - 1)]
        block.prefetch_major(near_row)
        block.prefetch_span(far_row)
        for field_index in range(len(rows)):
            prefetch(rows[field_index], far_row)
        row = order[order_index]
        y = rows.y[row]
        weight = rows.weight[row]
        dual = rows.duals[row]
        start, stop = block.get_span(row)
        if rows.squared_norms[row] < 0:
            squared_norm = 0.0
            for entry_index in range(start, stop):
                index, value = block.get_entry(row, entry_index)
                squared_norm += np.float64(value) ** 2 * (
                    1.0 if inverse_ridge_scale is None else inverse_ridge_scale[index]
                )
            rows.squared_norms[row] = squared_norm
        shift = rows.offset[row] + parameters.intercept - parameters.intercept_step_size * total_change
        margin = rows.margins[row] = compute_major_dot(block, row, w) + shift
        hessian_diagonal = (
            _HESSIAN_DIAGONAL_SCALE * weight * (scale * rows.squared_norms[row] + parameters.intercept_step_size)
            + 1e-300
        )
        new_derivative = update_rule.solve_dual_coordinate(y, margin, dual / weight, hessian_diagonal)
        rows.duals[row] = weight * new_derivative
        change = weight * new_derivative - dual
        if change != 0:
            total_change += change
            for entry_index in range(start, stop):
                index, value = block.get_entry(row, entry_index)
                w[index] -= (
                    scale * change * value * (1.0 if inverse_ridge_scale is None else inverse_ridge_scale[index])
                )
    return total_change


@kernel
def mark_active_rows(
    y: np.ndarray,
    weight: np.ndarray,
    duals: np.ndarray,
    margins: np.ndarray,
    out: np.ndarray,
    pointwise_loss: PointwiseLoss,
    margin_radius: float,
) -> None:
    """Set `out` to whether each row of positive weight is active.

    A row is inactive if its dual equals the weighted loss derivative everywhere within `margin_radius` of its margin.
    """
    for row in range(len(y)):
        lower_derivative = pointwise_loss.compute_derivatives(y[row], margins[row] - margin_radius)[1]
        upper_derivative = pointwise_loss.compute_derivatives(y[row], margins[row] + margin_radius)[1]
        out[row] = (weight[row] > 0) & (
            (lower_derivative != upper_derivative) | (duals[row] != weight[row] * lower_derivative)
        )


@kernel
def merge_thread_copies(
    start: int, stop: int, copies: np.ndarray, w_factor: float, scale: float, w: np.ndarray
) -> None:
    """Set `w = w_factor * w + scale * copies.sum(axis=0)` on the indices from `start` to `stop`."""
    for index in range(np.uint64(start), np.uint64(stop)):
        w[index] = w_factor * w[index] + scale * copies[0, index]
    for copy_index in range(1, len(copies)):
        for index in range(np.uint64(start), np.uint64(stop)):
            w[index] += scale * copies[copy_index, index]
