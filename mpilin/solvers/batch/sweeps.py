"""Batched proximal Newton steps for the elastic net by coordinate descent, with eight models per sweep.

The models share one working set, which costs little if they are folds or resamples of one target. A row's curvature
and change of loss derivative affect only the search direction, so they are float32 and, for all eight SIMD lanes,
fill one cache line.
"""

from functools import cached_property

import numpy as np

from mpilin.jit.compile import kernel
from mpilin.jit.simd import add_vectors, allocate_aligned_zeros, load_vector, multiply_vector, store_vector
from mpilin.linalg import costs
from mpilin.linalg.model_products import LANE_COUNT, pack_lanes
from mpilin.linalg.storage.blocks import Block
from mpilin.problem.penalties.elastic_net import apply_soft_threshold
from mpilin.solvers.batch.evaluation import Parameters, estimate_iteration_seconds
from mpilin.solvers.batch.prox_newton import COLUMN_RULE, BatchProxNewton, ModelState
from mpilin.solvers.method import ProblemSpec

# Fields of column_state. _SUM and _SQUARES are weighted by the rows' curvature.
_W, _GRADIENT, _LASSO, _RIDGE, _SUM, _SQUARES = range(6)
_DERIVATIVE_SCALE, _CURVATURE_SUM, _SHIFT, _MAX_VIOLATION = range(4)  # fields of lane_state
_SWEEP_THRESHOLD = 0.95  # the |gradient| / l1 penalty above which a column is swept
_MAX_SWEEPS = 50  # per Newton step
_FORCING_TERM = 0.03  # fraction of the first sweep's KKT violation at which the sweeps stop
_TINY = np.finfo(float).tiny


@kernel
def _compute_column_moments(
    block: Block, column_indices: np.ndarray, row_state: np.ndarray, curvature_sum: np.ndarray, column_state: np.ndarray
) -> None:
    lane_values = np.zeros((2, LANE_COUNT), np.float32)
    zeros = np.zeros(LANE_COUNT, np.float32)
    for k in range(len(column_indices)):
        linear_sum = square_sum = load_vector(zeros, 0, LANE_COUNT)
        start, stop = block.get_span(column_indices[k])
        for entry_index in range(start, stop):
            row, value = block.get_entry(column_indices[k], entry_index)
            term = multiply_vector(value, load_vector(row_state, (2 * np.int64(row) + 1) * LANE_COUNT, LANE_COUNT))
            linear_sum = add_vectors(linear_sum, term)
            square_sum = add_vectors(square_sum, multiply_vector(value, term))
        store_vector(lane_values, 0, linear_sum)
        store_vector(lane_values, LANE_COUNT, square_sum)
        for lane in range(LANE_COUNT):
            total = np.float64(lane_values[0, lane])
            squares = np.float64(lane_values[1, lane])
            column_state[k, _SUM, lane] = total
            column_state[k, _SQUARES, lane] = (
                max(squares - total * total / curvature_sum[lane], 1e-4 * squares) + 1e-100
            )


