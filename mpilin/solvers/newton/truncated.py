"""Truncated Newton: solve H s = -g approximately by conjugate gradients, then run a line search along s.

As in Galli and Lin, "A Study on Truncated Newton Methods for Linear Classification" (2021).
"""

import math

from mpilin.linalg.matrix import Layout
from mpilin.options.training import Options
from mpilin.problem.objective import Point
from mpilin.solvers.line_search import search_wolfe_step
from mpilin.solvers.method import MAX_CHOLESKY_FEATURES, MemoryEstimate, ProblemSpec
from mpilin.solvers.newton.conjugate_gradients import CgResult, minimise_by_cg
from mpilin.solvers.newton.preconditioner import Preconditioner, estimate_factor_bytes
from mpilin.solvers.solver import Solver, State

MIN_FORCING_TERM = 1e-3
_GAP_ESTIMATE_THRESHOLD = 0.1  # relative decrease per step below which the quadratic model predicts the gap
# Relative to the objective. Without a penalty, a smaller residual would cause unbounded steps along collinear columns.
_RELATIVE_NOISE_FLOOR = 1e-20


def compute_forcing_term(relative_decrease: float) -> float:
    """Return the conjugate-gradient tolerance, which tightens as the last step's `relative_decrease` shrinks.

    The quadratic model is more accurate near the optimum, so it is worth solving more exactly there.
    """
    return min(0.5, max(MIN_FORCING_TERM, 2 * math.sqrt(relative_decrease)))


def is_factor_unavailable(options: Options, is_dense: bool, feature_count: int) -> bool:
    """Return whether X is sparse and too wide for a Cholesky factor, and no option requires Newton's method."""
    return (
        options.preconditioner == "auto"
        and options.stop == "gap"
        and not is_dense
        and feature_count > MAX_CHOLESKY_FEATURES
    )


def is_wide_and_sparse(spec: ProblemSpec) -> bool:
    """Return whether `spec` is a wide sparse problem, on which other methods are faster than truncated Newton."""
    # An exponential loss has very uneven curvature, so Newton's method is many times faster.
    if spec.family.link == "log" and not spec.has_l1:
        return False
    return is_factor_unavailable(spec.options, spec.statistics.is_dense, spec.statistics.feature_count)


def compute_noise_floor(point: Point) -> float:
    """Return the squared residual norm at which conjugate gradients must stop: 0 if there is a penalty."""
    return 0.0 if point.objective.penalty else _RELATIVE_NOISE_FLOOR * point.value


class Newton(Solver):
    """The `newton` solver: truncated Newton steps with a strong Wolfe line search."""

    specific_options = ("preconditioner",)
    unpenalised_tol = 1e-12

    @classmethod
    def is_fastest(cls, spec: ProblemSpec) -> bool:
        """Return True unless `spec` is wide and sparse."""
        return not is_wide_and_sparse(spec)

    @classmethod
    def estimate_memory(cls, spec: ProblemSpec, layout: Layout) -> MemoryEstimate:
        """Return `base_memory` plus the preconditioner's Cholesky factors, if they fit their budget."""
        return cls.base_memory._replace(other_bytes=estimate_factor_bytes(spec))

    def start(self, point: Point, state: State) -> None:
        """Create the preconditioner, and reset the forcing term. Collective."""
        self.point = point
        self._preconditioner = Preconditioner(self.objective, self.options.preconditioner, self.options.seed)
        self._last_pass_count = 0
        self._relative_decrease = 1.0  # the last step's decrease, as a fraction of the objective
        self._set_point(point)

    def _set_point(self, point: Point) -> None:
        if point is not self.point:
            self._relative_decrease = abs(1 - point.value / self.point.value) if self.point.value else 0.0
        self.point = point
        if self.options.preconditioner != "none":
            point.compute_column_moments()  # computes the gradient in the same pass

    def _solve_newton_system(self, radius: float = math.inf) -> CgResult:
        point = self.point
        objective = self.objective
        forcing = MIN_FORCING_TERM if objective.family.is_quadratic else compute_forcing_term(self._relative_decrease)
        gap_weights = None
        if (
            self.tol
            and objective.penalty.l2
            and self._relative_decrease < _GAP_ESTIMATE_THRESHOLD
            and self.options.stop == "gap"
        ):
            # Scaled so that a weighted squared residual of 1 corresponds to half the allowed gap.
            gap_weights = 1 / (self.tol * point.value * objective.penalty.ridge)
        use_float32 = point.w.ndim > 1 and bool(objective.penalty)
        inverse = self._preconditioner.update_inverse(point, self._last_pass_count)
        noise_floor = compute_noise_floor(point)
        cg_result = minimise_by_cg(
            point,
            point.gradient,
            inverse,
            forcing,
            radius=radius,
            gap_weights=gap_weights,
            noise_floor=noise_floor,
            use_float32=use_float32,
        )
        self._last_pass_count = self.diagnostics["cg"] = cg_result.pass_count
        return cg_result._replace(direction=point.make_direction(cg_result.direction.w)) if use_float32 else cg_result

    def step(self) -> bool:
        """Take one Newton step; return False if the line search fails. Collective."""
        accepted_step = search_wolfe_step(self.point, self._solve_newton_system().direction, curvature_tolerance=0.1)
        if accepted_step:
            self._set_point(accepted_step[0])
        return accepted_step is not None
