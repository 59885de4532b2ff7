"""The `Block` protocol that every storage implements, and the dense, sparse and all-ones storages."""

from collections import namedtuple
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import Any, Self, TypeVar, cast

import numpy as np

from mpilin.jit.compile import exact_inline, inline, inline_methods
from mpilin.jit.intrinsics import prefetch
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator

F = TypeVar("F", bound=Callable[..., Any])

INDEX_DTYPE = np.uint32  # unsigned, so that numba omits the check for negative indices
CACHE_RESIDENT_SIZE = 1 << 19  # arrays of at most this many elements stay in cache and need no prefetching
_DENSE_ENTRY_COST = 0.2  # in memory accesses
_TARGET_PREFETCH_ENTRIES = 160  # entries processed during the latency of one load from memory
_SEQUENTIAL_PREFETCH_ENTRIES = 1024  # one page, at whose boundary the hardware prefetcher stops


class Block:
    """A rank's part of a matrix, as a sequence of *major slices*: rows if it is row-major, otherwise columns.

    Callers test the capabilities below, not the class. Operations are functions whose first argument is the block, and
    a storage replaces one that is `overridable` by defining a method of the same name.

    Attributes
    ----------
    minor_size : int
        The number of *minor indices*, or positions within a slice. Each occurs at most once in a slice.
    is_resident : bool
        Whether the block is a named tuple of arrays in memory, which kernels read through `kernel_methods`. Otherwise
        it is row-major, only its chunks are resident, and `is_dense` and `is_ones` describe those.
    is_dense : bool
        Whether `values` is a 2-D array of every entry. A block that is neither dense nor packed is compressed (CSR or
        CSC), with `starts`, `indices` and `values`.
    is_ones : bool
        Whether the block is compressed and has no `values`, because each stored entry is 1.
    is_packed : bool
        Whether entries are decoded from 2-bit codes. Products are then fast only by columns, and changing a column's
        values does not copy the codes.
    """

    minor_size: int
    is_resident = True
    is_dense = False
    is_ones = False
    is_packed = False
    values: np.ndarray
    starts: np.ndarray  # int64 offset of each major slice, from 0, followed by the entry count
    indices: np.ndarray

    # `inline_methods` registers only these with numba. `Dense` documents them.
    kernel_methods = (
        *("get_span", "get_entry", "seek_index", "get_slot", "is_scattered"),
        *("prefetch_major", "prefetch_entry", "prefetch_sequential", "prefetch_span", "prefetch_target"),
    )
    get_span: Callable[..., tuple[Any, Any]]
    get_entry: Callable[..., tuple[Any, Any]]
    seek_index: Callable[..., Any]
    get_slot: Callable[..., Any]
    is_scattered: Callable[..., bool]
    prefetch_major: Callable[..., None]
    prefetch_entry: Callable[..., None]
    prefetch_sequential: Callable[..., None]
    prefetch_span: Callable[..., None]
    prefetch_target: Callable[..., None]
    _replace: Callable[..., Self]
    _asdict: Callable[..., dict[str, Any]]

    @property
    def has_fast_entries(self) -> bool:
        """Whether generic kernels read the block at full speed, and its arrays can be sliced and sent to any rank."""
        return self.is_resident and not self.is_packed

    @property
    def stores_every_entry(self) -> bool:
        """Whether each major slice has an entry at every minor index."""
        return self.is_dense or self.is_packed

    def iterate_selected_chunks(self, row_indices: np.ndarray) -> Iterator[tuple[slice, np.ndarray, "Block"]]:
        """Yield `(slice of row_indices, those rows' indices in the chunk, chunk)`. `row_indices` must be ascending."""
        yield slice(0, len(row_indices)), row_indices, self

    def with_transform(self, transform: Callable[["Block"], "Block"]) -> "Block":
        """Return a block whose chunks pass through `transform`, which keeps their row count and may overwrite them."""
        return transform(self)

    def with_row_transform(self, transform: Callable[[slice, "Block"], "Block"]) -> "Block":
        """Return a block whose chunks pass through `transform(rows, chunk)`, which keeps their shape and storage."""
        return transform(slice(None), self)

    def check_errors(self, comm: Communicator) -> None:
        """Raise `InputError` on all ranks if any failed to re-read its block. Collective, unless `is_resident`."""


