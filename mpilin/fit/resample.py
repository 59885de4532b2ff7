"""Refits on bootstrap resamples of the rows, at the fitted model's penalty."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np

from mpilin import registry
from mpilin.data.labels import Labels, format_list
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.fit.fitter import close_collectively
from mpilin.fit.linear.fitter import create_collinearity_detector
from mpilin.fit.linear.model_set import ModelSet, SolverSetup, find_trivial_intercept
from mpilin.fit.linear.solution import (
    concatenate_solutions,
    deserialize_solution,
    find_worst_status,
    serialize_solution,
)
from mpilin.fit.planning import set_planner
from mpilin.fit.planning.planner import choose_plan
from mpilin.fit.run import Arrays, Run, Snapshot
from mpilin.fit.scheduling.groups import RankGroups, convert_to_row_shard
from mpilin.fit.scheduling.scheduler import Progress, Scheduler
from mpilin.fit.summary import FitResult
from mpilin.inference.bootstrap import draw_row_multipliers
from mpilin.inference.resample_summary import RefitTable
from mpilin.linalg.matrix import Layout, Matrix
from mpilin.linalg.storage.blocks import make_dense
from mpilin.logger import log
from mpilin.model.contrasts import ReferenceLevel, choose_references
from mpilin.model.linear import LinearModel
from mpilin.options import rules
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator
from mpilin.problem.problem import Problem
from mpilin.solvers.method import ProblemSpec
from mpilin.solvers.path_solver import ModelEntry

if TYPE_CHECKING:
    from mpilin.fit.absorbed.problem import PanelProblem

_MAX_LISTED_FEATURES = 10
_MAX_DRAWS = 1000
_SEED_BITS = 32  # of --seed


def validate_options(options: Options) -> None:
    """Raise `InputError` if `options` are incompatible with `--resample`."""
    if rules.uses_homotopy(options) and not registry.get_solver_class(options.solver).is_lasso:
        raise InputError(
            f"--resample refits at a fixed penalty, but --solver {options.solver} does not minimise a penalised "
            "objective; give --solver lars"
        )


def find_non_estimable(
    problem: Problem, shard: Shard, weight: np.ndarray, references: Sequence[ReferenceLevel]
) -> np.ndarray:
    """Return the unpenalised features whose coefficients the rows of positive `weight` do not determine. Collective.

    If every level of a category has an indicator, the contrast with its level in `references` is tested instead.
    """
    matrix = problem.matrix
    feature_indices = np.arange(shard.features.count)
    reference_indices = np.array([reference.feature_index for reference in references], np.int64)
    if problem.options.absorb:  # `problem` is the panel of those rows
        return cast("PanelProblem", problem).find_non_estimable(reference_indices)
    if rules.is_penalised(problem.options):
        is_tested = ~np.isin(problem.unpenalised_features, reference_indices)
        feature_indices = problem.unpenalised_features[is_tested]
        if not len(feature_indices):
            return feature_indices
        comm = matrix.row_comm if matrix.row_comm.size > 1 else Communicator()
        block = make_dense(problem.design[:, int(problem.has_free_intercept) :][:, is_tested])
        matrix = Matrix(comm, block, Layout(), np.arange(len(feature_indices)), len(feature_indices))
    labels = replace(problem.labels, weight=weight)
    collinearity_detector = create_collinearity_detector(matrix.row_comm, shard, labels, problem.options)
    return feature_indices[collinearity_detector.find_non_estimable(matrix)[: len(feature_indices)]]


def draw_entries(setup: SolverSetup, unit_ids: np.ndarray | None, resample_index: int) -> list[ModelEntry]:
    """Return one resample's entry for each one-vs-rest class, given each row's sampling unit. Collective."""
    problem, spec, *_ = setup
    labels = problem.labels
    for attempt in range(_MAX_DRAWS):  # with few sampling units, a draw may have total weight 0
        seed = spec.options.seed + (attempt << _SEED_BITS)
        multipliers = draw_row_multipliers(labels, unit_ids, problem.matrix.first_row, seed, resample_index)
        weight = labels.weight * multipliers
        if problem.matrix.row_comm.allreduce_sum(weight.sum()):
            break
    loss_count = spec.family.count_losses(spec.statistics.class_count)
    is_single_margin = loss_count == 1 and not (spec.is_joint or spec.requirements or spec.options.absorb)
    trivial_intercept = find_trivial_intercept(problem, labels.values, weight) if is_single_margin else None
    row_counts = multipliers if problem.depends_on_rows else None
    return [ModelEntry(labels.values, weight, index, trivial_intercept, row_counts) for index in range(loss_count)]


def _build_refit_options(options: Options, result: FitResult) -> Options:
    options = replace(options, l1=float(result.details["l1"]), l2=float(result.details["l2"]))
    options = replace(
        options, path=None, path_over=None, penalties=None, l1_ratio=None, cv=None, validation=(), standard_errors=False
    )
    return replace(options, solver="auto", max_iter=None) if rules.uses_homotopy(options) else options


def _build_setup(
    run: Run, shard: Shard, labels: Labels, spec: ProblemSpec, result: FitResult, stack: ExitStack
) -> tuple[Scheduler, SolverSetup]:
    comm = run.comm
    features = shard.features
    get_excluded_mask = None
    unidentified_names = set(result.details.get("not_identified", ()))
    if unidentified_names:
        is_unidentified = np.array(
            [features.get_name(feature_index) in unidentified_names for feature_index in range(features.count)]
        )
        get_excluded_mask = lambda matrix: is_unidentified[matrix.feature_ids]  # noqa: E731
    if spec.options.absorb:
        from mpilin.fit.absorbed.fitter import build_absorbed_setup

        setup = build_absorbed_setup(comm, shard, labels, spec, get_excluded_mask)
        return Scheduler(run, RankGroups(comm, 1, stack), 1), setup
    if not spec.has_block_storage or spec.options.split == "columns":  # every rank takes part in every refit
        if shard.is_column_shard:
            spec = replace(spec, options=replace(spec.options, split="columns"))
        plan = choose_plan(spec, allows_homotopy=False)
        layout = replace(plan.layout, is_shuffled=False, is_compact=False, splits_vectors=False)
        problem = Problem.build(comm, shard, labels, spec.options, layout, get_excluded_mask)
        return Scheduler(run, RankGroups(comm, 1, stack), 1), SolverSetup(
            problem, spec, set_planner.build_solver_config(plan)
        )
    convert_to_row_shard(comm, shard)
    set_plan = set_planner.plan_independent_models(comm, spec, run.options.resample or 0)
    groups = RankGroups(comm, set_plan.group_count, stack)
    problem = Problem.build(comm, shard, labels, spec.options, Layout(), get_excluded_mask)
    scheduler = Scheduler(run, groups, groups.thread_count if set_plan.uses_thread_workers else 1)
    return scheduler, set_planner.build_group_setup(groups, problem, spec, set_plan)


def add_resample_summary(
    result: FitResult,
    run: Run,
    shard: Shard,
    labels: Labels,
    unit_ids: np.ndarray | None,
    spec: ProblemSpec,
    level_counts: np.ndarray | None,
) -> None:
    """Refit on `--resample` bootstrap resamples, and add the coefficient summaries to `result.model`. Collective.

    `shard` must still hold its X. `level_counts` is `TrainingStatistics.counts`.
    """
    model = result.model
    resample_count = run.options.resample or 0
    stack = ExitStack()
    assert isinstance(model, LinearModel)
    spec = replace(spec, options=_build_refit_options(run.options, result))
    scheduler, setup = _build_setup(run, shard, labels, spec, result, stack)
    groups = scheduler.groups
    problem = setup.problem
    options = spec.options
    loss_count = spec.family.count_losses(spec.statistics.class_count)
    references = choose_references(model.features, level_counts)
    references = [reference for reference in references if reference.feature_index is not None]
    if unit_ids is not None:
        unit_ids = groups.allgather_rows(problem.matrix.from_shard(unit_ids))
    log.info(f"{resample_count:,} resamples, solver {setup.solver_name}, {groups.format_description()}")

    def iterate_refits(resample_indices: Sequence[int]) -> Iterator[Progress]:
        batch_size = max(setup.batch_size // loss_count, 1)
        for batch_resamples in (
            resample_indices[start : start + batch_size] for start in range(0, len(resample_indices), batch_size)
        ):
            model_set = ModelSet(
                setup,
                [
                    entry
                    for resample_index in batch_resamples
                    for entry in draw_entries(setup, unit_ids, resample_index)
                ],
            )
            results = Arrays()
            entry_results = model_set.solve(
                dict.fromkeys(range(len(model_set.entries)), (options.l1 or 0.0, options.l2 or 0.0))
            )
            for batch_index, resample_index in enumerate(batch_resamples):
                class_solutions = [
                    entry_results[batch_index * loss_count + loss_index].solution for loss_index in range(loss_count)
                ]
                results |= serialize_solution(
                    str(resample_index), concatenate_solutions(class_solutions, model.features.count)
                )
                entry_index = batch_index * loss_count
                results[f"{resample_index} non-estimable"] = find_non_estimable(
                    model_set.get_problem(entry_index) if options.absorb else problem,
                    shard,
                    model_set.entries[entry_index].weight,
                    references,
                )
            yield Progress(results=results)

    def list_pending_indices() -> list[int]:
        return [index for index in range(resample_count) if str(index) not in run.results]

    with close_collectively(stack.close):
        scheduler.run_queues(
            list(map(iterate_refits, scheduler.assign_tasks(list_pending_indices()))),
            lambda: Snapshot(model, {}),
            lambda: {"resamples": sum(key.isdigit() for key in run.results)},
        )
    results = run.results
    solutions = [deserialize_solution(str(index), results) for index in range(resample_count)]
    non_estimable = [results.get(f"{index} non-estimable", np.arange(0)) for index in range(resample_count)]
    table = RefitTable([solution.step for solution in solutions], non_estimable, model.coef.shape)
    model.resample = table.compute_summary()
    if references:
        model.contrast_resample = table.compute_summary(references)
    if len(non_estimable_indices := np.unique(np.concatenate(non_estimable))):
        names = format_list(
            [model.features.get_name(index) for index in non_estimable_indices[:_MAX_LISTED_FEATURES].tolist()],
            _MAX_LISTED_FEATURES - 1,
        )
        log.info(f"some refits do not identify these coefficients, and are excluded from their summaries: {names}")
    if (
        result.status == "converged"
        and (convergence := find_worst_status([solution.convergence for solution in solutions])).status != "converged"
    ):
        failure_count = sum(solution.convergence.status == convergence.status for solution in solutions)
        result.status = convergence.status
        result.reason = f"in {failure_count} of {resample_count} resamples, {convergence.reason}"
