"""Preconditioned conjugate gradients on the quadratic model Q(s) = g's + s'Hs / 2.

Iteration j is the last if j (Q_j - Q_j-1) / Q_j is small (Nash and Sofer), or if the step reaches the trust-region
boundary (Steihaug).
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from mpilin.linalg import vectors
from mpilin.parallel.communicator import Communicator
from mpilin.problem.objective import Direction

InverseOperator = Callable[[np.ndarray], np.ndarray]

_MAX_PASSES = 1000  # the next Newton step continues from the truncated solution
_MIN_RESIDUAL_RATIO = np.finfo(float).eps ** 1.5  # squared preconditioned residual norm, relative to its initial value


class HessianOperator(Protocol):
    """The subset of the `Point` interface that conjugate gradients need."""

    @property
    def vector_comm(self) -> Communicator:
        """The communicator over which inner products are summed."""

    def make_zero_direction(self) -> Direction:
        """Return a new zero `Direction`, in which to accumulate the step."""

    def hessian_matvec(self, w: np.ndarray, use_float32: bool = False) -> tuple[np.ndarray, Direction]:
        """Return the Hessian times `w`, and `w` as a `Direction`. Collective."""


class CgResult(NamedTuple):
    """The step found by conjugate gradients, its model decrease and norm, and the number of Hessian products."""

    direction: Direction
    decrease: float  # -Q(s)
    step_norm: float  # in the preconditioner's norm
    pass_count: int


def minimise_by_cg(
    operator: HessianOperator,
    gradient: np.ndarray,
    inverse: InverseOperator,
    forcing: float,
    *,
    radius: float = math.inf,
    gap_weights: np.ndarray | None = None,
    noise_floor: float = 0.0,
    use_float32: bool = False,
) -> CgResult:
    """Approximately minimise the quadratic model with `gradient`, preconditioned by `inverse`. Collective.

    `forcing` is the threshold of the Nash-Sofer rule, and `radius` bounds the step in the preconditioner's norm. The
    iteration also stops once the residual r has `sum(gap_weights * r**2) <= 1` or `r @ inverse(r) <= noise_floor`.
    """
    comm = operator.vector_comm
    step = operator.make_zero_direction()
    residual = -gradient
    p = inverse(residual)
    rho = initial_rho = comm.allreduce_sum(vectors.dot(residual, p))
    decrease = 0.0
    s_dot_s = 0.0
    s_dot_p = 0.0
    p_dot_p = rho
    for pass_count in range(1, _MAX_PASSES + 1):
        product, direction = operator.hessian_matvec(p, use_float32)
        curvature = comm.allreduce_sum(vectors.dot(p, product))
        if not (rho > noise_floor and curvature > 0):
            break
        alpha = rho / curvature
        hits_boundary = s_dot_s + alpha * (2 * s_dot_p + alpha * p_dot_p) >= radius**2
        if hits_boundary:
            radius_slack = radius**2 - s_dot_s
            alpha = radius_slack / (s_dot_p + math.sqrt(s_dot_p**2 + p_dot_p * radius_slack))
        step.add_scaled(alpha, direction)
        step_decrease = alpha * (rho - alpha * curvature / 2)
        decrease += step_decrease
        s_dot_s += alpha * (2 * s_dot_p + alpha * p_dot_p)
        if hits_boundary or pass_count * step_decrease <= forcing * decrease:
            break
        vectors.add_scaled_inplace(residual, -alpha, product)
        preconditioned_residual = inverse(residual)
        gap = math.inf if gap_weights is None else vectors.sum_weighted_squares(gap_weights, residual)
        new_rho, gap = comm.allreduce_sums(vectors.dot(residual, preconditioned_residual), gap)
        if gap <= 1 or new_rho <= initial_rho * _MIN_RESIDUAL_RATIO:
            break
        beta = new_rho / rho
        rho = new_rho
        s_dot_p = beta * (s_dot_p + alpha * p_dot_p)
        p_dot_p = rho + beta * beta * p_dot_p
        vectors.add_scaled_inplace(p, 1, preconditioned_residual, beta)
    return CgResult(step, decrease, math.sqrt(s_dot_s), pass_count)
