"""Loss interfaces: `PointwiseLoss` for one row, and `Loss` for the weighted sum over a rank's rows."""

from abc import ABC, abstractmethod
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from mpilin.jit.compile import inline_methods, kernel
from mpilin.linalg import vectors
from mpilin.parallel import threads

RowSelection = slice | np.ndarray
NO_PARAMETERS = np.zeros(0)
ROW_COST = 3  # cost of evaluating the loss of one row, in memory accesses


class PointwiseLoss(Protocol):
    """The unweighted loss l(y, z) of one row with label y and margin z, for use in kernels.

    An implementation is a NamedTuple decorated with `inline_methods`, whose fields are its parameters. For two classes,
    y is -1 or +1.

    Attributes
    ----------
    max_curvature : float
        An upper bound on the second derivative in z, or infinity.
    curvature_growth : float, optional
        A constant M with |third derivative| <= M * second derivative. Read it with `get_curvature_growth`.
    """

    @property
    def max_curvature(self) -> float:
        """An upper bound on the second derivative in the margin, or infinity."""

    def compute_derivatives(self, y: float, z: float) -> tuple[float, float, float]:
        """Return l(y, z) and its first and second derivatives in the margin `z`."""

    def compute_conjugate(self, y: float, loss_derivative: float) -> float:
        """Return the convex conjugate: the supremum over z of `loss_derivative * z - l(y, z)`.

        Callers pass only a `loss_derivative` between 0 and a value that the derivative of the loss attains.
        """


def get_curvature_growth(pointwise_loss: PointwiseLoss) -> float:
    """Return the loss's `curvature_growth`, or infinity if it declares none."""
    return float(getattr(pointwise_loss, "curvature_growth", np.inf))


@dataclass
class LossDerivatives:
    """The weighted value and derivatives of a loss at given margins, over one rank's rows."""

    value: float
    loss_derivative: np.ndarray  # first derivative in each margin: rows, or rows x outputs
    curvature: np.ndarray  # second derivative in each margin (the Hessian's diagonal), in the same shape
    auxiliary_gradient: np.ndarray = field(default_factory=lambda: NO_PARAMETERS)
    intermediates: Any = None  # loss-specific values that its other methods reuse


