"""A Bloom filter of the training samples' genotypes, with which a report distinguishes them from held-out samples.

One fileset usually contains both, so its name is not sufficient. The filter hashes no trait or covariate, and none is
built for tables: anyone who knew the rest of a row could otherwise test candidates for its remaining value.
"""

import math
from typing import NamedTuple

import numpy as np

from mpilin.data.shard import Shard
from mpilin.linalg.products import matvec
from mpilin.linalg.storage.genotypes import PackedGenotypes
from mpilin.parallel.communicator import Communicator

_COEFFICIENT_PERIOD = 4099
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_MAX_FILTER_ROWS = 1 << 14  # the filter takes 1 byte per row
# Standard errors by which the match rate must exceed chance: to report an overlap, and in the case that every row is a
# training row (otherwise the test has too little power).
_MIN_OVERLAP_Z_SCORE = 4
_MIN_ATTAINABLE_Z_SCORE = 6


class RowFilter(NamedTuple):
    """A Bloom filter of training rows, with one hash function."""

    bits: np.ndarray  # packed uint8, 1 byte per inserted row
    # fraction of inserted rows with a duplicate; estimates how often a new row equals one of them
    duplicate_share: float


def _project_genotypes(shard: Shard) -> np.ndarray:
    """Return a fixed linear combination of this rank's variants, for each sample in `shard.X`."""
    assert isinstance(shard.X, PackedGenotypes)
    period = np.cos(np.arange(1.0, _COEFFICIENT_PERIOD + 1) ** 2)
    coefficients = np.resize(np.roll(period, -(shard.first_column or 0)), shard.X.minor_size)
    return matvec(shard.X, np.where(shard.X.sources < 0, 0, coefficients))


def _hash_projections(projections: np.ndarray) -> np.ndarray:
    """Return 32-bit hashes of `projections`, rounded to float32 to remove the effect of summation order."""
    hashes = projections.astype(np.float32).view(np.uint32).astype(np.uint64) * _HASH_MULTIPLIER
    return ((hashes ^ (hashes >> np.uint64(29))) * _HASH_MULTIPLIER) >> np.uint64(32)


def build_row_filter(comm: Communicator, shard: Shard) -> RowFilter:
    """Return the filter of evenly spaced samples of `shard`, which holds genotypes. Collective."""
    projections = _project_genotypes(shard)
    projections = comm.allreduce_sum_inplace(projections) if shard.is_column_shard else comm.allgatherv(projections)
    hashes = _hash_projections(projections[comm.allgatherv(shard.get_weights() > 0)])
    hashes = hashes[:: len(hashes) // _MAX_FILTER_ROWS + 1]
    bits = np.zeros(8 * len(hashes), bool)
    bits[hashes % np.uint64(len(bits))] = True
    singleton_count = np.count_nonzero(np.unique(hashes, return_counts=True)[1] == 1)
    return RowFilter(np.packbits(bits), 1 - singleton_count / max(len(hashes), 1))


def estimate_training_share(
    comm: Communicator, row_filter: RowFilter, training_row_count: int, shard: Shard
) -> float | None:
    """Return the fraction of the rows of `shard` that were training rows, or None if inconclusive. Collective."""
    hashes = _hash_projections(_project_genotypes(shard)[shard.get_weights() > 0])
    bits = np.unpackbits(row_filter.bits)
    match_count, row_count = comm.allreduce_sums(np.count_nonzero(bits[hashes % np.uint64(len(bits))]), len(hashes))
    if not row_count:
        return None
    filter_row_count = len(row_filter.bits)
    duplicate_share = row_filter.duplicate_share
    chance_rate = 1 - (1 - bits.mean()) * (1 - duplicate_share)
    variance = chance_rate * (1 - chance_rate) / row_count + duplicate_share * (1 - duplicate_share) / filter_row_count
    max_excess = (1 - chance_rate) * filter_row_count / max(training_row_count, filter_row_count)
    if max_excess <= _MIN_ATTAINABLE_Z_SCORE * math.sqrt(variance):
        return None
    excess = match_count / row_count - chance_rate
    return min(excess / max_excess, 1.0) if excess > _MIN_OVERLAP_Z_SCORE * math.sqrt(variance) else 0.0
