"""Validation and conversion of user arrays to the dtypes and invariants that kernels assume."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy  # its sparse module loads on first use

from mpilin.data.column_values import MAX_EXACT_INTEGER
from mpilin.data.roles import get_role
from mpilin.errors import InputError
from mpilin.jit.compile import exact_kernel
from mpilin.linalg.storage.blocks import (
    INDEX_DTYPE,
    Block,
    Dense,
    Sparse,
    compute_balanced_bounds,
    make_dense,
    make_sparse,
)
from mpilin.parallel import threads

MAX_FEATURES = 500_000_000
MAX_ROWS = 200_000_000_000
EVENT_HINT = (
    "an event is 1 or true, and a censored time 0 or false. Recode the column; if it has 1 for censored and 2 for "
    "an event, as R allows, subtract 1"
)

ValueFlags = Sequence[tuple[bool, bool]]  # `scan_values` of every chunk of values; empty if not yet scanned


@dataclass(frozen=True)
class BlockLocator:
    """The position of a block in its matrix, callable to format an entry's location for an error message."""

    name: str
    first_row: int = 0
    first_column: int = 0
    is_column_major: bool = False
    is_row_ignored: Callable[[np.ndarray], np.ndarray] | None = None  # row indices -> mask of rows exempt from checks

    def to_row_and_column(self, major_index: Any, minor_index: Any) -> tuple[Any, Any]:
        """Return the matrix `(row, column)` of the block's entry at `(major_index, minor_index)`."""
        row, column = (minor_index, major_index) if self.is_column_major else (major_index, minor_index)
        return self.first_row + row, self.first_column + column

    def __call__(self, major_index: int, minor_index: int) -> str:
        """Return the matrix name, row and column of the block's entry at `(major_index, minor_index)`."""
        row, column = self.to_row_and_column(major_index, minor_index)
        return f"{self.name}: row {row}, column {column} (counting from 0)"


EntryLocator = Callable[[int, int], str]  # formats (major_index, minor_index), as `BlockLocator` does


def choose_value_dtype(stored_dtype: np.dtype, name: str) -> np.dtype:
    """Return the in-memory dtype for `stored_dtype`: the same one if kernels support it, in native byte order."""
    if stored_dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not {stored_dtype}")
    if stored_dtype.kind == "f":
        return np.dtype(np.float32 if stored_dtype.itemsize <= 4 else np.float64)
    return np.dtype(np.uint8) if stored_dtype.kind == "b" else np.dtype(stored_dtype.str[1:])


def check_feature_count(feature_count: int, name: str) -> None:
    """Raise `InputError` if `feature_count` exceeds `MAX_FEATURES`."""
    if feature_count > MAX_FEATURES:
        raise InputError(f"{name} has {feature_count:,} features; the limit is {MAX_FEATURES:,}")


def check_shape(shape: tuple[int, int], name: str) -> None:
    """Raise `InputError` if `shape` exceeds `MAX_ROWS` or `MAX_FEATURES`."""
    if shape[0] > MAX_ROWS:
        raise InputError(f"{name} has {shape[0]:,} rows; the limit is {MAX_ROWS:,}")
    check_feature_count(shape[1], name)


def format_nonfinite(value: float) -> str:
    """Return "NaN", "infinity" or "-infinity" for the non-finite `value`."""
    return "NaN" if np.isnan(value) else "infinity" if value > 0 else "-infinity"


@exact_kernel
def scan_values(values: np.ndarray, allow_missing: bool) -> tuple[bool, bool]:
    """Return whether any value is non-finite (ignoring NaN if `allow_missing`), and whether any is not 1."""
    has_nonfinite = has_non_unit = False
    for index in range(len(values)):
        value = values[index]
        has_nonfinite |= (value - value != values.dtype.type(0)) & ((value == value) | (not allow_missing))
        has_non_unit |= value != values.dtype.type(1)
    return has_nonfinite, has_non_unit


