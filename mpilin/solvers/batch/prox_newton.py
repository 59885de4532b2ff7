"""Proximal Newton for a batch of models along a path, after Yuan, Ho and Lin (2012).

Each iteration minimises every model's quadratic approximation, and evaluates all the results in one pass over X. The
subclasses differ in how they minimise it. With many features, the passes read a copy of the columns that are active or
nearly so in some model, and the other columns are checked once the models have converged.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mpilin.linalg.model_products import multiply_models_transposed
from mpilin.problem.duality import compute_gap_divisor
from mpilin.problem.loss import ROW_COST
from mpilin.problem.objective import Direction, Objective
from mpilin.problem.problem import Problem
from mpilin.solvers.batch.evaluation import (
    Evaluation,
    Parameters,
    build_path_result,
    evaluate_initial_steps,
    evaluate_models,
    map_models,
)
from mpilin.solvers.extrapolation import PathExtrapolator
from mpilin.solvers.line_search import RELATIVE_NOISE, backtrack_step, is_sufficient_decrease
from mpilin.solvers.method import ProblemSpec
from mpilin.solvers.path_solver import ModelEntry, PathResult, PathSolver, Strengths, build_objectives
from mpilin.solvers.working_set import WorkingSetRule

COLUMN_RULE = WorkingSetRule(threshold=0.85, base_size=256, growth=3)
_MIN_SCREENED_FEATURES = 512  # with fewer, checking the other columns costs more than the copy saves
_MAX_COPY_FRACTION = 0.5  # of the entries of X; a larger copy saves too little time
_MAX_STALLED_ITERATIONS = 6  # in which neither the objective nor the gap improves
_MIN_GAP_REDUCTION = 0.5


@dataclass(eq=False)
class ModelState:
    """One model's iterate, on the working columns."""

    index: int
    evaluation: Evaluation
    extrapolator: PathExtrapolator
    gap: float = math.inf  # relative; an underestimate while it exceeds the tolerance
    iteration_count: int = 0  # at the current penalty
    stalled_count: int = 0
    min_gap: float = math.inf
    # The next trial if a line search shortened the last, which then needs no new direction.
    pending_trial: Parameters | None = field(default=None, repr=False)

    @property
    def objective(self) -> Objective:
        """The objective on the working columns, at the current penalty."""
        return self.evaluation.point.objective

    @property
    def w(self) -> np.ndarray:
        """The coefficients of the working columns."""
        return self.evaluation.point.w