def overridable(function: F) -> F:
    """Return `function`, except that a block with a method of the same name calls that method instead."""
    name = function.__name__

    @wraps(function)
    def dispatch(block: Block, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(block), name, function)(block, *args, **kwargs)

    return cast(F, dispatch)


@inline
def _prefetch_range(array: np.ndarray, start: int, stop: int) -> None:
    for index in range(start, min(stop, start + 512), 16):
        prefetch(array, index)


@inline_methods
class Dense(namedtuple("Dense", "values minor_size"), Block):
    """A block that stores every entry, and the reference for the `kernel_methods` of every resident storage.

    The methods are inlined into numba kernels, and none is collective. A kernel reads any block with::

        start, stop = block.get_span(major_index)
        for entry_index in range(start, stop):
            index, value = block.get_entry(major_index, entry_index)

    The `prefetch_*` methods are cache hints, which a format may ignore.

    Attributes
    ----------
    values : ndarray of shape (major_size, minor_size)
        The entries, in C order.
    minor_size : int
        The number of minor indices: columns of a row-major block, or rows of a column-major one.
    """

    is_dense = True

    def get_span(self, major_index: int) -> tuple[Any, Any]:
        """Return the uint64 range `(start, stop)` of the entry indices of slice `major_index`."""
        return np.uint64(0), np.uint64(self.minor_size)

    def get_entry(self, major_index: int, entry_index: int) -> tuple[Any, Any]:
        """Return `(minor index, value)` for an `entry_index` within `get_span(major_index)`."""
        return entry_index, self.values[np.uint64(major_index), entry_index]

    def seek_index(self, major_index: int, index: int) -> Any:
        """Return the first entry index whose minor index is at least `index`. Slice `major_index` must be sorted."""
        return np.uint64(index)

    def get_slot(self, index: int, output_index: int, output_count: int) -> Any:
        """Return the offset of `(index, output_index)` in a flat array of `output_count` values per minor index.

        Here each output is contiguous, so that loops vectorise.
        """
        return np.uint64(output_index * self.minor_size) + np.uint64(index)

    def prefetch_major(self, major_index: int) -> None:
        """Prefetch the start of slice `major_index`, for a caller that reads slices in random order."""
        _prefetch_range(self.values, major_index * self.minor_size, (major_index + 1) * self.minor_size)

    def prefetch_entry(self, major_index: int, offset: int) -> None:
        """Prefetch the entry that is `offset` past the start of slice `major_index`, which need not exist."""
        prefetch(self.values, major_index * self.minor_size + np.int64(offset))

    def prefetch_sequential(self, major_index: int) -> None:
        """Prefetch entries ahead of slice `major_index`, for a caller that reads slices in order. A no-op here."""

    def prefetch_span(self, major_index: int) -> None:
        """Prefetch the offset that `prefetch_major` needs to locate slice `major_index`. A no-op here."""

    def prefetch_target(self, entry_index: int, array: np.ndarray, output_count: int) -> None:
        """Prefetch the element of `array` that an entry ahead of `entry_index` will index. A no-op here."""

    def is_scattered(self) -> bool:
        """Return whether kernels must take their indirect-indexing path: False for dense storage."""
        return False


