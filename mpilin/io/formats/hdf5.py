"""HDF5 input, including the layouts specific to it: MATLAB, pandas and converted tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import h5py

from mpilin.errors import InputError
from mpilin.io.formats import hdf5_tables
from mpilin.io.formats.arrays import open_arrays
from mpilin.io.formats.hdf5_dataset import Hdf5Array
from mpilin.io.formats.hierarchy import HierarchicalStore, get_attribute, has_arrays, is_array, is_group
from mpilin.io.formats.matrices import StoredDense, StoredMatrix, StoredSparse
from mpilin.io.formats.store import ArrayStore, StoredTable
from mpilin.io.formats.stored_array import StoredArray
from mpilin.io.paths.change_detection import FileChangeDetector
from mpilin.io.source import ReadOptions, Source

_MATLAB_NUMERIC_CLASSES = ("double", "single", "logical", "int", "uint")
_CHUNK_CACHE_BYTES = 1 << 23  # per dataset, so that indptr searches and range reads reuse a decoded chunk


class Hdf5Store(HierarchicalStore):
    """An open HDF5 file. Other files that it links to are added to `change_detector`."""

    def __init__(self, path: str, file: h5py.File, change_detector: FileChangeDetector) -> None:
        super().__init__(path, file)
        self._change_detector = change_detector

    def _find_item(self, name: str) -> Any:
        """Resolve `name` one component at a time, since h5py treats a broken link as a nonexistent one."""
        item = self._root
        for component in filter(None, name.split("/")):
            link = item.get(component, getlink=True) if is_group(item) and component != "." else None
            if (item := item.get(component) if is_group(item) else None) is None:
                if link is None:
                    return None
                location = f" in {link.filename}" if isinstance(link, h5py.ExternalLink) else ""
                target = getattr(link, "path", component)
                raise InputError(f"{self.path}: {name} is a link to {target}{location}, which is missing or unreadable")
            if not isinstance(link, h5py.HardLink):
                self._change_detector.add_path(item.file.filename)
        return item

    def _open_array(self, name: str) -> StoredArray:
        dataset = self._find_item(name)
        self._reject_matlab_objects(name)
        if dataset.dtype.kind == "O" and not h5py.check_string_dtype(dataset.dtype):
            raise InputError(f"{self.path}: {name} holds neither numbers nor text")
        return Hdf5Array(f"{self.path}: {name}", dataset, self._change_detector)

    def _reject_matlab_objects(self, name: str) -> None:
        matlab_class = get_attribute(self._find_item(name), "MATLAB_class")
        if matlab_class and not matlab_class.startswith(_MATLAB_NUMERIC_CLASSES):
            raise InputError(f"{self.path}: {name} is a MATLAB {matlab_class}, where an array of numbers is needed")

    def _describe_item(self, item: Any) -> str | None:
        if "pandas_type" in item.attrs:
            return "(a table)"
        if "MATLAB_sparse" in item.attrs:
            return "(sparse)"
        if "MATLAB_class" in item.attrs and is_array(item) and item.shape:
            return str(item.shape[::-1])
        return super()._describe_item(item)

    def _is_standalone_dataset(self, item: Any) -> bool:
        return (is_group(item) and "pandas_type" in item.attrs) or super()._is_standalone_dataset(item)

    def _check_members(self, group: str) -> None:
        """Check every dataset in `group` for absent data up front, since the table readers call h5py directly."""
        for member in self._find_item(group):
            name = f"{group}/{member}".lstrip("/")
            if is_array(item := self._find_item(name)):
                Hdf5Array(f"{self.path}: {name}", item, self._change_detector).check_present()

    def find_table(self, name: str) -> StoredTable | None:
        """Return the converted table, pandas frame or structured array `name`, or None."""
        item = self._find_item(name)
        if is_array(item) and hdf5_tables.LEVELS_ATTRIBUTE in item.attrs:
            self._check_members("")
            return hdf5_tables.open_converted_table(item)
        if is_group(item) and "pandas_type" in item.attrs:
            self._check_members(name)
            return hdf5_tables.open_pandas_table(self.path, item)
        return super().find_table(name)

    def find_matrix(self, name: str) -> StoredMatrix | None:
        """Return the matrix `name` or None, also recognising MATLAB's dense and sparse layouts."""
        X = self._find_item(name)
        display_name = f"{self.path}: {name}"
        if X is None or "MATLAB_class" not in X.attrs:
            return super().find_matrix(name)
        self._reject_matlab_objects(name)
        if has_arrays(X, "data", "ir", "jc"):
            shape = (int(X.attrs["MATLAB_sparse"]), len(X["jc"]) - 1)
            data, indices, indptr = (self._get_array(f"{name}/{member}") for member in ("data", "ir", "jc"))
            return StoredSparse(display_name, shape, data, indices, indptr, is_column_major=True)
        return (
            StoredDense(display_name, self._get_array(name), has_reversed_axes=True)
            if is_array(X) and X.ndim >= 2
            else None
        )


@contextmanager
def _open_store(path: str, change_detector: FileChangeDetector) -> Iterator[ArrayStore]:
    try:
        with h5py.File(path, "r", locking=False, rdcc_nbytes=_CHUNK_CACHE_BYTES) as file:
            if get_attribute(file, "format") == "mpilin-model":
                raise InputError(f"{path} is a model, not data")
            yield Hdf5Store(path, file, change_detector)
    except InputError:
        raise
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:  # h5py raises HDF5 errors as any of these
        raise InputError(f"cannot read {path}: {error}") from None


def open_hdf5(path: str, read_options: ReadOptions) -> Source | None:
    """Return the source for `path`, or None if it is not HDF5.

    The signature need not be at offset 0: MATLAB writes a header before it.
    """
    if h5py.is_hdf5(path):
        return open_arrays(partial(_open_store, path, read_options.change_detector), read_options)
    if Path(path).suffix.lower() in (".h5", ".hdf5", ".h5ad"):
        raise InputError(f"cannot read {path}: it is not an HDF5 file")
    return None
