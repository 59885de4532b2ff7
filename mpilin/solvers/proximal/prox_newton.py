"""Proximal Newton: minimise a quadratic model of the loss plus the penalty on a working set, then backtrack.

As in Yuan, Ho and Lin, "An Improved GLMNET for L1-regularized Logistic Regression" (2012). Separate blocks (threads,
ranks, classes) are updated concurrently and combined by one allreduce. Their curvature is scaled by sigma, the measured
interference between them, and momentum compensates for the shorter steps. Every iterate results from
soft-thresholding, so zeros are exact.
"""

import math
from typing import NamedTuple

import numpy as np

from mpilin.jit.compile import kernel
from mpilin.linalg import vectors
from mpilin.linalg.matrix import Layout
from mpilin.linalg.storage.blocks import Block
from mpilin.parallel import threads
from mpilin.problem.hessian import compute_sampled_hessian
from mpilin.problem.objective import Direction, Point
from mpilin.solvers.method import MAX_CHOLESKY_FEATURES, MemoryEstimate, ProblemSpec
from mpilin.solvers.momentum import Momentum
from mpilin.solvers.newton.preconditioner import clamp_sampled_diagonal, estimate_hessian_bytes
from mpilin.solvers.proximal.hessian_subsolver import HessianSubsolver
from mpilin.solvers.proximal.newton_method import ModelStep, ProximalNewtonSolver
from mpilin.solvers.proximal.sweep_subsolver import SweepSubsolver
from mpilin.solvers.proximal.working_set import SubproblemSolver, WorkingSet
from mpilin.solvers.solver import State

_MIN_FEATURE_LIMIT = 256  # up to this many features count as few, regardless of the row count
_MIN_SAMPLE_ROWS_PER_FEATURE = 8  # for a stable sampled Hessian
_SAMPLING_FLOPS_PER_ENTRY = 50  # multiply-adds per entry of X for a sampled Hessian, equivalent to a few passes
_MAX_ROUNDS = 100
# Forcing terms far from the optimum, near the optimum, and for a quadratic loss.
_MAX_FORCING_TERM = 0.5
_MIN_FORCING_TERM = 0.01
_QUADRATIC_FORCING_TERM = 1e-3
_REFINEMENT_THRESHOLD = 3e-3  # relative decrease per step below which `refine_solution` is worth its cost
_MAX_UNREFINED_ROUNDS = 20  # later rounds always try `refine_solution`
_TOL_REDUCTION_FACTOR = 0.1  # tightens the inner tolerance if a step starts within it but the gap is too large
_SIGMA_DECAY = 0.9
_SIGMA_GROWTH = 1.5


def _has_few_features(row_count: int, feature_count: int) -> bool:
    return feature_count <= min(MAX_CHOLESKY_FEATURES, max(row_count, _MIN_FEATURE_LIMIT))


@kernel
def _compute_quadratic_change(
    margins: np.ndarray, derivative: np.ndarray, new_margins: np.ndarray, new_derivative: np.ndarray
) -> float:
    total = 0.0
    for row in range(len(derivative)):
        total += (new_derivative[row] + derivative[row]) * (new_margins[row] - margins[row]) / 2
    return total


class _SubproblemIterate(NamedTuple):
    w: np.ndarray  # restricted to the working set
    margins: np.ndarray  # X (w - point.w)
    derivative_change: np.ndarray  # first-order change of the loss derivatives for `margins`

    def extrapolate_from(self, previous: "_SubproblemIterate", momentum: float) -> "_SubproblemIterate":
        pairs = zip(self, previous, strict=True)
        return _SubproblemIterate(
            *(vectors.add_scaled(value, -momentum, previous_value, 1 + momentum) for value, previous_value in pairs)
        )


