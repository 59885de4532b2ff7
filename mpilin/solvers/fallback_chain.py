"""Switching to a fallback solver when the current solver fails or converges slowly."""

from mpilin import registry
from mpilin.options.training import Options
from mpilin.problem.objective import Point
from mpilin.solvers.solver import Solver, State


class FallbackChain:
    """The current solver of a fit, and the names of the solvers that preceded it."""

    def __init__(self, solver_name: str, options: Options, tol: float | None, is_automatic: bool) -> None:
        """Create the solver `solver_name`.

        Unless `is_automatic` or the solver's `always_falls_back` is set, slow progress does not trigger a fallback:
        the solver is replaced only if its reported convergence fails verification.
        """
        self._options = options
        self._tol = tol
        self._is_automatic = is_automatic
        self.solver_names = [solver_name]  # every solver used so far, in order
        self.solver: Solver = registry.get_solver_class(solver_name)(options, tol)

    def start(self, point: Point, state: State) -> None:
        """Clear `is_finished` and start the current solver at `point` with the checkpoint `state`. Collective."""
        self.solver.is_finished = False
        self.solver.start(point, state)

    def reset_solver(self) -> None:
        """Replace the current solver with a new instance, which frees its warm-start state."""
        self.solver = registry.get_solver_class(self.solver_names[-1])(self._options, self._tol)

    @property
    def can_fall_back(self) -> bool:
        """Whether slow progress or a failed step triggers a switch to a fallback solver."""
        return (self._is_automatic or self.solver.always_falls_back) and self.solver.get_fallback() is not None

    def switch_to_fallback(self, point: Point) -> bool:
        """Start the fallback solver at `point`, or return False if there is none. Collective."""
        solver_name = self.solver.get_fallback()
        if solver_name is None:
            return False
        self.solver_names.append(solver_name)
        self.solver = registry.get_solver_class(solver_name)(self._options, self._tol)
        self.start(point, {})
        return True

    def step(self) -> bool:
        """Take one step, falling back on failure if allowed; return False if no solver succeeds. Collective."""
        while not self.solver.step():
            if not (self.can_fall_back and self.switch_to_fallback(self.solver.point)):
                return False
        return True
