"""Estimation of the peak memory per rank from the data's dimensions alone."""

import math
from dataclasses import replace
from typing import NamedTuple

from mpilin import registry
from mpilin.fit.planning.planner import Plan, choose_plan
from mpilin.io.source import DataStatistics
from mpilin.options import rules
from mpilin.options.training import Options
from mpilin.parallel.memory import MemoryLimit
from mpilin.solvers.method import MemoryEstimate, ProblemSpec, estimate_used_features
from mpilin.solvers.newton.preconditioner import estimate_factor_bytes

PROGRAM_BYTES = 210e6  # Python, its libraries, MPI, the kernels, and buffers of fixed size
_THREAD_BYTES = 5e6  # for each thread after the first: its BLAS buffers and heap arena
_TABLE_LIBRARY_BYTES = 75e6  # Arrow and DuckDB, which also read PLINK's text files
_PARSING_BYTES_PER_THREAD = 50e6
_PARSING_BYTES_PER_COLUMN = 80e3
_PARQUET_COLUMN_BYTES = 1e6  # about one page, which the reader holds for each column
_MAX_PARSING_FACTOR = 1.5  # times X
_NAME_BYTES = 300  # per variant, and per level while the codebook exists
_ENCODED_LEVEL_BYTES = 200  # per level after reading: its text in the schema and in the feature names
_SHARED_LIBRARY_BYTES = 100e6  # the part of PROGRAM_BYTES that the ranks of a node share
FRAGMENTATION_FACTOR = 1.1  # on working memory, for heap fragmentation. X is a few large allocations and needs none
VALIDATION_FRACTION = 0.5  # maximum fraction of the spare bytes for --validation data; the rest is for optional buffers
SAMPLING_ERROR_FACTOR = 2  # maximum error factor of a class or level count extrapolated from a sample
_FLOAT64_BYTES = 8
_LAYOUT_ROW_VECTORS = 5
_LAYOUT_FEATURE_VECTORS = 3
_SCORING_ROW_VECTORS = 12
_SCORING_VECTORS_PER_OUTPUT = 4
# Vectors over all features for the column statistics of standardisation: in total, and per thread.
_STATISTICS_VECTORS = 22
_STATISTICS_THREAD_VECTORS = 8
_IDLE_FOLD_VECTORS = 8  # row vectors, and as many feature vectors, per fold of a target
_ROW_VECTORS_PER_MODEL = 4  # the labels and weights of one resample or target
# rows x targets that `MultiTargetScorer` predicts at a time
_TARGET_BATCH_CELLS = 1 << 22
_TARGET_BATCH_COPIES = 4
_MODEL_VECTORS = 3  # vectors over all features, on every rank: the model, and counts


class PeakMemory(NamedTuple):
    """The estimated peak memory of one rank in bytes, by component."""

    program_bytes: float
    data_bytes: float  # X, including any copies made while it is rearranged
    working_bytes: float

    @property
    def total_bytes(self) -> float:
        """The sum of the components, without the fragmentation margin."""
        return self.program_bytes + self.data_bytes + self.working_bytes

    @property
    def required_bytes(self) -> float:
        """The smallest accepted memory limit, which includes the fragmentation margin."""
        return self.program_bytes + self.data_bytes + FRAGMENTATION_FACTOR * self.working_bytes


def _estimate_program_bytes(statistics: DataStatistics) -> float:
    return PROGRAM_BYTES + (_TABLE_LIBRARY_BYTES if statistics.has_feature_names else 0)


def _estimate_parsing_bytes(local_statistics: DataStatistics, thread_count: int) -> float:
    """Return the bytes of a text or table reader's buffers, much of which the allocator retains after reading."""
    if local_statistics.is_exact and not local_statistics.is_table:
        return 0
    column_count = local_statistics.entry_count / max(local_statistics.row_count, 1) if local_statistics.is_table else 0
    column_bytes = _PARQUET_COLUMN_BYTES if local_statistics.is_dense_binary_table else _PARSING_BYTES_PER_COLUMN
    return min(
        _MAX_PARSING_FACTOR * local_statistics.nbytes,
        thread_count * _PARSING_BYTES_PER_THREAD + column_count * column_bytes,
    )


def _estimate_name_bytes(statistics: DataStatistics, is_reading: bool = False) -> float:
    """Return the bytes of the feature names, all of which every rank holds."""
    name_bytes = _NAME_BYTES if is_reading or statistics.is_packed else _ENCODED_LEVEL_BYTES
    return name_bytes * statistics.feature_count if statistics.has_feature_names else 0


