"""Stopping rules for iterative solvers, and detection of stalls and of objectives without a finite optimum."""

import math
from abc import ABC, abstractmethod

import numpy as np

from mpilin.options.training import Options
from mpilin.problem.duality import DualPoint, compute_bregman_divergence, compute_gap_divisor, estimate_gradient_error
from mpilin.problem.objective import Direction, Point
from mpilin.solvers.line_search import RELATIVE_NOISE, evaluate_trial
from mpilin.solvers.newton.conjugate_gradients import CgResult, minimise_by_cg
from mpilin.solvers.newton.preconditioner import Preconditioner
from mpilin.solvers.newton.truncated import compute_noise_floor
from mpilin.solvers.solver import Solver

# Fraction of the tolerance. If F changes by less, a large gap is probably caused by rounding error.
_STAGNATION_FRACTION = 1e-3
_HIGH_PRECISION_TOL = 1e-9
_CG_FORCING_TERM = 1e-4
_MAX_UNCHECKED_ITERATIONS = 128  # after these, the Newton decrement is computed even if F is still changing
_MAX_NEWTON_PROBES = 12
_SEPARATION_LOSS_FRACTION = 0.1  # fraction of F at w = 0, below which separation is tested
_SEPARATION_SCALE = 1e12
_RAY_LENGTH = 1e3  # multiple of w at which a partial likelihood is still numerically accurate


class NoOptimumError(Exception):
    """The objective has no finite minimiser: the loss decreases as some coefficients grow without bound."""


class StoppingRule(ABC):
    """A convergence criterion of the form error <= `tolerance`."""

    error_name: str  # the quantity that `compute_error` returns, for messages
    gap: float | None = None  # the last relative duality gap computed

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance
        self._previous_value = math.inf

    def _measure_relative_change(self, point: Point) -> float:
        """Return the relative change of the objective F since the previous call."""
        relative_change = abs(self._previous_value - point.value) / compute_gap_divisor(point)
        self._previous_value = point.value
        return relative_change

    @abstractmethod
    def compute_error(self, solver: Solver, is_final: bool) -> float:
        """Return the error at `solver.point`. `is_final` means that the solver will take no further step."""

    @abstractmethod
    def compute_stored_error(self, point: Point, stored_point: Point) -> float:
        """Return the error at `stored_point`: the last checked `point` as stored, with recomputed margins."""


class DualityGapRule(StoppingRule):
    """The default rule for penalised fits: relative duality gap <= `tolerance`."""

    error_name = "relative duality gap"
    _dual: DualPoint | None = None

    def _update_gap(self, point: Point) -> float:
        gap = point.value if self._dual is None else self._dual.compute_gap(point)
        self.gap = gap / compute_gap_divisor(point) if math.isfinite(point.value) else 1.0
        return self.gap

    def compute_error(self, solver: Solver, is_final: bool) -> float:
        """Return the relative duality gap, adjusted for gradient rounding error if F has stopped changing."""
        point = solver.point
        self._dual = solver.compute_dual()
        is_stagnant = self._measure_relative_change(point) <= max(
            min(_STAGNATION_FRACTION * self.tolerance, _HIGH_PRECISION_TOL), RELATIVE_NOISE
        )
        if self._update_gap(point) > self.tolerance and self._dual is not None and (is_stagnant or is_final):
            source = self._dual.source_point or point
            self._dual = self._dual.adjust_for_rounding(
                source, estimate_gradient_error(source, self._dual.derivatives.loss_derivative)
            )
            self._update_gap(point)
        return self.gap or 0.0

    def compute_stored_error(self, point: Point, stored_point: Point) -> float:
        """Return the relative duality gap of `stored_point` against the last dual point."""
        return (self.gap or 0.0) if stored_point is point else self._update_gap(stored_point)


