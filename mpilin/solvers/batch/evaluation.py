"""Evaluation of several objectives that share X, with one product in each direction and one allreduce for all."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from mpilin.linalg import costs
from mpilin.linalg.model_products import multiply_models, multiply_models_transposed
from mpilin.parallel import threads
from mpilin.problem.coefficients import PathStep
from mpilin.problem.duality import DualPoint, compute_gap_divisor
from mpilin.problem.loss import ROW_COST
from mpilin.problem.objective import Objective, Point
from mpilin.problem.problem import Problem
from mpilin.solvers.method import ProblemSpec
from mpilin.solvers.path_solver import ModelEntry, PathResult

T = TypeVar("T")
Item = TypeVar("Item")
Parameters = tuple[np.ndarray, np.ndarray]  # w, and the unpenalised parameters
_DECREMENT_TOL_FRACTION = 0.01  # of the gap's tolerance that may go to inexact unpenalised parameters
_MIN_THREADED_WORK = threads.GRAIN_SIZE / 2  # per model; less is mostly Python, which holds the GIL
_MAX_NEWTON_STEPS = 8  # without a line search; `Objective.profile_point` continues from there


class Evaluation(NamedTuple):
    """An objective at one w, whose unpenalised parameters are within a small Newton step of their optimum."""

    point: Point
    dual: DualPoint | None  # the derivatives after that step; None if the loss is not finite
    unpenalised: np.ndarray  # the values after that step
    decrease: float  # of the loss in that step

    @property
    def value(self) -> float:
        """F with optimal unpenalised parameters, to second order; infinity if there is no dual point."""
        return math.inf if self.dual is None else self.point.value - self.decrease

    @property
    def loss_gradient(self) -> np.ndarray:
        """The gradient of the loss in w, with the unpenalised parameters profiled out."""
        assert self.dual is not None
        return self.dual.loss_gradient


def map_models(
    function: Callable[[Item], T], items: Sequence[Item], work: float, is_collective: bool = False
) -> list[T]:
    """Return `function(item)` for each of `items`, each of which takes `work` memory accesses.

    The threads divide the items, unless `function` communicates or can itself use more threads.
    """

    def map_range(start: int, stop: int) -> list[T]:
        with np.errstate(all="ignore"):  # a trial step may overflow
            return [function(item) for item in items[start:stop]]

    if is_collective or work < _MIN_THREADED_WORK or threads.choose_partition_count(work) > len(items):
        return map_range(0, len(items))
    bounds = threads.compute_even_bounds(
        len(items), min(threads.choose_partition_count(work * len(items)), len(items) or 1)
    )
    return [result for results in threads.map_ranges(bounds, map_range) for result in results]


def estimate_iteration_seconds(spec: ProblemSpec) -> float:
    """Estimate one model's share of the time of `evaluate_models` on one core, with the Python around it."""
    statistics = spec.statistics
    read_seconds = costs.estimate_read_seconds(statistics.entry_count, statistics.is_dense) / 2
    row_seconds = 3 * statistics.row_count * costs.VECTOR_ENTRY_SECONDS
    return (read_seconds + row_seconds) * spec.output_count + 2 * costs.PASS_OVERHEAD_SECONDS


def _map_objectives(function: Callable[[int], T], indices: Sequence[int], objective: Objective) -> list[T]:
    """Return `map_models` for a `function` that evaluates a loss like that of `objective`."""
    loss = objective.loss
    is_collective = loss.couples_rows and objective.matrix.row_comm.size > 1
    return map_models(function, indices, 3 * ROW_COST * len(loss.y) * loss.output_count, is_collective)


def _profile_models(
    objectives: Sequence[Objective], w: np.ndarray, initial_unpenalised: Sequence[np.ndarray], tol: float
) -> list[tuple[Point, np.ndarray, float]]:
    """Return each model's point, its remaining Newton step in the unpenalised parameters, and that step's decrease."""
    first = objectives[0]
    products = multiply_models(first.matrix, w) if w.any() else np.zeros((len(w), len(first.loss.y), *w.shape[2:]))
    unpenalised = list(initial_unpenalised)
    results: dict[int, tuple[Point, np.ndarray, float]] = {}
    best_points: dict[int, Point] = {}
    # Only some losses stay within the domain of their conjugate under a linearised step; for others it must vanish.
    allows_linear_step = first.loss.has_smooth_curvature or first.family.is_quadratic
    max_decrement = (_DECREMENT_TOL_FRACTION * tol) ** (1 if allows_linear_step else 2)

    def evaluate_locally(index: int) -> tuple[Point, np.ndarray]:
        objective = objectives[index]
        parameters = objective.unpenalised
        exact_margins = objective.add_offset(products[index])
        margins = parameters.add_to_margins(exact_margins, unpenalised[index])
        derivatives = objective.loss.compute_derivatives(margins, parameters.get_auxiliary(unpenalised[index]))
        point = Point(objective, w[index], margins, unpenalised[index], derivatives, math.inf, None, exact_margins)
        return point, parameters.compute_local_system(derivatives)

    for step_index in range(_MAX_NEWTON_STEPS + 1):
        pending = [index for index in range(len(objectives)) if index not in results]
        if not pending:
            break
        points, systems = zip(*_map_objectives(evaluate_locally, pending, first), strict=True)
        for index, point, system in zip(pending, points, first.matrix.row_comm.allreduce_sums(*systems), strict=True):
            point.loss_value = float(system[0])
            best_point = best_points.setdefault(index, point)
            if step_index < _MAX_NEWTON_STEPS and point.loss_value <= best_point.loss_value < math.inf:
                best_point = best_points[index] = point
                if newton_step := point.objective.unpenalised.solve_system(system):
                    step, decrement, inverse_hessian = newton_step
                    unpenalised[index] = point.unpenalised + step
                    if decrement <= max_decrement * point.loss_value:
                        point.unpenalised_inverse_hessian = inverse_hessian
                        results[index] = point, step, decrement / 2
                    continue
            if math.isfinite(best_point.loss_value):
                point = point.objective.evaluate_point(point.w, best_point.unpenalised, point.exact_margins)
            results[index] = point, np.zeros(len(point.unpenalised)), 0.0
    return [results[index] for index in range(len(objectives))]


