"""The penalty grid of a regularisation path: its first value, its spacing, and early stopping on held-out scores."""

import math

import numpy as np

from mpilin.logger import log
from mpilin.options.training import Options
from mpilin.problem.objective import Objective, Point

# Last l1 / first l1, as in glmnet.
_TALL_PATH_RATIO = 1e-4
_WIDE_PATH_RATIO = 1e-2
_RIDGE_START_FACTOR = 1000  # first l2 / first l1, as in glmnet; no finite l2 gives w = 0, but this is close
_CURVATURE_START_FACTOR = 100  # first l2 / largest curvature, which does not depend on the unit of y
# Nominal step counts, unless --path is given.
LASSO_STEPS = 100
_RIDGE_STEPS = 36
_BATCH_COUNT = 10  # batches in the nominal path; the held-out scores are checked after each
_WINDOW_PENALTY_FACTOR = 2.5  # penalty ratio spanned by the window in which improvement is measured
_MIN_RELATIVE_IMPROVEMENT = 1e-3  # of a score, within that window
_MAX_RELATIVE_DEGRADATION = 0.01  # relative to the best score, regardless of the standard error
_EARLY_STOP_PENALTY_FACTOR = 10  # this far past the best step's penalty, a slight rise in cost ends the path
_MIN_EXTENSION_RATIO = 1e-8  # smallest penalty / nominal last penalty; noiseless data improves indefinitely


def _compute_max_curvature(point: Point) -> float:
    """Return the largest diagonal entry of the loss Hessian at `point`, relative to the ridge scale."""
    objective = point.objective
    matrix = point.objective.matrix
    curvature = point.row_curvature if objective.family.is_smooth else objective.loss.weight
    _, sums, squares = matrix.compute_moments(curvature, curvature)
    if objective.is_centred:
        squares = squares - sums**2 / matrix.row_comm.allreduce_sum(curvature.sum())
    return matrix.vector_comm.allreduce_max((squares / objective.penalty.ridge_scale.T).max(initial=0))


def uses_curvature_start(options: Options) -> bool:
    """Return whether the path starts from the largest curvature, as a ridge path without --path does."""
    return options.path_over == "l2" and not options.path


def scale_to_lambda_max(options: Options, magnitude: np.ndarray | float) -> np.ndarray:
    """Return the penalty at which w is 0 or nearly 0, given `magnitude` at w = 0.

    `magnitude` is the largest curvature if `uses_curvature_start`, and otherwise the dual norm of the gradient.
    """
    start_factor = _CURVATURE_START_FACTOR if uses_curvature_start(options) else _RIDGE_START_FACTOR
    return (1 if options.path_over == "l1" else start_factor) * np.where(np.greater(magnitude, 0), magnitude, 1.0)


def compute_lambda_max(objectives: list[Objective], options: Options) -> float:
    """Return the first penalty of a path, at which w is 0 or nearly 0 for all `objectives`. Collective."""
    if uses_curvature_start(options):
        return float(scale_to_lambda_max(options, _compute_max_curvature(objectives[0].evaluate_origin())))
    local_dual_norm = max(
        objective.penalty.compute_dual_norm(objective.evaluate_origin().loss_gradient) for objective in objectives
    )
    return float(scale_to_lambda_max(options, objectives[0].matrix.vector_comm.allreduce_max(local_dual_norm)))


def has_explicit_penalties(options: Options) -> bool:
    """Return whether the options give the penalties, so that they do not depend on the data."""
    return bool(options.penalties) or not options.has_path


