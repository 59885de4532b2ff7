"""Batch screening for l1 on streamed data, as in BASIL (Qian et al. 2020).

The solver fits an in-memory working set of the columns most likely to be active, then checks all columns in one pass.
On a path it solves several penalties ahead, and one pass computes the gradient at all those solutions. The usual
duality gap decides whether each is accepted.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mpilin.linalg.matrix import Layout
from mpilin.linalg.streamed_matrix import StreamedMatrix
from mpilin.options.training import Options
from mpilin.problem.duality import compute_gap_divisor
from mpilin.problem.objective import Point
from mpilin.solvers.fallback_chain import FallbackChain
from mpilin.solvers.method import MAX_CHOLESKY_FEATURES, MemoryEstimate, ProblemSpec
from mpilin.solvers.solver import DEFAULT_TOL, Solver, State
from mpilin.solvers.working_set import WorkingSetRule

_IN_MEMORY_SOLVER = "prox-newton"
_PENALTIES_PER_BATCH = 10  # paths are extended by the same count, so few solutions are discarded
_WORKING_SET_RULE = WorkingSetRule(threshold=0, base_size=1000, growth=4)
_MIN_WORKING_SET_GROWTH = 0.1  # if memory allows less relative growth, each pass makes too little progress
# Peak copies of the working set while it is gathered and, if it is wide, while it is transposed.
_GATHER_COPY_COUNT = 1.5
_TRANSPOSE_COPY_COUNT = 3
_EXTRA_HESSIAN_COUNT = 3  # in addition to one Hessian per output
_LOOKAHEAD_MEMORY_FRACTION = 0.25  # of `column_cache_bytes`, reserved for solutions at later penalties
_INNER_TOL_FACTOR = 0.5  # tolerance on the working set, relative to the tolerance on all columns
_MAX_INNER_STEPS = 50  # per penalty, between two passes


class _CandidateSolution(NamedTuple):
    l1: float
    w: np.ndarray
    unpenalised: np.ndarray
    margins: np.ndarray  # excluding the unpenalised parameters
    gradient: np.ndarray | None = None


class BatchScreening(Solver):
    """The `screening` solver: working-set solves in memory, verified by passes over streamed X."""

    splits = ("rows",)
    always_falls_back = True
    base_memory = MemoryEstimate(28, 38)  # also covers the fallback solver

    def __init__(self, options: Options, tol: float | None) -> None:
        super().__init__(options, tol)
        self._penalties: list[tuple[float, float]] = []  # each (l1, l2) started so far
        self._pending_candidates: list[_CandidateSolution] = []

    @classmethod
    def supports_problem(cls, spec: ProblemSpec) -> bool:
        """Return whether `spec` has streamed data, a smooth loss and an l1 penalty."""
        return spec.statistics.is_streamed and spec.family.is_smooth and spec.has_l1

    @classmethod
    def choose_layout(cls, spec: ProblemSpec, split: str) -> Layout:
        """Return a layout that keeps all columns and replicates feature vectors."""
        return Layout(split)

    def get_fallback(self) -> str:
        """Return "lbfgs", which needs no columns in memory."""
        return "lbfgs"

    def start(self, point: Point, state: State) -> None:
        """Start at `point`, and record its penalty for predicting the next penalties of the path."""
        self.point = point
        penalty = point.objective.penalty
        if self._penalties[-1:] != [(penalty.l1, penalty.l2)]:
            self._penalties.append((penalty.l1, penalty.l2))

    @property
    def _matrix(self) -> StreamedMatrix:
        assert isinstance(self.objective.matrix, StreamedMatrix)
        return self.objective.matrix

    def _plan_penalty_batch(self) -> list[tuple[float, float]]:
        """Return the current (l1, l2), followed by as many predicted next penalties as fit in memory."""
        (l1, l2) = self._penalties[-1]
        visited_count = len(self._penalties)
        matrix = self._matrix
        options = self.options
        candidate_bytes = 2 * 8 * (max(matrix.row_counts) + matrix.feature_count) * self.objective.loss.output_count
        lookahead_count = min(-visited_count % _PENALTIES_PER_BATCH, (options.path or math.inf) - visited_count)
        lookahead_count = int(
            min(
                lookahead_count,
                _LOOKAHEAD_MEMORY_FRACTION * matrix.stream_context.column_cache_bytes // candidate_bytes,
            )
        )
        ratios = [1.0]
        if options.penalties and l1 in options.penalties:
            ratios += [later_l1 / l1 for later_l1 in options.penalties if later_l1 < l1][:lookahead_count]
        elif not options.penalties and visited_count > 1 and (decay_ratio := l1 / self._penalties[-2][0]) < 1:
            ratios += [decay_ratio**step for step in range(1, lookahead_count + 1)]
        return [(l1 * ratio, l2 * ratio if options.l1_ratio else l2) for ratio in ratios]

    def _select_working_set(self) -> np.ndarray | None:
        """Return the active features and those closest to activation, or None if too few fit in memory."""
        point = self.point
        penalty = self.objective.penalty
        matrix = self._matrix
        output_count = self.objective.loss.output_count
        screening_scores = self.objective.compute_screening_scores(point.w, point.loss_gradient)
        active_count = np.count_nonzero(screening_scores == np.inf)
        required_features = np.flatnonzero(screening_scores > penalty.l1)
        if matrix.cached_columns is not None and np.isin(required_features, matrix.cached_columns.feature_ids).all():
            return matrix.cached_columns.feature_ids
        order = _WORKING_SET_RULE.select_indices(screening_scores, penalty.l1)
        order = order[np.argsort(-screening_scores[order], kind="stable")]
        sizes = np.arange(1, len(order) + 1)
        hessian_bytes = 8 * (_EXTRA_HESSIAN_COUNT + output_count) * np.minimum(sizes, MAX_CHOLESKY_FEATURES) ** 2
        copy_counts = np.where(
            sizes <= min(MAX_CHOLESKY_FEATURES, matrix.row_count), _GATHER_COPY_COUNT, _TRANSPOSE_COPY_COUNT
        )
        available_bytes = (1 - _LOOKAHEAD_MEMORY_FRACTION) * matrix.stream_context.column_cache_bytes
        max_feature_count = np.count_nonzero(
            copy_counts * matrix.compute_cumulative_bytes(order) + hessian_bytes <= available_bytes
        )
        return (
            np.sort(order[:max_feature_count])
            if max_feature_count >= min(len(required_features), (1 + _MIN_WORKING_SET_GROWTH) * active_count + 1)
            else None
        )

    def _solve_subproblem(self, solver_chain: FallbackChain, start_point: Point) -> Point:
        solver_chain.start(start_point, {})
        for _ in range(_MAX_INNER_STEPS):
            has_moved = solver_chain.step()
            tolerance = _INNER_TOL_FACTOR * (self.tol or DEFAULT_TOL)
            if not has_moved or solver_chain.solver.compute_gap() <= tolerance * compute_gap_divisor(
                solver_chain.solver.point
            ):
                break
        return solver_chain.solver.point

    def _solve_candidates(self, features: np.ndarray) -> list[_CandidateSolution]:
        """Solve each penalty of the batch on `features` only; the only pass is to load those columns."""
        objective = self.objective.restrict_features(features, self._matrix.cache_columns(features))
        point = objective.evaluate_point(self.point.w[features], self.point.unpenalised)
        candidates = []
        solver_chain = FallbackChain(
            _IN_MEMORY_SOLVER, self.options, _INNER_TOL_FACTOR * (self.tol or DEFAULT_TOL), is_automatic=True
        )
        for l1, l2 in self._plan_penalty_batch():
            point = self._solve_subproblem(
                solver_chain, point.with_objective(replace(objective, penalty=objective.penalty.with_strengths(l1, l2)))
            )
            w = self.objective.expand_features(point.w, features)
            candidates.append(_CandidateSolution(l1, w, point.unpenalised, objective.compute_margins(point.w)))
        return candidates

    def _evaluate_candidate(self, candidate: _CandidateSolution) -> Point:
        point = self.objective.evaluate_point(candidate.w, candidate.unpenalised, candidate.margins)
        point.cached_gradient = candidate.gradient
        return point

    def _attach_gradients(self, candidates: list[_CandidateSolution]) -> list[_CandidateSolution]:
        """Return `candidates` with loss gradients computed in one shared pass; a single one is unchanged."""
        if len(candidates) == 1:
            return candidates
        output_count = self.objective.loss.output_count
        loss_derivatives = np.empty((self._matrix.local_row_count, len(candidates), output_count))
        for index, candidate in enumerate(candidates):
            loss_derivatives[:, index] = self._evaluate_candidate(candidate).derivatives.loss_derivative.reshape(
                -1, output_count
            )
        gradients = self._matrix.transpose_matvec(
            loss_derivatives.reshape(len(loss_derivatives), len(candidates) * output_count)
        )
        return [
            candidate._replace(gradient=np.ascontiguousarray(gradient).reshape(candidate.w.shape))
            for candidate, gradient in zip(candidates, np.hsplit(gradients, len(candidates)), strict=True)
        ]

    def step(self) -> bool:
        """Move to the candidate for the current penalty, solving a new batch if none is pending. Collective.

        Return False if the working set does not fit in memory, or if a new solve leaves w unchanged.
        """
        l1 = self.objective.penalty.l1
        self._pending_candidates = [
            candidate for candidate in self._pending_candidates if candidate.l1 < l1 or math.isclose(candidate.l1, l1)
        ]
        is_solved = bool(self._pending_candidates) and math.isclose(self._pending_candidates[0].l1, l1)
        if not is_solved:
            self._pending_candidates = []
            if (features := self._select_working_set()) is None:
                self._matrix.cached_columns = None
                return False
            self.diagnostics["columns"] = len(features)
            self._pending_candidates = self._attach_gradients(self._solve_candidates(features))
        previous_point = self.point
        self.point = self._evaluate_candidate(self._pending_candidates.pop(0))
        return is_solved or bool(self._matrix.comm.allreduce_max((self.point.w != previous_point.w).any()))