def _count_role_vectors(options: Options) -> int:
    """Count the row vectors of roles other than y, in both raw and encoded form."""
    roles = (options.weight, options.offset or options.exposure, options.groups, options.strata, options.cluster)
    imputation_vectors = 3 * rules.should_reimpute(options)  # the weights for the means, and the mask
    return (
        imputation_vectors + 2 * (sum(map(bool, roles)) + len(options.absorb)) + bool(options.event) + bool(options.cv)
    )


def estimate_label_bytes(spec: ProblemSpec) -> float:
    """Return the bytes of one rank's labels, which it holds before the fit begins."""
    return _FLOAT64_BYTES * spec.statistics.row_count / spec.rank_count


def estimate_scoring_memory(local_statistics: DataStatistics, output_count: int) -> PeakMemory:
    """Estimate the memory to predict and score one rank's rows, excluding X."""
    element_count = local_statistics.row_count * (_SCORING_ROW_VECTORS + _SCORING_VECTORS_PER_OUTPUT * output_count)
    element_count += _TARGET_BATCH_COPIES * min(
        local_statistics.row_count * local_statistics.target_count, _TARGET_BATCH_CELLS
    )
    element_count += min(local_statistics.feature_count * local_statistics.target_count, _TARGET_BATCH_CELLS)
    return PeakMemory(
        _estimate_program_bytes(local_statistics),
        0,
        _FLOAT64_BYTES * (element_count + _MODEL_VECTORS * local_statistics.feature_count * output_count)
        + _estimate_name_bytes(local_statistics, is_reading=True),
    )


def estimate_target_option_bytes(spec: ProblemSpec, target_count: int) -> float:
    """Return a rank's bytes for its targets' --init coefficients, and all targets' standard errors and resamples."""
    options = spec.options
    local_count = math.ceil(target_count / spec.rank_count)
    column_count = 6 * options.standard_errors + 6 * bool(options.resample)  # the latter with contrasts
    vector_count = bool(options.init) * local_count + column_count * (local_count + target_count)
    return _FLOAT64_BYTES * vector_count * (spec.statistics.feature_count + 1)


def _estimate_target_bytes(spec: ProblemSpec) -> float:
    """Return the bytes of a rank's coefficients and labels. Exchanging labels among ranks copies them."""
    coefficient_bytes: float = (
        _FLOAT64_BYTES * math.ceil(spec.statistics.target_count / spec.rank_count) * spec.statistics.feature_count
    )
    coefficient_bytes += estimate_target_option_bytes(spec, spec.statistics.target_count)
    return coefficient_bytes + min(spec.rank_count, 2) * spec.target_bytes / spec.rank_count


def _add_batch_memory(plan: Plan, estimate: MemoryEstimate) -> MemoryEstimate:
    """Return the `estimate` of one fit, extended to the many fits of --resample or of many targets."""
    spec = plan.spec
    model_count = spec.options.resample or spec.statistics.target_count
    if not model_count:
        return estimate
    # On one rank each thread fits its own model. On several, `groups.choose_group_count` decides by the spare bytes.
    concurrent_count = min(spec.thread_count, model_count) if spec.rank_count == 1 and spec.has_block_storage else 1
    idle_vectors = _IDLE_FOLD_VECTORS * (spec.options.cv or 0) if spec.statistics.target_count else 0
    estimate = MemoryEstimate(
        concurrent_count * (estimate.row_vectors + idle_vectors + _ROW_VECTORS_PER_MODEL),
        concurrent_count * (estimate.feature_vectors + idle_vectors),
        1
        + concurrent_count * (estimate.copies_of_x - 1)
        + (plan.layout.is_column_major and not spec.statistics.is_packed),
        estimate.other_bytes,
    )
    if not spec.options.resample:
        return estimate
    from mpilin.inference.resample_summary import estimate_refit_bytes

    # the original X is kept while the fit shifts or renumbers a copy
    copy_count = 0 if spec.statistics.is_packed else 1
    return estimate.add(copies_of_x=copy_count, other_bytes=estimate_refit_bytes(spec, model_count))


