"""The base class of on-disk arrays, which raise an error when absent data is read."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from mpilin.errors import InputError
from mpilin.parallel import threads

T = TypeVar("T")
ContentType = Literal["any", "varying", "weights"]  # labels, levels and features are "varying"

_READ_CHUNK_BYTES = 1 << 19  # small enough to stay in a core's cache between the read and the callback


class DataGap(NamedTuple):
    """A range of rows, `start` to `stop`, in which some data is absent, and the cause."""

    start: int
    stop: int
    cause: str


class AbsentDataError(InputError):
    """An error for reading the rows or columns of the array `name` that overlap `gap`."""

    def __init__(self, name: str, gap: DataGap, axis_name: str = "rows") -> None:
        super().__init__(name, gap, axis_name)
        self.gap = gap

    def __str__(self) -> str:
        name, gap, axis_name = self.args
        return f"{name}: data is absent in {axis_name} {gap.start} to {gap.stop - 1} (counting from 0): {gap.cause}"


class StoredArray(ABC):
    """An on-disk array that is read by slicing.

    Its rows lie along `row_axis`, which is the last axis in MATLAB arrays and in vectors of shape (1, n).
    """

    supports_direct_read = False  # whether it is uncompressed and several threads can read it at once
    content_type: ContentType = "any"  # set by its reader, so `find_gap` can tell whether fill values are plausible

    def __init__(self, name: str, shape: tuple[int, ...], dtype: np.dtype, chunks: tuple[int, ...] | None) -> None:
        self.name = name
        self.shape = shape
        self.dtype = dtype
        self.chunks = chunks
        self.row_axis = 0

    @abstractmethod
    def _read_slices(self, slices: tuple[slice, ...]) -> np.ndarray: ...

    def find_gap(self, start: int, stop: int) -> DataGap | None:
        """Return the first gap that overlaps rows `start` to `stop`, or None."""
        return None

    def locate_in_file(self, dtype: np.dtype) -> tuple[int, int] | None:
        """Return `(descriptor, byte_offset)` if the file holds the array in `dtype`'s memory layout, else None."""
        return None

    def check_present(self, row_slice: slice = slice(None)) -> None:
        """Raise `AbsentDataError` if a gap overlaps `row_slice`."""
        start, stop, _ = row_slice.indices(self.shape[self.row_axis] if self.shape else 0)
        if start < stop and (gap := self.find_gap(start, stop)):
            raise AbsentDataError(self.name, gap)

    def __getitem__(self, key: Any) -> np.ndarray:
        slices = key if isinstance(key, tuple) else (key,)
        self.check_present(slices[self.row_axis] if self.row_axis < len(slices) else slice(None))
        return self._read_slices(slices)

    def read_rows(
        self, row_start: int, row_stop: int, dtype: np.dtype, callback: Callable[[np.ndarray], T]
    ) -> tuple[np.ndarray, list[T]]:
        """Return `self[row_start:row_stop]` as `dtype`, and the results of `callback` on each flat chunk of it.

        HDF5 serialises reads, so where `locate_in_file` succeeds, threads read the file directly.
        """
        if (file_location := self.locate_in_file(dtype)) is None:
            values = np.ascontiguousarray(self[row_start:row_stop], dtype)
            return values, threads.map_slices(callback, (values.reshape(-1),))
        values = np.empty((row_stop - row_start, *self.shape[1:]), dtype)
        flat_values = values.reshape(-1)
        step = _READ_CHUNK_BYTES // dtype.itemsize
        descriptor, offset = file_location
        offset += row_start * math.prod(self.shape[1:]) * dtype.itemsize

        def read_range(start: int, stop: int) -> list[T]:
            results = []
            for chunk_start in range(start, max(stop, start + 1), step):
                chunk = flat_values[chunk_start : min(chunk_start + step, stop)]
                if os.preadv(descriptor, [chunk.data], offset + chunk_start * dtype.itemsize) != chunk.nbytes:
                    raise OSError("it is truncated")
                results.append(callback(chunk))
            return results

        return values, [
            result for results in threads.map_even_ranges(len(flat_values), read_range) for result in results
        ]
