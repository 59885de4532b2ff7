"""Batched dual coordinate descent (Hsieh et al. 2008) for an unscaled ridge penalty on sparse rows.

Sixteen models share a cache line, one per SIMD lane. An epoch stores only the change of w since the last exact duality
gap, so float32 is sufficient. A free intercept is the Lagrange multiplier of the constraint that the duals sum to 0.
"""

import math
from collections.abc import Sequence

import numpy as np

from mpilin.jit.compile import inline, kernel
from mpilin.jit.random import shuffle_in_runs
from mpilin.jit.simd import add_vectors, allocate_aligned_zeros, load_vector, multiply_vector, store_vector
from mpilin.linalg import costs
from mpilin.linalg.model_products import multiply_models, multiply_models_transposed
from mpilin.linalg.storage.blocks import Block
from mpilin.problem.duality import balance_derivatives, compute_gap_divisor
from mpilin.problem.loss import PointwiseLoss
from mpilin.problem.problem import Problem
from mpilin.solvers.batch.evaluation import build_path_result, evaluate_initial_steps, evaluate_models
from mpilin.solvers.method import ProblemSpec
from mpilin.solvers.path_solver import ModelEntry, PathResult, PathSolver, Strengths, build_objectives

_LANE_COUNT = 16
# Fields of row_state. _MARGIN is from the last exact duality gap, and excludes the intercept.
_Y, _WEIGHT, _DUAL, _MARGIN = range(4)
_INVERSE_L2, _INTERCEPT, _CONSTRAINT_WEIGHT, _DUAL_INCREASE = range(4)  # fields of lane_state
_STATE_SIZE = 4 * _LANE_COUNT  # values in lane_state, and in one row of row_state
_CONSTRAINT_FRACTION = 0.1  # the constraint adds this fraction of the mean squared row norm to each row's
_MIN_FEATURES = 500  # from this many sparse features, rows overlap little enough for dual coordinate descent
_TYPICAL_EPOCHS = 10
_MAX_EPOCHS = 120  # per solve
_MAX_EPOCHS_PER_GAP_CHECK = 24
_MAX_GAP_ESTIMATE_RATIO = 1000
_EXACT_STEP_TOLERANCE = 1e-9


@inline
def _solve_dual_coordinate(
    pointwise_loss: PointwiseLoss, y: float, margin: float, dual: float, hessian_diagonal: float
) -> float:
    """Return the updated `dual`: exact where the loss is quadratic, otherwise a safe step from `max_curvature`."""
    base_margin = margin + hessian_diagonal * dual
    _, first_derivative, second_derivative = pointwise_loss.compute_derivatives(y, base_margin)
    new_dual = first_derivative / (1 + hessian_diagonal * second_derivative)
    error = pointwise_loss.compute_derivatives(y, base_margin - hessian_diagonal * new_dual)[1] - new_dual
    safe_dual = dual + (pointwise_loss.compute_derivatives(y, margin)[1] - dual) / (
        1 + hessian_diagonal * pointwise_loss.max_curvature
    )
    return new_dual if abs(error) <= _EXACT_STEP_TOLERANCE * abs(first_derivative) else safe_dual