class Loss(ABC):
    """A loss bound to one rank's labels and weights: usually L(z, a) = sum_i weight_i l(y_i, z_i, a).

    The margins z have shape (rows,), or (rows, output_count) with several outputs. The *auxiliary* parameters a belong
    to the loss itself, such as ordinal cutpoints. Results cover this rank's rows only, and no method is collective
    unless `couples_rows` is true.

    Attributes
    ----------
    y, weight : ndarray of shape (rows,)
        The labels and the row weights.
    output_count : int
        The number of margins per row.
    initial_auxiliary : ndarray of shape (auxiliary_count,)
        Starting values of the auxiliary parameters.
    initial_intercept : float or ndarray of shape (output_count,)
        The optimal intercept at w = 0, if it is known. It is at most 0.
    is_shift_invariant : bool
        Whether adding a constant to all margins of a row leaves the loss unchanged.
    couples_rows : bool
        Whether a row's derivative depends on other rows' margins. If so, `compute_derivatives` and `hessian_matvec` are
        collective. The latter then accepts several columns of margin changes, and replaces `compute_hessian`, since the
        Hessian is not a sum over rows.
    constant_shift : float
        This rank's part of a constant that the value includes only to keep the total loss nonnegative.
    has_smooth_curvature : bool
        Whether the third derivative is bounded by the second. `compute_dual_value` is then exact at the result of
        `shift_derivatives`, for any change of less than 1 in each margin.
    """

    y: np.ndarray
    weight: np.ndarray
    output_count = 1
    initial_auxiliary = NO_PARAMETERS
    initial_intercept: np.ndarray | float = 0.0
    is_shift_invariant = False
    couples_rows = False
    constant_shift = 0.0
    has_smooth_curvature = False

    @abstractmethod
    def compute_derivatives(self, margins: np.ndarray, auxiliary: np.ndarray) -> LossDerivatives:
        """Return the weighted value and derivatives at `margins` and the `auxiliary` parameters."""

    @abstractmethod
    def hessian_matvec(
        self, derivatives: LossDerivatives, margins: np.ndarray, auxiliary: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Multiply the Hessian by a change of the margins and auxiliary parameters.

        Parameters
        ----------
        derivatives : LossDerivatives
            The result of `compute_derivatives` at the point where the Hessian is taken.
        margins, auxiliary : ndarray
            The changes of the margins and of the auxiliary parameters.

        Returns
        -------
        derivative_change, auxiliary_change : ndarray
            The first-order changes of `derivatives.loss_derivative` and of `derivatives.auxiliary_gradient`.
        """

    @abstractmethod
    def compute_hessian(self, derivatives: LossDerivatives, rows: RowSelection, design: np.ndarray) -> np.ndarray:
        """Return the dense Hessian over `rows`, in the coefficients of `design` and the auxiliary parameters.

        Parameters
        ----------
        derivatives : LossDerivatives
            The result of `compute_derivatives`, over all local rows.
        rows : slice or ndarray
            The local rows to sum over.
        design : ndarray of shape (selected rows, columns)
            The dense feature values of `rows`.

        Returns
        -------
        ndarray
            A square matrix of size `columns * output_count + auxiliary_count`. The outputs of one column are adjacent,
            and the auxiliary parameters come last.
        """

    @abstractmethod
    def compute_dual_value(self, derivatives: LossDerivatives, scale: float) -> float:
        """Return minus the sum of the rows' convex conjugates at `scale * derivatives.loss_derivative`."""

    @abstractmethod
    def make_row_loss(self, auxiliary: np.ndarray) -> Any:
        """Return a NamedTuple with which kernels evaluate one row at a time, at fixed `auxiliary` parameters.

        It has `get_output_count()` and `compute_derivatives_inplace(label, margins)`, which overwrites the row's
        margins with the unweighted derivatives.
        """

    def shift_derivatives(
        self, derivatives: LossDerivatives, margins: np.ndarray, auxiliary: np.ndarray, out: np.ndarray
    ) -> LossDerivatives:
        """Return `derivatives` after the changes `margins` and `auxiliary`, to first order, as dual variables.

        Their `loss_derivative` is written to `out`.
        """
        change, auxiliary_change = self.hessian_matvec(derivatives, margins, auxiliary)
        np.add(derivatives.loss_derivative, change, out=out)
        auxiliary_gradient = derivatives.auxiliary_gradient + auxiliary_change
        return LossDerivatives(
            derivatives.value, out, derivatives.curvature, auxiliary_gradient, derivatives.intermediates
        )

    def select_rows(self, rows: RowSelection) -> Self:
        """Return a copy restricted to `rows`. Valid only if `y` and `weight` are the only per-row state."""
        subset = copy(self)
        subset.y = self.y[rows]
        subset.weight = self.weight[rows]
        return subset

    def compute_auxiliary_gradients(self, derivatives: LossDerivatives, rows: np.ndarray) -> np.ndarray:
        """Return the contribution of each of `rows` to `auxiliary_gradient`, as rows x auxiliary parameters."""
        return np.zeros((len(rows), 0))

    def to_cutpoints(self, auxiliary: np.ndarray) -> np.ndarray | None:
        """Return the cutpoints that `auxiliary` represents, or None if the loss has no cutpoints."""
        return None

    def from_cutpoints(self, cutpoints: np.ndarray | None) -> np.ndarray:
        """Return the auxiliary parameters for `cutpoints`: the inverse of `to_cutpoints`."""
        return NO_PARAMETERS


@kernel
def _evaluate_rows(
    y: np.ndarray,
    weight: np.ndarray,
    margins: np.ndarray,
    loss_derivative: np.ndarray,
    curvature: np.ndarray,
    pointwise_loss: PointwiseLoss,
) -> float:
    total = 0.0
    for row in range(len(y)):
        row_weight = weight[row]
        margin = margins[row]
        # A row of weight 0 is evaluated at margin 0, because its own margin might overflow.
        value, first_derivative, second_derivative = pointwise_loss.compute_derivatives(
            y[row], margin if row_weight > 0 else 0.0
        )
        total += row_weight * value
        loss_derivative[row] = row_weight * first_derivative
        curvature[row] = row_weight * second_derivative
    return total


@kernel
def _sum_conjugates(
    y: np.ndarray, weight: np.ndarray, loss_derivative: np.ndarray, scale: float, pointwise_loss: PointwiseLoss
) -> float:
    total = 0.0
    for row in range(len(y)):
        total += weight[row] * pointwise_loss.compute_conjugate(
            y[row], scale * loss_derivative[row] / max(weight[row], 1e-300)
        )
    return total


@inline_methods
class _PointwiseRowLoss(NamedTuple):
    pointwise_loss: PointwiseLoss

    def get_output_count(self) -> int:
        return 1

    def compute_derivatives_inplace(self, label: float, margins: np.ndarray) -> None:
        margins[0] = self.pointwise_loss.compute_derivatives(label, margins[0])[1]


class MarginLoss(Loss):
    """The weighted sum of a `PointwiseLoss` over the rows: sum_i weight_i l(y_i, z_i)."""

    def __init__(self, pointwise_loss: PointwiseLoss, y: np.ndarray, weight: np.ndarray) -> None:
        self.pointwise_loss = pointwise_loss
        self.has_smooth_curvature = get_curvature_growth(pointwise_loss) <= 1
        self.y = y
        self.weight = weight

    def compute_derivatives(self, margins: np.ndarray, auxiliary: np.ndarray = NO_PARAMETERS) -> LossDerivatives:
        """Evaluate the pointwise loss and its two derivatives at each of `margins`. `auxiliary` is unused."""
        loss_derivative = np.empty(len(margins))
        curvature = np.empty(len(margins))
        arrays = self.y, self.weight, margins, loss_derivative, curvature
        return LossDerivatives(
            sum(threads.map_slices(_evaluate_rows, arrays, self.pointwise_loss, cost=ROW_COST)),
            loss_derivative,
            curvature,
        )

    def hessian_matvec(
        self, derivatives: LossDerivatives, margins: np.ndarray, auxiliary: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `derivatives.curvature * margins`, since the Hessian is diagonal, and no auxiliary change."""
        return vectors.scale_rows(derivatives.curvature, margins), NO_PARAMETERS

    def compute_hessian(self, derivatives: LossDerivatives, rows: RowSelection, design: np.ndarray) -> np.ndarray:
        """Return `design.T @ diag(derivatives.curvature[rows]) @ design`."""
        return design.T @ (derivatives.curvature[rows, None] * design)

    def make_row_loss(self, auxiliary: np.ndarray) -> Any:
        """Return the pointwise loss, wrapped as a row loss with one output."""
        return _PointwiseRowLoss(self.pointwise_loss)

    def compute_dual_value(self, derivatives: LossDerivatives, scale: float) -> float:
        """Return minus the weighted sum of the pointwise conjugates at `scale` times the unweighted derivatives."""
        arrays = self.y, self.weight, derivatives.loss_derivative
        return -sum(threads.map_slices(_sum_conjugates, arrays, float(scale), self.pointwise_loss, cost=ROW_COST))
