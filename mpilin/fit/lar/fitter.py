"""A least-squares fitter whose candidates are the knots of a homotopy.

A lasso step that the homotopy does not reach is solved by a `SolverLoop` on X.
"""

from collections.abc import Generator, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from mpilin.data.labels import Labels, format_list
from mpilin.data.shard import Shard
from mpilin.fit.fitter import Fitter, score_models
from mpilin.fit.lar.knots import Knots
from mpilin.fit.linear.fitter import build_linear_model
from mpilin.fit.linear.solution import (
    ConvergenceStatus,
    Solution,
    deserialize_solution,
    find_worst_status,
    serialize_solution,
)
from mpilin.fit.linear.solver_loop import SolverConfig, SolverLoop
from mpilin.fit.planning.planner import Plan
from mpilin.fit.run import Arrays, Run, Snapshot
from mpilin.fit.selection.criterion import Scores
from mpilin.fit.selection.folds import Fold
from mpilin.fit.selection.scorer import MarginScorer
from mpilin.fit.summary import FitResult
from mpilin.logger import log
from mpilin.model.linear import LinearModel, RegularisationPath, compute_linear_metrics, predict_from_margins
from mpilin.model.model import ValidationCurve
from mpilin.options import rules
from mpilin.problem.coefficients import PathStep
from mpilin.problem.objective import Point
from mpilin.problem.problem import Problem
from mpilin.solvers.lars.grid import create_correlations
from mpilin.solvers.lars.homotopy import Homotopy
from mpilin.solvers.lars.systems import DEPENDENCE_TOLERANCE
from mpilin.solvers.method import MemoryEstimate, ProblemSpec
from mpilin.solvers.solver import DEFAULT_TOL

_FALLBACK_SOLVER = "block-newton"
_MAX_DECREASE_FRACTION = 1e-3  # of the objective at w = 0
_SCORING_BATCH_STEPS = 32  # steps scored in one pass over a fold

StepGenerator = Generator[dict[str, Any], None, None]


def _needs_refinement(point: Point) -> bool:
    """Return whether a column fixed at 0 as collinear might still reduce the loss significantly. Collective.

    At the end of the path, l1 = 0, there is no duality gap to detect this.
    """
    curvature = point.compute_column_moments().curvature
    loss_decreases = np.divide(
        point.loss_gradient**2, DEPENDENCE_TOLERANCE * curvature, out=np.zeros(len(curvature)), where=curvature > 0
    )
    return (
        point.vector_comm.allreduce_max(loss_decreases.max(initial=0))
        > _MAX_DECREASE_FRACTION * point.objective.value_at_zero
        > 0
    )


class _HomotopyPath:
    """The state of the path for one set of row weights: the full data, or the training rows of a fold."""

    def __init__(self, problem: Problem, weight: np.ndarray, label: dict[str, int]) -> None:
        self.problem = problem
        self.penalty = problem.build_penalty(weight)
        self.label = label
        self.homotopy: Homotopy | None = None


