"""The plan for a set of linear models: its path solver, its batch size, and its division among ranks and threads."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from mpilin import registry
from mpilin.fit.linear.model_set import SolverSetup
from mpilin.fit.linear.solver_loop import SolverConfig
from mpilin.fit.planning.memory_estimate import estimate_spare_bytes
from mpilin.fit.planning.planner import Plan, choose_plan
from mpilin.fit.scheduling.groups import RankGroups, choose_group_count, is_small_problem
from mpilin.inference.covariance import INFERENCE_TOL
from mpilin.linalg import costs
from mpilin.linalg.matrix import Layout
from mpilin.options import rules
from mpilin.parallel.communicator import Communicator
from mpilin.problem.problem import Problem
from mpilin.solvers.method import MAX_RETAINED_PATHS, ProblemSpec
from mpilin.solvers.solver import Solver

_VECTORS_PER_MODEL = 16  # of row length and of feature length, at the peak of a path solver's iteration
_IDLE_VECTORS_PER_MODEL = 8  # the same, between two penalties
_BATCH_MEMORY_FRACTION = 0.5  # of a rank's spare memory
_MAX_BATCH_BYTES = 400e6  # per thread, where models outnumber a batch; larger batches are no faster
_MAX_IDLE_BYTES = 1 << 28  # of single-model solvers, which restart cheaply
_MIN_DIVIDED_ENTRIES = 300_000  # of X; a smaller job finishes before copying X to other ranks would pay
_SINGLE_MODEL_PASSES = 12  # per penalty of a path; each takes about as long again in Python
_STREAMING_PATH_SOLVER = "newton-lanes"  # it reads X only through products, so its models share each pass
_HOMOTOPY_FALLBACK = "block-newton"  # a homotopy stalls on collinear columns, to which this is insensitive


class SetPlan(NamedTuple):
    """How a set of models is fitted."""

    path_solver: str | None = None  # a key of registry.PATH_SOLVERS
    batch_size: int = 1  # models per batch
    group_count: int = 1  # of ranks, each with a copy of X
    uses_thread_workers: bool = False  # whether a rank's threads fit separate batches, instead of sharing each
    retains_state: bool = True  # whether every model's solver stays in memory between two batches of penalties


def _has_default_method(spec: ProblemSpec) -> bool:
    options = spec.options
    return options.solver == options.split == "auto" and options.stop == "gap" and options.max_iter is None


def can_use_path_solver(spec: ProblemSpec) -> bool:
    """Return whether the user has left the method open, and the loss is smooth and has no parameter to estimate."""
    is_estimated = spec.family.list_estimated_parameters(vars(spec.options))
    return _has_default_method(spec) and spec.has_block_storage and spec.family.is_smooth and not is_estimated


def _count_vector_bytes(spec: ProblemSpec, rank_count: int) -> float:
    return 8 * (spec.statistics.row_count / rank_count + spec.statistics.feature_count) * spec.output_count


def _estimate_model_bytes(name: str, spec: ProblemSpec, rank_count: int) -> float:
    solver_bytes = registry.get_path_solver_class(name).estimate_model_bytes(spec)
    return _VECTORS_PER_MODEL * _count_vector_bytes(spec, rank_count) + solver_bytes


def _estimate_single_model_seconds(spec: ProblemSpec) -> float:
    pass_seconds = replace(spec, rank_count=1, thread_count=1).estimate_pass_seconds("rows")
    return spec.cold_start_factor * _SINGLE_MODEL_PASSES * 2 * (pass_seconds + 2 * costs.PASS_OVERHEAD_SECONDS)


def choose_path_solver(spec: ProblemSpec, model_count: int, excluded: Collection[str] = ()) -> str | None:
    """Return the path solver of least estimated cost for `model_count` models, or None to fit them one at a time."""
    if not (can_use_path_solver(spec) and (spec.has_l1 or spec.has_l2)):
        return None
    available_bytes = _BATCH_MEMORY_FRACTION * estimate_spare_bytes(spec)
    seconds: dict[str | None, float] = {None: _estimate_single_model_seconds(spec)}
    for name in registry.AUTO_PATH_SOLVERS:
        if name in excluded or not (solver_class := registry.get_path_solver_class(name)).supports_problem(spec):
            continue
        batch_size = solver_class.max_batch_size if solver_class.has_fixed_cost else 1
        if solver_class.is_serial:
            required_bytes = spec.thread_count * min(batch_size, model_count) * _estimate_model_bytes(name, spec, 1)
        else:
            required_bytes = _estimate_model_bytes(name, spec, spec.rank_count)
        if required_bytes + solver_class.is_column_major * spec.statistics.nbytes <= available_bytes:
            seconds[name] = solver_class.estimate_seconds(spec) * max(batch_size / model_count, 1)
    return min(seconds, key=seconds.__getitem__)


def _list_serial_solvers() -> list[str]:
    return [name for name in registry.AUTO_PATH_SOLVERS if registry.get_path_solver_class(name).is_serial]


def _can_share_passes(spec: ProblemSpec) -> bool:
    """Return whether `_STREAMING_PATH_SOLVER` can fit `spec`, whose X is streamed."""
    return (
        can_use_path_solver(replace(spec, statistics=spec.statistics._replace(is_streamed=False)))
        and spec.has_l2
        and not rules.should_reimpute(spec.options)
        and registry.get_path_solver_class(_STREAMING_PATH_SOLVER).supports_problem(spec)
        and 2 * _estimate_model_bytes(_STREAMING_PATH_SOLVER, spec, spec.rank_count) <= compute_batch_budget_bytes(spec)
    )


def plan_independent_models(comm: Communicator, spec: ProblemSpec, model_count: int, fold_count: int = 0) -> SetPlan:
    """Plan `model_count` targets or resamples, each of which keeps `fold_count` more models. Collective."""
    if spec.statistics.is_packed or spec.options.split == "columns":
        return SetPlan()
    is_streamed = spec.statistics.is_streamed
    group_count = 1 if is_streamed else choose_group_count(comm, spec, model_count)
    is_single_rank = group_count == comm.size and not is_streamed
    excluded = ["gram", *([] if is_single_rank else _list_serial_solvers())]
    name = None if rules.should_reimpute(spec.options) else choose_path_solver(spec, model_count, excluded)
    if is_streamed and _can_share_passes(spec):
        name = _STREAMING_PATH_SOLVER
    if name is None:
        return SetPlan(None, 1, group_count, is_single_rank)
    solver_class = registry.get_path_solver_class(name)
    batch_size = solver_class.max_batch_size
    if not solver_class.has_fixed_cost:
        model_bytes = _estimate_model_bytes(name, spec, comm.size // group_count) * (1 + fold_count / 2)
        batch_size = max(1, min(batch_size, int(compute_batch_budget_bytes(spec) / model_bytes)))
    return SetPlan(name, batch_size, group_count, is_single_rank)


def compute_batch_budget_bytes(spec: ProblemSpec) -> float:
    """Return the bytes that each thread may use for one of many batches."""
    return min(_BATCH_MEMORY_FRACTION * estimate_spare_bytes(spec) / spec.thread_count, _MAX_BATCH_BYTES)


def plan_folds_and_classes(comm: Communicator, plan: Plan) -> SetPlan:
    """Plan the models of one target: each class of the full data and of every fold. Collective."""
    spec = plan.spec
    options = spec.options
    loss_count = spec.family.count_losses(spec.statistics.class_count)
    model_count = loss_count * (1 + (options.cv or 0))
    if model_count == 1 and not options.has_path:
        return SetPlan()
    available_bytes = _BATCH_MEMORY_FRACTION * estimate_spare_bytes(spec)
    copy_bytes = rules.should_reimpute(options) * (options.cv or 0) * spec.statistics.nbytes / comm.size
    step_count = options.path or len(options.penalties or ()) or (10 if options.has_path else 1)
    # One-vs-rest classes alone share too few active columns for a common working set.
    batched_count = loss_count if copy_bytes else 1 if spec.has_l1 and not options.cv else model_count
    can_divide = _has_default_method(spec) and spec.has_block_storage and not copy_bytes and model_count > 1
    task_count = step_count * math.ceil(model_count / 8)
    can_divide = can_divide and choose_group_count(comm, spec, task_count) == comm.size
    name = choose_path_solver(spec, batched_count, [] if can_divide else _list_serial_solvers())
    if plan.method.defines_path and not (name == "gram" and options.cv):
        return SetPlan("lars", retains_state=copy_bytes <= available_bytes and model_count <= MAX_RETAINED_PATHS)
    if name is None:
        idle_bytes = _IDLE_VECTORS_PER_MODEL * _count_vector_bytes(spec, comm.size) * model_count + copy_bytes
        fits = not spec.statistics.is_streamed and idle_bytes <= min(available_bytes, _MAX_IDLE_BYTES)
        if can_divide and fits and is_small_problem(spec) and spec.statistics.entry_count >= _MIN_DIVIDED_ENTRIES:
            return SetPlan(None, 1, comm.size, True)
        return SetPlan(retains_state=fits or not options.cv)
    solver_class = registry.get_path_solver_class(name)
    model_bytes = _estimate_model_bytes(name, spec, 1 if solver_class.is_serial else comm.size)
    batch_size = max(1, min(solver_class.max_batch_size, int(available_bytes / model_bytes)))
    fits = model_count * model_bytes + copy_bytes <= available_bytes
    return SetPlan(name, batch_size, comm.size if solver_class.is_serial else 1, solver_class.is_serial, fits)


def build_solver_config(plan: Plan, is_nearly_collinear: bool = False) -> SolverConfig:
    """Return the `SolverConfig` for `plan`, with the solver's default tolerance unless --tol is given."""
    spec = plan.spec
    options = spec.options
    if not issubclass(plan.method, Solver):
        return SolverConfig(_HOMOTOPY_FALLBACK, options, options.tol or Solver.default_tol, True, True)
    tol = options.tol or (plan.method.default_tol if spec.has_l1 or spec.has_l2 else plan.method.unpenalised_tol)
    if options.standard_errors:
        tol = min(tol or 1, INFERENCE_TOL)
    return SolverConfig(plan.name, options, tol, options.solver == "auto", is_nearly_collinear)


