"""The method of multipliers (augmented Lagrangian) for the hinge loss, with a smooth inner solver.

Given dual variables s, hinge(z) is replaced by its Moreau envelope at z + width * s. The envelope is smooth, and its
derivatives at the optimum are the next s. Unlike dual coordinate descent, the method is insensitive to badly scaled or
correlated columns. On wide sparse data the inner solver is L-BFGS, which reads only the rows near the smoothed region;
otherwise it is Newton's method.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mpilin.linalg import vectors
from mpilin.linalg.matrix import Layout
from mpilin.problem.duality import BestDualTracker, DualPoint
from mpilin.problem.loss import Loss, MarginLoss
from mpilin.problem.objective import Point
from mpilin.problem.unpenalised import UnpenalisedParameters
from mpilin.solvers.gradient.lbfgs import Lbfgs
from mpilin.solvers.gradient.restriction import MAX_COPY_FRACTION
from mpilin.solvers.method import MemoryEstimate, ProblemSpec
from mpilin.solvers.newton.truncated import Newton, is_factor_unavailable, is_wide_and_sparse
from mpilin.solvers.solver import DistributedState, Solver, State, slice_local_rows

_MIN_SMOOTHING_WIDTH = 1e-4  # in margin units; a smaller width needs fewer rounds, but each is harder to solve
_MAX_INNER_STEPS = 30
_COARSE_WIDTH_DIVISOR = 3


class _SmoothingSchedule(NamedTuple):
    """The schedule by which the smoothing width decreases, for one inner solver."""

    solver_class: type[Solver]
    initial_width: float
    coarse_width: float  # above this width the envelope approximates the hinge so poorly that one step suffices
    inner_gap_fraction: float  # inner tolerance of a round, as a fraction of the hinge problem's gap
    width_divisor: float  # applied after each round


_NEWTON_SCHEDULE = _SmoothingSchedule(
    Newton, initial_width=1.0, coarse_width=math.inf, inner_gap_fraction=0.03, width_divisor=2
)
# With width 2, every row is in the middle of the quadratic region at w = 0, which gives L-BFGS a curvature for
# scaling. L-BFGS is more sensitive to a small width than Newton's method.
_LBFGS_SCHEDULE = _SmoothingSchedule(
    Lbfgs, initial_width=2.0, coarse_width=0.2, inner_gap_fraction=0.1, width_divisor=1.5
)


def _compute_margin_shift(loss: Loss, duals: np.ndarray, smoothing_width: float) -> np.ndarray:
    return vectors.divide_or_zero(duals, loss.weight, smoothing_width)


def to_smoothed_point(point: Point, duals: np.ndarray, smoothing_width: float) -> Point:
    """Return the hinge `point` as a point of the Moreau envelope for `duals` and `smoothing_width`. Collective."""
    objective = point.objective
    weight = point.objective.loss.weight
    assert objective.family.nonsmooth_loss is not None
    shift = _compute_margin_shift(objective.loss, duals, smoothing_width)
    loss = MarginLoss(objective.family.nonsmooth_loss.make_moreau_envelope(smoothing_width), objective.loss.y, weight)
    smoothed_objective = replace(
        objective,
        family=replace(objective.family, pointwise_loss=loss.pointwise_loss, nonsmooth_loss=None),
        loss=loss,
        unpenalised=UnpenalisedParameters(
            objective.matrix.row_comm, loss, objective.unpenalised.design, objective.unpenalised.has_intercept
        ),
        offset=objective.add_offset(shift),
    )
    return smoothed_objective.profile_point(point.w, vectors.add_scaled(point.margins, 1, shift), point.unpenalised)


class AugmentedLagrangian(Solver):
    """The `multipliers` solver: a sequence of smoothed hinge problems with decreasing smoothing width."""

    specific_options = ("preconditioner",)
    base_memory = MemoryEstimate(28, 19)

    @classmethod
    def supports_problem(cls, spec: ProblemSpec) -> bool:
        """Return whether the loss is nonsmooth, that is, the hinge loss."""
        return not spec.family.is_smooth

    @classmethod
    def estimate_memory(cls, spec: ProblemSpec, layout: Layout) -> MemoryEstimate:
        """Return the peak memory with the inner solver: L-BFGS on wide sparse data, otherwise Newton."""
        if not is_wide_and_sparse(spec):
            return cls.base_memory.add(other_bytes=Newton.estimate_memory(spec, layout).other_bytes)
        return MemoryEstimate(cls.base_memory.row_vectors, Lbfgs.base_memory.feature_vectors, 1 + MAX_COPY_FRACTION)

    def start(self, point: Point, state: State) -> None:
        """Create the inner solver, and restore the duals and the smoothing width if `state` has them."""
        self.point = self._latest_point = point
        self.duals = (
            slice_local_rows(point.objective, state["duals"]) if "duals" in state else np.zeros(len(point.margins))
        )
        self._best_dual = BestDualTracker()
        matrix = point.objective.matrix
        use_lbfgs = is_factor_unavailable(self.options, matrix.is_dense, matrix.feature_count)
        self._schedule = schedule = _LBFGS_SCHEDULE if use_lbfgs else _NEWTON_SCHEDULE
        self._inner_solver = schedule.solver_class(self.options, None)
        self._smoothing_width = float(state.get("width", schedule.initial_width))

    def _to_nonsmooth_point(self, smoothed_point: Point, smoothing_width: float) -> Point:
        """Return the hinge objective's point at `smoothed_point.w`.

        This takes a pass over X only if the margins were accumulated from updates.
        """
        if smoothed_point.exact_margins is None:
            return self.objective.evaluate_point(smoothed_point.w, smoothed_point.unpenalised)
        margins = vectors.add_scaled(
            smoothed_point.margins, -1, _compute_margin_shift(self.objective.loss, self.duals, smoothing_width)
        )
        return self.objective.profile_point(smoothed_point.w, margins, smoothed_point.unpenalised)

    def step(self) -> bool:
        """Solve one smoothed problem approximately, update the duals and the width, and return True. Collective."""
        inner_solver = self._inner_solver
        schedule = self._schedule
        smoothing_width = self._smoothing_width
        self.diagnostics = {}
        inner_solver.inner_tolerance = schedule.inner_gap_fraction * (self.point.value - self._best_dual.lower_bound)
        inner_solver.start(to_smoothed_point(self._latest_point, self.duals, smoothing_width), {})
        for _ in range(_MAX_INNER_STEPS):
            has_moved = inner_solver.step()
            is_coarse = smoothing_width > schedule.coarse_width
            self.diagnostics = {
                name: self.diagnostics.get(name, 0) + value for name, value in inner_solver.diagnostics.items()
            }
            if not has_moved or is_coarse or inner_solver.compute_gap() <= inner_solver.inner_tolerance:
                self._smoothing_width = max(
                    smoothing_width / (_COARSE_WIDTH_DIVISOR if is_coarse else schedule.width_divisor),
                    _MIN_SMOOTHING_WIDTH,
                )
                break
        smoothed_point = inner_solver.point
        self._latest_point = self._to_nonsmooth_point(smoothed_point, smoothing_width)
        self.duals = smoothed_point.derivatives.loss_derivative
        self.point = min(self._latest_point, self.point, key=lambda point: point.value)
        self._best_dual.update(DualPoint.from_point(smoothed_point), self.point)
        return True

    def compute_dual(self) -> DualPoint | None:
        """Return the dual point with the highest lower bound so far."""
        return self._best_dual.dual

    def get_state(self) -> State:
        """Return the dual variables of the local rows, and the smoothing width."""
        return {"duals": DistributedState(self.duals), "width": np.array(self._smoothing_width)}
