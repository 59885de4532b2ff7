"""Minimisation of the quadratic model of the loss plus the penalty, by alternating proximal and Newton steps.

Proximal steps identify the face (the region where the penalty is smooth), and Newton steps solve on it, as in Moré and
Toraldo, "On the Solution of Large Quadratic Programming Problems with Bound Constraints" (1991).
"""

import math
from collections.abc import Callable
from copy import copy
from typing import NamedTuple, Self

import numpy as np

from mpilin.linalg import vectors
from mpilin.linalg.cholesky import Cholesky
from mpilin.parallel.communicator import Communicator
from mpilin.problem.face import Face
from mpilin.problem.hessian import compute_exact_hessian
from mpilin.problem.loss import NO_PARAMETERS
from mpilin.problem.objective import Direction, Point
from mpilin.problem.penalty import Penalty
from mpilin.solvers.newton.conjugate_gradients import InverseOperator, minimise_by_cg
from mpilin.solvers.newton.preconditioner import invert_diagonal
from mpilin.solvers.newton.truncated import MIN_FORCING_TERM

_MAX_ROUNDS = 50
# Early rounds use a loose tolerance, because the face may still change.
_EARLY_ROUNDS = 3
_EARLY_FORCING_TERM = 0.05
_MIN_RELATIVE_DECREASE = 1e-12  # decrease of one round, relative to the total so far
_JITTER = 1e-13
_TRUST_RADIUS_FACTOR = 30  # times sqrt(objective); with more features than rows, the model may be unbounded on a face
_CLIPPED_LENGTHS = (0.5, 0.25, 0.1)  # each trial costs one Hessian product
_MAX_PROJECTIONS = 8
_BACKTRACKING_FACTORS = 0.5 ** np.arange(20)
_MAX_PROXIMAL_TRIALS = 20


class _FaceHessianOperator(NamedTuple):
    """The `HessianOperator` on a face; `Direction.margins` stores the product with the loss Hessian."""

    model: "FaceDescent"
    face: Face
    vector_comm: Communicator

    def make_zero_direction(self) -> Direction:
        return Direction(np.zeros(self.face.w.shape), np.zeros(self.face.w.shape), NO_PARAMETERS)

    def hessian_matvec(self, w: np.ndarray, use_float32: bool = False) -> tuple[np.ndarray, Direction]:
        loss_product = self.model.apply_loss_hessian(w)
        product = loss_product + self.model.penalty.ridge * w + self.face.hessian_matvec(w)
        return product, Direction(w, loss_product, NO_PARAMETERS)


