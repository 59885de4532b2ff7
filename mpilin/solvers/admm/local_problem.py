"""The per-rank subproblem of consensus ADMM: the loss on the local rows plus a proximal term on every parameter.

For a proximal target v, that term is a ridge penalty on w - v with X v added to the offset, so any solver can minimise
the sum. It also covers the unpenalised parameters: their columns are appended to a copy of X, whose fully stored
columns are centred.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from mpilin.errors import InputError
from mpilin.linalg import vectors
from mpilin.linalg.columns import shift_columns
from mpilin.linalg.matrix import Matrix
from mpilin.linalg.reshape import append_columns
from mpilin.options.training import Options
from mpilin.problem.duality import DualPoint
from mpilin.problem.loss import Loss, LossDerivatives, MarginLoss, RowSelection
from mpilin.problem.objective import Objective, Point
from mpilin.problem.penalties.elastic_net import ElasticNet
from mpilin.problem.unpenalised import UnpenalisedParameters
from mpilin.solvers.fallback_chain import FallbackChain
from mpilin.solvers.line_search import RELATIVE_NOISE
from mpilin.solvers.local import compute_full_column_means

_GAP_REDUCTION_FACTOR = 1e-2  # a local solve ends when its duality gap is this fraction of the initial gap
_MAX_INNER_STEPS = 50


def _build_local_solver(objective: Objective, options: Options) -> FallbackChain:
    is_smooth = objective.family.is_smooth
    solver_name = options.local_solver
    support_by_solver = {
        "newton": True,
        "cd": is_smooth,
        "dual-cd": isinstance(objective.loss, MarginLoss),
        "sgd": True,
    }
    if solver_name == "auto":
        solver_name = "newton" if is_smooth else "dual-cd"
    if not support_by_solver[solver_name]:
        model_description = f"{options.model}, several classes" if objective.loss.output_count > 1 else options.model
        supported_solvers = ", ".join(
            candidate for candidate, is_supported in support_by_solver.items() if is_supported
        )
        raise InputError(
            f"--local-solver {solver_name} does not support {model_description}; those that do: {supported_solvers}"
        )
    solver_name = "multipliers" if solver_name == "newton" and not is_smooth else solver_name
    return FallbackChain(solver_name, replace(options, solver=solver_name), None, is_automatic=False)


class _ProximalLoss(Loss):
    """A wrapper that adds a proximal term on a loss's auxiliary parameters, such as cutpoints."""

    def __init__(self, loss: Loss, target: np.ndarray, weights: np.ndarray) -> None:
        self._loss = loss
        self._target = target
        self._weights = weights
        self.y = loss.y
        self.weight = loss.weight
        self.output_count = loss.output_count
        self.initial_auxiliary = loss.initial_auxiliary
        self.is_shift_invariant = loss.is_shift_invariant

    def make_row_loss(self, auxiliary: np.ndarray) -> Any:
        return self._loss.make_row_loss(auxiliary)

    def compute_derivatives(self, margins: np.ndarray, auxiliary: np.ndarray) -> LossDerivatives:
        derivatives = self._loss.compute_derivatives(margins, auxiliary)
        proximal_gradient = self._weights * (auxiliary - self._target)
        value = derivatives.value + proximal_gradient @ (auxiliary - self._target) / 2
        return replace(derivatives, value=value, auxiliary_gradient=derivatives.auxiliary_gradient + proximal_gradient)

    def hessian_matvec(
        self, derivatives: LossDerivatives, margins: np.ndarray, auxiliary: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        derivative_change, auxiliary_change = self._loss.hessian_matvec(derivatives, margins, auxiliary)
        return derivative_change, auxiliary_change + self._weights * auxiliary

    def compute_hessian(self, derivatives: LossDerivatives, rows: RowSelection, design: np.ndarray) -> np.ndarray:
        hessian = self._loss.compute_hessian(derivatives, rows, design)
        auxiliary_indices = np.arange(len(hessian) - len(self._weights), len(hessian))
        # Each chunk of rows adds its fraction of the proximal term.
        hessian[auxiliary_indices, auxiliary_indices] += self._weights * (len(design) / len(self.y))
        return hessian

    def compute_dual_value(self, derivatives: LossDerivatives, scale: float) -> float:
        raise TypeError("compute_dual_value requires an l1 penalty, which the ADMM local problem never has")


class LocalProblem:
    """One rank's ADMM subproblem and its current solution.

    `parameters` is a flat vector: w, followed by the unpenalised parameters for the centred columns.
    """

    def __init__(self, point: Point, options: Options) -> None:
        """Build the local matrix and solver. Collective, unlike the other methods."""
        self._global_objective = objective = point.objective
        self._solver_chain = _build_local_solver(objective, options)
        self._centres = compute_full_column_means(objective)
        block = objective.matrix.get_row_major_block()
        design = objective.unpenalised.design
        if design.shape[1] or self._centres is not None:
            block = append_columns(block, design)
        if self._centres is not None:
            block = shift_columns(block, np.append(self._centres, np.zeros(design.shape[1])), inplace=True)
        self._matrix = Matrix.from_local_block(block, is_column_major=options.local_solver == "cd")
        self._shape = (self._matrix.feature_count, *point.w.shape[1:])
        self._size = int(np.prod(self._shape))
        self._has_zero_weight = not objective.loss.weight.any()

    def _compute_centring_shift(self, w: np.ndarray) -> np.ndarray:
        """Return the amount that centring the columns adds to the unpenalised parameters at `w`."""
        return self._global_objective.unpenalised.compute_shift_step(
            np.zeros(w.shape[1:]) if self._centres is None else self._centres @ w
        )

    def pack_parameters(self, point: Point) -> np.ndarray:
        """Return the flat parameter vector of `point`, for the centred columns."""
        return np.concatenate([point.w.ravel(), point.unpenalised + self._compute_centring_shift(point.w)])

    def unpack_parameters(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (w, unpenalised parameters) for the uncentred columns, inverting `pack_parameters`."""
        w = parameters[: self._global_objective.penalty.ridge_scale.size].reshape(
            self._global_objective.penalty.ridge_scale.shape
        )
        return w, parameters[w.size :] - self._compute_centring_shift(w)

    def compute_hessian_diagonal(self, curvature: np.ndarray) -> np.ndarray:
        """Return the local Hessian diagonal for the per-row `curvature`, ordered like `parameters`."""
        loss = self._global_objective.loss
        column_diagonal = np.repeat(self._matrix.compute_moments(curvature, curvature)[2], loss.output_count)
        return np.append(
            column_diagonal, np.full(len(loss.initial_auxiliary), curvature.sum() / max(len(loss.initial_auxiliary), 1))
        )

    def compute_gradient(self, derivatives: LossDerivatives) -> np.ndarray:
        """Return the local loss gradient for `derivatives`, ordered like `parameters`."""
        return np.append(self._matrix.transpose_matvec(derivatives.loss_derivative), derivatives.auxiliary_gradient)

    def set_point(self, point: Point, loss_derivative: np.ndarray) -> None:
        """Warm-start the next `solve` from `point` and the per-row duals `loss_derivative`."""
        self.loss_derivative = loss_derivative
        self.parameters = self.pack_parameters(point)
        self.margins = point.margins
        if len(self.parameters) > self._size:  # unlike an intercept, cutpoints leave the centring shift in the margins
            self.margins = point.margins + self._compute_centring_shift(point.w)[-1]

    def solve(self, target: np.ndarray, weights: np.ndarray) -> None:
        """Approximately minimise the local loss plus `sum(weights * (parameters - target)**2) / 2`.

        The solution is stored in `parameters`, `margins` and `loss_derivative`.
        """
        if self._has_zero_weight:
            self.parameters = target
            return
        size = self._size
        solver_chain = self._solver_chain
        displacement = (self.parameters - target)[:size].reshape(self._shape)
        # Only the proximal term depends on the mean over outputs, and it is minimal at a mean of 0.
        if self._global_objective.loss.is_shift_invariant:
            displacement -= displacement.mean(axis=1, keepdims=True)
        start_point = self._build_objective(target, weights).profile_point(
            displacement, self.margins, self.parameters[size:]
        )
        solver_chain.start(start_point, {"duals": self.loss_derivative})
        gap = (
            solver_chain.solver.compute_dual()
            or DualPoint.from_derivatives(start_point.objective, self.loss_derivative)
        ).compute_gap(start_point)
        tolerance = max(_GAP_REDUCTION_FACTOR * gap, RELATIVE_NOISE * start_point.value)
        for _ in range(_MAX_INNER_STEPS):
            if gap <= tolerance or not solver_chain.step():
                break
            gap = solver_chain.solver.compute_gap()
        solution = solver_chain.solver.point
        self.parameters = np.append(target[:size] + solution.w.ravel(), solution.unpenalised)
        self.margins = solution.margins
        self.loss_derivative = (
            solution.derivatives.loss_derivative
            if self._global_objective.family.is_smooth
            else solver_chain.solver.duals  # type: ignore[attr-defined]
        )

    def _build_objective(self, target: np.ndarray, weights: np.ndarray) -> Objective:
        global_objective = self._global_objective
        matrix = self._matrix
        size = self._size
        loss = (
            _ProximalLoss(global_objective.loss, target[size:], weights[size:])
            if len(target) > size
            else global_objective.loss
        )
        ridge = weights[:size].reshape(self._shape)
        offset = matrix.matvec(target[:size].reshape(self._shape))
        if global_objective.offset is not None:
            offset += vectors.align_rows(global_objective.offset, offset)
        unpenalised = UnpenalisedParameters(matrix.comm, loss, np.zeros((matrix.row_count, 0)), has_intercept=False)
        return Objective(matrix, global_objective.family, loss, ElasticNet(0, 1, ridge, ridge), unpenalised, offset)
