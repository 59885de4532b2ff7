"""Dual coordinate descent: w = -X' duals / ridge, and each update optimises the dual variable of one row.

Hsieh et al., "A Dual Coordinate Descent Method for Large-scale Linear SVM" (2008). Each thread of each rank updates a
private copy of w with the curvature scaled by sigma, and the changes are summed (CoCoA+, Ma et al. 2015). An
unpenalised intercept is the Lagrange multiplier of the constraint that the duals sum to 0. If the convergence rate
projects too many epochs, as on correlated or badly scaled columns, the solver falls back to Newton's method.

Rows never move between ranks, so one rank's change of w may be cancelled by another's in every round. Each rank
therefore tracks its drift, the amount by which its change has exceeded the mean, and subtracts it from its private w.
"""

import math
from itertools import count

import numpy as np

from mpilin.jit.random import shuffle_in_runs
from mpilin.linalg import vectors
from mpilin.linalg.matrix import Layout
from mpilin.linalg.storage.blocks import CACHE_RESIDENT_SIZE
from mpilin.options.training import Options
from mpilin.parallel import threads
from mpilin.problem.duality import BestDualTracker, DualPoint, balance_derivatives
from mpilin.problem.loss import NO_PARAMETERS, LossDerivatives, MarginLoss, get_curvature_growth
from mpilin.problem.objective import Point
from mpilin.solvers.dual.sweep import (
    DualRows,
    DualSweepParameters,
    NewtonDualUpdate,
    mark_active_rows,
    merge_thread_copies,
    sweep_dual_rows,
)
from mpilin.solvers.method import MemoryEstimate, ProblemSpec
from mpilin.solvers.newton.truncated import is_wide_and_sparse
from mpilin.solvers.solver import DEFAULT_TOL, DistributedState, Solver, State, slice_local_rows

_MAX_AUTO_WORKERS = 4  # the epoch count grows with the worker count, whereas Newton's pass count does not
_MAX_EPOCHS_PER_STEP = 20  # between two exact gap evaluations
# Bound on the log of the curvature ratio within a Newton step that is accepted without a check.
_MAX_LOG_CURVATURE_CHANGE = 0.3
# The solver falls back if the convergence rate projects more remaining epochs than these limits.
_MAX_PROJECTED_EPOCHS = 25
_MAX_PROJECTED_EPOCHS_NONSMOOTH = 200
_MAX_STALLED_STEPS = 10  # it also falls back if this many steps reduce the gap by less than 1%
_RATE_WINDOW_FRACTION = 0.08  # window for measuring the convergence rate, as a fraction of the epoch limit
_MIN_RATE_RATIO = 0.3  # minimum ratio of the recent convergence rate to the mean rate
_DRIFT_GAIN = 0.25  # fraction of a round's deviation from the mean change that is added to the drift
_DRIFT_DECAY = 0.72  # fraction of the drift retained per round; gain + decay must be less than 1
_MAX_ROUNDS_PER_EPOCH = 32


