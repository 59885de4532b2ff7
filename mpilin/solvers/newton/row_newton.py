"""Kernelised Newton's method in the row space, for softmax with l2 and far more features than rows.

With l2 only, every iterate is w = X' a / ridge for some a of shape (rows, classes). The solver stores a and its margins
K a, where K = X X' / ridge, so inner iterations never form the much longer w. A step is the pair (K a, a), a gradient
is the pair (g, 0), and K acts as the preconditioner.
"""

import numpy as np

from mpilin.jit.compile import kernel
from mpilin.jit.intrinsics import LANE_COUNT, add_lanes
from mpilin.linalg import vectors
from mpilin.linalg.matrix import Layout
from mpilin.linalg.products import sum_partials
from mpilin.linalg.storage.blocks import Block, compute_thread_bounds
from mpilin.parallel import threads
from mpilin.problem.duality import DualPoint
from mpilin.problem.objective import Direction, Objective, Point
from mpilin.problem.unpenalised import ProfileState
from mpilin.solvers.line_search import search_by_secant
from mpilin.solvers.method import MemoryEstimate, ProblemSpec
from mpilin.solvers.newton.conjugate_gradients import minimise_by_cg
from mpilin.solvers.newton.truncated import compute_forcing_term, is_wide_and_sparse
from mpilin.solvers.solver import Solver, State

_MIN_FEATURES_PER_ROW = 4  # above this ratio, feature vectors cost more than the extra work on rows
_MAX_INNER_STEPS = 10  # between two reconstructions of w


@kernel
def _accumulate_kernel_product(
    block: Block, column_start: int, column_stop: int, ridge: np.ndarray, row_values: np.ndarray, out: np.ndarray
) -> None:
    padded_output_count = row_values.shape[1]
    total = np.empty(row_values.shape[1])
    for column in range(column_start, column_stop):
        start, stop = block.get_span(column)
        for lane_start in range(0, padded_output_count, LANE_COUNT):
            for lane in range(LANE_COUNT):
                total[lane_start + lane] = 0.0
            for entry_index in range(start, stop):
                row, value = block.get_entry(column, entry_index)
                add_lanes(total, lane_start, np.float64(value), row_values, row * padded_output_count + lane_start)
            for entry_index in range(start, stop):
                row, value = block.get_entry(column, entry_index)
                add_lanes(out, row * padded_output_count + lane_start, value / ridge[column], total, lane_start)


class _RowSpacePoint:
    """The objective at a pair (K a, a), replicated on every rank."""

    def __init__(self, objective: Objective, pair: np.ndarray, profile: ProfileState) -> None:
        self._objective = objective
        self.pair = pair
        self.profile = profile
        self.vector_comm = objective.matrix.comm.replica_comm
        self.value = profile.loss_value + self.vector_comm.allreduce_sum(vectors.dot(*pair)) / 2
        self.gradient = np.stack([profile.derivatives.loss_derivative + pair[1], np.zeros(pair[1].shape)])

    def make_zero_direction(self) -> Direction:
        return Direction(np.zeros(self.pair.shape), np.zeros(self.pair[0].shape), np.zeros(self.profile.values.shape))

    def hessian_matvec(self, w: np.ndarray, use_float32: bool = False) -> tuple[np.ndarray, Direction]:
        objective = self._objective
        derivatives = self.profile.derivatives
        margins, change = objective.unpenalised.propagate_margin_change(derivatives, self.profile.inverse_hessian, w[0])
        derivative_change = objective.loss.hessian_matvec(
            derivatives, margins, objective.unpenalised.get_auxiliary(change)
        )[0]
        return np.stack([derivative_change + w[1], np.zeros(derivative_change.shape)]), Direction(w, margins, change)

    def search_along(self, step: Direction) -> "_RowSpacePoint | None":
        unpenalised = self._objective.unpenalised
        start_profile = self.profile
        products = [vectors.dot(step.w[0], vector) for vector in (self.gradient[0], self.pair[1], step.w[1])]
        initial_slope, ridge_slope, ridge_curvature = self.vector_comm.allreduce_sums(*products)

        def evaluate_step(step_length: float) -> tuple[ProfileState, float, float]:
            trial = unpenalised.evaluate_loss(
                start_profile.margins + step_length * step.margins,
                start_profile.values + step_length * step.unpenalised,
            )
            ridge_value = (
                self.value - start_profile.loss_value + step_length * (ridge_slope + step_length * ridge_curvature / 2)
            )
            loss_slope = self.vector_comm.allreduce_sum(vectors.dot(trial.derivatives.loss_derivative, step.margins))
            return trial, trial.loss_value + ridge_value, loss_slope + ridge_slope + step_length * ridge_curvature

        accepted_step = search_by_secant(evaluate_step, self.value, initial_slope, curvature_tolerance=0.1)
        return accepted_step and _RowSpacePoint(
            self._objective, self.pair + accepted_step[1] * step.w, unpenalised.profile_out(accepted_step[0])
        )