class _CompressedStorage(Block):
    """Methods that the compressed (CSR or CSC) formats `Sparse` and `Ones` share."""

    def get_span(self, major_index: int) -> tuple[Any, Any]:
        return np.uint64(self.starts[np.uint64(major_index)]), np.uint64(self.starts[np.uint64(major_index + 1)])

    def seek_index(self, major_index: int, index: int) -> Any:
        return np.uint64(
            find_lower_bound(self.indices, self.starts[major_index], self.starts[major_index + 1], np.int64(index))
        )

    def get_slot(self, index: int, output_index: int, output_count: int) -> Any:
        """Return an offset that keeps the outputs of one `index` adjacent, so that one cache miss loads them all."""
        return np.uint64(index * output_count + output_index)

    def prefetch_entry(self, major_index: int, offset: int) -> None:
        pass

    def prefetch_span(self, major_index: int) -> None:
        prefetch(self.starts, major_index)

    def prefetch_target(self, entry_index: int, array: np.ndarray, output_count: int) -> None:
        if len(array) > CACHE_RESIDENT_SIZE:
            prefetch_index = min(
                np.uint64(entry_index) + np.uint64(_TARGET_PREFETCH_ENTRIES), np.uint64(len(self.indices) - 1)
            )
            prefetch(array, self.indices[prefetch_index] * output_count)

    def is_scattered(self) -> bool:
        return True


@inline_methods
class Sparse(namedtuple("Sparse", "starts indices values minor_size"), _CompressedStorage):
    """A block in compressed sparse (CSR or CSC) format."""

    def get_entry(self, major_index: int, entry_index: int) -> tuple[Any, Any]:
        """Return the minor index and value stored at `entry_index`."""
        return self.indices[entry_index], self.values[entry_index]

    def prefetch_major(self, major_index: int) -> None:
        """Prefetch the first indices and values of slice `major_index`."""
        _prefetch_range(self.indices, self.starts[major_index], self.starts[major_index + 1])
        _prefetch_range(self.values, self.starts[major_index], self.starts[major_index + 1])

    def prefetch_sequential(self, major_index: int) -> None:
        """Prefetch the indices and values `_SEQUENTIAL_PREFETCH_ENTRIES` ahead of slice `major_index`."""
        _prefetch_range(
            self.indices,
            self.starts[major_index] + _SEQUENTIAL_PREFETCH_ENTRIES,
            self.starts[major_index + 1] + _SEQUENTIAL_PREFETCH_ENTRIES,
        )
        _prefetch_range(
            self.values,
            self.starts[major_index] + _SEQUENTIAL_PREFETCH_ENTRIES,
            self.starts[major_index + 1] + _SEQUENTIAL_PREFETCH_ENTRIES,
        )


@inline_methods
class Ones(namedtuple("Ones", "starts indices minor_size"), _CompressedStorage):
    """A compressed sparse block whose stored entries all equal 1, and which has no array of values."""

    is_ones = True

    def get_entry(self, major_index: int, entry_index: int) -> tuple[Any, Any]:
        """Return the minor index stored at `entry_index`, and a float32 1."""
        return self.indices[entry_index], np.float32(1)

    def prefetch_major(self, major_index: int) -> None:
        """Prefetch the first indices of slice `major_index`."""
        _prefetch_range(self.indices, self.starts[major_index], self.starts[major_index + 1])

    def prefetch_sequential(self, major_index: int) -> None:
        """Prefetch the indices `_SEQUENTIAL_PREFETCH_ENTRIES` ahead of slice `major_index`."""
        _prefetch_range(
            self.indices,
            self.starts[major_index] + _SEQUENTIAL_PREFETCH_ENTRIES,
            self.starts[major_index + 1] + _SEQUENTIAL_PREFETCH_ENTRIES,
        )


@exact_inline
def find_lower_bound(sorted_values: np.ndarray, start: Any, stop: Any, target: Any) -> Any:
    """Return the first index in `start:stop` at which `sorted_values` is at least `target`, or else `stop`."""
    low = np.int64(start)
    high = np.int64(stop)
    while low < high:
        middle = (low + high) >> 1
        is_below = sorted_values[np.uint64(middle)] < target
        low, high = (middle + 1, high) if is_below else (low, middle)
    return low


