"""The result of one solve, and its form in checkpoints and in messages between ranks."""

from typing import NamedTuple

import numpy as np

from mpilin.fit.checkpointing.checkpoint import Arrays
from mpilin.problem.coefficients import PathStep, concatenate_steps

_STATUSES_BY_SEVERITY = ("stalled", "max-iter", "converged")


class ConvergenceStatus(NamedTuple):
    """The outcome of a solve ("converged", "max-iter" or "stalled"), with the message for a stall."""

    status: str
    reason: str = ""


CONVERGED = ConvergenceStatus("converged")


def find_worst_status(statuses: list[ConvergenceStatus]) -> ConvergenceStatus:
    """Return the most severe of `statuses`: stalled, then max-iter, then converged."""
    return min(statuses, key=lambda convergence: _STATUSES_BY_SEVERITY.index(convergence.status))


class Solution(NamedTuple):
    """The coefficients at one penalty, with their objective value, relative duality gap and status."""

    step: PathStep
    objective: float
    divisor: float  # absolute gap = gap * divisor
    gap: float | None
    convergence: ConvergenceStatus
    parameters: dict[str, float] | None = None  # estimated loss parameters, if any


def concatenate_solutions(solutions: list[Solution], feature_count: int) -> Solution:
    """Concatenate one-vs-rest `solutions`. The relative gap is the mean of theirs, weighted by `divisor`."""
    if len(solutions) == 1:
        return solutions[0]
    steps, objectives, divisors, gaps, statuses, _ = map(list, zip(*solutions, strict=True))
    gap = None if None in gaps else float(np.dot(gaps, divisors) / sum(divisors))
    return Solution(
        concatenate_steps(steps, feature_count), sum(objectives), sum(divisors), gap, find_worst_status(statuses)
    )


def serialize_solution(key: str, solution: Solution) -> Arrays:
    """Return `solution` as arrays whose names start with `key`."""
    arrays = {f"{key} {name}": array for name, array in solution.step._asdict().items() if array is not None}
    if solution.parameters:
        arrays[f"{key} parameter names"] = np.array([*solution.parameters])
        arrays[f"{key} parameters"] = np.array([*solution.parameters.values()])
    scalars = np.array([solution.objective, solution.divisor, solution.gap], np.float64)
    return arrays | {key: scalars, f"{key} ending": np.array(solution.convergence)}


def deserialize_solution(key: str, results: Arrays) -> Solution:
    """Return the `Solution` that `serialize_solution` stored under `key` in `results`."""
    step = PathStep(*(results.get(f"{key} {name}") for name in PathStep._fields))  # type: ignore[arg-type]
    value, divisor, gap = results[key].tolist()
    parameters = None
    if f"{key} parameters" in results:
        parameters = dict(
            zip(results[f"{key} parameter names"].tolist(), results[f"{key} parameters"].tolist(), strict=True)
        )
    convergence = ConvergenceStatus(*results[f"{key} ending"].tolist())
    return Solution(step, value, divisor, None if np.isnan(gap) else gap, convergence, parameters)
