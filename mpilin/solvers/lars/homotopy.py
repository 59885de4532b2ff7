"""The base class of LAR, the lasso homotopy and forward stagewise, which step along a path of decreasing penalty."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from mpilin.linalg import costs
from mpilin.linalg.matrix import Layout
from mpilin.solvers.lars.correlations import CandidateColumns, Correlations
from mpilin.solvers.lars.design import FIRST_UNPENALISED, NORM, SCALE
from mpilin.solvers.method import MAX_RETAINED_PATHS, MemoryEstimate, Method, ProblemSpec
from mpilin.solvers.solver import State

GRAM_MEMORY_FRACTION = 0.25  # of a rank's memory, for a Gram matrix or its factorisation
_SETUP_PASSES = 20  # cost of transposing X to column-major, in passes over it
_GRAM_COPIES = 3  # per thread, while the Gram matrix is summed
_RELATIVE_ROUNDING_ERROR = 16 * np.finfo(float).eps  # of a correlation, relative to the two vectors' norms


class Homotopy(Method, ABC):
    """A path from beta = 0 down to the penalty `min_penalty`.

    Every method that moves along the path is collective, and all ranks hold the same point.
    """

    fitter = "lar"
    defines_path = True
    is_lasso: ClassVar[bool] = False  # whether each point of the path is a lasso optimum
    reaches_least_squares: ClassVar[bool] = True  # whether the point at penalty 0 is the exact least-squares solution
    passes_per_step: ClassVar[int] = 1
    stall_reason = ""  # why the path cannot continue; empty unless stalled
    system_name = ""  # the `--lar-system` in use; empty if no linear system is solved
    dependent_features: Sequence[int] = ()  # features due to enter, but fixed at 0 as linearly dependent

    @classmethod
    def supports_problem(cls, spec: ProblemSpec) -> bool:
        """Return whether `spec` is least squares without an l2 penalty."""
        return spec.family.is_quadratic and not spec.has_l2

    @classmethod
    def choose_split(cls, spec: ProblemSpec) -> str:
        """Return "rows" or "columns", whichever is the longer axis of X."""
        return "rows" if spec.statistics.row_count >= spec.statistics.feature_count else "columns"

    @classmethod
    def _should_use_gram(cls, spec: ProblemSpec) -> bool:
        """Return whether X'X fits in memory and costs less than reading X at every step."""
        statistics = spec.statistics
        options = spec.options
        gram_entries = spec.statistics.feature_count**2
        if statistics.row_count < statistics.feature_count or options.lar_system not in ("auto", "local"):
            return False
        pass_count = (
            max(min(statistics.feature_count, options.max_iter or statistics.feature_count), 1) * cls.passes_per_step
        )
        gram_cost = (
            min(
                statistics.entry_count**2 / statistics.row_count * costs.SPARSE_ENTRY_SECONDS,
                statistics.row_count * gram_entries * costs.BLAS_FLOP_SECONDS,
            )
            / 2
        )
        replicated_cost = (
            spec.rank_count
            * gram_entries
            * (_GRAM_COPIES + pass_count / max(statistics.feature_count, 1) / 2)
            * costs.SPARSE_ENTRY_SECONDS
        )
        fits_in_memory = 8 * _GRAM_COPIES * spec.thread_count * gram_entries <= GRAM_MEMORY_FRACTION * spec.memory_bytes
        return (
            fits_in_memory
            and gram_cost + replicated_cost
            <= statistics.entry_count * (pass_count + _SETUP_PASSES) * costs.SPARSE_ENTRY_SECONDS
        )

    @classmethod
    def choose_layout(cls, spec: ProblemSpec, split: str) -> Layout:
        """Return a row-major layout for computing X'X once, or else a column-major one for reading single columns."""
        is_column_major = split == "columns" or not cls._should_use_gram(spec)
        return Layout(split, is_column_major=is_column_major, is_compact=is_column_major)

    @classmethod
    def estimate_memory(cls, spec: ProblemSpec, layout: Layout) -> MemoryEstimate:
        """Return the memory per rank of the full-data path and the retained folds' paths."""
        step_count = min(spec.statistics.row_count, spec.statistics.feature_count, spec.options.max_iter or math.inf)
        gram_entries = 0 if layout.is_column_major else spec.statistics.feature_count**2
        path_count = 1 + (spec.options.cv or 0)
        if not spec.options.has_path or path_count > MAX_RETAINED_PATHS:
            path_count = min(path_count, 2)
        # Each retained path holds its Gram matrix, its Cholesky factor and its knots (the path's breakpoints).
        entries = (_GRAM_COPIES * spec.thread_count - 1) * gram_entries + path_count * (
            gram_entries + 2 * step_count**2
        )
        return MemoryEstimate(18 + 3 * path_count, 10 * path_count, other_bytes=8 * entries)

    def __init__(self, correlations: Correlations, spec: ProblemSpec, min_penalty: float) -> None:
        self.correlations = correlations
        self.design = correlations.design
        self.options = spec.options
        self.min_penalty = min_penalty
        design = self.design
        self._column_comm = self.design.matrix.column_comm
        self.penalty = max(self._column_comm.allreduce_max(np.abs(design.correlations).max(initial=0)), min_penalty)
        self._residual_sum_of_squares = design.target_norm**2
        # The active features and their coefficients, in order of entry.
        self.active_ids = np.zeros(0, np.int64)
        self.beta = np.zeros(0)
        self._feature_table = design.gather_feature_table(self.active_ids)

    @property
    def is_finished(self) -> bool:
        """Whether the path has reached `min_penalty` or stalled."""
        return self.penalty <= self.min_penalty or bool(self.stall_reason)

    @abstractmethod
    def step(self) -> bool:
        """Advance by one step of the path; return False if it stalled without moving."""

    def _activate_feature(self, feature: int) -> None:
        self.active_ids, self.beta = np.append(self.active_ids, feature), np.append(self.beta, 0.0)
        self._feature_table = np.concatenate(
            [self._feature_table, self.design.gather_feature_table(self.active_ids[-1:])]
        )

    def _allreduce_best_candidate(self, *candidate: float) -> list[float]:
        """Return the lexicographic minimum of `candidate` over the ranks. Collective."""
        if self._column_comm.size == 1:
            return self._column_comm.broadcast_if_heterogeneous(np.array(candidate, np.float64)).tolist()
        return min(
            self._column_comm.allgatherv(np.array([candidate], np.float64), [1] * self._column_comm.size).tolist()
        )

    def compute_coefficients(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the coefficients of the active features, on the scale of X, and those of the unpenalised columns."""
        coefficients = self.beta / self._feature_table[:, SCALE]
        return coefficients, self.design.unpenalised_at_zero - self.beta @ self._feature_table[:, FIRST_UNPENALISED:]

    def get_diagnostics(self) -> dict[str, Any]:
        """Return the penalty, objective value and nonzero count, for the iteration history."""
        objective = max(self._residual_sum_of_squares, 0) / 2 + self.penalty * np.abs(self.beta).sum()
        return {"l1": self.penalty, "objective": float(objective), "nonzeros": int(np.count_nonzero(self.beta))}

    def advance_to(self, penalty: float) -> float:
        """Follow the path down to `penalty`, and return the relative duality gap, or infinity if it stalled.

        If the gap exceeds the tolerance, the fitter refines the step on X.
        """
        self.min_penalty = penalty
        while not self.is_finished:
            self.step()
        return np.inf if self.stall_reason else self._compute_gap(*self._recompute_correlations())

    def _recompute_correlations(self) -> tuple[float, CandidateColumns]:
        """Return `beta` dotted with its correlations, and the columns whose correlation may reach the penalty.

        This costs as much as one step.
        """
        beta_dot_correlations = self.correlations.set_coefficients(self.active_ids, self.beta)
        self.correlations.set_direction(self.active_ids[:0], self.beta[:0])
        return beta_dot_correlations, self.correlations.find_candidates(0.0, self.penalty, ~self.design.is_varying)

    def _compute_gap(self, beta_dot_correlations: float, candidates: CandidateColumns) -> float:
        """Return the lasso's relative duality gap, with the worst-case rounding error added to each correlation."""
        design = self.design
        error_bound = (
            _RELATIVE_ROUNDING_ERROR
            * (design.target_norm + np.abs(self.beta) @ self._feature_table[:, NORM])
            * design.norms[candidates.columns]
        )
        max_correlation = self._column_comm.allreduce_max(
            (np.abs(candidates.values) + error_bound)[design.is_varying[candidates.columns]].max(initial=0)
        )
        dual_scale = self.penalty / max_correlation if max_correlation > self.penalty else 1.0
        penalty_value = self.penalty * float(np.abs(self.beta).sum())
        gap = max(
            (1 - dual_scale) ** 2 * self._residual_sum_of_squares / 2
            + penalty_value
            - dual_scale * beta_dot_correlations,
            0.0,
        )
        return design.matrix.comm.broadcast_if_heterogeneous(
            gap / max(self.get_diagnostics()["objective"], np.finfo(float).tiny)
        )

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the checkpoint state, which does not depend on the layout or the rank count."""
        return {
            "ids": self.active_ids,
            "beta": self.beta,
            "figures": np.array([self.penalty, self._residual_sum_of_squares]),
        }

    def restore_state(self, state: State) -> None:
        """Resume from a `state` that `get_state` returned, recomputing the correlations."""
        self.active_ids = state["ids"].copy()
        self.beta = state["beta"].copy()
        self.penalty, self._residual_sum_of_squares = state["figures"].tolist()
        self._feature_table = self.design.gather_feature_table(self.active_ids)
        self.correlations.set_coefficients(self.active_ids, self.beta)
