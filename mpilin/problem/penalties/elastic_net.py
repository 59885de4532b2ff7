"""The elastic net penalty, with the lasso and ridge as special cases."""

from typing import Any, NamedTuple

import numpy as np

from mpilin.jit.compile import exact_inline, inline_methods, kernel
from mpilin.parallel import threads
from mpilin.problem.penalty import Penalty

# A duplicate or complement of an active column has a gradient equal to the lasso threshold, up to rounding error.
# That error is relative to the terms of the gradient, which may be far larger than the threshold.
_TIE_FACTOR = 1 + 1e-10


@exact_inline
def apply_soft_threshold(value: float, threshold: float) -> float:
    """Return sign(value) * max(|value| - threshold, 0) for scalars, for use in kernels."""
    return max(value - threshold, 0.0) + min(value + threshold, 0.0)


def apply_soft_thresholds(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return sign(values) * max(|values| - thresholds, 0), elementwise."""
    return values - np.clip(values, -thresholds, thresholds)


@exact_inline
def _compute_entry_change(lasso: float, ridge: float, w: float, step: float) -> float:
    abs_change = step * np.sign(w) if (w + step) * w > 0 else abs(w + step) - abs(w)
    return lasso * abs_change + ridge * step * (w + step / 2)


@inline_methods
class ElasticNetEntryPenalty(NamedTuple):
    """The elastic net on selected entries, for kernels: lasso |w| + ridge w^2 / 2 for each."""

    table: np.ndarray  # entries x 2: lasso weight, ridge weight

    def minimize_entry(self, entry_index: int, w: float, gradient: float, curvature: float) -> float:
        """Return the soft-thresholded coordinate minimiser. A zero `w` stays 0 within `_TIE_FACTOR` of a tie."""
        if w == 0 and abs(gradient) <= _TIE_FACTOR * self.table[entry_index, 0]:
            return 0.0
        return apply_soft_threshold(curvature * w - gradient, self.table[entry_index, 0]) / (
            curvature + self.table[entry_index, 1]
        )

    def compute_change(self, entry_index: int, w: float, step: float) -> float:
        """Return the entry's penalty at `w + step` minus that at `w`, without cancellation for a small `step`."""
        return _compute_entry_change(self.table[entry_index, 0], self.table[entry_index, 1], w, step)


@kernel
def _compute_value(w: np.ndarray, lasso_scale: np.ndarray, ridge_scale: np.ndarray, l1: float, l2: float) -> float:
    total = 0.0
    for index in range(len(w)):
        total += l1 * lasso_scale[index] * abs(w[index]) + l2 / 2 * ridge_scale[index] * w[index] * w[index]
    return total


@kernel
def _compute_change(
    w: np.ndarray, step: np.ndarray, lasso_scale: np.ndarray, ridge_scale: np.ndarray, l1: float, l2: float
) -> float:
    total = 0.0
    for index in range(len(w)):
        total += _compute_entry_change(l1 * lasso_scale[index], l2 * ridge_scale[index], w[index], step[index])
    return total


@kernel
def _compute_fenchel_gap(
    w: np.ndarray, gradient: np.ndarray, lasso_scale: np.ndarray, ridge_scale: np.ndarray, l1: float, l2: float
) -> float:
    total = 0.0
    for index in range(len(w)):
        threshold = l1 * lasso_scale[index]
        curvature = l2 * ridge_scale[index]
        excess = apply_soft_threshold(-gradient[index], threshold)
        clipped_gradient = min(max(gradient[index], -threshold), threshold)
        total += (curvature * w[index] - excess) ** 2 / (2 * curvature) + (
            threshold * abs(w[index]) + clipped_gradient * w[index]
        )
    return total


@kernel
def _compute_dual_norm(gradient: np.ndarray, lasso_scale: np.ndarray) -> float:
    max_ratio = 0.0
    for index in range(len(gradient)):
        if abs(gradient[index]) > max_ratio * lasso_scale[index]:
            max_ratio = abs(gradient[index]) / lasso_scale[index]
    return max_ratio


@kernel
def _compute_batch_terms(
    w: np.ndarray,
    gradient: np.ndarray,
    lasso_scale: np.ndarray,
    ridge_scale: np.ndarray,
    l1: np.ndarray,
    l2: np.ndarray,
) -> np.ndarray:
    out = np.full((3, len(w)), np.inf)
    for model in range(len(w)):
        out[0, model] = _compute_value(w[model], lasso_scale, ridge_scale, l1[model], l2[model])
        out[1, model] = _compute_dual_norm(gradient[model], lasso_scale)
        if l2[model]:
            out[2, model] = _compute_fenchel_gap(
                w[model], gradient[model], lasso_scale, ridge_scale, l1[model], l2[model]
            )
    return out


def list_batch_gap_terms(
    w: np.ndarray,
    gradient: np.ndarray,
    lasso_scale: np.ndarray,
    ridge_scale: np.ndarray,
    l1: np.ndarray,
    l2: np.ndarray,
) -> tuple[np.ndarray, list[tuple[Any, np.ndarray]]]:
    """Return the value and `list_gap_terms` of an `ElasticNet` for each row of `w`, with no Python per model."""
    w, gradient, l1, l2 = map(np.ascontiguousarray, (w, gradient, l1, l2))
    value, dual_norm, fenchel_gap = _compute_batch_terms(w, gradient, lasso_scale, ridge_scale, l1, l2)
    scale = np.divide(l1, dual_norm, out=np.ones(len(l1)), where=dual_norm > l1)
    return value, [(1.0, fenchel_gap), (scale, value + scale * np.einsum("mj,mj->m", w, gradient))]


class ElasticNet(Penalty):
    """The elastic net: P(w) = sum_j lasso_j |w_j| + ridge_j w_j^2 / 2."""

    def _flatten_with_scales(self, *arrays: np.ndarray) -> list[np.ndarray]:
        return [array.ravel() for array in (*arrays, self.lasso_scale, self.ridge_scale)]

    def compute_value(self, w: np.ndarray) -> float:
        """Return the sum of the lasso and ridge terms over this rank's entries of `w`."""
        return sum(threads.map_slices(_compute_value, self._flatten_with_scales(w), self.l1, self.l2))

    def compute_change(self, w: np.ndarray, step: np.ndarray) -> float:
        """Return P(w + step) - P(w), summed entry by entry to avoid cancellation."""
        return sum(threads.map_slices(_compute_change, self._flatten_with_scales(w, step), self.l1, self.l2))

    def prox(self, w: np.ndarray, gradient: np.ndarray, curvature: np.ndarray) -> np.ndarray:
        """Soft-threshold `curvature * w - gradient` and divide by `curvature + ridge`; 0 where that is 0."""
        hessian_diagonal = curvature + self.ridge
        numerator = apply_soft_thresholds(curvature * w - gradient, self.lasso)
        return np.divide(numerator, hessian_diagonal, out=np.zeros(w.shape), where=hessian_diagonal > 0)

    def compute_fenchel_gap(self, w: np.ndarray, loss_gradient: np.ndarray) -> float:
        """Return the Fenchel gap as a sum of nonnegative terms, one per entry. It requires l2 > 0."""
        return sum(
            threads.map_slices(_compute_fenchel_gap, self._flatten_with_scales(w, loss_gradient), self.l1, self.l2)
        )

    def compute_dual_norm(self, loss_gradient: np.ndarray) -> float:
        """Return the maximum of `|loss_gradient| / lasso_scale` over this rank's entries."""
        return max(threads.map_slices(_compute_dual_norm, self._flatten_with_scales(loss_gradient)[:2]))

    def project_subdifferential(self, w: np.ndarray, loss_gradient: np.ndarray) -> np.ndarray:
        """Return minus the penalty's gradient where `w` is nonzero, else `loss_gradient` clipped to +-`lasso`."""
        clipped_gradient = np.clip(loss_gradient, -self.lasso, self.lasso)
        return np.where(w == 0, clipped_gradient, -self.lasso * np.sign(w) - self.ridge * w)

    def clip_to_face(self, w: np.ndarray, new_w: np.ndarray) -> np.ndarray:
        """Return the feasible `new_w` that, with l1, is 0 wherever its sign would differ from that of `w`."""
        return self.project_feasible(np.where(new_w * w > 0, new_w, 0) if self.l1 else new_w)

    def make_entry_penalty(self, entry_indices: np.ndarray) -> ElasticNetEntryPenalty:
        """Return the table of lasso and ridge weights for `entry_indices` of the flattened w."""
        lasso_scale = self.lasso_scale.ravel()[entry_indices]
        ridge_scale = self.ridge_scale.ravel()[entry_indices]
        return ElasticNetEntryPenalty(np.column_stack([self.l1 * lasso_scale, self.l2 * ridge_scale]))
