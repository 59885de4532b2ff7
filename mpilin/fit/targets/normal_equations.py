"""The conditions for fitting least squares from Gram matrices, and the memory that they take."""

import math
from dataclasses import replace

import numpy as np

from mpilin.fit.planning import set_planner
from mpilin.fit.planning.memory_estimate import estimate_spare_bytes
from mpilin.fit.planning.planner import choose_plan
from mpilin.fit.scheduling.groups import RankGroups
from mpilin.fit.selection import penalty_grid
from mpilin.options import rules
from mpilin.options.training import Options
from mpilin.solvers.batch.gram import LabelSums, NormalEquations, supports_gram
from mpilin.solvers.method import ProblemSpec

_FACTORISATION_MATRICES = 6  # temporaries of one eigendecomposition, beyond the matrices that its results replace
_STREAMED_MEMORY_FRACTION = 0.6  # of the spare memory; chunks of X take the rest
# Peak vectors per target: of row length, and of feature length for each fold.
_ROW_VECTORS_PER_TARGET = 6
_FEATURE_VECTORS_PER_FOLD = 7
_MAX_BLOCK_TARGETS = 512  # enough for full BLAS throughput


def _estimate_solver_bytes(spec: ProblemSpec) -> float:
    """Return the bytes reserved for the single-model solver's tables, which are free while Gram matrices are used."""
    plan = choose_plan(spec)
    return 0 if spec.statistics.is_streamed else plan.method.estimate_memory(plan.spec, plan.layout).other_bytes


def reserve_gram_memory(spec: ProblemSpec) -> ProblemSpec | None:
    """Return `spec` less the memory of its shared Gram matrices, or None if they do not apply or do not fit."""
    options = spec.options
    statistics = spec.statistics
    in_memory_spec = replace(spec, statistics=spec.statistics._replace(is_streamed=False))
    if not (set_planner.can_use_path_solver(in_memory_spec) and supports_gram(spec)) or rules.should_reimpute(options):
        return None
    system_count = 1 + (options.cv or 0)
    if options.has_l1:  # each system has its fold's sums and its centred matrix; a thread may factorise a copy
        retained_count = 2.0 * system_count + 2 * spec.thread_count
        peak_count = retained_count
    else:  # each system keeps its eigenvectors and one or two dense forms, which a rank computes before it shares them
        has_distinct_eigenvalues = statistics.is_dense and 2 * statistics.feature_count <= statistics.row_count
        matrices_per_system = 2 if has_distinct_eigenvalues else 3
        retained_count = matrices_per_system * system_count + (spec.rank_count > 1)
        local_count = math.ceil(system_count / spec.rank_count)
        factorisation_count = _FACTORISATION_MATRICES * min(spec.thread_count, local_count)
        peak_count = retained_count + max(
            factorisation_count, matrices_per_system * local_count * (spec.rank_count > 1)
        )
    matrix_bytes = 8 * spec.statistics.feature_count**2
    spare_bytes = estimate_spare_bytes(spec) * (_STREAMED_MEMORY_FRACTION if statistics.is_streamed else 1)
    if max(retained_count * matrix_bytes, peak_count * matrix_bytes - _estimate_solver_bytes(spec)) > spare_bytes:
        return None
    return replace(spec, memory_bytes=spec.memory_bytes - retained_count * matrix_bytes)


def choose_gram_block_size(spec: ProblemSpec, groups: RankGroups) -> int:
    """Return the number of targets per `GramBlock` that fits in a thread's memory budget."""
    entries_per_target = (
        _ROW_VECTORS_PER_TARGET * spec.statistics.row_count / groups.comm.size
        + _FEATURE_VECTORS_PER_FOLD * (2 + (spec.options.cv or 0)) * spec.statistics.feature_count
    )
    budget_bytes = set_planner.compute_batch_budget_bytes(spec) + _estimate_solver_bytes(spec) / (2 * spec.thread_count)
    return max(1, min(_MAX_BLOCK_TARGETS, int(budget_bytes / (8 * entries_per_target))))


def compute_gram_lambda_max(options: Options, system: NormalEquations, label_sums: LabelSums) -> np.ndarray:
    """Return the first penalty of each model's path, from `system` and the centred `label_sums`."""
    if penalty_grid.uses_curvature_start(options):
        magnitude = np.full(len(label_sums.sums), (system.gram.diagonal() / system.ridge_scale).max(initial=0))
    else:
        magnitude = (np.abs(label_sums.cross) / system.lasso_scale[:, None]).max(axis=0, initial=0)
    return penalty_grid.scale_to_lambda_max(options, magnitude)
