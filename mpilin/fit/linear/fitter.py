"""The fitter for linear models of one target, at one penalty or along a path, with its folds and classes."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from mpilin import registry
from mpilin.data.labels import Labels
from mpilin.data.shard import Features, Shard
from mpilin.fit.fitter import Fitter
from mpilin.fit.linear.cox_identification import RiskSetCollinearityDetector
from mpilin.fit.linear.dispersion import AlternatingSolverLoop
from mpilin.fit.linear.identification import CollinearityDetector
from mpilin.fit.linear.initial_model import load_initial_steps
from mpilin.fit.linear.memory import estimate_fit_memory
from mpilin.fit.linear.model_set import ModelSet, SolverSetup
from mpilin.fit.linear.path_results import PathResults
from mpilin.fit.linear.path_runner import PathRunner
from mpilin.fit.linear.solution import Solution, find_worst_status
from mpilin.fit.planning import data_dependent_options, set_planner
from mpilin.fit.planning.planner import Plan, format_plan
from mpilin.fit.run import Run
from mpilin.fit.scheduling.groups import RankGroups, convert_to_row_shard
from mpilin.fit.scheduling.scheduler import Scheduler
from mpilin.fit.selection import penalty_grid
from mpilin.fit.selection.criterion import Scores
from mpilin.fit.selection.folds import Fold, build_folds
from mpilin.fit.selection.scorer import MarginScorer
from mpilin.fit.summary import FitResult
from mpilin.inference import covariance
from mpilin.linalg.matrix import Layout
from mpilin.logger import log
from mpilin.metrics.scoring import Prediction
from mpilin.model.linear import LinearModel, RegularisationPath
from mpilin.model.model import ValidationCurve
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator
from mpilin.problem.coefficients import PathStep
from mpilin.problem.problem import Problem
from mpilin.solvers.method import MemoryEstimate, ProblemSpec
from mpilin.solvers.path_solver import ModelEntry, build_objectives
from mpilin.solvers.solver import State

_BATCHED_SOLVER_NAME = "lanes"  # the summary's `solver`, for every path solver but the homotopy


def build_linear_model(problem: Problem, features: Features, step: PathStep) -> LinearModel:
    """Return the `LinearModel` of `problem` with the coefficients of `step`."""
    return LinearModel(
        name=problem.options.model,
        features=features,
        classes=problem.labels.classes,
        coef=step.to_dense_coef(features.count),
        intercept=step.intercept,
        cutpoints=step.cutpoints,
        parameters=problem.family.get_parameters(),
    )


def create_collinearity_detector(
    comm: Communicator, shard: Shard, labels: Labels, options: Options
) -> CollinearityDetector:
    """Return the collinearity detector for `options.model`: on risk sets for survival models. Collective."""
    detector_class = (
        RiskSetCollinearityDetector if registry.get_family(options.model).is_survival else CollinearityDetector
    )
    return detector_class(comm, shard, labels, options)


class LinearFitter(Fitter):
    """A fitter whose candidates are the steps of a penalty path. A single fit is a path of one step."""

    def __init__(
        self, run: Run, shard: Shard, labels: Labels, plan: Plan, fold_indices: np.ndarray | None = None
    ) -> None:
        comm = run.comm
        options = run.options
        spec = plan.spec
        self._run = run
        self._features = shard.features
        self._stack = ExitStack()
        if options.standard_errors:
            covariance.check_problem(spec)
        initial_steps = load_initial_steps(comm, spec, shard.features, labels)
        self._clusters = covariance.encode_shard_clusters(comm, shard, labels)
        # with bounds, a column in the span of others is not redundant
        keeps_collinear = spec.has_l1 or spec.has_l2 or options.has_bounds
        detector = None if keeps_collinear else create_collinearity_detector(comm, shard, labels, options)
        self._collinearity = detector
        data_dependent_options.check_bounds(shard, labels, options)
        user_plan = plan._replace(spec=replace(spec, options=options))
        set_plan = set_planner.plan_folds_and_classes(comm, user_plan)
        is_regrouped = set_plan.uses_thread_workers or set_plan.path_solver not in (None, "lars")
        if is_regrouped:
            convert_to_row_shard(comm, shard)
        layout = Layout() if is_regrouped else plan.layout
        problem = Problem.build(
            comm, shard, labels, options, layout, detector.find_collinear_columns if detector else None
        )
        self._problem = problem
        groups = RankGroups(comm, set_plan.group_count, self._stack)
        is_nearly_collinear = bool(detector and detector.is_nearly_collinear)
        if is_regrouped:
            setup = set_planner.build_group_setup(groups, problem, user_plan.spec, set_plan, is_nearly_collinear)
            run.solvers = [_BATCHED_SOLVER_NAME if set_plan.path_solver else setup.solver_name]
            run.split = "rows"
            model_count = len(initial_steps) * (1 + (options.cv or 0))
            log.info(f"solver {setup.solver_name}, {groups.format_description()}; models per penalty: {model_count}")
        else:
            config = set_planner.build_solver_config(user_plan, is_nearly_collinear)
            setup = SolverSetup(problem, spec, config, set_plan.path_solver)
            log.info(format_plan(plan, options))
        scheduler = Scheduler(run, groups, groups.thread_count if set_plan.uses_thread_workers else 1)
        self._prepare_path(setup, scheduler, fold_indices, initial_steps, set_plan.retains_state)

    def _prepare_path(
        self,
        setup: SolverSetup,
        scheduler: Scheduler,
        fold_indices: np.ndarray | None,
        initial_steps: Sequence[PathStep | None],
        retains_state: bool,
    ) -> None:
        """Build the folds, the path runner and the penalty grid for `_problem`."""
        run = self._run
        self.weight = self._problem.labels.weight
        self.row_comm = self._problem.matrix.row_comm
        folds = []
        if fold_indices is not None:
            folds = build_folds(self.row_comm, self.from_shard_rows(fold_indices), self.weight, run.options.cv)
        self._setup = setup
        self._results = PathResults(run.results, len(initial_steps), self._features.count)
        self._runner = PathRunner(
            run, scheduler, setup, self._results, folds, initial_steps, retains_state, self._take_saved_state()
        )
        self._grid = self._build_grid()
        self.path_parameter = self._grid.path_parameter
        self.path_values = self._grid.path_values

    def _take_saved_state(self) -> State:
        return self._run.take_saved_state()

    @classmethod
    def estimate_memory(cls, spec: ProblemSpec, method_estimate: MemoryEstimate) -> MemoryEstimate:
        """Add the memory for idle solver loops, scoring, stored solutions and inference to `method_estimate`."""
        return estimate_fit_memory(spec, method_estimate)

    def close(self) -> None:
        """Free the rank groups' communicators and shared memory."""
        self._stack.close()

    def from_shard_rows(self, row_vector: np.ndarray) -> np.ndarray:
        """Return `row_vector` redistributed to the row layout of the training matrix."""
        return self._problem.matrix.from_shard(row_vector)

    def _build_grid(self) -> penalty_grid.PenaltySchedule:
        problem = self._problem.select_rows(None)
        if penalty_grid.has_explicit_penalties(self._run.options):
            return penalty_grid.PenaltySchedule(self._run.options, False)
        weight = problem.labels.weight
        objectives = problem.build_objectives(weight, problem.build_penalty(weight))
        if problem.family.list_estimated_parameters(vars(problem.options)):  # start from the null model's estimate
            objectives = [AlternatingSolverLoop(problem, objectives[0], self._setup.config, None).objective]
        return penalty_grid.PenaltyGrid(self._run.options, objectives)

    def _build_fitted_problem(self, solution: Solution) -> Problem:
        """Return the problem with the loss parameters that were estimated in `solution`."""
        return replace(self._problem, family=self._problem.family.with_parameters(solution.parameters or {}))

    def _build_model(self, step: PathStep, parameters: dict[str, float] | None = None) -> LinearModel:
        """Return the model of `step`, given any estimated loss `parameters`."""
        problem = replace(self._problem, family=self._problem.family.with_parameters(parameters or {}))
        return build_linear_model(problem, self._features, step)

    def _load_solution(self, step: int) -> Solution:
        solution = self._results.load_solution(step)
        assert solution is not None
        return solution

    def extend_candidates(self) -> None:
        """Solve the next batch of penalties, for the full data and for every fold."""
        steps = self._grid.add_batch()
        self._run.progress.start_penalties(steps, self._grid.nominal_step_count)
        self.path_values = self._grid.path_values
        self._runner.solve_steps(steps, self._grid, self._build_model)

    def should_continue(self, costs: np.ndarray, errors: np.ndarray) -> bool:
        """Return whether the held-out `costs` justify another batch of penalties."""
        return self._grid.should_continue(costs, errors)

    def score_fold(self, fold: Fold, steps: range) -> list[Scores]:
        """Return the held-out scores of `fold` at `steps`, which `extend_candidates` has already computed."""
        return [self._results.load_scores(step, fold.fold_index) for step in steps]

    def complete_scores(self, fold: Fold, step: int) -> Scores:
        """Return every metric of `fold` at `step`, if the path stored its solution instead of those."""
        self._runner.release_state()
        if (solution := self._results.load_solution(step, fold.fold_index)) is None:
            return {}
        problem = self._problem.select_rows(fold.is_training_row)
        margins = problem.compute_margins(solution.step.to_coefficients(self._features.count))
        scorer = MarginScorer(self._problem, fold.compute_test_weight(self.weight))
        return scorer.compute_scores(margins, solution.step, solution.parameters)

    def score_validation(self, validation: Shard, labels: Labels, steps: range) -> list[Scores]:
        """Return the scores on `validation` of the stored solution at each of `steps`."""
        models = (self._build_model(solution.step, solution.parameters) for solution in map(self._load_solution, steps))
        comm = self._run.comm
        return [model.compute_metrics(comm, labels, self._predict_validation(model, validation)) for model in models]

    def _predict_validation(self, model: LinearModel, validation: Shard) -> Prediction:
        return model.predict(validation)

    def _verify_solution(self, solution: Solution, step: int) -> tuple[Solution, np.ndarray | None]:
        """Return `solution` and its margins, after recomputing its duality gap on X and refining it if necessary."""
        entry = ModelEntry(self._problem.labels.values, self.weight, initial_step=solution.step)
        l1, l2 = self._grid.get_penalties(step)
        return ModelSet(self._setup._replace(path_solver=None), [entry]).solve({0: (float(l1), float(l2))})[0][:2]

    def build_result(self, curve: ValidationCurve | None) -> FitResult:
        """Return the step that `curve` selects, or else the last, with any path, baseline and standard errors."""
        options = self._run.options
        l1_values, l2_values = self._grid.get_penalties(slice(None))
        selected_index = curve.selected_index if curve else len(l1_values) - 1
        margins = None if curve else self._runner.stack_latest_margins()
        self._runner.release_state()
        solutions = list(map(self._load_solution, range(len(l1_values))))
        if self._setup.path_solver in ("gram", "lars"):
            solutions[selected_index], margins = self._verify_solution(solutions[selected_index], selected_index)
        solution = solutions[selected_index]
        convergence = find_worst_status([self._results.find_worst_status(), solution.convergence])
        model = self._build_model(solution.step, solution.parameters)
        if options.has_path:
            model.path = RegularisationPath(l1_values, l2_values, [path_solution.step for path_solution in solutions])
        details: dict[str, Any] = {"objective": solution.objective, "gap": solution.gap}
        details |= {"l1": l1_values[selected_index], "l2": l2_values[selected_index]}
        details |= {**(solution.parameters or {}), "nonzeros": len(solution.step.indices)}
        details["standardize"] = options.standardize
        needs_inference = options.standard_errors and convergence.status == "converged"
        if options.standard_errors and not needs_inference:
            log.warning(covariance.NOT_CONVERGED_WARNING)
        details |= self._complete_model(model, solution, margins, not curve, needs_inference)
        return self._run.build_result(model, *convergence, details)

    def _complete_model(
        self,
        model: LinearModel,
        solution: Solution,
        margins: np.ndarray | None,
        needs_metrics: bool,
        needs_inference: bool,
    ) -> dict[str, Any]:
        """Add any baseline and standard errors to `model`, and return the summary entries that need the data."""
        problem = self._build_fitted_problem(solution)
        coefficients = solution.step.to_coefficients(self._features.count)
        (loss,) = problem.build_losses(self.weight, 0)
        if problem.family.is_survival:
            from mpilin.model.baseline import BaselineHazard

            model.components["baseline"] = BaselineHazard.from_coefficients(problem, loss, coefficients)
        details: dict[str, Any] = {"objective": solution.objective + problem.compute_objective_constant(loss)}
        if needs_metrics:
            margins = problem.compute_margins(coefficients) if margins is None else margins
            details["metrics"] = MarginScorer(problem, self.weight).compute_scores(margins, solution.step)
        if self._collinearity:
            details["not_identified"] = self._collinearity.dropped_names
        if needs_inference:
            assert self._collinearity is not None
            (objective,) = build_objectives(problem, [ModelEntry(problem.labels.values, self.weight)])
            point = objective.evaluate_point(*problem.to_parameters(coefficients, objective.loss))
            model.inference = covariance.compute_inference(
                problem, point, model, self._collinearity.is_dropped, self._clusters
            )
        return details