@kernel
def _sweep_columns(
    block: Block,
    order: np.ndarray,
    column_indices: np.ndarray,
    column_state: np.ndarray,
    row_state: np.ndarray,
    lane_state: np.ndarray,
) -> None:
    lane_values = np.zeros(LANE_COUNT, np.float32)
    zeros = np.zeros(LANE_COUNT, np.float32)
    for order_index in range(len(order)):
        k = order[order_index]
        block.prefetch_major(column_indices[order[min(order_index + 1, len(order) - 1)]])
        column = column_indices[k]
        total = load_vector(zeros, 0, LANE_COUNT)
        start, stop = block.get_span(column)
        for entry_index in range(start, stop):
            row, value = block.get_entry(column, entry_index)
            total = add_vectors(
                total, multiply_vector(value, load_vector(row_state, 2 * np.int64(row) * LANE_COUNT, LANE_COUNT))
            )
        store_vector(lane_values, 0, total)
        has_changed = False
        for lane in range(LANE_COUNT):
            w = column_state[k, _W, lane]
            curvature = column_state[k, _SQUARES, lane]
            lasso = column_state[k, _LASSO, lane]
            gradient = column_state[k, _GRADIENT, lane] + lane_state[_DERIVATIVE_SCALE, lane] * lane_values[lane]
            gradient -= lane_state[_SHIFT, lane] / lane_state[_CURVATURE_SUM, lane] * column_state[k, _SUM, lane]
            hessian_diagonal = curvature + column_state[k, _RIDGE, lane]
            new_w = apply_soft_threshold(curvature * w - gradient, lasso) / hessian_diagonal
            column_state[k, _W, lane] = new_w
            lane_values[lane] = (new_w - w) / lane_state[_DERIVATIVE_SCALE, lane]
            lane_state[_SHIFT, lane] += (new_w - w) * column_state[k, _SUM, lane]
            lane_state[_MAX_VIOLATION, lane] = max(
                lane_state[_MAX_VIOLATION, lane], abs(new_w - w) * hessian_diagonal / lasso
            )
            has_changed |= new_w != w
        if has_changed:
            steps = load_vector(lane_values, 0, LANE_COUNT)
            for entry_index in range(start, stop):
                row, value = block.get_entry(column, entry_index)
                row_offset = 2 * np.int64(row) * LANE_COUNT
                change = multiply_vector(
                    multiply_vector(value, steps), load_vector(row_state, row_offset + LANE_COUNT, LANE_COUNT)
                )
                store_vector(row_state, row_offset, add_vectors(load_vector(row_state, row_offset, LANE_COUNT), change))


@kernel
def _compute_screening_scores(
    block: Block,
    gradient_bounds: np.ndarray,
    duals: np.ndarray,
    scale: np.ndarray,
    l1: np.ndarray,
    threshold: float,
    out: np.ndarray,
) -> None:
    """Write each column's largest |gradient| / l1 penalty over the models to `out`.

    A column whose `gradient_bounds` entry is too small for the working set is not read, and gets 0.
    """
    lane_values = np.zeros(LANE_COUNT)
    zeros = np.zeros(LANE_COUNT)
    for column in range(len(out)):
        out[column] = 0.0
        min_penalty = np.inf
        for lane in range(len(l1)):
            min_penalty = min(min_penalty, l1[lane] * scale[lane, column])
        if gradient_bounds[column] > threshold * min_penalty:
            total = load_vector(zeros, 0, LANE_COUNT)
            start, stop = block.get_span(column)
            for entry_index in range(start, stop):
                row, value = block.get_entry(column, entry_index)
                total = add_vectors(
                    total, multiply_vector(value, load_vector(duals, np.int64(row) * LANE_COUNT, LANE_COUNT))
                )
            store_vector(lane_values, 0, total)
            for lane in range(len(l1)):
                out[column] = max(out[column], abs(lane_values[lane]) / (l1[lane] * scale[lane, column]))


@kernel
def _compute_column_l1_norms(block: Block, out: np.ndarray) -> None:
    for column in range(len(out)):
        start, stop = block.get_span(column)
        for entry_index in range(start, stop):
            out[column] += abs(np.float64(block.get_entry(column, entry_index)[1]))