def evaluate_models(
    objectives: Sequence[Objective],
    w: np.ndarray,
    initial_unpenalised: Sequence[np.ndarray],
    tol: float,
    loss_derivatives: np.ndarray | None = None,
) -> list[Evaluation]:
    """Evaluate each of `objectives`, which share a matrix with replicated feature vectors. Collective.

    Parameters
    ----------
    objectives : sequence of Objective
        The models' objectives.
    w : ndarray of shape (models, features) or (models, features, outputs)
        Their coefficients, identical on all ranks.
    initial_unpenalised : sequence of ndarray
        Starting values of their unpenalised parameters.
    tol : float
        The relative duality gap that the evaluations must be able to certify.
    loss_derivatives : ndarray of shape (models, local rows), optional
        Feasible dual variables to use instead of the derivatives at `w`.
    """
    profiles = _profile_models(objectives, w, initial_unpenalised, tol)
    row_values = np.empty((len(w), *profiles[0][0].margins.shape)) if loss_derivatives is None else loss_derivatives

    def shift_derivatives(index: int) -> DualPoint | None:
        point, step, _ = profiles[index]
        if point.unpenalised_inverse_hessian is None:
            row_values[index] = 0
            return None
        derivatives = replace(point.derivatives, loss_derivative=row_values[index])
        if loss_derivatives is None:
            derivatives = point.objective.unpenalised.shift_derivatives(point.derivatives, step, row_values[index])
        return DualPoint(derivatives, w[index])

    duals = _map_objectives(shift_derivatives, range(len(w)), objectives[0])
    gradients = multiply_models_transposed(objectives[0].matrix, row_values)
    return [
        Evaluation(point, dual and DualPoint(dual.derivatives, gradient), point.unpenalised + step, decrease)
        for (point, step, decrease), dual, gradient in zip(profiles, duals, gradients, strict=True)
    ]


def evaluate_initial_steps(
    problem: Problem, entries: Sequence[ModelEntry], objectives: Sequence[Objective], tol: float
) -> list[Evaluation]:
    """Evaluate each objective at its entry's `initial_step`, or else at the feasible w nearest to 0. Collective."""
    starts = []
    for entry, objective in zip(entries, objectives, strict=True):
        if entry.initial_step:
            w, unpenalised = problem.to_parameters(
                entry.initial_step.to_coefficients(problem.feature_count), objective.loss
            )
            starts.append((objective.penalty.project_feasible(w), unpenalised))
        else:
            w = objective.penalty.project_feasible(objective.make_zeros())
            starts.append((w, objective.unpenalised.compute_initial_values(objective.compute_margins(w))))
    evaluations = evaluate_models(objectives, np.array([w for w, _ in starts]), [values for _, values in starts], tol)
    for entry, objective, evaluation in zip(entries, objectives, evaluations, strict=True):
        objective.cached_value_at_zero = objective.value_at_zero if entry.initial_step else evaluation.point.value
    return evaluations


def build_path_result(problem: Problem, evaluation: Evaluation, gap: float) -> PathResult:
    """Return the stored form of `evaluation`, which may omit columns, given its relative `gap`. Collective."""
    point = evaluation.point
    if point.w.ndim == 1 and not problem.family.is_ordinal:
        step = problem.make_step(point.objective.matrix.feature_ids, point.w, point.unpenalised)
    else:
        w = np.zeros((problem.matrix.feature_count, *point.w.shape[1:]))
        w[point.objective.matrix.feature_ids] = point.w
        step = PathStep.from_coefficients(problem.to_coefficients(replace(point, w=w)))
    divisor = compute_gap_divisor(point)
    if problem.shifts is not None and problem.shifts.any():  # storing a very large intercept rounds it
        unpenalised = problem.to_parameters(step.to_coefficients(problem.feature_count), point.objective.loss)[1]
        stored_point = point.objective.evaluate_unprofiled(point.w, unpenalised, point.exact_margins)
        gap += max(stored_point.loss_value - point.loss_value, 0) / divisor
    return PathResult(step, point.value, divisor, gap, point.margins)
