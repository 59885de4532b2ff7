"""Kernels for one coordinate update: loops over a column segment, and the one-variable Newton step.

Each rank sweeps as if `sigma` ranks made the same update: it minimises loss(z + sigma * change) / sigma plus the
penalty. By convexity, the ranks' updates can then be summed without damping, which keeps zeros exact.
"""

from typing import NamedTuple

import numpy as np

from mpilin.jit.compile import inline
from mpilin.linalg.storage.blocks import Block
from mpilin.problem.loss import PointwiseLoss
from mpilin.problem.penalty import EntryPenalty

COORDINATE_ARMIJO_FACTOR = 0.01  # fraction of the predicted decrease that a step must achieve
MAX_HALVINGS = 64
LOSS_ROUNDING_ERROR = 1e-15  # relative error of a sum of losses
MIN_PARALLEL_ENTRIES = 2048  # minimum work that justifies a thread barrier; see bench/cases/coordinate_descent.py

# One record per coordinate, for cache locality when coordinates are visited in random order.
COORDINATE_DTYPE = np.dtype(
    [
        ("column", np.int64),
        ("w", float),
        ("penalty_index", np.int64),  # index into the EntryPenalty
        ("centre", float),  # subtracted from the column; the unpenalised intercept absorbs the shift
        ("max_deviation", float),  # max |x - centre|
        ("centred_squares", float),  # sum of weight * (x - centre)^2
        ("target", float),  # value of w proposed by the last bundle update
    ]
)


class RowState(NamedTuple):
    """The per-row state of a single-margin loss; a sweep updates `margins`, `loss_derivative` and `curvature`."""

    pointwise_loss: PointwiseLoss
    curvature_growth: float  # the curvature grows by a factor of at most exp(curvature_growth * |margin change|)
    sigma: float
    y: np.ndarray
    weight: np.ndarray
    margins: np.ndarray
    loss_derivative: np.ndarray
    curvature: np.ndarray


class ColumnSegment(NamedTuple):
    """The range of a column's entries that one thread processes."""

    column: int
    start: int
    stop: int
    centre: float


@inline
def compute_coordinate_derivatives(block: Block, segment: ColumnSegment, rows: RowState) -> tuple[float, float]:
    """Return the gradient and the sigma-scaled curvature of the loss along the coordinate, over `segment`."""
    gradient = curvature = 0.0
    for entry_index in range(segment.start, segment.stop):
        row, value = block.get_entry(segment.column, entry_index)
        x = value - segment.centre
        gradient += rows.loss_derivative[row] * x
        curvature += rows.curvature[row] * x * x
    return gradient, rows.sigma * curvature


@inline
def compute_trial_loss(block: Block, segment: ColumnSegment, rows: RowState, step: float) -> float:
    """Return the weighted loss of the rows of `segment` after a step of `sigma * step`, divided by sigma."""
    total = 0.0
    shift = rows.sigma * step
    for entry_index in range(segment.start, segment.stop):
        row, value = block.get_entry(segment.column, entry_index)
        weight = rows.weight[row]
        loss = rows.pointwise_loss.compute_derivatives(
            rows.y[row], rows.margins[row] + shift * (value - segment.centre)
        )[0]
        total += weight * loss if weight > 0 else 0.0
    return total / rows.sigma


@inline
def apply_step(block: Block, segment: ColumnSegment, rows: RowState, step: float) -> None:
    """Update the margins, loss derivatives and curvatures in `rows` for a step of `sigma * step` on `segment`."""
    shift = rows.sigma * step
    for entry_index in range(segment.start, segment.stop):
        row, value = block.get_entry(segment.column, entry_index)
        weight = rows.weight[row]
        margin = rows.margins[row] + shift * (value - segment.centre)
        _, loss_derivative, curvature = rows.pointwise_loss.compute_derivatives(rows.y[row], margin)
        rows.margins[row] = margin
        rows.loss_derivative[row] = weight * loss_derivative if weight > 0 else 0.0
        rows.curvature[row] = weight * curvature if weight > 0 else 0.0


@inline
def compute_newton_target(
    coordinate: np.void, penalty: EntryPenalty, w: float, gradient: float, curvature: float
) -> float:
    """Return the value of the coordinate that minimises the penalty plus a quadratic model of the loss at `w`."""
    if coordinate["centred_squares"] == 0:
        return 0.0
    # The curvature floor keeps the step finite where the loss is constant or linear.
    min_curvature = 1e-12 * (
        abs(gradient) * coordinate["max_deviation"] if curvature > 0 else coordinate["centred_squares"]
    )
    curvature = max(curvature, min_curvature)
    return penalty.minimize_entry(coordinate["penalty_index"], w, gradient, curvature)


@inline
def compute_max_curvature(coordinate: np.void, rows: RowState) -> float:
    """Return a global upper bound on the sigma-scaled curvature along `coordinate`."""
    return rows.sigma * rows.pointwise_loss.max_curvature * coordinate["centred_squares"]


@inline
def compute_growth_rate(coordinate: np.void, rows: RowState) -> float:
    """Return r such that the curvature along `coordinate` grows by a factor of at most exp(r * |step|)."""
    return rows.curvature_growth * rows.sigma * coordinate["max_deviation"]
