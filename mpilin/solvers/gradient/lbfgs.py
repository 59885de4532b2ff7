"""Limited-memory BFGS (Nocedal 1980), orthant-wise with an l1 penalty (Andrew and Gao 2007).

The total work is independent of the rank count, and an update takes one pass over X. A rejected trial still adds a
correction pair, so there is no line search. One iteration is a round of updates, restricted to the columns or rows
that are active at its start.
"""

import math

import numpy as np

from mpilin.jit.compile import inline, kernel
from mpilin.linalg import vectors
from mpilin.linalg.matrix import Layout
from mpilin.options.training import Options
from mpilin.parallel import threads
from mpilin.problem.objective import Direction, Point
from mpilin.solvers.dual.dual_cd import DualCd
from mpilin.solvers.gradient import restriction
from mpilin.solvers.gradient.flat_objective import FlatIterate, FlatObjective, supports_fused_pass
from mpilin.solvers.gradient.history import MAX_CORRECTION_PAIRS, LbfgsHistory
from mpilin.solvers.gradient.initial_hessian import build_initial_hessian
from mpilin.solvers.gradient.restriction import Restriction
from mpilin.solvers.line_search import ARMIJO_FACTOR, RELATIVE_NOISE, backtrack_step
from mpilin.solvers.method import MemoryEstimate, ProblemSpec
from mpilin.solvers.newton.preconditioner import invert_diagonal
from mpilin.solvers.newton.truncated import is_wide_and_sparse
from mpilin.solvers.solver import Solver, State

# Early rounds have fewer updates, because the curvature is still changing.
_INITIAL_ROUND_UPDATES = 4
_MAX_ROUND_UPDATES = 16
_FLOAT32_ROUND_UPDATES = 48  # the float64 evaluation that ends a round costs as much as several float32 updates
# With l2 only, refreshing the diagonal earlier degrades the correction pairs more than it helps.
_MIN_ROUNDS_BEFORE_REFRESH = 4
_MAX_FAILED_TRIALS = 30  # consecutive
_CANCELLATION_THRESHOLD = 1e-6  # smaller relative changes are computed from derivatives, to avoid cancellation
_MIN_FLOAT32_GAP = 1e-7  # smallest relative gap attainable with float32 products
_MARGIN_RADIUS_FACTOR = 2  # multiple of the RMS margin change in the last round
# With l1 on collinear columns, the objective converges while the gap stays large; `block-newton` then closes it.
# The gap counts as stalled if it exceeds both these multiples: of a round's decrease, and of the objective.
_STALL_GAP_TO_DECREASE_RATIO = 1000
_STALL_RELATIVE_GAP = 0.1
_MIN_ROUNDS_BEFORE_STALL = 3  # rounds at one penalty before the gap can count as stalled
_MIN_AUTO_WORKERS = 5  # with this many workers, L-BFGS is faster than methods that need fewer passes on one core
_INDEX_BYTES = 4  # bytes per entry if every value is 1, so that only indices are stored
_MIN_AUTO_OUTPUTS = 32  # with fewer outputs, Newton can afford one Cholesky factor per class, and needs fewer passes


@inline
def _compute_l1_subgradient(x: float, gradient: float, lasso: float) -> float:
    """Return the derivative of the l1 term in the orthant of `x` or, if `x` is 0, of `-gradient`."""
    return lasso * np.sign(x if x != 0 else -gradient)


@kernel
def _compute_orthant_gradient(
    x: np.ndarray,
    smooth_gradient: np.ndarray,
    lasso: np.ndarray,
    inverse_diagonal: np.ndarray,
    gradient: np.ndarray,
    masked_inverse: np.ndarray,
) -> None:
    """Write the smooth gradient plus the orthant's l1 derivative to `gradient`.

    Also write `inverse_diagonal` to `masked_inverse`, with 0 for each entry that the l1 penalty keeps at 0.
    """
    for index in range(len(x)):
        gradient[index] = smooth_gradient[index] + _compute_l1_subgradient(
            x[index], smooth_gradient[index], lasso[index]
        )
        masked_inverse[index] = inverse_diagonal[index] * (
            (x[index] != 0) | (abs(smooth_gradient[index]) > lasso[index]) | (lasso[index] == 0)
        )


