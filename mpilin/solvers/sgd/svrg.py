"""Parallel SVRG (Johnson and Zhang): local stochastic steps on rows shuffled across ranks, then model averaging.

The duality gap needs the full gradient after each round, so the next round reuses it for variance reduction, and the
learning rate need not decay. Averaging slows progress in directions that no single worker can converge in, which
momentum between rounds compensates for. If the objective increases, the momentum is reset first, and then the learning
rate is halved. The hinge loss is smoothed, and its duals are updated every few rounds as in `multipliers`.
"""

import math
from dataclasses import replace

import numpy as np

from mpilin.linalg import vectors
from mpilin.linalg.matrix import Layout, Matrix
from mpilin.problem.duality import DualPoint
from mpilin.problem.objective import Direction, Point
from mpilin.problem.unpenalised import UnpenalisedParameters
from mpilin.solvers.dual.multipliers import to_smoothed_point
from mpilin.solvers.line_search import RELATIVE_NOISE, evaluate_trial
from mpilin.solvers.method import MemoryEstimate, ProblemSpec
from mpilin.solvers.momentum import Momentum
from mpilin.solvers.sgd.workers import SgdWorkers
from mpilin.solvers.solver import Solver, State

_MIN_WINDOW_ROUNDS = 8  # minimum window of the plateau test
_MIN_RELATIVE_DECREASE = 5e-4  # the schedule ends if the last third of the rounds achieved a smaller relative decrease
_TARGET_RELATIVE_GAP = 1e-4  # the schedule also ends at this relative gap
_MAX_ROUNDS = 2000
_MIN_LEARNING_RATE = 1e-12
_ONE_SHOT_EPOCHS = 40  # default for --average-every 0, where ranks cannot share a stopping test
_SMOOTHING_WIDTH = 0.5
_ROUNDS_PER_DUAL_UPDATE = 6
_MAX_AVERAGES_PER_EPOCH = 1000


