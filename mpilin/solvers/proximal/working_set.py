"""The working set of a proximal Newton step (active and nearly active entries), and the subsolver interface."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from mpilin.jit.compile import kernel
from mpilin.parallel import threads
from mpilin.problem.objective import Point
from mpilin.problem.penalty import EntryPenalty
from mpilin.solvers.working_set import WorkingSetRule

_RULE = WorkingSetRule(threshold=0.9, base_size=256, growth=6)
MIN_CURVATURE = 1e-12  # relative to an entry's squared scale; keeps the step finite on a column with no curvature


@kernel
def _mark_candidates(
    w: np.ndarray, gradient: np.ndarray, scale: np.ndarray, is_candidate: np.ndarray, threshold: float
) -> None:
    for index in range(len(w)):
        is_candidate[index] = (w[index] != 0) | (abs(gradient[index]) > threshold * scale[index])


@kernel
def _compute_linear_change(gradient: np.ndarray, penalty: EntryPenalty, old_w: np.ndarray, new_w: np.ndarray) -> float:
    total = 0.0
    for index in range(len(old_w)):
        total += gradient[index] * (new_w[index] - old_w[index]) + penalty.compute_change(
            index, old_w[index], new_w[index] - old_w[index]
        )
    return total


class WorkingSet:
    """The selected local entries of w, ordered by output and then by feature, with their gradient and penalty."""

    def __init__(self, point: Point, tol: float) -> None:
        objective = point.objective
        penalty = point.objective.penalty
        w = point.w.ravel()
        gradient = point.loss_gradient.ravel()
        scale = penalty.lasso_scale.ravel()
        # This filter avoids computing scores for all of a long w.
        is_candidate = np.empty(len(w), np.bool_)
        threads.map_slices(_mark_candidates, (w, gradient, scale, is_candidate), _RULE.threshold * penalty.l1)
        entry_indices = np.flatnonzero(is_candidate)
        screening_scores = np.where(
            w[entry_indices] != 0, np.inf, np.abs(gradient[entry_indices]) / scale[entry_indices]
        )
        entry_indices = entry_indices[_RULE.select_indices(screening_scores, penalty.l1)]
        is_truncated = len(entry_indices) < len(screening_scores)
        output_count = objective.loss.output_count
        self.entry_indices = entry_indices = (
            entry_indices[np.argsort(entry_indices % output_count, kind="stable")]
            if output_count > 1
            else entry_indices
        )
        self.features = entry_indices // output_count
        # Start index of each output's entries, followed by the total count.
        self.output_bounds = np.searchsorted(entry_indices % output_count, np.arange(output_count + 1)).tolist()
        self.w = w[entry_indices]
        self.scale = scale[entry_indices]
        self.penalty = penalty.make_entry_penalty(entry_indices)
        self.gradient = gradient[entry_indices]  # excluding the penalty
        scaled_l1_norm, is_truncated = objective.matrix.vector_comm.allreduce_sums(
            self.scale @ np.abs(self.w), is_truncated
        )
        self.is_truncated = is_truncated > 0
        # The violation that `tol` allows: a violation v contributes about v * scaled_l1_norm to the gap.
        self.violation_tolerance = min(
            0.5 * tol * point.value / max(scaled_l1_norm, 1e-300), penalty.l1 * math.sqrt(tol)
        )

    def get_output_slice(self, output: int) -> slice:
        """Return the slice of the working set's arrays that belongs to `output`."""
        return slice(self.output_bounds[output], self.output_bounds[output + 1])

    def compute_linear_change(self, old_w: np.ndarray, new_w: np.ndarray) -> float:
        """Return this rank's term of the model's change from `old_w` to `new_w`, excluding the loss curvature."""
        return _compute_linear_change(self.gradient, self.penalty, old_w, new_w)


class SubproblemUpdate(NamedTuple):
    """The result of one round of a `SubproblemSolver`."""

    w: np.ndarray  # new values of the working set's entries
    margins: np.ndarray  # approximate change of the margins
    curvature: float  # along the update, ignoring interference between blocks; summed over ranks
    violation: float  # largest optimality residual encountered, divided by the entry's scale


class SubproblemSolver(ABC):
    """Base class of methods that decrease the quadratic model on blocks of the working set independently."""

    is_exact: bool  # whether there is a single block with the exact curvature of the model
    minimises_blocks = False  # whether `compute_update` minimises over each block, instead of sweeping it once
    entries_per_round: float  # entries of X read per round, summed over ranks

    @abstractmethod
    def compute_update(self, w: np.ndarray, derivative_change: np.ndarray | None, sigma: float) -> SubproblemUpdate:
        """Run one round from `w`, with the curvature scaled by CoCoA's `sigma`. Collective.

        `derivative_change` is the change of the loss derivatives from the model's origin to `w`; None means 0.
        """

    @abstractmethod
    def compute_margins(self, change: np.ndarray) -> np.ndarray:
        """Return X times the working set's `change` in float64, for the local rows. Collective."""

    def compute_exact_margins(self, change: np.ndarray, accumulated_margins: np.ndarray) -> np.ndarray:
        """Return `compute_margins(change)`, reusing the rounds' summed `accumulated_margins` if they are exact."""
        return accumulated_margins

    def refine_solution(self, w: np.ndarray, derivative_change: np.ndarray) -> np.ndarray | None:
        """Return `w` improved by a more expensive step for use when progress is slow, or None if unsupported."""
        return None
