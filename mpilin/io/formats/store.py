"""The interface to a file of named arrays, such as HDF5, Zarr or .npz."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from mpilin.data.column_values import CodedColumn, Column, ColumnType, factorize_values
from mpilin.errors import InputError
from mpilin.io.formats.matrices import StoredMatrix
from mpilin.io.formats.stored_array import StoredArray

TARGET_NAMES = "target_names"
_MAX_LISTED_ARRAYS = 60


class StoredVector(NamedTuple):
    """An on-disk vector that is read by slices."""

    shape: tuple[int, ...]
    read: Callable[[slice], np.ndarray]  # returns numbers or numpy strings, with the markers of `mark_missing`
    order: np.ndarray | None = None  # its levels in order, if the file declares one
    array: StoredArray | None = None  # the underlying array, if the values need no decoding


class StoredTable(NamedTuple):
    """An on-disk table in a file of arrays, read by slices of rows."""

    names: list[str]
    column_types: Sequence[ColumnType | bool]  # a bool says only whether the column is text
    row_count: int
    read: Callable[[slice], Callable[[int], Column]]  # row slice -> (column index -> column)
    roles: dict[str, str] | None = None


class ArrayStore(ABC):
    """An open file of named arrays, which looks them up as tables, matrices or vectors."""

    path: str
    is_single_matrix = False  # whether its arrays are all components of one sparse matrix

    @abstractmethod
    def list_contents(self) -> list[str]:
        """Return the name and shape of each item, for error messages."""

    @abstractmethod
    def find_default_name(self) -> str | None:
        """Return the name of the feature matrix or table that the file's layout implies, or None."""

    @abstractmethod
    def find_table(self, name: str) -> StoredTable | None:
        """Return the table `name`, or None if it is absent or not a table."""

    @abstractmethod
    def find_matrix(self, name: str) -> StoredMatrix | None:
        """Return the dense or sparse matrix `name`, or None if it is absent or not a matrix."""

    @abstractmethod
    def find_vector(self, name: str) -> StoredVector | None:
        """Return the item `name` as a vector, or None. The caller must check its shape."""

    def find_feature_names(self, x_name: str) -> StoredVector | None:
        """Return the column names of the matrix `x_name`, by default the array "feature_names", or None."""
        return self.find_vector("feature_names")

    def find_row_names(self, x_name: str) -> StoredVector | None:
        """Return the row names of the matrix `x_name`, or None if the file has none."""
        return None

    def make_lookup_error(self, description: str, flag: str) -> InputError:
        """Return the error for the absent array `description`, which suggests `flag` and lists the contents."""
        contents = self.list_contents()
        listing = ", ".join(contents[:_MAX_LISTED_ARRAYS])
        if len(contents) > _MAX_LISTED_ARRAYS:
            listing += f" and {len(contents) - _MAX_LISTED_ARRAYS} more"
        labels_hint = ", or a second file with --labels" if flag == "--y" else ""
        return InputError(
            f"{self.path} has no {description}; name it with {flag}{labels_hint}. It holds: {listing or 'nothing'}"
        )


StoreOpener = Callable[[], AbstractContextManager[ArrayStore]]


def as_strings(values: np.ndarray) -> np.ndarray:
    """Return bytes, object or variable-length string `values` as numpy strings, and other dtypes unchanged."""
    if values.dtype.kind not in "OST":
        return values
    return np.array([value.decode() if isinstance(value, bytes) else value for value in values.tolist()], str)


def make_array_vector(array: StoredArray) -> StoredVector:
    """Return `array`, of shape (n,), (n, 1) or (1, n), as a vector of shape (n,). Other shapes are kept."""
    shape = array.shape
    if len(shape) == 2 and 1 in shape:
        if shape[1] == 1:
            return StoredVector(shape[:1], lambda row_slice: as_strings(array[row_slice][:, 0]), array=array)
        array.row_axis = 1
        return StoredVector(shape[1:], lambda row_slice: as_strings(array[:, row_slice][0]), array=array)
    return StoredVector(shape, lambda row_slice: as_strings(array[row_slice]), array=array)


def as_column(values: np.ndarray) -> Column:
    """Return numeric `values` unchanged, and text as a `CodedColumn`."""
    return values if values.dtype.kind in "biuf" else factorize_values(as_strings(values))


def make_structured_table(array: Any) -> StoredTable:
    """Return the structured `array` as a table with one column per field."""
    fields = list(array.dtype.names)
    if any(array.dtype[field].shape or array.dtype[field].kind not in "biufSUO" for field in fields):
        raise InputError(f"a table's fields must each be a real scalar or text, but its dtype is {array.dtype}")

    def read(row_slice: slice) -> Callable[[int], CodedColumn | np.ndarray]:
        rows = array[row_slice]
        return lambda column_index: as_column(rows[fields[column_index]])

    return StoredTable(fields, [array.dtype[field].kind in "SUO" for field in fields], array.shape[0], read)
