"""Re-imputation of the missing cells of X from the rows of one fold or resample."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mpilin.jit.compile import exact_inline, exact_kernel
from mpilin.linalg.column_statistics import ColumnStatistics, compute_statistics, sum_code_weights
from mpilin.linalg.matrix import Matrix
from mpilin.linalg.storage.blocks import Block, compute_thread_bounds, get_values, make_dense
from mpilin.linalg.storage.genotype_codes import count_codes
from mpilin.linalg.storage.genotypes import MISSING_CODE, PackedGenotypes
from mpilin.linalg.storage.streamed import iterate_chunks
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator

_BATCH_CELLS = 1 << 18


class ImputedCells(NamedTuple):
    """The cells that were missing and now hold their column's mean. A sparse block stores every one of them."""

    features: np.ndarray  # ascending indices of the features that have such cells
    mask: np.ndarray  # uint8, rows x ceil(len(features) / 8): `np.packbits` of each row's flags
    weight: np.ndarray  # each row's weight in the means, excluding class weights

    @classmethod
    def from_flags(cls, features: np.ndarray, is_missing: np.ndarray, weight: np.ndarray) -> "ImputedCells":
        """Build the record from `is_missing`, a boolean array of rows x `features`."""
        return cls(features, np.packbits(is_missing, axis=1), weight)

    def map_rows(self, transform: Callable[[np.ndarray], np.ndarray]) -> "ImputedCells":
        """Return a copy with `transform` applied to the per-row arrays, `mask` and `weight`."""
        return ImputedCells(self.features, transform(self.mask), transform(self.weight))

    def reweight(self, row_counts: np.ndarray) -> "ImputedCells":
        """Return a copy for a fold or resample that contains row i `row_counts[i]` times."""
        return self._replace(weight=self.weight * row_counts)


@exact_inline
def _is_imputed(mask: np.ndarray, row: Any, slot: int) -> bool:
    return (mask[row, slot >> 3] >> (7 - (slot & 7))) & 1 == 1


@exact_kernel
def _sum_observed(
    block: Block, is_column_major: bool, slots: np.ndarray, mask: np.ndarray, weight: np.ndarray, first: int, last: int
) -> np.ndarray:
    """Return 6 accumulators per slot (index in `ImputedCells.features`), over stored entries of positive weight.

    They are: the entry count; the weight and count of the imputed entries; and the weighted sum, minimum and negated
    maximum of the observed entries.
    """
    out = np.zeros((8 * mask.shape[1], 6))
    out[:, 4:] = np.inf
    for major_index in range(first, last):
        start, stop = block.get_span(major_index)
        for entry_index in range(start, stop):
            index, value = block.get_entry(major_index, entry_index)
            row, slot = (np.int64(index), slots[major_index]) if is_column_major else (major_index, slots[index])
            if slot < 0 or weight[row] <= 0:
                continue
            out[slot, 0] += 1
            if _is_imputed(mask, row, slot):
                out[slot, 1] += weight[row]
                out[slot, 2] += 1
            else:
                out[slot, 3] += weight[row] * value
                out[slot, 4] = min(out[slot, 4], np.float64(value))
                out[slot, 5] = min(out[slot, 5], -np.float64(value))
    return out


@exact_kernel
def _overwrite_imputed(
    block: Block, values: np.ndarray, is_column_major: bool, slots: np.ndarray, mask: np.ndarray, means: np.ndarray
) -> None:
    """Write `means`, except NaNs, to the imputed cells of `values`, a flat copy of the block's values."""
    flat_index = 0
    for major_index in range(len(slots) if is_column_major else len(mask)):
        start, stop = block.get_span(major_index)
        for entry_index in range(start, stop):
            index, _ = block.get_entry(major_index, entry_index)
            row, slot = (np.int64(index), slots[major_index]) if is_column_major else (major_index, slots[index])
            if slot >= 0 and _is_imputed(mask, row, slot) and means[slot] == means[slot]:
                values[flat_index] = means[slot]
            flat_index += 1