class RowNewton(Solver):
    """The `row-newton` solver: truncated Newton steps on one coefficient per row and class."""

    splits = ("columns",)
    base_memory = MemoryEstimate(34, 10)
    _warm_start: tuple[np.ndarray, float] | None = None  # (a, l2) of the last step

    @classmethod
    def supports_problem(cls, spec: ProblemSpec) -> bool:
        """Return whether `spec` has several outputs and a pure l2 penalty."""
        return spec.output_count > 1 and spec.has_l2 and not spec.has_l1

    @classmethod
    def is_fastest(cls, spec: ProblemSpec) -> bool:
        """Return whether `spec` is wide and sparse, with over `_MIN_FEATURES_PER_ROW` features per row."""
        return (
            is_wide_and_sparse(spec)
            and spec.statistics.feature_count > _MIN_FEATURES_PER_ROW * spec.statistics.row_count
        )

    @classmethod
    def choose_layout(cls, spec: ProblemSpec, split: str) -> Layout:
        """Return a column-major layout, so that a product with K reads each column once."""
        return Layout(split, is_column_major=True)

    def get_fallback(self) -> str:
        """Return "newton", which optimises w directly."""
        return "newton"

    def _apply_kernel(self, gradient: np.ndarray) -> np.ndarray:
        """Return the pair (K g, g) for g = `gradient[0]`."""
        matrix = self.objective.matrix
        output_count = gradient.shape[2]
        padded_gradient = np.pad(matrix.sync_row_vector(gradient[0]), [(0, 0), (0, -output_count % LANE_COUNT)])
        block = matrix.get_column_major_block()

        def multiply_columns(start: int, stop: int) -> np.ndarray:
            out = np.zeros(padded_gradient.shape)
            _accumulate_kernel_product(block, start, stop, self._ridge, padded_gradient, out)
            return out

        product = sum_partials(
            threads.map_ranges(compute_thread_bounds(block, padded_gradient.size, output_count), multiply_columns)
        )
        return np.stack([matrix.column_comm.allreduce_sum_inplace(product)[:, :output_count], gradient[0]])

    def start(self, point: Point, state: State) -> None:
        """Initialise a from the previous penalty, from `state` or to 0; `point.w` is not used. Collective."""
        self.point = point
        self._relative_decrease = 1.0
        objective = point.objective
        unpenalised = point.objective.unpenalised
        self._ridge = objective.penalty.l2 * objective.penalty.ridge_scale[:, 0]
        self._dual: DualPoint | None = None
        pair = np.zeros((2, *point.margins.shape))
        if "rows" in state or self._warm_start:
            a, l2 = self._warm_start or (state["rows"], objective.penalty.l2)
            pair = self._apply_kernel(np.array([a * objective.penalty.l2 / l2]))
        margins = objective.add_offset(pair[0])
        values = unpenalised.compute_initial_values(margins)
        profile = unpenalised.profile_out(
            unpenalised.evaluate_loss(unpenalised.add_to_margins(margins, values), values)
        )
        self._row_point = _RowSpacePoint(objective, pair, profile)

    def step(self) -> bool:
        """Take Newton steps on a, then reconstruct w; return whether the objective decreased. Collective."""
        row_point = self._row_point
        objective = self.objective
        tol = self.tol or 0
        pass_count = 0
        for _ in range(_MAX_INNER_STEPS):
            cg_result = minimise_by_cg(
                row_point, row_point.gradient, self._apply_kernel, compute_forcing_term(self._relative_decrease)
            )
            if not (next_point := row_point.search_along(cg_result.direction)):
                break
            self._relative_decrease = abs(1 - next_point.value / row_point.value)
            row_point = next_point
            pass_count = pass_count + cg_result.pass_count
            if self._relative_decrease**2 < tol and self._estimate_gap(row_point) <= tol * row_point.value:
                break
        self._row_point = row_point
        self._warm_start = (row_point.pair[1], objective.penalty.l2)
        self.diagnostics = {"cg": pass_count}
        w = objective.matrix.transpose_matvec(row_point.pair[1])
        w /= self._ridge[:, None]
        # K squares the dynamic range of X, so the margins K a are inaccurate and are recomputed from w.
        new_point = objective.evaluate_point(w, row_point.profile.values)
        has_improved = new_point.value < self.point.value
        if has_improved:
            self.point = new_point
            self._dual = DualPoint.from_point(new_point)
        return has_improved

    def _estimate_gap(self, row_point: _RowSpacePoint) -> float:
        return (
            row_point.vector_comm.allreduce_sum(vectors.dot(row_point.gradient, self._apply_kernel(row_point.gradient)))
            / 2
        )

    def compute_dual(self) -> DualPoint | None:
        """Return the dual point of the last accepted step, or None before the first."""
        return self._dual

    def get_state(self) -> State:
        """Return the row coefficients a, of shape (rows, classes)."""
        return {"rows": self._row_point.pair[1]}
