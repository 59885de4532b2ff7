"""On-disk dense and sparse matrices, read by ranges of rows or columns."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import Any

import numpy as np

from mpilin.errors import InputError
from mpilin.io.formats.stored_array import AbsentDataError, StoredArray
from mpilin.io.source import BATCH_ENTRIES, DataStatistics
from mpilin.io.validation import array_checks
from mpilin.linalg.reshape import slice_minor, stack_blocks, transpose_block
from mpilin.linalg.storage.blocks import INDEX_DTYPE, Block, make_sparse

_CHUNK_ENTRIES = 1 << 20  # indices checked and narrowed at a time


class StoredMatrix(ABC):
    """An on-disk matrix. Its `size`, the range of its positions, is its entry count plus its row count."""

    is_column_major = False  # whether columns are cheaper to read than rows
    supports_direct_read = False  # whether any range of rows can be read at disk speed

    def __init__(self, name: str, shape: tuple[int, int], entry_count: int, stored_dtype: np.dtype) -> None:
        array_checks.check_shape(shape, name)
        self.name = name
        self.shape = shape
        self.entry_count = entry_count
        self.dtype = array_checks.choose_value_dtype(stored_dtype, name)
        self.size = entry_count + shape[0]
        self.allow_missing = False
        self.is_row_ignored: Callable[[np.ndarray], np.ndarray] | None = None  # row indices -> mask of unchecked rows

    def compute_statistics(self) -> DataStatistics:
        """Return the exact statistics for sparse storage with 4-byte indices, without reading data."""
        return DataStatistics(*self.shape, self.entry_count, False, 4 + self.dtype.itemsize, True)

    def find_row_index(self, position: int) -> int:
        """Return the index of the first row that starts at or after `position`, which is from 0 to `size`."""
        return -(-position * self.shape[0] // max(self.size, 1))

    def choose_batch_size(self) -> int:
        """Return the number of positions to read per batch."""
        return BATCH_ENTRIES

    @abstractmethod
    def read_rows(self, start: int, stop: int) -> Block:
        """Return rows `start` to `stop` as a validated row-major block."""

    def read_columns(self, partition_index: int, partition_count: int) -> Block:
        """Return column range `partition_index` of `partition_count` as a column-major block."""
        raise TypeError(f"{self.name} is read by rows")

    def should_read_by_columns(self, rank_count: int) -> bool:
        """Return whether `rank_count` ranks should each read a column range and then redistribute by rows."""
        return self.is_column_major

    def _scan_values(self, values: np.ndarray) -> tuple[bool, bool]:
        return array_checks.scan_values(values, self.allow_missing)

    def _make_locator(
        self, first_row: int, first_column: int = 0, is_column_major: bool = False
    ) -> array_checks.BlockLocator:
        return array_checks.BlockLocator(self.name, first_row, first_column, is_column_major, self.is_row_ignored)

    def has_column_shards(self, partition_count: int) -> bool:
        """Return whether `partition_count` column ranges can be read independently."""
        return self.is_column_major

    def read_column_shard(self, partition_index: int, partition_count: int) -> Block:
        """Return column range `partition_index` of `partition_count` as a row-major block.

        A subclass that has column shards overrides this or `read_columns`.
        """
        return transpose_block(self.read_columns(partition_index, partition_count))


class StoredDense(StoredMatrix):
    """A dense array as a matrix, with the axes after the first flattened.

    With `has_reversed_axes`, as in MATLAB files, rows lie along the last axis.
    """

    def __init__(self, name: str, array: StoredArray, has_reversed_axes: bool = False) -> None:
        shape = array.shape
        chunk_shape = array.chunks or (1,) * len(array.shape)
        self._array = array
        self._has_reversed_axes = has_reversed_axes
        array.content_type = "varying"
        array.row_axis = len(shape) - 1 if has_reversed_axes else 0
        shape, self._chunk_shape = (shape[::-1], chunk_shape[::-1]) if has_reversed_axes else (shape, chunk_shape)
        self.supports_direct_read = array.supports_direct_read and not has_reversed_axes
        super().__init__(name, (shape[0], math.prod(shape[1:])), math.prod(shape), array.dtype)

    def should_read_by_columns(self, rank_count: int) -> bool:
        """Return whether chunks span so many rows that several ranks would decompress each one if reading by rows."""
        return (
            rank_count > 1
            and self.has_column_shards(rank_count)
            and self._chunk_shape[0] > max(1, self.shape[0] / rank_count / 2)
        )

    def has_column_shards(self, partition_count: int) -> bool:
        """Return whether the array is 2-D and at least `partition_count` chunks wide."""
        return len(self._chunk_shape) == 2 and self.shape[1] >= self._chunk_shape[1] * partition_count

    def compute_statistics(self) -> DataStatistics:
        """Return the exact statistics for dense storage, without reading data."""
        return super().compute_statistics()._replace(is_dense=True, bytes_per_entry=self.dtype.itemsize)

    def choose_batch_size(self) -> int:
        """Return the positions per batch: a multiple of the chunk height in rows, unless that is too large."""
        band_size = self._chunk_shape[0] * (self.shape[1] + 1)
        return min(band_size * max(1, BATCH_ENTRIES // band_size), max(32 * BATCH_ENTRIES, self.shape[1] + 1))

    def _read_slices(self, *slices: slice) -> np.ndarray:
        if not self._has_reversed_axes:
            return self._array[slices]
        full_slices = [slice(None)] * (len(self._array.shape) - len(slices))
        return self._array[(*full_slices, *slices[::-1])].T

    def read_rows(self, start: int, stop: int) -> Block:
        """Return rows `start` to `stop` as a validated dense block."""
        value_flags: array_checks.ValueFlags = ()
        if self._has_reversed_axes:
            values = self._read_slices(slice(start, stop))
        elif self.dtype.kind == "f":
            values, value_flags = self._array.read_rows(start, stop, self.dtype, self._scan_values)
        else:  # integers are always finite, so they need no scan
            values, _ = self._array.read_rows(start, stop, self.dtype, len)
        values = values.reshape(stop - start, self.shape[1])
        return array_checks.validate_dense(values, self._make_locator(start), self.allow_missing, value_flags)

    def read_columns(self, partition_index: int, partition_count: int) -> Block:
        """Return the transpose of `read_column_shard`, a column-major block."""
        return transpose_block(self.read_column_shard(partition_index, partition_count))

    def read_column_shard(self, partition_index: int, partition_count: int) -> Block:
        """Return all rows of column range `partition_index` of `partition_count`, aligned to chunk boundaries."""
        column_count = self.shape[1]
        chunk_columns = self._chunk_shape[1]
        start, stop = (
            min(column_count, -(-column_count // chunk_columns) * bound_index // partition_count * chunk_columns)
            for bound_index in (partition_index, partition_index + 1)
        )
        values = self._read_slices(slice(None), slice(start, stop))
        return array_checks.validate_dense(values, self._make_locator(0, start), self.allow_missing)


def _check_sparse_members(name: str, **arrays: Any) -> None:
    for member, array in arrays.items():
        if len(getattr(array, "shape", None) or ()) != 1 or (member != "data" and array.dtype.kind not in "iu"):
            raise InputError(f"{name}/{member} must be a 1-D array of {'numbers' if member == 'data' else 'integers'}")


def _as_shape(name: str, shape: Any) -> tuple[int, int]:
    if np.shape(shape) != (2,) or np.asarray(shape).dtype.kind not in "iu" or min(shape[:]) < 0:
        raise InputError(f"{name} needs a shape of two non-negative integers")
    return int(shape[0]), int(shape[1])


class StoredSparse(StoredMatrix):
    """An on-disk CSR matrix, or CSC if `is_column_major`."""

    def __init__(
        self,
        name: str,
        shape: Any,
        data: StoredArray,
        indices: StoredArray,
        indptr: StoredArray | np.ndarray,
        is_column_major: bool,
    ) -> None:
        _check_sparse_members(name, data=data, indices=indices, indptr=indptr)
        shape = _as_shape(name, shape)
        array_checks.check_shape(shape, name)
        self._data = data
        self._indices = indices
        self._indptr = indptr
        self.is_column_major = is_column_major
        self.supports_direct_read = not is_column_major and data.supports_direct_read and indices.supports_direct_read
        self._major_size, self._minor_size = shape[::-1] if is_column_major else shape
        if indptr.shape != (self._major_size + 1,):
            raise InputError(f"{name}/indptr has shape {indptr.shape}, but {shape} needs {self._major_size + 1}")
        entry_count = self._read_indptr_entry(self._major_size)
        if self._read_indptr_entry(0) != 0 or not 0 <= entry_count <= min(data.shape[0], indices.shape[0]):
            raise InputError(f"{name}/indptr must run from 0 to the length of data and indices")
        if self._minor_size > np.iinfo(INDEX_DTYPE).max:
            raise InputError(
                f"{name} has {self._minor_size:,} rows; the limit for CSC is {np.iinfo(INDEX_DTYPE).max:,}"
            )
        super().__init__(name, shape, entry_count, data.dtype)

    def _read_indptr_entry(self, major_index: int) -> int:
        return int(self._indptr[major_index : major_index + 1][0])

    def _find_major_index(self, position: int) -> int:
        if position >= self.entry_count + self._major_size:
            return self._major_size
        return (
            bisect_left(
                range(self._major_size),
                position,
                key=lambda major_index: self._read_indptr_entry(major_index) + major_index,
            )
            if position
            else 0
        )

    def find_row_index(self, position: int) -> int:
        """Return the first row at or after `position`: by bisecting indptr for CSR, and proportionally for CSC."""
        return super().find_row_index(position) if self.is_column_major else self._find_major_index(position)

    def choose_batch_size(self) -> int:
        """Return the positions per batch, more for CSC, where each batch of rows costs a pass over all columns."""
        return BATCH_ENTRIES * (16 if self.is_column_major else 1)

    def _read_major_range(self, start: int, stop: int, locator: array_checks.BlockLocator) -> Block:
        starts = self._indptr[start : stop + 1].astype(np.int64)
        if stop < start or (starts[1:] < starts[:-1]).any() or not 0 <= starts[0] <= starts[-1] <= self.entry_count:
            raise InputError(f"{self.name}/indptr decreases somewhere between entries {start} and {stop}")
        entry_start = int(starts[0])
        entry_stop = int(starts[-1])
        starts -= entry_start
        self._check_entries_present(entry_start, entry_stop)
        indices = self._read_indices(starts, entry_start, entry_stop, locator)
        values, value_flags = self._data.read_rows(entry_start, entry_stop, self.dtype, self._scan_values)
        return array_checks.validate_sparse(
            starts, indices, values, self._minor_size, locator, self.allow_missing, value_flags
        )

    def _check_entries_present(self, entry_start: int, entry_stop: int) -> None:
        """Raise `AbsentDataError`, naming the affected rows or columns, if data or indices have a gap in this range."""
        for array in (self._data, self._indices):
            if entry_start < entry_stop and (gap := array.find_gap(entry_start, entry_stop)):
                start = bisect_right(range(self._major_size), gap.start, key=self._read_indptr_entry) - 1
                stop = bisect_left(
                    range(self._major_size), min(gap.stop, self.entry_count), key=self._read_indptr_entry
                )
                raise AbsentDataError(
                    array.name, gap._replace(start=start, stop=stop), "columns" if self.is_column_major else "rows"
                )

    def _read_indices(
        self, starts: np.ndarray, entry_start: int, entry_stop: int, locator: array_checks.BlockLocator
    ) -> np.ndarray:
        if self._indices.dtype in (np.int32, INDEX_DTYPE):  # no copy; viewed as unsigned, a negative index is too large
            stored_indices, chunk_maxima = self._indices.read_rows(
                entry_start, entry_stop, self._indices.dtype, lambda chunk: chunk.view(INDEX_DTYPE).max(initial=0)
            )
            if max(chunk_maxima) >= min(self._minor_size, 1 << 31):
                array_checks.check_indices(starts, stored_indices, self._minor_size, locator)
            return stored_indices
        indices = np.empty(entry_stop - entry_start, INDEX_DTYPE)
        for chunk_start in range(entry_start, entry_stop, _CHUNK_ENTRIES):
            chunk = self._indices[chunk_start : min(chunk_start + _CHUNK_ENTRIES, entry_stop)]
            array_checks.check_indices(starts, chunk, self._minor_size, locator, chunk_start - entry_start)
            indices[chunk_start - entry_start : chunk_start - entry_start + len(chunk)] = chunk
        return indices

    def read_columns(self, partition_index: int, partition_count: int) -> Block:
        """Return column range `partition_index` of a CSC matrix, from `partition_count` ranges of equal cost."""
        start, stop = (
            self._find_major_index(-(-(self.entry_count + self._major_size) * bound_index // partition_count))
            for bound_index in (partition_index, partition_index + 1)
        )
        return self._read_major_range(start, stop, self._make_locator(0, start, is_column_major=True))

    def read_rows(self, start: int, stop: int) -> Block:
        """Return rows `start` to `stop` as a validated CSR block; for CSC, this scans all columns."""
        if not self.is_column_major:
            return self._read_major_range(start, stop, self._make_locator(start))
        if start == stop:  # an empty range needs no pass over the columns
            return make_sparse(np.zeros(1, np.int64), np.zeros(0, INDEX_DTYPE), None, self.shape[1])
        partition_count = 1 + self.entry_count // BATCH_ENTRIES
        return transpose_block(
            stack_blocks(
                [
                    slice_minor(self.read_columns(partition_index, partition_count), start, stop)
                    for partition_index in range(partition_count)
                ]
            )
        )


class StoredCoo(StoredMatrix):
    """An on-disk COO matrix, in which reading any range of rows scans all entries."""

    def __init__(self, name: str, shape: Any, data: Any, row: Any, col: Any) -> None:
        _check_sparse_members(name, data=data, row=row, col=col)
        if not data.shape == row.shape == col.shape:
            raise InputError(f"{name}: data, row and col must have the same length")
        self._arrays = data, row, col
        super().__init__(name, _as_shape(name, shape), data.shape[0], data.dtype)

    def choose_batch_size(self) -> int:
        """Return a large number of positions per batch, since each batch scans all entries."""
        return 16 * BATCH_ENTRIES

    def read_rows(self, start: int, stop: int) -> Block:
        """Return rows `start` to `stop` as a validated CSR block, by filtering all entries in chunks."""
        selected_chunks = []
        for chunk_start in range(0, max(self.entry_count, 1), _CHUNK_ENTRIES):
            data, row, col = (array[chunk_start : chunk_start + _CHUNK_ENTRIES] for array in self._arrays)
            is_out_of_range = (row < 0) | (row >= self.shape[0]) | (col < 0) | (col >= self.shape[1])
            for invalid_index in np.flatnonzero(is_out_of_range)[:1]:
                raise InputError(
                    f"{self.name}: row {row[invalid_index]}, column {col[invalid_index]} "
                    f"is out of range for {self.shape}"
                )
            is_selected = (row >= start) & (row < stop)
            selected_chunks.append((data[is_selected], row[is_selected].astype(np.int64) - start, col[is_selected]))
        data, row, col = map(np.concatenate, zip(*selected_chunks, strict=True))
        order = np.argsort(row, kind="stable")
        starts = np.searchsorted(row[order], np.arange(stop - start + 1))
        locator = self._make_locator(start)
        return array_checks.validate_sparse(starts, col[order], data[order], self.shape[1], locator, self.allow_missing)
