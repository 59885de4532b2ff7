"""A Cox model's baseline hazard, by Efron's estimator."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from mpilin.linalg.levels import Levels
from mpilin.model.components import ModelComponent
from mpilin.problem.coefficients import Coefficients
from mpilin.problem.loss import Loss
from mpilin.problem.losses.cox import Cox
from mpilin.problem.problem import Problem

_MAX_STEPS = 200_000  # every rank stores the model; above this step count, only every k-th step is kept


@dataclass
class BaselineHazard(ModelComponent):
    """The cumulative baseline hazard as a step function, with one step per event time.

    Steps are sorted by stratum and then by time. A row with margin z has exp(z) times this hazard.
    """

    required_options: ClassVar[tuple[str, ...]] = ("strata",)

    time: np.ndarray
    cumulative_hazard: np.ndarray
    # stays finite where z = 0 is so far from the data that `cumulative_hazard` underflows
    log_cumulative_hazard: np.ndarray
    stratum: np.ndarray | None = None

    @classmethod
    def from_coefficients(cls, problem: Problem, loss: Loss, coefficients: Coefficients) -> Self:
        """Estimate the baseline hazard of `problem` at `coefficients`; `loss` must be a `Cox` loss. Collective."""
        assert isinstance(loss, Cox)
        comm = problem.matrix.row_comm
        margins = problem.matrix.matvec(problem.to_parameters(coefficients, loss)[0])
        margins += problem.design @ coefficients.coef[0, problem.unpenalised_features]
        steps = np.column_stack(
            loss.compute_baseline_hazard(
                loss.compute_derivatives(margins if problem.offset is None else margins + problem.offset)
            )
        )
        step_counts = comm.allgather(len(steps))
        is_retained = (np.arange(len(steps)) + sum(step_counts[: comm.rank])) % (
            sum(step_counts) // _MAX_STEPS + 1
        ) == 0
        steps = comm.allgatherv(steps[is_retained])
        stratum_codes, time, log_hazard = steps[np.lexsort((steps[:, 1], steps[:, 0]))].T.copy()
        log_hazard -= float(problem.compute_margin_shift(coefficients.coef)[0])
        baseline = cls(time, np.exp(log_hazard), log_hazard)
        if problem.labels.strata is not None:
            levels = Levels(comm, problem.labels.strata)
            start, stop = np.searchsorted(stratum_codes, levels.bounds[comm.rank : comm.rank + 2])
            baseline.stratum = comm.allgatherv(
                levels.owned_levels[stratum_codes[start:stop].astype(int) - levels.bounds[comm.rank]]
            )
        return baseline