@kernel
def _run_epoch(
    block: Block,
    pointwise_loss: PointwiseLoss,
    order: np.ndarray,
    row_state: np.ndarray,
    lane_state: np.ndarray,
    w_change: np.ndarray,
) -> None:
    lane_values = np.zeros(_LANE_COUNT, np.float32)
    zeros = np.zeros(_LANE_COUNT, np.float32)
    state = lane_state.copy()
    row_fields = np.empty((4, _LANE_COUNT))
    for order_index in range(len(order)):
        row = order[order_index]
        block.prefetch_major(order[min(order_index + 2, len(order) - 1)])
        start, stop = block.get_span(row)
        total = load_vector(zeros, 0, _LANE_COUNT)
        squared_norm = np.float32(0)
        for entry_index in range(start, stop):
            index, value = block.get_entry(row, entry_index)
            total = add_vectors(
                total, multiply_vector(value, load_vector(w_change, np.int64(index) * _LANE_COUNT, _LANE_COUNT))
            )
            squared_norm += np.float32(value) * np.float32(value)
        store_vector(lane_values, 0, total)
        store_vector(row_fields, 0, load_vector(row_state, row * _STATE_SIZE, _STATE_SIZE))
        change_count = 0
        for lane in range(_LANE_COUNT):
            weight = row_fields[_WEIGHT, lane]
            dual = row_fields[_DUAL, lane]
            hessian_diagonal = weight * (state[_INVERSE_L2, lane] * squared_norm + state[_CONSTRAINT_WEIGHT, lane])
            margin = row_fields[_MARGIN, lane] + lane_values[lane] + state[_INTERCEPT, lane]
            new_dual = _solve_dual_coordinate(pointwise_loss, row_fields[_Y, lane], margin, dual, hessian_diagonal)
            new_dual = new_dual if weight > 0 else dual
            step = weight * (new_dual - dual)
            row_fields[_DUAL, lane] = new_dual
            state[_INTERCEPT, lane] -= state[_CONSTRAINT_WEIGHT, lane] * step
            state[_DUAL_INCREASE, lane] += (
                step * (new_dual - dual) * (hessian_diagonal + 1 / pointwise_loss.max_curvature) / 2
            )
            lane_values[lane] = -state[_INVERSE_L2, lane] * step
            change_count += step != 0
        if change_count:
            store_vector(
                row_state,
                row * _STATE_SIZE + _DUAL * _LANE_COUNT,
                load_vector(row_fields, _DUAL * _LANE_COUNT, _LANE_COUNT),
            )
            steps = load_vector(lane_values, 0, _LANE_COUNT)
            for entry_index in range(start, stop):
                index, value = block.get_entry(row, entry_index)
                offset = np.int64(index) * _LANE_COUNT
                store_vector(
                    w_change,
                    offset,
                    add_vectors(load_vector(w_change, offset, _LANE_COUNT), multiply_vector(value, steps)),
                )
    store_vector(lane_state, 0, load_vector(state, 0, _STATE_SIZE))


