"""The proximal Newton method for one model, of which several solvers are configurations.

It starts from an extrapolation of the path. A step selects a working set, minimises a quadratic model of the loss plus
the penalty on it, and backtracks, as in Lee, Sun and Saunders, "Proximal Newton-Type Methods for Minimizing Composite
Functions" (2014). A subclass supplies the `WorkingSetRule` and the minimiser of the model.
"""

import math
from abc import abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from mpilin.options.training import Options
from mpilin.problem.objective import Direction, Point
from mpilin.solvers.extrapolation import PathExtrapolator
from mpilin.solvers.line_search import backtrack_step
from mpilin.solvers.method import ProblemSpec
from mpilin.solvers.solver import Solver, State


class ModelStep(NamedTuple):
    """The step to a minimiser of the quadratic model."""

    direction: Direction
    slope: float  # the predicted change of the objective
    end_w: np.ndarray | None = None  # the minimiser, if adding `direction.w` may miss a bound by rounding error


class ProximalNewtonSolver(Solver):
    """Base class of the proximal Newton solvers, whose subclasses implement `minimise_model`."""

    predicts_gradient: ClassVar[bool] = False  # if so, the subclass applies `prediction` on its working set
    prediction: list[np.ndarray] | None  # the extrapolated w, followed by the loss gradient if `predicts_gradient`

    def __init__(self, options: Options, tol: float | None) -> None:
        super().__init__(options, tol)
        self._extrapolator = PathExtrapolator(degree=1)
        self._strengths: tuple[float, float] | None = None  # l1 and l2 of the last `start`

    @classmethod
    def supports_problem(cls, spec: ProblemSpec) -> bool:
        """Return whether the loss is smooth; an l1 penalty is allowed."""
        return spec.family.is_smooth

    def start(self, point: Point, state: State) -> None:
        """Start at `point`, projected onto the bounds, and predict the solution from the path. Collective."""
        penalty = point.objective.penalty
        if not math.isfinite(point.value):  # a warm start may violate the bounds
            point = point.objective.evaluate_point(penalty.project_feasible(point.w))
        self.point = point
        self.prediction = None
        if self._strengths and self._strengths != (penalty.l1, penalty.l2):  # `point` solves the previous penalty
            arrays = (point.w, point.loss_gradient) if self.predicts_gradient else (point.w,)
            self._extrapolator.record_solution(*self._strengths, *arrays)
            self.prediction = self._extrapolator.predict_solution(penalty.l1, penalty.l2)
        self._strengths = penalty.l1, penalty.l2
        # Unless the loss is quadratic, the model is more accurate if it is built at the extrapolated point.
        if not (self.predicts_gradient or point.objective.family.is_quadratic):
            self.point = self.apply_prediction(point)

    def apply_prediction(self, point: Point, features: np.ndarray | slice = slice(None)) -> Point:
        """Return the better of `point`, which covers `features`, and `prediction`, which is discarded. Collective."""
        if self.prediction is None:
            return point
        w = point.objective.penalty.clip_to_face(point.w, self.prediction[0][features])
        self.prediction = None
        candidate = point.objective.evaluate_point(w, point.unpenalised)
        is_better = candidate.value < point.value and candidate.unpenalised_inverse_hessian is not None
        return candidate if is_better else point

    @abstractmethod
    def minimise_model(self, point: Point) -> ModelStep | None:
        """Return a step that decreases the quadratic model at `point`, or None if there is none. Collective."""

    def take_newton_step(self, point: Point) -> tuple[Point, float] | None:
        """Return the point and step length of one proximal Newton step, or None on failure. Collective."""
        step = self.minimise_model(point)
        return step and backtrack_step(point, step.direction, step.slope, end_w=step.end_w)
