"""The choice of method, split and layout, from exact or estimated data statistics."""

import math
from dataclasses import replace
from typing import NamedTuple

from mpilin import registry
from mpilin.data.labels import Labels
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.io.source import DataStatistics
from mpilin.linalg import costs
from mpilin.linalg.matrix import Layout
from mpilin.linalg.storage.blocks import count_bytes, count_entries
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator
from mpilin.parallel.costs import NetworkLink
from mpilin.parallel.memory import compute_available_bytes
from mpilin.solvers.method import MAX_CHOLESKY_FEATURES, Method, ProblemSpec

_INTRA_HOST_LINK = NetworkLink(2e-6, 4e9)
_ETHERNET_LATENCY_SECONDS = 50e-6
_FABRIC_LATENCY_SECONDS = 5e-6
_MIN_DISTRIBUTED_PASS_SECONDS = 0.01  # time of one pass over X on one core, below which X is replicated
_REPLICATION_COPIES = 8  # copies of X that must fit in a rank's memory for it to be replicated
_BYTES_PER_GIGABIT = 1e9 / 8
# with this many classes a lasso path costs many times a ridge path, and rarely predicts better
_MIN_RIDGE_PATH_CLASSES = 8


class Plan(NamedTuple):
    """The method, split and layout chosen for a problem."""

    spec: ProblemSpec
    name: str
    method: type[Method]
    split: str
    layout: Layout


def _estimate_rounded_link(comm: Communicator) -> NetworkLink:
    """Return the network model, with the bandwidth between hosts rounded to a power of ten Gbit/s. Collective.

    The rounding keeps measurement noise from changing the plan.
    """
    if len({placement.host for placement in comm.placements}) == 1:
        return _INTRA_HOST_LINK
    gigabits = 10.0 ** round(math.log10(comm.link.bandwidth / _BYTES_PER_GIGABIT))
    latency = _ETHERNET_LATENCY_SECONDS if gigabits <= 10 else _FABRIC_LATENCY_SECONDS
    return NetworkLink(latency, min(gigabits * _BYTES_PER_GIGABIT, _INTRA_HOST_LINK.bandwidth))


def compute_data_statistics(comm: Communicator, shard: Shard, labels: Labels) -> DataStatistics:
    """Return the exact global statistics of the loaded data. Collective."""
    entry_count, matrix_bytes = map(int, comm.allreduce_sums(count_entries(shard.X), count_bytes(shard.X)))
    class_count = 0 if labels.classes is None else len(labels.classes)
    is_dense = shard.X.is_dense
    if shard.X.is_packed:
        return DataStatistics(
            shard.row_count,
            shard.features.count,
            entry_count,
            True,
            matrix_bytes / entry_count,
            True,
            class_count,
            is_packed=True,
        )
    statistics = DataStatistics(
        shard.row_count,
        shard.features.count,
        entry_count,
        is_dense,
        matrix_bytes // max(entry_count, 1),
        True,
        class_count,
    )
    return statistics._replace(is_streamed=not shard.X.is_resident)


def build_problem_spec(
    comm: Communicator, options: Options, statistics: DataStatistics, thread_count: int, unpenalised_count: int = 0
) -> ProblemSpec:
    """Return the `ProblemSpec` for these ranks, with `options.path_over` resolved. Collective."""
    if options.path_over == "auto":
        options = replace(options, path_over="l2" if statistics.class_count >= _MIN_RIDGE_PATH_CLASSES else "l1")
    if statistics.is_packed:
        options = replace(options, split="columns")
    max_thread_count = int(comm.allreduce_max(thread_count))
    memory_bytes = min(compute_available_bytes(comm), options.memory or math.inf)
    return ProblemSpec(
        options,
        statistics,
        unpenalised_count,
        comm.size,
        max_thread_count,
        _estimate_rounded_link(comm),
        memory_bytes,
        not comm.is_heterogeneous,
    )


def _supports_problem(name: str, spec: ProblemSpec) -> bool:
    method = registry.get_solver_class(name)
    return (
        spec.requirements <= method.capabilities
        and method.supports_problem(spec)
        and spec.options.split in ("auto", *method.splits)
    )


def _build_unsupported_error(spec: ProblemSpec) -> InputError:
    options = spec.options
    traits = {
        f"{options.model} with {'l1' if spec.has_l1 else 'l2' if spec.has_l2 else 'no penalty'}": True,
        **dict.fromkeys(sorted(spec.requirements), True),
        "several classes": spec.output_count > 1,
        "unpenalised features": spec.unpenalised_count,
        f"split by {options.split}": options.split != "auto",
    }
    alternatives = [
        name
        for name in registry.SOLVERS
        if _supports_problem(name, spec) and not registry.get_solver_class(name).defines_path
    ]
    description = ", ".join(trait for trait, is_present in traits.items() if is_present)
    return InputError(
        f"--solver {options.solver} does not support {description}; those that do: {', '.join(alternatives) or 'none'}"
    )


