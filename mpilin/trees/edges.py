"""Selection of each feature's bin edges.

A feature with few distinct values gets an edge between each adjacent pair. Any other gets equi-depth edges from a
sample of the rows.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mpilin.data.shard import Shard
from mpilin.jit.compile import exact_inline, exact_kernel, inline_methods
from mpilin.jit.intrinsics import cast_to_bits
from mpilin.linalg.reshape import (
    compute_starts,
    count_minor_entries,
    load_subset,
    slice_minor,
    take_major,
    transpose_block,
)
from mpilin.linalg.storage.blocks import Block
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator

BYTE_BINS = 256
DEFAULT_MAX_TOTAL_BINS = 1 << 21  # every rank stores all bins, and each large node's full histogram is communicated
_MIN_DENSE_BINS = 16
_SAMPLE_ROWS_PER_BIN = 128
_VALUES_PER_GROUP = 1 << 20  # features are scanned in groups of about this many values per rank, to bound memory
_SPARSE_GROUP_COUNT = 16
_MERGE_INTERVAL_CHUNKS = 8  # the scans of a streamed X are merged once per this many chunks
_MIN_NUMPY_SORT_LENGTH = 1000  # from this length, numpy's faster sort outweighs the overhead of a call from Python
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class BinEdges(NamedTuple):
    """The bin edges of all features: `cuts` concatenates the edge values; other fields have one entry per feature."""

    cut_counts: np.ndarray
    cuts: np.ndarray
    has_missing: np.ndarray  # whether the feature may have missing values


class _ColumnScan(NamedTuple):
    """The values found in a group of columns by `_scan_columns`."""

    values: np.ndarray  # non-zero values, concatenated by column
    counts: np.ndarray  # columns x 3: the number of entries in `values`, of zeros, and of missing values


@inline_methods
class _DenseColumns(NamedTuple):
    values: np.ndarray
    rows: np.ndarray
    feature_start: int

    def get_span(self, major_index: int) -> tuple[Any, Any]:
        return np.uint64(0), np.uint64(len(self.rows))

    def get_entry(self, major_index: int, entry_index: int) -> tuple[Any, Any]:
        return entry_index, self.values[self.rows[entry_index], np.uint64(self.feature_start + major_index)]


def _select_columns(X: Block, rows: np.ndarray, feature_start: int, feature_stop: int) -> Any:
    if X.is_dense:
        return _DenseColumns(X.values, rows, feature_start)
    return transpose_block(take_major(slice_minor(X, feature_start, feature_stop), rows))


@exact_kernel
def _scan_columns(
    columns: Any, column_indices: np.ndarray, row_count: int, limits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated non-zero values of the columns, and their (listed, zero, missing) counts.

    A column whose entry in `limits` is 0 lists all its values. Any other lists only distinct values, and stops once
    their count exceeds the limit.
    """
    capacity = max_length = np.int64(0)
    for position, column in enumerate(column_indices):
        (start, stop) = columns.get_span(column)
        limit = limits[position]
        length = min(np.int64(stop - start), limit + 1) if limit else np.int64(stop - start)
        capacity = capacity + length
        max_length = np.maximum(max_length, length if limit else 0)
    values = np.empty(capacity)
    counts = np.zeros((len(column_indices), 3), np.int64)
    value_count = 0
    hash_table = np.empty(8 * max_length + 2)
    for position, column in enumerate(column_indices):
        (start, stop) = columns.get_span(column)
        limit = limits[position]
        hash_bits = 1
        column_value_count = 0
        zero_count = row_count - np.int64(stop - start)
        missing_count = 0
        while limit and 1 << hash_bits < 4 * min(np.int64(stop - start), limit + 1):
            hash_bits += 1
        hash_table[: 1 << hash_bits] = np.nan
        for entry_index in range(start, stop):
            value = np.float64(columns.get_entry(column, entry_index)[1])
            if limit and value == value:
                slot = (np.uint64(cast_to_bits(value)) * _HASH_MULTIPLIER) >> np.uint64(64 - hash_bits)
                while hash_table[slot] != value and hash_table[slot] == hash_table[slot]:
                    slot = (slot + np.uint64(1)) & np.uint64((1 << hash_bits) - 1)
                if hash_table[slot] == value:
                    continue
                hash_table[slot] = value
            if value != value:
                missing_count += 1
            elif value == 0:
                zero_count += 1
            else:
                values[value_count + column_value_count] = value
                column_value_count += 1
                if 0 < limit < column_value_count:
                    break
        counts[position, 0] = column_value_count
        counts[position, 1] = zero_count
        counts[position, 2] = missing_count
        value_count += column_value_count
    return values[:value_count], counts


