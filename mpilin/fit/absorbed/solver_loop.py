"""The solver loop for absorbed effects, which are distributed and are not part of a `PathStep`."""

from collections.abc import Generator
from typing import Any, cast

import numpy as np

from mpilin.data.labels import format_list
from mpilin.fit.absorbed.problem import PanelProblem
from mpilin.fit.linear.solution import ConvergenceStatus
from mpilin.fit.linear.solver_loop import SolverLoop
from mpilin.fit.linear.stopping import NewtonDecrementRule, StoppingRule, format_stall_reason
from mpilin.inference.covariance import INFERENCE_TOL
from mpilin.problem.objective import Point
from mpilin.solvers.absorbed import AbsorbedNewton
from mpilin.solvers.solver import Solver, State

_SEPARATION_CURVATURE_RATIO = 1e4  # initial / current curvature along a step, above which separation is tested
_SEPARATION_MARGIN_CHANGE = 0.5  # a Newton step lowers a separated row's margin by 1


class PredictedDecreaseRule(StoppingRule):
    """The rule for unpenalised fits: the Newton decrement of the step that the solver has just taken."""

    error_name = NewtonDecrementRule.error_name

    def compute_error(self, solver: Solver, is_final: bool) -> float:
        """Return the solver's estimate of (F - F*) / F."""
        self._error = cast(AbsorbedNewton, solver).estimate_error()
        return self._error

    def compute_stored_error(self, point: Point, stored_point: Point) -> float:
        """Return the last estimate."""
        return self._error


class AbsorbedSolverLoop(SolverLoop):
    """A `SolverLoop` for `AbsorbedNewton` on a `PanelProblem`."""

    _problem: PanelProblem

    def evaluate_latest_point(self) -> Point:
        """Return the point at `latest_step`. An unpenalised fit has no effects yet: its first step finds them."""
        if self._point is None and self.latest_step is not None:
            coefficients = self.latest_step.to_coefficients(self._problem.feature_count)
            return self._problem.evaluate_solution(coefficients).with_objective(self.objective)
        if self._point is not None or self.objective.penalty:
            return super().evaluate_latest_point()
        w = self.objective.penalty.project_feasible(self.objective.make_zeros())
        return self.objective.evaluate_unprofiled(w, np.zeros(self._problem.parameters.local_size))

    def get_state(self) -> State:
        """Return the state with the effects of all ranks."""
        state = super().get_state()
        return {**state, "free": self._problem.parameters.gather_values(state["free"])}

    def _restore_point(self, w: np.ndarray, unpenalised: np.ndarray) -> Point:
        return self.objective.evaluate_unprofiled(w, self._problem.parameters.scatter_values(unpenalised))

    def _create_stopping_rule(self, point: Point) -> StoppingRule:
        if self.objective.penalty:
            return super()._create_stopping_rule(point)
        # F at w = 0 only scales the test for an exact fit, so it is approximated without solving for the effects.
        weight, response = self._problem.parameters.compute_initial_response()
        response = response - (0 if self._problem.offset is None else self._problem.offset)
        comm = self._problem.matrix.row_comm
        response -= np.divide(*comm.allreduce_sums(weight @ response, weight.sum()))
        self.objective.cached_value_at_zero = comm.allreduce_sum(weight @ response**2) / 2
        return PredictedDecreaseRule(self._config.tol or 0.0)

    def _describe_stall(self, rule: StoppingRule, error: float) -> str:
        if self.objective.penalty or rule.tolerance < INFERENCE_TOL:
            return super()._describe_stall(rule, error)
        limit = f"the tolerance {rule.tolerance:g} of --absorb"
        return format_stall_reason("absorb", self._iteration, rule.error_name, error, limit)

    def _find_separating_features(self) -> list[str]:
        """Return the features whose coefficients diverge. As in fixest, the effects may diverge if these do not."""
        solver = cast(AbsorbedNewton, self._fallback_chain.solver)
        if not self.objective.family.has_asymptote or (direction := solver.last_direction) is None:
            return []
        comm = self._problem.matrix.row_comm
        gram = self._problem.parameters.identify_columns()
        has_curvature_vanished = comm.broadcast_if_heterogeneous(
            bool(direction.w @ gram @ direction.w > _SEPARATION_CURVATURE_RATIO * solver.predicted_decrease)
        )
        if has_curvature_vanished and comm.allreduce_max(-direction.margins.min(initial=0)) > _SEPARATION_MARGIN_CHANGE:
            magnitudes = np.abs(direction.w) * np.sqrt(gram.diagonal())
            return self._problem.get_feature_names(magnitudes > magnitudes.max() / 100)
        return []

    def _iterate_fallback_chain(self, rule: StoppingRule) -> Generator[dict[str, Any], None, ConvergenceStatus]:
        convergence = yield from super()._iterate_fallback_chain(rule)
        if convergence.status != "converged":
            return convergence
        if not self._problem.parameters.absorbed_design.projection.has_converged:
            return ConvergenceStatus(
                "stalled", "conjugate gradients did not converge for the fixed effects; absorb fewer columns"
            )
        if names := self._find_separating_features():
            reason = f"no finite optimum exists: zeros are separated by {format_list(names)}. Drop it, or its rows"
            return ConvergenceStatus("stalled", reason)
        return convergence
