"""Newton's method with the exact Hessian of the columns whose curvature is largest relative to their penalty.

If there are few columns, this block covers all of them. It is the last fallback for smooth losses: expensive, but
insensitive to column scaling and near collinearity. With l1, a proximal step under the block Hessian determines the
signs, and conjugate gradients then solve on that support.
"""

import math
from dataclasses import replace

import numpy as np

from mpilin.linalg import costs, vectors
from mpilin.linalg.cholesky import Cholesky
from mpilin.linalg.matrix import Layout
from mpilin.options.training import Options
from mpilin.parallel import threads
from mpilin.parallel.memory import read_resident_bytes
from mpilin.problem.duality import compute_gap_divisor
from mpilin.problem.hessian import compute_exact_hessian
from mpilin.problem.loss import MarginLoss
from mpilin.problem.objective import Objective, Point
from mpilin.problem.unpenalised import UnpenalisedParameters
from mpilin.solvers.line_search import backtrack_step, search_wolfe_step
from mpilin.solvers.method import MemoryEstimate, ProblemSpec
from mpilin.solvers.newton.conjugate_gradients import InverseOperator, minimise_by_cg
from mpilin.solvers.newton.preconditioner import invert_diagonal
from mpilin.solvers.newton.truncated import MIN_FORCING_TERM, compute_noise_floor
from mpilin.solvers.proximal.face_descent import FaceDescent
from mpilin.solvers.proximal.newton_method import ModelStep, ProximalNewtonSolver
from mpilin.solvers.proximal.quadratic import minimise_quadratic
from mpilin.solvers.solver import State

_MAX_BLOCK_ENTRIES = 1536  # entries of w
_JITTER = 1e-14
# floor on the diagonal after profiling out unpenalised parameters, relative to the column curvature
_MIN_DIAGONAL_FRACTION = 1e-13
_MIN_BLOCK_ENTRIES = 192
_MAX_ROUNDS = 5
_PASSES_SAVED_PER_STEP = 30  # estimated saving from the exact Hessian

_NEGLIGIBLE_RIDGE_RATIO = 1e-8  # ridge divided by column curvature
# After _MAX_SHORT_STEPS steps of at most this length, the solver starts a continuation with capped row weights.
_SHORT_STEP_LENGTH = 0.5
_MAX_SHORT_STEPS = 5
_WEIGHT_CAP_GROWTH = 10.0  # ratio of consecutive caps
# A cap is finished when a long step leaves the objective above this fraction of its previous value.
_CONVERGED_VALUE_RATIO = 0.999
_MAX_STEPS_PER_CAP = 20