def _choose_streaming_solver(spec: ProblemSpec) -> str:
    options = spec.options
    if options.split == "columns":
        raise InputError("--split columns cannot stream")
    candidates = [name for name in registry.STREAMING_SOLVERS if _supports_problem(name, spec)]
    if options.solver == "auto" and candidates:
        # Newton's method gives the precision that an unpenalised fit needs, and supports --preconditioner.
        needs_newton = not (spec.has_l1 or spec.has_l2) or options.preconditioner != "auto"
        return "newton" if needs_newton and "newton" in candidates else candidates[0]
    if options.solver not in candidates:
        raise InputError(
            f"--solver {options.solver} cannot stream this fit; those that can: {', '.join(candidates) or 'none'}"
        )
    return options.solver


def _choose_solver(spec: ProblemSpec, allows_homotopy: bool) -> str:
    if spec.statistics.is_streamed:
        return _choose_streaming_solver(spec)
    if spec.options.solver == "auto":
        fastest_names = (
            name
            for name in registry.AUTO_SOLVERS
            if _supports_problem(name, spec)
            and registry.get_solver_class(name).is_fastest(spec)
            and (allows_homotopy or not registry.get_solver_class(name).defines_path)
        )
        if (name := next(fastest_names, None)) is None and spec.requirements:
            raise _build_unsupported_error(spec)
        return name or registry.DEFAULT_SOLVER
    if not _supports_problem(spec.options.solver, spec):
        raise _build_unsupported_error(spec)
    return spec.options.solver


def _should_replicate(spec: ProblemSpec) -> bool:
    """Return whether every rank should hold all of X and solve the problem without communication.

    A sparse lasso path takes thousands of short steps, and on small data their messages would dominate the time.
    """
    options = spec.options
    statistics = spec.statistics
    is_eligible = options.solver == options.split == "auto" and spec.rank_count > 1 and spec.is_homogeneous
    is_sparse_path = (
        spec.has_l1
        and options.has_path
        and not (statistics.is_dense or statistics.is_streamed)
        and statistics.feature_count > MAX_CHOLESKY_FEATURES
    )
    if not (is_eligible and is_sparse_path):
        return False
    is_small = (
        costs.estimate_read_seconds(statistics.entry_count, False, spec.output_count) < _MIN_DISTRIBUTED_PASS_SECONDS
    )
    return is_small and _REPLICATION_COPIES * statistics.entry_count * statistics.bytes_per_entry < spec.memory_bytes


def choose_plan(spec: ProblemSpec, allows_homotopy: bool = True) -> Plan:
    """Choose the method, the split across ranks and the layout of X.

    With --solver auto the method is the first of `registry.AUTO_SOLVERS` that supports the problem and is expected to
    be fastest, or else `registry.DEFAULT_SOLVER`. Streamed X uses `registry.STREAMING_SOLVERS` and a row split. Trees
    and --absorb have their own methods. The call is not collective: it depends only on `spec`, so all ranks get the
    same plan, and --dry-run can plan for another rank count.

    Parameters
    ----------
    spec : ProblemSpec
        The resolved options, the exact or estimated data statistics, and the ranks, threads, network and memory.
    allows_homotopy : bool
        Whether --solver auto may choose a homotopy, which cannot start from given coefficients.

    Returns
    -------
    Plan
        `name` and `method` identify the solver. `split` is "rows" or "columns", as reported to the user, and `layout`
        is the arrangement of X that the solver needs.

    Raises
    ------
    InputError
        If the requested solver or split does not support the problem, or cannot stream X.
    """
    if (
        _should_replicate(spec)
        and (single_rank_plan := choose_plan(replace(spec, rank_count=1))).method.fitter == "linear"
    ):
        return single_rank_plan._replace(
            spec=spec, split="rows", layout=replace(single_rank_plan.layout, replicated=True)
        )
    if spec.options.model in registry.TREES:
        name = "histogram"
        method = registry.get_tree_method()
    elif spec.options.absorb:
        name = "absorb"
        method = registry.get_absorbing_method()
    else:
        method = registry.get_solver_class(name := _choose_solver(spec, allows_homotopy))
    if spec.statistics.is_streamed:
        return Plan(
            spec, name, method, "rows", Layout("rows", splits_vectors=method.choose_layout(spec, "rows").splits_vectors)
        )
    split = method.choose_split(spec) if spec.options.split == "auto" else spec.options.split
    layout = method.choose_layout(spec, split)
    return Plan(spec, name, method, layout.split if spec.options.split == "auto" else split, layout)


def format_plan(plan: Plan, options: Options) -> str:
    """Return the log line for `plan`. `options` are the user's, before planning."""
    if plan.layout.replicated:
        return f"solver {plan.name} (chosen by auto); the data is too small to split, so every rank holds a copy"
    is_auto = options.solver == "auto" and plan.name in registry.SOLVERS
    remarks = ["chosen by auto"] if is_auto else []
    if plan.layout.split != plan.split:
        remarks.append(f"then regrouped by {plan.layout.split}")
    if is_auto or (options.split == "auto" and len(plan.method.splits) > 1 and plan.spec.rank_count > 1):
        # Naming a homotopy solver would replace the penalty grid with its own knots.
        solver_flag = "" if plan.method.defines_path else f"--solver {plan.name} "
        remarks.append(f"to repeat this, give {solver_flag}--split {plan.split}")
    return f"solver {plan.name}, split by {plan.split}" + (f" ({'; '.join(remarks)})" if remarks else "")
