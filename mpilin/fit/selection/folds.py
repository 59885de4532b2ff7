"""Cross-validation folds, which depend on the data and the seed but not on the rank count."""

from typing import NamedTuple

import numpy as np

from mpilin.data.labels import Labels
from mpilin.errors import InputError
from mpilin.linalg.exchange import CODE_DTYPE
from mpilin.linalg.levels import Levels
from mpilin.parallel.communicator import Communicator


def _assign_stratified_folds(
    strata: np.ndarray, lower_rank_counts: np.ndarray, global_counts: np.ndarray, fold_count: int, seed: int
) -> np.ndarray:
    """Assign each stratum's members to folds round-robin, starting each round at a random fold.

    `lower_rank_counts` counts each stratum's members on lower ranks. A round continues from one stratum into the next,
    so that the fold sizes differ by at most one.
    """
    order = np.argsort(strata, kind="stable")
    local_counts = np.bincount(strata, minlength=len(global_counts))
    global_positions = np.empty(len(strata), np.int64)
    global_positions[order] = np.arange(len(strata)) + np.repeat(
        np.cumsum(global_counts - local_counts) - (global_counts - local_counts) + lower_rank_counts, local_counts
    )
    round_offsets = np.random.default_rng(seed).integers(
        fold_count, size=global_counts.sum() // fold_count + 1, dtype=np.uint16
    )
    return (global_positions + round_offsets[global_positions // fold_count]) % fold_count


def _assign_items(comm: Communicator, strata: np.ndarray, stratum_count: int, fold_count: int, seed: int) -> np.ndarray:
    """Return the folds of this rank's items, which follow those of lower ranks. Collective."""
    counts_by_rank = np.array(comm.allgather(np.bincount(strata, minlength=stratum_count)))
    return _assign_stratified_folds(
        strata, counts_by_rank[: comm.rank].sum(axis=0), counts_by_rank.sum(axis=0), fold_count, seed
    )


def _assign_groups(
    comm: Communicator, groups: Levels, strata: np.ndarray, stratum_count: int, fold_count: int, seed: int
) -> np.ndarray:
    """Return each row's fold, assigning whole groups in random order; a group's stratum is its rows' maximum."""
    order = np.arange(groups.level_count, dtype=CODE_DTYPE)
    np.random.default_rng(seed).shuffle(order)
    positions = np.empty_like(order)
    positions[order] = np.arange(groups.level_count, dtype=CODE_DTYPE)
    shuffled_groups = Levels(comm, positions[groups.gather_global_codes()])
    group_strata = -shuffled_groups.compute_minima(-strata)
    return shuffled_groups.scatter_to_rows(_assign_items(comm, group_strata, stratum_count, fold_count, seed))


def assign_folds(
    comm: Communicator, groups: np.ndarray | None, labels: Labels, fold_count: int, seed: int
) -> np.ndarray:
    """Return the fold index of each local row, stratified by class; -1 for a row of weight 0. Collective."""
    has_weight = labels.weight > 0
    if (row_count := int(comm.allreduce_sum(has_weight.sum()))) < fold_count:
        raise InputError(f"--cv {fold_count} needs at least {fold_count} rows, and there are {row_count}")
    strata = labels.values[has_weight] if labels.classes is not None else np.zeros(has_weight.sum(), np.int64)
    stratum_count = 1 if labels.classes is None else len(labels.classes)
    fold_indices = np.full(len(has_weight), -1)
    if groups is None:
        fold_indices[has_weight] = _assign_items(comm, strata, stratum_count, fold_count, seed)
        return fold_indices
    levels = Levels(comm, groups[has_weight])
    if levels.level_count < fold_count:
        raise InputError(f"--cv {fold_count} needs at least {fold_count} groups, and there are {levels.level_count}")
    fold_indices[has_weight] = _assign_groups(comm, levels, strata, stratum_count, fold_count, seed)
    return fold_indices


class Fold(NamedTuple):
    """One cross-validation fold, represented by row weights instead of a copy of X."""

    fold_index: int
    # the fold index of each local row
    row_folds: np.ndarray
    weight: float  # total weight of the held-out rows, over all ranks
    penalty_scale: float  # training fraction of the total weight; it scales the penalty, because the loss is a sum

    @property
    def is_training_row(self) -> np.ndarray:
        """The mask of the local rows outside this fold."""
        return self.row_folds != self.fold_index

    def compute_test_weight(self, weight: np.ndarray) -> np.ndarray:
        """Return `weight` with 0 for the rows outside this fold."""
        return np.where(self.row_folds == self.fold_index, weight, 0)

    def compute_train_weight(self, weight: np.ndarray) -> np.ndarray:
        """Return `weight` with 0 for the rows in this fold."""
        return np.where(self.row_folds == self.fold_index, 0, weight)


def build_folds(
    row_comm: Communicator, fold_indices: np.ndarray, weight: np.ndarray, fold_count: int | None
) -> list[Fold]:
    """Return a `Fold` for each of `fold_count` folds, given each local row's fold index and weight. Collective."""
    fold_weights = row_comm.allreduce_sum_inplace(
        np.bincount(fold_indices + 1, weight, (fold_count or 0) + 1)[1:].astype(np.float64)
    )
    # Round to 11 digits, because further digits depend on the rank count.
    fold_weights = np.array([float(f"{fold_weight:.11g}") for fold_weight in fold_weights])
    return [
        Fold(fold_index, fold_indices, fold_weight, 1 - fold_weight / fold_weights.sum())
        for fold_index, fold_weight in enumerate(fold_weights.tolist())
    ]