class BatchSweepNewton(BatchProxNewton):
    """The batched method for a pointwise loss with l1 and many active features, on one rank's column-major X."""

    max_batch_size = LANE_COUNT
    has_fixed_cost = True
    is_serial = True
    is_column_major = True

    @classmethod
    def supports_problem(cls, spec: ProblemSpec) -> bool:
        """Return whether `spec` has l1, and a pointwise loss with at most an intercept."""
        return spec.has_l1 and spec.is_pointwise_elastic_net

    @classmethod
    def estimate_seconds(cls, spec: ProblemSpec) -> float:
        """Return the time of a few iterations, whose sweeps read the working set about ten times."""
        read_seconds = costs.estimate_read_seconds(spec.statistics.entry_count, False) / LANE_COUNT
        return spec.cold_start_factor * 4 * (estimate_iteration_seconds(spec) + 10 * read_seconds)

    @cached_property
    def _column_l1_norms(self) -> np.ndarray:
        norms = np.zeros(self.problem.matrix.feature_count)
        _compute_column_l1_norms(self.problem.matrix.get_column_major_block(), norms)
        return norms

    @cached_property
    def _lasso_scales(self) -> np.ndarray:
        return np.array([objective.penalty.lasso_scale for objective in self.objectives])

    def screen_columns(self, models: list[ModelState]) -> np.ndarray:
        """Return the screening scores without reading the columns whose entries are too few or small to matter."""
        duals = np.zeros((len(self.models), self.problem.matrix.row_count, 1))
        l1 = np.full(len(self.models), np.inf)
        for model in models:
            duals[model.index, :, 0] = model.evaluation.dual.derivatives.loss_derivative  # type: ignore[union-attr]
            l1[model.index] = model.objective.penalty.l1
        gradient_bounds = self._column_l1_norms * max(duals.max(), -duals.min())
        if self.columns is not None:
            gradient_bounds[self.columns] = 0
        scores = np.empty(len(gradient_bounds))
        block = self.problem.matrix.get_column_major_block()
        _compute_screening_scores(
            block, gradient_bounds, pack_lanes(duals)[0], self._lasso_scales, l1, COLUMN_RULE.threshold, scores
        )
        return scores

    def minimise_approximations(self, models: list[ModelState]) -> list[Parameters | None]:
        """Sweep the columns that are active or nearly so in any of `models`, until the violations have fallen."""
        block = models[0].objective.matrix.get_column_major_block()
        model_count = len(models)
        points = [model.evaluation.point for model in models]
        w = np.array([model.w for model in models])
        gradient = np.array([model.evaluation.loss_gradient for model in models])
        lasso = np.array([model.objective.penalty.lasso for model in models])
        column_indices = np.flatnonzero(((w != 0) | (np.abs(gradient) > _SWEEP_THRESHOLD * lasso)).any(axis=0))
        row_state = allocate_aligned_zeros((block.minor_size, 2, LANE_COUNT), np.float32)
        lane_state = np.ones((4, LANE_COUNT))
        lane_state[_SHIFT] = 0
        for lane, point in enumerate(points):
            derivatives = point.derivatives
            row_state[:, 1, lane] = derivatives.curvature
            # Scale the derivatives into float32's range.
            squares = derivatives.loss_derivative @ derivatives.loss_derivative
            lane_state[_DERIVATIVE_SCALE, lane] = np.sqrt(squares / block.minor_size) + 1e-100
            lane_state[_CURVATURE_SUM, lane] = derivatives.curvature.sum() + _TINY if len(point.unpenalised) else np.inf
        column_state = np.zeros((len(column_indices), 6, LANE_COUNT))
        column_state[:, _LASSO] = 1
        ridge = np.array([model.objective.penalty.ridge for model in models])
        for field_index, values in ((_W, w), (_GRADIENT, gradient), (_LASSO, lasso), (_RIDGE, ridge)):
            column_state[:, field_index, :model_count] = values[:, column_indices].T
        _compute_column_moments(block, column_indices, row_state, lane_state[_CURVATURE_SUM], column_state)
        # A relative KKT violation v gives a duality gap of about v times the l1 penalty term.
        l1_terms = np.einsum("mj,mj->m", lasso, np.abs(w)) + _TINY
        tolerance = np.minimum(self.tol * np.array([point.value for point in points]) / l1_terms, self.tol**0.5)
        rng = np.random.default_rng(self.spec.options.seed)
        for sweep in range(_MAX_SWEEPS):
            lane_state[_MAX_VIOLATION] = 0
            order = rng.permutation(len(column_indices))
            _sweep_columns(block, order, column_indices, column_state, row_state, lane_state)
            if sweep == 0:
                tolerance = np.maximum(tolerance, _FORCING_TERM * lane_state[_MAX_VIOLATION, :model_count])
            if (lane_state[_MAX_VIOLATION, :model_count] <= tolerance).all():
                break
        w[:, column_indices] = column_state[:, _W, :model_count].T
        intercept_steps = -lane_state[_SHIFT] / lane_state[_CURVATURE_SUM]
        return [
            (w[lane], model.evaluation.unpenalised + intercept_steps[lane]) if np.isfinite(w[lane]).all() else None
            for lane, model in enumerate(models)
        ]