class BlockHessian:
    """A Hessian approximation that is exact on a block of w and diagonal elsewhere. Every method is collective."""

    def __init__(self, point: Point, is_free: np.ndarray, max_entries: int = _MAX_BLOCK_ENTRIES) -> None:
        """Form the block at `point` from at most `max_entries` entries; only those in `is_free` may change."""
        objective = point.objective
        output_count = point.objective.loss.output_count
        is_free = objective.matrix.sync_feature_vector(is_free)
        self._point = point
        self._is_free = is_free
        self._comm = point.vector_comm
        self._diagonal = np.broadcast_to(
            vectors.align_rows(point.compute_column_moments().curvature, point.w), point.w.shape
        )
        penalty_curvature = objective.penalty.ridge + objective.penalty.lasso**2 / max(
            point.value, np.finfo(float).tiny
        )
        curvature_ratio = (
            np.where(is_free, self._diagonal / np.where(penalty_curvature > 0, penalty_curvature, 1), -1)
            .reshape(-1, output_count)
            .max(axis=1)
        )
        features = np.flatnonzero(
            vectors.mask_top_k(self._comm, curvature_ratio, max_entries // output_count) & (curvature_ratio > 0)
        )
        entry_indices = (features[:, None] * output_count + np.arange(output_count)).ravel()
        self._entry_indices = entry_indices[is_free.ravel()[entry_indices]]
        self._rank_counts = self._comm.allgather(len(self._entry_indices))
        free_indices = np.flatnonzero(self._comm.allgatherv(is_free.ravel()[entry_indices]))
        self._hessian = compute_exact_hessian(point, features)[np.ix_(free_indices, free_indices)]
        diagonal = self._gather_block(self._diagonal)
        self._hessian[diagonal == 0] = self._hessian[:, diagonal == 0] = 0
        np.fill_diagonal(self._hessian, np.maximum(self._hessian.diagonal(), _MIN_DIAGONAL_FRACTION * diagonal))
        self.covers_all_entries = self._comm.allreduce_sum(np.count_nonzero(is_free & (self._diagonal > 0))) == len(
            free_indices
        )

    def _gather_block(self, vector: np.ndarray) -> np.ndarray:
        return self._comm.allgatherv(vector.flat[self._entry_indices], self._rank_counts)

    def _scatter_block(self, vector: np.ndarray, block: np.ndarray) -> np.ndarray:
        start = sum(self._rank_counts[: self._comm.rank])
        matrix = self._point.objective.matrix
        vector.flat[self._entry_indices] = matrix.comm.broadcast_if_heterogeneous(block)[
            start : start + len(self._entry_indices)
        ]
        return vector

    def build_inverse(self, face_mask: np.ndarray) -> InverseOperator:
        """Return the inverse operator of this Hessian plus the ridge, over the free entries in `face_mask`."""
        ridge = self._point.objective.penalty.ridge
        face_mask = face_mask & self._is_free
        hessian = self._hessian + np.diag(self._gather_block(ridge))
        fixed_indices = np.flatnonzero(~self._gather_block(face_mask))
        hessian[fixed_indices, fixed_indices] = 0
        factor = Cholesky(hessian, _JITTER)
        diagonal = face_mask * invert_diagonal(self._diagonal + ridge)
        return lambda residual: self._scatter_block(diagonal * residual, factor.solve(self._gather_block(residual)))

    def compute_prox(self, w: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Return the minimiser of the penalty plus the quadratic with this Hessian and `gradient` at `w`."""
        penalty = self._point.objective.penalty
        return self.compute_block_prox(
            w, gradient, np.where(self._is_free, penalty.prox(w, gradient, self._diagonal), w)
        )

    def compute_block_prox(self, w: np.ndarray, gradient: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Write the block's entries of `compute_prox(w, gradient)` to `out`, and return `out`."""
        penalty = self._point.objective.penalty
        block = self._gather_block(w)
        entry_penalty = penalty.make_entry_penalty(self._entry_indices)
        entry_penalty = entry_penalty._replace(table=self._comm.allgatherv(entry_penalty.table, self._rank_counts))
        hessian = self._hessian + np.diag(_JITTER * self._hessian.diagonal() + np.finfo(float).tiny)
        minimise_quadratic(hessian, self._gather_block(gradient), block, entry_penalty, np.ones(len(block)))
        return self._scatter_block(out, block)


def _estimate_block_bytes(entry_count: int, thread_count: int) -> int:
    return 8 * entry_count**2 * (4 + thread_count)


def compute_max_entries(point: Point, options: Options) -> int:
    """Return the size of the largest block that fits in `--memory`. Collective.

    The plan reserves no memory for a solver that runs only as a fallback.
    """
    entry_count = _MAX_BLOCK_ENTRIES
    if options.memory:
        available_bytes = -point.objective.matrix.comm.allreduce_max(read_resident_bytes() - options.memory)
        thread_count = int(point.objective.matrix.comm.allreduce_max(threads.get_thread_count()))
        while entry_count > _MIN_BLOCK_ENTRIES and _estimate_block_bytes(entry_count, thread_count) > available_bytes:
            entry_count //= 2
    return entry_count


def build_block_inverse(point: Point, max_entries: int) -> InverseOperator:
    """Return a preconditioner that is the exact inverse Hessian on up to `max_entries` entries. Collective."""
    full_mask = np.ones(point.w.shape, bool)
    return BlockHessian(point, full_mask, max_entries).build_inverse(full_mask)


def _refine_on_block(point: Point, hessian: BlockHessian) -> Point:
    """Return the point after a proximal step on the block only, or `point` if the step fails.

    The block's gradient is the most sensitive to changes of other entries, so it dominates the duality gap.
    """
    objective = point.objective
    gradient = point.loss_gradient
    step = hessian.compute_block_prox(point.w, gradient, point.w.copy()) - point.w
    slope = point.vector_comm.allreduce_sum(
        vectors.dot(gradient, step) + objective.penalty.compute_change(point.w, step)
    )
    accepted_step = backtrack_step(point, point.make_direction(step), slope) if slope < 0 else None
    return accepted_step[0] if accepted_step else point


def _compute_min_penalty_shift(w: np.ndarray, lasso: np.ndarray, ridge: np.ndarray) -> np.ndarray:
    """Return the shift to subtract from all outputs of each feature to minimise the penalty.

    This is the median formula of Li and Osher (2009).
    """
    output_count = w.shape[1]
    if not ridge.any():
        return np.sort(w)[:, [output_count // 2]]
    shifted_means = w.mean(axis=1, keepdims=True) + (lasso / ridge)[:, :1] * np.linspace(-1, 1, output_count + 1)
    return np.median(np.hstack([w, shifted_means]), axis=1, keepdims=True)


def _select_free_entries(point: Point) -> tuple[Point, np.ndarray]:
    """Return the point, possibly shifted, and a mask of the entries of w that a proximal step may change.

    Softmax is invariant to a common shift of a feature's outputs, so rounding error could cause an unbounded step in
    that direction. Unless the ridge determines that shift, it is optimised exactly and one output is then fixed.
    """
    objective = point.objective
    penalty = point.objective.penalty
    if not objective.loss.is_shift_invariant:
        return point, (point.w != 0) | (np.abs(point.loss_gradient) > penalty.lasso)
    is_flat = objective.matrix.sync_feature_vector(
        penalty.ridge[:, 0] <= _NEGLIGIBLE_RIDGE_RATIO * point.compute_column_moments().curvature
    )
    shift = is_flat[:, None] * _compute_min_penalty_shift(point.w, penalty.lasso, penalty.ridge)
    if point.vector_comm.allreduce_max(shift.any()):
        point = objective.evaluate_point(point.w - shift, point.unpenalised)
    is_free = (point.w != 0) | (np.abs(point.loss_gradient) > penalty.lasso)
    degenerate_features = np.flatnonzero(is_flat & is_free.all(axis=1))
    is_free[
        degenerate_features,
        np.lexsort((np.abs(point.loss_gradient[degenerate_features]), np.abs(point.w[degenerate_features])))[:, 0],
    ] = False
    return point, is_free


def _clip_row_weights(objective: Objective, max_weight: float) -> Objective:
    loss = objective.loss
    unpenalised = objective.unpenalised
    assert isinstance(loss, MarginLoss)
    loss = MarginLoss(loss.pointwise_loss, loss.y, np.minimum(loss.weight, max_weight))
    return replace(
        objective,
        loss=loss,
        unpenalised=UnpenalisedParameters(unpenalised.comm, loss, unpenalised.design, unpenalised.has_intercept),
    )


class BlockNewton(ProximalNewtonSolver):
    """The `block-newton` solver: Newton or proximal Newton steps, preconditioned by a `BlockHessian`."""

    unpenalised_tol = 1e-12
    _max_entries = 0  # set by the first `start`
    _hessian: BlockHessian  # exists only during a proximal step

    @classmethod
    def is_fastest(cls, spec: ProblemSpec) -> bool:
        """Return whether `spec` has l1, several outputs and an exact Hessian that is cheap to form.

        `prox-newton` treats the coupled outputs one at a time.
        """
        hessian_seconds = (
            spec.statistics.row_count
            * (spec.statistics.feature_count * spec.output_count) ** 2
            * costs.BLAS_FLOP_SECONDS
            / spec.worker_count
        )
        return (
            spec.has_l1
            and spec.output_count > 1
            and hessian_seconds
            <= _PASSES_SAVED_PER_STEP * (spec.estimate_pass_seconds("rows") + costs.PASS_OVERHEAD_SECONDS)
        )

    @classmethod
    def estimate_memory(cls, spec: ProblemSpec, layout: Layout) -> MemoryEstimate:
        """Return `base_memory` plus the dense block Hessian and its work arrays."""
        size = min(spec.statistics.feature_count * spec.output_count, _MAX_BLOCK_ENTRIES)
        return cls.base_memory._replace(other_bytes=_estimate_block_bytes(size, spec.thread_count))

    def get_fallback(self) -> None:
        """Return None: this is the last solver for smooth losses."""
        return None

    def start(self, point: Point, state: State) -> None:
        """Reset the continuation and, on the first call, choose the block size. Collective."""
        super().start(point, state)
        self._short_step_count = 0
        self._max_entries = self._max_entries or compute_max_entries(point, self.options)
        # The iterate of the continuation with capped row weights, and its remaining caps in decreasing order.
        self._continuation_point = point
        self._weight_caps = list[float]()

    def _take_smooth_step(self, point: Point) -> tuple[Point, float] | None:
        cg_result = minimise_by_cg(
            point,
            point.gradient,
            build_block_inverse(point, self._max_entries),
            MIN_FORCING_TERM,
            noise_floor=compute_noise_floor(point),
        )
        self.diagnostics["cg"] += cg_result.pass_count
        return search_wolfe_step(point, cg_result.direction, curvature_tolerance=0.1)

    def minimise_model(self, point: Point) -> ModelStep | None:
        """Alternate proximal steps under the block Hessian with Newton steps on the support. Collective."""
        model = FaceDescent.from_point(point, use_explicit_hessian=False)
        model.build_inverse = self._hessian.build_inverse
        for _ in range(1 if self._hessian.covers_all_entries else _MAX_ROUNDS):
            previous_decrease = model.decrease
            model.step_towards(self._hessian.compute_prox(model.w, model.loss_gradient))
            model.take_face_step()
            if model.decrease - previous_decrease <= 0.1 * model.decrease:
                break
        self.diagnostics["cg"] += model.pass_count
        return ModelStep(point.make_direction(model.w - point.w), -model.decrease) if model.decrease > 0 else None

    def _take_proximal_step(self, start_point: Point) -> tuple[Point, float] | None:
        point, is_free = _select_free_entries(start_point)
        self._hessian = BlockHessian(point, is_free, self._max_entries)
        accepted_step = self.take_newton_step(point)
        if accepted_step and not self._hessian.covers_all_entries:
            accepted_step = _refine_on_block(accepted_step[0], self._hessian), accepted_step[1]
        del self._hessian
        return accepted_step or ((point, 1.0) if point.value < start_point.value else None)

    def _take_step(self, point: Point) -> tuple[Point, float] | None:
        return self._take_proximal_step(point) if self.objective.penalty.l1 else self._take_smooth_step(point)

    def _plan_continuation(self) -> None:
        """Schedule increasing caps on the row weights, if those weights are large relative to the penalty.

        Heavy rows cross the breakpoints of the loss one at a time, and each crossing shortens a step. With capped
        weights, the influential rows lie well inside the curved region, and they stay there as the cap increases.
        """
        objective = self.objective
        comm = self.objective.matrix.row_comm
        weight = self.objective.loss.weight
        if not (objective.penalty and isinstance(objective.loss, MarginLoss)):
            return
        total_weight = comm.allreduce_sum(weight.sum())
        max_weight = comm.allreduce_max(weight.max(initial=0))
        min_cap = (
            _WEIGHT_CAP_GROWTH
            * compute_gap_divisor(self.point)
            / objective.matrix.row_count
            * min(total_weight / objective.value_at_zero, 1)
        )
        if max_weight > _WEIGHT_CAP_GROWTH * min_cap:
            self._continuation_point = objective.evaluate_origin()
            self._weight_caps = (
                max_weight / _WEIGHT_CAP_GROWTH ** np.arange(math.log(max_weight / min_cap, _WEIGHT_CAP_GROWTH) + 1)
            ).tolist()

    def _advance_continuation(self) -> None:
        objective = self.objective
        capped_point = _clip_row_weights(objective, self._weight_caps.pop()).evaluate_point(
            self._continuation_point.w, self._continuation_point.unpenalised
        )
        for _ in range(_MAX_STEPS_PER_CAP):
            if not (accepted_step := self._take_step(capped_point)):
                break
            previous_value = capped_point.value
            (capped_point, step_length) = accepted_step
            if step_length > _SHORT_STEP_LENGTH and capped_point.value > _CONVERGED_VALUE_RATIO * previous_value:
                break
        self._continuation_point = capped_point
        self.point = min(
            self.point,
            objective.evaluate_point(capped_point.w, capped_point.unpenalised),
            key=lambda point: point.value,
        )

    def step(self) -> bool:
        """Take one Newton step, or solve at the next weight cap; return False if the step fails. Collective."""
        self.diagnostics["cg"] = 0
        if self._weight_caps:
            self._advance_continuation()
            return True
        if not (accepted_step := self._take_step(self.point)):
            return False
        self.point, step_length = accepted_step
        if step_length <= _SHORT_STEP_LENGTH:
            self._short_step_count += 1
            if self._short_step_count == _MAX_SHORT_STEPS:
                self._plan_continuation()
        return True