def make_dense(values: np.ndarray) -> Dense:
    """Wrap the 2-D array `values` as a block, copying it only if it is not C-contiguous."""
    return Dense(np.ascontiguousarray(values), values.shape[1])


def make_sparse(starts: np.ndarray, indices: np.ndarray, values: np.ndarray | None, minor_size: int) -> Sparse | Ones:
    """Wrap compressed arrays as a `Sparse` block, or as `Ones` if `values` is None."""
    return (
        Ones(starts, indices, int(minor_size)) if values is None else Sparse(starts, indices, values, int(minor_size))
    )


def get_values(block: Block) -> np.ndarray | None:
    """Return the array of stored values, or None for a `Ones` block."""
    return None if block.is_ones else block.values


@overridable
def get_major_size(block: Block) -> int:
    """Return the number of major slices in `block`."""
    return len(block.values) if block.is_dense else len(block.starts) - 1


@overridable
def count_entries(block: Block) -> int:
    """Return the number of stored entries, including stored zeros."""
    return block.values.size if block.is_dense else int(block.starts[-1])


@overridable
def count_bytes(block: Block) -> int:
    """Return the total size of the block's arrays, in bytes."""
    return sum(field.nbytes for field in block._asdict().values() if isinstance(field, np.ndarray))


def view_by_output(block: Block, slots: np.ndarray, output_count: int) -> np.ndarray:
    """Return an `output_count` x `minor_size` view of `slots`, which kernels index with `block.get_slot`."""
    return slots.reshape(output_count, -1) if block.is_dense else slots.reshape(-1, output_count).T


def compute_balanced_bounds(starts: np.ndarray, partition_count: int) -> list[int]:
    """Return the bounds of `partition_count` ranges of major slices with about equal entry counts."""
    inner_bounds = np.searchsorted(starts, threads.compute_even_bounds(int(starts[-1]), partition_count)[1:-1])
    return [0, *inner_bounds.tolist(), len(starts) - 1]


def compute_thread_bounds(block: Block, overhead: int = 0, cost: float = 1) -> Sequence[int]:
    """Return the bounds of one range of major slices per thread, using only as many threads as the work justifies.

    `overhead` is the number of array elements that each thread must initialise, and `cost` the work per entry.
    """
    partition_count = threads.choose_partition_count(count_entries(block) * cost, max(threads.GRAIN_SIZE, overhead))
    if block.is_dense:
        return threads.compute_even_bounds(get_major_size(block), partition_count)
    return compute_balanced_bounds(block.starts, partition_count)


def compute_subset_bounds(block: Block, major_indices: np.ndarray, overhead: int = 0, cost: int = 1) -> Sequence[int]:
    """Return per-thread bounds as `compute_thread_bounds` does, but as positions in `major_indices`."""
    grain_size = max(threads.GRAIN_SIZE, overhead)
    if block.is_dense or threads.get_thread_count() == 1:
        return threads.compute_even_bounds(
            len(major_indices),
            threads.choose_partition_count(
                len(major_indices) * block.minor_size * cost * _DENSE_ENTRY_COST, grain_size
            ),
        )
    starts = np.append(0, np.cumsum(get_major_lengths(block, major_indices)))
    return compute_balanced_bounds(starts, threads.choose_partition_count(starts[-1] * cost, grain_size))


def get_major_lengths(block: Block, major_indices: np.ndarray | None = None) -> np.ndarray:
    """Return the number of stored entries in each slice at `major_indices` (default: all)."""
    if block.is_dense:
        return np.full(get_major_size(block) if major_indices is None else len(major_indices), block.minor_size)
    return (
        np.diff(block.starts)
        if major_indices is None
        else block.starts[major_indices + 1] - block.starts[major_indices]
    )


def get_value_dtype(block: Block) -> type:
    """Return the scalar type of the values that `block.get_entry` returns."""
    return np.float32 if block.is_ones else block.values.dtype.type
