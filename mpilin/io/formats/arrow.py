"""Conversion of Arrow arrays to numpy, through DLPack because `to_numpy` imports pandas and slows startup."""

from contextlib import suppress

import numpy as np
import pyarrow as pa

from mpilin.data.column_values import CodedColumn, Column
from mpilin.io.validation.missing_values import mark_missing

_NOT_A_TIME = np.iinfo(np.int64).min


def is_numeric_type(arrow_type: pa.DataType) -> bool:
    """Return whether `arrow_type` is an integer, floating-point, boolean, decimal or null type."""
    predicates = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null)
    return any(predicate(arrow_type) for predicate in predicates)


def as_numpy(array: pa.Array, arrow_type: pa.DataType, fill_value: float) -> np.ndarray:
    """Return `array` cast to `arrow_type` as a numpy array, with `fill_value` for nulls."""
    array = array if array.type == arrow_type else array.cast(arrow_type, safe=arrow_type != pa.float64())
    if not array.null_count:
        return np.from_dlpack(array)
    valid_values = np.from_dlpack(array.drop_null())
    values = np.full(len(array), fill_value, valid_values.dtype)
    values[np.from_dlpack(array.is_valid().cast(pa.uint8())).view(bool)] = valid_values
    return values


def as_times(array: pa.Array) -> np.ndarray:
    """Return a temporal `array` as timedelta64: time since 1970 in UTC, time since midnight, or a duration."""
    unit = getattr(array.type, "unit", "D" if pa.types.is_date32(array.type) else "ms")
    ticks = array.view(pa.int32() if array.type.bit_width == 32 else pa.int64())
    return as_numpy(ticks, pa.int64(), _NOT_A_TIME).view(f"timedelta64[{unit}]")


def to_level_column(array: pa.Array | pa.ChunkedArray) -> Column:
    """Return a column of levels: int64 for integers or their canonical text, and otherwise as `from_arrow` does.

    The int64 form avoids creating a Python object per level.
    """
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    if pa.types.is_integer(array.type) or pa.types.is_string(array.type):
        with suppress(pa.ArrowInvalid):
            integers = array.cast(pa.int64())
            if integers.cast(array.type).equals(array):
                return mark_missing(
                    as_numpy(integers, pa.int64(), 0), np.from_dlpack(integers.is_null().cast(pa.uint8())) > 0
                )
    return from_arrow(array, keep_all_digits=True)


def from_arrow(array: pa.Array | pa.ChunkedArray, keep_all_digits: bool = False) -> Column:
    """Return a numeric `array` as float64 with NaN for nulls, and any other as a `CodedColumn`.

    With `keep_all_digits`, integers are coded as text too, so that large ones are not rounded.
    """
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    is_integer = pa.types.is_integer(array.type) or (pa.types.is_decimal(array.type) and array.type.scale == 0)
    if is_numeric_type(array.type) and not (keep_all_digits and is_integer):
        return as_numpy(array, pa.float64(), np.nan)
    if not pa.types.is_dictionary(array.type):
        array = array.cast(pa.large_string()).dictionary_encode()
    levels = array.dictionary if array.dictionary.type == pa.string() else array.dictionary.cast(pa.large_string())
    return CodedColumn(as_numpy(array.indices, pa.int32(), -1), [level or "" for level in levels.to_pylist()])
