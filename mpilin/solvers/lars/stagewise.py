"""Forward stagewise regression: repeated small updates to the feature most correlated with the residual.

No linear system is solved. A step's penalty is the running minimum of the largest absolute correlation.
"""

from typing import NamedTuple

import numpy as np

from mpilin.jit.compile import exact_kernel
from mpilin.solvers.lars.correlations import CandidateColumns, Correlations, GramCorrelations
from mpilin.solvers.lars.design import NORM
from mpilin.solvers.lars.homotopy import Homotopy
from mpilin.solvers.method import ProblemSpec
from mpilin.solvers.solver import DEFAULT_TOL, State

_UPDATE_FRACTION = 0.002  # by default, an update reduces its feature's correlation by this times the first penalty
_STEP_PENALTY_RATIO = 0.99  # a path step ends when the penalty has fallen to this fraction
_MAX_UPDATES_PER_STEP = 1000
# Updates per active feature without the penalty halving. Updates of the full --step length are not counted.
_MAX_STALLED_UPDATES_PER_FEATURE = 5000
_SCREENING_FRACTION = 0.95  # the initial screening threshold, relative to the previous largest correlation


@exact_kernel
def _find_max_correlation(
    candidates: CandidateColumns,
    step_length: float,
    feature_ids: np.ndarray,
    norms: np.ndarray,
    is_excluded: np.ndarray,
    tolerance: float,
) -> tuple[float, int, float]:
    """Return the largest absolute correlation, negated for a minimum reduction, with its feature and sign."""
    negated_max = 0.0
    feature = -1
    sign = 0.0
    for index, column in enumerate(candidates.columns):
        correlation = candidates.values[index] - step_length * candidates.decrease_rates[index]
        if (
            abs(correlation) > tolerance * norms[column]
            and not is_excluded[column]
            and (-abs(correlation), feature_ids[column]) < (negated_max, feature)
        ):
            negated_max = -abs(correlation)
            feature = feature_ids[column]
            sign = np.sign(correlation)
    return negated_max, feature, sign


class _StepLengthRule(NamedTuple):
    """The parameters that determine the length of one update."""

    fixed_length: float  # --step, or 0 if it is not given
    correlation_decrease: float  # without --step, the reduction of the updated feature's correlation
    min_correlation: float  # no update reduces a correlation below this


