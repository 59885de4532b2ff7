"""Minimisation of an explicit quadratic plus a group lasso, by block coordinate descent.

Correlated groups make that slow, so `FaceDescent` continues once the sweeps have cost as much as its Newton step.
"""

import numpy as np

from mpilin.jit.compile import kernel
from mpilin.problem.penalties.group_lasso import GroupLasso
from mpilin.problem.penalty import Penalty
from mpilin.solvers.proximal.face_descent import FaceDescent
from mpilin.solvers.proximal.quadratic_model import QuadraticModel

_FORCING_TERM = 0.003  # of the first sweep's violation; a quasi-Newton Hessian is no more accurate
_MIN_SWEEPS = 40
_SWEEPS_PER_ENTRY = 0.1  # as costly as the factorisations of `FaceDescent`
_MAX_BLOCK_STEPS = 8  # proximal gradient steps within a group, between two updates of the other gradients


@kernel
def _sweep_groups(
    hessian: np.ndarray,
    order: np.ndarray,
    starts: np.ndarray,
    thresholds: np.ndarray,
    scale: np.ndarray,
    ridge: np.ndarray,
    gradient: np.ndarray,
    w: np.ndarray,
    sweep_count: int,
) -> float:
    """Update `w` and `gradient` in place, and return the last sweep's violation relative to the first's.

    `order[starts[g]:starts[g + 1]]` are the entries of group g.
    """
    block_w = np.zeros(len(w))
    block_gradient = np.zeros(len(w))
    target = np.zeros(len(w))
    curvatures = np.zeros(len(thresholds))  # Gershgorin's bound for each group, in the scaled entries
    for group in range(len(thresholds)):
        for entry in order[starts[group] : starts[group + 1]]:
            row_sum = ridge[entry] / scale[entry]
            for other in order[starts[group] : starts[group + 1]]:
                row_sum += abs(hessian[entry, other]) / scale[other]
            curvatures[group] = max(curvatures[group], row_sum / scale[entry])
    initial_violation = violation = 0.0
    for sweep_index in range(sweep_count):
        violation = 0.0
        for group in range(len(thresholds)):
            entries = order[starts[group] : starts[group + 1]]
            curvature = curvatures[group]
            for entry in entries:
                block_w[entry] = w[entry]
                block_gradient[entry] = gradient[entry]
            first_squares = 0.0
            for step_index in range(_MAX_BLOCK_STEPS if curvature > 0 else 0):
                squares = 0.0
                for entry in entries:
                    slope = block_gradient[entry] + ridge[entry] * block_w[entry]
                    target[entry] = curvature * scale[entry] * block_w[entry] - slope / scale[entry]
                    squares += float(target[entry]) ** 2
                shrinkage = max(1 - thresholds[group] / np.sqrt(squares), 0.0) if squares > 0 else 0.0
                squares = 0.0
                for entry in entries:
                    change = shrinkage * target[entry] / (curvature * scale[entry]) - block_w[entry]
                    block_w[entry] = block_w[entry] + change if shrinkage > 0 else 0.0
                    squares += (curvature * scale[entry] * change) ** 2
                    if change != 0:
                        for other in entries:
                            block_gradient[other] += change * hessian[entry, other]
                first_squares = first_squares if step_index else squares
                if squares <= 0.01 * first_squares:
                    break
            violation = max(violation, np.sqrt(first_squares))
            for entry in entries:
                change = block_w[entry] - w[entry]
                if change != 0:
                    w[entry] = block_w[entry]
                    for other in range(len(w)):
                        gradient[other] += change * hessian[entry, other]
        initial_violation = initial_violation if sweep_index else violation
        if violation <= _FORCING_TERM * initial_violation:
            return 0.0
    return violation / initial_violation


class GroupQuadraticModel(QuadraticModel):
    """A `QuadraticModel` for the group lasso, whose faces are curved and so keep no factor."""

    def minimise_entries(
        self, penalty: Penalty, entries: np.ndarray | slice, w: np.ndarray, gradient: np.ndarray
    ) -> np.ndarray:
        """Return an approximate minimiser over `entries`, which must be whole groups of `penalty`."""
        assert isinstance(penalty, GroupLasso)
        if not isinstance(entries, slice):
            output_count = penalty.lasso_scale[0].size
            penalty = penalty.select_features(entries[::output_count] // output_count)
        groups = penalty.group_indices.ravel()
        order = groups.argsort(kind="stable")
        starts = np.searchsorted(groups[order], np.arange(len(penalty.thresholds) + 1))
        scales = penalty.lasso_scale.ravel(), penalty.ridge.ravel()
        w = w.copy()
        gradient = gradient.copy()
        sweep_count = _MIN_SWEEPS + int(_SWEEPS_PER_ENTRY * len(w))
        ratio = _sweep_groups(self.hessian, order, starts, penalty.thresholds, *scales, gradient, w, sweep_count)
        if not ratio:
            return w
        shape = penalty.lasso_scale.shape
        descent = FaceDescent.from_hessian(penalty, w.reshape(shape), gradient.reshape(shape), self.hessian)
        descent.minimise_model(min(_FORCING_TERM / ratio, 0.1))
        return descent.w.ravel()