@kernel
def _step_in_orthant(
    x: np.ndarray, smooth_gradient: np.ndarray, lasso: np.ndarray, step: np.ndarray, step_length: float
) -> None:
    """Overwrite `step` with `x + step_length * step`, setting entries that leave the orthant to 0."""
    for index in range(len(x)):
        new_value = x[index] + step_length * step[index]
        step[index] = (
            0.0
            if new_value * _compute_l1_subgradient(x[index], smooth_gradient[index], lasso[index]) < 0
            else new_value
        )


def _has_faster_two_rank_solver(spec: ProblemSpec) -> bool:
    """Return whether another solver is faster than L-BFGS on two ranks.

    With l1, `prox-newton` is faster on a path, with more features than rows, and on indicator columns, which are often
    collinear. Without l1, the alternative is `dual-cd`.
    """
    statistics = spec.statistics
    if spec.has_l1:
        return (
            spec.options.has_path
            or statistics.feature_count > statistics.row_count
            or statistics.bytes_per_entry <= _INDEX_BYTES
        )
    return DualCd.is_fastest(spec)


class Lbfgs(Solver):
    """The `lbfgs` solver: rounds of preconditioned L-BFGS updates on a restricted problem."""

    base_memory = MemoryEstimate(17, 2 * MAX_CORRECTION_PAIRS + 16)

    def __init__(self, options: Options, tol: float | None) -> None:
        super().__init__(options, tol)
        self._features: np.ndarray | None = None  # feature indices of the last round; None means all
        self._history: LbfgsHistory | None = None
        self._round_count = 0
        self._margin_radius = math.inf

    @classmethod
    def supports_problem(cls, spec: ProblemSpec) -> bool:
        """Return whether the loss is smooth; an l1 penalty is allowed."""
        return spec.family.is_smooth

    @classmethod
    def is_fastest(cls, spec: ProblemSpec) -> bool:
        """Return whether `spec` is dense l2 softmax with many classes, or wide and sparse with enough workers."""
        if spec.statistics.is_dense:
            return (
                spec.output_count >= _MIN_AUTO_OUTPUTS
                and spec.has_l2
                and not spec.has_l1
                and spec.options.stop == "gap"
            )
        is_split_by_rows = spec.options.split == "rows" or spec.cheaper_split == "rows"
        has_many_workers = spec.worker_count >= _MIN_AUTO_WORKERS or spec.rank_count > 2
        is_fastest_on_two_ranks = (
            spec.rank_count == 2 and spec.output_count == 1 and not _has_faster_two_rank_solver(spec)
        )
        return (
            is_wide_and_sparse(spec)
            and (spec.has_l1 or spec.has_l2)
            and is_split_by_rows
            and (has_many_workers or is_fastest_on_two_ranks)
        )

    @classmethod
    def choose_layout(cls, spec: ProblemSpec, split: str) -> Layout:
        """Return the default layout, with `output_count` entries per feature in the partitioned vectors."""
        return Layout(split, splits_vectors=True, is_compact=True, output_count=spec.output_count)

    @classmethod
    def estimate_memory(cls, spec: ProblemSpec, layout: Layout) -> MemoryEstimate:
        """Return `base_memory`, plus a partial copy of X if rounds may be restricted to columns or rows."""
        copies_submatrix = spec.has_l1 or not (spec.family.link != "identity" or spec.family.is_quadratic)
        return cls.base_memory._replace(copies_of_x=1 + restriction.MAX_COPY_FRACTION * copies_submatrix)

    def get_fallback(self) -> str:
        """Return "block-newton" with an l1 penalty, and otherwise "newton"."""
        return "block-newton" if self.objective.penalty.l1 else "newton"

    def start(self, point: Point, state: State) -> None:
        """Start at `point`, keeping the correction pairs from the previous penalty of a path. Collective."""
        self.point = point
        self._gap_estimate_ratio = 1.0
        self._use_float32 = point.w.ndim > 1 and point.objective.matrix.is_dense
        self._use_float32 &= bool(point.objective.penalty)
        self._is_hessian_stale, self._is_gap_stalled, self._start_round = True, False, self._round_count
        if point.cached_gradient is None:
            point.compute_column_moments()  # computes the gradient in the same pass

    def _refresh_initial_hessian(self) -> None:
        self._initial_hessian = build_initial_hessian(self.point, self.options.seed)
        if self._initial_hessian.whitening is not None:  # a new whitening matrix changes the coordinates
            self._history = None

    def _restrict_problem(self) -> Restriction:
        point = self.point
        objective = self.objective
        if not objective.matrix.supports_subsetting or self._initial_hessian.whitening is not None:
            return Restriction(objective)
        if objective.penalty.l1:
            return restriction.restrict_to_columns(point, self._features)
        return (
            restriction.restrict_to_rows(point, self._margin_radius)
            if supports_fused_pass(objective)
            else Restriction(objective)
        )

    def _prepare_round(self, subproblem: Restriction) -> tuple[FlatObjective, LbfgsHistory]:
        point = self.point
        previous_features = self._features
        self._features = subproblem.features
        flat_objective = FlatObjective(point, subproblem, self._initial_hessian, self._use_float32)
        sizes = len(flat_objective.initial_iterate.x), flat_objective.intercept_count
        if self._history is None:
            self._history = LbfgsHistory(point.vector_comm, *sizes)
        elif previous_features is not subproblem.features:
            entry_indices = np.arange(point.w.size).reshape(point.w.shape)
            intercept_indices = point.w.size + np.arange(flat_objective.intercept_count)
            old_indices, new_indices = (
                np.append(entry_indices if features is None else entry_indices[features], intercept_indices)
                for features in (previous_features, subproblem.features)
            )
            self._history = self._history.remap_entries(
                *sizes, *np.intersect1d(old_indices, new_indices, True, return_indices=True)[1:]
            )
        return flat_objective, self._history

    @staticmethod
    def _compute_trial_x(
        flat_objective: FlatObjective, history: LbfgsHistory, iterate: FlatIterate, step_length: float
    ) -> np.ndarray:
        if (lasso := flat_objective.lasso) is None:
            return vectors.add_scaled(
                iterate.x,
                step_length,
                history.compute_direction(
                    iterate.gradient, flat_objective.inverse_diagonal, flat_objective.rank_one_term
                ),
            )
        gradient, masked_inverse = np.empty((2, len(lasso)))
        threads.map_slices(
            _compute_orthant_gradient,
            (iterate.x, iterate.gradient, lasso, flat_objective.inverse_diagonal, gradient, masked_inverse),
            cost=2,
        )
        x = history.compute_direction(gradient, masked_inverse, flat_objective.rank_one_term)
        threads.map_slices(_step_in_orthant, (iterate.x, iterate.gradient, lasso, x), step_length, cost=2)
        return x

    def _step_along_means(self, flat_objective: FlatObjective) -> np.ndarray:
        """Return x after the optimal step along the column means, the minimum-ridge way to set the mean margin.

        Diagonal scaling would also assign that shift to rare columns, which is slow to undo if columns are collinear.
        """
        iterate = flat_objective.initial_iterate
        rank_one_term = flat_objective.rank_one_term
        assert rank_one_term is not None
        pairs = (
            (rank_one_term, iterate.gradient),
            (rank_one_term, rank_one_term),
            (rank_one_term, vectors.scale_rows(invert_diagonal(flat_objective.inverse_diagonal), rank_one_term)),
        )
        slope, squared_norm, diagonal_curvature = flat_objective.objective.compute_dots(*pairs)
        return vectors.add_scaled(iterate.x, -slope / (squared_norm**2 + diagonal_curvature or 1), rank_one_term)

    def _run_round(self, flat_objective: FlatObjective, history: LbfgsHistory) -> FlatIterate:
        iterate = flat_objective.initial_iterate
        comm = self.point.vector_comm
        step_length = 1.0
        pass_count = 0
        max_updates = min(_INITIAL_ROUND_UPDATES << min(self._round_count, _MAX_ROUND_UPDATES), _MAX_ROUND_UPDATES)
        if self._use_float32 and self._round_count:
            max_updates = _FLOAT32_ROUND_UPDATES
        self._estimated_gap = math.inf
        if not (self._round_count or self.point.objective.penalty.l1 or flat_objective.rank_one_term is None):
            iterate = min(
                iterate,
                flat_objective.evaluate_iterate(self._step_along_means(flat_objective)),
                key=lambda candidate: candidate.value,
            )
            pass_count = 1
        while pass_count < max_updates or (
            iterate is flat_objective.initial_iterate and pass_count < _MAX_FAILED_TRIALS
        ):
            trial = flat_objective.evaluate_iterate(
                self._compute_trial_x(flat_objective, history, iterate, step_length)
            )
            pass_count = pass_count + 1
            if not trial.value < 10 * iterate.value:  # curvature measured this far away is not informative
                step_length /= 16
                continue
            slope, curvature = comm.allreduce_sums(
                *history.record_pair(iterate.x, trial.x, iterate.gradient, trial.gradient)
            )
            objective_change = trial.value - iterate.value
            if abs(objective_change) <= _CANCELLATION_THRESHOLD * iterate.value:
                objective_change = slope + curvature / 2
            if not objective_change <= ARMIJO_FACTOR * slope < 0:
                step_length /= 2
                continue
            iterate = trial
            step_length = 1.0
            self._estimated_gap = flat_objective.estimate_gap(trial)
            if self._estimated_gap * self._gap_estimate_ratio <= max(
                (self.tol or 0) * iterate.value, self.inner_tolerance
            ):
                break
        self.diagnostics = {
            "passes": pass_count
            * flat_objective.objective.matrix.entry_count
            / max(self.objective.matrix.entry_count, 1)
        }
        return iterate

    def _expand_iterate(self, iterate: FlatIterate, subproblem: Restriction) -> Point | None:
        point = self.point
        objective = self.objective
        w = iterate.w
        exact_margins = iterate.margins
        if subproblem.features is not None:
            w = objective.expand_features(iterate.w, subproblem.features)
            exact_margins = subproblem.objective.compute_margins(iterate.w) if exact_margins is None else exact_margins
        new_point = iterate.point or objective.evaluate_point(w, iterate.unpenalised, exact_margins)
        if subproblem.objective is objective and iterate.margins is not None and not len(iterate.unpenalised):
            new_point.cached_gradient = iterate.loss_gradient
        # The objective can increase if excluded rows have left their linear segment of the loss.
        if subproblem.rows is not None and new_point.value > point.value * (1 + RELATIVE_NOISE):
            step = Direction(w - point.w, new_point.margins - point.margins, new_point.unpenalised - point.unpenalised)
            backtracked_step = backtrack_step(point, step, objective.dot(point.gradient, step.w), 0.5)
            self._margin_radius *= 2
            return backtracked_step and backtracked_step[0]
        if point.w.ndim == 1 and not objective.penalty.l1:
            margin_change = vectors.add_scaled(new_point.margins, -1, point.margins)
            squared_change = objective.matrix.row_comm.allreduce_sum(vectors.dot(margin_change, margin_change))
            self._margin_radius = _MARGIN_RADIUS_FACTOR * math.sqrt(squared_change / objective.matrix.row_count)
        return new_point

    def step(self) -> bool:
        """Run one round of updates, and clear the history if none is accepted. Collective.

        Return False if a round fails in float64 with an empty history, or if the gap stalls under `--solver auto`.
        """
        if self._is_gap_stalled and self.options.solver == "auto":
            return False
        previous_value = self.point.value
        can_restart = bool(self._history) or self._use_float32
        if self._is_hessian_stale:
            self._refresh_initial_hessian()
        flat_objective, history = self._prepare_round(subproblem := self._restrict_problem())
        iterate = self._run_round(flat_objective, history)
        new_point = None if iterate is flat_objective.initial_iterate else self._expand_iterate(iterate, subproblem)
        if new_point is None:
            history.clear()
            self._use_float32 = False
            self._is_hessian_stale = True
            return can_restart
        self.point, self._round_count = new_point, self._round_count + 1
        self._is_hessian_stale = self._should_refresh_hessian()
        if self._is_hessian_stale and new_point.cached_gradient is None:
            new_point.compute_column_moments()  # computes the gradient in the same pass
        if self.objective.penalty:
            self._update_from_gap(previous_value, subproblem)
        return True

    def _should_refresh_hessian(self) -> bool:
        """Return whether the round count is a power of 2 and has reached the minimum for a refresh."""
        min_rounds = (
            1
            if self.objective.penalty.l1 or self._initial_hessian.whitening is not None
            else _MIN_ROUNDS_BEFORE_REFRESH
        )
        return self._round_count.bit_count() == 1 and self._round_count >= min_rounds

    def _update_from_gap(self, previous_value: float, subproblem: Restriction) -> None:
        gap = self.compute_gap()
        value = self.point.value
        has_min_rounds = (
            bool(self.objective.penalty.l1) and self._round_count >= self._start_round + _MIN_ROUNDS_BEFORE_STALL
        )
        self._is_gap_stalled = has_min_rounds and gap > max(
            _STALL_GAP_TO_DECREASE_RATIO * (previous_value - value), _STALL_RELATIVE_GAP * previous_value
        )
        self._use_float32 &= gap > _MIN_FLOAT32_GAP * value
        if subproblem.objective is self.objective:
            self._gap_estimate_ratio = float(np.clip(gap / max(self._estimated_gap, 1e-300), 1, 100))
