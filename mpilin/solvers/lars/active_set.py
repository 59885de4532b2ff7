"""The lasso on a grid of penalties, skipping the knots between them.

This is an active-set method, like Lawson and Hanson's for non-negative least squares, but it adds many features at
once: those whose correlation with the residual exceeds the penalty. Each grid step takes a few rounds of
communication, whereas the homotopy takes a few per knot.
"""

import numpy as np

from mpilin.solvers.lars.correlations import CandidateColumns
from mpilin.solvers.lars.design import INITIAL_CORRELATION
from mpilin.solvers.lars.least_angle import LassoHomotopy
from mpilin.solvers.lars.systems import CholeskySystem
from mpilin.solvers.solver import DEFAULT_TOL

_MAX_ROUNDS = 100
# The maximum number of features added per round is clipped to this range.
_MIN_ADDED_FEATURES = 8
_MAX_ADDED_FEATURES = 128
_MAX_ADDED_ENTRIES = 1 << 20  # entries of X per round, because the added columns are sent to every rank


class ActiveSetHomotopy(LassoHomotopy):
    """A lasso homotopy that solves directly at each penalty of a grid.

    After a failed solve, such as one on linearly dependent columns, it follows the knots for the rest of the path.
    """

    _has_failed = False

    def _find_violators(self, candidates: CandidateColumns, step_length: float) -> np.ndarray:
        """Return `(feature, correlation)` rows for the largest KKT violators after a step of `step_length`."""
        design = self.design
        correlations_after_step = candidates.values - step_length * candidates.decrease_rates
        error_bound = self.system.relative_error * design.target_norm * design.norms[candidates.columns]
        local_indices = np.flatnonzero(
            (np.abs(correlations_after_step) > self.penalty + error_bound) & ~self._is_excluded[candidates.columns]
        )
        max_count = min(max(_MAX_ADDED_ENTRIES // design.matrix.row_count, _MIN_ADDED_FEATURES), _MAX_ADDED_FEATURES)

        def select_largest(violators: np.ndarray) -> np.ndarray:
            return violators[np.lexsort((violators[:, 0], -np.abs(violators[:, 1])))[:max_count]]

        violators = select_largest(
            np.column_stack(
                [design.feature_ids[candidates.columns[local_indices]], correlations_after_step[local_indices]]
            )
        )
        return design.matrix.comm.broadcast_if_heterogeneous(select_largest(self._column_comm.allgatherv(violators)))

    def _add_violators(self, violators: np.ndarray) -> bool:
        """Activate the `violators` that are independent of the active features; return whether any was added."""
        features = violators[:, 0].astype(np.int64)
        active_count = len(self.active_ids)
        if CholeskySystem.estimate_bytes(active_count + len(features) + 1, 1) > self._max_system_bytes:
            return False
        feature_ids = np.append(self.active_ids, features)
        signs = np.append(self._signs, np.sign(violators[:, 1]))
        is_accepted = np.arange(len(feature_ids)) < active_count
        for index, gram_row in enumerate(self.correlations.compute_gram_rows(features, feature_ids), active_count):
            is_accepted[index] = True
            is_accepted[index] = self.system.size < self.design.max_active_count and self.system.add_feature(
                feature_ids[index], gram_row[is_accepted]
            )
        self.active_ids = feature_ids[is_accepted]
        self._signs = signs[is_accepted]
        self.beta = np.append(self.beta, np.zeros(len(self.active_ids) - active_count))
        self._feature_table = np.concatenate(
            [self._feature_table, self.design.gather_feature_table(self.active_ids[active_count:])]
        )
        self._set_excluded(self.active_ids[active_count:], True)
        return len(self.active_ids) > active_count

    def _solve_for_signs(self, system: CholeskySystem) -> None:
        """Move toward the optimum for the active signs, dropping each feature whose coefficient reaches 0."""
        while True:
            optimum = self.design.matrix.comm.broadcast_if_heterogeneous(
                system.solve_rhs(self._feature_table[:, INITIAL_CORRELATION] - self.penalty * self._signs)
            )
            if not len(crossing_indices := np.flatnonzero(optimum * self._signs < 0)):
                self.beta = optimum
                return
            step_fractions = np.maximum(self.beta[crossing_indices] / (self.beta - optimum)[crossing_indices], 0)
            self.beta = self.beta + step_fractions.min() * (optimum - self.beta)
            for feature in self.active_ids[crossing_indices[step_fractions == step_fractions.min()]][::-1].tolist():
                self._drop_feature(feature)

    def _solve_at_penalty(self, system: CholeskySystem, penalty: float) -> float:
        """Solve at `penalty`, and return the relative duality gap, or infinity on failure.

        The current path direction predicts the first features to add.
        """
        step_length = self.penalty - penalty
        self.penalty = penalty
        self.correlations.set_direction(
            self.active_ids, self.design.matrix.comm.broadcast_if_heterogeneous(system.solve(self._signs))
        )
        if len(
            predicted_violators := self._find_violators(
                self.correlations.find_candidates(step_length, penalty, self._is_excluded), step_length
            )
        ):
            self._add_violators(predicted_violators)
        for _ in range(_MAX_ROUNDS):
            self._solve_for_signs(system)
            beta_dot_correlations, candidates = self._recompute_correlations()
            if not len(violators := self._find_violators(candidates, 0.0)):
                self._residual_sum_of_squares = (
                    self.design.target_norm**2
                    - float(self.beta @ self._feature_table[:, INITIAL_CORRELATION])
                    - beta_dot_correlations
                )
                return self._compute_gap(beta_dot_correlations, candidates)
            if not self._add_violators(violators):
                break
        return np.inf

    def advance_to(self, penalty: float) -> float:
        """Solve directly at `penalty`, or follow the knots if that fails; return the relative duality gap."""
        if (
            isinstance(self.system, CholeskySystem)
            and penalty < self.penalty
            and not (self._has_failed or self.stall_reason)
        ):
            previous_state = self.get_state()
            self.min_penalty = penalty
            if (gap := self._solve_at_penalty(self.system, penalty)) <= (self.options.tol or DEFAULT_TOL):
                return gap
            self._has_failed = True
            self.restore_state(previous_state)
        return super().advance_to(penalty)
