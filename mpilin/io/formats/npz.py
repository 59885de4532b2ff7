"""NumPy .npy and .npz input, including SciPy sparse matrices. Object arrays are pickles and are never loaded."""

import io
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import Lock
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from mpilin.errors import InputError
from mpilin.io.formats.arrays import open_arrays
from mpilin.io.formats.matrices import StoredCoo, StoredDense, StoredMatrix, StoredSparse
from mpilin.io.formats.store import (
    ArrayStore,
    StoredTable,
    StoredVector,
    as_strings,
    make_array_vector,
    make_structured_table,
)
from mpilin.io.formats.stored_array import StoredArray
from mpilin.io.formats.text import list_zip_members
from mpilin.io.source import ReadOptions, Source

_READ_CHUNK_BYTES = 1 << 22


class _NpyArray(StoredArray):
    """An .npy array that reads only the requested rows. A compressed one is fastest to read sequentially.

    `numpy.load` would read a whole archive member, or memory-map an .npy file and crash if it is later truncated.
    """

    def __init__(self, name: str, stream: IO[bytes], file_bytes: int) -> None:
        version, _ = npy.read_magic(stream)
        shape, self._is_fortran_order, dtype = (
            npy.read_array_header_1_0 if version == 1 else npy.read_array_header_2_0
        )(stream)
        if version == 3 and dtype.names:  # version 3 has version 2's header, encoded in UTF-8
            dtype.names = tuple(field.encode("latin1").decode() for field in dtype.names)
        super().__init__(name, shape, dtype, chunks=(1, *shape[1:]))  # rows are always read in full
        self._stream = stream
        self._data_offset = stream.tell()
        self._read_lock = Lock()
        self.supports_direct_read = isinstance(stream, io.BufferedReader) and not self._is_fortran_order
        if not self.dtype.hasobject and self._data_offset + math.prod(self.shape) * self.dtype.itemsize > file_bytes:
            raise InputError(f"{name} is truncated: it is too small for its shape, {self.shape}")

    def _read_into(self, out: np.ndarray, entry_offset: int) -> None:
        self._stream.seek(self._data_offset + entry_offset * self.dtype.itemsize)
        buffer = out.reshape(-1).view(np.uint8).data
        for start in range(0, len(buffer), _READ_CHUNK_BYTES):
            chunk = buffer[start : start + _READ_CHUNK_BYTES]
            if self._stream.readinto(chunk) != len(chunk):  # type: ignore[attr-defined]
                raise InputError(f"{self.name} is truncated")

    def _read_slices(self, slices: tuple[slice, ...]) -> np.ndarray:
        if self.dtype.hasobject:
            raise InputError(
                f"{self.name} holds Python objects, as a pickle, which could run any code and is never loaded; "
                "save it with .astype(str) or .astype(float)"
            )
        row_slice, *trailing_slices = slices
        start, stop, _ = row_slice.indices(self.shape[0] if self.shape else 1)
        shape = (max(stop - start, 0), *self.shape[1:])
        row_size = math.prod(self.shape[1:])
        out = np.empty(shape[::-1] if self._is_fortran_order else shape, self.dtype)
        if not self._is_fortran_order:
            with self._read_lock:
                self._read_into(out, start * row_size)
        elif out.size:
            for index, column in enumerate(out.reshape(row_size, -1)):
                self._read_into(column, index * self.shape[0] + start)
        return (out.T if self._is_fortran_order else out)[(slice(None), *trailing_slices)]


class NumpyStore(ArrayStore):
    """The arrays of an .npz archive, or the single array of an .npy file under the name "X"."""

    def __init__(self, path: str, arrays: dict[str, _NpyArray]) -> None:
        self.path = path
        self._arrays = arrays
        self.is_single_matrix = "X" not in arrays and {"data", "shape"} <= set(arrays)

    def list_contents(self) -> list[str]:
        """Return the name and shape of each array, in archive order."""
        return [f"{name} {array.shape}" for name, array in self._arrays.items()]

    def find_default_name(self) -> str | None:
        """Return "X" if it exists or the file is a sparse matrix, else the name of the only array, or None."""
        if self.is_single_matrix or "X" in self._arrays:
            return "X"
        return next(iter(self._arrays)) if len(self._arrays) == 1 else None

    def find_table(self, name: str) -> StoredTable | None:
        """Return the 1-D structured array `name` as a table, or None."""
        array = self._arrays.get(name)
        return make_structured_table(array) if array and array.dtype.names and len(array.shape) == 1 else None

    def find_matrix(self, name: str) -> StoredMatrix | None:
        """Return the dense array `name`, or for "X" the sparse matrix that `scipy.sparse.save_npz` wrote, or None."""
        arrays = self._arrays
        if name in arrays:
            arrays[name][:0]  # raises `InputError` for an object array
            return StoredDense(f"{self.path}: {name}", arrays[name]) if len(arrays[name].shape) >= 2 else None
        if name != "X" or not self.is_single_matrix:
            return None
        layout = as_strings(arrays["format"][:])[0] if "format" in arrays else "csr"
        shape = arrays["shape"][:3]
        data = arrays["data"]
        if layout in ("csr", "csc") and {"indices", "indptr"} <= set(arrays):
            # Load indptr fully: it is bisected, and seeking backwards in a compressed member restarts decompression.
            return StoredSparse(self.path, shape, data, arrays["indices"], arrays["indptr"][:], layout == "csc")
        if layout == "coo" and {"row", "col"} <= set(arrays):
            return StoredCoo(self.path, shape, data, arrays["row"], arrays["col"])
        raise InputError(f"{self.path} must hold a sparse matrix as CSR, CSC or COO; save it after .tocsr()")

    def find_vector(self, name: str) -> StoredVector | None:
        """Return the array `name` as a vector, or None."""
        return make_array_vector(self._arrays[name]) if name in self._arrays else None


@contextmanager
def _open_store(path: str) -> Iterator[ArrayStore]:
    try:
        with ExitStack() as stack:
            stream = stack.enter_context(open(path, "rb"))
            is_npy = stream.read(1) == b"\x93"
            file_bytes = stream.seek(0, 2)
            stream.seek(0)
            if is_npy:
                arrays = {"X": _NpyArray(path, stream, file_bytes)}
            else:
                archive = stack.enter_context(zipfile.ZipFile(stream))
                members = {
                    zip_info.filename[:-4]: zip_info
                    for zip_info in archive.infolist()
                    if zip_info.filename.endswith(".npy")
                }
                arrays = {
                    name: _NpyArray(f"{path}: {name}", stack.enter_context(archive.open(member)), member.file_size)
                    for name, member in members.items()
                }
            yield NumpyStore(path, arrays)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def open_numpy(path: str, read_options: ReadOptions) -> Source | None:
    """Return the source for an .npy file or a zip archive with .npy members, else None."""
    with open(path, "rb") as stream:
        is_npy = stream.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX
    if is_npy or any(name.endswith(".npy") for name in list_zip_members(path)):
        return open_arrays(partial(_open_store, path), read_options)
    return None
