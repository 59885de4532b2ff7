"""The loop that runs a solver to convergence at successive penalties, and verifies the stored coefficients.

Solvers update their margins incrementally, so errors can accumulate. Convergence is therefore checked again on the
coefficients as they will be written, with recomputed margins. If that check fails, the solver restarts from there.
"""

from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np

from mpilin.fit.linear.solution import ConvergenceStatus, Solution
from mpilin.fit.linear.stopping import (
    GradientRule,
    NoOptimumError,
    StallDetector,
    StoppingRule,
    create_stopping_rule,
    format_stall_reason,
)
from mpilin.inference.covariance import INFERENCE_TOL
from mpilin.options.training import Options
from mpilin.problem.coefficients import PathStep
from mpilin.problem.duality import compute_gap_divisor
from mpilin.problem.objective import Objective, Point
from mpilin.problem.problem import Problem
from mpilin.solvers.fallback_chain import FallbackChain
from mpilin.solvers.solver import State

_MAX_FAILED_CHECKS = 2  # per solver
_NO_OPTIMUM_MESSAGE = (
    "no finite optimum exists: the data are separable, wholly or in part, so some coefficients grow without bound. "
    "Add a penalty, such as --l2 1"
)


class SolverConfig(NamedTuple):
    """The solver's name, options and tolerance for a `SolverLoop`."""

    solver: str
    options: Options
    tol: float | None
    is_auto: bool  # whether a slow solver falls back to another
    is_nearly_collinear: bool = False