class BatchDualCd(PathSolver):
    """A dual coordinate descent solver for up to 16 models, on a rank that stores all rows."""

    max_batch_size = _LANE_COUNT
    has_fixed_cost = True
    is_serial = True

    def __init__(self, problem: Problem, entries: Sequence[ModelEntry], spec: ProblemSpec, tol: float) -> None:
        super().__init__(problem, entries, spec, tol)
        matrix = problem.matrix
        self._objectives = build_objectives(problem, entries)
        entries = [entry._replace(initial_step=None) for entry in entries]  # the duals start at 0
        evaluations = evaluate_initial_steps(problem, entries, self._objectives, tol)
        self._intercepts = np.array([evaluation.unpenalised.sum() for evaluation in evaluations])
        self._weight = np.array([entry.weight for entry in entries])
        self._row_state = allocate_aligned_zeros((matrix.row_count, 4, _LANE_COUNT))  # the duals warm-start a path
        self._row_state[:, _Y] = 1
        self._row_state[:, _Y, : len(entries)] = np.transpose([objective.loss.y for objective in self._objectives])
        ones = np.ones(matrix.row_count)
        self._mean_squared_norm = (matrix.compute_moments(ones, ones)[2].sum() or 1) / matrix.row_count
        self._gap_estimate_ratio = 3.0  # last observed ratio of the duality gap to one epoch's dual increase
        self._epoch_count = 0

    @classmethod
    def supports_problem(cls, spec: ProblemSpec) -> bool:
        """Return whether `spec` has an unscaled ridge on many sparse features, and a loss of bounded curvature."""
        options = spec.options
        return (
            spec.is_pointwise_elastic_net
            and not (spec.has_l1 or spec.statistics.is_dense or options.standardize or options.penalty_factor)
            and spec.statistics.feature_count >= _MIN_FEATURES
            and math.isfinite(spec.family.pointwise_loss.max_curvature)  # type: ignore[union-attr]
        )

    @classmethod
    def estimate_seconds(cls, spec: ProblemSpec) -> float:
        """Return one lane's share of the epochs, each of which reads X twice."""
        statistics = spec.statistics
        epoch_seconds = 2 * costs.estimate_read_seconds(statistics.entry_count, False) / _LANE_COUNT
        return _TYPICAL_EPOCHS * (epoch_seconds + 3 * statistics.row_count * costs.VECTOR_ENTRY_SECONDS)

    def _compute_weighted_duals(self) -> np.ndarray:
        return self._weight * self._row_state[:, _DUAL, : len(self._weight)].T

    def _run_epochs(
        self, lane_state: np.ndarray, value: np.ndarray, dual_bound: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Run epochs until the estimated gap meets the tolerance; return the change of w and the last dual increase.

        The optimal objective value is assumed to lie between `dual_bound` and `value`.
        """
        matrix = self.problem.matrix
        row_state = self._row_state
        model_count = len(value)
        pointwise_loss = self.problem.family.pointwise_loss
        assert pointwise_loss is not None
        w_change = allocate_aligned_zeros((matrix.feature_count, _LANE_COUNT), np.float32)
        for _ in range(_MAX_EPOCHS_PER_GAP_CHECK):
            self._epoch_count += 1
            lane_state[_DUAL_INCREASE] = 0
            order = shuffle_in_runs(np.arange(len(row_state)), self.spec.options.seed + self._epoch_count)
            _run_epoch(matrix.get_row_major_block(), pointwise_loss, order, row_state, lane_state, w_change)
            dual_sum = np.einsum("ik,ik->k", row_state[:, _WEIGHT], row_state[:, _DUAL])
            lane_state[_INTERCEPT] -= lane_state[_CONSTRAINT_WEIGHT] * dual_sum
            dual_increase = (lane_state[_DUAL_INCREASE] + lane_state[_CONSTRAINT_WEIGHT] * dual_sum**2)[:model_count]
            dual_bound = dual_bound + lane_state[_DUAL_INCREASE, :model_count]
            if not (self._gap_estimate_ratio * dual_increase > self.tol * np.minimum(value, dual_bound)).any():
                break
        return w_change[:, :model_count].T, dual_increase

    def solve(self, strengths: Strengths) -> dict[int, PathResult]:
        """Alternate epochs with exact gap checks until the models of `strengths` converge, or `_MAX_EPOCHS`."""
        problem = self.problem
        model_count = len(self._objectives)
        l2 = np.array([strengths.get(index, (0, 1.0))[1] for index in range(model_count)])
        objectives = [objective.with_strengths(0, l2[index]) for index, objective in enumerate(self._objectives)]
        lane_state = np.zeros((4, _LANE_COUNT))
        lane_state[_INVERSE_L2, :model_count] = 1 / l2
        lane_state[_INTERCEPT, :model_count] = self._intercepts
        if problem.has_free_intercept:
            lane_state[_CONSTRAINT_WEIGHT] = lane_state[_INVERSE_L2] * _CONSTRAINT_FRACTION * self._mean_squared_norm
        w = np.zeros((model_count, problem.matrix.feature_count))
        margins = np.zeros(self._weight.shape) + (0 if problem.offset is None else problem.offset)
        value = np.array([objective.value_at_zero for objective in objectives])
        dual_bound = np.zeros(model_count)
        if self._epoch_count:
            w = multiply_models_transposed(problem.matrix, self._compute_weighted_duals()) / -l2[:, None]
            margins += multiply_models(problem.matrix, w)
            for index, objective in enumerate(objectives):
                intercept = self._intercepts[[index]][: problem.has_free_intercept]
                value[index] = dual_bound[index] = objective.evaluate_unprofiled(
                    w[index], intercept, margins[index]
                ).value
        results: dict[int, PathResult] = {}
        active = list(strengths)
        last_epoch = self._epoch_count + _MAX_EPOCHS
        while active and self._epoch_count < last_epoch:
            self._row_state[:, _MARGIN, :model_count] = margins.T
            self._row_state[:, _WEIGHT, :model_count] = self._weight.T * np.isin(np.arange(model_count), active)
            w_change, dual_increase = self._run_epochs(lane_state, value, dual_bound)
            w += w_change
            duals = self._compute_weighted_duals()[active]
            if problem.has_free_intercept:
                duals = np.array([balance_derivatives(problem.matrix.row_comm, model_duals) for model_duals in duals])
            intercepts = lane_state[_INTERCEPT, active, None][:, : problem.has_free_intercept]
            evaluations = evaluate_models(
                [objectives[index] for index in active], w[active], list(intercepts), self.tol, duals
            )
            for index, evaluation in zip(active.copy(), evaluations, strict=True):
                point, dual, *_ = evaluation
                gap = math.inf if dual is None else dual.compute_gap(point)
                is_converged = gap <= self.tol * compute_gap_divisor(point)
                if is_converged or dual is None or self._epoch_count >= last_epoch:
                    active.remove(index)
                    results |= (
                        {index: build_path_result(problem, evaluation, gap / compute_gap_divisor(point))}
                        if dual
                        else {}
                    )
                else:
                    ratio = min(2 * gap / max(dual_increase[index], np.finfo(float).tiny), _MAX_GAP_ESTIMATE_RATIO)
                    self._gap_estimate_ratio = max(self._gap_estimate_ratio, ratio)
                margins[index] = point.exact_margins
                value[index] = dual_bound[index] = point.value
                self._intercepts[index] = evaluation.unpenalised.sum()
        return results
