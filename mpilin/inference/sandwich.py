"""The middle matrix of a sandwich covariance: the sum of the scores' outer products, by row or by cluster.

A row's score is the gradient of its weighted loss.
"""

from collections.abc import Callable, Iterator

import numpy as np

from mpilin.errors import InputError
from mpilin.linalg.exchange import scatter_add_rows
from mpilin.linalg.levels import Levels
from mpilin.parallel.communicator import Communicator

ScoreFunction = Callable[[np.ndarray], np.ndarray]  # maps row indices to scores of shape (rows, terms)

_CHUNK_ENTRIES = 1 << 16  # score entries per chunk, so that a chunk fits in the CPU cache
_ROUND_ENTRIES = 1 << 21  # entries of the cluster sums that a rank holds at once


def iterate_row_chunks(row_start: int, row_stop: int, column_count: int) -> Iterator[np.ndarray]:
    """Yield the indices `row_start:row_stop` in chunks sized for an efficient product with `column_count` columns."""
    chunk_row_count = max(column_count, _CHUNK_ENTRIES // max(column_count, 1))
    return (
        np.arange(start, min(start + chunk_row_count, row_stop))
        for start in range(row_start, row_stop, chunk_row_count)
    )


def encode_clusters(comm: Communicator, cluster: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return the global cluster id of each row, or -1 for a row of weight 0. Collective."""
    levels = Levels(comm, cluster if weight.all() else cluster[weight > 0])
    cluster_ids = np.full(len(weight), -1)
    check_cluster_count(levels.level_count)
    cluster_ids[weight > 0] = levels.gather_global_codes()
    return cluster_ids


def check_cluster_count(cluster_count: int) -> None:
    """Raise `InputError` if `cluster_count` is less than 2."""
    if cluster_count < 2:
        raise InputError("--cluster needs at least two clusters, but all rows with positive weight are in one")


def sum_row_products(
    comm: Communicator, compute_scores: ScoreFunction, observation_counts: np.ndarray, term_count: int
) -> np.ndarray:
    """Return the terms x terms sum of the outer products of the observations' scores. Collective.

    A row's score is the sum of `observation_counts` equal, independent scores.
    """
    total = np.zeros((term_count, term_count))
    for rows in iterate_row_chunks(0, len(observation_counts), term_count):
        chunk_scores = compute_scores(rows) / np.sqrt(observation_counts[rows, None])
        total += chunk_scores.T @ chunk_scores
    return comm.allreduce_sum_inplace(total)


def _sum_cluster_scores(
    levels: Levels, compute_scores: ScoreFunction, rows: np.ndarray | None, term_count: int
) -> np.ndarray:
    """Return the score sums of the clusters that this rank owns. `levels` covers `rows` (None: all). Collective."""
    sums = np.zeros((levels.local_level_count, term_count))
    for indices in iterate_row_chunks(0, len(levels.codes), term_count):
        scatter_add_rows(
            levels.codes[indices],
            np.ascontiguousarray(compute_scores(indices if rows is None else rows[indices])),
            sums,
        )
    return levels.exchange.reduce_to_owners(sums)


def estimate_cluster_bytes(row_count: int, term_count: int) -> float:
    """Return the peak bytes of the sums in a round of `sum_cluster_products`: this rank's, and their owners'."""
    return 2 * 8 * min(row_count * term_count, _ROUND_ENTRIES)


def sum_cluster_products(
    comm: Communicator, compute_scores: ScoreFunction, clusters: np.ndarray, term_count: int
) -> tuple[np.ndarray, int]:
    """Return the sum of the outer products of the clusters' score sums, and the cluster count. Collective.

    Each cluster is summed on the rank that owns it, in several rounds if that is needed to bound the memory.
    """
    levels = Levels(comm, clusters)
    total = np.zeros((term_count, term_count))
    check_cluster_count(levels.level_count)
    round_count = 1 + int(
        comm.allreduce_max(
            max(levels.local_level_count, len(levels.owned_levels)) * term_count // max(_ROUND_ENTRIES, term_count**2)
        )
    )
    row_rounds = levels.gather_global_codes() % round_count if round_count > 1 else None
    for round_index in range(round_count):
        rows = None if row_rounds is None else np.flatnonzero(row_rounds == round_index)
        sums = _sum_cluster_scores(
            levels if rows is None else Levels(comm, clusters[rows]), compute_scores, rows, term_count
        )
        total += sums.T @ sums
    return comm.allreduce_sum_inplace(total), levels.level_count