@exact_kernel
def _is_sorted(starts: np.ndarray, indices: np.ndarray, start: int, stop: int) -> bool:
    """Return whether `indices` increase strictly within each major index from `start` to `stop`."""
    descent_count = 0
    for major_index in range(start, stop):
        for entry_index in range(np.uint64(starts[major_index] + 1), np.uint64(starts[major_index + 1])):
            descent_count += indices[entry_index] <= indices[entry_index - np.uint64(1)]
    return descent_count == 0


def _locate_entries(block: Dense | Sparse, entry_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the major and minor indices of the stored entries at `entry_indices`."""
    if block.is_dense:
        return np.divmod(entry_indices, block.minor_size)
    return np.searchsorted(block.starts, entry_indices, "right") - 1, block.indices[entry_indices].astype(np.int64)


def _check_values(block: Dense | Sparse, locator: EntryLocator, allow_missing: bool, value_flags: ValueFlags) -> bool:
    """Raise `InputError` for a non-finite value, and return whether all values are 1.

    In a row that `locator` ignores, a non-finite value is instead set to 0 in place.
    """
    flat_values = block.values.reshape(-1)
    has_nonfinite, has_non_unit = np.any(
        value_flags or threads.map_slices(scan_values, (flat_values,), allow_missing), axis=0
    )
    if not has_nonfinite:
        return not has_non_unit
    entry_indices = np.flatnonzero(np.isinf(flat_values) if allow_missing else ~np.isfinite(flat_values))
    major_indices, minor_indices = _locate_entries(block, entry_indices)
    is_ignored = np.zeros(len(entry_indices), bool)
    if isinstance(locator, BlockLocator) and locator.is_row_ignored:
        is_ignored = locator.is_row_ignored(locator.to_row_and_column(major_indices, minor_indices)[0])
    if not is_ignored.all():
        index = int(np.argmin(is_ignored))
        raise InputError(
            f"{locator(int(major_indices[index]), int(minor_indices[index]))} "
            f"is {format_nonfinite(flat_values[entry_indices[index]])}"
        )
    flat_values[entry_indices] = 0
    return False


def validate_dense(
    values: np.ndarray, locator: EntryLocator, allow_missing: bool = False, value_flags: ValueFlags = ()
) -> Block:
    """Return the 2-D `values` as a dense block, rejecting infinities, and NaN unless `allow_missing`."""
    block = make_dense(values.astype(choose_value_dtype(values.dtype, "X"), copy=False))
    if block.values.dtype.kind == "f":
        _check_values(block, locator, allow_missing, value_flags)
    return block


def check_indices(
    starts: np.ndarray, indices: np.ndarray, minor_size: int, locator: EntryLocator, entry_offset: int = 0
) -> None:
    """Raise `InputError` unless all `indices` lie in [0, `minor_size`); call this before narrowing their dtype.

    `indices[0]` is entry `entry_offset` of the block that `starts` describes.
    """
    if len(indices) and (indices.min() < 0 or indices.max() >= minor_size):
        entry_index = int(np.argmax((indices < 0) | (indices >= minor_size)))
        major_index = int(np.searchsorted(starts, entry_offset + entry_index, "right")) - 1
        raise InputError(
            f"{locator(major_index, int(indices[entry_index]))} is out of range: indices run from 0 to {minor_size - 1}"
        )


def validate_sparse(
    starts: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    minor_size: int,
    locator: EntryLocator,
    allow_missing: bool = False,
    value_flags: ValueFlags = (),
) -> Block:
    """Return a sparse block with checked values and sorted indices, summing duplicate entries.

    `indices` must have passed `check_indices`. The arguments are not modified, except that non-finite `values` in rows
    that `locator` ignores may be set to 0.
    """
    indices = indices.view(INDEX_DTYPE) if indices.dtype == np.int32 else indices.astype(INDEX_DTYPE, copy=False)
    values = values.astype(choose_value_dtype(values.dtype, "X"), copy=False)
    block = Sparse(starts.astype(np.int64, copy=False), indices, values, int(minor_size))
    is_all_ones = _check_values(block, locator, allow_missing, value_flags)
    bounds = compute_balanced_bounds(block.starts, threads.choose_partition_count(len(indices)))
    if all(threads.map_ranges(bounds, lambda start, stop: _is_sorted(block.starts, indices, start, stop))):
        return make_sparse(block.starts, indices, None if is_all_ones else values, minor_size)
    matrix = scipy.sparse.csr_array((values, indices, starts), (len(starts) - 1, minor_size), copy=True)
    matrix.sort_indices()
    if not matrix.has_canonical_format:
        matrix = matrix.astype(np.float64)  # so that the sums neither round nor wrap
        matrix.sum_duplicates()
    return validate_sparse(matrix.indptr, matrix.indices, matrix.data, minor_size, locator, allow_missing)


def validate_numbers(
    values: np.ndarray, format_location: Callable[[int], str], allow_negative: bool = True
) -> np.ndarray:
    """Return `values` as float64, rejecting text, non-finite values, and negative ones unless `allow_negative`."""
    if values.dtype.kind not in "biuf":
        if len(values):
            raise InputError(f"{format_location(0)} is {str(values[0])!r}, where a number is needed")
        return np.zeros(0)
    values = np.ascontiguousarray(values, np.float64)
    if not np.isfinite(values).all():
        index = int(np.argmin(np.isfinite(values)))
        raise InputError(f"{format_location(index)} is {format_nonfinite(values[index])}")
    if not allow_negative and (values < 0).any():
        index = int(np.argmax(values < 0))
        raise InputError(f"{format_location(index)} is negative ({values[index]:g})")
    return values


def find_invalid_events(numbers: np.ndarray) -> np.ndarray:
    """Return the mask of the `numbers` that are not 0, 1 or NaN."""
    return (numbers != 0) & (numbers != 1) & (numbers == numbers)


def validate_events(values: np.ndarray, format_location: Callable[[int], str]) -> np.ndarray:
    """Return event indicators as 0.0 or 1.0, from numeric or text `values` with none missing."""
    if values.dtype.kind == "U":
        words = np.char.lower(np.char.strip(values))
        numbers = np.select([np.isin(words, ("0", "0.0", "false")), np.isin(words, ("1", "1.0", "true"))], [0, 1.0], -1)
    else:
        numbers = validate_numbers(values, format_location)
    for index in np.flatnonzero(find_invalid_events(numbers))[:1]:
        raise InputError(f"{format_location(int(index))} is {values[index]}, but {EVENT_HINT}")
    return numbers


def has_only_exact_integers(numbers: np.ndarray) -> bool:
    """Return whether all non-NaN `numbers` are integers of magnitude below `MAX_EXACT_INTEGER`."""
    return bool((((numbers == np.round(numbers)) & (np.abs(numbers) < MAX_EXACT_INTEGER)) | np.isnan(numbers)).all())


def cast_to_64_bits(integers: np.ndarray) -> np.ndarray:
    """Return `integers` as int64, or as uint64 if their dtype does not fit in int64."""
    return integers.astype(np.int64 if np.can_cast(integers.dtype, np.int64) else np.uint64)


def validate_labels(values: np.ndarray, format_location: Callable[[int], str]) -> np.ndarray:
    """Return `values` as numpy strings, 64-bit integers or finite float64."""
    if values.dtype.kind in "biu":
        return cast_to_64_bits(values)
    return values if values.dtype.kind == "U" else validate_numbers(values, format_location)


def validate_levels(values: np.ndarray, format_location: Callable[[int], str]) -> np.ndarray:
    """Return `values` as `validate_labels` does, but integral values of any dtype as int64 if they all fit."""
    values = validate_labels(values, format_location)
    if values.dtype.kind == "f":
        return values.astype(np.int64) if has_only_exact_integers(values) else values
    if values.dtype.kind == "u":
        return values.astype(np.int64 if values.max(initial=0) <= np.iinfo(np.int64).max else str)
    return values


def validate_role_vector(values: np.ndarray, key: str, format_location: Callable[[int], str]) -> np.ndarray:
    """Return `values`, which has none missing, checked and cast to the dtype of the role `key` in a shard."""
    value_type = get_role(key).value_type
    if value_type == "numbers":
        return validate_numbers(values, format_location, allow_negative=key != "weight")
    return {"events": validate_events, "levels": validate_levels}.get(value_type, validate_labels)(
        values, format_location
    )
