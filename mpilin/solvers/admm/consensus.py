"""Consensus ADMM: each rank minimises its local loss plus a proximal term, and one allreduce averages the results.

Boyd, Parikh, Chu, Peleato and Eckstein, "Distributed Optimization and Statistical Learning via the Alternating
Direction Method of Multipliers" (2011), sections 7 and 8. With u the scaled dual variable, a rank stores s = z + u:

    w = argmin of local loss + |w - (2 z - s)|^2 / 2        s += relaxation * (w - z)        z = prox(mean of s)

The norm and the mean weight each parameter by rho times its consensus weight, which is its curvature on that rank. The
method is therefore invariant to column scaling, and a rank has negligible weight on a column in which it has no
entries. Anderson acceleration combines recent values of s without additional messages.
"""

import math
from dataclasses import replace

import numpy as np

from mpilin.linalg.matrix import Layout
from mpilin.problem.duality import BestDualTracker, DualPoint
from mpilin.problem.objective import Point
from mpilin.solvers.admm.anderson import AndersonAccelerator
from mpilin.solvers.admm.local_problem import LocalProblem
from mpilin.solvers.dual.multipliers import AugmentedLagrangian, to_smoothed_point
from mpilin.solvers.local import compute_damped_curvature
from mpilin.solvers.method import MemoryEstimate, ProblemSpec
from mpilin.solvers.solver import DistributedState, Solver, State, slice_local_rows

_RELAXATION = 1.6
_INITIAL_RHO = 0.1
_MIN_RHO = 1e-12
_MAX_RHO = 1e6
_MIN_CONSENSUS_WEIGHT = 1e-6  # lower bound on a rank's weight for a parameter, relative to the global curvature
_ANDERSON_HISTORY_SIZE = 10  # rounds
_TUNING_ROUNDS = 5  # rounds before the first update of rho; each later update waits one round longer
_MAX_RESIDUAL_RATIO = 2.0  # rho changes if the primal and dual residuals differ by a larger factor
_MAX_ROUNDS_PER_CHECK = 5  # between two updates of the dual bound
_PLATEAU_CHECKS = 4


