"""Least angle regression (Efron, Hastie, Johnstone and Tibshirani 2004), with or without the lasso's drop step.

Each active feature's absolute correlation with the residual equals the penalty. The coefficients move in the direction
that preserves this as the penalty decreases, until another feature's correlation reaches the penalty or, for the lasso,
a coefficient reaches 0. Each such breakpoint of the path is a knot.

Tied events are processed one at a time with step length 0, lowest feature index first. This is Murty's rule for linear
complementarity problems, so they terminate at the correct active set. They form one knot.
"""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from mpilin.jit.compile import exact_kernel
from mpilin.solvers.lars.correlations import CandidateColumns, Correlations
from mpilin.solvers.lars.design import NORM
from mpilin.solvers.lars.homotopy import GRAM_MEMORY_FRACTION, Homotopy
from mpilin.solvers.lars.screening import ScreenedCorrelations
from mpilin.solvers.lars.stochastic import StochasticSystem
from mpilin.solvers.lars.systems import ActiveSystem, CholeskySystem, DistributedSystem, SystemAccuracyError
from mpilin.solvers.method import ProblemSpec
from mpilin.solvers.solver import State

_MAX_DROPS_PER_KNOT = 16  # of one feature; more indicates cycling caused by rounding error
_LOOKAHEAD_GROWTH_FACTOR = 4
# Each knot costs the square of the active count, which an iterative solver on a grid avoids.
_MAX_ACTIVE_FEATURES = 2000
_MIN_TOL = 1e-9


class KnotEvent(NamedTuple):
    """The entry or exit of `feature` at `penalty`.

    It stores the penalty, not the step length, because the penalty may fall by 20 orders of magnitude in one step.
    """

    penalty: float
    feature: int
    sign: float = 0.0  # of an entering feature's correlation; 0 for an exit

    def is_before(self, other: "KnotEvent") -> bool:
        """Return whether this event precedes `other`: larger penalty first, then lower feature index."""
        return (-self.penalty, self.feature) < (-other.penalty, other.feature)


@exact_kernel
def _find_first_entry(
    candidates: CandidateColumns,
    feature_ids: np.ndarray,
    norms: np.ndarray,
    is_excluded: np.ndarray,
    penalty: float,
    tolerance: float,
    is_lasso: bool,
) -> tuple[float, int, float]:
    """Return the penalty, feature and sign of the first of `candidates` to enter the active set.

    A column enters only if its correlation would be nonzero at penalty 0, which excludes duplicates of active columns.
    """
    max_knot_penalty = -np.inf
    feature = -1
    sign = 0.0
    knot_penalties = np.zeros(len(candidates.columns))
    signs = np.zeros(len(candidates.columns))
    for index, column in enumerate(candidates.columns):
        correlation = candidates.values[index]
        error_bound = tolerance * norms[column]
        correlation_at_zero_penalty = correlation - penalty * candidates.decrease_rates[index]
        if abs(correlation_at_zero_penalty) > error_bound and not is_excluded[column]:
            is_tight = abs(correlation) > error_bound and abs(correlation) >= penalty - error_bound
            signs[index] = np.sign(correlation if is_tight and not is_lasso else correlation_at_zero_penalty)
            slack = penalty - signs[index] * correlation
            knot_penalties[index] = (
                penalty * (abs(correlation_at_zero_penalty) / (slack + abs(correlation_at_zero_penalty)))
                if slack > error_bound
                else penalty
            )
            max_knot_penalty = max(max_knot_penalty, knot_penalties[index])
    for index, column in enumerate(candidates.columns):
        is_tied = (
            signs[index]
            and (max_knot_penalty - knot_penalties[index]) * abs(1 - signs[index] * candidates.decrease_rates[index])
            <= tolerance * norms[column]
        )
        if (
            is_tied
            and (max_knot_penalty < penalty or knot_penalties[index] == penalty)
            and (feature < 0 or feature_ids[column] < feature)
        ):
            feature = feature_ids[column]
            sign = signs[index]
    return max_knot_penalty, feature, sign


@exact_kernel
def _find_first_exit(
    feature_ids: np.ndarray,
    beta: np.ndarray,
    direction: np.ndarray,
    signs: np.ndarray,
    feature_table: np.ndarray,
    penalty: float,
    tolerance: float,
) -> tuple[float, int]:
    """Return the penalty and feature of the first coefficient to reach 0.

    A coefficient exits only if it would have the wrong sign at penalty 0.
    """
    max_knot_penalty = -np.inf
    feature = -1
    for index in range(len(feature_ids)):
        if signs[index] * (beta[index] + penalty * direction[index]) * feature_table[index, NORM] < -tolerance:
            knot_penalty = penalty + beta[index] / direction[index] if signs[index] * beta[index] > 0 else penalty
            if (-knot_penalty, feature_ids[index]) < (-max_knot_penalty, feature):
                max_knot_penalty = knot_penalty
                feature = feature_ids[index]
    return max_knot_penalty, feature


