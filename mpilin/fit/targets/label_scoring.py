"""Multi-label metrics during a fit, accumulated from one block of targets at a time."""

from threading import Lock

import numpy as np

from mpilin.fit.run import Arrays
from mpilin.fit.targets.blocks import IterativeBlock
from mpilin.fit.targets.labels import GroupTargets
from mpilin.metrics.multilabel import PRECISION_CUTOFFS, LabelRanking, compute_label_metrics, count_outcomes
from mpilin.parallel.communicator import Communicator
from mpilin.solvers.solver import State


class OutOfFoldMargins:
    """A block's out-of-fold margins at each target's selected step, without storing those of every step."""

    def __init__(self, block: IterativeBlock) -> None:
        self._block = block
        self._margins = np.full(block.columns.values.T.shape, np.nan)
        self._steps = np.full(block.target_count, -1)

    def _store_margins(self, mask: np.ndarray, steps: np.ndarray) -> None:
        self._margins[mask] = self._block.out_of_fold_margins[mask]
        self._steps[mask] = steps[mask]

    def update(self, step: int, selected_steps: np.ndarray) -> None:
        """Store the margins of `step`, which was just cross-validated, for targets with `selected_steps == step`."""
        self._store_margins(selected_steps == step, selected_steps)

    def compute_final_margins(self, selected_steps: np.ndarray, l1: np.ndarray, l2: np.ndarray) -> np.ndarray:
        """Return rows x targets of margins at `selected_steps`, with penalties `l1` and `l2`. Collective in the group.

        Folds are refitted only for targets whose selection moved to an earlier step, as it can under `--choose 1se`.
        """
        if (is_stale := self._steps != selected_steps).any():
            self._block.score_held_out(l1[None], l2[None], is_stale)
            self._store_margins(is_stale, selected_steps)
        return self._margins.T


class LabelScorer:
    """An accumulator of multi-label metrics over the rows of `targets`.

    The ranks of `pool_comm` hold the same rows, and those of `row_comm` the same targets.
    """

    def __init__(
        self,
        pool_comm: Communicator,
        row_comm: Communicator,
        targets: GroupTargets,
        classes: np.ndarray,
        positive_class: float,
    ) -> None:
        self._pool_comm = pool_comm
        self._row_comm = row_comm
        self._targets = targets
        self._classes = classes
        self._positive_class = positive_class
        self._ranking_length = min(max(PRECISION_CUTOFFS), len(classes))
        self._ranking = LabelRanking(len(targets.weight), self._ranking_length)
        self._lock = Lock()  # each thread fits its own blocks

    def add_block(self, indices: np.ndarray, margins: np.ndarray) -> np.ndarray:
        """Rank the group's targets at `indices` by `margins`, and return their `count_outcomes` table.

        A NaN margin means that the row has no prediction for that target. Collective in the group.
        """
        target_ids = self._targets.ids[indices]
        y = np.where(np.isnan(margins), np.nan, self._targets.get_values(indices))
        with self._lock:
            self._ranking.add_labels(target_ids, margins, y, self._positive_class)
        first_class, second_class = self._classes[target_ids].T
        predicted_labels = np.where(margins > 0, second_class, first_class)
        return self._row_comm.allreduce_sum_inplace(
            count_outcomes(y, predicted_labels, self._targets.weight, self._positive_class)
        )

    def _merge_groups(self) -> tuple[LabelRanking, np.ndarray]:
        """Return the ranking over all groups' targets for this rank's partition of the rows, and their weights."""
        pool_comm = self._pool_comm
        weight = np.array_split(self._targets.weight, pool_comm.size)[pool_comm.rank]
        margins = pool_comm.alltoall(np.array_split(self._ranking.margins, pool_comm.size))
        codes = pool_comm.alltoall(np.array_split(self._ranking.codes, pool_comm.size))
        ranking = LabelRanking(len(weight), self._ranking_length)
        for received_ranking in zip(margins, codes, strict=True):
            ranking.merge_labels(*received_ranking)
        return ranking, weight

    def get_state(self) -> Arrays:
        """Return the ranking of all rows, for a checkpoint. Collective."""
        ranking, _ = self._merge_groups()
        arrays = {"ranking_margins": ranking.margins, "ranking_codes": ranking.codes}
        return {name: self._row_comm.allgatherv(self._pool_comm.allgatherv(values)) for name, values in arrays.items()}

    def restore_state(self, state: State) -> None:
        """Load the result of `get_state`, from any rank count, into the first group. Collective."""
        row_count = len(self._targets.weight)
        first_row = sum(self._row_comm.allgather_counts(row_count)[: self._row_comm.rank])
        if self._pool_comm.rank == 0:
            rows = slice(first_row, first_row + row_count)
            self._ranking.merge_labels(state["ranking_margins"][rows], state["ranking_codes"][rows])

    def compute_metrics(self, outcomes: np.ndarray) -> dict[str, float]:
        """Return F1 and precision at k, given all targets' `outcomes` from `add_block`. Collective."""
        ranking, weight = self._merge_groups()
        hits = self._row_comm.allreduce_sum_inplace(self._pool_comm.allreduce_sum_inplace(ranking.sum_hits(weight)))
        return compute_label_metrics(outcomes, hits, PRECISION_CUTOFFS)
