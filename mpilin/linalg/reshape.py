"""Structural operations on blocks: transposing, selecting, stacking and renumbering."""

from collections.abc import Sequence

import numpy as np

from mpilin.jit.compile import kernel
from mpilin.jit.intrinsics import prefetch
from mpilin.linalg.products import sum_partials
from mpilin.linalg.storage.blocks import (
    INDEX_DTYPE,
    Block,
    Sparse,
    compute_balanced_bounds,
    compute_thread_bounds,
    count_entries,
    get_major_size,
    get_values,
    make_dense,
    make_sparse,
    overridable,
)
from mpilin.parallel import threads

_SCATTER_PREFETCH_ENTRIES = 32  # prefetch distance, in entries, for writes to a transposed block
_PREFETCH_RANGE_COUNT = 4  # prefetch distance, in ranges, of `_copy_ranges`
_CACHE_LINE_BYTES = 64
_TILE_SIZE = 32  # side of a dense tile that stays in the L1 cache while it is transposed


def compute_starts(lengths: np.ndarray) -> np.ndarray:
    """Return the int64 prefix sums of `lengths`, starting at 0: one more element than `lengths` has."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=starts[1:])
    return starts


def _allocate_entries(block: Block, entry_count: int) -> tuple[np.ndarray, np.ndarray | None]:
    return np.empty(entry_count, INDEX_DTYPE), None if block.is_ones else np.empty(entry_count, block.values.dtype)


@kernel
def _count_indices(block: Block, start: int, stop: int, counts: np.ndarray) -> None:
    for entry_index in range(np.uint64(start), np.uint64(stop)):
        block.prefetch_target(entry_index, counts, 1)
        counts[block.indices[entry_index]] += 1


def _count_indices_by_thread(block: Block, bounds: Sequence[int]) -> list[np.ndarray]:
    def count_range(first: int, last: int) -> np.ndarray:
        counts = np.zeros(block.minor_size, np.uint32)
        _count_indices(block, block.starts[first], block.starts[last], counts)
        return counts

    return threads.map_ranges(bounds, count_range)


def _sum_counts(counts: list[np.ndarray]) -> np.ndarray:
    total = np.zeros(len(counts[0]), np.int64)

    def add_counts(total: np.ndarray, *partials: np.ndarray) -> None:
        for partial in partials:
            total += partial

    threads.map_slices(add_counts, (total, *counts), cost=len(counts) / 2)
    return total


@overridable
def count_minor_entries(block: Block) -> np.ndarray:
    """Return the number of stored entries at each minor index."""
    if block.stores_every_entry:
        return np.full(block.minor_size, get_major_size(block))
    return _sum_counts(_count_indices_by_thread(block, compute_thread_bounds(block, block.minor_size)))


def find_used_indices(block: Block) -> tuple[np.ndarray, np.ndarray]:
    """Return the minor indices that have stored entries, and the number of entries at each."""
    # These uint32 counts take half the memory of those of `count_minor_entries`.
    counts = sum_partials(_count_indices_by_thread(block, compute_thread_bounds(block, block.minor_size)))
    indices = np.flatnonzero(counts != 0)
    return indices, counts[indices]


@kernel
def _scatter_transposed(
    block: Block, first: int, last: int, cursors: np.ndarray, indices: np.ndarray, values: np.ndarray | None
) -> None:
    last_entry = np.uint64(len(indices) - 1)
    for major_index in range(first, last):
        block.prefetch_sequential(major_index)
        start, stop = block.get_span(major_index)
        for entry_index in range(start, stop):
            index, value = block.get_entry(major_index, entry_index)
            block.prefetch_target(entry_index, cursors, 1)
            prefetch_index = cursors[block.indices[min(entry_index + np.uint64(_SCATTER_PREFETCH_ENTRIES), last_entry)]]
            prefetch(indices, prefetch_index)
            if values is not None:
                prefetch(values, prefetch_index)
            target = np.uint64(cursors[index])
            cursors[index] += 1
            indices[target] = major_index
            if values is not None:
                values[target] = value


@kernel
def _transpose_tiles(values: np.ndarray, first: int, last: int, out: np.ndarray) -> None:
    for minor_start in range(first, last, _TILE_SIZE):
        for major_start in range(0, len(values), _TILE_SIZE):
            for major_index in range(major_start, min(major_start + _TILE_SIZE, len(values))):
                for prefetch_index in range(
                    minor_start + _TILE_SIZE, minor_start + 2 * _TILE_SIZE, _CACHE_LINE_BYTES // values.itemsize
                ):
                    prefetch(values, major_index * values.shape[1] + prefetch_index)
            for index in range(np.uint64(minor_start), np.uint64(min(minor_start + _TILE_SIZE, last))):
                for major_index in range(np.uint64(major_start), np.uint64(min(major_start + _TILE_SIZE, len(values)))):
                    out[index, major_index] = values[major_index, index]


def transpose_array(values: np.ndarray) -> np.ndarray:
    """Return a C-contiguous copy of `values.T`, computed in tiles on multiple threads."""
    out = np.empty(values.shape[::-1], values.dtype)
    if len(out) > _TILE_SIZE:
        threads.map_even_ranges(len(out), lambda first, last: _transpose_tiles(values, first, last, out), len(values))
    else:
        threads.map_even_ranges(
            len(values),
            lambda first, last: _transpose_tiles(values[first:last], 0, len(out), out[:, first:last]),
            len(out),
        )
    return out


@overridable
def transpose_block(block: Block) -> Block:
    """Return `block` with its major and minor axes swapped. Each new major slice is sorted by minor index."""
    if block.is_dense:
        return make_dense(transpose_array(block.values))
    bounds = compute_thread_bounds(block, block.minor_size)
    counts = _count_indices_by_thread(block, bounds)
    starts = compute_starts(_sum_counts(counts))
    cursors = [starts[:-1].copy()]
    for thread_counts in counts[:-1]:
        cursors.append(cursors[-1] + thread_counts)
    indices, values = _allocate_entries(block, count_entries(block))
    threads.run_partitions(
        lambda partition_index: _scatter_transposed(
            block, bounds[partition_index], bounds[partition_index + 1], cursors[partition_index], indices, values
        ),
        len(counts),
    )
    return make_sparse(starts, indices, values, get_major_size(block))


@kernel
def _seek_index_per_major(block: Block, index: int) -> np.ndarray:
    out = np.empty(len(block.starts) - 1, np.int64)
    for major_index in range(len(out)):
        out[major_index] = block.seek_index(major_index, index)
    return out


@kernel
def _copy_ranges(source: np.ndarray, source_starts: np.ndarray, starts: np.ndarray, out: np.ndarray) -> None:
    for range_index in range(len(source_starts)):
        prefetch_index = source_starts[min(range_index + _PREFETCH_RANGE_COUNT, len(source_starts) - 1)]
        prefetch(source, prefetch_index)
        prefetch(source, prefetch_index + _CACHE_LINE_BYTES // source.itemsize)
        source_start = np.uint64(source_starts[range_index])
        target_start = np.uint64(starts[range_index])
        for offset in range(np.uint64(starts[range_index + 1] - starts[range_index])):
            out[target_start + offset] = source[source_start + offset]


def _take_entry_ranges(block: Block, source_starts: np.ndarray, source_stops: np.ndarray) -> Block:
    starts = compute_starts(source_stops - source_starts)
    indices, values = _allocate_entries(block, starts[-1])

    def copy_range(first: int, last: int) -> None:
        _copy_ranges(block.indices, source_starts[first:last], starts[first : last + 1], indices)
        if values is not None:
            _copy_ranges(block.values, source_starts[first:last], starts[first : last + 1], values)

    threads.map_ranges(compute_balanced_bounds(starts, threads.choose_partition_count(starts[-1] / 2)), copy_range)
    return make_sparse(starts, indices, values, block.minor_size)


@overridable
def take_major(block: Block, major_indices: np.ndarray) -> Block:
    """Return a block of the major slices at `major_indices`, in that order."""
    if block.is_dense:
        return make_dense(block.values.take(major_indices, axis=0))
    return _take_entry_ranges(block, block.starts[major_indices], block.starts[major_indices + 1])


@kernel
def _count_selected_entries(block: Block, first: int, last: int, index_map: np.ndarray, lengths: np.ndarray) -> None:
    for major_index in range(first, last):
        block.prefetch_sequential(major_index)
        start, stop = block.get_span(major_index)
        count = 0
        for entry_index in range(start, stop):
            count += index_map[block.indices[entry_index]] >= 0
        lengths[major_index] = count


@kernel
def _copy_selected_entries(
    block: Block, first: int, last: int, index_map: np.ndarray, indices: np.ndarray, values: np.ndarray | None
) -> None:
    count = np.uint64(0)
    capacity = np.uint64(len(indices))
    for major_index in range(first, last):
        block.prefetch_sequential(major_index)
        start, stop = block.get_span(major_index)
        for entry_index in range(start, stop):
            if count == capacity:
                return
            index, value = block.get_entry(major_index, entry_index)
            indices[count] = index_map[index]  # branchless: overwritten if the entry is not selected
            if values is not None:
                values[count] = value
            count += np.uint64(index_map[index] >= 0)


@kernel
def _take_dense_minor(values: np.ndarray, out: np.ndarray, minor_indices: np.ndarray) -> None:
    for major_index in range(len(values)):
        for new_index in range(len(minor_indices)):
            out[major_index, new_index] = values[major_index, minor_indices[new_index]]


@overridable
def take_minor(block: Block, minor_indices: np.ndarray) -> Block:
    """Return a block of the entries at `minor_indices`, in which index `minor_indices[k]` becomes k."""
    if block.is_dense:
        out = np.empty((get_major_size(block), len(minor_indices)), block.values.dtype)
        threads.map_slices(
            _take_dense_minor, (block.values, out), minor_indices.astype(np.uint64), cost=len(minor_indices)
        )
        return make_dense(out)
    index_map = np.full(block.minor_size, -1, np.int32)
    index_map[minor_indices] = np.arange(len(minor_indices))
    bounds = compute_thread_bounds(block)
    lengths = np.empty(get_major_size(block), np.int64)
    threads.map_ranges(bounds, lambda first, last: _count_selected_entries(block, first, last, index_map, lengths))
    starts = compute_starts(lengths)
    indices, values = _allocate_entries(block, starts[-1])

    def copy_range(first: int, last: int) -> None:
        entry_range = slice(starts[first], starts[last])
        _copy_selected_entries(
            block, first, last, index_map, indices[entry_range], None if values is None else values[entry_range]
        )

    threads.map_ranges(bounds, copy_range)
    return make_sparse(starts, indices, values, len(minor_indices))


@overridable
def load_subset(block: Block, row_indices: np.ndarray | None = None, column_indices: np.ndarray | None = None) -> Block:
    """Return a resident block of the ascending `row_indices` and of `column_indices` (default: all of each)."""
    block = block if row_indices is None else take_major(block, row_indices)
    return block if column_indices is None else take_minor(block, column_indices)


def slice_minor(block: Block, first: int, last: int) -> Block:
    """Return the entries at minor indices `first:last`, renumbered from 0. Each major slice must be sorted."""
    if block.is_packed:
        return take_minor(block, np.arange(first, last))
    if block.is_dense:
        return make_dense(block.values[:, first:last])
    sliced_block = _take_entry_ranges(block, *(_seek_index_per_major(block, int(bound)) for bound in (first, last)))
    np.subtract(sliced_block.indices, INDEX_DTYPE(first), out=sliced_block.indices)
    return sliced_block._replace(minor_size=int(last - first))


def to_sparse(block: Block) -> Block:
    """Convert `block` to `Sparse` storage, omitting the zeros of a `Dense` block."""
    if block.is_dense:
        major_indices, indices = np.nonzero(block.values)
        starts = compute_starts(np.bincount(major_indices, minlength=get_major_size(block)))
        return Sparse(starts, indices.astype(INDEX_DTYPE), block.values[major_indices, indices], block.minor_size)
    if block.is_ones:
        return Sparse(block.starts, block.indices, np.ones(len(block.indices), np.float32), block.minor_size)
    return block


def _concatenate_and_free(arrays: list[np.ndarray]) -> np.ndarray:
    """Concatenate `arrays`, removing each from the list once it is copied so that it can be freed."""
    out = np.empty((sum(map(len, arrays)), *arrays[0].shape[1:]), np.result_type(*{array.dtype for array in arrays}))
    stop = len(out)
    while arrays:
        array = arrays.pop()
        out[stop - len(array) : stop] = array
        stop -= len(array)
    return out


def stack_blocks(blocks: list[Block]) -> Block:
    """Concatenate `blocks` along the major axis. It empties the list, so that each is freed once it is copied."""
    minor_size = max(block.minor_size for block in blocks)
    if len(blocks) == 1:
        return blocks.pop()
    if len({type(block) for block in blocks}) > 1:
        blocks[:] = map(to_sparse, blocks)
    values = [array for array in map(get_values, blocks) if array is not None]
    lengths = [np.diff(block.starts) for block in blocks if not block.is_dense]
    indices = [block.indices for block in blocks if not block.is_dense]
    blocks.clear()
    if not indices:
        return make_dense(_concatenate_and_free(values))
    return make_sparse(
        compute_starts(_concatenate_and_free(lengths)),
        _concatenate_and_free(indices),
        _concatenate_and_free(values) if values else None,
        minor_size,
    )


@kernel
def _renumber_range(block: Block, start: int, stop: int, index_map: np.ndarray, out: np.ndarray) -> None:
    for entry_index in range(np.uint64(start), np.uint64(stop)):
        # In place, another thread may already have renumbered the lookahead entry, which only wastes a prefetch.
        block.prefetch_target(entry_index, index_map, 1)
        out[entry_index] = index_map[block.indices[entry_index]]


def build_index_map(indices: np.ndarray, minor_size: int) -> np.ndarray:
    """Return an array of length `minor_size` with k at `indices[k]`. Its other elements are uninitialised."""
    index_map = np.empty(minor_size, INDEX_DTYPE)
    index_map[indices] = np.arange(len(indices), dtype=INDEX_DTYPE)
    return index_map


def renumber_indices(block: Block, index_map: np.ndarray, minor_size: int, inplace: bool) -> Block:
    """Return `block` with each minor index k replaced by `index_map[k]`, and with the new `minor_size`."""
    indices = block.indices if inplace else np.empty_like(block.indices)
    threads.map_even_ranges(len(indices), lambda start, stop: _renumber_range(block, start, stop, index_map, indices))
    return block._replace(indices=indices, minor_size=int(minor_size))


@kernel
def _append_to_each_major(flat_values: np.ndarray, starts: np.ndarray, fill_value: np.ndarray) -> None:
    for major_index in range(len(starts) - 2, -1, -1):
        flat_values[starts[major_index + 1] + major_index] = fill_value[0]
        for entry_index in range(starts[major_index + 1] - 1, starts[major_index] - 1, -1):
            flat_values[entry_index + major_index] = flat_values[entry_index]


@overridable
def append_ones(block: Block, inplace: bool) -> Block:
    """Return `block` with one more minor index, whose value is 1 in every major slice.

    With `inplace`, the input block and all views of it become invalid.
    """
    major_size = get_major_size(block)
    starts = np.arange(major_size + 1) * block.minor_size if block.is_dense else block.starts

    def append_value(array: np.ndarray, fill_value: int) -> np.ndarray:
        if not (inplace and array.flags.owndata):
            array = array.copy()
        array.resize(starts[-1] + major_size, refcheck=False)
        _append_to_each_major(array, starts, np.array([fill_value], array.dtype))
        return array

    if block.is_dense:
        return make_dense(append_value(block.values, 1).reshape(major_size, block.minor_size + 1))
    values = None if block.is_ones else append_value(block.values, 1)
    return make_sparse(
        starts + np.arange(major_size + 1), append_value(block.indices, block.minor_size), values, block.minor_size + 1
    )


def append_columns(block: Block, columns: np.ndarray) -> Block:
    """Return a floating-point copy of the row-major `block` with the dense `columns` appended."""
    if block.is_ones and (columns != 1).any():
        block = to_sparse(block)
    values = get_values(block)
    added_count = columns.shape[1]
    dtype = np.result_type(np.float32 if values is None else values, np.float32)
    if block.is_dense:
        return make_dense(np.concatenate([block.values, columns], axis=1, dtype=dtype, casting="same_kind"))
    insert_indices = np.repeat(block.starts[1:], added_count)
    indices = np.insert(block.indices, insert_indices, np.tile(block.minor_size + np.arange(added_count), len(columns)))
    values = None if values is None else np.insert(values.astype(dtype, copy=False), insert_indices, columns.ravel())
    return make_sparse(
        block.starts + added_count * np.arange(len(columns) + 1), indices, values, block.minor_size + added_count
    )


@kernel
def _fill_dense(block: Block, major_indices: np.ndarray, index_map: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(major_indices)):
        start, stop = block.get_span(major_indices[row])
        for entry_index in range(start, stop):
            index, value = block.get_entry(major_indices[row], entry_index)
            if index_map[index] >= 0:
                out[row, index_map[index]] = value


@overridable
def to_dense_array(
    block: Block, major_indices: np.ndarray, indices: np.ndarray | None = None, dtype: type = np.float64
) -> np.ndarray:
    """Return a new dense array of the major slices at `major_indices` and the minor `indices` (default: all)."""
    if block.is_dense:
        values = block.values[major_indices] if indices is None else block.values[np.ix_(major_indices, indices)]
        return values.astype(dtype, copy=False)
    indices = np.arange(block.minor_size) if indices is None else indices
    index_map = np.full(block.minor_size, -1)
    index_map[indices] = np.arange(len(indices))
    out: np.ndarray = np.zeros((len(major_indices), len(indices)), dtype)
    _fill_dense(block, major_indices, index_map, out)
    return out
