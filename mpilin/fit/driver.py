"""The driver shared by all model types: it builds labels and folds, plans the fit, and selects a model."""

from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

from mpilin import registry
from mpilin.clock import CLOCK
from mpilin.data import labels as labelling
from mpilin.data.labels import Labels
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.fit import weights
from mpilin.fit.fitter import Fitter, close_collectively
from mpilin.fit.planning import data_dependent_options, planner
from mpilin.fit.run import Run
from mpilin.fit.selection import criterion, folds
from mpilin.fit.selection.criterion import Scores, ScoreTables
from mpilin.fit.selection.sampling_units import find_sampling_units
from mpilin.fit.summary import FitResult
from mpilin.linalg.imputed import ImputedCells, has_missing_calls
from mpilin.logger import log
from mpilin.options import rules
from mpilin.options.training import Options
from mpilin.parallel import threads


def _import_module(module_name: str) -> Any:
    """Import `mpilin.fit.<module_name>` lazily, so that a job loads only the kernels' sources that it needs."""
    with CLOCK.time_phase("compile"):
        return import_module(f"mpilin.fit.{module_name}")


def _plan_fit(run: Run, shard: Shard, labels: Labels) -> planner.Plan:
    """Return the plan, and resolve the remaining data-dependent options in `run.options`. Collective."""
    comm = run.comm
    options = data_dependent_options.resolve_penalty_scale(run.comm, shard, labels, run.options)
    shard.penalty_factor = penalty_factors = data_dependent_options.resolve_penalty_factors(shard, options)
    planning_options = replace(options, split="columns") if shard.is_column_shard else options
    statistics = planner.compute_data_statistics(comm, shard, labels)
    unpenalised_count = data_dependent_options.count_unpenalised(penalty_factors)
    plan = planner.choose_plan(
        planner.build_problem_spec(comm, planning_options, statistics, threads.get_thread_count(), unpenalised_count)
    )
    run.options = replace(plan.spec.options, split=options.split)
    run.solvers = [plan.name]
    run.split = plan.split
    return plan


def _create_fitter(
    run: Run,
    shard: Shard,
    labels: Labels,
    plan: planner.Plan,
    fold_indices: np.ndarray | None,
    validation: Shard | None,
    level_counts: np.ndarray | None,
) -> Fitter:
    if shard.targets is not None:
        user_plan = plan._replace(spec=replace(plan.spec, options=run.options))
        return _import_module("targets.fitter").TargetsFitter(run, shard, labels, user_plan, validation, level_counts)
    if plan.method.fitter in ("linear", "lar"):
        run.upgrade_stages(plan.spec.family.count_losses(plan.spec.statistics.class_count))
        if not rules.uses_homotopy(run.options):
            return _import_module("linear.fitter").LinearFitter(run, shard, labels, plan, fold_indices)
    log.info(planner.format_plan(plan, run.options))
    if plan.method.fitter == "absorbed":
        return _import_module("absorbed.fitter").AbsorbedFitter(run, shard, labels, plan, fold_indices)
    return registry.get_fitter_class(plan.method.fitter)(run, shard, labels, plan)


def _select_model(
    run: Run,
    fitter: Fitter,
    fold_indices: np.ndarray | None,
    validation: Shard | None,
    validation_labels: Labels | None,
) -> FitResult:
    """Fit candidates while their held-out scores justify it, and return the selected one. Collective."""
    comm = run.comm
    fold_count = run.options.cv
    cv_folds = (
        []
        if fold_indices is None
        else folds.build_folds(fitter.row_comm, fitter.from_shard_rows(fold_indices), fitter.weight, fold_count)
    )
    fold_weights = [fold.weight for fold in cv_folds] or [1.0]
    scores: list[list[Scores]] = [[] for _ in fold_weights]
    while True:
        fitter.extend_candidates()
        steps = range(len(scores[0]), len(fitter.path_values))
        for fold in cv_folds:
            scores[fold.fold_index] += fitter.score_fold(fold, steps)
        if validation and validation_labels:
            scores[0] += fitter.score_validation(validation, validation_labels, steps)
        tables = ScoreTables.from_scores(scores, fold_weights)
        criterion.check_comparable(run.options, tables)
        if not comm.broadcast_if_heterogeneous(
            fitter.should_continue(*criterion.compute_cost_curves(run.options, tables))
        ):
            break
    selected_step = comm.broadcast_if_heterogeneous(int(criterion.select_step(run.options, tables)))
    for fold in cv_folds:
        fold_scores = scores[fold.fold_index]
        fold_scores[selected_step] = fitter.complete_scores(fold, selected_step) | fold_scores[selected_step]
    tables = ScoreTables.from_scores(scores, fold_weights)
    curve, metrics = criterion.select_candidate(comm, run.options, fitter.path_parameter, fitter.path_values, tables)
    result = fitter.build_result(curve)
    result.model.curve = curve
    result.details["metrics"] = result.details.get("metrics") or metrics
    return result


