"""One-hot encoding of a dense table of numbers and level codes as a sparse block."""

from collections.abc import Collection

import numpy as np

from mpilin.jit.compile import exact_inline, exact_kernel
from mpilin.linalg.reshape import compute_starts
from mpilin.linalg.storage.blocks import INDEX_DTYPE, Block, make_sparse
from mpilin.parallel import threads


@exact_inline
def _is_stored(value: float, is_categorical: bool) -> bool:
    return (value == value) & (is_categorical | (value != 0))


@exact_kernel
def _count_row_entries(table: np.ndarray, lengths: np.ndarray, is_categorical: np.ndarray) -> bool:
    """Write each row's number of stored entries to `lengths`, and return whether all their values are 1."""
    non_unit_count = 0
    for row in range(len(table)):
        length = 0
        for column in range(len(is_categorical)):
            is_stored = _is_stored(table[row, column], is_categorical[column])
            length += is_stored
            non_unit_count += is_stored & ~is_categorical[column] & (table[row, column] != 1)
        lengths[row] = length
    return non_unit_count == 0


@exact_kernel
def _fill_entries(
    table: np.ndarray,
    starts: np.ndarray,
    feature_offsets: np.ndarray,
    is_categorical: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
) -> None:
    for row in range(len(table)):
        entry_index = np.uint64(starts[row])
        for column in range(len(is_categorical)):
            value = table[row, column]
            if _is_stored(value, is_categorical[column]):
                indices[entry_index] = feature_offsets[column] + (int(value) if is_categorical[column] else 0)
                values[entry_index] = 1 if is_categorical[column] else value
                entry_index += np.uint64(1)


def encode_one_hot(table: np.ndarray, feature_counts: list[int], categorical_columns: Collection[int]) -> Block:
    """Return `table` as a sparse block in which column j becomes `feature_counts[j]` features. NaN is not stored."""
    is_categorical = np.isin(np.arange(len(feature_counts)), list(categorical_columns))
    lengths = np.empty(len(table), np.int64)
    is_all_ones = all(
        threads.map_slices(_count_row_entries, (table, lengths), is_categorical, cost=len(feature_counts))
    )
    starts = compute_starts(lengths)
    indices = np.empty(starts[-1], INDEX_DTYPE)
    values = np.empty(starts[-1], table.dtype)
    threads.map_slices(
        _fill_entries,
        (table, starts[:-1]),
        np.cumsum([0, *feature_counts[:-1]]),
        is_categorical,
        indices,
        values,
        cost=len(feature_counts),
    )
    return make_sparse(starts, indices, None if is_all_ones else values, sum(feature_counts))