class LeastAngle(Homotopy):
    """Least angle regression (`--solver lar`), in which no feature leaves the active set."""

    specific_options = ("lar_system",)

    def __init__(self, correlations: Correlations, spec: ProblemSpec, min_penalty: float) -> None:
        super().__init__(correlations, spec, min_penalty)
        self._max_system_bytes = GRAM_MEMORY_FRACTION * spec.memory_bytes
        self._signs = np.zeros(0)
        # Mask of the local columns that are constant, active, or dependent on the active ones.
        self._is_excluded = ~self.design.is_varying
        self._mean_step_length = self.penalty / 100
        self.system: ActiveSystem = CholeskySystem(self.design.matrix.comm)
        self._ensure_system_capacity(0, force_rebuild=True)

    def _choose_system(self, active_count: int) -> str:
        if self.options.lar_system != "auto" or not isinstance(self.correlations, ScreenedCorrelations):
            return self.options.lar_system.replace("auto", "local")
        rank_count = self.design.matrix.comm.size
        return next(
            system_class.name
            for system_class in (CholeskySystem, DistributedSystem, StochasticSystem)
            if system_class.estimate_bytes(active_count, rank_count) <= self._max_system_bytes
        )

    def _ensure_system_capacity(self, active_count: int, force_rebuild: bool = False) -> None:
        """Switch to an active system that fits `active_count` features in memory, if the current one does not."""
        comm = self.design.matrix.comm
        if not force_rebuild and self.system.estimate_bytes(active_count, comm.size) <= self._max_system_bytes:
            return
        system_name = self._choose_system(active_count)
        if not force_rebuild and system_name == self.system.name:
            return
        self.system_name = system_name
        if system_name == "sgd":
            assert isinstance(self.correlations, ScreenedCorrelations)
            self.system = StochasticSystem(self.correlations, self.options.seed)
            self.system.set_active_features(self.active_ids, self._feature_table[:, NORM].copy(), np.zeros(0))
            return
        self.system = CholeskySystem(comm) if system_name == "local" else DistributedSystem(comm)
        for count, feature in enumerate(self.active_ids.tolist(), 1):
            if not self.system.add_feature(
                feature, self.correlations.compute_gram_row(feature, self.active_ids[:count])
            ):
                self.stall_reason = "the active features are numerically collinear; give a larger --l1 to stop earlier"
                return

    def _set_excluded(self, features: Any, is_excluded: bool) -> None:
        self._is_excluded[self.design.locate_features(np.array(features, np.int64))[1]] = is_excluded

    def _find_entry_event(self, min_penalty: float, tolerance: float) -> KnotEvent:
        """Return the first entry event, which is exact only if its penalty is at least `min_penalty`.

        The screening lookahead grows until it contains an event.
        """
        design = self.design
        correlations = self.correlations
        penalty = self.penalty
        if len(self.active_ids) >= design.max_active_count:
            return KnotEvent(-np.inf, -1)
        if not self.is_lasso:  # a tied feature enters even if its correlation would then fall below the penalty
            correlations.find_candidates(0.0, penalty, self._is_excluded)
        lookahead = self._mean_step_length
        while True:
            threshold = min_penalty if correlations.returns_all_columns else max(min_penalty, penalty - lookahead)
            candidates = correlations.find_candidates(penalty - threshold, threshold, self._is_excluded)
            knot_penalty, *candidate = _find_first_entry(
                candidates, design.feature_ids, design.norms, self._is_excluded, penalty, tolerance, self.is_lasso
            )
            negated_knot_penalty, feature, sign = self._allreduce_best_candidate(-knot_penalty, *candidate)
            if -negated_knot_penalty >= threshold or threshold <= min_penalty:
                return KnotEvent(-negated_knot_penalty, int(feature), sign)
            lookahead = max(
                min(_LOOKAHEAD_GROWTH_FACTOR * lookahead, penalty + negated_knot_penalty),
                np.nextafter(lookahead, np.inf),
                np.spacing(penalty),
            )

    def _try_add_feature(self, feature: int) -> bool:
        self._set_excluded([feature], True)
        if self.system.add_feature(
            feature, self.correlations.compute_gram_row(feature, np.append(self.active_ids, feature))
        ):
            return True
        self.dependent_features = [*self.dependent_features, feature]
        return False

    def _advance_to_penalty(self, penalty: float, direction: np.ndarray, tolerance: float) -> None:
        step_length = self.penalty - penalty
        self.correlations.take_step(step_length)
        self._residual_sum_of_squares -= step_length * (2 * self.penalty - step_length) * float(self._signs @ direction)
        self.penalty = penalty
        self.beta = self.beta + step_length * direction
        self.beta[np.abs(self.beta) * self._feature_table[:, NORM] <= tolerance] = 0
        self._mean_step_length += (step_length - self._mean_step_length) / 4

    def _drop_feature(self, feature: int) -> None:
        keep_mask = self.active_ids != feature
        self.system.remove_feature(int(keep_mask.argmin()))
        self.active_ids, self.beta, self._signs = (
            self.active_ids[keep_mask],
            self.beta[keep_mask],
            self._signs[keep_mask],
        )
        self._feature_table = self._feature_table[keep_mask]
        self._set_excluded([feature, *self.dependent_features], False)
        self.dependent_features = ()

    def _process_next_event(self) -> KnotEvent:
        """Advance to the next event, apply it to the active set, and return it."""
        comm = self.design.matrix.comm
        tolerance = self.system.relative_error * self.design.target_norm
        direction = comm.broadcast_if_heterogeneous(self.system.solve(self._signs))
        self.correlations.set_direction(self.active_ids, direction)
        event = KnotEvent(self.min_penalty, -1)
        if self.is_lasso:
            exit_event = KnotEvent(
                *_find_first_exit(
                    self.active_ids, self.beta, direction, self._signs, self._feature_table, self.penalty, tolerance
                )
            )
            event = exit_event if exit_event.is_before(event) else event
        while (entry_event := self._find_entry_event(event.penalty, tolerance)).is_before(event):
            if self._try_add_feature(entry_event.feature):
                event = entry_event
                break
        if event.penalty < self.penalty:
            self._advance_to_penalty(event.penalty, direction, tolerance)
        if event.sign:
            self._activate_feature(event.feature)
            self._signs = np.append(self._signs, event.sign)
        elif event.feature >= 0:
            self._drop_feature(event.feature)
        return event

    def step(self) -> bool:
        """Advance to the next knot, processing tied events; return whether the penalty decreased."""
        initial_penalty = self.penalty
        drop_counts = Counter[int]()
        try:
            while self.penalty == initial_penalty and not self.stall_reason:
                event = self._process_next_event()
                self._ensure_system_capacity(len(self.active_ids) + 1)
                drop_counts[event.feature] += not event.sign
                if drop_counts[event.feature] > _MAX_DROPS_PER_KNOT:
                    self.stall_reason = (
                        f"rounding error prevents identifying the active features below l1 = {initial_penalty:.6g}; "
                        "give a larger --l1"
                    )
        except SystemAccuracyError as error:
            self.stall_reason = str(error)
        return self.penalty < initial_penalty

    def get_diagnostics(self) -> dict[str, Any]:
        """Return the base diagnostics, plus the active system's residual if it is solved iteratively."""
        return super().get_diagnostics() | ({} if self.system.residual is None else {"residual": self.system.residual})

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the base checkpoint state, plus the signs of the active features."""
        return super().get_state() | {"signs": self._signs}

    def restore_state(self, state: State) -> None:
        """Resume from `state`, and rebuild the active system."""
        super().restore_state(state)
        self._signs, self._mean_step_length = state["signs"].copy(), self.penalty / 100
        self._is_excluded = ~self.design.is_varying
        self._set_excluded(self.active_ids, True)
        self._ensure_system_capacity(len(self.active_ids) + 1, force_rebuild=True)


class LassoHomotopy(LeastAngle):
    """The exact lasso path (`--solver lars`), in which a feature exits when its coefficient reaches 0."""

    is_lasso = True

    @classmethod
    def is_fastest(cls, spec: ProblemSpec) -> bool:
        """Return whether `spec` is a penalty grid on dense X with at most `_MAX_ACTIVE_FEATURES` rows or features.

        The rank count is ignored, because the stages of a checkpoint must not depend on it.
        """
        options = spec.options
        statistics = spec.statistics
        has_supported_options = options.max_iter is None and options.init is None and (options.tol or 1) >= _MIN_TOL
        return (
            options.has_path
            and has_supported_options
            and statistics.is_dense
            and min(statistics.row_count, statistics.feature_count) <= _MAX_ACTIVE_FEATURES
        )
