"""Ordinal regression with proportional odds: P(y <= k) = sigmoid(cutpoint_k - z)."""

from typing import Any, NamedTuple

import numpy as np

from mpilin.jit.compile import inline_methods, kernel
from mpilin.parallel import threads
from mpilin.problem.family import Family, JointLossSpec, Likelihood
from mpilin.problem.loss import ROW_COST, Loss, LossDerivatives, RowSelection
from mpilin.problem.losses.logistic import compute_negative_entropy, compute_softplus


@kernel
def _evaluate_softplus(
    weight: np.ndarray, arguments: np.ndarray, first_derivatives: np.ndarray, second_derivatives: np.ndarray
) -> float:
    total = 0.0
    for row in range(len(weight)):
        value, derivative, curvature = compute_softplus(arguments[row])
        total += weight[row] * value
        first_derivatives[row] = weight[row] * derivative
        second_derivatives[row] = weight[row] * curvature
    return total


@kernel
def _evaluate_rows(
    y: np.ndarray,
    weight: np.ndarray,
    margins: np.ndarray,
    loss_derivative: np.ndarray,
    curvature: np.ndarray,
    upper_derivative: np.ndarray,
    upper_curvature: np.ndarray,
    edges: np.ndarray,
) -> tuple[float, np.ndarray]:
    arguments = np.empty(len(y))
    for row in range(len(y)):
        arguments[row] = margins[row] - edges[y[row] + 1]
    total = _evaluate_softplus(weight, arguments, upper_derivative, upper_curvature)
    for row in range(len(y)):
        arguments[row] = edges[y[row]] - margins[row]
    total += _evaluate_softplus(weight, arguments, loss_derivative, curvature)
    gradient = np.zeros(len(edges))
    for row in range(len(y)):
        gradient[y[row]] += loss_derivative[row]
        gradient[y[row] + 1] -= upper_derivative[row]
        loss_derivative[row] = upper_derivative[row] - loss_derivative[row]
        curvature[row] += upper_curvature[row]
    return total, gradient


@kernel
def _apply_hessian(
    y: np.ndarray,
    curvature: np.ndarray,
    upper_curvature: np.ndarray,
    change: np.ndarray,
    out: np.ndarray,
    edges: np.ndarray,
) -> np.ndarray:
    auxiliary_change = np.zeros(len(edges))
    for row in range(len(y)):
        upper_change = upper_curvature[row] * (change[row] - edges[y[row] + 1])
        lower_change = (curvature[row] - upper_curvature[row]) * (change[row] - edges[y[row]])
        out[row] = upper_change + lower_change
        auxiliary_change[y[row] + 1] -= upper_change
        auxiliary_change[y[row]] -= lower_change
    return auxiliary_change


@kernel
def _add_cross_curvature(
    y: np.ndarray, curvature: np.ndarray, upper_curvature: np.ndarray, design: np.ndarray, out: np.ndarray
) -> None:
    """Add the mixed second derivative in cutpoint k and the coefficient of `design` column j to `out[k, j]`.

    `out[k, -1]` receives the second derivative in cutpoint k. Cutpoints are padded as by `_pad_cutpoints`.
    """
    for row in range(len(y)):
        lower_curvature = curvature[row] - upper_curvature[row]
        out[y[row] + 1, -1] += upper_curvature[row]
        out[y[row], -1] += lower_curvature
        for column in range(design.shape[1]):
            out[y[row] + 1, column] -= upper_curvature[row] * design[row, column]
            out[y[row], column] -= lower_curvature * design[row, column]


@kernel
def _sum_entropy(weight: np.ndarray, loss_derivative: np.ndarray, upper_derivative: np.ndarray, scale: float) -> float:
    total = 0.0
    for row in range(len(weight)):
        row_scale = scale / weight[row] if weight[row] > 0 else 0.0
        entropy_terms = compute_negative_entropy(row_scale * upper_derivative[row]) + compute_negative_entropy(
            row_scale * (upper_derivative[row] - loss_derivative[row])
        )
        total -= weight[row] * entropy_terms
    return total


@inline_methods
class _OrdinalRowLoss(NamedTuple):
    edges: np.ndarray

    def get_output_count(self) -> int:
        return 1

    def compute_derivatives_inplace(self, label: float, margins: np.ndarray) -> None:
        lower_edge = self.edges[int(label)]
        upper_edge = self.edges[int(label) + 1]
        margins[0] = compute_softplus(margins[0] - upper_edge)[1] - compute_softplus(lower_edge - margins[0])[1]


