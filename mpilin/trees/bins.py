"""Binning of X, which replaces each value by its bin index.

Bins are numbered consecutively across all features. A feature's bins are in ascending order of value, followed by its
bin for missing values, if it has one.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.jit.compile import exact_kernel, inline_methods
from mpilin.jit.intrinsics import prefetch
from mpilin.linalg.reshape import compute_starts, stack_blocks
from mpilin.linalg.storage.blocks import (
    INDEX_DTYPE,
    Block,
    Dense,
    compute_thread_bounds,
    find_lower_bound,
    get_major_size,
    get_values,
    make_sparse,
)
from mpilin.linalg.storage.streamed import get_storage_template, iterate_chunks
from mpilin.parallel import threads
from mpilin.trees.edges import BinEdges

_TILE_ROWS = 64  # rows whose binary searches are interleaved, for instruction-level parallelism


class Bins(NamedTuple):
    """The bin layout of all features."""

    feature_starts: np.ndarray  # features + 1: the index of each feature's first bin
    missing_bin: np.ndarray  # each feature's bin for missing values, or -1
    zero_bin: np.ndarray  # each feature's bin for the implicit zeros of a sparse X, or -1
    is_categorical: np.ndarray
    feature: np.ndarray  # the feature index of each bin
    upper_edge: np.ndarray  # the inclusive upper bound of each bin


@inline_methods
class DenseCodes(NamedTuple):
    """A kernel's view of a dense binned matrix."""

    codes: np.ndarray  # relative to the feature's first bin, so that they fit in a byte
    feature_starts: np.ndarray

    def get_entry_range(self, row: Any, feature_start: int, feature_stop: int) -> tuple[Any, Any]:
        """Return the (start, stop) entry indices of `row` for the features in [`feature_start`, `feature_stop`)."""
        return np.uint64(feature_start), np.uint64(feature_stop)

    def get_entry_bin(self, row: Any, entry_index: Any) -> Any:
        """Return the global bin index of entry `entry_index` of `row`."""
        return np.uint64(self.feature_starts[entry_index]) + np.uint64(self.codes[np.uint64(row), entry_index])

    def get_feature_bin(self, row: Any, feature: int) -> Any:
        """Return the global bin index of `feature` in `row`."""
        return np.int64(self.get_entry_bin(row, np.uint64(feature)))

    def prefetch_row(self, row: Any, feature_start: int, feature_stop: int) -> None:
        """Prefetch the first entries of `row` in the given feature range, ahead of a random access."""
        start = np.int64(row) * self.codes.shape[1]
        prefetch(self.codes, start + feature_start)
        prefetch(self.codes, start + min(feature_stop - 1, feature_start + 64))


@inline_methods
class SparseCodes(NamedTuple):
    """A kernel's view of a sparse binned matrix, in CSR form with global bin indices as column indices."""

    starts: np.ndarray
    bins: np.ndarray
    feature_starts: np.ndarray
    zero_bin: np.ndarray

    def get_entry_range(self, row: Any, feature_start: int, feature_stop: int) -> tuple[Any, Any]:
        """Return the (start, stop) indices of the stored entries of `row` in [`feature_start`, `feature_stop`)."""
        start = self.starts[row]
        stop = self.starts[np.int64(row) + 1]
        if feature_stop - feature_start < len(self.zero_bin):
            start = find_lower_bound(self.bins, start, stop, self.feature_starts[feature_start])
            stop = find_lower_bound(self.bins, start, stop, self.feature_starts[feature_stop])
        return np.uint64(start), np.uint64(stop)

    def get_entry_bin(self, row: Any, entry_index: Any) -> Any:
        """Return the global bin index of the stored entry `entry_index`."""
        return np.uint64(self.bins[entry_index])

    def get_feature_bin(self, row: Any, feature: int) -> Any:
        """Return the global bin index of `feature` in `row`, or its zero bin if no entry is stored."""
        stop = self.starts[np.int64(row) + 1]
        entry_index = find_lower_bound(self.bins, self.starts[row], stop, self.feature_starts[feature])
        return (
            np.int64(self.bins[entry_index])
            if entry_index < stop and self.bins[entry_index] < self.feature_starts[feature + 1]
            else self.zero_bin[feature]
        )

    def prefetch_row(self, row: Any, feature_start: int, feature_stop: int) -> None:
        """Prefetch the first stored entries of `row`, whatever the feature range."""
        prefetch(self.bins, self.starts[row])


Codes = DenseCodes | SparseCodes


def make_codes(binned: Block, bins: Bins) -> Codes:
    """Return the `DenseCodes` or `SparseCodes` view of the `binned` matrix, without copying it."""
    if binned.is_dense:
        return DenseCodes(binned.values, bins.feature_starts)
    return SparseCodes(binned.starts, binned.indices, bins.feature_starts, bins.zero_bin)