class SolverLoop:
    """A driver of a solver and its fallbacks on one objective, with warm starts. Every method is collective."""

    def __init__(
        self, problem: Problem, objective: Objective, config: SolverConfig, initial_step: PathStep | None
    ) -> None:
        """Start from `initial_step`, or from 0 if it is None."""
        self._problem = problem
        self._config = config
        self.objective = objective
        self.latest_step = initial_step
        self._fallback_chain = FallbackChain(config.solver, config.options, config.tol, config.is_auto)
        self._point: Point | None = None  # the solver's last point; None if `latest_step` was loaded instead
        self._stored_point: Point | None = None
        self._iteration = 0

    def _compute_latest_parameters(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `latest_step` as the solver's `w` and unpenalised parameters."""
        assert self.latest_step is not None
        coefficients = self.latest_step.to_coefficients(self._problem.feature_count)
        return self._problem.to_parameters(coefficients, self.objective.loss)

    def evaluate_latest_point(self) -> Point:
        """Return the point at the coefficients of `latest_step`, with the unpenalised parameters optimised."""
        if self._point is not None:
            return self._point.with_objective(self.objective)
        if self.latest_step is None:
            return self.objective.evaluate_origin()
        point = self.objective.evaluate_point(*self._compute_latest_parameters())
        is_hessian_singular = point.unpenalised_inverse_hessian is None and self.objective.family.is_smooth
        return self.objective.evaluate_point(point.w) if is_hessian_singular else point

    def evaluate_stored_point(self) -> Point:
        """Return the point at `latest_step` exactly, without optimising the unpenalised parameters."""
        return self._stored_point or self.objective.evaluate_unprofiled(*self._compute_latest_parameters())

    def _restore_point(self, w: np.ndarray, unpenalised: np.ndarray) -> Point:
        """Return the point for the values that `get_state` saved."""
        return self.objective.evaluate_point(w, unpenalised)

    def _create_stopping_rule(self, point: Point) -> StoppingRule:
        config = self._config
        return create_stopping_rule(point, config.options, config.tol, config.is_nearly_collinear)

    def _store_point(self, point: Point) -> Point:
        """Set `latest_step` from `point`, and return the point evaluated at the stored coefficients."""
        coefficients = self._problem.to_coefficients(point)
        self.latest_step = PathStep.from_coefficients(coefficients)
        self._point = point
        self._stored_point = self._problem.evaluate_stored_point(point, coefficients)
        return self._stored_point

    def _recompute_margins(self) -> Point:
        stored_point = self._store_point(self._fallback_chain.solver.point)
        return self.objective.evaluate_point(stored_point.w, stored_point.unpenalised, stored_point.exact_margins)

    @property
    def solver_names(self) -> list[str]:
        """The planned solver, then the fallbacks that have run."""
        return self._fallback_chain.solver_names

    def _iterate_solver(self, rule: StoppingRule) -> Generator[dict[str, Any], None, tuple[str, float]]:
        """Yield a history row per iteration of the current solver, and return its status and final error."""
        solver = self._fallback_chain.solver
        max_iter = self._config.options.max_iter
        stall_detector = StallDetector(rule.tolerance)
        error = rule.compute_error(solver, is_final=solver.is_finished)
        failed_check_count = 0
        has_moved = True
        while True:
            stall_detector.record_iteration(solver.point.value, error)
            if error <= rule.tolerance:
                error = rule.compute_stored_error(solver.point, self._store_point(solver.point))
                if error <= rule.tolerance:
                    return "converged", error
                if (failed_check_count := failed_check_count + 1) > _MAX_FAILED_CHECKS:
                    return "check-failed", error
                self._fallback_chain.start(self._recompute_margins(), {})
            elif solver.is_finished or (max_iter is not None and self._iteration >= max_iter):
                return "max-iter", error
            elif (
                not has_moved
                or (solver.tol and stall_detector.is_stalled)
                or (self._fallback_chain.can_fall_back and stall_detector.is_slow)
            ):
                return "stalled", error
            has_moved = solver.step()
            self._iteration += has_moved
            error = rule.compute_error(solver, is_final=not has_moved or solver.is_finished)
            if has_moved:
                yield {"objective": solver.point.value, "gap": rule.gap, **solver.diagnostics}

    def _iterate_fallback_chain(self, rule: StoppingRule) -> Generator[dict[str, Any], None, ConvergenceStatus]:
        """Run the solver and its fallbacks, yielding history rows; set `latest_step` and return the status."""
        while True:
            status, error = yield from self._iterate_solver(rule)
            should_fall_back = status == "check-failed" or (status == "stalled" and self._fallback_chain.can_fall_back)
            if not (should_fall_back and self._fallback_chain.switch_to_fallback(self._recompute_margins())):
                break
        if status != "converged":
            rule.compute_stored_error(
                self._fallback_chain.solver.point, self._store_point(self._fallback_chain.solver.point)
            )
        if status in ("converged", "max-iter"):
            return ConvergenceStatus(status)
        return ConvergenceStatus("stalled", self._describe_stall(rule, error))

    def _describe_stall(self, rule: StoppingRule, error: float) -> str:
        """Return the message for a solver that stalled at `error`, with the option that set the tolerance."""
        options = self._config.options
        remedies = ["a smaller --step"] if options.step else []
        if isinstance(rule, GradientRule):
            limit = f"the tolerance {rule.tolerance:.2g} of --stop {options.stop}"
        elif options.standard_errors and rule.tolerance == INFERENCE_TOL:
            limit = f"the tolerance {rule.tolerance:g} of --standard-errors"
        else:
            limit = f"--tol {rule.tolerance:g}"
            remedies = remedies or ["a larger --tol"]
        if not self._config.is_auto:
            remedies.append("--solver auto")
        solver_name = self._fallback_chain.solver_names[-1]
        reason = format_stall_reason(solver_name, self._iteration, rule.error_name, error, limit)
        return f"{reason}; try {', or '.join(remedies)}" if remedies else reason

    def get_state(self) -> State:
        """Return the state from which `iterate` can continue after its latest iteration."""
        solver = self._fallback_chain.solver
        state = {
            "w": self._problem.matrix.gather_global_vector(solver.point.w),
            "free": solver.point.unpenalised,
            "iteration": np.array(self._iteration),
        }
        fallback_count = len(self.solver_names) - 1
        return {**state, **({"handovers": np.array(fallback_count)} if fallback_count else solver.get_state())}

    def compute_current_step(self) -> PathStep:
        """Return the coefficients after the latest iteration."""
        return PathStep.from_coefficients(self._problem.to_coefficients(self._fallback_chain.solver.point))

    def iterate(self, l1: float, l2: float, state: State) -> Generator[dict[str, Any], None, Solution]:
        """Minimise the objective at the penalties `l1` and `l2`, yielding a history row for each iteration.

        The objective is ``F(w, b) = loss(X @ w + b) + penalty(w; l1, l2)``, where the loss is a weighted sum over rows
        and b denotes the unpenalised parameters. The solver starts from `latest_step`, which this call updates. With
        the default stopping rule it converges when ``(F - F*) / F <= tol``, as bounded by the duality gap or, without a
        penalty, as estimated by the Newton decrement.

        Parameters
        ----------
        l1, l2 : float
            The strengths of the L1 and L2 penalties.
        state : State
            Empty, or the result of `get_state` to continue from.

        Returns
        -------
        Solution
            The coefficients as they will be stored, with F and the relative duality gap (None without a penalty) at
            those coefficients, and the convergence status. It is identical on every rank.
        """
        fallback_chain = self._fallback_chain
        config = self._config
        self.objective = self.objective.with_strengths(l1, l2)
        self._stored_point = None
        if state:
            w = np.ascontiguousarray(state["w"][self._problem.matrix.feature_ids])
            point = self._restore_point(w, state["free"])
        else:
            point = self.evaluate_latest_point()
        self._iteration = int(state.get("iteration", 0))
        fallback_chain.start(point, state)
        for _ in range(int(state.get("handovers", 0))):
            fallback_chain.switch_to_fallback(point)
        rule = self._create_stopping_rule(point)
        try:
            convergence = yield from self._iterate_fallback_chain(rule)
        except NoOptimumError:
            convergence = ConvergenceStatus("stalled", _NO_OPTIMUM_MESSAGE)
            self._store_point(fallback_chain.solver.point)
        if not config.options.has_path:
            fallback_chain.reset_solver()
        assert self.latest_step is not None
        stored_point = self.evaluate_stored_point()
        return Solution(self.latest_step, stored_point.value, compute_gap_divisor(stored_point), rule.gap, convergence)
