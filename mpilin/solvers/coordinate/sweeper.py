"""The outer iteration of the coordinate descent solvers, which combines the sweeps of all ranks.

Each rank sweeps its local columns against a private copy of the margins, and one allreduce sums the changes. Softmax
and ordinal losses use a quadratic model of each margin, and classes are swept concurrently like additional ranks. Each
sweep starts from a Nesterov extrapolation, which restarts whenever the objective increases.
"""

import math
from abc import abstractmethod
from collections import Counter

import numpy as np

from mpilin.linalg import vectors
from mpilin.linalg.column_statistics import compute_statistics
from mpilin.linalg.matrix import Layout
from mpilin.options.training import Options
from mpilin.parallel import threads
from mpilin.problem.loss import Loss, MarginLoss, get_curvature_growth
from mpilin.problem.losses.squares import SquaredError
from mpilin.problem.objective import Direction, Point
from mpilin.solvers.coordinate.update import RowState
from mpilin.solvers.coordinate.working_set import CoordinateGroup, build_working_set, to_output_major
from mpilin.solvers.line_search import Trial, compute_objective_change, evaluate_trial
from mpilin.solvers.method import MemoryEstimate, ProblemSpec
from mpilin.solvers.momentum import Momentum
from mpilin.solvers.solver import Solver, State

_MAX_SWEEPS_PER_STEP = 10  # between two evaluations of the full gradient
_MAX_FAILED_SWEEPS = 60
_SIGMA_DECAY = 0.95  # factor applied to sigma after each sweep that required a smaller value


def _make_direction_to(point: Point, w: np.ndarray) -> Direction:
    """Return the direction from `point` to `w`, including the induced change of the unpenalised parameters.

    A Newton correction also removes their residual error, which would otherwise limit the attainable l1 duality gap.
    """
    direction = point.make_direction(w - point.w)
    unpenalised = point.objective.unpenalised
    if point.unpenalised_inverse_hessian is None:
        return direction
    gradient = unpenalised.compute_local_gradient(
        point.derivatives.loss_derivative, point.derivatives.auxiliary_gradient
    )
    correction = unpenalised.comm.broadcast_if_heterogeneous(-point.unpenalised_inverse_hessian @ gradient)
    return Direction(
        direction.w, unpenalised.add_to_margins(direction.margins, correction), direction.unpenalised + correction
    )


