"""A bounded random sample of a data set's rows, independent of the rank count."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mpilin.data.shard import Shard
from mpilin.linalg.reshape import compute_starts, load_subset, take_major, to_dense_array
from mpilin.linalg.storage.blocks import Block, count_entries
from mpilin.parallel.communicator import Communicator

_MAX_SAMPLE_ROWS = 1 << 16
_BATCH_ENTRIES = 1 << 15  # small enough that numpy's temporaries stay in the CPU cache


def _extract_entries(block: Block, major_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the entries of the given rows as (position in `major_indices`, minor index, value) arrays."""
    if block.stores_every_entry:
        dense_rows = block.values[major_indices] if block.is_dense else to_dense_array(block, major_indices)
        row_positions, indices = np.nonzero(dense_rows)
        return row_positions, indices, dense_rows[row_positions, indices]
    lengths = block.starts[major_indices + 1] - block.starts[major_indices]
    row_positions = np.repeat(np.arange(len(major_indices)), lengths)
    entry_indices = (
        np.arange(len(row_positions)) + (block.starts[major_indices] - compute_starts(lengths)[:-1])[row_positions]
    )
    values = np.ones(len(entry_indices)) if block.is_ones else block.values[entry_indices]
    return row_positions, block.indices[entry_indices], values


class RowSample:
    """A random sample of rows with about `max_entries` stored entries. The constructor is collective."""

    def __init__(self, comm: Communicator, shard: Shard, max_entries: int) -> None:
        self._comm = comm
        self._shard = shard
        entries_per_row = max(1, comm.allreduce_sum(count_entries(shard.X)) / shard.row_count)
        sample_row_count = int(min(shard.row_count, _MAX_SAMPLE_ROWS, max(1, max_entries / entries_per_row)))
        self.has_all_rows = sample_row_count == shard.row_count
        self.entry_count = sample_row_count * entries_per_row
        self._batch_rows = max(1, int(_BATCH_ENTRIES / entries_per_row))
        global_row_indices = np.sort(
            np.random.default_rng(0).choice(shard.row_count, sample_row_count, replace=False, shuffle=False)
        )
        row_indices = (
            global_row_indices[
                (shard.first_row <= global_row_indices) & (global_row_indices < shard.first_row + shard.local_row_count)
            ]
            - shard.first_row
        )
        weight = np.ones(len(row_indices)) if shard.weight is None else shard.weight[row_indices].astype(np.float64)
        self._total_weight = comm.allreduce_sum(weight.sum())
        self._local_row_indices = row_indices[weight > 0]
        if shard.is_column_shard:
            row_indices = global_row_indices
            weight = comm.allgatherv(weight)
        self._block_row_indices = row_indices[weight > 0]
        self._weight = weight[weight > 0]
        self._block = shard.X
        if not shard.X.is_resident:
            self._block = load_subset(shard.X, self._block_row_indices)
            self._block_row_indices = np.arange(len(self._block_row_indices))

    def to_shard(self) -> Shard:
        """Return a copy of the sampled rows with positive weight; the source must be a row shard. Collective."""
        vectors = {key: values[self._local_row_indices] for key, values in self._shard.get_row_vectors().items()}
        return (
            replace(self._shard, X=take_major(self._block, self._block_row_indices))
            .with_row_vectors(vectors)
            .assign_row_numbers(self._comm)
        )

    def iterate_entry_batches(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield this rank's entries in batches of (feature indices, values, row weights). Values may be 0 or NaN."""
        for start in range(0, len(self._block_row_indices), self._batch_rows):
            row_positions, indices, values = _extract_entries(
                self._block, self._block_row_indices[start : start + self._batch_rows]
            )
            features = indices.astype(np.int64) + (self._shard.first_column or 0)
            yield features, values.astype(np.float64), self._weight[start + row_positions]

    def _iterate_dense_batches(self, block: Block) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, len(self._block_row_indices), self._batch_rows):
            row_slice = slice(start, start + self._batch_rows)
            yield (
                block.values[self._block_row_indices[row_slice]].astype(np.float64, copy=False),
                self._weight[row_slice],
            )

    def iterate_values(self) -> Iterator[np.ndarray]:
        """Return an iterator over batches of this rank's entry values, including the zeros of a dense block."""
        if self._block.is_dense:
            return (values.ravel() for values, _ in self._iterate_dense_batches(self._block))
        return (values for _, values, _ in self.iterate_entry_batches())

    def _accumulate_dense(self, block: Block, totals: np.ndarray) -> None:
        sums, squares, missing_weight = totals[:, self._shard.first_column or 0 :][:, : block.minor_size]
        for values, weight in self._iterate_dense_batches(block):
            if (is_missing := np.isnan(values)).any():
                values[is_missing] = 0
                missing_weight += weight @ is_missing
            sums += weight @ values
            squares += weight @ values**2

    def _accumulate_sparse(self, totals: np.ndarray) -> None:
        sums, squares, missing_weight = totals
        for features, values, weight in self.iterate_entry_batches():
            is_missing = np.isnan(values)
            values[is_missing] = 0
            np.add.at(sums, features, weight * values)
            np.add.at(squares, features, weight * values**2)
            np.add.at(missing_weight, features[is_missing], weight[is_missing])

    def compute_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each feature's weighted mean and mean square, over its non-missing values. Collective."""
        totals = sums, squares, missing_weight = np.zeros((3, self._shard.features.count))
        with np.errstate(over="ignore", invalid="ignore"):
            if self._block.is_dense:
                self._accumulate_dense(self._block, totals)
            else:
                self._accumulate_sparse(totals)
            self._comm.allreduce_sum_inplace(totals)
            present_weight = np.maximum(self._total_weight - missing_weight, np.finfo(float).tiny)
            return sums / present_weight, squares / present_weight