class FaceDescent:
    """The proximal Newton subproblem at one point, and its current solution `w`.

    Every method is collective. Every value that controls a branch is identical on all ranks.
    """

    _point: Point  # set unless the Hessian is given
    # Maps the mask of a face to a preconditioner, which replaces the diagonal one.
    build_inverse: Callable[[np.ndarray], InverseOperator] | None = None

    def __init__(
        self, comm: Communicator, penalty: Penalty, w: np.ndarray, loss_gradient: np.ndarray, diagonal: np.ndarray
    ) -> None:
        """Start at `w`, given the Hessian's `diagonal`. `from_point` and `from_hessian` supply the Hessian itself."""
        self._comm = comm
        self.penalty = penalty
        self._diagonal = diagonal
        self._inverse_diagonal = invert_diagonal(diagonal + penalty.ridge)
        self.w = w
        self.loss_gradient = loss_gradient
        self.decrease = 0.0
        self.pass_count = 0
        self._curvature_ratio = 1.0  # curvature along a proximal step, divided by its diagonal approximation
        self._hessian: np.ndarray | None = None

    @classmethod
    def from_point(cls, point: Point, use_explicit_hessian: bool) -> Self:
        """Build the model at `point`.

        `use_explicit_hessian` gives exact Newton steps that need no passes. Each rank's model then has all of w.
        """
        comm = point.vector_comm
        penalty = point.objective.penalty
        diagonal = np.broadcast_to(vectors.align_rows(point.compute_column_moments().curvature, point.w), point.w.shape)
        arrays = [point.w, point.loss_gradient, diagonal]
        if not use_explicit_hessian:
            model = cls(comm, penalty, *arrays)
            model._point = point
            return model
        arrays = [comm.allgatherv(np.ascontiguousarray(array)) for array in arrays]
        model = cls(Communicator(), penalty.allgather_features(comm) if comm.size > 1 else penalty, *arrays)
        model._hessian = hessian = compute_exact_hessian(point, np.arange(len(point.w)))
        is_flat = model._diagonal.ravel() == 0
        hessian[is_flat] = hessian[:, is_flat] = 0
        return model

    @classmethod
    def from_hessian(cls, penalty: Penalty, w: np.ndarray, loss_gradient: np.ndarray, hessian: np.ndarray) -> Self:
        """Build a model that this rank minimises alone."""
        model = cls(Communicator(), penalty, w, loss_gradient, hessian.diagonal().reshape(w.shape))
        model._hessian = hessian
        return model

    def _sync_w(self, w: np.ndarray) -> np.ndarray:
        return self._point.objective.matrix.sync_feature_vector(w) if self._hessian is None else w

    def apply_loss_hessian(self, change: np.ndarray) -> np.ndarray:
        """Return the loss Hessian, without the ridge, times `change`; this takes a pass unless it is explicit."""
        if self._hessian is not None:
            return (self._hessian @ change.ravel()).reshape(change.shape)
        self.pass_count += 1
        return self._point.hessian_matvec(change)[0] - self.penalty.ridge * change

    def _compute_min_subgradient(self) -> np.ndarray:
        """Return the minimum-norm subgradient of the model at `w`."""
        return self.loss_gradient - self.penalty.project_subdifferential(self.w, self.loss_gradient)

    def compute_violation(self) -> float:
        """Return the norm of the minimum-norm subgradient, weighted by the inverse Hessian diagonal."""
        return math.sqrt(
            self._comm.allreduce_sum(
                vectors.sum_weighted_squares(self._inverse_diagonal, self._compute_min_subgradient())
            )
        )

    def _compute_decrease(self, w: np.ndarray, product: np.ndarray) -> float:
        change = w - self.w
        return -self._comm.allreduce_sum(
            np.vdot(self.loss_gradient + product / 2, change) + self.penalty.compute_change(self.w, change)
        )

    def _try_update(self, w: np.ndarray, product: np.ndarray) -> bool:
        """Accept `w` if it decreases the model, and return whether it does.

        `product` is the loss Hessian times `w - self.w`.
        """
        if (decrease := self._compute_decrease(w, product)) > 0:
            self.w, self.loss_gradient, self.decrease = w, self.loss_gradient + product, self.decrease + decrease
        return decrease > 0

    def step_towards(self, w: np.ndarray) -> None:
        """Move to `w`, or to the minimum of the model's upper bound on that segment if `w` overshoots it."""
        change = w - self.w
        product = self.apply_loss_hessian(change)
        slope, curvature = self._comm.allreduce_sums(
            np.vdot(self.loss_gradient, change) + self.penalty.compute_change(self.w, change), np.vdot(change, product)
        )
        if slope < 0:
            step_length = 1.0 if curvature <= -1.5 * slope else -slope / curvature
            self._try_update(self.w + step_length * change, step_length * product)

    def _take_proximal_step(self) -> None:
        for _ in range(_MAX_PROXIMAL_TRIALS):
            w = self._sync_w(self.penalty.prox(self.w, self.loss_gradient, self._curvature_ratio * self._diagonal))
            change = w - self.w
            product = self.apply_loss_hessian(change)
            exact_curvature, diagonal_curvature = self._comm.allreduce_sums(
                np.vdot(change, product), np.vdot(change, self._diagonal * change)
            )
            previous_ratio = self._curvature_ratio
            self._curvature_ratio = max(exact_curvature / diagonal_curvature if diagonal_curvature > 0 else 1.0, 1.0)
            if self._try_update(w, product) or self._curvature_ratio <= previous_ratio:
                return

    def _compute_newton_step(self, face: Face, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the Newton step on `face`, and its product with the loss Hessian."""
        gradient = face.mask * self._compute_min_subgradient()
        operator = _FaceHessianOperator(self, face, self._comm)
        if self.build_inverse:
            direction = minimise_by_cg(operator, gradient, self.build_inverse(face.mask), MIN_FORCING_TERM).direction
            return direction.w, direction.margins
        if self._hessian is None:
            direction = minimise_by_cg(
                operator,
                gradient,
                face.make_preconditioner(self._diagonal + self.penalty.ridge),
                0.0,
                radius=math.inf if self.penalty.l2 else _TRUST_RADIUS_FACTOR * math.sqrt(self._point.value),
                gap_weights=face.mask * self._inverse_diagonal / tolerance**2,
            ).direction
            return direction.w, direction.margins
        face_indices = np.flatnonzero(face.mask)
        step = np.zeros(self.w.shape)
        hessian = self._hessian[np.ix_(face_indices, face_indices)] + np.diag(self.penalty.ridge[face.mask])
        face.add_hessian(hessian)
        step[face.mask] = Cholesky(hessian, _JITTER).solve(-gradient[face.mask])
        return step, self.apply_loss_hessian(step)

    def _find_first_breakpoint(self, face: Face, step: np.ndarray) -> float:
        return -self._comm.allreduce_max(-face.compute_max_step_lengths(step).min(initial=np.inf))

    def _try_projected_steps(self, face: Face, step: np.ndarray, tolerance: float) -> bool:
        """Fix the entries that would leave `face` and re-solve until the model decreases; return whether it did.

        On collinear columns, a clipped step increases the model until the other entries compensate, and fixing one
        entry at a time would take one round per entry.
        """
        trial = copy(self)
        for _ in range(_MAX_PROJECTIONS):
            trial.w = self._sync_w(face.apply_step(step, 1.0))
            product = self.apply_loss_hessian(trial.w - self.w)
            if self._try_update(trial.w, product):
                return True
            if self._find_first_breakpoint(face, step) > 1:
                break
            trial.loss_gradient, trial.pass_count, face = (
                self.loss_gradient + product,
                0,
                self.penalty.make_face(trial.w),
            )
            step = trial._compute_newton_step(face, tolerance)[0]
            self.pass_count += trial.pass_count
        return False

    def take_face_step(self, tolerance: float = 0.0) -> bool:
        """Take a Newton step on the current face, and return whether the face shrank."""
        face = self.penalty.make_face(self.w)
        step, product = self._compute_newton_step(face, tolerance)
        max_step_length = self._find_first_breakpoint(face, step)
        if max_step_length < 1 and self._try_projected_steps(face, step, tolerance):
            return True
        for step_length in (
            *(candidate for candidate in _CLIPPED_LENGTHS if candidate > max_step_length),
            *(min(max_step_length, 1) * _BACKTRACKING_FACTORS),
        ):
            w = self._sync_w(face.apply_step(step, step_length))
            is_clipped = step_length >= max_step_length
            if self._try_update(w, self.apply_loss_hessian(w - self.w) if is_clipped else step_length * product):
                return bool(is_clipped)
        return False

    def minimise_model(self, forcing: float) -> None:
        """Update `w` until the violation is at most `forcing` times its initial value, or progress stops."""
        violation = self.compute_violation()
        has_shrunk = False
        tolerance = forcing * violation
        for round_index in range(_MAX_ROUNDS):
            if violation <= tolerance and not has_shrunk:
                return
            previous_decrease = self.decrease
            needs_proximal_step = not has_shrunk
            if needs_proximal_step:
                self._take_proximal_step()
            has_shrunk = self.take_face_step(
                max(tolerance, _EARLY_FORCING_TERM * violation) if round_index < _EARLY_ROUNDS else tolerance
            )
            violation = self.compute_violation()
            if (
                needs_proximal_step
                and not has_shrunk
                and self.decrease - previous_decrease <= _MIN_RELATIVE_DECREASE * self.decrease
            ):
                return
