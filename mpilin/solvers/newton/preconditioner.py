"""Preconditioners for conjugate gradients: a scaled diagonal, and Cholesky factors of a sampled Hessian."""

import math

import numpy as np

from mpilin.linalg import costs, vectors
from mpilin.linalg.cholesky import Cholesky
from mpilin.parallel import threads
from mpilin.problem.hessian import compute_sampled_hessian
from mpilin.problem.objective import Objective, Point
from mpilin.solvers.method import ProblemSpec
from mpilin.solvers.newton.conjugate_gradients import InverseOperator

_FACTOR_BUDGET_PASSES = 10
_ROWS_PER_FEATURE_RANGE = 4, 256  # minimum and maximum in the initial sample
_MIN_BUDGET_BYTES = 1 << 26
# A sampled Hessian is noisy. Without a penalty, collinear columns leave a null direction that amplifies rounding error.
_SAMPLED_JITTER = 1e-6
_PENALISED_JITTER = 1e-12
_UNPENALISED_JITTER = 1e-8


def _compute_affordable_bytes(feature_count: int, output_count: int, shard_bytes: float) -> float:
    """Return the bytes of one factor per output, a Hessian and a partial sum, or 0 if they exceed the budget."""
    required_bytes = 8 * feature_count**2 * (output_count + 2)
    return required_bytes if required_bytes <= max(shard_bytes / 2, _MIN_BUDGET_BYTES) else 0


def estimate_hessian_bytes(spec: ProblemSpec, size: int) -> float:
    """Return the peak bytes of summing and factoring a `size` x `size` Hessian for each output.

    Each thread holds a partial sum, a batch of rows and their product.
    """
    return 8 * size**2 * (spec.output_count + 1 + 3 * spec.thread_count)


def estimate_factor_bytes(spec: ProblemSpec) -> float:
    """Return the peak bytes per rank of a `SampledFactor` for `spec`, or 0 if it would exceed its budget."""
    statistics = spec.statistics
    is_affordable = _compute_affordable_bytes(
        statistics.feature_count,
        spec.output_count,
        statistics.entry_count * statistics.bytes_per_entry / spec.rank_count,
    )
    return estimate_hessian_bytes(spec, statistics.feature_count) if is_affordable else 0


def _get_first_output(array: np.ndarray) -> np.ndarray:
    return array if array.ndim == 1 else array[:, 0]


def compute_diagonal_weight(point: Point) -> float:
    """Return the weight, in [0.01, 1], of diag(X'DX) in the diagonal preconditioner. Collective.

    With more features than the rows can determine, most eigenvalues equal the ridge, and scaling by the full diagonal
    would disperse that cluster. The weight therefore decreases as the rescaled features outnumber the rows.
    """
    objective = point.objective
    curvature = point.compute_column_moments().curvature
    if not objective.penalty.l2:
        return 1.0
    ridge = _get_first_output(objective.penalty.ridge)
    partial_sums = threads.map_slices(
        lambda curvature, ridge: np.sum(curvature / (curvature + ridge)), (curvature, ridge)
    )
    rescaled_count = objective.matrix.vector_comm.allreduce_sum(sum(partial_sums))
    return float(np.clip((objective.matrix.row_count / max(rescaled_count, 1)) ** 2 / 30, 0.01, 1))


def invert_diagonal(diagonal: np.ndarray) -> np.ndarray:
    """Return `1 / diagonal`, with 0 wherever `diagonal` is not positive."""
    out = np.zeros(diagonal.shape)
    threads.map_slices(lambda chunk, out_chunk: np.divide(1, chunk, out=out_chunk, where=chunk > 0), (diagonal, out))
    return out


def build_diagonal_inverse(point: Point) -> InverseOperator:
    """Return the operator that divides by the ridge plus the weighted column curvature at `point`. Collective."""
    inverse = invert_diagonal(
        _get_first_output(point.objective.penalty.ridge)
        + compute_diagonal_weight(point) * point.compute_column_moments().curvature
    )
    return lambda residual: vectors.scale_rows(inverse, residual)


def clamp_sampled_diagonal(point: Point, hessian: np.ndarray, feature_indices: np.ndarray | slice) -> np.ndarray:
    """Raise the diagonal of the sampled `hessian` to a fraction of the exact one, in place, and return it.

    A sample can miss a rare feature entirely. Collective, unless the column moments of `point` are cached.
    """
    min_diagonal = point.compute_column_moments().curvature[feature_indices] * (0.5 if point.w.ndim == 1 else 0.05)
    np.fill_diagonal(hessian, np.maximum(hessian.diagonal(), min_diagonal))
    return hessian


