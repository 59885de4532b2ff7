"""Arrow columns whose cells are vectors: lists of numbers, or Spark's dense and sparse vectors."""

import numpy as np
import pyarrow as pa

from mpilin.data.column_values import CellDescriber
from mpilin.errors import InputError
from mpilin.io.formats.arrow import as_numpy, is_numeric_type
from mpilin.io.validation import array_checks
from mpilin.linalg.reshape import compute_starts
from mpilin.linalg.storage.blocks import Block

_SPARK_FIELDS = ["type", "size", "indices", "values"]
_SPARK_SPARSE_TYPE = 0  # value of the "type" field in a sparse vector


def is_vector_type(arrow_type: pa.DataType) -> bool:
    """Return whether `arrow_type` is a list of numbers or Spark's vector struct."""
    if pa.types.is_struct(arrow_type):
        return [field.name for field in arrow_type] == _SPARK_FIELDS
    is_list = (
        pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type) or pa.types.is_fixed_size_list(arrow_type)
    )
    return is_list and is_numeric_type(arrow_type.value_type)


def _get_list_lengths(lists: pa.Array) -> np.ndarray:
    return as_numpy(lists.value_lengths(), pa.int64(), 0)


def compute_lengths(array: pa.Array) -> np.ndarray:
    """Return the length of each row's vector, including implicit zeros; 0 for a null."""
    if not pa.types.is_struct(array.type):
        return _get_list_lengths(array)
    type_codes, sizes, _, values = array.flatten()
    return np.where(
        as_numpy(type_codes, pa.int64(), -1) == _SPARK_SPARSE_TYPE,
        as_numpy(sizes, pa.int64(), 0),
        _get_list_lengths(values),
    )


def count_stored_entries(array: pa.Array) -> np.ndarray:
    """Return the number of values that each row's vector stores; 0 for a null."""
    return _get_list_lengths(array.flatten()[-1] if pa.types.is_struct(array.type) else array)


def _extract_entries(
    array: pa.Array, length: int, format_location: CellDescriber
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row, index and value of each stored entry, checking that every vector has `length` entries."""
    vector_lengths = compute_lengths(array)
    if (is_invalid := (vector_lengths != length) & (vector_lengths > 0)).any():
        row_index = int(np.argmax(is_invalid))
        raise InputError(
            f"{format_location(row_index)} has {vector_lengths[row_index]:,} entries, "
            f"but the first has {length:,}; correct it, or --drop the column"
        )
    values = array.flatten()[-1] if pa.types.is_struct(array.type) else array
    counts = _get_list_lengths(values)
    rows = np.repeat(np.arange(len(array)), counts)
    indices = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    if pa.types.is_struct(array.type):
        type_codes, _, index_lists, _ = array.flatten()
        is_sparse = as_numpy(type_codes, pa.int64(), -1) == _SPARK_SPARSE_TYPE
        if not (is_invalid := _get_list_lengths(index_lists) != np.where(is_sparse, counts, 0)).any():
            indices[is_sparse[rows]] = as_numpy(index_lists.flatten(), pa.int64(), -1)
            is_invalid[rows[(indices < 0) | (indices >= length)]] = True
        if is_invalid.any():
            raise InputError(
                f"{format_location(int(np.argmax(is_invalid)))} is a vector whose indices do not fit its size or values"
            )
    return rows, indices, as_numpy(values.flatten(), pa.float64(), np.nan)


def as_columns(array: pa.Array, length: int, format_location: CellDescriber) -> np.ndarray:
    """Return the vectors as a dense array of shape (`length`, rows), with NaN for a null vector."""
    rows, indices, values = _extract_entries(array, length, format_location)
    columns = np.zeros((length, len(array)))
    columns[indices, rows] = values
    columns[:, compute_lengths(array) == 0] = np.nan
    return columns


def as_block(
    array: pa.Array, length: int, format_location: CellDescriber, is_ignored: np.ndarray, allow_missing: bool
) -> Block:
    """Return the vectors as a sparse block of shape (rows, `length`), with no entries where `is_ignored` is True."""
    if (missing_mask := (compute_lengths(array) == 0) & ~is_ignored).any():
        raise InputError(
            f"{format_location(int(np.argmax(missing_mask)))} is missing; leave the row out, or give it the weight 0"
        )
    rows, indices, values = _extract_entries(array, length, format_location)
    is_selected = ~is_ignored[rows]
    starts = compute_starts(np.bincount(rows[is_selected], minlength=len(array)))
    return array_checks.validate_sparse(
        starts,
        indices[is_selected],
        values[is_selected],
        length,
        lambda row, index: f"{format_location(row)}[{index}]",
        allow_missing,
    )
