"""The interface between the driver and each model type."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from mpilin.data.labels import Labels
from mpilin.data.shard import Shard
from mpilin.fit.planning.planner import Plan
from mpilin.fit.run import CheckpointSaveError, FitInterruptedError, Run
from mpilin.fit.selection.criterion import Scores
from mpilin.fit.selection.folds import Fold
from mpilin.fit.summary import FitResult
from mpilin.model.model import Model, ValidationCurve
from mpilin.parallel.communicator import Communicator
from mpilin.solvers.method import MemoryEstimate, ProblemSpec


class Fitter(ABC):
    """A generator of candidate models in order of increasing complexity, such as path steps or pruned trees.

    With held-out data, the driver calls `extend_candidates` and then `score_fold` or `score_validation`, and repeats
    while `should_continue` is true. It then passes the validation curve to `build_result`. Without held-out data it
    calls `extend_candidates` once. The constructor and every instance method are collective.

    Parameters
    ----------
    run : Run
        The options, history and checkpoint of this fit.
    shard : Shard
        This rank's training data. The fitter takes ownership of `shard.X`.
    labels : Labels
        The labels and weights of the shard's rows.
    plan : Plan
        The method and the layout of X, from `choose_plan`.

    Attributes
    ----------
    path_parameter : str
        The parameter that varies between candidates: "l1", "l2" or "leaves".
    path_values : ndarray of shape (candidate_count,)
        The value of `path_parameter` for each candidate fitted so far.
    weight : ndarray of shape (local_row_count,)
        The row weights in the fitter's row distribution, which may differ from the shard's.
    row_comm : Communicator
        The ranks among which the rows are partitioned.
    """

    path_parameter: str
    path_values: np.ndarray
    weight: np.ndarray
    row_comm: Communicator

    @abstractmethod
    def __init__(self, run: Run, shard: Shard, labels: Labels, plan: Plan) -> None:
        """Take ownership of `shard.X`."""

    @property
    def selects_internally(self) -> bool:
        """Whether the fitter selects on held-out data itself, and so gives the driver one candidate."""
        return False

    def close(self) -> None:  # noqa: B027
        """Release the resources that the ranks share."""

    @classmethod
    def estimate_memory(cls, spec: ProblemSpec, method_estimate: MemoryEstimate) -> MemoryEstimate:
        """Return the solver's `method_estimate` plus the fitter's own allocations."""
        return method_estimate

    def from_shard_rows(self, row_vector: np.ndarray) -> np.ndarray:
        """Return `row_vector`, which has one entry per shard row, in the fitter's row distribution."""
        return row_vector

    @abstractmethod
    def extend_candidates(self) -> None:
        """Fit the next batch of candidates to all training rows, and extend `path_values`."""

    def should_continue(self, costs: np.ndarray, errors: np.ndarray) -> bool:
        """Return whether to fit more candidates, given `criterion.compute_cost_curves` of the existing ones."""
        return False

    @abstractmethod
    def score_fold(self, fold: Fold, steps: range) -> list[Scores]:
        """Refit the candidates `steps` without the rows of `fold`, and return each one's scores on those rows."""

    def complete_scores(self, fold: Fold, step: int) -> Scores:
        """Return any metrics of `fold` at the selected `step` that `score_fold` omitted. No more candidates follow."""
        return {}

    @abstractmethod
    def score_validation(self, validation: Shard, labels: Labels, steps: range) -> list[Scores]:
        """Return the scores of each of the candidates `steps` on the `validation` rows."""

    @abstractmethod
    def build_result(self, curve: ValidationCurve | None) -> FitResult:
        """Return the candidate that `curve` selects; if it is None, the default one with its training metrics."""


@contextmanager
def close_collectively(close: Callable[[], None]) -> Iterator[None]:
    """Call the collective `close` on exit, except after an error that may have been raised on only some ranks."""
    try:
        yield
    except (FitInterruptedError, CheckpointSaveError):
        close()
        raise
    close()


def score_models(comm: Communicator, models: Iterable[Model], validation: Shard, labels: Labels) -> list[Scores]:
    """Return the metrics of each of `models` on the `validation` rows. Collective."""
    return [model.compute_metrics(comm, labels, model.predict(validation)) for model in models]