@exact_inline
def _compute_midpoint(low: float, high: float) -> float:
    """Return a midpoint in [`low`, `high`), even if they are adjacent floats or their sum would overflow."""
    middle = low / 2 + high / 2
    return middle if low <= middle < high else low


@exact_inline
def _count_distinct(
    sorted_values: np.ndarray,
    start: int,
    stop: int,
    zero_count: int,
    distinct_values: np.ndarray,
    frequencies: np.ndarray,
) -> int:
    """Return the distinct value count of `sorted_values[start:stop]` and `zero_count` zeros.

    The values are written to `distinct_values`, and their counts to `frequencies`.
    """
    distinct_count = 0
    for index in range(start, stop + 1):
        if zero_count and (index == stop or sorted_values[index] > 0):
            distinct_values[distinct_count] = 0.0
            frequencies[distinct_count] = zero_count
            distinct_count = distinct_count + 1
            zero_count = 0
        if index < stop:
            if distinct_count == 0 or distinct_values[distinct_count - 1] != sorted_values[index]:
                distinct_values[distinct_count] = sorted_values[index]
                frequencies[distinct_count] = 0
                distinct_count += 1
            frequencies[distinct_count - 1] += 1
    return distinct_count


@exact_inline
def _compute_equi_depth_cuts(
    distinct_values: np.ndarray,
    frequencies: np.ndarray,
    distinct_count: int,
    max_bins: int,
    cuts: np.ndarray,
    cut_offset: Any,
) -> int:
    """Write the cuts of at most `max_bins` equi-depth bins to `cuts[cut_offset:]`, and return their count.

    A value that is frequent enough to fill a bin gets its own, and the other values share the remaining bins evenly.
    """
    total_frequency = heavy_count = remaining_frequency = cut_count = bin_frequency = 0
    for index in range(distinct_count):
        total_frequency += frequencies[index]
    for index in range(distinct_count):
        heavy_count += frequencies[index] * max_bins >= total_frequency
        remaining_frequency += 0 if frequencies[index] * max_bins >= total_frequency else frequencies[index]
    for index in range(distinct_count - 1):
        is_heavy = frequencies[index] * max_bins >= total_frequency
        heavy_count = heavy_count - is_heavy
        bin_frequency = bin_frequency + (0 if is_heavy else frequencies[index])
        is_full = (
            is_heavy
            or frequencies[index + 1] * max_bins >= total_frequency
            or bin_frequency * (max_bins - cut_count - heavy_count) >= remaining_frequency
        )
        if (is_full or distinct_count <= max_bins) and cut_count < max_bins - 1:
            cuts[cut_offset + cut_count] = _compute_midpoint(distinct_values[index], distinct_values[index + 1])
            cut_count = cut_count + 1
            remaining_frequency = remaining_frequency - bin_frequency
            bin_frequency = 0
    return cut_count


