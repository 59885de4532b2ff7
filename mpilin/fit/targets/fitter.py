"""A fitter for one model per target, each with a penalty selected on held-out data.

Each rank stores the results of a range of the targets. A group of ranks fits its ranks' targets, one block at a time.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mpilin import registry
from mpilin.data.labels import Labels, format_list
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.fit.fitter import Fitter
from mpilin.fit.linear.identification import CollinearityDetector
from mpilin.fit.linear.initial_model import load_initial_targets
from mpilin.fit.linear.solution import ConvergenceStatus
from mpilin.fit.planning import data_dependent_options, memory_estimate, set_planner
from mpilin.fit.planning.planner import Plan
from mpilin.fit.run import Arrays, Run, Snapshot
from mpilin.fit.scheduling.groups import (
    RankGroups,
    convert_to_row_shard,
)
from mpilin.fit.scheduling.scheduler import Progress, Scheduler
from mpilin.fit.selection import criterion, folds, penalty_grid
from mpilin.fit.selection.criterion import Scores, ScoreTables
from mpilin.fit.selection.folds import Fold
from mpilin.fit.summary import FitResult
from mpilin.fit.targets.blocks import (
    GramAccuracyError,
    GramBlock,
    IterativeBlock,
    TargetBlock,
    ValidationTargets,
    build_shared_grams,
)
from mpilin.fit.targets.label_scoring import LabelScorer, OutOfFoldMargins
from mpilin.fit.targets.labels import GroupTargets, allgather_labels, find_target_classes, partition_targets
from mpilin.fit.targets.normal_equations import choose_gram_block_size, reserve_gram_memory
from mpilin.fit.targets.uncertainty import TargetUncertainty, suppress_target_warnings
from mpilin.inference import covariance
from mpilin.linalg.matrix import Layout
from mpilin.linalg.storage.blocks import Block, count_bytes, make_dense
from mpilin.logger import log
from mpilin.metrics.multilabel import OUTCOME_COUNT, compute_f1, get_positive_class
from mpilin.metrics.multitarget import average_scores, list_score_names
from mpilin.model.model import ValidationCurve
from mpilin.model.targets import MultiTargetModel
from mpilin.options import rules
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator
from mpilin.parallel.memory import format_bytes
from mpilin.problem.problem import Problem
from mpilin.solvers.method import ProblemSpec
from mpilin.solvers.solver import DistributedState

_STATUSES = ("converged", "max-iter", "stalled")
_SCALAR_NAMES = ("intercept", "l1", "l2", "objective", "divisor", "gap", "status", "trivial", "handed_over")

# Maps a block and its targets' indices in the group to arrays whose first axis is those targets.
BlockFunction = Callable[[TargetBlock, np.ndarray], Arrays]


def _reserve_target_memory(comm: Communicator, spec: ProblemSpec, targets: Block) -> ProblemSpec:
    """Return `spec` with `memory_bytes` reduced by a rank's coefficients and labels. Collective."""
    coef_bytes = 8 * math.ceil(targets.minor_size / comm.size) * spec.statistics.feature_count
    reserved_bytes = coef_bytes + memory_estimate.estimate_target_option_bytes(spec, targets.minor_size)
    reserved_bytes += (2 if comm.size > 1 else 1) * comm.allreduce_max(count_bytes(targets))
    if reserved_bytes > (available_bytes := memory_estimate.estimate_spare_bytes(spec)):
        advice = (
            f"run {math.ceil(comm.size * reserved_bytes / available_bytes):,} ranks with the same memory per rank"
            if available_bytes
            else "increase the memory per rank"
        )
        raise InputError(
            f"{targets.minor_size:,} targets x {spec.statistics.feature_count:,} features need "
            f"{format_bytes(reserved_bytes)} per rank for coefficients and labels, "
            f"but {format_bytes(available_bytes)} is available; {advice}"
        )
    return replace(spec, memory_bytes=spec.memory_bytes - reserved_bytes)