class DualCd(Solver):
    """The `dual-cd` solver: parallel dual coordinate descent with shrinking, for l2 penalties."""

    splits = ("rows",)
    base_memory = MemoryEstimate(29, 9)
    always_falls_back = True

    def __init__(self, options: Options, tol: float | None) -> None:
        super().__init__(options, tol)
        self._last_duals: np.ndarray | None = None  # warm start for the next penalty of a path

    @classmethod
    def supports_problem(cls, spec: ProblemSpec) -> bool:
        """Return whether `spec` has a pure l2 penalty, a pointwise loss and no unpenalised features."""
        return spec.has_l2 and not (spec.has_l1 or spec.is_joint or spec.unpenalised_count)

    @classmethod
    def is_fastest(cls, spec: ProblemSpec) -> bool:
        """Return whether `spec` is wide, sparse and split by rows, with few workers and cheap synchronisation."""
        statistics = spec.statistics
        is_split_by_rows = spec.options.split == "rows" or spec.cheaper_split == "rows"
        if not (is_wide_and_sparse(spec) and is_split_by_rows and spec.worker_count <= _MAX_AUTO_WORKERS):
            return False
        if spec.options.auto_scale and spec.family.is_smooth and statistics.row_count > statistics.feature_count:
            return False  # numeric and indicator columns: tens of epochs, versus about ten Newton passes
        # Ranks must synchronise often, unless rows share few features. That is cheap if w is small relative to X.
        is_sync_cheap = (
            statistics.entry_count > 64 * statistics.feature_count
            or statistics.feature_count > 8 * statistics.row_count
        )
        return spec.rank_count == 1 or not spec.family.is_smooth or (spec.rank_count == 2 and is_sync_cheap)

    @classmethod
    def choose_layout(cls, spec: ProblemSpec, split: str) -> Layout:
        """Return a layout with replicated feature vectors, compacted only if w exceeds the cache."""
        return Layout(split, is_compact=spec.statistics.feature_count > CACHE_RESIDENT_SIZE)

    def get_fallback(self) -> str:
        """Return "newton" for a smooth loss, and "multipliers" for the hinge loss."""
        return "newton" if self.objective.family.is_smooth else "multipliers"

    @property
    def duals(self) -> np.ndarray:
        """A copy of the local rows' dual variables, which are weighted loss derivatives."""
        return self._rows.duals.copy()

    def start(self, point: Point, state: State) -> None:
        """Initialise the duals from `state`, the previous solve or `point`, and w from the duals. Collective."""
        objective = point.objective
        matrix = point.objective.matrix
        loss = point.objective.loss
        if "duals" in state:
            duals = slice_local_rows(objective, state["duals"])
        elif self._last_duals is not None:
            duals = self._last_duals
        else:
            duals = (
                point.derivatives.loss_derivative.copy()
                if point.w.any() and objective.family.is_smooth
                else np.zeros(len(loss.y))
            )
        self.point = point
        self._last_duals = duals
        offset = np.zeros(len(duals)) if objective.offset is None else objective.offset
        self._rows = DualRows(loss.y, loss.weight, offset, duals, np.full(len(duals), -1.0), point.margins.copy())
        self._thread_copies = np.empty((threads.get_thread_count(), matrix.local_column_count))
        self._w_drift = objective.make_zeros()
        self._dual_sum_drift = 0.0
        self._margin_radius = 1e100  # estimated bound on the remaining change of a margin
        scales = objective.penalty.ridge_scale
        self._inverse_ridge_scale = None if (scales == 1).all() else 1 / scales
        self._w = objective.make_zeros()
        if matrix.comm.allreduce_max(np.any(duals)):
            self._w = -matrix.transpose_matvec(duals) / objective.penalty.ridge
        self._intercept = float(point.unpenalised[0]) if objective.unpenalised.has_intercept else 0.0
        self._intercept_step_size = 0.0
        self._epoch_count = 0
        self._effective_epochs = 0.0
        self._gap_estimate_ratio = 1.0
        self._best_dual = BestDualTracker()
        self._gap_history = [(0.0, max(point.value, 1e-300))]  # (effective epochs, duality gap)

    def step(self) -> bool:
        """Run epochs up to the next exact gap evaluation, or return False if progress is too slow. Collective."""
        if self._is_stalled():
            return False
        self._run_epochs()
        return True

    def _is_stalled(self) -> bool:
        """Return whether the recent convergence rate projects too many epochs, or has slowed too much to project."""
        is_smooth = self.objective.family.is_smooth
        max_projected_epochs = _MAX_PROJECTED_EPOCHS if is_smooth else _MAX_PROJECTED_EPOCHS_NONSMOOTH
        (_, initial_gap) = self._gap_history[0]
        (effective_epochs, gap) = self._gap_history[-1]
        if len(self._gap_history) > _MAX_STALLED_STEPS and gap > 0.99 * self._gap_history[-1 - _MAX_STALLED_STEPS][1]:
            return True
        earlier_records = [
            record
            for record in self._gap_history
            if record[0] <= effective_epochs - max_projected_epochs * _RATE_WINDOW_FRACTION
        ]
        if not earlier_records:
            return False
        convergence_rate = math.log(earlier_records[-1][1] / gap) / (effective_epochs - earlier_records[-1][0])
        remaining_log_gap = math.log(gap / max((self.tol or DEFAULT_TOL) * self.point.value, 1e-300))
        has_slowed = is_smooth and convergence_rate < _MIN_RATE_RATIO * math.log(initial_gap / gap) / effective_epochs
        return has_slowed or remaining_log_gap > max_projected_epochs * convergence_rate

    def _run_epochs(self) -> None:
        """Run epochs until the gap estimate is small enough or decreases slowly, then compute the exact gap."""
        objective = self.objective
        comm = self.objective.matrix.comm
        margins = self._rows.margins
        gap = self.point.value - self._best_dual.lower_bound
        start_epochs = self._effective_epochs
        for epoch in count():
            duals = self.duals
            margin_change = margins.copy()
            active_rows = self._select_active_rows()
            active_count = comm.allreduce_sum(len(active_rows))
            self._effective_epochs += max(active_count / objective.matrix.row_count, 0.05)
            self._run_epoch(active_rows, active_count / objective.matrix.row_count)
            # The margins recorded during the sweep estimate the gap of about one epoch ago, without a pass over X.
            loss_value = objective.loss.compute_derivatives(margins, NO_PARAMETERS).value
            gap_estimate = (
                loss_value
                - objective.loss.compute_dual_value(LossDerivatives(0.0, duals, duals), 1.0)
                - duals @ margins
            )
            margin_change -= margins
            gap_estimate, loss_value, squared_change = comm.allreduce_sums(
                gap_estimate, loss_value, margin_change @ margin_change
            )
            self._margin_radius = 2 * math.sqrt(squared_change / max(active_count, 1))
            gap_ratio = max(gap_estimate, 0) / max(gap, 1e-300)
            gap = gap_estimate
            target_gap = (
                (self.tol or 0)
                * (loss_value + comm.broadcast_if_heterogeneous(objective.penalty.compute_value(self._w)))
                / self._gap_estimate_ratio
            )
            is_slow = epoch >= 4 and gap_ratio > 0.8 and self._effective_epochs - start_epochs > 2
            if (
                not gap_estimate * min(gap_ratio, 1) > target_gap
                or is_slow
                or self._effective_epochs - start_epochs >= _MAX_EPOCHS_PER_STEP
            ):
                break
        self._evaluate_gap()
        self._gap_estimate_ratio = np.clip(
            self._gap_history[-1][1] / max(gap_estimate * min(gap_ratio, 1), 1e-300), 1, 100
        )

    def _select_active_rows(self) -> np.ndarray:
        """Return the rows to sweep after shrinking.

        A row on a linear segment of the loss is skipped until an exact gap evaluation finds that it has left it.
        """
        loss = self.objective.loss
        rows = self._rows
        assert isinstance(loss, MarginLoss)
        is_active = rows.weight > 0
        if self._epoch_count > 1 and math.isinf(get_curvature_growth(loss.pointwise_loss)):
            threads.map_slices(
                mark_active_rows,
                (*rows[:2], rows.duals, rows.margins, is_active),
                loss.pointwise_loss,
                self._margin_radius,
            )
        return np.flatnonzero(is_active)

    def _run_epoch(self, active_rows: np.ndarray, active_fraction: float) -> None:
        """Sweep the local `active_rows` once; `active_fraction` is the global fraction of active rows.

        Workers with fixed rows would drift to different w and converge slowly. Rows are therefore reshuffled among
        threads every epoch, and workers synchronise as often as is cheap for the length of w.
        """
        objective = self.objective
        matrix = self.objective.matrix
        self._epoch_count += 1
        seed = (self.options.seed * 65537 + matrix.comm.rank) % 2**40 * 1000003 + self._epoch_count
        entries_per_rank = active_fraction * matrix.entry_count / matrix.comm.size
        min_entries = max(threads.GRAIN_SIZE, matrix.local_column_count)
        partition_count = threads.choose_partition_count(entries_per_rank, min_entries)
        worker_count = matrix.comm.allreduce_sum(partition_count)
        round_count = (
            1
            if worker_count == 1
            else int(
                np.clip(
                    entries_per_rank * matrix.comm.size / worker_count / (2 * min_entries), 1, _MAX_ROUNDS_PER_EPOCH
                )
            )
        )
        # Any sigma > worker_count / 2 converges, like over-relaxation below 2, but oscillations take rounds to decay.
        sigma = max(1.0, worker_count / (1 + 0.02 ** (1 / round_count)))
        row_chunks = np.array_split(shuffle_in_runs(active_rows, seed), round_count * partition_count)
        for chunk_start in range(0, len(row_chunks), partition_count):
            self._run_round(row_chunks[chunk_start : chunk_start + partition_count], worker_count, sigma)
        if objective.unpenalised.has_intercept:
            rows = self._rows
            dual_sum, squared_norm_sum, total_weight = matrix.comm.allreduce_sums(
                rows.duals.sum(), np.maximum(rows.squared_norms, 0).sum(), rows.weight.sum()
            )
            self._intercept_step_size = 0.03 * (squared_norm_sum or 1) / matrix.row_count / objective.penalty.l2
            # Hinge duals are bounded, so under strong l2 the intercept would otherwise converge slowly.
            if not objective.family.is_smooth:
                self._intercept_step_size = max(self._intercept_step_size, 1 / total_weight)
            self._intercept -= self._intercept_step_size * dual_sum * (self._epoch_count > 1)

    def _run_round(self, row_chunks: list[np.ndarray], worker_count: float, sigma: float) -> None:
        objective = self.objective
        matrix = self.objective.matrix
        w = self._w
        rank_count = self.objective.matrix.comm.size
        assert isinstance(objective.loss, MarginLoss)
        pointwise_loss = objective.loss.pointwise_loss
        copies = w[None] if worker_count == 1 else self._thread_copies[: len(row_chunks)]
        update_rule = objective.family.nonsmooth_loss or NewtonDualUpdate(
            pointwise_loss, _MAX_LOG_CURVATURE_CHANGE / get_curvature_growth(pointwise_loss)
        )
        parameters = DualSweepParameters(
            sigma / objective.penalty.l2,
            self._intercept + sigma * self._intercept_step_size * self._dual_sum_drift / len(row_chunks),
            sigma * self._intercept_step_size,
        )

        def sweep_chunk(chunk_index: int) -> float:
            copies[chunk_index] = w
            if rank_count > 1:
                vectors.add_scaled_inplace(copies[chunk_index], -sigma / len(row_chunks), self._w_drift)
            return sweep_dual_rows(
                matrix.get_row_major_block(),
                update_rule,
                row_chunks[chunk_index],
                self._rows,
                copies[chunk_index],
                self._inverse_ridge_scale,
                parameters,
            )

        dual_changes = threads.run_partitions(sweep_chunk, len(row_chunks))
        if worker_count > 1:  # each private w changed by `sigma` times the amount that its dual updates imply
            w_factor = 1 / rank_count - len(row_chunks) / sigma
            threads.map_even_ranges(
                len(w),
                lambda start, stop: merge_thread_copies(start, stop, copies, w_factor, 1 / sigma, w),
                len(row_chunks),
            )
        if rank_count > 1:
            # The earlier drift has already been subtracted from w, so its factor includes the gain.
            vectors.add_scaled_inplace(self._w_drift, _DRIFT_GAIN, w, _DRIFT_DECAY + _DRIFT_GAIN)
            vectors.add_scaled_inplace(self._w_drift, -_DRIFT_GAIN / rank_count, matrix.comm.allreduce_sum_inplace(w))
        if objective.unpenalised.has_intercept:
            total_change = matrix.comm.allreduce_sum(sum(dual_changes))
            self._intercept -= self._intercept_step_size * total_change
            self._dual_sum_drift = _DRIFT_DECAY * self._dual_sum_drift + _DRIFT_GAIN * (
                sum(dual_changes) - total_change / rank_count
            )

    def _evaluate_gap(self) -> None:
        objective = self.objective
        w = self._w.copy()
        duals = (
            balance_derivatives(objective.matrix.row_comm, self.duals)
            if objective.unpenalised.has_intercept
            else self.duals
        )
        margins, product = objective.matrix.compute_both_products(w, duals)
        point = objective.evaluate_point(
            w, np.full(objective.unpenalised.size, self._intercept), objective.add_offset(margins)
        )
        self._rows.margins[:] = point.margins
        self.point = min(self.point, point, key=lambda point: point.value)
        self._best_dual.update(DualPoint.from_derivatives(objective, duals, product), self.point)
        self._gap_history.append((self._effective_epochs, max(self.point.value - self._best_dual.lower_bound, 1e-300)))
        self.diagnostics = {"epochs": self._epoch_count}

    def compute_dual(self) -> DualPoint | None:
        """Return the dual point with the highest lower bound so far."""
        return self._best_dual.dual

    def get_state(self) -> State:
        """Return the dual variables of the local rows."""
        return {"duals": DistributedState(self.duals)}
