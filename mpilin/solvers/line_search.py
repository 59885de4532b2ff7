"""Line searches along a `Direction`, whose precomputed margins let a trial avoid a pass over X."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from mpilin.linalg import vectors
from mpilin.problem.loss import LossDerivatives
from mpilin.problem.objective import Direction, Point

T = TypeVar("T")

ARMIJO_FACTOR = 1e-4  # fraction of the decrease predicted by the directional derivative that a step must achieve
RELATIVE_NOISE = 1e-14  # objective values with a smaller relative difference are indistinguishable
_CANCELLATION_NOISE = 1e-8  # relative; a smaller change may be cancellation error, so derivatives are used instead
_MAX_TRIALS = 60
_MAX_TRIALS_WITH_DECREASE = 12  # applies once a trial has satisfied the Armijo condition


class Trial(NamedTuple):
    """The objective evaluated at a trial step, before the unpenalised parameters are re-optimised."""

    w: np.ndarray
    margins: np.ndarray
    unpenalised: np.ndarray
    derivatives: LossDerivatives
    value: float

    def to_point(self, origin: Point) -> Point:
        """Return this trial as a `Point` of `origin.objective`, optimising unpenalised parameters. Collective."""
        return origin.objective.profile_point(self.w, self.margins, self.unpenalised, self.derivatives)


def evaluate_trial(point: Point, direction: Direction, step_length: float, w: np.ndarray | None = None) -> Trial:
    """Evaluate the objective at `point + step_length * direction`, without a pass over X. Collective.

    `w`, if given, is the coefficients there, free of the rounding error of that sum.
    """
    objective = point.objective
    w = vectors.add_scaled(point.w, step_length, direction.w) if w is None else w
    margins = vectors.add_scaled(point.margins, step_length, direction.margins)
    profile = objective.unpenalised.evaluate_loss(margins, point.unpenalised + step_length * direction.unpenalised)
    penalty_value = objective.matrix.vector_comm.allreduce_sum(objective.penalty.compute_value(w))
    return Trial(w, margins, profile.values, profile.derivatives, profile.loss_value + penalty_value)


def compute_objective_change(point: Point, direction: Direction, step_length: float, end_point: Point | Trial) -> float:
    """Return the objective at `end_point` minus the objective at `point`. Collective.

    With l1, the duality gap closes long after objective values stop differing in floating point. A small change is
    therefore computed from the directional derivatives at both ends, by the trapezoidal rule.
    """
    if not abs(end_point.value - point.value) <= _CANCELLATION_NOISE * point.value:
        return end_point.value - point.value
    matrix = point.objective.matrix
    slope_sum = matrix.row_comm.allreduce_sum(
        point.compute_directional_derivative(direction, point.derivatives)
        + point.compute_directional_derivative(direction, end_point.derivatives)
    )
    return step_length * slope_sum / 2 + matrix.vector_comm.allreduce_sum(
        point.objective.penalty.compute_change(point.w, step_length * direction.w)
    )


def is_sufficient_decrease(point: Point, change: float, predicted_change: float, max_increase: float = 0.0) -> bool:
    """Return whether the objective's `change` from `point` meets Armijo's condition, up to rounding error."""
    return change <= max_increase + RELATIVE_NOISE * point.value + ARMIJO_FACTOR * predicted_change


def backtrack_step(
    point: Point,
    direction: Direction,
    slope: float,
    step_length: float = 1.0,
    max_increase: float = 0.0,
    end_w: np.ndarray | None = None,
    should_profile: bool = True,
) -> tuple[Point, float] | None:
    """Return the point and step length found by Armijo backtracking, or None on failure. Collective.

    `slope` is the directional derivative at `point`, and `max_increase` relaxes the Armijo condition for a nonmonotone
    search. The objective may have an l1 penalty. If `end_w` is given, a full step ends exactly there, and so on its
    bounds, and a step is also shortened if the unpenalised parameters cannot be optimised after it. Without
    `should_profile`, they keep the values that the step gives them.
    """
    for _ in range(_MAX_TRIALS):
        trial = evaluate_trial(point, direction, step_length, end_w if step_length == 1 else None)
        change = compute_objective_change(point, direction, step_length, trial)
        if is_sufficient_decrease(point, change, step_length * slope, max_increase):
            if not should_profile:
                state = point.objective.unpenalised.evaluate_loss(trial.margins, trial.unpenalised, trial.derivatives)
                return Point(point.objective, trial.w, *state), step_length
            new_point = trial.to_point(point)
            if end_w is None or new_point.unpenalised_inverse_hessian is not None:
                return new_point, step_length
        step_length /= 2 if trial.value < 10 * (point.value + max_increase) else 16
    return None


def search_by_secant(
    evaluate_step: Callable[[float], tuple[T, float, float]],
    initial_value: float,
    initial_slope: float,
    curvature_tolerance: float,
) -> tuple[T, float] | None:
    """Return (trial, step length) from a secant search that starts at length 1, or None on failure.

    `evaluate_step(step_length)` returns (trial, value, slope). The search ends once the value has decreased
    sufficiently and `|slope| <= curvature_tolerance * |initial_slope|`. If the trials run out, it returns the best one
    that satisfied the Armijo condition.
    """
    if not initial_slope < 0:
        return None
    low = 0.0
    low_slope = initial_slope
    high = math.inf
    high_slope = math.inf
    step_length = 1.0
    best_step = None
    best_value = math.inf
    for trial_index in range(_MAX_TRIALS):
        trial, value, slope = evaluate_step(step_length)
        satisfies_armijo = value <= initial_value * (1 + RELATIVE_NOISE) + ARMIJO_FACTOR * step_length * initial_slope
        if abs(slope) <= -curvature_tolerance * initial_slope and (
            satisfies_armijo or value <= initial_value * (1 + _CANCELLATION_NOISE)
        ):
            return trial, step_length
        if satisfies_armijo and value <= best_value * (1 + RELATIVE_NOISE):
            best_step = (trial, step_length)
            best_value = value
        if best_step and trial_index >= _MAX_TRIALS_WITH_DECREASE:
            break
        if slope < 0 and math.isfinite(value):
            extrapolated_length = (
                step_length - slope * (step_length - low) / (slope - low_slope) if slope > low_slope else math.inf
            )
            low = step_length
            low_slope = slope
        else:
            high = step_length
            high_slope = slope if math.isfinite(value) and slope > 0 else math.inf
        if high == math.inf:
            step_length = min(extrapolated_length, 4 * step_length)
        else:
            step_length = low + (high - low) * min(max(low_slope / (low_slope - high_slope), 0.1), 0.9)
    return best_step


def search_wolfe_step(point: Point, direction: Direction, curvature_tolerance: float) -> tuple[Point, float] | None:
    """Return the point and step length of a strong Wolfe search on a smooth objective, or None. Collective."""
    objective = point.objective
    ridge_product = objective.penalty.add_gradient(np.zeros(direction.w.shape), direction.w)
    initial_slope, ridge_slope, ridge_curvature = objective.compute_dots(
        (point.gradient, direction.w), (point.w, ridge_product), (direction.w, ridge_product)
    )

    def evaluate_step(step_length: float) -> tuple[Trial, float, float]:
        trial = evaluate_trial(point, direction, step_length)
        loss_slope = objective.matrix.row_comm.allreduce_sum(
            point.compute_directional_derivative(direction, trial.derivatives)
        )
        return trial, trial.value, loss_slope + ridge_slope + step_length * ridge_curvature

    accepted_step = search_by_secant(evaluate_step, point.value, initial_slope, curvature_tolerance)
    return accepted_step and (accepted_step[0].to_point(point), accepted_step[1])