class PenaltySchedule:
    """A sequence of penalties issued in batches: the user's, or a geometric sequence down from `lambda_max`."""

    def __init__(self, options: Options, is_wide: bool, lambda_max: float = 1.0) -> None:
        self._options = options
        self.path_parameter = options.path_over or "l1"
        self._step_count = 0
        self._is_extensible = False
        if has_explicit_penalties(options):
            self._values = np.array(options.penalties or [options.l1], np.float64)
            self.nominal_step_count = len(self._values)
            return
        ratio = _WIDE_PATH_RATIO if is_wide else _TALL_PATH_RATIO
        ratio = options.path_ratio or (ratio if self.path_parameter == "l1" else ratio / _RIDGE_START_FACTOR)
        self.nominal_step_count = options.path or (LASSO_STEPS if self.path_parameter == "l1" else _RIDGE_STEPS)
        self._is_extensible = options.has_held_out and not options.path_ratio and self.nominal_step_count > 1
        log_step_ratio = math.log(ratio) / max(self.nominal_step_count - 1, 1)
        max_step_count = self.nominal_step_count + (
            math.ceil(math.log(_MIN_EXTENSION_RATIO) / log_step_ratio) if self._is_extensible else 0
        )
        self._values = lambda_max * np.exp(log_step_ratio * np.arange(max_step_count))

    def add_batch(self) -> range:
        """Append the next batch and return its step indices. The first batch has all explicitly requested steps."""
        start = self._step_count
        has_explicit_count = self._options.path or not self._is_extensible
        batch_size = (
            self.nominal_step_count
            if has_explicit_count and not start
            else max(self.nominal_step_count // _BATCH_COUNT, 1)
        )
        self._step_count = min(start + batch_size, len(self._values))
        return range(start, self._step_count)

    @property
    def path_values(self) -> np.ndarray:
        """The values of the path parameter at the steps issued so far."""
        return self._values[: self._step_count]

    def get_penalties(self, step: int | slice) -> tuple[np.ndarray, np.ndarray]:
        """Return the l1 and l2 strengths at `step`."""
        return compute_penalties(self._options, self.path_values[step])

    def _detect_improvement(self, costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return whether any score improved over the latest window, and whether none had a new minimum in it."""
        earlier_step_count = max(np.count_nonzero(self.path_values >= _WINDOW_PENALTY_FACTOR * self.path_values[-1]), 1)
        best_cost = costs[:, :earlier_step_count].min(axis=1)
        return (costs[:, -1] < best_cost - _MIN_RELATIVE_IMPROVEMENT * np.abs(best_cost)).any(axis=0), (
            costs.min(axis=1) == best_cost
        ).all(axis=0)

    def compute_continue_mask(self, costs: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Return whether to add another batch, for each target if `costs` has a last axis of targets.

        The path runs to its nominal end unless the scores are clearly past their best, and further while they improve.
        """
        is_improving, has_plateaued = self._detect_improvement(costs)
        if self._step_count >= self.nominal_step_count:
            return is_improving & (self._step_count < len(self._values))
        best_cost = costs[0].min(axis=0)
        noise_threshold = np.where(errors[0, -1] == 0, np.inf, 2 * errors[0, -1])
        is_far_past_best = (
            self.path_values[costs[0].argmin(axis=0)] >= _EARLY_STOP_PENALTY_FACTOR * self.path_values[-1]
        )
        is_rising = costs[0, -1] >= costs[0, -2:].max(axis=0)
        tolerance = np.where(
            is_far_past_best & is_rising, _MIN_RELATIVE_IMPROVEMENT, _MAX_RELATIVE_DEGRADATION
        ) * np.abs(best_cost)
        return ~(has_plateaued & (costs[0, -1] - best_cost > np.minimum(noise_threshold, tolerance)))

    def should_continue(self, costs: np.ndarray, errors: np.ndarray) -> bool:
        """Return whether to add another batch, and warn if a user-specified path ends while still improving."""
        has_reached_end = self._step_count == len(self._values) and not self._is_extensible
        if has_reached_end and self._detect_improvement(costs)[0] and costs[-1, -1] == costs[-1].min():
            log.warning("the held-out score was still improving at the last penalty of the requested path")
        return bool(self.compute_continue_mask(costs, errors))


def compute_penalties(options: Options, path_values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the l1 and l2 strengths at which the path parameter equals `path_values`."""
    if options.path_over == "l2":
        return np.full_like(path_values, options.l1), path_values
    return path_values, path_values * (1 / options.l1_ratio - 1) if options.l1_ratio else np.full_like(
        path_values, options.l2
    )


class PenaltyGrid(PenaltySchedule):
    """A penalty schedule whose `lambda_max` is computed from the objectives. Construction is collective."""

    def __init__(self, options: Options, objectives: list[Objective]) -> None:
        matrix = objectives[0].matrix
        lambda_max = 1.0 if has_explicit_penalties(options) else compute_lambda_max(objectives, options)
        super().__init__(options, matrix.feature_count > matrix.row_count, lambda_max)
        if not has_explicit_penalties(options):
            matrix.comm.broadcast_if_heterogeneous(self._values)