class TargetsFitter(Fitter):
    """A fitter for multi-target models.

    With `--shared-penalty`, its candidates are the steps of one path for all targets. Otherwise it selects each
    target's penalty internally.
    """

    def __init__(
        self,
        run: Run,
        shard: Shard,
        labels: Labels,
        plan: Plan,
        validation: Shard | None,
        level_counts: np.ndarray | None,
    ) -> None:
        assert shard.targets is not None
        comm = run.comm
        options = run.options
        spec = _reserve_target_memory(run.comm, plan.spec, shard.targets)
        self._run = run
        self._features = shard.features
        self._score_names = list_score_names(spec.family, options.score)
        self._target_names = shard.target_names
        self._target_count = shard.targets.minor_size
        self._classes = find_target_classes(comm, shard, spec.family, options)
        self._target_ranges = partition_targets(self._target_count, comm.size)
        self._local_range = self._target_ranges[comm.rank]
        run.set_state_partition(self._target_count, self._local_range.start, self._local_range.stop)
        data_dependent_options.check_bounds(shard, labels, options)
        if options.standard_errors:
            covariance.check_problem(spec)
        self._initial_parameters = None
        if options.init:
            self._initial_parameters = load_initial_targets(
                comm, options.init, shard.features, self._classes, self._local_range
            )
        clusters = covariance.encode_shard_clusters(comm, shard, labels) if options.standard_errors else None
        label_shard = shard
        if spec.statistics.is_packed:  # genotypes stay split by columns, so every rank scores every row
            label_shard = allgather_labels(comm, shard)
            validation = validation and allgather_labels(comm, validation)
        else:
            convert_to_row_shard(comm, shard)
        self._stack = ExitStack()
        gram_spec = reserve_gram_memory(spec)
        use_gram = gram_spec is not None
        spec = gram_spec or spec
        set_plan = set_planner.plan_independent_models(comm, spec, self._target_count, options.cv or 0)
        if use_gram and set_plan.path_solver and registry.get_path_solver_class(set_plan.path_solver).is_column_major:
            set_plan = set_plan._replace(path_solver=None, batch_size=1)  # the Gram matrices need X by rows
        self._groups = groups = RankGroups(comm, set_plan.group_count, self._stack)
        self._scheduler = Scheduler(run, groups, groups.thread_count if set_plan.uses_thread_workers else 1)
        self._targets = GroupTargets(groups, label_shard, self._target_ranges, self._classes, options)
        is_penalised = spec.has_l1 or spec.has_l2 or options.has_bounds
        self._collinearity_detector = collinearity_detector = (
            None if is_penalised else CollinearityDetector(comm, shard, labels, options)
        )
        row_shard = replace(shard, X=make_dense(np.zeros((shard.local_row_count, 0))), first_column=None)
        layout = Layout("columns" if spec.statistics.is_packed else "rows")
        problem = Problem.build(
            comm,
            shard,
            labels,
            options,
            layout,
            collinearity_detector.find_collinear_columns if collinearity_detector else None,
        )
        self.weight = labels.weight
        self.row_comm = comm
        self._grams = None
        if use_gram:
            fold_indices = (
                folds.assign_folds(comm, shard.groups, labels, options.cv, options.seed) if options.cv else None
            )
            self._grams = build_shared_grams(groups, problem, fold_indices, self._stack)
        is_nearly_collinear = bool(collinearity_detector and collinearity_detector.is_nearly_collinear)
        self._setup = setup = set_planner.build_group_setup(
            groups, problem, spec, set_plan, is_nearly_collinear, use_gram
        )
        self._block_size = choose_gram_block_size(spec, groups) if self._grams else setup.batch_size
        self._fold_groups = None if label_shard.groups is None else groups.allgather_rows(label_shard.groups)
        self._uncertainty = None
        if options.standard_errors or options.resample:
            self._uncertainty = TargetUncertainty(
                setup,
                row_shard,
                collinearity_detector.is_dropped if collinearity_detector else None,
                None if clusters is None else groups.allgather_rows(clusters),
                self._fold_groups,
                level_counts,
            )
            self._block_size = max(self._block_size // (options.resample or 1), 1)  # a job stops only between blocks
        self._validation = validation and (
            groups.allgather_block(validation.X),
            None if validation.offset is None else groups.allgather_rows(validation.offset),
            GroupTargets(groups, validation, self._target_ranges, self._classes, options),
        )
        self._is_wide = spec.statistics.feature_count > spec.statistics.row_count
        self.path_parameter = options.path_over or "l1"
        self.path_values = np.zeros(0)
        self._grid: penalty_grid.PenaltySchedule | None = None
        self._label_scorer: LabelScorer | None = None  # set in the last stage of a multi-label fit
        run.solvers = ["gram" if self._grams else self._setup.solver_name]
        run.split = problem.matrix.layout.split
        split_description = "split by columns" if spec.statistics.is_packed else groups.format_description()
        log.info(f"{self._target_count:,} targets, solver {run.solvers[0]}, {split_description}")

    def close(self) -> None:
        """Free the rank groups' communicators and shared memory."""
        self._stack.close()

    def _build_block(self, target_indices: np.ndarray, use_gram: bool) -> TargetBlock:
        columns = self._targets.build_columns(target_indices)
        validation = None
        if self._validation:
            X, offset, validation_targets = self._validation
            validation = ValidationTargets(X, offset, validation_targets.build_columns(target_indices))
        initial_parameters = None
        if self._initial_parameters is not None:  # each target's row comes from the one rank that stores it
            is_local, local_indices = self._find_local_targets(target_indices)
            initial_parameters = np.zeros((len(target_indices), self._features.count + 1))
            initial_parameters[is_local] = self._initial_parameters[local_indices]
            self._groups.comm.allreduce_sum_inplace(initial_parameters)
        if use_gram and self._grams:
            return GramBlock(self._setup, columns, validation, initial_parameters, self._grams)
        return IterativeBlock(self._setup, columns, validation, initial_parameters, self._fold_groups)

    def _find_local_targets(self, target_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a mask of the `target_indices` that this rank stores, and their indices in its range."""
        ids = self._targets.ids[target_indices]
        is_local = (ids >= self._local_range.start) & (ids < self._local_range.stop)
        return is_local, ids[is_local] - self._local_range.start

    def _store_local_results(self, local_results: Arrays, target_indices: np.ndarray, block_results: Arrays) -> None:
        """Copy the rows of `block_results` for this rank's targets into `local_results`, and mark them done."""
        is_local, local_indices = self._find_local_targets(target_indices)
        for name, values in (block_results | {"done": np.ones(len(target_indices), bool)}).items():
            local_results[name][local_indices] = values[is_local]

    def _process_targets(
        self, target_indices: np.ndarray, block_function: BlockFunction, local_results: Arrays
    ) -> None:
        """Apply `block_function` to the targets: by Gram matrices where they are accurate, otherwise iteratively."""
        use_gram = (
            self._targets.find_complete_targets(target_indices) if self._grams else np.zeros(len(target_indices), bool)
        )
        while use_gram.any():
            try:
                self._store_local_results(
                    local_results,
                    target_indices[use_gram],
                    block_function(self._build_block(target_indices[use_gram], True), target_indices[use_gram]),
                )
                break
            except GramAccuracyError as error:
                use_gram[use_gram.copy()] = ~error.target_mask
        remaining_indices = target_indices[~use_gram]
        batch_size = self._setup.batch_size
        for batch_indices in (
            remaining_indices[start : start + batch_size] for start in range(0, len(remaining_indices), batch_size)
        ):
            self._store_local_results(
                local_results, batch_indices, block_function(self._build_block(batch_indices, False), batch_indices)
            )

    def _build_queues(self, block_function: BlockFunction, local_results: Arrays) -> list[Iterator[Progress]]:
        """Return one queue per thread, for the blocks of the group's unfinished targets."""
        thread_count = self._scheduler.thread_count
        pending_indices = np.flatnonzero(~self._groups.comm.allgatherv(local_results["done"]))
        block_count = thread_count * math.ceil(len(pending_indices) / (thread_count * self._block_size))
        blocks = [block for block in np.array_split(pending_indices, max(block_count, 1)) if len(block)]

        def iterate_blocks(thread_index: int) -> Iterator[Progress]:
            for block in blocks[thread_index::thread_count]:
                self._process_targets(block, block_function, local_results)
                yield Progress()

        return list(map(iterate_blocks, range(min(thread_count, len(blocks)))))

    def _map_targets(self, block_function: BlockFunction, **shapes: tuple[int, ...]) -> Arrays:
        """Apply `block_function` to all targets, and return the results for this rank's range. Collective.

        `shapes` gives each result's shape per target. It must be called within a stage.
        """
        run = self._run
        local_count = len(self._local_range)
        local_results = {name: np.zeros((local_count, *shape)) for name, shape in shapes.items()} | {
            "done": np.zeros(local_count, bool)
        }
        if run.resumed_state:
            local_results = {
                name: run.resumed_state[name][self._local_range.start : self._local_range.stop]
                for name in local_results
            }

        def make_snapshot() -> Snapshot:
            zeros = np.zeros(self._target_count)
            model = self._build_model(
                np.zeros((0, self._features.count)), {"intercept": zeros, "l1": zeros, "l2": zeros}
            )
            ranking = self._label_scorer.get_state() if self._label_scorer else {}
            return Snapshot(
                model, {**ranking, **{name: DistributedState(values) for name, values in local_results.items()}}
            )

        self._scheduler.run_queues(
            self._build_queues(block_function, local_results),
            make_snapshot,
            lambda: {"targets": int(run.comm.allreduce_sum(local_results["done"].sum()))},
        )
        return local_results

    def _build_shared_grid(self) -> penalty_grid.PenaltySchedule:
        def compute_lambda_max() -> Arrays:
            local_results = self._map_targets(lambda block, _: {"strongest": block.compute_lambda_max()}, strongest=())
            return {
                "strongest": np.array(self._run.comm.allreduce_max(local_results["strongest"].max(initial=0)) or 1.0)
            }

        lambda_max = (
            1.0
            if penalty_grid.has_explicit_penalties(self._run.options)
            else float(self._run.run_stage(compute_lambda_max)["strongest"])
        )
        return penalty_grid.PenaltySchedule(self._run.options, self._is_wide, lambda_max)

    def _compute_mean_scores(self, path_values: np.ndarray) -> Arrays:
        """Return each held-out score as folds x steps, averaged over the targets for which it is defined."""
        options = self._run.options
        names = self._score_names

        def score_block(block: TargetBlock, _: np.ndarray) -> Arrays:
            scores = block.score_held_out(
                *penalty_grid.compute_penalties(options, np.outer(path_values, np.ones(block.target_count))),
                ~block.is_trivial,
            )
            return {name: np.moveaxis(table, -1, 0) for name, table in scores.items()}

        local_results = self._map_targets(score_block, **dict.fromkeys(names, (options.cv or 1, len(path_values))))
        sums = {
            name: (np.nansum(local_results[name], axis=0), (~np.isnan(local_results[name])).sum(axis=0))
            for name in names
        }
        return {name: np.divide(*self._run.comm.allreduce_sums(*sums[name])) for name in names}

    def extend_candidates(self) -> None:
        """Score the next range of shared penalties; do nothing without `--shared-penalty`.

        No warm start is kept between calls, so the first call covers the path's whole nominal length.
        """
        if self.selects_internally:
            return
        grid = self._grid or self._build_shared_grid()
        first_step = len(self.path_values)
        while grid.add_batch().stop < grid.nominal_step_count:
            pass
        self._grid = grid
        self.path_values = grid.path_values
        self._latest_scores = self._run.run_stage(lambda: self._compute_mean_scores(self.path_values[first_step:]))

    @property
    def selects_internally(self) -> bool:
        """Whether each target selects its own penalty, as it does without `--shared-penalty`."""
        return not self._run.options.shared_penalty

    def should_continue(self, costs: np.ndarray, errors: np.ndarray) -> bool:
        """Return whether the held-out `costs` and their standard `errors` justify extending the shared grid."""
        return self._grid is not None and self._grid.should_continue(costs, errors)

    def _get_scores(self, fold: int, steps: range) -> list[Scores]:
        return [
            {name: float(table[fold, step_index]) for name, table in self._latest_scores.items()}
            for step_index in range(len(steps))
        ]

    def score_fold(self, fold: Fold, steps: range) -> list[Scores]:
        """Return the mean scores of `fold` at `steps`, which `extend_candidates` has already computed."""
        return self._get_scores(fold.fold_index, steps)

    def score_validation(self, validation: Shard, labels: Labels, steps: range) -> list[Scores]:
        """Return the mean validation scores at `steps`, which `extend_candidates` has already computed."""
        return self._get_scores(0, steps)

    def _select_penalties(self, block: TargetBlock, options: Options) -> tuple[np.ndarray, Arrays, np.ndarray | None]:
        """Return each target's selected penalty, its held-out scores there, and its out-of-fold margins.

        The margins are None except in a multi-label fit with `--cv`.
        """
        grid = penalty_grid.PenaltySchedule(options, self._is_wide)
        is_active = np.ones(block.target_count, bool)
        lambda_max = (
            np.ones(block.target_count)
            if penalty_grid.has_explicit_penalties(options)
            else np.where(block.is_trivial, 1, block.compute_lambda_max())
        )
        tables = ScoreTables({}, block.held_out_weights)
        out_of_fold = None
        if self._label_scorer and options.cv:
            assert isinstance(block, IterativeBlock)
            out_of_fold = OutOfFoldMargins(block)
        while is_active.any():
            new_steps = grid.add_batch()
            for chunk in [range(step, step + 1) for step in new_steps] if out_of_fold else [new_steps]:
                scores = block.score_held_out(
                    *penalty_grid.compute_penalties(options, np.outer(grid.path_values[chunk], lambda_max)), is_active
                )
                for name, table in scores.items():
                    tables.by_name[name] = np.hstack([tables.by_name[name], table]) if chunk.start else table
                if out_of_fold:
                    out_of_fold.update(
                        chunk.start, block.comm.broadcast_if_heterogeneous(criterion.select_step(options, tables))
                    )
            is_active &= (
                block.comm.broadcast_if_heterogeneous(
                    grid.compute_continue_mask(*criterion.compute_cost_curves(options, tables))
                )
                & ~block.is_trivial
            )
            is_active &= block.held_out_weights.any(axis=0)
        selected_steps = block.comm.broadcast_if_heterogeneous(criterion.select_step(options, tables))
        penalties = grid.path_values[selected_steps] * lambda_max
        margins = (
            out_of_fold.compute_final_margins(selected_steps, *penalty_grid.compute_penalties(options, penalties))
            if out_of_fold
            else None
        )
        return (
            penalties,
            {name: criterion.take_step(tables.compute_mean(name), selected_steps) for name in tables.by_name},
            margins,
        )

    def _fit_block(self, block: TargetBlock, indices: np.ndarray, options: Options) -> Arrays:
        penalties, scores, out_of_fold_margins = (
            self._select_penalties(block, options)
            if options.has_held_out
            else (np.full(block.target_count, options.l1), {}, None)
        )
        l1, l2 = penalty_grid.compute_penalties(options, penalties)
        solutions, margins = block.fit(l1, l2, np.ones(block.target_count, bool))
        coef = np.zeros((block.target_count, self._features.count))
        scalars = np.zeros((block.target_count, len(_SCALAR_NAMES)))
        uncertainties = []
        for target, (solution, is_trivial) in enumerate(zip(solutions, block.is_trivial, strict=True)):
            assert solution is not None
            if self._uncertainty:
                values, weight = (array[:, target] for array in block.columns)
                solution, arrays = self._uncertainty.compute_target_results(
                    values, weight, solution, float(l1[target]), float(l2[target]), is_trivial
                )
                uncertainties.append(arrays)
            coef[target, solution.step.indices] = solution.step.values
            objective = solution.objective + block.compute_objective_constant(target)
            status = _STATUSES.index(solution.convergence.status)
            gap = np.nan if solution.gap is None else solution.gap
            scalars[target, :-2] = (
                solution.step.intercept[0],
                l1[target],
                l2[target],
                objective,
                solution.divisor,
                gap,
                status,
            )
        scalars[:, -2] = block.is_trivial
        scalars[0, -1] = block.fallback_count
        scores = scores or block.scorer.compute_scores(block.columns, margins)
        results = {
            "coef": coef,
            "figures": scalars,
            "scores": np.column_stack([scores[name] for name in self._score_names]),
        }
        if self._uncertainty:
            results |= {name: np.array([arrays[name] for arrays in uncertainties]) for name in self._uncertainty.shapes}
        if self._label_scorer:
            if out_of_fold_margins is not None:
                margins = out_of_fold_margins
            elif self._validation:
                margins = block.compute_validation_margins(coef, scalars[:, _SCALAR_NAMES.index("intercept")])
            results["label_outcomes"] = self._label_scorer.add_block(indices, margins)
        return results

    def _create_label_scorer(self) -> LabelScorer | None:
        """Return a scorer if the fit is multi-label and any resumed state has the finished targets' ranking."""
        resumed_state = self._run.resumed_state
        if (
            self._classes is None
            or (positive_class := get_positive_class(self._classes)) is None
            or (resumed_state and "ranking_codes" not in resumed_state)
        ):
            return None
        targets = self._validation[2] if self._validation else self._targets
        scorer = LabelScorer(
            self._groups.pool_comm, self._setup.problem.matrix.row_comm, targets, self._classes, positive_class
        )
        if resumed_state:
            scorer.restore_state(resumed_state)
        return scorer

    def _build_model(self, coef: np.ndarray, scalars: Arrays) -> MultiTargetModel:
        return MultiTargetModel(
            name=self._run.options.model,
            features=self._features,
            coef=coef,
            first_target=self._local_range.start,
            intercept=scalars["intercept"],
            l1=scalars["l1"],
            l2=scalars["l2"],
            names=self._target_names,
            target_classes=self._classes,
            parameters=self._setup.problem.family.get_parameters(),
        )

    def _format_targets(self, target_mask: np.ndarray) -> str:
        names = [
            self._target_names[index] if self._target_names else str(index)
            for index in np.flatnonzero(target_mask)[:20]
        ]
        return f"{np.count_nonzero(target_mask):,} of {self._target_count:,} targets ({format_list(names)})"

    def _warn_of_covariance_types(self, covariance_types: np.ndarray) -> None:
        options = self._run.options
        if (has_no_errors := covariance_types == b"").any():
            log.warning(
                f"{self._format_targets(has_no_errors)} have no standard errors: "
                "they are constant, did not converge, or have too few rows or clusters"
            )
        expects_robust = options.robust or self._setup.problem.labels.weight_type == "sampling"
        if not expects_robust and (is_robust := covariance_types == b"robust").any():
            log.warning(
                f"{self._format_targets(is_robust)} are overdispersed or not counts, "
                "so model-based standard errors are invalid; using robust ones (HC0)"
            )

    def _summarize_convergence(self, statuses: np.ndarray) -> ConvergenceStatus:
        if (status := _STATUSES[int(statuses.max())]) != "stalled":
            return ConvergenceStatus(status)
        advice = (
            "try a larger --tol"
            if rules.is_penalised(self._run.options)
            else "some may have no finite optimum; try --l2 1"
        )
        return ConvergenceStatus(
            status, f"the solver stalled for {self._format_targets(statuses == statuses.max())}; {advice}"
        )

    def build_result(self, curve: ValidationCurve | None) -> FitResult:
        """Fit each target on all rows at its selected penalty, and return the result with a `MultiTargetModel`."""
        run = self._run
        options = self._run.options
        local_results = dict[str, np.ndarray]()
        names = self._score_names
        if curve and options.has_path:
            options = replace(options, penalties=(float(curve.path_values[curve.selected_index]),))

        # No checkpoint can follow this stage, so its results may differ between ranks.
        def run_last_stage() -> Arrays:
            shapes: dict[str, tuple[int, ...]] = {
                "coef": (self._features.count,),
                "figures": (len(_SCALAR_NAMES),),
                "scores": (len(names),),
            }
            self._label_scorer = self._create_label_scorer()
            if self._label_scorer:
                shapes["label_outcomes"] = (OUTCOME_COUNT,)
            shapes |= self._uncertainty.shapes if self._uncertainty else {}
            with suppress_target_warnings():
                local_results.update(self._map_targets(partial(self._fit_block, options=options), **shapes))
            return {}

        run.run_stage(run_last_stage)
        scalars = dict(zip(_SCALAR_NAMES, run.comm.allgatherv(local_results["figures"]).T.copy(), strict=True))
        model = self._build_model(local_results["coef"], scalars)
        model.scores = dict(zip(names, run.comm.allgatherv(local_results["scores"]).T.copy(), strict=True))
        metrics = average_scores(model.scores)
        if self._label_scorer:
            outcomes = run.comm.allgatherv(local_results["label_outcomes"])
            metrics = self._label_scorer.compute_metrics(outcomes) | metrics
            model.scores["f1"] = compute_f1(outcomes)
        if self._uncertainty:
            self._uncertainty.store_results(
                model, {name: run.comm.allgatherv(local_results.pop(name)) for name in self._uncertainty.shapes}
            )
            self._warn_of_covariance_types(model.inference.get("kind", np.zeros(0, np.bytes_)))
        if scalars["trivial"].any():
            log.warning(
                f"{self._format_targets(scalars['trivial'])} are constant, single-class or all missing; "
                "their coefficients are 0"
            )
        if fallback_count := int(scalars["handed_over"].sum()):
            run.record_fallback(self._setup.config.solver)
        is_nontrivial = scalars["trivial"] == 0
        gaps = scalars["gap"][is_nontrivial]
        divisors = scalars["divisor"][is_nontrivial]
        gap = None if np.isnan(gaps).any() else float(gaps @ divisors / (divisors.sum() or 1))
        details: dict[str, Any] = {
            "objective": float(scalars["objective"].sum()),
            "gap": gap,
            "targets": self._target_count,
        }
        details |= {
            name: float(np.median(scalars[name][is_nontrivial] if is_nontrivial.any() else scalars[name]))
            for name in ("l1", "l2")
        }
        details |= {
            "nonzeros": int(run.comm.allreduce_sum(np.count_nonzero(local_results["coef"]))),
            "standardize": options.standardize,
        }
        details |= {"groups": self._groups.group_count, "handed_over": fallback_count, "metrics": metrics}
        if self._collinearity_detector:
            details["not_identified"] = self._collinearity_detector.dropped_names
        return run.build_result(model, *self._summarize_convergence(scalars["status"]), details)