def _build_labels(run: Run, shard: Shard, validation: Shard | None) -> tuple[Labels, Labels | None]:
    """Return the training labels, and the validation labels or None. Collective."""
    comm = run.comm
    options = run.options
    if shard.targets is not None:
        make_placeholder_labels = _import_module("targets.labels").make_placeholder_labels
        labels = make_placeholder_labels(comm, shard, options, bool(options.standard_errors or options.resample))
        return labels, make_placeholder_labels(comm, validation, options) if validation else None
    if options.shared_penalty:
        raise InputError("--shared-penalty requires multiple targets, but the data has one")
    labels = weights.resolve_weight_type(
        comm, shard, data_dependent_options.build_labels(comm, shard, options), options
    )
    if validation is None:
        return labels, None
    validation_labels = labelling.build_held_out_labels(comm, validation, labels.classes)
    return labels, labelling.apply_class_weights(comm, validation_labels, options.class_weight)


def _select_imputed_cells(run: Run, shard: Shard) -> None:
    """Mark missing genotype calls for imputation by fold, and clear `run.options.missing` if nothing was imputed."""
    is_refitted = run.options.cv or run.options.resample
    if is_refitted and shard.imputed_cells is None and has_missing_calls(run.comm, shard.X):
        no_flags = np.zeros((shard.local_row_count, 0), bool)
        shard.imputed_cells = ImputedCells.from_flags(np.arange(0), no_flags, shard.get_weights())
    if shard.imputed_cells is None:
        run.options = replace(run.options, missing=None)


def _has_changed_since_format_2(options: Options, shard: Shard, labels: Labels) -> bool:
    """Return whether a checkpoint of format 1 or 2 holds folds, scores or resamples that this run would not compute."""
    has_units = shard.groups is not None
    if (shard.imputed_cells and (options.cv or options.resample)) or (options.validation and options.class_weight):
        return True
    if options.cv and has_units and (options.cluster or options.strata):
        return True
    if not options.resample:
        return False
    lacks_penalty = not rules.is_penalised(options) or options.unpenalized or options.penalty_factor
    estimates_parameter = registry.get_family(options.model).list_estimated_parameters(vars(options))
    return bool(has_units or labels.weight_type == "frequency" or lacks_penalty or estimates_parameter)


def fit(run: Run, shard: Shard, validation: Shard | None, level_counts: np.ndarray | None = None) -> FitResult:
    """Fit and select a model for `shard`, and add the statistics of --resample if requested. Collective.

    `level_counts` is `TrainingStatistics.counts`, which determines the reference levels of resampled contrasts.
    """
    comm = run.comm
    options = run.options
    labels, validation_labels = _build_labels(run, shard, validation)
    criterion.check_options(options, labels.classes)
    unit_ids = find_sampling_units(comm, shard, labels, options)
    shard.groups = unit_ids  # many targets assign their own folds
    fold_indices = folds.assign_folds(comm, unit_ids, labels, options.cv, options.seed) if options.cv else None
    _select_imputed_cells(run, shard)
    if _has_changed_since_format_2(options, shard, labels):
        run.discard_stages_before(3)
    plan = _plan_fit(run, shard, labels)
    resample_shard = None
    if options.resample and shard.targets is None:
        _import_module("resample").validate_options(options)
        shard.owns_matrix = False
        resample_shard = replace(shard, absorbed=dict(shard.absorbed))
    fitter = _create_fitter(run, shard, labels, plan, fold_indices, validation, level_counts)
    with close_collectively(fitter.close):
        if options.has_held_out and not fitter.selects_internally:
            result = _select_model(run, fitter, fold_indices, validation, validation_labels)
        else:
            fitter.extend_candidates()
            result = fitter.build_result(None)
    del fitter
    run.progress.finish_path()
    if resample_shard:
        _import_module("resample").add_resample_summary(
            result, run, resample_shard, labels, unit_ids, plan.spec, level_counts
        )
    if "standardize" in result.details:
        result.details["auto_scale"] = run.options.auto_scale
    if options.class_weight:
        result.details["class_weighted"] = True
    if labels.weight_type and (options.standard_errors or options.resample):
        result.details["weight_type"] = labels.weight_type
    return result
