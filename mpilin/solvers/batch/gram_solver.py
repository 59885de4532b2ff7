"""The folds of one least-squares target as a `PathSolver`, from one Gram matrix per fold and no further pass over X."""

import math
from collections.abc import Sequence

import numpy as np

from mpilin.linalg import costs
from mpilin.problem.problem import Problem
from mpilin.solvers.batch.evaluation import map_models
from mpilin.solvers.batch.gram import FoldColumnSums, FoldLabelSums, supports_gram
from mpilin.solvers.method import ProblemSpec
from mpilin.solvers.path_solver import ModelEntry, PathResult, PathSolver, Strengths
from mpilin.solvers.proximal.quadratic_model import QuadraticModel

_TYPICAL_STEPS = 50  # over which the Gram matrices are amortised
_MAX_REFINEMENTS = 3  # each corrects the error that the model's damping left


class GramSolver(PathSolver):
    """Exact solves of each fold's normal equations, each on one rank. A fold's own sums give its held-out error."""

    max_batch_size = 256

    def __init__(self, problem: Problem, entries: Sequence[ModelEntry], spec: ProblemSpec, tol: float) -> None:
        super().__init__(problem, entries, spec, tol)
        row_folds = entries[0].row_folds
        assert row_folds is not None and spec.options.cv
        comm = problem.matrix.comm
        column_sums = FoldColumnSums(problem, row_folds, spec.options.cv)
        self._label_sums = FoldLabelSums(column_sums, problem, row_folds, problem.labels.values[:, None])
        local_indices = range(comm.rank, len(entries), comm.size)
        self._systems = {index: column_sums.build_system(entries[index].fold_index) for index in local_indices}
        self._train_sums = {
            index: system.center_label_sums(self._label_sums.compute_train_sums(entries[index].fold_index))
            for index, system in self._systems.items()
        }
        self._quadratics: dict[int, QuadraticModel] = {}
        self._w = np.zeros((len(entries), problem.matrix.feature_count))

    @classmethod
    def supports_problem(cls, spec: ProblemSpec) -> bool:
        """Return whether `spec` is cross-validated least squares with no more features than rows."""
        return (
            bool(spec.options.cv) and supports_gram(spec) and spec.statistics.feature_count <= spec.statistics.row_count
        )

    @classmethod
    def estimate_seconds(cls, spec: ProblemSpec) -> float:
        """Return a share of the Gram matrices, and a few products with one."""
        statistics = spec.statistics
        size = statistics.feature_count
        gram_seconds = costs.estimate_gram_seconds(
            statistics.row_count, statistics.entry_count / statistics.row_count, size
        )
        step_count = _TYPICAL_STEPS if spec.options.has_path else 1
        return gram_seconds / (spec.options.cv or 1) / step_count + size**2 * costs.VECTOR_ENTRY_SECONDS / 4

    @classmethod
    def estimate_model_bytes(cls, spec: ProblemSpec) -> float:
        """Return the bytes of a fold's sums, its system and a factorisation."""
        return 8 * 6 * spec.statistics.feature_count**2

    def _solve_locally(self, index: int, l1: float, l2: float) -> np.ndarray:
        """Return w, then the intercept, the objective, the absolute gap and the held-out mean squared error."""
        system = self._systems[index]
        label_sums = self._train_sums[index]
        w = self._w[index]
        for _ in range(_MAX_REFINEMENTS if l1 else 1):
            if l1:
                self._quadratics[index] = self._quadratics.get(index) or system.build_quadratic_model()
                w = system.minimise_exactly(self._quadratics[index], label_sums.cross[:, 0], w, l1, l2)
            else:
                w = system.spectrum.solve(label_sums.cross, np.array([l2]))[:, 0]
            solution = system.evaluate_solution(label_sums, w[:, None], np.array([l1]), np.array([l2]))
            if solution.gap <= self.tol * solution.value:
                break
        fold = self.entries[index].fold_index
        held_out_sums = fold is not None and self._label_sums.compute_held_out_sums(
            fold, solution.w, solution.intercept
        )
        intercept = self._label_sums.compute_intercepts(solution.w, solution.intercept)
        gap = solution.gap if system.is_accurate else [np.inf]
        return np.concatenate(
            [w, intercept, solution.value, gap, held_out_sums.mean_squared_error if held_out_sums else [0]]
        )

    def solve(self, strengths: Strengths) -> dict[int, PathResult]:
        """Solve each model on the rank that owns it, and share the results. Collective."""
        problem = self.problem
        table = np.zeros((len(self.entries), self._w.shape[1] + 4))
        if indices := [index for index in strengths if index in self._systems]:
            work = self._w.shape[1] ** 2
            table[indices] = map_models(lambda index: self._solve_locally(index, *strengths[index]), indices, work)
        problem.matrix.comm.allreduce_sum_inplace(table)
        results = {}
        for index in strengths:
            intercept, value, gap, mean_squared_error = table[index, -4:].tolist()
            if math.isfinite(gap):
                self._w[index] = table[index, :-4]
                step = problem.make_step(
                    problem.matrix.feature_ids, self._w[index], np.array([intercept])[: problem.has_free_intercept]
                )
                scores = {"rmse": math.sqrt(mean_squared_error), "loss": mean_squared_error / 2}
                results[index] = PathResult(
                    step, value, value, gap and gap / max(value, np.finfo(float).tiny), None, scores
                )
        return results
