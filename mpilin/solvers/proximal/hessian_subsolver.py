"""The proximal Newton subproblem solver for few features, which uses the working set's explicit Hessian."""

import numpy as np

from mpilin.parallel import threads
from mpilin.problem.objective import Point
from mpilin.solvers.proximal.quadratic import minimise_quadratic
from mpilin.solvers.proximal.working_set import MIN_CURVATURE, SubproblemSolver, SubproblemUpdate, WorkingSet

# Target violation relative to the initial violation, for exact and approximate Hessians.
_EXACT_VIOLATION_REDUCTION = 1e-6
_INEXACT_VIOLATION_REDUCTION = 0.1


class HessianSubsolver(SubproblemSolver):
    """A subsolver in which every rank minimises over the allreduced Hessian, with one block per output."""

    minimises_blocks = True

    def __init__(self, point: Point, working_set: WorkingSet, hessians: list[np.ndarray], is_exact: bool) -> None:
        """Store `hessians`, the loss Hessian over each output's entries of `working_set`."""
        self._point = point
        self._working_set = working_set
        self._hessians = hessians
        self.is_exact = is_exact
        self.entries_per_round = 2 * point.objective.matrix.entry_count

    def compute_update(self, w: np.ndarray, derivative_change: np.ndarray | None, sigma: float) -> SubproblemUpdate:
        """Minimise each output's block from `w`, with its Hessian scaled by `sigma`. Collective."""
        working_set = self._working_set
        matrix = self._point.objective.matrix
        new_w = w.copy()
        gradient = working_set.gradient.copy()
        if derivative_change is not None:
            gradient += matrix.transpose_matvec(derivative_change, use_float32=True).ravel()[working_set.entry_indices]

        def solve_output(output: int) -> tuple[float, float]:
            entries = working_set.get_output_slice(output)
            hessian = sigma * self._hessians[output]
            hessian[np.diag_indices_from(hessian)] += MIN_CURVATURE * working_set.scale[entries] ** 2
            penalty = self._point.objective.penalty.make_entry_penalty(working_set.entry_indices[entries])
            reduction = _EXACT_VIOLATION_REDUCTION if self.is_exact else _INEXACT_VIOLATION_REDUCTION
            max_violation = minimise_quadratic(
                hessian,
                gradient[entries],
                new_w[entries],
                penalty,
                working_set.scale[entries],
                working_set.violation_tolerance,
                reduction,
            )
            change = new_w[entries] - w[entries]
            return change @ self._hessians[output] @ change, max_violation

        curvatures, violations = zip(*threads.run_partitions(solve_output, len(self._hessians)), strict=True)
        curvature, violation = matrix.comm.broadcast_if_heterogeneous(
            np.array([sum(curvatures), max(violations)])
        ).tolist()
        return SubproblemUpdate(
            new_w, self.compute_margins(matrix.comm.broadcast_if_heterogeneous(new_w) - w), curvature, violation
        )

    def compute_margins(self, change: np.ndarray) -> np.ndarray:
        """Return X times the working set's `change`, by a product with all of X. Collective."""
        full_change = np.zeros(self._point.w.shape)
        full_change.flat[self._working_set.entry_indices] = change
        return self._point.objective.matrix.matvec(full_change)