def estimate_peak_memory(plan: Plan, used_column_count: int | None = None) -> PeakMemory:
    """Estimate the peak memory per rank of `plan` over the read, layout, standardisation and solve phases.

    `used_column_count` is the number of non-empty columns of sparse X; by default it assumes randomly placed entries.
    """
    spec = plan.spec
    layout = plan.layout
    statistics = spec.statistics
    rank_count = spec.rank_count
    is_row_split = layout.split == "rows"
    if statistics.is_streamed:  # so that no method sizes its tables by X
        spec = replace(spec, statistics=statistics._replace(bytes_per_entry=0))
    estimate = registry.get_fitter_class(plan.method.fitter).estimate_memory(
        spec, plan.method.estimate_memory(spec, layout)
    )
    estimate = _add_batch_memory(plan, estimate)
    used_feature_count = (
        statistics.feature_count
        if statistics.is_dense or not layout.is_compact
        else used_column_count or estimate_used_features(statistics)
    )
    shard_bytes = 0 if statistics.is_streamed else statistics.nbytes / rank_count
    local_row_count = statistics.row_count / (rank_count if is_row_split else 1)
    local_feature_count = used_feature_count / (rank_count if layout.splits_vectors or not is_row_split else 1)
    row_vectors = estimate.row_vectors + _count_role_vectors(spec.options)
    element_count = (
        local_row_count * row_vectors
        + local_feature_count * estimate.feature_vectors
        + spec.statistics.feature_count * _MODEL_VECTORS
    )
    parsing_bytes = _estimate_parsing_bytes(statistics.divide_among(rank_count), spec.thread_count)
    table_bytes = (
        estimate.other_bytes
        + _estimate_name_bytes(statistics, is_reading=statistics.is_streamed)
        + _estimate_target_bytes(spec)
    )
    if statistics.is_streamed:
        table_bytes += parsing_bytes
        if plan.method.fitter == "linear" and plan.name != "screening":  # screening manages its own memory
            table_bytes += estimate_factor_bytes(spec)  # accumulators of a Hessian formed in row chunks
    solve_phase = PeakMemory(
        _estimate_program_bytes(statistics),
        shard_bytes * estimate.copies_of_x,
        _FLOAT64_BYTES * element_count + table_bytes,
    )
    # Category codes, before they are expanded to indicator columns.
    code_bytes = (
        _FLOAT64_BYTES * statistics.entry_count / rank_count
        if statistics.is_table and shard_bytes and not statistics.is_dense
        else 0
    )
    # The heap pages of the decoded batches stay resident after concatenation.
    batch_bytes = shard_bytes if statistics.is_dense_binary_table else 0
    read_phase = PeakMemory(
        _estimate_program_bytes(statistics),
        shard_bytes + code_bytes + batch_bytes,
        parsing_bytes + _estimate_name_bytes(statistics, is_reading=True) + estimate_label_bytes(spec),
    )
    is_redistributed = rank_count > 1 and (layout.is_shuffled or not is_row_split)
    copy_count = 2 + 1 / rank_count if is_redistributed else 2 if layout.is_column_major else 1
    layout_phase = PeakMemory(
        _estimate_program_bytes(statistics),
        shard_bytes * (1 if statistics.is_packed else copy_count),
        _FLOAT64_BYTES * (_LAYOUT_ROW_VECTORS * local_row_count + _LAYOUT_FEATURE_VECTORS * used_feature_count),
    )
    phases = [read_phase, solve_phase, layout_phase]
    if spec.options.standardize is not False and plan.method.fitter != "tree":
        feature_bytes = _FLOAT64_BYTES * (_STATISTICS_VECTORS + _STATISTICS_THREAD_VECTORS * spec.thread_count)
        phases.append(
            PeakMemory(
                _estimate_program_bytes(statistics),
                shard_bytes,
                layout_phase.working_bytes
                + feature_bytes * statistics.feature_count
                + _estimate_name_bytes(statistics),
            )
        )
        if spec.options.cv:  # each fold computes column statistics while the main solver is allocated
            phases.append(
                solve_phase._replace(working_bytes=solve_phase.working_bytes + feature_bytes * used_feature_count)
            )
    peak = max(phases, key=lambda phase: phase.required_bytes)
    return peak._replace(program_bytes=peak.program_bytes + _THREAD_BYTES * (spec.thread_count - 1))


def estimate_spare_bytes(spec: ProblemSpec) -> float:
    """Return the bytes per rank that are available for optional buffers, such as batches and Gram matrices."""
    spare_bytes = max(spec.memory_bytes - estimate_peak_memory(choose_plan(spec)).required_bytes, 0)
    return spare_bytes * (1 - VALIDATION_FRACTION if spec.options.validation else 1)


def compute_max_rank_count(estimate: PeakMemory, limit: MemoryLimit) -> int:
    """Count the ranks that fit in `limit.total_bytes`. They map one copy of the shared libraries."""
    return int((limit.total_bytes - _SHARED_LIBRARY_BYTES) // (estimate.required_bytes - _SHARED_LIBRARY_BYTES))


def is_within_limit(estimate: PeakMemory, limit: MemoryLimit) -> bool:
    """Return whether all the ranks that share `limit` fit in it."""
    return compute_max_rank_count(estimate, limit) >= limit.rank_count
