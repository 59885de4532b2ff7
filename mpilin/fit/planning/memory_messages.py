"""Messages about memory estimates: the error for a job that does not fit, and the output of --dry-run."""

import math
from dataclasses import replace
from typing import Any

from mpilin.data.labels import MAX_CLASSES
from mpilin.errors import InputError
from mpilin.fit.planning.memory_estimate import (
    SAMPLING_ERROR_FACTOR,
    PeakMemory,
    compute_max_rank_count,
    estimate_peak_memory,
    is_within_limit,
)
from mpilin.fit.planning.planner import Plan, choose_plan
from mpilin.parallel.memory import MEMORY_FLAG, MemoryLimit, format_bytes, format_memory_option
from mpilin.solvers.method import ProblemSpec

_MAX_NODES = 1 << 16


def _format_node_count(node_count: int, ranks_per_node: int) -> str:
    return (
        f"it takes {node_count:,} such {'nodes' if node_count > 1 else 'node'}, with --ntasks-per-node={ranks_per_node}"
    )


def _format_required_nodes(spec: ProblemSpec, limit: MemoryLimit) -> str:
    """Describe how many nodes the job needs at the current number of ranks per node."""
    node_count = 1
    while node_count <= _MAX_NODES:
        if is_within_limit(
            estimate_peak_memory(choose_plan(replace(spec, rank_count=node_count * limit.rank_count))), limit
        ):
            return _format_node_count(node_count, limit.rank_count)
        node_count = math.ceil(node_count * 1.05)
    return "no number of such nodes is sufficient; request more memory, or run fewer ranks per node with more threads"


def _format_rank_placement(plan: Plan, estimate: PeakMemory, limit: MemoryLimit) -> str:
    """Advise the fewest nodes whose memory holds exactly `plan.spec.rank_count` ranks."""
    rank_count = plan.spec.rank_count
    max_ranks_per_node = compute_max_rank_count(estimate, limit)
    if max_ranks_per_node < 1:
        return (
            f"--ranks {rank_count} is too few, since one rank exceeds that limit; "
            f"{_format_required_nodes(plan.spec, limit)}"
        )
    node_count = math.ceil(rank_count / max_ranks_per_node)
    return _format_node_count(node_count, math.ceil(rank_count / node_count))


def _format_dimensions(spec: ProblemSpec) -> str:
    """List the dimensions that multiply the estimate, and any documented limit that sampled counts may exceed."""
    statistics = spec.statistics
    dimensions = f"{statistics.row_count:,} rows x {statistics.feature_count:,} features"
    if statistics.target_count:
        dimensions = (
            f"{statistics.row_count:,} rows, "
            f"{statistics.target_count:,} targets x {statistics.feature_count:,} features"
        )
    if spec.options.resample:
        dimensions += f", --resample {spec.options.resample}"
    if statistics.class_count > 2:
        dimensions += f", about {statistics.class_count:,} classes"
    if statistics.class_count > MAX_CLASSES / SAMPLING_ERROR_FACTOR:
        dimensions += f"; the limit is {MAX_CLASSES:,} classes"
    if statistics.is_table:
        from mpilin.io.tables.codebook import MAX_LEVELS

        if statistics.feature_count > MAX_LEVELS / SAMPLING_ERROR_FACTOR:
            dimensions += f"; the limit for a category is {MAX_LEVELS:,} levels"
    return dimensions


def format_memory_shortfall(required_bytes: float, limit: MemoryLimit, reason: str) -> str:
    """Return "needs ..., but ..." for `required_bytes` per rank above `limit`, with `reason` and the remedy."""
    requirement = f"needs {format_bytes(required_bytes)} per rank ({format_memory_option(required_bytes)})"
    if limit.source == MEMORY_FLAG:
        option_value = format_memory_option(limit.total_bytes).removeprefix(f"{MEMORY_FLAG} ")
        return f"{requirement}, but {MEMORY_FLAG} is {option_value}; {reason}. Increase {MEMORY_FLAG} or the rank count"
    return (
        f"{requirement}, but {limit.source} allows {format_bytes(limit.bytes_per_rank)} per rank; {reason}. "
        "Increase that limit or the node count"
    )


def build_memory_error(plan: Plan, limit: MemoryLimit, reason: str, estimate: PeakMemory) -> InputError:
    """Return the error for an in-memory `plan` that exceeds `limit`. `reason` says why it is not streamed."""
    job = f"the job ({_format_dimensions(plan.spec)})"
    if limit.source == MEMORY_FLAG:
        return InputError(f"{job} {format_memory_shortfall(estimate.required_bytes, limit, reason)}")
    return InputError(
        f"{job} needs about {format_bytes(estimate.required_bytes)} per rank, but {limit.source} allows "
        f"{format_bytes(limit.total_bytes)} for {limit.rank_count} rank{'s' if limit.rank_count > 1 else ''}: "
        f"{_format_required_nodes(plan.spec, limit)}; {reason}"
    )


def build_dry_run_report(plan: Plan, limit: MemoryLimit) -> tuple[dict[str, Any], list[str]]:
    """Return the --dry-run report as a JSON-serialisable summary and as lines to print."""
    spec = plan.spec
    statistics = plan.spec.statistics
    estimate = estimate_peak_memory(plan)
    plan_summary = {"status": "dry-run", "model": spec.options.model, "solver": plan.name, "split": plan.split}
    sizes = {
        "ranks": spec.rank_count,
        "threads": spec.thread_count,
        "rows": statistics.row_count,
        "features": statistics.feature_count,
    }
    storage_description = "dense" if statistics.is_dense else f"{statistics.entry_count:,} non-zeros"
    bytes_by_component = {
        "program": estimate.program_bytes,
        "X": estimate.data_bytes,
        "vectors and tables": estimate.working_bytes,
    }
    breakdown = ", ".join(f"{name} {format_bytes(size_bytes)}" for name, size_bytes in bytes_by_component.items())
    limit_message = f"here {limit.source} allows {format_bytes(limit.total_bytes)}"
    if statistics.is_streamed:
        limit_message += (
            f": X takes {format_bytes(statistics.nbytes)} and is streamed, with part of it cached in unused memory"
        )
    elif limit.source != MEMORY_FLAG:
        advice = (
            _format_rank_placement(plan, estimate, limit) if spec.options.ranks else _format_required_nodes(spec, limit)
        )
        limit_message += f": {advice}"
    memory_summary = {"estimated_memory": round(estimate.total_bytes), "streamed": statistics.is_streamed}
    if not statistics.is_streamed:
        memory_summary["required_memory"] = math.ceil(estimate.required_bytes)
        limit_message += f"; with X in memory, each rank needs at least {format_memory_option(estimate.required_bytes)}"
    return {**plan_summary, **sizes, **memory_summary}, [
        f"data: {'' if statistics.is_exact else 'about '}{statistics.row_count:,} rows x "
        f"{statistics.feature_count:,} features, {storage_description}",
        f"plan for {spec.rank_count:,} ranks x {spec.thread_count} threads: solver {plan.name}, split by {plan.split}",
        f"memory per rank: {format_bytes(estimate.total_bytes)} ({breakdown})",
        limit_message,
    ]
