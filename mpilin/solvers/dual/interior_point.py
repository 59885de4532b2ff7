"""A primal-dual interior-point method for the hinge loss, with Mehrotra's predictor-corrector (1992).

As in Ferris and Munson, "Interior-Point Methods for Massive Support Vector Machines" (2002). A row with margin z has
the constraint y z + slack - excess = 1, and a multiplier alpha between 0 and its weight. Eliminating these variables
leaves a weighted ridge problem in w. This is the last fallback for the hinge loss: iterations are expensive, but few
are needed for any penalty and column scaling.
"""

from typing import NamedTuple

import numpy as np

from mpilin.linalg.matrix import Layout
from mpilin.problem.duality import DualPoint
from mpilin.problem.loss import LossDerivatives
from mpilin.problem.objective import Direction, Point
from mpilin.problem.unpenalised import compute_pseudo_inverse
from mpilin.solvers.method import MemoryEstimate, ProblemSpec
from mpilin.solvers.newton.block_newton import BlockNewton, build_block_inverse, compute_max_entries
from mpilin.solvers.newton.conjugate_gradients import InverseOperator, minimise_by_cg
from mpilin.solvers.solver import Solver, State

_FRACTION_TO_BOUNDARY = 0.995  # of the longest step that keeps every variable positive
_FORCING_TERM = 1e-8
# Relative to the requested gap. Below this complementarity, further steps can only lose accuracy.
_MIN_COMPLEMENTARITY_RATIO = 1e-6
_REFINEMENT_STEPS = 2


class _BarrierVariables(NamedTuple):
    """Per-row variables per unit weight; at the optimum, alpha * excess = alpha_complement * slack = 0."""

    alpha: np.ndarray
    alpha_complement: np.ndarray  # 1 - alpha, stored separately to avoid cancellation
    excess: np.ndarray
    slack: np.ndarray

    def add_step(self, step_length: float, change: "_BarrierVariables") -> "_BarrierVariables":
        return _BarrierVariables(*(value + step_length * step for value, step in zip(self, change, strict=True)))