class ProxNewton(ProximalNewtonSolver):
    """The `prox-newton` solver: proximal Newton steps computed by column sweeps or from an explicit Hessian."""

    base_memory = MemoryEstimate(20, 9)
    _columns: tuple[Block, int] | None = None
    _full_hessian: np.ndarray | None = None  # for a quadratic loss; reused along a path
    _sigma = 1.0

    @classmethod
    def is_fastest(cls, spec: ProblemSpec) -> bool:
        """Return whether `spec` has an l1 penalty."""
        return spec.has_l1

    @classmethod
    def choose_split(cls, spec: ProblemSpec) -> str:
        """Return "rows" if there are few enough features for an explicit Hessian, and otherwise "columns"."""
        return "rows" if _has_few_features(spec.statistics.row_count, spec.statistics.feature_count) else "columns"

    @classmethod
    def choose_layout(cls, spec: ProblemSpec, split: str) -> Layout:
        """Return a compact column-major layout for a column split or many features on one rank, else row-major."""
        is_column_major = split == "columns" or (
            spec.rank_count == 1 and not _has_few_features(spec.statistics.row_count, spec.statistics.feature_count)
        )
        return Layout(split, is_column_major=is_column_major, is_compact=is_column_major)

    @classmethod
    def estimate_memory(cls, spec: ProblemSpec, layout: Layout) -> MemoryEstimate:
        """Return `base_memory` plus, for a row-major layout, a transposed copy of X or explicit Hessians."""
        if layout.is_column_major:
            return cls.base_memory
        # With many features, `_build_subsolver` keeps a transposed copy of X.
        if not _has_few_features(spec.statistics.row_count, spec.statistics.feature_count):
            return cls.base_memory.add(copies_of_x=0 if spec.statistics.is_streamed else 1)
        return cls.base_memory.add(other_bytes=estimate_hessian_bytes(spec, spec.statistics.feature_count))

    def start(self, point: Point, state: State) -> None:
        """Start at `point` or, on a path, at an extrapolation if its objective is lower. Collective."""
        super().start(point, state)
        self._step_count = 0
        self._relative_decrease = 1.0  # the last step's decrease, as a fraction of the objective
        self._inner_tol = self.tol or 0.0

    def _build_subsolver(self, working_set: WorkingSet) -> SubproblemSolver:
        point = self.point
        objective = self.objective
        matrix = self.objective.matrix
        seed = self.options.seed
        if matrix.is_column_major or not _has_few_features(matrix.row_count, matrix.feature_count - 1):
            self._columns = self._columns or matrix.gather_full_columns()
            return SweepSubsolver(point, working_set, self._columns, seed, self._step_count)
        if objective.family.is_quadratic and self.options.has_path:
            if self._full_hessian is None:
                self._full_hessian = compute_sampled_hessian(objective, point.derivatives.curvature, None)
            hessian = self._full_hessian[np.ix_(working_set.features, working_set.features)]
            return HessianSubsolver(point, working_set, [hessian], objective.has_diagonal_curvature)
        size = len(working_set.w) / objective.loss.output_count + 1
        sample_size = (
            max(_MIN_SAMPLE_ROWS_PER_FEATURE * size, _SAMPLING_FLOPS_PER_ENTRY * matrix.entry_count / size**2)
            if matrix.is_dense
            else math.inf
        )
        hessians = []
        for output, curvature in enumerate(np.ascontiguousarray(np.atleast_2d(point.derivatives.curvature.T))):
            features = working_set.features[working_set.get_output_slice(output)]
            hessian = compute_sampled_hessian(objective, curvature, features, sample_size, seed)
            hessians.append(
                clamp_sampled_diagonal(point, hessian, features) if sample_size < matrix.row_count else hessian
            )
        return HessianSubsolver(
            point, working_set, hessians, objective.has_diagonal_curvature and sample_size >= matrix.row_count
        )

    def _apply_update(
        self, origin: _SubproblemIterate, w: np.ndarray, margins: np.ndarray
    ) -> tuple[_SubproblemIterate, float]:
        """Return the iterate at `w`, and this rank's term of the exact curvature along the step from `origin`.

        `margins` is the margin change of that step.
        """
        derivative_change = self.point.compute_derivative_change(
            Direction(w, *self.point.propagate_margin_change(margins))
        )
        iterate = _SubproblemIterate(
            w,
            vectors.add_scaled(origin.margins, 1, margins),
            vectors.add_scaled(origin.derivative_change, 1, derivative_change),
        )
        return iterate, vectors.dot(derivative_change, margins)

    def _compute_decrease(
        self, working_set: WorkingSet, old_iterate: _SubproblemIterate, new_iterate: _SubproblemIterate
    ) -> float:
        matrix = self.objective.matrix
        quadratic_change = sum(
            threads.map_slices(
                _compute_quadratic_change, [array.ravel() for array in (*old_iterate[1:], *new_iterate[1:])]
            )
        )
        return -matrix.row_comm.allreduce_sum(quadratic_change) - matrix.vector_comm.allreduce_sum(
            working_set.compute_linear_change(old_iterate.w, new_iterate.w)
        )

    def _refine_iterate(
        self, working_set: WorkingSet, subsolver: SubproblemSolver, iterate: _SubproblemIterate
    ) -> _SubproblemIterate:
        w = subsolver.refine_solution(iterate.w, iterate.derivative_change)
        if w is None:
            return iterate
        refined_iterate = self._apply_update(iterate, w, subsolver.compute_margins(w - iterate.w))[0]
        return refined_iterate if self._compute_decrease(working_set, iterate, refined_iterate) > 0 else iterate

    def _compute_forcing_term(self) -> float:
        # For a quadratic loss the model is exact, and along a path the working set is rarely wrong.
        if self.objective.family.is_quadratic:
            return _QUADRATIC_FORCING_TERM if self.prediction is None else 0.0
        return min(_MAX_FORCING_TERM, max(_MIN_FORCING_TERM, 3 * math.sqrt(self._relative_decrease)))

    def _run_rounds(self, working_set: WorkingSet, subsolver: SubproblemSolver) -> _SubproblemIterate:
        point = self.point
        matrix = self.objective.matrix
        forcing = self._compute_forcing_term()
        current = origin = _SubproblemIterate(
            working_set.w, np.zeros(point.margins.shape), np.zeros(point.margins.shape)
        )
        if self._step_count == 1 and self.prediction is not None and not subsolver.minimises_blocks:
            candidate = self.objective.penalty.clip_to_face(
                working_set.w, self.prediction[0].flat[working_set.entry_indices]
            )
            origin = self._apply_update(current, candidate, subsolver.compute_margins(candidate - working_set.w))[0]
        is_near_optimum = self._relative_decrease < _REFINEMENT_THRESHOLD and not self.objective.family.is_quadratic
        is_single_round = subsolver.minimises_blocks and subsolver.is_exact
        is_single_round |= forcing >= _MAX_FORCING_TERM and (subsolver.minimises_blocks or working_set.is_truncated)
        decrease = 0.0
        momentum = Momentum(delay_steps=1)
        for round_count in range(1, _MAX_ROUNDS + 1):
            sigma = 1.0 if subsolver.is_exact else self._sigma
            is_extrapolated = origin is not current
            update = subsolver.compute_update(
                origin.w, origin.derivative_change if is_extrapolated or decrease else None, sigma
            )
            if round_count == 1 and not is_extrapolated and update.violation <= working_set.violation_tolerance:
                self._inner_tol *= _TOL_REDUCTION_FACTOR
            iterate, curvature = self._apply_update(origin, update.w, update.margins)
            curvature_ratio = (
                matrix.row_comm.allreduce_sum(curvature) / update.curvature if update.curvature > 0 else 1.0
            )
            if is_near_optimum or round_count > _MAX_UNREFINED_ROUNDS:
                iterate = self._refine_iterate(working_set, subsolver, iterate)
            round_decrease = self._compute_decrease(working_set, current, iterate)
            self._sigma = max(1.0, curvature_ratio, _SIGMA_DECAY * sigma)
            momentum.record_step(round_decrease > 0)
            previous = current
            if round_decrease > 0:
                current = iterate
                decrease = decrease + round_decrease
                if (
                    is_single_round
                    or update.violation <= working_set.violation_tolerance
                    or round_count * round_decrease <= forcing * decrease
                ):
                    break
            elif not is_extrapolated:
                if curvature_ratio <= sigma:
                    break  # any further decrease is below rounding error
                self._sigma = max(self._sigma, _SIGMA_GROWTH * sigma)
            origin = current.extrapolate_from(previous, momentum.factor) if momentum.factor else current
        self.diagnostics = {
            "working_set": int(matrix.vector_comm.allreduce_sum(len(working_set.w))),
            "sweeps": round_count,
        }
        self.diagnostics["passes"] = round_count * subsolver.entries_per_round / max(matrix.entry_count, 1)
        return current

    def minimise_model(self, point: Point) -> ModelStep | None:
        """Minimise the model at the current `point` on a new working set; None if w is unchanged. Collective."""
        working_set = WorkingSet(point, self._inner_tol)
        comm = self.point.vector_comm
        self._step_count += 1
        subsolver = self._build_subsolver(working_set)
        iterate = self._run_rounds(working_set, subsolver)
        has_moved, slope = comm.allreduce_sums(
            (iterate.w != working_set.w).any(), working_set.compute_linear_change(working_set.w, iterate.w)
        )
        if not has_moved:
            return None
        change = np.zeros(point.w.shape)
        change.flat[working_set.entry_indices] = iterate.w - working_set.w
        margins = subsolver.compute_exact_margins(iterate.w - working_set.w, iterate.margins)
        return ModelStep(Direction(change, *point.propagate_margin_change(margins)), min(slope, 0))

    def step(self) -> bool:
        """Take one proximal Newton step; return False if it fails. Collective."""
        if accepted_step := self.take_newton_step(self.point):
            self._relative_decrease = abs(1 - accepted_step[0].value / self.point.value)
            self.point = accepted_step[0]
        return accepted_step is not None