@exact_kernel
def _run_updates(
    gram: np.ndarray,
    correlations: np.ndarray,
    norms: np.ndarray,
    noise_thresholds: np.ndarray,
    rule: _StepLengthRule,
    best_index: int,
    target_penalty: float,
    max_updates: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Apply up to `max_updates` updates, until the largest of `correlations` is at most `target_penalty`.

    Correlations at or below `noise_thresholds` are ignored. Return the coefficient changes, the updated indices in
    order, and an array of: the running minimum of the largest correlation, the decrease of the residual sum of squares,
    and the number of updates that count toward the stall limit.
    """
    change = np.zeros(len(correlations))
    updated_indices = np.empty(max_updates, np.int64)
    update_count = 0
    min_penalty = np.inf
    sum_of_squares_decrease = 0.0
    stall_count = 0
    max_correlation = abs(correlations[best_index])
    while update_count < max_updates and (update_count == 0 or max_correlation > target_penalty):
        squared_norm = norms[best_index] ** 2
        max_length = (max_correlation - rule.min_correlation) / squared_norm
        step_length = min(max_length, rule.fixed_length or rule.correlation_decrease / squared_norm)
        stall_count += step_length == max_length or not rule.fixed_length
        sum_of_squares_decrease += step_length * (2 * max_correlation - step_length * squared_norm)
        min_penalty = min(min_penalty, max_correlation)
        signed_step = np.sign(correlations[best_index]) * step_length
        gram_row = gram[best_index]
        change[best_index] += signed_step
        updated_indices[update_count] = best_index
        update_count = update_count + 1
        max_correlation = 0.0
        for index in range(len(correlations)):
            correlations[index] -= signed_step * gram_row[index]
            if abs(correlations[index]) > max_correlation and abs(correlations[index]) > noise_thresholds[index]:
                max_correlation = abs(correlations[index])
                best_index = index
    return change, updated_indices[:update_count], np.array([min_penalty, sum_of_squares_decrease, stall_count])


class Stagewise(Homotopy):
    """Forward stagewise regression (`--solver stagewise`)."""

    specific_options = ("step",)
    reaches_least_squares = False
    passes_per_step = 11

    def __init__(self, correlations: Correlations, spec: ProblemSpec, min_penalty: float) -> None:
        super().__init__(correlations, spec, min_penalty)
        self._tol = spec.options.tol or DEFAULT_TOL
        self._is_excluded = ~self.design.is_varying
        self._correlation_decrease = _UPDATE_FRACTION * self.penalty
        self._reference_penalty = self.penalty
        self._stall_count = 0
        self._active_index_by_feature: dict[int, int] = {}
        self._max_correlation = self.penalty
        self._apply_change(self.active_ids, self.beta)

    def _apply_change(self, feature_ids: np.ndarray, change: np.ndarray) -> None:
        """Update the correlations for `change` to the coefficients of `feature_ids`, and find the largest."""
        design = self.design
        threshold = _SCREENING_FRACTION * self._max_correlation
        self.correlations.set_direction(feature_ids, change)
        while True:
            candidates = self.correlations.find_candidates(1.0, threshold, self._is_excluded)
            local_best = _find_max_correlation(
                candidates, 1.0, design.feature_ids, design.norms, self._is_excluded, self._tol * design.target_norm
            )
            negated_max, feature, self._best_sign = self._allreduce_best_candidate(*local_best)
            if -negated_max >= threshold or self.correlations.returns_all_columns:
                break
            threshold = abs(negated_max)
        self._max_correlation = abs(negated_max)
        self._best_feature = int(feature)
        self.correlations.take_step(1.0)

    def _update_coefficients(self, target_penalty: float, max_updates: int) -> int:
        """Apply up to `max_updates` updates with a Gram matrix, or one without; return the number applied."""
        design = self.design
        correlations = self.correlations
        if isinstance(correlations, GramCorrelations):
            feature_ids = design.feature_ids
            best_index = self._best_feature
            norms = design.norms
            gram = correlations.gram.values
            correlation_values = correlations.values.copy()
            noise_thresholds = np.where(self._is_excluded, np.inf, self._tol * design.target_norm * norms)
        else:
            feature_ids = np.array([self._best_feature])
            best_index = 0
            max_updates = 1
            correlation_values = np.array([self._best_sign * self._max_correlation])
            active_indices = self._ensure_active(feature_ids)
            norms = self._feature_table[active_indices, NORM]
            gram = norms[:, None] ** 2
            noise_thresholds = np.zeros(1)
        outputs = _run_updates(
            gram,
            correlation_values,
            norms,
            noise_thresholds,
            self._make_step_rule(),
            best_index,
            target_penalty,
            max_updates,
        )
        change, updated_indices, (min_penalty, sum_of_squares_decrease, stall_count) = (
            design.matrix.comm.broadcast_if_heterogeneous(output) for output in outputs
        )
        changed_indices = np.array(list(dict.fromkeys(updated_indices.tolist())))
        active_indices = self._ensure_active(feature_ids[changed_indices])
        self.beta[active_indices] += change[changed_indices]
        self._residual_sum_of_squares -= float(sum_of_squares_decrease)
        self._stall_count += int(stall_count)
        self.penalty = min(self.penalty, float(min_penalty))
        self._apply_change(feature_ids[changed_indices], change[changed_indices])
        return len(updated_indices)

    def _make_step_rule(self) -> _StepLengthRule:
        return _StepLengthRule(
            float(self.options.step or 0), self._correlation_decrease, self.min_penalty * (1 - self._tol)
        )

    def _ensure_active(self, features: np.ndarray) -> list[int]:
        """Activate any inactive `features`, and return the indices of all `features` in the active set."""
        for feature in features.tolist():
            if feature not in self._active_index_by_feature:
                self._active_index_by_feature[feature] = len(self.active_ids)
                self._activate_feature(feature)
        return [self._active_index_by_feature[feature] for feature in features.tolist()]

    def step(self) -> bool:
        """Apply updates until the penalty falls by 1%, and return True.

        At most `_MAX_UPDATES_PER_STEP` updates are applied, or one with `--step`.
        """
        target_penalty = max(_STEP_PENALTY_RATIO * self.penalty, self.min_penalty)
        remaining_updates = 1 if self.options.step else _MAX_UPDATES_PER_STEP
        while remaining_updates and self.penalty > target_penalty:
            if self._max_correlation > self.min_penalty:
                remaining_updates -= self._update_coefficients(target_penalty, remaining_updates)
            self.penalty = max(min(self.penalty, self._max_correlation), self.min_penalty)
        if self.penalty <= self._reference_penalty / 2:
            self._reference_penalty = self.penalty
            self._stall_count = 0
        if self.penalty > self.min_penalty and self._stall_count > _MAX_STALLED_UPDATES_PER_FEATURE * len(
            self.active_ids
        ):
            self.stall_reason = (
                f"stagewise stalled at l1 = {self.penalty:.6g}: {self._stall_count:,} updates did not halve the "
                "penalty; try --solver lars, or give a larger --l1"
            )
        return True

    def restore_state(self, state: State) -> None:
        """Resume from `state`, reset the reference penalty for stall detection, and find the largest correlation."""
        super().restore_state(state)
        self._active_index_by_feature = {feature: index for index, feature in enumerate(self.active_ids.tolist())}
        self._reference_penalty = self._max_correlation = self.penalty
        self._apply_change(self.active_ids[:0], self.beta[:0])
