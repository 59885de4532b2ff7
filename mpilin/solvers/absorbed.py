"""Proximal Newton steps in w and the absorbed fixed effects together; unpenalised, this is IRLS as in fixest.

The effects are profiled out of the quadratic model, which leaves an explicit Hessian in w. Optimising them exactly at
each iterate would take several more projections, so the dual variables are corrected by the effects' Newton step
instead. Least squares converges in one step, which a second step verifies.
"""

import math
from typing import cast

import numpy as np

from mpilin.errors import InputError
from mpilin.linalg.cholesky import Cholesky
from mpilin.linalg.matrix import Layout
from mpilin.problem.absorbed.parameters import EffectParameters
from mpilin.problem.duality import DualPoint, compute_gap_divisor
from mpilin.problem.objective import Direction, Point
from mpilin.problem.unpenalised import NewtonStep
from mpilin.solvers.line_search import backtrack_step
from mpilin.solvers.method import MemoryEstimate, ProblemSpec
from mpilin.solvers.solver import Solver, State

_JITTER = 1e-15
_DAMPING = 1e-12  # of the Hessian's diagonal under a penalty, where columns may be collinear
_MAX_DUAL_INFEASIBILITY = 1e-10  # total over the rows, relative to F; the projection is no more accurate


class AbsorbedNewton(Solver):
    """The solver for objectives whose unpenalised parameters are `EffectParameters`."""

    fitter = "absorbed"
    splits = ("rows",)
    capabilities = frozenset({"groups", "bounds"})
    base_memory = MemoryEstimate(row_vectors=22, feature_vectors=0, copies_of_x=2)

    last_direction: Direction | None = None  # set if the latest step's predicted decrease met the tolerance
    predicted_decrease = math.inf  # of F by the latest step

    @classmethod
    def choose_layout(cls, spec: ProblemSpec, split: str) -> Layout:
        """Return the row layout, or raise `InputError` if X is streamed."""
        if spec.statistics.is_streamed:
            raise InputError("--absorb sorts the rows by their levels, so it cannot stream")
        return Layout("rows")

    @property
    def _effects(self) -> EffectParameters:
        return cast(EffectParameters, self.objective.unpenalised)

    def get_fallback(self) -> None:
        """Return None, since no other solver supports absorbed effects."""

    def start(self, point: Point, state: State) -> None:
        """Start at `point`, or from means near the labels if its effects are all 0."""
        self.point = point
        self.last_direction = None
        self.predicted_decrease = math.inf
        self._is_cold_start = not self._effects.comm.allreduce_max(point.unpenalised.any())
        if not self._is_cold_start:
            self._effects.identify_columns()

    def _minimise_model(self, hessian: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Return the change of w that minimises the quadratic model plus the penalty."""
        penalty = self.objective.penalty
        w = self.point.w
        is_fixed = self._effects.absorbed_design.is_dropped.copy()
        is_fixed[self._effects.feature_indices] = True
        change = np.zeros(len(w))
        if is_fixed.all():
            return change
        if not (penalty or self.options.has_bounds):
            change[~is_fixed] = Cholesky(hessian[np.ix_(~is_fixed, ~is_fixed)], _JITTER).solve(-gradient[~is_fixed])
            return change
        from mpilin.solvers.proximal.group_model import GroupQuadraticModel
        from mpilin.solvers.proximal.quadratic_model import QuadraticModel

        # A fixed entry may belong to a group, so it is decoupled instead of removed.
        hessian = np.where(is_fixed | is_fixed[:, None], 0, hessian)
        hessian[is_fixed, is_fixed] = hessian.diagonal().mean()
        model_class = GroupQuadraticModel if self.options.feature_groups and penalty.l1 else QuadraticModel
        new_w = model_class(hessian, _DAMPING).minimise_entries(penalty, slice(None), w, gradient * ~is_fixed)
        return np.where(is_fixed, 0, new_w - w)

    def _compute_direction(self, effect_step: NewtonStep, loss_derivative: np.ndarray) -> tuple[Direction, float]:
        """Return the joint step and its slope, given the effects' step at fixed w; set `predicted_decrease`."""
        effects = self._effects
        hessian, gradient = effects.compute_profiled_system(loss_derivative)
        change = effects.comm.broadcast_if_heterogeneous(self._minimise_model(hessian, gradient))
        slope = gradient @ change + self.objective.penalty.compute_change(self.point.w, change) - effect_step.decrement
        curvature = change @ hessian @ change + effect_step.decrement
        slope, self.predicted_decrease = effects.comm.broadcast_if_heterogeneous(
            np.array([slope, -slope - curvature / 2])
        ).tolist()
        values = effect_step.step + effects.propagate_coef_change(change)
        self.diagnostics = {"inner_iterations": effects.absorbed_design.projection.step_count}
        return Direction(change, effects.absorbed_design.matvec(effects.unpack_values(values, change)), values), slope

    def _take_initial_step(self) -> None:
        weight, response = self._effects.compute_initial_response()
        response = response - self.point.margins
        direction, _ = self._compute_direction(self._effects.fit_response(weight, response), -weight * response)
        w = self.objective.penalty.project_feasible(self.point.w + direction.w)
        state = self._effects.evaluate_loss(self.point.margins + direction.margins, direction.unpenalised)
        self.point = Point(self.objective, w, *state)
        self._is_cold_start = False
        self.predicted_decrease = math.inf

    def step(self) -> bool:
        """Take one joint step. Without a duality gap, the step that meets the tolerance is the last."""
        if self._is_cold_start:
            self._take_initial_step()
            return True
        point = self.point
        if (effect_step := self._effects.compute_newton_step(point.derivatives)) is None:
            return False
        direction, slope = self._compute_direction(effect_step, point.derivatives.loss_derivative)
        end_w = self.objective.penalty.project_feasible(point.w + direction.w)
        if accepted_step := backtrack_step(point, direction, slope, end_w=end_w, should_profile=False):
            self.point = accepted_step[0]
        if not self.objective.penalty and self.estimate_error() <= (self.tol or 0):
            self.last_direction = direction
            return False
        return accepted_step is not None

    def estimate_error(self) -> float:
        """Return (F - F*) / F before the latest step, as its quadratic model predicts, or infinity if none did."""
        if self.predicted_decrease == math.inf:
            return math.inf
        # In an exact fit, the step is only rounding error.
        return min(self.predicted_decrease, self.point.value) / compute_gap_divisor(self.point)

    def compute_dual(self) -> DualPoint | None:
        """Return the loss derivatives after the effects' Newton step, to first order: they sum to 0 in each level."""
        effects = self._effects
        derivatives = self.point.derivatives
        if self._is_cold_start or (effect_step := effects.compute_newton_step(derivatives)) is None:
            return None
        dual = effects.absorbed_design.matvec(effects.unpack_values(effect_step.step))
        dual *= derivatives.curvature
        dual += derivatives.loss_derivative
        if self.objective.family.link == "log":  # the conjugate is finite only for nonnegative means
            feasible_dual = np.maximum(dual, -effects.loss.weight * effects.loss.y)
            if effects.comm.allreduce_sum((feasible_dual - dual).sum()) > _MAX_DUAL_INFEASIBILITY * self.point.value:
                return None
            dual = feasible_dual
        return DualPoint.from_derivatives(self.objective, dual)
