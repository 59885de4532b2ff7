"""Gradient descent with diagonal preconditioning and Barzilai-Borwein step lengths.

The ranks allreduce their local gradients, and all take the same step. The gradient is scaled by the inverse column
curvature, and the step is shortened if the objective would exceed its recent values. With `--step`, the update is
exactly w -= step * gradient.
"""

from collections import deque

import numpy as np

from mpilin.problem.objective import Point
from mpilin.solvers.line_search import backtrack_step, evaluate_trial
from mpilin.solvers.method import MemoryEstimate
from mpilin.solvers.newton.preconditioner import build_diagonal_inverse
from mpilin.solvers.solver import Solver, State


class GradientDescent(Solver):
    """The `gd` solver: gradient steps with a nonmonotone line search, or of a fixed length."""

    specific_options = ("step",)
    base_memory = MemoryEstimate(17, 18)
    default_tol = unpenalised_tol = 1e-3

    def start(self, point: Point, state: State) -> None:
        """Build the diagonal preconditioner at `point`, and reset the step length to 1. Collective."""
        self.point = point
        self._inverse = build_diagonal_inverse(point)
        self._recent_values = deque([point.value], maxlen=10)
        self._step_length = 1.0

    def step(self) -> bool:
        """Take one gradient step; return False if the line search fails or `--step` diverges. Collective."""
        point = self.point
        if self.options.step:
            trial = evaluate_trial(point, point.make_direction(-point.gradient), self.options.step)
            if not trial.value <= max(self._recent_values):
                return False
            self.point = trial.to_point(point)
            return True
        direction = point.make_direction(-self._inverse(point.gradient))
        slope = self.objective.dot(point.gradient, direction.w)
        accepted_step = (
            backtrack_step(point, direction, slope, self._step_length, max(self._recent_values) - point.value)
            if slope < 0
            else None
        )
        if not accepted_step:
            return False
        self.point, step_length = accepted_step
        self.diagnostics["step"] = step_length
        self._recent_values.append(self.point.value)
        slope_change = self.objective.dot(self.point.gradient, direction.w) - slope
        self._step_length = (
            float(np.clip(-step_length * slope / slope_change, 1e-12, 1e12)) if slope_change > 0 else 2 * step_length
        )
        return True