class Ordinal(Loss):
    """The proportional odds loss: softplus(z - a) + softplus(b - z) - log(1 - exp(b - a)) for each row.

    a > b are the cutpoints above and below the row's class. The last term depends on the class only, and is infinite
    where cutpoints coincide, which keeps them ordered. The auxiliary parameters are the cutpoints between the classes
    that have positive weight.
    """

    has_smooth_curvature = True

    def __init__(self, y: np.ndarray, weight: np.ndarray, class_totals: np.ndarray) -> None:
        is_present = class_totals > 0
        self._upper_edge_indices = np.cumsum(is_present)
        self.y = np.maximum(self._upper_edge_indices - 1, 0)[y]
        self.weight = weight
        weight_below = np.cumsum(class_totals[is_present])
        weight_above = np.cumsum(class_totals[is_present][::-1])[::-1]
        self.initial_auxiliary = np.log(weight_below[:-1] / weight_above[1:])
        self._inner_edges = 1 + np.arange(len(self.initial_auxiliary))
        self._inner_weight = np.bincount(self.y, weight, is_present.sum())[1:-1]

    def to_cutpoints(self, auxiliary: np.ndarray) -> np.ndarray:
        """Return the cutpoints between all classes. A class of weight 0 gets an empty interval."""
        return _pad_cutpoints(auxiliary, np.inf)[self._upper_edge_indices[:-1]]

    def from_cutpoints(self, cutpoints: np.ndarray | None) -> np.ndarray:
        """Return the `cutpoints` between the classes of positive weight, or the initial values if it is None."""
        return (
            self.initial_auxiliary
            if cutpoints is None
            else cutpoints[np.searchsorted(self._upper_edge_indices, self._inner_edges)]
        )

    def compute_derivatives(self, margins: np.ndarray, auxiliary: np.ndarray) -> LossDerivatives:
        """Return the loss and its derivatives. The value is infinite unless `auxiliary` is strictly increasing."""
        loss_derivative, curvature, upper_derivative, upper_curvature = (np.empty(len(margins)) for _ in range(4))
        arrays = self.y, self.weight, margins, loss_derivative, curvature, upper_derivative, upper_curvature
        partials = threads.map_slices(_evaluate_rows, arrays, _pad_cutpoints(auxiliary, np.inf), cost=2 * ROW_COST)
        widths = np.diff(auxiliary)
        if not (widths > 0).all():
            return LossDerivatives(np.inf, loss_derivative, curvature, np.zeros(len(auxiliary)))
        odds = np.exp(-widths) / -np.expm1(-widths)
        value = sum(total for total, _ in partials) + float(self._inner_weight @ np.log1p(odds))
        gradient = sum(edges[1:-1] for _, edges in partials) - self._to_cutpoint_gradient(self._inner_weight * odds)
        return LossDerivatives(value, loss_derivative, curvature, gradient, (upper_derivative, upper_curvature, odds))

    def compute_auxiliary_gradients(self, derivatives: LossDerivatives, rows: np.ndarray) -> np.ndarray:
        """Return the gradient of the loss of each of `rows` in the cutpoints, as rows x cutpoints."""
        y = self.y[rows]
        upper_derivative = derivatives.intermediates[0][rows]
        odds = np.pad(derivatives.intermediates[2], 1)
        width_gradient = self.weight[rows] * odds[y]
        row_indices = np.arange(len(rows))
        edge_gradients = np.zeros((len(rows), len(self.initial_auxiliary) + 2))
        edge_gradients[row_indices, y] = upper_derivative - derivatives.loss_derivative[rows] + width_gradient
        edge_gradients[row_indices, y + 1] = -upper_derivative - width_gradient
        return edge_gradients[:, 1:-1]

    def _to_cutpoint_gradient(self, width_gradient: np.ndarray) -> np.ndarray:
        """Convert a gradient in the inner classes' interval widths to a gradient in the cutpoints."""
        return -np.diff(width_gradient, axis=0, prepend=0, append=0)[: len(self.initial_auxiliary)]

    def _apply_width_hessian(
        self, derivatives: LossDerivatives, inner_weight: np.ndarray, auxiliary: np.ndarray
    ) -> np.ndarray:
        odds = derivatives.intermediates[2]
        return self._to_cutpoint_gradient((np.diff(auxiliary, axis=0).T * (inner_weight * odds * (1 + odds))).T)

    def hessian_matvec(
        self, derivatives: LossDerivatives, margins: np.ndarray, auxiliary: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Multiply the joint Hessian by the margin changes `margins` and the cutpoint changes `auxiliary`."""
        out = np.empty(len(margins))
        arrays = self.y, derivatives.curvature, derivatives.intermediates[1], margins, out
        auxiliary_change = np.sum(
            threads.map_slices(_apply_hessian, arrays, _pad_cutpoints(auxiliary, 0), cost=ROW_COST), axis=0
        )
        return out, auxiliary_change[1:-1] + self._apply_width_hessian(derivatives, self._inner_weight, auxiliary)

    def shift_derivatives(
        self, derivatives: LossDerivatives, margins: np.ndarray, auxiliary: np.ndarray, out: np.ndarray
    ) -> LossDerivatives:
        """Also shift the derivatives of the upper softplus term and of the width term, which the dual value reads."""
        shifted = super().shift_derivatives(derivatives, margins, auxiliary, out)
        upper_derivative, upper_curvature, odds = derivatives.intermediates
        upper_change = upper_curvature * (margins - _pad_cutpoints(auxiliary, 0)[1:][self.y])
        shifted.intermediates = (
            upper_derivative + upper_change,
            upper_curvature,
            odds * (1 - (1 + odds) * np.diff(auxiliary)),
        )
        return shifted

    def compute_hessian(self, derivatives: LossDerivatives, rows: RowSelection, design: np.ndarray) -> np.ndarray:
        """Return the Hessian over `rows` in the coefficients of `design`, followed by the cutpoints."""
        y = self.y[rows]
        curvature = derivatives.curvature[rows]
        coupling = np.zeros((len(self.initial_auxiliary) + 2, design.shape[1] + 1))
        _add_cross_curvature(y, curvature, derivatives.intermediates[1][rows], np.ascontiguousarray(design), coupling)
        inner_weight = np.bincount(y, self.weight[rows], len(self.initial_auxiliary) + 1)[1:-1]
        auxiliary_block = np.diag(coupling[1:-1, -1]) + self._apply_width_hessian(
            derivatives, inner_weight, np.eye(len(self.initial_auxiliary))
        )
        cross_block = coupling[1:-1, :-1]
        return np.block([[design.T @ (curvature[:, None] * design), cross_block.T], [cross_block, auxiliary_block]])

    def make_row_loss(self, auxiliary: np.ndarray) -> Any:
        """Return the row loss for kernels, with the cutpoints fixed at `auxiliary`."""
        return _OrdinalRowLoss(_pad_cutpoints(auxiliary, np.inf))

    def compute_dual_value(self, derivatives: LossDerivatives, scale: float) -> float:
        """Return minus the conjugates of the two softplus terms and the width term, with derivatives times `scale`."""
        upper_derivative, _, odds = derivatives.intermediates
        odds = np.maximum(scale * odds, np.finfo(float).tiny)
        width_term = self._inner_weight @ ((1 + odds) * np.log1p(odds) - odds * np.log(odds))
        arrays = self.weight, derivatives.loss_derivative, upper_derivative
        return sum(threads.map_slices(_sum_entropy, arrays, float(scale), cost=2 * ROW_COST)) + width_term


def _pad_cutpoints(cutpoints: np.ndarray, outer_edge: float) -> np.ndarray:
    return np.concatenate([[-outer_edge], cutpoints, [outer_edge]])


def _compute_probabilities(margins: np.ndarray, cutpoints: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        cumulative_probabilities = 1 / (1 + np.exp(margins - _pad_cutpoints(cutpoints, np.inf)[:, None]))
    return np.diff(cumulative_probabilities, axis=0).T


FAMILY = Family(
    None,
    is_classifier=True,
    joint_loss=JointLossSpec(Ordinal, min_class_count=2, has_margin_per_class=False),
    is_ordinal=True,
    compute_probabilities=_compute_probabilities,
    link="logit",
    has_asymptote=True,
    likelihood=Likelihood(),
)