class GradientRule(DualityGapRule):
    """A rule that stops on a gradient norm, and computes the duality gap only to report it."""

    error_name = "gradient norm"

    @abstractmethod
    def compute_gradient_norm(self, point: Point) -> float:
        """Return the norm of the gradient at `point` that is compared with `tolerance`. Collective."""

    def compute_error(self, solver: Solver, is_final: bool) -> float:
        """Update `gap`, and return the gradient norm at `solver.point`."""
        super().compute_error(solver, is_final)
        return self.compute_gradient_norm(solver.point)

    def compute_stored_error(self, point: Point, stored_point: Point) -> float:
        """Update `gap`, and return the gradient norm at `stored_point`."""
        super().compute_stored_error(point, stored_point)
        return self.compute_gradient_norm(stored_point)


class MaxGradientRule(GradientRule):
    """The rule of --stop gradient: max |gradient| <= 0.001, on LIBLINEAR's scale of F / l2."""

    def __init__(self) -> None:
        super().__init__(1e-3)

    def compute_gradient_norm(self, point: Point) -> float:
        """Return the infinity norm of the gradient, divided by l2."""
        return point.vector_comm.allreduce_max(np.abs(point.gradient).max(initial=0)) / point.objective.penalty.l2


class RelativeGradientRule(GradientRule):
    """LIBLINEAR's rule: |gradient| <= 0.01 min(positives, negatives) / rows x |gradient at 0|."""

    def __init__(self, point: Point) -> None:
        objective = point.objective
        loss = objective.loss
        comm = objective.matrix.row_comm
        min_class_share = 1.0
        if objective.family.is_classifier:
            codes = np.maximum(loss.y, 0).astype(np.int64)
            class_weights = comm.allreduce_sum_inplace(
                np.bincount(codes, loss.weight, int(comm.allreduce_max(codes.max(initial=0))) + 1) + 0.0
            )
            min_class_share = class_weights[class_weights > 0].min() / class_weights.sum()
        super().__init__(0.01 * min_class_share * self.compute_gradient_norm(objective.evaluate_origin()))

    def compute_gradient_norm(self, point: Point) -> float:
        """Return the Euclidean norm of the gradient."""
        return math.sqrt(point.objective.dot(point.gradient, point.gradient))