class SampledFactor:
    """One Cholesky factor per output of the Hessian on rows sampled by their curvature.

    The factors are refreshed once the passes since the last refresh have cost half as much as a refresh. The sample
    size doubles whenever the last solve cost more than two refreshes.
    """

    def __init__(self, objective: Objective, seed: int) -> None:
        self._matrix = matrix = objective.matrix
        self._seed = seed
        column_count = matrix.local_column_count
        output_count = objective.loss.output_count
        worker_count = matrix.comm.size * int(matrix.comm.allreduce_max(threads.get_thread_count()))
        serial_seconds = (
            costs.estimate_read_seconds(matrix.entry_count, matrix.is_dense, output_count)
            + matrix.row_count * costs.VECTOR_ENTRY_SECONDS * output_count**0.5
        )
        self._pass_seconds = serial_seconds / worker_count + costs.PASS_OVERHEAD_SECONDS
        self._row_seconds = (
            output_count * column_count**2 * costs.BLAS_FLOP_SECONDS + column_count * costs.SPARSE_ENTRY_SECONDS
        ) / worker_count
        self._factor_seconds = (
            math.ceil(output_count / worker_count) * column_count**3 / 3 * costs.CHOLESKY_FLOP_SECONDS
        )
        min_rows, max_rows = (rows_per_feature * column_count for rows_per_feature in _ROWS_PER_FEATURE_RANGE)
        self._sample_size = float(np.clip(self._pass_seconds / (self._row_seconds or 1), min_rows, max_rows))
        self._is_constant = objective.family.is_quadratic
        if self._is_constant and matrix.row_count * self._row_seconds <= _FACTOR_BUDGET_PASSES / 2 * self._pass_seconds:
            self._sample_size = matrix.row_count  # one Newton step then reaches the optimum
        affordable_bytes = _compute_affordable_bytes(column_count, output_count, matrix.nbytes / matrix.comm.size)
        self._can_factorize = matrix.vector_comm.size == 1 and affordable_bytes > 0
        self._is_enabled = False
        self._is_exact = False
        self._passes_since_refresh = 0
        self._inverse: InverseOperator | None = None

    def update_inverse(self, point: Point, last_pass_count: int) -> InverseOperator | None:
        """Return the inverse operator, refreshed at `point` if due, or None if not cost-effective. Collective.

        `last_pass_count` is the number of Hessian products in the previous solve, or 0 before the first.
        """
        refresh_seconds = self._factor_seconds + min(self._sample_size, self._matrix.row_count) * self._row_seconds
        if (
            self._is_enabled
            and last_pass_count * self._pass_seconds > 2 * refresh_seconds
            and self._sample_size < self._matrix.row_count
        ):
            self._sample_size *= 2
        self._is_enabled |= (
            self._can_factorize and refresh_seconds <= max(last_pass_count, _FACTOR_BUDGET_PASSES) * self._pass_seconds
        )
        if not self._is_enabled:
            return None
        self._passes_since_refresh += last_pass_count
        is_due = max(self._passes_since_refresh, 1) * self._pass_seconds >= refresh_seconds / 2 or not last_pass_count
        if self._inverse is None or (is_due and not self._is_exact):
            self._is_exact = self._is_constant and self._sample_size >= self._matrix.row_count
            self._inverse = self._build_inverse(point)
            self._passes_since_refresh = 0
        return self._inverse

    def _build_inverse(self, point: Point) -> InverseOperator:
        if point.w.ndim == 1:
            return Cholesky(*self._sample_hessian(point, point.derivatives.curvature)).solve
        comm = self._matrix.comm
        hessians = {}
        for output, curvature in enumerate(np.ascontiguousarray(point.derivatives.curvature.T)):
            hessian = self._sample_hessian(point, curvature)
            if output % comm.size == comm.rank:  # outputs are assigned to ranks round-robin
                hessians[output] = hessian
        local_outputs = list(hessians)
        factors = threads.run_partitions(
            lambda index: Cholesky(*hessians.pop(local_outputs[index])), len(local_outputs)
        )

        def solve_outputs(residual: np.ndarray) -> np.ndarray:
            solution = np.zeros(residual.shape)
            threads.run_partitions(
                lambda index: np.copyto(
                    solution[:, local_outputs[index]], factors[index].solve(residual[:, local_outputs[index]])
                ),
                len(local_outputs),
            )
            comm.allreduce_sum_inplace(solution)
            if point.objective.loss.is_shift_invariant:  # at the optimum, each feature's outputs sum to 0
                solution -= solution.mean(axis=1, keepdims=True)
            return solution

        return solve_outputs

    def _sample_hessian(self, point: Point, curvature: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the sampled Hessian plus the ridge, and the jitter for its Cholesky factorisation."""
        objective = point.objective
        exact_diagonal = point.compute_column_moments().curvature
        hessian = compute_sampled_hessian(objective, curvature, None, self._sample_size, self._seed)
        jitter = _PENALISED_JITTER if objective.penalty.l2 else _UNPENALISED_JITTER
        if self._sample_size < self._matrix.row_count:
            hessian = clamp_sampled_diagonal(point, hessian, slice(None))
            jitter = _SAMPLED_JITTER
        diagonal = np.where(exact_diagonal > 0, np.maximum(hessian.diagonal(), 1e-3 * exact_diagonal), 0)
        np.fill_diagonal(hessian, diagonal + _get_first_output(objective.penalty.ridge))
        return hessian, jitter


class Preconditioner:
    """The preconditioner that `--preconditioner` selects: none, diagonal, or a sampled factor if cheaper."""

    def __init__(self, objective: Objective, preconditioner_type: str, seed: int) -> None:
        self._preconditioner_type = preconditioner_type
        self._sampled_factor = SampledFactor(objective, seed) if preconditioner_type == "auto" else None

    def update_inverse(self, point: Point, last_pass_count: int) -> InverseOperator:
        """Return the inverse operator at `point`, given the previous solve's `last_pass_count`. Collective."""
        if self._preconditioner_type == "none":
            return np.copy
        return (
            self._sampled_factor and self._sampled_factor.update_inverse(point, last_pass_count)
        ) or build_diagonal_inverse(point)