def _build_bins(edges: BinEdges, shard: Shard) -> Bins:
    bin_counts = edges.cut_counts + 1 + edges.has_missing
    feature_starts = compute_starts(bin_counts)
    if feature_starts[-1] > np.iinfo(INDEX_DTYPE).max:
        raise InputError(f"the features have {feature_starts[-1]:,} bins in total, and the limit is 2^32; lower --bins")
    features = np.arange(len(bin_counts), dtype=INDEX_DTYPE)
    cut_starts = compute_starts(edges.cut_counts)
    upper_edge = np.full(feature_starts[-1], np.inf)
    upper_edge[np.arange(len(edges.cuts)) + np.repeat(feature_starts[:-1] - cut_starts[:-1], edges.cut_counts)] = (
        edges.cuts
    )
    negative_cut_counts = np.diff(compute_starts(edges.cuts < 0)[cut_starts])
    zero_bin = np.full(len(bin_counts), -1) if shard.X.is_dense else feature_starts[:-1] + negative_cut_counts
    is_categorical = np.zeros(len(bin_counts), bool)
    is_categorical[list(shard.features.levels)] = True
    missing_bin = np.where(edges.has_missing, feature_starts[1:] - 1, -1)
    return Bins(feature_starts, missing_bin, zero_bin, is_categorical, np.repeat(features, bin_counts), upper_edge)


@exact_kernel
def _encode_dense(values: np.ndarray, codes: np.ndarray, bins: Bins) -> None:
    upper_edge = bins.upper_edge
    column = np.empty(_TILE_ROWS)
    bin_indices = np.empty(_TILE_ROWS, np.uint64)
    for tile_start in range(0, len(values), _TILE_ROWS):
        tile_rows = np.uint64(min(_TILE_ROWS, len(values) - tile_start))
        for feature in range(np.uint64(values.shape[1])):
            first_bin = np.uint64(bins.feature_starts[feature])
            search_length = np.uint64(bins.feature_starts[np.int64(feature) + 1]) - first_bin
            last_bin = first_bin + search_length - np.uint64(1)
            search_length -= np.uint64(bins.missing_bin[feature] >= 0)
            for offset in range(tile_rows):
                column[offset] = values[np.uint64(tile_start) + offset, feature]
                bin_indices[offset] = first_bin
            while search_length > 1:
                half = search_length >> np.uint64(1)
                for offset in range(tile_rows):
                    bin_indices[offset] += half * np.uint64(
                        upper_edge[bin_indices[offset] + half - np.uint64(1)] < column[offset]
                    )
                search_length -= half
            for offset in range(tile_rows):
                codes[np.uint64(tile_start) + offset, feature] = (
                    bin_indices[offset] if column[offset] == column[offset] else last_bin
                ) - first_bin


@exact_kernel
def _encode_sparse(X: Block, codes: np.ndarray, bins: Bins, row_start: int, row_stop: int) -> None:
    for row in range(row_start, row_stop):
        start, stop = X.get_span(row)
        for entry_index in range(start, stop):
            feature, value = X.get_entry(row, entry_index)
            first_bin = bins.feature_starts[feature]
            last_bin = bins.feature_starts[feature + 1] - 1
            codes[entry_index] = (
                find_lower_bound(bins.upper_edge, first_bin, last_bin, np.float64(value))
                if value == value
                else last_bin
            )


def bin_matrix(shard: Shard, edges: BinEdges) -> tuple[Block, Bins]:
    """Return the matrix of `shard` binned by `edges`, and the bin layout.

    If `shard` owns its matrix, it releases it, and the codes overwrite its memory where the dtypes match.
    """
    bins = _build_bins(edges, shard)
    X = shard.release_matrix() if shard.owns_matrix else shard.X

    def reuse_or_allocate(array: np.ndarray, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        is_reused = shard.owns_matrix and array.dtype == dtype and array.shape == shape and array.flags.writeable
        return array if is_reused else np.empty(shape, dtype)

    if X.is_dense:
        dtype = np.min_scalar_type(np.diff(bins.feature_starts).max(initial=1) - 1)
        codes = reuse_or_allocate(get_storage_template(X).values, (get_major_size(X), X.minor_size), dtype)
        for rows, chunk in iterate_chunks(X):
            threads.map_slices(_encode_dense, (get_values(chunk), codes[rows]), bins, cost=8 * X.minor_size)
        return Dense(codes, X.minor_size), bins
    blocks: list[Block] = []
    for _, chunk in iterate_chunks(X):
        codes = reuse_or_allocate(chunk.indices, chunk.indices.shape, INDEX_DTYPE)
        threads.map_ranges(compute_thread_bounds(chunk), partial(_encode_sparse, chunk, codes, bins))
        blocks.append(make_sparse(chunk.starts, codes, None, len(bins.upper_edge)))
    return stack_blocks(blocks), bins
