"""The solutions and held-out scores of a path, as named arrays in `Run.results`."""

import numpy as np

from mpilin.fit.checkpointing.checkpoint import Arrays
from mpilin.fit.linear.solution import (
    ConvergenceStatus,
    Solution,
    concatenate_solutions,
    deserialize_solution,
    find_worst_status,
)
from mpilin.fit.selection.criterion import Scores
from mpilin.problem.coefficients import PathStep

FULL_DATA = -1  # fold index of the fit on all rows
LATEST_STEP = -1  # step index under which a fold keeps its latest solution, as a warm start after a checkpoint


def format_score_key(step: int, fold: int) -> str:
    """Return the name of the held-out scores of `fold` at `step`."""
    return f"{step} fold {fold}"


def format_solution_key(step: int, fold: int, loss_index: int) -> str:
    """Return the name of one class's solution at `step`."""
    return f"{step if fold == FULL_DATA else format_score_key(step, fold)} class {loss_index}"


def serialize_scores(step: int, fold: int, scores: Scores, convergence: ConvergenceStatus) -> Arrays:
    """Return the held-out `scores` of `fold` at `step`, and the worst status of its classes, as named arrays."""
    key = format_score_key(step, fold)
    return {
        key: np.array([*scores.values()]),
        f"{key} names": np.array([*scores]),
        f"{key} ending": np.array(convergence),
    }


class PathResults:
    """A view of the results of one target's path."""

    def __init__(self, arrays: Arrays, loss_count: int, feature_count: int) -> None:
        self._arrays = arrays
        self._loss_count = loss_count
        self._feature_count = feature_count

    def is_finished(self, step: int, fold: int, loss_index: int) -> bool:
        """Return whether a model needs no more work at `step`. A fold's classes finish together, with its scores."""
        return (
            format_solution_key(step, fold, loss_index) if fold == FULL_DATA else format_score_key(step, fold)
        ) in self._arrays

    def load_solution(self, step: int, fold: int = FULL_DATA) -> Solution | None:
        """Return the solution of all classes at `step`, or None if it is not stored."""
        keys = [format_solution_key(step, fold, loss_index) for loss_index in range(self._loss_count)]
        if not all(key in self._arrays for key in keys):
            return None
        return concatenate_solutions([deserialize_solution(key, self._arrays) for key in keys], self._feature_count)

    def find_latest_step(self, last_step: int, fold: int, loss_index: int) -> PathStep | None:
        """Return a model's stored coefficients that are nearest to `last_step` without being later, or None."""
        for step in (LATEST_STEP, *range(last_step, -1, -1)):
            if (key := format_solution_key(step, fold, loss_index)) in self._arrays:
                return deserialize_solution(key, self._arrays).step
        return None

    def load_scores(self, step: int, fold: int) -> Scores:
        """Return the held-out scores of `fold` at `step`."""
        key = format_score_key(step, fold)
        return dict(zip(self._arrays[f"{key} names"].tolist(), self._arrays[key].tolist(), strict=True))

    def find_worst_status(self) -> ConvergenceStatus:
        """Return the most severe status of any fold, class and step."""
        keys = [key for key in self._arrays if key.endswith(" ending") and key.split()[1] in ("class", "fold")]
        return find_worst_status([ConvergenceStatus(*self._arrays[key].tolist()) for key in keys])