class LarFitter(Fitter):
    """A fitter whose candidates are the knots of a `Homotopy`."""

    path_parameter = "l1"

    def __init__(self, run: Run, shard: Shard, labels: Labels, plan: Plan) -> None:
        assert issubclass(plan.method, Homotopy)
        self._run = run
        self._spec = plan.spec
        self._homotopy_class = plan.method
        self._features = shard.features
        self._tol = run.options.tol or DEFAULT_TOL
        initial_bytes = run.comm.payload_bytes
        self._problem = problem = Problem.build(run.comm, shard, labels, run.options, plan.layout)
        self._layout_bytes = run.comm.payload_bytes - initial_bytes
        self.weight = problem.labels.weight
        self.row_comm = problem.matrix.row_comm
        self._full_path = _HomotopyPath(problem, self.weight, {})
        self._knots = Knots(run.comm)
        self._convergences = list[ConvergenceStatus]()

    @classmethod
    def estimate_memory(cls, spec: ProblemSpec, method_estimate: MemoryEstimate) -> MemoryEstimate:
        """Add the memory for scoring a fold: its rows of X, and three margin arrays of `_SCORING_BATCH_STEPS` steps."""
        if not spec.options.cv:
            return method_estimate
        fold_fraction = 1 / spec.options.cv
        return method_estimate.add(
            row_vectors=3 * _SCORING_BATCH_STEPS * fold_fraction,
            feature_vectors=3 * min(_SCORING_BATCH_STEPS, spec.statistics.row_count),
            copies_of_x=fold_fraction + rules.should_reimpute(spec.options),
        )

    def from_shard_rows(self, row_vector: np.ndarray) -> np.ndarray:
        """Convert `row_vector` from the shard's row distribution to the problem matrix's."""
        return self._problem.matrix.from_shard(row_vector)

    def _build_model(self, step: PathStep, knots: Knots | None = None) -> LinearModel:
        model = build_linear_model(self._problem, self._features, step)
        if knots and len(knots.steps) == len(knots.l1):
            model.path = RegularisationPath(np.array(knots.l1), np.zeros(len(knots.l1)), knots.steps)
        return model

    def _record_knot(self, homotopy: Homotopy, knots: Knots, l1: float) -> None:
        knots.system_name = homotopy.system_name
        knots.append(l1, self._problem.make_step(homotopy.active_ids, *homotopy.compute_coefficients()))

    def _iterate_knots(self, homotopy: Homotopy, knots: Knots, max_steps: int | None) -> StepGenerator:
        if not knots.l1:
            self._record_knot(homotopy, knots, homotopy.penalty)
        while not homotopy.is_finished and (max_steps is None or len(knots.l1) <= max_steps) and homotopy.step():
            self._record_knot(homotopy, knots, homotopy.penalty)
            yield homotopy.get_diagnostics()
        if homotopy.stall_reason and homotopy.is_lasso:
            knots.unconverged_indices.append(len(knots.l1))
            self._record_knot(homotopy, knots, homotopy.min_penalty)
        elif homotopy.stall_reason or not homotopy.is_finished:
            knots.convergence = ConvergenceStatus(
                "stalled" if homotopy.stall_reason else "max-iter", homotopy.stall_reason
            )

    def _run_homotopy(self, path: _HomotopyPath, weight: np.ndarray, min_penalty: float) -> Arrays:
        run = self._run
        knots = Knots(self._run.comm)
        correlations = create_correlations(path.problem, weight, path.penalty)
        homotopy = path.homotopy = self._homotopy_class(correlations, self._spec, min_penalty)
        if run.resumed_state:
            homotopy.restore_state(run.resumed_state)
            knots = Knots.from_arrays(run.comm, run.resumed_state)
            knots.convergence = ConvergenceStatus("converged")
        steps = self._iterate_knots(homotopy, knots, None if path.label else run.options.max_iter)
        run.run_iterations(
            steps,
            path.label,
            lambda: Snapshot(self._build_model(knots.steps[-1], knots), knots.to_arrays() | homotopy.get_state()),
        )
        return knots.to_arrays()

    def _create_solver_loop(self, path: _HomotopyPath, weight: np.ndarray, initial_step: PathStep) -> SolverLoop:
        (objective,) = path.problem.build_objectives(weight, path.penalty)
        config = SolverConfig(
            _FALLBACK_SOLVER, replace(self._run.options, max_iter=None), self._tol, True, is_nearly_collinear=True
        )
        return SolverLoop(path.problem, objective, config, initial_step)

    def _refine_step(self, solver_loop: SolverLoop, l1: float, label: dict[str, int]) -> Solution:
        run = self._run

        def take_snapshot() -> Snapshot:
            return Snapshot(self._build_model(solver_loop.compute_current_step()), solver_loop.get_state())

        def solve_stage() -> Arrays:
            solution = run.run_iterations(solver_loop.iterate(l1, 0.0, run.resumed_state), label, take_snapshot)
            arrays = serialize_solution("", solution)
            return {name.lstrip() or "figures": array for name, array in arrays.items()}

        history_length = len(run.history)
        stage = run.run_stage(solve_stage)
        solution = deserialize_solution("", {"" if name == "figures" else f" {name}": stage[name] for name in stage})
        solver_loop.latest_step = solution.step
        self._convergences.append(solution.convergence)
        if len(run.history) > history_length:
            run.record_fallback(_FALLBACK_SOLVER)
        return solution

    def _compute_path(self, path: _HomotopyPath, weight: np.ndarray, min_penalty: float) -> Knots:
        """Follow `path` down to `min_penalty`, refine its unconverged steps, and return its knots."""
        knots = Knots.from_arrays(
            self._run.comm, self._run.run_stage(lambda: self._run_homotopy(path, weight, min_penalty))
        )
        self._convergences.append(knots.convergence)
        for step_index in knots.unconverged_indices:
            solver_loop = self._create_solver_loop(path, weight, knots.fetch_step(step_index))
            knots.replace_step(step_index, self._refine_step(solver_loop, knots.l1[step_index], path.label).step)
        return knots

    def extend_candidates(self) -> None:
        """Follow the full-data path down to --l1, or to its end."""
        self._knots = self._compute_path(self._full_path, self.weight, float(self._run.options.l1 or 0))
        self.path_values = np.array(self._knots.l1)

    def _score_held_out(self, problem: Problem, steps: Iterator[PathStep], test_weight: np.ndarray) -> Arrays:
        rows = np.flatnonzero(test_weight)
        matrix = problem.matrix.select_rows(rows)
        labels = Labels(problem.labels.values[rows], test_weight[rows], None)
        (loss,) = problem.build_losses(test_weight)
        step_scores = []
        offset = 0 if problem.offset is None else problem.offset[rows]
        while batch := [
            problem.to_parameters(step.to_coefficients(self._features.count), loss)
            for step in islice(steps, _SCORING_BATCH_STEPS)
        ]:
            w_by_step, unpenalised = map(np.column_stack, zip(*batch, strict=True))
            for margins in np.ascontiguousarray((matrix.matmat(w_by_step) + problem.design[rows] @ unpenalised).T):
                prediction = predict_from_margins(problem.family, margins + offset, None)
                step_scores.append(compute_linear_metrics(self.row_comm, problem.family, labels, prediction))
        return {name: np.array([scores[name] for scores in step_scores]) for name in step_scores[0]}

    def score_fold(self, fold: Fold, steps: range) -> list[Scores]:
        """Follow the path of `fold`, and score it at the full-data penalties by interpolating between its own knots."""
        train_weight = fold.compute_train_weight(self.weight)
        penalties = fold.penalty_scale * self.path_values[steps]
        path = _HomotopyPath(self._problem.reimpute(fold.is_training_row), train_weight, {"fold": fold.fold_index})
        knots = self._compute_path(path, train_weight, float(penalties[-1]))
        table = self._run.run_stage(
            lambda: self._score_held_out(
                path.problem, knots.interpolate_path(penalties), fold.compute_test_weight(self.weight)
            )
        )
        return [dict(zip(table, scores, strict=True)) for scores in np.column_stack(list(table.values())).tolist()]

    def score_validation(self, validation: Shard, labels: Labels, steps: range) -> list[Scores]:
        """Return the scores on `validation` of the full-data model at each of `steps`."""
        return score_models(
            self._run.comm, (self._build_model(self._knots.fetch_step(index)) for index in steps), validation, labels
        )

    def _list_entry_order(self) -> list[int]:
        """Return the feature indices, ordered by the first step at which each is nonzero. Collective."""
        comm = self._run.comm
        has_entered = np.zeros(self._features.count, bool)
        order = []
        for step in self._knots.steps if comm.rank == 0 else []:
            order += step.indices[~has_entered[step.indices]].tolist()
            has_entered[step.indices] = True
        return comm.broadcast_object(order)

    def build_result(self, curve: ValidationCurve | None) -> FitResult:
        """Return the result at the step that `curve` selects or, without `curve`, at the last step.

        The objective, gap and metrics are recomputed from X, independently of the incremental updates along the path.
        """
        knots = self._knots
        selected_index = curve.selected_index if curve else len(self.path_values) - 1
        l1 = knots.l1[selected_index]
        step = knots.fetch_step(selected_index)
        gap = None
        solver_loop = self._create_solver_loop(self._full_path, self.weight, step)
        is_path_end = l1 == 0 and self._homotopy_class.reaches_least_squares
        if (self._homotopy_class.is_lasso and l1 > 0) or (
            is_path_end and _needs_refinement(solver_loop.evaluate_latest_point())
        ):
            solution = self._refine_step(solver_loop, l1, {})
            step = solution.step
            gap = solution.gap
            knots.replace_step(selected_index, step)
        if self._full_path.homotopy and (
            dependent_features := [
                index for index in self._full_path.homotopy.dependent_features if index not in step.indices
            ]
        ):
            names = [
                self._features.get_name(index) if index < self._features.count else "the intercept"
                for index in dependent_features
            ]
            log.warning(
                "coefficients fixed at 0 because their columns are nearly collinear with the active features: "
                f"{format_list(np.array(names))}"
            )
        stored_point = solver_loop.evaluate_stored_point()
        value = stored_point.loss_value + stored_point.vector_comm.allreduce_sum(
            self._full_path.penalty.with_strengths(l1, 0).compute_value(stored_point.w)
        )
        details: dict[str, Any] = {"objective": value, "gap": gap, "l1": l1, "l2": 0.0, "nonzeros": len(step.indices)}
        details |= {"standardize": self._run.options.standardize, "entered": self._list_entry_order()}
        details |= {"lar_system": knots.system_name or None, "layout_bytes": self._layout_bytes}
        if not curve:
            details["metrics"] = MarginScorer(self._problem, self.weight).compute_scores(stored_point.margins, step)
        return self._run.build_result(self._build_model(step, knots), *find_worst_status(self._convergences), details)
