"""The interface between `SolverLoop` and an iterative solver."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mpilin.options.training import Options
from mpilin.problem.duality import DualPoint
from mpilin.problem.objective import Objective, Point
from mpilin.solvers.method import Method

DEFAULT_TOL = 1e-6


class DistributedState(NamedTuple):
    """Checkpoint state with one entry per local row, which is restored as a global array of all rows."""

    values: np.ndarray


State = Mapping[str, Any]  # values are arrays replicated on every rank, or DistributedState


def slice_local_rows(objective: Objective, global_values: Any) -> np.ndarray:
    """Return a copy of this rank's rows of `global_values`, which was saved as `DistributedState`."""
    matrix = objective.matrix
    return np.array(global_values[matrix.first_row : matrix.first_row + matrix.local_row_count])


class Solver(Method, ABC):
    """Base class of iterative minimisers of F(w) = min over b of loss(X w + offset, b) + penalty(w).

    Here b denotes the unpenalised parameters, such as the intercept. A solver implements single steps;
    `fit.linear.solver_loop.SolverLoop` provides the loop, the stopping rule, verification of the result, progress
    reports and checkpoints. One instance serves a whole path, so `start` may be called again with the same loss and a
    different penalty.

    Parameters
    ----------
    options : Options
        Training options.
    tol : float or None
        Target relative duality gap, or None if there is no target. Inner iterations use it to stop early.

    Attributes
    ----------
    default_tol : float or None
        Default of `--tol` for penalised problems. None if the solver ends on its own schedule.
    unpenalised_tol : float or None
        Default of `--tol` for problems without a penalty.
    always_falls_back : bool
        Whether failure or slow progress triggers the fallback even if the user selected this solver.
    point : Point
        The best iterate so far. `point.w` has shape (local features,) or (local features, outputs).
    inner_tolerance : float
        Absolute duality gap at which a step may end early. Set by an outer solver that wraps this one.
    is_finished : bool
        Set by a solver that has reached the end of its own schedule, such as `--epochs`.
    diagnostics : dict of str to float
        Statistics of the last step, which are added to the iteration history.
    """

    default_tol: ClassVar[float | None] = DEFAULT_TOL
    unpenalised_tol: ClassVar[float | None] = DEFAULT_TOL
    always_falls_back: ClassVar[bool] = False

    point: Point
    inner_tolerance = 0.0
    is_finished = False

    def __init__(self, options: Options, tol: float | None) -> None:
        self.options = options
        self.tol = tol
        self.diagnostics: dict[str, float] = {}

    @property
    def objective(self) -> Objective:
        """The objective being minimised, which is that of `point`."""
        return self.point.objective

    def start(self, point: Point, state: State) -> None:
        """Initialise the solver for the objective of `point`. Collective.

        Parameters
        ----------
        point : Point
            The initial iterate.
        state : State
            Empty, unless the run resumes from a checkpoint; then it includes the entries of `get_state`, possibly
            saved with a different rank count.
        """
        self.point = point

    @abstractmethod
    def step(self) -> bool:
        """Run one iteration, and update `point` and `diagnostics`. Collective.

        Returns
        -------
        bool
            False if the solver can make no further progress. The same on every rank.
        """

    def compute_dual(self) -> DualPoint | None:
        """Return the dual point that bounds the optimum F* from below. Collective.

        Returns
        -------
        DualPoint or None
            By default the loss derivatives at `point`. None if no feasible dual point is available.
        """
        return DualPoint.from_point(self.point)

    def compute_gap(self) -> float:
        """Return the absolute duality gap at `point`. Collective.

        Returns
        -------
        float
            An upper bound on F(w) - F*. Without a dual point it is F(w), because F* >= 0.
        """
        dual = self.compute_dual()
        return self.point.value if dual is None else dual.compute_gap(self.point)

    def get_fallback(self) -> str | None:
        """Return the name of the solver that continues if this one fails.

        Returns
        -------
        str or None
            A key of `registry.SOLVERS`, or None if there is no fallback.
        """
        return "block-newton" if self.objective.family.is_smooth else "interior-point"

    def get_state(self) -> State:
        """Return the state that a checkpoint needs in addition to `point`. Collective.

        Returns
        -------
        State
            Named arrays that are identical on every rank, or `DistributedState` for arrays with one entry per local
            row. Empty by default.
        """
        return {}