class Sgd(Solver):
    """The `sgd` solver: SVRG rounds from an anchor point at which the full gradient is known."""

    specific_options = ("epochs", "average_every")
    splits = ("rows",)
    base_memory = MemoryEstimate(32, 21)
    default_tol = unpenalised_tol = None

    _workers: SgdWorkers | None = None
    _local_solver: "Sgd | None" = None  # solver for the local rows under one-shot averaging (--average-every 0)
    _dual: DualPoint | None = None

    @classmethod
    def supports_problem(cls, spec: ProblemSpec) -> bool:
        """Return True: SGD accepts every loss, with l1, l2 or no penalty."""
        return True

    @classmethod
    def choose_layout(cls, spec: ProblemSpec, split: str) -> Layout:
        """Return a layout that drops empty columns and shuffles rows across ranks."""
        return Layout(split, is_compact=True, is_shuffled=True)

    @property
    def duals(self) -> np.ndarray:
        """The weighted loss derivatives at the anchor, from which the dual bound is computed."""
        return self._anchor.derivatives.loss_derivative

    def start(self, point: Point, state: State) -> None:
        """Set the anchor to `point`, and restore the schedule if `state` has one. Collective."""
        self.point = point
        self._is_smooth = point.objective.family.is_smooth
        self._elapsed_epochs = float(state.get("epochs", 0))
        self._learning_rate = float(state.get("rate", 1))
        # The best objective value after each round.
        self._best_values = [float(value) for value in state.get("values", [point.value])]
        self._local_solver = self._dual = None
        if self.options.average_every == 0 and point.objective.matrix.comm.size > 1:
            self._local_solver = self._start_local_solver(point, state)
            return
        duals = self.duals if self._workers else np.zeros(point.margins.shape)
        self._reset_anchor(point if self._is_smooth else to_smoothed_point(point, duals, _SMOOTHING_WIDTH))
        self._workers = self._workers or SgdWorkers(self._anchor, self.options.seed)
        self._round_count = self._next_calibration_round = 0
        self._check_convergence()

    def _reset_anchor(self, anchor: Point) -> None:
        self._anchor = anchor
        # The extrapolation from the last average to the anchor.
        self._momentum_step: Direction | None = None
        self._momentum = Momentum()

    def step(self) -> bool:
        """Run one round and adapt the learning rate; return False if that rate has become too small. Collective."""
        if self._local_solver:
            return self._step_local_solver(self._local_solver)
        assert self._workers is not None
        if self._round_count >= self._next_calibration_round:
            self._workers.compute_step_sizes(self._anchor)
            self._next_calibration_round = 3 * self._round_count + 2
        averaging_times = self._compute_averaging_times()
        learning_rate = self._learning_rate
        change, unpenalised_change = self._workers.run_round(self._anchor, learning_rate, averaging_times)
        margins = self.objective.unpenalised.add_to_margins(self.objective.matrix.matvec(change), unpenalised_change)
        self._advance_anchor(Direction(change, margins, unpenalised_change))
        self._round_count += 1
        if not self._is_smooth and self._round_count % _ROUNDS_PER_DUAL_UPDATE == 0:
            self._anchor = to_smoothed_point(self._to_original_objective(self._anchor), self.duals, _SMOOTHING_WIDTH)
        self._elapsed_epochs += averaging_times[-1]
        if self._learning_rate >= learning_rate:
            self._best_values.append(self.point.value)
        self.diagnostics = {"epochs": self._elapsed_epochs, "rate": learning_rate}
        self._check_convergence()
        return self._learning_rate > _MIN_LEARNING_RATE or self.is_finished

    def _compute_averaging_times(self) -> list[float]:
        """Return the times at which workers average, in epochs from the start of the round.

        A round lasts at least one epoch, unless `--epochs` ends it earlier.
        """
        interval = self.options.average_every or 1.0
        max_epochs = self.options.epochs or math.inf
        if interval >= 1:
            return [min(interval, max_epochs - self._elapsed_epochs)]
        interval_count = min(round(1 / interval), _MAX_AVERAGES_PER_EPOCH)
        return [(index + 1) / interval_count for index in range(interval_count)]

    def _advance_anchor(self, change: Direction) -> None:
        """Move the anchor to the workers' average plus Nesterov momentum, if that decreases the objective."""
        anchor = self._anchor
        max_value = self._anchor.value * (1 + RELATIVE_NOISE)
        momentum_step = anchor.make_zero_direction()
        if momentum := self._momentum.factor:
            momentum_step.add_scaled(momentum, change)
            if self._momentum_step:
                momentum_step.add_scaled(momentum, self._momentum_step)
        # Evaluate the average separately under l1, because momentum would destroy its exact zeros.
        sparse_point = self._evaluate_step(change) if self.objective.penalty.l1 else None
        if sparse_point:
            self._update_best_point(sparse_point)
        next_point = sparse_point if sparse_point and not momentum else self._evaluate_step(change, momentum_step)
        if next_point.value <= max_value or (
            sparse_point and sparse_point is self.point and math.isfinite(next_point.value)
        ):
            self._anchor = next_point
            self._momentum_step = momentum_step
            self._momentum.record_step(True)
            self._learning_rate = min(1.0, 1.05 * self._learning_rate)
        else:
            average = sparse_point or (self._evaluate_step(change) if momentum else next_point)
            if not average.value <= max_value:
                self._learning_rate /= 2
            self._reset_anchor(average if average.value <= max_value else anchor)
        if not sparse_point:
            self._update_best_point(self._anchor)

    def _evaluate_step(self, change: Direction, momentum_step: Direction | None = None) -> Point:
        anchor = self._anchor
        if momentum_step:
            margins = vectors.add_scaled(change.margins, 1, momentum_step.margins)
            change = Direction(change.w + momentum_step.w, margins, change.unpenalised + momentum_step.unpenalised)
        trial = evaluate_trial(anchor, change, 1.0)
        if trial.value <= 2 * anchor.value:
            return trial.to_point(anchor)
        return replace(anchor, loss_value=math.inf)  # rejected without optimising the unpenalised parameters

    def _to_original_objective(self, point: Point) -> Point:
        """Return `point` evaluated under the original loss instead of the smoothed loss."""
        if self._is_smooth:
            return point
        objective = self.objective
        margin_shift = point.objective.offset if objective.offset is None else point.objective.offset - objective.offset
        return objective.profile_point(point.w, point.margins - margin_shift, point.unpenalised)

    def _update_best_point(self, point: Point) -> None:
        point = self._to_original_objective(point)
        if point.value < self.point.value * (1 - RELATIVE_NOISE):
            self.point = point

    def _check_convergence(self) -> None:
        """Update `is_finished` and the dual point, using the anchor, whose gradient the next round also needs."""
        self._dual, values = DualPoint.from_point(self._anchor), self._best_values
        if self.options.epochs or self.tol:
            self.is_finished = self._elapsed_epochs >= (self.options.epochs or math.inf)
            return
        window_rounds = max(_MIN_WINDOW_ROUNDS * (1 if self._is_smooth else 3), len(values) // 3)
        has_plateaued = (
            len(values) > window_rounds
            and values[-1 - window_rounds] - values[-1] <= _MIN_RELATIVE_DECREASE * values[-1]
        )
        has_converged = self.compute_gap() <= _TARGET_RELATIVE_GAP * self.point.value
        self.is_finished = has_plateaued or has_converged or self._round_count >= _MAX_ROUNDS

    def compute_dual(self) -> DualPoint | None:
        """Return the dual point of the anchor or, under one-shot averaging, of the final average."""
        return self._dual

    def get_state(self) -> State:
        """Return the schedule's progress and, under one-shot averaging, the average model. Collective."""
        state = {
            "epochs": np.array(self._elapsed_epochs),
            "rate": np.array(self._learning_rate),
            "values": np.array(self._best_values),
        }
        if self._local_solver:
            w, state["average_free"] = self._average_local_models(self._local_solver)
            state["average"] = self.objective.matrix.gather_global_vector(w)
        return state

    def _start_local_solver(self, point: Point, state: State) -> "Sgd":
        """Return a solver for one-shot averaging, which fits the local rows with their fraction of the penalty."""
        objective = point.objective
        matrix = objective.matrix
        penalty = objective.penalty
        unpenalised = objective.unpenalised
        if "average" in state:
            point = objective.evaluate_point(
                np.ascontiguousarray(state["average"][matrix.feature_ids]), state["average_free"]
            )
        local_weight = float(objective.loss.weight.sum())
        self._weight_fraction = weight_fraction = local_weight / matrix.row_comm.allreduce_sum(local_weight)
        local_matrix = Matrix.from_local_block(matrix.get_row_major_block())
        local_objective = replace(
            objective,
            matrix=local_matrix,
            penalty=penalty.with_strengths(weight_fraction * penalty.l1, weight_fraction * penalty.l2),
            unpenalised=UnpenalisedParameters(
                local_matrix.comm, objective.loss, unpenalised.design, unpenalised.has_intercept
            ),
        )
        solver = Sgd(replace(self.options, average_every=None, epochs=None), None)
        solver.point = point
        if weight_fraction:
            solver.start(local_objective.profile_point(point.w, point.margins, point.unpenalised), {})
        return solver

    def _average_local_models(self, local_solver: "Sgd") -> list[np.ndarray]:
        return self.objective.matrix.row_comm.allreduce_sums(
            self._weight_fraction * local_solver.point.w, self._weight_fraction * local_solver.point.unpenalised
        )

    def _step_local_solver(self, local_solver: "Sgd") -> bool:
        if self._weight_fraction:
            local_solver.step()
        self._elapsed_epochs += 1
        self.diagnostics = {"epochs": self._elapsed_epochs}
        self.is_finished = self._elapsed_epochs >= min(
            self.options.epochs or _ONE_SHOT_EPOCHS, self.options.max_iter or math.inf
        )
        if self.is_finished:
            self.point = point = self.objective.evaluate_point(*self._average_local_models(local_solver))
            if not self._is_smooth:
                point = to_smoothed_point(
                    point,
                    local_solver.duals if self._weight_fraction else point.derivatives.loss_derivative,
                    _SMOOTHING_WIDTH,
                )
            self._dual = DualPoint.from_point(point)
        return True