def build_group_setup(
    groups: RankGroups,
    problem: Problem,
    spec: ProblemSpec,
    set_plan: SetPlan,
    is_nearly_collinear: bool = False,
    keeps_rows: bool = False,
) -> SolverSetup:
    """Return the setup of this rank's group, given `problem` split by rows over all ranks. Collective.

    With `keeps_rows`, X stays row-major even if the single-model solver prefers another layout.
    """
    is_single_rank = groups.comm.size == 1 and spec.has_block_storage
    split = "columns" if spec.statistics.is_packed else "auto" if is_single_rank else "rows"
    thread_count = 1 if set_plan.uses_thread_workers else spec.thread_count
    spec = replace(
        spec, options=replace(spec.options, split=split), rank_count=groups.comm.size, thread_count=thread_count
    )
    plan = choose_plan(spec, allows_homotopy=False)
    layout = Layout() if keeps_rows else plan.layout
    if set_plan.path_solver:
        layout = Layout(is_column_major=registry.get_path_solver_class(set_plan.path_solver).is_column_major)
    if spec.has_block_storage:
        problem = groups.build_group_problem(problem, layout)
    return SolverSetup(
        problem, spec, build_solver_config(plan, is_nearly_collinear), set_plan.path_solver, set_plan.batch_size
    )
