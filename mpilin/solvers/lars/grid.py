"""The lasso homotopy as a `PathSolver`, for `--solver auto` on a grid of penalties."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mpilin.problem.penalty import Penalty
from mpilin.problem.problem import Problem
from mpilin.solvers.lars.active_set import ActiveSetHomotopy
from mpilin.solvers.lars.correlations import Correlations, GramCorrelations
from mpilin.solvers.lars.design import LassoDesign
from mpilin.solvers.lars.screening import ScreenedCorrelations
from mpilin.solvers.method import ProblemSpec
from mpilin.solvers.path_solver import ModelEntry, PathResult, PathSolver, Strengths


def create_correlations(problem: Problem, weight: np.ndarray, penalty: Penalty) -> Correlations:
    """Return the correlations at w = 0, in the form that suits the layout of X. Collective."""
    design = LassoDesign(problem, weight, penalty.lasso_scale)
    return ScreenedCorrelations(design) if problem.matrix.is_column_major else GramCorrelations(design)


class GridHomotopy(PathSolver):
    """One model's `ActiveSetHomotopy`. Its plan is that of `--solver lars`, so the planner compares no cost."""

    max_batch_size = 1
    can_recover = True

    def __init__(self, problem: Problem, entries: Sequence[ModelEntry], spec: ProblemSpec, tol: float) -> None:
        super().__init__(problem, entries, spec, tol)
        (entry,) = entries
        problem = replace(problem, labels=replace(problem.labels, values=entry.values))
        correlations = create_correlations(problem, entry.weight, problem.build_penalty(entry.weight))
        self._homotopy = ActiveSetHomotopy(correlations, spec, 0.0)

    def solve(self, strengths: Strengths) -> dict[int, PathResult]:
        """Advance to the penalty of the only model."""
        homotopy = self._homotopy
        gap = homotopy.advance_to(strengths[0][0])
        step = self.problem.make_step(homotopy.active_ids, *homotopy.compute_coefficients())
        value = homotopy.get_diagnostics()["objective"]
        return {0: PathResult(step, value, value, gap)}