class BatchProxNewton(PathSolver):
    """Base class of the batched proximal Newton methods."""

    extrapolation_degree = 1
    max_iterations = 200  # per penalty

    def __init__(self, problem: Problem, entries: Sequence[ModelEntry], spec: ProblemSpec, tol: float) -> None:
        super().__init__(problem, entries, spec, tol)
        self.objectives = build_objectives(problem, entries)
        self.columns: np.ndarray | None = None  # the working columns; None means all
        self._screening_scores = np.zeros(0)  # of the other columns, as multiples of the latest l1
        self.models = [
            ModelState(index, evaluation, PathExtrapolator(self.extrapolation_degree))
            for index, evaluation in enumerate(evaluate_initial_steps(problem, entries, self.objectives, tol))
        ]

    @abstractmethod
    def minimise_approximations(self, models: list[ModelState]) -> list[Parameters | None]:
        """Return a minimiser of each model's quadratic approximation, or None to give up on it. Collective."""

    def refine_predictions(
        self, models: list[ModelState], predictions: list[list[np.ndarray]]
    ) -> list[Parameters | None]:
        """Return a trial for each extrapolated (w, gradient, unpenalised); by default, w clipped to its face."""
        faces = (model.objective.penalty.make_face(model.w) for model in models)
        return [
            (face.apply_step(face.mask * (w - face.w), 1.0), unpenalised)
            for face, (w, _, unpenalised) in zip(faces, predictions, strict=True)
        ]

    def observe_step(self, model: ModelState, trial: Evaluation) -> None:
        """Learn from the step between `model.evaluation` and `trial`, whose loss is finite."""

    def screen_columns(self, models: list[ModelState]) -> np.ndarray:
        """Return each column's largest screening score at w = 0 among `models`, divided by l1. Collective."""
        duals = np.array([model.evaluation.dual.derivatives.loss_derivative for model in models])  # type: ignore[union-attr]
        gradients = multiply_models_transposed(self.objectives[0].matrix, duals)
        zeros = np.zeros(gradients.shape[1:])
        scores = np.zeros(len(zeros))
        for model, gradient in zip(models, gradients, strict=True):
            model_scores = self.objectives[model.index].compute_screening_scores(zeros, gradient)
            np.maximum(scores, model_scores / model.objective.penalty.l1, out=scores)
        return scores

    def _set_columns(self, columns: np.ndarray | None) -> None:
        """Move every model to `columns`, which include all those with a nonzero coefficient."""
        full_matrix = self.objectives[0].matrix
        all_columns = np.arange(len(full_matrix.feature_ids))
        old_columns, new_columns = (all_columns if ids is None else ids for ids in (self.columns, columns))
        _, old_indices, new_indices = np.intersect1d(old_columns, new_columns, True, return_indices=True)
        matrix = full_matrix if columns is None else full_matrix.copy_columns(columns)
        self.columns = columns

        def move_entries(vector: np.ndarray, out: np.ndarray) -> np.ndarray:
            out[new_indices] = vector[old_indices]
            return out

        derivatives = [(model.evaluation.dual or model.evaluation.point).derivatives for model in self.models]
        gradients = multiply_models_transposed(matrix, np.array([entry.loss_derivative for entry in derivatives]))
        for model, gradient in zip(self.models, gradients, strict=True):
            point, dual, *_ = model.evaluation
            objective = self.objectives[model.index]
            objective = objective if columns is None else objective.restrict_features(columns, matrix)
            objective = objective.with_strengths(point.objective.penalty.l1, point.objective.penalty.l2)
            point = replace(point, objective=objective, w=move_entries(point.w, np.zeros(gradient.shape)))
            model.evaluation = model.evaluation._replace(
                point=point, dual=dual and replace(dual, loss_gradient=gradient)
            )
            model.pending_trial = None
            model.extrapolator.map_solutions(
                lambda old_w, old_gradient, unpenalised, gradient=gradient: (
                    move_entries(old_w, np.zeros(gradient.shape)),
                    move_entries(old_gradient, gradient.copy()),
                    unpenalised,
                )
            )

    def _grow_columns(self, scores: np.ndarray) -> None:
        """Add the columns with the highest `scores`, which are multiples of l1, to the working columns."""
        matrix = self.objectives[0].matrix
        scores = scores.copy()
        if self.columns is not None:
            scores[self.columns] = np.inf
        columns = COLUMN_RULE.select_indices(matrix.sync_feature_vector(scores), 1.0)
        is_small = matrix.column_lengths[columns].sum() <= _MAX_COPY_FRACTION * matrix.entry_count
        if is_small or self.is_column_major or self.columns is not None:
            self._set_columns(columns if is_small or self.is_column_major else None)

    def _choose_initial_columns(self, models: list[ModelState]) -> None:
        matrix = self.objectives[0].matrix
        if len(matrix.feature_ids) < _MIN_SCREENED_FEATURES or not matrix.has_local_products:
            return
        scores = self.screen_columns(models)
        for model in self.models:
            scores[model.w.reshape(len(scores), -1).any(axis=1)] = np.inf
        scores[scores.argmax()] = np.inf  # so that there is at least one column
        self._grow_columns(scores)

    def _update_gaps(self, models: list[ModelState]) -> None:
        def update_gap(model: ModelState) -> None:
            point, dual, *_ = model.evaluation
            divisor = compute_gap_divisor(point)
            model.gap = math.inf if dual is None else dual.compute_gap(point, self.tol * divisor) / divisor

        work = ROW_COST * models[0].evaluation.point.margins.size
        map_models(update_gap, models, work, is_collective=models[0].objective.matrix.comm.size > 1)

    def _try_steps(self, trials: dict[ModelState, Parameters], is_prediction: bool) -> None:
        """Evaluate `trials` in one pass, and accept those that decrease their objective. Collective."""
        if not trials:
            return
        w, unpenalised = zip(*trials.values(), strict=True)
        objectives = [model.objective for model in trials]
        w_array = objectives[0].matrix.sync_feature_vector(np.array(w))
        accepted_models = []
        for model, trial in zip(trials, evaluate_models(objectives, w_array, unpenalised, self.tol), strict=True):
            current = model.evaluation
            point = current.point
            step = trial.point.w - point.w
            slope = 0.0
            if not is_prediction:
                slope = np.vdot(current.loss_gradient, step) + model.objective.penalty.compute_change(point.w, step)
                slope = min(point.vector_comm.allreduce_sum(slope), 0)
            model.iteration_count += 1
            model.stalled_count += 1
            if trial.dual is not None:
                self.observe_step(model, trial)
            # The second-order estimates of the two values are less accurate than rounding alone would make them.
            slack = RELATIVE_NOISE * point.value + current.decrease + trial.decrease
            if is_sufficient_decrease(point, trial.value - current.value, slope, slack):
                model.stalled_count *= not trial.value < current.value - 100 * slack
                model.evaluation = trial
                accepted_models.append(model)
            elif not is_prediction:
                changes = (trial.point.margins - point.margins, trial.point.unpenalised - point.unpenalised)
                if accepted_step := backtrack_step(point, Direction(step, *changes), slope, step_length=0.5):
                    model.pending_trial = accepted_step[0].w, accepted_step[0].unpenalised
        if accepted_models:
            self._update_gaps(accepted_models)
        for model in accepted_models:
            if model.gap < _MIN_GAP_REDUCTION * model.min_gap:
                model.min_gap = model.gap
                model.stalled_count = 0

    def _try_predictions(self, models: list[ModelState]) -> None:
        predictions = {
            model: prediction
            for model in models
            if (
                prediction := model.extrapolator.predict_solution(
                    model.objective.penalty.l1, model.objective.penalty.l2
                )
            )
        }
        if predictions:
            trials = self.refine_predictions(list(predictions), list(predictions.values()))
            self._try_steps({model: trial for model, trial in zip(predictions, trials, strict=True) if trial}, True)

    def _iterate_until_converged(self, models: list[ModelState]) -> None:
        if unchecked_models := [model for model in models if model.gap == math.inf]:
            self._update_gaps(unchecked_models)
        while models := [
            model
            for model in models
            if not model.gap <= self.tol
            and model.iteration_count < self.max_iterations
            and model.stalled_count < _MAX_STALLED_ITERATIONS
        ]:
            trials = {model: model.pending_trial for model in models}
            if free_models := [model for model in models if model.pending_trial is None]:
                trials.update(zip(free_models, self.minimise_approximations(free_models), strict=True))
            models = [model for model in models if trials[model]]
            for model in models:
                model.pending_trial = None
            self._try_steps({model: trial for model, trial in trials.items() if trial}, False)

    def solve(self, strengths: Strengths) -> dict[int, PathResult]:
        """Predict each solution from the previous ones, and take Newton steps until it is certified. Collective."""
        models = [self.models[index] for index in strengths if self.models[index].evaluation.dual is not None]
        l1_ratio = 0.0
        for model in models:
            l1, l2 = strengths[model.index]
            l1_ratio = max(l1_ratio, l1 and model.objective.penalty.l1 / l1)
            point = model.evaluation.point.with_objective(model.objective.with_strengths(l1, l2))
            model.evaluation = model.evaluation._replace(point=point)
            model.gap = model.min_gap = math.inf
            model.iteration_count = model.stalled_count = 0
            model.pending_trial = None
        if not models:
            return {}
        if self.columns is not None and l1_ratio * self._screening_scores.max(initial=0) > 1:
            self._grow_columns(l1_ratio * self._screening_scores)
        elif not l1_ratio and models[0].objective.penalty.l1:
            self._choose_initial_columns(models)
        self._try_predictions(models)
        self._iterate_until_converged(models)
        # The gap on the working columns holds for all of X if no other column violates optimality at its dual point.
        while self.columns is not None and (converged_models := [model for model in models if model.gap <= self.tol]):
            self._screening_scores = self.screen_columns(converged_models)
            self._screening_scores[self.columns] = 0
            if not self.objectives[0].matrix.vector_comm.allreduce_max(self._screening_scores.max()) > 1:
                break
            self._grow_columns(self._screening_scores)
            for model in converged_models:
                model.gap = model.min_gap = math.inf
            self._iterate_until_converged(converged_models)
        for model in models:
            evaluation = model.evaluation
            model.extrapolator.record_solution(
                *strengths[model.index], model.w, evaluation.loss_gradient, evaluation.unpenalised
            )
        return {
            model.index: build_path_result(self.problem, model.evaluation, model.gap)._replace(
                has_iterated=model.iteration_count > 0
            )
            for model in models
        }
