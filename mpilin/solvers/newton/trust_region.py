"""Trust-region Newton: conjugate gradients stop at a radius that adapts to the accuracy of the quadratic model.

Lin, Weng and Keerthi, "Trust Region Newton Method for Large-Scale Logistic Regression" (2008), with the radius
measured in the preconditioner's norm.
"""

import math

from mpilin.problem.objective import Point
from mpilin.solvers.line_search import ARMIJO_FACTOR, RELATIVE_NOISE, evaluate_trial
from mpilin.solvers.newton.truncated import Newton
from mpilin.solvers.solver import State

_MAX_REJECTIONS = 40


class TrustRegion(Newton):
    """The `trust-region` solver: truncated Newton with a trust region instead of a line search."""

    def start(self, point: Point, state: State) -> None:
        """Start as `Newton` does, with an infinite radius. Collective."""
        super().start(point, state)
        self._radius = math.inf  # the norm of the first step sets the scale

    def step(self) -> bool:
        """Try steps and adapt the radius until one is accepted; return False if none is. Collective."""
        point = self.point
        pass_count = 0
        for _ in range(_MAX_REJECTIONS):
            cg_result = self._solve_newton_system(self._radius)
            pass_count = self.diagnostics["cg"] = pass_count + cg_result.pass_count
            if not cg_result.decrease > 0:
                return False
            trial = evaluate_trial(point, cg_result.direction, 1.0)
            noise = RELATIVE_NOISE * point.value
            reduction_ratio = (point.value - trial.value + noise) / (cg_result.decrease + noise)
            if reduction_ratio > 0.75:
                self._radius = max(4 * cg_result.step_norm, self._radius if self._radius < math.inf else 0)
            elif reduction_ratio > 0.25:
                self._radius = min(self._radius, 2 * cg_result.step_norm)
            else:
                self._radius = cg_result.step_norm / (2 if reduction_ratio > 0 else 4)
            if reduction_ratio > ARMIJO_FACTOR:
                self._set_point(trial.to_point(point))
                return True
        return False
