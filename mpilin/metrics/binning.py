"""Weighted sums by bin or by quantile, reduced over all ranks. Every function is collective."""

import numpy as np

from mpilin.parallel.communicator import Communicator

_QUANTILE_SAMPLE_SIZE = 10_000  # values per rank; decile sizes are then equal to within 0.1%


def sum_by_bin(comm: Communicator, bins: np.ndarray, weight: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the total `weight` in each of `bin_count` bins, given each row's index in `bins`. Collective."""
    return comm.allreduce_sum_inplace(np.bincount(bins, weight, bin_count).astype(np.float64))


def compute_quantiles(comm: Communicator, values: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the distinct edges that divide all ranks' `values` into about `bin_count` equal bins. Collective."""
    sample = comm.allgatherv(np.sort(values)[:: max(1, len(values) // max(20 * bin_count, _QUANTILE_SAMPLE_SIZE))])
    return (
        np.unique(np.quantile(sample, np.arange(1, bin_count) / bin_count, method="lower")) if len(sample) else sample
    )


def sum_by_quantile(comm: Communicator, x: np.ndarray, y: np.ndarray, weight: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the sums of `weight`, `weight * x` and `weight * y` by quantile bin of `x`. Collective.

    The result has shape (3, non-empty bins).
    """
    edges = compute_quantiles(comm, x, bin_count)
    bins = np.searchsorted(edges, x)
    bin_sums = np.array([sum_by_bin(comm, bins, weight * values, len(edges) + 1) for values in (1, x, y)])
    return bin_sums[:, bin_sums[0] > 0]
