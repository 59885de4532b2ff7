"""Multinomial logistic regression, with one margin per class."""

from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from mpilin.jit.compile import exact_inline, inline, inline_methods, kernel
from mpilin.jit.elementary import exp, log, log1p
from mpilin.parallel import threads
from mpilin.problem.loss import NO_PARAMETERS, ROW_COST, Loss, LossDerivatives, RowSelection

_CHUNK_ROWS = 128  # transposed together, so that loops run along rows and vectorise for any class count
_MAX_KERNEL_CLASSES = 32  # above this, BLAS computes the Hessian of one column faster
_MAX, _OTHER_SUM, _INVERSE_SUM = range(3)  # rows of the statistics of a chunk


@exact_inline
def _subtract_exactly(first: float, second: float) -> float:
    """Return `first - second`, which fast-math then cannot reassociate with the surrounding sum."""
    return first - second


@inline
def _exponentiate_chunk(margins: np.ndarray, start: int, count: int, terms: np.ndarray, statistics: np.ndarray) -> None:
    """Write exp(margin - row maximum) for `count` rows from `start` to `terms`, which is classes x `_CHUNK_ROWS`.

    The other terms are summed separately from the largest, which is 1, so that a very small loss stays accurate.
    """
    for k in range(margins.shape[1]):
        for row in range(np.uint64(count)):
            terms[k, row] = margins[np.uint64(start) + row, k]
    for row in range(count):
        statistics[_MAX, row] = -np.inf
        statistics[_OTHER_SUM, row] = 0.0
        statistics[_INVERSE_SUM, row] = -1.0  # at first, the number of ties with the largest term
    for k in range(margins.shape[1]):
        for row in range(count):
            statistics[_MAX, row] = max(statistics[_MAX, row], terms[k, row])
    for k in range(margins.shape[1]):
        for row in range(count):
            term = terms[k, row] = exp(terms[k, row] - statistics[_MAX, row])
            statistics[_OTHER_SUM, row] += 0.0 if term >= 1 else term
            statistics[_INVERSE_SUM, row] += 1.0 if term >= 1 else 0.0
    for row in range(count):
        statistics[_OTHER_SUM, row] += statistics[_INVERSE_SUM, row]
        statistics[_INVERSE_SUM, row] = 1 / (1 + statistics[_OTHER_SUM, row])


@kernel
def _normalize_rows(margins: np.ndarray, out: np.ndarray) -> None:
    terms = np.empty((margins.shape[1], _CHUNK_ROWS))
    statistics = np.empty((3, _CHUNK_ROWS))
    for start in range(0, len(margins), _CHUNK_ROWS):
        count = min(_CHUNK_ROWS, len(margins) - start)
        _exponentiate_chunk(margins, start, count, terms, statistics)
        for k in range(margins.shape[1]):
            for row in range(np.uint64(count)):
                out[np.uint64(start) + row, k] = terms[k, row] * statistics[_INVERSE_SUM, row]


def compute_softmax(margins: np.ndarray) -> np.ndarray:
    """Return the class probabilities for `margins`, both as rows x classes."""
    out = np.empty(margins.shape)
    threads.map_slices(_normalize_rows, (margins, out), cost=ROW_COST * margins.shape[1])
    return out


@kernel
def _evaluate_rows(
    y: np.ndarray,
    weight: np.ndarray,
    margins: np.ndarray,
    p: np.ndarray,
    loss_derivative: np.ndarray,
    curvature: np.ndarray,
) -> float:
    terms = np.empty((margins.shape[1], _CHUNK_ROWS))
    statistics = np.empty((3, _CHUNK_ROWS))
    total = 0.0
    for start in range(0, len(y), _CHUNK_ROWS):
        count = min(_CHUNK_ROWS, len(y) - start)
        _exponentiate_chunk(margins, start, count, terms, statistics)
        for offset in range(np.uint64(count)):
            other_sum = statistics[_OTHER_SUM, offset]
            log_sum = log1p(min(other_sum, 1.0)) if other_sum < 1 else log(1 + other_sum)
            total += weight[np.uint64(start) + offset] * log_sum
        for k in range(margins.shape[1]):
            for offset in range(np.uint64(count)):
                row = np.uint64(start) + offset
                probability = p[row, k] = terms[k, offset] * statistics[_INVERSE_SUM, offset]
                loss_derivative[row, k] = weight[row] * probability
                curvature[row, k] = weight[row] * probability * (1 - probability)
        for offset in range(np.uint64(count)):
            row = np.uint64(start) + offset
            label = np.uint64(y[row])
            # For the most probable class, this avoids the cancellation in 1 - p.
            error_probability = (
                statistics[_OTHER_SUM, offset] + _subtract_exactly(1.0, terms[label, offset])
            ) * statistics[_INVERSE_SUM, offset]
            loss_derivative[row, label] = -weight[row] * error_probability
            curvature[row, label] = weight[row] * p[row, label] * error_probability
            total += weight[row] * _subtract_exactly(statistics[_MAX, offset], margins[row, label])
    return total


@kernel
def _apply_hessian(y: np.ndarray, weight: np.ndarray, p: np.ndarray, change: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(p)):
        # Changes are taken relative to the true class, which avoids cancellation in a well-fitted row.
        true_class_change = change[row, y[row]]
        mean = 0.0
        for k in range(p.shape[1]):
            mean += p[row, k] * _subtract_exactly(change[row, k], true_class_change)
        for k in range(p.shape[1]):
            out[row, k] = weight[row] * p[row, k] * (_subtract_exactly(change[row, k], true_class_change) - mean)