def _compute_observed_means(
    row_comm: Communicator, block: Block, is_column_major: bool, slots: np.ndarray, mask: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    """Return each slot's weighted mean over its observed cells, or NaN if it has none. Collective."""
    sums = np.zeros((8 * mask.shape[1], 4))
    extremes = np.full((len(sums), 2), np.inf)
    for major_range, chunk in iterate_chunks(block):
        rows = slice(None) if is_column_major else major_range
        sum_range = partial(_sum_observed, chunk, is_column_major, slots, mask[rows], weight[rows])
        for accumulators in threads.map_ranges(compute_thread_bounds(chunk), sum_range):
            sums += accumulators[:, :4]
            extremes = np.minimum(extremes, accumulators[:, 4:])
    stored_count, imputed_weight, imputed_count, weighted_sum = row_comm.allreduce_sum_inplace(sums).T
    row_count, total_weight = row_comm.allreduce_sums(np.count_nonzero(weight), weight.sum())
    implicit_zero = np.where(stored_count < row_count, 0, np.inf)
    minimum, negated_maximum = np.minimum(row_comm.allreduce_min_inplace(extremes), implicit_zero[:, None]).T
    has_observed_cells = imputed_count < row_count
    means = np.divide(
        weighted_sum, total_weight - imputed_weight, out=np.full(len(sums), np.nan), where=has_observed_cells
    )
    return np.clip(means, minimum, -negated_maximum)  # keeps a column constant if its observed values are equal


def compute_imputed_statistics(matrix: Matrix, weight: np.ndarray, cells: ImputedCells | None) -> ColumnStatistics:
    """Return `compute_statistics`, with `imputed_weight` from `cells`, whose rows match `matrix`. Collective."""
    statistics = compute_statistics(matrix, weight)
    if cells is None or not len(cells.features):
        return statistics
    totals = np.zeros(len(cells.features))
    batch_size = _BATCH_CELLS // len(totals) + 1
    for rows in (slice(start, start + batch_size) for start in range(0, len(weight), batch_size)):
        totals += weight[rows] @ np.unpackbits(cells.mask[rows], axis=1, count=len(totals))
    slots = _find_slots(matrix.scatter_features(matrix.feature_ids), cells)
    statistics.imputed_weight[slots >= 0] = matrix.row_comm.allreduce_sum_inplace(totals)[slots[slots >= 0]]
    return statistics


def _find_slots(features: np.ndarray, cells: ImputedCells) -> np.ndarray:
    """Return the index in `cells.features` of each of `features`, or -1."""
    return np.where(np.isin(features, cells.features), np.searchsorted(cells.features, features), -1)


def has_missing_calls(comm: Communicator, block: Block) -> bool:
    """Return whether `block` holds genotypes with a missing call on any rank. Collective."""
    if not isinstance(block, PackedGenotypes):
        return False
    counts = count_codes(block.words, block.sources, np.ones(block.covariates.shape[1], bool))
    return bool(comm.allreduce_max(counts[block.sources >= 0, MISSING_CODE].any()))


def _impute_doses(block: PackedGenotypes, weight: np.ndarray) -> np.ndarray:
    """Return `block.doses` with each variant's weighted mean as the value of a missing call."""
    observed_weights = sum_code_weights(block, weight)
    observed_weights[:, MISSING_CODE] = 0
    totals = observed_weights.sum(axis=1)
    doses = block.doses.copy()
    np.divide((observed_weights * doses).sum(axis=1), totals, out=doses[:, MISSING_CODE], where=totals > 0)
    return doses


def reimpute_block(
    row_comm: Communicator, block: Block, features: np.ndarray, cells: ImputedCells, is_column_major: bool = False
) -> Block:
    """Return a copy of `block` whose imputed cells hold their columns' means under `cells.weight`. Collective.

    `features` has the feature index of each of the block's columns. Missing genotype calls are imputed too, with no
    copy of the calls.
    """
    if isinstance(block, PackedGenotypes):
        is_covariate = block.sources < 0
        covariate_features = np.full(len(block.covariates), -1)
        covariate_features[~block.sources[is_covariate]] = features[is_covariate]
        covariates = reimpute_block(
            row_comm, make_dense(block.covariates), covariate_features, cells, is_column_major=True
        )
        return block._replace(doses=_impute_doses(block, cells.weight), covariates=get_values(covariates))
    if block.is_ones or not len(cells.features):
        return block
    slots = _find_slots(features, cells)
    means = _compute_observed_means(row_comm, block, is_column_major, slots, cells.mask, cells.weight)

    def reimpute_chunk(rows: slice, chunk: Block) -> Block:
        values = chunk.values.copy()
        _overwrite_imputed(chunk, values.reshape(-1), is_column_major, slots, cells.mask[rows], means)
        return chunk._replace(values=values)

    return block.with_row_transform(reimpute_chunk)