class NewtonDecrementRule(StoppingRule):
    """The rule for unpenalised fits, which have no dual bound: the Newton decrement's estimate of (F - F*) / F.

    The estimate is expensive, so it is deferred until F changes little.
    """

    error_name = "relative Newton decrement"

    def __init__(self, tolerance: float, point: Point, seed: int, is_nearly_collinear: bool) -> None:
        super().__init__(tolerance)
        self._preconditioner = Preconditioner(point.objective, "auto", seed)
        self._is_nearly_collinear = is_nearly_collinear
        self._suboptimality = math.inf
        self._call_count = self._next_check = self._pass_count = 0
        # Each Newton step squares the error. At a high-precision tolerance, one more step is taken to secure it.
        self._check_threshold = (
            math.sqrt(tolerance) if tolerance > _HIGH_PRECISION_TOL else max(tolerance, 10 * RELATIVE_NOISE)
        )

    def _compute_newton_step(self, point: Point) -> CgResult:
        is_free = ~point.objective.penalty.find_active_bounds(point.w, point.gradient)
        # An approximate preconditioner would miss a nearly collinear direction, and ignores bounds.
        if self._is_nearly_collinear or point.vector_comm.allreduce_max(not is_free.all()):
            from mpilin.solvers.newton.block_newton import BlockHessian

            inverse = BlockHessian(point, is_free).build_inverse(is_free)
        else:
            inverse = self._preconditioner.update_inverse(point, self._pass_count)
        step = minimise_by_cg(point, point.gradient, inverse, _CG_FORCING_TERM, noise_floor=compute_noise_floor(point))
        self._pass_count = step.pass_count
        return step

    def compute_error(self, solver: Solver, is_final: bool) -> float:
        """Return the estimated relative suboptimality, or a value above `tolerance` if no check is due.

        Raise `NoOptimumError` if the data are separable.
        """
        point = solver.point
        objective = solver.objective
        is_loss_near_zero = (
            objective.family.has_asymptote and point.value < _SEPARATION_LOSS_FRACTION * objective.value_at_zero
        )
        if is_loss_near_zero and _is_completely_separated(point):
            raise NoOptimumError
        self._call_count += 1
        is_check_due = (
            self._measure_relative_change(point) <= self._check_threshold
            or self._call_count > _MAX_UNCHECKED_ITERATIONS
        )
        if not (is_final or (is_check_due and self._call_count >= self._next_check)):
            return self._suboptimality if self._suboptimality > self.tolerance else math.inf
        self._next_check = self._call_count + self._call_count // 4
        self._suboptimality = math.inf
        if _has_newton_step(point):
            step = self._compute_newton_step(point)
            self._suboptimality = step.decrease / compute_gap_divisor(point)
            if objective.family.has_asymptote and (is_final or self._suboptimality <= self.tolerance):
                self._check_optimum_exists(point, step.direction)
        # In an exact fit, the Newton step is only rounding error.
        if point.value <= self.tolerance * compute_gap_divisor(point):
            self._suboptimality = point.value / compute_gap_divisor(point)
        if (
            objective.family.is_survival
            and (is_final or self._suboptimality <= self.tolerance)
            and _is_recession_direction(point)
        ):
            raise NoOptimumError
        return self._suboptimality

    def compute_stored_error(self, point: Point, stored_point: Point) -> float:
        """Return the last estimate combined with the divergence of `stored_point` by the triangle inequality."""
        return (
            math.sqrt(self._suboptimality)
            + math.sqrt(max(compute_bregman_divergence(point, stored_point), 0) / compute_gap_divisor(stored_point))
        ) ** 2

    def _check_optimum_exists(self, point: Point, step: Direction) -> None:
        """Raise `NoOptimumError` under quasi-complete separation.

        Near an optimum the Newton steps shrink rapidly; under separation they keep changing the separated margins.
        """
        objective = point.objective
        for _ in range(_MAX_NEWTON_PROBES):
            # Shifting the margins and the cutpoints together does not change the loss.
            cutpoints = objective.unpenalised.get_auxiliary(step.unpenalised)
            change = step.margins[objective.loss.weight > 0] - (cutpoints.mean() if len(cutpoints) else 0)
            if objective.loss.is_shift_invariant:
                change -= change.mean(axis=1, keepdims=True)
            if objective.matrix.row_comm.allreduce_max(np.abs(change).max(initial=0)) < 0.1:
                return
            if evaluate_trial(point, step, 100.0).value <= point.value * (1 + RELATIVE_NOISE):
                raise NoOptimumError
            trial = evaluate_trial(point, step, 1.0)
            if not trial.value <= point.value:
                return
            point = trial.to_point(point)
            step = self._compute_newton_step(point).direction


def _has_newton_step(point: Point) -> bool:
    """Return whether a Newton step exists: not after overflow, nor if underflow left a gradient but no curvature."""
    if point.unpenalised_inverse_hessian is None or not math.isfinite(point.value):
        return False
    lacks_curvature = (point.derivatives.curvature == 0) & (point.derivatives.loss_derivative != 0)
    if not point.objective.matrix.row_comm.allreduce_max(lacks_curvature.any()):
        return True
    has_nonzero_gradient = np.abs(point.gradient) > estimate_gradient_error(point, point.derivatives.loss_derivative)
    return not point.vector_comm.allreduce_max(
        (has_nonzero_gradient.T & (point.compute_column_moments().curvature == 0)).any()
    )


def _is_completely_separated(point: Point) -> bool:
    """Return whether the loss is 0 with all parameters scaled by `_SEPARATION_SCALE`, which implies separation."""
    objective = point.objective
    margins = point.margins if objective.offset is None else (point.margins.T - objective.offset).T
    derivatives = objective.loss.compute_derivatives(
        np.ascontiguousarray(_SEPARATION_SCALE * margins),
        _SEPARATION_SCALE * objective.unpenalised.get_auxiliary(point.unpenalised),
    )
    if not objective.family.is_classifier or point.vector_comm.allreduce_max(
        (objective.penalty.project_feasible(scaled_w := _SEPARATION_SCALE * point.w) != scaled_w).any()
    ):
        return False
    return objective.matrix.row_comm.allreduce_sum(derivatives.value) == 0


