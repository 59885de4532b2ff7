"""The memory budget of a job: whether X is held in memory or streamed, and how the remainder is allocated."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mpilin import registry
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.fit.planning import memory_estimate
from mpilin.fit.planning.memory_estimate import FRAGMENTATION_FACTOR, PeakMemory
from mpilin.fit.planning.memory_messages import build_memory_error, format_memory_shortfall
from mpilin.fit.planning.planner import Plan, choose_plan
from mpilin.io.reading.read_plan import ReadPlan
from mpilin.io.reading.scan import DatasetMetadata
from mpilin.io.source import DataStatistics
from mpilin.linalg.reshape import find_used_indices
from mpilin.linalg.storage.streamed import StreamContext
from mpilin.logger import log
from mpilin.options.memory import MemoryOptions
from mpilin.parallel.communicator import Communicator
from mpilin.parallel.memory import (
    MEMORY_FLAG,
    find_tightest_limit,
    format_bytes,
    format_memory_option,
    read_resident_bytes,
)
from mpilin.solvers.method import ProblemSpec

# Fraction of a system limit. The rest is left for the operating system and for the page cache that reading needs.
_USABLE_FRACTION = 0.9
_MIN_CHUNK_BYTES = 1 << 15
_SMALL_CHUNK_BYTES = 1 << 20
# at this size the Python overhead per chunk is negligible
_DEFAULT_CHUNK_BYTES = 1 << 23
_TARGET_CHUNK_COUNT = 256  # chunks are below _SMALL_CHUNK_BYTES only if X would otherwise have fewer
_CHUNK_MEMORY_FRACTION = 0.25  # fraction of the spare memory
_MIN_CHUNK_BYTES_PER_FEATURE = 32  # each chunk costs a few passes over a feature vector
_LAZY_IMPORT_BYTES = 40e6  # kernels and libraries that are loaded after the data is read
_MIN_BATCH_ENTRIES = 1 << 17  # the memory estimate covers decoding a batch of this size
_DECODING_BYTES_PER_ENTRY = 40  # decoding holds about five float64 copies of a batch
_BATCHED_CACHE_FRACTION = 0.15  # of the spare memory; batches of targets save more passes with the rest
_SAMPLING_TOLERANCE = 1.04
_STREAMING_FITTERS = ("linear", "tree")


def _compute_min_chunk_bytes(statistics: DataStatistics) -> float:
    return max(
        min(statistics.nbytes / _TARGET_CHUNK_COUNT, _SMALL_CHUNK_BYTES),
        _MIN_CHUNK_BYTES,
        _MIN_CHUNK_BYTES_PER_FEATURE * statistics.feature_count,
    )


def _discount_working_memory(estimate: PeakMemory) -> PeakMemory:
    """Return `estimate` with its working memory divided by `_SAMPLING_TOLERANCE`, for the check after reading.

    A small error in sampled counts may then use the `FRAGMENTATION_FACTOR` margin, so that an advised limit works.
    """
    return estimate._replace(working_bytes=estimate.working_bytes / _SAMPLING_TOLERANCE)


def _count_used_columns(comm: Communicator, shard: Shard) -> int | None:
    """Return the number of non-empty columns of sparse X, or None for another storage. Collective."""
    if shard.X.is_dense or not shard.X.has_fast_entries:
        return None
    is_used = np.zeros(shard.features.count, np.uint8)
    is_used[find_used_indices(shard.X)[0] + (shard.first_column or 0)] = 1
    comm.allreduce_max_inplace(is_used)
    return int(np.count_nonzero(is_used))


def estimate_label_matrix_bytes(metadata: DatasetMetadata) -> float:
    """Return the bytes of a label matrix. Those of LIBSVM label sets are negligible."""
    statistics = metadata.statistics
    if statistics.is_table or statistics.is_packed:
        return 8 * statistics.row_count * statistics.target_count
    declared_bytes = sum(file.declared_bytes for file in metadata.files)  # array files declare X plus the label matrix
    return (
        max(declared_bytes - statistics.entry_count * statistics.bytes_per_entry, 0) if statistics.target_count else 0
    )


def _describe_streaming_obstacle(statistics: DataStatistics) -> str:
    """Return why this data cannot stream, or an empty string if it can."""
    return "2-bit packed genotypes cannot stream" if statistics.is_packed else ""


def choose_streaming_plan(spec: ProblemSpec) -> Plan:
    """Return the plan for `spec` with X streamed from disk, or raise an `InputError` that names the obstacle."""
    statistics = spec.statistics
    if obstacle := _describe_streaming_obstacle(statistics):
        raise InputError(obstacle)
    plan = choose_plan(replace(spec, statistics=statistics._replace(is_streamed=True)))
    if plan.method.fitter not in _STREAMING_FITTERS:
        raise InputError(f"solver {plan.name} cannot stream")
    return plan


class MemoryBudget:
    """The per-rank memory limit and its allocation. Construction is collective, so all ranks decide identically."""

    def __init__(self, comm: Communicator, options: MemoryOptions, thread_count: int, cores: Sequence[int]) -> None:
        self.limit = find_tightest_limit(comm, options.memory)
        self._scratch_directory = options.scratch
        self._usable_bytes = self.limit.bytes_per_rank * (1 if self.limit.source == MEMORY_FLAG else _USABLE_FRACTION)
        self._cores = list(cores or os.sched_getaffinity(0))
        # Two per reader thread (a chunk and its copy), plus the chunks in use and a sample.
        self._buffered_chunk_count = 2 * int(comm.allreduce_max(thread_count)) + 4

    def compute_required_bytes(self, estimate: PeakMemory, statistics: DataStatistics) -> float:
        """Return the smallest sufficient limit: `estimate` plus the minimum chunk buffers if X is streamed."""
        buffer_bytes = (
            self._buffered_chunk_count * _compute_min_chunk_bytes(statistics) if statistics.is_streamed else 0
        )
        return estimate.required_bytes + FRAGMENTATION_FACTOR * buffer_bytes

    def compute_spare_bytes(self, estimate: PeakMemory, statistics: DataStatistics) -> float:
        """Return the bytes available for optional buffers, which are negative if `estimate` does not fit."""
        return (self._usable_bytes - self.compute_required_bytes(estimate, statistics)) / FRAGMENTATION_FACTOR

    def compute_max_batch_entries(self, estimate: PeakMemory, statistics: DataStatistics) -> int:
        """Return the number of entries that a reader may decode at a time, given the job's `estimate`."""
        return max(
            int(_CHUNK_MEMORY_FRACTION * self.compute_spare_bytes(estimate, statistics) / _DECODING_BYTES_PER_ENTRY),
            _MIN_BATCH_ENTRIES,
        )

    def _estimate_required_bytes(self, plan: Plan) -> float:
        return self.compute_required_bytes(memory_estimate.estimate_peak_memory(plan), plan.spec.statistics)

    def adjust_plan(self, in_memory_plan: Plan) -> tuple[Plan, str]:
        """Return `in_memory_plan` if it fits, or else a streaming plan that fits, with an empty string.

        If neither fits, return `in_memory_plan` with the reason why streaming does not help.
        """
        if self._estimate_required_bytes(in_memory_plan) <= self._usable_bytes:
            return in_memory_plan, ""
        try:
            plan = choose_streaming_plan(in_memory_plan.spec)
        except InputError as error:
            return in_memory_plan, str(error)
        if self._estimate_required_bytes(plan) <= self._usable_bytes:
            return plan, ""
        if self._estimate_required_bytes(plan) >= self._estimate_required_bytes(in_memory_plan):
            return in_memory_plan, "streaming would not reduce the memory required"
        return (
            in_memory_plan,
            f"with X streamed it would still need {format_memory_option(self._estimate_required_bytes(plan))}",
        )

    def validate_plan(self, in_memory_plan: Plan) -> Plan:
        """Return the adjusted plan, or raise `InputError` if it cannot fit even with the fewest non-empty columns.

        `check_loaded_data` repeats the check with the actual column count of sparse X.
        """
        plan, reason = self.adjust_plan(in_memory_plan)
        statistics = plan.spec.statistics
        if reason and not memory_estimate.is_within_limit(
            memory_estimate.estimate_peak_memory(plan, statistics.entry_count // max(statistics.row_count, 1) + 1),
            self.limit,
        ):
            raise build_memory_error(plan, self.limit, reason, memory_estimate.estimate_peak_memory(plan))
        return plan

    def check_loaded_data(self, comm: Communicator, plan: Plan, shard: Shard) -> None:
        """Repeat the check with the statistics of X in memory, before the solver allocates. Collective."""
        if memory_estimate.is_within_limit(
            _discount_working_memory(memory_estimate.estimate_peak_memory(plan)), self.limit
        ):
            return
        estimate = memory_estimate.estimate_peak_memory(plan, _count_used_columns(comm, shard))
        if not memory_estimate.is_within_limit(_discount_working_memory(estimate), self.limit):
            reason = "the estimate before reading was lower"
            raise build_memory_error(plan, self.limit, reason, estimate)

    def _build_streaming_memory_error(self, estimate: PeakMemory, local_statistics: DataStatistics) -> InputError:
        return InputError(
            f"even with X streamed, {local_statistics.row_count:,} rows and {local_statistics.feature_count:,} "
            f"features per rank need {format_memory_option(self.compute_required_bytes(estimate, local_statistics))}, "
            f"which is more than {self.limit.format_description()}"
        )

    def configure_streaming(
        self, estimate: PeakMemory, local_statistics: DataStatistics, description: str
    ) -> StreamContext:
        """Return the context for streaming this rank's X, or raise `InputError` if even that does not fit.

        `estimate` is the job's memory apart from X, and `description` names the data in the log.
        """
        if (spare_bytes := self.compute_spare_bytes(estimate, local_statistics)) < 0:
            raise self._build_streaming_memory_error(estimate, local_statistics)
        budget_chunk_bytes = min(
            _CHUNK_MEMORY_FRACTION * spare_bytes / self._buffered_chunk_count, _DEFAULT_CHUNK_BYTES
        )
        log.info(
            f"streaming {description}: X takes {format_bytes(local_statistics.nbytes)} per rank, "
            f"which with the working memory would exceed {self.limit.format_description()}"
        )
        chunk_bytes = int(max(budget_chunk_bytes, _compute_min_chunk_bytes(local_statistics)))
        return StreamContext(self._scratch_directory or tempfile.gettempdir(), chunk_bytes, self._cores)

    def plan_scoring_read(
        self, estimate: PeakMemory, local_statistics: DataStatistics, description: str, fraction: float = 1
    ) -> ReadPlan:
        """Return a plan that holds X if it fits in `fraction` of the spare memory, and otherwise streams it.

        Data that cannot stream is held in memory if it fits the limit, and raises `InputError` if not.
        """
        in_memory_plan = ReadPlan(max_batch_entries=self.compute_max_batch_entries(estimate, local_statistics))
        spare_bytes = self.compute_spare_bytes(estimate, local_statistics)
        # X may use the part of the limit above _USABLE_FRACTION.
        fits_in_reserve = (
            spare_bytes < 0 and estimate.required_bytes + local_statistics.nbytes <= self.limit.bytes_per_rank
        )
        if local_statistics.nbytes <= fraction * spare_bytes or fits_in_reserve:
            return in_memory_plan
        if obstacle := _describe_streaming_obstacle(local_statistics):
            required_bytes = local_statistics.nbytes + estimate.required_bytes
            if required_bytes <= self.limit.bytes_per_rank:
                return in_memory_plan
            raise InputError(f"{description} {format_memory_shortfall(required_bytes, self.limit, obstacle)}")
        return ReadPlan(self.configure_streaming(estimate, local_statistics._replace(is_streamed=True), description))

    def allocate_spare_memory(self, streaming: StreamContext, plan: Plan, other_bytes: float) -> None:
        """Assign the memory left after reading to the screening solver's column cache, or to resident chunks."""
        estimate = memory_estimate.estimate_peak_memory(plan)
        statistics = plan.spec.statistics
        estimate = estimate._replace(working_bytes=estimate.working_bytes + other_bytes)
        spare_bytes = self.compute_spare_bytes(estimate, statistics)
        if self.compute_required_bytes(_discount_working_memory(estimate), statistics) > self.limit.bytes_per_rank:
            raise self._build_streaming_memory_error(estimate, statistics.divide_among(plan.spec.rank_count))
        spare_bytes = max(spare_bytes - self._buffered_chunk_count * streaming.chunk_bytes, 0)
        if statistics.target_count:
            spare_bytes *= _BATCHED_CACHE_FRACTION
        if plan.name == "screening":
            streaming.column_cache_bytes = spare_bytes
        elif plan.method.fitter == "linear":
            fallback_bytes = (
                registry.get_solver_class("block-newton").estimate_memory(plan.spec, plan.layout).other_bytes
            )
            unaccounted_bytes = max(
                read_resident_bytes()
                + _LAZY_IMPORT_BYTES
                - estimate.program_bytes
                - memory_estimate.estimate_label_bytes(plan.spec),
                0,
            )
            streaming.available_bytes = max(spare_bytes - fallback_bytes - unaccounted_bytes, 0)