@exact_kernel
def _compute_cuts(
    values: np.ndarray, starts: np.ndarray, zero_counts: np.ndarray, max_bin_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated cuts of all features, and each feature's (cut count, distinct value count)."""
    cuts = np.empty(starts[-1] - starts[0])
    counts = np.empty((len(zero_counts), 2), np.int64)
    cut_count = np.int64(0)
    distinct_values = np.empty(len(cuts) + 1)
    frequencies = np.empty(len(cuts) + 1, np.int64)
    for feature in range(len(zero_counts)):
        start = starts[feature]
        stop = starts[feature + 1]
        if 1 < stop - start < _MIN_NUMPY_SORT_LENGTH:
            values[start:stop].sort()
        counts[feature, 1] = _count_distinct(values, start, stop, zero_counts[feature], distinct_values, frequencies)
        counts[feature, 0] = _compute_equi_depth_cuts(
            distinct_values, frequencies, counts[feature, 1], max_bin_counts[feature], cuts, cut_count
        )
        cut_count += counts[feature, 0]
    return cuts[:cut_count], counts


def _map_and_concatenate(count: int, cost: float, function: Callable[[int, int], Any]) -> list[np.ndarray]:
    return [np.concatenate(chunks) for chunks in zip(*threads.map_even_ranges(count, function, cost), strict=True)]


def _scan_in_threads(columns: Any, column_indices: np.ndarray, row_count: int, limits: np.ndarray) -> _ColumnScan:
    return _ColumnScan(
        *_map_and_concatenate(
            len(column_indices),
            row_count,
            lambda start, stop: _scan_columns(columns, column_indices[start:stop], row_count, limits[start:stop]),
        )
    )


def _merge_scans(scans: list[_ColumnScan], limits: np.ndarray) -> _ColumnScan:
    """Merge `scans` of distinct values, keeping at most `limits[column] + 1` values for each column."""
    column_indices = np.arange(len(limits))
    counts = np.sum([scan.counts for scan in scans], axis=0)
    value_columns = np.concatenate([np.repeat(column_indices, scan.counts[:, 0]) for scan in scans])
    values = np.concatenate([scan.values for scan in scans])
    order = np.lexsort((values, value_columns))
    value_columns = value_columns[order]
    values = values[order]
    is_new = (np.diff(value_columns, prepend=-1) != 0) | (values != np.roll(values, 1))
    value_columns = value_columns[is_new]
    values = values[is_new]
    is_within_limit = (
        np.arange(len(value_columns)) - np.searchsorted(value_columns, column_indices)[value_columns]
        <= limits[value_columns]
    )
    counts[:, 0] = np.bincount(value_columns[is_within_limit], minlength=len(column_indices))
    return _ColumnScan(values[is_within_limit], counts)


def _scan_distinct_values(
    X: Block, rows: np.ndarray, feature_start: int, feature_stop: int, limits: np.ndarray
) -> _ColumnScan:
    column_indices = np.arange(feature_stop - feature_start)
    if X.is_resident:
        return _scan_in_threads(
            _select_columns(X, rows, feature_start, feature_stop), column_indices, len(rows), limits
        )
    scans = [_ColumnScan(np.zeros(0), np.zeros((len(column_indices), 3), np.int64))]
    for chunk_index, (_, chunk_rows, block) in enumerate(X.iterate_selected_chunks(rows)):
        scans.append(
            _scan_in_threads(
                _select_columns(block, chunk_rows.astype(rows.dtype), feature_start, feature_stop),
                column_indices,
                len(chunk_rows),
                limits,
            )
        )
        if chunk_index % _MERGE_INTERVAL_CHUNKS == 0:
            scans = [_merge_scans(scans, limits)]
            if (scans[0].counts[:, 0] > limits).all():
                break
    return _merge_scans(scans, limits)


def _scan_sampled_values(
    X: Block, sample: np.ndarray, feature_start: int, feature_stop: int, column_indices: np.ndarray
) -> _ColumnScan:
    if not X.is_resident:
        X = load_subset(X, sample, np.arange(feature_start, feature_stop))
        sample, feature_start, feature_stop = (
            np.arange(len(sample), dtype=sample.dtype),
            0,
            feature_stop - feature_start,
        )
    return _scan_in_threads(
        _select_columns(X, sample, feature_start, feature_stop),
        column_indices,
        len(sample),
        np.zeros(len(column_indices), np.int64),
    )


def _compute_global_edges(
    comm: Communicator, scan: _ColumnScan, max_bin_counts: np.ndarray
) -> tuple[BinEdges, np.ndarray]:
    """Return the edges of the scanned columns, and their distinct value counts. Collective.

    Each rank pools all ranks' values for one range of the columns.
    """
    (values, counts) = scan
    bounds = threads.compute_even_bounds(len(max_bin_counts), comm.size)
    if comm.size > 1:
        split_indices = compute_starts(counts[:, 0])[bounds[1:-1]]
        value_columns = np.repeat(np.arange(len(max_bin_counts)), counts[:, 0])
        value_columns, values = (
            np.concatenate(comm.alltoall(np.split(array, split_indices))) for array in (value_columns, values)
        )
        values = values[np.argsort(value_columns, kind="stable")]
    local_columns = slice(bounds[comm.rank], bounds[comm.rank + 1])
    lengths, zero_counts, _ = comm.allreduce_sum_inplace(counts)[local_columns].T.copy()
    starts = compute_starts(lengths)

    def compute_range_cuts(feature_start: int, feature_stop: int) -> tuple[np.ndarray, np.ndarray]:
        for column in feature_start + np.flatnonzero(lengths[feature_start:feature_stop] >= _MIN_NUMPY_SORT_LENGTH):
            values[starts[column] : starts[column + 1]].sort()
        return _compute_cuts(
            values,
            starts[feature_start : feature_stop + 1],
            zero_counts[feature_start:feature_stop],
            max_bin_counts[local_columns][feature_start:feature_stop],
        )

    cuts, global_counts = map(
        comm.allgatherv, _map_and_concatenate(len(lengths), 8 * len(values) / max(1, len(lengths)), compute_range_cuts)
    )
    return BinEdges(global_counts[:, 0], cuts, counts[:, 2] > 0), global_counts[:, 1]


def _replace_edges(edges: BinEdges, column_indices: np.ndarray, new_edges: BinEdges) -> BinEdges:
    """Return `edges` with those of `column_indices` replaced by `new_edges`, and marked as possibly missing."""
    is_unchanged = np.ones(len(edges.cut_counts), bool)
    is_unchanged[column_indices] = False
    cut_counts = edges.cut_counts.copy()
    has_missing = edges.has_missing.copy()
    cut_counts[column_indices] = new_edges.cut_counts
    # Not every row of these columns was scanned, so values may be missing.
    has_missing[column_indices] = True
    cuts = np.empty(cut_counts.sum())
    is_old_cut = np.repeat(is_unchanged, cut_counts)
    cuts[is_old_cut] = edges.cuts[np.repeat(is_unchanged, edges.cut_counts)]
    cuts[~is_old_cut] = new_edges.cuts
    return BinEdges(cut_counts, cuts, has_missing)


def _ensure_one_cut(edges: BinEdges) -> BinEdges:
    """Add a cut at 0 for each feature with no cut: it has many distinct values, but the sample missed them."""
    has_no_cut = edges.cut_counts == 0
    return BinEdges(
        edges.cut_counts + has_no_cut,
        np.insert(edges.cuts, compute_starts(edges.cut_counts)[:-1][has_no_cut], 0),
        edges.has_missing,
    )


def _compute_default_bin_counts(entry_counts: np.ndarray, min_bins: int) -> np.ndarray:
    """Return each feature's maximum bin count: `BYTE_BINS`, unless the total exceeds `DEFAULT_MAX_TOTAL_BINS`.

    In that case, the counts are proportional to `entry_counts`, and at least `min_bins`.
    """
    if np.minimum(entry_counts, BYTE_BINS).sum() <= DEFAULT_MAX_TOTAL_BINS:
        return np.full(len(entry_counts), BYTE_BINS)
    entries_per_bin = 2
    while (limits := np.clip(entry_counts // entries_per_bin, min_bins, BYTE_BINS)).sum() - min_bins * len(
        entry_counts
    ) > DEFAULT_MAX_TOTAL_BINS:
        entries_per_bin *= 2
    return limits


def _group_features(sizes: np.ndarray, max_group_size: int) -> Iterator[tuple[int, int]]:
    return pairwise(
        [*np.flatnonzero(np.diff(compute_starts(sizes)[:-1] // max_group_size, prepend=-1)).tolist(), len(sizes)]
    )


def find_edges(comm: Communicator, shard: Shard, rows: np.ndarray, max_bins: int | None, seed: int) -> BinEdges:
    """Return the bin edges of every feature, computed only from each rank's `rows` of `shard`. Collective."""
    X = shard.X
    row_counts = comm.allgather(len(rows))
    sample_size = min(sum(row_counts), _SAMPLE_ROWS_PER_BIN * max(max_bins or 0, BYTE_BINS))
    sample_positions = np.sort(np.random.default_rng(seed).choice(sum(row_counts), sample_size, replace=False)) - sum(
        row_counts[: comm.rank]
    )
    sampled_rows = rows[sample_positions[(sample_positions >= 0) & (sample_positions < len(rows))]]
    entry_counts = comm.allreduce_sum_inplace(count_minor_entries(X))
    max_group_size = _VALUES_PER_GROUP * comm.size
    if X.is_dense:
        groups = _group_features(np.full(X.minor_size, sample_size), max_group_size)
        min_bins = _MIN_DENSE_BINS
    else:
        groups = _group_features(entry_counts + 1, max(max_group_size, entry_counts.sum() // _SPARSE_GROUP_COUNT))
        min_bins = 2
    max_bin_counts = (
        np.full(X.minor_size, min(max_bins, shard.row_count + 1))
        if max_bins
        else _compute_default_bin_counts(entry_counts, min_bins)
    )
    group_edges = [BinEdges(np.zeros(0, np.int64), np.zeros(0), np.zeros(0, bool))]
    for feature_start, feature_stop in groups:
        group_max_bins = max_bin_counts[feature_start:feature_stop]
        edges, distinct_counts = _compute_global_edges(
            comm, _scan_distinct_values(X, rows, feature_start, feature_stop, group_max_bins), group_max_bins
        )
        if len(over_limit_columns := np.flatnonzero(distinct_counts > group_max_bins)):
            # Reserve one of a byte's 256 codes for missing values.
            group_max_bins = group_max_bins[over_limit_columns] - (group_max_bins[over_limit_columns] == BYTE_BINS)
            sampled_edges, _ = _compute_global_edges(
                comm,
                _scan_sampled_values(X, sampled_rows, feature_start, feature_stop, over_limit_columns),
                group_max_bins,
            )
            edges = _replace_edges(edges, over_limit_columns, _ensure_one_cut(sampled_edges))
        group_edges.append(edges)
    edges = BinEdges(*map(np.concatenate, zip(*group_edges, strict=True)))
    if not (categorical_features := sorted(shard.features.levels)):
        return edges
    cuts = [np.arange(1, len(shard.features.levels[feature])) - 0.5 for feature in categorical_features]
    level_edges = BinEdges(
        np.array([len(feature_cuts) for feature_cuts in cuts]), np.concatenate(cuts), edges.has_missing
    )
    return _replace_edges(edges, np.array(categorical_features), level_edges)