def _is_recession_direction(point: Point) -> bool:
    """Return whether the loss falls from 0 to `point`, and does not rise far beyond it on the same ray. Collective."""
    objective = point.objective
    scaled_w = _RAY_LENGTH * point.w
    if point.vector_comm.allreduce_max((objective.penalty.project_feasible(scaled_w) != scaled_w).any()):
        return False
    slack = math.sqrt(RELATIVE_NOISE) * objective.value_at_zero
    offset = 0 if objective.offset is None else objective.offset
    derivatives = objective.loss.compute_derivatives(
        _RAY_LENGTH * (point.margins - offset) + offset, objective.loss.initial_auxiliary
    )
    return (
        objective.matrix.row_comm.allreduce_sum(derivatives.value) - slack
        <= point.value
        < objective.value_at_zero - slack
    )


def create_stopping_rule(point: Point, options: Options, tol: float | None, is_nearly_collinear: bool) -> StoppingRule:
    """Return the rule that `options.stop` names, or the Newton decrement rule if there is no penalty."""
    if not point.objective.penalty:
        return NewtonDecrementRule(tol or 0.0, point, options.seed, is_nearly_collinear)
    if options.stop == "gap":
        return DualityGapRule(tol or 0.0)
    return MaxGradientRule() if options.stop == "gradient" else RelativeGradientRule(point)


def format_stall_reason(solver_name: str, iteration_count: int, error_name: str, error: float, limit: str) -> str:
    """Return the message for a solver whose `error` stayed above `limit`, a phrase such as "--tol 1e-06"."""
    iterations = f"{iteration_count:,} iteration{'' if iteration_count == 1 else 's'}"
    return f"solver {solver_name} stalled after {iterations}: {error_name} {error:.2g} exceeds {limit}"


class StallDetector:
    """A detector of convergence that is too slow to reach the tolerance."""

    _STALL_WINDOW = 20  # iterations in which neither F nor the error decreases
    _MIN_FORECAST_ITERATIONS = 512
    _MAX_PROJECTED_FACTOR = 200  # projected remaining iterations / iterations so far
    _ITERATIONS_PER_DIGIT = 12  # a suitable solver reduces the error tenfold in this many iterations

    def __init__(self, tolerance: float) -> None:
        self._tolerance = tolerance
        self._values: list[float] = []  # running minimum of F, by iteration
        self._errors: list[float] = []

    def record_iteration(self, value: float, error: float) -> None:
        """Append the running minima of the objective `value` and of `error`."""
        self._values.append(min([value, *self._values[-1:]]))
        self._errors.append(min([error, *self._errors[-1:]]))

    @property
    def is_slow(self) -> bool:
        """Whether convergence is slow enough that a fallback solver is likely to be faster."""
        errors = self._errors
        window = self._ITERATIONS_PER_DIGIT
        if len(errors) <= 2 * window:
            return False
        return not errors[-1] < 0.1 * errors[-1 - window] or len(errors) > 6 * window

    @property
    def is_stalled(self) -> bool:
        """Whether F and the error have stopped decreasing, or the projected iteration count is too large."""
        values = self._values
        errors = self._errors
        if len(values) > self._STALL_WINDOW:
            is_decreasing = values[-1] < values[-1 - self._STALL_WINDOW] * (1 - 10 * RELATIVE_NOISE)
            if not (is_decreasing or errors[-1] < 0.999 * errors[-1 - max(self._STALL_WINDOW, len(values) // 4)]):
                return True
        middle_index = len(values) // 2
        if (
            len(values) < self._MIN_FORECAST_ITERATIONS
            or values[-1] < 0.99 * values[middle_index]
            or not self._tolerance
        ):
            return False
        if not math.isfinite(errors[middle_index]):
            return False
        return math.log(errors[-1] / self._tolerance) > 2 * self._MAX_PROJECTED_FACTOR * math.log(
            errors[middle_index] / errors[-1]
        )
