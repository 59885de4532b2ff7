"""Storage of blocks in an unnamed temporary file, which is removed however the job ends."""

import os
import tempfile
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from mpilin.errors import InputError
from mpilin.linalg.storage.blocks import Block


class ScratchRecord(NamedTuple):
    """The location and array layout of one block in a `ScratchFile`."""

    offset: int
    template: Block  # the block with each array replaced by None
    array_specs: dict[str, tuple[tuple[int, ...], np.dtype]]  # shape and dtype by field name, in file order


class ScratchFile:
    """An append-only temporary file of blocks in `directory`, usable as a `ChunkSource`."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._size_bytes = 0
        try:
            self._file = tempfile.TemporaryFile(dir=directory, prefix="mpilin-", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise self._make_write_error(error) from None
        weakref.finalize(self, self._file.close)

    def _make_write_error(self, error: OSError) -> InputError:
        return InputError(
            f"cannot write scratch data in {self._directory}: {error.strerror}; use --scratch DIR for another directory"
        )

    def write_block(self, block: Block) -> ScratchRecord:
        """Append the arrays of `block` to the file, and return the record that locates them."""
        arrays = {name: value for name, value in block._asdict().items() if isinstance(value, np.ndarray)}
        array_specs = {name: (array.shape, array.dtype) for name, array in arrays.items()}
        record = ScratchRecord(self._size_bytes, block._replace(**dict.fromkeys(arrays)), array_specs)
        try:
            for array in arrays.values():
                remaining_bytes = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
                while len(remaining_bytes):
                    written_bytes = os.pwrite(self._file.fileno(), remaining_bytes.data, self._size_bytes)
                    remaining_bytes = remaining_bytes[written_bytes:]
                    self._size_bytes = self._size_bytes + written_bytes
        except OSError as error:
            raise self._make_write_error(error) from None
        return record

    def _read_block(self, record: ScratchRecord) -> Block:
        arrays = {name: np.empty(*array_spec) for name, array_spec in record.array_specs.items()}
        buffers = [array.reshape(-1).view(np.uint8).data for array in arrays.values()]
        if os.preadv(self._file.fileno(), buffers, record.offset) != sum(map(len, buffers)):
            raise OSError(f"the scratch file in {self._directory} is truncated")
        return record.template._replace(**arrays)

    def open_row_reader(self) -> AbstractContextManager[Callable[[ScratchRecord], Block]]:
        """Return a context manager that provides a thread-safe function from a `ScratchRecord` to its block."""
        return nullcontext(self._read_block)