class CoordinateSolver(Solver):
    """Base class of the coordinate descent solvers, whose subclasses implement `sweep_group`."""

    splits = ("columns", "rows")
    base_memory = MemoryEstimate(27, 28)

    def __init__(self, options: Options, tol: float | None) -> None:
        super().__init__(options, tol)
        self._loss: Loss | None = None
        self._sweep_count = 0
        self.counts: Counter[str] = Counter()  # this rank's sweep counters since `start`

    @classmethod
    def supports_problem(cls, spec: ProblemSpec) -> bool:
        """Return whether the loss is smooth; an l1 penalty is allowed."""
        return spec.family.is_smooth

    @classmethod
    def choose_layout(cls, spec: ProblemSpec, split: str) -> Layout:
        """Return a column-major column split, regardless of `split`.

        An update reads a whole column, so redistributing X once avoids an allreduce per update.
        """
        return Layout("columns", is_column_major=True)

    @abstractmethod
    def sweep_group(self, group: CoordinateGroup, order: np.ndarray, rows: RowState) -> Counter[str]:
        """Update the coordinates of `group` in `order`, and `rows` with them; return the sweep's counters."""

    def reduce_parallelism(self, decrease: float, counts: Counter[str]) -> bool:
        """Return whether later sweeps will update fewer coordinates at once. Collective.

        `decrease` is the last sweep's decrease of the objective, and `counts` holds its local counters.
        """
        return False

    def collect_diagnostics(self) -> dict[str, float]:
        """Return solver-specific entries for the iteration history. Collective."""
        return {}

    def start(self, point: Point, state: State) -> None:
        """Reset sigma and the momentum, and recompute column statistics if the loss has changed. Collective."""
        self.point = point
        objective = point.objective
        if objective.loss is not self._loss:
            self._loss = objective.loss
            self._statistics = compute_statistics(objective.matrix, objective.loss.weight)
        self._sigma = 1.0
        self._momentum = Momentum()
        self._last_direction: Direction | None = None  # None after a rejected sweep
        self.counts.clear()

    def step(self) -> bool:
        """Select a working set and sweep it several times; return whether w changed. Collective."""
        matrix = self.objective.matrix
        previous_point = self.point
        groups_by_output = build_working_set(previous_point, self._statistics, self._last_direction)
        all_groups = [group for output_groups in groups_by_output for group in output_groups]
        active_count, entry_count = matrix.vector_comm.allreduce_sums(
            sum(len(group.features) for group in all_groups), sum(group.lengths.sum() for group in all_groups)
        )
        # A full gradient evaluation should cost less than the sweeps between two evaluations.
        max_sweeps = min(
            max(matrix.entry_count // (entry_count / len(groups_by_output) + matrix.row_count), 1), _MAX_SWEEPS_PER_STEP
        )
        success_count = failure_count = 0
        while active_count and success_count < max_sweeps and failure_count < _MAX_FAILED_SWEEPS:
            if self._try_sweep(groups_by_output):
                success_count += 1
            else:
                failure_count += 1
        self.point.compute_column_moments()  # computes the gradient in the same pass
        self.diagnostics = {
            "active": int(active_count),
            "sweeps": success_count + failure_count,
            **self.collect_diagnostics(),
        }
        return bool(matrix.vector_comm.allreduce_max((self.point.w != previous_point.w).any()))

    def _build_row_state(self, origin: Trial, output: int) -> RowState:
        loss = self.objective.loss
        margins, loss_derivative, curvature = (
            to_output_major(array)[output].copy()
            for array in (origin.margins, origin.derivatives.loss_derivative, origin.derivatives.curvature)
        )
        if isinstance(loss, MarginLoss):
            curvature_growth = get_curvature_growth(loss.pointwise_loss)
            return RowState(
                loss.pointwise_loss,
                curvature_growth,
                self._sigma,
                loss.y,
                loss.weight,
                margins,
                loss_derivative,
                curvature,
            )
        # A badly misclassified row has a non-zero derivative but almost no curvature.
        weight = np.maximum(curvature, 0.01 * np.abs(loss_derivative))
        y = margins - np.divide(loss_derivative, weight, out=np.zeros(len(loss_derivative)), where=weight > 0)
        return RowState(SquaredError(), 0.0, self._sigma, y, weight, margins, loss_derivative, weight.copy())

    def _sweep_outputs(
        self, origin: Trial, groups_by_output: list[list[CoordinateGroup]]
    ) -> tuple[np.ndarray, Counter[str], float]:
        """Sweep every output; return the new w, the counters and this rank's separable curvature.

        The separable curvature sums the curvature along each output's local update, as if it were applied alone.
        """
        w = origin.w.copy()
        self._sweep_count += 1

        def sweep_output(output: int) -> tuple[Counter[str], float]:
            rows = self._build_row_state(origin, output)
            output_w = to_output_major(w)[output]
            counts = Counter[str]()
            rng = np.random.default_rng([self.options.seed, self._sweep_count])
            for group in groups_by_output[output]:
                group.coordinates["w"] = output_w[group.features]
                counts += self.sweep_group(group, rng.permutation(len(group.features)), rows)
                output_w[group.features] = group.coordinates["w"]
            change = (rows.margins - to_output_major(origin.margins)[output]) / rows.sigma
            return counts, vectors.sum_weighted_squares(to_output_major(origin.derivatives.curvature)[output], change)

        results = threads.run_partitions(sweep_output, len(groups_by_output))
        return w, sum((counts for counts, _ in results), Counter[str]()), sum(curvature for _, curvature in results)

    def _extrapolate_origin(self) -> tuple[Trial, float]:
        """Return the starting point of the next sweep, and its objective minus the current objective."""
        point = self.point
        if self._last_direction:
            extrapolated_trial = evaluate_trial(point, self._last_direction, self._momentum.factor)
            if extrapolated_trial.value <= 2 * point.value:
                return extrapolated_trial, compute_objective_change(
                    point, self._last_direction, self._momentum.factor, extrapolated_trial
                )
        return Trial(point.w, point.margins, point.unpenalised, point.derivatives, point.value), 0.0

    def _try_sweep(self, groups_by_output: list[list[CoordinateGroup]]) -> bool:
        """Run one sweep on every rank, and accept it unless the objective increases; return whether accepted."""
        point = self.point
        (origin, origin_increase) = self._extrapolate_origin()
        w, counts, separable_curvature = self._sweep_outputs(origin, groups_by_output)
        self.counts += counts
        direction = _make_direction_to(point, w)
        trial = evaluate_trial(point, direction, 1.0)._replace(w=w)
        new_point = trial.to_point(point) if math.isfinite(trial.value) else None
        objective_change = compute_objective_change(point, direction, 1.0, new_point) if new_point else math.inf

        required_sigma = self._estimate_sigma(origin, new_point, separable_curvature) if new_point else 1.0
        is_due_to_overlap = required_sigma >= 1.5 * self._sigma  # the ranks' updates interfered
        if (
            not is_due_to_overlap
            and not self.reduce_parallelism(origin_increase - objective_change, counts)
            and objective_change > origin_increase
        ):
            self._sigma *= 2
        self._sigma = max(1.0, required_sigma, _SIGMA_DECAY * self._sigma)

        is_accepted = new_point is not None and objective_change <= 0
        self._momentum.record_step(is_accepted)
        self._last_direction = direction if is_accepted else None
        if new_point and is_accepted:
            self.point = new_point
        return is_accepted

    def _estimate_sigma(self, origin: Trial, new_point: Point, separable_curvature: float) -> float:
        """Return the ratio of the curvature along the combined update to the sum over separate updates."""
        objective = self.objective
        comm = self.objective.matrix.column_comm
        block_count = comm.size * min(objective.loss.output_count, 2)
        if block_count == 1:
            return 1.0
        margin_change = new_point.margins - origin.margins
        auxiliary = objective.unpenalised.get_auxiliary(new_point.unpenalised - origin.unpenalised)
        derivative_change, auxiliary_change = objective.loss.hessian_matvec(
            origin.derivatives, margin_change, auxiliary
        )
        # Divide by the rank count, because this value is replicated and then summed over ranks.
        joint_curvature = (vectors.dot(derivative_change, margin_change) + auxiliary_change @ auxiliary) / comm.size
        joint_curvature, separable_curvature = comm.allreduce_sums(joint_curvature, separable_curvature)
        return min(joint_curvature / separable_curvature, float(block_count)) if separable_curvature > 0 else 1.0
