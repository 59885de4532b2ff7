"""Minimisation of an explicit quadratic plus an elastic net, from a start that may be far from the minimiser.

`QuadraticModel` changes its face one entry at a time, so coordinate descent first estimates that face.
"""

import numpy as np

from mpilin.jit.compile import kernel
from mpilin.problem.penalty import EntryPenalty
from mpilin.solvers.proximal.quadratic_model import QuadraticModel

_MAX_SWEEPS = 20
_MAX_SOLVES = 50  # `QuadraticModel` limits the face changes per solve, and a nearly singular Hessian needs more
_DAMPING = 1e-14


@kernel
def _run_cyclic_sweeps(
    hessian: np.ndarray,
    loss_gradient: np.ndarray,
    w: np.ndarray,
    penalty: EntryPenalty,
    scale: np.ndarray,
    tolerance: float,
) -> tuple[float, float]:
    """Update `w` and `loss_gradient` in place; return the maximum violations of the first and last sweeps."""
    initial_violation = max_violation = 0.0
    for sweep_index in range(_MAX_SWEEPS):
        max_violation = 0.0
        for k in range(len(w)):
            new_value = penalty.minimize_entry(k, w[k], loss_gradient[k], hessian[k, k])
            change = new_value - w[k]
            w[k] = new_value
            if change != 0:
                max_violation = max(max_violation, abs(change) * (hessian[k, k] + penalty.table[k, 1]) / scale[k])
                for j in range(len(w)):
                    loss_gradient[j] += change * hessian[k, j]
        initial_violation = max_violation if sweep_index == 0 else initial_violation
        if max_violation <= tolerance:
            break
    return initial_violation, max_violation


def minimise_quadratic(
    hessian: np.ndarray,
    loss_gradient: np.ndarray,
    w: np.ndarray,
    penalty: EntryPenalty,
    scale: np.ndarray,
    tolerance: float = 0.0,
    reduction: float = 0.0,
) -> float:
    """Minimise the penalised quadratic in `w`, overwriting `hessian` and `loss_gradient`; return the first violation.

    The violation is the largest optimality residual divided by `scale`. The result is exact unless the sweeps reduce
    it to `tolerance`, or to `reduction` times its initial value.
    """
    initial_violation, max_violation = _run_cyclic_sweeps(hessian, loss_gradient, w, penalty, scale, tolerance)
    if max_violation > max(tolerance, reduction * initial_violation):
        table = np.column_stack([penalty.table, np.tile([-np.inf, np.inf], (len(w), 1))])
        model = QuadraticModel(hessian, _DAMPING)
        for _ in range(_MAX_SOLVES):
            old_w = w.copy()
            w[:] = model.minimise(table, old_w, loss_gradient)
            loss_gradient += model.hessian @ (w - old_w)
            if (np.sign(w) == np.sign(old_w)).all():
                break
    return initial_violation