class InteriorPoint(Solver):
    """The `interior-point` solver: predictor-corrector steps for the hinge loss."""

    base_memory = MemoryEstimate(40, 20)

    @classmethod
    def supports_problem(cls, spec: ProblemSpec) -> bool:
        """Return whether the loss is nonsmooth, that is, the hinge loss."""
        return not spec.family.is_smooth

    @classmethod
    def estimate_memory(cls, spec: ProblemSpec, layout: Layout) -> MemoryEstimate:
        """Return `base_memory` plus the block Hessian that preconditions the Newton systems."""
        return cls.base_memory.add(other_bytes=BlockNewton.estimate_memory(spec, layout).other_bytes)

    def get_fallback(self) -> None:
        """Return None: this is the last solver for the hinge loss."""
        return None

    def start(self, point: Point, state: State) -> None:
        """Start from w = 0 and alpha = 1/2, since a warm start near the boundary slows progress. Collective."""
        self.point = point
        objective = point.objective
        self._iterate = objective.evaluate_unprofiled(objective.make_zeros(), np.zeros(objective.unpenalised.size))
        half = np.full(len(point.margins), 0.5)
        margin_violation = 1 - objective.loss.y * self._iterate.margins
        weight = objective.loss.weight
        total_weight, row_count = objective.matrix.row_comm.allreduce_sums(weight.sum(), np.count_nonzero(weight))
        # On the central path, all rows have equal weighted complementarity. Unequal values would force short steps.
        self._inverse_relative_weight = np.divide(
            total_weight / row_count, weight, out=np.ones(len(weight)), where=weight > 0
        )
        self._barrier_variables = _BarrierVariables(
            half,
            half,
            self._inverse_relative_weight + np.maximum(-margin_violation, 0),
            self._inverse_relative_weight + np.maximum(margin_violation, 0),
        )
        self._dual: DualPoint | None = None

    def _compute_complementarity(self, variables: _BarrierVariables) -> float:
        products = variables.alpha * variables.excess + variables.alpha_complement * variables.slack
        return self.objective.matrix.row_comm.allreduce_sum(self.objective.loss.weight @ products)

    def _compute_max_step_length(self, change: _BarrierVariables) -> float:
        has_weight = self.objective.loss.weight > 0
        max_decrease_rate = max(
            (-step / value)[has_weight].max(initial=0)
            for value, step in zip(self._barrier_variables, change, strict=True)
        )
        return 1 / max(self.objective.matrix.row_comm.allreduce_max(max_decrease_rate), 1e-300)

    def _build_ridge_problem(self, curvature: np.ndarray) -> tuple[Point, InverseOperator]:
        objective = self.objective
        iterate = self._iterate
        derivatives = LossDerivatives(0.0, curvature, curvature)
        design = objective.unpenalised.design
        hessian = objective.matrix.row_comm.allreduce_sum_inplace(
            objective.loss.compute_hessian(derivatives, slice(None), design)
        )
        model = Point(
            objective,
            iterate.w,
            iterate.margins,
            iterate.unpenalised,
            derivatives,
            iterate.loss_value,
            compute_pseudo_inverse(hessian),
        )
        return model, build_block_inverse(model, compute_max_entries(model, self.options))

    def _solve_newton_system(
        self, model: Point, inverse: InverseOperator, loss_derivative: np.ndarray
    ) -> tuple[Direction, np.ndarray]:
        """Return the step that restores stationarity in w and the intercept, and the loss derivatives after it."""
        objective = self.objective
        unpenalised = self.objective.unpenalised
        curvature = model.derivatives.curvature
        assert model.unpenalised_inverse_hessian is not None
        total_direction = model.make_zero_direction()
        for _ in range(_REFINEMENT_STEPS):
            change = -model.unpenalised_inverse_hessian @ unpenalised.comm.allreduce_sum_inplace(
                unpenalised.design.T @ loss_derivative
            )
            margins = unpenalised.add_to_margins(
                np.zeros(len(loss_derivative)), unpenalised.comm.broadcast_if_heterogeneous(change)
            )
            loss_derivative = loss_derivative + curvature * margins
            gradient = objective.penalty.add_gradient(
                objective.matrix.transpose_matvec(loss_derivative), model.w + total_direction.w
            )
            step = minimise_by_cg(model, gradient, inverse, _FORCING_TERM)
            loss_derivative += curvature * step.direction.margins
            total_direction.add_scaled(
                1, Direction(step.direction.w, step.direction.margins + margins, step.direction.unpenalised + change)
            )
            self.diagnostics["cg"] += step.pass_count
        return total_direction, loss_derivative

    def step(self) -> bool:
        """Take one predictor-corrector step. Collective.

        Return False if the complementarity is negligible or the step is not finite.
        """
        objective = self.objective
        iterate = self._iterate
        variables = self._barrier_variables
        y = objective.loss.y
        weight = objective.loss.weight
        (alpha, alpha_complement, excess, slack) = variables
        complementarity = self._compute_complementarity(variables)
        self.diagnostics["cg"] = 0
        if not complementarity > _MIN_COMPLEMENTARITY_RATIO * (self.tol or 0) * self.point.value:
            return False
        row_curvature = 1 / (excess / alpha + slack / alpha_complement)
        model, inverse = self._build_ridge_problem(weight * row_curvature)

        def compute_newton_step(
            excess_target: np.ndarray | float, slack_target: np.ndarray | float
        ) -> tuple[Direction, _BarrierVariables]:
            """Return the step towards these targets for alpha * excess and alpha_complement * slack."""
            residual = 1 - y * iterate.margins + excess_target / alpha - slack_target / alpha_complement
            direction, loss_derivative = self._solve_newton_system(
                model, inverse, -y * weight * (alpha + row_curvature * residual)
            )
            change = np.divide(-y * loss_derivative, weight, out=alpha.copy(), where=weight > 0) - alpha
            excess_change = (excess_target - excess * change) / alpha - excess
            slack_change = (slack_target + slack * change) / alpha_complement - slack
            return direction, _BarrierVariables(
                change, -change, *(np.where(weight > 0, row_change, 0) for row_change in (excess_change, slack_change))
            )

        predictor = compute_newton_step(0.0, 0.0)[1]
        centring = (
            self._compute_complementarity(
                variables.add_step(min(self._compute_max_step_length(predictor), 1), predictor)
            )
            / complementarity
        ) ** 3
        target = (
            self._inverse_relative_weight
            * centring
            * complementarity
            / objective.matrix.row_comm.allreduce_sum(2 * weight.sum())
        )
        direction, change = compute_newton_step(
            target - predictor.alpha * predictor.excess, target - predictor.alpha_complement * predictor.slack
        )
        step_length = min(_FRACTION_TO_BOUNDARY * self._compute_max_step_length(change), 1.0)
        if not objective.matrix.row_comm.allreduce_sum(change.alpha.sum() + direction.margins.sum()) ** 2 < np.inf:
            return False
        self._barrier_variables = variables.add_step(step_length, change)
        w = objective.matrix.sync_feature_vector(iterate.w + step_length * direction.w)
        self._iterate = objective.evaluate_unprofiled(w, iterate.unpenalised + step_length * direction.unpenalised)
        self.point = min(self._iterate, self.point, key=lambda point: point.value)
        self._dual = self._compute_feasible_dual(model, inverse)
        return True

    def _compute_feasible_dual(self, model: Point, inverse: InverseOperator) -> DualPoint | None:
        """Return a dual point from the multipliers, corrected for the infeasibility that a partial step leaves.

        The correction is one more linear solve. If it violates the bounds on alpha, return the previous dual point.
        """
        objective = self.objective
        loss = self.objective.loss
        model.w = self._iterate.w
        loss_derivative = self._solve_newton_system(
            model, inverse, -loss.y * loss.weight * self._barrier_variables.alpha
        )[1]
        is_infeasible = (-loss.y * loss_derivative < 0) | (-loss.y * loss_derivative > loss.weight)
        return (
            self._dual
            if objective.matrix.row_comm.allreduce_max(is_infeasible.any())
            else DualPoint.from_derivatives(objective, loss_derivative)
        )

    def compute_dual(self) -> DualPoint | None:
        """Return the most recent feasible dual point, or None if there is none yet."""
        return self._dual
