"""Zarr input, versions 2 and 3, with the same group layouts as HDF5."""

import math
import posixpath
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from mpilin.errors import InputError
from mpilin.io.formats.arrays import open_arrays
from mpilin.io.formats.hierarchy import SPARSE_MEMBERS, HierarchicalStore, get_attribute, is_array
from mpilin.io.formats.omitted_chunks import is_empty_prefix_plausible, is_omission_plausible
from mpilin.io.formats.store import ArrayStore
from mpilin.io.formats.stored_array import ContentType, DataGap, StoredArray
from mpilin.io.source import ReadOptions, Source

_DECODING_THREADS = 4  # by default, each rank would start one for every core of its node


def _is_truncated(blosc_chunk: Path) -> bool:
    """Return whether `blosc_chunk` is shorter than its header declares; Blosc's decoder would read out of bounds."""
    with blosc_chunk.open("rb") as stream:
        header = stream.read(16)
        return len(header) < 16 or stream.seek(0, 2) < int.from_bytes(header[12:], "little")


class ZarrArray(StoredArray):
    """A Zarr array, in which an absent chunk is a gap only if it is implausible that it held only the fill value.

    Writers omit such chunks. As in HDF5, a fill value other than the default, zero, is assumed to be intended.
    A band is the set of chunks that hold the same rows.
    """

    def __init__(self, name: str, array: Any, directory: Path) -> None:
        super().__init__(name, array.shape, array.dtype, array.chunks)
        self._array = array
        self._directory = directory
        self._stored_chunk_shape = array.shards or array.chunks
        self._grid_shape = [
            math.ceil(length / chunk_length)
            for length, chunk_length in zip(self.shape, self._stored_chunk_shape, strict=True)
        ]
        codecs = () if array.shards else array.compressors[-1:]
        self._is_blosc = any("blosc" in type(codec).__name__.lower() for codec in codecs)
        self._validated_bands: set[int] = set()
        self._plausibility_cache: dict[ContentType, bool] = {}

    def _read_slices(self, slices: tuple[slice, ...]) -> np.ndarray:
        return self._array[slices]

    def _get_chunk_path(self, chunk_index: tuple[int, ...]) -> Path:
        return self._directory / self._array.metadata.encode_chunk_key(chunk_index)

    def _iterate_chunk_paths(self, band_index: int) -> Iterator[Path]:
        """Return an iterator over the paths of the chunks in band `band_index`."""
        ranges = [range(count) for count in self._grid_shape]
        ranges[self.row_axis] = range(band_index, band_index + 1)
        return map(self._get_chunk_path, product(*ranges))

    def _get_chunk_slices(self, flat_index: int) -> tuple[slice, ...]:
        bounds = zip(
            map(int, np.unravel_index(flat_index, self._grid_shape)), self._stored_chunk_shape, self.shape, strict=True
        )
        return tuple(
            slice(index * chunk_length, min((index + 1) * chunk_length, length))
            for index, chunk_length, length in bounds
        )

    def _read_stored_chunk(self, flat_index: int) -> np.ndarray:
        path = self._get_chunk_path(tuple(map(int, np.unravel_index(flat_index, self._grid_shape))))
        if self._is_blosc and _is_truncated(path):
            raise InputError(f"{self.name}: the chunk {path} is truncated")
        return self._read_slices(self._get_chunk_slices(flat_index))

    def _allows_omission(self, band_index: int) -> bool:
        """Return whether zeros are plausible in the absent chunks of `band_index`.

        The decision uses the whole array, so all ranks agree.
        """
        if self.content_type not in self._plausibility_cache:
            is_stored = np.array([self._get_chunk_path(index).is_file() for index in np.ndindex(*self._grid_shape)])
            omitted_size = math.prod(
                axis_slice.stop - axis_slice.start for axis_slice in self._get_chunk_slices(int(is_stored.argmin()))
            )
            is_vector = math.prod(self.shape) == self.shape[self.row_axis]
            self._plausibility_cache[self.content_type] = is_omission_plausible(
                is_stored.reshape(self._grid_shape), self._read_stored_chunk, omitted_size, is_vector, self.content_type
            )
        return self._plausibility_cache[self.content_type]

    def _describe_absence(self, band_index: int) -> str | None:
        """Return why an absent chunk of `band_index` is a gap, or None if it is not."""
        if self._array.fill_value is None:
            return ". If zeros are meant there, set its fill_value to 0"
        if self._array.fill_value or self._allows_omission(band_index):
            return None
        return ", and zeros are implausible in it. If they are meant, write the array with write_empty_chunks=True"

    def find_gap(self, start: int, stop: int) -> DataGap | None:
        """Return the first band in rows `start` to `stop` with a lost or truncated chunk, or None."""
        band_rows = self._stored_chunk_shape[self.row_axis]
        row_count = self.shape[self.row_axis]
        for band_index in sorted({*range(start // band_rows, math.ceil(stop / band_rows))} - self._validated_bands):
            row_start = band_index * band_rows
            row_stop = min((band_index + 1) * band_rows, row_count)
            for file in self._iterate_chunk_paths(band_index):
                if not file.is_file():
                    if reason := self._describe_absence(band_index):
                        return DataGap(row_start, row_stop, f"the chunk {file} is missing{reason}")
                elif self._is_blosc and _is_truncated(file):
                    return DataGap(row_start, row_stop, f"the chunk {file} is truncated")
            self._validated_bands.add(band_index)
        return None


class ZarrSparseMember(ZarrArray):
    """The data, indices or indptr array of a sparse matrix, whose structure limits where zeros can occur."""

    def __init__(
        self, name: str, array: Any, directory: Path, get_indices: Callable[[], StoredArray], minor_size: int
    ) -> None:
        """Wrap `array`. `minor_size` is the column count for CSR, or the row count for CSC."""
        super().__init__(name, array, directory)
        self._get_indices = get_indices
        self._minor_size = minor_size

    def _allows_omission(self, band_index: int) -> bool:
        if self._directory.name == "indptr":
            return band_index < self._empty_leading_band_count
        is_single_entry = (
            min(self._stored_chunk_shape[0], self.shape[0] - band_index * self._stored_chunk_shape[0]) == 1
        )
        return is_single_entry or (self._directory.name == "indices" and self._minor_size == 1)

    @cached_property
    def _empty_leading_band_count(self) -> int:
        """The number of leading indptr chunks that are absent because their rows (columns in CSC) are empty."""
        indices = self._get_indices()
        for band_index in range(self._grid_shape[0]):
            if self._get_chunk_path((band_index,)).is_file():
                offsets = self._read_stored_chunk(band_index)
                return (
                    band_index
                    if is_empty_prefix_plausible(offsets, lambda count: indices[:count], self._minor_size)
                    else 0
                )
        return 0 if indices.shape[0] else self._grid_shape[0]


class ZarrStore(HierarchicalStore):
    """An open Zarr directory store."""

    def _find_item(self, name: str) -> Any:
        return self._root.get(name.strip("/"))

    def _open_array(self, name: str) -> StoredArray:
        array = self._find_item(name)
        (group, member) = posixpath.split(name)
        arguments = f"{self.path}: {name}", array, Path(self.path, array.path)
        if member not in SPARSE_MEMBERS or not self._has_arrays(group, *SPARSE_MEMBERS):
            return ZarrArray(*arguments)
        matrix = self._find_item(group)
        shape = np.ravel(matrix.attrs.get("shape", sys.maxsize))
        minor_size = shape[0 if get_attribute(matrix, "encoding-type") == "csc_matrix" else -1]
        return ZarrSparseMember(*arguments, partial(self._get_array, f"{group}/indices"), int(minor_size))


@contextmanager
def _open_store(path: str) -> Iterator[ArrayStore]:
    try:
        with zarr.config.set({"threading.max_workers": _DECODING_THREADS}):
            store = zarr.storage.LocalStore(path, read_only=True)
            root = zarr.open(store, mode="r")
            if is_array(root):
                yield ZarrStore(path, {"X": root})
            else:  # a consolidated copy of the metadata may be out of date
                yield ZarrStore(path, zarr.open_group(store, mode="r", use_consolidated=False))
    except InputError:
        raise
    # varies by codec
    except (OSError, EOFError, LookupError, RuntimeError, TypeError, ValueError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def open_zarr(path: str, read_options: ReadOptions) -> Source:
    """Return the source for the Zarr group or array in the directory `path`."""
    return open_arrays(partial(_open_store, path), read_options)
