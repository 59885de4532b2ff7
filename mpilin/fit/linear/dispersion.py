"""Alternating estimation of the coefficients and a loss parameter, such as the negative binomial dispersion.

Each round fits the coefficients at a fixed parameter, then maximises the likelihood over the parameter. The joint
problem is not convex, so the reported gap holds at the final parameter value, which is a stationary point.
"""

import math
from collections.abc import Generator
from dataclasses import replace
from typing import Any

import numpy as np

from mpilin.fit.linear.solution import ConvergenceStatus, Solution
from mpilin.fit.linear.solver_loop import SolverConfig, SolverLoop
from mpilin.problem.coefficients import PathStep
from mpilin.problem.objective import Objective
from mpilin.problem.problem import Problem
from mpilin.solvers.fallback_chain import FallbackChain
from mpilin.solvers.solver import State

_MAX_ALTERNATIONS = 50
_INITIAL_ALTERNATIONS = 3  # before the first solve, so that a path starts from the null model's estimate
_MIN_PARAMETER_TOLERANCE = 1e-8  # relative; smaller changes are rounding error


class AlternatingSolverLoop(SolverLoop):
    """A solver loop that also estimates the loss parameters by maximum likelihood."""

    def __init__(
        self, problem: Problem, objective: Objective, config: SolverConfig, initial_step: PathStep | None
    ) -> None:
        super().__init__(problem, objective, config, initial_step)
        for _ in range(_INITIAL_ALTERNATIONS):
            self._set_parameters(self._estimate_parameters(self.evaluate_latest_point().margins))

    def _estimate_parameters(self, margins: np.ndarray) -> dict[str, float]:
        objective = self.objective
        assert objective.family.estimate_parameters is not None
        return objective.family.estimate_parameters(objective.matrix.row_comm, objective.loss, margins)

    def _set_parameters(self, parameters: dict[str, float]) -> None:
        """Rebuild the objective with `parameters`, and discard the solver state, which depends on the loss."""
        previous_objective = self.objective
        config = self._config
        problem = replace(self._problem, family=previous_objective.family.with_parameters(parameters))
        (self.objective,) = problem.build_objectives(previous_objective.loss.weight, previous_objective.penalty)
        self._fallback_chain = FallbackChain(config.solver, config.options, config.tol, config.is_auto)
        self._point = self._stored_point = None

    def get_state(self) -> State:
        """Return the state of the current solve, with the loss parameters at which it runs."""
        return {**super().get_state(), "parameters": np.array([*self.objective.family.get_parameters().values()])}

    def iterate(self, l1: float, l2: float, state: State) -> Generator[dict[str, Any], None, Solution]:
        """Alternate `SolverLoop.iterate` with parameter estimation until the parameters converge. Collective."""
        names = self.objective.family.options
        tolerance = max(self._config.tol or 0, _MIN_PARAMETER_TOLERANCE)
        if "parameters" in state:
            self._set_parameters(dict(zip(names, state["parameters"].tolist(), strict=True)))
        for round_index in range(_MAX_ALTERNATIONS):
            solution = yield from super().iterate(l1, l2, {} if round_index else state)
            parameters = self.objective.family.get_parameters()
            solution = solution._replace(parameters=parameters)
            if solution.convergence.status != "converged":
                return solution
            estimates = self._estimate_parameters(self.evaluate_stored_point().margins)
            if all(math.isclose(parameters[name], value, rel_tol=tolerance) for name, value in estimates.items()):
                return solution
            self._set_parameters(estimates)
        reason = f"the {names[0]} estimate did not converge in {_MAX_ALTERNATIONS} alternations; give --{names[0]}"
        return solution._replace(convergence=ConvergenceStatus("stalled", reason))


def choose_solver_loop_class(problem: Problem) -> type[SolverLoop]:
    """Return `AlternatingSolverLoop` if the loss has a parameter to estimate, and otherwise `SolverLoop`."""
    return AlternatingSolverLoop if problem.family.list_estimated_parameters(vars(problem.options)) else SolverLoop