class Admm(Solver):
    """The `admm` solver: over-relaxed consensus ADMM over a row split, with adaptive rho."""

    specific_options = ("local_solver", "rho")
    splits = ("rows",)
    base_memory = MemoryEstimate(35, 41, copies_of_x=2)
    default_tol = unpenalised_tol = 1e-3

    _local_problem: LocalProblem
    _is_warm_start = False  # whether an earlier `start` has created `_local_problem` and `_rho`

    @classmethod
    def supports_problem(cls, spec: ProblemSpec) -> bool:
        """Return True: ADMM accepts every loss, with l1, l2 or no penalty."""
        return True

    @classmethod
    def choose_layout(cls, spec: ProblemSpec, split: str) -> Layout:
        """Return a layout that drops empty columns and replicates feature vectors."""
        return Layout(split, is_compact=True)

    def start(self, point: Point, state: State) -> None:
        """Initialise the consensus weights, z and s from `point`, reusing any earlier rho. Collective."""
        objective = point.objective
        self.point = point = objective.profile_point(point.w, point.margins, point.unpenalised, point.derivatives)
        matrix = objective.matrix
        penalty = objective.penalty
        if self._is_warm_start:
            loss_derivative = self._local_problem.loss_derivative
        else:
            self._local_problem = LocalProblem(point, self.options)
            loss_derivative = point.derivatives.loss_derivative
            self._is_warm_start = True
            self._rho = self.options.rho or float(state.get("rho", _INITIAL_RHO))
        if "slopes" in state:
            loss_derivative = slice_local_rows(objective, state["slopes"])
        local_problem = self._local_problem
        unpenalised = np.zeros(objective.unpenalised.size)

        local_diagonal = local_problem.compute_hessian_diagonal(compute_damped_curvature(point))
        local_gradient = local_problem.compute_gradient(replace(point.derivatives, loss_derivative=loss_derivative))
        global_diagonal, global_gradient = matrix.row_comm.allreduce_sums(local_diagonal, local_gradient)
        min_weights = np.where(
            global_diagonal > 0,
            _MIN_CONSENSUS_WEIGHT * global_diagonal,
            _MIN_CONSENSUS_WEIGHT * (np.append(penalty.ridge, unpenalised) + 1),
        )
        self._consensus_weights = local_diagonal + min_weights
        self._total_consensus_weights = global_diagonal + matrix.row_comm.size * min_weights

        # Initialise the dual variables from the local gradients, shifted so that their sum balances the penalty.
        local_problem.set_point(point, loss_derivative)
        self._z = z = matrix.comm.broadcast_if_heterogeneous(local_problem.parameters)
        w_gradient = global_gradient[: point.w.size].reshape(point.w.shape)
        penalty_subgradient = np.append(-penalty.project_subdifferential(point.w, w_gradient), unpenalised)
        self._s = (
            z
            + (
                (global_gradient + penalty_subgradient) / self._total_consensus_weights
                - local_gradient / self._consensus_weights
            )
            / self._rho
        )
        self._mean_s = z + penalty_subgradient / self._total_consensus_weights / self._rho
        self._anderson = AndersonAccelerator(_ANDERSON_HISTORY_SIZE)
        self._squared_residual = self._last_check_residual = math.inf
        self._log_residual_ratios: list[float] = []
        self._checked_values: list[float] = []
        self._dual_refiner: AugmentedLagrangian | None = None
        self._round_count = self._last_check_round = self._rho_update_count = 0
        self._best_dual = BestDualTracker()
        self._best_dual.update(DualPoint.from_point(point), point)

    def _prox(self, mean_s: np.ndarray) -> np.ndarray:
        shape = self.point.w.shape
        size = self.point.w.size
        weights = self._rho * self._total_consensus_weights[:size].reshape(shape)
        w = self.objective.penalty.prox(mean_s[:size].reshape(shape), np.zeros(shape), weights)
        return self.objective.matrix.comm.broadcast_if_heterogeneous(np.append(w, mean_s[size:]))

    def step(self) -> bool:
        """Run one round of local solves and averaging; return False if the residual is not finite. Collective."""
        local_problem = self._local_problem
        z = self._z
        anderson = self._anderson
        local_problem.solve(2 * z - self._s, self._rho * self._consensus_weights)
        deviation = local_problem.parameters - z
        residual = np.sqrt(self._consensus_weights) * deviation
        deviation_sum, inner_products = self.objective.matrix.row_comm.allreduce_sums(
            self._consensus_weights * deviation, anderson.compute_inner_products(residual)
        )
        if not np.isfinite(inner_products).all():
            return False
        s = self._s + _RELAXATION * deviation
        mean_s = self._mean_s + _RELAXATION * deviation_sum / self._total_consensus_weights

        z_change = self._prox(mean_s) - z
        dual_squares, cross_term = self.point.vector_comm.allreduce_sums(
            z_change @ (self._total_consensus_weights * z_change), deviation_sum @ z_change
        )
        primal_squares = max(inner_products[-1] - 2 * cross_term + dual_squares, 0.0)
        self.diagnostics = {
            "primal_residual": math.sqrt(primal_squares),
            "dual_residual": self._rho * math.sqrt(dual_squares),
        }
        self.diagnostics["rho"] = self._rho
        # the last extrapolation increased the residual
        if inner_products[-1] > self._squared_residual and len(anderson) > 1:
            self._s, self._mean_s = anderson.latest_iterate
            anderson.clear_history()
        else:
            self._s, self._mean_s = anderson.extrapolate_iterate(residual, inner_products, s, mean_s)
            self._squared_residual = inner_products[-1]
        self._z = self._prox(self._mean_s)
        self._update_rho(primal_squares, dual_squares)
        self._round_count += 1
        self._evaluate_consensus()
        return True

    def _update_rho(self, primal_squares: float, dual_squares: float) -> None:
        """Balance the residuals: increase rho if the primal residual dominates, decrease it if the dual does."""
        if self.options.rho or not (primal_squares > 0 or dual_squares > 0):
            return
        self._log_residual_ratios.append(
            math.log(max(primal_squares, 1e-4 * dual_squares) / max(dual_squares, 1e-4 * primal_squares)) / 2
        )
        if len(self._log_residual_ratios) < _TUNING_ROUNDS + self._rho_update_count:
            return
        factor = math.exp(np.mean(self._log_residual_ratios))
        self._log_residual_ratios = []
        if not 1 / _MAX_RESIDUAL_RATIO < factor < _MAX_RESIDUAL_RATIO:
            factor = float(np.clip(factor, max(0.1, _MIN_RHO / self._rho), min(10, _MAX_RHO / self._rho)))
            self._rho *= factor
            self._s, self._mean_s = (self._z + (vector - self._z) / factor for vector in (self._s, self._mean_s))
            self._anderson.clear_history()
            self._rho_update_count += 1

    def _evaluate_consensus(self) -> None:
        """Evaluate the objective at z, and update `point` and, if a check is due, the dual bound.

        The objective costs one scalar allreduce. The bound costs more, so it is computed only periodically or when the
        residual predicts convergence.
        """
        objective = self.objective
        w, unpenalised = self._local_problem.unpack_parameters(self._z)
        relative_gap = 1 - self._best_dual.lower_bound / max(self.point.value, np.finfo(float).tiny)
        is_check_due = (
            self._round_count - self._last_check_round >= _MAX_ROUNDS_PER_CHECK
            or self._round_count == self.options.max_iter
            or self._squared_residual * relative_gap <= (self.tol or 0) * self._last_check_residual
        )
        unpenalised = objective.matrix.comm.broadcast_if_heterogeneous(unpenalised)
        point = (
            objective.evaluate_point(w, unpenalised)
            if is_check_due or not objective.penalty
            else objective.evaluate_unprofiled(w, unpenalised)
        )
        if point.value <= self.point.value:
            self.point = point
        if is_check_due and objective.penalty:
            self._last_check_round, self._last_check_residual = self._round_count, self._squared_residual
            self._checked_values.append(self.point.value)
            recent_values = self._checked_values[-_PLATEAU_CHECKS:]
            has_plateaued = (
                len(recent_values) == _PLATEAU_CHECKS
                and recent_values[0] - recent_values[-1] <= (self.tol or 0) * recent_values[-1]
            )
            is_nonsmooth = not objective.family.is_smooth
            self._best_dual.update(
                self._refine_dual() if has_plateaued and is_nonsmooth else self._compute_local_dual(), self.point
            )

    def _compute_local_dual(self) -> DualPoint | None:
        """Return a dual point from the local solutions, which gives a much tighter bound than one from z."""
        objective = self.objective
        local_problem = self._local_problem
        # Cutpoints must be consistent with the centred margins.
        unpenalised = local_problem.pack_parameters(self.point)[self.point.w.size :]
        point = objective.profile_point(
            self.point.w, local_problem.margins, objective.matrix.comm.broadcast_if_heterogeneous(unpenalised)
        )
        return DualPoint.from_point(
            point
            if objective.family.is_smooth
            else to_smoothed_point(point, local_problem.loss_derivative, smoothing_width=1.0)
        )

    def _refine_dual(self) -> DualPoint | None:
        """Return a dual point improved by one augmented Lagrangian step, which is used only for the bound.

        For the hinge loss, the ADMM duals converge long after the objective does.
        """
        if self._dual_refiner is None:
            self._dual_refiner = AugmentedLagrangian(self.options, self.tol)
            self._dual_refiner.start(self.point, {})
            self._dual_refiner.duals = self._local_problem.loss_derivative
        self._dual_refiner.step()
        return self._dual_refiner.compute_dual()

    def compute_dual(self) -> DualPoint | None:
        """Return the dual point with the highest lower bound so far."""
        return self._best_dual.dual

    def get_state(self) -> State:
        """Return rho and the loss derivatives of the local solution."""
        return {"rho": np.array(self._rho), "slopes": DistributedState(self._local_problem.loss_derivative)}