@kernel
def _compute_column_hessian(weight: np.ndarray, p: np.ndarray, column: np.ndarray) -> np.ndarray:
    """Return the Hessian in one column's coefficients, such as the intercepts. BLAS is slow on so few of them."""
    class_count = p.shape[1]
    out = np.zeros((class_count, class_count))
    terms = np.zeros((class_count, _CHUNK_ROWS))
    scales = np.zeros(_CHUNK_ROWS)
    for start in range(0, len(p), _CHUNK_ROWS):
        count = np.uint64(min(_CHUNK_ROWS, len(p) - start))
        for row in range(count):
            scales[row] = weight[np.uint64(start) + row] * column[np.uint64(start) + row] ** 2
        for first in range(class_count):
            for row in range(count):
                terms[first, row] = p[np.uint64(start) + row, first]
            for second in range(first):
                total = 0.0
                for row in range(count):
                    total += scales[row] * terms[first, row] * terms[second, row]
                out[first, second] += total
    for first in range(class_count):
        for second in range(first):
            out[first, first] += out[first, second]
            out[second, second] += out[first, second]
            out[first, second] = out[second, first] = -out[first, second]
    return out


@kernel
def _sum_entropy(y: np.ndarray, weight: np.ndarray, loss_derivative: np.ndarray, scale: float) -> float:
    total = 0.0
    for row in range(len(y)):
        row_scale = scale / weight[row] if weight[row] > 0 else 0.0
        for k in range(loss_derivative.shape[1]):
            p = abs(row_scale * loss_derivative[row, k] + (k == y[row]))
            total -= weight[row] * p * log(p)
    return total


@inline_methods
class _SoftmaxRowLoss(NamedTuple):
    class_count: int

    def get_output_count(self) -> int:
        return self.class_count

    def compute_derivatives_inplace(self, label: float, margins: np.ndarray) -> None:
        max_margin = -np.inf
        total = 0.0
        for k in range(self.class_count):
            max_margin = max(max_margin, margins[k])
        for k in range(self.class_count):
            margins[k] = exp(margins[k] - max_margin)
            total += margins[k]
        for k in range(self.class_count):
            margins[k] = margins[k] / total - (k == label)


class Softmax(Loss):
    """The multinomial logistic loss: log(sum_k exp(z_k)) - z_y for each row, where y is its class index."""

    is_shift_invariant = True
    has_smooth_curvature = True

    def __init__(self, y: np.ndarray, weight: np.ndarray, class_totals: np.ndarray) -> None:
        self.y = y
        self.weight = weight
        self.output_count = len(class_totals)
        self.initial_intercept = np.log(np.maximum(class_totals / class_totals.max(), 1e-30))

    def compute_derivatives(self, margins: np.ndarray, auxiliary: np.ndarray) -> LossDerivatives:
        """Return the loss and its derivatives as rows x classes, with the probabilities p as `intermediates`."""
        p, loss_derivative, curvature = (np.empty(margins.shape) for _ in range(3))
        arrays = self.y, self.weight, margins, p, loss_derivative, curvature
        return LossDerivatives(
            sum(threads.map_slices(_evaluate_rows, arrays, cost=ROW_COST * self.output_count)),
            loss_derivative,
            curvature,
            intermediates=p,
        )

    def hessian_matvec(
        self, derivatives: LossDerivatives, margins: np.ndarray, auxiliary: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Multiply each row of `margins` by that row's Hessian, `weight * (diag(p) - outer(p, p))`."""
        out = np.empty(margins.shape)
        threads.map_slices(
            _apply_hessian, (self.y, self.weight, derivatives.intermediates, margins, out), cost=self.output_count
        )
        return out, NO_PARAMETERS

    def compute_hessian(self, derivatives: LossDerivatives, rows: RowSelection, design: np.ndarray) -> np.ndarray:
        """Return the Hessian over `rows` in the coefficients of `design`, with a column's classes adjacent."""
        column_count = design.shape[1]
        class_count = self.output_count
        p = derivatives.intermediates[rows]
        if column_count == 1 and class_count <= _MAX_KERNEL_CLASSES:
            return _compute_column_hessian(self.weight[rows], p, np.ascontiguousarray(design[:, 0]))
        sqrt_weight = np.sqrt(self.weight[rows])
        if column_count > class_count:
            # Each row of a class's Hessian sums to 0, so the blocks of distinct classes determine the others.
            out = np.zeros((column_count, class_count, column_count, class_count))
            sqrt_p = np.sqrt(p.T)
            for first, second in combinations(range(class_count), 2):
                scaled_design = (sqrt_weight * sqrt_p[first] * sqrt_p[second])[:, None] * design
                block = scaled_design.T @ scaled_design
                out[:, first, :, second] = out[:, second, :, first] = -block
                out[:, first, :, first] += block
                out[:, second, :, second] += block
            return out.reshape(column_count * class_count, -1)
        kronecker_rows = np.einsum("ij,ik->ijk", sqrt_weight[:, None] * design, p).reshape(
            len(p), column_count * class_count
        )
        out = -(kronecker_rows.T @ kronecker_rows)
        class_indices = np.arange(class_count)
        for column in range(column_count):
            diagonal_blocks = (design * design[:, column, None]).T @ derivatives.curvature[rows]
            out.reshape(column_count, class_count, column_count, class_count)[
                column, class_indices, :, class_indices
            ] = diagonal_blocks.T
        return out

    def make_row_loss(self, auxiliary: np.ndarray) -> Any:
        """Return the row loss for kernels, with one output per class."""
        return _SoftmaxRowLoss(self.output_count)

    def compute_dual_value(self, derivatives: LossDerivatives, scale: float) -> float:
        """Return the weighted entropy of the class distributions that `scale` times the derivatives imply."""
        arrays = self.y, self.weight, derivatives.loss_derivative
        return sum(threads.map_slices(_sum_entropy, arrays, float(scale), cost=ROW_COST * self.output_count))
